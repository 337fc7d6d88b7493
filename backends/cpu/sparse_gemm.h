// Skipping the zeros that a ReLU leaves in the A of a GEMM; see kernels/sparse.h.
//
// Lowering finds the GEMMs that could gain. Each run then samples A, and takes the dense kernel if it has too few
// zeros.
#ifndef CPU_SPARSE_GEMM_H
#define CPU_SPARSE_GEMM_H

#include "cpu/matrix.h"

// Whether A, which is `rows` rows of this edge, probably has many zeros, and B has a shape that the kernel takes.
bool fr_cpu_expects_zeros(const cpu_lowering *lowering, const fr_edge *a, int64_t rows, const cpu_matrix *matrix);
// Whether a packed weight holds no NaN or infinity, without which a term with a zero in it need not be 0. The answer is
// cached as a prepared weight.
fr_status fr_cpu_matrix_is_finite(cpu_lowering *lowering, const cpu_matrix_source *source, const cpu_matrix *matrix,
                                  bool *finite);
// As fr_cpu_gemm_indirect, for a matrix that has passed both tests. `rows` may be NULL. Does nothing and
// returns false if more than `max_density` of a sample of A is not 0.
bool fr_cpu_gemm_sparse(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                        const fr_view *rows, double max_density);

#endif
