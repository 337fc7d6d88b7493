// Opening a session from a model or a bundle, in a file or in memory.
#include <string.h>

#include "bundle/bundle.h"
#include "onnx/overrides.h"
#include "onnx/source.h"

// Until a file's checksums are known, a touch cannot be told from a write. So opening starts again after either, up to
// this many times.
#define OPENING_ATTEMPTS 4

// How a model is to be opened.
typedef struct opening {
    ferrule_runtime *runtime;
    const ferrule_options *options;
    const ferrule_override *overrides;
    size_t override_count;
    fr_model_edit edit;
} opening;

static fr_status open_bundle(const opening *how, const fr_source *file, ferrule_session **session) {
    for (size_t i = 0; i < how->override_count; i++) {
        if (!fr_override_replaces_weights(&how->overrides[i])) continue;
        return fr_error(FERRULE_UNSUPPORTED, "'%s' is a bundle, whose weights cannot be replaced; open the ONNX model",
                        file->path);
    }
    return fr_bundle_open(how->runtime, file, how->options, session);
}

static fr_status open_file(const opening *how, const fr_source *file, ferrule_session **session) {
    if (fr_source_is_bundle(file)) return open_bundle(how, file, session);
    fr_model *model;
    FR_TRY(fr_model_open_overridden(file->path, NULL, 0, how->overrides, how->override_count, &model));
    fr_status status = how->edit.apply ? how->edit.apply(how->edit.context, model) : NULL;
    if (status) fr_model_free(model);
    return fr_context(status ? status : fr_session_create(how->runtime, model, how->options, NULL, NULL, session), "%s",
                      file->path);
}

static fr_status open_path_once(const opening *how, const char *path, ferrule_session **session) {
    fr_model *holder = fr_alloc(1, sizeof *holder); // of the open file, and nothing else
    FR_NEED(holder);
    fr_status status = fr_source_add_file(holder, "", path);
    if (!status) status = open_file(how, holder->sources.items[0], session);
    fr_model_free(holder);
    return status;
}

static fr_status open_path(const opening *how, const char *path, ferrule_session **session) {
    *session = NULL;
    for (int attempt = 1;; attempt++) {
        fr_status status = open_path_once(how, path, session);
        if (attempt == OPENING_ATTEMPTS || !fr_status_says_changed(status)) return status;
        ferrule_status_free(status);
    }
}

static fr_status open_memory(const opening *how, const void *bytes, size_t size, ferrule_session **session) {
    if ((!bytes && size) || !session) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the model's bytes and a place for the session are needed");
    }
    *session = NULL;
    fr_source memory = {"", "<bytes>", NULL, bytes, .size = (int64_t)size};
    if (fr_source_is_bundle(&memory)) return open_bundle(how, &memory, session);
    fr_model *model;
    FR_TRY(fr_model_open_overridden(NULL, bytes, size, how->overrides, how->override_count, &model));
    return fr_session_create(how->runtime, model, how->options, NULL, NULL, session);
}

fr_status fr_session_open_edited(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                 fr_model_edit edit, ferrule_session **session) {
    return open_path(&(opening){runtime, options, .edit = edit}, path, session);
}

ferrule_status *ferrule_session_open(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                     ferrule_session **session) {
    if (!path || !session) return fr_error(FERRULE_INVALID_ARGUMENT, "a path and a place for the session are needed");
    return open_path(&(opening){runtime, options}, path, session);
}

ferrule_status *ferrule_session_open_memory(ferrule_runtime *runtime, const void *bytes, size_t size,
                                            const ferrule_options *options, ferrule_session **session) {
    return open_memory(&(opening){runtime, options}, bytes, size, session);
}

ferrule_status *ferrule_session_open_overridden(ferrule_runtime *runtime, const char *path, const void *bytes,
                                                size_t size, const ferrule_override *overrides, size_t count,
                                                const ferrule_options *options, ferrule_session **session) {
    if ((count && !overrides) || !session)
        return fr_error(FERRULE_INVALID_ARGUMENT, "the overrides and a place for the session are needed");
    opening how = {runtime, options, overrides, count};
    return path ? open_path(&how, path, session) : open_memory(&how, bytes, size, session);
}

static fr_status check_data_files(const char *const *locations, const char *const *paths, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!locations || !paths || !locations[i] || !paths[i]) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "data file %zu needs a location and a path", i);
        }
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (strcmp(locations[earlier], locations[i]) != 0) continue;
            return fr_error(FERRULE_INVALID_ARGUMENT, "the location '%s' is given twice", locations[i]);
        }
    }
    return NULL;
}

ferrule_status *ferrule_session_open_with_data(ferrule_runtime *runtime, const void *bytes, size_t size,
                                               const char *const *locations, const char *const *paths, size_t count,
                                               const ferrule_options *options, ferrule_session **session) {
    if (!count || !bytes || !session) return ferrule_session_open_memory(runtime, bytes, size, options, session);
    *session = NULL;
    FR_TRY(check_data_files(locations, paths, count));
    fr_model *model;
    FR_TRY(fr_model_open_with_data(bytes, size, locations, paths, count, &model));
    return fr_session_create(runtime, model, options, NULL, NULL, session);
}
