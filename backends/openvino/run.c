// Running a compiled segment. Inputs are read in place, and outputs of fixed shape are written in place.
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "openvino.h"

// Only an asynchronous run can be cancelled, but it costs two changes of thread. A run that is known to be over within
// this time stays on the caller's thread.
#define BRIEF_NS INT64_C(100000000)

typedef struct inference {
    fr_openvino_engine *engine;
    ferrule_run *run;
    size_t input_count, output_count;
    fr_openvino_request *request;
} inference;

// ---- Inputs ----

static bool is_read_as_data(const ferrule_edge *edge) {
    const ferrule_node *node;
    for (size_t reader = 0; (node = ferrule_edge_reader(edge, reader)); reader++) {
        for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
            if (ferrule_node_input(node, i) == edge && fr_openvino_is_data_input(node, i)) return true;
        }
    }
    return false;
}

// OpenVINO keeps only the low 32 bits of an int64. If some element needs more, this fails or makes a clamped copy.
static ferrule_status *fit_integers(const ferrule_edge *edge, const ferrule_value *input, void **copy) {
    if (ferrule_tensor_dtype(input) != FERRULE_INT64) return NULL;
    const int64_t *values = ferrule_tensor_data(input);
    size_t count = ferrule_tensor_count(input), first = 0;
    while (first < count && values[first] == (int32_t)values[first]) first++;
    if (first == count) return NULL;
    if (is_read_as_data(edge)) {
        return ferrule_status_format(FERRULE_UNSUPPORTED,
                                     "'%s' holds %lld, but OpenVINO keeps only 32 bits of an int64; leave the nodes "
                                     "that read it to another backend, with `exclude_ops` or `placement`",
                                     ferrule_edge_name(edge), (long long)values[first]);
    }
    // As an index or the end of a slice, any value that is far enough out means the same.
    int64_t *clamped = *copy = calloc(count, sizeof *clamped);
    NEED(clamped);
    for (size_t i = 0; i < count; i++)
        clamped[i] = values[i] < INT32_MIN ? INT32_MIN : values[i] > INT32_MAX ? INT32_MAX : values[i];
    return NULL;
}

static ferrule_status *bind(const inference *call, bool is_input, size_t index, ferrule_dtype dtype, ov_shape_t shape,
                            void *data) {
    const fr_openvino *ov = call->engine->ov;
    ov_infer_request_t *handle = call->request->handle;
    ov_tensor_t *view;
    FERRULE_TRY(FR_OPENVINO(ov, tensor_create_from_host_ptr(fr_openvino_type(dtype), shape, data, &view)));
    ferrule_status *status = is_input ? FR_OPENVINO(ov, infer_request_set_input_tensor_by_index(handle, index, view))
                                      : FR_OPENVINO(ov, infer_request_set_output_tensor_by_index(handle, index, view));
    ov->tensor_free(view);
    return status;
}

static ferrule_status *bind_input(const inference *call, size_t index) {
    const ferrule_value *input = ferrule_run_input(call->run, index);
    void **copy = &call->request->memory[index];
    FERRULE_TRY(fit_integers(ferrule_graph_input(call->engine->graph, index), input, copy));
    ov_shape_t shape = {(int64_t)ferrule_tensor_rank(input), (int64_t *)ferrule_tensor_dims(input)};
    return bind(call, true, index, ferrule_tensor_dtype(input), shape, *copy ? *copy : ferrule_tensor_data(input));
}

// ---- Outputs ----

static ferrule_dtype output_type(const inference *call, size_t index) {
    return ferrule_edge_dtype(ferrule_graph_output(call->engine->graph, index));
}

static void **output_memory(const inference *call, size_t index) {
    return &call->request->memory[call->input_count + index];
}

static ferrule_status *make_output(const inference *call, size_t index, ov_shape_t shape) {
    return ferrule_run_output(call->run, index, output_type(call, index), shape.dims, (size_t)shape.rank,
                              output_memory(call, index));
}

static ferrule_status *bind_output(const inference *call, size_t index) {
    fr_openvino_shape *fixed = &call->engine->output_shapes[index];
    if (fixed->rank < 0) return NULL;
    ov_shape_t shape = {fixed->rank, fixed->dims};
    FERRULE_TRY(make_output(call, index, shape));
    return bind(call, false, index, output_type(call, index), shape, *output_memory(call, index));
}

static size_t element_count(ov_shape_t shape) {
    size_t count = 1;
    for (int64_t axis = 0; axis < shape.rank; axis++) count *= (size_t)shape.dims[axis];
    return count;
}

