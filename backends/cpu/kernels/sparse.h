// The float32 GEMM for an A that is largely zeros, as the result of a ReLU is. It reads the same panels of B as the
// dense GEMM (see gemm.h), and adds the same terms in the same order, except those whose element of A is 0. That gives
// the same sums if B is finite.
//
// Rows have their zeros in different places, so a tile is a single row, across several panels. Each multiply-add then
// loads its own vector of B, which is fast only from L1. So one call takes a block of B that fits there through many
// rows:
//
//      row of A               block of B: panel 0      panel 1           row of C
//   [ 0 a1 0 0 a4 ]    x    [ . . . . ]  [ . . . . ]
//                           [ v v v v ]  [ v v v v ]  <- times a1     += [ c c c c  c c c c ]
//                           [ . . . . ]  [ . . . . ]
//                           [ . . . . ]  [ . . . . ]
//                           [ v v v v ]  [ v v v v ]  <- times a4
#ifndef CPU_KERNELS_SPARSE_H
#define CPU_KERNELS_SPARSE_H

#include "cpu/kernels/gemm.h"

#define CPU_SPARSE_MAX_K 64 // a word has a bit for each element of a row
#define CPU_SPARSE_MIN_VECTORS 5
#define CPU_SPARSE_MAX_VECTORS 12
#define CPU_SPARSE_MAX_PANELS 6
#define CPU_SPARSE_LOOK_AHEAD 3 // rows

typedef struct cpu_sparse_block {
    int64_t M, K;
    int vectors; // across the block; all its panels but the last have the widest tile's width
    const float *a;
    // Row i starts at a + row_offsets[i]. Another CPU_SPARSE_LOOK_AHEAD rows follow the last, and are only prefetched.
    const int64_t *row_offsets;
    const float *b[CPU_SPARSE_MAX_PANELS]; // the block's first row in each panel
    int64_t next_b; // the distance in floats from those to the block that comes next, which is prefetched
    float *c;
    int64_t c_stride;
    bool accumulate;   // the initial value is C itself
    const float *bias; // otherwise it is this; NULL means 0
    // Only a clamp, and a residual before it.
    cpu_epilogue epilogue;
} cpu_sparse_block;

typedef struct cpu_sparse_kernels {
    // The width of a full panel in vectors; or 0 if this instruction set has too few loads for each multiply-add to
    // gain.
    int panel_vectors;
    // How many of `count` elements are not 0. A NaN is not 0.
    int64_t (*count_nonzero)(const float *elements, int64_t count);
    void (*multiply)(const cpu_sparse_block *block);
} cpu_sparse_kernels;

#endif
