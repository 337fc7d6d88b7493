#include "graph.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// ---- Values ----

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
    if (unreadable) *value = (ep_value){value->info};
    ep_ort->ReleaseStatus(unreadable);
    return NULL;
}

static OrtStatus *read_values(ep_graph *graph, const OrtValueInfo *const *infos, size_t count, ep_values *values) {
    *values = (ep_values){ep_alloc(&graph->arena, count, sizeof(ep_value)),
                          ep_alloc(&graph->arena, count, sizeof(char *)), count};
    EP_NEED(values->items && values->names);
    for (size_t i = 0; i < count; i++) {
        ep_value *value = &values->items[i];
        values->names[i] = "";
        if (!(value->info = infos[i])) continue;
        EP_TRY(ep_ort->GetValueInfoName(value->info, &values->names[i]));
        EP_TRY(read_type(value));
        EP_TRY(ep_ort->ValueInfo_IsConstantInitializer(value->info, &value->is_constant));
        // The host's shapes may be stale, so they are only hints.
        ferrule_host_tensor type = {value->dtype, value->shape.rank ? (int)value->shape.rank : -1, value->shape.dims};
        EP_TRY(ep_status(ferrule_host_add_value(graph->described, values->names[i], &type)));
    }
    return NULL;
}

static ferrule_host_tensor describe_tensor(const ep_tensor *tensor) {
    return (ferrule_host_tensor){tensor->dtype, (int)tensor->shape.rank, tensor->shape.dims, .data = tensor->data,
                                 .bytes = tensor->bytes};
}

// Points the weight to its external data file, with `path` as room for the name, if that file is beside the model.
static OrtStatus *find_file(const ep_graph *graph, const ep_value *value, char path[PATH_MAX],
                            ferrule_host_tensor *weight) {
    OrtExternalInitializerInfo *external = NULL;
    if (*graph->model_path) EP_TRY(ep_ort->ValueInfo_GetExternalInitializerInfo(value->info, &external));
    if (!external) return NULL;
    const char *file = ep_ort->ExternalInitializerInfo_GetFilePath(external);
    const char *slash = strrchr(graph->model_path, '/');
    int folder_length = slash && *file != '/' ? (int)(slash + 1 - graph->model_path) : 0;
    int length = snprintf(path, PATH_MAX, "%.*s%s", folder_length, graph->model_path, file);
    if (length < PATH_MAX && access(path, R_OK) == 0) weight->path = path;
    weight->offset = ep_ort->ExternalInitializerInfo_GetFileOffset(external);
    ep_ort->ReleaseExternalInitializerInfo(external);
    return NULL;
}

static OrtStatus *describe_weight(const ep_graph *graph, const char *name, const ep_value *value) {
    const OrtValue *host;
    ep_tensor tensor;
    EP_TRY(ep_ort->ValueInfo_GetInitializerValue(value->info, &host));
    if (!host) return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime does not give the weight '%s'", name);
    EP_TRY(ep_tensor_read(host, &tensor));
    if (tensor.dtype != value->dtype)
        return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime gives two types for the weight '%s'", name);
    ferrule_host_tensor weight = describe_tensor(&tensor);
    char path[PATH_MAX];
    EP_TRY(find_file(graph, value, path, &weight));
    return ep_status(ferrule_host_add_weight(graph->described, name, &weight));
}

// ---- Nodes ----

static OrtStatus *describe_tensor_attribute(const ep_graph *graph, const char *name, const OrtOpAttr *attribute) {
    OrtValue *host;
    ep_tensor tensor;
    EP_TRY(ep_ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &host));
    OrtStatus *status = ep_tensor_read(host, &tensor);
    if (!status) {
        ferrule_host_tensor value = describe_tensor(&tensor);
        status = ep_status(
            ferrule_host_add_attribute(graph->described, name, FERRULE_ATTRIBUTE_TENSOR, &value, sizeof value));
    }
    ep_ort->ReleaseValue(host);
    return status;
}

