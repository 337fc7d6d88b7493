// Running the prelude of an engine that serves every length of a cache. passes/prelude.h says what a prelude is.
#ifndef FR_BACKEND_PRELUDE_H
#define FR_BACKEND_PRELUDE_H

#include "backend/engine.h"

// Whether the device's plans read the sizes of Attention's operands when they run, and take paged and in-place caches.
bool fr_device_takes_caches(const ferrule_device *device);
// As fr_find_cache_inputs, for a segment that has been prepared for such a device.
fr_status fr_device_cache_inputs(const ferrule_device *device, const fr_graph *prepared, const bool *keyed,
                                 fr_cache_input *inputs);

// Makes the large constants of a new prelude resident.
fr_status fr_prelude_load(const ferrule_device *device, fr_prelude *prelude);

// What one run of a prelude leaves for the body.
typedef struct fr_prelude_results {
    ferrule_value **inputs; // the body's; NULL if the body cannot serve this run
    ferrule_value **made;   // references to release
    size_t made_count;
    fr_arena arena;
} fr_prelude_results;

// A fault in the inputs is no error here. It leaves the run to an engine for exact shapes, which then reports it. The
// results are to be freed even if this fails.
fr_status fr_prelude_run(const fr_engine *engine, ferrule_run *run, fr_prelude_results *results);
void fr_prelude_results_free(fr_prelude_results *results);

#endif
