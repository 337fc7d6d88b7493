// Gather, GatherElements, GatherND and ScatterND. A step checks all its indices, and turns them into offsets, before
// it moves anything.
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/converters/gather_in_rows.h"
#include "cpu/converters/lookup.h"
#include "cpu/device.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/program.h"
#include "graph/element.h"
#include "graph/half.h"
#include "ops/rules.h"
#include "passes/passes.h"

// Moves slices between `data`, where indices place them, and a dense tensor of [repeats, tuples] slices.
typedef struct indexed_step {
    const fr_node *node;
    cpu_ref data, indices, dense, offsets;
    cpu_table *table; // whose rows are the slices, or NULL
    const fr_weight *table_weight;
    bool wide_indices, scatters;
    // A tuple has `depth` indices, each along an axis of the data. `bases` adds an offset for each tuple's own place.
    int depth;
    int64_t sizes[FR_MAX_RANK], strides[FR_MAX_RANK];
    cpu_loop_nest bases;
    int64_t tuples, repeats, repeat_stride, slice_length, element_size;
} indexed_step;

static fr_status find_offsets(const indexed_step *step, const void *indices, int64_t *offsets) {
    const int64_t element_size = step->element_size;
    const bool is_wide = step->wide_indices;
    const int depth = step->depth;
    cpu_loop_nest outer = step->bases;
    cpu_loop inner = cpu_nest_take_innermost(&outer);
    cpu_cursor cursor;
    fr_cpu_cursor_seek(&cursor, &outer, 0);
    for (int64_t first = 0; first < step->tuples; first += inner.size, cpu_cursor_next(&cursor, &outer)) {
        for (int k = 0; k < depth; k++) {
            const int64_t size = step->sizes[k], stride = step->strides[k] * element_size;
            int64_t base = cursor.offsets[0] * element_size;
            for (int64_t i = first; i < first + inner.size; i++, base += inner.strides[0] * element_size) {
                int64_t index =
                    is_wide ? ((const int64_t *)indices)[i * depth + k] : ((const int32_t *)indices)[i * depth + k];
                if (index < -size || index >= size) return fr_index_resolve(&(int64_t){index}, size);
                offsets[i] = (k ? offsets[i] : base) + (index < 0 ? index + size : index) * stride;
            }
        }
    }
    return NULL;
}

static inline __attribute__((always_inline)) void move_as(const indexed_step *step, const cpu_context *context,
                                                          int64_t begin, int64_t end, int64_t bytes) {
    const int64_t *offsets = cpu_at(context, step->offsets);
    char *dense = (char *)cpu_at(context, step->dense) + begin * bytes;
    bool scatters = step->scatters;
    for (int64_t repeat = begin / step->tuples; repeat * step->tuples < end; repeat++) {
        char *data = (char *)cpu_at(context, step->data) + repeat * step->repeat_stride * step->element_size;
        int64_t first = repeat * step->tuples, last = fr_min(end - first, step->tuples);
        for (int64_t i = fr_max(begin - first, 0); i < last; i++, dense += bytes)
            memcpy(scatters ? data + offsets[i] : dense, scatters ? dense : data + offsets[i], (size_t)bytes);
    }
}

static void move_slices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const indexed_step *step = params;
    int64_t bytes = step->slice_length * step->element_size;
    switch (bytes) {
    case 1: move_as(step, context, begin, end, 1); break;
    case 2: move_as(step, context, begin, end, 2); break;
    case 4: move_as(step, context, begin, end, 4); break;
    case 8: move_as(step, context, begin, end, 8); break;
    default: move_as(step, context, begin, end, bytes); break;
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const indexed_step *step = params;
    FR_TRY(fr_node_context(find_offsets(step, cpu_at(context, step->indices), cpu_at(context, step->offsets)),
                           step->node));
    if (step->table)
        FR_TRY(fr_cpu_table_fetch(step->table, step->table_weight, cpu_at(context, step->offsets), step->tuples));
    enum { SLICE_COST = 6 }; // see fr_cpu_parallel
    if (step->scatters)      // in order, since an index may come twice
        move_slices(step, context, 0, step->tuples, 0);
    else
        fr_cpu_parallel(context, step->repeats * step->tuples, 2 * step->slice_length + SLICE_COST, move_slices, step);
    return NULL;
}

