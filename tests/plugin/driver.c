// The mock device's memory, streams and events. One lock guards all of its streams.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

struct ferrule_event {
    ferrule_stream *stream;
    uint64_t count; // of the stream's entries that come before it
    uint64_t since; // the count of the stream's previous event
};

// A kernel, a copy, or a wait for another stream.
typedef struct entry {
    struct entry *next;
    mock_task task;
    bool is_kernel;
    ferrule_event awaited;
} entry;

struct ferrule_stream {
    entry *first, *last;
    uint64_t queued, done;
    atomic_int holders;
    uint64_t recorded;  // the count of its last event
    uint64_t failed_at; // the count just after the last kernel that failed
};

mock_counters mock_state;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int kernels_ahead;

static void *create(size_t bytes) {
    void *object = calloc(1, bytes);
    if (!object) abort();
    mock_state.live++;
    return object;
}

static void destroy(void *context, void *object) {
    (void)context;
    mock_state.live--;
    free(object);
}

static void close_driver(void *context) {
    (void)context;
    mock_state.live--;
}

static ferrule_status *allocate(void *context, size_t bytes, void **memory) {
    (void)context;
    mock_state.allocations++;
    *memory = memset(create(bytes), 0xff, bytes);
    return NULL;
}

static ferrule_status *init_tensor(void *context, void *memory, const ferrule_value *tensor) {
    (void)context;
    mock_state.typed_buffers += memory == ferrule_tensor_address(tensor).memory && ferrule_tensor_count(tensor);
    return NULL;
}

// ---- Streams ----

static ferrule_status *create_stream(void *context, ferrule_stream **stream) {
    (void)context;
    *stream = create(sizeof **stream);
    (*stream)->holders = 1;
    return NULL;
}

static ferrule_status *wrap_stream(void *context, void *native, ferrule_stream **stream) {
    (void)context;
    *stream = native;
    (*stream)->holders++;
    return NULL;
}

// Entries that never ran stay counted as live.
static void destroy_stream(ferrule_stream *stream) {
    if (--stream->holders == 0) destroy(NULL, stream);
}

static ferrule_status *append(ferrule_stream *stream, entry content) {
    entry *added = create(sizeof *added);
    *added = content;
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    kernels_ahead += content.is_kernel;
    if (kernels_ahead > mock_state.most_ahead) mock_state.most_ahead = kernels_ahead;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void run_until(ferrule_event point) {
    for (ferrule_stream *stream = point.stream; stream->done < point.count; stream->done++) {
        entry *next = stream->first;
        stream->first = next->next;
        kernels_ahead -= next->is_kernel;
        if (next->awaited.stream) {
            run_until(next->awaited);
        } else if (next->is_kernel && mock_state.failing_kernels) {
            mock_state.failing_kernels--;
            stream->failed_at = stream->done + 1;
        } else {
            next->task.run(&next->task);
        }
        destroy(NULL, next);
    }
}

static ferrule_event end_of(ferrule_stream *stream) {
    pthread_mutex_lock(&lock);
    ferrule_event end = {stream, stream->queued, stream->recorded};
    stream->recorded = stream->queued;
    pthread_mutex_unlock(&lock);
    return end;
}

ferrule_status *mock_launch(ferrule_stream *stream, mock_task task) {
    mock_state.kernels++;
    return append(stream, (entry){.task = task, .is_kernel = true});
}

static void move_bytes(const mock_task *task) {
    memcpy(task->result, task->a, task->count);
}

static ferrule_status *upload(ferrule_stream *stream, ferrule_address target, const void *source, size_t bytes) {
    mock_state.uploads++;
    return append(stream, (entry){.task = {move_bytes, mock_pointer(target), source, .count = bytes}});
}

static ferrule_status *download(ferrule_stream *stream, void *target, ferrule_address source, size_t bytes) {
    mock_state.downloads++;
    return append(stream, (entry){.task = {move_bytes, target, mock_pointer(source), .count = bytes}});
}

static ferrule_status *copy(ferrule_stream *stream, ferrule_address target, ferrule_address source, size_t bytes) {
    return append(stream, (entry){.task = {move_bytes, mock_pointer(target), mock_pointer(source), .count = bytes}});
}

// ---- Events ----

static ferrule_status *record_event(ferrule_stream *stream, ferrule_event **event) {
    *event = create(sizeof **event);
    **event = end_of(stream);
    return NULL;
}

static ferrule_status *wait_for_event(ferrule_stream *stream, ferrule_event *event) {
    mock_state.stream_waits++;
    return append(stream, (entry){.awaited = *event});
}

static ferrule_status *synchronize_event(void *context, ferrule_event *event) {
    (void)context;
    pthread_mutex_lock(&lock);
    mock_state.host_waits += event->stream->done < event->count;
    run_until(*event);
    bool has_failed = event->since < event->stream->failed_at && event->stream->failed_at <= event->count;
    pthread_mutex_unlock(&lock);
    return has_failed ? ferrule_status_create(FERRULE_BACKEND_ERROR, "a kernel crashed") : NULL;
}

static ferrule_status *synchronize(ferrule_stream *stream) {
    ferrule_event end = end_of(stream);
    return synchronize_event(NULL, &end);
}

static bool query_event(void *context, ferrule_event *event) {
    (void)context;
    pthread_mutex_lock(&lock);
    bool is_over = event->stream->done >= event->count;
    pthread_mutex_unlock(&lock);
    return is_over;
}

static void free_event(void *context, ferrule_event *event) {
    destroy(context, event);
}

const ferrule_driver mock_driver = {
    .size = sizeof mock_driver,
    .close = close_driver,
    .allocate = allocate,
    .free = destroy,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .upload = upload,
    .download = download,
    .copy = copy,
    .synchronize = synchronize,
    .record_event = record_event,
    .wait_for_event = wait_for_event,
    .synchronize_event = synchronize_event,
    .query_event = query_event,
    .free_event = free_event,
    .wrap_stream = wrap_stream,
    .init_tensor = init_tensor,
};
