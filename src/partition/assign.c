// Which device gets each node, and why the ones before it did not.
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "backend/converter.h"
#include "backend/prelude.h"
#include "ops/nn/inner_attention.h"
#include "partition/feature_maps.h"
#include "partition/layout.h"
#include "partition/subgraph.h"
#include "partition/support.h"
#include "passes/passes.h"

// Shape arithmetic of more nodes than this is computed once and passed on, which keeps the repetition linear.
#define MOST_REPEATED_NODES 64
// Plain loops take about a tenth of a millisecond over this much arithmetic, which pays for a call to the fallback.
#define SLOW_PLAIN_FLOPS 1e5

fr_status fr_partitioner_add_device(fr_partitioner *partitioner, const ferrule_device *device, int *index) {
    for (*index = 0; *index < partitioner->device_count; ++*index) {
        if (partitioner->devices[*index] == device) return NULL;
    }
    if (*index == FR_MAX_DEVICES) {
        return fr_error(FERRULE_LIMIT_EXCEEDED, "a session can use at most %d devices", FR_MAX_DEVICES);
    }
    partitioner->devices[partitioner->device_count++] = device;
    return NULL;
}

bool fr_partitioner_has_stand_in(const fr_partitioner *partitioner, int device) {
    const fr_device_set *set = partitioner->set;
    if (!set->stand_in || set->settings->require_full) return false;
    for (int earlier = 0; device < partitioner->preferred_count && earlier < device; earlier++) {
        if (partitioner->devices[earlier] == set->stand_in) return false;
    }
    return partitioner->devices[device] != set->reference && partitioner->devices[device] != set->fallback;
}

// ---- The options that name nodes ----

// The first placement whose glob matches the name, or its start up to a '/'. The nodes of an expansion are named
// NODE/OP_N, so a glob for a composite node also matches them.
static const fr_placement *find_placement(const fr_device_set *set, const char *name) {
    for (size_t i = 0; i < set->placements.count; i++) {
        const char *glob = set->placements.items[i].glob;
        if (!strcmp(glob, name) || !fnmatch(glob, name, FNM_LEADING_DIR)) return &set->placements.items[i];
    }
    return NULL;
}

static bool is_excluded(const fr_partitioner *partitioner, const fr_node *node) {
    if (fr_device_is_reference(partitioner->devices[0])) return false;
    const fr_name_list *names = &partitioner->settings->exclude_ops;
    for (size_t i = 0; i < names->count; i++) {
        if (fr_node_has_op_name(node, names->items[i])) return true;
    }
    if (!partitioner->excluded_composites.count) return false;
    for (const char *slash = strchr(node->name, '/'); slash; slash = strchr(slash + 1, '/')) {
        fr_key parent = fr_key_bytes((fr_key){0}, node->name, (size_t)(slash - node->name));
        if (fr_map_get(&partitioner->excluded_composites, parent)) return true;
    }
    return false;
}

// GroupQueryAttention expands to much integer arithmetic on the caller's lengths. A vendor's runtime takes only part of
// that, which would cut each layer into many segments. So the next device gets the node, if it takes it whole.
static bool is_better_whole_on_second(const fr_partitioner *partitioner, const fr_node *node) {
    if (!fr_node_is(node, OP_INNER_Attention) || !fr_node_input(node, FR_ATTENTION_TOTAL)) return false;
    if (partitioner->preferred_count < 2 || partitioner->settings->require_full) return false;
    const ferrule_device *first = partitioner->devices[0];
    return fr_device_has(first, FERRULE_BACKEND_ANY_SHAPE) && !fr_device_is_reference(first) &&
           fr_device_keeps(first, node) == FR_EXPAND;
}

fr_keeping fr_partitioner_keeps(const fr_node *node, void *context) {
    fr_partitioner *partitioner = context;
    const fr_placement *placement = find_placement(partitioner->set, node->name);
    if (placement) return fr_device_keeps(placement->device, node);
    bool excluded = is_excluded(partitioner, node);
    fr_key name = fr_key_bytes((fr_key){0}, node->name, strlen(node->name));
    if (excluded && !fr_map_put(&partitioner->excluded_composites, name, partitioner)) {
        partitioner->keep_failure = fr_out_of_memory();
    }
    // Only the most preferred device is asked, because it might take the expansion of a node that a later one would
    // keep.
    int device = excluded || is_better_whole_on_second(partitioner, node) ? 1 : 0;
    return device < partitioner->preferred_count ? fr_device_keeps(partitioner->devices[device], node) : FR_EXPAND;
}

