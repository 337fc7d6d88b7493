// The table of entries, their order of use, and the memory budget.
#include "base/admission.h"
#include "base/numbers.h"
#include "cache/internal.h"

// A note is an entry with no engine, which only counts requests. Notes are limited to this number, and to this share of
// the budget.
#define MAX_NOTES 2048
#define MIN_NOTES 4
#define NOTES_SHARE 8
#define PLANS_PER_SEGMENT 4
// If the engines that may not be evicted fill the budget by themselves, everything else still gets the budget divided
// by this.
#define LEAST_SHARE 8

static fr_key entry_key(const fr_target *target, fr_key coverage, bool quick) {
    return (fr_key){coverage.low ^ target->salt.low ^ quick, coverage.high ^ target->salt.high};
}

static fr_cache *cache_of(const fr_entry *entry) {
    return entry->target->slot->cache;
}

static void unlink_entry(fr_entry *entry) {
    fr_entry_list *list = &cache_of(entry)->lists[entry->holding];
    *(entry->newer ? &entry->newer->older : &list->newest) = entry->older;
    *(entry->older ? &entry->older->newer : &list->oldest) = entry->newer;
    list->count--;
}

static void link_entry(fr_entry *entry, fr_holding holding) {
    fr_cache *cache = cache_of(entry);
    fr_entry_list *list = &cache->lists[holding];
    entry->holding = holding;
    entry->newer = NULL;
    entry->older = list->newest;
    *(list->newest ? &list->newest->newer : &list->oldest) = entry;
    list->newest = entry;
    list->count++;
    entry->used = ++cache->clock;
    if (holding == FR_HOLDS_ENGINE) entry->target->latest = entry;
}

fr_entry *fr_entry_use(fr_target *target, fr_key coverage, bool quick) {
    fr_entry *entry = fr_map_get(&target->slot->cache->entries, entry_key(target, coverage, quick));
    if (entry) {
        unlink_entry(entry);
        link_entry(entry, entry->holding);
        entry->users++;
        return entry;
    }
    entry = fr_alloc(1, sizeof *entry);
    if (!entry || !fr_map_put(&target->slot->cache->entries, entry_key(target, coverage, quick), entry)) {
        fr_free(entry);
        return NULL;
    }
    *entry = (fr_entry){.target = target, .coverage = coverage, .quick = quick, .users = 1};
    link_entry(entry, FR_HOLDS_NOTHING);
    return entry;
}

bool fr_target_has_engine(const fr_target *target, fr_key coverage) {
    const fr_entry *entry = fr_map_get(&target->slot->cache->entries, entry_key(target, coverage, false));
    return entry && entry->engine.device;
}

void fr_entry_fill(fr_entry *entry, const fr_engine *engine) {
    entry->engine = *engine;
    cache_of(entry)->engine_bytes += engine->bytes;
    entry->target->slot->engine_count += !entry->quick;
    unlink_entry(entry);
    link_entry(entry, entry->quick ? FR_HOLDS_PLAN : FR_HOLDS_ENGINE);
}

static void free_entry(fr_entry *entry) {
    fr_engine_release(&entry->engine);
    ferrule_status_free(entry->failure);
    fr_free(entry);
}

void fr_cache_free_entries(fr_cache *cache) {
    for (size_t i = 0; i < cache->entries.capacity; i++) {
        if (cache->entries.slots[i].value) free_entry(cache->entries.slots[i].value);
    }
    fr_map_free(&cache->entries);
    for (size_t i = 0; i < cache->scratch.idle_count; i++) fr_scratch_free(&cache->scratch.idle[i]);
}

size_t fr_cache_bytes(const fr_cache *cache) {
    size_t bookkeeping = cache->entries.count * sizeof(fr_entry) + cache->entries.capacity * sizeof(fr_map_slot);
    return cache->engine_bytes + cache->scratch.idle_bytes + cache->scratch.lent_bytes + bookkeeping;
}

// ---- Eviction: one thing at a time, freed outside the monitor ----

