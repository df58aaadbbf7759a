// The float kernels. The including file defines `vf`, a vector of LANES floats, with its operations, and
// PRODUCT_VECTORS(rows), the number of vectors for each row that fit in its registers.

#include "../numbers.h"
#include "../platform.h"

#include <math.h>

#define ROUNDING_CONSTANT 0x1.8p23f // adding it leaves no fraction, and the integer in the low bits

ALWAYS_INLINE vf load_some(const float *x, size_t count, float rest) {
    if (count >= LANES)
        return vf_load(x);
    float lanes[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        lanes[lane] = lane < count ? x[lane] : rest;
    return vf_load(lanes);
}

ALWAYS_INLINE void store_some(float *out, size_t count, vf values) {
    float lanes[LANES];
    vf_store(count >= LANES ? out : lanes, values);
    if (count < LANES)
        memcpy(out, lanes, count * sizeof(float));
}

ALWAYS_INLINE float lane_sum(vf x) {
    float four[4];
    vf_fold_sum(x, four);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

ALWAYS_INLINE vf vf_round(vf x) { return vf_sub(vf_add(x, vf_set(ROUNDING_CONSTANT)), vf_set(ROUNDING_CONSTANT)); }

// exp(x) = 2^n exp(r), with a Taylor series for the small r. It is exactly 0 from -88 down, and keeps a NaN.
ALWAYS_INLINE vf vf_exp(vf x) {
    x = vf_min(vf_set(88.7f), vf_max(vf_set(-88.0f), x));
    vf biased = vf_fma(x, vf_set(1.44269504f), vf_set(ROUNDING_CONSTANT + 127));
    vf n = vf_sub(biased, vf_set(ROUNDING_CONSTANT + 127));
    vf r = vf_fma(n, vf_set(1.90465430e-9f), vf_fma(n, vf_set(-0.693147182f), x));
    vf series = vf_fma(r, vf_set(1.0f / 720), vf_set(1.0f / 120));
    series = vf_fma(series, r, vf_set(1.0f / 24));
    series = vf_fma(series, r, vf_set(1.0f / 6));
    series = vf_fma(series, r, vf_set(0.5f));
    series = vf_fma(series, r, vf_set(1));
    return vf_mul(vf_fma(series, r, vf_set(1)), vf_as_exponent(biased));
}

// Returns numerator * sigmoid(x).
ALWAYS_INLINE vf vf_gate(vf numerator, vf x) {
    return vf_div(numerator, vf_add(vf_set(1), vf_exp(vf_sub(vf_set(0), x))));
}

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
ALWAYS_INLINE vf vf_erf(vf x) {
    vf t = vf_div(vf_set(1), vf_fma(vf_abs(x), vf_set(0.3275911f), vf_set(1)));
    vf series = vf_fma(t, vf_set(-1.061405429f), vf_set(1.453152027f));
    series = vf_fma(series, t, vf_set(-1.421413741f));
    series = vf_fma(series, t, vf_set(0.284496736f));
    series = vf_mul(vf_fma(series, t, vf_set(-0.254829592f)), t);
    return vf_flip_sign(vf_fma(series, vf_exp(vf_sub(vf_set(0), vf_mul(x, x))), vf_set(1)), x);
}

ALWAYS_INLINE vf activation(unary_kind kind, vf x) {
    switch (kind) {
    case UNARY_EXP:
        return vf_exp(x);
    case UNARY_SIGMOID:
        return vf_gate(vf_set(1), x);
    case UNARY_SILU:
        return vf_gate(x, x);
    case UNARY_TANH:
        return vf_sub(vf_gate(vf_set(2), vf_add(x, x)), vf_set(1));
    case UNARY_ERF:
        return vf_erf(x);
    case UNARY_GELU:
        return vf_mul(vf_mul(x, vf_set(0.5f)), vf_add(vf_erf(vf_mul(x, vf_set(0.707106781f))), vf_set(1)));
    case UNARY_GELU_TANH:
        return vf_gate(x, vf_mul(x, vf_fma(vf_mul(x, x), vf_set(0.0713548163f), vf_set(1.59576912f))));
    default:
        return vf_max(vf_set(0), x);
    }
}

static void activate(unary_kind kind, const float *x, const float *multiplier, float *out, size_t count) {
    for (size_t at = 0; at < count; at += LANES) {
        vf y = activation(kind, load_some(x + at, count - at, 0));
        store_some(out + at, count - at, multiplier ? vf_mul(y, load_some(multiplier + at, count - at, 0)) : y);
    }
}

static void normalize(const float *x, size_t count, bool centred, float epsilon, const float *gain, const float *bias,
                      float *out) {
    vf sum = vf_set(0), squares = vf_set(0);
    for (size_t at = 0; centred && at < count; at += LANES)
        sum = vf_add(sum, load_some(x + at, count - at, 0));
    float mean = centred ? lane_sum(sum) / (float)count : 0;
    for (size_t at = 0; at < count; at += LANES) {
        vf deviation = vf_sub(load_some(x + at, count - at, mean), vf_set(mean));
        squares = vf_fma(deviation, deviation, squares);
    }
    vf factor = vf_set(1 / sqrtf(lane_sum(squares) / (float)count + epsilon));
    for (size_t at = 0; at < count; at += LANES) {
        vf y = vf_mul(vf_sub(load_some(x + at, count - at, 0), vf_set(mean)), factor);
        y = gain ? vf_mul(y, load_some(gain + at, count - at, 0)) : y;
        store_some(out + at, count - at, bias ? vf_add(y, load_some(bias + at, count - at, 0)) : y);
    }
}

static float exponentiate(const float *x, size_t count, float *out, float *largest) {
    vf peak = vf_set(-INFINITY), sum = vf_set(0);
    for (size_t at = 0; at < count; at += LANES)
        peak = vf_max(peak, load_some(x + at, count - at, -INFINITY));
    peak = vf_set(*largest = vf_largest(peak));
    for (size_t at = 0; at < count; at += LANES) {
        vf power = vf_exp(vf_sub(load_some(x + at, count - at, -INFINITY), peak));
        store_some(out + at, count - at, power);
        sum = vf_add(sum, power);
    }
    return lane_sum(sum);
}

static void add_faded(const float *kept, const float *faded, float exponent, float *out, size_t count) {
    vf factor = vf_exp(vf_set(exponent));
    for (size_t at = 0; at < count; at += LANES)
        vf_store(out + at, vf_fma(vf_load(faded + at), factor, vf_load(kept + at)));
}

static void narrow(const float *x, size_t count, element_type type, float scale, void *out) {
    if (type == TYPE_FLOAT32) {
        memcpy(out, x, count * sizeof(float));
        return;
    }
    size_t item = type == TYPE_FLOAT16 ? 2 : 1;
    for (size_t at = 0; at < count; at += LANES) {
        uint8_t rest[2 * LANES], *place = (uint8_t *)out + at * item, *whole = count - at >= LANES ? place : rest;
        vf values = load_some(x + at, count - at, 0);
        if (type == TYPE_FLOAT16)
            vf_store_halves(whole, values);
        else
            vf_store_bytes(whole, vf_round(vf_min(vf_set(127), vf_max(vf_set(-127), vf_div(values, vf_set(scale))))));
        if (whole == rest)
            memcpy(place, rest, (count - at) * item);
    }
}

static void finish_panel(const panel_results *given) {
    const panel_results own = *given;
    for (size_t input = 0; input < own.count; input++) {
        for (size_t at = 0; at < own.rows; at += LANES) {
            const float *sums = own.sums + input * own.planes * PANEL_ROWS + at;
            vf y = own.planes == 1 ? vf_load(sums) : vf_add(vf_load(sums), vf_load(sums + PANEL_ROWS));
            y = vf_mul(own.bias ? vf_add(y, load_some(own.bias + at, own.rows - at, 0)) : y, vf_set(own.factor));
            y = own.addends ? vf_add(y, load_some(own.addends[input] + at, own.rows - at, 0)) : y;
            store_some(own.places[input] + at, own.rows - at, y);
        }
    }
}

// `type`, `rows` and `vectors` are constants, so the sums stay in registers.
ALWAYS_INLINE void product_tile(const float_product *product, element_type type, size_t row, size_t rows, size_t vector,
                                size_t vectors) {
    const size_t item = type == TYPE_FLOAT32 ? 4 : type == TYPE_FLOAT16 ? 2 : 1, read = vectors * LANES * item;
    const size_t a_stride = product->a_stride, depth = product->depth;
    const size_t vector_bytes = product->vector_stride * item, depth_bytes = product->depth_stride * item;
    const float *a = product->a + row * a_stride;
    const uint8_t *b = (const uint8_t *)product->b + vector * vector_bytes;
    float *c = product->c + row * product->c_stride + vector * LANES;
    uintptr_t ahead = product->ahead + vector * LANES * item * depth;
    vf sums[PRODUCT_ROWS][4];
    UNROLL for (size_t r = 0; r < rows; r++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            sums[r][v] = product->accumulate ? vf_load(c + r * product->c_stride + v * LANES) : vf_set(0);
        }
    }
    for (size_t k = 0; k < depth; k++, ahead += read) {
        UNROLL for (size_t offset = 0; offset < read; offset += CACHE_LINE) { prefetch(ahead + offset); }
        UNROLL for (size_t v = 0; v < vectors; v++) {
            const uint8_t *stored = b + k * depth_bytes + v * vector_bytes;
            vf values = type == TYPE_FLOAT32   ? vf_load((const float *)stored)
                        : type == TYPE_FLOAT16 ? vf_load_halves(stored)
                                               : vf_load_bytes(stored);
            UNROLL for (size_t r = 0; r < rows; r++) {
                sums[r][v] = vf_fma(vf_set(a[r * a_stride + k]), values, sums[r][v]);
            }
        }
    }
    UNROLL for (size_t r = 0; r < rows; r++) {
        UNROLL for (size_t v = 0; v < vectors; v++) { vf_store(c + r * product->c_stride + v * LANES, sums[r][v]); }
    }
}

ALWAYS_INLINE void product_rows(const float_product *product, element_type type, size_t row, size_t rows) {
    size_t vector = 0;
    for (; PRODUCT_VECTORS(rows) >= 4 && vector + 4 <= product->vectors; vector += 4)
        product_tile(product, type, row, rows, vector, 4);
    for (; PRODUCT_VECTORS(rows) >= 2 && vector + 2 <= product->vectors; vector += 2)
        product_tile(product, type, row, rows, vector, 2);
    for (; vector < product->vectors; vector++)
        product_tile(product, type, row, rows, vector, 1);
}

ALWAYS_INLINE void product_of_type(const float_product *product, element_type type) {
    size_t row = 0;
    for (; row + PRODUCT_ROWS <= product->rows; row += PRODUCT_ROWS)
        product_rows(product, type, row, PRODUCT_ROWS);
    switch (product->rows - row) {
    case 5:
        product_rows(product, type, row, 5);
        break;
    case 4:
        product_rows(product, type, row, 4);
        break;
    case 3:
        product_rows(product, type, row, 3);
        break;
    case 2:
        product_rows(product, type, row, 2);
        break;
    case 1:
        product_rows(product, type, row, 1);
    }
}

static void multiply_floats(const float_product *product) {
    if (product->type == TYPE_FLOAT32)
        product_of_type(product, TYPE_FLOAT32);
    else if (product->type == TYPE_FLOAT16)
        product_of_type(product, TYPE_FLOAT16);
    else
        product_of_type(product, TYPE_INT8);
}

// Returns the sum over key channels of `weights` times the decayed state. With `update`, the state first takes that in.
ALWAYS_INLINE vf sweep_state(const recurrence *given, const float *weights, const vf *update) {
    enum { CHAINS = 4 }; // independent sums, to hide the latency of each addition
    const recurrence own = *given;
    vf sums[CHAINS] = {vf_set(0), vf_set(0), vf_set(0), vf_set(0)};
    for (size_t first = 0; first < own.key_size; first += CHAINS) {
        UNROLL for (size_t chain = 0; chain < CHAINS; chain++) {
            size_t channel = first + chain;
            if (channel < own.key_size) {
                float *row = own.state + channel * LANES;
                vf kept = vf_mul(vf_load(row), vf_set(own.decay[channel * own.decay_step]));
                if (update)
                    vf_store(row, kept = vf_fma(vf_set(own.key[channel]), *update, kept));
                else
                    prefetch((uintptr_t)(row + own.key_size * LANES));
                sums[chain] = vf_fma(kept, vf_set(weights[channel]), sums[chain]);
            }
        }
    }
    return vf_add(vf_add(sums[0], sums[1]), vf_add(sums[2], sums[3]));
}

static void recur(const recurrence *given) {
    vf update = load_some(given->value, given->columns, 0);
    if (given->beta)
        update = vf_mul(vf_sub(update, sweep_state(given, given->key, NULL)), vf_set(*given->beta));
    store_some(given->out, given->columns, sweep_state(given, given->query, &update));
}
