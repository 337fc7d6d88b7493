#include "cpu/kernels/sparse.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/functions.h"

#define LINE_FLOATS (LINE_BYTES / (int)sizeof(float))
#define PANEL_FLOATS (PANEL_VECTORS * VEC_LANES)

_Static_assert(CPU_SPARSE_MAX_PANELS *PANEL_VECTORS >= CPU_SPARSE_MAX_VECTORS, "a block has too many panels");

VEC_INLINE uint64_t nonzero_bits(const float *row, int64_t count) {
    uint64_t bits = 0;
    if (count == CPU_SPARSE_MAX_K) {
        VEC_UNROLL
        for (int k = 0; k < CPU_SPARSE_MAX_K; k += VEC_LANES)
            bits |= (uint64_t)vec_nonzero_bits(vec_load(row + k)) << k;
    } else {
        for (int k = 0; k < count; k += VEC_LANES)
            bits |= (uint64_t)vec_nonzero_bits(vec_load_upto(row + k, count - k)) << k;
    }
    return bits;
}

static int64_t count_nonzero(const float *elements, int64_t count) {
    int64_t found = 0;
    for (int64_t i = 0; i < count; i += CPU_SPARSE_MAX_K)
        found += __builtin_popcountll(nonzero_bits(elements + i, fr_min(count - i, CPU_SPARSE_MAX_K)));
    return found;
}

VEC_INLINE void prefetch_floats(const float *first, int64_t offset, int count) {
    VEC_UNROLL
    for (int i = 0; i < count; i += LINE_FLOATS) vec_prefetch_l1((uintptr_t)first + (offset + i) * sizeof(float));
}

VEC_INLINE void add_terms(const float *a, uint64_t bits, const float *const *b, vec *sums, int vectors) {
#pragma GCC unroll 2
    for (; bits; bits &= bits - 1) {
        uint64_t k = (unsigned)__builtin_ctzll(bits);
        vec x = vec_splat(a[k]);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            int panel = v / PANEL_VECTORS, left = vectors - panel * PANEL_VECTORS;
            int width = left < PANEL_VECTORS ? left : PANEL_VECTORS;
            sums[v] = vec_fma(x, vec_load(b[panel] + (k * width + v % PANEL_VECTORS) * VEC_LANES), sums[v]);
        }
    }
}

VEC_INLINE void multiply_rows(const cpu_sparse_block *block, int vectors) {
    static const float zeros[CPU_SPARSE_MAX_VECTORS * VEC_LANES];
    const cpu_sparse_block p = *block; // a copy that the stores cannot alias
    const int panels = (vectors + PANEL_VECTORS - 1) / PANEL_VECTORS;
    const float *bias = p.bias ? p.bias : zeros, *residual = p.epilogue.residual;
    const int64_t prefetch_floats_per_row = fr_ceil_div(p.K * PANEL_FLOATS, p.M);
    int64_t prefetched = 0;
    float *c = p.c;
    uint64_t bits = nonzero_bits(p.a + p.row_offsets[0], p.K);
    for (int64_t row = 0; row < p.M; row++, c += p.c_stride) {
        // Finding the next row's bits now hides their latency.
        uint64_t next_bits = nonzero_bits(p.a + p.row_offsets[fr_min(row + 1, p.M - 1)], p.K);
        prefetch_floats(p.a, p.row_offsets[row + CPU_SPARSE_LOOK_AHEAD], CPU_SPARSE_MAX_K);
        if (!p.accumulate) prefetch_floats(c, 2 * p.c_stride, vectors * VEC_LANES);
        if (residual) prefetch_floats(residual, 2 * p.epilogue.residual_stride, vectors * VEC_LANES);
        for (; prefetched < (row + 1) * prefetch_floats_per_row; prefetched += LINE_FLOATS) {
            VEC_UNROLL
            for (int i = 0; i < panels; i++)
                vec_prefetch_l1((uintptr_t)p.b[i] + (p.next_b + prefetched) * sizeof(float));
        }
        vec sums[CPU_SPARSE_MAX_VECTORS];
        const float *initial = p.accumulate ? c : bias;
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[v] = vec_load(initial + v * VEC_LANES);
        add_terms(p.a + p.row_offsets[row], bits, p.b, sums, vectors);
        if (residual) {
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[v] += vec_load(residual + v * VEC_LANES);
            residual += p.epilogue.residual_stride;
        }
        if (p.epilogue.activation.kind == FR_ACT_CLAMP) {
            vec low = vec_splat(p.epilogue.activation.alpha), high = vec_splat(p.epilogue.activation.beta);
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[v] = vec_clamp(sums[v], low, high);
        }
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) vec_store(c + v * VEC_LANES, sums[v]);
        bits = next_bits;
    }
}

// One function for each width, which keeps each small enough for good register allocation.
#define EACH_WIDTH(X) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#define DEFINE_WIDTH(vectors)                                       \
    static void multiply_##vectors(const cpu_sparse_block *block) { \
        multiply_rows(block, vectors);                              \
    }
#define LIST_WIDTH(vectors) [vectors] = multiply_##vectors,
EACH_WIDTH(DEFINE_WIDTH)

static void multiply(const cpu_sparse_block *block) {
    static void (*const widths[CPU_SPARSE_MAX_VECTORS + 1])(const cpu_sparse_block *) = {EACH_WIDTH(LIST_WIDTH)};
    widths[block->vectors](block);
}

#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
const cpu_sparse_kernels CPU_KERNELS(sparse) = {PANEL_VECTORS, count_nonzero, multiply};
#else
const cpu_sparse_kernels CPU_KERNELS(sparse) = {0, count_nonzero, multiply};
#endif
