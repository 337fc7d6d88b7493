// The `openvino` backend: its devices and their settings.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../vendor/library.h"
#include "openvino.h"

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    const fr_openvino *ov;
    FERRULE_TRY(fr_openvino_load(device, &ov));
    for (size_t i = 0; i < ov->device_count; i++) {
        FERRULE_TRY(ferrule_device_list_add(list, ov->devices[i].name, ov->devices[i].description));
    }
    return ferrule_device_list_set_version(list, ov->version);
}

static ferrule_status *set(const fr_openvino_device *state, const ferrule_device *device, const char *name,
                           const char *value) {
    ferrule_status *status =
        FR_OPENVINO(state->ov, core_set_property(state->core, ferrule_device_suffix(device), name, value, NULL));
    return ferrule_status_context(status, "setting %s to '%s'", name, value);
}

static bool is_kind(const ferrule_device *device, const char *kind) {
    return !strncmp(ferrule_device_suffix(device), kind, strlen(kind));
}

// Left to itself, OpenVINO picks the narrowest type that the device has.
static ferrule_status *set_precision(const fr_openvino_device *state, const ferrule_device *device) {
    const char *precision = ferrule_device_precision(device);
    // It does not quantise a float model, so int8 takes the device's 16-bit type.
    if (!strcmp(precision, "int8")) precision = is_kind(device, "CPU") ? "bf16" : "f16";
    bool full = strcmp(precision, "f16") != 0 && (strcmp(precision, "bf16") != 0 || !is_kind(device, "CPU"));
    if (is_kind(device, "NPU")) {
        return full
                   ? ferrule_status_format(FERRULE_UNSUPPORTED, "an NPU computes in float16, which needs precision=f16")
                   : NULL;
    }
    if (full) FERRULE_TRY(set(state, device, "EXECUTION_MODE_HINT", "ACCURACY"));
    return set(state, device, "INFERENCE_PRECISION_HINT", full ? "f32" : precision);
}

static ferrule_status *configure(const fr_openvino_device *state, const ferrule_device *device) {
    char threads[16];
    snprintf(threads, sizeof threads, "%d", ferrule_device_threads(device));
    FERRULE_TRY(
        set(state, device, is_kind(device, "CPU") ? "INFERENCE_NUM_THREADS" : "COMPILATION_NUM_THREADS", threads));
    // Pinned threads could not move away from ours, or from another segment's.
    if (is_kind(device, "CPU")) FERRULE_TRY(set(state, device, "ENABLE_CPU_PINNING", "NO"));
    FERRULE_TRY(set_precision(state, device));
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (strcmp(name, FR_LIBRARY_SETTING) != 0) FERRULE_TRY(set(state, device, name, value));
    }
    return NULL;
}

static void close_device(void *handle) {
    fr_openvino_device *state = handle;
    if (state->core && state->generation == ferrule_fork_generation()) state->ov->core_free(state->core);
    free(state);
}

// Asking for a property makes the core load the device's plug-in. The CPU plug-in installs an alternate signal stack on
// this thread, and unmaps it with the core. If cores were then freed in another order or on another thread, the next
// signal would kill the process. So the thread gets its old stack back.
static ferrule_status *load_plugin(const fr_openvino_device *state, const ferrule_device *device) {
    stack_t before, none = {.ss_flags = SS_DISABLE};
    sigaltstack(NULL, &before);
    char *full_name;
    ferrule_status *status = FR_OPENVINO(
        state->ov, core_get_property(state->core, ferrule_device_suffix(device), "FULL_DEVICE_NAME", &full_name));
    if (!status) state->ov->free(full_name);
    if (sigaltstack(&before, NULL) != 0) sigaltstack(&none, NULL); // it may be too small, now that AMX is in use
    return status;
}

static ferrule_status *start_core(fr_openvino_device *state, const ferrule_device *device) {
    FERRULE_TRY(fr_openvino_load(device, &state->ov));
    state->generation = ferrule_fork_generation();
    FERRULE_TRY(FR_OPENVINO(state->ov, core_create(&state->core)));
    FERRULE_TRY(load_plugin(state, device)); // a core checks no setting before that
    return configure(state, device);
}

static ferrule_status *open_device(const ferrule_device *device, void **handle) {
    fr_openvino_device *state = calloc(1, sizeof *state);
    NEED(state);
    ferrule_status *status = start_core(state, device);
    if (status) {
        close_device(state);
        return status;
    }
    *handle = state;
    return NULL;
}

const ferrule_backend fr_openvino_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "openvino",
    .flags =
        FERRULE_BACKEND_ANY_SHAPE | FERRULE_BACKEND_RANGES | FERRULE_BACKEND_FIXED_RANKS | FERRULE_BACKEND_CHECK_SHAPES,
    .converters = fr_openvino_converters,
    .list_devices = list_devices,
    .open = open_device,
    .close = close_device,
    .compile = fr_openvino_compile,
    .run = fr_openvino_run,
    .release = fr_openvino_release,
    .save = fr_openvino_save,
};
