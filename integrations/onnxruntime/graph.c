#include "graph.h"

#include <search.h>

typedef struct reader {
    ep_graph *graph;
    void *by_name; // a tree of values
    ep_value **last;
} reader;

typedef OrtStatus *(*count_fn)(const OrtNode *node, size_t *count);
typedef OrtStatus *(*list_fn)(const OrtNode *node, const OrtValueInfo **values, size_t count);

static int compare_names(const void *a, const void *b) {
    return strcmp(((const ep_value *)a)->name, ((const ep_value *)b)->name);
}

// A value whose type the host cannot give is left without one.
static OrtStatus *read_type(ep_value *value) {
    const OrtTypeInfo *type = NULL;
    ONNXType kind = ONNX_TYPE_UNKNOWN;
    ep_ort->ReleaseStatus(ep_ort->GetValueInfoTypeInfo(value->info, &type));
    if (type) EP_TRY(ep_ort->GetOnnxTypeFromTypeInfo(type, &kind));
    if (kind != ONNX_TYPE_TENSOR) return NULL;
    const OrtTensorTypeAndShapeInfo *tensor;
    EP_TRY(ep_ort->CastTypeInfoToTensorInfo(type, &tensor));
    OrtStatus *unreadable = ep_shape_read(tensor, &value->dtype, &value->shape);
    if (unreadable) value->dtype = FERRULE_UNDEFINED;
    ep_ort->ReleaseStatus(unreadable);
    return NULL;
}

static OrtStatus *find_value(reader *state, const OrtValueInfo *info, ep_value **value) {
    ep_value wanted = {.info = info};
    EP_TRY(ep_ort->GetValueInfoName(info, &wanted.name));
    ep_value **known = tfind(&wanted, &state->by_name, compare_names);
    if (known) {
        *value = *known;
        return NULL;
    }
    EP_NEED(*value = ep_alloc(&state->graph->pool, 1, sizeof **value));
    **value = wanted;
    EP_NEED(tsearch(*value, &state->by_name, compare_names));
    *state->last = *value;
    state->last = &(*value)->next;
    EP_TRY(ep_ort->ValueInfo_IsConstantInitializer(info, &(*value)->is_constant));
    return read_type(*value);
}

static OrtStatus *append_values(reader *state, const OrtNode *node, count_fn count_of, list_fn list,
                                ep_values *values) {
    size_t count;
    EP_TRY(count_of(node, &count));
    if (!count) return NULL;
    const OrtValueInfo **infos = ep_alloc(&state->graph->pool, count, sizeof *infos);
    ep_value **items = ep_alloc(&state->graph->pool, values->count + count, sizeof *items);
    EP_NEED(infos && items);
    EP_TRY(list(node, infos, count));
    for (size_t i = 0; i < values->count; i++) items[i] = values->items[i];
    for (size_t i = 0; i < count; i++) {
        if (infos[i]) EP_TRY(find_value(state, infos[i], &items[values->count + i]));
    }
    *values = (ep_values){items, values->count + count};
    return NULL;
}

static OrtStatus *read_node(reader *state, const OrtNode *host, ep_node *node) {
    const char *provider;
    size_t body_count;
    node->host = host;
    EP_TRY(ep_ort->Node_GetName(host, &node->name));
    EP_TRY(ep_ort->Node_GetDomain(host, &node->domain));
    EP_TRY(ep_ort->Node_GetOperatorType(host, &node->op));
    EP_TRY(ep_ort->Node_GetSinceVersion(host, &node->since));
    EP_TRY(ep_ort->Node_GetEpName(host, &provider));
    EP_TRY(ep_ort->Node_GetNumSubgraphs(host, &body_count));
    node->is_taken = provider && *provider;
    node->has_bodies = body_count > 0;
    EP_TRY(append_values(state, host, ep_ort->Node_GetNumInputs, ep_ort->Node_GetInputs, &node->inputs));
    EP_TRY(
        append_values(state, host, ep_ort->Node_GetNumImplicitInputs, ep_ort->Node_GetImplicitInputs, &node->inputs));
    EP_TRY(append_values(state, host, ep_ort->Node_GetNumOutputs, ep_ort->Node_GetOutputs, &node->outputs));
    for (size_t i = 0; i < node->outputs.count; i++) {
        if (node->outputs.items[i]) node->outputs.items[i]->producer = node;
    }
    return NULL;
}

static OrtStatus *read_nodes(reader *state) {
    ep_graph *graph = state->graph;
    EP_TRY(ep_ort->Graph_GetNumNodes(graph->host, &graph->node_count));
    const OrtNode **nodes = ep_alloc(&graph->pool, graph->node_count, sizeof *nodes);
    EP_NEED(nodes && (graph->nodes = ep_alloc(&graph->pool, graph->node_count, sizeof *graph->nodes)));
    if (graph->node_count) EP_TRY(ep_ort->Graph_GetNodes(graph->host, nodes, graph->node_count));
    for (size_t i = 0; i < graph->node_count; i++) EP_TRY(read_node(state, nodes[i], &graph->nodes[i]));
    return NULL;
}

static OrtStatus *mark_outputs(reader *state) {
    size_t count;
    EP_TRY(ep_ort->Graph_GetNumOutputs(state->graph->host, &count));
    const OrtValueInfo **outputs = ep_alloc(&state->graph->pool, count, sizeof *outputs);
    EP_NEED(outputs);
    if (count) EP_TRY(ep_ort->Graph_GetOutputs(state->graph->host, outputs, count));
    for (size_t i = 0; i < count; i++) {
        ep_value *output = NULL;
        if (outputs[i]) EP_TRY(find_value(state, outputs[i], &output));
        if (output) output->is_output = true;
    }
    return NULL;
}

static OrtStatus *read_opsets(ep_graph *graph) {
    EP_TRY(ep_ort->Graph_GetNumOperatorSets(graph->host, &graph->domain_count));
    EP_NEED(graph->domains = ep_alloc(&graph->pool, graph->domain_count, sizeof *graph->domains));
    EP_NEED(graph->opsets = ep_alloc(&graph->pool, graph->domain_count, sizeof *graph->opsets));
    return ep_ort->Graph_GetOperatorSets(graph->host, graph->domains, graph->opsets, graph->domain_count);
}

static void leave_to_pool(void *value) {
    (void)value;
}

OrtStatus *ep_graph_read(const OrtGraph *host, ep_graph *graph) {
    *graph = (ep_graph){.host = host};
    EP_TRY(read_opsets(graph));
    reader state = {.graph = graph, .last = &graph->values};
    OrtStatus *status = read_nodes(&state);
    if (!status) status = mark_outputs(&state);
    tdestroy(state.by_name, leave_to_pool);
    return status;
}

void ep_graph_free(ep_graph *graph) {
    ep_pool_free(&graph->pool);
}
