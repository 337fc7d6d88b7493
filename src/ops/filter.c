// Operators that keep some elements and drop, clear or reverse others.
#include "ops/filter.h"
#include "ops/guesses.h"

#include <inttypes.h>

#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

fr_status fr_axis_or_flatten(const fr_node *node, fr_shape *shape, int *axis) {
    if (ferrule_node_find_attribute(node, "axis", FERRULE_ATTRIBUTE_INT))
        return fr_node_axis(node, 0, shape->rank, axis);
    *shape = (fr_shape){1, {fr_shape_count(shape)}};
    *axis = 0;
    return NULL;
}

fr_status fr_take_slices(const fr_tensor *input, int axis, const int64_t *positions, int64_t count,
                         ferrule_value **result) {
    fr_shape shape = input->shape;
    shape.dims[axis] = count;
    FR_TRY(fr_value_create(input->dtype, &shape, result));
    if (fr_shape_count(&shape) == 0) return NULL;
    fr_around around = fr_around_axis(&input->shape, axis);
    int64_t bytes = around.inner * (int64_t)ferrule_dtype_size(input->dtype);
    for (int64_t i = 0; i < count; i++) {
        fr_copy_rows((char *)(*result)->tensor.data + i * bytes, count * bytes,
                     (const char *)input->data + positions[i] * bytes, around.size * bytes, around.outer, bytes);
    }
    return fr_value_own_strings(*result);
}

// ---- Compress ----

static fr_status compress_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    FR_TRY(fr_expect_dtype(node, 0, FR_ANY_DTYPE));
    return fr_expect_dtype(node, 1, FR_BOOLS);
}

static fr_status compress_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    fr_tensor input = inputs[0]->tensor;
    const fr_tensor *condition = &inputs[1]->tensor;
    int axis = 0;
    FR_TRY(fr_axis_or_flatten(node, &input.shape, &axis));
    int64_t length = fr_min(fr_shape_count(&condition->shape), input.shape.dims[axis]), count = 0;
    int64_t *positions = fr_alloc((size_t)length, sizeof *positions);
    FR_NEED(positions);
    for (int64_t i = 0; i < length; i++) {
        if (((const uint8_t *)condition->data)[i]) positions[count++] = i;
    }
    fr_status status = fr_take_slices(&input, axis, positions, count, &outputs[0]);
    fr_free(positions);
    return status;
}

// ---- NonZero ----

static fr_status non_zero_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return fr_expect_dtype(node, 0, FR_REALS | FR_STRINGS);
}

static bool is_non_zero(const fr_tensor *tensor, int64_t index) {
    if (tensor->dtype == FERRULE_BOOL) return ((const uint8_t *)tensor->data)[index];
    if (tensor->dtype == FERRULE_STRING) return ((const fr_string *)tensor->data)[index].length > 0;
    return fr_get_real(tensor, index) != 0;
}

static fr_status non_zero_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    (void)node;
    const fr_tensor *input = &inputs[0]->tensor;
    int rank = input->shape.rank;
    int64_t count = fr_shape_count(&input->shape), hits = 0;
    for (int64_t i = 0; i < count; i++) hits += is_non_zero(input, i);
    FR_TRY(fr_value_create(FERRULE_INT64, &(fr_shape){2, {rank, hits}}, &outputs[0]));
    int64_t *coordinates = outputs[0]->tensor.data, index[FR_MAX_RANK] = {0};
    for (int64_t i = 0, hit = 0; i < count && hit < hits; i++, fr_index_next(index, input->shape.dims, rank)) {
        if (!is_non_zero(input, i)) continue;
        for (int axis = 0; axis < rank; axis++) coordinates[axis * hits + hit] = index[axis];
        hit++;
    }
    return NULL;
}

// ---- Trilu ----

static fr_status matrix_shapes(fr_call *call) {
    FR_CHECK_INPUT(call->in[0]->shape.rank >= 2, "the input must have two axes or more, not shape %s",
                   fr_shape_text(&call->in[0]->shape).chars);
    return fr_shapes_like_input(call);
}

