// The parts of NumPy's matmul that its float and quantised operators share.
#ifndef FR_OPS_NN_MATMUL_H
#define FR_OPS_NN_MATMUL_H

#include "ops/op.h"

// The sizes of a batch of [m, k] by [k, n] matmuls. A vector counts as one row on the left, and as one column on the
// right.
typedef struct fr_matmul_sizes {
    int64_t m, n, k;
    fr_shape batch;
    int64_t a_strides[FR_MAX_RANK], b_strides[FR_MAX_RANK]; // along `batch`, in matrices; 0 where broadcast
    fr_shape output;
} fr_matmul_sizes;

fr_status fr_matmul_sizes_of(const fr_shape *a, const fr_shape *b, fr_matmul_sizes *sizes);
// Multiplies `a` by `b` in double. The result is in the call's scratch arena.
fr_status fr_matmul_sums(const fr_call *call, const fr_tensor *a, const fr_tensor *b, double **sums);
// The `flops` of any operator that sums over its first input's last axis.
double fr_matmul_flops(const fr_call *call);
// The expansion of Gemm from opset 29, which takes inputs of any rank.
fr_status fr_gemm_expand(fr_builder *b, fr_node *node);

#endif
