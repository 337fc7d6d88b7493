// Matching what lies between attention's two MatMuls: scales, a soft cap, masks, sinks, the softmax and its guard.
#include "ops/parameters.h"
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

#define MAX_NODES 16
#define MIN_TOTAL_SCALE 1e-12f
#define MAX_TOTAL_SCALE 1e12f

typedef fr_symbolic_shape shape;

// The state of the scores, as the match comes forward from the first MatMul.
typedef struct scores {
    int rank;
    bool is_under_tanh; // a Tanh has been applied, and the factor that makes it a soft cap has not
    int tries;
} scores;

static const shape *shape_of(const fr_attention_match *m, const fr_edge *edge) {
    return fr_symbolic_shape_of(m->symbols, edge);
}

// A float16 model may take its softmax in float32, as the operator does anyway.
static fr_edge *before_cast(const fr_attention_match *m, const fr_edge *edge) {
    const fr_node *cast = fr_made_by(edge, OP_Cast);
    ferrule_dtype from = cast ? cast->inputs[0]->type.dtype : FERRULE_UNDEFINED;
    bool is_half = m->last->outputs[0]->type.dtype == FERRULE_FLOAT16;
    return from == FERRULE_FLOAT16 || (from == FERRULE_FLOAT32 && is_half) ? cast->inputs[0] : NULL;
}

// A Reshape between [B, H, S, T] and [B * H, S, T].
static bool regroups(fr_attention_match *m, const fr_node *node, int *rank) {
    const shape *y = shape_of(m, node->outputs[0]);
    *rank = y->rank;
    const fr_size *const *q = m->operands[FR_ATTENTION_Q].dims;
    if (y->rank != 3 && (y->rank != 4 || y->dims[1] != q[1])) return false;
    // If every other axis is the queries', the last can only be the keys'.
    const fr_size *rows = y->rank == 4 ? q[0] : fr_size_combine(&m->symbols->table, FR_ATOM_PRODUCT, q[0], q[1]);
    if (m->rank == 3 && y->dims[0] == rows && y->dims[y->rank - 2] == q[2]) return true;
    return fr_keeps_matrices(m, node, FR_EXTENT_QUERIES, FR_EXTENT_KEYS);
}

// ---- Before the softmax ----

static bool match_product(fr_attention_match *m, const fr_node *product, scores *s) {
    *s = (scores){m->rank, .tries = s->tries};
    m->step_count = 0;
    m->parameters.softcap = 0;
    if (!fr_match_operand(m, FR_ATTENTION_Q, product->inputs[0], false) ||
        !fr_match_operand(m, FR_ATTENTION_K, product->inputs[1], true))
        return false;
    m->parameters.scale = m->operands[FR_ATTENTION_Q].scale * m->operands[FR_ATTENTION_K].scale;
    return true;
}

static bool apply_scale(fr_attention_match *m, scores *s, float factor) {
    if (s->is_under_tanh) m->parameters.softcap = 1;
    s->is_under_tanh = false;
    m->parameters.scale *= factor;
    m->parameters.softcap *= factor;
    for (int i = 0; i < m->step_count; i++) {
        if (!m->steps[i].is_choice) return false;
        m->steps[i].fill.value *= factor;
    }
    return true;
}

static bool apply_mask(fr_attention_match *m, const scores *s, fr_mask_step step) {
    const shape *mask = shape_of(m, step.edge);
    if (s->is_under_tanh || m->step_count == FR_MAX_MASK_STEPS || mask->rank > s->rank) return false;
    step.is_flat = s->rank == 3 && (mask->rank == FR_UNKNOWN || (mask->rank == 3 && !fr_size_is(mask->dims[0], 1)));
    const fr_size *heads = m->operands[FR_ATTENTION_Q].dims[1];
    if (step.is_flat && (step.is_choice || mask->rank != 3 || m->rank != 3 || !fr_size_is_fixed(heads) ||
                         !fr_size_ratio(&m->symbols->table, mask->dims, 1, &heads, 1)))
        return false;
    m->steps[m->step_count++] = step;
    return true;
}

static bool match_scores(fr_attention_match *m, const fr_edge *edge, int readers, scores *s) {
    const fr_node *node = edge->producer;
    if (!node || !node->op || !fr_is_private(edge, readers) || ++s->tries > 4 * MAX_NODES) return false;
    if (fr_node_is(node, OP_MatMul)) return match_product(m, m->first = node, s);
    float value;
    const fr_edge *inner = before_cast(m, edge);
    if (inner) return match_scores(m, inner, 1, s);
    if ((inner = fr_unscaled(m->symbols, edge, &value)))
        return match_scores(m, inner, 1, s) && apply_scale(m, s, value);
    if (node->op->flags & FR_OP_RESHAPE) return match_scores(m, node->inputs[0], 1, s) && regroups(m, node, &s->rank);
    if (fr_node_is(node, OP_Tanh)) {
        if (!match_scores(m, node->inputs[0], 1, s) || s->is_under_tanh || m->parameters.softcap != 0 || m->step_count)
            return false;
        return s->is_under_tanh = true;
    }
    for (int side = 0, assumptions = m->assumption_count; side < 2; side++, m->assumption_count = assumptions) {
        if (fr_is_plain(node, OP_Add) && match_scores(m, node->inputs[side], 1, s))
            return apply_mask(m, s, (fr_mask_step){node->inputs[!side]});
        if (fr_node_is(node, OP_Where) && shape_of(m, node->inputs[2 - side])->rank <= m->rank &&
            fr_fixed_scalar(m->symbols, node->inputs[2 - side], &value)) {
            return match_scores(m, node->inputs[1 + side], 1, s) &&
                   apply_mask(m, s, (fr_mask_step){node->inputs[0], true, !side, {value, true}});
        }
    }
    return false;
}

