// The int8 micro-kernel for AVX-512 with VNNI. It has a loop of its own for the bulk of a large dense layer, where a
// block takes so little time that moving a tile's float sums to memory and back would cost a twentieth. A tile here is
// half a panel wide, so that those sums stay in registers beside the integer ones. All else goes to the general loops.
#include "cpu/kernels/gemm_tile.h"
#include "cpu/kernels/scaled_int8.h"

#if defined(CPU_BUILD_AVX512)

enum {
    ROWS = SCALED_TILE_ROWS,
    VECTORS = SCALED_PANEL_VECTORS / 2,
    WIDTH = SCALED_PANEL_VECTORS * VEC_LANES,
    BLOCK_WORDS = INT8_BLOCK / 4,
    UNROLL = 8, // words
};

#define general_kernel CPU_MICROKERNEL_NAME(s8_dot, 6, 4)
cpu_scaled_gemm_fn general_kernel;

typedef vec float_sums[ROWS * VECTORS];

// The block lies at a[row] + at, and `b` is the tile's first column in the panel's block.
VEC_INLINE void add_block(float_sums totals, const uint32_t *const *a, int64_t at, const uint32_t *b,
                          uintptr_t *prefetch, uintptr_t prefetch_step) {
    uvec sums[ROWS][VECTORS];
    VEC_FOR (i, ROWS * VECTORS, ROWS * VECTORS)
        sums[i / VECTORS][i % VECTORS] = uvec_load(b + WIDTH + i % VECTORS * VEC_LANES);
    const uint32_t *rows = b + CPU_PANEL_HEADERS * WIDTH;
#pragma GCC unroll 1
    for (int64_t word = at; word < at + BLOCK_WORDS; word += UNROLL, rows += UNROLL * WIDTH) {
        __asm__("" : "+r"(word)); // or the compiler works out an address for each word, and spills them
        VEC_FOR (i, UNROLL, UNROLL) {
            if (i % 4 == 0) vec_prefetch(*prefetch += prefetch_step);
            uvec weights[VECTORS];
            VEC_FOR (v, VECTORS, VECTORS) weights[v] = uvec_load_in_order(rows + i * WIDTH + v * VEC_LANES);
            VEC_FOR (r, ROWS, ROWS) {
                const uvec x = uvec_splat_in_order(a[r] + word + CPU_HEADER_WORDS + i);
                VEC_FOR (v, VECTORS, VECTORS) sums[r][v] = add_dot_vnni_in_order(sums[r][v], x, weights[v]);
            }
        }
    }
    VEC_FOR (r, ROWS, ROWS) {
        const vec scale = (vec)uvec_splat(a[r] + at);
        VEC_FOR (v, VECTORS, VECTORS) {
            const vec sum = vec_from_int((ivec)sums[r][v]) * (vec)uvec_load(b + v * VEC_LANES);
            totals[r * VECTORS + v] = vec_fma_in_place(totals[r * VECTORS + v], sum, scale);
        }
    }
}

VEC_INLINE void add_residual(float_sums totals, const float *residual, int64_t stride) {
    VEC_FOR (i, ROWS * VECTORS, ROWS * VECTORS)
        totals[i] += vec_load(residual + i / VECTORS * stride + i % VECTORS * VEC_LANES);
}

static bool is_applied_in_registers(fr_activation_kind kind) {
    return kind == FR_ACT_IDENTITY || kind == FR_ACT_CLAMP || kind == FR_ACT_GELU || kind == FR_ACT_GELU_TANH;
}

