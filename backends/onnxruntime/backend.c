// The `onnxruntime` backend. Its devices are the library's execution providers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime.h"

#define CPU_PROVIDER "CPUExecutionProvider"

static ferrule_status *add_provider(const fr_ort *ort, const char *provider, ferrule_device_list *list) {
    char suffix[64], description[128];
    const char *end = strstr(provider, "ExecutionProvider");
    snprintf(suffix, sizeof suffix, "%.*s", (int)(end ? (size_t)(end - provider) : strlen(provider)), provider);
    snprintf(description, sizeof description, "%s, ONNX Runtime %s", provider, ort->version);
    return ferrule_device_list_add(list, suffix, description);
}

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    const fr_ort *ort;
    FERRULE_TRY(fr_ort_load(device, &ort));
    FERRULE_TRY(ferrule_device_list_set_version(list, ort->version));
    FERRULE_TRY(add_provider(ort, CPU_PROVIDER, list));
    char **providers;
    int count;
    FERRULE_TRY(FR_ORT(ort, GetAvailableProviders(&providers, &count)));
    ferrule_status *status = NULL;
    for (int i = 0; !status && i < count; i++) {
        if (strcmp(providers[i], CPU_PROVIDER) != 0) status = add_provider(ort, providers[i], list);
    }
    ferrule_status_free(FR_ORT(ort, ReleaseAvailableProviders(providers, count)));
    return status;
}

static ferrule_status *open_device(const ferrule_device *device, void **handle) {
    const fr_ort *ort;
    FERRULE_TRY(fr_ort_load(device, &ort));
    // A wrong setting, or a provider that cannot start, is an error now rather than a fallback later.
    OrtSessionOptions *options;
    FERRULE_TRY(fr_ort_options_create(ort, device, FR_ORT_ENGINE, NULL, &options));
    ort->api->ReleaseSessionOptions(options);
    int opset;
    FERRULE_TRY(fr_ort_find_opset(ort, device, &opset));

    fr_ort_device *state = *handle = calloc(1, sizeof *state);
    NEED(state);
    state->ort = ort;
    state->opset = opset;
    return NULL;
}

static void close_device(void *handle) {
    fr_ort_device *state = handle;
    fr_ort_verdicts_free(state->verdicts);
    free(state);
}

const ferrule_backend fr_onnxruntime_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "onnxruntime",
    .flags = FERRULE_BACKEND_ANY_SHAPE | FERRULE_BACKEND_RANGES | FERRULE_BACKEND_ALL_VALUES |
             FERRULE_BACKEND_FLUSHES_SUBNORMALS,
    .converters = fr_ort_converters,
    .list_devices = list_devices,
    .open = open_device,
    .close = close_device,
    .compile = fr_ort_compile,
    .run = fr_ort_run,
    .release = fr_ort_release,
};
