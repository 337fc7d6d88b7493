#include "cache/tier.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/lease.h"
#include "base/log.h"
#include "base/monitor.h"
#include "cache/disk_index.h"

struct fr_tier {
    const fr_model *model;
    fr_prepared *prepared;
    fr_arena arena;
    fr_blob_store store;  // `folder` is NULL if the disk tier is off
    bool folder_is_named; // by the user
    fr_bundled *bundled;
    fr_executor executor; // for the request path
    atomic_bool warned_of_bundle;

    // Files are read outside the monitor. Threads that race repeat the work, so that none waits for another.
    fr_monitor monitor;
    bool opened;
    bool named; // `model_key` is known
    fr_key model_key;
    fr_index index; // as it was when the tier was opened

    fr_pack_list packs;   // that forms were found in
    fr_pack_list sharing; // whose pages have replaced those of forms that were made here
    fr_lease reservation;

    // Only the writing thread uses these.
    bool digests_complete, writing_ended;
    size_t forms_written;
};

// ---- Reading ----

static void open_tier(fr_tier *tier) {
    bool named = fr_digests_recall(tier->model, &tier->store, &tier->executor);
    fr_key model_key = named ? fr_digests_key(tier->model) : (fr_key){0};
    fr_index index = {0};
    if (named) fr_index_load(&tier->store, model_key, &index);

    fr_monitor_enter(&tier->monitor);
    bool first = !tier->opened;
    if (first) {
        tier->opened = true;
        tier->named = named;
        tier->model_key = model_key;
        tier->index = index;
    }
    fr_monitor_leave(&tier->monitor);
    if (!first) fr_index_free(&index);
}

// Whether the disk tier can be asked. If so, the index and the model's key no longer change.
static bool disk_is_ready(fr_tier *tier) {
    if (!tier->store.folder) return false;
    fr_monitor_enter(&tier->monitor);
    if (!tier->opened) {
        fr_monitor_leave(&tier->monitor);
        open_tier(tier);
        fr_monitor_enter(&tier->monitor);
    }
    bool named = tier->named;
    fr_monitor_leave(&tier->monitor);
    return named;
}

static const void *map_form(void *context, fr_key key, size_t size) {
    fr_tier *tier = context;
    const fr_index_record *record = disk_is_ready(tier) ? fr_index_find(&tier->index, key) : NULL;
    if (!record) return NULL;
    const fr_pack *pack = fr_packs_open(&tier->packs, &tier->store, record->pack, true, &tier->executor);
    if (!fr_pack_holds(pack, record, size)) return NULL;
    if (pack->blob.mapping) fr_mapping_prefetch(pack->blob.mapping, record->offset, size);
    return (const char *)pack->blob.bytes + record->offset;
}

fr_status fr_tier_check(const fr_tier *tier) {
    FR_TRY(fr_packs_check(&tier->packs));
    return fr_packs_check(&tier->sharing);
}

static const fr_bundled_item *find_bundled(const fr_tier *tier, fr_key key) {
    return tier->bundled ? fr_map_get(&tier->bundled->by_key, key) : NULL;
}

static bool read_bundled(fr_tier *tier, const fr_bundled_item *item, void *bytes) {
    fr_status status = fr_bundled_read(tier->bundled, item, &tier->executor, bytes);
    if (status && !atomic_exchange(&tier->warned_of_bundle, true)) {
        fr_log(FERRULE_LOG_WARNING, "%s: rebuilding what cannot be read from the bundle: %s", tier->bundled->part.path,
               ferrule_status_message(status));
    }
    ferrule_status_free(status);
    return !status;
}

static bool read_form(void *context, fr_key key, size_t size, void *bytes) {
    const fr_bundled_item *item = find_bundled(context, key);
    if (!item || (size_t)item->size != size) return false;
    if (read_bundled(context, item, bytes)) return true;
    memset(bytes, 0, size);
    return false;
}

bool fr_tier_has_engine(fr_tier *tier, fr_key key, bool saved) {
    if (find_bundled(tier, key)) return true;
    if (!disk_is_ready(tier)) return false;
    if (saved) return fr_blob_exists(&tier->store, fr_key_join(tier->model_key, key), FR_BLOB_ENGINE);
    return fr_index_find(&tier->index, key);
}

bool fr_tier_load_engine(fr_tier *tier, fr_key key, fr_blob *blob) {
    if (disk_is_ready(tier) &&
        fr_blob_open(&tier->store, fr_key_join(tier->model_key, key), FR_BLOB_ENGINE, &tier->executor, blob)) {
        return true;
    }
    const fr_bundled_item *item = find_bundled(tier, key);
    void *bytes = item ? fr_alloc_aligned(item->size) : NULL;
    *blob = (fr_blob){bytes, bytes ? item->size : 0};
    if (bytes && read_bundled(tier, item, bytes)) return true;
    fr_blob_close(blob);
    return false;
}

// ---- Writing ----

static void end_writing_on(fr_tier *tier, fr_status status) {
    ferrule_code code = ferrule_status_code(status);
    if (code == FERRULE_IO_ERROR) {
        fr_log(FERRULE_LOG_WARNING,
               "cannot write to the cache folder %s: %s. Nothing is lost but start-up time; set cache_dir to another "
               "folder, or to an empty name",
               tier->store.folder, ferrule_status_message(status));
    }
    if (status && code != FERRULE_OUT_OF_MEMORY) tier->writing_ended = true;
    ferrule_status_free(status);
}

