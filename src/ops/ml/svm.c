// Support vector machines, in libsvm's form. They expand to products, or to distances for the RBF kernel.
//
// A classifier decides between each pair of classes i < j, in the order (0, 1), (0, 2) ... (1, 2) ... Its support
// vectors come class by class. Each has a coefficient against every other class, so 'coefficients' is a matrix with a
// column for each vector and one row fewer than there are classes.
#include <inttypes.h>

#include "ops/ml/scores.h"

// More classes would make over a hundred million pairs.
#define MAX_CLASSES 16384

enum { LINEAR, POLY, RBF, SIGMOID };

typedef struct machine {
    int kernel;
    float gamma, offset, degree;
    int64_t vector_count; // 0 for a model that is only a row of coefficients for each score
    fr_tensor vectors, coefficients, rho;
    fr_transform transform;
    // The rest is a classifier's.
    fr_tensor labels, per_class, prob_a, prob_b;
    int64_t classes, pairs;
} machine;

static fr_status read_machine(const fr_node *node, int64_t vector_count, machine *svm) {
    fr_tensor parameters = fr_list_attribute(node, "kernel_params");
    FR_TRY(FR_CHOICE(node, "kernel_type", &svm->kernel, "LINEAR", "POLY", "RBF", "SIGMOID"));
    FR_TRY(fr_transform_of(node, &svm->transform));
    if (fr_list_length(parameters)) {
        FR_TRY(fr_expect_length(parameters, "kernel_params", 3));
        const float *given = parameters.data;
        svm->gamma = given[0];
        svm->offset = given[1];
        svm->degree = given[2];
    }
    svm->vector_count = vector_count;
    svm->vectors = fr_list_attribute(node, "support_vectors");
    svm->coefficients = fr_list_attribute(node, "coefficients");
    svm->rho = fr_list_attribute(node, "rho");
    int64_t numbers = fr_list_length(svm->vectors);
    FR_CHECK_MODEL(fr_list_length(svm->coefficients) && fr_list_length(svm->rho), "it needs 'coefficients' and 'rho'");
    FR_CHECK_MODEL(!vector_count || (vector_count > 0 && numbers > 0 && numbers % vector_count == 0),
                   "the %" PRId64 " numbers of 'support_vectors' do not make %" PRId64 " vectors", numbers,
                   vector_count);
    return NULL;
}

static fr_edge *emit_float(fr_builder *b, float value) {
    return fr_emit_scalar(b, FERRULE_FLOAT32, value);
}

// The kernel's value for each sample and each of `count` support vectors.
static fr_edge *emit_kernel(fr_builder *b, const machine *svm, fr_edge *x, int64_t first, int64_t count) {
    int64_t features = fr_list_length(svm->vectors) / svm->vector_count;
    fr_edge *vectors = fr_emit_constant(
        b, &(fr_tensor){FERRULE_FLOAT32, {2, {count, features}}, (float *)svm->vectors.data + first * features});
    if (svm->kernel == RBF) {
        fr_edge *distances = FR_EMIT(b, OP_MS_CDist, x, vectors);
        return FR_EMIT(b, OP_Exp, FR_EMIT(b, OP_Mul, distances, emit_float(b, -svm->gamma)));
    }
    fr_edge *products = fr_emit_linear(b, x, vectors, NULL);
    if (svm->kernel == LINEAR) return products;
    products = FR_EMIT(b, OP_Mul, products, emit_float(b, svm->gamma));
    products = FR_EMIT(b, OP_Add, products, emit_float(b, svm->offset));
    if (svm->kernel == SIGMOID) return FR_EMIT(b, OP_Tanh, products);
    return FR_EMIT(b, OP_Pow, products, emit_float(b, svm->degree));
}

// The scores of a model that has one bias, and a row of coefficients for each score.
static fr_edge *emit_rows(fr_builder *b, const machine *svm, fr_edge *x, int64_t rows) {
    if (svm->vector_count) x = emit_kernel(b, svm, x, 0, svm->vector_count);
    fr_edge *weights = fr_emit_matrix(b, svm->coefficients, rows);
    return fr_emit_linear(b, x, weights, emit_float(b, *(const float *)svm->rho.data));
}

// ---- SVMRegressor ----

static fr_status read_regressor(const fr_node *node, machine *svm) {
    *svm = (machine){0};
    FR_TRY(read_machine(node, ferrule_node_int(node, "n_supports", 0), svm));
    return svm->vector_count ? fr_expect_length(svm->coefficients, "coefficients", svm->vector_count) : NULL;
}

static fr_status regressor_types(fr_node *node, fr_arena *arena) {
    machine svm;
    FR_TRY(fr_types_regressor(node, arena));
    return read_regressor(node, &svm);
}