// The request overwrites its own outputs on its next run, so those that are not in our memory are copied.
static ferrule_status *take_output(const inference *call, size_t index, const ov_tensor_t *result) {
    const fr_openvino *ov = call->engine->ov;
    fr_openvino_shape *fixed = &call->engine->output_shapes[index];
    size_t count = element_count((ov_shape_t){fixed->rank, fixed->dims});
    if (fixed->rank < 0) {
        ov_shape_t shape = {0};
        FERRULE_TRY(FR_OPENVINO(ov, tensor_get_shape(result, &shape)));
        ferrule_status *status = make_output(call, index, shape);
        count = element_count(shape);
        ov->shape_free(&shape);
        FERRULE_TRY(status);
    }
    if (!count) return NULL;
    void *data, *ours = *output_memory(call, index);
    FERRULE_TRY(FR_OPENVINO(ov, tensor_data(result, &data)));
    if (data != ours) memcpy(ours, data, count * ferrule_dtype_size(output_type(call, index)));
    return NULL;
}

// ---- Runs ----

static ferrule_status *infer_asynchronously(void *context) {
    const inference *call = context;
    FERRULE_TRY(FR_OPENVINO(call->engine->ov, infer_request_start_async(call->request->handle)));
    return FR_OPENVINO(call->engine->ov, infer_request_wait(call->request->handle));
}

static void interrupt(void *context) {
    const inference *call = context;
    call->engine->ov->infer_request_cancel(call->request->handle);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static ferrule_status *infer(inference *call) {
    fr_openvino_engine *engine = call->engine;
    const fr_openvino *ov = engine->ov;
    fr_openvino_request *request = call->request;
    if (!request->handle) {
        FERRULE_TRY(FR_OPENVINO(ov, compiled_model_create_infer_request(engine->compiled, &request->handle)));
        request->duration_ns = INT64_MAX;
    }
    // Inputs come last: where OpenVINO has found that an output is an input, the two are one port.
    for (size_t i = 0; i < call->output_count; i++) FERRULE_TRY(bind_output(call, i));
    for (size_t i = 0; i < call->input_count; i++) FERRULE_TRY(bind_input(call, i));

    bool is_interruptible = ferrule_run_can_stop(call->run) && engine->is_static && request->duration_ns > BRIEF_NS &&
                            engine->generation == ferrule_fork_generation();
    int64_t start = now_ns();
    ferrule_status *failure = is_interruptible
                                  ? ferrule_run_interruptible(call->run, infer_asynchronously, interrupt, call)
                                  : FR_OPENVINO(ov, infer_request_infer(request->handle));
    if (failure && !engine->is_static) engine->spoiled = true;
    FERRULE_TRY(failure);
    request->duration_ns = now_ns() - start;

    for (size_t i = 0; i < call->output_count; i++) {
        ov_tensor_t *result;
        FERRULE_TRY(FR_OPENVINO(ov, infer_request_get_output_tensor_by_index(request->handle, i, &result)));
        ferrule_status *status = take_output(call, i, result);
        ov->tensor_free(result);
        FERRULE_TRY(status);
    }
    return NULL;
}

// An idle request, or else a new one, marked as busy. NULL if there is no memory.
static fr_openvino_request *claim_request(fr_openvino_engine *engine, size_t port_count) {
    fr_openvino_request *request = engine->requests;
    while (request && atomic_exchange(&request->is_busy, true)) request = request->next;
    if (request || !(request = calloc(1, sizeof *request + port_count * sizeof *request->memory))) return request;
    request->is_busy = true;
    while (!atomic_compare_exchange_weak(&engine->requests, &request->next, request)) continue;
    return request;
}

static ferrule_status *run_on_a_request(fr_openvino_engine *engine, ferrule_run *run) {
    inference call = {engine, run, ferrule_graph_input_count(engine->graph), ferrule_graph_output_count(engine->graph)};
    fr_openvino_request *request = call.request = claim_request(engine, call.input_count + call.output_count);
    NEED(request);
    ferrule_status *status = infer(&call);
    // An infer request that failed or was interrupted is not trusted again.
    if (status && request->handle) {
        engine->ov->infer_request_free(request->handle);
        request->handle = NULL;
    }
    for (size_t i = 0; i < call.input_count; i++) {
        free(request->memory[i]);
        request->memory[i] = NULL;
    }
    request->is_busy = false;
    return status;
}

ferrule_status *fr_openvino_run(void *handle, ferrule_run *run) {
    fr_openvino_engine *engine = handle;
    for (;;) {
        FERRULE_TRY(ferrule_run_check(run));
        pthread_rwlock_rdlock(&engine->lock);
        ferrule_status *status = engine->spoiled ? NULL : run_on_a_request(engine, run);
        // Another run may have spoiled the model while this one waited for it.
        bool is_settled = status || !engine->spoiled;
        pthread_rwlock_unlock(&engine->lock);
        if (is_settled) return status;
        FERRULE_TRY(fr_openvino_renew(engine));
    }
}
