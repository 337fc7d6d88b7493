// The engine cache: what the runtime calls to run a segment. Any number of threads may use it at once.
#ifndef FR_CACHE_CACHE_H
#define FR_CACHE_CACHE_H

#include "backend/engine.h"
#include "base/json.h"
#include "cache/profile.h"
#include "cache/tier.h"
#include "partition/segment.h"

typedef struct fr_cache fr_cache;
typedef struct fr_slot fr_slot; // one segment's engines, profiles and statistics

// Everything passed to these two must outlive the cache. Free it before closing the devices.
fr_status fr_cache_create(const fr_settings *settings, const fr_model *model, fr_prepared *prepared, fr_cache **cache);
fr_status fr_cache_add_segment(fr_cache *cache, const fr_segment *segment, fr_slot **slot);
// Call it once, before any run. It hashes or leases the model's files, so that a later write to one is noticed.
fr_status fr_cache_guard_model(fr_cache *cache);
void fr_cache_free(fr_cache *cache);

// Finds or compiles the engine for the inputs' signature, or takes the stand-in, and runs it. It supplies
// run->scratch. If a backend fails to build the segment, the next candidate gets it. Outputs that are not in
// run->wanted may be left NULL.
fr_status fr_slot_run(fr_slot *slot, ferrule_run *run);
// Clears the flags of the inputs for which a run that wants only these outputs may pass fr_absent_input.
fr_status fr_slot_drop_unread_inputs(fr_slot *slot, const bool *wanted, bool *inputs);
// Compiles for `inputs` as fr_slot_run would, falling back likewise, but keeps no engine.
fr_status fr_slot_dry_run(fr_slot *slot, const fr_tensor *inputs);

// How the segment's own device uses each input as a cache, or NULL if it takes none. It lives as long as the cache.
fr_status fr_slot_cache_inputs(fr_slot *slot, const fr_cache_input **inputs);

typedef struct fr_slot_state {
    const ferrule_device *device;            // the candidate that has the segment now
    const char *failures[FR_MAX_CANDIDATES]; // why each candidate failed to build it, or NULL; live with the cache
    size_t engine_count;
} fr_slot_state;

fr_slot_state fr_slot_inspect(fr_slot *slot);

// As fr_layer_log_read, over all the engines, stand-ins and dry runs so far.
unsigned fr_cache_layer_precisions(fr_cache *cache, const char *layer);

// Adds its members of ferrule_session_stats to the open object.
void fr_cache_add_stats(fr_cache *cache, fr_json *json);
// See ferrule_session_wait and ferrule_session_trim.
void fr_cache_wait(fr_cache *cache);
void fr_cache_trim(fr_cache *cache, size_t keep_bytes);

// ---- Profiles. A NULL slot stands for the model's inputs, from which a new partition's profiles can follow. ----

void fr_cache_record(fr_cache *cache, bool on);
bool fr_cache_is_recording(const fr_cache *cache);
// If recording is on, records the model's required inputs, which are in the model's order.
fr_status fr_cache_record_inputs(fr_cache *cache, ferrule_value *const *inputs);
// Records a segment's inputs as a run would, without running it.
fr_status fr_slot_record(fr_slot *slot, ferrule_value *const *inputs);
// Adds profiles made from what was recorded, which is then forgotten.
fr_status fr_cache_adopt_recordings(fr_cache *cache, unsigned strategies);
// Appends copies.
fr_status fr_cache_copy_profiles(fr_cache *cache, fr_slot *slot, fr_profile_list *copies);
// Replaces the slot's profiles with the list, and takes ownership of it.
void fr_cache_set_profiles(fr_cache *cache, fr_slot *slot, fr_profile_list *profiles);
// Compiles or loads each profile's engine. With `unless_stored`, it skips those that the tier could supply.
fr_status fr_cache_build(fr_cache *cache, bool unless_stored, ferrule_progress_fn progress, void *context);

// ---- For a cache that takes the place of another, whose slots may be for other segments ----

// Takes the place of fr_cache_guard_model, since the old cache may be freed before it has hashed the model's files.
fr_status fr_cache_inherit_guard(fr_cache *cache);
// Copies the profiles, which then count as not built, to a slot or to the model's inputs that have none.
fr_status fr_cache_inherit_profiles(fr_cache *cache, fr_slot *slot, fr_cache *old, fr_slot *old_slot);
// Moves what was recorded, and adds the statistics. Nothing may have run in the new slot. Returns whether anything had
// been recorded.
bool fr_cache_inherit_history(fr_cache *cache, fr_slot *slot, fr_cache *old, fr_slot *old_slot);
// Ends the old cache's background compiles by vendors, which may take minutes, so that the run that frees it need not
// wait for one. It goes on serving runs.
void fr_cache_retire(fr_cache *old);

// ---- For bundles ----

fr_tier *fr_cache_tier(fr_cache *cache);
// `blob` is what the backend saved, or NULL for an engine that is planned again from prepared weights.
typedef fr_status (*fr_export_fn)(void *context, fr_key key, const void *blob, size_t size);
// Visits the engines that another process could use.
fr_status fr_cache_export(fr_cache *cache, fr_export_fn visit, void *context);

#endif
