// Handing engines to the disk tier and to bundles, and hashing the model, all off the request path.
#include "base/clock.h"
#include "base/log.h"
#include "cache/internal.h"

// Even at low priority a write takes memory bandwidth from requests. So it waits for a pause in them, up to a limit.
#define LULL_NS 500000000
#define MAX_WAITS 12

typedef struct exportable {
    fr_target *target;
    fr_key key;      // the coverage at first, then the stored key
    fr_entry *entry; // in use by the export, if the backend saves it; else NULL
} exportable;

typedef FR_LIST(exportable) exportable_list;

static bool list_engines(fr_cache *cache, bool only_new, exportable_list *list) {
    for (fr_entry *entry = cache->lists[FR_HOLDS_ENGINE].oldest; entry; entry = entry->newer) {
        bool saved = entry->target->device->backend.save;
        if (entry->incidental || (only_new && entry->exported) || (!saved && !entry->target->has_quick_plans)) continue;
        if (!FR_PUSH(NULL, *list, ((exportable){entry->target, entry->coverage, saved ? entry : NULL}))) return false;
        entry->users += saved;
    }
    return true;
}

// Lists the records that have no entry in the cache: `serves_hints`, and the profiles of a backend that plans each
// shape as it arrives.
static bool list_records(fr_slot *slot, exportable_list *list) {
    for (int at = 0; at < slot->target_count; at++) {
        fr_target *target = &slot->targets[at];
        bool serves_hints = target->serves_hints && target->device->backend.save;
        if (serves_hints && !FR_PUSH(NULL, *list, ((exportable){target, FR_SERVES_HINTS_KEY}))) return false;
        if (!target->has_quick_plans || target->kind != FR_EXACT_ENGINES || !target->tried || !target->succeeded)
            continue;
        for (size_t i = 0; i < slot->shapes.profiles.count; i++) {
            const fr_profile *profile = &slot->shapes.profiles.items[i];
            if (profile->built && !FR_PUSH(NULL, *list, ((exportable){target, profile->key}))) return false;
        }
    }
    return true;
}

// An engine that cannot be saved is simply compiled again by the next process.
static fr_status visit_saved(fr_cache *cache, const exportable *item, bool only_new, fr_export_fn visit,
                             void *context) {
    fr_blob stored;
    if (!only_new && fr_tier_load_engine(cache->tier, item->key, &stored)) {
        fr_status status = visit(context, item->key, stored.bytes, stored.size);
        if (!status) status = fr_mapping_check(stored.mapping);
        fr_blob_close(&stored);
        return status;
    }
    ferrule_value *blob = NULL;
    fr_status status = item->target->device->backend.save(item->entry->engine.handle, &blob);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    if (status) {
        fr_log(FERRULE_LOG_INFO, "%s cannot save its engine for %s: %s", item->target->device->name,
               item->target->slot->segment->name, ferrule_status_message(status));
        ferrule_status_free(status);
        return NULL;
    }
    if (blob) status = visit(context, item->key, blob->tensor.data, fr_tensor_bytes(&blob->tensor));
    ferrule_value_release(blob);
    return status;
}

static fr_status export_engines(fr_cache *cache, bool only_new, fr_export_fn visit, void *context) {
    exportable_list list = {0};
    fr_monitor_enter(&cache->monitor);
    bool listed = list_engines(cache, only_new, &list);
    for (size_t i = 0; i < cache->slots.count && listed; i++) listed = list_records(cache->slots.items[i], &list);
    for (fr_entry *entry = cache->lists[FR_HOLDS_ENGINE].oldest; entry && only_new && listed; entry = entry->newer) {
        entry->exported |= !entry->incidental;
    }

    fr_status status = listed ? NULL : fr_out_of_memory();
    for (size_t at = 0; at < list.count; at++) {
        exportable *item = &list.items[at];
        if (!status && !cache->own_work.stopping) {
            item->key = fr_target_stored_key(item->target, item->key);
            fr_monitor_leave(&cache->monitor);
            status =
                item->entry ? visit_saved(cache, item, only_new, visit, context) : visit(context, item->key, NULL, 0);
            fr_monitor_enter(&cache->monitor);
        }
        if (item->entry) item->entry->users--;
    }
    fr_cache_leave(cache);
    fr_free(list.items);
    return status;
}

