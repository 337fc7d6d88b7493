// Building, tidying and copying graphs.
#include "graph/graph.h"

#include <string.h>

#include "graph/calibrated.h"

#define DROPPED SIZE_MAX // the id of an edge that is about to be removed

fr_graph *fr_graph_create(const char *name, int opset) {
    fr_graph *graph = fr_alloc(1, sizeof *graph);
    if (graph) *graph = (fr_graph){.name = name, .opset = opset};
    return graph;
}

void fr_graph_free(fr_graph *graph) {
    if (!graph) return;
    for (size_t i = 0; i < graph->bodies.count; i++) fr_graph_free(graph->bodies.items[i]);
    fr_arena_free(&graph->arena);
    fr_free(graph);
}

fr_edge *fr_graph_add_edge(fr_graph *graph, const char *name) {
    fr_edge *edge = fr_arena_alloc(&graph->arena, 1, sizeof *edge);
    if (!edge) return NULL;
    edge->id = graph->edges.count;
    edge->name = name;
    edge->shape.rank = FR_UNKNOWN;
    return FR_PUSH(&graph->arena, graph->edges, edge) ? edge : NULL;
}

fr_edge *fr_graph_add_constant(fr_graph *graph, const char *name, const fr_weight *weight) {
    fr_edge *edge = weight ? fr_graph_add_edge(graph, name) : NULL;
    if (!edge) return NULL;
    edge->type.dtype = weight->tensor.dtype;
    edge->shape = weight->tensor.shape;
    edge->weight = weight;
    return edge;
}

fr_node *fr_graph_add_node(fr_graph *graph, const fr_node *like) {
    size_t edge_count = (size_t)like->input_count + (size_t)like->output_count;
    fr_node *node = fr_arena_alloc(&graph->arena, 1, sizeof *node + edge_count * sizeof(fr_edge *));
    if (!node) return NULL;
    *node = *like;
    if (!node->opcode) node->opcode = fr_opcode_find(node->domain, node->op_type);
    node->id = graph->nodes.count;
    node->inputs = (fr_edge **)(node + 1);
    node->outputs = node->inputs + node->input_count;
    return FR_PUSH(&graph->arena, graph->nodes, node) ? node : NULL;
}

void fr_edge_replace(fr_edge *edge, fr_edge *replacement) {
    replacement = fr_edge_resolve(replacement);
    if (replacement == edge) return;
    edge->replacement = replacement;
    replacement->use_count += edge->use_count;
    replacement->is_output |= edge->is_output;
    fr_edge_inherit_calibration(replacement, edge->calibration);
}

// A node is needed if something reads one of its outputs, unless a rewrite has given that output another producer.
static bool is_needed(const fr_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output && fr_edge_is_read(output) && (output->producer == node || !output->producer)) return true;
    }
    return false;
}

// Removes dead nodes, by walking back from the graph's outputs and counting uses. Dead edges are left with the id
// DROPPED. Returns the total number of uses.
static size_t drop_unneeded_nodes(fr_graph *graph) {
    for (size_t i = 0; i < graph->edges.count; i++) {
        fr_edge *edge = graph->edges.items[i];
        edge->id = DROPPED;
        edge->use_count = 0;
        edge->is_output = false;
    }
    for (size_t i = 0; i < graph->inputs.count; i++) graph->inputs.items[i]->id = 0;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        fr_edge *output = graph->outputs.items[i] = fr_edge_resolve(graph->outputs.items[i]);
        output->is_output = true;
        output->id = 0;
    }

    size_t use_count = 0, first_kept = graph->nodes.count;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        fr_node *node = graph->nodes.items[index];
        if (!is_needed(node)) continue;
        graph->nodes.items[--first_kept] = node;
        for (int i = 0; i < node->output_count; i++) {
            if (!node->outputs[i]) continue;
            node->outputs[i]->producer = node;
            node->outputs[i]->id = 0;
        }
        for (int i = 0; i < node->input_count; i++) {
            fr_edge *input = node->inputs[i] = fr_edge_resolve(node->inputs[i]);
            if (!input) continue;
            input->id = 0;
            input->use_count++;
            use_count++;
        }
    }
    graph->nodes.count -= first_kept;
    if (first_kept)
        memmove(graph->nodes.items, graph->nodes.items + first_kept, graph->nodes.count * sizeof(fr_node *));
    return use_count;
}

fr_status fr_graph_tidy(fr_graph *graph) {
    size_t use_count = drop_unneeded_nodes(graph), kept = 0;
    fr_node **uses = fr_arena_alloc(&graph->arena, use_count, sizeof *uses);
    FR_NEED(uses);
    for (size_t i = 0; i < graph->edges.count; i++) {
        fr_edge *edge = graph->edges.items[i];
        if (edge->id == DROPPED) continue;
        edge->id = kept;
        graph->edges.items[kept++] = edge;
        edge->replacement = NULL;
        edge->uses = uses;
        uses += edge->use_count;
        edge->use_count = 0;
    }
    graph->edges.count = kept;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        node->id = index;
        for (int i = 0; i < node->input_count; i++) {
            fr_edge *input = node->inputs[i];
            if (input) input->uses[input->use_count++] = node;
        }
    }
    return NULL;
}

