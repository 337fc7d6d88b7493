#include "padding/regions.h"

static const char mask_from_tokens[] = "has a mask that is computed from the tokens";
static const char other_queries[] = "has queries that are not the tokens of its keys";

typedef struct analysis {
    const fr_graph *graph;
    bool zero_outputs;
    fr_regions *found;
    fr_edge_facts *edges;
    fr_node_facts *nodes;
    FR_LIST(const fr_sink *) sinks;
} analysis;

static fr_edge_facts *facts_of(const analysis *a, const fr_edge *edge) {
    return &a->edges[edge->id];
}

// ---- Attention ----

static void mark_run_time_edges(const fr_graph *graph, bool *is_run_time) {
    for (size_t i = 0; i < graph->inputs.count; i++) is_run_time[graph->inputs.items[i]->id] = true;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        bool any = false;
        for (int i = 0; i < node->input_count; i++) any |= node->inputs[i] && is_run_time[node->inputs[i]->id];
        for (int i = 0; any && i < node->output_count; i++)
            if (node->outputs[i]) is_run_time[node->outputs[i]->id] = true;
    }
}

static fr_status allocate_facts(analysis *a) {
    fr_arena *arena = &a->found->arena;
    FR_NEED(a->edges = a->found->edges = fr_arena_alloc(arena, a->graph->edges.count, sizeof *a->edges));
    FR_NEED(a->nodes = a->found->nodes = fr_arena_alloc(arena, a->graph->nodes.count, sizeof *a->nodes));
    return NULL;
}

// Notes the attention in the graph. The first time round, it only looks for one with a run-time mask, so that other
// graphs cost little.
static fr_status find_attention(analysis *a) {
    const fr_node_list *nodes = &a->graph->nodes;
    const bool *is_run_time = a->found->is_run_time;
    bool *taken = fr_arena_alloc(&a->found->arena, nodes->count, sizeof *taken);
    FR_NEED(taken);
    for (size_t index = 0; index < nodes->count; index++) {
        fr_masked_attention each;
        const char *reason = NULL;
        if (!fr_find_masked_attention(nodes->items[index], taken, is_run_time, &each, &reason)) continue;
        const fr_attention_pattern *pattern = &each.pattern;
        bool is_masked = fr_has_run_time_mask(&pattern->scoring, is_run_time);
        if (!a->nodes && is_masked) {
            FR_TRY(allocate_facts(a));
            return find_attention(a);
        }
        if (!a->nodes) continue;
        fr_node_facts facts = {.part_of = pattern->last};
        if (reason)
            facts.obstacle = (fr_obstacle){nodes->items[index], reason};
        else
            FR_NEED(facts.attention = fr_arena_copy(&a->found->arena, &each, 1, sizeof each));
        a->nodes[pattern->last->id] = facts;
        for (int i = 0; i < pattern->node_count; i++) a->nodes[pattern->nodes[i]->id] = facts;
        if (is_masked && pattern->last->outputs[0]) facts_of(a, pattern->last->outputs[0])->follows_attention = true;
    }
    return NULL;
}

// ---- Following the token axes ----

static void learn(analysis *a, const fr_edge *edge, const fr_token_axes *tokens) {
    fr_token_axes *known = &facts_of(a, edge)->tokens;
    if (!edge->weight && !fr_has_all_tokens(known) && fr_has_all_tokens(tokens)) *known = *tokens;
}

// Gives the node its rule if it keeps these tokens of its outputs apart, and tells its edges.
static void try_tokens(analysis *a, const fr_node *node, fr_token_rule rule, const fr_token_axes *tokens) {
    // A bad index from an input must be an error even for a dead token.
    if (fr_node_is(node, OP_GatherElements) && a->found->is_run_time[node->inputs[1]->id]) return;
    for (int i = 0; i < node->input_count; i++) {
        fr_token_axes before;
        if (!fr_is_token_input(node, i)) continue;
        if (!fr_tokens_before(node, i, tokens, &before)) return;
        learn(a, node->inputs[i], &before);
    }
    a->nodes[node->id].rule = rule;
    a->nodes[node->id].tokens = *tokens;
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i]) facts_of(a, node->outputs[i])->tokens = *tokens;
}

static void follow_backwards(analysis *a, const fr_node *node) {
    const fr_masked_attention *attention = fr_attention_at(a->found, node);
    if (attention) {
        facts_of(a, node->outputs[0])->tokens = attention->result_tokens;
        for (int i = 0; i < FR_OPERANDS; i++) learn(a, attention->operands[i], &attention->tokens[i]);
        for (const fr_token_bias *bias = attention->biases; bias < attention->biases + FR_MAX_ADJUSTMENTS; bias++)
            if (bias->edge) learn(a, bias->edge, &bias->tokens);
    }
    for (int i = 0; i < node->output_count && !a->nodes[node->id].part_of; i++) {
        if (!node->outputs[i] || !fr_has_all_tokens(&facts_of(a, node->outputs[i])->tokens)) continue;
        fr_token_axes tokens = facts_of(a, node->outputs[i])->tokens;
        fr_token_rule rule = fr_token_rule_of(node);
        if (rule) try_tokens(a, node, rule, &tokens);
        return;
    }
}

