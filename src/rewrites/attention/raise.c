// Replaces spelled-out attention by ferrule.Attention where that saves a copy of the cache, a mask or a repeat of the
// heads. Other attention, such as an encoder's, is left for the backends to fuse once shapes are exact.
#include "passes/steps.h"
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

typedef struct raiser {
    fr_builder builder;
    fr_symbols symbols;
    size_t *carries; // by edge id: one more than the id of the last attention whose cache the edge was made from
    bool has_cache;  // some attention so far has a cache that grows
    bool has_changed;
} raiser;

static const fr_symbolic_shape *shape_of(const fr_attention_match *m, const fr_edge *edge) {
    return fr_symbolic_shape_of(m->symbols, edge);
}

static bool is_input(const fr_edge *edge) {
    return !edge->producer && !edge->weight;
}

// ---- The cache ----

static bool is_appended_to(const fr_operand *x) {
    const fr_node *join = fr_made_by(x->edge, OP_Concat);
    return join && !x->is_transposed && !x->edge->replacement && join->input_count == 2 &&
           fr_axis_within(join, 1, 4) == 2 && is_input(join->inputs[0]) && join->inputs[1]->producer;
}

typedef struct carried {
    const raiser *state;
    size_t mark;
} carried;

static bool is_size_of_carrier(const fr_atom *atom, const void *context) {
    const carried *c = context;
    return atom->edge && atom->edge->producer && c->state->carries[atom->edge->id] == c->mark;
}

// Whether the node is a Shape whose result can be written without the edges that carry the cache.
static bool can_restate(const carried *c, const fr_node *node) {
    if (!fr_is_plain(node, OP_Shape) || !node->outputs[0]) return false;
    const fr_symbolic_shape *x = fr_symbolic_shape_of(&c->state->symbols, node->inputs[0]);
    for (int axis = 0; axis < x->rank; axis++) {
        if (fr_size_has(x->dims[axis], is_size_of_carrier, c)) return false;
    }
    return x->rank != FR_UNKNOWN;
}

// Marks what is made from the keys and values before the attention ends. Returns false if that is also what an earlier
// operator reads, since the two might then each need the other's result.
static bool mark_carriers(raiser *state, const fr_attention_match *m, fr_edge_list *marked) {
    carried c = {state, m->last->id + 1};
    bool is_apart = true;
    for (int i = FR_ATTENTION_K; i <= FR_ATTENTION_V; i++) {
        state->carries[m->operands[i].edge->id] = c.mark;
        if (!FR_PUSH(&state->symbols.table.arena, *marked, m->operands[i].edge))
            state->symbols.table.out_of_memory = true;
    }
    for (size_t next = 0; next < marked->count; next++) {
        const fr_edge *edge = marked->items[next];
        for (int i = 0; i < edge->use_count; i++) {
            const fr_node *node = edge->uses[i];
            for (int j = 0; node->id < m->last->id && !can_restate(&c, node) && j < node->output_count; j++) {
                fr_edge *result = node->outputs[j];
                if (!result || state->carries[result->id] == c.mark) continue;
                is_apart &= !result->replacement;
                state->carries[result->id] = c.mark;
                if (!FR_PUSH(&state->symbols.table.arena, *marked, result)) state->symbols.table.out_of_memory = true;
            }
        }
    }
    return is_apart;
}

// Whether the operator would need its own presents, through an input or an assumption.
static bool needs_presents(const raiser *state, const fr_attention_match *m) {
    carried c = {state, m->last->id + 1};
    bool needs = m->sinks && state->carries[m->sinks->id] == c.mark;
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) needs |= m->inputs[i] && state->carries[m->inputs[i]->id] == c.mark;
    for (int i = 0; i < m->step_count; i++) needs |= state->carries[m->steps[i].edge->id] == c.mark;
    for (int i = 0; i < m->assumption_count; i++) needs |= fr_size_has(m->assumptions[i].size, is_size_of_carrier, &c);
    return needs;
}

