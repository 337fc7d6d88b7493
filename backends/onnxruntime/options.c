// Turning our options, the backend's settings and a profile into ONNX Runtime's session and provider options.
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "onnxruntime/onnxruntime.h"
#include "vendor/library.h"

typedef struct setup {
    const fr_ort *ort;
    const ferrule_device *device;
    const fr_vendor_job *job; // NULL for a trial
    bool with_profile;
    OrtSessionOptions *options;
    fr_arena arena;
    fr_name_list keys, values; // for the provider
} setup;

static bool is_provider(const setup *s, const char *name) {
    return !strcmp(s->device->suffix, name);
}

static bool is_precision(const setup *s, const char *name) {
    return !strcmp(ferrule_device_precision(s->device), name);
}

// Replaces an earlier value.
static fr_status set_for_provider(setup *s, const char *key, const char *value) {
    for (size_t i = 0; i < s->keys.count; i++) {
        if (strcmp(s->keys.items[i], key) != 0) continue;
        s->values.items[i] = value;
        return NULL;
    }
    FR_NEED(FR_PUSH(&s->arena, s->keys, key) && FR_PUSH(&s->arena, s->values, value));
    return NULL;
}

// ---- TensorRT's profile ----

static bool varies(const fr_range *range) {
    return !fr_shape_equal(&range->min, &range->max);
}

// "i0:1x3x224x224,i1:1x8", for the inputs whose shapes vary. `corner` is 0, 1 or 2 for min, opt or max.
static fr_status set_profile_shapes(setup *s, const char *key, int corner) {
    fr_text text = {0};
    for (size_t i = 0; i < s->job->graph->inputs.count; i++) {
        const fr_range *range = &s->job->inputs[i].range;
        if (!varies(range)) continue;
        const fr_shape *shape = corner == 0 ? &range->min : corner == 1 ? &range->opt : &range->max;
        fr_text_add(&text, "%si%zu", text.length ? "," : "", i);
        for (int axis = 0; axis < shape->rank; axis++) {
            fr_text_add(&text, "%c%lld", axis ? 'x' : ':', (long long)shape->dims[axis]);
        }
    }
    const char *value = text.failed ? NULL : fr_arena_string(&s->arena, text.chars, text.length);
    fr_text_free(&text);
    FR_NEED(value);
    return set_for_provider(s, key, value);
}

// TensorRT wants a profile for every dynamic input, or for none.
static fr_status set_profile(setup *s) {
    bool any = false;
    for (size_t i = 0; i < s->job->graph->inputs.count; i++) {
        const fr_range *range = &s->job->inputs[i].range;
        if (!fr_shape_is_known(&range->max)) return NULL;
        any |= varies(range);
    }
    if (!any) return NULL;
    FR_TRY(set_profile_shapes(s, "trt_profile_min_shapes", 0));
    FR_TRY(set_profile_shapes(s, "trt_profile_opt_shapes", 1));
    return set_profile_shapes(s, "trt_profile_max_shapes", 2);
}

// ---- Providers ----

static fr_status append_tensorrt(setup *s) {
    OrtTensorRTProviderOptionsV2 *provider;
    FR_TRY(FR_ORT(s->ort, CreateTensorRTProviderOptions(&provider)));
    fr_status status =
        FR_ORT(s->ort, UpdateTensorRTProviderOptions(provider, s->keys.items, s->values.items, s->keys.count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_TensorRT_V2(s->options, provider));
    s->ort->api->ReleaseTensorRTProviderOptions(provider);
    return status;
}

static fr_status append_cuda(setup *s) {
    OrtCUDAProviderOptionsV2 *provider;
    FR_TRY(FR_ORT(s->ort, CreateCUDAProviderOptions(&provider)));
    fr_status status =
        FR_ORT(s->ort, UpdateCUDAProviderOptions(provider, s->keys.items, s->values.items, s->keys.count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_CUDA_V2(s->options, provider));
    s->ort->api->ReleaseCUDAProviderOptions(provider);
    return status;
}

static fr_status append_dnnl(setup *s) {
    OrtDnnlProviderOptions *provider;
    FR_TRY(FR_ORT(s->ort, CreateDnnlProviderOptions(&provider)));
    fr_status status =
        FR_ORT(s->ort, UpdateDnnlProviderOptions(provider, s->keys.items, s->values.items, s->keys.count));
    if (!status) status = FR_ORT(s->ort, SessionOptionsAppendExecutionProvider_Dnnl(s->options, provider));
    s->ort->api->ReleaseDnnlProviderOptions(provider);
    return status;
}

// Older releases know a provider only by its short name, which is not always the start of its full one.
static const char *short_name(const setup *s) {
    static const char *const names[][2] = {
        {"Azure", "AZURE"},   {"Dml", "DML"},     {"Js", "JS"},          {"NvTensorRTRTX", "NvTensorRtRtx"},
        {"WebGpu", "WebGPU"}, {"WebNN", "WEBNN"}, {"Xnnpack", "XNNPACK"}};
    for (size_t i = 0; i < FR_COUNT_OF(names); i++) {
        if (is_provider(s, names[i][0])) return names[i][1];
    }
    return s->device->suffix;
}

static fr_status append_provider(setup *s) {
    if (is_provider(s, "Tensorrt")) return append_tensorrt(s);
    if (is_provider(s, "CUDA")) return append_cuda(s);
    if (is_provider(s, "Dnnl")) return append_dnnl(s);
    if (!is_provider(s, "CPU")) {
        return FR_ORT(s->ort, SessionOptionsAppendExecutionProvider(s->options, short_name(s), s->keys.items,
                                                                    s->values.items, s->keys.count));
    }
    if (!s->keys.count) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT,
                    "the CPU provider has no option '%s'; the settings are " FR_LIBRARY_SETTING ", custom_ops_library, "
                    "graph_optimization_level, and session entries such as session.disable_prepacking",
                    s->keys.items[0]);
}

static fr_status set_cuda_defaults(setup *s) {
    if (!is_precision(s, "f32")) return set_for_provider(s, "use_tf32", "1");
    // A search may pick Winograd or an FFT, which spread a NaN or a huge value to outputs that do not depend on it.
    FR_TRY(set_for_provider(s, "cudnn_conv_algo_search", "DEFAULT"));
    return set_for_provider(s, "use_tf32", "0");
}

// TensorRT rounds to tf32 by default. Its providers have no option against that, and only this variable stops it.
static fr_status check_tensorrt_precision(const setup *s) {
    const char *override = getenv("NVIDIA_TF32_OVERRIDE");
    if (!is_precision(s, "f32") || (override && !strcmp(override, "0"))) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "TensorRT would round float32 to tf32; start the process with "
                                         "NVIDIA_TF32_OVERRIDE=0, or accept that with precision=tf32");
}

