// Operators that scale, fill in, pick and join features. All expand to ONNX's own operators. Features lie along the
// last axis.
#include <inttypes.h>
#include <math.h>

#include "ops/ml/attributes.h"
#include "ops/nn/emit.h"

static fr_status types_to_float(fr_node *node) {
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    return fr_expect_dtype(node, 0, FR_ML_NUMBERS);
}

// A list with a number for each feature, or one for all, as a constant of `dtype`.
static fr_edge *emit_parameter(fr_builder *b, fr_tensor list, ferrule_dtype dtype) {
    if (fr_list_length(list) == 1) list.shape.rank = 0;
    return fr_emit_cast(b, fr_emit_constant(b, &list), dtype);
}

// Makes the node's result from `y`. An input of one feature would broadcast against a longer list, so the result is
// reshaped to the input's shape, which then fails.
static void emit_result_in_shape(fr_builder *b, fr_node *node, fr_edge *y, int64_t list_length) {
    if (list_length > 1) y = fr_emit_reshape(b, y, FR_EMIT(b, OP_Shape, node->inputs[0]));
    fr_emit_result(b, node, 0, y);
}

// A vector becomes a matrix of one row, and a higher rank stays.
static fr_edge *emit_at_least_matrix(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Expand, x, FR_INTS(b, 1, 1));
}

// ---- Scaler ----

static fr_status scaler_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    int64_t offsets = fr_list_length(fr_list_attribute(node, "offset"));
    int64_t scales = fr_list_length(fr_list_attribute(node, "scale"));
    FR_CHECK_MODEL(offsets == scales || offsets <= 1 || scales <= 1,
                   "it has %" PRId64 " offsets but %" PRId64 " scales", offsets, scales);
    return types_to_float(node);
}

static fr_status expand_scaler(fr_builder *b, fr_node *node) {
    fr_tensor offset = fr_list_attribute(node, "offset"), scale = fr_list_attribute(node, "scale");
    ferrule_dtype dtype = fr_working_dtype(fr_input_dtype(node, 0));
    fr_edge *y = fr_emit_cast(b, node->inputs[0], dtype);
    if (fr_list_length(offset)) y = FR_EMIT(b, OP_Sub, y, emit_parameter(b, offset, dtype));
    if (fr_list_length(scale)) y = FR_EMIT(b, OP_Mul, y, emit_parameter(b, scale, dtype));
    emit_result_in_shape(b, node, fr_emit_cast(b, y, FERRULE_FLOAT32),
                         fr_max(fr_list_length(offset), fr_list_length(scale)));
    return NULL;
}

// ---- Normalizer ----

static fr_status reduction_of(const fr_node *node, fr_opcode *reduction) {
    int norm;
    FR_TRY(FR_CHOICE(node, "norm", &norm, "MAX", "L1", "L2"));
    *reduction = (fr_opcode[]){OP_ReduceMax, OP_ReduceL1, OP_ReduceL2}[norm];
    return NULL;
}

static fr_status normalizer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(reduction_of(node, &(fr_opcode){0}));
    return types_to_float(node);
}

// A row whose norm is zero stays as it is. MAX is the highest element, and not the largest magnitude.
static fr_status expand_normalizer(fr_builder *b, fr_node *node) {
    fr_opcode reduction;
    FR_TRY(reduction_of(node, &reduction));
    fr_edge *x = fr_emit_cast(b, node->inputs[0], FERRULE_FLOAT32);
    fr_edge *norm = FR_EMIT(b, reduction, x, FR_INTS(b, -1));
    fr_edge *is_zero = FR_EMIT(b, OP_Equal, norm, fr_emit_scalar(b, FERRULE_FLOAT32, 0));
    norm = FR_EMIT(b, OP_Where, is_zero, fr_emit_scalar(b, FERRULE_FLOAT32, 1), norm);
    fr_emit_result(b, node, 0, FR_EMIT(b, OP_Div, x, norm));
    return NULL;
}

// ---- Imputer and Binarizer ----

static fr_status types_kept(fr_node *node, fr_arena *arena) {
    (void)arena;
    return fr_types_alike(node, FR_ML_NUMBERS);
}

static const char *imputed_name(const fr_node *node) {
    return fr_dtype_is_float(fr_input_dtype(node, 0)) ? "imputed_value_floats" : "imputed_value_int64s";
}

static fr_status imputer_types(fr_node *node, fr_arena *arena) {
    FR_TRY(types_kept(node, arena));
    FR_CHECK_MODEL(fr_list_length(fr_list_attribute(node, imputed_name(node))), "for %s input it needs '%s'",
                   ferrule_dtype_name(fr_input_dtype(node, 0)), imputed_name(node));
    return NULL;
}