static fr_status limit_repetition(fr_layout *layout) {
    const fr_node_list *nodes = &layout->graph->nodes;
    int *sizes = fr_arena_alloc(&layout->arena, nodes->count, sizeof *sizes);
    FR_NEED(sizes);
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_node *node = nodes->items[index];
        if (!layout->nodes[index].may_float) continue;
        int64_t size = 1;
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] && node->inputs[i]->producer) size += sizes[node->inputs[i]->producer->id];
        }
        layout->nodes[index].may_float = size <= MOST_REPEATED_NODES;
        if (layout->nodes[index].may_float) sizes[index] = (int)size;
    }
    return NULL;
}

// A glob pins shape arithmetic only if it matches nothing else. Otherwise that still floats to wherever it is read.
static fr_status pin_nodes(fr_layout *layout) {
    fr_partitioner *shared = layout->shared;
    const fr_node_list *nodes = &layout->graph->nodes;
    bool *has_real_work = fr_arena_alloc(&layout->arena, shared->set->placements.count, sizeof *has_real_work);
    FR_NEED(has_real_work);
    for (int derived = 0; derived <= 1; derived++) {
        for (size_t index = 0; index < nodes->count; index++) {
            fr_node_layout *state = &layout->nodes[index];
            const fr_placement *placement =
                state->is_derived == derived ? find_placement(shared->set, nodes->items[index]->name) : NULL;
            if (!placement) continue;
            size_t glob = (size_t)(placement - shared->set->placements.items);
            shared->glob_matched[glob] = true;
            has_real_work[glob] |= !derived;
            if (derived && has_real_work[glob]) continue;
            int device;
            FR_TRY(fr_partitioner_add_device(shared, placement->device, &device));
            state->pin = (uint8_t)device;
            state->may_float = false;
        }
    }
    return NULL;
}

fr_status fr_layout_survey(fr_layout *layout, int inherited_pin) {
    const fr_graph *graph = layout->graph;
    FR_NEED(layout->derived = fr_arena_alloc(&layout->arena, graph->edges.count, sizeof *layout->derived));
    FR_NEED(layout->nodes = fr_arena_alloc(&layout->arena, graph->nodes.count, sizeof *layout->nodes));
    fr_mark_shape_derived(graph, layout->derived);
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        fr_node_layout *state = &layout->nodes[index];
        state->is_derived = fr_any_output_is(node, layout->derived);
        state->is_excluded = is_excluded(layout->shared, node);
        state->may_float = (state->is_derived || fr_restores_feature_map(node)) && !state->is_excluded;
        state->pin = (uint8_t)(state->is_derived ? FR_HOME_NONE : inherited_pin);
    }
    if (layout->shared->set->placements.count) FR_TRY(pin_nodes(layout));
    return limit_repetition(layout);
}

fr_status fr_layout_find_moving_slices(fr_layout *layout, size_t own_inputs) {
    const fr_graph *body = layout->graph;
    bool *moves = fr_arena_alloc(&layout->arena, body->edges.count, sizeof *moves);
    FR_NEED(moves);
    for (size_t i = 0; i < own_inputs && i < body->inputs.count; i++) moves[body->inputs.items[i]->id] = true;
    for (size_t index = 0; index < body->nodes.count; index++) {
        const fr_node *node = body->nodes.items[index];
        bool reads_moving = false;
        for (int i = 0; i < node->input_count; i++) reads_moving |= node->inputs[i] && moves[node->inputs[i]->id];
        for (int i = 0; i < node->output_count; i++) {
            if (node->outputs[i]) moves[node->outputs[i]->id] = reads_moving && !layout->nodes[index].is_derived;
        }
        const fr_edge *starts = fr_node_is(node, OP_Slice) ? fr_node_input(node, 1) : NULL;
        layout->nodes[index].is_moving_slice = starts && moves[starts->id];
    }
    return NULL;
}