static fr_status set_provider_defaults(setup *s) {
    if (is_provider(s, "CUDA")) return set_cuda_defaults(s);
    if (is_provider(s, "Tensorrt") || is_provider(s, "NvTensorRTRTX")) FR_TRY(check_tensorrt_precision(s));
    if (is_provider(s, "OpenVINO")) return set_for_provider(s, "precision", is_precision(s, "f16") ? "FP16" : "FP32");
    if (!is_provider(s, "Tensorrt")) return NULL;
    if (is_precision(s, "f16")) FR_TRY(set_for_provider(s, "trt_fp16_enable", "1"));
    if (is_precision(s, "bf16")) FR_TRY(set_for_provider(s, "trt_bf16_enable", "1"));
    return s->with_profile ? set_profile(s) : NULL;
}

// ---- Sessions ----

static fr_status set_optimisation_level(setup *s, const char *value) {
    static const struct {
        const char *name;
        GraphOptimizationLevel level;
    } levels[] = {{"disable", ORT_DISABLE_ALL},
                  {"basic", ORT_ENABLE_BASIC},
                  {"extended", ORT_ENABLE_EXTENDED},
                  {"all", ORT_ENABLE_ALL}};
    for (size_t i = 0; i < FR_COUNT_OF(levels); i++) {
        if (strcmp(value, levels[i].name) != 0) continue;
        return FR_ORT(s->ort, SetSessionGraphOptimizationLevel(s->options, levels[i].level));
    }
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not one of disable, basic, extended and all", value);
}

static fr_status apply_setting(setup *s, const char *name, const char *value) {
    if (!strcmp(name, "custom_ops_library")) return FR_ORT(s->ort, RegisterCustomOpsLibrary_V2(s->options, value));
    if (!s->job || !strcmp(name, FR_LIBRARY_SETTING)) return NULL;
    if (!strcmp(name, "graph_optimization_level")) return set_optimisation_level(s, value);
    if (strchr(name, '.')) return FR_ORT(s->ort, AddSessionConfigEntry(s->options, name, value));
    return set_for_provider(s, name, value);
}

static fr_status configure(setup *s) {
    const fr_ort *ort = s->ort;
    FR_TRY(FR_ORT(ort, SetIntraOpNumThreads(s->options, s->job ? ferrule_device_threads(s->device) : 1)));
    FR_TRY(FR_ORT(ort, SetInterOpNumThreads(s->options, 1)));
    // Its workers spin between the nodes of a run, but not on into the next segment's time.
    FR_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.force_spinning_stop", "1")));
    // Without this, 8-bit products saturate on processors that lack VNNI.
    FR_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.x64quantprecision", "1")));
    // That rewrite drops an Expand from a size of 1 to a size of 0.
    FR_TRY(FR_ORT(ort,
                  AddSessionConfigEntry(s->options, "optimization.disable_specified_optimizers", "ExpandElimination")));
    if (s->device->settings->flush_subnormals)
        FR_TRY(FR_ORT(ort, AddSessionConfigEntry(s->options, "session.set_denormal_as_zero", "1")));
    FR_TRY(s->job ? set_provider_defaults(s) : set_optimisation_level(s, "disable"));
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(s->device, i, &name, &value); i++) {
        FR_TRY(fr_context(apply_setting(s, name, value), "setting %s", name));
    }
    return s->job ? append_provider(s) : NULL;
}

fr_status fr_ort_options_create(const fr_ort *ort, const ferrule_device *device, const fr_vendor_job *job,
                                bool with_profile, OrtSessionOptions **options) {
    setup s = {.ort = ort, .device = device, .job = job, .with_profile = with_profile};
    FR_TRY(FR_ORT(ort, CreateSessionOptions(&s.options)));
    fr_status status = configure(&s);
    fr_arena_free(&s.arena);
    if (status) ort->api->ReleaseSessionOptions(s.options);
    *options = status ? NULL : s.options;
    return status;
}
