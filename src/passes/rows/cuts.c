// Choosing which of the nodes that could compute fewer rows are to do so.
#include "ops/nn/inner_attention.h"
#include "passes/rows/round.h"

// No backend fuses more nodes than this after a product.
#define MOST_EPILOGUE_NODES 8

// Costs are counted in the time that it takes to read one element of a dense tensor.
#define FLOPS_PER_READ 8
#define ROW_COPY_COST 2     // for each element of a row that is gathered
#define SINGLE_COPY_COST 8  // the same where the elements lie in stretches that are shorter than a vector
#define SHORTEST_STRETCH 16 // that counts as a row
#define TABLE_COST 4        // for each position that a GatherElements or a GatherND could have looked up
#define NEGLIGIBLE_COST 4096

// ---- Single nodes ----

static bool is_light(const fr_node *node) {
    return node->op->flags & (FR_OP_ELEMENTWISE | FR_OP_RESHAPE) || fr_node_is(node, OP_QuantizeLinear) ||
           fr_node_is(node, OP_DequantizeLinear) || fr_node_is(node, OP_BatchNormalization) ||
           fr_node_is(node, OP_Softmax);
}

static bool has_epilogue(const fr_node *node) {
    return node->op->flags & FR_OP_HEAVY || fr_node_is(node, OP_LayerNormalization) ||
           fr_node_is(node, OP_RMSNormalization);
}

// Whether a backend is likely to compute the node in the step of a product, a convolution or a norm before it, where it
// costs less for all rows than it would alone for some. `needs_softmax` asks for the weights of attention.
static bool is_in_epilogue(const fr_node *node, bool needs_softmax, int depth) {
    if (!node || !is_light(node) || depth == MOST_EPILOGUE_NODES) return false;
    needs_softmax &= !fr_node_is(node, OP_Softmax);
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input || !input->producer || input->is_output || input->use_count > 2) continue;
        if (!is_light(input->uses[0]) || !is_light(input->uses[input->use_count - 1])) continue;
        if (has_epilogue(input->producer) ? !needs_softmax : is_in_epilogue(input->producer, needs_softmax, depth + 1))
            return true;
    }
    return false;
}

const fr_selection *fr_held_by(const fr_row_round *round, const fr_edge *edge) {
    const fr_node *node = edge ? edge->producer : NULL;
    if (!node || (fr_node_is(node, OP_INNER_Attention) && edge != node->outputs[FR_ATTENTION_Y])) return NULL;
    return round->plans[node->id].spans ? round->plans[node->id].selection : NULL;
}

static bool should_cut(const fr_row_round *round, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (fr_held_by(round, node->inputs[i])) return true;
    }
    if (node->op->flags & (FR_OP_MOVES_DATA | FR_OP_RESHAPE) || is_in_epilogue(node, false, 0)) return false;
    bool cuts_weights = fr_node_is(node, OP_MatMul) && round->plans[node->id].strides[0];
    return !(cuts_weights && is_in_epilogue(node->inputs[0]->producer, true, 0));
}

static fr_status plan_cut(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    int count = node->input_count + node->output_count;
    FR_NEED(plan->spans = fr_arena_alloc(&round->arena, (size_t)count, sizeof *plan->spans));
    for (int i = 0; i < count; i++) {
        if (plan->strides[i])
            fr_span_find(&fr_edge_at(node, i)->shape, plan->selection->size, plan->strides[i], &plan->spans[i]);
    }
    return NULL;
}

static fr_status plan_replacement(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    FR_NEED(plan->spans = fr_arena_alloc(&round->arena, 1, sizeof *plan->spans));
    fr_span_find(&node->inputs[0]->shape, plan->selector->selection.size, plan->selector->stride, plan->spans);
    return NULL;
}

// ---- Groups ----
//
// Nodes that hand each other cut values are cut together or not at all. One pick after them becomes a pick for each
// value that enters them, and that can cost more than a few element-wise nodes save.

