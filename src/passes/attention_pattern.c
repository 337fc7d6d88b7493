// Finding attention, outwards from each Softmax.
#include "passes/attention_pattern.h"

#include "ops/nn/quantise.h"
#include "ops/parameters.h"

// The ranges of one scale in the graph, and of all of them multiplied together.
#define MIN_SCALE 1e-6f
#define MAX_SCALE 1e6f
#define MIN_TOTAL_SCALE 1e-12f
#define MAX_TOTAL_SCALE 1e12f

typedef struct match {
    const bool *taken;
    fr_attention_pattern *pattern;
    const fr_node *zeroing; // see past_zeroing
    int kept;               // which of its choices is the weights
} match;

static bool take(match *m, const fr_node *node) {
    if (m->pattern->node_count == FR_MAX_PATTERN_NODES) return false;
    m->pattern->nodes[m->pattern->node_count++] = node;
    return true;
}

static bool scalar_of(const fr_edge *edge, float *value) {
    const fr_tensor *tensor = fr_edge_tensor(edge);
    if (!tensor || tensor->dtype != FERRULE_FLOAT32 || fr_shape_count(&tensor->shape) != 1) return false;
    *value = *(const float *)tensor->data;
    return true;
}

// The producer of an edge that nothing else reads.
static const fr_node *private_producer(const match *m, const fr_edge *edge) {
    bool alone = edge->producer && edge->use_count == 1 && !edge->is_output;
    return alone && !m->taken[edge->producer->id] ? edge->producer : NULL;
}

// The one node that reads the edge, through any number of its inputs.
static const fr_node *sole_reader(const match *m, const fr_edge *edge) {
    if (edge->is_output || !edge->use_count || edge->uses[0] != edge->uses[edge->use_count - 1]) return NULL;
    return m->taken[edge->uses[0]->id] ? NULL : edge->uses[0];
}

static bool keeps_shape(const fr_node *node, int input) {
    return (node->op->flags & FR_OP_ELEMENTWISE) &&
           fr_shape_equal(&node->inputs[input]->shape, &node->outputs[0]->shape);
}

// An Expand or a Transpose that changes nothing, as the rewrite of an Einsum leaves.
static bool is_no_op(const fr_node *node) {
    if (fr_node_is(node, OP_Expand)) return fr_shape_equal(&node->inputs[0]->shape, &node->outputs[0]->shape);
    size_t count = 0;
    const int64_t *axes = fr_node_is(node, OP_Transpose) ? ferrule_node_ints(node, "perm", &count) : NULL;
    for (size_t i = 0; i < count; i++)
        if (axes[i] != (int64_t)i) return false;
    return count > 0;
}

// Whether the node at most regroups the axes before the last two.
static bool regroups_batch(const fr_node *node) {
    if (is_no_op(node)) return true;
    if (!node || !(node->op->flags & FR_OP_RESHAPE) || node->output_count != 1) return false;
    const fr_shape *a = &node->inputs[0]->shape, *b = &node->outputs[0]->shape;
    return a->rank >= 2 && b->rank >= 2 && a->dims[a->rank - 1] == b->dims[b->rank - 1] &&
           a->dims[a->rank - 2] == b->dims[b->rank - 2];
}

// If the node multiplies or divides one input by a positive constant of moderate size, returns that input; else NULL.
static fr_edge *scaled_operand(const fr_node *node, float *factor) {
    bool divide = fr_node_is(node, OP_Div);
    if (!divide && !fr_node_is(node, OP_Mul)) return NULL;
    for (int i = 0; i < (divide ? 1 : 2); i++) {
        if (!keeps_shape(node, i) || !scalar_of(node->inputs[1 - i], factor) ||
            !(*factor > MIN_SCALE && *factor < MAX_SCALE))
            continue;
        if (divide) *factor = 1 / *factor;
        return node->inputs[i];
    }
    return NULL;
}

static fr_edge *without_scale(match *m, fr_edge *edge) {
    const fr_node *node = private_producer(m, edge);
    float factor;
    fr_edge *operand = scaled_operand(node, &factor);
    if (!operand || !take(m, node)) return edge;
    m->pattern->scoring.scale *= factor;
    return operand;
}

