// Making an entry's engine: now or in the background, afresh or from the tier, and what follows if that fails.
#include "base/clock.h"
#include "base/log.h"
#include "cache/identity.h"
#include "cache/state.h"

// Beyond one for each segment.
#define QUEUE_CAPACITY 16
// After a passing fault, such as a lack of memory, this many requests go by before the background tries again.
#define RETRY_AFTER_REQUESTS 50

void fr_cache_hurry(fr_cache *cache) {
    fr_monitor_leave(&cache->monitor);
    fr_worker_hurry(&cache->own_work);
    fr_monitor_enter(&cache->monitor);
}

static fr_status prepare_target(fr_target *target) {
    fr_monitor *monitor = &target->slot->cache->monitor;
    if (fr_claim_holds(target->preparing)) fr_cache_hurry(target->slot->cache);
    while (fr_claim_holds(target->preparing)) fr_monitor_wait(monitor);
    if (target->prepared) return NULL;
    target->preparing = fr_claim_now();
    fr_monitor_leave(monitor);
    fr_graph *prepared;
    fr_status status = fr_engine_prepare(target->device, target->slot->segment->graph, &prepared);
    fr_monitor_enter(monitor);
    if (!status) target->prepared = prepared;
    target->preparing = 0;
    fr_monitor_notify(monitor);
    return status;
}

fr_key fr_target_stored_key(fr_target *target, fr_key variant) {
    if (fr_key_equal(target->stored_key, (fr_key){0})) {
        fr_monitor_leave(&target->slot->cache->monitor);
        fr_key key = fr_target_key(target->slot->segment, target->device);
        fr_monitor_enter(&target->slot->cache->monitor);
        target->stored_key = key;
    }
    return fr_key_join(target->stored_key, variant);
}

void fr_entry_ask_tier(fr_entry *entry, const fr_key *profile) {
    fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    bool saved = target->device->backend.save, has = false, range_has = false;
    if (fr_tier_is_on(cache->tier) && (saved || target->has_quick_plans)) {
        fr_key key = fr_target_stored_key(target, entry->variant);
        fr_key range_key = profile && (!saved || target->replans) ? fr_target_stored_key(target, *profile) : key;
        fr_monitor_leave(&cache->monitor);
        has = fr_tier_has_engine(cache->tier, key, saved);
        range_has = !has && !fr_key_equal(range_key, key) && fr_tier_has_engine(cache->tier, range_key, saved);
        fr_monitor_enter(&cache->monitor);
    }
    if (entry->in_tier != FR_TIER_UNASKED) return;
    entry->in_tier = has || range_has ? FR_TIER_HAS : FR_TIER_LACKS;
    entry->stored_variant = range_has && target->replans ? *profile : entry->variant;
}

// ---- Failures ----

// It says nothing about the backend or the signature, and may not come again.
static bool is_passing(const ferrule_status *status) {
    ferrule_code code = ferrule_status_code(status);
    return code == FERRULE_OUT_OF_MEMORY || code == FERRULE_CANCELLED || code == FERRULE_IO_ERROR;
}

// Another backend would refuse these inputs too.
static bool is_about_inputs(const fr_target *target, const ferrule_status *status) {
    ferrule_code code = ferrule_status_code(status);
    return !target->any_shape && (code == FERRULE_INVALID_ARGUMENT || code == FERRULE_LIMIT_EXCEEDED);
}

// With the monitor held, which it lets go of meanwhile.
static void blame_backend(fr_target *target, const ferrule_status *status) {
    if (target->failure) return;
    target->failure = fr_status_copy(status);
    const fr_segment *segment = target->slot->segment;
    if (target->index + 1 >= segment->candidate_count) return;
    fr_monitor_leave(&target->slot->cache->monitor);
    fr_log(FERRULE_LOG_WARNING, "%s failed to build %s, which goes to %s instead: %s", target->device->name,
           segment->name, segment->candidates[target->index + 1]->name, ferrule_status_message(status));
    fr_monitor_enter(&target->slot->cache->monitor);
}

static fr_status remember_failure(fr_entry *entry, fr_status status) {
    if (is_passing(status)) return status;
    // Before a compile is queued the stand-in has run these inputs, so they are not at fault.
    entry->passes_on = entry->in_background || !is_about_inputs(entry->target, status);
    if (entry->passes_on) {
        entry->target->slot->counts.failed_compiles++;
        blame_backend(entry->target, status);
    }
    entry->failure = status;
    return NULL;
}

// ---- Building ----

// What a build needs, copied so that the monitor can be let go of.
typedef struct order {
    fr_signature *signature;
    fr_range *ranges; // may be NULL
    fr_key profile_key;
    fr_motive motive;
} order;

static void free_order(order *work) {
    fr_free(work->signature);
    fr_free(work->ranges);
}

