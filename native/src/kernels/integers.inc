// The products of int8 activations with integer weights. Include it after floats.inc.
//
// The including file defines `vb`, four weights for each of LANES rows; `vx`, four activations for all of them; and
// `vi`, their running dot products. Its tile is TILE_INPUTS inputs by TILE_VECTORS vectors of rows.
//
// A span's dot product is exact, and spans are added in order, so every tile shape gives the same bits.

enum { VECTORS = PANEL_ROWS / LANES, VECTOR_BYTES = 4 * LANES, LONGEST_SPAN = 64 };

// Rounds a span, and leaves its errors in `values`.
ALWAYS_INLINE void round_span(vf *values, size_t vectors, rounded_span *out) {
    vf peak = vf_abs(values[0]), sum = vf_set(0);
    UNROLL for (size_t v = 1; v < vectors; v++) { peak = vf_max(peak, vf_abs(values[v])); }
    float largest = vf_largest(peak), scale = largest * (1.0f / 127), four[4];
    vf inverse = vf_set(largest > 1e-30f ? 127 / largest : 0);
    UNROLL for (size_t v = 0; v < vectors; v++) {
        vf integers = vf_round(vf_mul(values[v], inverse));
        vf_store_bytes(out->integers + v * LANES, integers);
        sum = vf_add(sum, integers);
        values[v] = vf_fma(integers, vf_set(-scale), values[v]);
    }
    vf_fold_sum(sum, four);
    // The sums of the first two and of the last two of every four integers.
    float front = four[0] + four[1], back = four[2] + four[3];
    // An overflow must reach the logits, so it goes on in the scale.
    bool finite = fabsf(front) + fabsf(back) <= 127 * LONGEST_SPAN;
    out->scale = finite ? scale : NAN;
    out->sum = front + back;
    out->offset = finite ? dot_offset((int32_t)front, (int32_t)back) : 0;
}

ALWAYS_INLINE void round_spans_of(const float *x, size_t columns, size_t span, size_t planes, uint8_t *out,
                                  size_t stride) {
    for (size_t first = 0, offset = 0; first < columns; first += span, offset += stride) {
        vf values[LONGEST_SPAN / LANES];
        UNROLL for (size_t v = 0; v < span / LANES; v++) {
            size_t at = first + v * LANES;
            values[v] = at < columns ? load_some(x + at, columns - at, 0) : vf_set(0);
        }
        round_span(values, span / LANES, (rounded_span *)(out + offset));
        if (planes == 2)
            round_span(values, span / LANES, (rounded_span *)(out + offset + rounded_span_bytes(span)));
    }
}

static void round_spans(const float *x, size_t columns, size_t span, size_t planes, uint8_t *out, size_t stride) {
    if (span == 64)
        round_spans_of(x, columns, 64, planes, out, stride);
    else
        round_spans_of(x, columns, 32, planes, out, stride);
}

// Walks a panel span by span.
typedef struct {
    const uint8_t *next, *header; // the header holds the present group's scales, then any zero points
    size_t left, spans_per_group;
    bool zero_points;
} panel_reader;

ALWAYS_INLINE const uint8_t *next_span(panel_reader *reader, size_t bytes) {
    if (!reader->left) {
        reader->header = reader->next;
        reader->next += (reader->zero_points ? 4 : 2) * PANEL_ROWS;
        reader->left = reader->spans_per_group;
        prefetch((uintptr_t)reader->header + PREFETCH_DISTANCE);
        prefetch((uintptr_t)reader->header + PREFETCH_DISTANCE + CACHE_LINE);
    }
    reader->left--;
    reader->next += bytes;
    return reader->next - bytes;
}

ALWAYS_INLINE vf add_span(vf sums, vi dots, bool wide, vf scales, const vf *zero_points, const rounded_span *input) {
    vf exact = vi_finish(dots, wide);
    if (zero_points)
        exact = vf_fma(*zero_points, vf_set(-input->sum), exact);
    return vf_fma(exact, vf_mul(scales, vf_set(input->scale)), sums);
}

