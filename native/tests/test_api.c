// test_api MODEL...
// Checks the promises of llmc.h on each model.

#define _POSIX_C_SOURCE 200809L
#include <llmc.h>

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s, line %d: %s\n%s\n", path, __LINE__, #condition, llmc_last_error());                   \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)

static const char *path;
static size_t length, row;
static int32_t *text, *other_text;
static float *expected, *found;

static atomic_size_t allocations;

// The sanitizers call this for each allocation.
void __sanitizer_malloc_hook(const volatile void *start, size_t size) {
    (void)start, (void)size;
    allocations++;
}

static llmc_model *open_with(uint32_t threads, const char *kernels) {
    llmc_model *model;
    CHECK(llmc_open(path, &(llmc_options){.threads = threads, .kernels = kernels}, &model) == LLMC_OK);
    llmc_expect_length(model, llmc_describe(model)->context);
    return model;
}

// Feeds the text up to `end` in steps of `step`, and compares the bits.
static void follow(llmc_model *model, size_t end, size_t step) {
    size_t before = allocations;
    for (size_t at; (at = llmc_position(model)) < end;) {
        size_t count = end - at < step ? end - at : step, keep = step % 2 ? count : count / 2;
        CHECK(llmc_step(model, text + at, count, keep, found) == LLMC_OK);
        CHECK(!memcmp(found, expected + (at + count - keep) * row, keep * row * sizeof(float)));
    }
    CHECK(allocations == before || llmc_describe(model)->threads > 1); // the sanitizer allocates as a thread starts
}

static void *save(llmc_model *model, llmc_parts parts, size_t *size) {
    void *snapshot = malloc(*size = llmc_snapshot_size(model, parts, llmc_position(model)));
    CHECK(llmc_save(model, parts, llmc_position(model), snapshot, *size) == LLMC_OK);
    return snapshot;
}

static void test_steps_threads_and_kernels(void) {
    const size_t steps[] = {1, 2, 7, 64, 1000};
    for (size_t index = 0; index < sizeof steps / sizeof *steps; index++) {
        llmc_model *model = open_with((uint32_t)(5 - index), NULL);
        follow(model, length, steps[index]);
        llmc_close(model);
    }
    for (size_t index = 1; llmc_kernels(index); index++) {
        llmc_model *model = open_with(2, llmc_kernels(index));
        CHECK(!strcmp(llmc_describe(model)->kernels, llmc_kernels(index)));
        follow(model, 3, 1);
        follow(model, length < 40 ? length : 40, 19);
        llmc_close(model);
    }
}

static void test_going_back(void) {
    llmc_model *model = open_with(3, NULL);
    size_t fork = length / 2, size;
    follow(model, fork, 9);
    void *recent = save(model, LLMC_RECENT, &size);
    for (size_t detour = 2; detour < length; detour += length - fork - 2) {
        CHECK(llmc_step(model, other_text, detour, 0, NULL) == LLMC_OK);
        if (!llmc_can_go_back(model, LLMC_EVERYTHING, fork)) {
            CHECK(llmc_go_back(model, fork) == LLMC_CANNOT_RESUME && llmc_position(model) == fork + detour);
            CHECK(llmc_restore(model, recent, size) == LLMC_OK);
        }
        CHECK(llmc_go_back(model, fork) == LLMC_OK);
        follow(model, length, 5);
        CHECK(llmc_restore(model, recent, size) == LLMC_OK);
        if (fork + detour == length)
            break;
    }
    CHECK(llmc_go_back(model, fork + 1) == LLMC_CANNOT_RESUME && llmc_go_back(model, 0) == LLMC_OK);
    follow(model, fork, 33);
    free(recent);
    llmc_close(model);
}

