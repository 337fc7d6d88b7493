#include "claim.h"

#include <search.h>
#include <string.h>

#include "disputes.h"

#define DEFAULT_MIN_GROUP_SIZE 3
// An operator that changed after this opset stays with the host, since Ferrule would give it its older meaning.
#define NEWEST_OPSET 29

// ---- Weights given to AddInitializer ----

// The host puts such a weight in place only after its providers have taken their nodes, so the graph still shows the
// model's own. No call lists these weights, but AddInitializer refuses a second one of the same name. So each name is
// tried on a copy of the options.
typedef struct name_tester {
    OrtSessionOptions *options;
    OrtMemoryInfo *memory;
    OrtValue *placeholder;
    float element;
    void *accepted; // a tree of the names that the copy has gained
} name_tester;

static OrtStatus *open_tester(const ep_settings *settings, name_tester *tester) {
    EP_TRY(ep_ort->CloneSessionOptions(settings->host, &tester->options));
    EP_TRY(ep_ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &tester->memory));
    return ep_ort->CreateTensorWithDataAsOrtValue(tester->memory, &tester->element, sizeof tester->element,
                                                  &(int64_t){1}, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                                  &tester->placeholder);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

// A failure for any other reason errs on the safe side.
static bool is_supplied(name_tester *tester, const char *name) {
    if (tfind(name, &tester->accepted, compare_names)) return false;
    OrtStatus *refusal = ep_ort->AddInitializer(tester->options, name, tester->placeholder);
    bool is_accepted = !refusal && tsearch(name, &tester->accepted, compare_names);
    ep_ort->ReleaseStatus(refusal);
    return !is_accepted;
}

static void leave_to_host(void *name) {
    (void)name;
}

static void close_tester(name_tester *tester) {
    tdestroy(tester->accepted, leave_to_host);
    ep_ort->ReleaseSessionOptions(tester->options);
    ep_ort->ReleaseValue(tester->placeholder);
    ep_ort->ReleaseMemoryInfo(tester->memory);
}

// ---- Nodes that only the plug-in knows to leave ----

// The host packs several elements of under a byte into one, and Ferrule does so only in a model's weights.
static bool can_pass(const ep_values *values) {
    for (const ep_value *value = values->items; value < values->items + values->count; value++) {
        if (value->info && (!value->dtype || value->dtype == FERRULE_STRING)) return false;
        if (value->info && ferrule_dtype_bits(value->dtype) < 8 && !value->is_constant) return false;
    }
    return true;
}

static const char *why_left(name_tester *tester, const ep_node *node) {
    if (node->is_taken) return "an execution provider has taken it already";
    if (node->has_bodies) return "it runs control flow, and offers the bodies separately";
    if (!can_pass(&node->inputs) || !can_pass(&node->outputs))
        return "it has a container, a rank over 12, or elements of a type that cannot pass";
    for (size_t i = 0; i < node->inputs.count; i++) {
        if (node->inputs.items[i].is_constant && is_supplied(tester, node->inputs.names[i]))
            return "it reads a weight given to AddInitializer";
    }
    if (!*node->domain && node->since > NEWEST_OPSET) return "Ferrule does not know this version of the operator";
    return ep_dispute(node);
}

static OrtStatus *screen(void *tester, const ep_node *node, const char **reason) {
    *reason = why_left(tester, node);
    return NULL;
}

// ---- Groups ----

static OrtStatus *claim(ep_graph *graph, ep_settings *settings, const ferrule_host_group *group,
                        OrtEpGraphSupportInfo *claims) {
    size_t count = group->node_count;
    const OrtNode **nodes = ep_alloc(&graph->arena, count, sizeof *nodes);
    EP_NEED(nodes);
    for (size_t i = 0; i < count; i++) {
        const ep_node *node = &graph->nodes[group->nodes[i]];
        const char *reason = ferrule_host_reason(graph->described, group->nodes[i]);
        if (reason && !node->is_taken)
            ep_log(settings->logger, "'%s' (%s) is left to ONNX Runtime: %s", node->name, node->op, reason);
        settings->host_computes |= reason && !node->is_taken && !node->has_bodies;
        nodes[i] = node->host;
    }
    if (!group->is_supported) return NULL;
    ep_log(settings->logger, "Ferrule takes %zu of %zu nodes as a group, from '%s' to '%s'", count, graph->node_count,
           graph->nodes[group->nodes[0]].name, graph->nodes[group->nodes[count - 1]].name);
    OrtNodeFusionOptions fusion = {.ort_version_supported = EP_API_VERSION, .drop_constant_initializers = true};
    return ep_ort->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, nodes, count, &fusion);
}

// A group's outputs may be zeros at masked positions only if no node reads them. All groups share the options.
static OrtStatus *limit_padding(const OrtGraph *host, const ep_graph *graph, const ep_settings *settings) {
    const OrtNode *parent;
    const ferrule_host_group *group;
    EP_TRY(ep_ort->Graph_GetParentNode(host, &parent));
    for (size_t i = 0; (group = ferrule_host_group_at(graph->described, i)); i++) {
        if (group->is_supported && (parent || ferrule_host_group_at(graph->described, i + 1)))
            return ep_status(ferrule_options_set(settings->options, "padding", "compute"));
    }
    return NULL;
}

OrtStatus *ep_claim_groups(const OrtGraph *host, ep_settings *settings, OrtEpGraphSupportInfo *claims) {
    ep_graph graph = {0};
    name_tester tester = {0};
    const ferrule_host_group *group;
    OrtStatus *status = open_tester(settings, &tester);
    if (!status) status = ep_graph_read(host, settings, screen, &tester, &graph);
    close_tester(&tester);
    if (!status)
        status = ep_status(ferrule_host_partition(graph.described, NULL, settings->options, DEFAULT_MIN_GROUP_SIZE));
    for (size_t i = 0; !status && (group = ferrule_host_group_at(graph.described, i)); i++)
        status = claim(&graph, settings, group, claims);
    if (!status) status = limit_padding(host, &graph, settings);
    ep_graph_free(&graph);
    return status;
}