// Whether the second node undoes the first, apart from its rounding. Either may be NULL.
static bool match_rounding(const fr_node *quantise, const fr_node *dequantise, fr_rounding *rounding) {
    double scales[2], zeros[2];
    if (!fr_match_byte_quantiser(quantise, OP_QuantizeLinear, &scales[0], &zeros[0]) ||
        !fr_match_byte_quantiser(dequantise, OP_DequantizeLinear, &scales[1], &zeros[1]) || scales[0] != scales[1] ||
        zeros[0] != zeros[1] || !(scales[0] > MIN_SCALE && scales[0] < MAX_SCALE))
        return false;
    double low = (quantise->outputs[0]->type.dtype == FERRULE_INT8 ? INT8_MIN : 0) - zeros[0];
    *rounding = (fr_rounding){(float)scales[0], (float)low, (float)(low + UINT8_MAX)};
    return true;
}

static bool match_scores(match *m, const fr_edge *edge, int adjustments_after);

// Only the first matmul's own result may be rounded.
static bool match_rounded_scores(match *m, const fr_node *dequantise) {
    const fr_node *quantise = private_producer(m, dequantise->inputs[0]);
    fr_rounding rounding;
    if (!match_rounding(quantise, dequantise, &rounding) || !fr_node_is(quantise->inputs[0]->producer, OP_MatMul) ||
        !take(m, quantise) || !match_scores(m, quantise->inputs[0], 0))
        return false;
    m->pattern->scoring.score_rounding = rounding;
    return true;
}

// Matches `operand` as the scores, then appends the adjustment that `node` makes to them.
static bool match_adjusted(match *m, const fr_node *node, const fr_edge *operand, fr_adjustment adjustment,
                           int adjustments_after) {
    int node_count = m->pattern->node_count;
    if (adjustments_after == FR_MAX_ADJUSTMENTS || !match_scores(m, operand, adjustments_after + 1)) {
        m->pattern->node_count = node_count;
        return false;
    }
    fr_scoring *scoring = &m->pattern->scoring;
    if (adjustment.kind == FR_SCALE_SCORES && !scoring->adjustment_count && scoring->score_rounding.step == 0) {
        scoring->scale *= adjustment.value;
        return true;
    }
    m->pattern->masked[scoring->adjustment_count] = node->outputs[0];
    scoring->adjustments[scoring->adjustment_count++] = adjustment;
    return true;
}

static bool match_scores(match *m, const fr_edge *edge, int adjustments_after) {
    const fr_node *node = private_producer(m, edge);
    if (!node || !take(m, node)) return false;
    fr_edge *const *in = node->inputs;
    if (fr_node_is(node, OP_MatMul)) {
        if (in[0]->shape.rank < 2 || in[1]->shape.rank < 2 || in[1]->weight || !fr_shape_count(&in[0]->shape))
            return false;
        m->pattern->scores = edge;
        m->pattern->queries = without_scale(m, in[0]);
        m->pattern->keys = without_scale(m, in[1]);
        return true;
    }
    if (fr_node_is(node, OP_DequantizeLinear)) return match_rounded_scores(m, node);
    if (regroups_batch(node)) return match_scores(m, in[0], adjustments_after);
    float value;
    const fr_edge *operand = scaled_operand(node, &value);
    if (operand) return match_adjusted(m, node, operand, (fr_adjustment){FR_SCALE_SCORES, value}, adjustments_after);
    for (int i = 0; i < 2; i++) {
        if (fr_node_is(node, OP_Add) && keeps_shape(node, i) &&
            match_adjusted(m, node, in[i], (fr_adjustment){FR_ADD_MASK, 0, {in[1 - i]}}, adjustments_after))
            return true;
        if (fr_node_is(node, OP_Where) && keeps_shape(node, 1 + i) && scalar_of(in[2 - i], &value)) {
            fr_adjustment fill = {FR_RULE_OUT, (float)i, {in[0]}, .fills[FR_BY_FLAG] = {value, true}};
            return match_adjusted(m, node, in[1 + i], fill, adjustments_after);
        }
    }
    return false;
}

// Skips Where(IsNaN(weights), 0, weights), if nothing else reads the weights.
static const fr_edge *past_nan_guard(match *m, const fr_edge *weights) {
    if (weights->is_output || weights->use_count != 2) return weights;
    const fr_node *test = weights->uses[0], *choice = weights->uses[1];
    float zero;
    if (!fr_node_is(test, OP_IsNaN) || !fr_node_is(choice, OP_Where) || choice->inputs[2] != weights ||
        private_producer(m, choice->inputs[0]) != test || !keeps_shape(choice, 2) ||
        !scalar_of(choice->inputs[1], &zero) || zero != 0 || !take(m, test) || !take(m, choice))
        return weights;
    m->pattern->scoring.masked_rows = FR_NAN_WEIGHTS_ZERO;
    return choice->outputs[0];
}

