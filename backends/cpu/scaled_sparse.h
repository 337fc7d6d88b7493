// Skipping the zeros that a ReLU leaves in the A of an int16 GEMM; see kernels/sparse_int16.h.
//
// Lowering sets `skips_zeros` in the matrices that could gain. Each task then samples its scaled rows, and takes the
// dense kernel if they have too few zeros.
#ifndef CPU_SCALED_SPARSE_H
#define CPU_SCALED_SPARSE_H

#include "cpu/scaled_matrix.h"

// Whether A, which is `rows` rows of this edge, probably has many zeros, and B has a layout that the kernel takes.
bool fr_cpu_scaled_expects_zeros(const fr_edge *a, int64_t rows, const cpu_scaled_matrix *layout);
// The panels that a task should have, so that the kernel can divide them well.
int64_t fr_cpu_sparse_task_panels(const cpu_scaled_matrix *matrix);
// As fr_cpu_scaled_panels, for such a matrix and at most CPU_MAX_BLOCK_ROWS rows. Does nothing and returns false if the
// dense kernel is better.
bool fr_cpu_sparse_scaled_panels(const cpu_gemm *whole, const cpu_scaled_matrix *matrix, int64_t begin, int64_t end);

#endif
