// Tracks where each edge lies in memory during lowering, and adds the copies that give a consumer the layout that it
// needs.
#include "cpu/lowering_state.h"
#include "cpu/placement.h"

fr_status fr_cpu_add_buffer(cpu_lowering *lowering, cpu_buffer buffer, int *index) {
    *index = (int)lowering->plan->buffers.count;
    FR_NEED(FR_PUSH(NULL, lowering->plan->buffers, buffer));
    return NULL;
}

fr_status fr_cpu_new_view(cpu_lowering *lowering, ferrule_dtype dtype, const fr_shape *shape, const fr_order *order,
                          fr_view *view) {
    FR_TRY(fr_shape_check(shape));
    *view = (fr_view){.dtype = dtype, .shape = *shape};
    fr_view_lay_out(view, order);
    int64_t bytes = fr_shape_count(&view->shape) * (int64_t)ferrule_dtype_size(dtype);
    return fr_cpu_add_buffer(lowering, (cpu_buffer){.kind = CPU_IN_ARENA, .bytes = bytes}, &view->buffer);
}

fr_status fr_cpu_constant_view(cpu_lowering *lowering, const fr_tensor *tensor, fr_view *view) {
    *view = (fr_view){.dtype = tensor->dtype, .shape = tensor->shape};
    fr_view_lay_out(view, NULL);
    return fr_cpu_add_buffer(lowering, (cpu_buffer){.kind = CPU_CONSTANT, .constant = tensor->data}, &view->buffer);
}

static const fr_view *keep(cpu_lowering *lowering, const fr_view *view) {
    return fr_arena_copy(&lowering->work, view, 1, sizeof *view);
}

void fr_cpu_bind(cpu_lowering *lowering, const fr_edge *edge, const fr_view *view) {
    cpu_edge_state *state = &lowering->edges[edge->id];
    state->bound = keep(lowering, view);
    state->lost = !state->bound;
    fr_cpu_mark_packed(lowering, edge->token_set, view);
}

bool fr_cpu_is_ready(const cpu_lowering *lowering, const fr_edge *edge) {
    return edge->weight || lowering->edges[edge->id].bound;
}

fr_status fr_cpu_read_constant(cpu_lowering *lowering, const fr_edge *edge, cpu_constant *constant) {
    *constant = (cpu_constant){edge->weight->tensor.data, fr_shape_count(&edge->shape) > 1};
    return constant->elements ? NULL
                              : fr_prepared_elements(lowering->device->prepared, edge->weight, &constant->elements);
}

fr_status fr_cpu_bound_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    const cpu_edge_state *state = &lowering->edges[edge->id];
    FR_NEED(!state->lost);
    if (state->bound) {
        *view = *state->bound;
        return NULL;
    }
    if (!edge->weight) return fr_error(FERRULE_INTERNAL_ERROR, "'%s' is read before it is computed", edge->name);
    cpu_constant constant;
    FR_TRY(fr_cpu_read_constant(lowering, edge, &constant));
    FR_TRY(
        fr_cpu_constant_view(lowering, &(fr_tensor){edge->type.dtype, edge->shape, (void *)constant.elements}, view));
    fr_cpu_bind(lowering, edge, view);
    return NULL;
}

fr_status fr_cpu_copy_edge(cpu_lowering *lowering, const fr_edge *edge, const fr_view *target) {
    fr_view source, other;
    FR_TRY(fr_cpu_bound_view(lowering, edge, &source));
    if (!fr_shape_count(&edge->shape)) return NULL;
    if (fr_view_reshape(&source, &edge->shape, &other)) return fr_cpu_copy(lowering, edge->producer, &other, target);
    if (fr_view_reshape(target, &source.shape, &other)) return fr_cpu_copy(lowering, edge->producer, &source, &other);
    FR_TRY(fr_cpu_new_view(lowering, source.dtype, &source.shape, NULL, &other));
    FR_TRY(fr_cpu_copy(lowering, edge->producer, &source, &other));
    other.shape = edge->shape;
    fr_view_lay_out(&other, NULL);
    return fr_cpu_copy(lowering, edge->producer, &other, target);
}

static fr_status shared_copy(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view) {
    cpu_edge_state *state = &lowering->edges[edge->id];
    if (state->copy && fr_view_is_dense(state->copy, order)) {
        *view = *state->copy;
        return NULL;
    }
    FR_TRY(fr_cpu_new_view(lowering, edge->type.dtype, &edge->shape, order, view));
    FR_NEED(state->copy = keep(lowering, view));
    fr_cpu_mark_packed(lowering, edge->token_set, view);
    return fr_cpu_copy_edge(lowering, edge, view);
}

// Sets `exact` if the edge's own memory can be given the edge's shape.
static fr_status own_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view, bool *exact) {
    FR_TRY(fr_cpu_bound_view(lowering, edge, view));
    *exact = fr_shape_equal(&view->shape, &edge->shape) || fr_view_reshape(view, &edge->shape, view);
    return NULL;
}

fr_status fr_cpu_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view) {
    bool exact;
    FR_TRY(own_view(lowering, edge, view, &exact));
    if (exact) return NULL;
    const fr_view *copy = lowering->edges[edge->id].copy;
    fr_order order = copy ? fr_view_order(copy) : fr_view_reshaped_order(view, &edge->shape);
    return shared_copy(lowering, edge, &order, view);
}

fr_status fr_cpu_dense_view(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view) {
    bool exact;
    FR_TRY(own_view(lowering, edge, view, &exact));
    if (!exact || !fr_view_is_dense(view, order)) return shared_copy(lowering, edge, order, view);
    fr_view_lay_out(view, order); // for the axes of size 1
    return NULL;
}

fr_status fr_cpu_rows_view(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view, int64_t *row_stride) {
    bool exact;
    FR_TRY(own_view(lowering, edge, view, &exact));
    if (exact && fr_view_rows(view, axis, row_stride)) return NULL;
    fr_order order = fr_order_axis_last(edge->shape.rank, axis);
    *row_stride = edge->shape.dims[axis];
    return shared_copy(lowering, edge, &order, view);
}

fr_status fr_cpu_output(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view) {
    FR_TRY(fr_cpu_new_view(lowering, edge->type.dtype, &edge->shape, order, view));
    fr_cpu_bind(lowering, edge, view);
    return NULL;
}

fr_status fr_cpu_rows_output(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view,
                             int64_t *row_stride) {
    bool placed;
    FR_TRY(fr_cpu_place_rows(lowering, edge, axis, view, row_stride, &placed));
    if (placed) {
        fr_cpu_bind(lowering, edge, view);
        return NULL;
    }
    fr_order order = fr_order_axis_last(edge->shape.rank, axis);
    *row_stride = edge->shape.dims[axis];
    return fr_cpu_output(lowering, edge, &order, view);
}
