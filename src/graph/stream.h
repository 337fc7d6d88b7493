// A device's streams, and the work on them that nobody has waited for yet.
//
// A run that does not wait leaves an fr_work on its space's list: an event, and a reference to each tensor that it
// uses, so that none is freed or reused. Whoever next touches one of them waits for that event first.
//
//     stream A   [segment 1 writes t]--event--[segment 2 reads t]    in order already, so no wait
//     stream B                           `----[segment 3 reads t]    the stream waits for the event
//     host                               `----[downloads t]          the thread waits for it
#ifndef FR_GRAPH_STREAM_H
#define FR_GRAPH_STREAM_H

#include "graph/space.h"

struct fr_stream {
    ferrule_stream *handle;
    fr_stream_use use;
    void *scratch;
    size_t scratch_bytes;
    size_t recent_bytes; // the most scratch that its last `recent_runs` runs needed
    int recent_runs;

    // The space's monitor guards these.
    fr_stream *next_idle;
    int work_count;     // on the space's list
    pthread_t thread;   // that gave it back
    uint64_t last_used; // on the space's clock
};

// The device work of one call of a session. A zeroed struct is one with no lent stream.
typedef struct fr_timeline {
    fr_space *lender;           // NULL unless the user lent a stream
    ferrule_stream *lent;       // as the driver wrapped it
    atomic_bool has_work;       // some run did not wait
    _Atomic(fr_status) failure; // the first that its work met on the device
} fr_timeline;

// A stream for the calling thread alone, until it gives it back. Work may still be queued on it.
fr_status fr_stream_take(fr_space *space, fr_stream_use use, fr_stream **stream);
void fr_stream_give_back(fr_space *space, fr_stream *stream);
// Waits for the stream, and gives it back. Returns `status`, or else how the wait went.
fr_status fr_stream_finish(fr_space *space, fr_stream *stream, fr_status status);
// Makes its scratch large enough for a run, or smaller if it has long been too large.
fr_status fr_stream_reserve(fr_space *space, fr_stream *stream, size_t bytes);
// Frees the scratch of the streams that have been idle for this many ticks of the clock.
void fr_streams_trim(fr_space *space, uint64_t ticks);
void fr_streams_destroy(fr_space *space);

// Values that some work uses. Those that are NULL or not in its space are passed over.
typedef struct fr_value_span {
    ferrule_value *const *items;
    size_t count;
} fr_value_span;

// Notes that what is queued on the stream so far reads and writes these values, instead of waiting for it.
fr_status fr_work_add(fr_space *space, fr_stream *stream, fr_timeline *owner, fr_value_span reads,
                      fr_value_span writes);
// Drops the work that is over from the list.
void fr_work_poll(fr_space *space);
// Waits for all the work on the list.
void fr_work_drain(fr_space *space);
// Waits until the value, which may be on the host, can be read or written. With a `stream` of the value's own space, it
// is that stream that waits and not the thread. A value whose writer has failed cannot be read.
fr_status fr_value_await(const ferrule_value *value, bool to_write, const fr_stream *stream);
// How many references there are to the value, apart from those of queued work.
int fr_value_holders(const ferrule_value *value);

// Puts the timeline's use of these values after what the user has queued on the `native` stream.
fr_status fr_timeline_borrow(fr_timeline *timeline, fr_space *space, void *native, fr_value_span inputs,
                             fr_value_span outputs);
// Waits for the timeline's work in this space, or has the lent stream wait for it.
void fr_timeline_join(fr_timeline *timeline, fr_space *space);
// After every join. Returns the device's failure if there was one, since that may have caused `status`, or else that.
fr_status fr_timeline_end(fr_timeline *timeline, fr_status status);

#endif
