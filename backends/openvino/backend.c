// The `openvino` backend: its devices and their settings.
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "openvino/openvino.h"
#include "vendor/library.h"
#include "vendor/opset.h"

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    const fr_openvino *ov;
    FR_TRY(fr_openvino_load(device, &ov));
    for (size_t i = 0; i < ov->device_count; i++) {
        FR_TRY(ferrule_device_list_add(list, ov->devices[i].name, ov->devices[i].description));
    }
    return ferrule_device_list_set_version(list, ov->version);
}

static fr_status set(const fr_openvino_device *state, const ferrule_device *device, const char *name,
                     const char *value) {
    fr_status status = FR_OPENVINO(state->ov, core_set_property(state->core, device->suffix, name, value, NULL));
    return fr_context(status, "setting %s to '%s'", name, value);
}

static bool is_kind(const ferrule_device *device, const char *kind) {
    return !strncmp(device->suffix, kind, strlen(kind));
}

// Left to itself, OpenVINO picks the narrowest type that the device has.
static fr_status set_precision(const fr_openvino_device *state, const ferrule_device *device) {
    const char *precision = ferrule_device_precision(device);
    bool full = strcmp(precision, "f16") != 0 && (strcmp(precision, "bf16") != 0 || !is_kind(device, "CPU"));
    if (is_kind(device, "NPU")) {
        return full ? fr_error(FERRULE_UNSUPPORTED, "an NPU computes in float16, which needs precision=f16") : NULL;
    }
    if (full) FR_TRY(set(state, device, "EXECUTION_MODE_HINT", "ACCURACY"));
    return set(state, device, "INFERENCE_PRECISION_HINT", full ? "f32" : precision);
}

static fr_status configure(const fr_openvino_device *state, const ferrule_device *device) {
    char threads[16];
    snprintf(threads, sizeof threads, "%d", ferrule_device_threads(device));
    FR_TRY(set(state, device, is_kind(device, "CPU") ? "INFERENCE_NUM_THREADS" : "COMPILATION_NUM_THREADS", threads));
    // Pinned threads could not move away from ours, or from another segment's.
    if (is_kind(device, "CPU")) FR_TRY(set(state, device, "ENABLE_CPU_PINNING", "NO"));
    FR_TRY(set_precision(state, device));
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (strcmp(name, FR_LIBRARY_SETTING) != 0) FR_TRY(set(state, device, name, value));
    }
    return NULL;
}

static void close_device(void *handle) {
    fr_openvino_device *state = handle;
    if (state->core && fr_claim_holds(state->process)) state->ov->core_free(state->core);
    fr_free(state);
}

// A question makes the core load it. The CPU's gives this thread a stack for signals, and unmaps that with the core. If
// cores were then freed in another order or on another thread, the next signal would kill the process.
static fr_status load_plugin(const fr_openvino_device *state, const ferrule_device *device) {
    stack_t before, none = {.ss_flags = SS_DISABLE};
    sigaltstack(NULL, &before);
    char *full_name;
    fr_status status =
        FR_OPENVINO(state->ov, core_get_property(state->core, device->suffix, "FULL_DEVICE_NAME", &full_name));
    if (!status) state->ov->free(full_name);
    if (sigaltstack(&before, NULL) != 0) sigaltstack(&none, NULL); // it may be too small, now that AMX is in use
    return status;
}

static fr_status start_core(fr_openvino_device *state, const ferrule_device *device) {
    FR_TRY(fr_openvino_load(device, &state->ov));
    state->process = fr_claim_now();
    FR_TRY(FR_OPENVINO(state->ov, core_create(&state->core)));
    FR_TRY(load_plugin(state, device)); // a core checks no setting before that
    return configure(state, device);
}

static ferrule_status *open_device(const ferrule_device *device, void **handle) {
    fr_openvino_device *state = fr_alloc(1, sizeof *state);
    FR_NEED(state);
    fr_status status = start_core(state, device);
    if (status) {
        close_device(state);
        return status;
    }
    *handle = state;
    return NULL;
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device;
    static const fr_vendor vendor = {.needs_ranks = true,
                                     .build = fr_openvino_build_create,
                                     .run = fr_openvino_build_run,
                                     .release = fr_openvino_build_free};
    return fr_vendor_compile(&vendor, job, engine);
}

static ferrule_status *save(void *engine, ferrule_value **blob) {
    fr_openvino_build *build = fr_vendor_first_build(engine);
    *blob = NULL;
    return build ? fr_openvino_build_export(build, blob) : NULL;
}

const ferrule_backend fr_openvino_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "openvino",
    .flags = FERRULE_BACKEND_ANY_SHAPE,
    .converters = fr_openvino_converters,
    .list_devices = list_devices,
    .open = open_device,
    .close = close_device,
    .prepare = fr_vendor_prepare,
    .compile = compile,
    .run = fr_vendor_run,
    .release = fr_vendor_release,
    .save = save,
};
