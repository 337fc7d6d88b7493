// Sequences and optionals. Containers share their items and are never changed.
#include <inttypes.h>

#include "ops/join.h"
#include "ops/loops.h"
#include "ops/rules.h"

// ---- Types ----

static fr_status expect_sequence(const fr_node *node) {
    const fr_edge *input = node->inputs[0];
    FR_CHECK_MODEL(input->type.kind == FERRULE_SEQUENCE &&
                       (!input->type.item || input->type.item->kind == FERRULE_TENSOR),
                   "input 0 ('%s') must be a sequence of tensors", input->name);
    return NULL;
}

static ferrule_dtype item_dtype(const fr_node *node) {
    const fr_type *item = node->inputs[0]->type.item;
    return item ? item->dtype : FERRULE_UNDEFINED;
}

static fr_status set_sequence_output(fr_node *node, ferrule_dtype dtype, fr_arena *arena) {
    return fr_set_output_container(node, 0, FERRULE_SEQUENCE, &(fr_type){.dtype = dtype}, arena);
}

static fr_status empty_types(fr_node *node, fr_arena *arena) {
    ferrule_dtype dtype;
    FR_TRY(fr_dtype_attribute(node, "dtype", FERRULE_FLOAT32, FR_ANY_DTYPE, &dtype));
    return set_sequence_output(node, dtype, arena);
}

static fr_status construct_types(fr_node *node, fr_arena *arena) {
    for (int i = 0; i < node->input_count; i++) FR_TRY(fr_expect_dtype_of(node, i, 0));
    return set_sequence_output(node, fr_input_dtype(node, 0), arena);
}

static fr_status insert_types(fr_node *node, fr_arena *arena) {
    FR_TRY(expect_sequence(node));
    FR_TRY(fr_expect_dtype(node, 1, item_dtype(node) ? FERRULE_BIT(item_dtype(node)) : FR_ANY_DTYPE));
    FR_TRY(fr_expect_dtype(node, 2, FR_INDICES));
    return set_sequence_output(node, fr_input_dtype(node, 1), arena);
}

static fr_status erase_types(fr_node *node, fr_arena *arena) {
    FR_TRY(expect_sequence(node));
    FR_TRY(fr_expect_dtype(node, 1, FR_INDICES));
    return set_sequence_output(node, item_dtype(node), arena);
}

// For operators that make one tensor out of the items.
static fr_status item_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(expect_sequence(node));
    fr_set_output_dtype(node, 0, item_dtype(node));
    return fr_expect_dtype(node, 1, FR_INDICES);
}

static fr_status length_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return fr_type_is_known(&node->inputs[0]->type) ? expect_sequence(node) : NULL;
}

static fr_status split_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_expect_dtype(node, 0, FR_ANY_DTYPE));
    FR_TRY(fr_expect_dtype(node, 1, FR_INDICES));
    return set_sequence_output(node, fr_input_dtype(node, 0), arena);
}

// ---- Sequences ----

// Reads an input as a place in [0, last], counting from the sequence's end if it is negative. If the input is left
// out, the place is `last`.
static fr_status position_of(const fr_node *node, ferrule_value *const *inputs, int input, int64_t last,
                             size_t *position) {
    int64_t count = (int64_t)inputs[0]->item_count, given = last;
    if (fr_node_input(node, input)) {
        FR_CHECK_INPUT(ferrule_tensor_count(inputs[input]) == 1, "the position must be a scalar");
        given = fr_get_int(&inputs[input]->tensor, 0);
    }
    FR_CHECK_INPUT(last >= 0 && given >= -count && given <= last,
                   "position %" PRId64 " is out of range for a sequence of %" PRId64, given, count);
    *position = (size_t)(given < 0 ? given + count : given);
    return NULL;
}

// A copy of the sequence with `added` put in at the position or, if that is NULL, with the item there taken out.
static fr_status splice(const ferrule_value *sequence, size_t position, ferrule_value *added, ferrule_value **result) {
    ferrule_value **items = fr_alloc(sequence->item_count + 1, sizeof *items);
    FR_NEED(items);
    size_t count = 0;
    for (size_t i = 0; i < position; i++) items[count++] = sequence->items[i];
    if (added) items[count++] = added;
    for (size_t i = added ? position : position + 1; i < sequence->item_count; i++) items[count++] = sequence->items[i];
    fr_status status = ferrule_sequence_create(items, count, result);
    fr_free(items);
    return status;
}

static fr_status construct_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    return ferrule_sequence_create(inputs, node->op->max_inputs ? (size_t)node->input_count : 0, &outputs[0]);
}

