// Replaces spelled-out attention by ferrule.Attention where that saves a copy of the cache, a mask or a repeat of the
// heads. Other attention, such as an encoder's, is left for the backends to fuse once shapes are exact.
#include "passes/steps.h"
#include "rewrites/attention/match.h"
#include "rewrites/patterns.h"

typedef struct raiser {
    fr_builder builder;
    fr_symbols symbols;
    bool has_cache; // some attention so far has a cache that grows
    bool has_changed;
} raiser;

static const fr_symbolic_shape *shape_of(const fr_attention_match *m, const fr_edge *edge) {
    return fr_symbolic_shape_of(m->symbols, edge);
}

// ---- Sizes ----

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

static const fr_size *broadcast(const fr_attention_match *m, const fr_size *a, const fr_size *b) {
    return fr_size_combine(&m->symbols->table, FR_ATOM_BROADCAST, a, b);
}

static const fr_size *key_heads(const fr_attention_match *m) {
    return broadcast(m, m->operands[FR_ATTENTION_K].dims[1], m->operands[FR_ATTENTION_V].dims[1]);
}

// Where no cache grows, any operand may be shared by the rows of a batch or by the heads, and is expanded to them.
static bool may_expand(const fr_attention_match *m) {
    return !m->grows && m->rank == 4;
}

static void broadcast_extents(fr_attention_match *m) {
    const fr_size **batch = &m->extents[FR_EXTENT_BATCH], **heads = &m->extents[FR_EXTENT_HEADS];
    if (!may_expand(m)) return;
    *batch =
        broadcast(m, *batch, broadcast(m, m->operands[FR_ATTENTION_K].dims[0], m->operands[FR_ATTENTION_V].dims[0]));
    if (!m->operands[FR_ATTENTION_K].repeats) *heads = broadcast(m, *heads, key_heads(m));
    for (int i = 0; i < m->step_count; i++) {
        const fr_symbolic_shape *mask = shape_of(m, m->steps[i].edge);
        if (mask->rank == 4) *batch = broadcast(m, *batch, mask->dims[0]);
        if (mask->rank >= 3) *heads = broadcast(m, *heads, mask->dims[mask->rank - 3]);
    }
}

// MatMul pairs heads one to one, or shares a single one.
static bool heads_agree(fr_attention_match *m) {
    const fr_operand *k = &m->operands[FR_ATTENTION_K], *v = &m->operands[FR_ATTENTION_V];
    const fr_size *heads = key_heads(m);
    bool are_expanded = may_expand(m) && m->inputs[FR_ATTENTION_K] && !k->repeats;
    bool differ = k->dims[1] != v->dims[1] && (m->rank == 3 || fr_size_is(k->dims[1], 1) || fr_size_is(v->dims[1], 1));
    if (!heads || k->repeats != v->repeats || (differ && !are_expanded)) return false;
    if (k->repeats) heads = fr_size_combine(&m->symbols->table, FR_ATOM_PRODUCT, heads, k->repeats);
    if (m->rank == 3) return heads == m->extents[FR_EXTENT_HEADS];
    return fr_size_is(heads, 1) || (!k->repeats && !fr_size_is_fixed(heads)) ||
           fr_assume(m, heads, FR_EQUALS, FR_EXTENT_HEADS);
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
        const fr_operand *x = &m->operands[i];
        if (!in[i]) continue;
        if (x->is_transposed) in[i] = emit_untransposed(b, in[i]);
        const fr_size *batch = m->extents[FR_EXTENT_BATCH];
        const fr_size *heads = i == FR_ATTENTION_Q ? m->extents[FR_EXTENT_HEADS] : key_heads(m);
        if (!may_expand(m) || (x->dims[0] == batch && x->dims[1] == heads)) continue;
        fr_edge *rows = fr_emit_symbolic_size(b, batch), *groups = fr_emit_symbolic_size(b, heads);
        in[i] = FR_EMIT(b, OP_Expand, in[i], FR_CONCAT(b, 0, rows, groups, FR_INTS(b, 1, 1)));
    }
    if (m->sinks) in[FR_ATTENTION_SINKS] = fr_emit_reshape(b, m->sinks, FR_INTS(b, -1));
}

static void emit(raiser *state, fr_attention_match *m) {
    fr_builder *b = &state->builder;
    fr_restate_shapes(b, m);
    m->inputs[FR_ATTENTION_ASSUMED] = fr_emit_assumptions(b, m);
    fr_node *node = fr_emit_inner_attention(b, &m->parameters, m->inputs);
    if (!node) return;
    if (m->first) node->choice = fr_stricter_choice(m->last->choice, m->first->choice);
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
    fr_found_rotation rotation;
    m->inputs[FR_ATTENTION_Q] = m->operands[FR_ATTENTION_Q].edge;
    fr_find_cache(m, state->has_cache);
    bool rotates = m->grows && fr_find_rotation(m, &rotation);
    if (rotates) fr_assume(m, fr_axis_size(m->symbols, rotation.tables[0], 2), FR_AT_MOST, FR_EXTENT_QUERIES);
    measure(m);
    broadcast_extents(m);
    bool is_causal = m->inputs[FR_ATTENTION_K] && fr_find_causal_mask(m);
    bool pays = is_causal || m->inputs[FR_ATTENTION_PAST_K] || m->parameters.softcap != 0 || m->sinks ||
                m->operands[FR_ATTENTION_K].repeats;
    if (!pays || !m->extents[FR_EXTENT_BATCH] || !m->extents[FR_EXTENT_HEADS] || !heads_agree(m) ||
        !fr_choose_masks(m) || fr_needs_own_presents(m) || !fr_settle_assumptions(m))
        return;
    if (rotates) fr_emit_rotation_tables(&state->builder, m, &rotation);
    emit_spelled_operands(&state->builder, m);
    fr_emit_masks(&state->builder, m);
    emit(state, m);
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
    bool has_presents = fr_node_output(node, FR_ATTENTION_PRESENT_K) || fr_node_output(node, FR_ATTENTION_PRESENT_V);
    bool takes_in = false;
    if (!has_presents && !in[FR_ATTENTION_PAST_K] && !p->key_heads) {
        fr_attention_match tried = *m;
        const fr_operand *k = &tried.operands[FR_ATTENTION_K], *v = &tried.operands[FR_ATTENTION_V];
        if (fr_match_operand(&tried, FR_ATTENTION_K, in[FR_ATTENTION_K], false) && k->scale == 1 &&
            fr_match_operand(&tried, FR_ATTENTION_V, in[FR_ATTENTION_V], false) && k->repeats == v->repeats) {
            fr_find_cache(&tried, state->has_cache);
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
    if (!(takes_in || is_causal) || fr_needs_own_presents(m) || !fr_settle_assumptions(m)) return;
    if (is_causal) fr_emit_masks(&state->builder, m);
    emit(state, m);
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
    const fr_node **carried_to = fr_arena_alloc(&state->symbols.table.arena, graph->edges.count, sizeof *carried_to);
    FR_NEED(carried_to);
    // New nodes go at the end, and the old ones stay as they are until the graph is sorted.
    for (size_t index = 0, count = graph->nodes.count; index < count; index++) {
        fr_node *node = graph->nodes.items[index];
        bool is_product = fr_is_plain(node, OP_MatMul) && node->outputs[0] && !node->inputs[1]->weight;
        if (!is_product && !fr_is_plain(node, OP_INNER_Attention)) continue;
        fr_attention_match m = {&state->symbols, node, carried_to};
        state->builder.name = node->name;
        state->builder.choice = node->choice;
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
