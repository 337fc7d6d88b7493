// Matrix products, as MatMul, Gemm, convolution and attention share them.
#ifndef GPU_CONVERTERS_PRODUCT_H
#define GPU_CONVERTERS_PRODUCT_H

#include "gpu/converters/converters.h"

// A stack of matrices.
typedef struct gpu_stack {
    gpu_expression *elements; // a helper of "b, r, c"
    bool rows_are_contiguous; // else neighbouring threads had better read down a column
} gpu_stack;

// result[batch, rows, columns] = alpha * left[batch, rows, depth] * right[batch, depth, columns], with no size 0.
typedef struct gpu_matrices {
    int64_t batch, rows, columns, depth;
    gpu_stack left, right;
    float alpha;
} gpu_matrices;

// The last two axes of the view are the rows and columns.
gpu_stack fr_gpu_stack(gpu_expression *memory, const gpu_view *view);
// Its anchor has `matrices` only if a library might do better.
gpu_expression *fr_gpu_multiply(gpu_lowering *lowering, const gpu_matrices *matrices);

// The threads of a group, as a grid, for kernels on tiles.
typedef struct gpu_grid {
    int across, down;
} gpu_grid;

gpu_grid fr_gpu_grid(const gpu_lowering *lowering);
// Names ACROSS and DOWN.
void fr_gpu_define_grid(gpu_expression *anchor);
// Whether this many groups make good use of the device.
bool fr_gpu_groups_fill(const gpu_lowering *lowering, int64_t groups);

// If `weights` is the softmax of an adjusted product, and attention is worth a kernel: the anchor that multiplies it
// by `product->right`. Else NULL. `product->left` and `product->alpha` are not read.
gpu_expression *fr_gpu_attention(gpu_expression *weights, const gpu_matrices *product);

#endif
