// A step's GEMM with constant weights, by Winograd's inner product where that is faster and accurate. The method and
// its checks are in kernels/gemm_winograd.h.
#ifndef CPU_MATRIX_WINOGRAD_H
#define CPU_MATRIX_WINOGRAD_H

#include "cpu/matrix.h"

// Zeroed, it stands for the ordinary GEMM.
typedef struct cpu_winograd_gemm {
    const float *columns; // what the kernel needs to know of the weights
    cpu_ref workspace;
    int64_t block_rows; // the most that a thread's workspace holds
} cpu_winograd_gemm;

// Whether the method is planned for a matrix of this layout, provided that its weights pass their checks.
bool fr_cpu_winograd_gemm_may_gain(const cpu_matrix *matrix, int64_t rows);
// Plans the method as part of the step that was added last, for up to `rows` rows. `matrix` is the packed `source`.
fr_status fr_cpu_plan_winograd_gemm(cpu_lowering *lowering, const cpu_matrix_source *source, const cpu_matrix *matrix,
                                    int64_t rows, cpu_winograd_gemm *plan);
// As fr_cpu_gemm_indirect; `rows` may be NULL. Any number of rows is right, and few take the ordinary kernel.
void fr_cpu_winograd_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const fr_view *rows, const cpu_winograd_gemm *plan);

#endif
