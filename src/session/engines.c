// The public calls for a session's engines: statistics, waiting and trimming.
#include "base/numbers.h"
#include "base/recycler.h"
#include "session/device_memory.h"

// The percentiles also count `zeros` runs that the histogram leaves out.
static void add_durations(fr_json *json, const char *name, const fr_histogram *durations, int64_t zeros) {
    fr_json_begin_object(json, name);
    fr_json_number(json, "count", (double)fr_histogram_count(durations));
    fr_json_number(json, "total", (double)durations->total_ns / 1e9);
    fr_json_number(json, "p50", (double)fr_histogram_percentile(durations, 50, zeros) / 1e9);
    fr_json_number(json, "p90", (double)fr_histogram_percentile(durations, 90, zeros) / 1e9);
    fr_json_number(json, "p99", (double)fr_histogram_percentile(durations, 99, zeros) / 1e9);
    fr_json_number(json, "max", (double)durations->longest_ns / 1e9);
    fr_json_end(json);
}

ferrule_status *ferrule_session_stats(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    fr_json_begin_array(&out, "backends");
    for (size_t i = 0; i < session->devices.order.count; i++)
        fr_json_string(&out, NULL, session->devices.order.items[i]->name);
    fr_json_end(&out);
    fr_edition *edition = fr_session_hold(session);
    fr_cache_add_stats(edition->cache, &out);
    fr_edition_release(edition);
    int64_t count = fr_histogram_count(&session->latencies);
    add_durations(&out, "latency_seconds", &session->latencies, 0);
    add_durations(&out, "wait_seconds", &session->waits, fr_max(0, count - fr_histogram_count(&session->waits)));
    fr_json_number(&out, "waiting", (double)fr_lane_waiting(&session->lane));
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}

void ferrule_session_wait(ferrule_session *session) {
    if (!session) return;
    fr_edition *edition = fr_session_hold(session);
    fr_cache_wait(edition->cache);
    fr_edition_release(edition);
}

void ferrule_session_trim(ferrule_session *session, size_t keep_bytes) {
    if (session) {
        fr_edition *edition = fr_session_hold(session);
        fr_cache_trim(edition->cache, keep_bytes);
        fr_edition_release(edition);
        fr_session_trim_spaces(session);
    }
    fr_recycler_drain();
}
