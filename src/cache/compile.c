// Making an entry's engine by compiling, loading or replanning it, now or in the background, and handling failures.
#include "base/admission.h"
#include "base/clock.h"
#include "base/log.h"
#include "cache/identity.h"
#include "cache/internal.h"

// The background queue holds this many compiles, plus one for each segment.
#define QUEUE_CAPACITY 16
// After a transient failure, such as a lack of memory, this many requests go by before the background tries again.
#define RETRY_AFTER_REQUESTS 50

void fr_cache_hurry(fr_cache *cache) {
    fr_monitor_leave(&cache->monitor);
    fr_worker_hurry(&cache->own_work);
    fr_monitor_enter(&cache->monitor);
}

void fr_cache_step_aside(fr_cache *cache) {
    bool has_core = fr_turn_has_core();
    if (has_core) fr_monitor_leave(&cache->monitor);
    fr_turn_step_aside();
    if (has_core) fr_monitor_enter(&cache->monitor);
}

fr_key fr_target_stored_key(fr_target *target, fr_key coverage) {
    if (fr_key_equal(target->stored_key, (fr_key){0})) {
        fr_monitor_leave(&target->slot->cache->monitor);
        fr_key key = fr_target_key(target->slot->segment, target->device);
        fr_monitor_enter(&target->slot->cache->monitor);
        target->stored_key = key;
    }
    return fr_key_join(target->stored_key, coverage);
}

// Lets go of the monitor meanwhile.
static bool tier_has(fr_target *target, fr_key coverage, bool saved) {
    fr_cache *cache = target->slot->cache;
    fr_key key = fr_target_stored_key(target, coverage);
    fr_monitor_leave(&cache->monitor);
    fr_turn_step_aside();
    bool has = fr_tier_has_engine(cache->tier, key, saved);
    fr_monitor_enter(&cache->monitor);
    return has;
}

void fr_entry_ask_tier(fr_entry *entry, fr_query *query) {
    fr_target *target = entry->target;
    bool saved = target->device->backend.save, prunes = fr_query_prunes(target, query);
    // What was stored for another coverage may do. Inside a profile, a target that replans can use the kernels of
    // `opt`, and one whose engines are not saved needs only the record that the profile was built. The record of an
    // engine with all outputs serves likewise.
    const fr_profile *profile = fr_profile_for(target, query);
    fr_key whole = fr_whole_coverage_key(target, query), sources[3] = {entry->coverage};
    size_t count = 1;
    if (profile && (target->replans || !saved))
        sources[count++] = target->replans ? fr_signature_key(&profile->opt->inputs) : profile->key;
    if (prunes && !saved) sources[count++] = whole;
    bool by_hints = target->kind == FR_RANGE_ENGINES && !profile;

    size_t found = count;
    if (fr_tier_is_on(target->slot->cache->tier) && (saved || target->has_quick_plans)) {
        if (by_hints && tier_has(target, FR_SERVES_HINTS_KEY, false)) target->serves_hints = true;
        for (found = 0; found < count && !tier_has(target, sources[found], saved);) found++;
        if (found == count && prunes && saved && tier_has(target, whole, true)) target->serves_all_outputs = true;
    }
    if (entry->in_tier != FR_TIER_UNASKED) return;
    entry->in_tier = found < count ? FR_TIER_HAS : FR_TIER_LACKS;
    entry->load_from = sources[found < count ? found : 0];
}

// ---- Failures ----

// Whether the inputs are at fault, so that any other backend would refuse them too.
static bool is_about_inputs(const fr_target *target, const ferrule_status *status) {
    ferrule_code code = ferrule_status_code(status);
    return target->kind == FR_EXACT_ENGINES && (code == FERRULE_INVALID_ARGUMENT || code == FERRULE_LIMIT_EXCEEDED);
}

// The caller holds the monitor, which this releases for a while.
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
    if (fr_failure_is_transient(status)) return status;
    // Before a compile is queued the stand-in has run these inputs, so they are not at fault.
    entry->falls_back = entry->in_background || !is_about_inputs(entry->target, status);
    if (entry->falls_back) {
        entry->target->slot->counts.failed_compiles++;
        blame_backend(entry->target, status);
    }
    entry->failure = status;
    return NULL;
}

// ---- Building ----

// One attempt to make an entry's engine.
typedef struct attempt {
    fr_action method;    // FR_COMPILE, FR_LOAD or FR_REPLAN
    fr_key stored_key;   // of what to load
    bool reuses_kernels; // that were compiled for another signature, so the job fails if it needs a new one
    fr_engine engine;
    bool compiled; // it cost a compile, as a load does if it has to prepare the weights again
} attempt;