static fr_status complete_digests(fr_tier *tier, const fr_executor *executor) {
    FR_TRY(fr_digests_complete(tier->model, &tier->store, executor));
    fr_key model_key = fr_digests_key(tier->model);
    fr_monitor_enter(&tier->monitor);
    if (!tier->named) tier->model_key = model_key;
    tier->named = true;
    fr_monitor_leave(&tier->monitor);
    tier->digests_complete = true;
    return NULL;
}

// A model that was decrypted into a temporary file must not outlive it here, unless the user asked for the tier.
static bool was_temporary(const fr_tier *tier) {
    if (!tier->store.folder || tier->folder_is_named) return false;
    for (size_t i = 0; i < tier->model->sources.count; i++) {
        if (fr_source_is_deleted(tier->model->sources.items[i])) return true;
    }
    return false;
}

// Nothing is written once mapped weights have been lost, because what was made from them may be wrong.
static bool may_write(fr_tier *tier) {
    fr_status status = fr_tier_check(tier);
    if (status || was_temporary(tier)) tier->writing_ended = true;
    ferrule_status_free(status);
    return !tier->writing_ended;
}

bool fr_tier_begin_writing(fr_tier *tier, const atomic_bool *stopping) {
    if (!may_write(tier) || !tier->store.folder) return false;
    disk_is_ready(tier);
    if (!tier->digests_complete) {
        fr_status status = complete_digests(tier, &(fr_executor){.stopping = stopping});
        if (status) {
            fr_log(FERRULE_LOG_INFO, "the model is not cached: %s", ferrule_status_message(status));
            tier->writing_ended = ferrule_status_code(status) != FERRULE_OUT_OF_MEMORY;
            ferrule_status_free(status);
            return false;
        }
    }
    return true;
}

void fr_tier_write_engine(fr_tier *tier, fr_key key, const void *bytes, size_t size, const atomic_bool *stopping) {
    if (!may_write(tier) || (int64_t)size >= tier->store.limit) return;
    fr_status status = fr_blob_store_make_room(&tier->store, size);
    if (!status) {
        status = fr_blob_write(&tier->store, fr_key_join(tier->model_key, key), FR_BLOB_ENGINE,
                               &(fr_blob_piece){0, size, bytes}, 1, &(fr_executor){.stopping = stopping});
    }
    if (!status) status = fr_blob_store_make_room(&tier->store, 0);
    end_writing_on(tier, status);
}

void fr_tier_write_plans(fr_tier *tier, const fr_key *engines, size_t count, const atomic_bool *stopping) {
    if (tier->writing_ended) return;
    // A bundle is for deployment, where several processes are likely to start at once.
    fr_index_additions new = {
        .engines = engines, .engine_count = count, .always_share = tier->bundled, .sharing = &tier->sharing};
    fr_status status = fr_prepared_list(tier->prepared, tier->forms_written, &new.forms);
    if (!status && may_write(tier) && new.forms.count + count > 0) {
        status = fr_index_update(&tier->store, tier->model_key, &new, &(fr_executor){.stopping = stopping});
    }
    if (!status) tier->forms_written += new.forms.count;
    fr_free(new.forms.items);
    end_writing_on(tier, status);
}

// ---- Life ----

// A relative name is fixed now, in case the process changes its working directory.
static const char *absolute_path(fr_arena *arena, const char *path) {
    char here[PATH_MAX];
    return path[0] != '/' && getcwd(here, sizeof here) ? fr_arena_format(arena, "%s/%s", here, path) : path;
}

fr_status fr_tier_create(const fr_settings *settings, const fr_model *model, fr_prepared *prepared, fr_tier **tier) {
    fr_tier *made = *tier = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    fr_monitor_init(&made->monitor);
    made->model = model;
    made->prepared = prepared;
    made->executor.threads = settings->threads;
    made->folder_is_named = settings->cache_dir_is_named;
    made->store.limit = settings->cache_dir_bytes;
    // The disk tier needs the model's bytes, since its keys are made from them.
    if (model && model->sources.count && settings->cache_dir[0] && settings->cache_dir_bytes > 0) {
        made->store.folder = absolute_path(&made->arena, settings->cache_dir);
        // The writer leases the packs whose pages it shares, and runs at low priority.
        if (fr_model_bytes(model) > FR_SMALL_MODEL_BYTES) fr_lease_reserve(&made->reservation);
    }
    fr_prepared_set_backing(prepared, (fr_prepared_backing){made, map_form, read_form});
    return NULL;
}

void fr_tier_free(fr_tier *tier) {
    if (!tier) return;
    fr_prepared_set_backing(tier->prepared, (fr_prepared_backing){0});
    fr_packs_free(&tier->packs);
    fr_packs_free(&tier->sharing);
    fr_lease_drop(&tier->reservation);
    fr_index_free(&tier->index);
    fr_bundled_free(tier->bundled);
    fr_arena_free(&tier->arena);
    fr_monitor_destroy(&tier->monitor);
    fr_free(tier);
}

void fr_tier_set_pool(fr_tier *tier, fr_pool *pool) {
    tier->executor.pool = pool;
}

fr_status fr_tier_begin_digests(fr_tier *tier, bool *leased) {
    return fr_digests_begin(tier->model, tier->store.folder ? &tier->store : NULL, &tier->executor, leased);
}

void fr_tier_set_bundle(fr_tier *tier, fr_bundled *bundled) {
    tier->bundled = bundled;
}

const fr_bundled *fr_tier_bundle(const fr_tier *tier) {
    return tier->bundled;
}

bool fr_tier_is_on(const fr_tier *tier) {
    return tier->store.folder || tier->bundled;
}
