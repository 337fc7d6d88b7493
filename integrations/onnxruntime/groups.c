// Grouping the nodes that Ferrule takes. Each node has a stage, which never falls along an edge and rises wherever a
// value passes from Ferrule to the host. So no path leaves a stage's nodes and comes back, and each is one group.
#include <stdlib.h>

#include "claim.h"

#define DEFAULT_MIN_GROUP_SIZE 3

typedef struct member {
    ep_node *node;
    size_t stage;
    size_t latest_stage; // that its readers allow
    bool is_constant;    // it follows from weights alone
    bool is_needed;      // for an output
} member;

static member *producer_of(const ep_graph *graph, member *members, const ep_value *value) {
    return value && value->producer ? &members[value->producer - graph->nodes] : NULL;
}

static size_t rise(const member *from, const member *to) {
    return !from->node->is_left && to->node->is_left;
}

// The host cannot run a group that has no output.
static void leave_unused(ep_graph *graph, member *members) {
    for (size_t index = graph->node_count; index-- > 0;) {
        member *one = &members[index];
        const ep_values *inputs = &one->node->inputs, *outputs = &one->node->outputs;
        for (size_t i = 0; i < outputs->count; i++) one->is_needed |= outputs->items[i] && outputs->items[i]->is_output;
        one->node->is_left |= !one->is_needed;
        for (size_t i = 0; one->is_needed && i < inputs->count; i++) {
            member *producer = producer_of(graph, members, inputs->items[i]);
            if (producer) producer->is_needed = true;
        }
    }
}

static void set_earliest_stages(const ep_graph *graph, member *members) {
    for (member *one = members; one < members + graph->node_count; one++) {
        one->is_constant = !one->node->is_left;
        for (size_t i = 0; i < one->node->inputs.count; i++) {
            const ep_value *input = one->node->inputs.items[i];
            const member *producer = producer_of(graph, members, input);
            if (input) one->is_constant &= producer ? producer->is_constant : input->is_constant;
            size_t earliest = producer ? producer->stage + rise(producer, one) : 0;
            if (earliest > one->stage) one->stage = earliest;
        }
    }
}

// What derives a weight, such as a DequantizeLinear, joins its reader, to which the weight is then a constant.
static void delay_constants(const ep_graph *graph, member *members) {
    for (size_t index = graph->node_count; index-- > 0;) {
        member *one = &members[index];
        if (one->is_constant && one->latest_stage != SIZE_MAX) one->stage = one->latest_stage;
        for (size_t i = 0; i < one->node->inputs.count; i++) {
            member *producer = producer_of(graph, members, one->node->inputs.items[i]);
            size_t latest = producer ? one->stage - rise(producer, one) : 0;
            if (producer && latest < producer->latest_stage) producer->latest_stage = latest;
        }
    }
}

static int compare_stages(const void *a, const void *b) {
    const member *x = a, *y = b;
    if (x->stage != y->stage) return x->stage < y->stage ? -1 : 1;
    return (x->node > y->node) - (x->node < y->node);
}

static bool is_heavy(const ep_node *node) {
    static const char *const families[] = {"Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN"};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        if (strstr(node->op, families[i])) return true;
    }
    return false;
}

// Whether the group is worth the crossings at its borders.
static bool pays(const ep_graph *graph, const ep_settings *settings, const member *group, size_t count) {
    if (count == graph->node_count) return true;
    for (size_t i = 0; i < count; i++) {
        if (is_heavy(group[i].node)) return true;
    }
    return count >= (settings->min_group_size ? settings->min_group_size : DEFAULT_MIN_GROUP_SIZE);
}

static OrtStatus *claim_group(ep_graph *graph, const ep_settings *settings, const member *group, size_t count,
                              OrtEpGraphSupportInfo *claims) {
    if (!pays(graph, settings, group, count)) {
        for (size_t i = 0; i < count; i++) {
            ep_leave(settings, group[i].node, "its group would be too small to pay for itself (min_segment_size)");
        }
        return NULL;
    }
    const OrtNode **nodes = ep_alloc(&graph->pool, count, sizeof *nodes);
    EP_NEED(nodes);
    for (size_t i = 0; i < count; i++) nodes[i] = group[i].node->host;
    OrtNodeFusionOptions fusion = {.ort_version_supported = EP_API_VERSION, .drop_constant_initializers = true};
    ep_log(settings->logger, "Ferrule takes %zu of %zu nodes as a group, from '%s' to '%s'", count, graph->node_count,
           group[0].node->name, group[count - 1].node->name);
    return ep_ort->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, nodes, count, &fusion);
}

OrtStatus *ep_claim_groups(ep_graph *graph, const ep_settings *settings, OrtEpGraphSupportInfo *claims) {
    member *members = ep_alloc(&graph->pool, graph->node_count, sizeof *members);
    EP_NEED(members);
    for (size_t i = 0; i < graph->node_count; i++) members[i] = (member){&graph->nodes[i], .latest_stage = SIZE_MAX};
    leave_unused(graph, members);
    set_earliest_stages(graph, members);
    delay_constants(graph, members);

    size_t count = 0;
    for (size_t i = 0; i < graph->node_count; i++) {
        if (!members[i].node->is_left) members[count++] = members[i];
    }
    qsort(members, count, sizeof *members, compare_stages);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && members[end].stage == members[first].stage) end++;
        EP_TRY(claim_group(graph, settings, members + first, end - first, claims));
    }
    return NULL;
}