fr_edge *fr_graph_copy_edge(fr_graph *graph, const fr_edge *edge) {
    fr_edge *copy = fr_graph_add_edge(graph, edge->name);
    if (!copy) return NULL;
    copy->type = edge->type;
    copy->shape = edge->shape;
    copy->shape_is_checked = edge->shape_is_checked;
    copy->token_set = edge->token_set;
    copy->weight = edge->weight;
    copy->calibration = edge->calibration;
    return copy;
}

static fr_status map_edges(fr_graph *graph, fr_edge *const *edges, int count, fr_edge **copies, fr_edge **mapped) {
    for (int i = 0; i < count; i++) {
        if (!edges[i]) continue;
        fr_edge **copy = &copies[edges[i]->id];
        if (!*copy) FR_NEED(*copy = fr_graph_copy_edge(graph, edges[i]));
        mapped[i] = *copy;
    }
    return NULL;
}

fr_status fr_graph_copy_nodes(fr_graph *graph, const fr_node_list *nodes, fr_edge **copies) {
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_node *node = nodes->items[index];
        fr_node *copy = fr_graph_add_node(graph, node);
        FR_NEED(copy);
        FR_TRY(map_edges(graph, node->inputs, node->input_count, copies, copy->inputs));
        FR_TRY(map_edges(graph, node->outputs, node->output_count, copies, copy->outputs));
    }
    return NULL;
}

static bool detach_edges(fr_edge ***edges, int count, fr_arena *arena) {
    *edges = fr_arena_copy(arena, *edges, (size_t)count, sizeof **edges);
    for (int i = 0; *edges && i < count; i++) {
        if (!(*edges)[i]) continue;
        fr_edge *copy = (*edges)[i] = fr_arena_copy(arena, (*edges)[i], 1, sizeof *copy);
        if (!copy) return false;
        copy->producer = NULL;
        copy->uses = NULL;
    }
    return *edges;
}

bool fr_node_detach(fr_node *node, fr_arena *arena) {
    return detach_edges(&node->inputs, node->input_count, arena) &&
           detach_edges(&node->outputs, node->output_count, arena);
}

// Gives `node` copies of its bodies, which `owner` owns.
static fr_status clone_bodies(fr_graph *owner, fr_node *node) {
    fr_attribute *own = NULL;
    for (int i = 0; i < node->attribute_count; i++) {
        if (node->attributes[i].kind != FERRULE_ATTRIBUTE_GRAPH) continue;
        if (!own) {
            FR_NEED(own = fr_arena_copy(&owner->arena, node->attributes, (size_t)node->attribute_count, sizeof *own));
            node->attributes = own;
        }
        FR_NEED(FR_PUSH(&owner->arena, owner->bodies, NULL));
        fr_graph **body = &owner->bodies.items[owner->bodies.count - 1];
        FR_TRY(fr_graph_clone(own[i].graph, body));
        own[i].graph = *body;
    }
    return NULL;
}

static fr_edge *counterpart(const fr_graph *clone, const fr_edge *edge) {
    return edge ? clone->edges.items[edge->id] : NULL;
}

static fr_status copy_graph(const fr_graph *graph, fr_graph *clone) {
    for (size_t i = 0; i < graph->edges.count; i++) FR_NEED(fr_graph_copy_edge(clone, graph->edges.items[i]));
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        fr_node *copy = fr_graph_add_node(clone, node);
        FR_NEED(copy);
        for (int i = 0; i < node->input_count; i++) {
            copy->inputs[i] = counterpart(clone, fr_edge_resolve(node->inputs[i]));
        }
        for (int i = 0; i < node->output_count; i++) copy->outputs[i] = counterpart(clone, node->outputs[i]);
        FR_TRY(clone_bodies(clone, copy));
    }
    for (size_t i = 0; i < graph->inputs.count; i++) {
        FR_NEED(FR_PUSH(&clone->arena, clone->inputs, counterpart(clone, graph->inputs.items[i])));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        FR_NEED(FR_PUSH(&clone->arena, clone->outputs, counterpart(clone, fr_edge_resolve(graph->outputs.items[i]))));
    }
    return fr_graph_tidy(clone);
}

fr_status fr_graph_clone(const fr_graph *graph, fr_graph **clone) {
    FR_NEED(*clone = fr_graph_create(graph->name, graph->opset));
    fr_status status = copy_graph(graph, *clone);
    if (status) {
        fr_graph_free(*clone);
        *clone = NULL;
    }
    return status;
}
