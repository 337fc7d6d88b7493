#include "backend/sizing.h"

#include "backend/prelude.h"
#include "ops/op.h"

// Sizing an output in a step is what a cache's present needs too, and only `cpu` can do it.
bool fr_device_sizes_outputs(const ferrule_device *device, const fr_node *node) {
    return node->op && node->op->evaluate_values && !node->op->shapes && fr_device_takes_caches(device) &&
           fr_input_types_are_known(node);
}

bool fr_is_sizing_segment(const ferrule_device *device, const fr_graph *segment) {
    return segment->nodes.count && fr_device_sizes_outputs(device, segment->nodes.items[0]);
}
