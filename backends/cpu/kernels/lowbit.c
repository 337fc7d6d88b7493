#include "cpu/kernels/lowbit.h"

#include "cpu/kernels/tiles.h"
#include "cpu/vector/bytes.h"

// The inputs are multiplied by the quantised values, and each block's scale and offset are applied once, to its sum.
VEC_INLINE void gemv_as(const cpu_lowbit_panel *panel, int64_t blocks, const float *row, float *result, int vectors,
                        int bits) {
    if (vectors > PANEL_VECTORS) return;
    const int fields = 32 / bits, width = vectors * VEC_LANES;
    const uint32_t *at = panel->blocks;
    vec totals[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) totals[v] = vec_load(result + v * VEC_LANES);
    for (int64_t block = 0; block < blocks; block++) {
        const float *scales = (const float *)at, *end = row + panel->block_k;
        vec sums[2][PANEL_VECTORS] = {0}; // two chains for each column hide the latency
        if (panel->has_offsets) {
            vec inputs = vec_zero();
            for (const float *x = row; x < end; x += VEC_LANES) inputs += vec_load_upto(x, end - x);
            inputs = vec_splat(vec_reduce_add(inputs));
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[1][v] = inputs * vec_load(scales + width + v * VEC_LANES);
        }
        for (at += width * (1 + panel->has_offsets); row < end; row += fields, at += width) {
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) {
                uvec words = uvec_load(at + v * VEC_LANES);
                if (v * sizeof(uvec) % LINE_BYTES == 0)
                    vec_prefetch_l1((uintptr_t)(at + v * VEC_LANES) + LOWBIT_PREFETCH_BYTES);
                VEC_UNROLL
                for (int i = 0; i < fields; i++)
                    sums[i % 2][v] = vec_fma(vec_splat(row[i]), vec_centred_field(words, bits, i), sums[i % 2][v]);
            }
        }
        VEC_UNROLL
        for (int v = 0; v < vectors; v++)
            totals[v] = vec_fma(sums[0][v] + sums[1][v], vec_load(scales + v * VEC_LANES), totals[v]);
    }
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) vec_store(result + v * VEC_LANES, totals[v]);
}

VEC_INLINE void gemv_of(const cpu_lowbit_panel *panel, int64_t blocks, const float *row, float *sums, int bits) {
    switch (panel->width / VEC_LANES) {
    case 1: gemv_as(panel, blocks, row, sums, 1, bits); break;
    case 2: gemv_as(panel, blocks, row, sums, 2, bits); break;
    case 3: gemv_as(panel, blocks, row, sums, 3, bits); break;
    default: gemv_as(panel, blocks, row, sums, 4, bits); break;
    }
}

CPU_MICROKERNEL(lowbit_gemv, gemv_lowbit, 1, PANEL_VECTORS)
(const cpu_lowbit_panel *panel, int64_t blocks, const float *row, float *sums) {
    if (panel->bits == 4)
        gemv_of(panel, blocks, row, sums, 4);
    else
        gemv_of(panel, blocks, row, sums, 8);
}

VEC_INLINE void expand_block(const cpu_lowbit_panel *panel, const uint32_t *block, float *floats, int bits) {
    const int64_t width = panel->width, fields = 32 / bits;
    for (int64_t n = 0; n < width; n += VEC_LANES) {
        vec scale = (vec)uvec_load(block + n),
            offset = panel->has_offsets ? (vec)uvec_load(block + width + n) : vec_zero();
        const uint32_t *at = block + width * (1 + panel->has_offsets) + n;
        for (int64_t k = 0; k < panel->block_k; k += fields, at += width) {
            uvec words = uvec_load(at);
            VEC_UNROLL
            for (int i = 0; i < fields; i++)
                vec_store(floats + (k + i) * width + n, (vec_centred_field(words, bits, i) + offset) * scale);
        }
    }
}

static void expand(const cpu_lowbit_panel *panel, int64_t blocks, float *floats) {
    for (int64_t i = 0; i < blocks; i++, floats += panel->block_k * panel->width) {
        const uint32_t *block = panel->blocks + i * cpu_lowbit_block_words(panel);
        if (panel->bits == 4)
            expand_block(panel, block, floats, 4);
        else
            expand_block(panel, block, floats, 8);
    }
}

const cpu_lowbit_kernels CPU_KERNELS(lowbit) = {expand};
