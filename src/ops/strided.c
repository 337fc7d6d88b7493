// Operators whose output is their input read at other strides.
#include <inttypes.h>

#include "ops/loops.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

// Fills the output, seen as `shape`, from the input's elements at these strides.
static fr_status read_strided(fr_call *call, const fr_shape *shape, int64_t first, const int64_t *strides) {
    const fr_tensor *input = call->in[0];
    fr_copy_strided(call->out[0].data, shape, fr_element_at(input, first), strides, ferrule_dtype_size(input->dtype));
    return NULL;
}

// ---- Slice ----

static void slice_axis(fr_slice *slice, int axis, int64_t start, int64_t end, int64_t step) {
    int64_t size = slice->shape.dims[axis];
    if (size == 0) return;
    // A step past the size gives one element at most, whatever it is.
    step = fr_clamp(step, -size, size);
    start = fr_clamp(start < 0 ? start + size : start, 0, step > 0 ? size : size - 1);
    end = end < 0 ? end + size : end;
    end = step > 0 ? fr_clamp(end, 0, size) : fr_clamp(end, -1, size - 1);
    int64_t count = step > 0 ? fr_ceil_div(fr_max(end - start, 0), step) : fr_ceil_div(fr_max(start - end, 0), -step);
    slice->shape.dims[axis] = count;
    slice->start[axis] = count > 0 ? start : 0;
    slice->step[axis] = count > 1 ? step : 1;
}

fr_status fr_slice_of(const fr_call *call, fr_slice *slice) {
    fr_int_list starts, ends, axes, steps;
    FR_TRY(fr_call_required_ints(call, "starts", 1, &starts));
    FR_TRY(fr_call_required_ints(call, "ends", 2, &ends));
    FR_TRY(fr_call_ints(call, "axes", 3, &axes));
    FR_TRY(fr_call_ints(call, NULL, 4, &steps));
    for (; !axes.given && axes.count < starts.count; axes.count++) axes.items[axes.count] = axes.count;
    while (!steps.given && steps.count < starts.count) steps.items[steps.count++] = 1;
    FR_CHECK_INPUT(ends.count == starts.count && axes.count == starts.count && steps.count == starts.count,
                   "there are %d starts, %d ends, %d axes and %d steps", starts.count, ends.count, axes.count,
                   steps.count);

    slice->shape = call->in[0]->shape;
    FR_TRY(fr_axes_resolve(&axes, slice->shape.rank, NULL));
    for (int axis = 0; axis < slice->shape.rank; axis++) {
        slice->start[axis] = 0;
        slice->step[axis] = 1;
    }
    for (int i = 0; i < axes.count; i++) {
        FR_CHECK_INPUT(steps.items[i] != 0, "a step cannot be 0");
        slice_axis(slice, (int)axes.items[i], starts.items[i], ends.items[i], steps.items[i]);
    }
    return NULL;
}

static fr_status slice_shapes(fr_call *call) {
    fr_slice slice;
    FR_TRY(fr_slice_of(call, &slice));
    call->out[0].shape = slice.shape;
    return NULL;
}

static fr_status slice_evaluate(fr_call *call) {
    fr_slice slice;
    FR_TRY(fr_slice_of(call, &slice));
    int64_t strides[FR_MAX_RANK];
    fr_shape_strides(&call->in[0]->shape, strides);
    int64_t first = fr_index_offset(slice.start, strides, slice.shape.rank);
    for (int axis = 0; axis < slice.shape.rank; axis++) strides[axis] *= slice.step[axis];
    return read_strided(call, &slice.shape, first, strides);
}

// ---- Transpose ----

fr_status fr_permutation_of(const fr_node *node, int rank, int permutation[FR_MAX_RANK]) {
    fr_int_list order;
    FR_TRY(fr_call_ints(&(fr_call){.node = node}, "perm", -1, &order));
    FR_CHECK_INPUT(order.count == 0 || order.count == rank, "'perm' has %d axes, but the input has %d", order.count,
                   rank);
    FR_TRY(fr_axes_resolve(&order, rank, NULL));
    for (int axis = 0; axis < rank; axis++) permutation[axis] = order.count ? (int)order.items[axis] : rank - 1 - axis;
    return NULL;
}

static void permute(const int64_t *items, const int *permutation, int rank, int64_t *permuted) {
    for (int axis = 0; axis < rank; axis++) permuted[axis] = items[permutation[axis]];
}

// Transposes the input, seen as `shape`.
static fr_status read_permuted(fr_call *call, const fr_shape *shape, const int *permutation) {
    fr_shape permuted = {shape->rank};
    int64_t dense[FR_MAX_RANK], strides[FR_MAX_RANK];
    fr_shape_strides(shape, dense);
    permute(shape->dims, permutation, shape->rank, permuted.dims);
    permute(dense, permutation, shape->rank, strides);
    return read_strided(call, &permuted, 0, strides);
}

static fr_status transpose_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    int permutation[FR_MAX_RANK];
    FR_TRY(fr_permutation_of(call->node, input->rank, permutation));
    call->out[0].shape.rank = input->rank;
    permute(input->dims, permutation, input->rank, call->out[0].shape.dims);
    return NULL;
}

static fr_status transpose_evaluate(fr_call *call) {
    int permutation[FR_MAX_RANK];
    FR_TRY(fr_permutation_of(call->node, call->in[0]->shape.rank, permutation));
    return read_permuted(call, &call->in[0]->shape, permutation);
}

// ---- DepthToSpace and SpaceToDepth ----

enum { TO_SPACE, TO_DEPTH };

static fr_status is_channels_first(const fr_node *node, int *channels_first) {
    return FR_CHOICE(node, "mode", channels_first, "DCR", "CRD");
}

