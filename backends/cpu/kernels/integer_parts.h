// What the integer kernels share. Like them, it is compiled once for each instruction set.
#ifndef CPU_KERNELS_INTEGER_PARTS_H
#define CPU_KERNELS_INTEGER_PARTS_H

#include "base/numbers.h"
#include "cpu/kernels/requantise.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/bytes.h"

#define PANEL_WIDTH (INTEGER_PANEL_VECTORS * VEC_LANES)

// The sums of one row of the result, in the columns of one panel.
typedef uvec row_sums[INTEGER_PANEL_VECTORS];

// Stores `rows` by `columns` results, from this row and column on. It may overwrite the sums.
#define store_sums CPU_KERNELS(store_sums)
void store_sums(const cpu_requantise *p, row_sums *sums, int64_t row, int64_t rows, int64_t column, int64_t columns);

// The height of the next tile, when `left` rows remain. The last few tiles are a little lower than `most`, because a
// single very low one would wait for its loads.
VEC_INLINE int next_tile_rows(int64_t left, int most) {
    const int64_t tiles = fr_ceil_div(left, most);
    if (left > tiles * (most - 1)) return most;
    if (left > tiles * (most - 2)) return most - 1;
    return (int)fr_min(left, most - 2);
}

#endif