// As in ONNX Runtime, no transform applies to its one score.
static fr_status expand_regressor(fr_builder *b, fr_node *node) {
    machine svm;
    FR_TRY(read_regressor(node, &svm));
    fr_edge *score = emit_rows(b, &svm, fr_emit_samples(b, node->inputs[0], FERRULE_FLOAT32), 1);
    if (ferrule_node_int(node, "one_class", 0)) {
        fr_edge *is_inside = FR_EMIT(b, OP_Greater, score, emit_float(b, 0)), *inside = emit_float(b, 1);
        score = FR_EMIT(b, OP_Where, is_inside, inside, emit_float(b, -1));
    }
    fr_emit_result(b, node, 0, score);
    return NULL;
}

// ---- SVMClassifier ----

static fr_status read_classifier(const fr_node *node, machine *svm) {
    *svm = (machine){.per_class = fr_list_attribute(node, "vectors_per_class"),
                     .prob_a = fr_list_attribute(node, "prob_a"),
                     .prob_b = fr_list_attribute(node, "prob_b")};
    FR_TRY(fr_class_labels(node, "classlabels_ints", &svm->labels));
    int64_t classes = svm->classes = fr_list_length(svm->labels), vector_count = 0;
    FR_CHECK_SUPPORT(classes <= MAX_CLASSES, "it has more than %d classes", MAX_CLASSES);
    svm->pairs = classes * (classes - 1) / 2;
    for (int64_t i = 0; i < fr_list_length(svm->per_class); i++) {
        int64_t count = ((const int64_t *)svm->per_class.data)[i];
        FR_CHECK_MODEL(count >= 0 && count <= INT32_MAX, "a class cannot have %" PRId64 " support vectors", count);
        vector_count += count;
    }
    FR_TRY(read_machine(node, vector_count, svm));
    if (!vector_count) {
        FR_CHECK_MODEL(fr_list_length(svm->coefficients) % classes == 0,
                       "it has no support vectors, so it needs a row of 'coefficients' for each class");
        return NULL;
    }
    FR_TRY(fr_expect_length(svm->per_class, "vectors_per_class", classes));
    FR_TRY(fr_expect_length(svm->coefficients, "coefficients", (classes - 1) * vector_count));
    FR_TRY(fr_expect_length(svm->rho, "rho", svm->pairs));
    if (fr_list_length(svm->prob_a)) FR_TRY(fr_expect_length(svm->prob_a, "prob_a", svm->pairs));
    return fr_expect_length(svm->prob_b, "prob_b", fr_list_length(svm->prob_a));
}

static fr_status classifier_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    machine svm;
    FR_TRY(fr_types_classifier(node, "classlabels_ints"));
    return read_classifier(node, &svm);
}

// What the vectors of each class add to its decisions. Column i * (classes - 1) + r is from class i, with row r of the
// coefficients. `block` has room for all the coefficients, and `parts` for an edge of each class.
static fr_edge *emit_shares(fr_builder *b, const machine *svm, fr_edge *x, float *block, fr_edge **parts) {
    const int64_t *per_class = svm->per_class.data, rows = svm->classes - 1;
    const float *coefficients = svm->coefficients.data;
    for (int64_t i = 0, first = 0; i < svm->classes; first += per_class[i++]) {
        for (int64_t r = 0; r < rows; r++)
            memcpy(block + r * per_class[i], coefficients + r * svm->vector_count + first,
                   (size_t)per_class[i] * sizeof *block);
        fr_edge *kernel = emit_kernel(b, svm, x, first, per_class[i]);
        fr_edge *weights = fr_emit_constant(b, &(fr_tensor){FERRULE_FLOAT32, {2, {rows, per_class[i]}}, block});
        parts[i] = fr_emit_linear(b, kernel, weights, NULL);
    }
    return fr_emit_concat(b, 1, parts, (int)svm->classes);
}

static fr_edge *emit_columns(fr_builder *b, fr_edge *x, const int64_t *columns, int64_t count) {
    fr_edge *indices = fr_emit_ints(b, columns, (size_t)count);
    fr_with_int(b, "axis", 1);
    return FR_EMIT(b, OP_Gather, x, indices);
}

