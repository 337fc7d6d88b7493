// Skipping the zeros that a ReLU leaves in the A of a GEMM; see kernels/sparse.h.
//
// Lowering finds the GEMMs that could gain. Each run then samples A, and takes the dense kernel if it has too few
// zeros.
#ifndef CPU_SPARSE_GEMM_H
#define CPU_SPARSE_GEMM_H

#include "cpu/matrix.h"

// Whether the edge is the result of a ReLU, or keeps the zeros of one.
bool fr_cpu_follows_relu(const fr_edge *edge);
// Whether A, which is `rows` rows of this edge, probably has many zeros, and B has a shape that the kernel takes.
bool fr_cpu_expects_zeros(const cpu_lowering *lowering, const fr_edge *a, int64_t rows, const cpu_matrix *matrix);
// Whether that holds, and the packed weight has no NaN or infinity, with which a term with a zero in it would not be 0.
fr_status fr_cpu_can_skip_zeros(cpu_lowering *lowering, const fr_edge *a, int64_t rows, const cpu_matrix_source *source,
                                const cpu_matrix *matrix, bool *can);
// As fr_cpu_gemm_indirect, for such a matrix; `rows` may be NULL. Does nothing and returns false if a sample of A has
// too few zeros. It needs more of them if the caller would otherwise take Winograd's inner product.
bool fr_cpu_gemm_sparse(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                        const fr_view *rows, bool beside_winograd);

#endif
