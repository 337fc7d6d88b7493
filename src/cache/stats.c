// What the cache says about itself.
#include <cJSON.h>

#include "cache/state.h"

static const fr_target *current_target(const fr_slot *slot) {
    const fr_target *target = slot->targets, *last = &slot->targets[slot->segment->candidate_count - 1];
    while (target < last && target->failure && !target->succeeded) target++;
    return target;
}

fr_slot_state fr_slot_inspect(fr_slot *slot) {
    fr_monitor_enter(&slot->cache->monitor);
    fr_slot_state state = {.device = current_target(slot)->device, .engine_count = slot->engine_count};
    for (int i = 0; i < slot->segment->candidate_count; i++) {
        if (slot->targets[i].failure) state.failures[i] = ferrule_status_message(slot->targets[i].failure);
    }
    fr_monitor_leave(&slot->cache->monitor);
    return state;
}

typedef struct figure {
    const char *name;
    double value;
} figure;

static bool add_figures(cJSON *object, const figure *figures, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!cJSON_AddNumberToObject(object, figures[i].name, figures[i].value)) return false;
    }
    return true;
}

static bool add_counts(cJSON *object, const fr_counts *counts, size_t engines) {
    const figure figures[] = {
        {"runs", counts->hits + counts->misses},
        {"hits", counts->hits},
        {"misses", counts->misses},
        {"stand_in_runs", counts->stand_in_runs},
        {"compiles", counts->compiles},
        {"failed_compiles", counts->failed_compiles},
        {"compile_seconds", (double)counts->compile_ns / 1e9},
        {"disk_hits", counts->disk_hits},
        {"evictions", counts->evictions},
        {"engines", engines},
    };
    return add_figures(object, figures, FR_COUNT_OF(figures));
}

static bool add_last_miss(cJSON *object, const fr_slot *slot) {
    if (!slot->miss_reason) return cJSON_AddNullToObject(object, "last_miss");
    fr_text text = {0};
    fr_text_add(&text, "%s", slot->miss_reason);
    if (slot->miss_signature) {
        fr_text_add(&text, " (");
        fr_signature_print(&slot->miss_signature->inputs, slot->segment->graph, &text);
        fr_text_add(&text, ")");
    }
    bool added = !text.failed && cJSON_AddStringToObject(object, "last_miss", text.chars);
    fr_text_free(&text);
    return added;
}

static bool add_segment(cJSON *segments, const fr_slot *slot) {
    const ferrule_device *device = current_target(slot)->device;
    cJSON *object = cJSON_CreateObject();
    return cJSON_AddItemToArray(segments, object) && cJSON_AddStringToObject(object, "name", slot->segment->name) &&
           cJSON_AddStringToObject(object, "backend", device->backend.name) &&
           cJSON_AddStringToObject(object, "device", device->name) &&
           add_counts(object, &slot->counts, slot->engine_count) &&
           cJSON_AddNumberToObject(object, "profiles", (double)slot->shapes.profiles.count) &&
           cJSON_AddBoolToObject(object, "megamorphic", fr_slot_is_megamorphic(slot)) && add_last_miss(object, slot);
}

static bool add_stats(cJSON *root, const fr_cache *cache, size_t prepared_bytes) {
    fr_counts total = {0};
    bool megamorphic = false;
    for (size_t i = 0; i < cache->slots.count; i++) {
        const fr_counts *counts = &cache->slots.items[i]->counts;
        total.hits += counts->hits;
        total.misses += counts->misses;
        total.stand_in_runs += counts->stand_in_runs;
        total.compiles += counts->compiles;
        total.failed_compiles += counts->failed_compiles;
        total.compile_ns += counts->compile_ns;
        total.disk_hits += counts->disk_hits;
        total.evictions += counts->evictions;
        megamorphic |= fr_slot_is_megamorphic(cache->slots.items[i]);
    }
    const figure memory[] = {
        {"bytes", fr_cache_bytes(cache)},
        {"engine_bytes", cache->engine_bytes},
        {"scratch_bytes", cache->scratch.idle_bytes + cache->scratch.lent_bytes},
        {"prepared_bytes", prepared_bytes},
    };
    if (!add_counts(root, &total, cache->lists[FR_HOLDS_ENGINE].count)) return false;
    if (!cJSON_AddBoolToObject(root, "megamorphic", megamorphic)) return false;
    if (!add_figures(root, memory, FR_COUNT_OF(memory))) return false;
    cJSON *segments = cJSON_AddArrayToObject(root, "segments");
    for (size_t i = 0; i < cache->slots.count && segments; i++) {
        if (!add_segment(segments, cache->slots.items[i])) return false;
    }
    return segments;
}

fr_status fr_cache_stats(fr_cache *cache, char **json) {
    size_t prepared_bytes = fr_prepared_count(cache->prepared).bytes;
    cJSON *root = cJSON_CreateObject();
    fr_monitor_enter(&cache->monitor);
    bool complete = root && add_stats(root, cache, prepared_bytes);
    fr_monitor_leave(&cache->monitor);
    *json = complete ? cJSON_PrintUnformatted(root) : NULL;
    cJSON_Delete(root);
    FR_NEED(*json);
    return NULL;
}
