// Streams, the copies and events on them, and the graphs that are captured from them.
#include "cuda/context.h"

// Returns the status of one call of the driver, made in the context.
#define RETURN_CALL(context, function, ...)                                               \
    do {                                                                                  \
        FR_TRY(fr_cuda_enter(context));                                                   \
        return fr_cuda_leave(context, CUDA_CALL(&(context)->api, function, __VA_ARGS__)); \
    } while (0)

// While a blocking stream is being captured, no thread of the process may use the default stream.
static fr_status create_native(cuda_stream *stream) {
    RETURN_CALL(stream->context, cuStreamCreate, &stream->native, CU_STREAM_NON_BLOCKING);
}

static fr_status create_stream(void *context, ferrule_stream **created) {
    cuda_stream *stream = fr_alloc(1, sizeof *stream);
    FR_NEED(stream);
    stream->context = (cuda_context *)context;
    fr_status status = create_native(stream);
    if (status) fr_free(stream);
    *created = status ? NULL : (ferrule_stream *)stream;
    return status;
}

// Waiting for an event of a stream that is being captured would draw our own streams into the user's graph.
static fr_status refuse_capture(const cuda_context *context, CUstream native) {
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    FR_TRY(fr_cuda_enter(context));
    FR_TRY(fr_cuda_leave(context, CUDA_CALL(&context->api, cuStreamIsCapturing, native, &state)));
    if (state == CU_STREAM_CAPTURE_STATUS_NONE) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "the lent stream is being captured, and a run cannot be part of a CUDA graph");
}

static fr_status wrap_stream(void *context, void *native, ferrule_stream **wrapped) {
    cuda_stream lent = {context, native ? native : CU_STREAM_LEGACY, .is_lent = true};
    FR_TRY(refuse_capture(context, lent.native));
    cuda_stream *stream = fr_alloc(1, sizeof *stream);
    FR_NEED(stream);
    *stream = lent;
    *wrapped = (ferrule_stream *)stream;
    return NULL;
}

static void destroy_stream(ferrule_stream *handle) {
    cuda_stream *stream = (cuda_stream *)handle;
    const cuda_context *context = stream->context;
    if (!stream->is_lent && fr_cuda_try_enter(context)) {
        if (stream->dnn_handle) context->dnn.cudnnDestroy(stream->dnn_handle);
        context->api.cuStreamDestroy(stream->native);
        fr_cuda_leave(context, NULL);
    }
    fr_free(stream);
}

static fr_status upload(ferrule_stream *handle, ferrule_address target, const void *source, size_t bytes) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuMemcpyHtoDAsync, cuda_pointer(target), source, bytes, stream->native);
}

static fr_status download(ferrule_stream *handle, void *target, ferrule_address source, size_t bytes) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuMemcpyDtoHAsync, target, cuda_pointer(source), bytes, stream->native);
}

static fr_status copy(ferrule_stream *handle, ferrule_address target, ferrule_address source, size_t bytes) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuMemcpyDtoDAsync, cuda_pointer(target), cuda_pointer(source), bytes, stream->native);
}

static fr_status synchronize(ferrule_stream *handle) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuStreamSynchronize, stream->native);
}

// ---- Events: a ferrule_event is a CUevent ----

static fr_status create_and_record(const cuda_stream *stream, ferrule_event **event) {
    const cuda_api *api = &stream->context->api;
    CUevent created = NULL;
    FR_TRY(CUDA_CALL(api, cuEventCreate, &created, CU_EVENT_DISABLE_TIMING));
    fr_status status = CUDA_CALL(api, cuEventRecord, created, stream->native);
    if (status) api->cuEventDestroy(created);
    *event = status ? NULL : (ferrule_event *)created;
    return status;
}

static fr_status record_event(ferrule_stream *handle, ferrule_event **event) {
    const cuda_stream *stream = (cuda_stream *)handle;
    FR_TRY(fr_cuda_enter(stream->context));
    return fr_cuda_leave(stream->context, create_and_record(stream, event));
}

static fr_status wait_for_event(ferrule_stream *handle, ferrule_event *event) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuStreamWaitEvent, stream->native, (CUevent)event, 0);
}

static fr_status synchronize_event(void *opened, ferrule_event *event) {
    const cuda_context *context = opened;
    RETURN_CALL(context, cuEventSynchronize, (CUevent)event);
}

static bool query_event(void *opened, ferrule_event *event) {
    const cuda_context *context = opened;
    if (!fr_cuda_try_enter(context)) return true;
    CUresult result = context->api.cuEventQuery((CUevent)event);
    fr_cuda_leave(context, NULL);
    return result != CUDA_ERROR_NOT_READY;
}

static void free_event(void *opened, ferrule_event *event) {
    const cuda_context *context = opened;
    if (!fr_cuda_try_enter(context)) return;
    context->api.cuEventDestroy((CUevent)event);
    fr_cuda_leave(context, NULL);
}

const ferrule_driver fr_cuda_base_driver = {
    .size = sizeof(ferrule_driver),
    .close = fr_cuda_close,
    .allocate = fr_cuda_allocate,
    .free = fr_cuda_free,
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
    .check_memory = fr_cuda_check_memory,
    .synchronize_user = fr_cuda_synchronize_user,
};

// ---- CUDA graphs: a gpu_graph is a CUgraphExec ----

// In this mode, other threads may go on allocating and loading modules.
fr_status fr_cuda_begin_capture(ferrule_stream *handle) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuStreamBeginCapture, stream->native, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static fr_status end_capture(const cuda_stream *stream, gpu_graph **graph) {
    const cuda_api *api = &stream->context->api;
    CUgraph captured = NULL;
    CUgraphExec executable = NULL;
    FR_TRY(CUDA_CALL(api, cuStreamEndCapture, stream->native, &captured));
    fr_status status = CUDA_CALL(api, cuGraphInstantiateWithFlags, &executable, captured, 0);
    api->cuGraphDestroy(captured);
    if (!status) *graph = (gpu_graph *)executable;
    return status;
}

fr_status fr_cuda_end_capture(ferrule_stream *handle, gpu_graph **graph) {
    const cuda_stream *stream = (cuda_stream *)handle;
    *graph = NULL;
    FR_TRY(fr_cuda_enter(stream->context));
    return fr_cuda_leave(stream->context, end_capture(stream, graph));
}

fr_status fr_cuda_launch_graph(ferrule_stream *handle, const gpu_graph *graph) {
    const cuda_stream *stream = (cuda_stream *)handle;
    RETURN_CALL(stream->context, cuGraphLaunch, (CUgraphExec)graph, stream->native);
}

void fr_cuda_free_graph(void *opened, gpu_graph *graph) {
    const cuda_context *context = opened;
    if (!graph || !fr_cuda_try_enter(context)) return;
    context->api.cuGraphExecDestroy((CUgraphExec)graph);
    fr_cuda_leave(context, NULL);
}
