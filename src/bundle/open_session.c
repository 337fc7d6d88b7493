// Opening a session from a model or a bundle, in a file or in memory.
#include <string.h>

#include "bundle/bundle.h"
#include "onnx/source.h"

// Until a file's checksums are known, a touch cannot be told from a write. So opening starts again after either, up to
// this many times.
#define OPENING_ATTEMPTS 4

static fr_status open_file(ferrule_runtime *runtime, const fr_source *file, const ferrule_options *options,
                           fr_model_edit edit, ferrule_session **session) {
    if (fr_source_is_bundle(file)) return fr_bundle_open(runtime, file, options, session);
    fr_model *model;
    FR_TRY(fr_model_open(file->path, &model));
    fr_status status = edit.apply ? edit.apply(edit.context, model) : NULL;
    if (status) fr_model_free(model);
    return fr_context(status ? status : fr_session_create(runtime, model, options, NULL, NULL, session), "%s",
                      file->path);
}

static fr_status open_path(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                           fr_model_edit edit, ferrule_session **session) {
    fr_model *holder = fr_alloc(1, sizeof *holder); // of the open file, and nothing else
    FR_NEED(holder);
    fr_status status = fr_source_add_file(holder, "", path);
    if (!status) status = open_file(runtime, holder->sources.items[0], options, edit, session);
    fr_model_free(holder);
    return status;
}

fr_status fr_session_open_edited(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                 fr_model_edit edit, ferrule_session **session) {
    *session = NULL;
    for (int attempt = 1;; attempt++) {
        fr_status status = open_path(runtime, path, options, edit, session);
        if (attempt == OPENING_ATTEMPTS || !fr_status_says_changed(status)) return status;
        ferrule_status_free(status);
    }
}

ferrule_status *ferrule_session_open(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                     ferrule_session **session) {
    if (!path || !session) return fr_error(FERRULE_INVALID_ARGUMENT, "a path and a place for the session are needed");
    return fr_session_open_edited(runtime, path, options, (fr_model_edit){0}, session);
}

ferrule_status *ferrule_session_open_memory(ferrule_runtime *runtime, const void *bytes, size_t size,
                                            const ferrule_options *options, ferrule_session **session) {
    if ((!bytes && size) || !session) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the model's bytes and a place for the session are needed");
    }
    *session = NULL;
    fr_source memory = {"", "<bytes>", NULL, bytes, .size = (int64_t)size};
    if (fr_source_is_bundle(&memory)) return fr_bundle_open(runtime, &memory, options, session);
    fr_model *model;
    FR_TRY(fr_model_open_memory(bytes, size, &model));
    return fr_session_create(runtime, model, options, NULL, NULL, session);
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
