// Finding attention, outwards from each Softmax.
#include "cpu/converters/attention_pattern.h"
#include "ops/op.h"
#include "ops/parameters.h"

#define MAX_NODES 24
// The ranges of one scale in the graph, and of all of them multiplied together.
#define MIN_SCALE 1e-6f
#define MAX_SCALE 1e6f
#define MIN_TOTAL_SCALE 1e-12f
#define MAX_TOTAL_SCALE 1e12f

typedef struct match {
    const cpu_lowering *lowering;
    cpu_attention attention;
    const fr_node *nodes[MAX_NODES];
    int node_count;
} match;

static bool take(match *m, const fr_node *node) {
    if (m->node_count == MAX_NODES) return false;
    m->nodes[m->node_count++] = node;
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
    return alone && !fr_cpu_is_absorbed(m->lowering, edge->producer) ? edge->producer : NULL;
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
static const fr_edge *scaled_operand(const fr_node *node, float *factor) {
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

static const fr_edge *without_scale(match *m, const fr_edge *edge) {
    const fr_node *node = private_producer(m, edge);
    float factor;
    const fr_edge *operand = scaled_operand(node, &factor);
    if (!operand || !take(m, node)) return edge;
    m->attention.scale *= factor;
    return operand;
}

static bool match_scores(match *m, const fr_edge *edge, int adjustments_after);

// Matches `operand` as the scores, then appends the adjustment that `node` makes to them.
static bool match_adjusted(match *m, const fr_node *node, const fr_edge *operand, cpu_adjustment adjustment,
                           const fr_edge *mask, int adjustments_after) {
    int node_count = m->node_count;
    if (adjustments_after == CPU_MAX_MATCHED_ADJUSTMENTS || !match_scores(m, operand, adjustments_after + 1)) {
        m->node_count = node_count;
        return false;
    }
    cpu_attention *attention = &m->attention;
    if (adjustment.kind == CPU_SCALE_SCORES && !attention->adjustment_count) {
        attention->scale *= adjustment.value;
        return true;
    }
    attention->masks[attention->adjustment_count] = mask;
    attention->masked[attention->adjustment_count] = node->outputs[0];
    attention->adjustments[attention->adjustment_count++] = adjustment;
    return true;
}

static bool match_scores(match *m, const fr_edge *edge, int adjustments_after) {
    const fr_node *node = private_producer(m, edge);
    if (!node || !take(m, node)) return false;
    fr_edge *const *in = node->inputs;
    if (fr_node_is(node, OP_MatMul)) {
        if (in[0]->shape.rank < 2 || in[1]->shape.rank < 2 || in[1]->weight || !fr_shape_count(&in[0]->shape))
            return false;
        m->attention.scores = edge;
        m->attention.queries = without_scale(m, in[0]);
        m->attention.keys = without_scale(m, in[1]);
        return true;
    }
    if (regroups_batch(node)) return match_scores(m, in[0], adjustments_after);
    float value;
    const fr_edge *operand = scaled_operand(node, &value);
    if (operand)
        return match_adjusted(m, node, operand, (cpu_adjustment){CPU_SCALE_SCORES, value}, NULL, adjustments_after);
    for (int i = 0; i < 2; i++) {
        if (fr_node_is(node, OP_Add) && keeps_shape(node, i) &&
            match_adjusted(m, node, in[i], (cpu_adjustment){CPU_ADD_MASK}, in[1 - i], adjustments_after))
            return true;
        if (fr_node_is(node, OP_Where) && keeps_shape(node, 1 + i) && scalar_of(in[2 - i], &value)) {
            cpu_adjustment fill = {CPU_RULE_OUT, (float)i, .fills[FR_BY_FLAG] = {value, true}};
            return match_adjusted(m, node, in[1 + i], fill, in[0], adjustments_after);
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
    m->attention.zero_nan_rows = true;
    return choice->outputs[0];
}

// Returns the matmul that reads the weights, if there is one and it does not broadcast them.
static const fr_node *match_second_matmul(match *m, const fr_edge *weights) {
    weights = past_nan_guard(m, weights);
    const fr_node *node = fr_cpu_sole_reader(m->lowering, weights);
    while (regroups_batch(node) && take(m, node)) {
        weights = node->outputs[0];
        node = fr_cpu_sole_reader(m->lowering, weights);
    }
    if (!fr_node_is(node, OP_MatMul) || node->inputs[1] == weights || node->inputs[1]->shape.rank < 2) return NULL;
    const fr_shape *in = &weights->shape, *out = &node->outputs[0]->shape;
    if (!fr_shape_count(out) || fr_shape_span(in, 0, in->rank - 1) != fr_shape_span(out, 0, out->rank - 1)) return NULL;
    m->attention.values = node->inputs[1];
    return node;
}

static bool is_softmax_of_rows(const fr_node *node) {
    if (!fr_node_is(node, OP_Softmax)) return false;
    const fr_edge *input = node->inputs[0];
    return input->type.dtype == FERRULE_FLOAT32 && input->shape.rank >= 2 && fr_shape_count(&input->shape) &&
           fr_softmax_is_of_last_axis(node, input->shape.rank);
}

fr_status fr_cpu_find_attention(cpu_lowering *lowering) {
    for (size_t i = 0; i < lowering->graph->nodes.count; i++) {
        const fr_node *softmax = lowering->graph->nodes.items[i];
        if (!is_softmax_of_rows(softmax)) continue;
        match m = {lowering, {.scale = 1}, {softmax}, 1};
        const fr_node *last = match_second_matmul(&m, softmax->outputs[0]);
        if (!last || !match_scores(&m, softmax->inputs[0], 0)) continue;
        // The scales are applied as one, which must not overflow or vanish where the graph's steps would not.
        if (!(m.attention.scale > MIN_TOTAL_SCALE && m.attention.scale < MAX_TOTAL_SCALE)) continue;
        const cpu_attention *attention = fr_arena_copy(&lowering->work, &m.attention, 1, sizeof m.attention);
        FR_NEED(attention);
        for (int j = 0; j < m.node_count; j++) fr_cpu_absorb(lowering, m.nodes[j]);
        fr_cpu_defer(lowering, last, fr_cpu_lower_attention, attention);
    }
    return NULL;
}
