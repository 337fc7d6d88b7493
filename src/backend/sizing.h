// Operators such as NonZero and NonMaxSuppression learn the shapes of their outputs only as they run. No plan for exact
// shapes can hold one, so `cpu` gets them in *sizing segments*, which have no other nodes. Each of their nodes reads
// the segment's inputs and writes its outputs, and one engine serves every shape.
#ifndef FR_BACKEND_SIZING_H
#define FR_BACKEND_SIZING_H

#include "backend/device.h"

// Whether the node, if it goes to this device, belongs in a sizing segment.
bool fr_device_sizes_outputs(const ferrule_device *device, const fr_node *node);
bool fr_is_sizing_segment(const ferrule_device *device, const fr_graph *segment);

// Whether the device's engines for this segment are made for exact shapes.
static inline bool fr_device_specialises(const ferrule_device *device, const fr_graph *segment) {
    return !fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE) && !fr_is_sizing_segment(device, segment);
}

#endif
