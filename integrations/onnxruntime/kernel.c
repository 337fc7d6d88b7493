#include "kernel.h"

#include <stdlib.h>
#include <string.h>

#include "graph.h"

typedef struct group_kernel {
    OrtNodeComputeInfo host; // first, so that the host's pointer is to the whole
    const OrtApi *ort;
    const ep_settings *settings;
    ep_arena arena;
    ferrule_session *session;
    size_t input_count, output_count;
    size_t *input_places, *output_places; // where each of the session's is among the fused node's
} group_kernel;

// ---- Running ----

typedef struct host_output {
    OrtKernelContext *context;
    size_t place;
    OrtStatus *failure;
} host_output;

static void *allocate_output(void *context, ferrule_dtype dtype, const int64_t *dims, size_t rank) {
    host_output *output = context;
    OrtValue *value = NULL;
    ep_tensor tensor = {0};
    output->failure = ep_ort->KernelContext_GetOutput(output->context, output->place, dims, rank, &value);
    if (!output->failure) output->failure = ep_tensor_read(value, &tensor);
    if (!output->failure && tensor.dtype != dtype) {
        output->failure = ep_error(ORT_FAIL, "a result is %s, where ONNX Runtime expects %s", ferrule_dtype_name(dtype),
                                   ferrule_dtype_name(tensor.dtype));
    }
    return output->failure ? NULL : (void *)tensor.data;
}

static OrtStatus *wrap_input(const OrtKernelContext *context, size_t place, ferrule_value **input) {
    const OrtValue *value;
    ep_tensor tensor;
    EP_TRY(ep_ort->KernelContext_GetInput(context, place, &value));
    if (!value) return ep_error(ORT_INVALID_ARGUMENT, "input %zu of a group has no value", place);
    EP_TRY(ep_tensor_read(value, &tensor));
    return ep_status(ferrule_tensor_wrap(tensor.dtype, tensor.shape.dims, tensor.shape.rank, (void *)tensor.data,
                                         tensor.bytes, NULL, NULL, input));
}

// The host fails only if it cannot share the work out. A task finds nothing left to do if it is called again.
static void run_on_hosts_threads(void *context, void (*task)(void *, size_t), void *argument, size_t count) {
    OrtStatus *failure = ep_ort->KernelContext_ParallelFor(context, task, count, 0, argument);
    if (failure) task(argument, 0);
    ep_ort->ReleaseStatus(failure);
}

// `values` has room for the inputs and then the outputs.
static OrtStatus *run(const group_kernel *kernel, OrtKernelContext *context, ferrule_value **values,
                      host_output *outputs) {
    ferrule_value **results = values + kernel->input_count;
    for (size_t i = 0; i < kernel->input_count; i++) EP_TRY(wrap_input(context, kernel->input_places[i], &values[i]));
    for (size_t i = 0; i < kernel->output_count; i++) {
        outputs[i] = (host_output){context, kernel->output_places[i]};
        EP_TRY(ep_status(ferrule_tensor_defer(allocate_output, &outputs[i], &results[i])));
    }
    OrtStatus *status = ep_status(
        ferrule_session_run(kernel->session, NULL, values, kernel->input_count, NULL, results, kernel->output_count));
    for (size_t i = 0; i < kernel->output_count; i++) {
        if (!outputs[i].failure) continue;
        ep_ort->ReleaseStatus(status); // it would only say "out of memory", and the host's says why
        status = outputs[i].failure;
    }
    return status;
}

