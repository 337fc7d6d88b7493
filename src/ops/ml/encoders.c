// Operators that look labels and categories up in a table: LabelEncoder, CategoryMapper and OneHotEncoder.
#include <inttypes.h>
#include <math.h>

#include "ops/ml/attributes.h"
#include "ops/ml/keys.h"

// ---- LabelEncoder and CategoryMapper ----

typedef struct mapping {
    ferrule_dtype from, to;
    fr_dictionary index;
    const char *values; // element FR_NO_ENTRY, just before the first, is the default
} mapping;

// The table of these operators. Those that pair strings with integers map either way, and use both entries.
typedef struct mappings {
    mapping ways[2];
} mappings;

static fr_status write_default(const fr_node *node, const fr_tensor *element) {
    const fr_attribute *tensor = ferrule_node_find_attribute(node, "default_tensor", FERRULE_ATTRIBUTE_TENSOR);
    const fr_attribute *string = ferrule_node_find_attribute(node, "default_string", FERRULE_ATTRIBUTE_STRING);
    if (tensor) {
        const fr_tensor *given = &tensor->tensor->tensor;
        FR_CHECK_MODEL(given->dtype == element->dtype && fr_shape_count(&given->shape) == 1,
                       "attribute 'default_tensor' must be one element of the values' type");
        return ferrule_weight_read(tensor->tensor, 0, 1, element->data);
    }
    if (element->dtype == FERRULE_STRING)
        *(fr_string *)element->data = string ? string->strings[0] : (fr_string){"_Unused", strlen("_Unused")};
    else if (fr_dtype_is_float(element->dtype))
        fr_set_real(element, 0, ferrule_node_float(node, "default_float", -0.0f));
    else
        fr_set_int(element, 0, ferrule_node_int(node, "default_int64", -1));
    return NULL;
}

static fr_status make_mapping(const fr_node *node, fr_tensor keys, fr_tensor values, bool last_repeat_wins,
                              fr_arena *arena, mapping *made) {
    FR_CHECK_MODEL(fr_list_length(keys) == fr_list_length(values), "its keys and its values differ in number");
    size_t size = ferrule_dtype_size(values.dtype), count = (size_t)fr_list_length(values);
    char *elements = fr_arena_alloc(arena, count + 1, size);
    FR_NEED(elements);
    if (count) memcpy(elements + size, values.data, count * size);
    *made = (mapping){keys.dtype, values.dtype, .values = elements + size};
    FR_TRY(write_default(node, &(fr_tensor){values.dtype, .data = elements}));
    return fr_keys_index(&keys, last_repeat_wins, arena, &made->index);
}

static fr_status tabulate_both_ways(const fr_node *node, fr_tensor strings, fr_tensor ints, fr_arena *arena,
                                    const void **table) {
    mappings *made = fr_arena_alloc(arena, 1, sizeof *made);
    FR_NEED(*table = made);
    strings.dtype = FERRULE_STRING;
    ints.dtype = FERRULE_INT64;
    FR_TRY(make_mapping(node, strings, ints, true, arena, &made->ways[0]));
    return make_mapping(node, ints, strings, true, arena, &made->ways[1]);
}

static fr_status tabulate_categories(const fr_node *node, fr_arena *arena, const void **table) {
    return tabulate_both_ways(node, fr_list_attribute(node, "cats_strings"), fr_list_attribute(node, "cats_int64s"),
                              arena, table);
}

// LabelEncoder's first version pairs each string with its position.
static fr_status tabulate_classes(const fr_node *node, fr_arena *arena, const void **table) {
    fr_tensor strings = fr_list_attribute(node, "classes_strings"), positions = strings;
    int64_t *numbers = fr_arena_alloc(arena, (size_t)fr_list_length(strings), sizeof *numbers);
    FR_NEED(positions.data = numbers);
    for (int64_t i = 0; i < fr_list_length(strings); i++) numbers[i] = i;
    return tabulate_both_ways(node, strings, positions, arena, table);
}

