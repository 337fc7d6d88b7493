// Running a compiled segment. Inputs are read in place, and outputs of fixed shape are written in place.
#include <string.h>

#include "base/clock.h"
#include "openvino/openvino.h"
#include "vendor/watch.h"

// Only an asynchronous run can be cancelled, but it costs two changes of thread. A run that is known to be over within
// this time stays on the caller's.
#define BRIEF_NS INT64_C(100000000)

typedef struct inference {
    fr_openvino_build *build;
    fr_openvino_request request;
    fr_arena arena;
} inference;

static fr_status bind(const inference *call, bool is_input, size_t index, fr_tensor tensor) {
    const fr_openvino *ov = call->build->ov;
    ov_tensor_t *view;
    ov_shape_t shape = {tensor.shape.rank, tensor.shape.dims};
    FR_TRY(FR_OPENVINO(ov, tensor_create_from_host_ptr(fr_openvino_type(tensor.dtype), shape, tensor.data, &view)));
    fr_status status =
        is_input ? FR_OPENVINO(ov, infer_request_set_input_tensor_by_index(call->request.handle, index, view))
                 : FR_OPENVINO(ov, infer_request_set_output_tensor_by_index(call->request.handle, index, view));
    ov->tensor_free(view);
    return status;
}

// Inputs come last: where OpenVINO has found that an output is an input, the two are one port.
static fr_status bind_all(inference *call, ferrule_run *run) {
    const fr_graph *graph = call->build->job.graph;
    for (size_t i = 0; i < run->output_count; i++) {
        fr_tensor output = {graph->outputs.items[i]->type.dtype, call->build->output_shapes[i]};
        if (output.shape.rank == FR_UNKNOWN) continue;
        FR_TRY(ferrule_run_output(run, i, output.dtype, output.shape.dims, (size_t)output.shape.rank, &output.data));
        FR_TRY(bind(call, false, i, output));
    }
    for (size_t i = 0; i < run->input_count; i++) {
        fr_tensor input = run->inputs[i]->tensor;
        FR_TRY(fr_openvino_fit_integers(graph->inputs.items[i], &input, &call->arena));
        FR_TRY(bind(call, true, i, input));
    }
    return NULL;
}

static fr_status make_output(const inference *call, const ov_tensor_t *result, ferrule_run *run, size_t index) {
    const fr_openvino *ov = call->build->ov;
    ov_shape_t shape = {0};
    FR_TRY(FR_OPENVINO(ov, tensor_get_shape(result, &shape)));
    void *data;
    ferrule_dtype dtype = call->build->job.graph->outputs.items[index]->type.dtype;
    fr_status status = ferrule_run_output(run, index, dtype, shape.dims, (size_t)shape.rank, &data);
    ov->shape_free(&shape);
    return status;
}

// The request writes over its own outputs on its next run, so those that are not in our memory are copied.
static fr_status take_output(const inference *call, const ov_tensor_t *result, ferrule_run *run, size_t index) {
    if (call->build->output_shapes[index].rank == FR_UNKNOWN) FR_TRY(make_output(call, result, run, index));
    const fr_tensor *output = &run->outputs[index]->tensor;
    if (!fr_tensor_bytes(output)) return NULL;
    void *data;
    FR_TRY(FR_OPENVINO(call->build->ov, tensor_data(result, &data)));
    if (data != output->data) memcpy(output->data, data, fr_tensor_bytes(output));
    return NULL;
}

static void interrupt(void *context) {
    const inference *call = context;
    call->build->ov->infer_request_cancel(call->request.handle);
}

static fr_status infer_watched(inference *call, const ferrule_run *run) {
    const fr_openvino *ov = call->build->ov;
    FR_TRY(FR_OPENVINO(ov, infer_request_start_async(call->request.handle)));
    fr_watch watch = {.run = run, .interrupt = interrupt, .context = call};
    fr_watch_begin(&watch);
    fr_status status = FR_OPENVINO(ov, infer_request_wait(call->request.handle));
    fr_watch_end(&watch);
    return status;
}

static fr_status infer(inference *call, ferrule_run *run) {
    fr_openvino_build *build = call->build;
    const fr_openvino *ov = build->ov;
    fr_openvino_request *request = &call->request;
    fr_key shapes = fr_openvino_shapes_key(build, run->inputs);
    if (!fr_key_equal(shapes, request->shapes)) {
        FR_TRY(fr_openvino_check_shapes(build, run->inputs));
        request->shapes = shapes;
        request->duration_ns = INT64_MAX;
    }
    FR_TRY(bind_all(call, run));

    bool watched = fr_stop_is_possible(run->stop) && build->is_static && request->duration_ns > BRIEF_NS &&
                   fr_claim_holds(build->process);
    int64_t start = fr_now_ns();
    fr_status failure = watched ? infer_watched(call, run) : FR_OPENVINO(ov, infer_request_infer(request->handle));
    if (failure && !build->is_static) build->spoiled = true;
    FR_TRY(failure);
    request->duration_ns = fr_now_ns() - start;

    for (size_t i = 0; i < run->output_count; i++) {
        ov_tensor_t *result;
        FR_TRY(FR_OPENVINO(ov, infer_request_get_output_tensor_by_index(request->handle, i, &result)));
        fr_status status = take_output(call, result, run, i);
        ov->tensor_free(result);
        FR_TRY(status);
    }
    return NULL;
}

static fr_status run_on_a_request(fr_openvino_build *build, ferrule_run *run) {
    inference call = {.build = build};
    fr_monitor_enter(&build->monitor);
    if (build->idle.count) call.request = build->idle.items[--build->idle.count];
    fr_monitor_leave(&build->monitor);
    if (!call.request.handle) {
        FR_TRY(FR_OPENVINO(build->ov, compiled_model_create_infer_request(build->compiled, &call.request.handle)));
    }

    fr_status status = infer(&call, run);
    fr_arena_free(&call.arena);

    // A request that failed or was interrupted is not trusted again.
    fr_monitor_enter(&build->monitor);
    bool kept = !status && FR_PUSH(NULL, build->idle, call.request);
    fr_monitor_leave(&build->monitor);
    if (!kept) build->ov->infer_request_free(call.request.handle);
    return status;
}

fr_status fr_openvino_build_run(void *handle, ferrule_run *run) {
    fr_openvino_build *build = handle;
    for (;;) {
        pthread_rwlock_rdlock(&build->renewal);
        fr_status status = build->spoiled ? NULL : run_on_a_request(build, run);
        // Another run may have spoiled the model while this one waited for it.
        bool settled = status || !build->spoiled;
        pthread_rwlock_unlock(&build->renewal);
        if (settled) return status;
        FR_TRY(fr_openvino_build_renew(build));
    }
}
