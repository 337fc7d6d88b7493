// What the kernels of the float32 GEMMs share. Like them, it is compiled once for each instruction set.
#ifndef CPU_KERNELS_GEMM_PARTS_H
#define CPU_KERNELS_GEMM_PARTS_H

#include "base/numbers.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/functions.h"

enum { PANEL_FLOATS = PANEL_VECTORS * VEC_LANES }; // in a row of a panel of full width

#define apply_epilogue CPU_KERNELS(gemm_apply_epilogue)
void apply_epilogue(const cpu_epilogue *epilogue, float *c, int64_t stride, int64_t rows, int64_t columns);

// ---- For Winograd's inner product and Strassen's method ----

// They take only rows and columns whose sizes lie between this and its inverse. So no sum overflows, and a product that
// underflows is far too small to matter.
#define MODERATE 1e12f

VEC_INLINE bool is_moderate(float size) {
    return size >= 1 / MODERATE && size <= MODERATE;
}

// `sizes` for a vector of a panel's columns, with 0 for each column that neither method takes. That is one in which
// over K / 8 weights are below a 16th of its size. So is one of whole numbers, since users expect exact sums of those.
VEC_INLINE vec screen_columns(const float *b, int64_t K, vec sizes) {
    vec small = vec_zero(), total = vec_zero(), fractions = vec_zero();
    for (int64_t k = 0; k < K; k++) {
        vec weight = vec_abs(vec_load(b + k * PANEL_FLOATS));
        small += vec_select(vec_less(weight, sizes * (1.0f / 16)), vec_splat(1), vec_zero());
        total += weight;
        fractions += vec_abs(weight - vec_round(weight));
    }
    for (int n = 0; n < VEC_LANES; n++)
        if (!(is_moderate(sizes[n]) && total[n] <= MODERATE && small[n] * 8 <= (float)K && fractions[n] > 0))
            sizes[n] = 0;
    return sizes;
}

VEC_INLINE void prefetch_row(const float *row) {
    VEC_UNROLL
    for (int n = 0; n < PANEL_FLOATS; n += LINE_FLOATS) __builtin_prefetch(row + n);
}

// Applies the activation, and a residual that follows it, to a tile's rows of C while they are in L1. Their numbers
// ascend by at least `step`.
VEC_INLINE void finish_rows(const cpu_gemm *p, const int *rows, int count, int step) {
    int run = rows[count - 1] - rows[0] == step * (count - 1) ? count : 1;
    for (int r = 0; r < count; r += run) {
        cpu_epilogue rest = p->epilogue;
        rest.residual = rest.residual_last ? rest.residual + rows[r] * rest.residual_stride : NULL;
        rest.residual_stride *= step;
        apply_epilogue(&rest, p->c + rows[r] * p->c_stride, step * p->c_stride, run, PANEL_FLOATS);
    }
}

#endif
