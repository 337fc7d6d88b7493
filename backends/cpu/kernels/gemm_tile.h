// A tile of float sums in registers, and its way to C. The float32 and the block-scaled micro-kernels share it.
#ifndef CPU_KERNELS_GEMM_TILE_H
#define CPU_KERNELS_GEMM_TILE_H

#include "cpu/kernels/gemm_parts.h"

#define MAX_TILE_ROWS 8 // more would run out of registers for the rows' addresses

typedef vec tile_sums[MAX_TILE_ROWS][PANEL_VECTORS];

// The compile-time parameters of a tile. Each combination is inlined as code of its own.
typedef struct tile_form {
    int rows, vectors;
    ferrule_dtype half; // the panel's type if it has 16 bits, or else 0
    // The fast case: the panel has no gaps, A is not indirect, and K is a multiple of K_UNROLL. It
    // has half the overhead for each tile, which matters when K is small.
    bool regular;
    bool is_rough; // see cpu_epilogue
} tile_form;

// Only a panel's last vector can be partly used.
VEC_INLINE vec load_column(const float *row, int v, tile_form form, int64_t columns) {
    return v < form.vectors - 1 ? vec_load(row + v * VEC_LANES)
                                : vec_load_upto(row + v * VEC_LANES, columns - v * VEC_LANES);
}

// Prefetches the lines of C or of the residual that the tile will need once its loop over K is done.
VEC_INLINE void prefetch_tile(const float *first, int64_t stride, tile_form form) {
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++, first += stride) {
        VEC_UNROLL
        for (int n = 0; n < form.vectors * VEC_LANES; n += LINE_BYTES / (int)sizeof(float))
            __builtin_prefetch(first + n);
    }
}

VEC_INLINE void prefetch_weights(uintptr_t address) {
    if (PREFETCH_TO_L1)
        vec_prefetch_l1(address);
    else
        vec_prefetch(address);
}

VEC_INLINE void activate_tile(tile_sums sums, tile_form form, fr_activation_kind kind, fr_activation activation) {
    vec alpha = vec_splat(activation.alpha), beta = vec_splat(activation.beta);
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) vec_activate_each(sums[r], form.vectors, kind, alpha, beta);
}

// The residual, a clamp and a regular tile's hard swish are applied in registers. Other activations go over the tile
// again while it is in L1.
VEC_INLINE void store_tile(const cpu_gemm *p, float *c, const float *residual, tile_sums sums, tile_form form) {
    const cpu_epilogue *epilogue = &p->epilogue;
    const fr_activation_kind kind = epilogue->activation.kind;
    const int64_t columns = p->N, last = (form.vectors - 1) * VEC_LANES;
    if (residual && (!epilogue->residual_last || kind == FR_ACT_IDENTITY)) {
        VEC_UNROLL
        for (int r = 0; r < form.rows; r++) {
            VEC_UNROLL
            for (int v = 0; v < form.vectors; v++)
                sums[r][v] += load_column(residual + r * epilogue->residual_stride, v, form, columns);
        }
        residual = NULL;
    }
    const bool is_activated =
        kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || (form.regular && kind == FR_ACT_HARD_SWISH);
    if (kind == FR_ACT_CLAMP) activate_tile(sums, form, FR_ACT_CLAMP, epilogue->activation);
    if (form.regular && kind == FR_ACT_HARD_SWISH) activate_tile(sums, form, FR_ACT_HARD_SWISH, epilogue->activation);
    float *row = c;
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++, row += p->c_stride) {
        VEC_UNROLL
        for (int v = 0; v < form.vectors - 1; v++) vec_store(row + v * VEC_LANES, sums[r][v]);
        vec_store_upto(row + last, sums[r][form.vectors - 1], columns - last);
    }
    if (!residual && is_activated) return;
    cpu_epilogue rest = {epilogue->activation, residual, epilogue->residual_stride, epilogue->residual_last,
                         form.is_rough};
    if (is_activated) rest.activation.kind = FR_ACT_IDENTITY;
    apply_epilogue(&rest, c, p->c_stride, form.rows, columns);
}

#endif
