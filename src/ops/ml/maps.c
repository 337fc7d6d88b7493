// The operators that make or read maps: ZipMap, DictVectorizer and CastMap.
#include <inttypes.h>
#include <stdlib.h>

#include "graph/map_rows.h"
#include "ops/builder.h"
#include "ops/ml/attributes.h"
#include "ops/ml/keys.h"
#include "ops/string_order.h"

// ---- Sorting keys ----

typedef struct placed_key {
    fr_string string; // empty for an integer
    int64_t number, place;
} placed_key;

static int compare_keys(const placed_key *a, const placed_key *b) {
    return a->number != b->number ? (a->number > b->number) - (a->number < b->number)
                                  : fr_string_compare(a->string, b->string);
}

static int compare_keys_and_places(const void *first, const void *second) {
    const placed_key *a = first, *b = second;
    int order = compare_keys(a, b);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

// Gives the places of a vector's distinct keys, which are strings or int64, in the keys' order. Of repeats it takes
// the last.
static fr_status sort_keys(const fr_tensor *keys, fr_arena *arena, int64_t **places, int64_t *distinct) {
    int64_t count = fr_list_length(*keys);
    FR_NEED(*places = fr_arena_alloc(arena, (size_t)count, sizeof **places));
    placed_key *sorted = fr_alloc((size_t)count, sizeof *sorted);
    FR_NEED(sorted);
    for (int64_t i = 0; i < count; i++) {
        sorted[i].place = i;
        if (keys->dtype == FERRULE_STRING)
            sorted[i].string = ((const fr_string *)keys->data)[i];
        else
            sorted[i].number = ((const int64_t *)keys->data)[i];
    }
    qsort(sorted, (size_t)count, sizeof *sorted, compare_keys_and_places);
    *distinct = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i + 1 == count || compare_keys(&sorted[i], &sorted[i + 1])) (*places)[(*distinct)++] = sorted[i].place;
    }
    fr_free(sorted);
    return NULL;
}

// ---- ZipMap. Its maps are sorted by key, as ONNX Runtime's are. ----

typedef struct zipper {
    int64_t width; // of the input
    fr_tensor keys;
    int64_t *columns; // the input's column for each key
} zipper;

static fr_status tabulate_zipper(const fr_node *node, fr_arena *arena, const void **table) {
    zipper *made = fr_arena_alloc(arena, 1, sizeof *made);
    FR_NEED(*table = made);
    fr_tensor labels;
    FR_TRY(fr_class_labels(node, "classlabels_int64s", &labels));
    made->width = fr_list_length(labels);
    made->keys = labels;
    FR_TRY(sort_keys(&labels, arena, &made->columns, &made->keys.shape.dims[0]));
    FR_NEED(made->keys.data = fr_arena_alloc(arena, 1, fr_tensor_bytes(&made->keys)));
    for (int64_t i = 0; i < fr_list_length(made->keys); i++)
        memcpy(fr_element_at(&made->keys, i), fr_element_at(&labels, made->columns[i]),
               ferrule_dtype_size(labels.dtype));
    return NULL;
}

static fr_status zip_types(fr_node *node, fr_arena *arena) {
    static const fr_type scores = {FERRULE_TENSOR, FERRULE_FLOAT32};
    fr_type map = {FERRULE_MAP, ((const zipper *)node->table)->keys.dtype, &scores};
    FR_TRY(fr_set_output_container(node, 0, FERRULE_SEQUENCE, &map, arena));
    return fr_expect_dtype(node, 0, FERRULE_BIT(FERRULE_FLOAT32));
}

static fr_status zip(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const zipper *table = node->table;
    const fr_shape *shape = &inputs[0]->tensor.shape;
    FR_CHECK_INPUT((shape->rank == 1 || shape->rank == 2) && shape->dims[shape->rank - 1] == table->width,
                   "its input is %s, but must have a column for each of its %" PRId64 " labels",
                   fr_shape_text(shape).chars, table->width);
    int64_t rows = fr_shape_span(shape, 0, shape->rank - 1), keys = fr_list_length(table->keys);
    const float *scores = inputs[0]->tensor.data;
    float *values;
    FR_TRY(fr_map_rows_create(&table->keys, rows, &values, &outputs[0]));
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0; i < keys; i++) *values++ = scores[row * table->width + table->columns[i]];
    }
    return NULL;
}