// How an operator addresses its data. Each tuple of `depth` indices selects along the axes from `axis` on, and moves
// one slice, which spans the axes from `slice_axis` on.
typedef struct indexing {
    int axis, depth, slice_axis;
    int repeat_rank; // the data's leading axes over which the same tuples are repeated, as in Gather
    int tuple_rank;  // the indices' leading axes, which enumerate the tuples
    uint32_t shared; // a bit for each of those that is also an axis of the data, as a batch axis is
    cpu_table *table;
    const fr_weight *table_weight;
} indexing;

static bool suits(const fr_view *data, const indexing *how) {
    int64_t stride;
    return fr_view_merge(data, 0, how->repeat_rank, &stride) &&
           fr_view_merge(data, how->slice_axis, data->shape.rank, &stride) &&
           (stride == 1 || fr_shape_span(&data->shape, how->slice_axis, data->shape.rank) == 1);
}

static fr_status add_step(cpu_lowering *lowering, const fr_node *node, const fr_view *data, const fr_view *dense,
                          const indexing *how, bool scatters) {
    fr_view indices;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &indices));
    int64_t size = (int64_t)ferrule_dtype_size(data->dtype);
    indexed_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){.node = node,
                                                   .kind = scatters ? "scatter" : "gather",
                                                   .run = run,
                                                   .params_size = sizeof *step,
                                                   .bytes = 2.0 * (double)(fr_shape_count(&dense->shape) * size)});
    FR_NEED(step);
    step->node = node;
    step->data = fr_cpu_use(lowering, data);
    step->indices = fr_cpu_use(lowering, &indices);
    step->dense = fr_cpu_use(lowering, dense);
    step->wide_indices = indices.dtype == FERRULE_INT64;
    step->scatters = scatters;
    step->table = how->table;
    step->table_weight = how->table_weight;
    step->depth = how->depth;
    for (int k = 0; k < how->depth; k++) {
        step->sizes[k] = data->shape.dims[how->axis + k];
        step->strides[k] = data->strides[how->axis + k];
    }
    fr_view bases = {.shape = indices.shape};
    bases.shape.rank = how->tuple_rank;
    for (int axis = 0; axis < how->tuple_rank; axis++)
        bases.strides[axis] = how->shared >> axis & 1 ? data->strides[axis] : 0;
    fr_cpu_nest_make(&step->bases, &bases, 1, NULL, 0);
    step->tuples = fr_shape_count(&bases.shape);
    step->repeats = fr_shape_span(&data->shape, 0, how->repeat_rank);
    fr_view_merge(data, 0, how->repeat_rank, &step->repeat_stride);
    step->slice_length = fr_shape_span(&data->shape, how->slice_axis, data->shape.rank);
    step->element_size = size;
    if (!scatters) fr_cpu_follow_rows(lowering, dense, &step->repeats);
    return fr_cpu_temporary(lowering, step->tuples * (int64_t)sizeof(int64_t), &step->offsets);
}

// Returns the 16-bit constant that a table was cast from, or NULL. Gathering from that widens only the rows that are
// used.
static const fr_edge *stored_table(const fr_edge *table) {
    const fr_node *cast = table->type.dtype == FERRULE_FLOAT32 ? fr_folded_from(table) : NULL;
    return fr_node_is(cast, OP_Cast) && fr_dtype_is_half(cast->inputs[0]->type.dtype) ? cast->inputs[0] : NULL;
}