// x, if the edge is x less its largest element along the last axis. That leaves a softmax as it is.
static const fr_edge *before_shift(fr_attention_match *m, const fr_edge *edge) {
    const fr_node *shift = fr_made_by(edge, OP_Sub), *top = shift ? fr_made_by(shift->inputs[1], OP_ReduceMax) : NULL;
    if (!top || top->inputs[0] != shift->inputs[0] || !fr_is_private(edge, 1) || !fr_is_private(top->outputs[0], 1))
        return NULL;
    const shape *x = shape_of(m, top->inputs[0]), *y = shape_of(m, top->outputs[0]);
    bool is_by_row = x->rank > 0 && y->rank == x->rank && fr_size_is(y->dims[y->rank - 1], 1);
    for (int axis = 0; is_by_row && axis < x->rank - 1; axis++) is_by_row = x->dims[axis] == y->dims[axis];
    return is_by_row ? shift->inputs[0] : NULL;
}

// The scores, if the edge has them and one more column, which holds a number for each head.
static const fr_edge *before_sinks(fr_attention_match *m, const fr_edge *edge, int readers) {
    const fr_node *join = fr_made_by(edge, OP_Concat);
    if (!join || join->input_count != 2 || fr_axis_within(join, 1, 4) != 3 || !fr_is_private(edge, readers))
        return NULL;
    const shape *column = shape_of(m, join->inputs[1]);
    if (column->rank != 4 || !fr_size_is(column->dims[3], 1)) return NULL;
    const fr_node *spread = fr_made_by(join->inputs[1], OP_Expand);
    const shape *each = shape_of(m, m->sinks = spread ? spread->inputs[0] : join->inputs[1]);
    for (int axis = 0; axis < each->rank; axis++) {
        if (axis != each->rank - 3 && !fr_size_is(each->dims[axis], 1)) return NULL;
    }
    return join->inputs[0];
}

static bool match_softmax(fr_attention_match *m, const fr_node *softmax, bool has_sinks, int *rank) {
    const fr_edge *edge = softmax->inputs[0], *unshifted = before_shift(m, edge);
    int readers = unshifted ? 2 : 1;
    if (unshifted) edge = unshifted;
    if (has_sinks) edge = before_sinks(m, edge, readers), readers = 1;
    scores s = {0};
    if (!edge || !match_scores(m, edge, readers, &s)) return false;
    *rank = s.rank;
    return !s.is_under_tanh && fr_softmax_is_of_last_axis(softmax, s.rank) && (!has_sinks || s.rank == 4);
}

// ---- After the softmax ----

static bool is_nan_guard(fr_attention_match *m, const fr_node *node) {
    const fr_node *test = fr_node_is(node, OP_Where) ? fr_made_by(node->inputs[0], OP_IsNaN) : NULL;
    float value;
    return test && test->inputs[0] == node->inputs[2] && fr_is_private(node->inputs[0], 1) &&
           shape_of(m, node->inputs[1])->rank <= m->rank && fr_fixed_scalar(m->symbols, node->inputs[1], &value) &&
           value == 0;
}

static bool drops_last_column(fr_attention_match *m, const fr_edge *edge) {
    const fr_size *starts[FR_MAX_RANK];
    const shape *x = shape_of(m, edge->producer->inputs[0]), *y = shape_of(m, edge);
    bool drops = x->rank == 4 && fr_part_starts(m->symbols, edge, starts);
    for (int axis = 0; drops && axis < 4; axis++)
        drops =
            fr_size_is(starts[axis], 0) && x->dims[axis] == fr_size_shift(&m->symbols->table, y->dims[axis], axis == 3);
    return drops;
}

static bool match_weights(fr_attention_match *m, const fr_edge *edge, int readers, bool has_sinks, int depth,
                          int *rank) {
    const fr_node *node = edge->producer;
    if (!node || !node->op || !fr_is_private(edge, readers) || depth++ == MAX_NODES) return false;
    if (fr_node_is(node, OP_Softmax)) return match_softmax(m, node, has_sinks, rank);
    if (before_cast(m, edge)) return match_weights(m, node->inputs[0], 1, has_sinks, depth, rank);
    if (node->op->flags & FR_OP_RESHAPE)
        return !has_sinks && match_weights(m, node->inputs[0], 1, false, depth, rank) && regroups(m, node, rank);
    if (fr_node_is(node, OP_Slice))
        return !has_sinks && drops_last_column(m, edge) && match_weights(m, node->inputs[0], 1, true, depth, rank);
    m->parameters.masked_rows = FR_NAN_WEIGHTS_ZERO;
    return is_nan_guard(m, node) && match_weights(m, node->inputs[2], 2, has_sinks, depth, rank);
}

bool fr_match_spelled_attention(fr_attention_match *m) {
    ferrule_dtype dtype = m->last->outputs[0]->type.dtype;
    int rank = 0;
    m->rank = shape_of(m, m->last->inputs[1])->rank;
    m->parameters.has_scale = true;
    return (dtype == FERRULE_FLOAT32 || dtype == FERRULE_FLOAT16) && (m->rank == 3 || m->rank == 4) &&
           match_weights(m, m->last->inputs[0], 1, false, 0, &rank) && rank == m->rank &&
           m->parameters.scale > MIN_TOTAL_SCALE && m->parameters.scale < MAX_TOTAL_SCALE &&
           fr_match_operand(m, FR_ATTENTION_V, m->last->inputs[1], false);
}
