// Streams, which are in-order command queues, and the copies and events on them.
#include "opencl/opencl.h"

// Takes a reference to the queue over.
static fr_status make_stream(const opencl_context *context, cl_command_queue queue, ferrule_stream **made) {
    opencl_stream *stream = fr_alloc(1, sizeof *stream);
    if (!stream) context->cl->clReleaseCommandQueue(queue);
    FR_NEED(stream);
    *stream = (opencl_stream){context, queue};
    *made = (ferrule_stream *)stream;
    return NULL;
}

static fr_status create_stream(void *opened, ferrule_stream **created) {
    const opencl_context *context = opened;
    cl_int code;
    cl_command_queue queue = context->cl->clCreateCommandQueue(context->device->context, context->device->id, 0, &code);
    FR_TRY(fr_opencl_status(code, "clCreateCommandQueue"));
    return make_stream(context, queue, created);
}

static fr_status wrap_stream(void *opened, void *native, ferrule_stream **wrapped) {
    const opencl_context *context = opened;
    cl_context owner = NULL;
    if (native)
        FR_TRY(OPENCL_CALL(context->cl, clGetCommandQueueInfo, native, CL_QUEUE_CONTEXT, sizeof(cl_context), &owner,
                           NULL));
    if (owner != context->device->context)
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "the lent stream must be a command queue of the context that the device's tensors have");
    FR_TRY(OPENCL_CALL(context->cl, clRetainCommandQueue, native));
    return make_stream(context, native, wrapped);
}

static void destroy_stream(ferrule_stream *handle) {
    opencl_stream *stream = (opencl_stream *)handle;
    stream->context->cl->clReleaseCommandQueue(stream->queue);
    fr_free(stream);
}

static fr_status upload(ferrule_stream *handle, ferrule_address target, const void *source, size_t bytes) {
    const opencl_stream *stream = (opencl_stream *)handle;
    return OPENCL_CALL(stream->context->cl, clEnqueueWriteBuffer, stream->queue, target.memory, CL_FALSE, target.offset,
                       bytes, source, 0, NULL, NULL);
}

static fr_status download(ferrule_stream *handle, void *target, ferrule_address source, size_t bytes) {
    const opencl_stream *stream = (opencl_stream *)handle;
    return OPENCL_CALL(stream->context->cl, clEnqueueReadBuffer, stream->queue, source.memory, CL_FALSE, source.offset,
                       bytes, target, 0, NULL, NULL);
}

static fr_status copy(ferrule_stream *handle, ferrule_address target, ferrule_address source, size_t bytes) {
    const opencl_stream *stream = (opencl_stream *)handle;
    return OPENCL_CALL(stream->context->cl, clEnqueueCopyBuffer, stream->queue, source.memory, target.memory,
                       source.offset, target.offset, bytes, 0, NULL, NULL);
}

static fr_status synchronize(ferrule_stream *handle) {
    const opencl_stream *stream = (opencl_stream *)handle;
    return OPENCL_CALL(stream->context->cl, clFinish, stream->queue);
}

// ---- Events: a ferrule_event is a cl_event ----

// Another queue may wait for an event only once the event's own queue has been flushed.
static fr_status record_event(ferrule_stream *handle, ferrule_event **event) {
    const opencl_stream *stream = (opencl_stream *)handle;
    const opencl_api *cl = stream->context->cl;
    cl_event marker;
    FR_TRY(OPENCL_CALL(cl, clEnqueueMarkerWithWaitList, stream->queue, 0, NULL, &marker));
    fr_status status = OPENCL_CALL(cl, clFlush, stream->queue);
    if (status) cl->clReleaseEvent(marker);
    *event = status ? NULL : (ferrule_event *)marker;
    return status;
}

static fr_status wait_for_event(ferrule_stream *handle, ferrule_event *event) {
    const opencl_stream *stream = (opencl_stream *)handle;
    return OPENCL_CALL(stream->context->cl, clEnqueueBarrierWithWaitList, stream->queue, 1,
                       &(cl_event){(cl_event)event}, NULL);
}

static fr_status synchronize_event(void *opened, ferrule_event *event) {
    const opencl_context *context = opened;
    return OPENCL_CALL(context->cl, clWaitForEvents, 1, &(cl_event){(cl_event)event});
}

// The states below CL_COMPLETE are errors.
static bool query_event(void *opened, ferrule_event *event) {
    const opencl_context *context = opened;
    cl_int state = CL_COMPLETE;
    context->cl->clGetEventInfo((cl_event)event, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL);
    return state <= CL_COMPLETE;
}

static void free_event(void *opened, ferrule_event *event) {
    const opencl_context *context = opened;
    context->cl->clReleaseEvent((cl_event)event);
}

const ferrule_driver fr_opencl_base_driver = {
    .size = sizeof(ferrule_driver),
    .close = fr_opencl_close,
    .allocate = fr_opencl_allocate,
    .free = fr_opencl_free,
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
};
