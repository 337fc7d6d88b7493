// The operands of batched GEMMs.
#ifndef CPU_MATRIX_BATCH_H
#define CPU_MATRIX_BATCH_H

#include "cpu/lowering.h"

// The last two axes of the view are a matrix. The others, however many, number the matrices in row-major order.
typedef struct cpu_matrix_batch {
    fr_view view;
    cpu_ref first;
} cpu_matrix_batch;

// Views the edge as a batch with as many matrices as `like`, broadcast if need be. With `unit_columns`, each row is
// contiguous. Attention heads that are repeated by Expand and Reshape are not copied.
fr_status fr_cpu_batch_view(cpu_lowering *lowering, const fr_edge *edge, const fr_shape *like, bool unit_columns,
                            fr_view *view);
// Gives the edge contiguous rows, laid out so that a Transpose that follows leaves it dense.
fr_status fr_cpu_batch_output(cpu_lowering *lowering, const fr_edge *edge, fr_view *view);

static inline cpu_matrix_batch cpu_use_batch(cpu_lowering *lowering, const fr_view *view) {
    return (cpu_matrix_batch){*view, fr_cpu_use(lowering, view)};
}

static inline int64_t cpu_row_stride(const fr_view *view) {
    return view->strides[view->shape.rank - 2];
}

static inline int64_t cpu_column_stride(const fr_view *view) {
    return view->shape.dims[view->shape.rank - 1] > 1 ? view->strides[view->shape.rank - 1] : 1;
}

// The start of a row of one matrix.
static inline void *cpu_batch_row(const cpu_context *context, const cpu_matrix_batch *batch, int64_t matrix,
                                  int64_t row) {
    const fr_view *view = &batch->view;
    int64_t offset = fr_view_locate(view, view->shape.rank - 2, matrix) + row * cpu_row_stride(view);
    return (char *)cpu_at(context, batch->first) + offset * (int64_t)ferrule_dtype_size(view->dtype);
}

#endif
