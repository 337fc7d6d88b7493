// Finding and opening the files of a model's external data.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "onnx/source.h"

// A model may have a file for each of thousands of tensors. Those up to this size are held in memory.
#define SMALL_FILE_BYTES (256 << 10)
// Up to this many of the larger files stay open. The others are reopened for each read; see fr_input_file_park.
#define MAX_OPEN_FILES 24
#define MISSING_ADVICE "the model needs its external data file beside it"

// Takes `file` over.
static fr_status add_data(fr_model *model, const char *location, const char *path, fr_input_file *file) {
    fr_source *source = fr_source_add(model, location, path, file);
    FR_NEED(source);
    const char *diagnosis = fr_source_diagnose_download(source);
    if (diagnosis) return fr_error(FERRULE_INVALID_MODEL, "the external data file '%s' is %s", path, diagnosis);
    if (source->size <= SMALL_FILE_BYTES) return fr_source_hold_in_memory(source, source);
    if (model->open_data_files++ >= MAX_OPEN_FILES || fr_input_files_are_many()) fr_input_file_park(file);
    return NULL;
}

fr_status fr_source_add_data(fr_model *model, const char *location, const char *path) {
    fr_input_file *file = NULL;
    FR_TRY(fr_context(fr_input_file_open(path, &file), "the model's external data: cannot open '%s'", path));
    return add_data(model, location, path, file);
}

// ---- Beside the model ----

bool fr_stays_inside_folder(const char *location) {
    if (location[0] == '/') return false;
    int depth = 0;
    for (const char *part = location; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && part[0] == '.' && part[1] == '.') {
            if (--depth < 0) return false;
        } else if (length != 1 || part[0] != '.') {
            depth++;
        }
        part += length;
    }
    return true;
}

static const char *path_beside(fr_arena *arena, const char *file, const char *location) {
    const char *slash = strrchr(file, '/');
    return fr_arena_format(arena, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, file, location);
}

static fr_status open_root(fr_arena *arena, const char *file, fr_data_root *root) {
    char real[PATH_MAX];
    const char *folder = path_beside(arena, file, ".");
    FR_NEED(folder);
    if (realpath(folder, real) && faccessat(AT_FDCWD, real, F_OK, AT_EACCESS) == 0)
        FR_NEED(root->path = fr_arena_format(arena, "%s/", strcmp(real, "/") == 0 ? "" : real));
    return fr_input_folder_open(folder, &root->folder);
}

// The path that data files lie beside. NULL if there is no memory.
static const char *anchor_of(const fr_source_finder *finder) {
    fr_model *model = finder->model;
    return finder->folder ? fr_arena_format(&model->arena, "%s/", finder->folder) : model->sources.items[0]->path;
}

// Opens the two folders that data may be in: that of the model's path as it was given, and that of the file which the
// path resolves to. The second counts only if the model that is open really is in it. Otherwise someone could change a
// link after the model was opened, and so point at any folder.
static fr_status open_roots(fr_source_finder *finder) {
    const fr_source *own = finder->model->sources.items[0];
    fr_arena *arena = &finder->model->arena;
    fr_data_root *linked = &finder->roots[1];
    const char *anchor = anchor_of(finder);
    FR_NEED(anchor);
    FR_TRY(open_root(arena, anchor, &finder->roots[0]));
    char real[PATH_MAX];
    if (finder->folder || !realpath(own->path, real)) return NULL;
    FR_TRY(open_root(arena, real, linked));
    if (fr_input_file_is_at(own->file, linked->folder->descriptor, strrchr(real, '/') + 1)) return NULL;
    fr_input_file_release(linked->folder);
    *linked = (fr_data_root){0};
    return NULL;
}

// Looks for the data beside the model's path as it was given, which is where a download cache such as Hugging Face's
// puts its links. Failing that, looks beside the file that the model's path resolves to.
static fr_status resolve(fr_source_finder *finder, const char *location, const char **path, char real[PATH_MAX]) {
    fr_arena *arena = &finder->model->arena;
    const char *anchor = anchor_of(finder);
    FR_NEED(anchor && (*path = path_beside(arena, anchor, location)));
    if (realpath(*path, real)) return NULL;
    int error = errno;
    if (finder->roots[1].path) {
        const char *other = path_beside(arena, finder->roots[1].path, location);
        FR_NEED(other);
        if (realpath(other, real)) {
            *path = other;
            return NULL;
        }
    }
    errno = error;
    return fr_context(fr_system_error(), MISSING_ADVICE ": cannot open '%s'", *path);
}

// Opens the file without following links, so a link that is planted after the caller's check cannot lead outside the
// folder. `real` may be NULL.
static fr_status add_beneath(fr_model *model, const fr_data_root *root, const char *name, const char *location,
                             const char *path, const char *real) {
    fr_input_file *file = NULL;
    FR_TRY(fr_context(fr_input_file_open_beneath(root->folder, name, real, &file), MISSING_ADVICE ": cannot open '%s'",
                      path));
    return add_data(model, location, path, file);
}

static fr_status add_beside_model(fr_source_finder *finder, const char *location) {
    if (!finder->roots[0].folder) FR_TRY(fr_context(open_roots(finder), "cannot open the model's folder"));
    // A user who may not search the folders above the model's cannot resolve links, but can still open plain files.
    if (!finder->roots[0].path)
        return add_beneath(finder->model, &finder->roots[0], location, location, location, NULL);
    const char *path;
    char real[PATH_MAX];
    FR_TRY(resolve(finder, location, &path, real));
    for (size_t i = 0; i < FR_COUNT_OF(finder->roots); i++) {
        const fr_data_root *root = &finder->roots[i];
        if (!root->path || strncmp(real, root->path, strlen(root->path)) != 0) continue;
        return add_beneath(finder->model, root, real + strlen(root->path), location, path, real);
    }
    return fr_error(FERRULE_INVALID_MODEL,
                    "the external data file '%s' leads to '%s', which is outside the model's folder; if that is the "
                    "model's data, move, copy or hard-link it into the folder",
                    path, real);
}

// Indexes the sources that were added since the last call. The first is the model itself.
static fr_status index_sources(fr_source_finder *finder) {
    for (size_t i = finder->by_location.count + 1; i < finder->model->sources.count; i++) {
        fr_source *source = finder->model->sources.items[i];
        FR_NEED(fr_map_put(&finder->by_location, fr_name_key(source->location), source));
    }
    return NULL;
}

fr_status fr_source_find(fr_source_finder *finder, const char *location, const fr_source **source) {
    if (!location[0]) return fr_error(FERRULE_INVALID_MODEL, "its external data has no location");
    if (!fr_stays_inside_folder(location)) {
        return fr_error(FERRULE_INVALID_MODEL, "the external data location '%s' is outside the model's folder",
                        location);
    }
    FR_TRY(index_sources(finder));
    *source = fr_map_get(&finder->by_location, fr_name_key(location));
    if (*source) return NULL;
    if (!finder->may_open_files) {
        return fr_error(FERRULE_INVALID_MODEL,
                        "its elements are in the external data file '%s', so open the model by its path", location);
    }
    FR_TRY(add_beside_model(finder, location));
    *source = finder->model->sources.items[finder->model->sources.count - 1];
    return NULL;
}

void fr_source_finder_free(fr_source_finder *finder) {
    fr_map_free(&finder->by_location);
    for (size_t i = 0; i < FR_COUNT_OF(finder->roots); i++) fr_input_file_release(finder->roots[i].folder);
}
