// Turns groups of nodes into parts: their boundaries, their own graphs, and the devices that can run them.
#include <stdlib.h>

#include "partition/layout.h"
#include "partition/subgraph.h"

// Parts are made from the last to the first, so each knows what the later ones read.
typedef struct builder {
    fr_layout *layout;
    fr_partition *partition;
    int stamp;                // numbers the part that is being made, so that the arrays below need no clearing
    int *node_in;             // by node id, the stamp of the last part that had it
    int *edge_in, *edge_seen; // by edge id: the stamps of the last part whose own nodes use it, and that obtained it
    bool *hosted;             // by node id: it floats, but the segment that makes its input computes it for later ones
    bool *crosses;            // by edge id: a later part reads it
    fr_edge **copies;
} builder;

static int by_edge_id(const void *a, const void *b) {
    size_t x = (*(fr_edge *const *)a)->id, y = (*(fr_edge *const *)b)->id;
    return (x > y) - (x < y);
}

static void stamp_edges(builder *work, fr_edge *const *edges, int count) {
    for (int i = 0; i < count; i++) {
        if (edges[i]) work->edge_in[edges[i]->id] = work->stamp;
    }
}

// The part that should compute a Shape or Size for this one, so that a large tensor need not be kept for it.
static fr_part *find_host(builder *work, const fr_node *node) {
    const fr_edge *input = fr_node_input(node, 0);
    if (!node->op || !(fr_node_is(node, OP_Shape) || fr_node_is(node, OP_Size)) || !input->producer) return NULL;
    const fr_node_layout *source = fr_layout_of(work->layout, input->producer);
    if (work->edge_in[input->id] == work->stamp || source->home >= FR_MAX_DEVICES) return NULL;
    if (fr_layout_is_sizing(work->layout, input->producer)) return NULL;
    return fr_layout_supports(work->layout, node, source->home) ? &work->partition->parts.items[source->group] : NULL;
}

// Has the part read the edge from outside, or repeat the node that makes it.
static fr_status obtain(builder *work, fr_part *part, fr_edge *edge) {
    fr_arena *arena = &work->partition->arena;
    if (!edge || edge->weight || work->edge_seen[edge->id] == work->stamp) return NULL;
    work->edge_seen[edge->id] = work->stamp;
    fr_node *producer = edge->producer;
    if (producer && work->node_in[producer->id] == work->stamp) return NULL;
    if (producer && fr_layout_floats(work->layout, producer)) {
        fr_part *host = find_host(work, producer);
        if (!host) {
            work->node_in[producer->id] = work->stamp;
            FR_NEED(FR_PUSH(arena, part->nodes, producer));
            return NULL;
        }
        if (!work->hosted[producer->id]) FR_NEED(FR_PUSH(arena, host->nodes, producer));
        work->hosted[producer->id] = true;
    }
    work->crosses[edge->id] = true;
    FR_NEED(FR_PUSH(arena, part->inputs, edge));
    return NULL;
}

static fr_status find_boundary(builder *work, fr_part *part) {
    for (size_t index = 0; index < part->nodes.count; index++) {
        const fr_node *node = part->nodes.items[index];
        work->node_in[node->id] = work->stamp;
        stamp_edges(work, node->inputs, node->input_count);
        stamp_edges(work, node->outputs, node->output_count);
        for (int i = 0; i < node->output_count; i++) {
            fr_edge *output = node->outputs[i];
            if (!output || !(output->is_output || work->crosses[output->id])) continue;
            FR_NEED(FR_PUSH(&work->partition->arena, part->outputs, output));
        }
    }
    // The list grows as shape arithmetic is added.
    for (size_t index = 0; index < part->nodes.count; index++) {
        const fr_node *node = part->nodes.items[index];
        for (int i = 0; i < node->input_count; i++) FR_TRY(obtain(work, part, node->inputs[i]));
    }
    qsort(part->nodes.items, part->nodes.count, sizeof(fr_node *), fr_compare_node_ids);
    if (part->inputs.count) qsort(part->inputs.items, part->inputs.count, sizeof(fr_edge *), by_edge_id);
    return NULL;
}

static bool takes_all(fr_layout *layout, const fr_part *part, fr_demands demands, int index) {
    const ferrule_device *device = layout->shared->devices[index];
    if (fr_device_has(device, FERRULE_BACKEND_QUICK_PLANS)) return fr_demands_allow_quick_plans(demands, device);
    if (!fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE) && !demands.specialisable) return false;
    for (size_t i = 0; i < part->nodes.count; i++) {
        if (!fr_layout_supports(layout, part->nodes.items[i], index)) return false;
    }
    return true;
}

