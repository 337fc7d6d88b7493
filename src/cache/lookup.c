// Finding what a request runs, by carrying out the decisions of policy.c, and running it.
#include "base/admission.h"
#include "base/clock.h"
#include "cache/internal.h"
#include "graph/finite.h"
#include "graph/pointer_buffer.h"

#define CANCEL_POLL_NS 20000000

// One search for an engine. Its functions hold the monitor, and the slow ones let go of it meanwhile.
typedef struct search {
    fr_slot *slot;
    fr_query query;
    fr_stop stop;
    int first_candidate;

    fr_entry *found;         // what to run, with the search as one of its users
    fr_entry *to_queue;      // what to compile after the run, likewise
    const char *miss_reason; // NULL for a hit
} search;

// Waits a little for the thread that is building the entry.
static fr_status await_build(const search *seek, const fr_entry *entry) {
    fr_cache *cache = seek->slot->cache;
    fr_cache_step_aside(cache);
    if (entry->in_background && entry->target->has_quick_plans) fr_cache_hurry(cache);
    if (fr_claim_holds(entry->building)) fr_monitor_wait_until(&cache->monitor, fr_now_ns() + CANCEL_POLL_NS);
    return fr_stop_check(seek->stop);
}

// ---- Stand-ins ----

static fr_target *stand_in_for(const search *seek, fr_target *target) {
    fr_slot *slot = seek->slot;
    fr_compile_mode mode = slot->cache->settings->compile_mode;
    if (seek->query.profile_to_build || mode == FR_COMPILE_STRICT) return NULL;
    if (slot->stand_in && slot->stand_in->index >= target->index) return slot->stand_in;
    return mode == FR_COMPILE_FROZEN && target->has_quick_plans ? target : NULL;
}

static fr_status await_plan(search *seek, fr_entry *plan) {
    while (!plan->engine.device && !plan->failure) {
        FR_TRY(fr_claim_holds(plan->building) ? await_build(seek, plan)
                                              : fr_entry_build(plan, &seek->query, FR_COMPILE));
    }
    return plan->failure && !plan->falls_back ? fr_status_copy(plan->failure) : NULL;
}

// Finds nothing if the stand-in's backend fails to plan these inputs. Then, if `entry` is for the same backend, it
// gets that failure too.
static fr_status find_plan(search *seek, fr_target *stand_in, fr_entry *entry) {
    FR_TRY(fr_target_find_caches(stand_in));
    fr_entry *plan = fr_entry_use(stand_in, fr_coverage_key(stand_in, &seek->query), true);
    FR_NEED(plan);
    fr_status status = await_plan(seek, plan);
    if (plan->engine.device) {
        seek->found = plan;
        return status;
    }
    if (!status && stand_in == entry->target && !entry->failure && !fr_claim_holds(entry->building)) {
        entry->failure = fr_status_copy(plan->failure);
        entry->falls_back = true;
    }
    plan->users--;
    return status;
}

// ---- Searching ----

static fr_status frozen_error(const search *seek, const fr_target *target) {
    fr_text text = {0};
    fr_signature_print(&seek->query.inputs, seek->slot->segment->graph, &text);
    fr_status status = fr_error(FERRULE_UNSUPPORTED,
                                "compile_mode is frozen, and %s has no engine for %s; build a profile that covers "
                                "these inputs, or add cpu to the backends as a stand-in",
                                target->device->name, text.failed ? "these inputs" : text.chars);
    fr_text_free(&text);
    return status;
}

static fr_entry *add_user(fr_entry *entry) {
    entry->users++;
    return entry;
}

static void note_outputs(fr_target *target, const fr_query *query) {
    if (fr_query_prunes(target, query) && fr_key_equal(target->first_outputs, (fr_key){0}))
        target->first_outputs = query->wanted_key;
    target->serves_all_outputs |=
        !fr_query_prunes(target, query) || !fr_key_equal(target->first_outputs, query->wanted_key);
}

