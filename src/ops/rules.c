#include "ops/rules.h"

#include <inttypes.h>
#include <string.h>

#include "graph/element.h"

ferrule_dtype fr_input_dtype(const fr_node *node, int input) {
    const fr_edge *edge = fr_node_input(node, input);
    return edge ? edge->type.dtype : FERRULE_UNDEFINED;
}

void fr_set_output_dtype(fr_node *node, int output, ferrule_dtype dtype) {
    fr_edge *edge = fr_node_output(node, output);
    if (edge) edge->type = (fr_type){.kind = FERRULE_TENSOR, .dtype = dtype};
}

fr_status fr_set_output_container(fr_node *node, int output, ferrule_kind kind, const fr_type *item, fr_arena *arena) {
    fr_edge *edge = fr_node_output(node, output);
    if (!edge) return NULL;
    FR_NEED(item = fr_arena_copy(arena, item, 1, sizeof *item));
    edge->type = (fr_type){.kind = kind, .item = item};
    return NULL;
}

fr_status fr_expect_dtype(const fr_node *node, int input, uint64_t set) {
    const fr_edge *edge = fr_node_input(node, input);
    if (!edge) return NULL;
    FR_CHECK_MODEL(edge->type.kind == FERRULE_TENSOR, "input %d ('%s') must be a tensor", input, edge->name);
    FR_CHECK_MODEL(edge->type.dtype == FERRULE_UNDEFINED || fr_dtype_in(edge->type.dtype, set),
                   "input %d ('%s') cannot be %s", input, edge->name, ferrule_dtype_name(edge->type.dtype));
    return NULL;
}

fr_status fr_expect_dtype_of(const fr_node *node, int input, int like) {
    FR_TRY(fr_expect_dtype(node, input, FR_ANY_DTYPE));
    ferrule_dtype found = fr_input_dtype(node, input), wanted = fr_input_dtype(node, like);
    FR_CHECK_MODEL(found == wanted || found == FERRULE_UNDEFINED || wanted == FERRULE_UNDEFINED,
                   "input %d ('%s') is %s, but must be %s as input %d is", input, node->inputs[input]->name,
                   ferrule_dtype_name(found), ferrule_dtype_name(wanted), like);
    return NULL;
}

fr_status fr_types_alike(fr_node *node, uint64_t set) {
    int first_known = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (fr_input_dtype(node, first_known) == FERRULE_UNDEFINED) first_known = i;
        FR_TRY(fr_expect_dtype(node, i, set));
        FR_TRY(fr_expect_dtype_of(node, i, first_known));
    }
    for (int i = 0; i < node->output_count; i++) fr_set_output_dtype(node, i, fr_input_dtype(node, first_known));
    return NULL;
}

fr_status fr_types_all_floats(fr_node *node, fr_arena *arena) {
    (void)arena;
    return fr_types_alike(node, FR_FLOATS);
}

fr_status fr_types_all_numbers(fr_node *node, fr_arena *arena) {
    (void)arena;
    return fr_types_alike(node, FR_NUMBERS);
}

fr_status fr_types_data_and_indices(fr_node *node, fr_arena *arena) {
    (void)arena;
    for (int i = 0; i < node->input_count; i++) FR_TRY(fr_expect_dtype(node, i, i == 0 ? FR_ANY_DTYPE : FR_INDICES));
    for (int i = 0; i < node->output_count; i++) fr_set_output_dtype(node, i, fr_input_dtype(node, 0));
    return NULL;
}

fr_status fr_dtype_attribute(const fr_node *node, const char *name, ferrule_dtype otherwise, uint64_t set,
                             ferrule_dtype *dtype) {
    int64_t number = ferrule_node_int(node, name, otherwise);
    FR_CHECK_MODEL(number != FERRULE_UNDEFINED || ferrule_node_find_attribute(node, name, FERRULE_ATTRIBUTE_INT),
                   "attribute '%s' is missing", name);
    FR_CHECK_SUPPORT(fr_dtype_in(number, set),
                     "attribute '%s' is %" PRId64 ", which is not an element type supported here", name, number);
    *dtype = (ferrule_dtype)number;
    return NULL;
}

fr_status fr_choice_attribute(const fr_node *node, const char *name, const char *const *choices, int *choice) {
    const fr_attribute *given = ferrule_node_find_attribute(node, name, FERRULE_ATTRIBUTE_STRING);
    *choice = 0;
    if (!given) return NULL;
    fr_string value = given->strings[0];
    for (int i = 0; choices[i]; i++) {
        if (strlen(choices[i]) != value.length || strcmp(value.bytes, choices[i]) != 0) continue;
        *choice = i;
        return NULL;
    }
    return fr_error(FERRULE_UNSUPPORTED, "attribute '%s' is '%.60s', which is not supported", name, value.bytes);
}

fr_status fr_shapes_like_input(fr_call *call) {
    for (int i = 0; i < call->node->output_count; i++) call->out[i].shape = call->in[0]->shape;
    return NULL;
}

fr_status fr_shapes_broadcast(fr_call *call) {
    fr_shape *shape = &call->out[0].shape;
    *shape = call->in[0]->shape;
    for (int i = 1; i < call->node->input_count; i++) {
        if (call->in[i]) FR_TRY(fr_shape_broadcast(shape, &call->in[i]->shape, shape));
    }
    return NULL;
}

