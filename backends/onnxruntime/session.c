// A segment as an ONNX Runtime session. Tensors of numbers go in and out without a copy.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "onnxruntime.h"

#define WEIGHTS_FILE "weights"

typedef struct ort_port {
    char name[24];    // as ferrule_graph_to_onnx names it
    bool is_optional; // of an output. ONNX Runtime gives a full optional as the value that it holds
} ort_port;

typedef struct ort_engine {
    const fr_ort *ort;
    const ferrule_device *device;
    const ferrule_graph *graph;
    OrtSession *session;
    unsigned generation; // ferrule_fork_generation() of the process that has the session's threads
    size_t input_count, output_count;
    struct ort_engine *_Atomic successor; // what the child of a fork runs instead, or NULL
    ort_port ports[];                     // the inputs, then the outputs
} ort_engine;

// ---- Compiling ----

static ferrule_status *offer_weights(const fr_ort *ort, const ferrule_onnx *onnx, char *file,
                                     OrtSessionOptions *options) {
    for (size_t i = 0; i < onnx->weight_count; i++) {
        const ferrule_weight *weight = onnx->weights[i].weight;
        FERRULE_TRY(
            ferrule_weight_read(weight, 0, (int64_t)ferrule_weight_count(weight), file + onnx->weights[i].offset));
    }
    FERRULE_TRY(
        FR_ORT(ort, AddSessionConfigEntry(options, "session.use_external_initializer_file_buffers_directly", "0")));
    return FR_ORT(ort, AddExternalInitializersFromFilesInMemory(options, (const char *[]){WEIGHTS_FILE}, &file,
                                                                &onnx->weights_file_bytes, 1));
}

