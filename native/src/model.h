// An open model, as the library's files share it.

#ifndef LLMC_MODEL_H
#define LLMC_MODEL_H

#include "format.h"
#include "kernels/kernels.h"
#include "llmc.h"
#include "numbers.h"
#include "pool.h"

typedef struct {
    state_entry entry;
    uint8_t *data;
    size_t first, end; // the positions that it holds. A recurrent state has only an `end`
} state;

// Bytes that ops need while they run.
typedef struct {
    uint64_t shared, per_thread;
} scratch_size;

struct llmc_model {
    llmc_info info;
    const uint8_t *file;
    size_t file_size;
    bool mapped, stream_weights;

    // These are copies, so that a change to the file cannot undo their checks.
    file_header header;
    program_entry *programs;
    op *ops;
    state *states;

    const kernel_set *kernels;
    pool *pool;
    scratch_size scratch;
    uint8_t *memory, *shared_scratch, *thread_scratch;
    float *buffers;

    uint32_t program;
    bool is_long; // past LongRoPE's switch
    size_t position;
};

// Records the message for llmc_last_error, and returns the status.
__attribute__((format(printf, 2, 3))) llmc_status fail(llmc_status status, const char *format, ...);

// Copies and checks the header and the tables of `model->file`, and finds the scratch sizes.
llmc_status load_tables(llmc_model *model);

static inline size_t type_bytes(uint32_t type) { return type == TYPE_FLOAT32 ? 4 : type == TYPE_FLOAT16 ? 2 : 1; }

static inline uint64_t stored_size(const state_entry *entry) {
    return entry->kind == STATE_VALUES ? round_up(entry->size, LANES) : entry->size;
}

static inline uint64_t state_bytes(const state_entry *entry) {
    uint64_t slots = entry->kind == STATE_RECURRENT ? 1 : entry->slots;
    return times(times(entry->heads, slots), stored_size(entry) * type_bytes(entry->type));
}

// Returns the first of a position's values in a KV cache. A key's values are LANES elements apart.
static inline uint8_t *cache_row(const state *cache, size_t head, size_t position) {
    const state_entry *entry = &cache->entry;
    size_t slot = position % entry->slots, lane = entry->kind == STATE_KEYS ? slot % LANES : 0;
    return cache->data + ((head * entry->slots + slot - lane) * stored_size(entry) + lane) * type_bytes(entry->type);
}

static inline llmc_parts part_of(const state_entry *entry) {
    return entry->kind == STATE_RECURRENT || entry->window ? LLMC_RECENT : LLMC_HISTORY;
}

// Returns the first position that the token at `position` attends to.
static inline size_t window_start(size_t position, size_t window) {
    return window && position >= window ? position + 1 - window : 0;
}

#endif
