#include "cpu/layout.h"

#include <stdlib.h>

#include "graph/element.h"

int64_t fr_cpu_view_distinct(const cpu_view *view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->shape.rank; axis++)
        if (view->strides[axis] != 0) count *= view->shape.dims[axis];
    return count;
}

bool fr_cpu_is_channels_last(const cpu_view *view) {
    if (view->shape.dims[1] == 1) return false;
    for (int axis = 2; axis < view->shape.rank; axis++)
        if (view->shape.dims[axis] > 1 && llabs(view->strides[axis]) < llabs(view->strides[1])) return false;
    return true;
}

fr_status fr_cpu_ordered_output(cpu_lowering *lowering, const fr_edge *edge, const cpu_order *order, cpu_view *view) {
    cpu_view dense = {.shape = edge->shape};
    fr_cpu_view_lay_out(&dense, order);
    int rank = edge->shape.rank;
    int64_t row_stride;
    if (rank > 2 && edge->shape.dims[1] > 1 && fr_cpu_view_rows(&dense, 1, &row_stride))
        return fr_cpu_rows_output(lowering, edge, 1, view, &row_stride);
    if (rank > 0 && fr_cpu_view_is_dense(&dense, NULL))
        return fr_cpu_rows_output(lowering, edge, rank - 1, view, &row_stride);
    return fr_cpu_output(lowering, edge, order, view);
}

fr_status fr_cpu_output_like(cpu_lowering *lowering, const fr_edge *edge, const cpu_view *like, cpu_view *view) {
    if (edge->is_output) return fr_cpu_output(lowering, edge, NULL, view);
    cpu_order order = fr_cpu_view_order(like);
    return fr_cpu_ordered_output(lowering, edge, &order, view);
}

fr_status fr_cpu_read_floats(cpu_lowering *lowering, const fr_edge *edge, const float **values) {
    const void *elements;
    FR_TRY(fr_prepared_elements(lowering->device->prepared, edge->weight, &elements));
    *values = elements;
    if (edge->type.dtype == FERRULE_FLOAT32) return NULL;
    fr_tensor tensor = {edge->type.dtype, edge->shape, (void *)elements};
    int64_t count = fr_shape_count(&edge->shape);
    float *converted = fr_arena_alloc(lowering->arena, (size_t)count, sizeof *converted);
    FR_NEED(*values = converted);
    for (int64_t i = 0; i < count; i++) converted[i] = (float)fr_get_real(&tensor, i);
    return NULL;
}

bool fr_cpu_scalar_of(const fr_edge *edge, double *value) {
    const fr_tensor *tensor = fr_edge_tensor(edge);
    if (!tensor || tensor->dtype == FERRULE_STRING || fr_shape_count(&tensor->shape) != 1) return false;
    *value = fr_get_real(tensor, 0);
    return true;
}