// Whether the node picks positions from its input, although its readers took another of that input's axes for them.
static bool picks_other_tokens(const analysis *a, const fr_node *node) {
    const fr_token_axes *given = &facts_of(a, node->inputs[0])->tokens;
    return a->nodes[node->id].rule == FR_TOKENS_BESIDE && fr_has_all_tokens(given) &&
           fr_match_sink(node, 0, given, &(fr_sink){0});
}

// The input whose tokens the node passes on, or NULL if they start at the node.
static const fr_edge *source_of_tokens(const analysis *a, const fr_node *node) {
    const fr_masked_attention *attention = fr_attention_at(a->found, node);
    if (attention) return attention->operands[FR_QUERIES];
    for (int i = 0; a->nodes[node->id].rule && i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && a->found->is_run_time[input->id] && fr_has_all_tokens(&facts_of(a, input)->tokens)) return input;
    }
    return NULL;
}

static const fr_edge *origin_of(const analysis *a, const fr_edge *edge) {
    return edge && facts_of(a, edge)->origin ? facts_of(a, edge)->origin : edge;
}

static void follow_forwards(analysis *a, const fr_node *node) {
    fr_node_facts *own = &a->nodes[node->id];
    bool follows_attention = false;
    if (own->rule && picks_other_tokens(a, node)) own->rule = FR_NO_TOKEN_RULE;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        const fr_edge_facts *input = facts_of(a, node->inputs[i]);
        follows_attention |= input->follows_attention;
        if (own->rule || own->part_of || !fr_has_all_tokens(&input->tokens)) continue;
        fr_token_rule rule = fr_token_rule_of(node);
        fr_token_axes after;
        if (rule && fr_is_token_input(node, i) && fr_tokens_after(node, i, &input->tokens, &after))
            try_tokens(a, node, rule, &after);
    }
    const fr_edge *origin = origin_of(a, source_of_tokens(a, node));
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        facts_of(a, node->outputs[i])->follows_attention |= follows_attention;
        facts_of(a, node->outputs[i])->origin = origin;
    }
}

// ---- Following the demand for all tokens, from the last node to the first ----

static void need_all(analysis *a, const fr_edge *edge, fr_obstacle obstacle) {
    facts_of(a, edge)->obstacle = obstacle;
}

static void decide_liveness(analysis *a, const fr_edge *edge, fr_obstacle obstacle) {
    facts_of(a, edge)->decides_liveness = true;
    need_all(a, edge, obstacle);
}

// A reader in a region can take an edge packed only if its producer sees the same tokens in it.
static void need_packed(analysis *a, const fr_node *reader, const fr_edge *edge, const fr_token_axes *tokens) {
    if (!fr_token_axes_equal(&facts_of(a, edge)->tokens, tokens))
        need_all(a, edge, (fr_obstacle){reader, "mixes tokens"});
}

static fr_obstacle obstacle_after(const analysis *a, const fr_node *node) {
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && facts_of(a, node->outputs[i])->obstacle.node)
            return facts_of(a, node->outputs[i])->obstacle;
    return (fr_obstacle){0};
}

static fr_obstacle obstacle_to_attention(const analysis *a, const fr_masked_attention *attention) {
    const fr_scoring *scoring = &attention->pattern.scoring;
    for (int i = 0; i < 2 * scoring->adjustment_count; i++) {
        const fr_edge *mask = scoring->adjustments[i / 2].masks[i % 2];
        if (mask && facts_of(a, mask)->follows_attention)
            return (fr_obstacle){attention->pattern.last, mask_from_tokens};
    }
    if (scoring->dense_queries) return (fr_obstacle){0};
    // A decoder may happen to be as long as its encoder, whose mask does not say where its outputs may be zeros.
    if (a->zero_outputs && origin_of(a, attention->operands[FR_QUERIES]) != origin_of(a, attention->operands[FR_KEYS]))
        return (fr_obstacle){attention->pattern.last, other_queries};
    return obstacle_after(a, attention->pattern.last);
}