// Exporters read the cache's length from the repeated or transposed keys, which are about to go.
static void restate_shapes(raiser *state, const fr_attention_match *m, const fr_edge_list *carriers) {
    fr_builder *b = &state->builder;
    carried c = {state, m->last->id + 1};
    for (size_t index = 0; index < carriers->count; index++) {
        const fr_edge *edge = carriers->items[index];
        const fr_symbolic_shape *x = shape_of(m, edge);
        for (int i = 0; edge->producer && i < edge->use_count; i++) {
            fr_node *node = edge->uses[i];
            if (!can_restate(&c, node) || node->outputs[0]->replacement) continue;
            fr_edge *sizes[FR_MAX_RANK];
            int from, to;
            fr_shape_node_axes(node, x->rank, &from, &to);
            for (int axis = from; axis < to; axis++) sizes[axis] = fr_emit_symbolic_size(b, x->dims[axis]);
            fr_emit_result(b, node, 0,
                           to > from ? fr_emit_concat(b, 0, sizes + from, to - from)
                                     : fr_emit_ints(b, &(int64_t){0}, 0));
        }
    }
}

// Sets the operator's keys, values and past.
static void find_cache(raiser *state, fr_attention_match *m, bool may_grow, fr_edge_list *carriers) {
    const fr_operand *k = &m->operands[FR_ATTENTION_K], *v = &m->operands[FR_ATTENTION_V];
    fr_edge **in = m->inputs;
    if (may_grow && k->edge != v->edge && is_appended_to(k) && is_appended_to(v)) {
        for (int i = 0; i < 2; i++) {
            m->presents[i] = m->operands[FR_ATTENTION_K + i].edge;
            in[FR_ATTENTION_PAST_K + i] = m->presents[i]->producer->inputs[0];
            in[FR_ATTENTION_K + i] = m->presents[i]->producer->inputs[1];
        }
        if ((m->grows = mark_carriers(state, m, carriers) && !needs_presents(state, m))) return;
        carriers->count = 0;
        in[FR_ATTENTION_PAST_K] = in[FR_ATTENTION_PAST_V] = m->presents[0] = m->presents[1] = NULL;
    }
    // In a decoder, keys that are inputs are those of an encoder's states: a past that does not grow.
    bool is_past = may_grow && state->has_cache && is_input(k->edge) && is_input(v->edge) && !k->is_transposed;
    in[FR_ATTENTION_K] = in[FR_ATTENTION_V] = NULL;
    for (int i = 0; i < 2; i++)
        in[(is_past ? FR_ATTENTION_PAST_K : FR_ATTENTION_K) + i] = m->operands[FR_ATTENTION_K + i].edge;
    if (is_past) mark_carriers(state, m, carriers);
}

// ---- Sizes ----

// MatMul pairs heads one to one, or shares a single one.
static bool heads_agree(fr_attention_match *m) {
    const fr_operand *q = &m->operands[FR_ATTENTION_Q], *k = &m->operands[FR_ATTENTION_K],
                     *v = &m->operands[FR_ATTENTION_V];
    const fr_size *heads = k->dims[1];
    if (k->repeats != v->repeats ||
        (heads != v->dims[1] && (fr_size_is_fixed(heads) || fr_size_is_fixed(v->dims[1])) && !m->grows))
        return false;
    if (k->repeats) heads = fr_size_combine(&m->symbols->table, FR_ATOM_PRODUCT, heads, k->repeats);
    if (m->rank == 3) return heads == q->dims[1] && k->dims[1] == v->dims[1];
    if (fr_size_is(heads, 1) || (!k->repeats && !fr_size_is_fixed(heads) && !fr_size_is(q->dims[1], 1))) return true;
    return fr_assume(m, heads, FR_EQUALS, FR_EXTENT_HEADS);
}

// Without a past, an operand may be shared by the rows of a batch, and is expanded to them.
static const fr_size *common_batch(fr_attention_match *m) {
    const fr_size *batch = fr_axis_size(m->symbols, m->inputs[FR_ATTENTION_Q], 0);
    if (m->grows || m->rank == 3) return batch;
    for (int i = FR_ATTENTION_K; i <= FR_ATTENTION_V; i++)
        batch = fr_size_combine(&m->symbols->table, FR_ATOM_BROADCAST, batch, m->operands[i].dims[0]);
    for (int i = 0; i < m->step_count; i++) {
        const fr_symbolic_shape *mask = shape_of(m, m->steps[i].edge);
        if (mask->rank == 4) batch = fr_size_combine(&m->symbols->table, FR_ATOM_BROADCAST, batch, mask->dims[0]);
    }
    return batch;
}

