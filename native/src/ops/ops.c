#include "ops.h"

enum { WORK_WORTH_SHARING = 1 << 14 };

const op_type *const op_types[OP_KINDS] = {
    [OP_LOOKUP] = &lookup_op,
    [OP_POSITION] = &position_op,
    [OP_LINEAR] = &linear_op,
    [OP_UNARY] = &unary_op,
    [OP_BINARY] = &binary_op,
    [OP_REDUCE] = &reduce_op,
    [OP_NORM] = &norm_op,
    [OP_SOFTMAX] = &softmax_op,
    [OP_TOP_K] = &top_k_op,
    [OP_GATHER] = &gather_op,
    [OP_ROPE] = &rope_op,
    [OP_STORE] = &store_op,
    [OP_ATTENTION] = &attention_op,
    [OP_CONVOLUTION] = &convolution_op,
    [OP_RECURRENCE] = &recurrence_op,
};

void run_tasks(const step *now, pool_task *task, const void *context, size_t items, uint64_t work) {
    if (work >= WORK_WORTH_SHARING) {
        pool_run(now->model->pool, task, context, 0, items);
        return;
    }
    for (size_t item = 0; item < items; item++)
        task(context, item, 0);
}

typedef struct {
    running running;
    token_function *function;
} token_task;

static void run_token(const void *context, size_t item, size_t thread) {
    (void)thread;
    const token_task *task = context;
    task->function(task->running.now, task->running.op, task->running.now->first + item);
}

void for_each_token(const step *now, const op *op, token_function *function) {
    size_t tokens = now->count - now->first;
    run_tasks(now, run_token, &(token_task){{now, op}, function}, tokens, (uint64_t)tokens * op->operands[0].size);
}
