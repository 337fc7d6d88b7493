// Steps that multiply batches of matrices with the kernels of kernels/typed_gemm.h.
#ifndef CPU_TYPED_PRODUCT_H
#define CPU_TYPED_PRODUCT_H

#include "cpu/kernels/typed_gemm.h"
#include "cpu/matrix.h"

// result = alpha * left * right + beta * addend. The last two axes of each view are a matrix, and the axes before those
// are the same in all of them. The result's rows are contiguous.
typedef struct cpu_typed_product {
    fr_view left, right, result;
    // If this has a weight, it is the one matrix on the right and is packed once. `right` is then not used.
    cpu_matrix_source constant;
    bool has_addend;
    fr_view addend; // its rows are contiguous, or repeat one element
    double alpha, beta;
    cpu_word_form words; // with quads, the last CPU_ZERO_TERMS of K are plain
} cpu_typed_product;

// Whether M x K times K x N is fastest with the right operand in panels. Small matrices and dot products need none.
bool fr_cpu_product_packs(const cpu_lowering *lowering, ferrule_dtype dtype, int64_t M, int64_t K, int64_t N);
fr_status fr_cpu_add_typed_product(cpu_lowering *lowering, const fr_node *node, const cpu_typed_product *product);

#endif
