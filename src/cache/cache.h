// The engine cache: what the runtime calls to run a segment. Any number of threads may use it at once.
#ifndef FR_CACHE_CACHE_H
#define FR_CACHE_CACHE_H

#include "backend/engine.h"
#include "onnx/model.h"
#include "partition/segment.h"

typedef struct fr_cache fr_cache;
typedef struct fr_slot fr_slot; // one segment's engines, profiles and statistics

// Everything passed to these two must outlive the cache. Free it before closing the devices.
fr_status fr_cache_create(const fr_settings *settings, const fr_model *model, fr_prepared *prepared, fr_cache **cache);
fr_status fr_cache_add_segment(fr_cache *cache, const fr_segment *segment, fr_slot **slot);
void fr_cache_free(fr_cache *cache);

// Finds or compiles the engine for the inputs' signature, or takes the stand-in, and runs it. It supplies
// run->scratch. If a backend fails to build the segment, the next candidate gets it.
fr_status fr_slot_run(fr_slot *slot, ferrule_run *run);
// Compiles for `inputs` as fr_slot_run would, falling back likewise, but keeps no engine.
fr_status fr_slot_dry_run(fr_slot *slot, const fr_tensor *inputs);

typedef struct fr_slot_state {
    const ferrule_device *device;            // the candidate that has the segment now
    const char *failures[FR_MAX_CANDIDATES]; // why each candidate failed to build it, or NULL; live with the cache
    size_t engine_count;
} fr_slot_state;

fr_slot_state fr_slot_inspect(fr_slot *slot);

#endif