static void test_snapshots(void) {
    llmc_model *first = open_with(2, NULL), *second = open_with(1, NULL);
    size_t size;
    follow(first, length - 9, 31);
    unsigned char *snapshot = save(first, LLMC_EVERYTHING, &size);
    CHECK(llmc_save(first, LLMC_EVERYTHING, length - 9, snapshot, size - 1) == LLMC_BAD_ARGUMENT);
    CHECK(llmc_snapshot_size(first, LLMC_EVERYTHING, length) == 0);
    CHECK(llmc_step(second, other_text, length, 0, NULL) == LLMC_OK);
    CHECK(llmc_restore(second, snapshot, size - 1) == LLMC_BAD_FILE && llmc_restore(second, snapshot, 3));
    for (size_t at = 0; at < 24; at += 8) { // its mark, and the model's identity
        snapshot[at] ^= 1;
        CHECK(llmc_restore(second, snapshot, size) == LLMC_BAD_FILE && llmc_position(second) == length);
        snapshot[at] ^= 1;
    }
    CHECK(llmc_restore(second, snapshot, size) == LLMC_OK);
    follow(second, length, 3);
    free(snapshot);

    snapshot = save(first, LLMC_HISTORY, &size); // alone, it must not join the windows of another text
    bool has_recent = llmc_snapshot_size(first, LLMC_EVERYTHING, length - 9) > size;
    CHECK(llmc_go_back(second, 0) == LLMC_OK && llmc_step(second, other_text, length - 9, 0, NULL) == LLMC_OK);
    CHECK(llmc_restore(second, snapshot, size) == LLMC_OK);
    CHECK(llmc_step(second, text, 1, 0, NULL) == (has_recent ? LLMC_CANNOT_RESUME : LLMC_OK));
    free(snapshot);
    llmc_close(first);
    llmc_close(second);
}

static void test_refusals(void) {
    llmc_model *model = open_with(1, NULL), *none = model;
    int32_t outside[] = {-1, (int32_t)llmc_describe(model)->vocabulary};
    CHECK(llmc_step(model, outside, 1, 1, found) == LLMC_BAD_ARGUMENT);
    CHECK(llmc_step(model, outside + 1, 1, 1, found) == LLMC_BAD_ARGUMENT);
    CHECK(llmc_step(model, text, 1, 2, found) == LLMC_BAD_ARGUMENT && llmc_step(model, text, 1, 1, NULL));
    CHECK(llmc_use_adapter(model, "missing") == LLMC_BAD_ARGUMENT && strstr(llmc_last_error(), "missing"));
    follow(model, 2, 1);
    CHECK(llmc_step(model, text, length - 1, 0, NULL) == LLMC_CONTEXT_FULL);
    follow(model, 5, 1);
    CHECK(llmc_open(path, &(llmc_options){.max_memory = 100}, &none) == LLMC_NO_MEMORY && !none);
    CHECK(llmc_open(path, &(llmc_options){.kernels = "abacus"}, &none) == LLMC_BAD_ARGUMENT);
    CHECK(llmc_open("no such file", NULL, &none) == LLMC_BAD_FILE && llmc_open(".", NULL, &none) == LLMC_BAD_FILE);
    llmc_close(model);
}

static double processor_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

static void test_idle_threads_sleep(void) {
    llmc_model *model = open_with(4, NULL);
    follow(model, length, 1000);
    struct timespec pause = {.tv_nsec = 100000000};
    bool slept = false;
    for (int attempt = 0; attempt < 50 && !slept; attempt++) {
        double before = processor_seconds();
        nanosleep(&pause, NULL);
        slept = processor_seconds() - before < 0.002;
    }
    CHECK(slept && llmc_go_back(model, 0) == LLMC_OK);
    follow(model, length, 1000);
    llmc_close(model);
}

int main(int argc, char **argv) {
    for (int argument = 1; argument < argc; argument++) {
        path = argv[argument];
        llmc_model *model = open_with(1, NULL);
        const llmc_info *info = llmc_describe(model);
        length = info->context, row = info->logits;
        text = malloc(length * sizeof *text), other_text = malloc(length * sizeof *text);
        expected = malloc(length * row * sizeof(float)), found = malloc(length * row * sizeof(float));
        for (size_t index = 0; index < length; index++) {
            text[index] = rand() % (int)info->vocabulary;
            other_text[index] = rand() % (int)info->vocabulary;
        }
        CHECK(llmc_step(model, text, length, length, expected) == LLMC_OK);
        llmc_close(model);
        test_steps_threads_and_kernels();
        test_going_back();
        test_snapshots();
        test_refusals();
        if (argument == 1)
            test_idle_threads_sleep();
        free(text), free(other_text), free(expected), free(found);
    }
    return argc < 2;
}
