// A segment as an ONNX Runtime session. Tensors of numbers go in and out without a copy.
#include <string.h>

#include "base/float_mode.h"
#include "base/log.h"
#include "onnxruntime/onnxruntime.h"
#include "vendor/watch.h"

#define WEIGHTS_FILE "weights"

typedef struct ort_build {
    const fr_ort *ort;
    const ferrule_device *device;
    const fr_graph *graph;
    OrtSession *session;
    fr_claim process; // that has its threads
    fr_arena arena;
    const char **input_names, **output_names;
    bool *optional_outputs; // a full optional comes back as what it holds
} ort_build;

// ---- Building ----

static fr_status offer_weights(const fr_ort *ort, const fr_written_model *written, char *file,
                               OrtSessionOptions *options) {
    for (size_t i = 0; i < written->externals.count; i++) {
        const fr_external_weight *external = &written->externals.items[i];
        int64_t count = fr_shape_count(&external->weight->tensor.shape);
        FR_TRY(fr_weight_read(external->weight, 0, count, file + external->offset));
    }
    return FR_ORT(ort, AddExternalInitializersFromFilesInMemory(options, (const char *[]){WEIGHTS_FILE}, &file,
                                                                &(size_t){(size_t)written->external_size}, 1));
}

// The session copies the weights, so ours last only while it is made.
static fr_status create_session(ort_build *build, const fr_written_model *written, OrtSessionOptions *options) {
    const fr_ort *ort = build->ort;
    size_t file_size = (size_t)written->external_size;
    char *file = NULL;
    if (written->externals.count) FR_NEED(file = fr_pages_alloc(file_size));
    fr_status status = file ? offer_weights(ort, written, file, options) : NULL;
    if (!status) {
        status =
            FR_ORT(ort, AddSessionConfigEntry(options, "session.use_external_initializer_file_buffers_directly", "0"));
    }
    if (!status) {
        status = FR_ORT(ort, CreateSessionFromArray(ort->env, written->bytes, written->size, options, &build->session));
    }
    if (file) fr_pages_free(file, file_size);
    return status;
}

static fr_status try_session(ort_build *build, const fr_vendor_job *job, const fr_written_model *written,
                             bool with_profile) {
    OrtSessionOptions *options;
    FR_TRY(fr_ort_options_create(build->ort, job->device, job, with_profile, &options));
    fr_status status = create_session(build, written, options);
    build->ort->api->ReleaseSessionOptions(options);
    return status;
}

// Given any profile, TensorRT's provider wants one for each dynamic value at which it cuts the graph, and we cannot
// know where that will be. Given none, it widens its engines as shapes arrive.
static fr_status open_session(ort_build *build, const fr_vendor_job *job) {
    fr_written_model written;
    FR_TRY(fr_vendor_write(job, WEIGHTS_FILE, &written));
    fr_status status = try_session(build, job, &written, true);
    if (status && strstr(ferrule_status_message(status), "associated shape profiles")) {
        fr_log(FERRULE_LOG_WARNING,
               "%s cuts '%s' at a dynamic value, so it builds without the profile, as shapes arrive", job->device->name,
               job->graph->name);
        ferrule_status_free(status);
        status = try_session(build, job, &written, false);
    }
    fr_written_model_free(&written);
    return status;
}

static const char **numbered_names(fr_arena *arena, char letter, size_t count) {
    const char **names = fr_arena_alloc(arena, count, sizeof *names);
    for (size_t i = 0; names && i < count; i++) {
        names[i] = fr_arena_format(arena, "%c%zu", letter, i);
        if (!names[i]) return NULL;
    }
    return names;
}

static fr_status describe_ports(ort_build *build) {
    const fr_ort *ort = build->ort;
    size_t outputs = build->graph->outputs.count;
    FR_NEED(build->input_names = numbered_names(&build->arena, 'i', build->graph->inputs.count));
    FR_NEED(build->output_names = numbered_names(&build->arena, 'o', outputs));
    FR_NEED(build->optional_outputs = fr_arena_alloc(&build->arena, outputs, sizeof(bool)));
    for (size_t i = 0; i < outputs; i++) {
        OrtTypeInfo *info;
        ONNXType kind = ONNX_TYPE_UNKNOWN;
        FR_TRY(FR_ORT(ort, SessionGetOutputTypeInfo(build->session, i, &info)));
        fr_status status = FR_ORT(ort, GetOnnxTypeFromTypeInfo(info, &kind));
        ort->api->ReleaseTypeInfo(info);
        FR_TRY(status);
        build->optional_outputs[i] = kind == ONNX_TYPE_OPTIONAL;
    }
    return NULL;
}

