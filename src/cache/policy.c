// What a run gets: the engine for its signature, one compiled now, or the stand-in while it waits or earns one.
#include "base/clock.h"
#include "cache/state.h"

// A segment is megamorphic while it has had more compiles than this, with fewer than RUNS_TO_REPAY runs for each.
// Then a signature earns an engine only by being asked for that many times itself.
#define MEGAMORPHIC_COMPILES 10
#define RUNS_TO_REPAY 50
#define CANCEL_POLL_NS 20000000

// One search for an engine. Its functions hold the monitor, and the slow ones let go of it meanwhile.
typedef struct search {
    fr_slot *slot;
    fr_inputs inputs;
    fr_key signature_key;
    bool has_key;
    fr_stop stop;
    const fr_profile *deliberate; // the profile that is being built, or NULL for a run
    bool unless_stored;

    fr_entry *found;         // what to run, with the search as one of its users
    fr_entry *to_queue;      // what to compile after the run, likewise
    const char *miss_reason; // NULL for a hit
} search;

bool fr_slot_is_megamorphic(const fr_slot *slot) {
    return slot->serving_compiles > MEGAMORPHIC_COMPILES &&
           slot->counts.hits + slot->counts.misses < RUNS_TO_REPAY * slot->serving_compiles;
}

static fr_key signature_key(search *seek) {
    if (!seek->has_key) seek->signature_key = fr_signature_key(&seek->inputs);
    seek->has_key = true;
    return seek->signature_key;
}

// The profile that decides what the target does. It is valid until the monitor is let go of.
static const fr_profile *profile_for(const search *seek, const fr_target *target) {
    if (target->any_shape && target->has_quick_plans) return NULL; // a range gives it nothing
    const fr_profile *profile = seek->deliberate;
    if (!profile) profile = fr_profiles_find(&seek->slot->shapes.profiles, &seek->inputs);
    if (!profile || target->any_shape || target->has_quick_plans || target->replans) return profile;
    // Each of its engines is slow to make and serves one signature, so a range is only its `opt`.
    return fr_key_equal(fr_signature_key(&profile->opt->inputs), fr_signature_key(&seek->inputs)) ? profile : NULL;
}

static fr_key variant_for(search *seek, const fr_target *target) {
    if (!target->any_shape) return signature_key(seek);
    const fr_profile *profile = profile_for(seek, target);
    return profile ? profile->key : (fr_key){0};
}

// The same, unless the profiles have been changed since the entry was chosen.
static const fr_profile *profile_of(const search *seek, const fr_entry *entry) {
    const fr_profile *profile = profile_for(seek, entry->target);
    return profile && (!entry->target->any_shape || fr_key_equal(profile->key, entry->variant)) ? profile : NULL;
}

static bool is_stale(search *seek, const fr_entry *entry) {
    return !fr_key_equal(variant_for(seek, entry->target), entry->variant);
}

static fr_status await_change(const search *seek) {
    fr_monitor_wait_until(&seek->slot->cache->monitor, fr_now_ns() + CANCEL_POLL_NS);
    return fr_stop_check(seek->stop);
}

// ---- Stand-ins ----

static fr_target *stand_in_for(const search *seek, fr_target *target) {
    fr_slot *slot = seek->slot;
    fr_compile_mode mode = slot->cache->settings->compile_mode;
    if (seek->deliberate || mode == FR_COMPILE_STRICT) return NULL;
    if (slot->stand_in && slot->stand_in->index >= target->index) return slot->stand_in;
    return mode == FR_COMPILE_FROZEN && target->has_quick_plans ? target : NULL;
}

static fr_status await_plan(search *seek, fr_entry *plan) {
    bool compiled;
    while (!plan->engine.device && !plan->failure) {
        FR_TRY(fr_claim_holds(plan->building) ? await_change(seek)
                                              : fr_entry_build(plan, &seek->inputs, NULL, FR_FOR_REQUESTS, &compiled));
    }
    return plan->failure && !plan->passes_on ? fr_status_copy(plan->failure) : NULL;
}

// Finds nothing if the stand-in's backend fails to plan these inputs. Then, if `entry` is for the same backend, it
// gets that failure too.
static fr_status find_plan(search *seek, fr_target *stand_in, fr_entry *entry) {
    fr_entry *plan = fr_entry_use(stand_in, stand_in->any_shape ? (fr_key){0} : signature_key(seek), true);
    FR_NEED(plan);
    fr_status status = await_plan(seek, plan);
    if (plan->engine.device) {
        seek->found = plan;
        return status;
    }
    if (!status && stand_in == entry->target && !entry->failure && !fr_claim_holds(entry->building)) {
        entry->failure = fr_status_copy(plan->failure);
        entry->passes_on = true;
    }
    plan->users--;
    return status;
}

// ---- The decision ----

typedef enum action { WAIT, ASK_TIER, BUILD, STAND_IN, STAND_IN_AND_QUEUE, REFUSE, PASS_OVER } action;