// Carries out the policy's decisions until there is something to run, or until one sends the search to another entry.
// `action` gets the last decision.
static fr_status resolve_miss(search *seek, fr_entry *entry, fr_action *action) {
    fr_target *stand_in = stand_in_for(seek, entry->target);
    entry->requests++;
    note_outputs(entry->target, &seek->query);
    while (!seek->found) {
        fr_decision decision = fr_decide(entry, &seek->query, stand_in);
        if (decision.miss_reason) seek->miss_reason = decision.miss_reason;
        switch (*action = decision.action) {
        case FR_USE_ENGINE: seek->found = add_user(entry); break;
        case FR_FAIL: return fr_status_copy(entry->failure);
        case FR_REFUSE: return frozen_error(seek, entry->target);
        case FR_TRY_NEXT_CANDIDATE:
        case FR_LOOK_AGAIN:
        case FR_SKIP: return NULL;
        case FR_WAIT: FR_TRY(await_build(seek, entry)); break;
        case FR_WIDEN: FR_TRY(fr_coverage_widen(entry->target, &seek->query)); break;
        case FR_TAKE_ALL_OUTPUTS:
            seek->query.unpruned = entry->target;
            *action = FR_LOOK_AGAIN;
            return NULL;
        case FR_ASK_TIER: fr_entry_ask_tier(entry, &seek->query); break;
        case FR_REPLAN:
        case FR_LOAD:
        case FR_COMPILE:
            FR_TRY(fr_entry_build(entry, &seek->query, *action));
            if (entry->compiled && !seek->miss_reason) seek->miss_reason = "prepared weights had to be made again";
            break;
        case FR_STAND_IN:
        case FR_STAND_IN_AND_QUEUE:
            FR_TRY(find_plan(seek, stand_in, entry));
            if (!seek->found) stand_in = NULL; // it cannot plan these inputs, so decide again without it
            if (seek->found && *action == FR_STAND_IN_AND_QUEUE) seek->to_queue = add_user(entry);
        }
    }
    return NULL;
}

// Inputs that break what a rewrite assumed are no sample of every length, but an engine for their exact shapes may do
// without that rewrite.
static bool may_fit_exact_engine(const search *seek, const fr_target *target, const ferrule_status *failure) {
    const fr_target *stand_in = seek->slot->stand_in;
    return ferrule_status_code(failure) == FERRULE_INVALID_ARGUMENT && !seek->query.is_declined &&
           (target->any_length || (stand_in && stand_in->any_length));
}

