// Creating and freeing a cache and its slots.
#include <malloc.h>

#include "backend/prelude.h"
#include "backend/sizing.h"
#include "cache/internal.h"

fr_status fr_cache_create(const fr_settings *settings, const fr_model *model, fr_prepared *prepared, fr_cache **cache) {
    *cache = NULL;
    fr_cache *made = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    fr_status status = fr_tier_create(settings, model, prepared, &made->tier);
    if (status) {
        fr_free(made);
        return status;
    }
    made->settings = settings;
    made->model = model;
    made->prepared = prepared;
    fr_monitor_init(&made->monitor);
    fr_layer_log_init(&made->layer_log);
    fr_worker_init(&made->own_work, true);
    fr_worker_init(&made->vendor_work, false);
    *cache = made;
    return NULL;
}

// `reference` stands in for no other backend, but its compiles cost next to nothing.
static bool has_quick_plans(const ferrule_device *device) {
    return fr_device_has(device, FERRULE_BACKEND_QUICK_PLANS) || fr_device_is_reference(device);
}

static fr_engine_kind engine_kind(const ferrule_device *device, const fr_segment *segment) {
    if (fr_device_specialises(device, segment->graph)) return FR_EXACT_ENGINES;
    return fr_device_has(device, FERRULE_BACKEND_RANGES) ? FR_RANGE_ENGINES : FR_ANY_SHAPE_ENGINES;
}

static fr_target *add_target(fr_slot *slot, const ferrule_device *device) {
    fr_target *target = &slot->targets[slot->target_count];
    *target = (fr_target){.slot = slot,
                          .device = device,
                          .index = slot->target_count++,
                          .kind = engine_kind(device, slot->segment),
                          .is_cpu = fr_device_takes_caches(device),
                          .is_interpreter = fr_device_is_reference(device),
                          .has_quick_plans = has_quick_plans(device),
                          .replans = fr_device_has(device, FERRULE_BACKEND_REPLANS),
                          .salt = fr_key_int((fr_key){0}, (intptr_t)target)};
    target->for_jobs = *device;
    target->for_jobs.prepared = slot->cache->prepared;
    return target;
}

fr_status fr_cache_add_segment(fr_cache *cache, const fr_segment *segment, fr_slot **slot) {
    fr_slot *made = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    made->cache = cache;
    made->segment = segment;
    for (int i = 0; i < segment->candidate_count; i++) {
        fr_target *target = add_target(made, segment->candidates[i]);
        if (target->device == segment->stand_in) made->stand_in = target;
    }
    if (segment->stand_in && !made->stand_in) made->stand_in = add_target(made, segment->stand_in);

    fr_monitor_enter(&cache->monitor);
    if (cache->slots.count == 0) fr_tier_set_pool(cache->tier, segment->candidates[0]->pool);
    bool added = FR_PUSH(NULL, cache->slots, made);
    fr_monitor_leave(&cache->monitor);
    if (!added) {
        fr_free(made);
        return fr_out_of_memory();
    }
    *slot = made;
    return NULL;
}

static void free_shapes(fr_shapes *shapes) {
    fr_recording_free(&shapes->recording);
    fr_profiles_free(&shapes->profiles);
}

static void free_slot(fr_slot *slot) {
    for (int i = 0; i < slot->target_count; i++) {
        fr_graph_free(slot->targets[i].prepared);
        fr_free(slot->targets[i].caches);
        fr_free(slot->targets[i].wide_hints);
        ferrule_status_free(slot->targets[i].failure);
    }
    free_shapes(&slot->shapes);
    fr_free(slot->dependents);
    fr_free(slot->miss_signature);
    fr_free(slot);
}

void fr_cache_free(fr_cache *cache) {
    if (!cache) return;
    cache->vendor_work.stopping = true; // so that it begins no compile while the other is awaited
    fr_worker_stop(&cache->own_work);
    fr_worker_stop(&cache->vendor_work);
    fr_worker_destroy(&cache->own_work);
    fr_worker_destroy(&cache->vendor_work);
    fr_cache_free_entries(cache);
    for (size_t i = 0; i < cache->slots.count; i++) free_slot(cache->slots.items[i]);
    fr_free(cache->slots.items);
    free_shapes(&cache->model_shapes);
    fr_tier_free(cache->tier);
    fr_layer_log_destroy(&cache->layer_log);
    fr_monitor_destroy(&cache->monitor);
    fr_free(cache);
}

void fr_cache_retire(fr_cache *old) {
    fr_worker_stop(&old->vendor_work);
}

fr_tier *fr_cache_tier(fr_cache *cache) {
    return cache->tier;
}

unsigned fr_cache_layer_precisions(fr_cache *cache, const char *layer) {
    return fr_layer_log_read(&cache->layer_log, layer);
}

void fr_cache_wait(fr_cache *cache) {
    fr_worker_drain(&cache->vendor_work); // first, since its compiles queue writes
    fr_worker_drain(&cache->own_work);
}

void fr_cache_trim(fr_cache *cache, size_t keep_bytes) {
    fr_monitor_enter(&cache->monitor);
    fr_cache_shrink(cache, keep_bytes);
    fr_monitor_leave(&cache->monitor);
#ifdef __GLIBC__
    malloc_trim(0); // or the allocator would keep what plans held
#endif
}
