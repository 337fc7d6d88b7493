// The blob store's folder: its files' names, and listing, evicting and clearing them.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/blob_store.h"
#include "base/numbers.h"

#define PREFIX "ferrule-"
#define KEY_DIGITS 32
#define STEM_LENGTH (sizeof PREFIX - 1 + KEY_DIGITS)
// Every write lists the folder, so the number of files is bounded too.
#define MAX_FILES 4096
#define ABANDONED_AFTER_SECONDS 600

static const char *const kind_names[] = {
    [FR_BLOB_WEIGHTS] = "weights", [FR_BLOB_ENGINE] = "engine", [FR_BLOB_INDEX] = "index",
    [FR_BLOB_DIGEST] = "digest",   [FR_BLOB_SEAL] = "seal",     [FR_BLOB_PARTIAL] = FR_PARTIAL_SUFFIX,
};

const char *fr_blob_kind_name(fr_blob_kind kind) {
    return kind_names[kind];
}

void fr_blob_name(fr_key key, fr_blob_kind kind, char name[FR_BLOB_NAME_SIZE]) {
    snprintf(name, FR_BLOB_NAME_SIZE, PREFIX "%016" PRIx64 "%016" PRIx64 ".%s", key.high, key.low, kind_names[kind]);
}

static bool parse_name(const char *name, fr_blob_kind *kind) {
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) return false;
    if (strspn(name + strlen(PREFIX), "0123456789abcdef") != KEY_DIGITS || name[STEM_LENGTH] != '.') return false;
    for (*kind = 0; *kind < FR_COUNT_OF(kind_names); ++*kind) {
        if (strcmp(name + STEM_LENGTH + 1, kind_names[*kind]) == 0) return true;
    }
    return false;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const fr_blob_info *)a)->name, ((const fr_blob_info *)b)->name);
}

static int by_use(const void *a, const void *b) {
    int64_t first = ((const fr_blob_info *)a)->used_ns, second = ((const fr_blob_info *)b)->used_ns;
    return first == second ? by_name(b, a) : (first > second) - (first < second);
}

// Touching a large blob would change its identity and so void its seal. Its seal is touched instead, and this gives
// both files the later of their two times.
static void date_by_seals(fr_blob_list *list) {
    qsort(list->items, list->count, sizeof *list->items, by_name);
    for (size_t i = 1; i < list->count; i++) {
        fr_blob_info *a = &list->items[i - 1], *b = &list->items[i];
        if (strncmp(a->name, b->name, STEM_LENGTH) == 0) a->used_ns = b->used_ns = fr_max(a->used_ns, b->used_ns);
    }
}

fr_status fr_blob_store_list(const fr_blob_store *store, fr_blob_list *list) {
    *list = (fr_blob_list){0};
    DIR *folder = opendir(store->folder);
    if (!folder) return errno == ENOENT ? NULL : fr_system_error();
    bool listed = true;
    for (const struct dirent *item; listed && (item = readdir(folder));) {
        fr_blob_info info = {0};
        struct stat file;
        if (!parse_name(item->d_name, &info.kind)) continue;
        if (fstatat(dirfd(folder), item->d_name, &file, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(file.st_mode)) continue;
        memcpy(info.name, item->d_name, strlen(item->d_name) + 1);
        info.bytes = file.st_size;
        info.used_ns = fr_timespec_ns(file.st_mtim);
        listed = FR_PUSH(NULL, *list, info);
    }
    closedir(folder);
    if (!listed) {
        fr_free(list->items);
        *list = (fr_blob_list){0};
        return fr_out_of_memory();
    }
    if (list->count == 0) return NULL;
    date_by_seals(list);
    qsort(list->items, list->count, sizeof *list->items, by_use);
    return NULL;
}

static fr_status remove_file(const fr_blob_store *store, const fr_blob_info *info) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", store->folder, info->name);
    return unlink(path) == 0 || errno == ENOENT ? NULL : fr_system_error();
}

fr_status fr_blob_store_make_room(const fr_blob_store *store, int64_t incoming) {
    fr_blob_list list;
    FR_TRY(fr_blob_store_list(store, &list));
    int64_t bytes = incoming;
    for (size_t i = 0; i < list.count; i++) bytes += list.items[i].bytes;

    fr_status status = NULL;
    for (size_t i = 0; i < list.count && !status; i++) {
        const fr_blob_info *info = &list.items[i];
        bool unwanted = info->kind == FR_BLOB_PARTIAL
                            ? time(NULL) - info->used_ns / FR_SECOND_NS > ABANDONED_AFTER_SECONDS
                            : bytes > store->limit || list.count - i > MAX_FILES;
        if (!unwanted) continue;
        status = remove_file(store, info);
        bytes -= info->bytes;
    }
    fr_free(list.items);
    return status;
}

fr_status fr_blob_store_clear(const fr_blob_store *store) {
    fr_blob_list list;
    FR_TRY(fr_blob_store_list(store, &list));
    fr_status status = NULL;
    for (size_t i = 0; i < list.count && !status; i++) status = remove_file(store, &list.items[i]);
    fr_free(list.items);
    return status;
}
