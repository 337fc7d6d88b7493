// The float32 GEMM, C[M, N] = A[M, K] * B[K, N], which dense layers, convolutions and attention all use.
//
// Only B is packed. It is cut into panels a few vectors wide (see matrix.h), and one call multiplies by one panel. A is
// read where it lies, one broadcast element at a time, so activations are never copied. The micro-kernel keeps a tile
// of C in registers while it goes through K:
//
//        A, in place              panel of B            tile of C
//      +--------------+      +----+----+----+      +----+----+----+
//      | a0 ........> |      | v0 | v1 | v2 | k    | c00  c01  c02|    For each k, it loads row k of the panel,
//      | a1 ........> |  x   |    |    |    | |  = | c10  c11  c12|    and adds a_r[k] * v_j to each vector c_rj.
//      | a2 ........> |      |    |    |    | v    | c20  c21  c22|
//      +--------------+      +----+----+----+      +----+----+----+
//             K               PANEL_VECTORS         TILE_ROWS high
//
// A convolution needs no im2col copy, because A may be indirect. Row i is then made of several runs of K elements, one
// for each tap of the filter, and the panel has runs * K rows:
//
//   a + row_offsets[i] + run_offsets[0]      a + row_offsets[i] + run_offsets[1]
//   v                                        v
//   [ K elements ]    . . . . . . . . . .    [ K elements ]    . . .
#ifndef CPU_KERNELS_GEMM_H
#define CPU_KERNELS_GEMM_H

#include "ops/activation.h"

#define CPU_MAX_LANES 16 // floats in the widest vector, and in a cache line
#define CPU_MAX_PANEL_VECTORS 4
#define CPU_MAX_PANEL_WIDTH (CPU_MAX_PANEL_VECTORS * CPU_MAX_LANES)

// What is applied to each sum before it is stored: a residual addition and an activation.
typedef struct cpu_epilogue {
    fr_activation activation;
    const float *residual; // or NULL; laid out as the result is, but with its own stride
    int64_t residual_stride;
    bool residual_last; // the residual is added after the activation, and not before
    bool is_rough;      // the sums come from 8-bit operands, so GELU may be off by 2e-4
} cpu_epilogue;

// The arguments of a micro-kernel: C = epilogue(initial value + A * B), for any number of rows and one panel.
typedef struct cpu_gemm {
    int64_t M, N; // N is at most the panel's width
    const float *a;
    int64_t a_stride;
    const int64_t *row_offsets; // if not NULL, row i starts at a + row_offsets[i] instead
    // If `run_offsets` is NULL, a row is a single run and `runs` is ignored.
    const int64_t *run_offsets;
    int64_t runs, K;

    const void *b; // the panel; its rows are padded to whole vectors
    int64_t b_stride;
    // A GEMV sums K in several parts. If set, the parts are consecutive ranges of K, so that the panel is read as
    // several streams at once. Otherwise they interleave, and it is read as one.
    bool gemv_splits_k;

    float *c;
    int64_t c_stride;
    bool accumulate;   // the initial value is C itself
    const float *bias; // otherwise it is this, which is read in whole vectors; NULL means 0
    cpu_epilogue epilogue;

    // The memory that the caller will read next. Its prefetches are spread over this call's inner loop.
    const void *prefetch;
    int64_t prefetch_bytes;
} cpu_gemm;

typedef void cpu_gemm_fn(const cpu_gemm *gemm);

typedef struct cpu_gemm_kernels {
    // Fills `K` rows of a panel `width` wide, with zeros after `columns`. Element (k, n) of the source is
    // source[k * k_stride + n * n_stride], and is multiplied by scale[n] unless `scale` is NULL.
    void (*pack)(const float *source, int64_t k_stride, int64_t n_stride, int64_t K, int64_t columns,
                 const float *scale, float *panel, int64_t width);
    // Multiplies stored rows by a scale for each column, and then adds a bias unless it is NULL. Both are read in whole
    // vectors.
    void (*scale)(const float *scale, const float *bias, float *c, int64_t c_stride, int64_t rows, int64_t columns);
    // Applies `epilogue` to rows that are already stored.
    void (*epilogue)(const cpu_epilogue *epilogue, float *c, int64_t c_stride, int64_t rows, int64_t columns);
    // Measures the peak rate: runs `count` rounds of multiply-adds in registers, and returns the number of operations.
    // The result goes to `sink`, so that the compiler cannot drop the work.
    double (*peak)(int64_t count, float *sink);
} cpu_gemm_kernels;

#endif