// A constant whose rows are gathered may be read a row at a time, as they are needed.
static fr_status data_view(cpu_lowering *lowering, const fr_edge *edge, indexing *how, fr_view *data) {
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

static fr_status gather(cpu_lowering *lowering, const fr_node *node, indexing *how) {
    const fr_edge *stored = stored_table(node->inputs[0]);
    fr_view data, narrow, result;
    FR_TRY(data_view(lowering, stored ? stored : node->inputs[0], how, &data));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    if (!stored) return add_step(lowering, node, &data, &result, how, false);
    FR_TRY(fr_cpu_new_view(lowering, data.dtype, &result.shape, NULL, &narrow));
    FR_TRY(add_step(lowering, node, &data, &narrow, how, false));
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
        !is_progression(fr_edge_tensor(indices), data->shape.dims[axis], &first, &step))
        return gather(lowering, node,
                      &(indexing){.axis = axis,
                                  .depth = 1,
                                  .slice_axis = axis + 1,
                                  .repeat_rank = axis,
                                  .tuple_rank = indices->shape.rank});
    fr_view view;
    FR_TRY(fr_cpu_view(lowering, data, &view));
    view.offset += first * view.strides[axis];
    view.strides[axis] *= step;
    view.shape.dims[axis] = fr_shape_count(&indices->shape);
    fr_cpu_bind(lowering, node->outputs[0], &view);
    return NULL;
}

static indexing by_elements(int rank, int axis) {
    return (indexing){.axis = axis, .depth = 1, .slice_axis = rank, .tuple_rank = rank, .shared = ~(1U << axis)};
}

static fr_status convert_gather_elements(void *builder, const fr_node *node) {
    int rank = node->inputs[0]->shape.rank, axis = 0;
    FR_TRY(fr_node_axis(node, 0, rank, &axis));
    bool is_lowered;
    FR_TRY(fr_cpu_lower_gather_in_rows(builder, node, axis, &is_lowered));
    indexing how = by_elements(rank, axis);
    return is_lowered ? NULL : gather(builder, node, &how);
}

static indexing by_tuples(const fr_node *node, int batch_axes) {
    const fr_shape *indices = &node->inputs[1]->shape;
    int depth = (int)indices->dims[indices->rank - 1];
    return (indexing){.axis = batch_axes,
                      .depth = depth,
                      .slice_axis = batch_axes + depth,
                      .tuple_rank = indices->rank - 1,
                      .shared = (1U << batch_axes) - 1};
}

static fr_status convert_gather_nd(void *builder, const fr_node *node) {
    if (fr_shape_count(&node->inputs[1]->shape) == 0) return fr_cpu_generic_step(builder, node);
    indexing how = by_tuples(node, (int)ferrule_node_int(node, "batch_dims", 0));
    return gather(builder, node, &how);
}

static fr_status convert_scatter(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    if (strcmp(ferrule_node_string(node, "reduction", "none"), "none") != 0 ||
        fr_shape_count(&node->inputs[1]->shape) == 0)
        return fr_cpu_generic_step(lowering, node);
    int rank = node->inputs[0]->shape.rank, axis = 0;
    indexing how;
    if (fr_node_is(node, OP_ScatterND)) {
        how = by_tuples(node, 0);
    } else {
        FR_TRY(fr_node_axis(node, 0, rank, &axis));
        how = by_elements(rank, axis);
    }
    fr_view data, updates, result;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &data));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], NULL, &updates));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    FR_TRY(fr_cpu_copy(lowering, node, &data, &result));
    return add_step(lowering, node, &result, &updates, &how, true);
}

CPU_CONVERTER(gather, FR_OPS(Gather), CPU_NOT_STRINGS, convert_gather);
CPU_CONVERTER(gather_elements, FR_OPS(GatherElements), CPU_NOT_STRINGS, convert_gather_elements);
CPU_CONVERTER(gather_nd, FR_OPS(GatherND), CPU_NOT_STRINGS, convert_gather_nd);
CPU_CONVERTER(scatter, FR_OPS(ScatterND, ScatterElements), CPU_NOT_STRINGS, convert_scatter);