static fr_status find_engine(search *seek) {
    for (fr_target *target = seek->slot->targets + seek->first_candidate;;) {
        while (fr_target_is_abandoned(target)) target++;
        FR_TRY(fr_target_find_caches(target));
        fr_entry *entry = fr_entry_use(target, fr_coverage_key(target, &seek->query), false);
        FR_NEED(entry);
        if (entry->engine.device) {
            seek->found = entry;
            return NULL;
        }
        fr_action last = FR_USE_ENGINE;
        fr_status status = resolve_miss(seek, entry, &last);
        entry->users--;
        if (may_fit_exact_engine(seek, target, status)) {
            ferrule_status_free(status);
            seek->query.is_declined = true;
            seek->miss_reason = NULL;
            continue;
        }
        if (last != FR_TRY_NEXT_CANDIDATE && last != FR_LOOK_AGAIN) return status;
        target += last == FR_TRY_NEXT_CANDIDATE;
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
    slot->miss_outputs = fr_count_wanted(slot, seek->query.wanted);
    if (slot->miss_signature && fr_key_equal(slot->miss_key, fr_query_signature(&seek->query))) return;
    fr_free(slot->miss_signature);
    slot->miss_signature = fr_signature_create(&seek->query.inputs);
    slot->miss_key = fr_query_signature(&seek->query);
}

// A run that is declined is counted again, with the engine that serves it.
static void uncount_run(const search *seek) {
    fr_counts *counts = &seek->slot->counts;
    counts->hits -= !seek->miss_reason;
    counts->misses -= seek->miss_reason != NULL;
    counts->stand_in_runs -= seek->miss_reason && seek->found->quick;
}

// A compile is queued after the stand-in has run, so that it does not compete with the request that asked for it.
static void end_search(search *seek, bool succeeded) {
    if (seek->found) seek->found->users--;
    if (!seek->to_queue) return;
    if (succeeded) fr_entry_queue(seek->to_queue, &seek->query);
    seek->to_queue->users--;
}

static fr_status begin_run(search *seek) {
    fr_budget *budget = fr_budget_swap(NULL); // engines and prepared weights are not charged to the run
    fr_status status = find_engine(seek);
    fr_budget_swap(budget);
    count_run(seek);
    return status;
}

// The session lets a present go into its past's memory only because the segment's own device can append in place.
static bool may_overwrite_inputs(const fr_slot *slot, const fr_entry *entry) {
    const fr_cache_input *caches =
        entry->target == slot->targets && entry->engine.caches ? NULL : slot->targets->caches;
    for (size_t i = 0; caches && i < slot->segment->graph->inputs.count; i++) {
        if (caches[i].port.in_place) return true;
    }
    return false;
}

// An engine for any shape has none to count its work from. Plain loops are this much slower than a product.
#define INTERPRETED_WORK_PER_ELEMENT 100

static double interpreted_work(const fr_slot *slot, const ferrule_run *run) {
    double elements = 0;
    for (size_t i = 0; i < run->input_count; i++) elements += (double)ferrule_tensor_count(run->inputs[i]);
    return INTERPRETED_WORK_PER_ELEMENT * elements * (double)slot->segment->graph->nodes.count;
}

// Only cpu and reference take a core. Any other backend has threads or a device of its own, and may block. A run waits
// before it takes scratch memory, so that there is no more of that than there are cores.
static fr_status await_core(const search *seek, const ferrule_run *run) {
    fr_cache *cache = seek->slot->cache;
    const fr_engine *engine = &seek->found->engine;
    bool interprets = seek->found->target->is_interpreter;
    if (!interprets && !seek->found->target->is_cpu) {
        fr_cache_step_aside(cache);
    } else if (fr_turn_expect(seek->found->target->kind == FR_EXACT_ENGINES ? engine->work
                                                                            : interpreted_work(seek->slot, run))) {
        fr_monitor_leave(&cache->monitor);
        fr_status status = fr_turn_check();
        fr_monitor_enter(&cache->monitor);
        return status;
    }
    return NULL;
}

static fr_status find_and_run(fr_slot *slot, ferrule_run *run, int first_candidate) {
    fr_cache *cache = slot->cache;
    search seek = {.slot = slot, .query.inputs = fr_slot_inputs(slot, run->inputs, NULL), .stop = run->stop};
    seek.first_candidate = first_candidate;
    seek.query.is_declined = run->is_declined;
    run->is_declined = false;
    seek.query.wanted = run->wanted;
    if (run->wanted) seek.query.wanted_key = fr_key_bytes((fr_key){0}, run->wanted, run->output_count * sizeof(bool));
    if (slot->targets[0].kind == FR_EXACT_ENGINES) fr_query_signature(&seek.query); // hashed outside the monitor
    FR_TRY(fr_tier_check(cache->tier));

    fr_monitor_enter(&cache->monitor);
    fr_status status = begin_run(&seek);
    if (!status) status = await_core(&seek, run);
    fr_scratch surplus = {0};
    if (!status) {
        fr_scratch scratch = fr_scratch_pool_take(&cache->scratch);
        size_t taken_bytes = scratch.bytes;
        if (may_overwrite_inputs(slot, seek.found)) run->destinations = NULL;
        fr_monitor_leave(&cache->monitor);
        run->scratch = &scratch;
        status = fr_engine_run(&seek.found->engine, run);
        run->scratch = NULL;
        if (!status) status = fr_tier_check(cache->tier);
        fr_monitor_enter(&cache->monitor);
        surplus = fr_scratch_pool_give(&cache->scratch, scratch, taken_bytes, cache->slots.count);
    }
    if (run->is_declined) uncount_run(&seek);
    // Inputs are recorded only if the whole segment took them, or a profile that held them might not be built.
    if (!status && !run->is_declined && !run->wanted && cache->recording)
        status = fr_recording_add(&slot->shapes.recording, &seek.query.inputs);
    end_search(&seek, !status && !run->is_declined);
    fr_cache_leave(cache);
    if (surplus.data) fr_scratch_free(&surplus);
    return status;
}

// Runtimes differ on empty tensors, and on how far a NaN or an infinity spreads.
static bool has_ordinary_inputs(const ferrule_run *run) {
    for (size_t i = 0; i < run->input_count; i++) {
        const ferrule_value *input = run->inputs[i];
        if (input->kind != FERRULE_TENSOR || input->place.space || input->paged) continue;
        if (!ferrule_tensor_count(input) || !fr_tensor_is_finite(&input->tensor)) return false;
    }
    return true;
}

// A failed run is repeated on `reference`, which gives either the answer or Ferrule's own error for such inputs.
static fr_status run_reference_work(fr_slot *slot, ferrule_run *run) {
    if (has_ordinary_inputs(run)) {
        fr_status status = find_and_run(slot, run, 0);
        if (ferrule_status_code(status) != FERRULE_BACKEND_ERROR) return status;
        ferrule_status_free(status);
        fr_values_clear(run->outputs, run->output_count);
    }
    return find_and_run(slot, run, 1);
}

fr_status fr_slot_run(fr_slot *slot, ferrule_run *run) {
    if (slot->segment->is_reference_work) return run_reference_work(slot, run);
    FR_TRY(find_and_run(slot, run, 0));
    return run->is_declined ? find_and_run(slot, run, 0) : NULL;
}

fr_status fr_slot_build_profile(fr_slot *slot, const fr_profile *profile, bool unless_stored) {
    search seek = {.slot = slot,
                   .query = {profile->opt->inputs, .profile_to_build = profile, .unless_stored = unless_stored}};
    fr_monitor_enter(&slot->cache->monitor);
    fr_status status = find_engine(&seek);
    if (seek.found) {
        // An engine that was replanned before this profile existed is now worth storing.
        seek.found->incidental = false;
        fr_profiles_mark_built(&slot->shapes.profiles, profile->key);
        fr_cache_queue_write(slot->cache, true);
    }
    end_search(&seek, !status);
    fr_cache_leave(slot->cache);
    return status;
}