fr_status fr_ort_build_create(fr_vendor_job *job, void **handle) {
    ort_build *build = fr_alloc(1, sizeof *build);
    FR_NEED(build);
    *build = (ort_build){((const fr_ort_device *)job->device->state)->ort, job->device, job->graph};
    build->process = fr_claim_now();
    fr_status status = open_session(build, job);
    if (!status) status = describe_ports(build);
    if (status) {
        fr_ort_build_free(build);
        return status;
    }
    *handle = build;
    return NULL;
}

void fr_ort_build_free(void *handle) {
    ort_build *build = handle;
    // In the child of a fork it would wait for ever for threads that are not there.
    if (build->session && fr_claim_holds(build->process)) build->ort->api->ReleaseSession(build->session);
    fr_arena_free(&build->arena);
    fr_free(build);
}

// ---- Running ----

typedef struct call {
    const ort_build *build;
    OrtRunOptions *options;
    const char **names; // of the inputs that are fed; an empty optional is not
    OrtValue **inputs, **outputs;
    size_t fed_count;
} call;

static void interrupt(void *context) {
    const call *c = context;
    ferrule_status_free(FR_ORT(c->build->ort, RunOptionsSetTerminate(c->options)));
}

// Takes `result` over.
static fr_status take_output(const ort_build *build, OrtValue *result, ferrule_run *run, size_t index) {
    const fr_ort *ort = build->ort;
    int present = 1;
    fr_status status = build->optional_outputs[index] ? FR_ORT(ort, HasValue(result, &present)) : NULL;
    ferrule_value *value = NULL;
    if (!status && present) {
        status = fr_ort_value_to(ort, result, &value);
    } else {
        ort->api->ReleaseValue(result);
    }
    if (!status && build->optional_outputs[index]) {
        ferrule_value *item = value;
        status = ferrule_optional_create(item, &value);
        ferrule_value_release(item);
    }
    if (!status) ferrule_run_set_output(run, index, value);
    return status;
}

static fr_status make_call(call *c, ferrule_run *run) {
    const ort_build *build = c->build;
    for (size_t i = 0; i < run->input_count; i++) {
        const fr_edge *edge = build->graph->inputs.items[i];
        FR_TRY(fr_context(fr_ort_value_from(build->device, run->inputs[i], &edge->type, &c->inputs[c->fed_count]),
                          "input '%s'", edge->name));
        if (c->inputs[c->fed_count]) c->names[c->fed_count++] = build->input_names[i];
    }
    FR_TRY(FR_ORT(build->ort, CreateRunOptions(&c->options)));
    fr_watch watch = {.run = run, .interrupt = interrupt, .context = c};
    if (build->device->settings->flush_subnormals) fr_float_mode_set(FR_FLOAT_FLUSH); // its own threads have the option
    fr_watch_begin(&watch);
    fr_status status = FR_ORT(build->ort, Run(build->session, c->options, c->names, (const OrtValue *const *)c->inputs,
                                              c->fed_count, build->output_names, run->output_count, c->outputs));
    fr_watch_end(&watch);
    fr_float_mode_set(FR_FLOAT_STANDARD);
    for (size_t i = 0; !status && i < run->output_count; i++) {
        OrtValue *result = c->outputs[i];
        c->outputs[i] = NULL;
        status = fr_context(take_output(build, result, run, i), "output '%s'", build->graph->outputs.items[i]->name);
    }
    return status;
}

fr_status fr_ort_build_run(void *handle, ferrule_run *run) {
    call c = {.build = handle};
    size_t value_count = run->input_count + run->output_count;
    c.names = fr_alloc(run->input_count, sizeof *c.names);
    c.inputs = fr_alloc(value_count, sizeof *c.inputs);
    c.outputs = c.inputs ? c.inputs + run->input_count : NULL;
    fr_status status = c.names && c.inputs ? make_call(&c, run) : fr_out_of_memory();

    const OrtApi *api = c.build->ort->api;
    for (size_t i = 0; c.inputs && i < value_count; i++) api->ReleaseValue(c.inputs[i]);
    api->ReleaseRunOptions(c.options);
    fr_free(c.inputs);
    fr_free(c.names);
    return status;
}
