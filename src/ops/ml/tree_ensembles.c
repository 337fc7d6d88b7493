// The three tree ensembles. Each reads its trees into a forest at load, and expands to ferrule.Forest.
#include <inttypes.h>

#include "ops/ml/scores.h"
#include "ops/ml/tree_attributes.h"

// How a classifier's votes decide between its classes.
typedef enum decision {
    BY_HIGHEST_SCORE,
    // There are two classes, and all votes name the first. Converters mean by this one score, that of the second.
    BY_ONLY_SCORE,
    // There are two classes, and all votes name the second. The first scores 0, which decides nothing.
    BY_SECOND_SCORE,
} decision;

typedef struct ensemble {
    fr_forest forest;
    decision decision;
    bool is_probability; // no vote is negative, and no logistic function follows
} ensemble;

static fr_status start_ensemble(int64_t targets, fr_arena *arena, ensemble **made, const void **table) {
    FR_CHECK_MODEL(targets > 0, "attribute 'n_targets' must be positive");
    FR_CHECK_SUPPORT(targets <= FR_FOREST_LIMIT, "it has over %d targets", FR_FOREST_LIMIT);
    FR_NEED(*table = *made = fr_arena_alloc(arena, 1, sizeof **made));
    (*made)->forest = (fr_forest){.target_count = targets, .aggregate = FR_AGGREGATE_SUM};
    return NULL;
}

// Scores are float32. But skl2onnx declares those of a float64 model as float64, and then they stay so.
static ferrule_dtype scores_dtype(const fr_node *node, int output) {
    const fr_edge *scores = fr_node_output(node, output);
    bool is_double = scores && scores->type.dtype == FERRULE_FLOAT64 && fr_input_dtype(node, 0) == FERRULE_FLOAT64;
    return is_double ? FERRULE_FLOAT64 : FERRULE_FLOAT32;
}

static fr_status expand_scores(fr_builder *b, fr_node *node, fr_transform transform, ferrule_dtype dtype) {
    const fr_forest *forest = &((const ensemble *)node->table)->forest;
    const fr_node *trees = fr_emit_forest(b, node->inputs[0], forest);
    if (!trees) return NULL;
    fr_edge *scores = fr_emit_transform(b, trees->outputs[0], forest->target_count, transform);
    fr_emit_result(b, node, 0, fr_emit_cast(b, scores, dtype));
    return NULL;
}

// ---- TreeEnsemble ----

static fr_status tabulate_ensemble(const fr_node *node, fr_arena *arena, const void **table) {
    int64_t aggregate = ferrule_node_int(node, "aggregate_function", FR_AGGREGATE_SUM);
    int64_t transform = ferrule_node_int(node, "post_transform", FR_TRANSFORM_NONE);
    FR_CHECK_SUPPORT(aggregate >= 0 && aggregate <= FR_AGGREGATE_MAX,
                     "attribute 'aggregate_function' has the unknown value %" PRId64, aggregate);
    FR_CHECK_SUPPORT(transform >= 0 && transform <= FR_TRANSFORM_PROBIT,
                     "attribute 'post_transform' has the unknown value %" PRId64, transform);
    ensemble *made;
    FR_TRY(start_ensemble(ferrule_node_int(node, "n_targets", 1), arena, &made, table));
    made->forest.aggregate = (fr_aggregate)aggregate;
    FR_TRY(fr_read_trees_by_position(node, arena, &made->forest));
    return fr_forest_finish(&made->forest, arena);
}

static fr_status expand_ensemble(fr_builder *b, fr_node *node) {
    fr_transform transform = (fr_transform)ferrule_node_int(node, "post_transform", FR_TRANSFORM_NONE);
    return expand_scores(b, node, transform, fr_input_dtype(node, 0));
}

// ---- TreeEnsembleRegressor ----