fr_status fr_evaluate_copy(fr_call *call) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    if (output->data != input->data) memcpy(output->data, input->data, fr_tensor_bytes(output));
    return NULL;
}

static fr_status expect_elements(const fr_tensor *tensor, int input) {
    if (tensor->data) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "the elements of input %d are not known yet", input);
}

fr_status fr_call_ints(const fr_call *call, const char *attribute, int input, fr_int_list *list) {
    const fr_tensor *tensor = input >= 0 ? fr_call_input(call, input) : NULL;
    list->given = false;
    list->count = 0;
    if (tensor) {
        int64_t count = fr_shape_count(&tensor->shape);
        FR_CHECK_INPUT(count <= (int64_t)FR_COUNT_OF(list->items),
                       "input %d has %" PRId64 " elements, which is too many", input, count);
        if (count > 0) FR_TRY(expect_elements(tensor, input));
        for (int i = 0; i < count; i++) {
            list->items[i] =
                tensor->dtype == FERRULE_INT64 ? ((const int64_t *)tensor->data)[i] : fr_get_int(tensor, i);
        }
        list->given = true;
        list->count = (int)count;
        return NULL;
    }
    const fr_attribute *found =
        attribute ? ferrule_node_find_attribute(call->node, attribute, FERRULE_ATTRIBUTE_INTS) : NULL;
    if (!found) return NULL;
    FR_CHECK_MODEL(found->count <= FR_COUNT_OF(list->items), "attribute '%s' has %zu elements, which is too many",
                   attribute, found->count);
    for (size_t i = 0; i < found->count; i++) list->items[i] = found->ints[i];
    list->given = true;
    list->count = (int)found->count;
    return NULL;
}

fr_status fr_call_required_ints(const fr_call *call, const char *attribute, int input, fr_int_list *list) {
    FR_TRY(fr_call_ints(call, attribute, input, list));
    FR_CHECK_MODEL(list->given, "'%s' is missing", attribute);
    return NULL;
}

static fr_status expect_one_element(const fr_tensor *tensor, int input) {
    FR_CHECK_INPUT(fr_shape_count(&tensor->shape) == 1, "input %d must have one element, but has shape %s", input,
                   fr_shape_text(&tensor->shape).chars);
    return expect_elements(tensor, input);
}

fr_status fr_call_int(const fr_call *call, int input, int64_t *value) {
    const fr_tensor *tensor = fr_call_input(call, input);
    if (!tensor) return NULL;
    FR_TRY(expect_one_element(tensor, input));
    *value = fr_get_int(tensor, 0);
    return NULL;
}

fr_status fr_call_real(const fr_call *call, int input, double *value) {
    const fr_tensor *tensor = fr_call_input(call, input);
    if (!tensor) return NULL;
    FR_TRY(expect_one_element(tensor, input));
    *value = fr_get_real(tensor, 0);
    return NULL;
}

fr_status fr_axis_resolve(int64_t axis, int rank, int *resolved) {
    FR_CHECK_INPUT(axis >= -rank && axis < rank, "axis %" PRId64 " is out of range for rank %d", axis, rank);
    *resolved = (int)(axis < 0 ? axis + rank : axis);
    return NULL;
}

fr_status fr_node_axis(const fr_node *node, int64_t otherwise, int rank, int *axis) {
    return fr_axis_resolve(ferrule_node_int(node, "axis", otherwise), rank, axis);
}

fr_status fr_axes_resolve(fr_int_list *axes, int rank, uint32_t *mask) {
    uint32_t seen = 0;
    for (int i = 0; i < axes->count; i++) {
        int axis = 0;
        FR_TRY(fr_axis_resolve(axes->items[i], rank, &axis));
        FR_CHECK_INPUT(!(seen >> axis & 1), "axis %d is named twice", axis);
        seen |= 1u << axis;
        axes->items[i] = axis;
    }
    if (mask) *mask = seen;
    return NULL;
}

fr_status fr_shape_append(fr_shape *shape, int64_t size) {
    if (shape->rank == FR_MAX_RANK) {
        return fr_error(FERRULE_LIMIT_EXCEEDED, "the result's rank would pass the limit of %d", FR_MAX_RANK);
    }
    shape->dims[shape->rank++] = size;
    return NULL;
}

fr_status fr_shape_append_span(fr_shape *shape, const fr_shape *source, int from, int to) {
    for (int axis = from; axis < to; axis++) FR_TRY(fr_shape_append(shape, source->dims[axis]));
    return NULL;
}

// ---- Rank rules ----

fr_shape fr_any_sizes(int64_t rank) {
    fr_shape shape = {rank < 0 || rank > FR_MAX_RANK ? FR_UNKNOWN : (int)rank};
    for (int axis = 0; axis < shape.rank; axis++) shape.dims[axis] = FR_UNKNOWN;
    return shape;
}

fr_shape fr_sizes_listed_by(const fr_node *node, int input) {
    const fr_edge *sizes = fr_node_input(node, input);
    return fr_any_sizes(sizes && sizes->shape.rank == 1 ? sizes->shape.dims[0] : FR_UNKNOWN);
}

fr_shape fr_guess_same_rank(const fr_node *node) {
    return fr_any_sizes(node->inputs[0]->shape.rank);
}
