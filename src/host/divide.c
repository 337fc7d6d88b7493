// Deciding which of a host's nodes Ferrule takes. The nodes are grouped, and each of Ferrule's groups is partitioned
// as its session would be, but nothing is compiled and no large weight is read. That may leave more nodes to the host,
// which changes the groups, so it is repeated until every group passes.
#include "backend/prepared.h"
#include "host/host.h"
#include "ops/op.h"
#include "partition/partition.h"
#include "session/options.h"
#include "session/runtime.h"

typedef struct divider {
    ferrule_host_graph *graph;
    ferrule_runtime *runtime;
    fr_settings settings;
    fr_prepared *prepared;
    fr_device_set devices;
    size_t left_count; // of the nodes that have a reason
} divider;

// Leaves the node to the host. Its first reason stands.
static fr_status leave(divider *work, fr_host_node *node, const char *reason) {
    if (node->found.reason) return NULL;
    FR_NEED(node->found.reason = fr_arena_format(&work->graph->reason_arena, "%s", reason));
    work->left_count++;
    return NULL;
}

// ---- What the description shows ----

static fr_status leave_kept(divider *work) {
    for (size_t i = 0; i < work->graph->nodes.count; i++) {
        fr_host_node *node = fr_host_node_of(work->graph->nodes.items[i]);
        node->found = (struct fr_host_findings){0};
        if (node->kept_reason) FR_TRY(leave(work, node, node->kept_reason));
        if (!node->operator_count) FR_TRY(leave(work, node, "it has no translation to ONNX"));
    }
    return NULL;
}

// A session would drop a node that no output depends on, and a group of such nodes would have no output. A node that
// the host keeps may be there for its effect, so it counts as an output.
static fr_status leave_unneeded(divider *work) {
    const fr_node_list *nodes = &work->graph->skeleton->nodes;
    for (size_t index = nodes->count; index-- > 0;) {
        const fr_node *node = nodes->items[index];
        struct fr_host_findings *found = &fr_host_node_of(node)->found;
        found->is_needed |= found->reason != NULL;
        for (int i = 0; i < node->output_count; i++)
            found->is_needed |= fr_host_value_of(node->outputs[i])->is_output && fr_host_carries_data(node->outputs[i]);
        if (!found->is_needed) FR_TRY(leave(work, fr_host_node_of(node), "no output depends on it"));
        for (int i = 0; found->is_needed && i < node->input_count; i++) {
            const fr_edge *input = node->inputs[i];
            if (input->producer && fr_host_carries_data(input))
                fr_host_node_of(input->producer)->found.is_needed = true;
        }
    }
    return NULL;
}

// ---- What a group's partition shows ----

// A node that this device refuses goes to `reference`. It is NULL if `reference` is the user's first choice.
static const ferrule_device *last_before_reference(const fr_device_set *devices) {
    size_t place = 0;
    while (devices->order.items[place] != devices->reference) place++;
    return place ? devices->order.items[place - 1] : NULL;
}

// The host's kernels are faster than those of `reference`. `owner` is the source of a body, or NULL at the top.
static fr_status leave_refused(divider *work, const fr_partition *partition, fr_host_node *owner) {
    const ferrule_device *last = last_before_reference(&work->devices);
    for (size_t i = 0; i < partition->refusals.count; i++) {
        const fr_refusal *refusal = &partition->refusals.items[i];
        fr_host_node *source = owner ? owner : fr_host_source_of(work->graph, refusal->node);
        if (!source || refusal->device != last) continue;
        const char *reason = fr_arena_format(&work->graph->reason_arena, "%s refuses its %s: %s", last->name,
                                             refusal->node->op_type, refusal->reason);
        FR_NEED(reason);
        FR_TRY(leave(work, source, reason));
    }
    for (size_t index = 0; index < partition->parts.count; index++) {
        const fr_part *part = &partition->parts.items[index];
        for (int i = 0; i < FR_MAX_BODIES && part->bodies[i]; i++)
            FR_TRY(leave_refused(work, part->bodies[i], owner ? owner : fr_host_source_of(work->graph, part->control)));
    }
    return NULL;
}

static void note_operators(const divider *work, const fr_graph *outline) {
    for (size_t i = 0; i < outline->nodes.count; i++) {
        const fr_op *op = fr_op_of(outline->nodes.items[i]->opcode);
        fr_host_node *source = fr_host_source_of(work->graph, outline->nodes.items[i]);
        if (!source) continue;
        source->found.is_unknown |= !op;
        source->found.is_heavy |= op && (op->flags & FR_OP_HEAVY);
    }
}

// Fails as opening a session on these nodes would.
static fr_status check(divider *work, fr_host_selection selection) {
    fr_model *outline;
    fr_partition *partition;
    FR_TRY(fr_host_load_outline(work->graph, selection, &outline));
    note_operators(work, outline->graph);
    fr_status status = fr_partition_create(outline->graph, &work->devices, NULL, "", &partition);
    // Part of a group lacks the constants and shapes that the rest computes, so its refusals prove nothing.
    if (!status && selection.is_group) status = leave_refused(work, partition, NULL);
    fr_partition_free(partition);
    fr_model_free(outline);
    return status;
}