static fr_status block_move_types(fr_node *node, fr_arena *arena) {
    FR_TRY(is_channels_first(node, &(int){0}));
    return fr_types_data_and_indices(node, arena);
}

fr_status fr_block_move_of(const fr_call *call, fr_block_move *move) {
    const fr_shape *input = &call->in[0]->shape;
    int64_t block = ferrule_node_int(call->node, "blocksize", 0);
    FR_CHECK_MODEL(block > 0 && block <= 1 << 10, "attribute 'blocksize' must be from 1 to 1024");
    FR_CHECK_INPUT(input->rank == 4, "the input must have rank 4, not shape %s", fr_shape_text(input).chars);
    int64_t batch = input->dims[0], channels = input->dims[1], height = input->dims[2], width = input->dims[3];
    bool to_depth = call->node->op->variant == TO_DEPTH;
    FR_CHECK_INPUT(to_depth ? height % block == 0 && width % block == 0 : channels % (block * block) == 0,
                   "shape %s does not divide into blocks of %" PRId64, fr_shape_text(input).chars, block);
    int channels_first = 0;
    FR_TRY(is_channels_first(call->node, &channels_first));
    if (to_depth) {
        fr_shape split = {6, {batch, channels, height / block, block, width / block, block}};
        fr_shape output = {4, {batch, channels * block * block, height / block, width / block}};
        *move = channels_first ? (fr_block_move){split, {0, 1, 3, 5, 2, 4}, output}
                               : (fr_block_move){split, {0, 3, 5, 1, 2, 4}, output};
        return NULL;
    }
    channels /= block * block;
    fr_shape output = {4, {batch, channels, height * block, width * block}};
    if (channels_first) {
        *move = (fr_block_move){{6, {batch, channels, block, block, height, width}}, {0, 1, 4, 2, 5, 3}, output};
    } else {
        *move = (fr_block_move){{6, {batch, block, block, channels, height, width}}, {0, 3, 4, 1, 5, 2}, output};
    }
    return NULL;
}

static fr_status block_move_shapes(fr_call *call) {
    fr_block_move move;
    FR_TRY(fr_block_move_of(call, &move));
    call->out[0].shape = move.output;
    return NULL;
}

static fr_status block_move_evaluate(fr_call *call) {
    fr_block_move move;
    FR_TRY(fr_block_move_of(call, &move));
    return read_permuted(call, &move.split, move.permutation);
}

// ---- Expand ----

static fr_status expand_shapes(fr_call *call) {
    fr_int_list dims;
    fr_shape target;
    FR_TRY(fr_call_ints(call, NULL, 1, &dims));
    FR_TRY(fr_shape_make(dims.items, (size_t)dims.count, &target));
    return fr_shape_broadcast(&call->in[0]->shape, &target, &call->out[0].shape);
}

static fr_status expand_evaluate(fr_call *call) {
    int64_t strides[FR_MAX_RANK];
    fr_broadcast_strides(&call->in[0]->shape, &call->out[0].shape, strides);
    return read_strided(call, &call->out[0].shape, 0, strides);
}

static fr_shape expand_guess(const fr_node *node) {
    int own = node->inputs[0]->shape.rank, target = fr_sizes_listed_by(node, 1).rank;
    return fr_any_sizes(own == FR_UNKNOWN || target == FR_UNKNOWN ? FR_UNKNOWN : fr_max(own, target));
}

FR_OPERATOR(Slice, 1, FR_INPUTS(1, 5), .shape_inputs = FR_INPUT(1) | FR_INPUT(2) | FR_INPUT(3) | FR_INPUT(4),
            .types = fr_types_data_and_indices, .shapes = slice_shapes, .evaluate = slice_evaluate,
            .flags = FR_OP_MOVES_DATA, .rows = fr_rows_slice, .guess_shape = fr_guess_same_rank,
            FR_ATTRIBUTES({"axes", ATTR_INTS, .until = 10}, {"ends", ATTR_INTS, .until = 10},
                          {"starts", ATTR_INTS, .until = 10}),
            FR_HISTORY({10, FR_REDEFINED, .old_max_inputs = 1}, {11, FR_EXTENDED}));
FR_OPERATOR(Transpose, 1, FR_INPUTS(1, 1), .shapes = transpose_shapes, .evaluate = transpose_evaluate,
            .flags = FR_OP_MOVES_DATA, .rows = fr_rows_transpose, FR_ATTRIBUTES({"perm", ATTR_INTS}));
FR_OPERATOR(DepthToSpace, 1, FR_INPUTS(1, 1), .variant = TO_SPACE, .types = block_move_types,
            .shapes = block_move_shapes, .evaluate = block_move_evaluate, .flags = FR_OP_MOVES_DATA,
            .mixed_axes = fr_mixes_image_axes,
            FR_ATTRIBUTES({"blocksize", ATTR_INT}, {"mode", ATTR_STRING, .since = 11}));
FR_OPERATOR(SpaceToDepth, 1, FR_INPUTS(1, 1), .variant = TO_DEPTH, .types = block_move_types,
            .shapes = block_move_shapes, .evaluate = block_move_evaluate, .flags = FR_OP_MOVES_DATA,
            .mixed_axes = fr_mixes_image_axes,
            FR_ATTRIBUTES({"blocksize", ATTR_INT}, {"mode", ATTR_STRING, .since = 28}));
FR_OPERATOR(Expand, 8, FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), .types = fr_types_data_and_indices,
            .shapes = expand_shapes, .evaluate = expand_evaluate, .flags = FR_OP_MOVES_DATA, .rows = fr_rows_repeat,
            .guess_shape = expand_guess);
