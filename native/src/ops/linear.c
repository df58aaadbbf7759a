// LINEAR: (x Wᵀ + bias) * factors[0] + addend, with W the op's matrix, or with each of a token's chosen experts.
//
// dims[0] is the number of choices, or without experts of rows in x. With dims[1], each has its own x.
// `variant` is the number of int8 planes that x is rounded to: a second one holds the error of the first.

#include "matrix.h"

#include "../platform.h"

enum { X = 1, BIAS, ADDEND, CHOSEN };

enum {
    INPUTS_AT_ONCE = 128, // so that their sums stay in the first-level cache
    STREAMED_BYTES = 32 << 20,
};

// The inputs that one expert multiplies.
typedef struct {
    uint32_t expert, first, count;
} batch;

typedef struct {
    running running;
    size_t choices, planes;
    size_t panels, panel_bytes;
    size_t inputs;      // how many are prepared. In a step of one token, all its choices share one
    uint32_t *uses;     // token * choices + choice, sorted by expert
    batch *batches;     // of the experts that are in use
    uint8_t *prepared;  // the inputs in the order of `uses`: rows of floats, or [span][input][plane] rounded spans
    size_t span_stride; // bytes
} linear_task;

static uint64_t prepared_bytes(const op *op) {
    const matrix *weights = &op->matrix;
    return has_integers(weights) ? spans_of(weights) * op->variant * rounded_span_bytes(weights->span)
                                 : (uint64_t)weights->columns * sizeof(float);
}

static uint64_t routing_bytes(const op *op, uint64_t uses) {
    return round_up((uint64_t)op->matrix.experts * sizeof(batch) + 2 * uses * sizeof(uint32_t), CACHE_LINE);
}

static bool check(const llmc_model *model, const op *op, scratch_size *scratch) {
    const matrix *weights = &op->matrix;
    uint64_t choices = op->dims[0], results = choices * weights->rows, uses = choices * model->header.step;
    bool routed = op->operands[CHOSEN].space != SPACE_NONE;
    if (!is_valid_matrix(model, weights) || weights->height != PANEL_ROWS || uses > INT32_MAX)
        return false;
    if (op->variant != 1 && !(op->variant == 2 && has_integers(weights)))
        return false;
    scratch->shared = plus(routing_bytes(op, uses), times(uses, prepared_bytes(op)));
    scratch->per_thread = INPUTS_AT_ONCE * PANEL_ROWS * sizeof(float);
    return (routed ? holds(op, CHOSEN, choices) : weights->experts == 1) && holds(op, 0, results) &&
           holds(op, X, (op->dims[1] ? choices : 1) * weights->columns) && may_hold(op, ADDEND, results) &&
           may_hold(op, BIAS, (uint64_t)weights->experts * weights->rows);
}

// Sorts the uses by expert, by counting. Returns the number of experts that are in use.
static size_t route(linear_task *task, size_t uses) {
    const step *now = task->running.now;
    const op *op = task->running.op;
    size_t experts = op->matrix.experts, in_use = 0;
    uint32_t *expert_of = task->uses + uses;
    batch *batches = memset(task->batches, 0, experts * sizeof(batch));
    for (size_t token = now->first, use = 0; token < now->count; token++) {
        const float *chosen = values_of(now, op, CHOSEN, token);
        for (size_t choice = 0; choice < task->choices; choice++, use++)
            batches[expert_of[use] = chosen ? (uint32_t)index_below(chosen[choice], experts) : 0].count++;
    }
    for (uint32_t expert = 0, first = 0; expert < experts; expert++) {
        uint32_t count = batches[expert].count;
        batches[expert] = (batch){expert, first, 0};
        first += count;
    }
    for (uint32_t use = 0; use < uses; use++) {
        batch *own = &batches[expert_of[use]];
        task->uses[own->first + own->count++] = (uint32_t)(now->first * task->choices) + use;
    }
    for (size_t expert = 0; expert < experts; expert++)
        if (batches[expert].count)
            batches[in_use++] = batches[expert];
    return in_use;
}

static void prepare_input(const void *context, size_t input, size_t thread) {
    (void)thread;
    const linear_task *task = context;
    const step *now = task->running.now;
    const op *op = task->running.op;
    const matrix *weights = &op->matrix;
    size_t use = task->uses[input], columns = weights->columns;
    const float *x = values_of(now, op, X, use / task->choices) + (op->dims[1] ? use % task->choices * columns : 0);
    if (has_integers(weights)) {
        uint8_t *first_span = task->prepared + input * task->planes * rounded_span_bytes(weights->span);
        now->model->kernels->round_spans(x, columns, weights->span, task->planes, first_span, task->span_stride);
    } else {
        memcpy(task->prepared + input * columns * sizeof(float), x, columns * sizeof(float));
    }
}

