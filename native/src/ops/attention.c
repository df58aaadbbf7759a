// Attention over a KV cache.
//
// Positions are cut into segments at fixed places. A query's softmax is taken over each segment alone, and the results
// are merged in order, so its bits do not depend on which thread took which segment, or on the queries beside it.

#include "ops.h"

#include "../platform.h"

#include <math.h>

enum {
    SEGMENT = 256,
    QUERIES_AT_ONCE = 8 * PRODUCT_ROWS, // that use a segment while it is in the processor's cache
    STORED_AT_ONCE = 256,
};

static bool has_cache(const llmc_model *model, const op *op) {
    const state_entry *keys = state_of(model, op, 0, STATE_KEYS), *values = state_of(model, op, 1, STATE_VALUES);
    return keys && values && keys->heads == values->heads && keys->slots == values->slots;
}

// STORE: writes the keys and values in operands 1 and 2 to the cache.

static bool check_store(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    if (!has_cache(model, op) || op->kept_only)
        return false;
    const state_entry *keys = &model->states[op->state].entry, *values = &model->states[op->state + 1].entry;
    return holds(op, 1, (uint64_t)keys->heads * keys->size) && holds(op, 2, (uint64_t)values->heads * values->size);
}

static void store_key(const kernel_set *kernels, const state_entry *entry, const float *x, uint8_t *row) {
    union {
        uint32_t floats[STORED_AT_ONCE];
        uint16_t halves[STORED_AT_ONCE];
        uint8_t bytes[STORED_AT_ONCE];
    } key;
    for (size_t first = 0; first < entry->size; first += STORED_AT_ONCE) {
        size_t count = smaller(STORED_AT_ONCE, entry->size - first);
        kernels->narrow(x + first, count, entry->type, entry->scale, &key);
        for (size_t index = 0, at = first * LANES; index < count; index++, at += LANES) {
            if (entry->type == TYPE_FLOAT16)
                memcpy(row + 2 * at, &key.halves[index], 2);
            else if (entry->type == TYPE_FLOAT32)
                memcpy(row + 4 * at, &key.floats[index], 4);
            else
                row[at] = key.bytes[index];
        }
    }
}

static void store_head(const void *context, size_t item, size_t thread) {
    (void)thread;
    const running *task = context;
    const step *now = task->now;
    size_t head = item / 2, side = item % 2;
    const state *cache = &now->model->states[task->op->state + side];
    const state_entry *entry = &cache->entry;
    // One key is spread over a whole block of positions, and stores would wait for its cache lines one by one.
    size_t block = entry->kind == STATE_KEYS ? (size_t)entry->size * LANES * type_bytes(entry->type) : 0;
    for (uintptr_t at = (uintptr_t)cache_row(cache, head, now->start), end = at + block; at < end; at += CACHE_LINE)
        prefetch(at);
    for (size_t token = 0; token < now->count; token++) {
        const float *x = values_of(now, task->op, 1 + side, token) + head * entry->size;
        uint8_t *row = cache_row(cache, head, now->start + token);
        if (entry->kind == STATE_KEYS)
            store_key(now->model->kernels, entry, x, row);
        else
            now->model->kernels->narrow(x, entry->size, entry->type, entry->scale, row);
    }
}

static void run_store(const step *now, const op *op) {
    size_t heads = now->model->states[op->state].entry.heads;
    run_tasks(now, store_head, &(running){now, op}, 2 * heads, larger(now->count, LANES) * op->operands[1].size);
}

const op_type store_op = {check_store, run_store};

// ATTENTION: for dims[0] query heads, within a window of dims[1] positions unless that is 0.
// factors[0] scales the scores, and factors[1] soft-caps them unless it is 0.

enum { QUERY = 1, SINKS, SLOPES };

// A softmax over some positions is a row of floats: the weighted sum of the values, then these two.
enum { LARGEST_SCORE, TOTAL_WEIGHT };

