// Gather, GatherElements, GatherND, ScatterElements and ScatterND, each as one indexed step.
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/converters/lookup.h"
#include "cpu/converters/scatter_mean.h"
#include "cpu/device.h"
#include "cpu/indexed_step.h"
#include "cpu/kernels/element_types.h"
#include "cpu/program.h"
#include "graph/element.h"
#include "graph/half.h"
#include "ops/rules.h"
#include "passes/passes.h"

static bool suits(const fr_view *data, const cpu_indexing *how) {
    int64_t stride;
    return fr_view_merge(data, 0, how->repeat_rank, &stride) &&
           fr_view_merge(data, how->slice_axis, data->shape.rank, &stride) &&
           (stride == 1 || fr_shape_span(&data->shape, how->slice_axis, data->shape.rank) == 1);
}

// Returns the 16-bit constant that a table was cast from, or NULL. Gathering from that widens only the rows that are
// used.
static const fr_edge *stored_table(const fr_edge *table) {
    const fr_node *cast = table->type.dtype == FERRULE_FLOAT32 ? fr_folded_from(table) : NULL;
    return fr_node_is(cast, OP_Cast) && fr_dtype_is_half(cast->inputs[0]->type.dtype) ? cast->inputs[0] : NULL;
}

// A constant whose rows are gathered may be read a row at a time, as they are needed.
static fr_status data_view(cpu_lowering *lowering, const fr_edge *edge, cpu_indexing *how, fr_view *data) {
    fr_tensor tensor = {edge->type.dtype, edge->shape};
    if (how->axis == 0 && how->slice_axis == 1 && fr_cpu_is_table(edge->weight)) {
        how->table_weight = edge->weight;
        const cpu_device *cpu = lowering->device->state;
        FR_TRY(fr_cpu_table_of(cpu->tables, edge->weight, &how->table, &tensor.data));
        return fr_cpu_constant_view(lowering, &tensor, data);
    }
    if (edge->weight) { // it may come from stored_table, and then is not an edge of this graph
        cpu_constant constant;
        FR_TRY(fr_cpu_read_constant(lowering, edge, &constant));
        tensor.data = (void *)constant.elements;
        return fr_cpu_constant_view(lowering, &tensor, data);
    }
    FR_TRY(fr_cpu_view(lowering, edge, data));
    return suits(data, how) ? NULL : fr_cpu_dense_view(lowering, edge, NULL, data);
}

static fr_status gather(cpu_lowering *lowering, const fr_node *node, cpu_indexing *how) {
    const fr_edge *stored = stored_table(node->inputs[0]);
    fr_view data, narrow, result;
    FR_TRY(data_view(lowering, stored ? stored : node->inputs[0], how, &data));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    if (!stored) return fr_cpu_indexed_step(lowering, node, &data, &result, how);
    FR_TRY(fr_cpu_new_view(lowering, data.dtype, &result.shape, NULL, &narrow));
    FR_TRY(fr_cpu_indexed_step(lowering, node, &data, &narrow, how));
    cpu_program program;
    fr_cpu_program_start(&program, &narrow.shape);
    fr_cpu_program_output(&program, fr_cpu_program_input(&program, &narrow), &result);
    return fr_cpu_program_add_step(lowering, node, "elementwise", &program);
}

// Whether constant indices are in range and evenly spaced, so that gathering them is slicing.
static bool is_progression(const fr_tensor *indices, int64_t size, int64_t *first, int64_t *step) {
    int64_t count = indices ? fr_shape_count(&indices->shape) : 0;
    *step = 1;
    for (int64_t i = 0; i < count; i++) {
        int64_t index = fr_get_int(indices, i);
        if (index < -size || index >= size) return false;
        if (index < 0) index += size;
        if (i == 0) *first = index;
        if (i == 1) *step = index - *first;
        if (index != *first + i * *step) return false;
    }
    return count > 0;
}

