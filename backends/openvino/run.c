// Running a compiled segment. Inputs are read in place, and outputs of fixed shape are written in place.
#include <string.h>

#include "openvino/openvino.h"
#include "vendor/watch.h"

typedef struct inference {
    fr_openvino_build *build;
    ov_infer_request_t *request;
} inference;

static bool is_read_as_data(const fr_edge *edge) {
    for (int use = 0; use < edge->use_count; use++) {
        const fr_node *node = edge->uses[use];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == edge && fr_openvino_is_data_input(node, i)) return true;
        }
    }
    return false;
}

// OpenVINO narrows int64 to 32 bits, and would change larger values without a word.
static fr_status check_integers(const fr_edge *edge, const fr_tensor *tensor) {
    if (tensor->dtype != FERRULE_INT64 || !is_read_as_data(edge)) return NULL;
    const int64_t *values = tensor->data;
    for (int64_t i = 0, count = fr_shape_count(&tensor->shape); i < count; i++) {
        if (values[i] == (int32_t)values[i]) continue;
        return fr_error(FERRULE_UNSUPPORTED,
                        "'%s' holds %lld, but OpenVINO keeps only 32 bits of an int64; leave the nodes that read it to "
                        "another backend, with `exclude_ops` or `placement`",
                        edge->name, (long long)values[i]);
    }
    return NULL;
}

static fr_status bind(const inference *call, bool is_input, size_t index, fr_tensor tensor) {
    const fr_openvino *ov = call->build->ov;
    ov_tensor_t *view;
    ov_shape_t shape = {tensor.shape.rank, tensor.shape.dims};
    FR_TRY(FR_OPENVINO(ov, tensor_create_from_host_ptr(fr_openvino_type(tensor.dtype), shape, tensor.data, &view)));
    fr_status status = is_input ? FR_OPENVINO(ov, infer_request_set_input_tensor_by_index(call->request, index, view))
                                : FR_OPENVINO(ov, infer_request_set_output_tensor_by_index(call->request, index, view));
    ov->tensor_free(view);
    return status;
}

static fr_status bind_all(const inference *call, ferrule_run *run) {
    const fr_graph *graph = call->build->graph;
    for (size_t i = 0; i < run->input_count; i++) {
        FR_TRY(check_integers(graph->inputs.items[i], &run->inputs[i]->tensor));
        FR_TRY(bind(call, true, i, run->inputs[i]->tensor));
    }
    for (size_t i = 0; i < run->output_count; i++) {
        fr_tensor output = {graph->outputs.items[i]->type.dtype, call->build->output_shapes[i]};
        if (output.shape.rank == FR_UNKNOWN) continue;
        FR_TRY(ferrule_run_output(run, i, output.dtype, output.shape.dims, (size_t)output.shape.rank, &output.data));
        FR_TRY(bind(call, false, i, output));
    }
    return NULL;
}

// The request writes over its own outputs on its next run, so they cannot be handed on.
static fr_status copy_output(const inference *call, const ov_tensor_t *result, ferrule_run *run, size_t index) {
    const fr_openvino *ov = call->build->ov;
    ov_shape_t shape = {0};
    FR_TRY(FR_OPENVINO(ov, tensor_get_shape(result, &shape)));
    void *from, *to;
    ferrule_dtype dtype = call->build->graph->outputs.items[index]->type.dtype;
    fr_status status = ferrule_run_output(run, index, dtype, shape.dims, (size_t)shape.rank, &to);
    ov->shape_free(&shape);
    FR_TRY(status);
    size_t bytes = fr_tensor_bytes(&run->outputs[index]->tensor);
    if (!bytes) return NULL;
    FR_TRY(FR_OPENVINO(ov, tensor_data(result, &from)));
    memcpy(to, from, bytes);
    return NULL;
}

static void interrupt(void *context) {
    const inference *call = context;
    call->build->ov->infer_request_cancel(call->request);
}

static fr_status infer(inference *call, ferrule_run *run) {
    const fr_openvino *ov = call->build->ov;
    FR_TRY(bind_all(call, run));
    fr_watch watch = {.run = run, .interrupt = interrupt, .context = call};
    fr_watch_begin(&watch);
    fr_status status = FR_OPENVINO(ov, infer_request_infer(call->request));
    fr_watch_end(&watch);
    for (size_t i = 0; !status && i < run->output_count; i++) {
        if (call->build->output_shapes[i].rank != FR_UNKNOWN) continue;
        ov_tensor_t *result;
        FR_TRY(FR_OPENVINO(ov, infer_request_get_output_tensor_by_index(call->request, i, &result)));
        status = copy_output(call, result, run, i);
        ov->tensor_free(result);
    }
    return status;
}

fr_status fr_openvino_build_run(void *handle, ferrule_run *run) {
    fr_openvino_build *build = handle;
    inference call = {.build = build};
    fr_monitor_enter(&build->monitor);
    if (build->idle.count) call.request = build->idle.items[--build->idle.count];
    fr_monitor_leave(&build->monitor);
    if (!call.request)
        FR_TRY(FR_OPENVINO(build->ov, compiled_model_create_infer_request(build->compiled, &call.request)));

    fr_status status = infer(&call, run);

    // A request that failed or was interrupted is not trusted again.
    fr_monitor_enter(&build->monitor);
    bool kept = !status && FR_PUSH(NULL, build->idle, call.request);
    fr_monitor_leave(&build->monitor);
    if (!kept) build->ov->infer_request_free(call.request);
    return status;
}
