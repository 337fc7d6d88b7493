// The two operators of ai.onnx.ml that exporters put round a network to turn labels into numbers and back.
#include <math.h>

#include "base/map.h"
#include "ops/loops.h"
#include "ops/rules.h"

// ---- LabelEncoder ----

typedef struct attribute_names {
    const char *tensor, *strings, *ints, *floats;
} attribute_names;

static const attribute_names key_names = {"keys_tensor", "keys_strings", "keys_int64s", "keys_floats"};
static const attribute_names value_names = {"values_tensor", "values_strings", "values_int64s", "values_floats"};

// Presents the node's keys or values as a weight, whichever of the four attributes holds them.
static fr_status read_column(const fr_node *node, const attribute_names *names, fr_weight *column) {
    const fr_attribute *tensor = ferrule_node_find_attribute(node, names->tensor, FERRULE_ATTRIBUTE_TENSOR);
    const fr_attribute *strings = ferrule_node_find_attribute(node, names->strings, FERRULE_ATTRIBUTE_STRINGS);
    const fr_attribute *ints = ferrule_node_find_attribute(node, names->ints, FERRULE_ATTRIBUTE_INTS);
    const fr_attribute *floats = ferrule_node_find_attribute(node, names->floats, FERRULE_ATTRIBUTE_FLOATS);
    *column = (fr_weight){0};
    FR_CHECK_MODEL(!!tensor + !!strings + !!ints + !!floats == 1, "it needs exactly one of '%s', '%s', '%s' and '%s'",
                   names->tensor, names->strings, names->ints, names->floats);
    if (tensor) *column = *tensor->tensor;
    if (strings) column->tensor = (fr_tensor){FERRULE_STRING, {1, {(int64_t)strings->count}}, (void *)strings->strings};
    if (ints) column->tensor = (fr_tensor){FERRULE_INT64, {1, {(int64_t)ints->count}}, (void *)ints->ints};
    if (floats) column->tensor = (fr_tensor){FERRULE_FLOAT32, {1, {(int64_t)floats->count}}, (void *)floats->floats};
    FR_CHECK_SUPPORT(fr_dtype_in(column->tensor.dtype, FR_NUMBERS | FR_STRINGS), "attribute '%s' cannot be %s",
                     names->tensor, ferrule_dtype_name(column->tensor.dtype));
    return NULL;
}

static fr_status encoder_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_weight keys, values;
    FR_TRY(read_column(node, &key_names, &keys));
    FR_TRY(read_column(node, &value_names, &values));
    FR_CHECK_MODEL(fr_shape_count(&keys.tensor.shape) == fr_shape_count(&values.tensor.shape),
                   "its keys and its values differ in number");
    // Before version 4, the standard has a NaN match a NaN and ONNX Runtime does not.
    size_t count = 0;
    const float *reals = ferrule_node_floats(node, key_names.floats, &count);
    for (size_t i = 0; node->opset < 4 && i < count; i++)
        FR_CHECK_SUPPORT(!isnan(reals[i]), "attribute '%s' has a NaN, on which runtimes disagree", key_names.floats);
    const fr_attribute *given = ferrule_node_find_attribute(node, "default_tensor", FERRULE_ATTRIBUTE_TENSOR);
    const fr_tensor *otherwise = given ? &given->tensor->tensor : NULL;
    FR_CHECK_MODEL(!otherwise || (otherwise->dtype == values.tensor.dtype && fr_shape_count(&otherwise->shape) == 1),
                   "attribute 'default_tensor' must be one element of the values' type");
    fr_set_output_dtype(node, 0, values.tensor.dtype);
    return fr_expect_dtype(node, 0, FERRULE_BIT(keys.tensor.dtype));
}

static fr_status load_column(const fr_call *call, const attribute_names *names, fr_tensor *tensor) {
    fr_weight column;
    FR_TRY(read_column(call->node, names, &column));
    *tensor = column.tensor;
    if (tensor->data || fr_shape_count(&tensor->shape) == 0) return NULL;
    FR_NEED(tensor->data = fr_arena_alloc(call->scratch, 1, fr_tensor_bytes(tensor)));
    return ferrule_weight_read(&column, 0, fr_shape_count(&tensor->shape), tensor->data);
}

// The hash key of a label. Both zeros have the same key, and so have all NaNs.
static fr_key label_key(const fr_tensor *labels, int64_t index) {
    if (labels->dtype == FERRULE_STRING) {
        fr_string label = ((const fr_string *)labels->data)[index];
        return fr_key_bytes((fr_key){0}, label.length ? label.bytes : "", label.length);
    }
    uint64_t order;
    fr_load_order_keys(labels, index, 1, 1, &order);
    return fr_key_int((fr_key){0}, (int64_t)order);
}

