// Computing only the rows that something reads. A round has three steps:
//
//   1. From the outputs back, each value learns which of its rows are read: the union of what its readers want. A node
//      that keeps those rows apart passes the demand on to its inputs.
//   2. From the inputs on, such a node is cut if that saves work, or if one of its inputs is cut.
//   3. The cut nodes get their new shapes, and the rows are picked where a whole value meets one of them.
//
//        x [S, H] -> MatMul -> Gelu -> Gather(0)     becomes     x [S, H] -> Slice(0:1) -> MatMul -> Gelu -> Reshape
//
// A round follows one selection of each value, so a Slice along two axes takes two.
#include "ops/nn/inner_attention.h"
#include "passes/exact_shapes.h"
#include "passes/rows/round.h"
#include "passes/steps.h"

#define MOST_ROUNDS 6
// No backend fuses more nodes than this after a product.
#define MOST_EPILOGUE_NODES 8

// ---- What is worth cutting ----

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

// What the edge is cut to, or NULL if it stays whole.
static const fr_selection *held_by(const fr_row_round *round, const fr_edge *edge) {
    const fr_node *node = edge ? edge->producer : NULL;
    if (!node || (fr_node_is(node, OP_INNER_Attention) && edge != node->outputs[FR_ATTENTION_Y])) return NULL;
    return round->plans[node->id].spans ? round->plans[node->id].selection : NULL;
}

static bool should_cut(const fr_row_round *round, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (held_by(round, node->inputs[i])) return true;
    }
    if (node->op->flags & (FR_OP_MOVES_DATA | FR_OP_RESHAPE) || is_in_epilogue(node, false, 0)) return false;
    bool cuts_weights = fr_node_is(node, OP_MatMul) && round->plans[node->id].strides[0];
    return !(cuts_weights && is_in_epilogue(node->inputs[0]->producer, true, 0));
}

static fr_status plan_cut(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    int count = node->input_count + node->output_count;
    FR_NEED(plan->spans = fr_arena_alloc(&round->arena, (size_t)count, sizeof *plan->spans));
    const fr_selection *selection = plan->selection;
    for (int i = 0; i < count; i++) {
        if (plan->strides[i])
            fr_span_find(&fr_edge_at(node, i)->shape, selection->size, plan->strides[i], &plan->spans[i]);
    }
    fr_row_plan *origin = &round->plans[plan->origin->id];
    origin->cut_nodes++;
    origin->saved_flops += node->flops * (1 - (double)selection->count / (double)selection->size);
    return NULL;
}

static bool is_trifle(const fr_graph *graph, double flops) {
    double total = 0;
    for (size_t i = 0; i < graph->nodes.count; i++) total += graph->nodes.items[i]->flops;
    return flops <= total / 1000;
}

static fr_status plan_replacement(fr_row_round *round, const fr_node *node, fr_row_plan *plan) {
    const fr_selection *own = &plan->selector->selection;
    FR_NEED(plan->spans = fr_arena_alloc(&round->arena, 1, sizeof *plan->spans));
    fr_span_find(&node->inputs[0]->shape, own->size, plan->selector->stride, plan->spans);
    if (!round->planning->findings || is_trifle(round->graph, plan->saved_flops)) return NULL;
    return fr_note_finding(round->planning, FR_SKIPPED, node, plan->saved_flops,
                           "reads %lld of %lld positions, so %d %s before it %s only those", (long long)own->count,
                           (long long)own->size, plan->cut_nodes, plan->cut_nodes == 1 ? "node" : "nodes",
                           plan->cut_nodes == 1 ? "computes" : "compute");
}

static fr_status choose_cuts(fr_row_round *round, bool *has_cuts) {
    for (size_t index = 0; index < round->graph->nodes.count; index++) {
        fr_row_plan *plan = &round->plans[index];
        if (!plan->selection && !plan->selector) continue;
        const fr_node *node = round->graph->nodes.items[index];
        if (plan->selection && should_cut(round, node)) FR_TRY(plan_cut(round, node, plan));
        if (plan->selector && (plan->held = held_by(round, node->inputs[0])))
            FR_TRY(plan_replacement(round, node, plan));
        *has_cuts |= plan->spans != NULL;
    }
    return NULL;
}

// ---- Cutting ----

// Gives each cut node that reads the edge the rows that it wants. They are picked at once, because a backend fuses a
// residual only if it is ready before the product that it is added to.
static void serve_readers(const fr_row_round *round, fr_builder *builder, fr_edge *edge, const fr_selection *held) {
    const fr_selection *last_selection = NULL;
    int64_t last_stride = 0;
    fr_edge *last_rows = NULL;
    for (int use = 0; use < edge->use_count; use++) {
        fr_node *reader = edge->uses[use];
        const fr_row_plan *plan = &round->plans[reader->id];
        if (!plan->selection || !plan->spans || (use && edge->uses[use - 1] == reader)) continue;
        builder->name = reader->name;
        for (int i = 0; i < reader->input_count; i++) {
            if (reader->inputs[i] != edge || !plan->strides[i]) continue;
            if (plan->selection != last_selection || plan->strides[i] != last_stride)
                last_rows = fr_emit_selection(builder, fr_edge_resolve(edge), plan->spans[i], held, plan->selection);
            last_selection = plan->selection;
            last_stride = plan->strides[i];
            if (last_rows) reader->inputs[i] = last_rows;
        }
    }
}