typedef struct decision {
    action action;
    const char *reason; // of the miss; NULL if it need not be one
    fr_motive motive;
} decision;

static decision decide_by_mode(const search *seek, const fr_entry *entry, bool in_profile, bool has_stand_in) {
    const fr_settings *settings = seek->slot->cache->settings;
    fr_motive motive = in_profile ? FR_FOR_PROFILE : FR_FOR_REQUESTS;
    // Samples that are run to be recorded must get through somehow.
    if (settings->compile_mode == FR_COMPILE_FROZEN && (has_stand_in || !seek->slot->cache->recording)) {
        return (decision){has_stand_in ? STAND_IN : REFUSE, "compile_mode is frozen, and there is no engine"};
    }
    const char *reason = entry->target->tried ? "there is no engine" : "it is the segment's first run";
    if (!has_stand_in) return (decision){BUILD, reason, motive};
    if (fr_claim_holds(entry->queued)) return (decision){STAND_IN, "an engine is being compiled"};
    bool serves_others = in_profile || entry->needs_compile; // new kernels will, as a decoder's next step shows
    if (entry->target->tried && entry->requests < (serves_others ? 1 : settings->compile_threshold)) {
        return (decision){STAND_IN, "compile_threshold has not been reached"};
    }
    if (!in_profile && fr_slot_is_megamorphic(seek->slot) && entry->requests < RUNS_TO_REPAY) {
        return (decision){STAND_IN, "the segment is megamorphic, and has no engine"};
    }
    return (decision){settings->compile_mode == FR_COMPILE_LAZY ? BUILD : STAND_IN_AND_QUEUE, reason, motive};
}

// For an entry that has neither an engine nor a failure.
static decision decide(const search *seek, const fr_entry *entry, const fr_profile *profile, bool has_stand_in) {
    if (fr_claim_holds(entry->building)) {
        return (decision){entry->in_background && has_stand_in ? STAND_IN : WAIT, "an engine is being compiled"};
    }
    bool plans_ranges = entry->target->has_quick_plans && !seek->deliberate;
    if (profile && profile->built && plans_ranges) return (decision){BUILD, NULL, FR_WITHIN_PROFILE};
    bool replans = entry->target->replans && entry->target->succeeded && !seek->deliberate;
    if (replans && !entry->needs_compile) return (decision){BUILD, NULL, FR_WITHIN_PROFILE};
    if (entry->in_tier == FR_TIER_UNASKED) return (decision){ASK_TIER};
    if (entry->in_tier == FR_TIER_HAS) return (decision){seek->unless_stored ? PASS_OVER : BUILD, NULL, FR_FROM_TIER};
    if (seek->deliberate) return (decision){BUILD, NULL, FR_FOR_PROFILE};
    return decide_by_mode(seek, entry, profile, has_stand_in);
}

static fr_status frozen_error(const search *seek, const fr_target *target) {
    fr_text text = {0};
    fr_signature_print(&seek->inputs, seek->slot->segment->graph, &text);
    fr_status status = fr_error(FERRULE_UNSUPPORTED,
                                "compile_mode is frozen, and %s has no engine for %s; build a profile that covers "
                                "these inputs, or add cpu to the backends as a stand-in",
                                target->device->name, text.failed ? "these inputs" : text.chars);
    fr_text_free(&text);
    return status;
}

// Carries one decision out. `stand_in` becomes NULL if it proves unable to plan the inputs.
static fr_status act(search *seek, fr_entry *entry, fr_target **stand_in, bool *passed_over) {
    const fr_profile *profile = profile_of(seek, entry);
    decision next = decide(seek, entry, profile, *stand_in);
    if (next.reason) seek->miss_reason = next.reason;
    switch (next.action) {
    case WAIT:
        if (entry->in_background && entry->target->has_quick_plans) fr_cache_hurry(seek->slot->cache);
        return fr_claim_holds(entry->building) ? await_change(seek) : NULL;
    case REFUSE: return frozen_error(seek, entry->target);
    case PASS_OVER: *passed_over = true; return NULL;
    case ASK_TIER: {
        fr_key profile_key = profile ? profile->key : (fr_key){0};
        if (profile && entry->target->replans) profile_key = fr_signature_key(&profile->opt->inputs);
        fr_entry_ask_tier(entry, profile ? &profile_key : NULL);
        return NULL;
    }
    case BUILD: {
        bool compiled = false;
        FR_TRY(fr_entry_build(entry, &seek->inputs, profile, next.motive, &compiled));
        if (compiled && !seek->miss_reason) seek->miss_reason = "prepared weights had to be made again";
        return NULL;
    }
    default:
        FR_TRY(find_plan(seek, *stand_in, entry));
        if (!seek->found) *stand_in = NULL;
        if (seek->found && next.action == STAND_IN_AND_QUEUE) {
            seek->to_queue = entry;
            entry->users++;
        }
        return NULL;
    }
}

typedef enum outcome { SETTLED, NEXT_CANDIDATE, AGAIN } outcome;

