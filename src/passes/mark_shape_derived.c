// Finding the values that depend only on constants and shapes, and so are known once the signature is.
#include "passes/passes.h"

static bool is_derived(const fr_node *node, const bool *derived) {
    if (!fr_node_is_static(node) || node->op->flags & FR_OP_NEVER_FOLDED) return false;
    if (node->op->flags & FR_OP_SHAPE_ONLY) return true;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !derived[node->inputs[i]->id]) return false;
    }
    return true;
}

void fr_mark_shape_derived(const fr_graph *graph, bool *derived) {
    for (size_t id = 0; id < graph->edges.count; id++) derived[id] = graph->edges.items[id]->weight;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        if (!is_derived(node, derived)) continue;
        for (int i = 0; i < node->output_count; i++) {
            if (node->outputs[i]) derived[node->outputs[i]->id] = true;
        }
    }
}