// Of repeated keys the last counts, as the standard says since version 4. Before that the first does, as in
// ONNX Runtime.
static fr_status tabulate_labels(const fr_node *node, fr_arena *arena, const void **table) {
    if (node->opset < 2) return tabulate_classes(node, arena, table);
    fr_tensor keys, values;
    FR_TRY(FR_ONE_LIST_OF(node, arena, &keys, "keys_tensor", "keys_strings", "keys_int64s", "keys_floats"));
    FR_TRY(FR_ONE_LIST_OF(node, arena, &values, "values_tensor", "values_strings", "values_int64s", "values_floats"));
    FR_CHECK_MODEL(keys.dtype && values.dtype, "it needs an attribute of keys and one of values");
    mappings *made = fr_arena_alloc(arena, 1, sizeof *made);
    FR_NEED(*table = made);
    return make_mapping(node, keys, values, node->opset >= 4, arena, &made->ways[0]);
}

static const mapping *mapping_of(const fr_node *node) {
    const mapping *ways = ((const mappings *)node->table)->ways;
    return ways[1].from && ways[1].from == fr_input_dtype(node, 0) ? &ways[1] : &ways[0];
}

static fr_status mapping_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const mapping *way = mapping_of(node);
    fr_set_output_dtype(node, 0, way->to);
    return fr_expect_dtype(node, 0, FERRULE_BIT(way->from));
}

static inline void copy_values(char *to, const char *values, const int32_t *places, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, values + places[i] * size, (size_t)size);
}

static fr_status mapping_evaluate(fr_call *call) {
    const mapping *way = mapping_of(call->node);
    int64_t size = (int64_t)ferrule_dtype_size(way->to), total = fr_shape_count(&call->in[0]->shape);
    for (int64_t first = 0; first < total; first += FR_RUN) {
        int64_t count = fr_min(FR_RUN, total - first);
        int32_t places[FR_RUN];
        fr_keys_find(&way->index, call->in[0], first, count, places);
        char *to = fr_element_at(&call->out[0], first);
        switch (size) { // a constant size makes each copy one move
        case 4: copy_values(to, way->values, places, count, 4); break;
        case 8: copy_values(to, way->values, places, count, 8); break;
        case 16: copy_values(to, way->values, places, count, 16); break;
        default: copy_values(to, way->values, places, count, size);
        }
    }
    return NULL;
}

// ---- OneHotEncoder ----

typedef struct categories {
    fr_tensor list;
    fr_dictionary index;
} categories;

static fr_status tabulate_one_hot(const fr_node *node, fr_arena *arena, const void **table) {
    categories *made = fr_arena_alloc(arena, 1, sizeof *made);
    FR_NEED(*table = made);
    FR_TRY(FR_ONE_LIST_OF(node, arena, &made->list, "cats_strings", "cats_int64s"));
    FR_CHECK_MODEL(fr_list_length(made->list), "it needs categories, in 'cats_strings' or 'cats_int64s'");
    return fr_keys_index(&made->list, true, arena, &made->index);
}

static fr_status one_hot_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    bool has_strings = ((const categories *)node->table)->list.dtype == FERRULE_STRING;
    return fr_expect_dtype(node, 0, has_strings ? FR_STRINGS : FR_ML_NUMBERS);
}

static fr_status one_hot_shapes(fr_call *call) {
    call->out[0].shape = call->in[0]->shape;
    return fr_shape_append(&call->out[0].shape, fr_list_length(((const categories *)call->node->table)->list));
}

