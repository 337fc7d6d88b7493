// Gathers and scatters. An index that is out of range is replaced by 0, and the run then fails.
#include <string.h>

#include "gpu/converters/converters.h"
#include "graph/element.h"

// The indices as int32, from 0 to size - 1.
static gpu_expression *checked(gpu_expression *indices, int64_t size) {
    static const char code[] =
        GPU_CODE(
        const i64 given = x(i);
        if (given >= -size && given < size) return (int)given + (given < 0 ? size : 0);
        fault[0] = check;
        fault[1] = given;
        return 0;);
    gpu_lowering *lowering = indices->lowering;
    gpu_plan *plan = lowering->plan;
    if (!plan->fault.buffer) plan->fault.buffer = fr_gpu_arena_buffer(lowering, sizeof(gpu_fault));
    if (!FR_PUSH(&plan->arena, plan->checks, ((gpu_check){lowering->node, size})))
        fr_gpu_try(lowering, fr_out_of_memory());
    gpu_expression *result = fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_INT32, indices->count, code);
    fr_gpu_int(result, "size", size);
    fr_gpu_int(result, "check", (int64_t)plan->checks.count);
    fr_gpu_pointer(result, "fault", plan->fault.buffer, FERRULE_INT64, true);
    fr_gpu_operand(result, "x", fr_gpu_read_often(indices));
    return result;
}

// Where each element of [outer, picks, inner] is in [outer, size, inner].
static gpu_expression *picked_places(gpu_expression *picks, fr_around data) {
    static const char code[] =
        GPU_CODE(
        const int within = take(&i, inner), which = take(&i, picks);
        return (i * size + pick(which)) * inner.size + within;);
    gpu_expression *places =
        fr_gpu_expression(picks->lowering, GPU_LOOKUP, FERRULE_INT32, data.outer * picks->count * data.inner, code);
    fr_gpu_divisor(places, "inner", data.inner);
    fr_gpu_divisor(places, "picks", picks->count);
    fr_gpu_int(places, "size", data.size);
    fr_gpu_operand(places, "pick", picks);
    return places;
}

// The offsets of a view's elements.
static gpu_expression *offsets_of(gpu_lowering *lowering, const gpu_view *view) {
    gpu_expression *offsets =
        fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_INT32, fr_shape_count(&view->shape), "return place(i);");
    fr_gpu_map(offsets, "place", view);
    return offsets;
}

static gpu_expression *advance(gpu_expression *places, gpu_expression *steps, int64_t stride) {
    gpu_expression *strides = fr_gpu_fill(places->lowering, FERRULE_INT32, (double)stride, places->count);
    return fr_gpu_formula(FERRULE_INT32, "a + b * c", places, steps, strides);
}

static fr_status element_places(gpu_lowering *lowering, const fr_node *node, gpu_expression **places) {
    const fr_shape *data = &node->inputs[0]->shape;
    int axis;
    FR_TRY(fr_node_axis(node, 0, data->rank, &axis));
    gpu_view others = fr_gpu_dense_view(data);
    int64_t stride = others.strides[axis];
    others.shape = node->inputs[1]->shape;
    others.strides[axis] = 0;
    gpu_expression *steps = checked(fr_gpu_value(lowering, node->inputs[1]), data->dims[axis]);
    *places = advance(offsets_of(lowering, &others), steps, stride);
    return NULL;
}