static fr_status trilu_evaluate(fr_call *call) {
    const fr_tensor *output = &call->out[0];
    int rank = output->shape.rank;
    int64_t rows = output->shape.dims[rank - 2], columns = output->shape.dims[rank - 1], shift = 0;
    FR_TRY(fr_call_int(call, 1, &shift));
    shift = fr_clamp(shift, -rows, columns);
    FR_TRY(fr_evaluate_copy(call));
    bool upper = ferrule_node_int(call->node, "upper", 1);
    for (int64_t row = 0, count = fr_shape_span(&output->shape, 0, rank - 1); row < count; row++) {
        int64_t border = fr_clamp(row % rows + shift + !upper, 0, columns);
        int64_t first = upper ? 0 : border, length = upper ? border : columns - border;
        memset(fr_element_at(output, row * columns + first), 0, (size_t)length * ferrule_dtype_size(output->dtype));
    }
    return NULL;
}

// ---- ReverseSequence ----

static fr_status reverse_shapes(fr_call *call) {
    int64_t batch_axis = ferrule_node_int(call->node, "batch_axis", 1),
            time_axis = ferrule_node_int(call->node, "time_axis", 0);
    FR_CHECK_MODEL((batch_axis == 0 && time_axis == 1) || (batch_axis == 1 && time_axis == 0),
                   "'batch_axis' and 'time_axis' must be 0 and 1, in either order");
    FR_TRY(matrix_shapes(call));
    int64_t batch = call->in[0]->shape.dims[batch_axis];
    FR_CHECK_INPUT(fr_shape_count(&call->in[1]->shape) == batch,
                   "there must be one length for each of %" PRId64 " sequences", batch);
    return NULL;
}

static fr_status reverse_evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0];
    int64_t batch_axis = ferrule_node_int(call->node, "batch_axis", 1), strides[FR_MAX_RANK];
    fr_shape_strides(&input->shape, strides);
    int64_t steps = input->shape.dims[1 - batch_axis], step = strides[1 - batch_axis];
    size_t bytes = (size_t)strides[1] * ferrule_dtype_size(input->dtype);
    for (int64_t entry = 0; entry < input->shape.dims[batch_axis]; entry++) {
        int64_t length = fr_get_int(call->in[1], entry), first = entry * strides[batch_axis];
        FR_CHECK_INPUT(length >= 0 && length <= steps, "a length of %" PRId64 " is not from 0 to %" PRId64, length,
                       steps);
        char *to = fr_element_at(&call->out[0], first);
        const char *from = fr_element_at(input, first);
        int64_t pitch = step * (int64_t)ferrule_dtype_size(input->dtype), blocks = step / strides[1];
        if (length) fr_copy_run(to, blocks, from + (length - 1) * pitch, -blocks, length, bytes);
        if (length < steps)
            fr_copy_run(to + length * pitch, blocks, from + length * pitch, blocks, steps - length, bytes);
    }
    return NULL;
}

static fr_shape non_zero_guess(const fr_node *node) {
    return (fr_shape){2, {node->inputs[0]->shape.rank, FR_UNKNOWN}};
}

static uint32_t matrix_axes(const fr_call *call) {
    return fr_axes_from(call->in[0]->shape.rank - 2);
}

FR_OPERATOR(Compress, 9, FR_INPUTS(2, 2), .types = compress_types, .guess_shape = fr_guess_selection,
            .evaluate_values = compress_values, FR_ATTRIBUTES({"axis", ATTR_INT}), FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(NonZero, 9, FR_INPUTS(1, 1), .types = non_zero_types, .evaluate_values = non_zero_values,
            .guess_shape = non_zero_guess);
FR_OPERATOR(Trilu, 14, FR_INPUTS(1, 2), .types = fr_types_data_and_indices, .shapes = matrix_shapes,
            .evaluate = trilu_evaluate, .flags = FR_OP_MOVES_DATA, .mixed_axes = matrix_axes,
            FR_ATTRIBUTES({"upper", ATTR_SWITCH}));
FR_OPERATOR(ReverseSequence, 10, FR_INPUTS(2, 2), .types = fr_types_data_and_indices, .shapes = reverse_shapes,
            .evaluate = reverse_evaluate, .flags = FR_OP_MOVES_DATA,
            FR_ATTRIBUTES({"batch_axis", ATTR_SWITCH}, {"time_axis", ATTR_SWITCH}));
