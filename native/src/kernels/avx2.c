// The kernels for AVX2 with FMA and F16C. A vector is two registers.

#include "kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>
#include <string.h>

#define PRODUCT_VECTORS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)
enum { TILE_INPUTS = 4, TILE_VECTORS = 1 };

typedef struct {
    __m256 low, high;
} vf;

typedef struct {
    __m256i low, high;
} vi, vb;

typedef __m256i vx;

#define BINARY(name, instruction)                                                                                      \
    ALWAYS_INLINE vf name(vf a, vf b) { return (vf){instruction(a.low, b.low), instruction(a.high, b.high)}; }

BINARY(vf_add, _mm256_add_ps)
BINARY(vf_sub, _mm256_sub_ps)
BINARY(vf_mul, _mm256_mul_ps)
BINARY(vf_div, _mm256_div_ps)
BINARY(vf_max, _mm256_max_ps)
BINARY(vf_min, _mm256_min_ps)
BINARY(vf_and, _mm256_and_ps)
BINARY(vf_and_not, _mm256_andnot_ps)
BINARY(vf_xor, _mm256_xor_ps)

ALWAYS_INLINE vf vf_set(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
ALWAYS_INLINE vf vf_load(const float *x) { return (vf){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
ALWAYS_INLINE vf vf_abs(vf x) { return vf_and_not(vf_set(-0.0f), x); }
ALWAYS_INLINE vf vf_flip_sign(vf x, vf by) { return vf_xor(x, vf_and(by, vf_set(-0.0f))); }

ALWAYS_INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

ALWAYS_INLINE __m256 as_exponent(__m256 x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}
ALWAYS_INLINE vf vf_as_exponent(vf x) { return (vf){as_exponent(x.low), as_exponent(x.high)}; }

ALWAYS_INLINE __m256 load_halves(const void *x) { return _mm256_cvtph_ps(_mm_loadu_si128(x)); }
ALWAYS_INLINE vf vf_load_halves(const uint8_t *x) { return (vf){load_halves(x), load_halves(x + 16)}; }

ALWAYS_INLINE __m256 load_bytes(const void *x) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)x)));
}
ALWAYS_INLINE vf vf_load_bytes(const uint8_t *x) { return (vf){load_bytes(x), load_bytes(x + 8)}; }

ALWAYS_INLINE void vf_store(float *out, vf x) {
    _mm256_storeu_ps(out, x.low);
    _mm256_storeu_ps(out + 8, x.high);
}

ALWAYS_INLINE void vf_store_halves(void *out, vf x) {
    __m128i low = _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT);
    _mm256_storeu_si256(out, _mm256_set_m128i(_mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT), low));
}

ALWAYS_INLINE void vf_store_bytes(void *out, vf x) {
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high));
    __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storeu_si128(out, _mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

ALWAYS_INLINE void vf_fold_sum(vf x, float four[4]) {
    __m256 eight = _mm256_add_ps(x.low, x.high);
    _mm_storeu_ps(four, _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)));
}

ALWAYS_INLINE float vf_largest(vf x) {
    __m256 eight = _mm256_max_ps(x.low, x.high);
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

ALWAYS_INLINE vb vb_load(const uint8_t *stored) {
    return (vb){_mm256_loadu_si256((const void *)stored), _mm256_loadu_si256((const void *)(stored + 32))};
}

ALWAYS_INLINE vb vb_low(vb bytes) {
    return (vb){_mm256_and_si256(bytes.low, _mm256_set1_epi8(15)), _mm256_and_si256(bytes.high, _mm256_set1_epi8(15))};
}

ALWAYS_INLINE vb vb_high(vb bytes) {
    return vb_low((vb){_mm256_srli_epi16(bytes.low, 4), _mm256_srli_epi16(bytes.high, 4)});
}

ALWAYS_INLINE vb vb_whole(vb bytes) { return bytes; }

ALWAYS_INLINE vx vx_load(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return _mm256_set1_epi32(word);
}

// With 4-bit weights, a row's sum is kept in two 16-bit halves. They may wrap on the way, but each ends within
// 32 * 8 * 127, so the result is exact.
ALWAYS_INLINE int32_t dot_offset(int32_t front, int32_t back) {
    return (int32_t)((uint16_t)(-8 * front) | (uint32_t)(uint16_t)(-8 * back) << 16);
}

ALWAYS_INLINE vi vi_start(int32_t offset, bool wide) {
    return (vi){_mm256_set1_epi32(wide ? 0 : offset), _mm256_set1_epi32(wide ? 0 : offset)};
}

ALWAYS_INLINE __m256i add_halves(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

ALWAYS_INLINE __m256i dot(__m256i dots, __m256i weights, vx four, bool wide) {
    if (wide) { // the instruction needs one side unsigned, so the weights' signs move to the activations
        __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(four, weights));
        dots = _mm256_add_epi32(dots, add_halves(pairs));
    } else {
        dots = _mm256_add_epi16(dots, _mm256_maddubs_epi16(weights, four));
    }
    // Keeps the compiler from regrouping the additions, which spills registers.
    __asm__("" : "+x"(dots));
    return dots;
}

ALWAYS_INLINE vi vi_dot(vi dots, vb weights, vx four, bool wide) {
    return (vi){dot(dots.low, weights.low, four, wide), dot(dots.high, weights.high, four, wide)};
}

ALWAYS_INLINE vf vi_finish(vi dots, bool wide) {
    return (vf){_mm256_cvtepi32_ps(wide ? dots.low : add_halves(dots.low)),
                _mm256_cvtepi32_ps(wide ? dots.high : add_halves(dots.high))};
}

#include "floats.inc"
#include "integers.inc"

const kernel_set avx2_kernels = KERNEL_SET("avx2");

#endif