static void fill_with_default(const fr_node *node, const fr_tensor *output) {
    const fr_attribute *tensor = ferrule_node_find_attribute(node, "default_tensor", FERRULE_ATTRIBUTE_TENSOR);
    const fr_attribute *string = ferrule_node_find_attribute(node, "default_string", FERRULE_ATTRIBUTE_STRING);
    fr_string element = string ? string->strings[0] : (fr_string){"_Unused", strlen("_Unused")};
    max_align_t number;
    fr_tensor scalar = {.dtype = output->dtype, .data = output->dtype == FERRULE_STRING ? (void *)&element : &number};
    if (fr_dtype_is_float(output->dtype)) fr_set_real(&scalar, 0, ferrule_node_float(node, "default_float", -0.0f));
    if (fr_dtype_is_integer(output->dtype)) fr_set_int(&scalar, 0, ferrule_node_int(node, "default_int64", -1));
    fr_fill(output, tensor ? tensor->tensor->tensor.data : scalar.data);
}

// Of repeated keys the last counts, as the standard says since version 4. Before that the first does, as in
// ONNX Runtime.
static fr_status encode(fr_call *call, fr_map *table) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    fr_tensor keys, values;
    FR_TRY(load_column(call, &key_names, &keys));
    FR_TRY(load_column(call, &value_names, &values));
    for (int64_t i = 0, count = fr_shape_count(&keys.shape); i < count; i++) {
        int64_t at = call->node->opset < 4 ? count - 1 - i : i;
        FR_NEED(fr_map_put(table, label_key(&keys, at), fr_element_at(&values, at)));
    }
    fill_with_default(call->node, output);
    for (int64_t i = 0, count = fr_shape_count(&input->shape); i < count; i++) {
        const void *value = fr_map_get(table, label_key(input, i));
        if (value) fr_copy_element(fr_element_at(output, i), value, ferrule_dtype_size(output->dtype));
    }
    return NULL;
}

static fr_status encoder_evaluate(fr_call *call) {
    fr_map table = {0};
    fr_status status = encode(call, &table);
    fr_map_free(&table);
    return status;
}

// ---- ArrayFeatureExtractor ----

// A vector counts as one row, as in ONNX Runtime.
static fr_status extractor_shapes(fr_call *call) {
    fr_shape *shape = &call->out[0].shape;
    *shape = call->in[0]->shape;
    FR_CHECK_INPUT(shape->rank > 0, "the input cannot be a scalar");
    if (shape->rank == 1) *shape = (fr_shape){2, {1}};
    shape->dims[shape->rank - 1] = fr_shape_count(&call->in[1]->shape);
    return NULL;
}

static fr_status extractor_evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    fr_around rows = fr_around_axis(&input->shape, input->shape.rank - 1);
    for (int64_t i = 0, count = fr_shape_count(&call->in[1]->shape); i < count; i++) {
        int64_t index = fr_get_int(call->in[1], i);
        FR_TRY(fr_index_resolve(&index, rows.size));
        fr_copy_run(fr_element_at(output, i), count, fr_element_at(input, index), rows.size, rows.outer,
                    ferrule_dtype_size(input->dtype));
    }
    return NULL;
}

FR_OPERATOR(ML_LabelEncoder, 2, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .types = encoder_types,
            .shapes = fr_shapes_like_input, .evaluate = encoder_evaluate,
            FR_ATTRIBUTES({"default_float", ATTR_FLOAT}, {"default_int64", ATTR_INT}, {"default_string", ATTR_STRING},
                          {"keys_floats", ATTR_FLOATS}, {"keys_int64s", ATTR_INTS}, {"keys_strings", ATTR_STRINGS},
                          {"values_floats", ATTR_FLOATS}, {"values_int64s", ATTR_INTS},
                          {"values_strings", ATTR_STRINGS}, {"default_tensor", ATTR_TENSOR, .since = 4},
                          {"keys_tensor", ATTR_TENSOR, .since = 4}, {"values_tensor", ATTR_TENSOR, .since = 4}),
            FR_HISTORY({4, FR_REDEFINED}));
FR_OPERATOR(ML_ArrayFeatureExtractor, 1, FR_INPUTS(2, 2), .types = fr_types_data_and_indices,
            .shapes = extractor_shapes, .evaluate = extractor_evaluate);
