// Segments that are too small to pay for their boundaries, and so go to a later device.
#include "base/numbers.h"
#include "partition/layout.h"
#include "partition/support.h"

#define DEFAULT_MIN_SEGMENT_SIZE 3
// A node is heavy, and pays for a segment alone, with this much arithmetic in all and for each element it writes.
#define HEAVY_FLOPS 1e6
#define HEAVY_FLOPS_PER_ELEMENT 16

static bool is_heavy(const fr_node *node) {
    const fr_edge *output = fr_node_output(node, 0);
    double elements = 1;
    for (int axis = 0; output && axis < output->shape.rank; axis++)
        elements *= (double)fr_max(output->shape.dims[axis], 1);
    return node->flops >= HEAVY_FLOPS && node->flops >= HEAVY_FLOPS_PER_ELEMENT * elements;
}

typedef struct group_size {
    int64_t nodes, crossings;
    bool must_stay;
} group_size;

// Counts, for the groups on both sides, each value that passes between this device and another.
static void count_crossings(const fr_layout *layout, const fr_edge *edge, int device, group_size *sizes) {
    const fr_node_layout *writer = fr_layout_of(layout, edge->producer);
    int last_group = -1;
    for (int use = 0; writer->home < FR_MAX_DEVICES && use < edge->use_count; use++) {
        const fr_node_layout *reader = fr_layout_of(layout, edge->uses[use]);
        if (reader->home >= FR_MAX_DEVICES || reader->home == writer->home) continue;
        int group = writer->home == device ? writer->group : reader->group;
        if (group != last_group) sizes[group].crossings++;
        last_group = group;
    }
}

static bool is_too_small(const fr_settings *settings, const group_size *size) {
    if (size->must_stay) return false;
    if (settings->min_segment_size) return size->nodes < settings->min_segment_size;
    return size->crossings > 0 && (size->nodes < DEFAULT_MIN_SEGMENT_SIZE || size->nodes <= size->crossings);
}

fr_status fr_layout_give_back(fr_layout *layout, int device, bool *changed) {
    const fr_settings *settings = layout->shared->settings;
    const ferrule_device *target = layout->shared->devices[device];
    const fr_graph *graph = layout->graph;
    *changed = false;
    if (fr_device_is_reference(target)) return NULL;
    // By default a backend with quick plans keeps even the smallest segment, because that is faster than `reference`.
    if (!settings->min_segment_size && (settings->require_full || fr_device_has(target, FERRULE_BACKEND_QUICK_PLANS))) {
        return NULL;
    }
    group_size *sizes = fr_arena_alloc(&layout->arena, layout->groups.count, sizeof *sizes);
    FR_NEED(sizes);
    for (size_t i = 0; i < graph->edges.count; i++) {
        if (graph->edges.items[i]->producer) count_crossings(layout, graph->edges.items[i], device, sizes);
    }
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        const fr_node_layout *state = &layout->nodes[index];
        if (state->home != device) continue;
        group_size *size = &sizes[state->group];
        size->nodes++;
        // A composite operator stands for many nodes, which only `reference` could take over.
        size->must_stay = size->must_stay || state->pin != FR_HOME_NONE || is_heavy(node) ||
                          (fr_node_is_composite(node) && !settings->min_segment_size) || fr_node_is_control(node) ||
                          fr_layout_first_taker(layout, node, device + 1) == FR_HOME_NONE;
    }
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node_layout *state = &layout->nodes[index];
        if (state->home != device || !is_too_small(settings, &sizes[state->group])) continue;
        state->first_allowed = (uint8_t)(device + 1);
        *changed = true;
    }
    return NULL;
}