// A column for each pair of classes, which is positive where the first of them wins.
static fr_edge *emit_decisions(fr_builder *b, const machine *svm, fr_edge *x, fr_arena *scratch) {
    if (svm->classes == 2) return emit_rows(b, svm, x, 1);
    float *block = fr_builder_need(b, fr_arena_alloc(scratch, 1, fr_tensor_bytes(&svm->coefficients)));
    fr_edge **parts = fr_builder_need(b, fr_arena_alloc(scratch, (size_t)svm->classes, sizeof *parts));
    int64_t *columns = fr_builder_need(b, fr_arena_alloc(scratch, 2 * (size_t)svm->pairs, sizeof *columns));
    if (!block || !parts || !columns) return NULL;
    for (int64_t i = 0, pair = 0; i < svm->classes; i++) {
        for (int64_t j = i + 1; j < svm->classes; j++, pair++) {
            columns[pair] = i * (svm->classes - 1) + j - 1;
            columns[svm->pairs + pair] = j * (svm->classes - 1) + i;
        }
    }
    fr_edge *shares = emit_shares(b, svm, x, block, parts);
    fr_edge *of_first = emit_columns(b, shares, columns, svm->pairs);
    fr_edge *sums = FR_EMIT(b, OP_Add, of_first, emit_columns(b, shares, columns + svm->pairs, svm->pairs));
    return FR_EMIT(b, OP_Add, sums, fr_emit_constant(b, &svm->rho));
}

// Platt's scaling gives the chance that the first of each pair wins, and coupling makes those into one distribution.
static fr_edge *emit_probabilities(fr_builder *b, const machine *svm, fr_edge *decisions) {
    fr_edge *logits = FR_EMIT(b, OP_Mul, decisions, fr_emit_constant(b, &svm->prob_a));
    logits = FR_EMIT(b, OP_Add, logits, fr_emit_constant(b, &svm->prob_b));
    fr_edge *chances = FR_EMIT(b, OP_Sigmoid, FR_EMIT(b, OP_Neg, logits)), *least = emit_float(b, 1e-7f);
    chances = FR_EMIT(b, OP_Clip, chances, least, emit_float(b, 1 - 1e-7f));
    fr_with_int(b, "classes", svm->classes);
    return FR_EMIT(b, OP_INNER_PairwiseCoupling, chances);
}

static fr_edge *emit_final_scores(fr_builder *b, const machine *svm, fr_edge *scores) {
    if (!svm->vector_count) return fr_emit_transform(b, scores, svm->classes, svm->transform);
    if (fr_list_length(svm->prob_a))
        return fr_emit_transform(b, emit_probabilities(b, svm, scores), svm->classes, svm->transform);
    if (svm->classes == 2) return fr_emit_two_scores(b, scores, svm->transform != FR_TRANSFORM_NONE, svm->transform);
    return fr_emit_transform(b, scores, svm->pairs, svm->transform);
}

static fr_status expand_classifier(fr_builder *b, fr_node *node) {
    machine svm;
    FR_TRY(read_classifier(node, &svm));
    fr_edge *x = fr_emit_samples(b, node->inputs[0], FERRULE_FLOAT32), *scores, *classes;
    if (svm.vector_count) {
        fr_arena scratch = {0};
        scores = emit_decisions(b, &svm, x, &scratch);
        fr_arena_free(&scratch);
        fr_with_int(b, "classes", svm.classes);
        classes = FR_EMIT(b, OP_INNER_PairwiseVote, scores);
    } else {
        scores = emit_rows(b, &svm, x, svm.classes);
        classes = fr_emit_best(b, scores);
    }
    fr_emit_result(b, node, 0, fr_emit_labels(b, classes, svm.labels));
    fr_emit_result(b, node, 1, emit_final_scores(b, &svm, scores));
    return NULL;
}

// clang-format off
#define MACHINE_ATTRIBUTES                                                                         \
    {"coefficients", ATTR_FLOATS}, {"kernel_params", ATTR_FLOATS}, {"kernel_type", ATTR_STRING},   \
    {"post_transform", ATTR_STRING}, {"rho", ATTR_FLOATS}, {"support_vectors", ATTR_FLOATS}
// clang-format on

FR_OPERATOR(ML_SVMRegressor, 1, FR_INPUTS(1, 1), .flags = FR_OP_HEAVY, .types = regressor_types,
            .expand = expand_regressor,
            FR_ATTRIBUTES(MACHINE_ATTRIBUTES, {"n_supports", ATTR_INT}, {"one_class", ATTR_INT}));
FR_OPERATOR(ML_SVMClassifier, 1, FR_INPUTS(1, 1), .max_outputs = 2, .flags = FR_OP_HEAVY, .types = classifier_types,
            .expand = expand_classifier,
            FR_ATTRIBUTES(MACHINE_ATTRIBUTES, {"classlabels_ints", ATTR_INTS}, {"classlabels_strings", ATTR_STRINGS},
                          {"prob_a", ATTR_FLOATS}, {"prob_b", ATTR_FLOATS}, {"vectors_per_class", ATTR_INTS}));
