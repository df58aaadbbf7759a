#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include "platform.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { SPINS_BETWEEN_CHECKS = 64 };

// In bytes. What an idle thread fetches must stay in its second-level cache.
enum { FETCHED_AT_ONCE = 1 << 10, MOST_FETCHED = 192 << 10 };

// In nanoseconds. An idle thread soon offers its core to others, and sleeps only after the app has had time to sample a
// token. The caller offers its own later, since the item that it waits for is most likely running.
enum { IDLE_BEFORE_YIELD = 20000, IDLE_BEFORE_SLEEP = 2000000, WAIT_BEFORE_YIELD = 300000 };

// Each thread works through its own range from the front, so that it reads weights in order. Then it takes from the
// back of the others'.
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t range; // the next item in the low half, and the end in the high half
    pool_task *task;
    const void *context;
    atomic_uintptr_t ahead; // where its share of the expected weights starts, or 0
    pool *pool;
    pthread_t thread;
} worker;

struct pool {
    size_t threads, started, bytes;
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_bool stopping;
    atomic_size_t sleepers;
    _Alignas(2 * CACHE_LINE) atomic_size_t finished;
    _Alignas(2 * CACHE_LINE) uintptr_t expected; // only the caller uses these two
    size_t expected_bytes;
    worker workers[];
};

static bool is_empty(uint64_t range) { return (uint32_t)range >= range >> 32; }

// Takes a quarter of what is left, since each claim stalls the reads in flight. Returns how many items that is.
static size_t claim(worker *owner, bool from_front, size_t *first) {
    uint64_t range = atomic_load_explicit(&owner->range, memory_order_relaxed);
    while (!is_empty(range)) {
        uint64_t count = ((range >> 32) - (uint32_t)range + 3) / 4;
        uint64_t rest = from_front ? range + count : range - (count << 32);
        if (atomic_compare_exchange_weak(&owner->range, &range, rest)) {
            *first = from_front ? (uint32_t)range : (size_t)(rest >> 32);
            return (size_t)count;
        }
    }
    return 0;
}

// Returns the number of items that it ran. A task cannot change while one of its items is claimed but not reported.
static size_t work(pool *pool, size_t self) {
    size_t done = 0, first, count;
    for (size_t distance = 0; distance < pool->threads; distance++) {
        worker *owner = &pool->workers[(self + distance) % pool->threads];
        for (; (count = claim(owner, distance == 0, &first)); done += count)
            for (size_t item = first; item < first + count; item++)
                owner->task(owner->context, item, self);
    }
    return done;
}

typedef struct {
    size_t spins;
    int64_t since;
} spinner;

// Pauses briefly. Every few calls it returns the nanoseconds spent spinning, and else 0.
static int64_t spin(spinner *state) {
    pause_briefly();
    if (++state->spins % SPINS_BETWEEN_CHECKS)
        return 0;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (state->spins == SPINS_BETWEEN_CHECKS)
        state->since = now;
    return now - state->since;
}

static void sleep_until_needed(worker *self) {
    pool *pool = self->pool;
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    if (is_empty(self->range) && !pool->stopping)
        pthread_cond_wait(&pool->wake, &pool->lock);
    else
        pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->sleepers = 0;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static bool is_idle(worker *self) { return is_empty(atomic_load_explicit(&self->range, memory_order_relaxed)); }

// Keeps memory busy while the caller runs the small ops between two products.
static void fetch_while_idle(worker *self) {
    uintptr_t ahead = atomic_load_explicit(&self->ahead, memory_order_relaxed);
    for (size_t done = 0; ahead && done < MOST_FETCHED && is_idle(self); done += FETCHED_AT_ONCE)
        for (size_t offset = 0; offset < FETCHED_AT_ONCE; offset += CACHE_LINE)
            prefetch_far(ahead + done + offset);
}

static void wait_for_work(worker *self) {
    spinner idle = {0};
    fetch_while_idle(self);
    while (is_idle(self) && !self->pool->stopping) {
        int64_t waited = spin(&idle);
        if (waited > IDLE_BEFORE_SLEEP) {
            sleep_until_needed(self);
            idle = (spinner){0};
        } else if (waited > IDLE_BEFORE_YIELD) {
            sched_yield();
        }
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    pool *pool = self->pool;
    enter_float_mode();
    while (!pool->stopping) {
        wait_for_work(self);
        size_t done = work(pool, (size_t)(self - pool->workers));
        if (done)
            atomic_fetch_add_explicit(&pool->finished, done, memory_order_release);
    }
    return NULL;
}

void pool_expect(pool *pool, const void *weights, size_t bytes) {
    pool->expected = (uintptr_t)weights;
    pool->expected_bytes = bytes;
}

void pool_run(pool *pool, pool_task *task, const void *context, size_t first, size_t end) {
    size_t items = end - first, threads = pool->threads;
    if (items < 2 || threads == 1) {
        for (size_t item = first; item < end; item++)
            task(context, item, 0);
        return;
    }
    atomic_store_explicit(&pool->finished, 0, memory_order_relaxed);
    for (size_t index = threads; index--;) {
        worker *owner = &pool->workers[index];
        owner->task = task;
        owner->context = context;
        atomic_store_explicit(&owner->ahead, pool->expected + pool->expected_bytes / threads * index,
                              memory_order_relaxed);
        // The caller's share is rounded up, since it starts first.
        uint64_t from = end - (uint64_t)items * (threads - index) / threads;
        uint64_t to = end - (uint64_t)items * (threads - index - 1) / threads;
        atomic_store(&owner->range, to << 32 | from);
    }
    if (pool->sleepers)
        wake_all(pool);
    size_t left = items - work(pool, 0);
    for (spinner waiting = {0}; atomic_load_explicit(&pool->finished, memory_order_acquire) != left;)
        if (spin(&waiting) > WAIT_BEFORE_YIELD)
            sched_yield();
}

pool *pool_start(size_t threads) {
    size_t bytes = sizeof(pool) + threads * sizeof(worker);
    pool *pool = allocate_pages(bytes);
    if (!pool)
        return NULL;
    pool->threads = threads;
    pool->bytes = bytes;
    pool->process = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        worker *next = &pool->workers[pool->started];
        next->pool = pool;
        if (pthread_create(&next->thread, NULL, serve, next)) {
            pool_stop(pool);
            return NULL;
        }
    }
    return pool;
}

static void end_threads(pool *pool) {
    pool->stopping = true;
    wake_all(pool);
    for (size_t index = 1; index < pool->started; index++)
        pthread_join(pool->workers[index].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
}

void pool_stop(pool *pool) {
    if (pool->process == getpid()) // a forked child has none of the threads, and would wait for them for ever
        end_threads(pool);
    free_pages(pool, pool->bytes);
}
