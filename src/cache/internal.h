// The inside of the engine cache. One monitor guards all of it, and is never held while a backend is called.
//
//     cache -> a slot for each segment -> a target for each device that may run it -> an entry for each engine
#ifndef FR_CACHE_INTERNAL_H
#define FR_CACHE_INTERNAL_H

#include "backend/layer_log.h"
#include "base/monitor.h"
#include "cache/cache.h"
#include "cache/scratch_pool.h"
#include "cache/worker.h"
#include "graph/demand.h"

typedef struct fr_entry fr_entry;

// What one engine of a backend serves: its coverage. coverage.c has an example of each kind.
typedef enum fr_engine_kind {
    FR_EXACT_ENGINES,     // one signature
    FR_RANGE_ENGINES,     // a profile's range, or else every shape that agrees with the same parts of the hints
    FR_ANY_SHAPE_ENGINES, // a profile's range, or else everything
} fr_engine_kind;

// A target is a segment on one of the devices that may run it.
typedef struct fr_target {
    fr_slot *slot;
    const ferrule_device *device;
    ferrule_device for_jobs; // a copy of it that keeps prepared weights in this cache's store
    int index;               // in the slot's targets
    fr_engine_kind kind;
    bool is_cpu, is_interpreter; // the backends cpu and reference
    bool has_quick_plans;        // once its weights are prepared, an engine takes about a millisecond to make
    bool replans;                // its engines share kernels, so after one compile a new signature may need only a plan
    fr_key salt;                 // mixed into its entries' keys, to keep them apart from other targets'

    fr_graph *prepared; // made on first use
    fr_claim preparing;
    // Made with `prepared`, if the device takes caches. Engines then serve every length if anything there varies.
    fr_cache_input *caches;
    bool any_length;
    fr_key stored_key; // see fr_target_key; zero until first needed

    // For FR_RANGE_ENGINES, outside any profile.
    fr_shape *wide_hints; // the inputs' hints, less every size that a run has broken; made on first use
    bool serves_hints;    // it has had such an engine, or the tier has one

    // A slow compiler gets a pruned graph only while one set of outputs is all that it has been asked for.
    fr_key first_outputs; // that set, or zero
    bool serves_all_outputs;

    bool tried, succeeded; // a compile or load has begun, and one has succeeded
    bool warned_of_delay;
    ferrule_status *failure; // the first that was the backend's fault
    const fr_entry *latest;  // the engine that was used last
} fr_target;

// Each entry is on one of three LRU lists, according to what it holds.
typedef enum fr_holding { FR_HOLDS_ENGINE, FR_HOLDS_PLAN, FR_HOLDS_NOTHING, FR_HOLDING_COUNT } fr_holding;

// One engine of a target, or what is known about one that has been asked for.
struct fr_entry {
    fr_target *target;
    fr_key coverage; // see fr_coverage_key
    bool quick;      // it is for a stand-in's plan
    fr_engine engine;
    int users; // it is not evicted while it has any
    fr_holding holding;
    fr_entry *newer, *older;
    uint64_t used; // by the cache's clock

    int64_t requests; // that found no engine here
    fr_claim queued, building;
    bool in_background; // `building` belongs to a worker, and not to a request
    ferrule_status *failure;
    bool falls_back;    // the failure is the backend's, so the next candidate should try
    bool replan_failed; // it needs a kernel that has not been compiled

    enum { FR_TIER_UNASKED, FR_TIER_LACKS, FR_TIER_HAS } in_tier;
    fr_key load_from; // the coverage that the tier has: the entry's own, its profile's, or that with all outputs
    bool compiled;    // its engine cost a compile, and not just a load or a plan
    bool exported;    // the tier has been given it
    bool incidental;  // it was replanned from another engine's work, so it is not worth storing
};

typedef struct fr_entry_list {
    fr_entry *newest, *oldest;
    size_t count;
} fr_entry_list;

typedef struct fr_counts {
    int64_t hits, misses, stand_in_runs;
    int64_t compiles, failed_compiles, compile_ns, disk_hits, evictions;
} fr_counts;

void fr_counts_add(fr_counts *total, const fr_counts *counts);

