// What every op provides, and what it can use.

#ifndef LLMC_OPS_H
#define LLMC_OPS_H

#include "../model.h"

typedef struct {
    const llmc_model *model;
    const int32_t *tokens;
    size_t start, count; // the first token's position, and the number of tokens
    size_t first_kept;   // the first token whose logits are wanted
    size_t first;        // the first token that the running op computes
    float *logits;
} step;

typedef struct {
    // Returns whether the op stays inside its operands, which the loader has found to lie inside their spaces.
    bool (*check)(const llmc_model *model, const op *op, scratch_size *scratch);
    void (*run)(const step *now, const op *op);
} op_type;

extern const op_type lookup_op, position_op, linear_op, unary_op, binary_op, reduce_op, norm_op, softmax_op, top_k_op,
    gather_op, rope_op, store_op, attention_op, convolution_op, recurrence_op;
extern const op_type *const op_types[OP_KINDS];

// Returns an operand's values for one token, or NULL if the op lacks that operand.
static inline float *values_of(const step *now, const op *op, size_t index, size_t token) {
    const operand *item = &op->operands[index];
    switch (item->space) {
    case SPACE_STEP:
        return now->model->buffers + item->base * now->count + token * item->stride + item->column;
    case SPACE_FILE:
        return (float *)(now->model->file + item->base);
    case SPACE_LOGITS:
        return now->logits + (token - now->first_kept) * now->model->header.logits + item->column;
    default:
        return NULL;
    }
}

static inline bool holds(const op *op, size_t index, uint64_t size) { return size && op->operands[index].size >= size; }

static inline bool may_hold(const op *op, size_t index, uint64_t size) {
    return op->operands[index].space == SPACE_NONE || holds(op, index, size);
}

static inline void *scratch_of(const step *now, size_t thread) {
    return now->model->thread_scratch + thread * now->model->scratch.per_thread;
}

// Returns the op's state, or the one that is `later` after it, if it is of this kind.
static inline const state_entry *state_of(const llmc_model *model, const op *op, size_t later, state_kind kind) {
    uint64_t index = (uint64_t)op->state + later;
    return index < model->header.states && model->states[index].entry.kind == kind ? &model->states[index].entry : NULL;
}

// What a task needs to know of the running op.
typedef struct {
    const step *now;
    const op *op;
} running;

// Runs tasks on several threads if `work`, in values touched, outweighs the cost of handing them out.
void run_tasks(const step *now, pool_task *task, const void *context, size_t items, uint64_t work);

typedef void token_function(const step *now, const op *op, size_t token);
void for_each_token(const step *now, const op *op, token_function *function);

#endif
