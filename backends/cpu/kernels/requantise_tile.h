// The commonest epilogue of an integer GEMM, for a tile whose sums are still in registers. It gives the same bytes as
// store_sums, and its instructions can overlap the next tile's products.
#ifndef CPU_KERNELS_REQUANTISE_TILE_H
#define CPU_KERNELS_REQUANTISE_TILE_H

#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/words.h"

// Each stage is done for this many rows before the next, so that the processor finds independent instructions.
#define GROUP_ROWS 3

// What the tiles of one whole panel share.
typedef struct tile_terms {
    vec scale[INTEGER_PANEL_VECTORS], bias[INTEGER_PANEL_VECTORS], addend_scale[INTEGER_PANEL_VECTORS];
    byte_limits limits;
    bool only_saturates;   // as after a ReLU: the zero point is 0, and the limits are those of uint8
    const uint8_t *addend; // or NULL
    int32_t addend_zero;
    uint8_t *target;
    int64_t addend_stride, stride;
} tile_terms;

// Sets the terms for the panel that starts at this row and column. Returns false if it needs store_sums.
VEC_INLINE bool find_tile_terms(const cpu_requantise *p, int64_t row, int64_t column, tile_terms *t) {
    const cpu_byte_addend *addend = &p->addend;
    if (p->result != CPU_OUT_QUANTISED || p->divisor) return false;
    if (addend->place && (addend->place != CPU_ADDEND_BEFORE_ACTIVATION || addend->is_signed)) return false;
    memcpy(t->scale, p->scale + column, sizeof t->scale);
    memcpy(t->bias, p->bias + column, sizeof t->bias);
    if (addend->place) memcpy(t->addend_scale, addend->scale + column, sizeof t->addend_scale);
    t->limits = limits_at(&p->range, column);
    const byte_row narrowed = t->limits.lowest | ~t->limits.highest, none = {0};
    t->only_saturates = !t->limits.zero && !t->limits.flip && !memcmp(&narrowed, &none, sizeof none);
    t->addend = addend->place ? addend->bytes + row * addend->stride + column : NULL;
    t->addend_zero = addend->zero;
    t->addend_stride = addend->stride;
    t->target = (uint8_t *)p->c + row * p->c_stride + column;
    t->stride = p->c_stride;
    return true;
}

// clang-format off
#define EACH_SUM(i) VEC_FOR(i, GROUP_ROWS * INTEGER_PANEL_VECTORS, rows * INTEGER_PANEL_VECTORS)
VEC_INLINE void add_residual(const tile_terms *t, vec *x, int64_t row, int rows, int32_t zero) {
    const int vectors = INTEGER_PANEL_VECTORS;
    EACH_SUM(i) {
        const uint8_t *at = t->addend + (row + i / vectors) * t->addend_stride + i % vectors * VEC_LANES;
        if (i % vectors == 0) vec_prefetch_l1((uintptr_t)at + 2 * t->addend_stride * INTEGER_TILE_ROWS);
        const vec other = vec_from_int(ivec_load_bytes(at, false, VEC_LANES) - zero);
        x[i] = in_order(vec_fma(other, t->addend_scale[i % vectors], x[i]));
    }
}

VEC_INLINE void store_tile_rows(const tile_terms *t, row_sums *sums, int64_t row, int first, int rows) {
    row += first;
    const int vectors = INTEGER_PANEL_VECTORS;
    vec x[GROUP_ROWS * INTEGER_PANEL_VECTORS];
    EACH_SUM(i) x[i] = in_order(vec_from_int((ivec)sums[first + i / vectors][i % vectors]));
    EACH_SUM(i) x[i] = in_order(vec_fma(x[i], t->scale[i % vectors], t->bias[i % vectors]));
    if (t->addend && t->addend_zero)
        add_residual(t, x, row, rows, t->addend_zero);
    else if (t->addend)
        add_residual(t, x, row, rows, 0);
    ivec whole[GROUP_ROWS * INTEGER_PANEL_VECTORS];
    EACH_SUM(i) whole[i] = (ivec)in_order((vec)vec_to_int(x[i]));
    const int64_t stride = t->stride;
    uint8_t *target = t->target + row * stride;
    VEC_FOR(r, GROUP_ROWS, rows) {
        const byte_row bytes = t->only_saturates ? saturate_to_bytes(whole + r * vectors, vectors, 0)
                                                 : narrow_to_bytes(whole + r * vectors, vectors, &t->limits);
        vec_prefetch_l1((uintptr_t)target + (r + 2 * INTEGER_TILE_ROWS) * stride);
        store_byte_row(target + r * stride, bytes, PANEL_WIDTH);
    }
}
// clang-format on

// `row` counts from the one that the terms were found for.
VEC_INLINE void store_tile(const tile_terms *t, row_sums *sums, int64_t row, int rows) {
    _Static_assert(INTEGER_TILE_ROWS <= 2 * GROUP_ROWS, "a tile has at most two groups");
    store_tile_rows(t, sums, row, 0, rows < GROUP_ROWS ? rows : GROUP_ROWS);
    if (rows > GROUP_ROWS) store_tile_rows(t, sums, row, GROUP_ROWS, rows - GROUP_ROWS);
}

#endif