// Skips a Where that puts zeros in the place of some weights, as older exports of DeBERTa have it.
static const fr_edge *past_zeroing(match *m, const fr_edge *weights) {
    const fr_node *node = sole_reader(m, weights);
    float zero;
    for (int i = 0; fr_node_is(node, OP_Where) && i < 2; i++) {
        if (node->inputs[1 + i] != weights || !keeps_shape(node, 1 + i) || !scalar_of(node->inputs[2 - i], &zero) ||
            zero != 0 || !take(m, node))
            continue;
        m->zeroing = node;
        m->kept = i;
        return node->outputs[0];
    }
    return weights;
}

// Whether those are just the weights whose scores were ruled out.
static bool zeroes_ruled_out(const match *m) {
    const fr_attention_pattern *p = m->pattern;
    bool found = false;
    for (int i = 0; i < p->scoring.adjustment_count; i++) {
        const fr_adjustment *step = &p->scoring.adjustments[i];
        if (step->kind != FR_RULE_OUT) continue;
        if (found || step->masks[0] != m->zeroing->inputs[0] || step->value != (float)m->kept ||
            !fr_shape_equal(&p->masked[i]->shape, &m->zeroing->outputs[0]->shape))
            return false;
        found = true;
    }
    return found;
}

// Returns the matmul that reads the weights, if there is one and it does not broadcast them.
static const fr_node *match_second_matmul(match *m, const fr_edge *weights) {
    weights = past_zeroing(m, past_nan_guard(m, weights));
    const fr_node *node = sole_reader(m, weights);
    for (fr_rounding *rounding = &m->pattern->scoring.weight_rounding; node; node = sole_reader(m, weights)) {
        const fr_node *next = fr_node_is(node, OP_QuantizeLinear) ? sole_reader(m, node->outputs[0]) : NULL;
        bool rounds = next && rounding->step == 0 && match_rounding(node, next, rounding);
        if (!rounds && !regroups_batch(node)) break;
        if (!take(m, node) || (rounds && !take(m, next))) return NULL;
        weights = (rounds ? next : node)->outputs[0];
    }
    if (!fr_node_is(node, OP_MatMul) || node->inputs[1] == weights || node->inputs[1]->shape.rank < 2) return NULL;
    const fr_shape *in = &weights->shape, *out = &node->outputs[0]->shape;
    if (!fr_shape_count(out) || fr_shape_span(in, 0, in->rank - 1) != fr_shape_span(out, 0, out->rank - 1)) return NULL;
    m->pattern->values = node->inputs[1];
    return node;
}

static bool is_softmax_of_rows(const fr_node *node) {
    if (!fr_node_is(node, OP_Softmax)) return false;
    const fr_edge *input = node->inputs[0];
    return input->type.dtype == FERRULE_FLOAT32 && input->shape.rank >= 2 && fr_shape_count(&input->shape) &&
           fr_softmax_is_of_last_axis(node, input->shape.rank);
}

bool fr_match_attention(const fr_node *softmax, bool *taken, fr_attention_pattern *pattern) {
    if (!is_softmax_of_rows(softmax)) return false;
    *pattern = (fr_attention_pattern){.scoring.scale = 1, .nodes = {softmax}, .node_count = 1};
    match m = {taken, pattern};
    pattern->last = match_second_matmul(&m, softmax->outputs[0]);
    if (!pattern->last || !match_scores(&m, softmax->inputs[0], 0)) return false;
    if (m.zeroing && !(pattern->scoring.zeroes_ruled_out = zeroes_ruled_out(&m))) return false;
    // The scales are applied as one, which must not overflow or vanish where the graph's steps would not.
    if (!(pattern->scoring.scale > MIN_TOTAL_SCALE && pattern->scoring.scale < MAX_TOTAL_SCALE)) return false;
    for (int i = 0; i < pattern->node_count; i++) taken[pattern->nodes[i]->id] = true;
    return taken[pattern->last->id] = true;
}
