// The public calls that record shapes, keep profiles and build their engines.
#include <string.h>

#include "bundle/profiles.h"
#include "graph/json_numbers.h"

void ferrule_session_record(ferrule_session *session, bool on) {
    if (!session) return;
    fr_edition *edition = fr_session_hold_steady(session);
    fr_cache_record(edition->cache, on);
    fr_session_release_steady(edition);
}

ferrule_status *ferrule_session_build(ferrule_session *session, const char *strategy, ferrule_progress_fn progress,
                                      void *context) {
    static const char *const names[] = {[FR_STRATEGY_RANGE] = "range",
                                        [FR_STRATEGY_OPTIMAL] = "optimal",
                                        [FR_STRATEGY_RANGE | FR_STRATEGY_OPTIMAL] = "range+optimal"};
    if (!session || !strategy) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a strategy are needed");
    for (unsigned strategies = 1; strategies < FR_COUNT_OF(names); strategies++) {
        if (strcmp(strategy, names[strategies]) != 0) continue;
        fr_edition *edition = fr_session_hold_steady(session);
        fr_status status = fr_cache_adopt_recordings(edition->cache, strategies);
        if (!status && edition->lacks_recordings) status = fr_edition_derive_profiles(edition, edition);
        if (!status) edition->lacks_recordings = false;
        fr_session_release_steady(edition); // since `progress` may call the session
        edition = fr_session_hold(session);
        if (!status) status = fr_cache_build(edition->cache, false, progress, context);
        fr_edition_release(edition);
        return status;
    }
    return fr_error(FERRULE_INVALID_ARGUMENT, "unknown strategy '%s'; there are range, optimal and range+optimal",
                    strategy);
}

ferrule_status *ferrule_session_profiles(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    fr_json document = {0};
    fr_edition *edition = fr_session_hold(session);
    fr_edition_write_profiles(edition, &document, NULL);
    fr_edition_release(edition);
    return fr_json_finish(&document, json);
}

ferrule_status *ferrule_session_set_profiles(ferrule_session *session, const char *json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and the profiles are needed");
    cJSON *root;
    fr_status status = fr_json_parse_object(json, strlen(json), &root);
    fr_edition *edition = fr_session_hold_steady(session);
    if (!status) status = fr_edition_read_profiles(edition, root);
    fr_session_release_steady(edition);
    cJSON_Delete(root);
    return fr_context(status, "profiles");
}
