#include "padding/padding.h"

#include "padding/rewrite.h"

static double packed_flops(const fr_regions *regions) {
    double flops = 0;
    for (size_t i = 0; i < regions->list.count; i++) flops += regions->list.items[i]->flops;
    return flops;
}

// Whether the node reads or writes tokens, so that a region might have had it.
static bool is_near_tokens(const fr_regions *regions, const fr_node *node) {
    const fr_node_facts *facts = &regions->nodes[node->id];
    const fr_edge *first = fr_node_input(node, 0);
    return facts->rule || facts->part_of || (first && fr_has_all_tokens(&regions->edges[first->id].tokens));
}

// Finds the obstacle that keeps the most flops out of the regions. A head that reads a few tokens is no obstacle worth
// naming, so one counts only if it keeps out a product or attention.
static fr_status find_worst_obstacle(const fr_graph *graph, fr_regions *regions, fr_padding_outcome *outcome) {
    double *kept_out = fr_arena_alloc(&regions->arena, graph->nodes.count, sizeof *kept_out), most = 0;
    FR_NEED(kept_out);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        const fr_node_facts *facts = &regions->nodes[i];
        const fr_node *cause = facts->obstacle.node;
        bool is_sink = cause == node && !facts->part_of && fr_region_packing(regions, fr_node_input(node, 0));
        if (!cause || is_sink || !(node->op->flags & FR_OP_HEAVY) || !is_near_tokens(regions, node)) continue;
        if ((kept_out[cause->id] += node->flops) <= most) continue;
        most = kept_out[cause->id];
        outcome->node = cause->name;
        outcome->op_type = cause->op_type;
        outcome->reason = facts->obstacle.reason ? facts->obstacle.reason : fr_why_tokens_mix(cause);
    }
    return NULL;
}

// Whether scores come from a product of two run-time values, and meet another run-time value on the way.
static bool are_masked_scores(const fr_edge *scores, const bool *is_run_time, bool is_masked, int *steps_left) {
    const fr_node *node = scores->producer;
    if (!node || scores->type.dtype == FERRULE_BOOL || --*steps_left < 0) return false;
    if (fr_node_is(node, OP_MatMul)) return is_masked && is_run_time[node->inputs[1]->id];
    int operands = 0;
    for (int i = 0; i < node->input_count; i++) operands += node->inputs[i] && is_run_time[node->inputs[i]->id];
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && is_run_time[input->id] && fr_shape_count(&input->shape) == fr_shape_count(&scores->shape) &&
            are_masked_scores(input, is_run_time, is_masked || operands > 1, steps_left))
            return true;
    }
    return false;
}

// Names masked attention that the matcher does not take, since the analysis never hears of that.
static void find_unmatched_attention(const fr_graph *graph, const fr_regions *regions, fr_padding_outcome *outcome) {
    enum { MAX_STEPS = 32 };
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (!fr_node_is(node, OP_Softmax) ||
            !are_masked_scores(node->inputs[0], regions->is_run_time, false, &(int){MAX_STEPS}))
            continue;
        outcome->node = node->name;
        outcome->op_type = node->op_type;
        outcome->reason = "is attention in a form that cannot be packed, or whose scores or weights are read elsewhere";
    }
}

static fr_status describe(const fr_graph *graph, fr_regions *regions, bool zero_outputs, fr_padding_outcome *outcome) {
    *outcome = (fr_padding_outcome){.regions = (int)regions->list.count, .packed_flops = packed_flops(regions)};
    for (size_t i = 0; i < graph->nodes.count; i++) outcome->flops += graph->nodes.items[i]->flops;
    if (!regions->nodes) {
        find_unmatched_attention(graph, regions, outcome);
        return NULL;
    }
    FR_TRY(find_worst_obstacle(graph, regions, outcome));
    if (zero_outputs || !outcome->node) return NULL;
    fr_regions larger = {0};
    fr_status status = fr_find_regions(graph, true, &larger);
    outcome->zero_would_help = !status && packed_flops(&larger) > outcome->packed_flops;
    fr_arena_free(&larger.arena);
    return status;
}

fr_status fr_pack_tokens(fr_graph *graph, bool zero_outputs, fr_padding_outcome *outcome) {
    fr_regions regions = {0};
    fr_status status = fr_find_regions(graph, zero_outputs, &regions);
    if (!status && outcome) status = describe(graph, &regions, zero_outputs, outcome);
    if (!status && regions.list.count) status = fr_rewrite_regions(graph, &regions);
    fr_arena_free(&regions.arena);
    return status;
}