// For one input, whose speed is that of memory: the weights go straight from there into the products.
ALWAYS_INLINE void multiply_one(panel_reader reader, size_t spans, size_t span, bool wide, const uint8_t *inputs,
                                size_t stride, float *out) {
    const size_t runs = wide ? span / 4 : span / 8;
    vf sums[VECTORS] = {vf_set(0), vf_set(0)};
    for (size_t index = 0; index < spans; index++) {
        const uint8_t *weights = next_span(&reader, runs * VECTORS * VECTOR_BYTES);
        const rounded_span *input = (const rounded_span *)(inputs + index * stride);
        vi dots[VECTORS] = {vi_start(input->offset, wide), vi_start(input->offset, wide)};
        UNROLL for (size_t run = 0; run < runs; run++) {
            UNROLL for (size_t v = 0; v < VECTORS; v++) {
                const uint8_t *stored = weights + (run * VECTORS + v) * VECTOR_BYTES;
                prefetch((uintptr_t)stored + PREFETCH_DISTANCE);
                vb bytes = vb_load(stored);
                if (wide) {
                    dots[v] = vi_dot(dots[v], vb_whole(bytes), vx_load(input->integers + 4 * run), wide);
                } else {
                    dots[v] = vi_dot(dots[v], vb_low(bytes), vx_load(input->integers + 8 * run), wide);
                    dots[v] = vi_dot(dots[v], vb_high(bytes), vx_load(input->integers + 8 * run + 4), wide);
                }
            }
        }
        UNROLL for (size_t v = 0; v < VECTORS; v++) {
            vf scales = vf_load_halves(reader.header + 2 * LANES * v);
            if (reader.zero_points) {
                vf zero_points = vf_load_halves(reader.header + 2 * (PANEL_ROWS + LANES * v));
                sums[v] = add_span(sums[v], dots[v], wide, scales, &zero_points, input);
            } else {
                sums[v] = add_span(sums[v], dots[v], wide, scales, NULL, input);
            }
        }
    }
    UNROLL for (size_t v = 0; v < VECTORS; v++) { vf_store(out + v * LANES, sums[v]); }
}

// A span's weights, unpacked once for many inputs.
typedef struct {
    vb weights[LONGEST_SPAN / 4][VECTORS];
    vf scales[VECTORS], zero_points[VECTORS];
    bool has_zero_points;
} unpacked_span;

ALWAYS_INLINE void unpack_span(panel_reader *reader, size_t span, bool wide, unpacked_span *out) {
    const size_t runs = wide ? span / 4 : span / 8;
    const uint8_t *stored = next_span(reader, runs * VECTORS * VECTOR_BYTES);
    for (size_t run = 0; run < runs; run++) {
        UNROLL for (size_t v = 0; v < VECTORS; v++, stored += VECTOR_BYTES) {
            prefetch((uintptr_t)stored + PREFETCH_DISTANCE);
            if (wide) {
                out->weights[run][v] = vb_whole(vb_load(stored));
            } else {
                out->weights[2 * run][v] = vb_low(vb_load(stored));
                out->weights[2 * run + 1][v] = vb_high(vb_load(stored));
            }
        }
    }
    out->has_zero_points = reader->zero_points;
    UNROLL for (size_t v = 0; v < VECTORS; v++) {
        out->scales[v] = vf_load_halves(reader->header + 2 * LANES * v);
        out->zero_points[v] =
            reader->zero_points ? vf_load_halves(reader->header + 2 * (PANEL_ROWS + LANES * v)) : vf_set(0);
    }
}

