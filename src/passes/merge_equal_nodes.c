// Common subexpression elimination: nodes with the same operator, attributes and inputs become one.
#include "base/map.h"
#include "passes/steps.h"

// An unknown operator, or a node with a body, is never merged, because it might draw random numbers.
static bool is_repeatable(const fr_node *node) {
    if (!node->op || node->op->flags & (FR_OP_NEVER_FOLDED | FR_OP_CONTROL)) return false;
    for (int i = 0; i < node->attribute_count; i++) {
        if (fr_body_at(node, i)) return false;
    }
    return true;
}

static fr_status merge(fr_graph *graph, fr_map *seen) {
    bool changed = false;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        if (!is_repeatable(node)) continue;
        for (int i = 0; i < node->input_count; i++) node->inputs[i] = fr_edge_resolve(node->inputs[i]);
        fr_key key = fr_node_key(node);
        const fr_node *twin = fr_map_get(seen, key);
        if (!twin) {
            FR_NEED(fr_map_put(seen, key, node));
            continue;
        }
        for (int i = 0; i < node->output_count; i++) {
            if (node->outputs[i]) fr_edge_replace(node->outputs[i], twin->outputs[i]);
        }
        changed = true;
    }
    return changed ? fr_graph_tidy(graph) : NULL;
}

fr_status fr_merge_equal_nodes(fr_graph *graph) {
    fr_map seen = {0};
    fr_status status = merge(graph, &seen);
    fr_map_free(&seen);
    return status;
}