static void measure(fr_attention_match *m) {
    fr_symbols *s = m->symbols;
    fr_edge *q = m->inputs[FR_ATTENTION_Q], *k = m->inputs[FR_ATTENTION_K], *past = m->inputs[FR_ATTENTION_PAST_K];
    const fr_size *zero = fr_size_number(&s->table, 0), *added = zero, **extents = m->extents;
    bool has_heads = shape_of(m, q)->rank != 3;
    if (k)
        added = fr_axis_size(s, k, shape_of(m, k)->rank == 3 ? 1 : m->operands[FR_ATTENTION_K].is_transposed ? 3 : 2);
    extents[FR_EXTENT_BATCH] = fr_axis_size(s, q, 0);
    extents[FR_EXTENT_HEADS] = has_heads ? fr_axis_size(s, q, 1) : fr_size_number(&s->table, m->parameters.heads);
    extents[FR_EXTENT_QUERIES] = fr_axis_size(s, q, has_heads ? 2 : 1);
    extents[FR_EXTENT_PAST] = past ? fr_axis_size(s, past, 2) : zero;
    extents[FR_EXTENT_KEYS] = fr_size_add(&s->table, extents[FR_EXTENT_PAST], 1, added);
}

// ---- Assumptions ----

static bool holds(fr_size_table *table, const fr_size *size, fr_attention_relation relation, const fr_size *extent) {
    if (relation == FR_EQUALS) return size == extent;
    return relation == FR_AT_MOST ? fr_size_at_most(table, size, extent) || fr_size_covers(extent, size)
                                  : fr_size_at_most(table, extent, size);
}

static bool is_own_length(const fr_atom *atom, const void *context) {
    const fr_attention_match *m = context;
    return atom->edge && atom->number == 2 &&
           (atom->edge == m->inputs[FR_ATTENTION_PAST_K] || atom->edge == m->inputs[FR_ATTENTION_PAST_V]);
}

static const fr_size *with_past(const fr_attention_match *m, const fr_size *size, const fr_size *past) {
    const fr_size *restated = size;
    for (int i = 0; past && i < 2; i++) {
        const fr_atom *own = fr_size_atom(fr_axis_size(m->symbols, m->inputs[FR_ATTENTION_PAST_K + i], 2));
        if (own) restated = fr_size_substitute(&m->symbols->table, restated, own, past);
    }
    return restated ? restated : size;
}

// Drops the assumptions that are proved, and returns false if one is disproved. Once the past is assumed to be as long
// as another layer's, the rest are written in terms of that one, so that all layers share them.
static bool settle_assumptions(fr_attention_match *m) {
    fr_size_table *table = &m->symbols->table;
    const fr_size *past = NULL;
    for (int i = 0; i < m->assumption_count; i++) {
        const fr_assumption *each = &m->assumptions[i];
        if (each->extent == FR_EXTENT_PAST && !fr_size_has(each->size, is_own_length, m)) past = each->size;
    }
    int count = m->assumption_count;
    m->assumption_count = 0;
    for (int i = 0; i < count; i++) {
        fr_assumption each = m->assumptions[i];
        const fr_size *size = with_past(m, each.size, past), *extent = m->extents[each.extent];
        if (each.extent != FR_EXTENT_PAST) extent = with_past(m, extent, past);
        if (holds(table, size, each.relation, extent)) continue;
        if (fr_size_is_fixed(fr_size_add(table, size, -1, extent))) return false;
        fr_assume(m, size, each.relation, each.extent);
    }
    return true;
}

static fr_edge *emit_assumptions(fr_builder *b, const fr_attention_match *m) {
    fr_edge *parts[2 * FR_MAX_ASSUMPTIONS];
    for (int i = 0, part = 0; i < m->assumption_count; i++) {
        parts[part++] = fr_emit_symbolic_size(b, m->assumptions[i].size);
        parts[part++] = FR_INTS(b, m->assumptions[i].relation, m->assumptions[i].extent);
    }
    return m->assumption_count ? fr_emit_concat(b, 0, parts, 2 * m->assumption_count) : NULL;
}

// ---- Emitting ----

// The keys as [B, G, length, size]. An exporter joins their transposition to the one that brought the heads forward.
static fr_edge *emit_untransposed(fr_builder *b, fr_edge *keys) {
    const fr_node *node = fr_made_by(keys, OP_Transpose);
    int order[FR_MAX_RANK];
    if (!node || !fr_transpose_order(node, 4, order)) return FR_TRANSPOSE(b, keys, 0, 1, 3, 2);
    return FR_TRANSPOSE(b, node->inputs[0], order[0], order[1], order[3], order[2]);
}

