// Float32 rows by low-bit weights, and the passes before and after a low-bit GEMM.
#include <math.h>

#include "cpu/kernels/lowbit_panel.h"
#include "ops/nn/nbits_rounding.h"

#define WIDTH (PANEL_VECTORS * VEC_LANES)

// ---- The GEMV ----

typedef vec tile_sums[LOWBIT_GEMV_ROWS][PANEL_VECTORS];

// A single row alternates between two sets of sums, which hides the latency of an addition.
VEC_INLINE void add_word_row(tile_sums sums, const float *a, int64_t a_stride, const char *at, int rows, int bits) {
    uvec words[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) words[v] = uvec_load(at + v * sizeof(uvec));
    VEC_UNROLL
    for (int k = 0; k < 32 / bits; k++) {
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            vec weights = vec_centred_field(words[v], bits, cpu_lowbit_field(bits, k));
            VEC_UNROLL
            for (int r = 0; r < rows; r++) {
                vec *sum = &sums[rows == 1 ? k % 2 : r][v];
                *sum = vec_fma_in_place(*sum, vec_splat(a[r * a_stride + k]), weights);
            }
        }
    }
}

VEC_INLINE float sum_of(const float *x, int64_t length) {
    vec sum = vec_zero();
    for (int64_t k = 0; k < length; k += VEC_LANES) sum += vec_load(x + k);
    return vec_reduce_add(sum);
}

// The inputs are multiplied by the quantised values, and each block's scale and offset are applied once, to its sum.
VEC_INLINE void gemv_tile(const cpu_lowbit_gemm *p, int64_t row, prefetcher *shared, int rows, int bits) {
    const float *a = p->a + row * p->a_stride;
    const char *at = p->b;
    prefetcher ahead = *shared;
    tile_sums totals;
    VEC_UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        totals[i / PANEL_VECTORS][i % PANEL_VECTORS] = bias_vector(p, i % PANEL_VECTORS);
    for (int64_t block = 0; block < p->blocks; block++) {
        const char *header = at;
        const float *first = a;
        tile_sums sums = {0};
        at += cpu_lowbit_header_bytes(&p->form);
        for (; a < first + p->form.block_k; a += 32 / bits, at += WIDTH * sizeof(uint32_t)) {
            prefetch_some(&ahead);
            add_word_row(sums, a, p->a_stride, at, rows, bits);
        }
        vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS] = {0};
        header = load_scales(p->form.scale_type, header, scales, PANEL_VECTORS);
        if (p->form.has_offsets) load_scales(p->form.scale_type, header, offsets, PANEL_VECTORS);
        VEC_UNROLL
        for (int r = 0; r < rows; r++) {
            vec inputs = vec_splat(p->form.has_offsets ? sum_of(first + r * p->a_stride, p->form.block_k) : 0);
            VEC_UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) {
                vec sum = vec_fma(inputs, offsets[v], rows == 1 ? sums[0][v] + sums[1][v] : sums[r][v]);
                totals[r][v] = vec_fma(sum, scales[v], totals[r][v]);
            }
        }
    }
    VEC_UNROLL
    for (int r = 0; r < rows; r++) store_row(p, row + r, totals[r], PANEL_VECTORS);
    *shared = ahead;
}

VEC_INLINE void gemv_tiles(const cpu_lowbit_gemm *p, int bits) {
    prefetcher ahead = start_prefetching(p, fr_ceil_div(p->M, LOWBIT_GEMV_ROWS), p->form.block_k * bits / 32);
    for (int64_t row = 0; row < p->M; row += LOWBIT_GEMV_ROWS) {
        switch (p->M - row) {
        case 1: gemv_tile(p, row, &ahead, 1, bits); break;
        case 2: gemv_tile(p, row, &ahead, 2, bits); break;
        case 3: gemv_tile(p, row, &ahead, 3, bits); break;
        default: gemv_tile(p, row, &ahead, LOWBIT_GEMV_ROWS, bits); break;
        }
    }
}

CPU_MICROKERNEL(lowbit_gemm, lowbit_f32, LOWBIT_GEMV_ROWS, PANEL_VECTORS)(const cpu_lowbit_gemm *p) {
    if (p->form.bits == 4)
        gemv_tiles(p, 4);
    else
        gemv_tiles(p, 8);
}

// ---- Dequantising ----

