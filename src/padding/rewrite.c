// Going through the nodes in order, and emitting the packed form of those in regions, with Pack and Unpack round them.
#include "padding/rewrite.h"

#include "ops/nn/packed_tokens.h"

// A Pack of an edge from outside. Readers that see the same tokens in it share one.
typedef struct packing {
    const fr_region *region;
    fr_token_axes tokens;
    fr_edge *packed;
    struct packing *next;
} packing;

typedef struct edge_state {
    fr_edge *packed;   // of an edge that a region computes
    fr_edge *unpacked; // the same, for readers outside
    packing *packings; // of any other edge
} edge_state;

// What the rewrite has emitted for a region's masks.
typedef struct region_state {
    fr_edge *table;
    fr_scoring *scorings; // one for each of the region's `attentions`
} region_state;

typedef struct rewriter {
    fr_builder builder;
    fr_regions *regions;
    edge_state *edges;    // by the ids of the original graph
    region_state *states; // by region
} rewriter;

static void *allocate(rewriter *r, size_t count, size_t size) {
    return fr_builder_need(&r->builder, fr_arena_alloc(&r->regions->arena, count, size));
}

// ---- Masks ----

// Makes [batch or 1, heads or 1, queries or 1, keys or 1] of a mask that is broadcast to `scores`. The axes of the
// scores before their last two hold the batch and then the heads, grouped in any way.
static fr_edge *emit_mask(fr_builder *b, const fr_masked_attention *a, fr_edge *mask, const fr_shape *scores) {
    fr_shape aligned = *scores;
    for (int axis = 0; axis < aligned.rank; axis++) {
        int own = axis - (aligned.rank - mask->shape.rank);
        aligned.dims[axis] = own < 0 ? 1 : mask->shape.dims[own];
    }
    int matrices = scores->rank - 2, split = 0;
    while (split < matrices && fr_shape_span(scores, 0, split) < a->batch) split++;
    fr_shape shape = FR_SHAPE(fr_shape_span(&aligned, 0, split), fr_shape_span(&aligned, split, matrices),
                              aligned.dims[matrices], aligned.dims[matrices + 1]);
    bool splits_evenly = fr_shape_span(scores, 0, split) == a->batch &&
                         (shape.dims[0] == 1 || shape.dims[0] == a->batch) &&
                         (shape.dims[1] == 1 || shape.dims[1] == a->heads);
    if (!splits_evenly && shape.dims[0] * shape.dims[1] > 1) {
        for (int axis = 0; axis < matrices; axis++) aligned.dims[axis] = scores->dims[axis];
        mask = fr_exact_expand(b, mask, &aligned);
        shape.dims[0] = a->batch, shape.dims[1] = a->heads;
    }
    return fr_reshape_to(b, mask, &shape);
}

// The attention's scoring, with its masks as the inner operators take them.
static fr_scoring emit_scoring(rewriter *r, const fr_masked_attention *a) {
    fr_builder *b = &r->builder;
    fr_scoring scoring = a->pattern.scoring;
    const fr_shape whole =
        FR_SHAPE(a->batch, a->heads, scoring.dense_queries ? scoring.dense_queries : a->length, a->length);
    for (int i = 0; i < scoring.adjustment_count; i++) {
        fr_edge **masks = scoring.adjustments[i].masks;
        for (int j = 0; j < 2; j++) masks[j] = fr_first_equal_edge(r->regions, masks[j]);
        if (masks[0]) masks[0] = emit_mask(b, a, masks[0], a->pattern.scores ? &a->pattern.masked[i]->shape : &whole);
        if (masks[1]) masks[1] = fr_reshape_to(b, masks[1], &FR_SHAPE(masks[1]->shape.dims[0], 1, 1, a->length));
        if (masks[0] && scoring.adjustments[i].kind == FR_ADD_MASK) masks[0] = fr_cast_to(b, masks[0], FERRULE_FLOAT32);
    }
    return scoring;
}

// ---- The edge of a region ----

// Emits the LiveTokens when it is first needed. Its masks may be made later in the graph, which a sort then mends.
static const region_state *state_of(rewriter *r, const fr_region *region) {
    region_state *state = &r->states[region->number - 1];
    fr_builder *b = &r->builder;
    if (state->table || b->status) return state;
    size_t count = region->attentions.count;
    if (!(state->scorings = allocate(r, count, sizeof *state->scorings))) return state;
    const char *name = b->name;
    b->name = region->attentions.items[0]->pattern.last->name;
    for (size_t i = 0; i < count; i++) state->scorings[i] = emit_scoring(r, region->attentions.items[i]);
    fr_edge *wanted = fr_emit_wanted_tokens(b, region->batch, region->length, region->sinks.items, region->sinks.count);
    fr_token_set set = {region->number, region->batch, region->length, region->has_outputs};
    state->table = fr_exact(b, fr_emit_live_tokens(b, &set, wanted, state->scorings, (int)count));
    b->name = name;
    return state;
}

