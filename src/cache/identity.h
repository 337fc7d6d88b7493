// The facts that keys for the disk tier and for bundles are made of.
#ifndef FR_CACHE_IDENTITY_H
#define FR_CACHE_IDENTITY_H

#include "base/hash.h"
#include "partition/segment.h"

// Names this version of the library down to its source text, since layouts of prepared weights may change at any
// edit. It is the same for every program built from one tree.
fr_key fr_library_key(void);
// Names a segment on a device: its graph, the backend's version, the options that matter, and the processor.
fr_key fr_target_key(const fr_segment *segment, const ferrule_device *device);

#endif
