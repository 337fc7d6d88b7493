// NumPy's matrix product, as its float and quantised operators share it.
#ifndef FR_OPS_NN_MATMUL_H
#define FR_OPS_NN_MATMUL_H

#include "ops/op.h"

// A batch of [m, k] by [k, n] products. A vector counts as one row on the left, and one column on the right.
typedef struct fr_product {
    int64_t m, n, k;
    fr_shape batch;
    int64_t a_strides[FR_MAX_RANK], b_strides[FR_MAX_RANK]; // along `batch`, in matrices; 0 where broadcast
    fr_shape output;
} fr_product;

fr_status fr_product_of(const fr_shape *a, const fr_shape *b, fr_product *product);
// The product in double, in the call's scratch.
fr_status fr_product_sums(const fr_call *call, const fr_tensor *a, const fr_tensor *b, double **sums);
// For an operator whose first input's last axis is summed over.
double fr_product_flops(const fr_call *call);
// The expansion of Gemm from opset 29, which takes inputs of any rank.
fr_status fr_gemm_expand(fr_builder *b, fr_node *node);

#endif