static fr_row_plan *leader_of(fr_row_plan *plan) {
    while (plan->leader) {
        if (plan->leader->leader) plan->leader = plan->leader->leader;
        plan = plan->leader;
    }
    return plan;
}

static void join(fr_row_plan *a, fr_row_plan *b) {
    a = leader_of(a), b = leader_of(b);
    if (a == b) return;
    b->leader = a;
    a->gain += b->gain;
}

static double share_of(const fr_selection *selection) {
    return (double)selection->count / (double)selection->size;
}

// Evenly spaced rows are read where they lie.
static double cost_of_pick(const fr_edge *edge, const fr_selection *selection, int64_t stride) {
    bool is_even = !selection->lookup_count && !selection->fixed.list;
    int64_t stretch = is_even && selection->fixed.step == 1 ? stride * selection->count : stride;
    double cost = stretch < SHORTEST_STRETCH ? SINGLE_COPY_COST : is_even ? 0 : ROW_COPY_COST;
    return cost * share_of(selection) * (double)fr_shape_count(&edge->shape);
}

static void weigh_cut(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    double unread = 1 - share_of(plan->selection);
    plan->gain = unread * node->flops / FLOPS_PER_READ;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!plan->strides[i]) continue;
        if (fr_held_by(round, input)) {
            join(&round->plans[input->producer->id], plan);
            continue;
        }
        double saved = unread * (double)fr_shape_count(&input->shape);
        leader_of(plan)->gain += saved - cost_of_pick(input, plan->selection, plan->strides[i]);
    }
}

static void weigh_replacement(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    const fr_selection *own = &plan->selector->selection;
    plan->gain = cost_of_pick(node->inputs[0], own, plan->selector->stride);
    if (own->lookup_count && !fr_node_is(node, OP_Gather)) plan->gain -= TABLE_COST * (double)own->size;
    join(&round->plans[node->inputs[0]->producer->id], plan);
}

// ---- Choosing ----

static fr_status propose(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    if (plan->selection && should_cut(round, node)) {
        FR_TRY(plan_cut(round, node, plan));
        weigh_cut(round, node, plan);
    }
    if (plan->selector && (plan->held = fr_held_by(round, node->inputs[0]))) {
        FR_TRY(plan_replacement(round, node, plan));
        weigh_replacement(round, node, plan);
    }
    return NULL;
}

// A selector that saves under a thousandth of the arithmetic is not worth a line.
static fr_status note_savings(fr_row_round *round) {
    const fr_node_list *nodes = &round->graph->nodes;
    double total = 0;
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_row_plan *plan = &round->plans[index];
        total += nodes->items[index]->flops;
        if (!plan->spans || !plan->selection) continue;
        fr_row_plan *origin = &round->plans[plan->origin->id];
        origin->cut_nodes++;
        origin->saved_flops += nodes->items[index]->flops * (1 - share_of(plan->selection));
    }
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_row_plan *plan = &round->plans[index];
        if (plan->saved_flops <= total / 1000) continue;
        const fr_selection *own = &plan->selector->selection;
        FR_TRY(fr_note_finding(round->planning, FR_SKIPPED, nodes->items[index], plan->saved_flops,
                               "reads %lld of %lld positions, so %d %s before it %s only those", (long long)own->count,
                               (long long)own->size, plan->cut_nodes, plan->cut_nodes == 1 ? "node" : "nodes",
                               plan->cut_nodes == 1 ? "computes" : "compute"));
    }
    return NULL;
}

fr_status fr_choose_row_cuts(fr_row_round *round, bool *has_cuts) {
    const fr_node_list *nodes = &round->graph->nodes;
    for (size_t index = 0; index < nodes->count; index++)
        FR_TRY(propose(round, nodes->items[index], &round->plans[index]));
    for (size_t index = 0; index < nodes->count; index++) {
        fr_row_plan *plan = &round->plans[index];
        if (leader_of(plan)->gain < -NEGLIGIBLE_COST) plan->spans = NULL;
        *has_cuts |= plan->spans != NULL;
    }
    return round->planning->findings ? note_savings(round) : NULL;
}
