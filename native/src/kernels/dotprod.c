// The kernels for 64-bit Arm with the dot product extension. A vector is four registers.

#include "kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>
#include <string.h>

#define PRODUCT_VECTORS(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)
enum { TILE_INPUTS = 4, TILE_VECTORS = 1 };

typedef struct {
    float32x4_t part[4];
} vf;

typedef struct {
    int32x4_t part[4];
} vi;

typedef struct {
    int8x16_t part[4];
} vb;

typedef int8x16_t vx;

#define EACH_PART(type, formula)                                                                                       \
    type result;                                                                                                       \
    UNROLL for (size_t i = 0; i < 4; i++) { result.part[i] = formula; }                                                \
    return result

ALWAYS_INLINE vf vf_set(float x) { EACH_PART(vf, vdupq_n_f32(x)); }
ALWAYS_INLINE vf vf_load(const float *x) { EACH_PART(vf, vld1q_f32(x + 4 * i)); }
ALWAYS_INLINE vf vf_add(vf a, vf b) { EACH_PART(vf, vaddq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_sub(vf a, vf b) { EACH_PART(vf, vsubq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_mul(vf a, vf b) { EACH_PART(vf, vmulq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_div(vf a, vf b) { EACH_PART(vf, vdivq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_max(vf a, vf b) { EACH_PART(vf, vmaxq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_min(vf a, vf b) { EACH_PART(vf, vminq_f32(a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_fma(vf a, vf b, vf c) { EACH_PART(vf, vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
ALWAYS_INLINE vf vf_abs(vf x) { EACH_PART(vf, vabsq_f32(x.part[i])); }

ALWAYS_INLINE vf vf_flip_sign(vf x, vf by) {
    EACH_PART(vf, vbslq_f32(vcltzq_s32(vreinterpretq_s32_f32(by.part[i])), vnegq_f32(x.part[i]), x.part[i]));
}

ALWAYS_INLINE vf vf_as_exponent(vf x) {
    EACH_PART(vf, vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.part[i]), 23)));
}

ALWAYS_INLINE vf vf_load_halves(const uint8_t *x) {
    EACH_PART(vf, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(x + 8 * i))));
}

ALWAYS_INLINE vf vf_load_bytes(const uint8_t *x) {
    int8x16_t bytes = vreinterpretq_s8_u8(vld1q_u8(x));
    int16x8_t words[2] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
    EACH_PART(vf, vcvtq_f32_s32(i % 2 ? vmovl_high_s16(words[i / 2]) : vmovl_s16(vget_low_s16(words[i / 2]))));
}

ALWAYS_INLINE void vf_store(float *out, vf x) {
    UNROLL for (size_t i = 0; i < 4; i++) { vst1q_f32(out + 4 * i, x.part[i]); }
}

ALWAYS_INLINE void vf_store_halves(void *out, vf x) {
    UNROLL for (size_t i = 0; i < 4; i++) {
        vst1_u8((uint8_t *)out + 8 * i, vreinterpret_u8_f16(vcvt_f16_f32(x.part[i])));
    }
}

ALWAYS_INLINE int8x8_t to_bytes(float32x4_t low, float32x4_t high) {
    return vqmovn_s16(vcombine_s16(vqmovn_s32(vcvtnq_s32_f32(low)), vqmovn_s32(vcvtnq_s32_f32(high))));
}

ALWAYS_INLINE void vf_store_bytes(void *out, vf x) {
    vst1q_s8(out, vcombine_s8(to_bytes(x.part[0], x.part[1]), to_bytes(x.part[2], x.part[3])));
}

ALWAYS_INLINE void vf_fold_sum(vf x, float four[4]) {
    vst1q_f32(four, vaddq_f32(vaddq_f32(x.part[0], x.part[2]), vaddq_f32(x.part[1], x.part[3])));
}

ALWAYS_INLINE float vf_largest(vf x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.part[0], x.part[1]), vmaxq_f32(x.part[2], x.part[3])));
}

// 4-bit weights keep their 8, which saves a subtraction for each. 8-bit ones are signed.
ALWAYS_INLINE vb vb_load(const uint8_t *stored) { EACH_PART(vb, vreinterpretq_s8_u8(vld1q_u8(stored + 16 * i))); }
ALWAYS_INLINE vb vb_low(vb bytes) { EACH_PART(vb, vandq_s8(bytes.part[i], vdupq_n_s8(15))); }
ALWAYS_INLINE vb vb_whole(vb bytes) { return bytes; }
ALWAYS_INLINE int32_t dot_offset(int32_t front, int32_t back) { return -8 * (front + back); }
ALWAYS_INLINE vi vi_start(int32_t offset, bool wide) { EACH_PART(vi, vdupq_n_s32(wide ? 0 : offset)); }

ALWAYS_INLINE vb vb_high(vb bytes) {
    EACH_PART(vb, vreinterpretq_s8_u8(vshrq_n_u8(vreinterpretq_u8_s8(bytes.part[i]), 4)));
}

ALWAYS_INLINE vx vx_load(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return vreinterpretq_s8_s32(vdupq_n_s32(word));
}

ALWAYS_INLINE vi vi_dot(vi dots, vb weights, vx four, bool wide) {
    (void)wide;
    EACH_PART(vi, vdotq_s32(dots.part[i], weights.part[i], four));
}

ALWAYS_INLINE vf vi_finish(vi dots, bool wide) {
    (void)wide;
    EACH_PART(vf, vcvtq_f32_s32(dots.part[i]));
}

#include "floats.inc"
#include "integers.inc"

const kernel_set dotprod_kernels = KERNEL_SET("dotprod");

#endif