// ---- DictVectorizer ----

typedef struct vocabulary {
    fr_tensor words;
    fr_dictionary index;
    bool has_repeats;
} vocabulary;

static fr_status expect_map(const fr_node *node, ferrule_dtype keys, uint64_t values) {
    const fr_type *type = &node->inputs[0]->type;
    FR_CHECK_MODEL(type->kind == FERRULE_MAP && type->dtype == keys && type->item &&
                       type->item->kind == FERRULE_TENSOR && fr_dtype_in(type->item->dtype, values),
                   "input 0 ('%s') is %s, but must be a map from %s to numbers or strings", node->inputs[0]->name,
                   fr_type_text(type).chars, ferrule_dtype_name(keys));
    return NULL;
}

// The types of a map's two tensors are not checked on its way between nodes.
static fr_status check_map(const fr_node *node, const ferrule_value *map) {
    const fr_type *type = &node->inputs[0]->type;
    FR_CHECK_INPUT(map->items[0]->tensor.dtype == type->dtype && map->items[1]->tensor.dtype == type->item->dtype,
                   "its input is not a %s", fr_type_text(type).chars);
    return NULL;
}

// Makes a matrix of one row, of zeros or empty strings.
static fr_status create_row(ferrule_dtype dtype, int64_t width, ferrule_value **row) {
    FR_TRY(fr_value_create(dtype, &(fr_shape){2, {1, width}}, row));
    memset((*row)->tensor.data, 0, fr_tensor_bytes(&(*row)->tensor));
    return NULL;
}

static fr_status tabulate_vocabulary(const fr_node *node, fr_arena *arena, const void **table) {
    vocabulary *made = fr_arena_alloc(arena, 1, sizeof *made);
    FR_NEED(*table = made);
    FR_TRY(FR_ONE_LIST_OF(node, arena, &made->words, "string_vocabulary", "int64_vocabulary"));
    FR_CHECK_MODEL(made->words.dtype, "it needs 'string_vocabulary' or 'int64_vocabulary'");
    FR_TRY(fr_keys_index(&made->words, false, arena, &made->index));
    for (int64_t i = 0; i < fr_list_length(made->words); i++) {
        int32_t place;
        fr_keys_find(&made->index, &made->words, i, 1, &place);
        made->has_repeats |= place != i;
    }
    return NULL;
}

static fr_status vectorizer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(expect_map(node, ((const vocabulary *)node->table)->words.dtype, FR_NUMBERS | FR_STRINGS));
    fr_set_output_dtype(node, 0, node->inputs[0]->type.item->dtype);
    return NULL;
}

static fr_status vectorize(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const vocabulary *table = node->table;
    FR_TRY(check_map(node, inputs[0]));
    const fr_tensor *keys = &inputs[0]->items[0]->tensor, *values = &inputs[0]->items[1]->tensor;
    FR_TRY(create_row(values->dtype, fr_list_length(table->words), &outputs[0]));
    const fr_tensor *row = &outputs[0]->tensor;
    size_t size = ferrule_dtype_size(row->dtype);
    int32_t place;
    for (int64_t i = 0; i < fr_list_length(*keys); i++) {
        fr_keys_find(&table->index, keys, i, 1, &place);
        if (place != FR_NO_ENTRY) fr_copy_element(fr_element_at(row, place), fr_element_at(values, i), size);
    }
    for (int64_t i = 0; table->has_repeats && i < fr_list_length(table->words); i++) {
        fr_keys_find(&table->index, &table->words, i, 1, &place);
        if (place != i) fr_copy_element(fr_element_at(row, i), fr_element_at(row, place), size);
    }
    return fr_value_own_strings(outputs[0]);
}

// ---- CastMap ----

static fr_status is_sparse(const fr_node *node, int *choice) {
    return FR_CHOICE(node, "map_form", choice, "DENSE", "SPARSE");
}