static OrtStatus *describe_attribute(ep_graph *graph, const OrtOpAttr *attribute) {
    static const ferrule_attribute_kind kinds[] = {
        [ORT_OP_ATTR_INT] = FERRULE_ATTRIBUTE_INT,       [ORT_OP_ATTR_INTS] = FERRULE_ATTRIBUTE_INTS,
        [ORT_OP_ATTR_FLOAT] = FERRULE_ATTRIBUTE_FLOAT,   [ORT_OP_ATTR_FLOATS] = FERRULE_ATTRIBUTE_FLOATS,
        [ORT_OP_ATTR_STRING] = FERRULE_ATTRIBUTE_STRING, [ORT_OP_ATTR_STRINGS] = FERRULE_ATTRIBUTE_STRINGS,
    };
    const char *name;
    OrtOpAttrType type;
    EP_TRY(ep_ort->OpAttr_GetName(attribute, &name));
    EP_TRY(ep_ort->OpAttr_GetType(attribute, &type));
    if (type == ORT_OP_ATTR_TENSOR) return describe_tensor_attribute(graph, name, attribute);
    if (type < ORT_OP_ATTR_INT || type > ORT_OP_ATTR_STRINGS)
        return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime does not give the value of the attribute '%s'", name);
    size_t size = 0;
    ep_ort->ReleaseStatus(ep_ort->ReadOpAttr(attribute, type, NULL, 0, &size)); // it fails, but gives the size
    void *data = ep_alloc(&graph->arena, size, 1);
    EP_NEED(data);
    if (size) EP_TRY(ep_ort->ReadOpAttr(attribute, type, data, size, &size));
    return ep_status(ferrule_host_add_attribute(graph->described, name, kinds[type], data, size));
}

static OrtStatus *describe_operator(ep_graph *graph, const ep_node *node) {
    const ep_values *inputs = &node->inputs, *outputs = &node->outputs;
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].is_constant) EP_TRY(describe_weight(graph, inputs->names[i], &inputs->items[i]));
    }
    EP_TRY(ep_status(ferrule_host_add_operator(graph->described, node->domain, node->op, inputs->names, inputs->count,
                                               outputs->names, outputs->count)));
    size_t count;
    EP_TRY(ep_ort->Node_GetNumAttributes(node->host, &count));
    const OrtOpAttr **attributes = ep_alloc(&graph->arena, count, sizeof *attributes);
    EP_NEED(attributes);
    if (count) EP_TRY(ep_ort->Node_GetAttributes(node->host, attributes, count));
    for (size_t i = 0; i < count; i++) EP_TRY(describe_attribute(graph, attributes[i]));
    return NULL;
}

static OrtStatus *read_node(ep_graph *graph, const OrtNode *host, ep_node *node) {
    size_t inputs, captures, outputs, bodies;
    const char *provider;
    node->host = host;
    EP_TRY(ep_ort->Node_GetName(host, &node->name));
    EP_TRY(ep_ort->Node_GetDomain(host, &node->domain));
    EP_TRY(ep_ort->Node_GetOperatorType(host, &node->op));
    EP_TRY(ep_ort->Node_GetSinceVersion(host, &node->since));
    EP_TRY(ep_ort->Node_GetEpName(host, &provider));
    node->is_taken = provider && *provider;
    EP_TRY(ep_ort->Node_GetNumSubgraphs(host, &bodies));
    node->has_bodies = bodies > 0;
    EP_TRY(ep_ort->Node_GetNumInputs(host, &inputs));
    EP_TRY(ep_ort->Node_GetNumImplicitInputs(host, &captures));
    EP_TRY(ep_ort->Node_GetNumOutputs(host, &outputs));
    const OrtValueInfo **infos = ep_alloc(&graph->arena, inputs + captures + outputs, sizeof *infos);
    EP_NEED(infos);
    if (inputs) EP_TRY(ep_ort->Node_GetInputs(host, infos, inputs));
    if (captures) EP_TRY(ep_ort->Node_GetImplicitInputs(host, infos + inputs, captures));
    if (outputs) EP_TRY(ep_ort->Node_GetOutputs(host, infos + inputs + captures, outputs));
    EP_TRY(read_values(graph, infos, inputs + captures, &node->inputs));
    EP_TRY(read_values(graph, infos + inputs + captures, outputs, &node->outputs));
    return ep_status(ferrule_host_add_node(graph->described, node->name, false, node->inputs.names, node->inputs.count,
                                           node->outputs.names, outputs));
}

