// Ops that work along an axis of one token's values. Operand 1 is dims[0] rows of dims[1] values.

#include "ops.h"

#include <math.h>

static uint64_t input_size(const op *op) { return (uint64_t)op->dims[0] * op->dims[1]; }

// NORM: RMSNorm with epsilon factors[0], or with `variant` LayerNorm. Operands 2 and 3 are an optional gain and bias.

static bool check_norm(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    return holds(op, 0, input_size(op)) && holds(op, 1, input_size(op)) && may_hold(op, 2, op->dims[1]) &&
           may_hold(op, 3, op->dims[1]);
}

static void normalize(const step *now, const op *op, size_t token) {
    size_t size = op->dims[1];
    const float *gain = values_of(now, op, 2, token), *bias = values_of(now, op, 3, token);
    for (size_t row = 0; row < op->dims[0]; row++)
        now->model->kernels->normalize(values_of(now, op, 1, token) + row * size, size, op->variant, op->factors[0],
                                       gain, bias, values_of(now, op, 0, token) + row * size);
}

static void run_norm(const step *now, const op *op) { for_each_token(now, op, normalize); }

const op_type norm_op = {check_norm, run_norm};

// SOFTMAX

static bool check_softmax(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    return holds(op, 0, input_size(op)) && holds(op, 1, input_size(op));
}

static void softmax(const step *now, const op *op, size_t token) {
    size_t size = op->dims[1];
    for (size_t row = 0; row < op->dims[0]; row++) {
        float *out = values_of(now, op, 0, token) + row * size, largest;
        float total = now->model->kernels->exponentiate(values_of(now, op, 1, token) + row * size, size, out, &largest);
        for (size_t index = 0; index < size; index++)
            out[index] /= total;
    }
}

static void run_softmax(const step *now, const op *op) { for_each_token(now, op, softmax); }

const op_type softmax_op = {check_softmax, run_softmax};

// TOP_K: the indices of each row's dims[2] largest values, the largest first. Of equal values the earlier comes first.

static bool check_top_k(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    return op->dims[2] <= op->dims[1] && holds(op, 0, (uint64_t)op->dims[0] * op->dims[2]) &&
           holds(op, 1, input_size(op));
}

static void top_k(const step *now, const op *op, size_t token) {
    size_t size = op->dims[1], k = op->dims[2];
    for (size_t row = 0; row < op->dims[0]; row++) {
        const float *x = values_of(now, op, 1, token) + row * size;
        float *best = values_of(now, op, 0, token) + row * k;
        for (size_t index = 0; index < size; index++) {
            size_t place = smaller(index, k);
            for (; place && x[index] > x[index_below(best[place - 1], size)]; place--)
                if (place < k)
                    best[place] = best[place - 1];
            if (place < k)
                best[place] = (float)index;
        }
    }
}

static void run_top_k(const step *now, const op *op) { for_each_token(now, op, top_k); }

const op_type top_k_op = {check_top_k, run_top_k};

// GATHER: each row's values at dims[2] indices from operand 2. With `variant`, all rows have the same indices.

static bool check_gather(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    uint64_t results = (uint64_t)op->dims[0] * op->dims[2];
    return holds(op, 0, results) && holds(op, 1, input_size(op)) && holds(op, 2, op->variant ? op->dims[2] : results);
}

static void gather(const step *now, const op *op, size_t token) {
    size_t size = op->dims[1], count = op->dims[2];
    for (size_t row = 0; row < op->dims[0]; row++) {
        const float *x = values_of(now, op, 1, token) + row * size;
        const float *indices = values_of(now, op, 2, token) + (op->variant ? 0 : row * count);
        float *out = values_of(now, op, 0, token) + row * count;
        for (size_t index = 0; index < count; index++)
            out[index] = x[index_below(indices[index], size)];
    }
}

static void run_gather(const step *now, const op *op) { for_each_token(now, op, gather); }

const op_type gather_op = {check_gather, run_gather};

// REDUCE: the `variant` over the middle axis of [dims[0], dims[1], dims[2]]. A sum may have weights in operand 2.

static bool check_reduce(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)model, (void)scratch;
    return op->variant < REDUCE_KINDS && holds(op, 0, (uint64_t)op->dims[0] * op->dims[2]) &&
           holds(op, 1, times(input_size(op), op->dims[2])) && may_hold(op, 2, op->dims[1]);
}

static void reduce(const step *now, const op *op, size_t token) {
    size_t size = op->dims[1], inner = op->dims[2];
    const float *x = values_of(now, op, 1, token), *weights = values_of(now, op, 2, token);
    float *out = values_of(now, op, 0, token);
    for (size_t row = 0; row < op->dims[0]; row++, out += inner) {
        for (size_t index = 0; index < inner; index++)
            out[index] = op->variant == REDUCE_MAX ? -INFINITY : 0;
        for (size_t place = 0; place < size; place++, x += inner) {
            float weight = weights ? weights[place] : 1;
            if (op->variant == REDUCE_MAX)
                for (size_t index = 0; index < inner; index++)
                    out[index] = x[index] > out[index] || isnan(x[index]) ? x[index] : out[index];
            else
                for (size_t index = 0; index < inner; index++)
                    out[index] += weight * x[index];
        }
        for (size_t index = 0; op->variant == REDUCE_MEAN && index < inner; index++)
            out[index] /= (float)size;
    }
}

static void run_reduce(const step *now, const op *op) { for_each_token(now, op, reduce); }

const op_type reduce_op = {check_reduce, run_reduce};