// The session copies the weights, so ours last only while it is made. They are mapped rather than taken from the heap,
// so that their memory then goes back to the system.
static ferrule_status *create_session(ort_engine *engine, const ferrule_onnx *onnx, OrtSessionOptions *options) {
    const fr_ort *ort = engine->ort;
    size_t file_bytes = onnx->weights_file_bytes;
    char *file = file_bytes ? mmap(NULL, file_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : NULL;
    NEED(file != MAP_FAILED);
    if (file) madvise(file, file_bytes, MADV_HUGEPAGE);
    ferrule_status *status = file ? offer_weights(ort, onnx, file, options) : NULL;
    if (!status) {
        status =
            FR_ORT(ort, CreateSessionFromArray(ort->env, onnx->model, onnx->model_bytes, options, &engine->session));
    }
    if (file) munmap(file, file_bytes);
    return status;
}

static ferrule_status *try_session(ort_engine *engine, const ferrule_onnx *onnx, const ferrule_job *profile) {
    OrtSessionOptions *options;
    FERRULE_TRY(fr_ort_options_create(engine->ort, engine->device, FR_ORT_ENGINE, profile, &options));
    ferrule_status *status = create_session(engine, onnx, options);
    engine->ort->api->ReleaseSessionOptions(options);
    return status;
}

// Given any profile, TensorRT's provider wants one for each dynamic value at which it cuts the graph, and we cannot
// know where that will be. Given none, it widens its engines as shapes arrive.
static ferrule_status *open_session(ort_engine *engine, const ferrule_job *job) {
    ferrule_onnx_options options = {sizeof options, fr_ort_max_opset(engine->device), .with_shapes = true,
                                    .weights_file = WEIGHTS_FILE};
    ferrule_onnx *onnx;
    FERRULE_TRY(ferrule_graph_to_onnx(engine->graph, &options, &onnx));
    ferrule_status *status = try_session(engine, onnx, job);
    if (status && strstr(ferrule_status_message(status), "associated shape profiles")) {
        ferrule_log(FERRULE_LOG_WARNING,
                    "%s cuts '%s' at a dynamic value, so it builds without the profile, as shapes arrive",
                    ferrule_device_name(engine->device), ferrule_graph_name(engine->graph));
        ferrule_status_free(status);
        status = try_session(engine, onnx, NULL);
    }
    ferrule_onnx_free(onnx);
    return status;
}

static ferrule_status *describe_ports(ort_engine *engine) {
    const fr_ort *ort = engine->ort;
    for (size_t i = 0; i < engine->input_count; i++) sprintf(engine->ports[i].name, "i%zu", i);
    for (size_t i = 0; i < engine->output_count; i++) {
        ort_port *port = &engine->ports[engine->input_count + i];
        sprintf(port->name, "o%zu", i);
        OrtTypeInfo *info;
        ONNXType kind = ONNX_TYPE_UNKNOWN;
        FERRULE_TRY(FR_ORT(ort, SessionGetOutputTypeInfo(engine->session, i, &info)));
        ferrule_status *status = FR_ORT(ort, GetOnnxTypeFromTypeInfo(info, &kind));
        ort->api->ReleaseTypeInfo(info);
        FERRULE_TRY(status);
        port->is_optional = kind == ONNX_TYPE_OPTIONAL;
    }
    return NULL;
}

// `profile` may be NULL.
static ferrule_status *create_engine(const ferrule_device *device, const ferrule_graph *graph,
                                     const ferrule_job *profile, ort_engine **result) {
    size_t inputs = ferrule_graph_input_count(graph), outputs = ferrule_graph_output_count(graph);
    ort_engine *engine = calloc(1, sizeof *engine + (inputs + outputs) * sizeof(ort_port));
    NEED(engine);
    *engine = (ort_engine){fr_ort_of(device), device, graph, NULL, ferrule_fork_generation(), inputs, outputs};
    ferrule_status *status = open_session(engine, profile);
    if (!status) status = describe_ports(engine);
    if (status) {
        fr_ort_release(engine);
        return status;
    }
    *result = engine;
    return NULL;
}

ferrule_status *fr_ort_compile(const ferrule_device *device, ferrule_job *job, void **handle) {
    FERRULE_TRY(ferrule_job_convert(job, NULL));
    const ferrule_graph *graph = ferrule_job_graph(job);
    ort_engine *engine = NULL;
    FERRULE_TRY(create_engine(device, graph, job, &engine));
    ferrule_job_set_bytes(job, sizeof *engine + fr_vendor_weight_bytes(graph));
    *handle = engine;
    return NULL;
}

void fr_ort_release(void *handle) {
    ort_engine *engine = handle;
    if (engine->successor) fr_ort_release(engine->successor);
    // In the child of a fork, releasing the session would wait for ever for threads that are not there.
    if (engine->session && engine->generation == ferrule_fork_generation())
        engine->ort->api->ReleaseSession(engine->session);
    free(engine);
}

// ---- Running ----

typedef struct call {
    const ort_engine *engine;
    OrtRunOptions *options;
    size_t fed_count;   // an input that is an empty optional is not fed
    const char **names; // of the inputs that are fed, then of the outputs
    OrtValue **values;  // in the same order
} call;

static ferrule_status *run_session(void *context) {
    const call *c = context;
    return FR_ORT(c->engine->ort,
                  Run(c->engine->session, c->options, c->names, (const OrtValue *const *)c->values, c->fed_count,
                      c->names + c->fed_count, c->engine->output_count, c->values + c->fed_count));
}

static void interrupt(void *context) {
    const call *c = context;
    ferrule_status_free(FR_ORT(c->engine->ort, RunOptionsSetTerminate(c->options)));
}

// Takes `result` over.
static ferrule_status *take_output(const ort_engine *engine, OrtValue *result, ferrule_run *run, size_t index) {
    const fr_ort *ort = engine->ort;
    bool is_optional = engine->ports[engine->input_count + index].is_optional;
    int present = 1;
    ferrule_status *status = is_optional ? FR_ORT(ort, HasValue(result, &present)) : NULL;
    ferrule_value *value = NULL;
    if (!status && present) {
        status = fr_ort_value_to(ort, result, &value);
    } else {
        ort->api->ReleaseValue(result);
    }
    if (!status && is_optional) {
        ferrule_value *item = value;
        status = ferrule_optional_create(item, &value);
        ferrule_value_release(item);
    }
    if (!status) ferrule_run_set_output(run, index, value);
    return status;
}

static ferrule_status *make_call(call *c, ferrule_run *run) {
    NEED(c->names && c->values);
    const ort_engine *engine = c->engine;
    for (size_t i = 0; i < engine->input_count; i++) {
        const ferrule_edge *edge = ferrule_graph_input(engine->graph, i);
        OrtValue **value = &c->values[c->fed_count];
        FERRULE_TRY(ferrule_status_context(
            fr_ort_value_from(engine->device, ferrule_run_input(run, i), ferrule_edge_type(edge), value), "input '%s'",
            ferrule_edge_name(edge)));
        if (*value) c->names[c->fed_count++] = engine->ports[i].name;
    }
    for (size_t i = 0; i < engine->output_count; i++)
        c->names[c->fed_count + i] = engine->ports[engine->input_count + i].name;
    FERRULE_TRY(FR_ORT(engine->ort, CreateRunOptions(&c->options)));
    FERRULE_TRY(ferrule_run_interruptible(run, run_session, interrupt, c));
    for (size_t i = 0; i < engine->output_count; i++) {
        OrtValue *result = c->values[c->fed_count + i];
        c->values[c->fed_count + i] = NULL;
        FERRULE_TRY(ferrule_status_context(take_output(engine, result, run, i), "output '%s'",
                                           ferrule_edge_name(ferrule_graph_output(engine->graph, i))));
    }
    return NULL;
}

// A fork can catch a session's worker while it holds a lock, which nothing in the child will release. So a child opens
// the session again, unless it has no workers.
static ferrule_status *follow_forks(ort_engine **engine) {
    while ((*engine)->generation != ferrule_fork_generation() && ferrule_device_threads((*engine)->device) > 1) {
        ort_engine *inherited = *engine, *made = NULL, *none = NULL;
        if (!inherited->successor) {
            FERRULE_TRY(create_engine(inherited->device, inherited->graph, NULL, &made));
            if (!atomic_compare_exchange_strong(&inherited->successor, &none, made)) fr_ort_release(made);
        }
        *engine = inherited->successor;
    }
    return NULL;
}

ferrule_status *fr_ort_run(void *handle, ferrule_run *run) {
    ort_engine *engine = handle;
    FERRULE_TRY(follow_forks(&engine));
    size_t count = engine->input_count + engine->output_count;
    call c = {engine, .names = calloc(count, sizeof *c.names), .values = calloc(count, sizeof *c.values)};
    ferrule_status *status = make_call(&c, run);
    for (size_t i = 0; c.values && i < count; i++) engine->ort->api->ReleaseValue(c.values[i]);
    engine->ort->api->ReleaseRunOptions(c.options);
    free(c.values);
    free(c.names);
    return status;
}