// While nodes are being screened, one that cannot be described stays with the host too.
static OrtStatus *translate(ep_graph *graph, ep_screen_fn screen, void *context, const ep_node *node) {
    const char *reason = NULL;
    if (screen) EP_TRY(screen(context, node, &reason));
    OrtStatus *failure = reason ? NULL : describe_operator(graph, node);
    if (!reason && (!failure || !screen || ep_ort->GetErrorCode(failure) == ORT_FAIL)) return failure;
    ferrule_status *status =
        ferrule_host_keep_node(graph->described, reason ? reason : ep_ort->GetErrorMessage(failure));
    ep_ort->ReleaseStatus(failure);
    return ep_status(status);
}

// ---- Graphs ----

static OrtStatus *describe_outputs(const OrtGraph *host, ep_graph *graph) {
    size_t count;
    ep_values outputs;
    EP_TRY(ep_ort->Graph_GetNumOutputs(host, &count));
    const OrtValueInfo **infos = ep_alloc(&graph->arena, count, sizeof *infos);
    EP_NEED(infos);
    if (count) EP_TRY(ep_ort->Graph_GetOutputs(host, infos, count));
    EP_TRY(read_values(graph, infos, count, &outputs));
    for (size_t i = 0; i < count; i++) {
        if (infos[i]) EP_TRY(ep_status(ferrule_host_add_output(graph->described, outputs.names[i])));
    }
    return NULL;
}

static OrtStatus *describe_opsets(const OrtGraph *host, ep_graph *graph) {
    size_t count;
    EP_TRY(ep_ort->Graph_GetNumOperatorSets(host, &count));
    const char **domains = ep_alloc(&graph->arena, count, sizeof *domains);
    int64_t *versions = ep_alloc(&graph->arena, count, sizeof *versions);
    EP_NEED(domains && versions);
    EP_TRY(ep_ort->Graph_GetOperatorSets(host, domains, versions, count));
    for (size_t i = 0; i < count; i++) {
        // A model may import a custom domain at any number. Nodes of one that is skipped stay with the host.
        if (versions[i] < 1 || versions[i] > INT_MAX) continue;
        EP_TRY(ep_status(ferrule_host_add_opset(graph->described, domains[i], versions[i])));
    }
    return NULL;
}

OrtStatus *ep_graph_read(const OrtGraph *host, const ep_settings *settings, ep_screen_fn screen, void *context,
                         ep_graph *graph) {
    *graph = (ep_graph){.model_path = ""};
    EP_TRY(ep_status(ferrule_host_graph_create(&graph->described)));
    if (settings->may_use_host_files && !screen) EP_TRY(ep_ort->Graph_GetModelPath(host, &graph->model_path));
    EP_TRY(describe_opsets(host, graph));
    EP_TRY(ep_ort->Graph_GetNumNodes(host, &graph->node_count));
    const OrtNode **nodes = ep_alloc(&graph->arena, graph->node_count, sizeof *nodes);
    EP_NEED(nodes && (graph->nodes = ep_alloc(&graph->arena, graph->node_count, sizeof *graph->nodes)));
    if (graph->node_count) EP_TRY(ep_ort->Graph_GetNodes(host, nodes, graph->node_count));
    for (size_t i = 0; i < graph->node_count; i++) {
        EP_TRY(read_node(graph, nodes[i], &graph->nodes[i]));
        EP_TRY(translate(graph, screen, context, &graph->nodes[i]));
    }
    return describe_outputs(host, graph);
}

void ep_graph_free(ep_graph *graph) {
    ferrule_host_graph_free(graph->described);
    ep_arena_free(&graph->arena);
}