// Returns false, and stores nothing, if a block has a remainder.
VEC_INLINE bool multiply_tile(const cpu_gemm *p, int64_t row, int64_t n, uintptr_t *prefetch, uintptr_t prefetch_step) {
    const cpu_epilogue *epilogue = &p->epilogue;
    const fr_activation activation = epilogue->activation;
    const int64_t a_stride = p->a_stride, c_stride = p->c_stride;
    float *c = p->c + row * c_stride + n;
    const float *residual = epilogue->residual ? epilogue->residual + row * epilogue->residual_stride + n : NULL;
    prefetch_tile(c, c_stride, (tile_form){ROWS, VECTORS});
    if (residual) prefetch_tile(residual, epilogue->residual_stride, (tile_form){ROWS, VECTORS});

    float_sums totals;
    VEC_FOR (i, ROWS * VECTORS, ROWS * VECTORS)
        totals[i] = p->bias ? vec_load(p->bias + n + i % VECTORS * VEC_LANES) : vec_zero();
    const uint32_t *a[ROWS], *b = (const uint32_t *)p->b + n;
    VEC_FOR (r, ROWS, ROWS) {
        a[r] = (const uint32_t *)p->a + (row + r) * a_stride;
        __asm__("" : "+r"(a[r]));
    }
    const int64_t end = p->K / INT8_BLOCK * (CPU_HEADER_WORDS + BLOCK_WORDS);
    for (int64_t at = 0; at < end; at += CPU_HEADER_WORDS + BLOCK_WORDS) {
        uintptr_t remainders = 0;
        VEC_FOR (r, ROWS, ROWS) remainders |= (uintptr_t)header_at(a[r] + at).remainder;
        if (remainders) return false;
        add_block(totals, a, at, b, prefetch, prefetch_step);
        b += (CPU_PANEL_HEADERS + BLOCK_WORDS) * WIDTH;
    }

    if (residual && !epilogue->residual_last) add_residual(totals, residual, epilogue->residual_stride);
    if (activation.kind == FR_ACT_CLAMP) {
        VEC_FOR (i, ROWS * VECTORS, ROWS * VECTORS)
            totals[i] = vec_clamp(totals[i], vec_splat(activation.alpha), vec_splat(activation.beta));
    } else if (activation.kind != FR_ACT_IDENTITY) {
        VEC_FOR (i, VECTORS, VECTORS) vec_rough_gelu_each(totals + i * ROWS, ROWS, activation.kind == FR_ACT_GELU_TANH);
    }
    if (residual && epilogue->residual_last) add_residual(totals, residual, epilogue->residual_stride);
    VEC_FOR (i, ROWS * VECTORS, ROWS * VECTORS)
        vec_store(c + i / VECTORS * c_stride + i % VECTORS * VEC_LANES, totals[i]);
    return true;
}

static void multiply_generally(const cpu_gemm *p, const cpu_panel_outliers *outliers, int64_t row, int64_t rows) {
    cpu_gemm part = *p;
    part.M = rows;
    part.a += row * p->a_stride;
    part.c += row * p->c_stride;
    if (p->epilogue.residual) part.epilogue.residual += row * p->epilogue.residual_stride;
    part.prefetch_bytes = 0;
    general_kernel(&part, outliers);
}

CPU_MICROKERNEL(scaled_gemm, s8_dense, SCALED_TILE_ROWS, SCALED_PANEL_VECTORS)
(const cpu_gemm *p, const cpu_panel_outliers *outliers) {
    if (p->M <= SCALED_SLICED_ROWS || p->N != WIDTH || p->K % INT8_BLOCK || p->row_offsets || p->run_offsets ||
        p->accumulate || !is_applied_in_registers(p->epilogue.activation.kind)) {
        general_kernel(p, outliers);
        return;
    }
    const int64_t prefetches = p->M / ROWS * 2 * (p->K / 16);
    const uintptr_t prefetch_step = fr_min(fr_ceil_div(p->prefetch_bytes, prefetches), LINE_BYTES);
    uintptr_t prefetch = (uintptr_t)(p->prefetch_bytes ? p->prefetch : p->b);
    int64_t row = 0;
    for (; row + ROWS <= p->M; row += ROWS) {
        int64_t n = 0;
        while (n < WIDTH && multiply_tile(p, row, n, &prefetch, prefetch_step)) n += WIDTH / 2;
        if (n < WIDTH) multiply_generally(p, outliers, row, ROWS);
    }
    if (row < p->M) multiply_generally(p, outliers, row, p->M - row);
}

#endif