static void cut_attention(const fr_row_round *round, fr_builder *builder, fr_node *node, const fr_shape *shape) {
    fr_node *fewer = fr_emit_fewer_queries(builder, node, round->plans[node->id].selection, round->planning);
    for (int i = 0; fewer && i < FR_ATTENTION_OUTPUTS; i++) {
        if (!fr_node_output(node, i)) fewer->outputs[i] = NULL;
        if (i == FR_ATTENTION_Y) fewer->outputs[i]->shape = *shape;
        fr_emit_result(builder, node, i, fewer->outputs[i]);
    }
}

static fr_status keep(fr_graph *graph, fr_node *node) {
    FR_NEED(FR_PUSH(&graph->arena, graph->nodes, node));
    return NULL;
}

// The node's inputs are cut already. One that is told its shape is made anew, and any other changes in place.
static fr_status cut(const fr_row_round *round, fr_builder *builder, fr_node *node) {
    const fr_row_plan *plan = &round->plans[node->id];
    bool is_reshape = node->op->flags & FR_OP_RESHAPE, is_attention = fr_node_is(node, OP_INNER_Attention);
    if (!is_reshape && !is_attention && !fr_node_is(node, OP_Expand)) {
        FR_TRY(fr_update_shapes(node));
        return keep(round->graph, node);
    }
    fr_shape shape = fr_span_shape(node->outputs[0]->shape, plan->spans[node->input_count], plan->selection->count);
    if (is_attention)
        cut_attention(round, builder, node, &shape);
    else
        fr_emit_result(builder, node, 0,
                       (is_reshape ? fr_exact_reshape : fr_exact_expand)(builder, node->inputs[0], &shape));
    return NULL;
}

static fr_status rebuild_node(const fr_row_round *round, fr_builder *builder, fr_node *node) {
    const fr_row_plan *plan = &round->plans[node->id];
    builder->name = node->name;
    if (!plan->spans) return keep(round->graph, node);
    for (int i = 0; i < node->input_count; i++) node->inputs[i] = fr_edge_resolve(node->inputs[i]);
    if (plan->selection) return cut(round, builder, node);
    fr_replace_selector(builder, node, plan->selector, plan->spans[0], plan->held);
    return NULL;
}

// Indices may be computed after the nodes that now need them, so the graph is sorted again.
static fr_status rebuild(const fr_row_round *round) {
    fr_graph *graph = round->graph;
    fr_node_list nodes = graph->nodes;
    graph->nodes = (fr_node_list){.capacity = nodes.count + nodes.count / 4};
    FR_NEED(graph->nodes.items = fr_arena_alloc(&graph->arena, graph->nodes.capacity, sizeof(fr_node *)));
    fr_builder builder = {.graph = graph};
    for (size_t id = 0, count = graph->edges.count; id < count; id++) {
        if (!graph->edges.items[id]->producer) serve_readers(round, &builder, graph->edges.items[id], NULL);
    }
    for (size_t index = 0; index < nodes.count; index++) {
        fr_node *node = nodes.items[index];
        if (builder.status || !fr_builder_try(&builder, rebuild_node(round, &builder, node))) break;
        for (int i = 0; i < node->output_count; i++) {
            if (node->outputs[i]) serve_readers(round, &builder, node->outputs[i], held_by(round, node->outputs[i]));
        }
    }
    return builder.status ? builder.status : fr_graph_sort(graph);
}

// ---- Rounds ----

static fr_status run_rounds(fr_row_round *round, fr_arena *lasting) {
    uint32_t *tried_axes = NULL;
    for (int count = 0; count < MOST_ROUNDS; count++) {
        if (!tried_axes) FR_NEED(tried_axes = fr_arena_alloc(lasting, round->graph->nodes.count, sizeof *tried_axes));
        bool has_offers = false, has_cuts = false;
        fr_arena_reset(&round->arena);
        FR_TRY(fr_find_row_demands(round, tried_axes, &has_offers));
        if (!has_offers) break;
        FR_TRY(choose_cuts(round, &has_cuts));
        if (!has_cuts) continue;
        FR_TRY(rebuild(round));
        tried_axes = NULL;
    }
    return NULL;
}

fr_status fr_skip_unread_rows(fr_graph *graph, const fr_planning *planning) {
    fr_row_round round = {graph, planning};
    fr_arena lasting = {0};
    fr_status status = run_rounds(&round, &lasting);
    fr_arena_free(&round.arena);
    fr_arena_free(&lasting);
    return status;
}