static fr_edge *emit_pack(fr_builder *b, fr_edge *table, fr_edge *edge, const fr_token_axes *tokens) {
    return fr_exact(b, fr_emit_pack(b, table, fr_emit_tokens_first(b, edge, tokens)));
}

static fr_edge *packed_form(rewriter *r, const fr_region *region, fr_edge *edge, const fr_token_axes *tokens) {
    edge_state *state = &r->edges[edge->id];
    if (state->packed) return state->packed;
    for (const packing *each = state->packings; each; each = each->next)
        if (each->region == region && fr_token_axes_equal(&each->tokens, tokens)) return each->packed;
    fr_builder *b = &r->builder;
    fr_edge *table = state_of(r, region)->table, *packed = NULL;
    if (fr_node_is(edge->producer, OP_Expand) && fr_has_all_tokens(tokens)) { // only what it repeats is copied
        fr_edge *source = edge->producer->inputs[0];
        fr_token_axes before = fr_broadcast_tokens(tokens, edge->shape.rank, &source->shape);
        source = emit_pack(b, table, source, &before);
        const fr_node_facts facts = {FR_TOKENS_BROADCAST, *tokens};
        if (source) fr_emit_packed_node(b, edge->producer, &facts, (fr_edge *[]){source, NULL}, &packed);
    } else {
        packed = emit_pack(b, table, edge, tokens);
    }
    packing *added = allocate(r, 1, sizeof *added);
    if (!added) return NULL;
    *added = (packing){region, *tokens, packed, state->packings};
    state->packings = added;
    return packed;
}

// What a reader outside the regions gets for an edge, which may be NULL.
static fr_edge *dense_form(rewriter *r, fr_edge *edge) {
    const fr_region *region = fr_region_packing(r->regions, edge);
    if (!region) return edge;
    edge_state *state = &r->edges[edge->id];
    if (!state->unpacked)
        state->unpacked = fr_emit_unpacked(&r->builder, state_of(r, region)->table, state->packed, &edge->shape,
                                           &r->regions->edges[edge->id].tokens, 0);
    return state->unpacked;
}

// Replaces a sink that takes one range of positions, as a first-token head does, by an Unpack of those alone.
static bool unpack_range(rewriter *r, fr_node *node) {
    fr_edge *edge = fr_node_input(node, 0);
    const fr_region *region = fr_region_packing(r->regions, edge);
    fr_token_axes tokens = region ? r->regions->edges[edge->id].tokens : (fr_token_axes){0};
    fr_position_range range;
    if (!region || !fr_match_range_of_positions(node, &tokens, &range)) return false;
    fr_builder *b = &r->builder;
    fr_shape shape = edge->shape;
    shape.dims[tokens.of[FR_SEQUENCE].axis] = tokens.of[FR_SEQUENCE].size = range.count;
    fr_edge *result =
        fr_emit_unpacked(b, state_of(r, region)->table, r->edges[edge->id].packed, &shape, &tokens, range.first);
    fr_emit_result(b, node, 0, fr_reshape_to(b, result, &node->outputs[0]->shape));
    return true;
}

// ---- Nodes ----

static const int64_t heads_first[] = {0, 2, 1, 3};

// Whether it is a ferrule.Attention whose queries and result are [batch, queries, heads * size].
static bool has_heads_last(const fr_masked_attention *a) {
    return !a->pattern.scores && a->operands[FR_QUERIES]->shape.rank == 3;
}

static fr_edge *emit_dense_queries(fr_builder *b, const fr_masked_attention *a) {
    fr_edge *queries = a->operands[FR_QUERIES];
    int64_t count = a->pattern.scoring.dense_queries;
    if (has_heads_last(a))
        return fr_permute(b, fr_reshape_to(b, queries, &FR_SHAPE(a->batch, count, a->heads, a->size)), heads_first);
    if (a->pattern.scores) {
        fr_shape whole = a->pattern.scores->shape;
        whole.dims[whole.rank - 1] = a->size;
        queries = fr_exact_expand(b, queries, &whole);
    }
    return fr_reshape_to(b, queries, &FR_SHAPE(a->batch, a->heads, count, a->size));
}