static void log_build(const fr_entry *entry, const fr_coverage *coverage, const attempt *work, int64_t ns) {
    ferrule_log_level level = work->compiled || work->method == FR_LOAD ? FERRULE_LOG_INFO : FERRULE_LOG_DEBUG;
    if (!fr_log_enabled(level)) return;
    const fr_segment *segment = entry->target->slot->segment;
    const char *verb = work->compiled ? "compiled" : work->method == FR_LOAD ? "loaded" : "planned";
    fr_text text = {0};
    fr_signature_print(&coverage->signature->inputs, segment->graph, &text);
    fr_text_add_wanted(&text, entry->target->slot, fr_count_wanted(entry->target->slot, coverage->wanted));
    fr_log(level, "%s %s on %s in %.1f ms, for %s", verb, segment->name, entry->target->device->name, (double)ns / 1e6,
           text.failed ? "?" : text.chars);
    fr_text_free(&text);
}

// The caller does not hold the monitor.
static fr_status make_engine(const fr_entry *entry, const fr_coverage *coverage, attempt *work) {
    const fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    bool loading = work->method == FR_LOAD, from_blob = loading && target->device->backend.save;
    fr_blob blob = {0};
    if (from_blob && !fr_tier_load_engine(cache->tier, work->stored_key, &blob)) {
        return fr_error(FERRULE_IO_ERROR, "the saved engine cannot be read");
    }
    ferrule_job job = {.device = &target->for_jobs,
                       .layer_log = &target->slot->cache->layer_log,
                       .graph = target->prepared,
                       .segment = target->slot->segment->graph,
                       .gives_final_outputs = target->slot->segment->gives_final_outputs,
                       .quick = entry->quick || work->reuses_kernels,
                       .caches = target->caches,
                       .blob = blob.bytes,
                       .blob_size = blob.size};
    size_t fills = fr_prepared_count(cache->prepared).fills;
    fr_status status = fr_coverage_compile(coverage, &job, &work->engine);
    if (!status && (status = fr_mapping_check(blob.mapping))) fr_engine_release(&work->engine);
    fr_blob_close(&blob);
    // An engine for some outputs may need weights in a form that the stored engine with all of them did not.
    bool expects_forms = !coverage->wanted || fr_key_equal(entry->load_from, entry->coverage);
    bool prepared_again = loading && !from_blob && expects_forms && fr_prepared_count(cache->prepared).fills > fills;
    work->compiled = (work->method == FR_COMPILE && !entry->quick) || prepared_again;
    return status;
}

static void note_success(fr_entry *entry, const fr_coverage *coverage, const attempt *work, int64_t ns) {
    fr_slot *slot = entry->target->slot;
    fr_entry_fill(entry, &work->engine);
    entry->target->succeeded = true;
    if (entry->quick) return;
    entry->compiled = work->compiled;
    entry->incidental = work->method == FR_REPLAN || work->reuses_kernels;
    entry->exported = work->method == FR_LOAD && entry->target->device->backend.save;
    slot->counts.compiles += work->compiled;
    slot->counts.compile_ns += work->compiled ? ns : 0;
    slot->counts.disk_hits += work->method == FR_LOAD && !work->compiled;
    bool in_profile = !fr_key_equal(coverage->profile, (fr_key){0});
    slot->serving_compiles += work->method == FR_COMPILE && !in_profile;
    entry->target->serves_hints |= entry->target->kind == FR_RANGE_ENGINES && !in_profile;
    fr_profiles_mark_built(&slot->shapes.profiles, coverage->profile);
}

// A load or a replan that fails is no error, since the policy can still decide to compile.
static fr_status note_failure(fr_entry *entry, const fr_coverage *coverage, const attempt *work, fr_status status) {
    // Inputs of other lengths may be right, so the entry stays as it is.
    if (coverage->any_length && !entry->in_background && is_about_inputs(entry->target, status)) return status;
    if (work->method == FR_LOAD) {
        entry->in_tier = FR_TIER_LACKS;
        entry->target->tried = entry->target->succeeded;
    } else if (work->reuses_kernels) {
        entry->replan_failed = true;
    } else {
        return remember_failure(entry, status);
    }
    ferrule_status_free(status);
    return NULL;
}