// The caller frees it, even on failure.
static fr_status make_order(const fr_target *target, const fr_inputs *inputs, const fr_profile *profile,
                            fr_motive motive, order *work) {
    bool ranged = profile && target->any_shape;
    *work = (order){.profile_key = profile ? profile->key : (fr_key){0}, .motive = motive};
    FR_NEED(work->signature = fr_signature_create(ranged ? &profile->opt->inputs : inputs));
    if (!ranged) return NULL;
    FR_NEED(work->ranges = fr_alloc(inputs->count, sizeof *work->ranges));
    for (size_t i = 0; i < inputs->count; i++) {
        work->ranges[i] =
            (fr_range){profile->min->tensors[i].shape, profile->opt->tensors[i].shape, profile->max->tensors[i].shape};
    }
    return NULL;
}

static void log_build(const fr_entry *entry, const order *work, bool compiled, int64_t ns) {
    ferrule_log_level level = compiled || work->motive == FR_FROM_TIER ? FERRULE_LOG_INFO : FERRULE_LOG_DEBUG;
    if (!fr_log_enabled(level)) return;
    const fr_segment *segment = entry->target->slot->segment;
    const char *verb = compiled ? "compiled" : level == FERRULE_LOG_INFO ? "loaded" : "planned";
    fr_text text = {0};
    fr_signature_print(&work->signature->inputs, segment->graph, &text);
    fr_log(level, "%s %s on %s in %.1f ms, for %s", verb, segment->name, entry->target->device->name, (double)ns / 1e6,
           text.failed ? "?" : text.chars);
    fr_text_free(&text);
}

// Whether the engine is to be made from kernels that were compiled for another signature.
static bool is_replanned(const fr_entry *entry, const order *work) {
    bool borrows = work->motive == FR_FROM_TIER && !fr_key_equal(entry->stored_variant, entry->variant);
    return entry->target->replans && (borrows || work->motive == FR_WITHIN_PROFILE);
}

// Without the monitor. An engine that is planned again counts as loaded only if its weights were at hand.
static fr_status make_engine(const fr_entry *entry, const order *work, fr_key stored_key, fr_engine *engine,
                             bool *compiled) {
    const fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    bool loading = work->motive == FR_FROM_TIER, from_blob = loading && target->device->backend.save;
    fr_blob blob = {0};
    if (from_blob && !fr_tier_load_engine(cache->tier, stored_key, &blob)) {
        return fr_error(FERRULE_IO_ERROR, "the saved engine cannot be read");
    }
    ferrule_job job = {.device = target->device,
                       .graph = target->prepared,
                       .quick = entry->quick || is_replanned(entry, work),
                       .ranges = work->ranges,
                       .blob = blob.bytes,
                       .blob_size = blob.size};
    size_t fills = fr_prepared_count(cache->prepared).fills;
    fr_status status = fr_engine_compile(&job, work->signature->tensors, engine);
    if (!status && (status = fr_mapping_check(blob.mapping))) fr_engine_release(engine);
    fr_blob_close(&blob);
    bool refilled = !from_blob && fr_prepared_count(cache->prepared).fills > fills;
    *compiled = !entry->quick && work->motive != FR_WITHIN_PROFILE && (!loading || refilled);
    return status;
}

static void note_success(fr_entry *entry, const order *work, bool compiled, int64_t ns) {
    fr_slot *slot = entry->target->slot;
    entry->target->succeeded = true;
    if (entry->quick) return;
    entry->incidental = work->motive == FR_WITHIN_PROFILE || is_replanned(entry, work);
    entry->exported = work->motive == FR_FROM_TIER && entry->target->device->backend.save;
    slot->counts.compiles += compiled;
    slot->counts.compile_ns += compiled ? ns : 0;
    slot->counts.disk_hits += !compiled && work->motive == FR_FROM_TIER;
    slot->serving_compiles += work->motive == FR_FOR_REQUESTS;
    fr_profiles_mark_built(&slot->shapes.profiles, work->profile_key);
}

static fr_status carry_out(fr_entry *entry, const order *work, bool *compiled) {
    fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    entry->building = fr_claim_now();
    target->tried |= !entry->quick;
    bool loading = work->motive == FR_FROM_TIER;
    fr_key stored_key = loading ? fr_target_stored_key(target, entry->stored_variant) : (fr_key){0};

    int64_t start = fr_now_ns(), ns = 0;
    fr_engine engine;
    *compiled = false;
    fr_status status = prepare_target(target);
    if (!status) {
        fr_monitor_leave(&cache->monitor);
        status = make_engine(entry, work, stored_key, &engine, compiled);
        ns = fr_now_ns() - start;
        if (!status) log_build(entry, work, *compiled, ns);
        fr_monitor_enter(&cache->monitor);
    }
    if (!status) {
        fr_entry_fill(entry, &engine);
        note_success(entry, work, *compiled, ns);
    } else if (loading) {
        ferrule_status_free(status);
        status = NULL;
        entry->in_tier = FR_TIER_LACKS;
        target->tried = target->succeeded;
    } else if (is_replanned(entry, work)) {
        ferrule_status_free(status);
        status = NULL;
        entry->needs_compile = true;
    } else {
        status = remember_failure(entry, status);
    }
    entry->building = 0;
    fr_monitor_notify(&cache->monitor);
    if (entry->engine.device) fr_cache_queue_write(cache, !entry->quick && !entry->incidental);
    return status;
}