fr_status fr_cache_export(fr_cache *cache, fr_export_fn visit, void *context) {
    return export_engines(cache, false, visit, context);
}

// ---- The disk tier ----

typedef struct write_task {
    fr_task task;
    fr_cache *cache;
    uint64_t clock; // the cache's, when this wait began
    int waits;
    bool only_hashes; // the model's files, and writes nothing
    FR_LIST(fr_key) plans;
} write_task;

static fr_status write_engine(void *context, fr_key key, const void *blob, size_t size) {
    write_task *writing = context;
    if (blob) {
        fr_tier_write_engine(writing->cache->tier, key, blob, size, &writing->cache->own_work.stopping);
    } else {
        FR_NEED(FR_PUSH(NULL, writing->plans, key));
    }
    return NULL;
}

static void write_to_tier(write_task *writing) {
    fr_cache *cache = writing->cache;
    bool writable = fr_tier_begin_writing(cache->tier, &cache->own_work.stopping);
    fr_monitor_enter(&cache->monitor);
    cache->write_queued = 0;
    fr_monitor_leave(&cache->monitor);
    if (!writable) return;
    ferrule_status_free(export_engines(cache, true, write_engine, writing));
    fr_tier_write_plans(cache->tier, writing->plans.items, writing->plans.count, &cache->own_work.stopping);
}

// Postpones the write while requests are coming, and returns whether it did. It never does so if a thread waits for the
// write.
static bool put_off_while_busy(write_task *writing) {
    fr_cache *cache = writing->cache;
    if (!fr_thread_is_background() || ++writing->waits >= MAX_WAITS) return false;
    fr_monitor_enter(&cache->monitor);
    bool busy = writing->clock != cache->clock;
    writing->clock = cache->clock;
    fr_monitor_leave(&cache->monitor);
    writing->task.due_ns = fr_now_ns() + LULL_NS;
    return busy && fr_worker_submit(&cache->own_work, &writing->task, SIZE_MAX);
}

static void finish_write_task(fr_task *task, bool dropped) {
    write_task *writing = (write_task *)task;
    if (!dropped && put_off_while_busy(writing)) return;
    if (!dropped && writing->only_hashes) {
        fr_executor executor = {.stopping = &writing->cache->own_work.stopping};
        ferrule_status_free(fr_digests_learn(writing->cache->model, &executor));
    } else if (!dropped) {
        write_to_tier(writing);
    }
    fr_free(writing->plans.items);
    fr_free(writing);
}

static bool submit_write(fr_cache *cache, bool only_hashes) {
    write_task *writing = fr_alloc(1, sizeof *writing);
    if (!writing) return false;
    *writing =
        (write_task){.task = {finish_write_task, fr_now_ns() + LULL_NS}, .cache = cache, .only_hashes = only_hashes};
    if (fr_worker_submit(&cache->own_work, &writing->task, SIZE_MAX)) return true;
    fr_free(writing);
    return false;
}

fr_status fr_cache_guard_model(fr_cache *cache) {
    bool leased;
    FR_TRY(fr_tier_begin_digests(cache->tier, &leased));
    if (leased) FR_NEED(submit_write(cache, true));
    return NULL;
}

fr_status fr_cache_inherit_guard(fr_cache *cache) {
    if (fr_digests_are_pending(cache->model)) FR_NEED(submit_write(cache, true));
    return NULL;
}

void fr_cache_queue_write(fr_cache *cache, bool new_engine) {
    if (!fr_tier_is_on(cache->tier) || fr_claim_holds(cache->write_queued)) return;
    fr_monitor_leave(&cache->monitor);
    size_t forms = fr_prepared_count(cache->prepared).count;
    fr_monitor_enter(&cache->monitor);
    if (fr_claim_holds(cache->write_queued) || (!new_engine && forms == cache->forms_seen)) return;

    cache->write_queued = fr_claim_now();
    cache->forms_seen = forms;
    fr_monitor_leave(&cache->monitor);
    bool submitted = submit_write(cache, false);
    fr_monitor_enter(&cache->monitor);
    if (!submitted) cache->write_queued = 0;
}
