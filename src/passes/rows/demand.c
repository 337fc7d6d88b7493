// Finding which rows of each value are read, from the outputs back.
#include <string.h>

#include "passes/rows/round.h"

// A report names the nodes that end the skipping only while it has fewer lines than this.
#define MOST_FINDINGS 100

// The rows of a value that are read. A zeroed struct is a value that nothing reads yet.
typedef struct demand {
    bool is_whole;
    const fr_selection *selection;
    int64_t stride;
    const fr_node *origin; // a selector that it comes from
} demand;

typedef struct analysis {
    fr_row_round *round;
    demand *demands; // by edge id
} analysis;

static fr_status add_demand(analysis *work, const fr_edge *edge, demand more) {
    demand *own = &work->demands[edge->id];
    if (own->is_whole) return NULL;
    if (!own->selection || more.is_whole) {
        *own = more;
        return NULL;
    }
    const fr_selection *both = NULL;
    if (own->stride == more.stride && own->selection->size == more.selection->size)
        FR_TRY(fr_selection_unite(&work->round->arena, own->selection, more.selection, &both));
    own->selection = both;
    own->is_whole = !both;
    return NULL;
}

static bool is_noted(const fr_findings *findings, const fr_node *node) {
    for (size_t i = 0; i < findings->list.count; i++) {
        const fr_finding *each = &findings->list.items[i];
        if (each->stage == findings->stage && each->kind == FR_STOPPED && !strcmp(each->node, node->name)) return true;
    }
    return false;
}

// It goes without saying that a product needs all that it sums over. Moving data, or making indices, is little work.
static bool is_worth_noting(const fr_node *node) {
    if (node->op->flags & FR_OP_HEAVY) return fr_node_is(node, OP_INNER_Attention);
    if (node->op->flags & FR_OP_MOVES_DATA) return false;
    const fr_edge *input = fr_node_input(node, 0);
    return input && input->producer && fr_dtype_is_float(input->type.dtype);
}

static fr_status note_stop(const analysis *work, const fr_node *node, const demand *wanted) {
    const fr_findings *findings = work->round->planning->findings;
    if (!findings || findings->list.count >= MOST_FINDINGS || !is_worth_noting(node) || is_noted(findings, node))
        return NULL;
    return fr_note_finding(work->round->planning, FR_STOPPED, node, 0,
                           "computes all %lld positions, of which %lld %s read", (long long)wanted->selection->size,
                           (long long)wanted->selection->count, wanted->selection->count == 1 ? "is" : "are");
}

// Gives the first output of which only some rows are read, or -1. The presents of attention stand apart from its
// answers.
static int leading_output(const analysis *work, const fr_node *node, bool *has_whole) {
    int leader = -1;
    for (int i = fr_node_is(node, OP_INNER_Attention) ? 1 : node->output_count; i-- > 0;) {
        const demand *own = node->outputs[i] ? &work->demands[node->outputs[i]->id] : NULL;
        *has_whole |= own && own->is_whole;
        if (own && own->selection) leader = i;
    }
    return leader;
}

// Sets the plan's selection if the node can compute just the rows that are read of its outputs.
static fr_status pass_demand(analysis *work, const fr_node *node, fr_row_plan *plan) {
    bool has_whole = false;
    int leader = leading_output(work, node, &has_whole);
    if (leader < 0) return NULL;
    const demand *wanted = &work->demands[node->outputs[leader]->id];
    if (has_whole) return note_stop(work, node, wanted);
    const fr_selection *selection = wanted->selection;
    size_t edge_count = (size_t)node->input_count + (size_t)node->output_count;
    FR_NEED(plan->strides = fr_arena_alloc(&work->round->arena, edge_count, sizeof *plan->strides));
    bool passes;
    if (fr_node_is(node, OP_INNER_Attention))
        passes = fr_find_query_passage(node, selection, wanted->stride, work->round->planning, plan->strides);
    else
        FR_TRY(fr_find_passage(node, leader, selection, wanted->stride, &work->round->arena, plan->strides, &passes));
    if (!passes) return note_stop(work, node, wanted);
    for (int i = leader + 1; selection && i < node->output_count; i++) {
        int64_t stride = plan->strides[node->input_count + i];
        const demand *other = stride ? &work->demands[node->outputs[i]->id] : NULL;
        if (!other || !other->selection) continue;
        if (other->stride != stride || other->selection->size != selection->size) return NULL;
        FR_TRY(fr_selection_unite(&work->round->arena, selection, other->selection, &selection));
    }
    plan->selection = selection;
    plan->origin = wanted->origin;
    return NULL;
}

static demand demand_on(const fr_node *node, const fr_row_plan *plan, int input) {
    if (plan->selection && plan->strides[input])
        return (demand){false, plan->selection, plan->strides[input], plan->origin};
    if (plan->selector && input == 0) return (demand){false, &plan->selector->selection, plan->selector->stride, node};
    return (demand){true};
}

fr_status fr_find_row_demands(fr_row_round *round, uint32_t *tried_axes, bool *has_offers) {
    const fr_graph *graph = round->graph;
    analysis work = {round};
    FR_NEED(work.demands = fr_arena_alloc(&round->arena, graph->edges.count, sizeof *work.demands));
    FR_NEED(round->plans = fr_arena_alloc(&round->arena, graph->nodes.count, sizeof *round->plans));
    for (size_t i = 0; i < graph->outputs.count; i++) work.demands[graph->outputs.items[i]->id].is_whole = true;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        fr_row_plan *plan = &round->plans[index];
        FR_TRY(pass_demand(&work, node, plan));
        if (!plan->selection) FR_TRY(fr_find_selector(node, tried_axes[index], &round->arena, &plan->selector));
        if (plan->selector) {
            tried_axes[index] |= UINT32_C(1) << plan->selector->axis;
            *has_offers = true;
        }
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i]) FR_TRY(add_demand(&work, node->inputs[i], demand_on(node, plan, i)));
        }
    }
    return NULL;
}
