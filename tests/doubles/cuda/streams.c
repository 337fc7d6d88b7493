// Streams, their events, and the graphs that are captured from them.
#include <stdlib.h>
#include <string.h>

#include "double.h"

typedef struct work {
    struct work *next;
    work_fn run;
    size_t size;
    max_align_t arguments[];
} work;

typedef struct work_list {
    work *first, *last;
} work_list;

typedef struct stream {
    object base;
    work_list pending, captured;
    uint64_t queued_count, done_count; // of all the work that was ever pending
    bool capturing, voided;
} stream;

// The end of the work that a stream had when the event was recorded.
typedef struct stream_point {
    stream *on;
    uint64_t count;
} stream_point;

typedef struct event {
    object base;
    stream_point point;
} event;

typedef struct graph {
    object base;
    work_list nodes;
} graph, executable_graph;

static stream legacy_streams[DEVICE_COUNT];
static stream *captured_globally; // by whichever thread
static bool voids_next_capture;
static _Thread_local stream *captured_here;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static void append(work_list *list, work_fn run, const void *arguments, size_t size) {
    work *added = malloc(sizeof *added + size);
    if (!added) abort();
    *added = (work){.run = run, .size = size};
    memcpy(added->arguments, arguments, size);
    *(list->last ? &list->last->next : &list->first) = added;
    list->last = added;
}

static void run_all(const work_list *list, int device) {
    for (const work *each = list->first; each; each = each->next) each->run(each->arguments, device);
}

static void clear(work_list *list) {
    for (work *each = list->first, *next; each; each = next) {
        next = each->next;
        free(each);
    }
    *list = (work_list){0};
}

// Stream 0 is refused, since a null handle is more often a mistake than a choice.
static stream *stream_of(CUstream handle) {
    if (handle == CU_STREAM_LEGACY && current_device() != ANY_DEVICE) return &legacy_streams[current_device()];
    return handle != CU_STREAM_LEGACY && USABLE(stream, handle) ? (stream *)handle : NULL;
}

bool is_capturing(CUstream handle) {
    const stream *found = stream_of(handle);
    return found && found->capturing;
}

bool spares_captures(void) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return true;
    stream *harmed = captured_here || thread_mode != CU_STREAM_CAPTURE_MODE_GLOBAL ? captured_here : captured_globally;
    if (harmed) harmed->voided = true;
    return !harmed;
}

CUresult enqueue(CUstream handle, work_fn run, const void *arguments, size_t size) {
    stream *found = stream_of(handle);
    REQUIRE(found, CUDA_ERROR_INVALID_HANDLE);
    if (found->voided) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    append(found->capturing ? &found->captured : &found->pending, run, arguments, size);
    found->queued_count += !found->capturing;
    return CUDA_SUCCESS;
}

static void run_until(const void *arguments, int device) {
    const stream_point *point = arguments;
    work_list *pending = &point->on->pending;
    while (point->on->done_count < point->count) {
        work *first = pending->first;
        first->run(first->arguments, device);
        if (!(pending->first = first->next)) pending->last = NULL;
        point->on->done_count++;
        free(first);
    }
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER();
    REQUIRE(current_device() != ANY_DEVICE, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    *handle = (CUstream)CREATE(stream, current_device());
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    ENTER();
    REQUIRE(DESTROY(stream, handle), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(!((stream *)handle)->pending.first && !((stream *)handle)->capturing, CUDA_ERROR_ILLEGAL_STATE);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER();
    stream *found = stream_of(handle);
    REQUIRE(found, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(!found->capturing && spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    run_until(&(stream_point){found, found->queued_count}, current_device());
    return CUDA_SUCCESS;
}

// ---- Events ----

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER();
    REQUIRE(current_device() != ANY_DEVICE, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(flags == CU_EVENT_DISABLE_TIMING, CUDA_ERROR_INVALID_VALUE);
    *handle = (CUevent)CREATE(event, current_device());
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
    ENTER();
    REQUIRE(DESTROY(event, handle), CUDA_ERROR_INVALID_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    ENTER();
    stream *found = stream_of(stream_handle);
    REQUIRE(found && USABLE(event, handle), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(!found->capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    ((event *)handle)->point = (stream_point){found, found->queued_count};
    return CUDA_SUCCESS;
}

// NULL unless the event has been recorded.
static const stream_point *point_of(CUevent handle) {
    return USABLE(event, handle) && ((event *)handle)->point.on ? &((event *)handle)->point : NULL;
}

CUresult cuEventQuery(CUevent handle) {
    ENTER();
    const stream_point *point = point_of(handle);
    REQUIRE(point, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return point->on->done_count < point->count ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER();
    REQUIRE(point_of(handle), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(spares_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    run_until(point_of(handle), current_device());
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
    ENTER();
    REQUIRE(point_of(handle) && flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!is_capturing(stream_handle), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return enqueue(stream_handle, run_until, point_of(handle), sizeof(stream_point));
}

// ---- Graphs ----

void double_void_next_capture(void) {
    voids_next_capture = true;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    ENTER();
    REQUIRE(stream_of(handle), CUDA_ERROR_INVALID_HANDLE);
    *status = is_capturing(handle) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    ENTER();
    stream *found = stream_of(handle);
    REQUIRE(found && handle != CU_STREAM_LEGACY && !found->capturing && !captured_here, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL ||
                (mode == CU_STREAM_CAPTURE_MODE_GLOBAL && !captured_globally),
            CUDA_ERROR_INVALID_VALUE);
    if (mode == CU_STREAM_CAPTURE_MODE_GLOBAL) captured_globally = found;
    found->capturing = true;
    found->voided = voids_next_capture;
    voids_next_capture = false;
    captured_here = found;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *result) {
    ENTER();
    stream *found = stream_of(handle);
    REQUIRE(found && found == captured_here, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    found->capturing = false;
    captured_here = NULL;
    if (found == captured_globally) captured_globally = NULL;
    if (found->voided) {
        found->voided = false;
        clear(&found->captured);
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    graph *created = CREATE(graph, current_device());
    created->nodes = found->captured;
    found->captured = (work_list){0};
    *result = (CUgraph)created;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph handle, unsigned long long flags) {
    ENTER();
    REQUIRE(USABLE(graph, handle) && flags == 0, CUDA_ERROR_INVALID_VALUE);
    executable_graph *created = CREATE(executable_graph, current_device());
    for (const work *each = ((graph *)handle)->nodes.first; each; each = each->next)
        append(&created->nodes, each->run, each->arguments, each->size);
    *result = (CUgraphExec)created;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER();
    REQUIRE(DESTROY(graph, handle), CUDA_ERROR_INVALID_VALUE);
    clear(&((graph *)handle)->nodes);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER();
    REQUIRE(DESTROY(executable_graph, handle), CUDA_ERROR_INVALID_VALUE);
    clear(&((executable_graph *)handle)->nodes);
    return CUDA_SUCCESS;
}

static void run_graph(const void *arguments, int device) {
    const executable_graph *launched = *(executable_graph *const *)arguments;
    if (is_usable(launched, "executable_graph", device)) run_all(&launched->nodes, device);
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
    ENTER();
    REQUIRE(USABLE(executable_graph, handle), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream_handle, run_graph, &handle, sizeof(CUgraphExec));
}
