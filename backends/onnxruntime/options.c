// Turning our options, the backend's settings and a profile into ONNX Runtime's session and provider options.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../vendor/library.h"
#include "onnxruntime.h"

#define MOST_PROVIDER_OPTIONS 128

// The three shapes of a range.
typedef enum corner { CORNER_MIN, CORNER_OPT, CORNER_MAX, CORNER_COUNT } corner;

typedef struct setup {
    const fr_ort *ort;
    const ferrule_device *device;
    bool is_probe;
    const ferrule_job *profile; // may be NULL
    OrtSessionOptions *options;
    const char *keys[MOST_PROVIDER_OPTIONS], *values[MOST_PROVIDER_OPTIONS];
    size_t count;
    char *profile_shapes[CORNER_COUNT]; // those of `values` that are to be freed
} setup;

static bool is_provider(const setup *s, const char *name) {
    return !strcmp(ferrule_device_suffix(s->device), name);
}

static bool is_precision(const setup *s, const char *name) {
    return !strcmp(ferrule_device_precision(s->device), name);
}

// Replaces an earlier value.
static ferrule_status *set_for_provider(setup *s, const char *key, const char *value) {
    size_t index = 0;
    while (index < s->count && strcmp(s->keys[index], key) != 0) index++;
    if (index == MOST_PROVIDER_OPTIONS)
        return ferrule_status_format(FERRULE_LIMIT_EXCEEDED, "a provider takes at most %zu options", index);
    s->keys[index] = key;
    s->values[index] = value;
    s->count += index == s->count;
    return NULL;
}

// ---- TensorRT's profile ----

// Writes "i0:1x3x224x224,i1:1x8", for the inputs whose shapes vary.
static void print_shapes(FILE *text, const ferrule_job *job, corner which) {
    const char *comma = "";
    for (size_t i = 0; i < ferrule_graph_input_count(ferrule_job_graph(job)); i++) {
        const int64_t *dims[CORNER_COUNT];
        int rank = ferrule_job_range(job, i, &dims[CORNER_MIN], &dims[CORNER_OPT], &dims[CORNER_MAX]);
        if (!memcmp(dims[CORNER_MIN], dims[CORNER_MAX], (size_t)rank * sizeof **dims)) continue;
        fprintf(text, "%si%zu", comma, i);
        for (int axis = 0; axis < rank; axis++) fprintf(text, "%c%lld", axis ? 'x' : ':', (long long)dims[which][axis]);
        comma = ",";
    }
}

// TensorRT wants a profile for every dynamic input, or for none.
static ferrule_status *set_profile(setup *s) {
    static const char *const keys[] = {"trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"};
    const ferrule_graph *graph = ferrule_job_graph(s->profile);
    for (size_t i = 0; i < ferrule_graph_input_count(graph); i++) {
        bool is_tensor = ferrule_edge_kind(ferrule_graph_input(graph, i)) == FERRULE_TENSOR;
        if (!is_tensor || ferrule_job_range(s->profile, i, NULL, NULL, NULL) < 0) return NULL;
    }
    for (corner which = 0; which < CORNER_COUNT; which++) {
        size_t length;
        FILE *text = open_memstream(&s->profile_shapes[which], &length);
        NEED(text);
        print_shapes(text, s->profile, which);
        bool failed = ferror(text);
        NEED(!fclose(text) && !failed && s->profile_shapes[which]);
        if (length) FERRULE_TRY(set_for_provider(s, keys[which], s->profile_shapes[which]));
    }
    return NULL;
}

// ---- Providers ----