static fr_status insert_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    size_t position = 0;
    FR_TRY(position_of(node, inputs, 2, (int64_t)inputs[0]->item_count, &position));
    return splice(inputs[0], position, inputs[1], &outputs[0]);
}

static fr_status erase_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    size_t position = 0;
    FR_TRY(position_of(node, inputs, 1, (int64_t)inputs[0]->item_count - 1, &position));
    return splice(inputs[0], position, NULL, &outputs[0]);
}

static fr_status check_item(const fr_node *node, const ferrule_value *sequence, size_t index) {
    FR_CHECK_INPUT(ferrule_tensor_dtype(sequence->items[index]) == item_dtype(node),
                   "item %zu of the sequence is not a %s tensor", index, ferrule_dtype_name(item_dtype(node)));
    return NULL;
}

static fr_status at_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    size_t position = 0;
    FR_TRY(position_of(node, inputs, 1, (int64_t)inputs[0]->item_count - 1, &position));
    FR_TRY(check_item(node, inputs[0], position));
    outputs[0] = ferrule_value_retain(inputs[0]->items[position]);
    return NULL;
}

static fr_status length_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    (void)node;
    FR_CHECK_INPUT(inputs[0]->kind == FERRULE_SEQUENCE, "the input must be a sequence");
    int64_t length = (int64_t)inputs[0]->item_count;
    return fr_value_from_tensor(&(fr_tensor){.dtype = FERRULE_INT64, .data = &length}, &outputs[0]);
}

// An item as ConcatFromSequence sees it, with the new axis if there is one.
static fr_status part_of(const fr_node *node, const ferrule_value *sequence, size_t index, fr_tensor *part, int *axis) {
    FR_TRY(check_item(node, sequence, index));
    const fr_tensor *item = &sequence->items[index]->tensor;
    bool adds_axis = ferrule_node_int(node, "new_axis", 0);
    *part = *item;
    FR_TRY(fr_node_axis(node, 0, item->shape.rank + adds_axis, axis));
    if (!adds_axis) return NULL;
    part->shape.rank = *axis;
    FR_TRY(fr_shape_append(&part->shape, 1));
    return fr_shape_append_span(&part->shape, &item->shape, *axis, item->shape.rank);
}

static fr_status concat_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const ferrule_value *sequence = inputs[0];
    FR_CHECK_INPUT(sequence->item_count > 0, "the sequence is empty");
    fr_tensor joined, part;
    int axis = 0;
    FR_TRY(part_of(node, sequence, 0, &joined, &axis));
    for (size_t i = 1; i < sequence->item_count; i++) {
        FR_TRY(part_of(node, sequence, i, &part, &axis));
        FR_TRY(fr_join_shape(&joined.shape, &part.shape, axis));
    }
    FR_TRY(fr_value_create(joined.dtype, &joined.shape, &outputs[0]));
    int64_t start = 0;
    for (size_t i = 0; i < sequence->item_count; i++, start += part.shape.dims[axis]) {
        FR_TRY(part_of(node, sequence, i, &part, &axis));
        fr_put_part(&outputs[0]->tensor, axis, start, &part);
    }
    return fr_value_own_strings(outputs[0]);
}

typedef struct cutting {
    const fr_tensor *input, *lengths; // without `lengths`, the parts are `even` long, but for the last
    int axis;
    int64_t even, count;
    bool drops_axis;
} cutting;

static fr_status cut_parts(const cutting *cut, ferrule_value **parts) {
    for (int64_t i = 0, start = 0; i < cut->count; i++) {
        fr_shape shape = cut->input->shape;
        int64_t length = cut->lengths ? fr_get_int(cut->lengths, i) : fr_min(cut->even, shape.dims[cut->axis] - start);
        shape.dims[cut->axis] = length;
        FR_TRY(fr_value_create(cut->input->dtype, &shape, &parts[i]));
        fr_tensor *part = &parts[i]->tensor;
        fr_take_part(cut->input, cut->axis, start, part);
        start += length;
        if (cut->drops_axis) {
            part->shape.rank = cut->axis;
            FR_TRY(fr_shape_append_span(&part->shape, &shape, cut->axis + 1, shape.rank));
        }
        FR_TRY(fr_value_own_strings(parts[i]));
    }
    return NULL;
}

