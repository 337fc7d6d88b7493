// Asking Ferrule which nodes it supports: first its registry, then sessions that are opened only to be asked.
#include <stdlib.h>

#include "claim.h"
#include "disputes.h"
#include "model.h"
#include "supplied.h"

// Ferrule would give a later version of an operator the meaning that it had in this opset. The host knows better.
#define NEWEST_OPSET 29

void ep_leave(const ep_settings *settings, ep_node *node, const char *reason) {
    if (node->is_left) return;
    node->is_left = true;
    ep_log(settings->logger, "'%s' (%s) is left to ONNX Runtime: %s", node->name, node->op, reason);
}

static const char *text_of(const cJSON *object, const char *member) {
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, member));
    return text ? text : "";
}

// ---- What a node shows by itself ----

// The host packs several such elements into a byte, and Ferrule does so only in a model's weights.
static bool is_packed(ferrule_dtype dtype) {
    return dtype == FERRULE_UINT4 || dtype == FERRULE_INT4 || dtype == FERRULE_FLOAT4_E2M1 || dtype == FERRULE_UINT2 ||
           dtype == FERRULE_INT2;
}

static bool can_pass(const ep_values *values) {
    for (size_t i = 0; i < values->count; i++) {
        const ep_value *value = values->items[i];
        if (!value) continue;
        if (!ferrule_dtype_size(value->dtype) || value->dtype == FERRULE_STRING) return false;
        if (is_packed(value->dtype) && !value->is_constant) return false;
    }
    return true;
}

static bool any_supplied(const ep_values *values) {
    for (size_t i = 0; i < values->count; i++) {
        if (values->items[i] && values->items[i]->is_supplied) return true;
    }
    return false;
}

static bool is_registered(const cJSON *registry, const ep_node *node) {
    const cJSON *row;
    cJSON_ArrayForEach(row, registry) {
        if (!strcmp(text_of(row, "op"), node->op) && !strcmp(text_of(row, "domain"), node->domain)) return true;
    }
    return false;
}

static void screen(ep_graph *graph, const ep_settings *settings) {
    for (ep_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        node->is_left = node->is_taken;
        if (node->has_bodies) ep_leave(settings, node, "it runs control flow, and offers the bodies separately");
        if (!can_pass(&node->inputs) || !can_pass(&node->outputs)) {
            ep_leave(settings, node, "it has a container, a rank over 12, or elements of a type that cannot pass");
        }
        if (any_supplied(&node->inputs)) ep_leave(settings, node, "it reads a weight given to AddInitializer");
        if (!*node->domain && node->since > NEWEST_OPSET) {
            ep_leave(settings, node, "Ferrule does not know this version of the operator");
        }
        if (!node->is_left && !is_registered(settings->reference_ops, node) &&
            !is_registered(settings->chosen_ops, node)) {
            ep_leave(settings, node, "Ferrule does not know the operator");
        }
        const char *dispute = node->is_left ? NULL : ep_dispute(node);
        if (dispute) ep_leave(settings, node, dispute);
    }
}

// ---- What a session shows ----

static bool any_remain(const ep_graph *graph, size_t first, size_t end) {
    while (first < end && graph->nodes[first].is_left) first++;
    return first < end;
}

// Takes the failure of a probe of these nodes, and finds those that cause it by halving.
static OrtStatus *leave_culprits(ep_graph *graph, size_t first, size_t end, const ep_settings *settings,
                                 OrtStatus *failure) {
    if (ep_ort->GetErrorCode(failure) == ORT_FAIL) return failure; // the fault of no node
    if (end - first == 1) ep_leave(settings, &graph->nodes[first], ep_ort->GetErrorMessage(failure));
    ep_ort->ReleaseStatus(failure);
    size_t bounds[] = {first, first + (end - first) / 2, end};
    for (int half = 0; half < 2; half++) {
        if (!any_remain(graph, bounds[half], bounds[half + 1])) continue;
        ferrule_session *probe;
        failure = ep_open_probe(graph, bounds[half], bounds[half + 1], settings, &probe);
        ferrule_session_release(probe);
        if (failure) EP_TRY(leave_culprits(graph, bounds[half], bounds[half + 1], settings, failure));
    }
    return NULL;
}

// A node that this device refuses goes to `reference`. It is "" if `reference` is the first choice.
static const char *last_before_reference(const cJSON *report) {
    const char *last = "";
    const cJSON *device;
    cJSON_ArrayForEach(device, cJSON_GetObjectItemCaseSensitive(report, "backends")) {
        if (!strcmp(device->valuestring, "reference")) break;
        last = device->valuestring;
    }
    return last;
}

static OrtStatus *leave_refused(ep_graph *graph, const ep_settings *settings, ferrule_session *probe) {
    char *text;
    cJSON *report;
    EP_TRY(ep_status(ferrule_session_report(probe, &text)));
    EP_TRY(ep_parse_json(text, &report));
    const char *last = last_before_reference(report);
    const cJSON *refusal;
    cJSON_ArrayForEach(refusal, cJSON_GetObjectItemCaseSensitive(report, "refusals")) {
        // The names of the nodes that one expands to start with its own.
        size_t index = strtoul(text_of(refusal, "node"), NULL, 10);
        if (index >= graph->node_count || strcmp(text_of(refusal, "device"), last) != 0) continue;
        ep_leave(settings, &graph->nodes[index], text_of(refusal, "reason"));
    }
    cJSON_Delete(report);
    return NULL;
}

OrtStatus *ep_leave_unsupported(ep_graph *graph, const ep_settings *settings) {
    size_t end = graph->node_count;
    EP_TRY(ep_mark_supplied(graph, settings->host));
    screen(graph, settings);
    if (!any_remain(graph, 0, end)) return NULL;
    ferrule_session *probe;
    OrtStatus *status = ep_open_probe(graph, 0, end, settings, &probe);
    if (status) {
        EP_TRY(leave_culprits(graph, 0, end, settings, status));
        if (!any_remain(graph, 0, end)) return NULL;
        EP_TRY(ep_open_probe(graph, 0, end, settings, &probe));
    }
    status = leave_refused(graph, settings, probe);
    ferrule_session_release(probe);
    return status;
}
