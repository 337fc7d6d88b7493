// Which convolutions of a graph multiply integers, and which images are held only as bytes.
#ifndef FR_REWRITES_INT8_PLAN_H
#define FR_REWRITES_INT8_PLAN_H

#include "rewrites/int8/filters.h"

typedef struct fr_planned_image {
    fr_rounded_filters filters; // has weights if a quantised convolution makes the image
    fr_byte_format format;      // has scales if the image is needed in bytes
    // Every reader takes the bytes, and dequantises them if it must, so that no floats are stored. An image that is
    // picked from others is then picked from their bytes.
    bool is_held;
} fr_planned_image;

// Both arrays are indexed by edge id.
typedef struct fr_int8_plan {
    const fr_image *images;
    fr_planned_image *planned;
    bool quantises_any;
} fr_int8_plan;

// The plan lives in `scratch`, and its weights in the graph's arena.
fr_status fr_plan_int8(fr_graph *graph, const fr_rewrite_context *context, fr_arena *scratch, fr_int8_plan *plan);

// Whether the node is a Conv that is to be quantised if it can be.
bool fr_asks_for_bytes(const fr_node *node);

static inline bool fr_is_quantised(const fr_int8_plan *plan, const fr_node *node) {
    return fr_node_output(node, 0) && plan->planned[node->outputs[0]->id].filters.weights;
}

#endif
