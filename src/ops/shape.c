// Operators that read or change a shape and leave the elements as they are.
#include <inttypes.h>
#include <stdio.h>

#include "ops/loops.h"
#include "ops/rules.h"

static fr_status int64_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return NULL;
}

static int shape_bound(const fr_call *call, const char *attribute, int64_t otherwise) {
    int64_t rank = call->in[0]->shape.rank, axis = ferrule_node_int(call->node, attribute, otherwise);
    return (int)fr_clamp(axis < 0 ? axis + rank : axis, 0, rank);
}

static fr_status shape_shapes(fr_call *call) {
    return fr_shape_append(&call->out[0].shape,
                           fr_max(0, shape_bound(call, "end", FR_MAX_RANK) - shape_bound(call, "start", 0)));
}

static fr_status shape_evaluate(fr_call *call) {
    const int64_t *dims = call->in[0]->shape.dims + shape_bound(call, "start", 0);
    memcpy(call->out[0].data, dims, (size_t)call->out[0].shape.dims[0] * sizeof *dims);
    return NULL;
}

static fr_status size_shapes(fr_call *call) {
    call->out[0].shape.rank = 0;
    return NULL;
}

static fr_status size_evaluate(fr_call *call) {
    *(int64_t *)call->out[0].data = fr_shape_count(&call->in[0]->shape);
    return NULL;
}

static fr_status identity_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    (void)node;
    outputs[0] = ferrule_value_retain(inputs[0]);
    return NULL;
}

static int64_t count_without_zeros(const fr_shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) count *= fr_max(shape->dims[axis], 1);
    return count;
}

static fr_status cannot_reshape(const fr_shape *input, const fr_int_list *target) {
    char text[sizeof(fr_shape_chars)] = "";
    for (int i = 0, used = 0; i < target->count; i++) {
        used += snprintf(text + used, sizeof text - (size_t)used, "%s%" PRId64, i ? ", " : "", target->items[i]);
    }
    return fr_error(FERRULE_INVALID_ARGUMENT, "shape %s cannot be reshaped to [%s]", fr_shape_text(input).chars, text);
}

static fr_status reshape_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    fr_shape *output = &call->out[0].shape;
    fr_int_list target;
    FR_TRY(fr_call_required_ints(call, "shape", 1, &target));
    for (int axis = 0; axis < target.count; axis++) FR_TRY(fr_shape_append(output, target.items[axis]));

    bool zero_copies = !ferrule_node_int(call->node, "allowzero", 0);
    int free_axis = -1;
    for (int axis = 0; axis < output->rank; axis++) {
        int64_t *size = &output->dims[axis];
        if (*size == -1 && free_axis < 0) {
            free_axis = axis;
            *size = 1;
        } else if (*size == 0 && zero_copies) {
            *size = axis < input->rank ? input->dims[axis] : -1;
        }
        if (*size < 0) return cannot_reshape(input, &target);
    }
    FR_TRY(fr_shape_check(output));
    int64_t count = fr_shape_count(input), fixed = fr_shape_count(output);
    if (free_axis >= 0) {
        // If a copied size is 0, any size would fit the -1, so it is worked out from the other axes alone.
        output->dims[free_axis] = fixed > 0 ? count / fixed : count_without_zeros(input) / count_without_zeros(output);
    }
    return fr_shape_count(output) == count ? NULL : cannot_reshape(input, &target);
}

static fr_status flatten_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    int axis = input->rank;
    if (ferrule_node_int(call->node, "axis", 1) != input->rank) FR_TRY(fr_node_axis(call->node, 1, input->rank, &axis));
    call->out[0].shape = (fr_shape){2, {fr_shape_span(input, 0, axis), fr_shape_span(input, axis, input->rank)}};
    return NULL;
}

static fr_status squeeze_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    fr_shape *output = &call->out[0].shape;
    fr_int_list axes;
    FR_TRY(fr_call_ints(call, "axes", 1, &axes));
    uint32_t dropped = 0;
    for (int i = 0; i < axes.count; i++) {
        int axis = 0;
        FR_TRY(fr_axis_resolve(axes.items[i], input->rank, &axis));
        FR_CHECK_INPUT(input->dims[axis] == 1, "axis %d of shape %s cannot be squeezed", axis,
                       fr_shape_text(input).chars);
        dropped |= 1u << axis;
    }
    for (int axis = 0; axis < input->rank; axis++) {
        bool drops = axes.count > 0 ? dropped >> axis & 1 : input->dims[axis] == 1;
        if (!drops) output->dims[output->rank++] = input->dims[axis];
    }
    return NULL;
}

static fr_status unsqueeze_shapes(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    fr_shape *output = &call->out[0].shape;
    fr_int_list axes;
    FR_TRY(fr_call_required_ints(call, "axes", 1, &axes));
    for (int axis = 0; axis < input->rank + axes.count; axis++) FR_TRY(fr_shape_append(output, 1));
    uint32_t added = 0;
    FR_TRY(fr_axes_resolve(&axes, output->rank, &added));
    for (int axis = 0, next = 0; axis < output->rank; axis++) {
        if (!(added >> axis & 1)) output->dims[axis] = input->dims[next++];
    }
    return NULL;
}

static fr_shape reshape_guess(const fr_node *node) {
    return fr_sizes_listed_by(node, 1);
}

#define RESHAPE(inputs, shape_rule)                                                               \
    FR_INPUTS(1, inputs), .flags = FR_OP_RESHAPE, .shape_inputs = (inputs) > 1 ? FR_INPUT(1) : 0, \
                          .types = fr_types_data_and_indices, .shapes = (shape_rule), .evaluate = fr_evaluate_copy

FR_OPERATOR(Shape, 1, FR_INPUTS(1, 1), .flags = FR_OP_SHAPE_ONLY, .types = int64_types, .shapes = shape_shapes,
            .evaluate = shape_evaluate,
            FR_ATTRIBUTES({"end", ATTR_INT, .since = 15}, {"start", ATTR_INT, .since = 15}));
FR_OPERATOR(Size, 1, FR_INPUTS(1, 1), .flags = FR_OP_SHAPE_ONLY, .types = int64_types, .shapes = size_shapes,
            .evaluate = size_evaluate);
FR_OPERATOR(Identity, 1, FR_INPUTS(1, 1), .flags = FR_OP_RESHAPE, .shapes = fr_shapes_like_input,
            .evaluate = fr_evaluate_copy, .evaluate_values = identity_values);
FR_OPERATOR(Reshape, 1, RESHAPE(2, reshape_shapes), .guess_shape = reshape_guess,
            FR_ATTRIBUTES({"shape", ATTR_INTS, .until = 5}, {"allowzero", ATTR_SWITCH, .since = 14}),
            FR_HISTORY({5, FR_REDEFINED, .old_max_inputs = 1}));
FR_OPERATOR(Flatten, 1, RESHAPE(1, flatten_shapes), FR_ATTRIBUTES({"axis", ATTR_INT}), FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(Squeeze, 1, RESHAPE(2, squeeze_shapes), FR_ATTRIBUTES({"axes", ATTR_INTS, .until = 13}),
            FR_HISTORY({13, FR_REDEFINED, .old_max_inputs = 1}));
FR_OPERATOR(Unsqueeze, 1, RESHAPE(2, unsqueeze_shapes), FR_ATTRIBUTES({"axes", ATTR_INTS, .until = 13}),
            FR_HISTORY({13, FR_REDEFINED, .old_max_inputs = 1}));