// ---- Homes ----

bool fr_layout_supports(fr_layout *layout, const fr_node *node, int device) {
    fr_node_layout *state = fr_layout_of(layout, node);
    uint32_t bit = UINT32_C(1) << device;
    if (!(state->asked & bit) && fr_device_supports(layout->shared->devices[device], node, state->is_derived, NULL)) {
        state->supported |= bit;
    }
    state->asked |= bit;
    return state->supported & bit;
}

int fr_layout_first_taker(fr_layout *layout, const fr_node *node, int from) {
    for (int device = from; device < layout->shared->preferred_count; device++) {
        if (device == 0 && fr_layout_of(layout, node)->is_excluded) continue;
        if (fr_layout_supports(layout, node, device)) return device;
    }
    return FR_HOME_NONE;
}

// Whether plain loops could take long over the node. Sizes that are not known yet may be large.
static bool is_slow_in_plain_loops(const fr_node *node) {
    const unsigned light = FR_OP_ELEMENTWISE | FR_OP_RESHAPE | FR_OP_MOVES_DATA | FR_OP_SHAPE_ONLY | FR_OP_RANDOM;
    const fr_edge *first = fr_node_input(node, 0);
    if (!node->op || node->op->flags & light || !first || fr_node_unusual_edge(node)) return false;
    if (!node->op->flops && !fr_dtype_is_float(first->type.dtype)) return false;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !fr_shape_is_known(&node->inputs[i]->shape)) return true;
    }
    return node->flops >= SLOW_PLAIN_FLOPS;
}

// `reference` is the last resort for a slow node that the backends before it lack, so the fallback is asked first. It
// is not asked if an option took the node from them.
static bool prefers_fallback(const fr_layout *layout, const fr_node *node, int home) {
    const fr_node_layout *state = fr_layout_of(layout, node);
    if (home == FR_HOME_NONE) return true;
    return home > 0 && fr_device_is_reference(layout->shared->devices[home]) && !state->is_excluded &&
           !state->is_derived && !layout->shared->settings->min_segment_size && is_slow_in_plain_loops(node);
}

// On `cpu`, a moving slice would give its whole segment a new signature on each trip. `reference` copies it at any
// place with one engine, and the nodes after it then see only its shape.
static int home_of_moving_slice(fr_layout *layout, const fr_node *node, int home) {
    const fr_partitioner *shared = layout->shared;
    if (home == FR_HOME_NONE || shared->settings->require_full || !fr_device_takes_caches(shared->devices[home]))
        return home;
    int next = fr_layout_first_taker(layout, node, home + 1);
    return next != FR_HOME_NONE && fr_device_is_reference(shared->devices[next]) ? next : home;
}

// Only the first device may take a control-flow node whole, and only if neither `placement` nor `exclude_ops` is set,
// because those may name a node in its bodies.
static int control_home(fr_layout *layout, const fr_node *node) {
    const fr_partitioner *shared = layout->shared;
    if (shared->set->placements.count || shared->settings->exclude_ops.count) return FR_HOME_RUNTIME;
    return fr_layout_supports(layout, node, 0) ? 0 : FR_HOME_RUNTIME;
}

static fr_status find_home(fr_layout *layout, fr_node *node, int *home) {
    fr_partitioner *shared = layout->shared;
    const fr_node_layout *state = fr_layout_of(layout, node);
    if (fr_node_is_control(node)) {
        *home = control_home(layout, node);
        return NULL;
    }
    if (state->pin != FR_HOME_NONE) {
        *home = state->pin;
        char reason[FR_REASON_SIZE];
        if (fr_device_supports(shared->devices[*home], node, state->is_derived, reason)) return NULL;
        return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "`placement` puts it on %s, which refuses it: %s",
                                        shared->devices[*home]->name, reason),
                               node);
    }
    *home = fr_layout_first_taker(layout, node, state->first_allowed);
    if (state->is_moving_slice) *home = home_of_moving_slice(layout, node, *home);
    const ferrule_device *fallback = prefers_fallback(layout, node, *home) ? fr_device_set_fallback(shared->set) : NULL;
    if (fallback) {
        int device;
        FR_TRY(fr_partitioner_add_device(shared, fallback, &device));
        if (fr_layout_supports(layout, node, device)) *home = device;
    }
    if (*home != FR_HOME_NONE) return NULL;
    if (shared->settings->allow_unsupported) {
        const ferrule_device *none;
        FR_TRY(fr_device_set_none(shared->set, &none));
        return fr_partitioner_add_device(shared, none, home);
    }
    FR_NEED(FR_PUSH(&shared->arena, shared->unsupported, node));
    return NULL;
}

