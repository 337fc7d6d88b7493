#include "ops/ml/scores.h"

fr_status fr_transform_of(const fr_node *node, fr_transform *transform) {
    int choice = 0;
    fr_status status =
        FR_CHOICE(node, "post_transform", &choice, "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT");
    *transform = (fr_transform)choice;
    return status;
}

fr_status fr_types_regressor(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_transform_of(node, &(fr_transform){0}));
    fr_set_output_dtype(node, 0, FERRULE_FLOAT32);
    return fr_expect_dtype(node, 0, FR_ML_NUMBERS);
}

fr_status fr_types_classifier(fr_node *node, const char *int_labels_name) {
    fr_tensor labels;
    FR_TRY(fr_class_labels(node, int_labels_name, &labels));
    FR_TRY(fr_transform_of(node, &(fr_transform){0}));
    fr_set_output_dtype(node, 0, labels.dtype);
    fr_set_output_dtype(node, 1, FERRULE_FLOAT32);
    return fr_expect_dtype(node, 0, FR_ML_NUMBERS);
}

fr_edge *fr_emit_samples(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    x = fr_emit_cast(b, x, dtype);
    fr_with_int(b, "axis", -1);
    return FR_EMIT(b, OP_Flatten, x);
}

fr_edge *fr_emit_matrix(fr_builder *b, fr_tensor list, int64_t rows) {
    list.shape = (fr_shape){2, {rows, fr_list_length(list) / rows}};
    return fr_emit_constant(b, &list);
}

fr_edge *fr_emit_linear(fr_builder *b, fr_edge *x, fr_edge *weights, fr_edge *bias) {
    fr_with_int(b, "transB", 1);
    return fr_emit_edge(b, OP_Gemm, (fr_edge *[]){x, weights, bias}, bias ? 3 : 2);
}

// ---- Transforms ----

static fr_edge *number_like(fr_builder *b, const fr_edge *like, double value) {
    return like ? fr_emit_scalar(b, like->type.dtype, value) : NULL;
}

// A softmax in which scores of zero take no part, and stay zero.
static fr_edge *softmax_zero(fr_builder *b, fr_edge *scores) {
    fr_edge *highest = FR_EMIT(b, OP_ReduceMax, scores, FR_INTS(b, 1));
    fr_edge *counts = FR_EMIT(b, OP_Greater, FR_EMIT(b, OP_Abs, scores), number_like(b, scores, 1e-7));
    fr_edge *powers = FR_EMIT(b, OP_Exp, FR_EMIT(b, OP_Sub, scores, highest));
    powers = FR_EMIT(b, OP_Where, counts, powers, number_like(b, scores, 0));
    return FR_EMIT(b, OP_Div, powers, FR_EMIT(b, OP_ReduceSum, powers, FR_INTS(b, 1)));
}

// sqrt(2) erfinv(2p - 1), by Winitzki's approximation. ONNX's reference and ONNX Runtime both use it, so the exact
// function would differ from them in the third digit.
static fr_edge *probit(fr_builder *b, fr_edge *p) {
    const double a = 0.147, pi = 3.14159;
    fr_edge *one = number_like(b, p, 1), *two = number_like(b, p, 2);
    fr_edge *x = FR_EMIT(b, OP_Sub, FR_EMIT(b, OP_Mul, p, two), one);
    fr_edge *below = FR_EMIT(b, OP_Sub, one, x), *above = FR_EMIT(b, OP_Add, one, x);
    fr_edge *log = FR_EMIT(b, OP_Log, FR_EMIT(b, OP_Mul, below, above));
    fr_edge *v = FR_EMIT(b, OP_Div, log, two);
    v = FR_EMIT(b, OP_Add, v, number_like(b, p, 2 / (pi * a)));
    fr_edge *square = FR_EMIT(b, OP_Mul, v, v), *scaled = FR_EMIT(b, OP_Div, log, number_like(b, p, a));
    fr_edge *root = FR_EMIT(b, OP_Sqrt, FR_EMIT(b, OP_Sub, square, scaled));
    fr_edge *size = FR_EMIT(b, OP_Sqrt, FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Sub, root, v), two));
    return FR_EMIT(b, OP_Mul, size, FR_EMIT(b, OP_Sign, x));
}

fr_edge *fr_emit_transform(fr_builder *b, fr_edge *scores, int64_t columns, fr_transform transform) {
    if (transform == FR_TRANSFORM_PROBIT) return probit(b, scores);
    if (transform == FR_TRANSFORM_NONE || columns == 1) return scores;
    if (transform == FR_TRANSFORM_SOFTMAX_ZERO) return softmax_zero(b, scores);
    return FR_EMIT(b, transform == FR_TRANSFORM_SOFTMAX ? OP_Softmax : OP_Sigmoid, scores);
}

fr_edge *fr_emit_two_scores(fr_builder *b, fr_edge *score, bool is_probability, fr_transform transform) {
    bool is_logistic = transform == FR_TRANSFORM_LOGISTIC;
    fr_edge *other = is_probability && !is_logistic ? FR_EMIT(b, OP_Sub, number_like(b, score, 1), score)
                                                    : FR_EMIT(b, OP_Neg, score);
    fr_edge *both = FR_CONCAT(b, 1, other, score);
    return fr_emit_transform(b, both, is_logistic ? 2 : 1, transform);
}

// ---- Labels ----

fr_edge *fr_emit_best(fr_builder *b, fr_edge *scores) {
    fr_with_int(b, "axis", 1);
    fr_with_int(b, "keepdims", 0);
    return FR_EMIT(b, OP_ArgMax, scores);
}

fr_edge *fr_emit_exceeds(fr_builder *b, fr_edge *score, double bar) {
    fr_edge *classes = fr_emit_cast(b, FR_EMIT(b, OP_Greater, score, number_like(b, score, bar)), FERRULE_INT64);
    return FR_EMIT(b, OP_Reshape, classes, FR_INTS(b, -1));
}

fr_edge *fr_emit_labels(fr_builder *b, fr_edge *classes, fr_tensor labels) {
    bool are_class_numbers = labels.dtype == FERRULE_INT64;
    for (int64_t i = 0; are_class_numbers && i < fr_list_length(labels); i++)
        are_class_numbers = ((const int64_t *)labels.data)[i] == i;
    return are_class_numbers ? classes : FR_EMIT(b, OP_Gather, fr_emit_constant(b, &labels), classes);
}
