// What the integer kernels share. Like them, it is compiled once for each instruction set.
#ifndef CPU_KERNELS_INTEGER_PARTS_H
#define CPU_KERNELS_INTEGER_PARTS_H

#include "base/numbers.h"
#include "cpu/kernels/integer.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/narrow.h"

#define PANEL_WIDTH (INTEGER_PANEL_VECTORS * VEC_LANES)

// Tiles go to the epilogue in strips of at least this many vectors.
#define STRIP_VECTORS 48

// The sums of one row of the result, in the columns of one panel.
typedef uvec row_sums[INTEGER_PANEL_VECTORS];

// Stores `rows` by `columns` results, from this row and column on. It may overwrite the sums.
#define store_sums CPU_KERNELS(store_sums)
void store_sums(const cpu_requantise *p, row_sums *sums, int64_t row, int64_t rows, int64_t column, int64_t columns);

#if VEC_HAS_COMPRESS
// Makes the lists for the GEMM's rows, unless it has them already. Returns false if they would leave out too little.
#define list_words CPU_KERNELS(list_words)
bool list_words(const cpu_integer_gemm *p);
#endif

// Keeps the compiler from moving the instruction that makes `x` down to its next use.
VEC_INLINE vec in_order(vec x) {
#if VEC_IS_X86
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

VEC_INLINE byte_limits limits_at(const cpu_byte_range *range, int64_t column) {
    byte_limits limits = {.zero = range->zero, .flip = range->flip};
    memcpy(&limits.lowest, range->lowest + column, sizeof limits.lowest);
    memcpy(&limits.highest, range->highest + column, sizeof limits.highest);
    return limits;
}

VEC_INLINE void prefetch_weights(uintptr_t address) {
    if (PREFETCH_TO_L1)
        vec_prefetch_l1(address);
    else
        vec_prefetch(address);
}

// Prefetches the entries of an array of 32-bit values, which may be NULL, for the columns of one panel.
VEC_INLINE void prefetch_columns(const void *array, int64_t column) {
    for (int n = 0; array && n <= PANEL_WIDTH; n += LINE_FLOATS)
        vec_prefetch_l1((uintptr_t)array + (column + n) * sizeof(float));
}

// Prefetches what store_sums reads for each column of a panel, which is cold after a whole network's weights.
VEC_INLINE void prefetch_terms(const cpu_requantise *p, int64_t column) {
    prefetch_columns(p->scale, column);
    prefetch_columns(p->bias, column);
    prefetch_columns(p->addend.scale, column);
    prefetch_columns(p->divisor, column);
    for (int n = 0; p->range.lowest && n <= PANEL_WIDTH; n += PANEL_WIDTH) {
        vec_prefetch_l1((uintptr_t)p->range.lowest + column + n);
        vec_prefetch_l1((uintptr_t)p->range.highest + column + n);
    }
}

// The height of the next tile, when `left` rows remain. The last few tiles are a little lower than `most`, because a
// single very low one would wait for its loads.
VEC_INLINE int next_tile_rows(int64_t left, int most) {
    const int64_t tiles = fr_ceil_div(left, most);
    if (left > tiles * (most - 1)) return most;
    if (left > tiles * (most - 2)) return most - 1;
    return (int)fr_min(left, most - 2);
}

#endif