fr_status fr_entry_build(fr_entry *entry, const fr_inputs *inputs, const fr_profile *profile, fr_motive motive,
                         bool *compiled) {
    order work;
    entry->in_background = false;
    fr_status status = make_order(entry->target, inputs, profile, motive, &work);
    if (!status) status = carry_out(entry, &work, compiled);
    free_order(&work);
    return status;
}

// ---- In the background ----

typedef struct compile_task {
    fr_task task;
    fr_target *target;
    fr_key variant;
    order work;
} compile_task;

// With the monitor held, which it lets go of meanwhile.
static void warn_of_delay(fr_target *target, const ferrule_status *status) {
    if (target->delayed || ferrule_status_code(status) == FERRULE_CANCELLED) return;
    target->delayed = true;
    fr_monitor_leave(&target->slot->cache->monitor);
    fr_log(FERRULE_LOG_WARNING, "%s cannot build %s for now, so the stand-in goes on running it: %s",
           target->device->name, target->slot->segment->name, ferrule_status_message(status));
    fr_monitor_enter(&target->slot->cache->monitor);
}

static void compile_queued(const compile_task *queued) {
    fr_cache *cache = queued->target->slot->cache;
    fr_monitor_enter(&cache->monitor);
    fr_entry *entry = fr_entry_use(queued->target, queued->variant, false);
    if (entry) {
        entry->queued = 0;
        if (!entry->engine.device && !entry->failure && !fr_claim_holds(entry->building) &&
            !fr_target_is_abandoned(queued->target)) {
            bool compiled;
            entry->in_background = true;
            fr_status status = carry_out(entry, &queued->work, &compiled);
            if (status) {
                entry->requests = -RETRY_AFTER_REQUESTS;
                warn_of_delay(queued->target, status);
            }
            ferrule_status_free(status);
        }
        entry->users--;
    }
    fr_cache_leave(cache);
}

static void finish_compile_task(fr_task *task, bool dropped) {
    compile_task *queued = (compile_task *)task;
    if (!dropped) compile_queued(queued);
    free_order(&queued->work);
    fr_free(queued);
}

void fr_entry_queue(fr_entry *entry, const fr_inputs *inputs, const fr_profile *profile, fr_motive motive) {
    fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    if (entry->engine.device || fr_claim_holds(entry->queued) || fr_claim_holds(entry->building)) return;
    compile_task *queued = fr_alloc(1, sizeof *queued);
    if (!queued) return;
    *queued = (compile_task){{finish_compile_task}, target, entry->variant};
    fr_status status = make_order(target, inputs, profile, motive, &queued->work);
    ferrule_status_free(status);

    bool was_tried = target->tried;
    size_t capacity = QUEUE_CAPACITY + cache->slots.count;
    entry->queued = fr_claim_now();
    target->tried = true;
    fr_monitor_leave(&cache->monitor);
    fr_worker *worker = target->has_quick_plans ? &cache->own_work : &cache->vendor_work;
    bool accepted = !status && fr_worker_submit(worker, &queued->task, capacity);
    if (!accepted) finish_compile_task(&queued->task, true);
    fr_monitor_enter(&cache->monitor);
    if (accepted) return;
    entry->queued = 0;
    target->tried = was_tried;
}

// ---- Dry runs ----

static fr_status try_compile(fr_target *target, const fr_tensor *inputs) {
    FR_TRY(prepare_target(target));
    ferrule_job job = {.device = target->device, .graph = target->prepared, .quick = target->has_quick_plans};
    fr_monitor_leave(&target->slot->cache->monitor);
    fr_engine engine;
    fr_status status = fr_engine_compile(&job, inputs, &engine);
    if (!status) fr_engine_release(&engine);
    fr_monitor_enter(&target->slot->cache->monitor);
    return status;
}

fr_status fr_slot_dry_run(fr_slot *slot, const fr_tensor *inputs) {
    fr_status status = NULL;
    fr_monitor_enter(&slot->cache->monitor);
    for (fr_target *target = slot->targets; target < slot->targets + slot->segment->candidate_count; target++) {
        if (fr_target_is_abandoned(target)) continue;
        ferrule_status_free(status);
        status = try_compile(target, inputs);
        if (!status || is_passing(status) || is_about_inputs(target, status)) break;
        blame_backend(target, status);
    }
    fr_monitor_leave(&slot->cache->monitor);
    return status;
}
