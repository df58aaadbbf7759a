// Arithmetic on sizes, and conversions that plain C lacks.

#ifndef LLMC_NUMBERS_H
#define LLMC_NUMBERS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// These two saturate, so that a size computed from a damaged file is too large rather than wrong.
static inline uint64_t times(uint64_t a, uint64_t b) { return b && a > UINT64_MAX / b ? UINT64_MAX : a * b; }
static inline uint64_t plus(uint64_t a, uint64_t b) { return a > UINT64_MAX - b ? UINT64_MAX : a + b; }

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static inline uint64_t parts_of(uint64_t total, uint64_t part) { return total / part + (total % part != 0); }
static inline uint64_t round_up(uint64_t total, uint64_t part) { return times(parts_of(total, part), part); }

// Returns an index below `count`, whatever the float holds.
static inline size_t index_below(float value, size_t count) {
    return value >= 0 && value < 0x1p31f ? smaller((size_t)value, count - 1) : 0;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float from_half(const void *source) {
    uint16_t half;
    memcpy(&half, source, sizeof half);
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7FFF;
    if (size < 0x400)
        return float_of(sign | bits_of((float)size * 0x1p-24f));
    return float_of(sign | ((size << 13) + ((size < 0x7C00 ? 112u : 224u) << 23)));
}

// Rounds to the nearest, and ties to even, as processors do.
static inline uint16_t to_half(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7FFFFFFF;
    if (size >= bits_of(65520.0f))
        return (uint16_t)(sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00));
    if (size < bits_of(0x1p-14f)) // floats from 0.5 on are as far apart as subnormal halves
        return (uint16_t)(sign | (bits_of(float_of(size) + 0.5f) - bits_of(0.5f)));
    return (uint16_t)(sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
}

#endif
