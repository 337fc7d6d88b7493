#include "ops/nn/checks.h"

static bool is_chosen(const fr_node *node, uint32_t inputs, int input) {
    return node->inputs[input] && (inputs >> input % 32 & 1);
}

fr_status fr_inputs_among(const fr_node *node, uint32_t inputs, uint64_t types) {
    for (int i = 0; i < node->input_count; i++)
        if (is_chosen(node, inputs, i)) FR_TRY(fr_expect_dtype(node, i, types));
    return NULL;
}

fr_status fr_inputs_alike(const fr_node *node, uint32_t inputs, uint64_t types) {
    FR_TRY(fr_inputs_among(node, inputs, types));
    for (int i = 0, first = -1; i < node->input_count; i++) {
        if (!is_chosen(node, inputs, i)) continue;
        if (first < 0) first = i;
        FR_TRY(fr_expect_dtype_of(node, i, first));
    }
    return NULL;
}

fr_status fr_float_dtype_attribute(const fr_node *node, const char *name, ferrule_dtype otherwise,
                                   ferrule_dtype *dtype) {
    int64_t number = ferrule_node_int(node, name, 0);
    *dtype = otherwise;
    FR_CHECK_SUPPORT(!number || fr_dtype_in(number, FR_FLOATS), "'%s' is %" PRId64 ", which is not a float type", name,
                     number);
    if (number) *dtype = (ferrule_dtype)number;
    return NULL;
}

bool fr_output_is_used(const fr_node *node, int output) {
    const fr_edge *edge = fr_node_output(node, output);
    return edge && fr_edge_is_read(edge);
}

void fr_type_outputs_as_input(fr_node *node) {
    for (int i = 0; i < node->output_count; i++) fr_set_output_dtype(node, i, fr_input_dtype(node, 0));
}

fr_status fr_input_has_rank(const fr_call *call, int input, int least, int most) {
    const fr_tensor *tensor = fr_call_input(call, input);
    if (!tensor || (tensor->shape.rank >= least && tensor->shape.rank <= most)) return NULL;
    bool too_low = tensor->shape.rank < least;
    const char *bound = too_low ? "at least " : "at most ";
    return fr_error(FERRULE_INVALID_ARGUMENT, "input '%s' has shape %s, but needs %s%d axes",
                    call->node->inputs[input]->name, fr_shape_text(&tensor->shape).chars, least == most ? "" : bound,
                    too_low ? least : most);
}

fr_status fr_input_has_shape(const fr_call *call, int input, fr_shape shape) {
    const fr_tensor *tensor = fr_call_input(call, input);
    FR_CHECK_INPUT(!tensor || fr_shape_equal(&tensor->shape, &shape), "input '%s' has shape %s, but needs %s",
                   call->node->inputs[input]->name, fr_shape_text(&tensor->shape).chars, fr_shape_text(&shape).chars);
    return NULL;
}

fr_status fr_input_is_single(const fr_call *call, int input) {
    const fr_tensor *tensor = fr_call_input(call, input);
    FR_CHECK_INPUT(!tensor || fr_shape_count(&tensor->shape) == 1, "input '%s' has shape %s, but needs one element",
                   call->node->inputs[input]->name, fr_shape_text(&tensor->shape).chars);
    return NULL;
}

fr_status fr_input_broadcasts_to(const fr_call *call, int input, const fr_shape *target) {
    const fr_tensor *tensor = fr_call_input(call, input);
    if (!tensor) return NULL;
    const fr_shape *shape = &tensor->shape;
    bool fits = shape->rank <= target->rank;
    for (int axis = 0; fits && axis < shape->rank; axis++)
        fits = shape->dims[axis] == 1 || shape->dims[axis] == target->dims[target->rank - shape->rank + axis];
    FR_CHECK_INPUT(fits, "input '%s' has shape %s, which does not broadcast to %s", call->node->inputs[input]->name,
                   fr_shape_text(shape).chars, fr_shape_text(target).chars);
    return NULL;
}

void fr_shape_output(fr_call *call, int output, fr_shape shape) {
    if (output < call->node->output_count) call->out[output].shape = shape;
}
