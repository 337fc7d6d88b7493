// Linear models, which expand to Gemm.
#include <inttypes.h>

#include "ops/ml/scores.h"

// A classifier has a score for each label, or a single one for two labels.
static int64_t score_count(const fr_node *node, int64_t labels) {
    return labels == 2 && fr_list_length(fr_list_attribute(node, "intercepts")) == 1 ? 1 : labels;
}

static fr_status check_parameters(const fr_node *node, int64_t scores) {
    fr_tensor intercepts = fr_list_attribute(node, "intercepts");
    int64_t coefficients = fr_list_length(fr_list_attribute(node, "coefficients"));
    FR_CHECK_MODEL(scores > 0 && coefficients > 0 && coefficients % scores == 0,
                   "its %" PRId64 " coefficients do not make %" PRId64 " rows", coefficients, scores);
    return fr_list_length(intercepts) ? fr_expect_length(intercepts, "intercepts", scores) : NULL;
}

static fr_edge *emit_scores(fr_builder *b, const fr_node *node, int64_t scores) {
    fr_tensor intercepts = fr_list_attribute(node, "intercepts");
    fr_edge *x = fr_emit_samples(b, node->inputs[0], FERRULE_FLOAT32);
    fr_edge *weights = fr_emit_matrix(b, fr_list_attribute(node, "coefficients"), scores);
    return fr_emit_linear(b, x, weights, fr_list_length(intercepts) ? fr_emit_constant(b, &intercepts) : NULL);
}

static fr_status regressor_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_types_regressor(node, arena));
    return check_parameters(node, ferrule_node_int(node, "targets", 1));
}

static fr_status expand_regressor(fr_builder *b, fr_node *node) {
    int64_t targets = ferrule_node_int(node, "targets", 1);
    fr_transform transform;
    FR_TRY(fr_transform_of(node, &transform));
    fr_emit_result(b, node, 0, fr_emit_transform(b, emit_scores(b, node, targets), targets, transform));
    return NULL;
}

static fr_status classifier_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_tensor labels;
    FR_TRY(fr_types_classifier(node, "classlabels_ints"));
    FR_TRY(fr_class_labels(node, "classlabels_ints", &labels));
    return check_parameters(node, score_count(node, fr_list_length(labels)));
}

// 'multi_class' says how the model was trained, and changes no result.
static fr_status expand_classifier(fr_builder *b, fr_node *node) {
    fr_tensor labels;
    fr_transform transform;
    FR_TRY(fr_class_labels(node, "classlabels_ints", &labels));
    FR_TRY(fr_transform_of(node, &transform));
    int64_t count = score_count(node, fr_list_length(labels));
    bool is_shared = count < fr_list_length(labels);
    fr_edge *scores = emit_scores(b, node, count);
    fr_edge *classes = is_shared ? fr_emit_exceeds(b, scores, 0) : fr_emit_best(b, scores);
    fr_emit_result(b, node, 0, fr_emit_labels(b, classes, labels));
    scores =
        is_shared ? fr_emit_two_scores(b, scores, true, transform) : fr_emit_transform(b, scores, count, transform);
    fr_emit_result(b, node, 1, scores);
    return NULL;
}

FR_OPERATOR(ML_LinearRegressor, 1, FR_INPUTS(1, 1), .types = regressor_types, .expand = expand_regressor,
            FR_ATTRIBUTES({"coefficients", ATTR_FLOATS}, {"intercepts", ATTR_FLOATS}, {"post_transform", ATTR_STRING},
                          {"targets", ATTR_INT}));
FR_OPERATOR(ML_LinearClassifier, 1, FR_INPUTS(1, 1), .max_outputs = 2, .types = classifier_types,
            .expand = expand_classifier,
            FR_ATTRIBUTES({"classlabels_ints", ATTR_INTS}, {"classlabels_strings", ATTR_STRINGS},
                          {"coefficients", ATTR_FLOATS}, {"intercepts", ATTR_FLOATS}, {"multi_class", ATTR_INT},
                          {"post_transform", ATTR_STRING}));
