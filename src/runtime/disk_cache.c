// Listing and clearing the disk tier.
#include <cJSON.h>

#include "base/blob_store.h"
#include "runtime/options.h"

static bool add_entries(cJSON *root, const fr_settings *settings, const fr_blob_list *list) {
    int64_t bytes = 0;
    for (size_t i = 0; i < list->count; i++) bytes += list->items[i].bytes;
    if (!cJSON_AddStringToObject(root, "directory", settings->cache_dir) ||
        !cJSON_AddNumberToObject(root, "bytes", (double)bytes) ||
        !cJSON_AddNumberToObject(root, "limit", (double)settings->cache_dir_bytes)) {
        return false;
    }
    cJSON *entries = cJSON_AddArrayToObject(root, "entries");
    for (size_t i = list->count; entries && i-- > 0;) {
        const fr_blob_info *info = &list->items[i];
        int64_t used_seconds = info->used_ns / 1000000000;
        cJSON *entry = cJSON_CreateObject();
        if (!cJSON_AddItemToArray(entries, entry) || !cJSON_AddStringToObject(entry, "name", info->name) ||
            !cJSON_AddStringToObject(entry, "kind", fr_blob_kind_name(info->kind)) ||
            !cJSON_AddNumberToObject(entry, "bytes", (double)info->bytes) ||
            !cJSON_AddNumberToObject(entry, "used", (double)used_seconds)) {
            return false;
        }
    }
    return entries;
}

static fr_status list_entries(const fr_settings *settings, char **json) {
    fr_blob_list list = {0};
    if (settings->cache_dir[0]) {
        FR_TRY(fr_context(fr_blob_store_list(&(fr_blob_store){settings->cache_dir}, &list),
                          "cannot list the cache folder %s", settings->cache_dir));
    }
    cJSON *root = cJSON_CreateObject();
    *json = root && add_entries(root, settings, &list) ? cJSON_PrintUnformatted(root) : NULL;
    cJSON_Delete(root);
    fr_free(list.items);
    FR_NEED(*json);
    return NULL;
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