static void emit_spelled_operands(fr_builder *b, fr_attention_match *m) {
    fr_edge **in = m->inputs;
    for (int i = FR_ATTENTION_Q; i <= FR_ATTENTION_V; i++) {
        if (!in[i] || m->grows) continue;
        bool is_shared = m->rank == 4 && fr_axis_size(m->symbols, in[i], 0) != m->extents[FR_EXTENT_BATCH];
        if (m->operands[i].is_transposed) in[i] = emit_untransposed(b, in[i]);
        if (!is_shared) continue;
        fr_edge *batch = fr_emit_symbolic_size(b, m->extents[FR_EXTENT_BATCH]);
        in[i] = FR_EMIT(b, OP_Expand, in[i], FR_CONCAT(b, 0, batch, FR_INTS(b, 1, 1, 1)));
    }
    if (m->sinks) in[FR_ATTENTION_SINKS] = fr_emit_reshape(b, m->sinks, FR_INTS(b, -1));
}

static void emit(raiser *state, fr_attention_match *m, const fr_edge_list *carriers) {
    fr_builder *b = &state->builder;
    restate_shapes(state, m, carriers);
    m->inputs[FR_ATTENTION_ASSUMED] = emit_assumptions(b, m);
    fr_node *node = fr_emit_inner_attention(b, &m->parameters, m->inputs);
    if (!node) return;
    fr_edge *y = node->outputs[FR_ATTENTION_Y];
    if (m->rank == 3) y = FR_RESHAPE(b, y, fr_emit_span(b, y, 0, 2), fr_emit_dims(b, y, 2, FR_TO_END));
    fr_emit_result(b, m->last, 0, fr_emit_cast(b, y, m->last->outputs[0]->type.dtype));
    for (int i = 0; i < 2; i++) {
        fr_edge *old = m->presents[i] ? m->presents[i] : fr_node_output(m->last, FR_ATTENTION_PRESENT_K + i);
        if (old) fr_edge_replace(old, node->outputs[FR_ATTENTION_PRESENT_K + i]);
    }
    state->has_cache |= m->grows;
    state->has_changed = true;
}

// ---- The two starting points ----

static void raise_spelled(raiser *state, fr_attention_match *m) {
    if (!fr_match_spelled_attention(m)) return;
    fr_edge_list carriers = {0};
    fr_found_rotation rotation;
    m->inputs[FR_ATTENTION_Q] = m->operands[FR_ATTENTION_Q].edge;
    find_cache(state, m, true, &carriers);
    bool rotates = m->grows && fr_find_rotation(m, &rotation);
    if (rotates) fr_assume(m, fr_axis_size(m->symbols, rotation.tables[0], 2), FR_AT_MOST, FR_EXTENT_QUERIES);
    measure(m);
    m->extents[FR_EXTENT_BATCH] = common_batch(m);
    bool is_causal = m->inputs[FR_ATTENTION_K] && fr_find_causal_mask(m);
    bool pays = is_causal || m->inputs[FR_ATTENTION_PAST_K] || m->parameters.softcap != 0 || m->sinks ||
                m->operands[FR_ATTENTION_K].repeats;
    if (!pays || !m->extents[FR_EXTENT_BATCH] || !heads_agree(m) || !fr_choose_masks(m) ||
        (m->grows && needs_presents(state, m)) || !settle_assumptions(m))
        return;
    if (rotates) fr_emit_rotation_tables(&state->builder, m, &rotation);
    emit_spelled_operands(&state->builder, m);
    fr_emit_masks(&state->builder, m);
    emit(state, m, &carriers);
}

