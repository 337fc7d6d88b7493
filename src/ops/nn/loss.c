// NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss.
#include "ops/nn/checks.h"
#include "ops/nn/emit.h"
#include "ops/nn/reals.h"

enum { MEAN, SUM, NONE };

static fr_status reduction_of(const fr_node *node, int *reduction) {
    return FR_CHOICE(node, "reduction", reduction, "mean", "sum", "none");
}

static fr_status loss_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(reduction_of(node, &(int){0}));
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_alike(node, FR_INPUT(0) | FR_INPUT(2), FR_FLOATS));
    return fr_expect_dtype(node, 1, FR_INDICES);
}

static fr_status likelihood_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    int reduction;
    FR_TRY(reduction_of(call->node, &reduction));
    FR_TRY(fr_input_has_rank(call, 0, 2, FR_MAX_RANK));
    fr_shape targets = FR_SHAPE(x->dims[0]);
    FR_TRY(fr_shape_append_span(&targets, x, 2, x->rank));
    if (reduction == NONE) call->out[0].shape = targets;
    FR_TRY(fr_input_has_shape(call, 1, targets));
    return fr_input_has_shape(call, 2, FR_SHAPE(x->dims[1]));
}

static fr_status likelihood_evaluate(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    const fr_tensor *weights = fr_call_input(call, 2);
    const fr_attribute *ignored = ferrule_node_find_attribute(call->node, "ignore_index", FERRULE_ATTRIBUTE_INT);
    int reduction;
    FR_TRY(reduction_of(call->node, &reduction));
    int64_t classes = x->dims[1], plane = fr_shape_span(x, 2, x->rank);
    double total = 0, total_weight = 0;
    for (int64_t i = 0; i < x->dims[0] * plane; i++) {
        int64_t target = fr_get_int(call->in[1], i);
        double loss = 0;
        if (!ignored || target != ignored->ints[0]) {
            FR_CHECK_INPUT(target >= 0 && target < classes, "target %" PRId64 " is not one of %" PRId64 " classes",
                           target, classes);
            double weight = weights ? fr_get_real(weights, target) : 1;
            loss = -weight * fr_get_real(call->in[0], (i / plane * classes + target) * plane + i % plane);
            total_weight += weight;
        }
        total += loss;
        if (reduction == NONE) fr_set_real(&call->out[0], i, loss);
    }
    if (reduction != NONE) fr_set_real(&call->out[0], 0, reduction == MEAN ? total / total_weight : total);
    return NULL;
}

static fr_status cross_entropy_expand(fr_builder *b, fr_node *node) {
    ferrule_dtype dtype = fr_input_dtype(node, 0), working = fr_working_dtype(dtype);
    fr_edge *scores = fr_emit_cast(b, node->inputs[0], working),
            *weights = fr_emit_cast(b, fr_node_input(node, 2), working);
    fr_with_int(b, "axis", 1);
    fr_edge *logarithms = FR_EMIT(b, OP_LogSoftmax, scores);
    fr_with_attribute(b, ferrule_node_find_attribute(node, "reduction", FERRULE_ATTRIBUTE_STRING));
    fr_with_attribute(b, ferrule_node_find_attribute(node, "ignore_index", FERRULE_ATTRIBUTE_INT));
    fr_edge *loss = FR_EMIT(b, OP_NegativeLogLikelihoodLoss, logarithms, node->inputs[1], weights);
    fr_emit_result(b, node, 0, fr_emit_cast(b, loss, dtype));
    fr_emit_result(b, node, 1, fr_emit_cast(b, logarithms, dtype));
    return NULL;
}

FR_OPERATOR(NegativeLogLikelihoodLoss, 12, FR_INPUTS(2, 3), .types = loss_types, .shapes = likelihood_shapes,
            .evaluate = likelihood_evaluate, FR_ATTRIBUTES({"ignore_index", ATTR_INT}, {"reduction", ATTR_STRING}));
FR_OPERATOR(SoftmaxCrossEntropyLoss, 12, FR_INPUTS(2, 3), .max_outputs = 2, .types = loss_types,
            .expand = cross_entropy_expand, FR_ATTRIBUTES({"ignore_index", ATTR_INT}, {"reduction", ATTR_STRING}));