static fr_status split_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_tensor *split = fr_node_input(node, 1) ? &inputs[1]->tensor : NULL;
    cutting cut = {.input = &inputs[0]->tensor, .drops_axis = !split && !ferrule_node_int(node, "keepdims", 1)};
    FR_TRY(fr_node_axis(node, 0, cut.input->shape.rank, &cut.axis));
    int64_t total = cut.input->shape.dims[cut.axis];
    if (split && split->shape.rank > 0) {
        FR_TRY(fr_check_part_lengths(split, total));
        cut.lengths = split;
        cut.count = fr_shape_count(&split->shape);
    } else {
        cut.even = split ? fr_min(fr_get_int(split, 0), FR_MAX_ELEMENTS) : 1;
        FR_CHECK_INPUT(cut.even > 0, "a part cannot have length %" PRId64, cut.even);
        cut.count = fr_ceil_div(total, cut.even);
    }
    ferrule_value **parts = fr_alloc((size_t)cut.count, sizeof *parts);
    FR_NEED(parts);
    fr_status status = cut_parts(&cut, parts);
    if (!status) status = ferrule_sequence_create(parts, (size_t)cut.count, &outputs[0]);
    for (int64_t i = 0; i < cut.count; i++) ferrule_value_release(parts[i]);
    fr_free(parts);
    return status;
}

// ---- Optionals ----

static fr_status optional_types(fr_node *node, fr_arena *arena) {
    const fr_edge *input = fr_node_input(node, 0);
    const fr_attribute *declared = ferrule_node_find_attribute(node, "type", FERRULE_ATTRIBUTE_TYPE);
    FR_CHECK_MODEL(input || declared, "it needs an input, or attribute 'type'");
    return fr_set_output_container(node, 0, FERRULE_OPTIONAL, input ? &input->type : declared->type, arena);
}

static fr_status optional_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    return ferrule_optional_create(fr_node_input(node, 0) ? inputs[0] : NULL, &outputs[0]);
}

// What an optional holds, or NULL. Any other value stands for itself.
static ferrule_value *element_of(const fr_node *node, ferrule_value *const *inputs) {
    if (!fr_node_input(node, 0)) return NULL;
    return inputs[0]->kind == FERRULE_OPTIONAL ? ferrule_value_item(inputs[0], 0) : inputs[0];
}

static fr_status has_element_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_BOOL);
    return NULL;
}

static fr_status has_element_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    bool has_element = element_of(node, inputs) != NULL;
    return fr_value_from_tensor(&(fr_tensor){.dtype = FERRULE_BOOL, .data = &has_element}, &outputs[0]);
}

static fr_status get_element_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const fr_type *type = &node->inputs[0]->type;
    if (type->kind == FERRULE_OPTIONAL) type = type->item;
    if (node->outputs[0]) node->outputs[0]->type = type ? *type : (fr_type){0};
    return NULL;
}

static fr_status get_element_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    outputs[0] = ferrule_value_retain(element_of(node, inputs));
    FR_CHECK_INPUT(outputs[0], "the optional is empty");
    return NULL;
}

#define CONTAINER(least, most, type_rule, evaluation) \
    FR_INPUTS(least, most), .types = (type_rule), .evaluate_values = (evaluation)

FR_OPERATOR(SequenceEmpty, 11, CONTAINER(0, 0, empty_types, construct_values), FR_ATTRIBUTES({"dtype", ATTR_INT}));
FR_OPERATOR(SequenceConstruct, 11, CONTAINER(1, FR_ANY_COUNT, construct_types, construct_values));
FR_OPERATOR(SequenceInsert, 11, CONTAINER(2, 3, insert_types, insert_values));
FR_OPERATOR(SequenceErase, 11, CONTAINER(1, 2, erase_types, erase_values));
FR_OPERATOR(SequenceAt, 11, CONTAINER(2, 2, item_types, at_values));
FR_OPERATOR(SequenceLength, 11, CONTAINER(1, 1, length_types, length_values));
FR_OPERATOR(ConcatFromSequence, 11, CONTAINER(1, 1, item_types, concat_values),
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"new_axis", ATTR_SWITCH}));
FR_OPERATOR(SplitToSequence, 11, CONTAINER(1, 2, split_types, split_values),
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"keepdims", ATTR_SWITCH}));
FR_OPERATOR(Optional, 15, CONTAINER(0, 1, optional_types, optional_values), FR_ATTRIBUTES({"type", ATTR_TYPE}));
FR_OPERATOR(OptionalHasElement, 15, CONTAINER(0, 1, has_element_types, has_element_values),
            FR_HISTORY({18, FR_EXTENDED}));
FR_OPERATOR(OptionalGetElement, 15, CONTAINER(1, 1, get_element_types, get_element_values),
            FR_HISTORY({18, FR_EXTENDED}));
