// The inside of the engine cache. One monitor guards all of it, and is never held while a backend is called.
#ifndef FR_CACHE_STATE_H
#define FR_CACHE_STATE_H

#include "base/monitor.h"
#include "cache/cache.h"
#include "cache/scratch_pool.h"
#include "cache/worker.h"

typedef struct fr_entry fr_entry;

// A segment on one device.
typedef struct fr_target {
    fr_slot *slot;
    const ferrule_device *device;
    int index; // in the slot's targets
    bool any_shape, has_quick_plans, replans;
    fr_key salt; // tells its entries from other targets'

    fr_graph *prepared; // made on first use
    fr_claim preparing;
    fr_key stored_key; // see fr_target_key; zero until first needed

    bool tried, succeeded;   // a compile or load has been begun, and one has come off
    bool delayed;            // a passing fault in the background has been warned of
    ferrule_status *failure; // the first that was the backend's fault
    const fr_entry *latest;  // the engine that was used last
} fr_target;

// An entry is on one of three lists, by what it holds.
typedef enum fr_holding { FR_HOLDS_ENGINE, FR_HOLDS_PLAN, FR_HOLDS_NOTHING, FR_HOLDING_COUNT } fr_holding;

// What is known about one signature or profile on one target.
struct fr_entry {
    fr_target *target;
    fr_key variant; // the key of the signature or profile; zero for an engine that serves any shape
    bool quick;     // it is for a stand-in's plan
    fr_engine engine;
    int users; // it is not evicted while it has any
    fr_holding holding;
    fr_entry *newer, *older;
    uint64_t used; // by the cache's clock

    int64_t requests; // that found no engine here
    fr_claim queued, building;
    bool in_background; // is where it is being built
    ferrule_status *failure;
    bool passes_on; // the failure is the backend's, so the next candidate should try

    enum { FR_TIER_UNASKED, FR_TIER_LACKS, FR_TIER_HAS } in_tier;
    fr_key
        stored_variant; // whose engine the tier has: its own, or for a target that replans, that of its range's `opt`
    bool needs_compile; // an attempt to replan it has failed
    bool exported;      // the tier has been given it
    bool incidental;    // it is one shape of a range, and not worth storing
};

typedef struct fr_entry_list {
    fr_entry *newest, *oldest;
    size_t count;
} fr_entry_list;

typedef struct fr_counts {
    int64_t hits, misses, stand_in_runs;
    int64_t compiles, failed_compiles, compile_ns, disk_hits, evictions;
} fr_counts;

// What is recorded and declared about the signatures of a segment, or of the model's inputs.
typedef struct fr_shapes {
    fr_recording recording;
    fr_profile_list profiles;
} fr_shapes;

struct fr_slot {
    fr_cache *cache;
    const fr_segment *segment;
    fr_target targets[FR_MAX_CANDIDATES + 1]; // the candidates, then the stand-in if it is none of them
    int target_count;
    fr_target *stand_in; // may be NULL
    fr_shapes shapes;

    fr_counts counts;
    int64_t serving_compiles; // that requests caused, as opposed to deliberate builds and loads
    size_t engine_count;
    const char *miss_reason;
    fr_key miss_key;
    fr_signature *miss_signature; // may be NULL
};

struct fr_cache {
    const fr_settings *settings;
    const fr_model *model;
    fr_prepared *prepared;
    fr_tier *tier;
    // Our own work runs at low priority. A vendor's compiler does not, since the threads that it starts would
    // keep that priority when they serve requests.
    fr_worker own_work, vendor_work;

    fr_monitor monitor;
    FR_LIST(fr_slot *) slots;
    fr_map entries;
    fr_entry_list lists[FR_HOLDING_COUNT];
    uint64_t clock;
    size_t engine_bytes; // stand-ins' plans included
    fr_scratch_pool scratch;

    atomic_bool recording;
    fr_shapes model_shapes;
    fr_claim write_queued;
    size_t forms_seen; // how many prepared forms there were when a write was last queued
};

static inline fr_inputs fr_slot_inputs(const fr_slot *slot, ferrule_value *const *values, const fr_tensor *tensors) {
    return (fr_inputs){values, tensors, slot->segment->graph->inputs.count, slot->segment->keyed_inputs};
}

// ---- entries.c: all with the monitor held ----

fr_entry *fr_entry_find(const fr_target *target, fr_key variant, bool quick);
// Finds or adds the entry, and makes the caller one of its users. NULL if there is no memory.
fr_entry *fr_entry_use(fr_target *target, fr_key variant, bool quick);
void fr_entry_touch(fr_entry *entry);
// Gives the entry its engine, or its plan.
void fr_entry_fill(fr_entry *entry, const fr_engine *engine);
size_t fr_cache_bytes(const fr_cache *cache);
// Evicts what is over the budget, and leaves the monitor.
void fr_cache_leave(fr_cache *cache);
// Frees idle scratch, then idle entries, until at most `keep_bytes` remain. It lets go of the monitor meanwhile.
void fr_cache_shrink(fr_cache *cache, size_t keep_bytes);
// When nothing else uses the cache. Needs no monitor.
void fr_cache_free_entries(fr_cache *cache);

// ---- compile.c: all with the monitor held, which they let go of meanwhile ----

typedef enum fr_motive {
    FR_FOR_REQUESTS,   // counts towards being megamorphic
    FR_FOR_PROFILE,    // is deliberate
    FR_WITHIN_PROFILE, // one more shape of a range whose engine is built, or of a target that replans: not a compile
    FR_FROM_TIER,
} fr_motive;

// Builds the entry, which the caller uses and nobody is building. An error that is worth remembering goes into the
// entry, and only the others are returned. From the tier it may also give up, and set FR_TIER_LACKS. `profile` may
// be NULL. Sets `compiled` if that was more than a load or a plan.
fr_status fr_entry_build(fr_entry *entry, const fr_inputs *inputs, const fr_profile *profile, fr_motive motive,
                         bool *compiled);
// The caller is about to wait for what the background has begun, which then goes on at normal priority.
void fr_cache_hurry(fr_cache *cache);
// Has the entry built in the background, unless the queue is full.
void fr_entry_queue(fr_entry *entry, const fr_inputs *inputs, const fr_profile *profile, fr_motive motive);
// Sets `in_tier`. `profile` is NULL, or the key of a range (of its `opt`, if the target replans) that would do as well.
void fr_entry_ask_tier(fr_entry *entry, const fr_key *profile);
// The key that the tier has the target's engine under.
fr_key fr_target_stored_key(fr_target *target, fr_key variant);

// Whether the segment as a whole has gone to the next candidate. One that is cheap to try is tried again for each
// signature, so that one odd shape does not cost all the others their speed.
static inline bool fr_target_is_abandoned(const fr_target *target) {
    return target->failure && !target->succeeded && !target->has_quick_plans &&
           target->index + 1 < target->slot->segment->candidate_count;
}

// ---- policy.c ----

// With the monitor held.
bool fr_slot_is_megamorphic(const fr_slot *slot);
// Compiles or loads the profile's engine, and waits for it.
fr_status fr_slot_build_profile(fr_slot *slot, const fr_profile *profile, bool unless_stored);

// ---- export.c ----

// Has what is new written to the tier before long. With the monitor held, which it lets go of meanwhile.
void fr_cache_queue_write(fr_cache *cache, bool new_engine);

#endif