static fr_status convert_gather(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *data = node->inputs[0], *indices = node->inputs[1];
    int axis = 0;
    FR_TRY(fr_node_axis(node, 0, data->shape.rank, &axis));
    bool is_lowered = false;
    if (axis == 0) FR_TRY(fr_cpu_lower_lookup(lowering, node, &is_lowered));
    if (is_lowered) return NULL;
    int64_t first = 0, step = 0;
    if (stored_table(data) || fr_cpu_is_table(data->weight) ||
        !is_progression(fr_edge_tensor(indices), data->shape.dims[axis], &first, &step)) {
        cpu_indexing how = {
            .axis = axis, .depth = 1, .slice_axis = axis + 1, .repeat_rank = axis, .tuple_rank = indices->shape.rank};
        FR_TRY(fr_cpu_view(lowering, indices, &how.indices));
        return gather(lowering, node, &how);
    }
    fr_view view;
    FR_TRY(fr_cpu_view(lowering, data, &view));
    view.offset += first * view.strides[axis];
    view.strides[axis] *= step;
    view.shape.dims[axis] = fr_shape_count(&indices->shape);
    fr_cpu_bind(lowering, node->outputs[0], &view);
    return NULL;
}

// Indices that are broadcast along the data's last axes move whole slices. PyTorch exports `x[rows] = y` in that way.
static fr_status by_elements(cpu_lowering *lowering, const fr_node *node, cpu_indexing *how) {
    const fr_shape *data = &node->inputs[0]->shape;
    *how = (cpu_indexing){.depth = 1, .slice_axis = data->rank};
    FR_TRY(fr_node_axis(node, 0, data->rank, &how->axis));
    FR_TRY(fr_cpu_view(lowering, node->inputs[1], &how->indices));
    for (int axis = data->rank - 1; axis > how->axis; how->slice_axis = axis--) {
        if (how->indices.shape.dims[axis] != data->dims[axis] || (how->indices.strides[axis] && data->dims[axis] > 1))
            break;
    }
    how->tuple_rank = how->slice_axis;
    how->shared = ~(1U << how->axis);
    return NULL;
}

static fr_status by_tuples(cpu_lowering *lowering, const fr_node *node, cpu_indexing *how) {
    const fr_shape *indices = &node->inputs[1]->shape;
    const int depth = (int)indices->dims[indices->rank - 1], batch_axes = (int)ferrule_node_int(node, "batch_dims", 0);
    *how = (cpu_indexing){.axis = batch_axes,
                          .depth = depth,
                          .slice_axis = batch_axes + depth,
                          .tuple_rank = indices->rank - 1,
                          .shared = (1U << batch_axes) - 1};
    return fr_cpu_view(lowering, node->inputs[1], &how->indices);
}

static fr_status convert_gather_elements(void *builder, const fr_node *node) {
    cpu_indexing how;
    FR_TRY(by_elements(builder, node, &how));
    return gather(builder, node, &how);
}

static fr_status convert_gather_nd(void *builder, const fr_node *node) {
    if (fr_shape_count(&node->inputs[1]->shape) == 0) return fr_cpu_generic_step(builder, node);
    cpu_indexing how;
    FR_TRY(by_tuples(builder, node, &how));
    return gather(builder, node, &how);
}

// ---- Scatters ----

static bool is_scatter(const fr_node *node) {
    return fr_node_is(node, OP_ScatterND) || fr_node_is(node, OP_ScatterElements) || fr_node_is(node, OP_Scatter);
}

static bool has_updates(const fr_node *scatter) {
    return fr_shape_count(&scatter->inputs[2]->shape) > 0;
}

// Whether the edge's one reader may write into its memory, because an earlier scatter made that for it alone.
static bool is_private(const fr_edge *edge) {
    for (; edge->use_count == 1 && !edge->is_output && is_scatter(edge->producer); edge = edge->producer->inputs[0]) {
        if (has_updates(edge->producer)) return true;
    }
    return false;
}