static OrtStatus *compute(OrtNodeComputeInfo *self, void *state, OrtKernelContext *context) {
    (void)state;
    const group_kernel *kernel = (group_kernel *)self;
    ep_ort = kernel->ort;
    size_t count = kernel->input_count + kernel->output_count;
    host_output *outputs = calloc(1, kernel->output_count * sizeof *outputs + count * sizeof(ferrule_value *));
    EP_NEED(outputs);
    ferrule_value **values = (ferrule_value **)(outputs + kernel->output_count);
    // After a node of the host's, its threads spin, and would take the cores from Ferrule's.
    bool borrows_threads = kernel->settings->may_borrow_threads && kernel->settings->host_computes;
    ferrule_host_lend_threads(borrows_threads ? run_on_hosts_threads : NULL, context);
    OrtStatus *status = run(kernel, context, values, outputs);
    ferrule_host_lend_threads(NULL, NULL);
    for (size_t i = 0; i < count; i++) ferrule_value_release(values[i]);
    free(outputs);
    return status;
}

// Any number of runs share the session, so the host need keep no state.
static OrtStatus *create_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *context, void **state) {
    (void)context;
    *state = self;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *self, void *state) {
    (void)self, (void)state;
}

// ---- Creating ----

static OrtStatus *find_place(const OrtValueInfo *const *values, size_t count, const char *name, size_t *place) {
    for (*place = 0; *place < count; ++*place) {
        const char *other = "";
        if (values[*place]) EP_TRY(ep_ort->GetValueInfoName(values[*place], &other));
        if (!strcmp(other, name)) return NULL;
    }
    return ep_error(ORT_FAIL, "ONNX Runtime does not pass '%s' across the boundary of its group", name);
}

static OrtStatus *place_ports(group_kernel *kernel, const OrtNode *fused, bool of_inputs, size_t port_count,
                              size_t **places) {
    size_t count;
    EP_TRY((of_inputs ? ep_ort->Node_GetNumInputs : ep_ort->Node_GetNumOutputs)(fused, &count));
    const OrtValueInfo **values = ep_alloc(&kernel->arena, count, sizeof *values);
    EP_NEED(values && (*places = ep_alloc(&kernel->arena, port_count, sizeof **places)));
    if (count) EP_TRY((of_inputs ? ep_ort->Node_GetInputs : ep_ort->Node_GetOutputs)(fused, values, count));
    for (size_t i = 0; i < port_count; i++) {
        const ferrule_port *port = (of_inputs ? ferrule_session_input : ferrule_session_output)(kernel->session, i);
        EP_TRY(find_place(values, count, port->name, &(*places)[i]));
    }
    return NULL;
}

static OrtStatus *prepare(group_kernel *kernel, const OrtGraph *group, const OrtNode *fused,
                          const ep_settings *settings) {
    ep_graph graph;
    OrtStatus *status = ep_graph_read(group, settings, NULL, NULL, &graph);
    if (!status)
        status = ep_status(
            ferrule_host_open(graph.described, FERRULE_HOST_ALL_NODES, NULL, settings->options, &kernel->session));
    ep_graph_free(&graph);
    EP_TRY(status);
    kernel->input_count = ferrule_session_input_count(kernel->session);
    kernel->output_count = ferrule_session_output_count(kernel->session);
    EP_TRY(place_ports(kernel, fused, true, kernel->input_count, &kernel->input_places));
    return place_ports(kernel, fused, false, kernel->output_count, &kernel->output_places);
}

OrtStatus *ep_kernel_create(const OrtGraph *group, const OrtNode *fused, const ep_settings *settings,
                            OrtNodeComputeInfo **kernel) {
    group_kernel *made = calloc(1, sizeof *made);
    EP_NEED(made);
    made->host = (OrtNodeComputeInfo){.ort_version_supported = EP_API_VERSION,
                                      .CreateState = create_state,
                                      .Compute = compute,
                                      .ReleaseState = release_state};
    made->ort = ep_ort;
    made->settings = settings;
    OrtStatus *status = prepare(made, group, fused, settings);
    if (status) ep_kernel_free(&made->host);
    *kernel = status ? NULL : &made->host;
    return status;
}

void ep_kernel_free(OrtNodeComputeInfo *kernel) {
    group_kernel *whole = (group_kernel *)kernel;
    if (!whole) return;
    ferrule_session_release(whole->session);
    ep_arena_free(&whole->arena);
    free(whole);
}
