// Stands in for a build of ONNX Runtime that has the TensorRT and CUDA providers. It passes every call to the library
// that DOUBLE_REAL_LIBRARY names, which runs on the CPU, but writes the providers' options, and the thread count, to
// the file that DOUBLE_LOG names. It knows providers only by their short names, as older releases do. If
// DOUBLE_CUTS_GRAPH is set, its TensorRT provider cuts each graph at a dynamic value.
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

#include <onnxruntime_c_api.h>

static const OrtApiBase *real_base;
static const OrtApi *real;
static OrtApi api;
static _Thread_local bool has_profile; // the last options for TensorRT

static OrtStatus *record(const char *what, const char *const *keys, const char *const *values, size_t count) {
    FILE *log = fopen(getenv("DOUBLE_LOG"), "a");
    if (!log) return real->CreateStatus(ORT_FAIL, "cannot open DOUBLE_LOG");
    fputs(what, log);
    for (size_t i = 0; i < count; i++) fprintf(log, " %s=%s", keys[i], values[i]);
    fputc('\n', log);
    fclose(log);
    return NULL;
}

static OrtStatus *get_providers(char ***providers, int *count) {
    static char *names[] = {"TensorrtExecutionProvider", "CUDAExecutionProvider", "XnnpackExecutionProvider",
                            "QNNExecutionProvider", "CPUExecutionProvider"};
    *providers = names;
    *count = sizeof names / sizeof *names;
    return NULL;
}

static OrtStatus *release_providers(char **providers, int count) {
    (void)providers, (void)count;
    return NULL;
}

static OrtStatus *set_threads(OrtSessionOptions *options, int threads) {
    char text[16];
    snprintf(text, sizeof text, "%d", threads);
    OrtStatus *status = record("session", (const char *[]){"threads"}, (const char *[]){text}, 1);
    return status ? status : real->SetIntraOpNumThreads(options, threads);
}

static OrtStatus *create_tensorrt(OrtTensorRTProviderOptionsV2 **provider) {
    *provider = malloc(1);
    return NULL;
}

static OrtStatus *update_tensorrt(OrtTensorRTProviderOptionsV2 *provider, const char *const *keys,
                                  const char *const *values, size_t count) {
    (void)provider;
    has_profile = false;
    for (size_t i = 0; i < count; i++) has_profile |= !strcmp(keys[i], "trt_profile_min_shapes");
    return record("tensorrt", keys, values, count);
}

static OrtStatus *append_tensorrt(OrtSessionOptions *options, const OrtTensorRTProviderOptionsV2 *provider) {
    (void)options, (void)provider;
    return record("appended", (const char *[]){"provider"}, (const char *[]){"tensorrt"}, 1);
}

static void release_tensorrt(OrtTensorRTProviderOptionsV2 *provider) {
    free(provider);
}

static OrtStatus *create_cuda(OrtCUDAProviderOptionsV2 **provider) {
    *provider = malloc(1);
    return NULL;
}

static OrtStatus *update_cuda(OrtCUDAProviderOptionsV2 *provider, const char *const *keys, const char *const *values,
                              size_t count) {
    (void)provider;
    return record("cuda", keys, values, count);
}

static OrtStatus *append_cuda(OrtSessionOptions *options, const OrtCUDAProviderOptionsV2 *provider) {
    (void)options, (void)provider;
    return record("appended", (const char *[]){"provider"}, (const char *[]){"cuda"}, 1);
}

static void release_cuda(OrtCUDAProviderOptionsV2 *provider) {
    free(provider);
}

static OrtStatus *append_by_name(OrtSessionOptions *options, const char *name, const char *const *keys,
                                 const char *const *values, size_t count) {
    (void)options, (void)keys, (void)values, (void)count;
    if (strcmp(name, "XNNPACK") != 0 && strcmp(name, "QNN") != 0)
        return real->CreateStatus(ORT_INVALID_ARGUMENT, "Unknown provider name.");
    return record("appended", (const char *[]){"provider"}, &name, 1);
}

static OrtStatus *create_session(const OrtEnv *env, const void *model, size_t size, const OrtSessionOptions *options,
                                 OrtSession **session) {
    if (has_profile && getenv("DOUBLE_CUTS_GRAPH"))
        return real->CreateStatus(ORT_EP_FAIL, "Following input(s) has no associated shape profiles provided: inner");
    return real->CreateSessionFromArray(env, model, size, options, session);
}

// This is when the real library decides whether to report.
static OrtStatus *create_environment(OrtLoggingFunction logger, void *context, OrtLoggingLevel level, const char *id,
                                     OrtEnv **env) {
    const char *disabled = getenv("ORT_DISABLE_TELEMETRY");
    OrtStatus *status =
        record("start", (const char *[]){"disabled"}, (const char *[]){disabled ? disabled : "unset"}, 1);
    return status ? status : real->CreateEnvWithCustomLogger(logger, context, level, id, env);
}

static OrtStatus *disable_telemetry(const OrtEnv *env) {
    OrtStatus *status = record("DisableTelemetryEvents", NULL, NULL, 0);
    return status ? status : real->DisableTelemetryEvents(env);
}

static const OrtApi *get_api(uint32_t version) {
    (void)version;
    real = real_base->GetApi(ORT_API_VERSION);
    if (!real) return NULL;
    api = *real;
    api.GetAvailableProviders = get_providers;
    api.ReleaseAvailableProviders = release_providers;
    api.SetIntraOpNumThreads = set_threads;
    api.CreateTensorRTProviderOptions = create_tensorrt;
    api.UpdateTensorRTProviderOptions = update_tensorrt;
    api.SessionOptionsAppendExecutionProvider_TensorRT_V2 = append_tensorrt;
    api.ReleaseTensorRTProviderOptions = release_tensorrt;
    api.CreateCUDAProviderOptions = create_cuda;
    api.UpdateCUDAProviderOptions = update_cuda;
    api.SessionOptionsAppendExecutionProvider_CUDA_V2 = append_cuda;
    api.ReleaseCUDAProviderOptions = release_cuda;
    api.SessionOptionsAppendExecutionProvider = append_by_name;
    api.CreateSessionFromArray = create_session;
    api.CreateEnvWithCustomLogger = create_environment;
    api.DisableTelemetryEvents = disable_telemetry;
    return &api;
}

__attribute__((visibility("default"))) const OrtApiBase *OrtGetApiBase(void) {
    static OrtApiBase base;
    void *address = dlsym(dlopen(getenv("DOUBLE_REAL_LIBRARY"), RTLD_NOW), "OrtGetApiBase");
    const OrtApiBase *(*get_real_base)(void);
    memcpy(&get_real_base, &address, sizeof address);
    real_base = get_real_base();
    base = (OrtApiBase){get_api, real_base->GetVersionString};
    return &base;
}
