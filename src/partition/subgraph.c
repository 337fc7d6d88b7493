#include "partition/subgraph.h"

#include "passes/steps.h"
#include "pipeline/pipeline.h"

// ---- Extraction ----

static fr_status copy_edges(fr_graph *graph, const fr_edge_list *edges, fr_edge **copies, fr_edge_list *list) {
    for (size_t i = 0; i < edges->count; i++) {
        fr_edge **copy = &copies[edges->items[i]->id];
        if (!*copy) *copy = fr_graph_copy_edge(graph, edges->items[i]);
        FR_NEED(*copy && FR_PUSH(&graph->arena, *list, *copy));
    }
    return NULL;
}

static void forget_copies(fr_edge *const *edges, size_t count, fr_edge **copies) {
    for (size_t i = 0; i < count; i++) {
        if (edges[i]) copies[edges[i]->id] = NULL;
    }
}

fr_status fr_subgraph_extract(const fr_graph *whole, const fr_node_list *nodes, const fr_edge_list *inputs,
                              const fr_edge_list *outputs, fr_edge **copies, fr_graph **subgraph) {
    fr_graph *graph = *subgraph = fr_graph_create(whole->name, whole->opset);
    FR_NEED(graph);
    fr_status status = copy_edges(graph, inputs, copies, &graph->inputs);
    if (!status) status = fr_graph_copy_nodes(graph, nodes, copies);
    if (!status) status = copy_edges(graph, outputs, copies, &graph->outputs);
    if (!status) status = fr_graph_tidy(graph);
    forget_copies(inputs->items, inputs->count, copies);
    for (size_t i = 0; i < nodes->count; i++) {
        forget_copies(nodes->items[i]->inputs, (size_t)nodes->items[i]->input_count, copies);
        forget_copies(nodes->items[i]->outputs, (size_t)nodes->items[i]->output_count, copies);
    }
    if (status) {
        fr_graph_free(graph);
        *subgraph = NULL;
    }
    return status;
}

// ---- Demands ----

static bool is_unusual(const fr_edge *edge) {
    return edge && (edge->type.kind != FERRULE_TENSOR || edge->type.dtype == FERRULE_STRING);
}

const fr_edge *fr_node_unusual_edge(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (is_unusual(node->inputs[i])) return node->inputs[i];
    }
    for (int i = 0; i < node->output_count; i++) {
        if (is_unusual(node->outputs[i])) return node->outputs[i];
    }
    return NULL;
}

enum { DECIDES_DIRECTLY = 1, DECIDES_THROUGH_NODES = 2 };

static bool has_deciding_output(const fr_node *node, const uint8_t *decides) {
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && decides[node->outputs[i]->id]) return true;
    }
    return false;
}

static fr_status find_demands(const fr_graph *graph, const bool *derived, bool *keyed, fr_demands *demands) {
    uint8_t *decides = fr_alloc(graph->edges.count, sizeof *decides);
    FR_NEED(decides);
    *demands = (fr_demands){.specialisable = true, .numbers_only = true};
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        if (fr_node_unusual_edge(node)) demands->numbers_only = false;
        if (!fr_node_is_static(node)) {
            demands->specialisable = false;
            continue;
        }
        bool needed_early = has_deciding_output(node, decides);
        if (needed_early && (node->op->flags & FR_OP_NEVER_FOLDED)) demands->specialisable = false;
        if (node->op->flags & FR_OP_CUSTOM) demands->has_custom_op = true;
        for (int i = 0; i < node->input_count; i++) {
            if (fr_decides_shape(node, i)) {
                decides[node->inputs[i]->id] |= DECIDES_DIRECTLY;
            } else if (needed_early && node->inputs[i] && !(node->op->flags & FR_OP_SHAPE_ONLY)) {
                decides[node->inputs[i]->id] |= DECIDES_THROUGH_NODES;
            }
        }
    }
    for (size_t i = 0; i < graph->inputs.count; i++) {
        uint8_t how = decides[graph->inputs.items[i]->id];
        keyed[i] = how != 0;
        if ((how & DECIDES_THROUGH_NODES) && !derived[i]) demands->specialisable = false;
    }
    fr_free(decides);
    return NULL;
}

static bool has_composite_without_rules(const fr_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (fr_node_is_composite(graph->nodes.items[i]) && !fr_node_is_static(graph->nodes.items[i])) return true;
    }
    return false;
}

fr_status fr_subgraph_demands(const fr_graph *graph, const bool *derived, bool *keyed, fr_demands *demands) {
    if (!has_composite_without_rules(graph)) return find_demands(graph, derived, keyed, demands);
    fr_graph *expanded;
    FR_TRY(fr_graph_clone(graph, &expanded));
    fr_status failure = fr_expand_all(expanded);
    fr_status status = NULL;
    if (ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) {
        status = failure;
    } else {
        // A failed expansion is no error here, because the backend that keeps the node whole can still run it.
        status = find_demands(failure ? graph : expanded, derived, keyed, demands);
        ferrule_status_free(failure);
    }
    fr_graph_free(expanded);
    return status;
}

bool fr_demands_allow_quick_plans(fr_demands demands, const ferrule_device *device) {
    return demands.specialisable && !demands.has_custom_op &&
           (demands.numbers_only || fr_device_has(device, FERRULE_BACKEND_ALL_VALUES));
}
