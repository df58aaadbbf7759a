// The ops with a recurrent state. They take one token after another, and threads share out the channels.

#include "ops.h"

static float *state_values(const running *task) { return (float *)task->now->model->states[task->op->state].data; }

// CONVOLUTION: filters each channel of operand 1 with the taps [tap][channel] in operand 2, and adds the optional bias
// in operand 3. The state is the latest inputs, [tap - 1][channel], with position p in row p % (taps - 1).

enum { CHANNELS_AT_ONCE = 256 };

static bool check_convolution(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    const state_entry *kept = state_of(model, op, 0, STATE_RECURRENT);
    return kept && !op->kept_only && holds(op, 0, kept->size) && holds(op, 1, kept->size) &&
           holds(op, 2, ((uint64_t)kept->heads + 1) * kept->size) && may_hold(op, 3, kept->size);
}

static void convolve(const void *context, size_t item, size_t thread) {
    (void)thread;
    const running *task = context;
    const step *now = task->now;
    const state_entry *entry = &now->model->states[task->op->state].entry;
    size_t earlier = entry->heads, channels = entry->size, first = item * CHANNELS_AT_ONCE;
    size_t count = smaller(CHANNELS_AT_ONCE, channels - first);
    float *latest = state_values(task) + first;
    for (size_t row = 0; now->start == 0 && row < earlier; row++)
        memset(latest + row * channels, 0, count * sizeof(float));
    for (size_t token = 0; token < now->count; token++) {
        const float *x = values_of(now, task->op, 1, token) + first, *taps = values_of(now, task->op, 2, token) + first;
        const float *bias = values_of(now, task->op, 3, token);
        float *out = values_of(now, task->op, 0, token) + first;
        size_t oldest = (now->start + token) % earlier;
        for (size_t index = 0; index < count; index++)
            out[index] = x[index] * taps[earlier * channels + index];
        for (size_t tap = 0; tap < earlier; tap++) {
            const float *input = latest + (oldest + tap) % earlier * channels;
            for (size_t index = 0; index < count; index++)
                out[index] += input[index] * taps[tap * channels + index];
        }
        for (size_t index = 0; bias && index < count; index++)
            out[index] += bias[first + index];
        memcpy(latest + oldest * channels, x, count * sizeof(float));
    }
}

static void run_convolution(const step *now, const op *op) {
    size_t channels = now->model->states[op->state].entry.size;
    run_tasks(now, convolve, &(running){now, op}, parts_of(channels, CHANNELS_AT_ONCE), 4 * now->count * channels);
}

const op_type convolution_op = {check_convolution, run_convolution};

// RECURRENCE: linear attention, with the delta rule if there is a beta. The dims are the number of key heads, their
// size, the number of value heads and theirs. With `variant`, each key channel has a decay of its own.
// The state is [value head][vector of value channels][key channel][LANES].

enum { QUERY = 1, KEY, VALUE, DECAY, BETA };

static bool check_recurrence(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    const state_entry *kept = state_of(model, op, 0, STATE_RECURRENT);
    uint64_t heads = op->dims[2], keys = (uint64_t)op->dims[0] * op->dims[1], values = heads * op->dims[3];
    return kept && !op->kept_only && holds(op, QUERY, keys) && holds(op, KEY, keys) && heads % op->dims[0] == 0 &&
           holds(op, 0, values) && holds(op, VALUE, values) &&
           holds(op, DECAY, heads * (op->variant ? op->dims[1] : 1)) && may_hold(op, BETA, heads) &&
           kept->heads == heads && kept->size == op->dims[1] * round_up(op->dims[3], LANES);
}

static void recur(const void *context, size_t item, size_t thread) {
    (void)thread;
    const running *task = context;
    const step *now = task->now;
    const op *op = task->op;
    size_t key_size = op->dims[1], value_size = op->dims[3], vectors = parts_of(value_size, LANES);
    size_t head = item / vectors, column = item % vectors * LANES, key = head / (op->dims[2] / op->dims[0]) * key_size;
    float *state = state_values(task) + item * key_size * LANES;
    if (now->start == 0)
        memset(state, 0, key_size * LANES * sizeof(float));
    for (size_t token = 0; token < now->count; token++) {
        const float *beta = values_of(now, op, BETA, token);
        now->model->kernels->recur(&(recurrence){
            .state = state,
            .key_size = key_size,
            .columns = smaller(LANES, value_size - column),
            .query = values_of(now, op, QUERY, token) + key,
            .key = values_of(now, op, KEY, token) + key,
            .value = values_of(now, op, VALUE, token) + head * value_size + column,
            .decay = values_of(now, op, DECAY, token) + head * (op->variant ? key_size : 1),
            .decay_step = op->variant != 0,
            .beta = beta ? beta + head : NULL,
            .out = values_of(now, op, 0, token) + head * value_size + column,
        });
    }
}

static void run_recurrence(const step *now, const op *op) {
    size_t items = op->dims[2] * parts_of(op->dims[3], LANES);
    run_tasks(now, recur, &(running){now, op}, items, (uint64_t)now->count * items * op->dims[1] * LANES);
}

const op_type recurrence_op = {check_recurrence, run_recurrence};
