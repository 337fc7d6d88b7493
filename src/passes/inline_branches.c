// Replacing an If whose condition is constant by the branch that it takes.
#include "graph/element.h"
#include "passes/steps.h"

// NULL unless the node is such an If.
static const fr_graph *chosen_branch(const fr_node *node) {
    if (!node->op || !fr_node_is(node, OP_If)) return NULL;
    const fr_tensor *condition = fr_edge_tensor(node->inputs[0]);
    if (!condition || condition->dtype != FERRULE_BOOL || fr_shape_count(&condition->shape) != 1) return NULL;
    const fr_graph *branch = fr_body_named(node, fr_get_int(condition, 0) ? "then_branch" : "else_branch");
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && node->outputs[i]->type.kind != branch->outputs.items[i]->type.kind) return NULL;
    }
    return branch;
}

// `copies` has room for an edge of `graph` for each of the branch's.
static fr_status splice(fr_graph *graph, fr_node *node, const fr_graph *branch, fr_edge **copies) {
    for (int i = 0; i < node->capture_count; i++)
        copies[fr_inner_captures(node, branch)[i]->id] = fr_outer_captures(node)[i];
    for (size_t id = 0; id < branch->edges.count; id++) {
        if (!copies[id]) FR_NEED(copies[id] = fr_graph_copy_edge(graph, branch->edges.items[id]));
    }
    FR_TRY(fr_graph_copy_nodes(graph, &branch->nodes, copies));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) fr_edge_replace(node->outputs[i], copies[branch->outputs.items[i]->id]);
    }
    return NULL;
}

static fr_status inline_branch(fr_builder *builder, fr_node *node, void *context) {
    (void)context;
    const fr_graph *branch = chosen_branch(node);
    if (!branch) return NULL;
    fr_edge **copies = fr_alloc(branch->edges.count, sizeof *copies);
    FR_NEED(copies);
    fr_status status = splice(builder->graph, node, branch, copies);
    fr_free(copies);
    return status;
}

fr_status fr_inline_branches(fr_graph *graph, bool *changed) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (!chosen_branch(graph->nodes.items[i])) continue;
        *changed = true;
        return fr_graph_rewrite(graph, inline_branch, NULL);
    }
    return NULL;
}