typedef struct {
    running running;
    const state *keys, *values;
    size_t group;           // query heads for each head of the cache
    size_t queries, chunks; // for each head of the cache: (token, query head) pairs, and runs of QUERIES_AT_ONCE
    size_t value_size;      // padded
    size_t first_segment, segments;
} attention_task;

typedef struct {
    size_t token, head;
    size_t first, end; // the positions that it sees
} query;

typedef struct {
    float *queries, *scores, *parts, *totals;
} attention_scratch;

static size_t softmax_size(size_t value_size) { return value_size + LANES; }

static bool check_attention(const llmc_model *model, const op *op, scratch_size *scratch) {
    if (!has_cache(model, op))
        return false;
    const state_entry *keys = &model->states[op->state].entry, *values = &model->states[op->state + 1].entry;
    uint64_t heads = op->dims[0], window = op->dims[1], softmax = softmax_size(stored_size(values));
    uint64_t segments = parts_of(model->header.context, SEGMENT);
    scratch->shared = times(heads * segments, softmax * sizeof(float));
    scratch->per_thread = (QUERIES_AT_ONCE * (keys->size + softmax) + PRODUCT_ROWS * (SEGMENT + softmax)) * 4;
    return heads % keys->heads == 0 && heads * larger(model->header.step, segments) <= INT32_MAX &&
           (!keys->window || (window && window <= keys->window)) && holds(op, 0, heads * values->size) &&
           holds(op, QUERY, heads * keys->size) && may_hold(op, SINKS, heads) && may_hold(op, SLOPES, heads);
}

static attention_scratch scratch_for(const attention_task *task, size_t thread) {
    attention_scratch own = {.scores = scratch_of(task->running.now, thread)};
    own.parts = own.scores + PRODUCT_ROWS * SEGMENT;
    own.totals = own.parts + PRODUCT_ROWS * softmax_size(task->value_size);
    own.queries = own.totals + QUERIES_AT_ONCE * softmax_size(task->value_size);
    return own;
}

// Lists a chunk's queries, and copies them with every factor of their scores applied. Returns how many there are.
static size_t gather_queries(const attention_task *task, size_t cache_head, size_t chunk, query *list, float *scaled) {
    const step *now = task->running.now;
    const op *op = task->running.op;
    size_t first = chunk * QUERIES_AT_ONCE, count = smaller(QUERIES_AT_ONCE, task->queries - first);
    size_t size = task->keys->entry.size;
    float factor = op->factors[0] * task->keys->entry.scale / (op->factors[1] != 0 ? op->factors[1] : 1);
    for (size_t index = 0; index < count; index++) {
        size_t token = now->first + (first + index) / task->group, position = now->start + token;
        size_t head = cache_head * task->group + (first + index) % task->group;
        list[index] = (query){token, head, window_start(position, op->dims[1]), position + 1};
        const float *x = values_of(now, op, QUERY, token) + head * size;
        for (size_t channel = 0; channel < size; channel++)
            scaled[index * size + channel] = x[channel] * factor;
    }
    return count;
}

// Returns how many of the positions from `first` up to `end` come before the ring wraps around.
static size_t unbroken(const state *cache, size_t first, size_t end) {
    return smaller(end - first, cache->entry.slots - first % cache->entry.slots);
}

// Turns a query's scores for `count` positions from `base` into weights, and records their largest and their total.
static void weigh(const attention_task *task, const query *own, float *scores, size_t base, size_t count, float *part) {
    const step *now = task->running.now;
    const op *op = task->running.op;
    size_t first = smaller(larger(own->first, base) - base, count), end = smaller(larger(own->end, base) - base, count);
    if (first >= end) {
        memset(scores, 0, count * sizeof(float));
        part[TOTAL_WEIGHT] = 0;
        return;
    }
    if (op->factors[1] != 0) {
        now->model->kernels->activate(UNARY_TANH, scores, NULL, scores, count);
        for (size_t index = first; index < end; index++)
            scores[index] *= op->factors[1];
    }
    const float *slopes = values_of(now, op, SLOPES, own->token);
    for (size_t index = first; slopes && index < end; index++)
        scores[index] -= slopes[own->head] * (float)(own->end - 1 - base - index);
    for (size_t index = 0; index < first; index++)
        scores[index] = -INFINITY;
    for (size_t index = end; index < count; index++)
        scores[index] = -INFINITY;
    part[TOTAL_WEIGHT] = now->model->kernels->exponentiate(scores, count, scores, &part[LARGEST_SCORE]);
}