static fr_status tabulate_regressor(const fr_node *node, fr_arena *arena, const void **table) {
    static const fr_vote_names names = {"target_treeids", "target_nodeids", "target_ids", "target_weights",
                                        "target_weights_as_tensor"};
    static const fr_aggregate aggregates[] = {FR_AGGREGATE_SUM, FR_AGGREGATE_AVERAGE, FR_AGGREGATE_MIN,
                                              FR_AGGREGATE_MAX};
    int aggregate;
    ensemble *made;
    FR_TRY(FR_CHOICE(node, "aggregate_function", &aggregate, "SUM", "AVERAGE", "MIN", "MAX"));
    FR_TRY(start_ensemble(ferrule_node_int(node, "n_targets", 1), arena, &made, table));
    fr_forest *forest = &made->forest;
    forest->aggregate = aggregates[aggregate];
    FR_TRY(fr_read_trees_by_id(node, &names, arena, forest));
    FR_CHECK_MODEL(!forest->base_count || forest->base_count == forest->target_count,
                   "it has %" PRId64 " base values for %" PRId64 " targets", forest->base_count, forest->target_count);
    return fr_forest_finish(forest, arena);
}

static fr_status regressor_types(fr_node *node, fr_arena *arena) {
    ferrule_dtype dtype = scores_dtype(node, 0);
    FR_TRY(fr_types_regressor(node, arena));
    fr_set_output_dtype(node, 0, dtype);
    return NULL;
}

static fr_status expand_regressor(fr_builder *b, fr_node *node) {
    fr_transform transform;
    FR_TRY(fr_transform_of(node, &transform));
    return expand_scores(b, node, transform, scores_dtype(node, 0));
}

// ---- TreeEnsembleClassifier ----

static void choose_decision(ensemble *made, fr_transform transform) {
    fr_forest *forest = &made->forest;
    if (forest->target_count != 2) return;
    bool has_votes[2] = {false, false};
    made->is_probability = transform != FR_TRANSFORM_LOGISTIC;
    for (int64_t i = 0; i < forest->vote_count; i++) {
        has_votes[forest->votes[i].target] = true;
        if (forest->votes[i].weight < 0) made->is_probability = false;
    }
    if (!has_votes[1] && forest->base_count < 2) {
        made->decision = BY_ONLY_SCORE;
        forest->target_count = 1;
    } else if (!has_votes[0] && !forest->base_count) {
        made->decision = BY_SECOND_SCORE;
    }
}

static fr_status tabulate_classifier(const fr_node *node, fr_arena *arena, const void **table) {
    static const fr_vote_names names = {"class_treeids", "class_nodeids", "class_ids", "class_weights",
                                        "class_weights_as_tensor"};
    fr_tensor labels;
    fr_transform transform;
    ensemble *made;
    FR_TRY(fr_class_labels(node, "classlabels_int64s", &labels));
    FR_TRY(fr_transform_of(node, &transform));
    FR_TRY(start_ensemble(fr_list_length(labels), arena, &made, table));
    fr_forest *forest = &made->forest;
    FR_TRY(fr_read_trees_by_id(node, &names, arena, forest));
    FR_CHECK_MODEL(forest->base_count <= forest->target_count, "it has %" PRId64 " base values for %" PRId64 " classes",
                   forest->base_count, forest->target_count);
    choose_decision(made, transform);
    return fr_forest_finish(forest, arena);
}

static fr_status classifier_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype dtype = scores_dtype(node, 1);
    FR_TRY(fr_types_classifier(node, "classlabels_int64s"));
    fr_set_output_dtype(node, 1, dtype);
    return NULL;
}

static fr_status expand_classifier(fr_builder *b, fr_node *node) {
    const ensemble *table = node->table;
    fr_tensor labels;
    fr_transform transform;
    FR_TRY(fr_class_labels(node, "classlabels_int64s", &labels));
    FR_TRY(fr_transform_of(node, &transform));
    const fr_node *trees = fr_emit_forest(b, node->inputs[0], &table->forest);
    if (!trees) return NULL;
    fr_edge *scores = trees->outputs[0], *classes = trees->outputs[1];
    if (table->decision != BY_HIGHEST_SCORE) {
        fr_edge *score = table->decision == BY_ONLY_SCORE ? scores : fr_emit_pick(b, scores, 1, 1);
        classes = fr_emit_exceeds(b, score, table->is_probability ? 0.5 : 0);
    }
    fr_emit_result(b, node, 0, fr_emit_labels(b, classes, labels));
    scores = table->decision == BY_ONLY_SCORE ? fr_emit_two_scores(b, scores, table->is_probability, transform)
                                              : fr_emit_transform(b, scores, table->forest.target_count, transform);
    fr_emit_result(b, node, 1, fr_emit_cast(b, scores, scores_dtype(node, 1)));
    return NULL;
}

