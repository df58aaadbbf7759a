// The sizes in a stored matrix, whose layout format.h describes.

#ifndef LLMC_MATRIX_H
#define LLMC_MATRIX_H

#include "ops.h"

static inline bool has_integers(const matrix *stored) { return stored->bits <= 8; }

static inline uint64_t spans_of(const matrix *stored) { return parts_of(stored->columns, stored->span); }

static inline uint64_t panels_of(const matrix *stored) { return parts_of(stored->rows, stored->height); }

// Returns the bytes of a row's scale and zero point.
static inline size_t group_header_bytes(const matrix *stored) { return stored->zero_points ? 4 : 2; }

static inline uint64_t panel_bytes(const matrix *stored) {
    if (!has_integers(stored))
        return (uint64_t)stored->height * stored->columns * stored->bits / 8;
    uint64_t spans = spans_of(stored), groups = parts_of(spans, stored->spans_per_group);
    return stored->height * (spans * stored->span * stored->bits / 8 + groups * group_header_bytes(stored));
}

static inline bool is_valid_matrix(const llmc_model *model, const matrix *stored) {
    uint32_t bits = stored->bits;
    bool grouped = (stored->span == 32 || stored->span == 64) && stored->spans_per_group;
    if (!(bits == 16 || bits == 32 || ((bits == 4 || bits == 8) && grouped)))
        return false;
    if ((stored->height != 1 && stored->height != PANEL_ROWS) || !stored->rows || !stored->columns || !stored->experts)
        return false;
    uint64_t panels = panels_of(stored) * stored->experts;
    return panels <= INT32_MAX && stored->offset % sizeof(float) == 0 &&
           plus(stored->offset, times(panels, panel_bytes(stored))) <= model->file_size;
}

#endif