// Floats are truncated to integers. One that no integer stands for is in no category.
static void find_categories(const categories *table, const fr_tensor *x, int64_t first, int64_t count,
                            int32_t *places) {
    if (!fr_dtype_is_float(x->dtype)) {
        fr_keys_find(&table->index, x, first, count, places);
        return;
    }
    double reals[FR_RUN];
    fr_load_reals(x, first, 1, count, reals);
    for (int64_t i = 0; i < count; i++)
        places[i] = fabs(reals[i]) < 0x1p63 ? fr_dictionary_find_int(&table->index, (int64_t)reals[i]) : FR_NO_ENTRY;
}

static fr_status unknown_category(const fr_tensor *x, int64_t index) {
    if (x->dtype != FERRULE_STRING)
        return fr_error(FERRULE_INVALID_ARGUMENT, "%.17g is not one of its categories", fr_get_real(x, index));
    fr_string text = ((const fr_string *)x->data)[index];
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%.*s' is not one of its categories",
                    (int)fr_min((int64_t)text.length, 100), text.bytes ? text.bytes : "");
}

static fr_status one_hot_evaluate(fr_call *call) {
    const categories *table = call->node->table;
    const fr_tensor *x = call->in[0];
    int64_t width = fr_list_length(table->list), total = fr_shape_count(&x->shape);
    bool allows_unknown = ferrule_node_int(call->node, "zeros", 1);
    for (int64_t first = 0; first < total; first += FR_RUN) {
        int64_t count = fr_min(FR_RUN, total - first);
        int32_t places[FR_RUN];
        find_categories(table, x, first, count, places);
        float *rows = memset(fr_element_at(&call->out[0], first * width), 0, (size_t)(count * width) * sizeof *rows);
        for (int64_t i = 0; i < count; i++) {
            if (places[i] != FR_NO_ENTRY)
                rows[i * width + places[i]] = 1;
            else if (!allows_unknown)
                return unknown_category(x, first + i);
        }
    }
    return NULL;
}

static uint32_t mixes_no_axes(const fr_call *call) {
    (void)call;
    return 0;
}

#define MAPPING(tabulator)                                                                        \
    FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .tabulate = (tabulator), .types = mapping_types, \
                     .shapes = fr_shapes_like_input, .evaluate = mapping_evaluate

FR_OPERATOR(ML_LabelEncoder, 1, MAPPING(tabulate_labels),
            FR_ATTRIBUTES({"classes_strings", ATTR_STRINGS, .until = 2}, {"default_int64", ATTR_INT},
                          {"default_string", ATTR_STRING}, {"default_float", ATTR_FLOAT, .since = 2},
                          {"keys_floats", ATTR_FLOATS, .since = 2}, {"keys_int64s", ATTR_INTS, .since = 2},
                          {"keys_strings", ATTR_STRINGS, .since = 2}, {"values_floats", ATTR_FLOATS, .since = 2},
                          {"values_int64s", ATTR_INTS, .since = 2}, {"values_strings", ATTR_STRINGS, .since = 2},
                          {"default_tensor", ATTR_TENSOR, .since = 4}, {"keys_tensor", ATTR_TENSOR, .since = 4},
                          {"values_tensor", ATTR_TENSOR, .since = 4}),
            FR_HISTORY({2, FR_REDEFINED}, {4, FR_REDEFINED}));
FR_OPERATOR(ML_CategoryMapper, 1, MAPPING(tabulate_categories),
            FR_ATTRIBUTES({"cats_int64s", ATTR_INTS}, {"cats_strings", ATTR_STRINGS}, {"default_int64", ATTR_INT},
                          {"default_string", ATTR_STRING}));
FR_OPERATOR(ML_OneHotEncoder, 1, FR_INPUTS(1, 1), .checked_inputs = FR_INPUT(0), .tabulate = tabulate_one_hot,
            .types = one_hot_types, .shapes = one_hot_shapes, .evaluate = one_hot_evaluate, .mixed_axes = mixes_no_axes,
            FR_ATTRIBUTES({"cats_int64s", ATTR_INTS}, {"cats_strings", ATTR_STRINGS}, {"zeros", ATTR_INT}));
