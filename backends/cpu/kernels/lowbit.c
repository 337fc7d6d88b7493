// Float32 rows by low-bit weights, and the passes before and after a low-bit GEMM.
#include "cpu/kernels/lowbit_panel.h"
#include "ops/nn/nbits_rounding.h"

#define WIDTH (PANEL_VECTORS * VEC_LANES)

// ---- The GEMV ----

typedef vec tile_sums[LOWBIT_GEMV_ROWS][PANEL_VECTORS];

// The compile-time parameters of a tile. Each combination is inlined as code of its own.
typedef struct tile_form {
    int rows, bits;
    bool has_offsets;
} tile_form;

// A single row alternates between two sets of sums, which hides the latency of an addition. The offset is added to each
// weight. Applying it to the block's sum would be cheaper, but a large input would then leak through a weight of 0.
VEC_INLINE void add_word_row(tile_sums sums, const float *a, int64_t a_stride, const char *at, const vec *offsets,
                             tile_form form) {
    uvec words[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) words[v] = uvec_load(at + v * sizeof(uvec));
    VEC_UNROLL
    for (int k = 0; k < 32 / form.bits; k++) {
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            vec weights = vec_centred_field(words[v], form.bits, cpu_lowbit_field(form.bits, k));
            if (form.has_offsets) weights += offsets[v];
            VEC_UNROLL
            for (int r = 0; r < form.rows; r++) {
                vec *sum = &sums[form.rows == 1 ? k % 2 : r][v];
                *sum = vec_fma_in_place(*sum, vec_splat(a[r * a_stride + k]), weights);
            }
        }
    }
}

// The inputs are multiplied by the unscaled weights, and each block's scale is applied once, to its sum.
VEC_INLINE void gemv_tile(const cpu_lowbit_gemm *p, int64_t row, prefetcher *shared, tile_form form) {
    if (form.rows > LOWBIT_GEMV_ROWS) return;
    const float *a = p->a + row * p->a_stride;
    const char *at = p->b;
    prefetcher ahead = *shared;
    tile_sums totals;
    VEC_UNROLL
    for (int i = 0; i < form.rows * PANEL_VECTORS; i++)
        totals[i / PANEL_VECTORS][i % PANEL_VECTORS] = bias_vector(p, i % PANEL_VECTORS);
    for (int64_t block = 0; block < p->blocks; block++) {
        vec scales[PANEL_VECTORS], offsets[PANEL_VECTORS] = {0};
        tile_sums sums = {0};
        at = load_scales(p->form.scale_type, at, scales, PANEL_VECTORS);
        if (form.has_offsets) at = load_scales(p->form.scale_type, at, offsets, PANEL_VECTORS);
        for (const float *end = a + p->form.block_k; a < end; a += 32 / form.bits, at += WIDTH * sizeof(uint32_t)) {
            prefetch_some(&ahead);
            add_word_row(sums, a, p->a_stride, at, offsets, form);
        }
        VEC_UNROLL
        for (int i = 0; i < form.rows * PANEL_VECTORS; i++) {
            int r = i / PANEL_VECTORS, v = i % PANEL_VECTORS;
            totals[r][v] = vec_fma(form.rows == 1 ? sums[0][v] + sums[1][v] : sums[r][v], scales[v], totals[r][v]);
        }
    }
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) store_row(p, row + r, totals[r], PANEL_VECTORS);
    *shared = ahead;
}

VEC_INLINE void gemv_tiles(const cpu_lowbit_gemm *p, int bits, bool has_offsets) {
    prefetcher ahead = start_prefetching(p, fr_ceil_div(p->M, LOWBIT_GEMV_ROWS), p->form.block_k * bits / 32);
    for (int64_t row = 0; row < p->M; row += LOWBIT_GEMV_ROWS) {
        switch (fr_min(p->M - row, LOWBIT_GEMV_ROWS)) {
        case 1: gemv_tile(p, row, &ahead, (tile_form){1, bits, has_offsets}); break;
        case 2: gemv_tile(p, row, &ahead, (tile_form){2, bits, has_offsets}); break;
        case 3: gemv_tile(p, row, &ahead, (tile_form){3, bits, has_offsets}); break;
        default: gemv_tile(p, row, &ahead, (tile_form){4, bits, has_offsets}); break;
        }
    }
}

LOWBIT_MICROKERNEL(lowbit_f32, LOWBIT_GEMV_ROWS, PANEL_VECTORS, gemv_tiles)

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

