// Concat and Split.
#include "ops/join.h"

#include <inttypes.h>

#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

fr_status fr_join_shape(fr_shape *joined, const fr_shape *part, int axis) {
    bool matches = part->rank == joined->rank;
    for (int i = 0; i < part->rank && matches; i++) matches = i == axis || part->dims[i] == joined->dims[i];
    FR_CHECK_INPUT(matches, "shape %s cannot be joined to %s along axis %d", fr_shape_text(part).chars,
                   fr_shape_text(joined).chars, axis);
    joined->dims[axis] += part->dims[axis];
    return joined->dims[axis] > FR_MAX_ELEMENTS ? fr_shape_check(joined) : NULL;
}

static void copy_part(const fr_tensor *whole, int axis, int64_t start, const fr_tensor *part, bool puts) {
    if (fr_shape_count(&part->shape) == 0) return;
    fr_around around = fr_around_axis(&whole->shape, axis);
    int64_t unit = around.inner * (int64_t)ferrule_dtype_size(whole->dtype), bytes = part->shape.dims[axis] * unit;
    char *place = (char *)whole->data + start * unit;
    if (puts)
        fr_copy_rows(place, around.size * unit, part->data, bytes, around.outer, bytes);
    else
        fr_copy_rows(part->data, bytes, place, around.size * unit, around.outer, bytes);
}

void fr_put_part(const fr_tensor *whole, int axis, int64_t start, const fr_tensor *part) {
    copy_part(whole, axis, start, part, true);
}

void fr_take_part(const fr_tensor *whole, int axis, int64_t start, const fr_tensor *part) {
    copy_part(whole, axis, start, part, false);
}

fr_status fr_check_part_lengths(const fr_tensor *lengths, int64_t total) {
    int64_t left = total, count = fr_shape_count(&lengths->shape);
    for (int64_t i = 0; i < count && left >= 0; i++) {
        int64_t length = fr_get_int(lengths, i);
        FR_CHECK_INPUT(length >= 0, "a part cannot have length %" PRId64, length);
        left -= length;
    }
    FR_CHECK_INPUT(left == 0, "the lengths of the parts do not add up to %" PRId64, total);
    return NULL;
}

static fr_status concat_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_CHECK_MODEL(node->opset < 4 || ferrule_node_find_attribute(node, "axis", FERRULE_ATTRIBUTE_INT),
                   "attribute 'axis' is missing");
    return fr_types_alike(node, FR_ANY_DTYPE);
}

static fr_status concat_shapes(fr_call *call) {
    fr_shape *joined = &call->out[0].shape;
    *joined = call->in[0]->shape;
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 1, joined->rank, &axis));
    for (int i = 1; i < call->node->input_count; i++) FR_TRY(fr_join_shape(joined, &call->in[i]->shape, axis));
    return NULL;
}

static fr_status concat_evaluate(fr_call *call) {
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 1, call->out[0].shape.rank, &axis));
    int64_t start = 0;
    for (int i = 0; i < call->node->input_count; i++) {
        fr_put_part(&call->out[0], axis, start, call->in[i]);
        start += call->in[i]->shape.dims[axis];
    }
    return NULL;
}

// The lengths that Split was given; an empty tensor if it is to cut evenly.
static fr_tensor given_lengths(const fr_call *call) {
    if (fr_call_input(call, 1)) return *call->in[1];
    size_t count = 0;
    const int64_t *lengths = ferrule_node_ints(call->node, "split", &count);
    return (fr_tensor){FERRULE_INT64, {1, {(int64_t)count}}, (void *)lengths};
}

static fr_status split_shapes(fr_call *call) {
    const fr_node *node = call->node;
    const fr_shape *input = &call->in[0]->shape;
    int axis = 0;
    FR_TRY(fr_node_axis(node, 0, input->rank, &axis));
    fr_tensor lengths = given_lengths(call);
    int64_t total = input->dims[axis], given = fr_shape_count(&lengths.shape);
    int64_t parts = given ? given : ferrule_node_int(node, "num_outputs", node->output_count);
    FR_CHECK_INPUT(parts == node->output_count, "there are %" PRId64 " parts for %d outputs", parts,
                   node->output_count);
    if (given) FR_TRY(fr_check_part_lengths(&lengths, total));
    FR_CHECK_INPUT(given || node->opset >= 18 || total % parts == 0,
                   "a length of %" PRId64 " does not divide into %" PRId64 " equal parts", total, parts);

    int64_t even = fr_ceil_div(total, parts);
    for (int i = 0; i < parts; i++) {
        call->out[i].shape = *input;
        call->out[i].shape.dims[axis] = given ? fr_get_int(&lengths, i) : fr_clamp(total - i * even, 0, even);
    }
    return NULL;
}

static fr_status split_evaluate(fr_call *call) {
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, call->in[0]->shape.rank, &axis));
    int64_t start = 0;
    for (int i = 0; i < call->node->output_count; i++) {
        if (fr_call_output(call, i)) fr_take_part(call->in[0], axis, start, &call->out[i]);
        start += call->out[i].shape.dims[axis];
    }
    return NULL;
}

FR_OPERATOR(Concat, 1, FR_INPUTS(1, FR_ANY_COUNT), .types = concat_types, .shapes = concat_shapes,
            .evaluate = concat_evaluate, .flags = FR_OP_MOVES_DATA, .rows = fr_rows_concat,
            .guess_shape = fr_guess_same_rank, FR_ATTRIBUTES({"axis", ATTR_INT}), FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(Split, 1, FR_INPUTS(1, 2), .max_outputs = FR_ANY_COUNT, .shape_inputs = FR_INPUT(1),
            .types = fr_types_data_and_indices, .shapes = split_shapes, .evaluate = split_evaluate,
            .flags = FR_OP_MOVES_DATA, .mixed_axes = fr_mixes_axis_or_first, .guess_shape = fr_guess_same_rank,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"split", ATTR_INTS, .until = 13},
                          {"num_outputs", ATTR_INT, .since = 18}),
            FR_HISTORY({2, FR_REDEFINED, .old_max_inputs = 2}, {13, FR_REDEFINED, .old_max_inputs = 1},
                       {18, FR_RESTRICTED}));