// Computes the softmaxes of up to PRODUCT_ROWS queries over a segment. Returns false if none of them sees it.
static bool attend(const attention_task *task, const query *list, const float *scaled, size_t rows, size_t segment,
                   float *scores, float *parts, size_t parts_stride) {
    const kernel_set *kernels = task->running.now->model->kernels;
    const state *keys = task->keys, *values = task->values;
    size_t head = list->head / task->group, size = keys->entry.size;
    size_t first = larger(list->first, segment * SEGMENT), end = smaller(list[rows - 1].end, (segment + 1) * SEGMENT);
    if (first >= end)
        return false;
    // A position keeps its lane, whichever positions are computed with it.
    size_t base = first / LANES * LANES, top = round_up(end, LANES);
    for (size_t at = base, count; at < top; at += count) {
        count = unbroken(keys, at, top);
        kernels->multiply_floats(&(float_product){
            .a = scaled,
            .a_stride = size,
            .b = cache_row(keys, head, at),
            .type = keys->entry.type,
            .depth_stride = LANES,
            .vector_stride = size * LANES,
            .c = scores + (at - base),
            .c_stride = SEGMENT,
            .rows = rows,
            .depth = size,
            .vectors = count / LANES,
            .ahead = (uintptr_t)cache_row(values, head, at),
        });
    }
    for (size_t row = 0; row < rows; row++)
        weigh(task, &list[row], scores + row * SEGMENT, base, top - base,
              parts + row * parts_stride + task->value_size);
    for (size_t at = first, count; at < end; at += count) {
        count = unbroken(values, at, end);
        kernels->multiply_floats(&(float_product){
            .a = scores + (at - base),
            .a_stride = SEGMENT,
            .b = cache_row(values, head, at),
            .type = values->entry.type,
            .depth_stride = task->value_size,
            .vector_stride = LANES,
            .c = parts,
            .c_stride = parts_stride,
            .rows = rows,
            .depth = count,
            .vectors = task->value_size / LANES,
            .accumulate = at != first,
            // The keys that come next: this head's, or the first of the next head's.
            .ahead = end % SEGMENT ? (uintptr_t)cache_row(keys, (head + 1) % keys->entry.heads, list->first)
                                   : (uintptr_t)cache_row(keys, head, end),
        });
    }
    return true;
}

// A sink is a score without a value.
static void start_softmax(const attention_task *task, const query *own, float *total) {
    const float *sinks = values_of(task->running.now, task->running.op, SINKS, own->token);
    memset(total, 0, softmax_size(task->value_size) * sizeof(float));
    if (sinks) {
        total[task->value_size + LARGEST_SCORE] = sinks[own->head];
        total[task->value_size + TOTAL_WEIGHT] = 1;
    }
}

static void merge_softmax(const attention_task *task, float *total, const float *part) {
    size_t size = task->value_size;
    if (part[size + TOTAL_WEIGHT] == 0)
        return;
    if (total[size + TOTAL_WEIGHT] == 0) {
        memcpy(total, part, softmax_size(size) * sizeof(float));
        return;
    }
    const float *high = part[size + LARGEST_SCORE] > total[size + LARGEST_SCORE] ? part : total;
    const float *low = high == part ? total : part;
    float largest = high[size + LARGEST_SCORE];
    task->running.now->model->kernels->add_faded(high, low, low[size + LARGEST_SCORE] - largest, total,
                                                 softmax_size(size));
    total[size + LARGEST_SCORE] = largest;
}