static bool is_pinned(const fr_layout *layout, const fr_part *part) {
    for (size_t i = 0; i < part->nodes.count; i++) {
        if (fr_layout_of(layout, part->nodes.items[i])->pin != FR_HOME_NONE) return true;
    }
    return false;
}

static void choose_devices(fr_layout *layout, fr_part *part, int home, fr_demands demands) {
    const fr_partitioner *shared = layout->shared;
    fr_segment *segment = &part->segment;
    segment->candidates[segment->candidate_count++] = shared->devices[home];
    if (shared->settings->require_full) return;
    if (fr_partitioner_has_stand_in(shared, home) && fr_demands_allow_quick_plans(demands, shared->set->stand_in)) {
        segment->stand_in = shared->set->stand_in;
    }
    if (is_pinned(layout, part)) return;
    // The fallback is not in the order of preference, and comes just before the last there, which is `reference`.
    int next = shared->devices[home] == shared->set->fallback ? shared->preferred_count - 1 : home + 1;
    for (int later = next; later < shared->preferred_count && segment->candidate_count < FR_MAX_CANDIDATES; later++) {
        if (takes_all(layout, part, demands, later))
            segment->candidates[segment->candidate_count++] = shared->devices[later];
    }
    segment->is_reference_work = shared->devices[home] == shared->set->fallback && segment->candidate_count == 2 &&
                                 fr_device_is_reference(segment->candidates[1]);
}

static bool is_ever_specialised(const fr_segment *segment) {
    for (int i = 0; i < segment->candidate_count; i++) {
        if (!fr_device_has(segment->candidates[i], FERRULE_BACKEND_ANY_SHAPE)) return true;
    }
    return segment->stand_in;
}

static fr_status make_segment(builder *work, fr_part *part, int home) {
    fr_layout *layout = work->layout;
    FR_TRY(find_boundary(work, part));
    FR_TRY(fr_subgraph_extract(layout->graph, &part->nodes, &part->inputs, &part->outputs, work->copies,
                               &part->segment.graph));
    size_t count = part->inputs.count;
    bool *derived = fr_arena_alloc(&layout->arena, count, sizeof *derived);
    bool *keyed = fr_arena_alloc(&work->partition->arena, count, sizeof *keyed);
    FR_NEED(derived && keyed);
    for (size_t i = 0; i < count; i++) derived[i] = layout->derived[part->inputs.items[i]->id];
    fr_demands demands;
    FR_TRY(fr_subgraph_demands(part->segment.graph, derived, keyed, &demands));
    choose_devices(layout, part, home, demands);
    if (!is_ever_specialised(&part->segment)) {
        for (size_t i = 0; i < count; i++) keyed[i] = false;
    }
    part->segment.keyed_inputs = keyed;
    return NULL;
}

static void make_control(builder *work, fr_part *part) {
    const fr_node *node = part->control = part->nodes.items[0];
    part->inputs = (fr_edge_list){node->inputs, (size_t)node->input_count};
    part->outputs = (fr_edge_list){node->outputs, (size_t)node->output_count};
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) work->crosses[node->inputs[i]->id] = true;
    }
}

fr_status fr_layout_make_parts(fr_layout *layout, fr_partition *partition) {
    fr_arena *arena = &layout->arena;
    size_t node_count = layout->graph->nodes.count, edge_count = layout->graph->edges.count;
    builder work = {.layout = layout,
                    .partition = partition,
                    .node_in = fr_arena_alloc(arena, node_count, sizeof(int)),
                    .edge_in = fr_arena_alloc(arena, edge_count, sizeof(int)),
                    .edge_seen = fr_arena_alloc(arena, edge_count, sizeof(int)),
                    .hosted = fr_arena_alloc(arena, node_count, sizeof(bool)),
                    .crosses = fr_arena_alloc(arena, edge_count, sizeof(bool)),
                    .copies = fr_arena_alloc(arena, edge_count, sizeof(fr_edge *))};
    FR_NEED(work.node_in && work.edge_in && work.edge_seen && work.hosted && work.crosses && work.copies);
    fr_part *parts = fr_arena_alloc(&partition->arena, layout->groups.count, sizeof *parts);
    FR_NEED(parts);
    partition->parts.items = parts;
    partition->parts.count = partition->parts.capacity = layout->groups.count;
    for (size_t index = 0; index < node_count; index++) {
        int group = layout->nodes[index].group;
        if (group >= 0) FR_NEED(FR_PUSH(&partition->arena, parts[group].nodes, layout->graph->nodes.items[index]));
    }
    for (size_t index = layout->groups.count; index-- > 0;) {
        int home = layout->groups.items[index].home;
        work.stamp++;
        if (home == FR_HOME_RUNTIME) {
            make_control(&work, &parts[index]);
        } else {
            FR_TRY(make_segment(&work, &parts[index], home));
        }
    }
    return NULL;
}