static fr_status cast_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    int to, sparse;
    FR_TRY(FR_CHOICE(node, "cast_to", &to, "TO_FLOAT", "TO_STRING", "TO_INT64"));
    FR_TRY(is_sparse(node, &sparse));
    FR_CHECK_MODEL(!sparse || ferrule_node_int(node, "max_map", 1) > 0, "attribute 'max_map' must be positive");
    fr_set_output_dtype(node, 0, (ferrule_dtype[]){FERRULE_FLOAT32, FERRULE_STRING, FERRULE_INT64}[to]);
    return expect_map(node, FERRULE_INT64, FERRULE_BIT(FERRULE_FLOAT32) | FR_STRINGS);
}

// A dense row has the values in the order of their keys. In a sparse one a key is a position, and the rest is zeros.
static fr_status lay_out(const fr_node *node, const ferrule_value *map, fr_arena *scratch, ferrule_value **row) {
    const fr_tensor *keys = &map->items[0]->tensor, *values = &map->items[1]->tensor;
    int64_t *places, count;
    int sparse;
    FR_TRY(is_sparse(node, &sparse));
    FR_TRY(sort_keys(keys, scratch, &places, &count));
    int64_t width = sparse ? ferrule_node_int(node, "max_map", 1) : count;
    FR_TRY(create_row(values->dtype, width, row));
    const fr_tensor *elements = &(*row)->tensor;
    if (values->dtype == FERRULE_STRING) fr_fill(elements, &(fr_string){"0", 1});
    for (int64_t i = 0; i < count; i++) {
        int64_t position = sparse ? fr_get_int(keys, places[i]) : i;
        FR_CHECK_INPUT(position >= 0, "the key %" PRId64 " is negative, so it is no position", position);
        if (position < width)
            memcpy(fr_element_at(elements, position), fr_element_at(values, places[i]),
                   ferrule_dtype_size(values->dtype));
    }
    return NULL;
}

// Converts as the operator Cast does.
static fr_status cast_row(ferrule_value *row, ferrule_dtype dtype, ferrule_value **result) {
    fr_builder builder = {.graph = fr_graph_create("cast", FR_BASE_OPSET)};
    fr_edge *input = fr_builder_need(&builder, builder.graph ? fr_graph_add_edge(builder.graph, "values") : NULL);
    if (input) input->type.dtype = row->tensor.dtype;
    fr_with_int(&builder, "to", dtype);
    const fr_edge *output = input ? FR_EMIT(&builder, OP_Cast, input) : NULL;
    fr_status status = output ? fr_node_evaluate(output->producer, &row, result) : builder.status;
    fr_graph_free(builder.graph);
    return status;
}

static fr_status cast_map(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    FR_TRY(check_map(node, inputs[0]));
    fr_arena scratch = {0};
    ferrule_value *row = NULL;
    fr_status status = lay_out(node, inputs[0], &scratch, &row);
    if (!status) status = cast_row(row, node->outputs[0]->type.dtype, &outputs[0]);
    ferrule_value_release(row);
    fr_arena_free(&scratch);
    return status;
}

FR_OPERATOR(ML_ZipMap, 1, FR_INPUTS(1, 1), .tabulate = tabulate_zipper, .types = zip_types, .evaluate_values = zip,
            FR_ATTRIBUTES({"classlabels_int64s", ATTR_INTS}, {"classlabels_strings", ATTR_STRINGS}));
FR_OPERATOR(ML_DictVectorizer, 1, FR_INPUTS(1, 1), .tabulate = tabulate_vocabulary, .types = vectorizer_types,
            .evaluate_values = vectorize,
            FR_ATTRIBUTES({"int64_vocabulary", ATTR_INTS}, {"string_vocabulary", ATTR_STRINGS}));
FR_OPERATOR(ML_CastMap, 1, FR_INPUTS(1, 1), .types = cast_types, .evaluate_values = cast_map,
            FR_ATTRIBUTES({"cast_to", ATTR_STRING}, {"map_form", ATTR_STRING}, {"max_map", ATTR_INT}));