VEC_INLINE void expand_block(const cpu_lowbit_form *form, const char *at, float *floats, int bits) {
    vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS] = {0};
    at = load_scales(form->scale_type, at, scales, PANEL_VECTORS);
    if (form->has_offsets) at = load_scales(form->scale_type, at, offsets, PANEL_VECTORS);
    for (const float *end = floats + form->block_k * WIDTH; floats < end; floats += 32 / bits * WIDTH) {
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++, at += sizeof(uvec)) {
            uvec words = uvec_load(at);
            VEC_UNROLL
            for (int k = 0; k < 32 / bits; k++)
                vec_store(floats + k * WIDTH + v * VEC_LANES,
                          (vec_centred_field(words, bits, cpu_lowbit_field(bits, k)) + offsets[v]) * scales[v]);
        }
    }
}

static void expand(const cpu_lowbit_form *form, const char *b, int64_t blocks, float *floats) {
    for (int64_t i = 0; i < blocks; i++, floats += form->block_k * WIDTH, b += cpu_lowbit_block_bytes(form)) {
        if (form->bits == 4)
            expand_block(form, b, floats, 4);
        else
            expand_block(form, b, floats, 8);
    }
}

// ---- Rounding A to 8 bits ----

// The block's chunks are `stride` apart.
VEC_INLINE void quantise_block(const float *x, int64_t block_k, int chunk_k, int bits, cpu_lowbit_chunk *chunk,
                               int64_t stride) {
    vec largest = vec_zero();
    for (int64_t first = 0; first < block_k; first += chunk_k) {
        VEC_UNROLL
        for (int k = 0; k < chunk_k; k += VEC_LANES) largest = vec_max(vec_abs(vec_load(x + first + k)), largest);
    }
    fr_byte_scale by = fr_byte_scale_for(vec_reduce_max(largest));
    for (int64_t first = 0; first < block_k; first += chunk_k, chunk += stride) {
        vec sums = vec_zero();
        VEC_UNROLL
        for (int k = 0; k < chunk_k; k += VEC_LANES) {
            vec rounded = vec_round(vec_load(x + first + k) * by.inverse);
            sums += rounded;
            vec_store_bytes((uint8_t *)chunk->values + k, rounded);
        }
        // The sum is NaN if the chunk has a NaN, or an infinity, which was multiplied by 0.
        float sum = vec_reduce_add(sums);
        chunk->scale = isfinite(sum) ? by.scale : NAN;
        chunk->sum = sum;
        chunk->start = isfinite(sum) ? (int32_t)sum * -(1 << (bits - 1)) : 0;
    }
}

static void quantise_row(const cpu_lowbit_form *form, const float *x, int64_t K, cpu_lowbit_chunk *chunks,
                         int64_t stride) {
    const int64_t block_k = form->block_k, block_stride = cpu_chunks_in_block(form) * stride;
    const int bits = form->bits;
    float padded[FR_NBITS_LARGEST_ROUNDED_BLOCK];
    for (int64_t k = 0; k < K; k += block_k, chunks += block_stride) {
        const float *block = x + k;
        if (k + block_k > K) block = memcpy(memset(padded, 0, sizeof padded), block, (K - k) * sizeof *x);
        if (block_k == CPU_CHUNK_K)
            quantise_block(block, CPU_CHUNK_K, CPU_CHUNK_K, bits, chunks, stride);
        else if (block_k > CPU_CHUNK_K)
            quantise_block(block, block_k, CPU_CHUNK_K, bits, chunks, stride);
        else
            quantise_block(block, CPU_CHUNK_K / 2, CPU_CHUNK_K / 2, bits, chunks, stride);
    }
}

static void quantise(const cpu_lowbit_form *form, const float *a, int64_t a_stride, int64_t M, int64_t K,
                     cpu_lowbit_chunk *chunks) {
    int64_t row_chunks = fr_ceil_div(K, form->block_k) * cpu_chunks_in_block(form);
    for (int64_t first = 0; first < M; first += LOWBIT_TILE_ROWS) {
        int64_t rows = fr_min(LOWBIT_TILE_ROWS, M - first);
        for (int64_t r = 0; r < rows; r++)
            quantise_row(form, a + (first + r) * a_stride, K, chunks + first * row_chunks + r, rows);
    }
}

// ---- Gating ----

static void gate(const float *left, const float *right, int64_t width, float *c, int64_t c_stride, int64_t M,
                 int64_t N) {
    for (int64_t row = 0; row < M; row++, left += width, right += width, c += c_stride)
        for (int64_t n = 0; n < N; n += VEC_LANES)
            vec_store_upto(c + n, vec_load_upto(left + n, N - n) * vec_load_upto(right + n, N - n), N - n);
}

const cpu_lowbit_kernels CPU_KERNELS(lowbit) = {expand, quantise, gate};
