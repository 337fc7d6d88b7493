// The public calls for a session's engines: statistics, waiting and trimming.
#include "base/recycler.h"
#include "session/device_memory.h"

ferrule_status *ferrule_session_stats(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    return fr_cache_stats(session->cache, json);
}

void ferrule_session_wait(ferrule_session *session) {
    if (session) fr_cache_wait(session->cache);
}

void ferrule_session_trim(ferrule_session *session, size_t keep_bytes) {
    if (session) fr_cache_trim(session->cache, keep_bytes);
    if (session) fr_session_trim_spaces(session);
    fr_recycler_drain();
}