// NULL if there is no kernel. For booleans, a sum is a maximum and a product is a minimum.
static cpu_slices_fn *scatter_kernel(const cpu_indexed_kernels *kernels, const char *reduction, ferrule_dtype dtype) {
    static const char *const names[] = {
        [CPU_SCATTER_ADD] = "add", [CPU_SCATTER_MUL] = "mul", [CPU_SCATTER_MAX] = "max", [CPU_SCATTER_MIN] = "min"};
    if (!strcmp(reduction, "none")) return kernels->scatter;
    if (!strcmp(reduction, "mean")) return fr_cpu_sum_kernel(dtype);
    cpu_scatter_reduction which = CPU_SCATTER_ADD;
    while (strcmp(names[which], reduction) != 0) which++;
    if (dtype == FERRULE_BOOL) {
        const bool is_any = which == CPU_SCATTER_ADD || which == CPU_SCATTER_MAX;
        return kernels->find_reduction(is_any ? CPU_SCATTER_MAX : CPU_SCATTER_MIN, FERRULE_UINT8);
    }
    return fr_dtype_in(dtype, CPU_DTYPES_OF(CPU_NUMBER_TYPES)) ? kernels->find_reduction(which, dtype) : NULL;
}

// Where the slices are whole images, they keep the layout of the updates.
static fr_status choose_order(cpu_lowering *lowering, const fr_node *node, const cpu_indexing *how, fr_order *order) {
    const int rank = node->inputs[0]->shape.rank;
    *order = fr_order_axis_last(rank, rank - 1);
    if (rank < 3 || how->slice_axis != 1 || how->tuple_rank != 1 || node->outputs[0]->is_output) return NULL;
    fr_view updates;
    FR_TRY(fr_cpu_view(lowering, node->inputs[2], &updates));
    const fr_order channels_last = fr_order_channels_last(rank);
    if (fr_view_is_dense(&updates, &channels_last)) *order = channels_last;
    return NULL;
}

static fr_status convert_scatter(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view data, updates, result;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &data));
    if (!has_updates(node) && !fr_shape_count(&node->inputs[1]->shape)) {
        fr_cpu_bind(lowering, node->outputs[0], &data);
        return NULL;
    }
    const char *reduction = ferrule_node_string(node, "reduction", "none");
    cpu_slices_fn *kernel = scatter_kernel(lowering->target->isa.indexed, reduction, data.dtype);
    if (!kernel || !fr_shape_count(&node->inputs[1]->shape)) return fr_cpu_generic_step(lowering, node);
    cpu_indexing how;
    fr_order order;
    FR_TRY(fr_node_is(node, OP_ScatterND) ? by_tuples(lowering, node, &how) : by_elements(lowering, node, &how));
    how.scatter = kernel;
    FR_TRY(choose_order(lowering, node, &how, &order));
    const bool is_row_major = order.axes[data.shape.rank - 1] == data.shape.rank - 1;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], is_row_major ? NULL : &order, &updates));
    if (is_private(node->inputs[0]) && fr_view_is_dense(&data, &order)) {
        result = data;
        fr_cpu_bind(lowering, node->outputs[0], &result);
    } else {
        FR_TRY(fr_cpu_output(lowering, node->outputs[0], &order, &result));
        FR_TRY(fr_cpu_copy(lowering, node, &data, &result));
    }
    if (!strcmp(reduction, "mean")) return fr_cpu_scatter_mean(lowering, node, &result, &updates, &how);
    return fr_cpu_indexed_step(lowering, node, &result, &updates, &how);
}

CPU_CONVERTER(gather, FR_OPS(Gather), CPU_NOT_STRINGS, convert_gather);
CPU_CONVERTER(gather_elements, FR_OPS(GatherElements), CPU_NOT_STRINGS, convert_gather_elements);
CPU_CONVERTER(gather_nd, FR_OPS(GatherND), CPU_NOT_STRINGS, convert_gather_nd);
CPU_CONVERTER(scatter, FR_OPS(ScatterND, ScatterElements, Scatter), CPU_NOT_STRINGS, convert_scatter);