static gpu_expression *slice_places(gpu_lowering *lowering, const fr_node *node) {
    const fr_shape *data = &node->inputs[0]->shape, *listed = &node->inputs[1]->shape;
    int batch_axes = fr_node_is(node, OP_GatherND) ? (int)ferrule_node_int(node, "batch_dims", 0) : 0;
    int last = listed->rank - 1, depth = (int)listed->dims[last], end = batch_axes + depth;
    int64_t batches = fr_shape_span(data, 0, batch_axes), tuples = fr_shape_span(listed, batch_axes, last);
    gpu_expression *indices = fr_gpu_value(lowering, node->inputs[1]);
    gpu_view batch = {.shape = {2, {batches, tuples}}, .strides = {fr_shape_span(data, batch_axes, end)}};
    gpu_expression *slices = offsets_of(lowering, &batch);
    for (int k = 0; k < depth; k++) {
        gpu_view column = {.shape = {1, {batches * tuples}}, .strides = {depth}, .offset = k};
        gpu_expression *steps = checked(fr_gpu_viewed(indices, &column), data->dims[batch_axes + k]);
        slices = advance(slices, steps, fr_shape_span(data, batch_axes + k + 1, end));
    }
    return picked_places(slices, (fr_around){1, 0, fr_shape_span(data, end, data->rank)});
}

static fr_status places_of(gpu_lowering *lowering, const fr_node *node, gpu_expression **places) {
    if (!fr_node_is(node, OP_GatherND) && !fr_node_is(node, OP_ScatterND))
        return element_places(lowering, node, places);
    *places = slice_places(lowering, node);
    return NULL;
}

static gpu_expression *gathered(gpu_expression *data, gpu_expression *places) {
    gpu_expression *y =
        fr_gpu_expression(data->lowering, GPU_LOOKUP, data->dtype, places->count, "return x(place(i));");
    fr_gpu_operand(y, "x", y->count > data->count ? fr_gpu_read_often(data) : fr_gpu_read_once(data));
    fr_gpu_operand(y, "place", places);
    return y;
}

static fr_status convert_gather(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int axis;
    FR_TRY(fr_node_axis(node, 0, shape->rank, &axis));
    gpu_expression *data = fr_gpu_value(lowering, node->inputs[0]), *y;
    const fr_tensor *fixed = fr_edge_tensor(node->inputs[1]);
    if (fixed && fr_shape_count(&fixed->shape) == 1) {
        int64_t index = fr_get_int(fixed, 0);
        FR_TRY(fr_index_resolve(&index, shape->dims[axis]));
        gpu_view view;
        data = fr_gpu_view_of(data, shape, &view);
        view = fr_view_narrow(&view, axis, index, 1);
        y = fr_gpu_viewed(data, &view);
    } else {
        gpu_expression *picks = checked(fr_gpu_value(lowering, node->inputs[1]), shape->dims[axis]);
        y = gathered(data, picked_places(picks, fr_around_axis(shape, axis)));
    }
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_gather = {GPU_CONVERTER(GPU_DTYPES, convert_gather), .ops = FR_OPS(Gather)};

static fr_status convert_gather_places(void *lowering, const fr_node *node) {
    gpu_expression *places;
    FR_TRY(places_of(lowering, node, &places));
    fr_gpu_bind(lowering, node->outputs[0], gathered(fr_gpu_value(lowering, node->inputs[0]), places));
    return NULL;
}

const ferrule_converter fr_gpu_gather_places = {GPU_CONVERTER(GPU_DTYPES, convert_gather_places),
                                                .ops = FR_OPS(GatherElements, GatherND)};

static const char *check_scatter(const ferrule_device *device, const fr_node *node) {
    if (strcmp(ferrule_node_string(node, "reduction", "none"), "none") != 0) return "it has a reduction";
    return fr_gpu_check_types(device, node);
}

static fr_status convert_scatter(void *lowering, const fr_node *node) {
    gpu_expression *data = fr_gpu_value(lowering, node->inputs[0]), *places;
    FR_TRY(places_of(lowering, node, &places));
    gpu_expression *y = fr_gpu_new_memory(lowering, data->dtype, data->count);
    gpu_view whole = fr_gpu_dense_view(&node->inputs[0]->shape);
    fr_gpu_store(data, y, &whole);
    fr_gpu_scatter(fr_gpu_value(lowering, node->inputs[2]), y, places);
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_scatter_places = {.size = sizeof(ferrule_converter),
                                                 .ops = FR_OPS(Scatter, ScatterElements, ScatterND),
                                                 .dtypes = GPU_DTYPES,
                                                 .check = check_scatter,
                                                 .convert = convert_scatter};
