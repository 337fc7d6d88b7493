// Listing and clearing the disk tier.
#include "base/blob_store.h"
#include "base/json.h"
#include "session/options.h"

static void add_entry(fr_json *json, const fr_blob_info *info) {
    int64_t used_seconds = info->used_ns / FR_SECOND_NS;
    fr_json_begin_object(json, NULL);
    fr_json_string(json, "name", info->name);
    fr_json_string(json, "kind", fr_blob_kind_name(info->kind));
    fr_json_number(json, "bytes", info->bytes);
    fr_json_number(json, "used", used_seconds);
    fr_json_end(json);
}

static fr_status list_entries(const fr_settings *settings, char **text) {
    fr_blob_list list = {0};
    if (settings->cache_dir[0]) {
        FR_TRY(fr_context(fr_blob_store_list(&(fr_blob_store){settings->cache_dir}, &list),
                          "cannot list the cache folder %s", settings->cache_dir));
    }
    int64_t bytes = 0;
    for (size_t i = 0; i < list.count; i++) bytes += list.items[i].bytes;
    fr_json json = {0};
    fr_json_begin_object(&json, NULL);
    fr_json_string(&json, "directory", settings->cache_dir);
    fr_json_number(&json, "bytes", bytes);
    fr_json_number(&json, "limit", settings->cache_dir_bytes);
    fr_json_begin_array(&json, "entries");
    for (size_t i = list.count; i-- > 0;) add_entry(&json, &list.items[i]);
    fr_json_end(&json);
    fr_json_end(&json);
    fr_free(list.items);
    return fr_json_finish(&json, text);
}

ferrule_status *ferrule_disk_cache_list(const ferrule_options *options, char **json) {
    if (!json) return fr_error(FERRULE_INVALID_ARGUMENT, "a place for the text is needed");
    fr_settings settings;
    FR_TRY(fr_settings_resolve(options, NULL, &settings));
    fr_status status = list_entries(&settings, json);
    fr_settings_free(&settings);
    return status;
}

ferrule_status *ferrule_disk_cache_clear(const ferrule_options *options) {
    fr_settings settings;
    FR_TRY(fr_settings_resolve(options, NULL, &settings));
    fr_status status = settings.cache_dir[0] ? fr_blob_store_clear(&(fr_blob_store){settings.cache_dir}) : NULL;
    status = fr_context(status, "cannot clear the cache folder %s", settings.cache_dir);
    fr_settings_free(&settings);
    return status;
}
