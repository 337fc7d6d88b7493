// A step's GEMM with constant weights, by Strassen's method where that is faster and accurate. The method and its
// checks are in kernels/gemm_strassen.h.
#ifndef CPU_MATRIX_STRASSEN_H
#define CPU_MATRIX_STRASSEN_H

#include "cpu/matrix.h"

typedef struct cpu_strassen_gemm {
    const bool *passed; // for each two panels; NULL if the method is not used
    cpu_ref workspace;
    int64_t block_rows; // the most that a thread's workspace holds
} cpu_strassen_gemm;

// Plans the method as part of the step that was added last, for up to `rows` rows. `matrix` is the packed `source`.
fr_status fr_cpu_plan_strassen_gemm(cpu_lowering *lowering, const cpu_matrix_source *source, const cpu_matrix *matrix,
                                    int64_t rows, cpu_strassen_gemm *plan);
// As fr_cpu_gemm_parallel, for an A of evenly spaced rows. Returns false, and does nothing, if the method was not
// planned or the rows are too few for it.
bool fr_cpu_strassen_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const cpu_strassen_gemm *plan);

#endif
