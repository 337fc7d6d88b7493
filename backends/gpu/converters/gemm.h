// The GEMM and GEMV kernels, which MatMul, Gemm, convolution and attention share.
#ifndef GPU_CONVERTERS_GEMM_H
#define GPU_CONVERTERS_GEMM_H

#include "gpu/converters/converters.h"

// A stack of matrices.
typedef struct gpu_stack {
    gpu_expression *elements; // a function of (b, r, c): the matrix, the row and the column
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
// The result has `matrices` if it is a tiled GEMM, which a library might do better, and not if it is a GEMV.
gpu_expression *fr_gpu_multiply(gpu_lowering *lowering, const gpu_matrices *matrices);

// The threads of a group, as a grid, for kernels on tiles.
typedef struct gpu_grid {
    int across, down;
} gpu_grid;

gpu_grid fr_gpu_grid(const gpu_lowering *lowering);
// Defines ACROSS and DOWN, the grid's sizes, in the kernel's code.
void fr_gpu_define_grid(gpu_expression *anchor);
// Whether this many groups make good use of the device.
bool fr_gpu_groups_fill(const gpu_lowering *lowering, int64_t groups);

// The fused attention kernel for `weights` times `second->right`, if `weights` is the softmax of a GEMM with only
// element-wise operators in between. Otherwise NULL. `second->left` and `second->alpha` are not read.
gpu_expression *fr_gpu_attention(gpu_expression *weights, const gpu_matrices *second);

#endif