static fr_status build(fr_entry *entry, const fr_coverage *coverage, fr_action method) {
    fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    entry->building = fr_claim_now();
    target->tried |= !entry->quick;
    bool loads_another = method == FR_LOAD && !fr_key_equal(entry->load_from, entry->coverage);
    attempt work = {method, .reuses_kernels = target->replans && (method == FR_REPLAN || loads_another)};
    if (method == FR_LOAD) work.stored_key = fr_target_stored_key(target, entry->load_from);

    int64_t start = fr_now_ns(), ns = 0;
    fr_status status = fr_target_prepare(target);
    if (!status) {
        fr_monitor_leave(&cache->monitor);
        status = make_engine(entry, coverage, &work);
        ns = fr_now_ns() - start;
        if (!status) log_build(entry, coverage, &work, ns);
        fr_monitor_enter(&cache->monitor);
    }
    if (status) {
        status = note_failure(entry, coverage, &work, status);
    } else {
        note_success(entry, coverage, &work, ns);
    }
    entry->building = 0;
    fr_monitor_notify(&cache->monitor);
    if (entry->engine.device) fr_cache_queue_write(cache, !entry->quick && !entry->incidental);
    return status;
}

fr_status fr_entry_build(fr_entry *entry, fr_query *query, fr_action method) {
    fr_coverage coverage;
    entry->in_background = false;
    fr_status status = fr_coverage_create(entry->target, query, &coverage);
    if (!status) status = build(entry, &coverage, method);
    fr_coverage_free(&coverage);
    return status;
}

// ---- In the background ----

typedef struct compile_task {
    fr_task task;
    fr_target *target;
    fr_key key; // of the entry, which may be evicted while the task waits
    fr_coverage coverage;
} compile_task;

// The caller holds the monitor, which this releases for a while.
static void warn_of_delay(fr_target *target, const ferrule_status *status) {
    if (target->warned_of_delay || ferrule_status_code(status) == FERRULE_CANCELLED) return;
    target->warned_of_delay = true;
    fr_monitor_leave(&target->slot->cache->monitor);
    fr_log(FERRULE_LOG_WARNING, "%s cannot build %s for now, so the stand-in goes on running it: %s",
           target->device->name, target->slot->segment->name, ferrule_status_message(status));
    fr_monitor_enter(&target->slot->cache->monitor);
}

static void compile_queued(const compile_task *queued) {
    fr_cache *cache = queued->target->slot->cache;
    fr_monitor_enter(&cache->monitor);
    fr_entry *entry = fr_entry_use(queued->target, queued->key, false);
    if (entry) {
        entry->queued = 0;
        if (!entry->engine.device && !entry->failure && !fr_claim_holds(entry->building) &&
            !fr_target_is_abandoned(queued->target)) {
            entry->in_background = true;
            fr_status status = build(entry, &queued->coverage, FR_COMPILE);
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
    fr_coverage_free(&queued->coverage);
    fr_free(queued);
}

void fr_entry_queue(fr_entry *entry, fr_query *query) {
    fr_target *target = entry->target;
    fr_cache *cache = target->slot->cache;
    if (entry->engine.device || fr_claim_holds(entry->queued) || fr_claim_holds(entry->building)) return;
    if (!fr_key_equal(fr_coverage_key(target, query), entry->coverage)) return; // the profiles have changed
    compile_task *queued = fr_alloc(1, sizeof *queued);
    if (!queued) return;
    *queued = (compile_task){{finish_compile_task}, target, entry->coverage};
    fr_status status = fr_coverage_create(target, query, &queued->coverage);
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

static fr_status try_compile(fr_target *target, fr_query *query) {
    if (fr_coverage_needs_values(target, &query->inputs)) return NULL;
    FR_TRY(fr_target_prepare(target));
    ferrule_job job = {.device = &target->for_jobs,
                       .layer_log = &target->slot->cache->layer_log,
                       .graph = target->prepared,
                       .segment = target->slot->segment->graph,
                       .gives_final_outputs = target->slot->segment->gives_final_outputs,
                       .quick = target->has_quick_plans,
                       .caches = target->caches};
    fr_coverage coverage;
    fr_status status = fr_coverage_create(target, query, &coverage);
    fr_monitor_leave(&target->slot->cache->monitor);
    fr_engine engine;
    if (!status) status = fr_coverage_compile(&coverage, &job, &engine);
    if (!status) fr_engine_release(&engine);
    fr_coverage_free(&coverage);
    fr_monitor_enter(&target->slot->cache->monitor);
    return status;
}

fr_status fr_slot_dry_run(fr_slot *slot, const fr_tensor *inputs) {
    fr_query query = {fr_slot_inputs(slot, NULL, inputs)};
    fr_status status = NULL;
    fr_monitor_enter(&slot->cache->monitor);
    for (fr_target *target = slot->targets; target < slot->targets + slot->segment->candidate_count; target++) {
        if (fr_target_is_abandoned(target)) continue;
        ferrule_status_free(status);
        status = try_compile(target, &query);
        if (!status || fr_failure_is_transient(status) || is_about_inputs(target, status)) break;
        blame_backend(target, status);
    }
    fr_monitor_leave(&slot->cache->monitor);
    return status;
}
