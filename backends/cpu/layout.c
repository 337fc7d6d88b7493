#include "cpu/layout.h"

#include <stdlib.h>

#include "graph/element.h"

int64_t fr_cpu_view_distinct(const fr_view *view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->shape.rank; axis++)
        if (view->strides[axis] != 0) count *= view->shape.dims[axis];
    return count;
}

bool fr_cpu_is_channels_last(const fr_view *view) {
    if (view->shape.dims[1] == 1) return false;
    for (int axis = 2; axis < view->shape.rank; axis++)
        if (view->shape.dims[axis] > 1 && llabs(view->strides[axis]) < llabs(view->strides[1])) return false;
    return true;
}

fr_status fr_cpu_image_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    FR_TRY(fr_cpu_view(lowering, edge, view));
    bool channels_last = fr_cpu_is_channels_last(view);
    int axis = channels_last ? 1 : view->shape.rank - 1;
    while (axis > 2 && view->shape.dims[axis] == 1) axis--;
    if (view->strides[axis] == 1 || view->shape.dims[axis] == 1) return NULL;
    fr_order order = fr_order_channels_last(view->shape.rank);
    return fr_cpu_dense_view(lowering, edge, channels_last ? &order : NULL, view);
}

fr_status fr_cpu_ordered_output(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view) {
    fr_view dense = {.shape = edge->shape};
    fr_view_lay_out(&dense, order);
    int rank = edge->shape.rank;
    int64_t row_stride;
    if (rank > 2 && edge->shape.dims[1] > 1 && fr_view_rows(&dense, 1, &row_stride))
        return fr_cpu_rows_output(lowering, edge, 1, view, &row_stride);
    if (rank > 0 && fr_view_is_dense(&dense, NULL))
        return fr_cpu_rows_output(lowering, edge, rank - 1, view, &row_stride);
    return fr_cpu_output(lowering, edge, order, view);
}

fr_status fr_cpu_output_like(cpu_lowering *lowering, const fr_edge *edge, const fr_view *like, fr_view *view) {
    if (edge->is_output) return fr_cpu_output(lowering, edge, NULL, view);
    fr_order order = fr_view_order(like);
    return fr_cpu_ordered_output(lowering, edge, &order, view);
}

bool fr_cpu_needs_first_output_only(const fr_node *node) {
    for (int i = 1; i < node->output_count; i++)
        if (node->outputs[i] && (node->outputs[i]->use_count > 0 || node->outputs[i]->is_output)) return false;
    return node->outputs[0] != NULL;
}

static double bytes_of(const fr_edge *edge) {
    return edge ? (double)fr_shape_count(&edge->shape) * (double)ferrule_dtype_size(edge->type.dtype) : 0;
}

void *fr_cpu_add_node_step(cpu_lowering *lowering, const fr_node *node, const char *kind, cpu_step_fn run,
                           size_t params_size) {
    return fr_cpu_add_step(lowering, &(cpu_step_info){.node = node,
                                                      .kind = kind,
                                                      .run = run,
                                                      .params_size = params_size,
                                                      .flops = node->flops,
                                                      .bytes = bytes_of(node->inputs[0]) + bytes_of(node->outputs[0])});
}

static void append_axis(fr_view *view, int64_t size, int64_t stride) {
    if (size == 1) return;
    view->strides[view->shape.rank] = stride;
    view->shape.dims[view->shape.rank++] = size;
}

fr_status fr_cpu_repeat(cpu_lowering *lowering, const fr_node *node, bool whole, bool *done) {
    const fr_shape *from = &node->inputs[0]->shape, *to = &node->outputs[0]->shape;
    int rank = 0;
    for (int axis = 0; axis < from->rank; axis++) rank += (from->dims[axis] > 1) + (to->dims[axis] > from->dims[axis]);
    *done = rank <= FR_MAX_RANK;
    if (!*done) return NULL;
    fr_view input, result, target;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &input));
    fr_view source = {input.dtype, .buffer = input.buffer, .offset = input.offset};
    for (int axis = 0; axis < from->rank; axis++) {
        int64_t repeats = to->dims[axis] / from->dims[axis];
        if (whole) append_axis(&source, repeats, 0);
        append_axis(&source, from->dims[axis], input.strides[axis]);
        if (!whole) append_axis(&source, repeats, 0);
    }
    if (fr_view_reshape(&source, to, &result)) {
        fr_cpu_bind(lowering, node->outputs[0], &result);
        return NULL;
    }
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &input, &result));
    fr_view_reshape(&result, &source.shape, &target); // it only splits axes
    return fr_cpu_copy(lowering, node, &source, &target);
}

fr_status fr_cpu_scalar_view(cpu_lowering *lowering, ferrule_dtype dtype, double value, fr_view *view) {
    fr_tensor scalar = {dtype, .data = fr_arena_alloc(lowering->arena, 1, ferrule_dtype_size(dtype))};
    FR_NEED(scalar.data);
    if (value != 0) fr_set_real(&scalar, 0, value);
    return fr_cpu_constant_view(lowering, &scalar, view);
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