// PyTorch exports ONNX's Attention with the cache joined, the heads repeated and the mask made outside it.
static void extend_operator(raiser *state, fr_attention_match *m) {
    const fr_node *node = m->last;
    const fr_attention_parameters *p = &m->parameters;
    fr_edge **in = m->inputs;
    m->parameters = fr_attention_parameters_of(node);
    m->rank = 4;
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) {
        in[i] = fr_node_input(node, i);
        if (in[i] && i > FR_ATTENTION_BIAS) return;
    }
    if (p->causal || p->window || !in[FR_ATTENTION_K] || !node->outputs[0] ||
        shape_of(m, in[FR_ATTENTION_Q])->rank < 3 || shape_of(m, in[FR_ATTENTION_K])->rank < 3)
        return;
    fr_edge_list carriers = {0};
    bool has_presents = fr_node_output(node, FR_ATTENTION_PRESENT_K) || fr_node_output(node, FR_ATTENTION_PRESENT_V);
    bool takes_in = false;
    if (!has_presents && !in[FR_ATTENTION_PAST_K] && !p->key_heads) {
        fr_attention_match tried = *m;
        const fr_operand *k = &tried.operands[FR_ATTENTION_K], *v = &tried.operands[FR_ATTENTION_V];
        if (fr_match_operand(&tried, FR_ATTENTION_K, in[FR_ATTENTION_K], false) && k->scale == 1 &&
            fr_match_operand(&tried, FR_ATTENTION_V, in[FR_ATTENTION_V], false) && k->repeats == v->repeats) {
            find_cache(state, &tried, true, &carriers);
            takes_in = tried.inputs[FR_ATTENTION_PAST_K] || k->repeats;
            if (takes_in) *m = tried;
        }
    } else {
        m->grows = in[FR_ATTENTION_PAST_K];
    }
    measure(m);
    fr_edge *mask = in[FR_ATTENTION_MASK];
    m->steps[0] = (fr_mask_step){mask, mask && mask->type.dtype == FERRULE_BOOL, true, p->fills[FR_BY_FLAG]};
    // A mask's last axis may be too short, and is then padded.
    const fr_symbolic_shape *form = mask ? shape_of(m, mask) : NULL;
    m->step_count = form && form->rank > 0 && !fr_size_is_fixed(form->dims[form->rank - 1]);
    m->step_count |= form && form->rank > 0 && form->dims[form->rank - 1] == m->extents[FR_EXTENT_KEYS];
    bool is_causal = in[FR_ATTENTION_K] && fr_find_causal_mask(m);
    state->has_cache |= m->grows;
    if (!(takes_in || is_causal) || (m->presents[0] && needs_presents(state, m)) || !settle_assumptions(m)) return;
    if (is_causal) fr_emit_masks(&state->builder, m);
    emit(state, m, &carriers);
}

// ---- The pass ----

// PyTorch's tracer joins an empty tensor to the past, and leaves a Concat of the past alone.
static bool is_lone_concat(const fr_node *node) {
    return fr_is_plain(node, OP_Concat) && node->input_count == 1 && node->outputs[0] && !node->outputs[0]->is_output &&
           node->inputs[0]->shape_is_checked && fr_axis_within(node, 1, node->inputs[0]->shape.rank) >= 0;
}

static void drop_unread_presents(fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        for (int i = FR_ATTENTION_PRESENT_K; fr_node_is(node, OP_INNER_Attention) && i < node->output_count; i++) {
            if (node->outputs[i] && !fr_edge_is_read(node->outputs[i])) node->outputs[i] = NULL;
        }
    }
}

static fr_status raise_all(raiser *state, fr_graph *graph) {
    FR_TRY(fr_find_symbolic_shapes(graph, &state->symbols));
    FR_NEED(state->carries = fr_arena_alloc(&state->symbols.table.arena, graph->edges.count, sizeof *state->carries));
    // New nodes go at the end, and the old ones stay as they are until the graph is sorted.
    for (size_t index = 0, count = graph->nodes.count; index < count; index++) {
        fr_node *node = graph->nodes.items[index];
        bool is_product = fr_is_plain(node, OP_MatMul) && node->outputs[0] && !node->inputs[1]->weight;
        if (!is_product && !fr_is_plain(node, OP_INNER_Attention)) continue;
        fr_attention_match m = {&state->symbols, node};
        state->builder.name = node->name;
        (is_product ? raise_spelled : extend_operator)(state, &m);
        FR_TRY(state->builder.status);
        FR_NEED(!state->symbols.table.out_of_memory);
    }
    if (!state->has_changed) return NULL;
    FR_TRY(fr_graph_sort(graph));
    drop_unread_presents(graph);
    FR_TRY(fr_graph_tidy(graph));
    FR_TRY(fr_fold_constants(graph));
    return fr_merge_equal_nodes(graph);
}

fr_status fr_raise_attention(fr_graph *graph) {
    bool may_attend = false, has_lone_concat = false;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        may_attend |= fr_node_is(node, OP_Softmax) || fr_node_is(node, OP_INNER_Attention);
        if (!is_lone_concat(node)) continue;
        fr_edge_replace(node->outputs[0], node->inputs[0]);
        has_lone_concat = true;
    }
    if (has_lone_concat) FR_TRY(fr_graph_tidy(graph));
    if (!may_attend) return NULL;
    raiser state = {{graph}};
    fr_status status = raise_all(&state, graph);
    fr_size_table_free(&state.symbols.table);
    return status;
}
