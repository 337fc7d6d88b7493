// Reading graphs, nodes and edges, for plug-ins and for the library itself.
#include <string.h>

#include "graph/element.h"
#include "graph/graph.h"

const char *ferrule_graph_name(const ferrule_graph *graph) {
    return graph->name;
}

size_t ferrule_graph_node_count(const ferrule_graph *graph) {
    return graph->nodes.count;
}

const ferrule_node *ferrule_graph_node(const ferrule_graph *graph, size_t index) {
    return index < graph->nodes.count ? graph->nodes.items[index] : NULL;
}

size_t ferrule_graph_input_count(const ferrule_graph *graph) {
    return graph->inputs.count;
}

const ferrule_edge *ferrule_graph_input(const ferrule_graph *graph, size_t index) {
    return index < graph->inputs.count ? graph->inputs.items[index] : NULL;
}

size_t ferrule_graph_output_count(const ferrule_graph *graph) {
    return graph->outputs.count;
}

const ferrule_edge *ferrule_graph_output(const ferrule_graph *graph, size_t index) {
    return index < graph->outputs.count ? graph->outputs.items[index] : NULL;
}

size_t ferrule_graph_edge_count(const ferrule_graph *graph) {
    return graph->edges.count;
}

const ferrule_edge *ferrule_graph_edge(const ferrule_graph *graph, size_t id) {
    return id < graph->edges.count ? graph->edges.items[id] : NULL;
}

const char *ferrule_node_name(const ferrule_node *node) {
    return node->name;
}

const char *ferrule_node_op(const ferrule_node *node) {
    return node->op_type;
}

const char *ferrule_node_domain(const ferrule_node *node) {
    return node->domain;
}

int ferrule_node_opset(const ferrule_node *node) {
    return node->opset;
}

size_t ferrule_node_input_count(const ferrule_node *node) {
    return (size_t)node->input_count;
}

size_t ferrule_node_output_count(const ferrule_node *node) {
    return (size_t)node->output_count;
}

const ferrule_edge *ferrule_node_input(const ferrule_node *node, size_t index) {
    return index < (size_t)node->input_count ? node->inputs[index] : NULL;
}

const ferrule_edge *ferrule_node_output(const ferrule_node *node, size_t index) {
    return index < (size_t)node->output_count ? node->outputs[index] : NULL;
}

bool fr_edge_scalar(const fr_edge *edge, double *value) {
    const fr_tensor *tensor = fr_edge_tensor(edge);
    if (!tensor || tensor->dtype == FERRULE_STRING || fr_shape_count(&tensor->shape) != 1) return false;
    *value = fr_get_real(tensor, 0);
    return true;
}

fr_status fr_node_context(fr_status status, const fr_node *node) {
    return status ? fr_context(status, "node '%s' (%s)", node->name, node->op_type) : NULL;
}

const ferrule_attribute *ferrule_node_find_attribute(const ferrule_node *node, const char *name,
                                                     ferrule_attribute_kind kind) {
    for (int i = 0; i < node->attribute_count; i++) {
        const fr_attribute *attribute = &node->attributes[i];
        if (attribute->kind == kind && strcmp(attribute->name, name) == 0) return attribute;
    }
    return NULL;
}

const ferrule_attribute *ferrule_node_attribute(const ferrule_node *node, size_t index) {
    return index < (size_t)node->attribute_count ? &node->attributes[index] : NULL;
}

int64_t ferrule_node_int(const ferrule_node *node, const char *attribute, int64_t otherwise) {
    const fr_attribute *found = ferrule_node_find_attribute(node, attribute, FERRULE_ATTRIBUTE_INT);
    return found ? found->ints[0] : otherwise;
}

float ferrule_node_float(const ferrule_node *node, const char *attribute, float otherwise) {
    const fr_attribute *found = ferrule_node_find_attribute(node, attribute, FERRULE_ATTRIBUTE_FLOAT);
    return found ? found->floats[0] : otherwise;
}

const char *ferrule_node_string(const ferrule_node *node, const char *attribute, const char *otherwise) {
    const fr_attribute *found = ferrule_node_find_attribute(node, attribute, FERRULE_ATTRIBUTE_STRING);
    return found ? found->strings[0].bytes : otherwise;
}

const int64_t *ferrule_node_ints(const ferrule_node *node, const char *attribute, size_t *count) {
    const fr_attribute *found = ferrule_node_find_attribute(node, attribute, FERRULE_ATTRIBUTE_INTS);
    *count = found ? found->count : 0;
    return found ? found->ints : NULL;
}

const float *ferrule_node_floats(const ferrule_node *node, const char *attribute, size_t *count) {
    const fr_attribute *found = ferrule_node_find_attribute(node, attribute, FERRULE_ATTRIBUTE_FLOATS);
    *count = found ? found->count : 0;
    return found ? found->floats : NULL;
}

size_t ferrule_edge_id(const ferrule_edge *edge) {
    return edge->id;
}

const char *ferrule_edge_name(const ferrule_edge *edge) {
    return edge->name;
}

const ferrule_node *ferrule_edge_producer(const ferrule_edge *edge) {
    return edge->producer;
}

const ferrule_node *ferrule_edge_reader(const ferrule_edge *edge, size_t index) {
    return index < (size_t)edge->use_count ? edge->uses[index] : NULL;
}

bool ferrule_edge_is_output(const ferrule_edge *edge) {
    return edge->is_output;
}

const ferrule_type *ferrule_edge_type(const ferrule_edge *edge) {
    return &edge->type;
}

ferrule_kind ferrule_edge_kind(const ferrule_edge *edge) {
    return edge->type.kind;
}

ferrule_dtype ferrule_edge_dtype(const ferrule_edge *edge) {
    return edge->type.dtype;
}

int ferrule_edge_rank(const ferrule_edge *edge) {
    return edge->shape.rank;
}

const int64_t *ferrule_edge_dims(const ferrule_edge *edge) {
    return edge->shape.dims;
}

bool ferrule_edge_is_constant(const ferrule_edge *edge) {
    return edge && edge->weight;
}

const ferrule_weight *ferrule_edge_weight(const ferrule_edge *edge) {
    return edge ? edge->weight : NULL;
}

ferrule_status *ferrule_edge_constant(const ferrule_edge *edge, ferrule_value **value) {
    *value = NULL;
    if (!ferrule_edge_is_constant(edge)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not a constant", edge ? edge->name : "");
    }
    return ferrule_weight_load(edge->weight, value);
}
