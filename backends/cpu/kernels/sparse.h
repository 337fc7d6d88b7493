// The float32 GEMM for an A that is largely zeros, as the result of a ReLU is. It reads the same panels of B as the
// dense GEMM (see gemm.h), and adds the same terms, except those whose element of A is 0. That gives the same sums
// within rounding if B is finite.
//
// Rows have their zeros in different places, so they can share few loads of B. A tile is therefore only two rows,
// across several panels. So many loads are fast only from L1, so one call takes a block of B that fits there through
// many rows:
//
//      tile of A                  block of B: panel 0     panel 1
//   [ 0 a1 0 a3  0 ]    x      [ . . . . ]  [ . . . . ]   not read
//   [ 0  0 0 b3 b4 ]           [ v v v v ]  [ v v v v ]   times a1, for the first row of C
//                              [ . . . . ]  [ . . . . ]   not read
//                              [ v v v v ]  [ v v v v ]   times a3 and b3, for both rows
//                              [ v v v v ]  [ v v v v ]   times b4, for the second
#ifndef CPU_KERNELS_SPARSE_H
#define CPU_KERNELS_SPARSE_H

#include "cpu/kernels/gemm.h"

#define CPU_SPARSE_MAX_K 64 // a word has a bit for each element of a row
#define CPU_SPARSE_MAX_VECTORS 12
#define CPU_SPARSE_MAX_PANELS 3
#define CPU_SPARSE_LOOK_AHEAD 4 // rows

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
    int max_vectors; // across a block, which has at least one full panel
    // How many of `count` elements are not 0. A NaN is not 0.
    int64_t (*count_nonzero)(const float *elements, int64_t count);
    void (*multiply)(const cpu_sparse_block *block);
} cpu_sparse_kernels;

#endif
