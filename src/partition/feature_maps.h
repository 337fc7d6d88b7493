// Values pass between segments in row-major order, but convolutions leave images channels-last, and RoiAlign reads them
// so. A detector's boxes come from data-dependent shapes, which put RoiAlign in a later segment than its feature maps.
//
//     Conv -> Transpose to NHWC -> | segments that find the boxes | -> Transpose back -> RoiAlign
//
// With these two nodes the maps cross in the layout that they have. On `cpu` both are views, so nothing is copied.
#ifndef FR_PARTITION_FEATURE_MAPS_H
#define FR_PARTITION_FEATURE_MAPS_H

#include "backend/device.h"

// Adds those nodes to a model's graph, if `device` is `cpu`.
fr_status fr_carry_feature_maps(fr_graph *graph, const ferrule_device *device);
// Whether the node is such a second Transpose, which belongs in each segment that reads it.
bool fr_restores_feature_map(const fr_node *node);

#endif