static void evict(fr_entry *entry) {
    fr_cache *cache = cache_of(entry);
    fr_target *target = entry->target;
    unlink_entry(entry);
    fr_map_remove(&cache->entries, entry_key(target, entry->coverage, entry->quick));
    if (cache->entries.count == 0) fr_map_free(&cache->entries);
    cache->engine_bytes -= entry->engine.bytes;
    if (entry->holding == FR_HOLDS_ENGINE) {
        target->slot->engine_count--;
        target->slot->counts.evictions++;
        if (target->latest == entry) target->latest = NULL;
    }
    fr_monitor_leave(&cache->monitor);
    if (entry->engine.device && !target->is_cpu && !target->is_interpreter) fr_turn_step_aside(); // it may block
    free_entry(entry);
    fr_monitor_enter(&cache->monitor);
}

static void free_largest_scratch(fr_cache *cache) {
    fr_scratch block = fr_scratch_pool_remove_largest(&cache->scratch);
    fr_monitor_leave(&cache->monitor);
    fr_scratch_free(&block);
    fr_monitor_enter(&cache->monitor);
}

// An engine that is slow to compile is not evicted if every run would then compile it again, or if compile_mode forbids
// compiling it again.
static bool is_spared(const fr_entry *entry) {
    return entry->holding == FR_HOLDS_ENGINE && !entry->target->has_quick_plans &&
           (entry == entry->target->latest || cache_of(entry)->settings->compile_mode == FR_COMPILE_FROZEN);
}

static fr_entry *oldest_idle(const fr_cache *cache, fr_holding holding, bool sparing) {
    fr_entry *entry = cache->lists[holding].oldest;
    while (entry && (entry->users > 0 || (sparing && is_spared(entry)))) entry = entry->newer;
    return entry;
}

static fr_entry *oldest_idle_engine_or_plan(const fr_cache *cache) {
    fr_entry *engine = oldest_idle(cache, FR_HOLDS_ENGINE, true), *plan = oldest_idle(cache, FR_HOLDS_PLAN, true);
    return !engine || (plan && plan->used < engine->used) ? plan : engine;
}

static size_t room_beside_spared(const fr_cache *cache, size_t budget) {
    size_t spared = 0;
    for (size_t i = 0; i < cache->slots.count; i++) {
        const fr_slot *slot = cache->slots.items[i];
        for (const fr_target *target = slot->targets; target < slot->targets + slot->target_count; target++) {
            if (target->latest && is_spared(target->latest)) spared += target->latest->engine.bytes;
        }
    }
    return spared > budget ? spared + budget / LEAST_SHARE : budget;
}

// Returns false if there is nothing to do, or nothing that can be done.
static bool evict_one(fr_cache *cache) {
    size_t budget = cache->settings->cache_bytes;
    size_t max_notes = fr_clamp(budget / NOTES_SHARE / sizeof(fr_entry), MIN_NOTES * cache->slots.count,
                                MAX_NOTES + MIN_NOTES * cache->slots.count);
    fr_entry *victim = NULL;
    if (cache->lists[FR_HOLDS_NOTHING].count > max_notes) victim = oldest_idle(cache, FR_HOLDS_NOTHING, true);
    if (!victim && cache->lists[FR_HOLDS_PLAN].count > PLANS_PER_SEGMENT * cache->slots.count) {
        victim = oldest_idle(cache, FR_HOLDS_PLAN, true);
    }
    if (!victim) {
        size_t bytes = fr_cache_bytes(cache);
        if (bytes <= budget || bytes <= room_beside_spared(cache, budget)) return false;
        // One huge batch should not push all the engines out.
        if (cache->scratch.idle_bytes <= budget / 2) victim = oldest_idle_engine_or_plan(cache);
    }
    if (victim) {
        evict(victim);
        return true;
    }
    if (cache->scratch.idle_count == 0) return false;
    free_largest_scratch(cache);
    return true;
}

void fr_cache_leave(fr_cache *cache) {
    while (evict_one(cache)) continue;
    fr_monitor_leave(&cache->monitor);
}

void fr_cache_shrink(fr_cache *cache, size_t keep_bytes) {
    while (fr_cache_bytes(cache) > keep_bytes && cache->scratch.idle_count > 0) free_largest_scratch(cache);
    const fr_holding order[] = {FR_HOLDS_PLAN, FR_HOLDS_NOTHING, FR_HOLDS_ENGINE};
    for (size_t i = 0; i < FR_COUNT_OF(order); i++) {
        fr_entry *victim;
        while (fr_cache_bytes(cache) > keep_bytes && (victim = oldest_idle(cache, order[i], false))) evict(victim);
    }
}
