// The matrix product that every dense layer, convolution and attention comes down to.
//
// The left operand is read where it lies, one broadcast at a time, so activations are never packed. The right
// operand is a panel: `K` rows of a few whole vectors.
#ifndef CPU_KERNELS_GEMM_H
#define CPU_KERNELS_GEMM_H

#include "ops/activation.h"

#define CPU_MAX_LANES 16 // floats in the widest vector, and in a cache line
#define CPU_MAX_PANEL_VECTORS 4
#define CPU_MAX_PANEL_WIDTH (CPU_MAX_PANEL_VECTORS * CPU_MAX_LANES)

// What happens to a finished sum before it is stored.
typedef struct cpu_epilogue {
    fr_activation activation;
    const float *residual; // added to it, or NULL; laid out as the result, with its own stride
    int64_t residual_stride;
    bool residual_last; // after the activation rather than before
} cpu_epilogue;

// C = finish(start + A * B), for some rows and one panel.
typedef struct cpu_gemm {
    int64_t M, N; // `columns` fit in the panel
    const float *a;
    int64_t a_stride;
    const int64_t *row_offsets; // if not NULL, row i starts at a + row_offsets[i] instead
    // A row is `runs` contiguous runs of `K` elements: a convolution's taps. With NULL offsets, it is one.
    const int64_t *run_offsets;
    int64_t runs, K;

    const void *b; // whole vectors can be read from each row
    int64_t b_stride;
    // A GEMV sums K in several parts. If set, the parts are consecutive ranges of K, so that the panel is read as
    // several streams at once. Otherwise they interleave, and it is read as one.
    bool gemv_splits_k;

    float *c;
    int64_t c_stride;
    bool accumulate;   // start from C,
    const float *bias; // or from this, in whole vectors; or from 0 if NULL
    cpu_epilogue epilogue;

    // Memory that is wanted next, brought into the cache bit by bit during this product.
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
    // Runs `count` rounds of multiply-adds in registers, and returns the operations done. `sink` is written.
    double (*peak)(int64_t count, float *sink);
} cpu_gemm_kernels;

#endif
