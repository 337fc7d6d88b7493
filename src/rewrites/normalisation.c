// Layer and RMS normalisation that are spelled out. The scale and bias that follow are left for the converter to
// absorb, since only their shapes can tell whether they fit.
#include "graph/element.h"
#include "rewrites/patterns.h"

typedef struct match {
    int64_t axis;
    double epsilon;
    int rank; // the highest among the constants
} match;

static bool is_constant(const fr_edge *edge, double wanted, match *m) {
    double value;
    return fr_match_scalar(edge, &value, &m->rank) && value == wanted;
}

// The input of a ReduceMean that keeps its one axis, or NULL.
static fr_edge *averaged(const fr_edge *edge, int64_t *axis) {
    const fr_node *node = fr_made_by(edge, OP_ReduceMean);
    if (!node || !ferrule_node_int(node, "keepdims", 1)) return NULL;
    size_t count = 0;
    const int64_t *listed = ferrule_node_ints(node, "axes", &count);
    const fr_tensor *given = fr_edge_tensor(fr_node_input(node, 1));
    if (fr_node_input(node, 1) ? !given || fr_shape_count(&given->shape) != 1 : !listed || count != 1) return NULL;
    *axis = given ? fr_get_int(given, 0) : listed[0];
    return node->inputs[0];
}

static const fr_edge *squared(const fr_edge *edge, match *m) {
    const fr_node *power = fr_made_by(edge, OP_Pow), *product = fr_made_by(edge, OP_Mul);
    if (power) return is_constant(power->inputs[1], 2, m) ? power->inputs[0] : NULL;
    return product && product->inputs[0] == product->inputs[1] ? product->inputs[0] : NULL;
}

// What the edge is the square root of, or (if `inverse`) one over the square root of; or NULL.
static const fr_edge *under_root(const fr_edge *edge, bool inverse, match *m) {
    const fr_node *node;
    if ((node = fr_made_by(edge, OP_Pow)))
        return is_constant(node->inputs[1], inverse ? -0.5 : 0.5, m) ? node->inputs[0] : NULL;
    if (!inverse) return (node = fr_made_by(edge, OP_Sqrt)) ? node->inputs[0] : NULL;
    if ((node = fr_made_by(edge, OP_Reciprocal))) return under_root(node->inputs[0], false, m);
    node = fr_made_by(edge, OP_Div);
    return node && is_constant(node->inputs[0], 1, m) ? under_root(node->inputs[1], false, m) : NULL;
}

// Whether the edge is the mean square of `value`, plus a constant.
static bool is_mean_square(const fr_edge *edge, const fr_edge *value, match *m) {
    const fr_node *sum = fr_made_by(edge, OP_Add);
    if (!sum) return false;
    int side = sum->inputs[0]->weight != NULL;
    return fr_match_scalar(sum->inputs[!side], &m->epsilon, &m->rank) &&
           squared(averaged(sum->inputs[side], &m->axis), m) == value;
}

static fr_edge *emit_last_axis(fr_builder *builder, fr_opcode op, fr_edge *x, const match *m) {
    fr_edge *one = fr_emit_scalar(builder, FERRULE_FLOAT32, 1);
    fr_with_float(builder, "epsilon", (float)m->epsilon);
    return FR_EMIT(builder, op, x, one);
}

// Reshapes to [before, axis, after], whatever the rank is, and moves the axis last. If it is already innermost in
// memory, as in a channels-last image, none of this moves data.
static fr_edge *emit_any_axis(fr_builder *b, fr_opcode op, fr_edge *x, const match *m) {
    fr_edge *before = fr_emit_span(b, x, 0, m->axis), *after = fr_emit_span(b, x, m->axis + 1, FR_TO_END);
    fr_edge *value = FR_RESHAPE(b, x, before, fr_emit_size(b, x, (int)m->axis), after);
    value = emit_last_axis(b, op, FR_TRANSPOSE(b, value, 0, 2, 1), m);
    value = FR_TRANSPOSE(b, value, 0, 2, 1);
    return fr_emit_reshape(b, value, FR_EMIT(b, OP_Shape, x));
}

static bool try_operands(fr_builder *builder, fr_node *node, fr_edge *value, const fr_edge *factor, bool inverse) {
    match m = {0};
    if (!is_mean_square(under_root(factor, inverse, &m), value, &m) || m.axis < -FR_MAX_RANK || m.axis >= FR_MAX_RANK)
        return false;
    const fr_node *difference = fr_made_by(value, OP_Sub);
    int64_t axis = 0;
    bool centred = difference && averaged(difference->inputs[1], &axis) == difference->inputs[0] && axis == m.axis;
    fr_opcode op = centred ? OP_LayerNormalization : OP_RMSNormalization;
    fr_edge *x = centred ? difference->inputs[0] : value;
    // A constant of higher rank than x, before the mean, would move an axis that is counted from the front.
    if (m.axis >= 0 && m.rank > m.axis + 1) return false;
    fr_emit_result_of_rank(builder, node,
                           m.axis == -1 ? emit_last_axis(builder, op, x, &m) : emit_any_axis(builder, op, x, &m),
                           m.rank > 1 ? m.rank : 0);
    return true;
}

bool fr_rewrite_normalisation(fr_builder *builder, fr_node *node) {
    const fr_edge *result = node->outputs[0];
    if (result->type.dtype != FERRULE_FLOAT32) return false;
    if (fr_made_by(result, OP_Div)) return try_operands(builder, node, node->inputs[0], node->inputs[1], false);
    return fr_made_by(result, OP_Mul) && (try_operands(builder, node, node->inputs[0], node->inputs[1], true) ||
                                          try_operands(builder, node, node->inputs[1], node->inputs[0], true));
}