// Hit rates are hints for laying trees out, and change no result.
// clang-format off
#define BRANCH_ATTRIBUTES                                                                                    \
    {"nodes_falsenodeids", ATTR_INTS}, {"nodes_featureids", ATTR_INTS},                                      \
    {"nodes_missing_value_tracks_true", ATTR_INTS}, {"nodes_truenodeids", ATTR_INTS}
#define OLDER_ATTRIBUTES                                                                                     \
    BRANCH_ATTRIBUTES, {"base_values", ATTR_FLOATS}, {"nodes_hitrates", ATTR_FLOATS},                        \
    {"nodes_modes", ATTR_STRINGS}, {"nodes_nodeids", ATTR_INTS}, {"nodes_treeids", ATTR_INTS},               \
    {"nodes_values", ATTR_FLOATS}, {"post_transform", ATTR_STRING},                                          \
    {"base_values_as_tensor", ATTR_TENSOR, .since = 3}, {"nodes_hitrates_as_tensor", ATTR_TENSOR, .since = 3}, \
    {"nodes_values_as_tensor", ATTR_TENSOR, .since = 3}
// clang-format on

FR_OPERATOR(ML_TreeEnsemble, 5, FR_INPUTS(1, 1), .flags = FR_OP_HEAVY, .tabulate = tabulate_ensemble,
            .types = fr_types_all_floats, .expand = expand_ensemble,
            FR_ATTRIBUTES(BRANCH_ATTRIBUTES, {"aggregate_function", ATTR_INT}, {"leaf_targetids", ATTR_INTS},
                          {"leaf_weights", ATTR_TENSOR}, {"membership_values", ATTR_TENSOR}, {"n_targets", ATTR_INT},
                          {"nodes_falseleafs", ATTR_INTS}, {"nodes_hitrates", ATTR_TENSOR},
                          {"nodes_modes", ATTR_TENSOR}, {"nodes_splits", ATTR_TENSOR}, {"nodes_trueleafs", ATTR_INTS},
                          {"post_transform", ATTR_INT}, {"tree_roots", ATTR_INTS}));
FR_OPERATOR(ML_TreeEnsembleRegressor, 1, FR_INPUTS(1, 1), .flags = FR_OP_HEAVY, .tabulate = tabulate_regressor,
            .types = regressor_types, .expand = expand_regressor,
            FR_ATTRIBUTES(OLDER_ATTRIBUTES, {"aggregate_function", ATTR_STRING}, {"n_targets", ATTR_INT},
                          {"target_ids", ATTR_INTS}, {"target_nodeids", ATTR_INTS}, {"target_treeids", ATTR_INTS},
                          {"target_weights", ATTR_FLOATS}, {"target_weights_as_tensor", ATTR_TENSOR, .since = 3}));
FR_OPERATOR(ML_TreeEnsembleClassifier, 1, FR_INPUTS(1, 1), .max_outputs = 2, .flags = FR_OP_HEAVY,
            .tabulate = tabulate_classifier, .types = classifier_types, .expand = expand_classifier,
            FR_ATTRIBUTES(OLDER_ATTRIBUTES, {"class_ids", ATTR_INTS}, {"class_nodeids", ATTR_INTS},
                          {"class_treeids", ATTR_INTS}, {"class_weights", ATTR_FLOATS},
                          {"classlabels_int64s", ATTR_INTS}, {"classlabels_strings", ATTR_STRINGS},
                          {"class_weights_as_tensor", ATTR_TENSOR, .since = 3}));
