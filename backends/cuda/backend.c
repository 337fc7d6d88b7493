// The `cuda` backend: the GPU backends' shared entries, over NVIDIA's driver and libraries.
#include "gpu/backend.h"

#include <stdlib.h>

#include "cuda/context.h"
#include "cuda/settings.h"

// ---- Routines ----

static void free_routine(void *opened, gpu_routine *handle) {
    cuda_routine *routine = (cuda_routine *)handle;
    if (routine) routine->free((cuda_context *)opened, routine);
}

// One of `gemm` and `convolution` is NULL.
static fr_status plan(cuda_context *context, const gpu_gemm *gemm, const gpu_convolution *convolution,
                      gpu_routine **planned, size_t *workspace_bytes) {
    cuda_routine *routine = NULL;
    bool usable = false;
    *planned = NULL;
    FR_TRY(fr_cuda_enter(context));
    pthread_mutex_lock(&context->planning);
    fr_status status = gemm ? fr_cuda_plan_gemm(context, gemm, &routine, workspace_bytes, &usable)
                            : fr_cuda_plan_convolution(context, convolution, &routine, workspace_bytes, &usable);
    pthread_mutex_unlock(&context->planning);
    if (usable && !status) {
        *planned = (gpu_routine *)routine;
    } else {
        free_routine(context, (gpu_routine *)routine);
        *workspace_bytes = 0;
    }
    return fr_cuda_leave(context, status);
}

static fr_status plan_gemm(void *context, const gpu_gemm *gemm, gpu_routine **routine, size_t *workspace_bytes) {
    return plan((cuda_context *)context, gemm, NULL, routine, workspace_bytes);
}

static fr_status plan_convolution(void *context, const gpu_convolution *convolution, gpu_routine **routine,
                                  size_t *workspace_bytes) {
    return plan((cuda_context *)context, NULL, convolution, routine, workspace_bytes);
}

static fr_status call(ferrule_stream *handle, const gpu_routine *planned,
                      const ferrule_address operands[GPU_OPERAND_COUNT]) {
    cuda_stream *stream = (cuda_stream *)handle;
    cuda_routine *routine = (cuda_routine *)planned;
    FR_TRY(fr_cuda_enter(stream->context));
    return fr_cuda_leave(stream->context, routine->call(stream, routine, operands));
}

static const gpu_driver driver = {
    .base = &fr_cuda_base_driver,
    .open = fr_cuda_open,
    .compile = fr_cuda_compile,
    .binary = fr_cuda_binary,
    .load = fr_cuda_load_kernel,
    .free_kernel = fr_cuda_free_kernel,
    .launch = fr_cuda_launch,
    .plan_gemm = plan_gemm,
    .plan_convolution = plan_convolution,
    .free_routine = free_routine,
    .call = call,
    .begin_capture = fr_cuda_begin_capture,
    .end_capture = fr_cuda_end_capture,
    .launch_graph = fr_cuda_launch_graph,
    .free_graph = fr_cuda_free_graph,
};

// ---- The backend ----

// It makes no context, so it takes none of the device's memory.
static fr_status list_device(const cuda_api *api, int ordinal, ferrule_device_list *list) {
    CUdevice device = 0;
    char name[128] = "", suffix[16], description[192];
    size_t bytes = 0;
    int architecture = 0;
    FR_TRY(CUDA_CALL(api, cuDeviceGet, &device, ordinal));
    FR_TRY(CUDA_CALL(api, cuDeviceGetName, name, (int)sizeof name - 1, device));
    FR_TRY(CUDA_CALL(api, cuDeviceTotalMem, &bytes, device));
    FR_TRY(fr_cuda_architecture(api, device, &architecture));
    snprintf(suffix, sizeof suffix, "%d", ordinal);
    snprintf(description, sizeof description, "%s, sm_%d, %zu MiB", name, architecture, bytes >> 20);
    return ferrule_device_list_add(list, suffix, description);
}

static fr_status list_all(const cuda_api *api, ferrule_device_list *list) {
    int count = 0;
    FR_TRY(CUDA_CALL(api, cuInit, 0));
    FR_TRY(CUDA_CALL(api, cuDeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count; ordinal++) FR_TRY(list_device(api, ordinal, list));
    return NULL;
}

// Once cuInit has been called, no child of a later fork can use CUDA. Without it the devices cannot be counted, so the
// first is presumed, unless the environment hides them all.
static fr_status presume_first(ferrule_device_list *list) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (!*visible || *visible == '-'))
        return fr_error(FERRULE_UNAVAILABLE, "CUDA_VISIBLE_DEVICES hides every device");
    return ferrule_device_list_add(list, "0", "presumed, since the driver was not started");
}

static fr_status list_devices(const ferrule_device *device, ferrule_device_list *list) {
    cuda_settings settings;
    cuda_api api = {0};
    FR_TRY(fr_cuda_read_settings(device, &settings));
    FR_TRY(fr_cuda_load(settings.folders, &api));
    FR_TRY(settings.start_driver ? list_all(&api, list) : presume_first(list));
    char version[32];
    snprintf(version, sizeof version, "%d.%d", api.major, api.minor);
    return ferrule_device_list_set_version(list, version);
}

static fr_status open_device(const ferrule_device *device, void **state) {
    return fr_gpu_open(&driver, device, state);
}

const ferrule_backend fr_cuda_backend = {
    GPU_BACKEND_ENTRIES,
    .name = "cuda",
    .list_devices = list_devices,
    .open = open_device,
};
