// A device, opened, and its memory.
#include "cuda/context.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "cuda/settings.h"

static _Thread_local CUstreamCaptureMode callers_mode;

static CUresult enter(const cuda_context *context, CUstreamCaptureMode mode) {
    CUresult result = context->api.cuCtxPushCurrent(context->primary);
    if (result != CUDA_SUCCESS) return result;
    callers_mode = mode;
    context->api.cuThreadExchangeStreamCaptureMode(&callers_mode);
    return CUDA_SUCCESS;
}

fr_status fr_cuda_enter(const cuda_context *context) {
    return fr_cuda_check(&context->api, "cuCtxPushCurrent", enter(context, CU_STREAM_CAPTURE_MODE_RELAXED));
}

bool fr_cuda_try_enter(const cuda_context *context) {
    return enter(context, CU_STREAM_CAPTURE_MODE_RELAXED) == CUDA_SUCCESS;
}

fr_status fr_cuda_leave(const cuda_context *context, fr_status status) {
    CUcontext popped;
    context->api.cuThreadExchangeStreamCaptureMode(&callers_mode);
    context->api.cuCtxPopCurrent(&popped);
    return status;
}

fr_status fr_cuda_architecture(const cuda_api *api, CUdevice device, int *architecture) {
    int major = 0, minor = 0;
    FR_TRY(CUDA_CALL(api, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    FR_TRY(CUDA_CALL(api, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    *architecture = 10 * major + minor;
    return NULL;
}

fr_status fr_cuda_do_without(cuda_library_state *state, const char *work, fr_status cause) {
    if (ferrule_status_code(cause) == FERRULE_OUT_OF_MEMORY) return cause;
    fr_log(FERRULE_LOG_WARNING, "cuda does %s in its own kernels, which are slower: %s", work,
           ferrule_status_message(cause));
    ferrule_status_free(cause);
    *state = CUDA_MISSING;
    return NULL;
}

// ---- Opening ----

// Tensor cores came with compute capability 7.0, and their tf32 and bf16 with 8.0. Nothing here multiplies in 8 bits,
// so int8 takes a 16-bit type, with float32's range if there is one.
static cuda_precision precision_on(int architecture, const char *wanted) {
    if (!strcmp(wanted, "int8")) wanted = architecture >= 80 ? "bf16" : "f16";
    if (!strcmp(wanted, "f16") && architecture >= 70) return CUDA_F16;
    if (!strcmp(wanted, "bf16") && architecture >= 80) return CUDA_BF16;
    return !strcmp(wanted, "tf32") && architecture >= 80 ? CUDA_TF32 : CUDA_EXACT_F32;
}

static fr_status open_context(const ferrule_device *device, cuda_context *context, gpu_traits *traits) {
    cuda_settings settings;
    FR_TRY(fr_cuda_read_settings(device, &settings));
    if (settings.folders) FR_NEED(context->folders = fr_strdup(settings.folders));
    const cuda_api *api = &context->api;
    FR_TRY(fr_cuda_load(settings.folders, &context->api));
    FR_TRY(CUDA_CALL(api, cuInit, 0));
    context->ordinal = (int)strtol(ferrule_device_suffix(device), NULL, 10);
    FR_TRY(CUDA_CALL(api, cuDeviceGet, &context->device, context->ordinal));
    FR_TRY(fr_cuda_architecture(api, context->device, &context->architecture));
    context->precision = precision_on(context->architecture, ferrule_device_precision(device));
    context->flushes_subnormals = ferrule_device_flushes_subnormals(device);

    int processors = 0, threads = 0;
    size_t bytes = 0;
    FR_TRY(
        CUDA_CALL(api, cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, context->device));
    FR_TRY(CUDA_CALL(api, cuDeviceGetAttribute, &threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
                     context->device));
    FR_TRY(CUDA_CALL(api, cuDeviceTotalMem, &bytes, context->device));
    // As with the CUDA runtime, it is kept for the life of the process, since making it again takes a good part of a
    // second.
    CUcontext primary = NULL;
    FR_TRY(CUDA_CALL(api, cuDevicePrimaryCtxRetain, &primary, context->device));
    context->primary = primary;
    *traits = (gpu_traits){.group_size = CUDA_GROUP_SIZE,
                           .threads = (int64_t)processors * threads,
                           .max_bytes = bytes,
                           .domain = primary,
                           .captures_graphs = settings.graphs};
    return NULL;
}

fr_status fr_cuda_open(const ferrule_device *device, void **opened, gpu_traits *traits) {
    cuda_context *context = fr_alloc(1, sizeof *context);
    FR_NEED(context);
    pthread_mutex_init(&context->planning, NULL);
    fr_status status = open_context(device, context, traits);
    if (status) fr_cuda_close(context);
    *opened = status ? NULL : context;
    return status;
}

void fr_cuda_close(void *opened) {
    cuda_context *context = opened;
    if (context->primary && fr_cuda_try_enter(context)) {
        if (context->dnn_handle) context->dnn.cudnnDestroy(context->dnn_handle);
        if (context->blas_handle) context->blas.cublasLtDestroy(context->blas_handle);
        fr_cuda_leave(context, NULL);
    }
    pthread_mutex_destroy(&context->planning);
    fr_free(context->folders);
    fr_free(context);
}

// ---- Memory ----

static fr_status allocate(const cuda_context *context, size_t bytes, void **memory) {
    CUdeviceptr pointer = 0;
    CUresult result = context->api.cuMemAlloc(&pointer, bytes);
    memcpy(memory, &pointer, sizeof *memory);
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return fr_cuda_check(&context->api, "cuMemAlloc", result);
    size_t free_bytes = 0, total_bytes = 0;
    context->api.cuMemGetInfo(&free_bytes, &total_bytes);
    return fr_error(FERRULE_OUT_OF_MEMORY, "cuda:%d is out of memory: %zu bytes are needed, and %zu of %zu are free",
                    context->ordinal, bytes, free_bytes, total_bytes);
}

fr_status fr_cuda_allocate(void *opened, size_t bytes, void **memory) {
    const cuda_context *context = opened;
    FR_TRY(fr_cuda_enter(context));
    return fr_cuda_leave(context, allocate(context, bytes, memory));
}

void fr_cuda_free(void *opened, void *memory) {
    const cuda_context *context = opened;
    if (!memory || !fr_cuda_try_enter(context)) return;
    context->api.cuMemFree((uintptr_t)memory);
    fr_cuda_leave(context, NULL);
}

static fr_status check_memory(const cuda_context *context, CUdeviceptr pointer, size_t bytes) {
    // Both ends are asked about, since a caching allocator may have mapped them in separate pieces.
    const CUdeviceptr ends[] = {pointer, pointer + bytes - 1};
    for (size_t i = 0; i < FR_COUNT_OF(ends); i++) {
        int ordinal = -1;
        CUresult result = context->api.cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ends[i]);
        if (result != CUDA_ERROR_INVALID_VALUE) FR_TRY(fr_cuda_check(&context->api, "cuPointerGetAttribute", result));
        if (result || ordinal != context->ordinal) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "the %zu bytes at %#llx are not memory of cuda:%d", bytes,
                            pointer, context->ordinal);
        }
    }
    return NULL;
}

fr_status fr_cuda_check_memory(void *opened, void *memory, size_t bytes) {
    const cuda_context *context = opened;
    FR_TRY(fr_cuda_enter(context));
    return fr_cuda_leave(context, check_memory(context, (uintptr_t)memory, bytes));
}

// This fails if the calling thread is capturing. Its graph would not hold our work on the tensor, and would replay
// wrongly.
fr_status fr_cuda_synchronize_user(void *opened) {
    const cuda_context *context = opened;
    FR_TRY(fr_cuda_check(&context->api, "cuCtxPushCurrent", enter(context, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)));
    return fr_cuda_leave(context, CUDA_CALL(&context->api, cuStreamSynchronize, CU_STREAM_LEGACY));
}
