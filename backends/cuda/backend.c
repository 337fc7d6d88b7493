// The `cuda` backend: the GPU backends' shared entries, over NVIDIA's driver and libraries.
#include "gpu/backend.h"

#include <stdlib.h>

#include "cuda/context.h"
#include "cuda/settings.h"

// ---- Routines ----

static void free_routine(gpu_context *opened, gpu_routine *handle) {
    cuda_routine *routine = (cuda_routine *)handle;
    if (routine) routine->free((cuda_context *)opened, routine);
}

// One of `product` and `convolution` is NULL.
static fr_status plan(cuda_context *context, const gpu_product *product, const gpu_convolution *convolution,
                      gpu_routine **planned, size_t *workspace_bytes) {
    cuda_routine *routine = NULL;
    bool usable = false;
    *planned = NULL;
    FR_TRY(fr_cuda_enter(context));
    pthread_mutex_lock(&context->planning);
    fr_status status = product ? fr_cuda_plan_product(context, product, &routine, workspace_bytes, &usable)
                               : fr_cuda_plan_convolution(context, convolution, &routine, workspace_bytes, &usable);
    pthread_mutex_unlock(&context->planning);
    if (usable && !status) {
        *planned = (gpu_routine *)routine;
    } else {
        free_routine((gpu_context *)context, (gpu_routine *)routine);
        *workspace_bytes = 0;
    }
    return fr_cuda_leave(context, status);
}

static fr_status plan_product(gpu_context *context, const gpu_product *product, gpu_routine **routine,
                              size_t *workspace_bytes) {
    return plan((cuda_context *)context, product, NULL, routine, workspace_bytes);
}

static fr_status plan_convolution(gpu_context *context, const gpu_convolution *convolution, gpu_routine **routine,
                                  size_t *workspace_bytes) {
    return plan((cuda_context *)context, NULL, convolution, routine, workspace_bytes);
}

static fr_status call(gpu_queue *handle, const gpu_routine *planned, const gpu_address operands[GPU_OPERAND_COUNT]) {
    cuda_queue *queue = (cuda_queue *)handle;
    cuda_routine *routine = (cuda_routine *)planned;
    FR_TRY(fr_cuda_enter(queue->context));
    return fr_cuda_leave(queue->context, routine->call(queue, routine, operands));
}

static const gpu_driver driver = {
    .open = fr_cuda_open,
    .close = fr_cuda_close,
    .allocate = fr_cuda_allocate,
    .free = fr_cuda_free,
    .check_memory = fr_cuda_check_memory,
    .wait_for_user = fr_cuda_wait_for_user,
    .create_queue = fr_cuda_create_queue,
    .destroy_queue = fr_cuda_destroy_queue,
    .upload = fr_cuda_upload,
    .download = fr_cuda_download,
    .copy = fr_cuda_copy,
    .finish = fr_cuda_finish,
    .compile = fr_cuda_compile,
    .binary = fr_cuda_binary,
    .load = fr_cuda_load_kernel,
    .free_kernel = fr_cuda_free_kernel,
    .launch = fr_cuda_launch,
    .plan_product = plan_product,
    .plan_convolution = plan_convolution,
    .free_routine = free_routine,
    .call = call,
    .begin_recording = fr_cuda_begin_recording,
    .end_recording = fr_cuda_end_recording,
    .replay = fr_cuda_replay,
    .free_recording = fr_cuda_free_recording,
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
