// Finding the regions of a graph: the nodes that need to run only on live tokens.
//
// The analysis starts at each attention that has a run-time mask, and follows its token axes back and forth through the
// nodes that keep tokens apart. Such a node is in a region if each reader of its results is too, or is a sink. Any
// other reader needs all tokens, so the node and all that it depends on are computed in full, up to the next sinks.
//
//     Gather   Add   LayerNorm   MatMul ... attention ... MatMul   LayerNorm   Mul by the mask   ReduceSum
//     ---outside---  ------------------------ a region ---------------------   ---- a sink ---
//
// Masks and the selectors of sinks decide which tokens live, so they and all that they depend on stay outside.
#ifndef FR_PADDING_REGIONS_H
#define FR_PADDING_REGIONS_H

#include "padding/masked_attention.h"
#include "padding/sinks.h"

// A node that needs all tokens, and why, as words that follow its name. If `reason` is NULL, fr_why_tokens_mix has it.
typedef struct fr_obstacle {
    const fr_node *node;
    const char *reason;
} fr_obstacle;

typedef struct fr_region {
    int64_t batch, length;
    int number; // counts from 1
    FR_LIST(const fr_sink *) sinks;
    FR_LIST(const fr_masked_attention *) attentions; // the first of each group that masks alike
    bool has_outputs;                                // of the graph, which may be zeros at masked positions
    bool has_product;                                // by weights
    double flops;
} fr_region;

typedef struct fr_edge_facts {
    fr_token_axes tokens;
    const fr_edge *origin;  // where its tokens were first seen, such as a lookup of embeddings; NULL if that is here
    bool follows_attention; // it depends on attention that has a run-time mask
    bool decides_liveness;  // a mask or a selector depends on it
    fr_edge *first_equal;   // if it decides liveness: an earlier edge that has the same value, or NULL
    fr_obstacle obstacle;   // that needs all its tokens
} fr_edge_facts;

typedef struct fr_node_facts {
    fr_token_rule rule;   // FR_NO_TOKEN_RULE unless it keeps `tokens` apart
    fr_token_axes tokens; // of its outputs
    // For each node of some attention: its last node, and the attention if it could be packed.
    const fr_node *part_of;
    const fr_masked_attention *attention;
    fr_obstacle obstacle; // that keeps it out of every region
    bool is_inside;
    size_t leader;     // a node that it is connected to, for finding the regions
    fr_region *region; // NULL outside
} fr_node_facts;

typedef struct fr_regions {
    fr_arena arena;
    fr_edge_facts *edges; // these three by id; the first two are NULL if no attention has a run-time mask
    fr_node_facts *nodes;
    bool *is_run_time;
    FR_LIST(fr_region *) list;
} fr_regions;

// With `zero_outputs`, an output of the graph is a sink. The caller frees the arena, after a failure too.
fr_status fr_find_regions(const fr_graph *graph, bool zero_outputs, fr_regions *regions);

// The attention that the node is the last of, if it could be packed.
static inline const fr_masked_attention *fr_attention_at(const fr_regions *regions, const fr_node *node) {
    return regions->nodes[node->id].part_of == node ? regions->nodes[node->id].attention : NULL;
}

// ---- connect.c ----

// Given which nodes need only live tokens, sets each node's region and lists the regions, without their sinks.
fr_status fr_connect_regions(const fr_graph *graph, fr_regions *regions);
// The region that computes an edge of the original graph in packed form, or NULL.
fr_region *fr_region_packing(const fr_regions *regions, const fr_edge *edge);

// ---- distinct_masks.c ----

// Sets each edge's `first_equal`.
fr_status fr_find_equal_masks(const fr_graph *graph, fr_regions *regions);
// Whether the two rule out the same keys and add the same biases.
bool fr_masks_alike(const fr_regions *regions, const fr_masked_attention *a, const fr_masked_attention *b);

// `edge` may be NULL.
static inline fr_edge *fr_first_equal_edge(const fr_regions *regions, fr_edge *edge) {
    return edge && regions->edges[edge->id].first_equal ? regions->edges[edge->id].first_equal : edge;
}

#endif
