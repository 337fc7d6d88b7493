// Streams, the copies on them, and the graphs that are captured from them.
#include "cuda/context.h"

// Returns the status of one call of the driver, made in the queue's context.
#define RETURN_CALL(queue, function, ...)                                                                 \
    do {                                                                                                  \
        FR_TRY(fr_cuda_enter((queue)->context));                                                          \
        return fr_cuda_leave((queue)->context, CUDA_CALL(&(queue)->context->api, function, __VA_ARGS__)); \
    } while (0)

// While a blocking stream is being captured, no thread of the process may use the default stream.
static fr_status create_stream(cuda_queue *queue) {
    RETURN_CALL(queue, cuStreamCreate, &queue->stream, CU_STREAM_NON_BLOCKING);
}

fr_status fr_cuda_create_queue(gpu_context *context, gpu_queue **created) {
    cuda_queue *queue = fr_alloc(1, sizeof *queue);
    FR_NEED(queue);
    queue->context = (cuda_context *)context;
    fr_status status = create_stream(queue);
    if (status) fr_free(queue);
    *created = status ? NULL : (gpu_queue *)queue;
    return status;
}

void fr_cuda_destroy_queue(gpu_queue *handle) {
    cuda_queue *queue = (cuda_queue *)handle;
    const cuda_context *context = queue->context;
    if (fr_cuda_try_enter(context)) {
        if (queue->dnn_handle) context->dnn.cudnnDestroy(queue->dnn_handle);
        context->api.cuStreamDestroy(queue->stream);
        fr_cuda_leave(context, NULL);
    }
    fr_free(queue);
}

fr_status fr_cuda_upload(gpu_queue *handle, gpu_address target, const void *source, size_t bytes) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuMemcpyHtoDAsync, cuda_pointer(target), source, bytes, queue->stream);
}

fr_status fr_cuda_download(gpu_queue *handle, void *target, gpu_address source, size_t bytes) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuMemcpyDtoHAsync, target, cuda_pointer(source), bytes, queue->stream);
}

fr_status fr_cuda_copy(gpu_queue *handle, gpu_address target, gpu_address source, size_t bytes) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuMemcpyDtoDAsync, cuda_pointer(target), cuda_pointer(source), bytes, queue->stream);
}

fr_status fr_cuda_finish(gpu_queue *handle) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuStreamSynchronize, queue->stream);
}

// ---- Graphs: a recording is a CUgraphExec ----

// In this mode, other threads may go on allocating and loading modules.
fr_status fr_cuda_begin_recording(gpu_queue *handle) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuStreamBeginCapture, queue->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static fr_status end_capture(const cuda_queue *queue, gpu_recording **recording) {
    const cuda_api *api = &queue->context->api;
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    FR_TRY(CUDA_CALL(api, cuStreamEndCapture, queue->stream, &graph));
    fr_status status = CUDA_CALL(api, cuGraphInstantiateWithFlags, &executable, graph, 0);
    api->cuGraphDestroy(graph);
    if (!status) *recording = (gpu_recording *)executable;
    return status;
}

fr_status fr_cuda_end_recording(gpu_queue *handle, gpu_recording **recording) {
    const cuda_queue *queue = (cuda_queue *)handle;
    *recording = NULL;
    FR_TRY(fr_cuda_enter(queue->context));
    return fr_cuda_leave(queue->context, end_capture(queue, recording));
}

fr_status fr_cuda_replay(gpu_queue *handle, const gpu_recording *recording) {
    const cuda_queue *queue = (cuda_queue *)handle;
    RETURN_CALL(queue, cuGraphLaunch, (CUgraphExec)recording, queue->stream);
}

void fr_cuda_free_recording(gpu_context *opened, gpu_recording *recording) {
    const cuda_context *context = (cuda_context *)opened;
    if (!recording || !fr_cuda_try_enter(context)) return;
    context->api.cuGraphExecDestroy((CUgraphExec)recording);
    fr_cuda_leave(context, NULL);
}