static void multiply(const linear_task *task, const uint8_t *panel, size_t first, const panel_results *results) {
    const kernel_set *kernels = task->running.now->model->kernels;
    const matrix *weights = &task->running.op->matrix;
    if (has_integers(weights)) {
        const uint8_t *inputs = task->prepared + first * results->planes * rounded_span_bytes(weights->span);
        kernels->multiply_integers(weights, panel, inputs, task->span_stride, results);
        return;
    }
    kernels->multiply_floats(&(float_product){
        .a = (const float *)task->prepared + first * weights->columns,
        .a_stride = weights->columns,
        .b = panel,
        .type = weights->bits == 16 ? TYPE_FLOAT16 : TYPE_FLOAT32,
        .depth_stride = PANEL_ROWS,
        .vector_stride = LANES,
        .c = results->sums,
        .c_stride = PANEL_ROWS,
        .rows = results->count,
        .depth = weights->columns,
        .vectors = PANEL_ROWS / LANES,
        .ahead = (uintptr_t)panel + PREFETCH_DISTANCE,
    });
}

static void run_panel(const void *context, size_t item, size_t thread) {
    const linear_task *task = context;
    const step *now = task->running.now;
    const op *op = task->running.op;
    const batch *own = &task->batches[item / task->panels];
    size_t index = item % task->panels, row = index * PANEL_ROWS, rows = op->matrix.rows;
    const uint8_t *panel =
        now->model->file + op->matrix.offset + (own->expert * task->panels + index) * task->panel_bytes;
    const float *bias = values_of(now, op, BIAS, now->first);
    float *places[INPUTS_AT_ONCE];
    const float *addends[INPUTS_AT_ONCE];
    panel_results results = {
        .sums = scratch_of(now, thread),
        .planes = task->planes,
        .rows = smaller(PANEL_ROWS, rows - row),
        .bias = bias ? bias + own->expert * rows + row : NULL,
        .factor = op->factors[0],
        .places = places,
        .addends = op->operands[ADDEND].space == SPACE_NONE ? NULL : addends,
    };
    size_t batches = parts_of(own->count * task->planes, INPUTS_AT_ONCE), at_once = parts_of(own->count, batches);
    for (size_t first = own->first, end = first + own->count; first < end; first += at_once) {
        results.count = smaller(at_once, end - first);
        for (size_t input = 0; input < results.count; input++) {
            uint32_t use = task->uses[first + input], choices = (uint32_t)task->choices;
            size_t token = choices == 1 ? use : use / choices, column = (use - token * choices) * rows + row;
            places[input] = values_of(now, op, 0, token) + column;
            addends[input] = results.addends ? values_of(now, op, ADDEND, token) + column : NULL;
        }
        multiply(task, panel, task->inputs == 1 ? 0 : first, &results);
        now->model->kernels->finish_panel(&results);
    }
}

static void run(const step *now, const op *op) {
    const llmc_model *model = now->model;
    const matrix *weights = &op->matrix;
    size_t tokens = now->count - now->first, uses = tokens * op->dims[0];
    linear_task task = {
        .running = {now, op},
        .choices = op->dims[0],
        .planes = op->variant,
        .panels = panels_of(weights),
        .panel_bytes = panel_bytes(weights),
        .batches = (batch *)model->shared_scratch,
        .uses = (uint32_t *)(model->shared_scratch + weights->experts * sizeof(batch)),
        .prepared = model->shared_scratch + routing_bytes(op, uses),
    };
    size_t in_use = route(&task, uses), items = in_use * task.panels;
    task.inputs = tokens == 1 && !op->dims[1] && in_use == uses ? 1 : uses;
    task.span_stride = task.inputs * task.planes * rounded_span_bytes(weights->span);
    run_tasks(now, prepare_input, &task, task.inputs, (uint64_t)task.inputs * weights->columns);

    size_t at_once = model->stream_weights ? parts_of(STREAMED_BYTES, task.panel_bytes) : items;
    for (size_t first = 0; first < items; first += at_once) {
        pool_run(model->pool, run_panel, &task, first, smaller(first + at_once, items));
        if (model->stream_weights)
            release_pages(model->file, model->file_size);
    }
}

const op_type linear_op = {check, run};