// A node floats if every reader is in a segment whose device can repeat it.
static bool can_float(fr_layout *layout, const fr_node *node) {
    fr_node_layout *state = fr_layout_of(layout, node);
    state->wanted_by = 0;
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output && output->is_output) return false;
        for (int use = 0; output && use < output->use_count; use++) {
            const fr_node_layout *reader = fr_layout_of(layout, output->uses[use]);
            if (reader->home == FR_HOME_RUNTIME || fr_layout_is_sizing(layout, output->uses[use])) return false;
            state->wanted_by |= reader->wanted_by;
        }
    }
    for (int device = 0; device < layout->shared->device_count; device++) {
        if ((state->wanted_by >> device & 1) && !fr_layout_supports(layout, node, device)) return false;
    }
    return true;
}

fr_status fr_layout_assign(fr_layout *layout) {
    for (size_t index = layout->graph->nodes.count; index-- > 0;) {
        fr_node *node = layout->graph->nodes.items[index];
        fr_node_layout *state = &layout->nodes[index];
        int home = FR_HOME_FLOATING;
        if (!state->may_float || !can_float(layout, node)) {
            FR_TRY(find_home(layout, node, &home));
            state->wanted_by = home < FR_MAX_DEVICES ? UINT32_C(1) << home : 0;
        }
        state->home = (uint8_t)home;
    }
    return NULL;
}

// ---- Reasons ----

static void write_reason(fr_layout *layout, const fr_node *node, int device, char reason[FR_REASON_SIZE]) {
    const fr_node_layout *state = fr_layout_of(layout, node);
    int64_t least = layout->shared->settings->min_segment_size;
    if (device == 0 && state->is_excluded) {
        snprintf(reason, FR_REASON_SIZE, "exclude_ops names it");
    } else if (!fr_device_supports(layout->shared->devices[device], node, state->is_derived, reason)) {
        return;
    } else if (fr_device_is_reference(layout->shared->devices[device])) {
        snprintf(reason, FR_REASON_SIZE, "its plain loops are the last resort for a heavy node");
    } else if (state->is_moving_slice && fr_device_takes_caches(layout->shared->devices[device])) {
        snprintf(reason, FR_REASON_SIZE, "its start moves, so each trip of the loop would need an engine");
    } else if (least) {
        snprintf(reason, FR_REASON_SIZE, "its segment would be smaller than min_segment_size (%lld)", (long long)least);
    } else {
        snprintf(reason, FR_REASON_SIZE, "its segment would be too small to pay for its boundaries (min_segment_size)");
    }
}

fr_status fr_layout_explain(fr_layout *layout, fr_partition *partition) {
    fr_partitioner *shared = layout->shared;
    for (size_t index = 0; index < layout->graph->nodes.count; index++) {
        const fr_node_layout *state = &layout->nodes[index];
        if (state->home >= FR_MAX_DEVICES || state->pin != FR_HOME_NONE) continue;
        for (int device = 0; device < state->home && device < shared->preferred_count; device++) {
            char reason[FR_REASON_SIZE];
            fr_refusal refusal = {layout->graph->nodes.items[index], shared->devices[device]};
            write_reason(layout, refusal.node, device, reason);
            FR_NEED(refusal.reason = fr_arena_string(&partition->arena, reason, strlen(reason)));
            FR_NEED(FR_PUSH(&partition->arena, partition->refusals, refusal));
            if (device == 0 && shared->settings->require_full)
                FR_NEED(FR_PUSH(&shared->arena, shared->shortfall, refusal));
        }
    }
    return NULL;
}
