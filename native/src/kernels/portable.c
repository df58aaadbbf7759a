// The kernels in plain C. They define each vector operation, and are the reference for the other sets.

#define LLMC_COMPACT 1 // nothing here fits in registers, so unrolling would gain nothing
#include "kernels.h"

#include "../numbers.h"

#include <math.h>

#define PRODUCT_VECTORS(rows) 1
enum { TILE_INPUTS = 1, TILE_VECTORS = 1 };

typedef struct {
    float lane[LANES];
} vf;

#if defined(__MINGW32__)
// MinGW's fmaf rounds more than once. A double that is rounded to odd gives the right float.
static float exact_fmaf(float a, float b, float c) {
    double product = (double)a * b, sum = product + c, from_c = sum - product;
    double error = (product - (sum - from_c)) + (c - from_c);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if ((error > 0 || error < 0) && bits % 2 == 0)
        bits = (error > 0) == (sum > 0) ? bits + 1 : bits - 1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
}
#define fmaf exact_fmaf
#endif

#define EACH_LANE(formula)                                                                                             \
    vf result;                                                                                                         \
    for (size_t i = 0; i < LANES; i++)                                                                                 \
        result.lane[i] = formula;                                                                                      \
    return result

static vf vf_set(float x) { EACH_LANE(x); }
static vf vf_load(const float *x) { EACH_LANE(x[i]); }
static vf vf_load_halves(const uint8_t *x) { EACH_LANE(from_half(x + 2 * i)); }
static vf vf_load_bytes(const uint8_t *x) { EACH_LANE((int8_t)x[i]); }
static vf vf_add(vf a, vf b) { EACH_LANE(a.lane[i] + b.lane[i]); }
static vf vf_sub(vf a, vf b) { EACH_LANE(a.lane[i] - b.lane[i]); }
static vf vf_mul(vf a, vf b) { EACH_LANE(a.lane[i] * b.lane[i]); }
static vf vf_div(vf a, vf b) { EACH_LANE(a.lane[i] / b.lane[i]); }
static vf vf_fma(vf a, vf b, vf c) { EACH_LANE(fmaf(a.lane[i], b.lane[i], c.lane[i])); }
static vf vf_abs(vf x) { EACH_LANE(fabsf(x.lane[i])); }
// These two return b if it is NaN.
static vf vf_max(vf a, vf b) { EACH_LANE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
static vf vf_min(vf a, vf b) { EACH_LANE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
static vf vf_flip_sign(vf x, vf by) { EACH_LANE(signbit(by.lane[i]) ? -x.lane[i] : x.lane[i]); }
// Returns the power of two whose biased exponent is in the low bits of x.
static vf vf_as_exponent(vf x) { EACH_LANE(float_of(bits_of(x.lane[i]) << 23)); }

static void vf_store(float *out, vf x) { memcpy(out, x.lane, sizeof x.lane); }

static void vf_store_halves(void *out, vf x) {
    uint16_t halves[LANES];
    for (size_t i = 0; i < LANES; i++)
        halves[i] = to_half(x.lane[i]);
    memcpy(out, halves, sizeof halves);
}

// For whole numbers within ±127.
static void vf_store_bytes(void *out, vf x) {
    for (size_t i = 0; i < LANES; i++)
        ((int8_t *)out)[i] = fabsf(x.lane[i]) <= 127 ? (int8_t)x.lane[i] : 0;
}

static void vf_fold_sum(vf x, float four[4]) {
    for (size_t i = 0; i < 4; i++)
        four[i] = (x.lane[i] + x.lane[i + 8]) + (x.lane[i + 4] + x.lane[i + 12]);
}

static float vf_largest(vf x) {
    float largest = x.lane[0];
    for (size_t i = 1; i < LANES; i++)
        largest = x.lane[i] > largest ? x.lane[i] : largest;
    return largest;
}

typedef struct {
    int8_t weights[4 * LANES];
} vb;

typedef const int8_t *vx;

typedef struct {
    int32_t lane[LANES];
} vi;

static vb vb_load(const uint8_t *stored) {
    vb bytes;
    memcpy(bytes.weights, stored, sizeof bytes.weights);
    return bytes;
}

static vb nibbles(vb bytes, int shift) {
    for (size_t i = 0; i < sizeof bytes.weights; i++)
        bytes.weights[i] = (int8_t)(((uint8_t)bytes.weights[i] >> shift & 15) - 8);
    return bytes;
}

static vb vb_low(vb bytes) { return nibbles(bytes, 0); }
static vb vb_high(vb bytes) { return nibbles(bytes, 4); }
static vb vb_whole(vb bytes) { return bytes; }
static vx vx_load(const int8_t *four) { return four; }

// Takes the sums of the first two and of the last two of each four activations. Signed weights need no offset.
static int32_t dot_offset(int32_t front, int32_t back) {
    (void)front, (void)back;
    return 0;
}

static vi vi_start(int32_t offset, bool wide) {
    (void)offset, (void)wide;
    return (vi){{0}};
}

static vi vi_dot(vi dots, vb bytes, vx four, bool wide) {
    (void)wide;
    for (size_t i = 0; i < LANES; i++)
        for (size_t column = 0; column < 4; column++)
            dots.lane[i] += bytes.weights[4 * i + column] * four[column];
    return dots;
}

static vf vi_finish(vi dots, bool wide) {
    (void)wide;
    EACH_LANE((float)dots.lane[i]);
}

#include "floats.inc"
#include "integers.inc"

const kernel_set portable_kernels = KERNEL_SET("portable");