static fr_edge *emit_is_missing(fr_builder *b, const fr_node *node) {
    fr_edge *x = node->inputs[0];
    if (!fr_dtype_is_float(x->type.dtype)) {
        int64_t replaced = ferrule_node_int(node, "replaced_value_int64", 0);
        x = fr_emit_cast(b, x, FERRULE_INT64);
        return FR_EMIT(b, OP_Equal, x, fr_emit_constant(b, &(fr_tensor){FERRULE_INT64, .data = &replaced}));
    }
    float replaced = ferrule_node_float(node, "replaced_value_float", 0);
    if (isnan(replaced)) return FR_EMIT(b, OP_IsNaN, x);
    return FR_EMIT(b, OP_Equal, x, fr_emit_scalar(b, x->type.dtype, replaced));
}

static fr_status expand_imputer(fr_builder *b, fr_node *node) {
    fr_tensor imputed = fr_list_attribute(node, imputed_name(node));
    fr_edge *x = node->inputs[0], *is_missing = emit_is_missing(b, node);
    fr_edge *y = FR_EMIT(b, OP_Where, is_missing, emit_parameter(b, imputed, x->type.dtype), x);
    emit_result_in_shape(b, node, y, fr_list_length(imputed));
    return NULL;
}

static fr_status expand_binarizer(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, 0), compared = fr_dtype_is_float(dtype) ? dtype : FERRULE_FLOAT64;
    fr_edge *x = fr_emit_cast(b, node->inputs[0], compared);
    fr_edge *threshold = fr_emit_scalar(b, compared, ferrule_node_float(node, "threshold", 0));
    fr_emit_result(b, node, 0, fr_emit_cast(b, FR_EMIT(b, OP_Greater, x, threshold), dtype));
    return NULL;
}

// ---- ArrayFeatureExtractor and FeatureVectorizer ----

static fr_status expand_extractor(fr_builder *b, fr_node *node) {
    fr_edge *indices = FR_EMIT(b, OP_Reshape, node->inputs[1], FR_INTS(b, -1));
    fr_with_int(b, "axis", -1);
    fr_emit_result(b, node, 0, emit_at_least_matrix(b, FR_EMIT(b, OP_Gather, node->inputs[0], indices)));
    return NULL;
}

static fr_status vectorizer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_tensor widths = fr_list_attribute(node, "inputdimensions");
    FR_TRY(fr_expect_length(widths, "inputdimensions", node->input_count));
    for (int i = 0; i < node->input_count; i++) {
        int64_t width = ((const int64_t *)widths.data)[i];
        FR_CHECK_MODEL(width >= 0 && width <= FR_MAX_ELEMENTS, "an input cannot have %" PRId64 " features", width);
        FR_TRY(fr_expect_dtype(node, i, FR_ML_NUMBERS));
    }
    return types_to_float(node);
}

// Each input is cut to its declared width, or padded to it with zeros.
static fr_status expand_vectorizer(fr_builder *b, fr_node *node) {
    const int64_t *widths = fr_list_attribute(node, "inputdimensions").data;
    fr_edge **parts = fr_arena_alloc(&b->graph->arena, (size_t)node->input_count, sizeof *parts);
    FR_NEED(parts);
    for (int i = 0; i < node->input_count; i++) {
        fr_edge *x = FR_EMIT(b, OP_Flatten, emit_at_least_matrix(b, fr_emit_cast(b, node->inputs[i], FERRULE_FLOAT32)));
        fr_edge *width = FR_INTS(b, widths[i]);
        x = fr_emit_slice(b, x, 1, FR_INTS(b, 0), width);
        parts[i] = fr_emit_pad_to(b, x, width, fr_emit_scalar(b, FERRULE_FLOAT32, 0));
    }
    fr_emit_result(b, node, 0, fr_emit_concat(b, 1, parts, node->input_count));
    return NULL;
}

FR_OPERATOR(ML_Scaler, 1, FR_INPUTS(1, 1), .types = scaler_types, .expand = expand_scaler,
            FR_ATTRIBUTES({"offset", ATTR_FLOATS}, {"scale", ATTR_FLOATS}));
FR_OPERATOR(ML_Normalizer, 1, FR_INPUTS(1, 1), .types = normalizer_types, .expand = expand_normalizer,
            FR_ATTRIBUTES({"norm", ATTR_STRING}));
FR_OPERATOR(ML_Imputer, 1, FR_INPUTS(1, 1), .types = imputer_types, .expand = expand_imputer,
            FR_ATTRIBUTES({"imputed_value_floats", ATTR_FLOATS}, {"imputed_value_int64s", ATTR_INTS},
                          {"replaced_value_float", ATTR_FLOAT}, {"replaced_value_int64", ATTR_INT}));
FR_OPERATOR(ML_Binarizer, 1, FR_INPUTS(1, 1), .types = types_kept, .expand = expand_binarizer,
            FR_ATTRIBUTES({"threshold", ATTR_FLOAT}));
FR_OPERATOR(ML_ArrayFeatureExtractor, 1, FR_INPUTS(2, 2), .types = fr_types_data_and_indices,
            .expand = expand_extractor);
FR_OPERATOR(ML_FeatureVectorizer, 1, FR_INPUTS(1, FR_ANY_COUNT), .types = vectorizer_types, .expand = expand_vectorizer,
            FR_ATTRIBUTES({"inputdimensions", ATTR_INTS}));
