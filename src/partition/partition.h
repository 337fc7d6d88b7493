// Cutting a graph into segments, and why each node went where it did.
#ifndef FR_PARTITION_PARTITION_H
#define FR_PARTITION_PARTITION_H

#include "backend/device_set.h"
#include "partition/segment.h"

#define FR_MAX_BODIES 2

typedef struct fr_partition fr_partition;

// A segment, or one control-flow node that the runtime runs itself. Nodes and edges are the whole graph's.
typedef struct fr_part {
    fr_node_list nodes;                  // in order, with the shape arithmetic that is repeated here
    fr_edge_list inputs, outputs;        // match the segment's graph, or the node's (NULL where left out)
    fr_segment segment;                  // zeroed for control flow
    const fr_node *control;              // If, Loop or Scan; NULL for a segment
    fr_partition *bodies[FR_MAX_BODIES]; // "then_branch" and "else_branch", or "body"
    // NULL unless it is a Loop with state that only grows; see growing_state.h.
    fr_graph *trimmed_body;
    const fr_node **joins; // for each state, the condition included: the Concat that the body now lacks, or NULL
} fr_part;

// Why a device that was preferred did not get a node.
typedef struct fr_refusal {
    const fr_node *node;
    const ferrule_device *device;
    const char *reason;
} fr_refusal;

struct fr_partition {
    fr_arena arena;
    const fr_graph *graph;
    const ferrule_device *preferred; // the first in the order of preference
    FR_LIST(fr_part) parts;          // in an order in which they can run
    FR_LIST(fr_refusal) refusals;
};

// Takes a loaded graph through the model's stages (see pipeline/pipeline.h), and partitions it and its bodies.
// `first`, unless NULL, is preferred to the set's own order. Segments' names start with `prefix`. The graph and
// the devices must outlive the result. One thread at a time may use `devices`, which may open the fallback.
fr_status fr_partition_create(fr_graph *graph, fr_device_set *devices, const ferrule_device *first, const char *prefix,
                              fr_partition **partition);
void fr_partition_free(fr_partition *partition);

// Changes the graph as fr_partition_create would, but only up to the named stage.
fr_status fr_partition_preview(fr_graph *graph, fr_device_set *devices, const char *last_stage);

#endif
