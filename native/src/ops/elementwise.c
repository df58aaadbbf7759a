// Elementwise ops. They walk dims[0..2], and each operand has its own step along each, so they also broadcast,
// transpose and slice.

#include "ops.h"

#include <math.h>

static bool stays_inside(const op *op, size_t index) {
    uint64_t last = 0, count = 1;
    for (size_t axis = 0; axis < 3; axis++) {
        count = times(count, op->dims[axis]);
        last += (uint64_t)(op->dims[axis] - 1u) * op->operands[index].steps[axis];
    }
    return count && count <= op->operands[0].size && holds(op, index, last + 1);
}

typedef void row_function(const step *now, const op *op, float *out, const float *a, const float *b);

static inline void for_each_row(const step *now, const op *op, size_t token, row_function *function) {
    for (size_t outer = 0; outer < op->dims[0]; outer++) {
        for (size_t middle = 0; middle < op->dims[1]; middle++) {
            float *rows[3];
            for (size_t index = 0; index < 3; index++) {
                const uint32_t *steps = op->operands[index].steps;
                float *values = values_of(now, op, index, token);
                rows[index] = values ? values + outer * steps[0] + middle * steps[1] : NULL;
            }
            function(now, op, rows[0], rows[1], rows[2]);
        }
    }
}

// UNARY: f(operand 1), with f the `variant`. The kernel sets' functions take rows without gaps, and multiply their
// result by operand 2 if there is one, as a gated MLP does.

static bool check_unary(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    bool gated = op->operands[2].space != SPACE_NONE;
    if (op->variant >= UNARY_KINDS || (gated && op->variant >= UNARY_COPY))
        return false;
    for (size_t index = 0; index < (gated ? 3u : 2u); index++)
        if (!stays_inside(op, index) || (op->variant < UNARY_COPY && op->operands[index].steps[2] != 1))
            return false;
    return true;
}

static float plain_function(unary_kind kind, float x) {
    switch (kind) {
    case UNARY_NEG:
        return -x;
    case UNARY_ABS:
        return fabsf(x);
    case UNARY_LOG:
        return logf(x);
    case UNARY_SQRT:
        return sqrtf(x);
    case UNARY_RSQRT:
        return 1 / sqrtf(x);
    case UNARY_SOFTPLUS:
        return x > 20 ? x : log1pf(expf(x));
    case UNARY_ROUND:
        return nearbyintf(x);
    default:
        return x;
    }
}

static void unary_row(const step *now, const op *op, float *out, const float *x, const float *multiplier) {
    size_t count = op->dims[2], out_step = op->operands[0].steps[2], step = op->operands[1].steps[2];
    if (op->variant < UNARY_COPY)
        now->model->kernels->activate(op->variant, x, multiplier, out, count);
    else if (op->variant == UNARY_COPY && step == 1 && out_step == 1)
        memmove(out, x, count * sizeof(float));
    else
        for (size_t index = 0; index < count; index++)
            out[index * out_step] = plain_function(op->variant, x[index * step]);
}

static void unary_token(const step *now, const op *op, size_t token) { for_each_row(now, op, token, unary_row); }

static void run_unary(const step *now, const op *op) { for_each_token(now, op, unary_token); }

const op_type unary_op = {check_unary, run_unary};

// BINARY: f(operand 1, operand 2), with f the `variant`. The result's rows have no gaps.

static bool check_binary(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    return op->variant < BINARY_KINDS && op->operands[0].steps[2] == 1 && stays_inside(op, 0) && stays_inside(op, 1) &&
           stays_inside(op, 2);
}

#define EACH(formula)                                                                                                  \
    for (size_t index = 0; index < count; index++) {                                                                   \
        float a = first[index * a_step], b = second[index * b_step];                                                   \
        out[index] = formula;                                                                                          \
    }                                                                                                                  \
    break

// Inlined with constant steps, so that the compiler vectorizes the usual cases.
ALWAYS_INLINE void combine(binary_kind kind, float *out, const float *first, size_t a_step, const float *second,
                           size_t b_step, size_t count) {
    switch (kind) {
    case BINARY_ADD:
        EACH(a + b);
    case BINARY_SUB:
        EACH(a - b);
    case BINARY_MUL:
        EACH(a * b);
    case BINARY_DIV:
        EACH(a / b);
    case BINARY_MAXIMUM:
        EACH(a > b || isnan(a) ? a : b);
    case BINARY_MINIMUM:
        EACH(a < b || isnan(a) ? a : b);
    default:
        EACH(b == 2 ? a * a : powf(a, b));
    }
}

static void binary_row(const step *now, const op *op, float *out, const float *a, const float *b) {
    (void)now;
    size_t a_step = op->operands[1].steps[2], b_step = op->operands[2].steps[2];
    if (a_step == 1 && b_step == 1)
        combine(op->variant, out, a, 1, b, 1, op->dims[2]);
    else if (a_step == 1 && b_step == 0)
        combine(op->variant, out, a, 1, b, 0, op->dims[2]);
    else
        combine(op->variant, out, a, a_step, b, b_step, op->dims[2]);
}

static void binary_token(const step *now, const op *op, size_t token) { for_each_row(now, op, token, binary_row); }

static void run_binary(const step *now, const op *op) { for_each_token(now, op, binary_token); }

const op_type binary_op = {check_binary, run_binary};
