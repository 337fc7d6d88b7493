// Computing only the rows that something reads. A round has three steps:
//
//   1. From the outputs back, each value learns which of its rows are read: the union of what its readers want. A node
//      that keeps those rows apart passes the demand on to its inputs.
//   2. From the inputs on, such a node is cut if that saves work, or if one of its inputs is cut. Connected nodes are
//      then left whole after all, if picking their rows would cost more than they save.
//   3. The cut nodes get their new shapes, and the rows are picked where a whole value meets one of them.
//
//        x [S, H] -> MatMul -> Gelu -> Gather(0)     becomes     x [S, H] -> Slice(0:1) -> MatMul -> Gelu -> Reshape
//
// A round follows one selection of each value, so a Slice along two axes takes two.
#include "graph/calibrated.h"
#include "ops/nn/inner_attention.h"
#include "passes/exact_shapes.h"
#include "passes/rows/round.h"
#include "passes/steps.h"

#define MOST_ROUNDS 6

// ---- Cutting ----

// The edge's calibration if it also holds for some of the rows along `span`, and else NULL.
static const fr_calibration *calibration_of_rows(const fr_edge *edge, fr_span span) {
    int axis = edge->calibration ? fr_calibrated_axis(edge->calibration, edge->shape.rank) : 0;
    return axis < span.first || axis > span.last ? edge->calibration : NULL;
}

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
        builder->choice = reader->choice;
        for (int i = 0; i < reader->input_count; i++) {
            if (reader->inputs[i] != edge || !plan->strides[i]) continue;
            if (plan->selection != last_selection || plan->strides[i] != last_stride)
                last_rows = fr_emit_selection(builder, fr_edge_resolve(edge), plan->spans[i], held, plan->selection);
            last_selection = plan->selection;
            last_stride = plan->strides[i];
            fr_edge_inherit_calibration(last_rows, calibration_of_rows(edge, plan->spans[i]));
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
    for (int i = 0; i < node->output_count; i++) {
        fr_edge *output = node->outputs[i];
        if (output && plan->strides[node->input_count + i])
            output->calibration = calibration_of_rows(output, plan->spans[node->input_count + i]);
    }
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
    builder->choice = node->choice;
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
            if (node->outputs[i]) serve_readers(round, &builder, node->outputs[i], fr_held_by(round, node->outputs[i]));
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
        FR_TRY(fr_choose_row_cuts(round, &has_cuts));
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