static fr_status resolve_entry(search *seek, fr_entry *entry, outcome *result) {
    fr_target *target = entry->target, *stand_in = stand_in_for(seek, target);
    bool passed_over = false;
    entry->requests++;
    while (!seek->found && !passed_over) {
        if (entry->engine.device) {
            seek->found = entry;
            entry->users++;
        } else if (entry->failure) {
            if (!entry->passes_on || target->index + 1 == seek->slot->segment->candidate_count) {
                seek->miss_reason = "a compile failed";
                return fr_status_copy(entry->failure);
            }
            *result = NEXT_CANDIDATE;
            return NULL;
        } else if (fr_target_is_abandoned(target) || is_stale(seek, entry)) {
            *result = AGAIN;
            return NULL;
        } else {
            FR_TRY(act(seek, entry, &stand_in, &passed_over));
        }
    }
    return NULL;
}

static fr_status find_engine(search *seek) {
    for (fr_target *target = seek->slot->targets;;) {
        while (fr_target_is_abandoned(target)) target++;
        fr_entry *entry = fr_entry_use(target, variant_for(seek, target), false);
        FR_NEED(entry);
        if (entry->engine.device) {
            seek->found = entry;
            return NULL;
        }
        outcome result = SETTLED;
        fr_status status = resolve_entry(seek, entry, &result);
        entry->users--;
        if (result == SETTLED) return status;
        target += result == NEXT_CANDIDATE;
    }
}

// ---- Running ----

static void count_run(search *seek) {
    fr_slot *slot = seek->slot;
    if (seek->found && !seek->miss_reason) {
        slot->counts.hits++;
        return;
    }
    slot->counts.misses++;
    slot->counts.stand_in_runs += seek->found && seek->found->quick;
    slot->miss_reason = seek->miss_reason ? seek->miss_reason : "a fault came first";
    if (slot->miss_signature && fr_key_equal(slot->miss_key, signature_key(seek))) return;
    fr_free(slot->miss_signature);
    slot->miss_signature = fr_signature_create(&seek->inputs);
    slot->miss_key = signature_key(seek);
}

// A compile is queued after the stand-in has run, so that it does not compete with the request that asked for it.
static void end_search(search *seek, bool succeeded) {
    if (seek->found) seek->found->users--;
    if (!seek->to_queue) return;
    if (succeeded && !is_stale(seek, seek->to_queue)) {
        const fr_profile *profile = profile_of(seek, seek->to_queue);
        fr_entry_queue(seek->to_queue, &seek->inputs, profile, profile ? FR_FOR_PROFILE : FR_FOR_REQUESTS);
    }
    seek->to_queue->users--;
}

static fr_status begin_run(search *seek) {
    fr_budget *budget = fr_budget_swap(NULL); // engines and prepared weights are the session's
    fr_status status = find_engine(seek);
    fr_budget_swap(budget);
    count_run(seek);
    return status;
}

fr_status fr_slot_run(fr_slot *slot, ferrule_run *run) {
    fr_cache *cache = slot->cache;
    search seek = {.slot = slot, .inputs = fr_slot_inputs(slot, run->inputs, NULL), .stop = run->stop};
    if (!slot->targets[0].any_shape) signature_key(&seek); // outside the monitor
    FR_TRY(fr_tier_check(cache->tier));

    fr_monitor_enter(&cache->monitor);
    fr_status status = begin_run(&seek);
    fr_scratch surplus = {0};
    if (!status) {
        fr_scratch scratch = fr_scratch_pool_take(&cache->scratch);
        size_t taken_bytes = scratch.bytes;
        fr_monitor_leave(&cache->monitor);
        run->scratch = &scratch;
        status = fr_engine_run(&seek.found->engine, run);
        run->scratch = NULL;
        if (!status) status = fr_tier_check(cache->tier);
        fr_monitor_enter(&cache->monitor);
        surplus = fr_scratch_pool_give(&cache->scratch, scratch, taken_bytes, cache->slots.count);
    }
    // Inputs that proved wrong are left out, or no profile could be built from the recording.
    if (!status && cache->recording) status = fr_recording_add(&slot->shapes.recording, &seek.inputs);
    end_search(&seek, !status);
    fr_cache_leave(cache);
    if (surplus.data) fr_scratch_free(&surplus);
    return status;
}

fr_status fr_slot_build_profile(fr_slot *slot, const fr_profile *profile, bool unless_stored) {
    search seek = {.slot = slot, .inputs = profile->opt->inputs, .deliberate = profile, .unless_stored = unless_stored};
    fr_monitor_enter(&slot->cache->monitor);
    fr_status status = find_engine(&seek);
    if (seek.found) {
        // The engine may have been there before the profile was.
        seek.found->incidental = false;
        fr_profiles_mark_built(&slot->shapes.profiles, profile->key);
        fr_cache_queue_write(slot->cache, true);
    }
    end_search(&seek, !status);
    fr_cache_leave(slot->cache);
    return status;
}