// The recorded signatures and the profiles of a segment, or of the model's inputs.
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
    _Atomic(fr_dependents *) dependents; // made on first use; see fr_slot_drop_unread_inputs

    fr_counts counts;
    int64_t serving_compiles; // that requests caused, outside any profile
    size_t engine_count;
    const char *miss_reason;
    fr_key miss_key;
    fr_signature *miss_signature; // may be NULL
    size_t miss_outputs;          // how many that run wanted
};

struct fr_cache {
    const fr_settings *settings;
    const fr_model *model;
    fr_prepared *prepared;
    fr_tier *tier;
    fr_layer_log layer_log;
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

// ---- coverage.c ----

// No engine has this coverage. It is stored as the record of a target's `serves_hints`.
#define FR_SERVES_HINTS_KEY ((fr_key){1})

// What an engine is wanted for: a run, or a profile that is being built ahead.
typedef struct fr_query {
    fr_inputs inputs;                   // the run's, or the profile's `opt`
    const fr_profile *profile_to_build; // NULL for a run
    bool unless_stored;                 // do not build the profile if its engine could be loaded
    const fr_target *widened;           // the target for which it goes by `wide_hints`, or NULL
    bool is_declined;                   // by an engine for any length, so it wants one for its exact shapes
    const bool *wanted;                 // NULL, or which of the segment's outputs the run needs
    fr_key wanted_key;                  // names that set
    const fr_target *unpruned;          // the target for which it takes an engine with all outputs, or NULL
    bool has_signature;
    fr_key signature; // read it with fr_query_signature
} fr_query;

typedef struct fr_promise fr_promise;

// What a compile must be told about the signatures to serve. It owns its memory, so it can outlive the query.
typedef struct fr_coverage {
    fr_signature *signature; // the only one, or the one to tune for
    fr_range *bounds;        // of each input, for a profile's range; else NULL
    fr_promise *promises;    // about each input, for FR_RANGE_ENGINES; else NULL
    fr_key profile;          // zero if there is none
    bool any_length;         // the signature is only a sample of what varies with the length of a cache
    bool *wanted;            // NULL, or the only outputs to compute
} fr_coverage;

// Whether the target's engine for the query is to compute only some of the outputs.
static inline bool fr_query_prunes(const fr_target *target, const fr_query *query) {
    return query->wanted && query->unpruned != target;
}

// `wanted` may be NULL.
size_t fr_count_wanted(const fr_slot *slot, const bool *wanted);
// Adds ", with 1 of 2 outputs", unless `count` is all of them.
void fr_text_add_wanted(fr_text *text, const fr_slot *slot, size_t count);
fr_key fr_query_signature(fr_query *query);
// Whether the engine depends on the type of a container, which only a run's values tell, and no profile can.
bool fr_coverage_needs_values(const fr_target *target, const fr_inputs *inputs);
// With the monitor held: the profile that applies, or NULL. It is valid until the monitor is let go of.
const fr_profile *fr_profile_for(const fr_target *target, fr_query *query);
// With the monitor held: names the one engine of the target that serves the query. Allocates nothing.
fr_key fr_coverage_key(const fr_target *target, fr_query *query);
// The same for the engine that would compute every output.
fr_key fr_whole_coverage_key(const fr_target *target, fr_query *query);
// With the monitor held: takes what the query's inputs break out of `wide_hints`, and makes the query go by those.
fr_status fr_coverage_widen(fr_target *target, fr_query *query);
// With the monitor held: describes the engine that fr_coverage_key names. The caller frees the result, even on failure.
fr_status fr_coverage_create(const fr_target *target, fr_query *query, fr_coverage *coverage);
void fr_coverage_free(fr_coverage *coverage);
// Without the monitor: fr_engine_compile for this coverage.
fr_status fr_coverage_compile(const fr_coverage *coverage, ferrule_job *job, fr_engine *engine);

// ---- policy.c: with the monitor held ----

typedef enum fr_action {
    FR_USE_ENGINE,         // the entry has its engine
    FR_FAIL,               // give the entry's failure
    FR_REFUSE,             // give an error, since compile_mode is frozen
    FR_TRY_NEXT_CANDIDATE, // this backend failed to build it
    FR_LOOK_AGAIN,         // the profiles have changed, or the segment has gone to another backend
    FR_SKIP,               // leave this profile unbuilt
    FR_WAIT,               // for the thread that is building it
    FR_WIDEN,              // the range, by every hint that has been broken so far
    FR_TAKE_ALL_OUTPUTS,   // look for the engine that has them, rather than compile one for these
    FR_ASK_TIER,           // whether the disk tier or the bundle has it
    FR_LOAD,               // from there
    FR_REPLAN,             // from weights or kernels that are in memory
    FR_COMPILE,            // now, on this thread
    FR_STAND_IN,           // run the stand-in
    FR_STAND_IN_AND_QUEUE, // and then queue a compile
} fr_action;

typedef struct fr_decision {
    fr_action action;
    const char *miss_reason; // NULL if the run can still count as a hit
} fr_decision;

fr_decision fr_decide(const fr_entry *entry, fr_query *query, bool has_stand_in);
bool fr_slot_is_megamorphic(const fr_slot *slot);

// ---- entries.c: all with the monitor held ----

// Finds or adds the entry, and makes the caller one of its users. NULL if there is no memory.
fr_entry *fr_entry_use(fr_target *target, fr_key coverage, bool quick);
// Whether the target has an engine for this coverage now.
bool fr_target_has_engine(const fr_target *target, fr_key coverage);
// Gives the entry its engine, or its plan.
void fr_entry_fill(fr_entry *entry, const fr_engine *engine);
size_t fr_cache_bytes(const fr_cache *cache);
// Evicts what is over the budget, and leaves the monitor.
void fr_cache_leave(fr_cache *cache);
// Frees idle scratch, then idle entries, until at most `keep_bytes` remain. It lets go of the monitor meanwhile.
void fr_cache_shrink(fr_cache *cache, size_t keep_bytes);
// When nothing else uses the cache. Needs no monitor.
void fr_cache_free_entries(fr_cache *cache);

// ---- prepare.c: with the monitor held, which they let go of meanwhile ----

// Makes `prepared` and `caches`, unless the target has them.
fr_status fr_target_prepare(fr_target *target);
// The same, but only if the target's keys may depend on them. Returns only transient errors.
fr_status fr_target_find_caches(fr_target *target);

// ---- compile.c: all with the monitor held, which they let go of meanwhile ----

// A transient failure is no fault of the backend or of the signature, so a later attempt may succeed.
static inline bool fr_failure_is_transient(const ferrule_status *status) {
    ferrule_code code = ferrule_status_code(status);
    return code == FERRULE_OUT_OF_MEMORY || code == FERRULE_CANCELLED || code == FERRULE_IO_ERROR;
}

// Builds the entry, which the caller uses and nobody is building, by FR_COMPILE, FR_LOAD or FR_REPLAN. Returns only
// transient errors. Any other outcome is noted in the entry, for the policy's next decision.
fr_status fr_entry_build(fr_entry *entry, fr_query *query, fr_action method);
// The caller is about to wait for what the background has begun, which then goes on at normal priority.
void fr_cache_hurry(fr_cache *cache);
// The calling thread's run is about to block, and gives up its core. See base/admission.h.
void fr_cache_step_aside(fr_cache *cache);
// Has the entry built in the background, unless the queue is full.
void fr_entry_queue(fr_entry *entry, fr_query *query);
// Sets `in_tier` and `load_from`.
void fr_entry_ask_tier(fr_entry *entry, fr_query *query);
// The key that the tier has the target's engine under.
fr_key fr_target_stored_key(fr_target *target, fr_key coverage);

// Whether the whole segment has moved on to its next candidate device. A target with quick plans is never given up in
// that way: it is tried for each signature, so that one shape which fails does not slow all the others.
static inline bool fr_target_is_abandoned(const fr_target *target) {
    return target->failure && !target->succeeded && !target->has_quick_plans &&
           target->index + 1 < target->slot->segment->candidate_count;
}

// ---- lookup.c ----

// Compiles or loads the profile's engine, and waits for it.
fr_status fr_slot_build_profile(fr_slot *slot, const fr_profile *profile, bool unless_stored);

// ---- export.c ----

// Schedules a write of new engines and prepared weights to the tier. With the monitor held, which it lets go of
// meanwhile.
void fr_cache_queue_write(fr_cache *cache, bool new_engine);

#endif
