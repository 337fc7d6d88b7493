// The float32 GEMM by Winograd's inner product (1968), for processors whose adders are separate from their multipliers.
//
// Two terms of a dot product take one multiplication and two additions, instead of two multiplications:
//
//   a0 b0 + a1 b1  =   (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//                  = - (a0 - b1)(a1 - b0) + a0 a1 + b0 b1
//
// The corrections a0 a1 and b0 b1 are summed once for each row of A and each column of B. Consecutive pairs alternate
// between the two forms, so that the corrections cancel even where all values are positive. One such pair and one
// ordinary multiply-add keep the adders and the multipliers equally busy, and do three terms in the time of two:
//
//   K:  |  a0 ...  |  a1 ...  |  ordinary ...  | rest |     Each third is a multiple of CPU_WINOGRAD_CHUNK long.
//
// An output still reads only its own row and column, and B's panels are the ones that the ordinary kernel reads.
//
// Rounding errors follow the corrections as well as the real terms. Let the *size* of a row be alpha = sqrt(mean
// |a0 a1|), and that of a column be beta likewise. Each row is scaled by a power of two that brings alpha near the
// columns' mean size, so that the corrections' magnitudes add up to about K alpha beta. Two checks then keep the real
// terms from being much smaller than that:
//   - At most K / 8 of a column's weights are below beta / 16.
//   - A row's magnitudes, each capped at alpha, add up to at least K alpha / 4.
// The small weights can meet only half of that sum, so sum |a b| >= K alpha beta / 128 at worst. It is about K alpha
// beta for ordinary data. Rows and panels that fail a check, or are not finite and moderate, take the ordinary kernel.
#ifndef CPU_KERNELS_GEMM_WINOGRAD_H
#define CPU_KERNELS_GEMM_WINOGRAD_H

#include "cpu/kernels/gemm.h"

#define CPU_WINOGRAD_CHUNK 16
#define CPU_WINOGRAD_K_MULTIPLE (3 * CPU_WINOGRAD_CHUNK) // a K that is a multiple of this has no rest
#define CPU_WINOGRAD_MAX_TILE_ROWS 5

// The scaled rows of A that one tile multiplies. Their values are stored as [chunk][row][third][CPU_WINOGRAD_CHUNK],
// so that the kernel reads one stream. The rest of K is a last chunk.
typedef struct cpu_winograd_tile {
    float *values; // room for `tile_rows` rows of K, rounded up to CPU_WINOGRAD_K_MULTIPLE
    int count;
    int rows[CPU_WINOGRAD_MAX_TILE_ROWS]; // their numbers in C, which ascend
    float corrections[CPU_WINOGRAD_MAX_TILE_ROWS], inverse_scales[CPU_WINOGRAD_MAX_TILE_ROWS];
} cpu_winograd_tile;

typedef struct cpu_gemm_winograd_kernels {
    int tile_rows; // 0 if this instruction set does not have the method
    // Copies `K` rows of a 16-bit panel of full width as float32, which is what the others read.
    void (*widen)(const uint16_t *panel, ferrule_dtype dtype, int64_t K, float *wide);
    // Finds the correction and the size of each column of `K` rows of a panel of full width. The size is 0 if the
    // column fails its checks.
    void (*measure_columns)(const float *panel, int64_t K, float *corrections, float *sizes);
    // Scales a row for columns of this mean size, and appends it to the tile. Returns false, and leaves the tile's
    // count alone, if the row fails its checks. It prefetches the row that lies `ahead` floats further on.
    bool (*add_row)(cpu_winograd_tile *tile, int row, const float *a, int64_t K, float column_size, int64_t ahead);
    // As the ordinary micro-kernel on a panel of full width, but A and the rows of C are those of the tiles.
    void (*multiply)(const cpu_gemm *gemm, const cpu_winograd_tile *tiles, int64_t count, const float *corrections);
} cpu_gemm_winograd_kernels;

#endif
