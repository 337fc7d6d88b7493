// The cache's statistics, as JSON.
#include "cache/internal.h"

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

static void add_counts(fr_json *json, const fr_counts *counts, size_t engines, bool megamorphic) {
    fr_json_number(json, "runs", counts->hits + counts->misses);
    fr_json_number(json, "hits", counts->hits);
    fr_json_number(json, "misses", counts->misses);
    fr_json_number(json, "stand_in_runs", counts->stand_in_runs);
    fr_json_number(json, "compiles", counts->compiles);
    fr_json_number(json, "failed_compiles", counts->failed_compiles);
    fr_json_number(json, "compile_seconds", (double)counts->compile_ns / 1e9);
    fr_json_number(json, "disk_hits", counts->disk_hits);
    fr_json_number(json, "evictions", counts->evictions);
    fr_json_number(json, "engines", engines);
    fr_json_bool(json, "megamorphic", megamorphic);
}

static void add_last_miss(fr_json *json, const fr_slot *slot) {
    fr_text text = {0};
    if (slot->miss_reason) fr_text_add(&text, "%s", slot->miss_reason);
    if (slot->miss_signature) {
        fr_text_add(&text, " (");
        fr_signature_print(&slot->miss_signature->inputs, slot->segment->graph, &text);
        fr_text_add_wanted(&text, slot, slot->miss_outputs);
        fr_text_add(&text, ")");
    }
    fr_json_string(json, "last_miss", text.failed ? slot->miss_reason : text.chars);
    fr_text_free(&text);
}

static void add_segment(fr_json *json, const fr_slot *slot) {
    const ferrule_device *device = current_target(slot)->device;
    fr_json_begin_object(json, NULL);
    fr_json_string(json, "name", slot->segment->name);
    fr_json_string(json, "backend", device->backend.name);
    fr_json_string(json, "device", device->name);
    add_counts(json, &slot->counts, slot->engine_count, fr_slot_is_megamorphic(slot));
    fr_json_number(json, "profiles", slot->shapes.profiles.count);
    add_last_miss(json, slot);
    fr_json_end(json);
}

void fr_counts_add(fr_counts *total, const fr_counts *counts) {
    total->hits += counts->hits;
    total->misses += counts->misses;
    total->stand_in_runs += counts->stand_in_runs;
    total->compiles += counts->compiles;
    total->failed_compiles += counts->failed_compiles;
    total->compile_ns += counts->compile_ns;
    total->disk_hits += counts->disk_hits;
    total->evictions += counts->evictions;
}

static void add_totals(fr_json *json, const fr_cache *cache) {
    fr_counts total = {0};
    bool megamorphic = false;
    for (size_t i = 0; i < cache->slots.count; i++) {
        fr_counts_add(&total, &cache->slots.items[i]->counts);
        megamorphic |= fr_slot_is_megamorphic(cache->slots.items[i]);
    }
    add_counts(json, &total, cache->lists[FR_HOLDS_ENGINE].count, megamorphic);
    fr_json_number(json, "bytes", fr_cache_bytes(cache));
    fr_json_number(json, "engine_bytes", cache->engine_bytes);
    fr_json_number(json, "scratch_bytes", cache->scratch.idle_bytes + cache->scratch.lent_bytes);
}

void fr_cache_add_stats(fr_cache *cache, fr_json *json) {
    size_t prepared_bytes = fr_prepared_count(cache->prepared).bytes;
    fr_monitor_enter(&cache->monitor);
    add_totals(json, cache);
    fr_json_number(json, "prepared_bytes", prepared_bytes);
    fr_json_begin_array(json, "segments");
    for (size_t i = 0; i < cache->slots.count; i++) add_segment(json, cache->slots.items[i]);
    fr_monitor_leave(&cache->monitor);
    fr_json_end(json);
}
