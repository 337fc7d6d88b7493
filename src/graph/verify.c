// Checks the invariants of a tidy graph.
#include "graph/graph.h"

typedef struct edge_state {
    bool written, is_output;
    int use_count;
} edge_state;

static fr_status broken(const fr_edge *edge, const char *fault) {
    return fr_error(FERRULE_INTERNAL_ERROR, "edge '%s' %s", edge->name, fault);
}

static fr_status check_member(const fr_graph *graph, const fr_edge *edge) {
    if (edge->id >= graph->edges.count || graph->edges.items[edge->id] != edge) {
        return broken(edge, "is not in the graph");
    }
    return edge->replacement ? broken(edge, "has been replaced") : NULL;
}

static fr_status check_write(const fr_graph *graph, const fr_edge *edge, const fr_node *producer, edge_state *states) {
    FR_TRY(check_member(graph, edge));
    if (edge->weight || states[edge->id].written) return broken(edge, "is written twice");
    states[edge->id].written = true;
    return edge->producer == producer ? NULL : broken(edge, "has the wrong producer");
}

static fr_status check_read(const fr_graph *graph, const fr_edge *edge, const edge_state *states) {
    FR_TRY(check_member(graph, edge));
    return edge->weight || states[edge->id].written ? NULL : broken(edge, "is read before it is written");
}

static fr_status check_node(const fr_graph *graph, const fr_node *node, edge_state *states) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input) continue;
        FR_TRY(check_read(graph, input, states));
        int use = states[input->id].use_count++;
        if (use >= input->use_count || input->uses[use] != node) return broken(input, "lacks a use");
    }
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) FR_TRY(check_write(graph, node->outputs[i], node, states));
    }
    for (int i = 0; i < node->attribute_count; i++) {
        if (node->attributes[i].kind != FERRULE_ATTRIBUTE_GRAPH) continue;
        const fr_graph *body = node->attributes[i].graph;
        if (node->capture_count > node->input_count || (size_t)node->capture_count > body->inputs.count) {
            return fr_error(FERRULE_INTERNAL_ERROR, "there are more captures than inputs");
        }
        FR_TRY(fr_context(fr_graph_verify(body), "%s", node->attributes[i].name));
    }
    return NULL;
}

static fr_status check_edge(const fr_edge *edge, const edge_state *state) {
    if (edge->use_count != state->use_count || edge->is_output != state->is_output) {
        return broken(edge, "has stale uses");
    }
    if (!edge->weight) return state->written ? NULL : broken(edge, "is never written");
    const fr_tensor *tensor = &edge->weight->tensor;
    if (edge->producer || edge->type.dtype != tensor->dtype || !fr_shape_equal(&edge->shape, &tensor->shape)) {
        return broken(edge, "does not match its weight");
    }
    return NULL;
}

static fr_status check_graph(const fr_graph *graph, edge_state *states) {
    for (size_t i = 0; i < graph->inputs.count; i++) FR_TRY(check_write(graph, graph->inputs.items[i], NULL, states));
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (node->id != i || !node->name || !node->name[0]) {
            return fr_error(FERRULE_INTERNAL_ERROR, "node %zu has the wrong id or no name", i);
        }
        FR_TRY(fr_node_context(check_node(graph, node, states), node));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        FR_TRY(check_read(graph, graph->outputs.items[i], states));
        states[graph->outputs.items[i]->id].is_output = true;
    }
    for (size_t i = 0; i < graph->edges.count; i++) {
        FR_TRY(check_member(graph, graph->edges.items[i]));
        FR_TRY(check_edge(graph->edges.items[i], &states[i]));
    }
    return NULL;
}

fr_status fr_graph_verify(const fr_graph *graph) {
    edge_state *states = fr_alloc(graph->edges.count, sizeof *states);
    FR_NEED(states);
    fr_status status = check_graph(graph, states);
    fr_free(states);
    return status;
}
