// The ops that read a row of a table: by token, or by position.

#include "matrix.h"

#include "../platform.h"

// LOOKUP: the token's row of the matrix.

static bool check_lookup(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    const matrix *table = &op->matrix;
    return is_valid_matrix(model, table) && table->rows >= model->header.vocabulary && holds(op, 0, table->columns);
}

static void read_floats(const matrix *table, const uint8_t *panel, size_t row, float *out) {
    for (size_t column = 0; column < table->columns; column++) {
        const uint8_t *value = panel + (column * table->height + row) * table->bits / 8;
        out[column] = table->bits == 16 ? from_half(value) : *(const float *)value;
    }
}

static void read_integers(const matrix *table, const uint8_t *next, size_t row, float *out) {
    size_t height = table->height, in_run = 32 / table->bits;
    uint64_t group = (uint64_t)table->span * table->spans_per_group;
    for (uint64_t start = 0; start < table->columns; start += group) {
        float scale = from_half(next + 2 * row), zero = table->zero_points ? from_half(next + 2 * (height + row)) : 0;
        next += height * group_header_bytes(table);
        size_t end = start + group < table->columns ? (size_t)(start + group) : table->columns;
        for (size_t column = (size_t)start; column < end; column += in_run, next += 4 * height) {
            for (size_t place = 0; place < smaller(in_run, end - column); place++) {
                uint8_t byte = next[4 * row + place % 4];
                int integer = table->bits == 8 ? (int8_t)byte : (byte >> (place & 4) & 15) - 8;
                out[column + place] = ((float)integer - zero) * scale;
            }
        }
    }
}

static void look_up(const step *now, const op *op, size_t token) {
    const matrix *table = &op->matrix;
    size_t row = (size_t)now->tokens[token];
    const uint8_t *panel = now->model->file + table->offset + row / table->height * panel_bytes(table);
    (has_integers(table) ? read_integers : read_floats)(table, panel, row % table->height,
                                                        values_of(now, op, 0, token));
    if (now->model->stream_weights)
        release_pages(now->model->file, now->model->file_size);
}

static void run_lookup(const step *now, const op *op) { for_each_token(now, op, look_up); }

const op_type lookup_op = {check_lookup, run_lookup};

// Position tables have dims[0] values a row. For a text past LongRoPE's switch, they start dims[1] rows later.

static bool holds_positions(const llmc_model *model, const op *op, size_t index) {
    return holds(op, index, (uint64_t)op->dims[0] * (model->header.context + op->dims[1]));
}

static const float *position_row(const step *now, const op *op, size_t index, size_t token) {
    size_t row = now->start + token + (now->model->is_long ? op->dims[1] : 0);
    return values_of(now, op, index, token) + row * op->dims[0];
}

// POSITION: the token's row of the table in operand 1.

static bool check_position(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    return holds(op, 0, op->dims[0]) && holds_positions(model, op, 1);
}

static void copy_position(const step *now, const op *op, size_t token) {
    memmove(values_of(now, op, 0, token), position_row(now, op, 1, token), op->dims[0] * sizeof(float));
}

static void run_position(const step *now, const op *op) { for_each_token(now, op, copy_position); }

const op_type position_op = {check_position, run_position};

// ROPE: rotates operand 1, which is dims[2] heads of dims[3] values, by the cosines and sines in operands 2 and 3.
// With `variant`, a pair's values are neighbours.

static bool check_rope(const llmc_model *model, const op *op, scratch_size *scratch) {
    (void)scratch;
    uint64_t size = (uint64_t)op->dims[2] * op->dims[3];
    return 2 * op->dims[0] <= op->dims[3] && holds(op, 0, size) && holds(op, 1, size) &&
           holds_positions(model, op, 2) && holds_positions(model, op, 3);
}

static inline void turn_pairs(float *out, const float *x, const float *cos, const float *sin, size_t pairs, size_t step,
                              size_t apart) {
    for (size_t pair = 0; pair < pairs; pair++) {
        float a = x[pair * step], b = x[pair * step + apart], c = cos[pair], s = sin[pair];
        out[pair * step] = a * c - b * s;
        out[pair * step + apart] = b * c + a * s;
    }
}

static void rotate(const step *now, const op *op, size_t token) {
    size_t pairs = op->dims[0], size = op->dims[3];
    const float *x = values_of(now, op, 1, token);
    const float *cos = position_row(now, op, 2, token), *sin = position_row(now, op, 3, token);
    float *out = values_of(now, op, 0, token);
    for (size_t head = 0; head < op->dims[2]; head++, x += size, out += size) {
        if (op->variant)
            turn_pairs(out, x, cos, sin, pairs, 2, 1);
        else
            turn_pairs(out, x, cos, sin, pairs, 1, pairs);
        if (size > 2 * pairs)
            memmove(out + 2 * pairs, x + 2 * pairs, (size - 2 * pairs) * sizeof(float));
    }
}

static void run_rope(const step *now, const op *op) { for_each_token(now, op, rotate); }

const op_type rope_op = {check_rope, run_rope};
