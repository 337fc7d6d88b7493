// The epilogue of the float32 GEMMs, for results that are already stored.
#include "cpu/kernels/gemm_parts.h"

// Applies an activation to `rows` by `vectors` whole vectors at once. One evaluation is a chain of dependent
// instructions, so several must be in flight to keep the processor busy.
VEC_INLINE void activate_block(fr_activation_kind kind, vec alpha, vec beta, float *c, int64_t c_stride, int rows,
                               int vectors) {
    vec x[VEC_MAX_BATCH];
    VEC_UNROLL
    for (int i = 0; i < rows * vectors; i++) x[i] = vec_load(c + i / vectors * c_stride + i % vectors * VEC_LANES);
    vec_activate_each(x, rows * vectors, kind, alpha, beta);
    VEC_UNROLL
    for (int i = 0; i < rows * vectors; i++) vec_store(c + i / vectors * c_stride + i % vectors * VEC_LANES, x[i]);
}

VEC_INLINE void apply_epilogue_as(fr_activation_kind kind, const cpu_epilogue *epilogue, float *c, int64_t c_stride,
                                  int64_t rows, int64_t columns) {
    vec alpha = vec_splat(epilogue->activation.alpha), beta = vec_splat(epilogue->activation.beta);
    int64_t row = 0;
    if (!epilogue->residual && columns == PANEL_FLOATS)
        for (; row + 2 <= rows; row += 2, c += 2 * c_stride)
            activate_block(kind, alpha, beta, c, c_stride, 2, PANEL_VECTORS);
    if (!epilogue->residual && columns == 2 * VEC_LANES && rows == 4) { // AVX2's tile in int16
        activate_block(kind, alpha, beta, c, c_stride, 4, 2);
        return;
    }
    if (!epilogue->residual && columns == 2 * VEC_LANES) // a common width for the integer GEMM's tiles
        for (; row + 3 <= rows; row += 3, c += 3 * c_stride) activate_block(kind, alpha, beta, c, c_stride, 3, 2);
    for (; row < rows; row++, c += c_stride) {
        int64_t n = 0;
        if (!epilogue->residual)
            for (; n + PANEL_FLOATS <= columns; n += PANEL_FLOATS)
                activate_block(kind, alpha, beta, c + n, 0, 1, PANEL_VECTORS);
        for (; n < columns; n += VEC_LANES) {
            vec x = vec_load_upto(c + n, columns - n), residual = vec_zero();
            if (epilogue->residual)
                residual = vec_load_upto(epilogue->residual + row * epilogue->residual_stride + n, columns - n);
            x = vec_activate(epilogue->residual && !epilogue->residual_last ? x + residual : x, kind, alpha, beta);
            vec_store_upto(c + n, epilogue->residual && epilogue->residual_last ? x + residual : x, columns - n);
        }
    }
}

VEC_INLINE void apply_rough_gelu(bool is_tanh, float *c, int64_t c_stride, int rows, int vectors, int64_t left) {
    vec x[VEC_MAX_BATCH];
    VEC_FOR (i, VEC_MAX_BATCH, rows * vectors)
        x[i] = vec_load_upto(c + i / vectors * c_stride + i % vectors * VEC_LANES, left);
    vec_rough_gelu_each(x, rows * vectors, is_tanh);
    VEC_FOR (i, VEC_MAX_BATCH, rows * vectors)
        vec_store_upto(c + i / vectors * c_stride + i % vectors * VEC_LANES, x[i], left);
}

// For a tile of the block-scaled GEMM, whose residual is still to be added only if it comes last.
static void apply_rough_epilogue(const cpu_epilogue *epilogue, float *c, int64_t stride, int64_t rows,
                                 int64_t columns) {
    enum { ROWS = SCALED_PANEL_VECTORS == 2 ? 3 : 2 };
    const bool is_tanh = epilogue->activation.kind == FR_ACT_GELU_TANH;
    int64_t row = 0;
    for (; columns == SCALED_PANEL_VECTORS * VEC_LANES && row + ROWS <= rows; row += ROWS)
        apply_rough_gelu(is_tanh, c + row * stride, stride, ROWS, SCALED_PANEL_VECTORS, VEC_LANES);
    for (; row < rows; row++)
        for (int64_t n = 0; n < columns; n += VEC_LANES)
            apply_rough_gelu(is_tanh, c + row * stride + n, 0, 1, 1, columns - n);
    if (epilogue->residual) apply_epilogue_as(FR_ACT_IDENTITY, epilogue, c, stride, rows, columns);
}

void apply_epilogue(const cpu_epilogue *epilogue, float *c, int64_t stride, int64_t rows, int64_t columns) {
    const fr_activation_kind kind = epilogue->activation.kind;
    if (epilogue->is_rough && (kind == FR_ACT_GELU || kind == FR_ACT_GELU_TANH)) {
        apply_rough_epilogue(epilogue, c, stride, rows, columns);
        return;
    }
    switch (kind) {
    case FR_ACT_IDENTITY:
        if (epilogue->residual) apply_epilogue_as(FR_ACT_IDENTITY, epilogue, c, stride, rows, columns);
        break;
    case FR_ACT_CLAMP: apply_epilogue_as(FR_ACT_CLAMP, epilogue, c, stride, rows, columns); break;
    case FR_ACT_LEAKY_RELU: apply_epilogue_as(FR_ACT_LEAKY_RELU, epilogue, c, stride, rows, columns); break;
    case FR_ACT_HARD_SIGMOID: apply_epilogue_as(FR_ACT_HARD_SIGMOID, epilogue, c, stride, rows, columns); break;
    case FR_ACT_HARD_SWISH: apply_epilogue_as(FR_ACT_HARD_SWISH, epilogue, c, stride, rows, columns); break;
    case FR_ACT_SIGMOID: apply_epilogue_as(FR_ACT_SIGMOID, epilogue, c, stride, rows, columns); break;
    case FR_ACT_SWISH: apply_epilogue_as(FR_ACT_SWISH, epilogue, c, stride, rows, columns); break;
    case FR_ACT_TANH: apply_epilogue_as(FR_ACT_TANH, epilogue, c, stride, rows, columns); break;
    case FR_ACT_GELU: apply_epilogue_as(FR_ACT_GELU, epilogue, c, stride, rows, columns); break;
    case FR_ACT_GELU_TANH: apply_epilogue_as(FR_ACT_GELU_TANH, epilogue, c, stride, rows, columns); break;
    }
}
