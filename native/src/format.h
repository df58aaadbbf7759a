// The layout of a model's file, which is little-endian: a header, the states, the programs, the ops, then the weights.
// llmc/targets/native/format.py writes it.

#ifndef LLMC_FORMAT_H
#define LLMC_FORMAT_H

#include <stdint.h>

#define FILE_MAGIC "llmc-cpu"

enum {
    FORMAT_VERSION = 1,
    LANES = 16,      // floats in a vector, on every processor
    PANEL_ROWS = 32, // rows of a matrix that are stored interleaved
    OPERANDS = 6,
};

typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t vocabulary, logits, context;
    uint32_t step;            // the most tokens that run at once
    uint32_t position_switch; // LongRoPE's, or 0
    uint32_t width;           // floats of buffer for each token of a step
    uint32_t states, programs, ops;
    uint8_t identity[16]; // a hash of the model, which ties snapshots to it
    uint64_t size;        // of the file
} file_header;

// KEYS       [heads][slots / LANES][size][LANES]
// VALUES     [heads][slots][size, padded to whole vectors]
// RECURRENT  heads * size floats
typedef enum { STATE_KEYS, STATE_VALUES, STATE_RECURRENT, STATE_KINDS } state_kind;
typedef enum { TYPE_FLOAT32, TYPE_FLOAT16, TYPE_INT8, TYPES } element_type;

typedef struct {
    uint32_t kind, type, heads, size;
    uint32_t slots;  // position p is in slot p % slots
    uint32_t window; // how many of the latest positions are read, if the state is a ring; else 0
    float scale;     // what a stored 1 stands for
    uint32_t unused;
} state_entry;

// The first program is the base model. Each adapter has another.
typedef struct {
    char name[120];
    uint32_t first_op, ops;
} program_entry;

typedef enum { SPACE_NONE, SPACE_STEP, SPACE_FILE, SPACE_LOGITS } operand_space;

// `size` floats for each token. Indices are floats too.
//
// STEP    from base * tokens + token * stride + column, in the step's buffer
// FILE    from byte `base` of the file, for every token
// LOGITS  from `column` of the token's row in the caller's array
typedef struct {
    uint64_t base;
    uint32_t space, stride, column, size;
    uint32_t steps[3]; // between neighbours along each of an elementwise op's `dims`
    uint32_t unused;
} operand;

// Each expert is a run of panels, and a panel holds `height` rows.
//
// Floats: for each column, a value for each row.
// Integers: for each group of columns, a float16 scale for each row, perhaps a float16 zero point for each, and then
// the group's spans. A span is 32 or 64 columns, stored in runs of 4 bytes for each row. A run holds four signed 8-bit
// weights, or eight 4-bit ones, each stored as its value plus 8, with the first four in the low nibbles.
typedef struct {
    uint64_t offset;
    uint32_t rows, columns, experts; // `rows` are one expert's
    uint32_t bits, height;
    uint32_t span, spans_per_group, zero_points;
} matrix;

// Operand 0 is the result. Each op's file in ops/ lists its other operands and its dims.
typedef enum {
    OP_LOOKUP,
    OP_POSITION,
    OP_LINEAR,
    OP_UNARY,
    OP_BINARY,
    OP_REDUCE,
    OP_NORM,
    OP_SOFTMAX,
    OP_TOP_K,
    OP_GATHER,
    OP_ROPE,
    OP_STORE,
    OP_ATTENTION,
    OP_CONVOLUTION,
    OP_RECURRENCE,
    OP_KINDS,
} op_kind;

// The kernel sets compute those before UNARY_COPY.
typedef enum {
    UNARY_EXP,
    UNARY_SIGMOID,
    UNARY_SILU,
    UNARY_TANH,
    UNARY_ERF,
    UNARY_GELU,
    UNARY_GELU_TANH,
    UNARY_RELU,
    UNARY_COPY,
    UNARY_NEG,
    UNARY_ABS,
    UNARY_LOG,
    UNARY_SQRT,
    UNARY_RSQRT,
    UNARY_SOFTPLUS,
    UNARY_ROUND,
    UNARY_KINDS,
} unary_kind;

typedef enum {
    BINARY_ADD,
    BINARY_SUB,
    BINARY_MUL,
    BINARY_DIV,
    BINARY_POW,
    BINARY_MAXIMUM,
    BINARY_MINIMUM,
    BINARY_KINDS,
} binary_kind;

typedef enum { REDUCE_SUM, REDUCE_MEAN, REDUCE_MAX, REDUCE_KINDS } reduce_kind;

typedef struct {
    uint32_t kind, variant;
    uint32_t kept_only; // no state depends on it, so it runs only for the tokens whose logits are wanted
    uint32_t state;     // an index. A KV cache's values are the state after its keys
    uint32_t dims[4];
    float factors[2];
    operand operands[OPERANDS];
    matrix matrix;
} op;

_Static_assert(sizeof(file_header) == 72 && sizeof(state_entry) == 32 && sizeof(program_entry) == 128, "no padding");
_Static_assert(sizeof(operand) == 40 && sizeof(matrix) == 40 && sizeof(op) == 320, "no padding");

#endif