static bool is_fault_of_nodes(const ferrule_status *status) {
    ferrule_code code = ferrule_status_code(status);
    return code == FERRULE_INVALID_ARGUMENT || code == FERRULE_INVALID_MODEL || code == FERRULE_UNSUPPORTED ||
           code == FERRULE_LIMIT_EXCEEDED;
}

static fr_status leave_all(divider *work, fr_node_list nodes, const char *reason) {
    for (size_t i = 0; i < nodes.count; i++) {
        fr_host_node *node = fr_host_node_of(nodes.items[i]);
        bool is_unknown = nodes.count == 1 && node->found.is_unknown;
        FR_TRY(leave(work, node, is_unknown ? "Ferrule does not know the operator" : reason));
    }
    return NULL;
}

// Finds the nodes that keep a session from opening, by bisection. If neither half fails alone, both are left.
static fr_status leave_unsupported(divider *work, fr_node_list nodes, bool is_group) {
    fr_status failure = check(work, (fr_host_selection){nodes, is_group}), status = NULL;
    if (!is_fault_of_nodes(failure)) return failure;
    size_t half = nodes.count / 2, left_before = work->left_count;
    if (half) {
        status = leave_unsupported(work, (fr_node_list){nodes.items, half}, false);
        if (!status) status = leave_unsupported(work, (fr_node_list){nodes.items + half, nodes.count - half}, false);
    }
    if (!status && work->left_count == left_before) status = leave_all(work, nodes, ferrule_status_message(failure));
    ferrule_status_free(failure);
    return status;
}

// A group must save more time than it takes to enter and leave it.
static fr_status leave_if_small(divider *work, fr_node_list nodes, size_t min_size) {
    size_t size = 0;
    for (size_t i = 0; i < nodes.count; i++) {
        if (nodes.count == work->graph->nodes.count || fr_host_node_of(nodes.items[i])->found.is_heavy) return NULL;
        size += !fr_host_repeats(nodes.items[i]);
    }
    for (size_t i = 0; size < min_size && i < nodes.count; i++) {
        if (fr_host_repeats(nodes.items[i])) continue;
        FR_TRY(leave(work, fr_host_node_of(nodes.items[i]),
                     "its group would be too small to pay for itself (min_segment_size)"));
    }
    return NULL;
}

// ---- Rounds ----

// Sizes are judged only once every group is supported, since only then are the groups final.
static fr_status run_round(divider *work, size_t min_group_size) {
    ferrule_host_graph *graph = work->graph;
    size_t left_before = work->left_count;
    FR_TRY(fr_host_make_groups(graph));
    for (size_t i = 0; i < graph->groups.count; i++) {
        const fr_host_group *group = &graph->groups.items[i];
        if (group->public.is_supported) FR_TRY(leave_unsupported(work, group->nodes, true));
    }
    if (work->left_count > left_before) return NULL;
    for (size_t i = 0; i < graph->groups.count; i++) {
        const fr_host_group *group = &graph->groups.items[i];
        if (group->public.is_supported) FR_TRY(leave_if_small(work, group->nodes, min_group_size));
    }
    return NULL;
}

static fr_status divide(divider *work, size_t min_group_size) {
    if (min_group_size && work->settings.min_segment_size) min_group_size = (size_t)work->settings.min_segment_size;
    // What fails with no nodes at all is the fault of the options or the opsets, and must not become a node's reason.
    FR_TRY(check(work, (fr_host_selection){0}));
    FR_TRY(fr_graph_sort(work->graph->skeleton));
    FR_TRY(leave_kept(work));
    FR_TRY(leave_unneeded(work));
    size_t left_before;
    do {
        left_before = work->left_count;
        FR_TRY(run_round(work, min_group_size));
    } while (work->left_count > left_before);
    return NULL;
}

static fr_status open_devices(divider *work, ferrule_runtime *runtime) {
    FR_HOST_REQUIRE(!work->settings.placement.count,
                    "option placement names the nodes of one session, so it does not apply to a host's graph");
    FR_TRY(fr_runtime_acquire(runtime, &work->runtime));
    FR_TRY(fr_prepared_create(&work->prepared));
    FR_TRY(fr_runtime_open_devices(work->runtime, &work->settings, work->prepared, work->graph->opset, &work->devices));
    work->devices.fallback_tried = true; // the host is the fallback
    return NULL;
}

ferrule_status *ferrule_host_partition(ferrule_host_graph *graph, ferrule_runtime *runtime,
                                       const ferrule_options *options, size_t min_group_size) {
    FR_HOST_REQUIRE(graph, "a graph is needed");
    graph->groups.count = 0;
    fr_arena_reset(&graph->reason_arena);
    divider work = {graph};
    FR_TRY(fr_settings_resolve(options, NULL, &work.settings));
    fr_status status = open_devices(&work, runtime);
    if (!status) status = divide(&work, min_group_size);
    if (status) graph->groups.count = 0;
    fr_device_set_close(&work.devices);
    if (work.prepared) fr_prepared_free(work.prepared);
    fr_settings_free(&work.settings);
    ferrule_runtime_release(work.runtime);
    return status;
}

const char *ferrule_host_reason(const ferrule_host_graph *graph, size_t node) {
    bool is_partitioned = graph && graph->groups.count && node < graph->nodes.count;
    return is_partitioned ? fr_host_node_of(graph->nodes.items[node])->found.reason : NULL;
}