ALWAYS_INLINE void multiply_tile(const unpacked_span *own, size_t span, bool wide, const uint8_t *inputs, size_t count,
                                 float *sums) {
#define INPUT(index) ((const rounded_span *)(inputs + (index) * rounded_span_bytes(span)))
    // Hides that every tile reads the same weights. GCC would keep them in registers, and spill the dot products.
    __asm__ volatile("" : "+r"(own));
    for (size_t first = 0; first < VECTORS; first += TILE_VECTORS) {
        vi dots[TILE_INPUTS][TILE_VECTORS];
        UNROLL for (size_t i = 0; i < count; i++) {
            UNROLL for (size_t v = 0; v < TILE_VECTORS; v++) { dots[i][v] = vi_start(INPUT(i)->offset, wide); }
        }
        UNROLL for (size_t run = 0; run < span / 4; run++) {
            vb weights[TILE_VECTORS];
            UNROLL for (size_t v = 0; v < TILE_VECTORS; v++) { weights[v] = own->weights[run][first + v]; }
            UNROLL for (size_t i = 0; i < count; i++) {
                vx four = vx_load(INPUT(i)->integers + 4 * run);
                UNROLL for (size_t v = 0; v < TILE_VECTORS; v++) {
                    dots[i][v] = vi_dot(dots[i][v], weights[v], four, wide);
                }
            }
        }
        UNROLL for (size_t i = 0; i < count; i++) {
            UNROLL for (size_t v = 0; v < TILE_VECTORS; v++) {
                float *place = sums + i * PANEL_ROWS + (first + v) * LANES;
                const vf *zero_points = own->has_zero_points ? &own->zero_points[first + v] : NULL;
                vf_store(place,
                         add_span(vf_load(place), dots[i][v], wide, own->scales[first + v], zero_points, INPUT(i)));
            }
        }
    }
#undef INPUT
}

ALWAYS_INLINE void multiply_many(panel_reader reader, size_t spans, size_t span, bool wide, const uint8_t *inputs,
                                 size_t stride, const panel_results *results) {
    float *sums = results->sums;
    size_t count = results->count * results->planes, fetched = 0;
    memset(sums, 0, count * PANEL_ROWS * sizeof(float));
    for (size_t index = 0; index < spans; index++) {
        unpacked_span own;
        unpack_span(&reader, span, wide, &own);
        // The results' places are far apart, so storing to them would wait for memory. Each span fetches a few.
        for (; fetched * spans < results->count * (index + 1); fetched++) {
            UNROLL for (size_t v = 0; v < VECTORS; v++) {
                prefetch_far((uintptr_t)results->places[fetched] + v * CACHE_LINE);
                if (results->addends)
                    prefetch_far((uintptr_t)results->addends[fetched] + v * CACHE_LINE);
            }
        }
        size_t done = 0;
#define TILES(size)                                                                                                    \
    for (; (size) <= TILE_INPUTS && done + (size) <= count; done += (size))                                            \
    multiply_tile(&own, span, wide, inputs + index * stride + done * rounded_span_bytes(span), size,                   \
                  sums + done * PANEL_ROWS)
        TILES(TILE_INPUTS);
        if (TILE_INPUTS > 4)
            TILES(4);
        TILES(2);
        TILES(1);
#undef TILES
    }
}

ALWAYS_INLINE void multiply_spans(const matrix *weights, const uint8_t *panel, size_t span, bool wide,
                                  const uint8_t *inputs, size_t stride, const panel_results *results) {
    panel_reader reader = {panel, panel, 0, weights->spans_per_group, weights->zero_points};
    size_t spans = parts_of(weights->columns, span);
    if (results->count * results->planes == 1)
        multiply_one(reader, spans, span, wide, inputs, stride, results->sums);
    else
        multiply_many(reader, spans, span, wide, inputs, stride, results);
}

static void multiply_integers(const matrix *weights, const uint8_t *panel, const uint8_t *inputs, size_t stride,
                              const panel_results *results) {
    if (weights->bits == 4 && weights->span == 64)
        multiply_spans(weights, panel, 64, false, inputs, stride, results);
    else if (weights->bits == 4)
        multiply_spans(weights, panel, 32, false, inputs, stride, results);
    else if (weights->span == 64)
        multiply_spans(weights, panel, 64, true, inputs, stride, results);
    else
        multiply_spans(weights, panel, 32, true, inputs, stride, results);
}

#define KERNEL_SET(name)                                                                                               \
    {name,      round_spans,  multiply_integers, multiply_floats, finish_panel, activate,                              \
     normalize, exponentiate, add_faded,         narrow,          recur}
