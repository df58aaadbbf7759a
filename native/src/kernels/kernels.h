// The inner loops, of which there is a set for each kind of processor.
//
// All sets are built from integers.inc and floats.inc, over vectors of LANES floats. They do the same operations in the
// same order, so they give the same bits.

#ifndef LLMC_KERNELS_H
#define LLMC_KERNELS_H

#include "../format.h"
#include "../names.h"

#include <stdbool.h>
#include <stddef.h>

#if defined(LLMC_COMPACT)
#define ALWAYS_INLINE static inline
#define UNROLL
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum {
    PREFETCH_DISTANCE = 2048, // bytes
    PRODUCT_ROWS = 6,         // that a float product keeps in registers
};

// A span of activations, rounded to int8.
typedef struct {
    float scale;
    float sum;      // of the integers
    int32_t offset; // a dot product starts from this, to cancel the constant that makes the weights unsigned
    int32_t unused;
    int8_t integers[];
} rounded_span;

static inline size_t rounded_span_bytes(size_t span) { return sizeof(rounded_span) + span; }

// c[row][vector] = the sum over k, in order, of a[row][k] * b[k][vector]. Strides count elements.
typedef struct {
    const float *a;
    const void *b;
    float *c;
    size_t a_stride, depth_stride, vector_stride, c_stride;
    size_t rows, depth, vectors;
    element_type type; // of b
    bool accumulate;   // the sums start from c
    uintptr_t ahead;   // as many bytes as b has are prefetched from here
} float_product;

// A panel's products with `count` inputs. Each place gets (the sum over the planes + bias) * factor + addend.
typedef struct {
    float *sums; // [count][planes][PANEL_ROWS]
    size_t count, planes, rows;
    const float *bias; // or NULL
    float factor;
    float *const *places;
    const float *const *addends; // or NULL
} panel_results;

// One token's update of up to LANES value channels of a head.
typedef struct {
    float *state;
    size_t key_size, columns, decay_step;
    const float *query, *key, *value, *decay, *beta;
    float *out;
} recurrence;

typedef struct {
    const char *name;
    // Writes `planes` rounded spans for each `span` values, `stride` bytes after those of the span before.
    void (*round_spans)(const float *x, size_t columns, size_t span, size_t planes, uint8_t *out, size_t stride);
    // Writes the results' sums. Each span's inputs are neighbours.
    void (*multiply_integers)(const matrix *weights, const uint8_t *panel, const uint8_t *inputs, size_t stride,
                              const panel_results *results);
    void (*multiply_floats)(const float_product *product);
    void (*finish_panel)(const panel_results *results);
    void (*activate)(unary_kind kind, const float *x, const float *multiplier, float *out, size_t count);
    void (*normalize)(const float *x, size_t count, bool centred, float epsilon, const float *gain, const float *bias,
                      float *out);
    // Writes exp(x - largest), and returns the sum of that.
    float (*exponentiate)(const float *x, size_t count, float *out, float *largest);
    // out = kept + faded * exp(exponent), for whole vectors.
    void (*add_faded)(const float *kept, const float *faded, float exponent, float *out, size_t count);
    void (*narrow)(const float *x, size_t count, element_type type, float scale, void *out);
    void (*recur)(const recurrence *update);
} kernel_set;

extern const kernel_set portable_kernels, avx2_kernels, avx512_kernels, dotprod_kernels;

// Returns the set of this name, or for NULL the fastest. Returns NULL if the processor cannot run it.
const kernel_set *find_kernels(const char *name);

#endif