// Blocks are rounded VEC_LANES at a time. Transposing their vectors gives each block a lane of its own, so that one set
// of reductions and divisions serves them all.
typedef struct block_batch {
    int count;
    const float *elements[VEC_LANES];
    cpu_lowbit_chunk *chunks[VEC_LANES]; // a block's first; its others follow at intervals of `chunk_stride`
    int64_t chunk_stride;
} block_batch;

VEC_INLINE vec reduce_each(vec rows[VEC_LANES], bool to_maximum) {
    vec_transpose(rows);
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES - 1; i++) { // as a tree, in which pair i gives entry i + VEC_LANES
        vec a = rows[2 * i % VEC_LANES], b = rows[(2 * i + 1) % VEC_LANES];
        rows[i] = to_maximum ? vec_max(a, b) : a + b;
    }
    return rows[VEC_LANES - 2];
}

VEC_INLINE vec largest_of_each(const block_batch *batch, int64_t block_k, int chunk_k) {
    vec largest[VEC_LANES];
    for (int i = 0; i < VEC_LANES; i++) {
        vec most = vec_zero();
        for (int64_t first = 0; first < block_k && i < batch->count; first += chunk_k) {
            VEC_UNROLL
            for (int k = 0; k < chunk_k; k += VEC_LANES)
                most = vec_max(vec_abs(vec_load(batch->elements[i] + first + k)), most);
        }
        largest[i] = most;
    }
    return reduce_each(largest, true);
}

VEC_INLINE void quantise_as(const block_batch *batch, int64_t block_k, int chunk_k, int bits) {
    const vec largest = largest_of_each(batch, block_k, chunk_k);
    const vec range = vec_max(largest, vec_splat(FR_NBITS_LEAST_RANGE)), inverses = 127.0f / range;
    const vec scales = vec_select(vec_equal(largest, vec_zero()), vec_zero(), range / 127.0f);
    for (int64_t first = 0, at = 0; first < block_k; first += chunk_k, at += batch->chunk_stride) {
        vec partial_sums[VEC_LANES];
        for (int i = 0; i < VEC_LANES; i++) {
            vec sum = vec_zero();
            VEC_UNROLL
            for (int k = 0; k < chunk_k; k += VEC_LANES) {
                if (i >= batch->count) break;
                vec rounded = vec_round(vec_load(batch->elements[i] + first + k) * inverses[i]);
                sum += rounded;
                vec_store_bytes((uint8_t *)batch->chunks[i][at].values + k, rounded);
            }
            partial_sums[i] = sum;
        }
        // A sum is not finite if its chunk has a NaN, or an infinity, which was multiplied by 0.
        const vec sums = reduce_each(partial_sums, false), nan_or_zero = sums * 0.0f;
        const vec spoilt_scales = scales + nan_or_zero;
        const vec finite_sums = vec_select(vec_equal(nan_or_zero, vec_zero()), sums, vec_zero());
        const ivec starts = __builtin_convertvector(finite_sums * (float)-(1 << (bits - 1)), ivec);
        for (int i = 0; i < batch->count; i++) {
            cpu_lowbit_chunk *chunk = &batch->chunks[i][at];
            chunk->scale = spoilt_scales[i];
            chunk->sum = finite_sums[i];
            chunk->start = starts[i];
        }
    }
}

static void quantise_batch(const cpu_lowbit_form *form, const block_batch *batch) {
    if (form->block_k == CPU_CHUNK_K)
        quantise_as(batch, CPU_CHUNK_K, CPU_CHUNK_K, form->bits);
    else if (form->block_k > CPU_CHUNK_K)
        quantise_as(batch, form->block_k, CPU_CHUNK_K, form->bits);
    else
        quantise_as(batch, CPU_CHUNK_K / 2, CPU_CHUNK_K / 2, form->bits);
}

static void quantise(const cpu_lowbit_form *form, const float *a, int64_t a_stride, int64_t M, int64_t K,
                     cpu_lowbit_chunk *chunks) {
    const int64_t block_k = form->block_k, block_chunks = cpu_chunks_in_block(form);
    float padded[LOWBIT_TILE_ROWS][FR_NBITS_LARGEST_ROUNDED_BLOCK];
    block_batch batch;
    batch.chunk_stride = M;
    int count = 0;
    for (int64_t k = 0; k < K; k += block_k, chunks += block_chunks * M) {
        for (int64_t r = 0; r < M; r++) {
            const float *block = a + r * a_stride + k;
            if (k + block_k > K) block = memcpy(memset(padded[r], 0, sizeof padded[r]), block, (K - k) * sizeof *a);
            batch.elements[count] = block;
            batch.chunks[count] = chunks + r;
            if (++count < VEC_LANES && (k + block_k < K || r + 1 < M)) continue;
            batch.count = count;
            quantise_batch(form, &batch);
            count = 0;
        }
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
