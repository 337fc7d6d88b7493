// Operators that move no data: their results are their input's expression, or a view of it.
#include "gpu/converters/converters.h"

// These are always folded when a segment is specialised.
const ferrule_converter fr_gpu_shape = {.size = sizeof(ferrule_converter), .ops = FR_OPS(Shape, Size)};

static fr_status convert_reshape(void *lowering, const fr_node *node) {
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_value(lowering, node->inputs[0]));
    return NULL;
}

const ferrule_converter fr_gpu_reshape = {GPU_CONVERTER(GPU_DTYPES, convert_reshape),
                                          .ops = FR_OPS(Reshape, Flatten, Squeeze, Unsqueeze, Identity)};

static bool moves_elements(const fr_shape *shape, const int *axes) {
    gpu_view view = fr_gpu_dense_view(shape);
    view = fr_view_permute(&view, axes);
    return !fr_view_is_dense(&view, NULL);
}

static fr_status convert_transpose(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    int axes[FR_MAX_RANK], last = shape->rank - 1;
    FR_TRY(fr_permutation_of(node, shape->rank, axes));
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]), *anchor = fr_gpu_anchor_of(x);
    // A generated kernel that keeps its rows whole can store them in the new order at no cost.
    if (anchor && !anchor->library && moves_elements(shape, axes) && axes[last] == last)
        fr_gpu_in_memory_as(x, shape, axes);
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_permute(x, shape, axes));
    return NULL;
}

const ferrule_converter fr_gpu_transpose = {GPU_CONVERTER(GPU_DTYPES, convert_transpose), .ops = FR_OPS(Transpose)};

static fr_status convert_expand(void *lowering, const fr_node *node) {
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_value_as(lowering, node->inputs[0], &node->outputs[0]->shape));
    return NULL;
}

const ferrule_converter fr_gpu_expand = {GPU_CONVERTER(GPU_DTYPES, convert_expand), .ops = FR_OPS(Expand)};

static fr_status convert_slice(void *lowering, const fr_node *node) {
    fr_edge_call call;
    fr_slice slice;
    gpu_view view;
    FR_TRY(fr_slice_of(fr_call_from_edges(&call, node), &slice));
    gpu_expression *base = fr_gpu_view_of(fr_gpu_value(lowering, node->inputs[0]), &node->inputs[0]->shape, &view);
    view.shape = slice.shape;
    for (int axis = 0; axis < view.shape.rank; axis++) {
        view.offset += slice.start[axis] * view.strides[axis];
        view.strides[axis] *= slice.step[axis];
    }
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_viewed(base, &view));
    return NULL;
}

const ferrule_converter fr_gpu_slice = {GPU_CONVERTER(GPU_DTYPES, convert_slice), .ops = FR_OPS(Slice)};

static fr_status convert_split(void *builder, const fr_node *node) {
    gpu_lowering *lowering = builder;
    // The length of a part that is left out is known only to the shape rule.
    fr_edge_call storage;
    fr_call call = *fr_call_from_edges(&storage, node);
    call.scratch = &lowering->work;
    FR_NEED(call.out = fr_arena_alloc(call.scratch, node->output_count, sizeof *call.out));
    FR_TRY(fr_call_shapes(&call));
    gpu_view whole;
    int axis;
    FR_TRY(fr_node_axis(node, 0, call.in[0]->shape.rank, &axis));
    gpu_expression *base = fr_gpu_view_of(fr_gpu_value(lowering, node->inputs[0]), &call.in[0]->shape, &whole);
    for (int64_t i = 0, start = 0; i < node->output_count; start += call.out[i++].shape.dims[axis]) {
        gpu_view part = fr_view_narrow(&whole, axis, start, call.out[i].shape.dims[axis]);
        if (node->outputs[i]) fr_gpu_bind(lowering, node->outputs[i], fr_gpu_viewed(base, &part));
    }
    return NULL;
}

const ferrule_converter fr_gpu_split = {GPU_CONVERTER(GPU_DTYPES, convert_split), .ops = FR_OPS(Split)};

static fr_status convert_block_move(void *lowering, const fr_node *node) {
    fr_edge_call call;
    fr_block_move move;
    FR_TRY(fr_block_move_of(fr_call_from_edges(&call, node), &move));
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]);
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_permute(x, &move.split, move.permutation));
    return NULL;
}

const ferrule_converter fr_gpu_block_move = {GPU_CONVERTER(GPU_DTYPES, convert_block_move),
                                             .ops = FR_OPS(DepthToSpace, SpaceToDepth)};