static void rewrite_attention(rewriter *r, const fr_region *region, const fr_masked_attention *a) {
    fr_builder *b = &r->builder;
    const region_state *state = state_of(r, region);
    if (b->status) return;
    size_t group = 0;
    while (region->attentions.items[group] != a && !fr_masks_alike(r->regions, region->attentions.items[group], a))
        group++;
    fr_scoring scoring = state->scorings[group];
    scoring.scale = a->pattern.scoring.scale;
    scoring.score_rounding = a->pattern.scoring.score_rounding;
    scoring.weight_rounding = a->pattern.scoring.weight_rounding;
    scoring.zeroes_ruled_out = a->pattern.scoring.zeroes_ruled_out;

    for (int i = 0; i < scoring.adjustment_count; i++) {
        const fr_token_bias *bias = &a->biases[i];
        if (!bias->edge) continue;
        fr_edge *packed = packed_form(r, region, bias->edge, &bias->tokens);
        fr_edge *dense = fr_emit_unpacked(b, state->table, packed, &bias->edge->shape, &bias->tokens, 0);
        if (dense) scoring.adjustments[i].masks[0] = emit_mask(b, a, dense, &bias->edge->shape);
    }

    fr_edge *operands[FR_OPERANDS];
    for (int i = 0; i < FR_OPERANDS; i++) {
        fr_shape shape = FR_SHAPE(a->batch * a->length, i == FR_QUERIES ? a->heads : a->key_heads,
                                  i == FR_VALUES ? a->value_size : a->size);
        if (i == FR_QUERIES && scoring.dense_queries)
            operands[i] = emit_dense_queries(b, a);
        else
            operands[i] = fr_reshape_to(b, packed_form(r, region, a->operands[i], &a->tokens[i]), &shape);
    }
    fr_edge *result = fr_exact(b, fr_emit_packed_attention(b, state->table, operands, &scoring));
    if (!result) return;
    fr_edge *original = a->pattern.last->outputs[0];
    result->producer->name = a->pattern.last->name;
    if (a->pattern.scores)
        result->producer->choice = fr_stricter_choice(b->choice, a->pattern.scores->producer->choice);
    if (!scoring.dense_queries) {
        r->edges[original->id].packed = result;
        return;
    }
    result = fr_reshape_to(b, has_heads_last(a) ? fr_permute(b, result, heads_first) : result, &original->shape);
    if (result) fr_edge_replace(original, result);
}

static void rewrite_ordinary(rewriter *r, const fr_node *node, const fr_node_facts *facts) {
    fr_edge **inputs = allocate(r, (size_t)node->input_count + (size_t)node->output_count, sizeof *inputs);
    if (!inputs) return;
    for (int i = 0; i < node->input_count; i++) {
        fr_token_axes tokens;
        inputs[i] = node->inputs[i];
        if (!fr_is_token_input(node, i) || !fr_tokens_before(node, i, &facts->tokens, &tokens)) continue;
        if (!inputs[i]->weight || fr_token_axis_bits(&tokens))
            inputs[i] = packed_form(r, facts->region, inputs[i], &tokens);
    }
    if (r->builder.status) return;
    fr_edge **outputs = inputs + node->input_count;
    fr_emit_packed_node(&r->builder, node, facts, inputs, outputs);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i]) r->edges[node->outputs[i]->id].packed = outputs[i];
}

static fr_status rewrite_node(rewriter *r, fr_node *node) {
    const fr_node_facts *facts = &r->regions->nodes[node->id];
    fr_graph *graph = r->builder.graph;
    r->builder.name = node->name;
    r->builder.choice = node->choice;
    if (!facts->region) {
        if (unpack_range(r, node)) return r->builder.status;
        for (int i = 0; i < node->input_count && !r->builder.status; i++)
            node->inputs[i] = dense_form(r, node->inputs[i]);
        if (!r->builder.status) FR_NEED(FR_PUSH(&graph->arena, graph->nodes, node));
    } else if (facts->part_of == node) {
        rewrite_attention(r, facts->region, facts->attention);
    } else if (!facts->part_of) {
        rewrite_ordinary(r, node, facts);
    }
    return r->builder.status;
}

// The inner operators have marked their own results.
static void mark_packed_edges(fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        int set = 0;
        for (int i = 0; i < node->input_count && !fr_opcode_is_inner(node->opcode); i++)
            if (node->inputs[i] && node->inputs[i]->token_set) set = node->inputs[i]->token_set;
        for (int i = 0; set && i < node->output_count; i++)
            if (node->outputs[i]) node->outputs[i]->token_set = set;
    }
}

fr_status fr_rewrite_regions(fr_graph *graph, fr_regions *regions) {
    rewriter r = {{.graph = graph}, regions};
    FR_NEED(r.edges = fr_arena_alloc(&regions->arena, graph->edges.count, sizeof *r.edges));
    FR_NEED(r.states = fr_arena_alloc(&regions->arena, regions->list.count, sizeof *r.states));
    const fr_node_list nodes = graph->nodes;
    graph->nodes = (fr_node_list){fr_arena_alloc(&graph->arena, nodes.count, sizeof(fr_node *)), 0, nodes.count};
    FR_NEED(graph->nodes.items);
    for (size_t i = 0; i < nodes.count; i++) FR_TRY(rewrite_node(&r, nodes.items[i]));
    for (size_t i = 0; i < graph->outputs.count; i++) {
        r.builder.name = graph->outputs.items[i]->name;
        r.builder.choice = (fr_layer_choice){0};
        fr_edge *output = dense_form(&r, graph->outputs.items[i]);
        FR_TRY(r.builder.status);
        graph->outputs.items[i] = output;
    }
    FR_TRY(fr_graph_sort(graph));
    mark_packed_edges(graph);
    return NULL;
}
