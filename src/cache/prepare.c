// Preparing a segment for one of its devices, which is done once, before its first engine there.
#include "backend/prelude.h"
#include "cache/internal.h"

// The caller does not hold the monitor.
static fr_status prepare_segment(const fr_target *target, fr_graph **prepared, fr_cache_input **caches) {
    const fr_segment *segment = target->slot->segment;
    FR_TRY(fr_engine_prepare(&target->for_jobs, segment->graph, NULL, prepared));
    if (!fr_device_takes_caches(target->device)) return NULL;
    FR_NEED(*caches = fr_alloc(segment->graph->inputs.count, sizeof **caches));
    return fr_device_cache_inputs(target->device, *prepared, segment->keyed_inputs, *caches);
}

// Every compile begins here, so this is where a run that makes one gives up its core.
fr_status fr_target_prepare(fr_target *target) {
    fr_monitor *monitor = &target->slot->cache->monitor;
    fr_cache_step_aside(target->slot->cache);
    if (fr_claim_holds(target->preparing)) fr_cache_hurry(target->slot->cache);
    while (fr_claim_holds(target->preparing)) fr_monitor_wait(monitor);
    if (target->prepared) return NULL;
    target->preparing = fr_claim_now();
    fr_monitor_leave(monitor);
    fr_graph *prepared = NULL;
    fr_cache_input *caches = NULL;
    fr_status status = prepare_segment(target, &prepared, &caches);
    if (status) {
        fr_graph_free(prepared);
        fr_free(caches);
    }
    fr_monitor_enter(monitor);
    if (!status) {
        target->prepared = prepared;
        target->caches = caches;
        target->any_length = fr_anything_varies(caches, prepared->inputs.count);
    }
    target->preparing = 0;
    fr_monitor_notify(monitor);
    return status;
}

// Any other failure to prepare comes again when an engine is built, and is dealt with there.
fr_status fr_target_find_caches(fr_target *target) {
    if (target->prepared || target->failure || !fr_device_takes_caches(target->device)) return NULL;
    fr_status status = fr_target_prepare(target);
    if (status && fr_failure_is_transient(status)) return status;
    ferrule_status_free(status);
    return NULL;
}

fr_status fr_slot_cache_inputs(fr_slot *slot, const fr_cache_input **inputs) {
    fr_monitor_enter(&slot->cache->monitor);
    fr_budget *budget = fr_budget_swap(NULL);
    fr_status status = fr_target_find_caches(slot->targets);
    fr_budget_swap(budget);
    *inputs = slot->targets->caches;
    fr_monitor_leave(&slot->cache->monitor);
    return status;
}

// A rewrite may join nodes, so that an output comes to depend on more inputs than the segment's own graph shows. So
// the result is `complete` only if every target that rewrites could be prepared.
static fr_status find_dependents(fr_slot *slot, fr_dependents *dependents, bool *complete) {
    fr_cache *cache = slot->cache;
    FR_TRY(fr_dependents_add(dependents, slot->segment->graph));
    for (fr_target *target = slot->targets; *complete && target < slot->targets + slot->target_count; target++) {
        if (target->is_interpreter) continue;
        fr_monitor_enter(&cache->monitor);
        fr_status status = fr_target_find_caches(target);
        const fr_graph *prepared = target->prepared;
        fr_monitor_leave(&cache->monitor);
        FR_TRY(status);
        *complete = prepared;
        if (prepared) FR_TRY(fr_dependents_add(dependents, prepared));
    }
    return NULL;
}

static fr_status make_dependents(fr_slot *slot) {
    fr_dependents *made = fr_dependents_create(slot->segment->graph), *earlier = NULL;
    FR_NEED(made);
    bool complete = true;
    fr_status status = find_dependents(slot, made, &complete);
    if (status || !complete || !atomic_compare_exchange_strong(&slot->dependents, &earlier, made)) fr_free(made);
    return status;
}

fr_status fr_slot_drop_unread_inputs(fr_slot *slot, const bool *wanted, bool *inputs) {
    // Any backend but cpu and reference may be given all outputs to compute, and then needs every input.
    for (const fr_target *target = slot->targets; target < slot->targets + slot->target_count; target++) {
        if (!target->is_cpu && !target->is_interpreter) return NULL;
    }
    if (!slot->dependents) {
        fr_budget *budget = fr_budget_swap(NULL);
        fr_status status = make_dependents(slot);
        fr_budget_swap(budget);
        FR_TRY(status);
    }
    if (slot->dependents) fr_dependents_find_inputs(slot->dependents, wanted, inputs);
    return NULL;
}
