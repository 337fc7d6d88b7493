// The pool of streams. There are as many as there have been runs at once, and their scratch follows the recent need.
#include "graph/stream.h"

// Scratch is freed when this many runs have needed less than half of it, or have all used other streams.
#define PATIENCE 64
#define SMALL_SCRATCH ((size_t)1 << 20)

// A thread goes on with the stream on which it has work, so that its segments need no events between them. It never
// queues behind another thread's work.
static fr_stream *take_idle(fr_space *space, fr_stream_use use) {
    fr_stream **best = NULL;
    fr_monitor_enter(&space->monitor);
    for (fr_stream **link = &space->idle_streams[use]; *link; link = &(*link)->next_idle) {
        if ((*link)->work_count ? pthread_equal((*link)->thread, pthread_self()) : !best) best = link;
    }
    fr_stream *stream = best ? *best : NULL;
    if (stream) *best = stream->next_idle;
    fr_monitor_leave(&space->monitor);
    return stream;
}

fr_status fr_stream_take(fr_space *space, fr_stream_use use, fr_stream **stream) {
    FR_TRY(fr_space_check_process(space));
    fr_work_poll(space);
    if ((*stream = take_idle(space, use))) return NULL;
    FR_NEED(*stream = fr_alloc(1, sizeof **stream));
    (*stream)->use = use;
    fr_status status = space->driver.create_stream(space->context, &(*stream)->handle);
    if (status) fr_free(*stream);
    return status;
}

void fr_stream_give_back(fr_space *space, fr_stream *stream) {
    fr_monitor_enter(&space->monitor);
    bool trims = stream->use == FR_FOR_RUNS && ++space->clock % PATIENCE == 0;
    stream->last_used = space->clock;
    stream->thread = pthread_self();
    stream->next_idle = space->idle_streams[stream->use];
    space->idle_streams[stream->use] = stream;
    fr_monitor_leave(&space->monitor);
    if (trims) fr_streams_trim(space, PATIENCE);
}

fr_status fr_stream_finish(fr_space *space, fr_stream *stream, fr_status status) {
    fr_status waited = space->driver.synchronize(stream->handle);
    fr_stream_give_back(space, stream);
    if (!status) return waited;
    ferrule_status_free(waited);
    return status;
}

// The caller frees what it returns.
static void *detach_scratch(fr_stream *stream) {
    void *scratch = stream->scratch;
    stream->scratch = NULL;
    stream->scratch_bytes = 0;
    return scratch;
}

fr_status fr_stream_reserve(fr_space *space, fr_stream *stream, size_t bytes) {
    if (bytes > stream->recent_bytes) stream->recent_bytes = bytes;
    size_t wanted = bytes, held = stream->scratch_bytes;
    bool too_large = false;
    if (++stream->recent_runs == PATIENCE) {
        too_large = held > SMALL_SCRATCH && held / 2 > stream->recent_bytes;
        if (too_large) wanted = stream->recent_bytes;
        stream->recent_runs = 0;
        stream->recent_bytes = 0;
    }
    if (bytes <= held && !too_large) return NULL;

    if (stream->scratch) {
        FR_TRY(space->driver.synchronize(stream->handle));
        space->driver.free(space->context, detach_scratch(stream));
    }
    // A decoder asks for a little more at each step.
    if (!too_large && held + held / 4 > bytes) wanted = held + held / 4;
    if (wanted > bytes) ferrule_status_free(fr_space_allocate(space, wanted, &stream->scratch));
    fr_status status = NULL;
    if (!stream->scratch && bytes) status = fr_space_allocate(space, wanted = bytes, &stream->scratch);
    stream->scratch_bytes = stream->scratch ? wanted : 0;
    return fr_context(status, "allocating %zu bytes on %s", bytes, space->name);
}

static void *detach_idle_scratch(fr_space *space, uint64_t ticks) {
    void *scratch = NULL;
    fr_monitor_enter(&space->monitor);
    for (fr_stream *stream = space->idle_streams[FR_FOR_RUNS]; stream && !scratch; stream = stream->next_idle) {
        if (!stream->work_count && space->clock - stream->last_used >= ticks) scratch = detach_scratch(stream);
    }
    fr_monitor_leave(&space->monitor);
    return scratch;
}

void fr_streams_trim(fr_space *space, uint64_t ticks) {
    if (!fr_claim_holds(space->process)) return;
    for (void *scratch; (scratch = detach_idle_scratch(space, ticks));) space->driver.free(space->context, scratch);
}

void fr_streams_destroy(fr_space *space) {
    for (int use = 0; use < FR_STREAM_USES; use++) {
        for (fr_stream *stream = space->idle_streams[use], *next; stream; stream = next) {
            next = stream->next_idle;
            space->driver.destroy_stream(stream->handle);
            fr_free(stream);
        }
    }
}