static void finish_softmax(const attention_task *task, const query *own, const float *total) {
    size_t size = task->values->entry.size;
    float *out = values_of(task->running.now, task->running.op, 0, own->token) + own->head * size;
    float factor = task->values->entry.scale / total[task->value_size + TOTAL_WEIGHT];
    for (size_t index = 0; index < size; index++)
        out[index] = total[index] * factor;
}

static void run_chunk(const void *context, size_t item, size_t thread) {
    const attention_task *task = context;
    attention_scratch own = scratch_for(task, thread);
    query list[QUERIES_AT_ONCE];
    size_t count = gather_queries(task, item / task->chunks, item % task->chunks, list, own.queries);
    size_t stride = softmax_size(task->value_size), size = task->keys->entry.size;
    for (size_t index = 0; index < count; index++)
        start_softmax(task, &list[index], own.totals + index * stride);
    for (size_t segment = list->first / SEGMENT; segment * SEGMENT < list[count - 1].end; segment++) {
        for (size_t first = 0; first < count; first += PRODUCT_ROWS) {
            size_t rows = smaller(PRODUCT_ROWS, count - first);
            if (attend(task, list + first, own.queries + first * size, rows, segment, own.scores, own.parts, stride))
                for (size_t row = 0; row < rows; row++)
                    merge_softmax(task, own.totals + (first + row) * stride, own.parts + row * stride);
        }
    }
    for (size_t index = 0; index < count; index++)
        finish_softmax(task, &list[index], own.totals + index * stride);
}

// For a step of one token. The softmaxes go to the shared scratch, as [query head][segment].
static void run_segment(const void *context, size_t item, size_t thread) {
    const attention_task *task = context;
    attention_scratch own = scratch_for(task, thread);
    query list[QUERIES_AT_ONCE];
    size_t segment = item % task->segments, chunk = item / task->segments, stride = softmax_size(task->value_size);
    size_t count = gather_queries(task, chunk / task->chunks, chunk % task->chunks, list, own.queries);
    for (size_t first = 0; first < count; first += PRODUCT_ROWS) {
        float *parts = (float *)task->running.now->model->shared_scratch;
        attend(task, list + first, own.queries + first * task->keys->entry.size, smaller(PRODUCT_ROWS, count - first),
               task->first_segment + segment, own.scores,
               parts + (list[first].head * task->segments + segment) * stride, task->segments * stride);
    }
}

static void merge_segments(const void *context, size_t head, size_t thread) {
    const attention_task *task = context;
    const step *now = task->running.now;
    size_t stride = softmax_size(task->value_size);
    const float *parts = (const float *)now->model->shared_scratch + head * task->segments * stride;
    float *total = scratch_for(task, thread).totals;
    query own = {.token = now->first, .head = head};
    start_softmax(task, &own, total);
    for (size_t segment = 0; segment < task->segments; segment++)
        merge_softmax(task, total, parts + segment * stride);
    finish_softmax(task, &own, total);
}

static void run_attention(const step *now, const op *op) {
    const state *keys = &now->model->states[op->state];
    size_t tokens = now->count - now->first, heads = op->dims[0], position = now->start + now->first;
    attention_task task = {.running = {now, op}, .keys = keys, .values = keys + 1};
    task.group = heads / keys->entry.heads;
    task.queries = tokens * task.group;
    task.chunks = parts_of(task.queries, QUERIES_AT_ONCE);
    task.value_size = stored_size(&task.values->entry);
    task.first_segment = window_start(position, op->dims[1]) / SEGMENT;
    task.segments = position / SEGMENT + 1 - task.first_segment;
    size_t chunks = keys->entry.heads * task.chunks;
    if (tokens > 1 || task.segments == 1) {
        run_tasks(now, run_chunk, &task, chunks, (uint64_t)tokens * op->operands[0].size * (position + tokens));
        return;
    }
    // One token may have fewer heads than there are threads, so its segments are shared out too.
    pool_run(now->model->pool, run_segment, &task, 0, chunks * task.segments);
    run_tasks(now, merge_segments, &task, heads, (uint64_t)op->operands[0].size * task.segments);
}

const op_type attention_op = {check_attention, run_attention};
