// Opening a session from a file or from memory.
#include "runtime/session.h"

ferrule_status *ferrule_session_open(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                     ferrule_session **session) {
    if (!path || !session) return fr_error(FERRULE_INVALID_ARGUMENT, "a path and a place for the session are needed");
    *session = NULL;
    fr_model *model;
    FR_TRY(fr_model_open(path, &model));
    return fr_context(fr_session_create(runtime, model, options, NULL, session), "%s", path);
}

ferrule_status *ferrule_session_open_memory(ferrule_runtime *runtime, const void *bytes, size_t size,
                                            const ferrule_options *options, ferrule_session **session) {
    if ((!bytes && size) || !session) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the model's bytes and a place for the session are needed");
    }
    *session = NULL;
    fr_model *model;
    FR_TRY(fr_model_open_memory(bytes, size, &model));
    return fr_session_create(runtime, model, options, NULL, session);
}
