// Finding the cache in an attention's keys and values. The operator will make the presents, so nothing that it reads
// may be made from them. An edge *carries* the cache if it is made from the keys or values before the attention ends.
#include "ops/nn/emit.h"
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

static bool is_input(const fr_edge *edge) {
    return !edge->producer && !edge->weight;
}

static bool is_appended_to(const fr_operand *x) {
    const fr_node *join = fr_made_by(x->edge, OP_Concat);
    return join && !x->is_transposed && !x->edge->replacement && join->input_count == 2 &&
           fr_axis_within(join, 1, 4) == 2 && is_input(join->inputs[0]) && !join->inputs[1]->weight;
}

static bool carries(const fr_attention_match *m, const fr_edge *edge) {
    return edge && m->carried_to[edge->id] == m->last;
}

static bool is_size_of_carrier(const fr_atom *atom, const void *match) {
    return carries(match, atom->edge) && atom->edge->producer;
}

// Whether the node is a Shape whose result can be written without the edges that carry the cache.
static bool can_restate(const fr_attention_match *m, const fr_node *node) {
    if (!fr_is_plain(node, OP_Shape) || !node->outputs[0]) return false;
    const fr_symbolic_shape *x = fr_symbolic_shape_of(m->symbols, node->inputs[0]);
    for (int axis = 0; axis < x->rank; axis++) {
        if (fr_size_has(x->dims[axis], is_size_of_carrier, m)) return false;
    }
    return x->rank != FR_UNKNOWN;
}

static void mark(fr_attention_match *m, fr_edge *edge) {
    if (!edge || carries(m, edge)) return;
    m->carried_to[edge->id] = m->last;
    if (!FR_PUSH(&m->symbols->table.arena, m->carriers, edge)) m->symbols->table.out_of_memory = true;
}

// Returns false if the cache reaches an attention that has been raised, since each might then need the other's result.
static bool mark_carriers(fr_attention_match *m) {
    bool is_apart = true;
    mark(m, m->operands[FR_ATTENTION_K].edge);
    mark(m, m->operands[FR_ATTENTION_V].edge);
    for (size_t next = 0; next < m->carriers.count; next++) {
        const fr_edge *edge = m->carriers.items[next];
        is_apart &= !edge->replacement;
        for (int i = 0; i < edge->use_count; i++) {
            const fr_node *node = edge->uses[i];
            if (node->id >= m->last->id || can_restate(m, node)) continue;
            for (int j = 0; j < node->output_count; j++) mark(m, node->outputs[j]);
        }
    }
    return is_apart;
}

bool fr_needs_own_presents(const fr_attention_match *m) {
    bool needs = carries(m, m->sinks);
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) needs |= carries(m, m->inputs[i]);
    for (int i = 0; i < m->step_count; i++) needs |= carries(m, m->steps[i].edge);
    for (int i = 0; i < m->assumption_count; i++) needs |= fr_size_has(m->assumptions[i].size, is_size_of_carrier, m);
    return needs && m->presents[0];
}

void fr_find_cache(fr_attention_match *m, bool is_in_decoder) {
    const fr_operand *k = &m->operands[FR_ATTENTION_K], *v = &m->operands[FR_ATTENTION_V];
    fr_edge **in = m->inputs;
    if (k->edge != v->edge && is_appended_to(k) && is_appended_to(v)) {
        for (int i = 0; i < 2; i++) {
            m->presents[i] = m->operands[FR_ATTENTION_K + i].edge;
            in[FR_ATTENTION_PAST_K + i] = m->presents[i]->producer->inputs[0];
            in[FR_ATTENTION_K + i] = m->presents[i]->producer->inputs[1];
        }
        m->grows = mark_carriers(m) && !fr_needs_own_presents(m);
        if (m->grows) return;
        m->carriers.count = 0;
        m->presents[0] = m->presents[1] = NULL;
    }
    bool is_past = is_in_decoder && is_input(k->edge) && is_input(v->edge) && !k->is_transposed;
    for (int i = 0; i < 2; i++) {
        in[FR_ATTENTION_K + i] = is_past ? NULL : m->operands[FR_ATTENTION_K + i].edge;
        in[FR_ATTENTION_PAST_K + i] = is_past ? m->operands[FR_ATTENTION_K + i].edge : NULL;
    }
    if (is_past) mark_carriers(m);
}

void fr_restate_shapes(fr_builder *b, const fr_attention_match *m) {
    for (size_t index = 0; index < m->carriers.count; index++) {
        const fr_edge *edge = m->carriers.items[index];
        const fr_symbolic_shape *x = fr_symbolic_shape_of(m->symbols, edge);
        for (int i = 0; edge->producer && i < edge->use_count; i++) {
            fr_node *node = edge->uses[i];
            if (!can_restate(m, node) || node->outputs[0]->replacement) continue;
            fr_edge *sizes[FR_MAX_RANK];
            int from, to;
            fr_shape_node_axes(node, x->rank, &from, &to);
            for (int axis = from; axis < to; axis++) sizes[axis] = fr_emit_symbolic_size(b, x->dims[axis]);
            fr_edge *none = to > from ? NULL : fr_emit_ints(b, &(int64_t){0}, 0);
            fr_emit_result(b, node, 0, none ? none : fr_emit_concat(b, 0, sizes + from, to - from));
        }
    }
}
