// Pruning the values that bodies capture. A constant moves into the body, and a value that no body reads is dropped.
#include "passes/steps.h"

static bool is_read(const fr_node *node, int capture) {
    for (int i = 0; i < node->attribute_count; i++) {
        if (!fr_body_at(node, i)) continue;
        const fr_edge *inner = fr_inner_captures(node, fr_body_at(node, i))[capture];
        if (fr_edge_is_read(inner)) return true;
    }
    return false;
}

// A capture that is dropped leaves NULL in the node's inputs.
static fr_status prune_body(const fr_node *node, fr_graph *body) {
    fr_edge **inner = fr_inner_captures(node, body);
    int kept = 0;
    for (int i = 0; i < node->capture_count; i++) {
        if (fr_outer_captures(node)[i]) inner[kept++] = inner[i];
    }
    body->inputs.count -= (size_t)(node->capture_count - kept);
    return fr_graph_tidy(body);
}

static void sink_constant(const fr_node *node, int capture) {
    const fr_edge *outer = fr_outer_captures(node)[capture];
    for (int i = 0; i < node->attribute_count; i++) {
        if (!fr_body_at(node, i)) continue;
        fr_edge *inner = fr_inner_captures(node, fr_body_at(node, i))[capture];
        inner->type = outer->type;
        inner->shape = outer->shape;
        inner->weight = outer->weight;
    }
}

static fr_status prune_node(fr_node *node, bool *changed) {
    fr_edge **outer = fr_outer_captures(node);
    int dropped = 0;
    for (int i = 0; i < node->capture_count; i++) {
        if (!outer[i]->weight && is_read(node, i)) continue;
        if (outer[i]->weight) sink_constant(node, i);
        outer[i] = NULL;
        dropped++;
    }
    if (!dropped) return NULL;
    for (int i = 0; i < node->attribute_count; i++) {
        if (fr_body_at(node, i)) FR_TRY(prune_body(node, fr_body_at(node, i)));
    }
    for (int i = 0, kept = 0; i < node->capture_count; i++) {
        if (outer[i]) outer[kept++] = outer[i];
    }
    node->capture_count -= dropped;
    node->input_count -= dropped;
    *changed = true;
    return NULL;
}

fr_status fr_prune_captures(fr_graph *graph) {
    bool changed = false;
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(prune_node(graph->nodes.items[i], &changed));
    return changed ? fr_graph_tidy(graph) : NULL;
}
