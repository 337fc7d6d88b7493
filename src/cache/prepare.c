// Preparing a segment for one of its devices, which is done once, before its first engine there.
#include "backend/prelude.h"
#include "cache/internal.h"

// The caller does not hold the monitor.
static fr_status prepare_segment(const fr_target *target, fr_graph **prepared, fr_cache_input **caches) {
    const fr_segment *segment = target->slot->segment;
    FR_TRY(fr_engine_prepare(target->device, segment->graph, NULL, prepared));
    if (!fr_device_takes_caches(target->device)) return NULL;
    FR_NEED(*caches = fr_alloc(segment->graph->inputs.count, sizeof **caches));
    return fr_device_cache_inputs(target->device, *prepared, segment->keyed_inputs, *caches);
}

fr_status fr_target_prepare(fr_target *target) {
    fr_monitor *monitor = &target->slot->cache->monitor;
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