static ferrule_status *append_tensorrt(setup *s) {
    OrtTensorRTProviderOptionsV2 *provider;
    FERRULE_TRY(FR_ORT(s->ort, CreateTensorRTProviderOptions(&provider)));
    ferrule_status *status = FR_ORT(s->ort, UpdateTensorRTProviderOptions(provider, s->keys, s->values, s->count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_TensorRT_V2(s->options, provider));
    s->ort->api->ReleaseTensorRTProviderOptions(provider);
    return status;
}

static ferrule_status *append_cuda(setup *s) {
    OrtCUDAProviderOptionsV2 *provider;
    FERRULE_TRY(FR_ORT(s->ort, CreateCUDAProviderOptions(&provider)));
    ferrule_status *status = FR_ORT(s->ort, UpdateCUDAProviderOptions(provider, s->keys, s->values, s->count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_CUDA_V2(s->options, provider));
    s->ort->api->ReleaseCUDAProviderOptions(provider);
    return status;
}

static ferrule_status *append_dnnl(setup *s) {
    OrtDnnlProviderOptions *provider;
    FERRULE_TRY(FR_ORT(s->ort, CreateDnnlProviderOptions(&provider)));
    ferrule_status *status = FR_ORT(s->ort, UpdateDnnlProviderOptions(provider, s->keys, s->values, s->count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_Dnnl(s->options, provider));
    s->ort->api->ReleaseDnnlProviderOptions(provider);
    return status;
}

// Older releases know a provider only by its short name, which is not always the start of its full one.
static const char *short_name(const setup *s) {
    static const char *const names[][2] = {
        {"Azure", "AZURE"},   {"Dml", "DML"},     {"Js", "JS"},          {"NvTensorRTRTX", "NvTensorRtRtx"},
        {"WebGpu", "WebGPU"}, {"WebNN", "WEBNN"}, {"Xnnpack", "XNNPACK"}};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (is_provider(s, names[i][0])) return names[i][1];
    }
    return ferrule_device_suffix(s->device);
}

static ferrule_status *append_provider(setup *s) {
    if (is_provider(s, "Tensorrt")) return append_tensorrt(s);
    if (is_provider(s, "CUDA")) return append_cuda(s);
    if (is_provider(s, "Dnnl")) return append_dnnl(s);
    if (!is_provider(s, "CPU")) {
        return FR_ORT(s->ort,
                      SessionOptionsAppendExecutionProvider(s->options, short_name(s), s->keys, s->values, s->count));
    }
    if (!s->count) return NULL;
    return ferrule_status_format(FERRULE_INVALID_ARGUMENT,
                                 "the CPU provider has no option '%s'; the settings are " FR_LIBRARY_SETTING
                                 ", custom_ops_library, "
                                 "graph_optimization_level, and session entries such as session.disable_prepacking",
                                 s->keys[0]);
}

static ferrule_status *set_cuda_defaults(setup *s) {
    if (!is_precision(s, "f32")) return set_for_provider(s, "use_tf32", "1");
    // A search may pick Winograd or an FFT, which spread a NaN or a huge value to outputs that do not depend on it.
    FERRULE_TRY(set_for_provider(s, "cudnn_conv_algo_search", "DEFAULT"));
    return set_for_provider(s, "use_tf32", "0");
}

// TensorRT rounds to tf32 by default. Its providers have no option against that, and only this variable stops it.
static ferrule_status *check_tensorrt_precision(const setup *s) {
    const char *override = getenv("NVIDIA_TF32_OVERRIDE");
    if (!is_precision(s, "f32") || (override && !strcmp(override, "0"))) return NULL;
    return ferrule_status_format(FERRULE_UNSUPPORTED, "TensorRT would round float32 to tf32; start the process with "
                                                      "NVIDIA_TF32_OVERRIDE=0, or accept that with precision=tf32");
}

static ferrule_status *set_provider_defaults(setup *s) {
    if (is_provider(s, "CUDA")) return set_cuda_defaults(s);
    if (is_provider(s, "Tensorrt") || is_provider(s, "NvTensorRTRTX")) FERRULE_TRY(check_tensorrt_precision(s));
    if (is_provider(s, "OpenVINO")) return set_for_provider(s, "precision", is_precision(s, "f16") ? "FP16" : "FP32");
    if (!is_provider(s, "Tensorrt")) return NULL;
    if (is_precision(s, "f16")) FERRULE_TRY(set_for_provider(s, "trt_fp16_enable", "1"));
    // TensorRT's int8 would need a calibration table of its own.
    if (is_precision(s, "bf16") || is_precision(s, "int8")) FERRULE_TRY(set_for_provider(s, "trt_bf16_enable", "1"));
    return s->profile ? set_profile(s) : NULL;
}

// ---- Sessions ----

static ferrule_status *set_optimisation_level(setup *s, const char *value) {
    static const struct {
        const char *name;
        GraphOptimizationLevel level;
    } levels[] = {{"disable", ORT_DISABLE_ALL},
                  {"basic", ORT_ENABLE_BASIC},
                  {"extended", ORT_ENABLE_EXTENDED},
                  {"all", ORT_ENABLE_ALL}};
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (strcmp(value, levels[i].name) != 0) continue;
        return FR_ORT(s->ort, SetSessionGraphOptimizationLevel(s->options, levels[i].level));
    }
    return ferrule_status_format(FERRULE_INVALID_ARGUMENT, "'%s' is not one of disable, basic, extended and all",
                                 value);
}

static ferrule_status *apply_setting(setup *s, const char *name, const char *value) {
    if (!strcmp(name, "custom_ops_library")) return FR_ORT(s->ort, RegisterCustomOpsLibrary_V2(s->options, value));
    if (s->is_probe || !strcmp(name, FR_LIBRARY_SETTING)) return NULL;
    if (!strcmp(name, "graph_optimization_level")) return set_optimisation_level(s, value);
    if (strchr(name, '.')) return FR_ORT(s->ort, AddSessionConfigEntry(s->options, name, value));
    return set_for_provider(s, name, value);
}

static ferrule_status *configure(setup *s) {
    const fr_ort *ort = s->ort;
    FERRULE_TRY(FR_ORT(ort, SetIntraOpNumThreads(s->options, s->is_probe ? 1 : ferrule_device_threads(s->device))));
    FERRULE_TRY(FR_ORT(ort, SetInterOpNumThreads(s->options, 1)));
    // Its workers spin between the nodes of a run. This stops them when the run ends, to leave the cores to the next
    // segment.
    FERRULE_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.force_spinning_stop", "1")));
    // Without this, 8-bit matmuls saturate on processors that lack VNNI.
    FERRULE_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.x64quantprecision", "1")));
    // That rewrite drops an Expand from a size of 1 to a size of 0.
    FERRULE_TRY(FR_ORT(
        ort, AddSessionConfigEntry(s->options, "optimization.disable_specified_optimizers", "ExpandElimination")));
    if (ferrule_device_flushes_subnormals(s->device))
        FERRULE_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.set_denormal_as_zero", "1")));
    FERRULE_TRY(s->is_probe ? set_optimisation_level(s, "disable") : set_provider_defaults(s));
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(s->device, i, &name, &value); i++) {
        FERRULE_TRY(ferrule_status_context(apply_setting(s, name, value), "setting %s", name));
    }
    return s->is_probe ? NULL : append_provider(s);
}

ferrule_status *fr_ort_options_create(const fr_ort *ort, const ferrule_device *device, fr_ort_purpose purpose,
                                      const ferrule_job *profile, OrtSessionOptions **options) {
    setup s = {.ort = ort, .device = device, .is_probe = purpose == FR_ORT_PROBE, .profile = profile};
    FERRULE_TRY(FR_ORT(ort, CreateSessionOptions(&s.options)));
    ferrule_status *status = configure(&s);
    for (corner which = 0; which < CORNER_COUNT; which++) free(s.profile_shapes[which]);
    if (status) ort->api->ReleaseSessionOptions(s.options);
    *options = status ? NULL : s.options;
    return status;
}
