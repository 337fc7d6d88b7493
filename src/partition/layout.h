// The partitioner's working state, which its steps share: assign.c gives nodes devices, group.c gathers them into
// groups that form no cycle, and parts.c turns groups into segments.
//
// A node's *home* is the device that it is assigned to. A node is *derived* if it depends only on constants and shapes,
// as shape arithmetic does. Such a node may *float*: it then has no home, and is duplicated into each segment that
// reads it. A node is *pinned* if the option `placement` names it.
#ifndef FR_PARTITION_LAYOUT_H
#define FR_PARTITION_LAYOUT_H

#include "backend/sizing.h"
#include "base/map.h"
#include "partition/partition.h"
#include "passes/passes.h"

// A node's home is an index into the partitioner's devices, or one of these.
enum {
    FR_MAX_DEVICES = 32,
    FR_HOME_RUNTIME = FR_MAX_DEVICES, // control flow
    FR_HOME_FLOATING,                 // repeated in each segment that needs it
    FR_HOME_NONE,
};

// The two homes of a host's graph, in place of devices.
enum { FR_HOME_HOST, FR_HOME_FERRULE };

// What a model's graph and all its bodies share.
typedef struct fr_partitioner {
    fr_arena arena;
    fr_device_set *set;
    const fr_settings *settings;
    const char *prefix;
    size_t segment_count;

    // Those in the order of preference, then those that only `placement` names, and the fallback.
    const ferrule_device *devices[FR_MAX_DEVICES];
    int preferred_count, device_count;

    bool *glob_matched;            // for each placement
    fr_map excluded_composites;    // by name, so that what they expand to is excluded too
    fr_node_list unsupported;      // by any device
    FR_LIST(fr_refusal) shortfall; // what the first device refused, under `require_full`
    fr_status keep_failure;
} fr_partitioner;

typedef struct fr_node_layout {
    uint32_t asked, supported; // a bit for each device: it has been asked about the node, and it takes the node
    uint32_t wanted_by;        // the devices whose segments read its outputs, or would repeat it
    uint8_t home;
    uint8_t pin;           // where `placement` puts it, or FR_HOME_NONE
    uint8_t first_allowed; // the devices before this one gave it back, because its segment was too small
    bool is_derived, may_float, is_excluded;
    bool is_moving_slice; // a Slice whose start may be another on each trip of a loop
    int group;            // -1 for a floating node
} fr_node_layout;

typedef struct fr_group {
    int home;
    bool is_sizing;    // see backend/sizing.h
    size_t begin, end; // the range of its nodes in the schedule
} fr_group;

// The state for one graph: the model's own, or a body.
typedef struct fr_layout {
    fr_arena arena;
    fr_partitioner *shared;
    const fr_graph *graph;
    bool is_hosts;         // a host's graph, which is only grouped, and has no `shared` or `derived`
    bool *derived;         // by edge id
    fr_node_layout *nodes; // by node id
    FR_LIST(fr_group) groups;
} fr_layout;

// The device's index, which it gets now if it has none.
fr_status fr_partitioner_add_device(fr_partitioner *partitioner, const ferrule_device *device, int *index);
// Whether the stand-in may run this device's segments while they compile. It may for its own segments, for the devices
// that are preferred to it, and for those that only `placement` names.
bool fr_partitioner_has_stand_in(const fr_partitioner *partitioner, int device);
// An fr_keep_fn, whose context is the partitioner.
fr_keeping fr_partitioner_keeps(const fr_node *node, void *context);

// Finds what may float, what is excluded and what is pinned. Nodes that no glob matches get `inherited_pin`.
fr_status fr_layout_survey(fr_layout *layout, int inherited_pin);
// For the body of a Loop or Scan, whose first `own_inputs` change from trip to trip.
fr_status fr_layout_find_moving_slices(fr_layout *layout, size_t own_inputs);
// Gives each node a home, or adds it to the unsupported ones.
fr_status fr_layout_assign(fr_layout *layout);
// Makes the groups, in an order in which they can run.
fr_status fr_layout_group(fr_layout *layout);
// Marks the nodes of this device's groups that are too small, so that fr_layout_assign gives them to later devices.
fr_status fr_layout_give_back(fr_layout *layout, int device, bool *changed);
fr_status fr_layout_make_parts(fr_layout *layout, fr_partition *partition);
// Records why each device that was preferred to a node's home did not get the node.
fr_status fr_layout_explain(fr_layout *layout, fr_partition *partition);

bool fr_layout_supports(fr_layout *layout, const fr_node *node, int device);
// The first preferred device, from the index `from` on, that takes the node; FR_HOME_NONE if there is none.
int fr_layout_first_taker(fr_layout *layout, const fr_node *node, int from);

static inline fr_node_layout *fr_layout_of(const fr_layout *layout, const fr_node *node) {
    return &layout->nodes[node->id];
}

static inline bool fr_layout_floats(const fr_layout *layout, const fr_node *node) {
    return fr_layout_of(layout, node)->home == FR_HOME_FLOATING;
}

// Whether the node, which has its home, goes into a sizing segment.
static inline bool fr_layout_is_sizing(const fr_layout *layout, const fr_node *node) {
    int home = fr_layout_of(layout, node)->home;
    return !layout->is_hosts && home < FR_MAX_DEVICES && fr_device_sizes_outputs(layout->shared->devices[home], node);
}

#endif
