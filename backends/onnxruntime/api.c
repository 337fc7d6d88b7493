// Loading ONNX Runtime, and turning its errors and log lines into ours.
#include <stdlib.h>
#include <string.h>

#include "../vendor/library.h"
#include "imports.h"
#include "onnxruntime.h"

// The newest entries that we call are from 1.18.
#define API_VERSION 18
#define NO_TELEMETRY "ORT_DISABLE_TELEMETRY"

ferrule_status *fr_ort_status(const fr_ort *ort, OrtStatus *status) {
    if (!status) return NULL;
    const char *message = ort->api->GetErrorMessage(status);
    size_t length = strlen(message);
    while (length && (message[length - 1] == '\n' || message[length - 1] == ' ')) length--;
    ferrule_status *error = ferrule_status_format(FERRULE_BACKEND_ERROR, "ONNX Runtime: %.*s", (int)length, message);
    ort->api->ReleaseStatus(status);
    return error;
}

// Everything is logged at the debug level: errors also come back as statuses, and warnings are about a model that
// Ferrule wrote, which the user cannot change.
static void forward_log(void *context, OrtLoggingLevel level, const char *category, const char *id, const char *place,
                        const char *message) {
    (void)context, (void)level, (void)category, (void)id, (void)place;
    ferrule_log(FERRULE_LOG_DEBUG, "onnxruntime: %s", message);
}

static ferrule_status *create_environment(void *handle, fr_ort *ort) {
    const OrtApiBase *(*get_base)(void);
    FERRULE_TRY(fr_vendor_symbol(handle, "OrtGetApiBase", &get_base));

    // Asking for a version of the API that it lacks would make it print.
    ort->version = get_base()->GetVersionString();
    bool too_old = !strncmp(ort->version, "1.", 2) && strtol(ort->version + 2, NULL, 10) < API_VERSION;
    ort->api = too_old ? NULL : get_base()->GetApi(API_VERSION);
    if (!ort->api) {
        return ferrule_status_format(FERRULE_UNAVAILABLE, "ONNX Runtime %s is too old: 1.%d or later is needed",
                                     ort->version, API_VERSION);
    }
    FERRULE_TRY(FR_ORT(ort, GetAllocatorWithDefaultOptions(&ort->allocator)));
    FERRULE_TRY(FR_ORT(ort, AllocatorGetInfo(ort->allocator, &ort->host_memory)));
    FERRULE_TRY(
        FR_ORT(ort, CreateEnvWithCustomLogger(forward_log, NULL, ORT_LOGGING_LEVEL_WARNING, "ferrule", &ort->env)));
    return FR_ORT(ort, DisableTelemetryEvents(ort->env));
}

static char *getenv_without_telemetry(const char *name) {
    static char on[] = "1";
    return strcmp(name, NO_TELEMETRY) != 0 ? getenv(name) : on;
}

// DisableTelemetryEvents comes too late for the event that ONNX Runtime uploads as it starts, and for the device
// identifier that it stores. Only a variable stops those, and setenv is unsafe in a host that has threads. So while it
// starts, this one library is given a getenv in which the variable is set.
static ferrule_status *start(void *handle, void *api) {
    if (getenv(NO_TELEMETRY)) return create_environment(handle, api);
    fr_any_function reader = (fr_any_function)getenv_without_telemetry;
    FERRULE_TRY(
        ferrule_status_context(fr_ort_swap_import(handle, "getenv", &reader), "set " NO_TELEMETRY "=1 to use it"));
    ferrule_status *status = create_environment(handle, api);
    ferrule_status_free(fr_ort_swap_import(handle, "getenv", &reader));
    return status;
}

ferrule_status *fr_ort_load(const ferrule_device *device, const fr_ort **ort) {
    static const fr_vendor_library library = {
        .file = "libonnxruntime.so",
        .soname = "libonnxruntime.so.1",
        .wheel_folder = "onnxruntime/capi",
        .start = start,
        .api_size = sizeof **ort,
        .advice =
            "run `pip install onnxruntime` in the active virtual environment, or set the option onnxruntime.library"};
    const void *api = NULL;
    FERRULE_TRY(fr_vendor_load(&library, device, &api));
    *ort = api;
    return NULL;
}
