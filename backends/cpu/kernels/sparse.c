#include "cpu/kernels/sparse.h"

#include "cpu/kernels/gemm_parts.h"

#define ROWS 2 // in a tile
#define MAX_VECTORS (TILE_ROWS * PANEL_VECTORS / ROWS)

_Static_assert(MAX_VECTORS <= CPU_SPARSE_MAX_VECTORS && MAX_VECTORS <= (CPU_SPARSE_MAX_PANELS * PANEL_VECTORS),
               "the header's limits are too low");

typedef vec row_sums[CPU_SPARSE_MAX_VECTORS];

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
    uintptr_t address = (uintptr_t)first + offset * sizeof(float);
    __asm__("" : "+r"(address)); // or the compiler keeps an offset for each line, and spills them
    VEC_UNROLL
    for (int i = 0; i < count; i += LINE_FLOATS) vec_prefetch_l1(address + i * sizeof(float));
}

// Adds the terms of the lowest of `bits` to `rows` rows, which share the loads of B.
VEC_INLINE void add_term(const float *const *a, uint64_t bits, const float *const *b, row_sums *sums, int rows,
                         int vectors) {
    uint64_t k = (unsigned)__builtin_ctzll(bits), offset = k * PANEL_FLOATS;
    __asm__("" : "+r"(offset)); // or the compiler works out several forms of each address
    vec x[ROWS];
    VEC_UNROLL
    for (int r = 0; r < rows; r++) x[r] = vec_splat(a[r][k]);
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        int panel = v / PANEL_VECTORS, left = vectors - panel * PANEL_VECTORS;
        const float *at =
            b[panel] + (left < PANEL_VECTORS ? k * left * VEC_LANES : offset) + v % PANEL_VECTORS * VEC_LANES;
        vec weights = rows > 1 ? vec_load_once(at) : vec_load(at);
        VEC_UNROLL
        for (int r = 0; r < rows; r++) sums[r][v] = vec_fma(x[r], weights, sums[r][v]);
    }
}

VEC_INLINE void add_terms(const float *const *a, uint64_t bits, const float *const *b, row_sums *sums, int rows,
                          int vectors) {
    for (; bits; bits &= bits - 1) add_term(a, bits, b, sums, rows, vectors);
}

// A term that both rows have is limited by the multipliers, and any other by the loads, so the two kinds take turns.
VEC_INLINE void add_pair(const float *const *a, const uint64_t *bits, const float *const *b, row_sums *sums,
                         int vectors) {
    uint64_t both = bits[0] & bits[1], first = bits[0] ^ both, second = bits[1] ^ both;
    for (; both && first && second; both &= both - 1, first &= first - 1, second &= second - 1) {
        add_term(a, first, b, sums, 1, vectors);
        add_term(a + 1, second, b, sums + 1, 1, vectors);
        add_term(a, both, b, sums, 2, vectors);
    }
    add_terms(a, first, b, sums, 1, vectors);
    add_terms(a + 1, second, b, sums + 1, 1, vectors);
    add_terms(a, both, b, sums, 2, vectors);
}

VEC_INLINE void store_row(const cpu_sparse_block *p, int64_t row, row_sums sums, int vectors) {
    if (p->epilogue.residual) {
        const float *residual = p->epilogue.residual + row * p->epilogue.residual_stride;
        prefetch_floats(residual, CPU_SPARSE_LOOK_AHEAD * p->epilogue.residual_stride, vectors * VEC_LANES);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[v] += vec_load(residual + v * VEC_LANES);
    }
    if (p->epilogue.activation.kind == FR_ACT_CLAMP) {
        vec low = vec_splat(p->epilogue.activation.alpha), high = vec_splat(p->epilogue.activation.beta);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[v] = vec_clamp(sums[v], low, high);
    }
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) vec_store(p->c + row * p->c_stride + v * VEC_LANES, sums[v]);
}

// `bits` has those of the tile's rows, and is left with the next tile's. Finding them early hides their latency.
VEC_INLINE void multiply_tile(const cpu_sparse_block *p, int64_t row, uint64_t *bits, int rows, int vectors) {
    static const float zeros[CPU_SPARSE_MAX_VECTORS * VEC_LANES];
    row_sums sums[ROWS];
    const float *a[ROWS];
    uint64_t own[ROWS];
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        const float *c = p->c + (row + r) * p->c_stride, *initial = p->accumulate ? c : p->bias ? p->bias : zeros;
        a[r] = p->a + p->row_offsets[row + r];
        __asm__("" : "+r"(a[r]));
        own[r] = bits[r];
        bits[r] = nonzero_bits(p->a + p->row_offsets[fr_min(row + rows + r, p->M - 1)], p->K);
        prefetch_floats(p->a, p->row_offsets[row + r + CPU_SPARSE_LOOK_AHEAD], CPU_SPARSE_MAX_K);
        if (!p->accumulate) prefetch_floats(c, 2 * p->c_stride, vectors * VEC_LANES);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_load(initial + v * VEC_LANES);
    }
    if (rows == 1)
        add_terms(a, own[0], p->b, sums, 1, vectors);
    else
        add_pair(a, own, p->b, sums, vectors);
    VEC_UNROLL
    for (int r = 0; r < rows; r++) store_row(p, row + r, sums[r], vectors);
}

// Works on a copy of the arguments, which the stores cannot alias.
VEC_INLINE void multiply_rows(const cpu_sparse_block p, int vectors) {
    if (vectors > MAX_VECTORS) return;
    const int panels = (vectors + PANEL_VECTORS - 1) / PANEL_VECTORS;
    const int64_t prefetch_floats_per_row = fr_ceil_div(p.K * PANEL_FLOATS, p.M);
    uint64_t bits[ROWS];
    VEC_UNROLL
    for (int r = 0; r < ROWS; r++) bits[r] = nonzero_bits(p.a + p.row_offsets[fr_min(r, p.M - 1)], p.K);
    int64_t row = 0;
    for (int64_t prefetched = 0; row + ROWS <= p.M; row += ROWS) {
        for (; prefetched < (row + ROWS) * prefetch_floats_per_row; prefetched += LINE_FLOATS) {
            VEC_UNROLL
            for (int i = 0; i < panels; i++)
                vec_prefetch_l1((uintptr_t)p.b[i] + (p.next_b + prefetched) * sizeof(float));
        }
        multiply_tile(&p, row, bits, ROWS, vectors);
    }
    if (row < p.M) multiply_tile(&p, row, bits, 1, vectors);
}

// One function for each width, which keeps each small enough for good register allocation.
#define EACH_WIDTH(X) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#define DEFINE_WIDTH(vectors)                                       \
    static void multiply_##vectors(const cpu_sparse_block *block) { \
        multiply_rows(*block, vectors);                             \
    }
#define LIST_WIDTH(vectors) [vectors] = multiply_##vectors,
EACH_WIDTH(DEFINE_WIDTH)

static void multiply(const cpu_sparse_block *block) {
    static void (*const widths[CPU_SPARSE_MAX_VECTORS + 1])(const cpu_sparse_block *) = {EACH_WIDTH(LIST_WIDTH)};
    widths[block->vectors](block);
}

#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
const cpu_sparse_kernels CPU_KERNELS(sparse) = {PANEL_VECTORS, MAX_VECTORS, count_nonzero, multiply};
#else
const cpu_sparse_kernels CPU_KERNELS(sparse) = {0, 0, count_nonzero, multiply};
#endif