static void enter_attention(analysis *a, const fr_masked_attention *attention) {
    const fr_node *last = attention->pattern.last;
    const fr_scoring *scoring = &attention->pattern.scoring;
    for (int i = 0; i < FR_OPERANDS; i++) {
        if (i == FR_QUERIES && scoring->dense_queries)
            need_all(a, attention->operands[i], (fr_obstacle){last, other_queries});
        else
            need_packed(a, last, attention->operands[i], &attention->tokens[i]);
    }
    for (const fr_token_bias *bias = attention->biases; bias < attention->biases + FR_MAX_ADJUSTMENTS; bias++)
        if (bias->edge) need_packed(a, last, bias->edge, &bias->tokens);
    for (int i = 0; i < 2 * scoring->adjustment_count; i++) {
        const fr_edge *mask = scoring->adjustments[i / 2].masks[i % 2];
        if (mask) decide_liveness(a, mask, (fr_obstacle){last, mask_from_tokens});
    }
}

// A weight or a condition that follows from shapes is no mask, so it would not leave out padding.
static bool has_usable_selector(const analysis *a, const fr_sink *sink) {
    if (!sink->selector) return true;
    return !facts_of(a, sink->selector)->follows_attention &&
           (sink->kind == FR_RUN_TIME_POSITIONS || a->found->is_run_time[sink->selector->id]);
}

static fr_status read_from_outside(analysis *a, const fr_node *node, int input, bool decides_liveness) {
    const fr_edge *edge = node->inputs[input];
    fr_edge_facts *facts = facts_of(a, edge);
    const fr_node_facts *own = &a->nodes[node->id];
    fr_sink sink;
    facts->decides_liveness |= decides_liveness;
    if (decides_liveness || own->part_of || !fr_has_all_tokens(&facts->tokens) ||
        !fr_match_sink(node, input, &facts->tokens, &sink) || !has_usable_selector(a, &sink)) {
        need_all(a, edge, own->obstacle);
        return NULL;
    }
    if (sink.selector) decide_liveness(a, sink.selector, own->obstacle);
    const fr_sink *kept = fr_arena_copy(&a->found->arena, &sink, 1, sizeof sink);
    FR_NEED(kept && FR_PUSH(&a->found->arena, a->sinks, kept));
    return NULL;
}

static fr_status follow_demand(analysis *a, const fr_node *node) {
    fr_node_facts *own = &a->nodes[node->id];
    const fr_masked_attention *attention = fr_attention_at(a->found, node);
    if (attention)
        own->obstacle = obstacle_to_attention(a, attention);
    else if (own->part_of)
        own->obstacle = a->nodes[own->part_of->id].obstacle;
    else
        own->obstacle = own->rule ? obstacle_after(a, node) : (fr_obstacle){node};
    own->is_inside = !own->obstacle.node;

    if (own->is_inside && attention) enter_attention(a, attention);
    if (own->is_inside && own->part_of) return NULL;
    bool decides_liveness = false;
    for (int i = 0; i < node->output_count; i++)
        decides_liveness |= node->outputs[i] && facts_of(a, node->outputs[i])->decides_liveness;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i] || node->inputs[i]->weight) continue;
        fr_token_axes tokens;
        if (!own->is_inside)
            FR_TRY(read_from_outside(a, node, i, decides_liveness));
        else if (fr_is_token_input(node, i) && fr_tokens_before(node, i, &own->tokens, &tokens))
            need_packed(a, node, node->inputs[i], &tokens);
    }
    return NULL;
}

static void demand_outputs(analysis *a) {
    for (size_t i = 0; i < a->graph->outputs.count && !a->zero_outputs; i++) {
        const fr_edge *output = a->graph->outputs.items[i];
        need_all(a, output, (fr_obstacle){output->producer, "gives an output at masked positions too"});
    }
}

fr_status fr_find_regions(const fr_graph *graph, bool zero_outputs, fr_regions *regions) {
    analysis state = {graph, zero_outputs, regions}, *a = &state;
    fr_node *const *nodes = graph->nodes.items;
    const size_t count = graph->nodes.count;
    FR_NEED(regions->is_run_time = fr_arena_alloc(&regions->arena, graph->edges.count, sizeof(bool)));
    mark_run_time_edges(graph, regions->is_run_time);
    FR_TRY(find_attention(a));
    if (!a->nodes) return NULL;

    for (size_t i = count; i-- > 0;) follow_backwards(a, nodes[i]);
    for (size_t i = 0; i < count; i++) follow_forwards(a, nodes[i]);
    demand_outputs(a);
    for (size_t i = count; i-- > 0;) FR_TRY(follow_demand(a, nodes[i]));
    FR_TRY(fr_connect_regions(graph, regions));
    for (size_t i = 0; i < a->sinks.count; i++) {
        const fr_sink *sink = a->sinks.items[i];
        fr_region *region = fr_region_packing(regions, sink->node->inputs[sink->input]);
        if (region) FR_NEED(FR_PUSH(&regions->arena, region->sinks, sink));
    }
    return NULL;
}
