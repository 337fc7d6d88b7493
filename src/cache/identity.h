// The parts of the keys under which the disk tier and bundles store engines and prepared weights.
#ifndef FR_CACHE_IDENTITY_H
#define FR_CACHE_IDENTITY_H

#include "base/hash.h"
#include "partition/segment.h"

// A hash of this library's source text, since any edit may change the layout of prepared weights. It is the same for
// every program built from one tree.
fr_key fr_library_key(void);
// The key of a segment on a device. It covers the graph, the backend's version, the options that are declared
// FR_IN_CACHE_KEYS, and the processor's instruction sets.
fr_key fr_target_key(const fr_segment *segment, const ferrule_device *device);

#endif
