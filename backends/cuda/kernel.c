// Kernels: compiled by NVRTC, loaded as modules, and launched.
#include <string.h>

#include "base/numbers.h"
#include "cuda/context.h"

#define MOST_ARCHITECTURES 128
#define MOST_LOG_SHOWN 2000

typedef struct cuda_kernel {
    CUmodule module;
    CUfunction function;
    size_t size;
    _Alignas(16) char image[]; // a cubin or PTX, and then a NUL
} cuda_kernel;

// ---- Loading ----

static fr_status load_module(const cuda_api *api, cuda_kernel *kernel) {
    FR_TRY(CUDA_CALL(api, cuModuleLoadData, &kernel->module, kernel->image));
    fr_status status = CUDA_CALL(api, cuModuleGetFunction, &kernel->function, kernel->module, GPU_KERNEL_NAME);
    if (status) api->cuModuleUnload(kernel->module);
    return status;
}

static cuda_kernel *allocate_kernel(size_t size) {
    cuda_kernel *kernel = fr_alloc(1, sizeof *kernel + size + 1);
    if (kernel) kernel->size = size;
    return kernel;
}

// Takes the kernel over. `status` is how the filling of its image went.
static fr_status finish_kernel(const cuda_context *context, cuda_kernel *kernel, fr_status status,
                               gpu_kernel **result) {
    if (!status) status = fr_cuda_enter(context);
    if (!status) status = fr_cuda_leave(context, load_module(&context->api, kernel));
    if (status) fr_free(kernel);
    *result = status ? NULL : (gpu_kernel *)kernel;
    return status;
}

fr_status fr_cuda_load_kernel(void *context, const void *bytes, size_t size, gpu_kernel **result) {
    cuda_kernel *kernel = allocate_kernel(size);
    FR_NEED(kernel);
    memcpy(kernel->image, bytes, size);
    return finish_kernel((cuda_context *)context, kernel, NULL, result);
}

fr_status fr_cuda_binary(void *context, const gpu_kernel *handle, void **bytes, size_t *size) {
    (void)context;
    const cuda_kernel *kernel = (const cuda_kernel *)handle;
    FR_NEED(*bytes = fr_alloc(1, kernel->size));
    memcpy(*bytes, kernel->image, *size = kernel->size);
    return NULL;
}

void fr_cuda_free_kernel(void *opened, gpu_kernel *handle) {
    const cuda_context *context = opened;
    cuda_kernel *kernel = (cuda_kernel *)handle;
    if (kernel && fr_cuda_try_enter(context)) {
        context->api.cuModuleUnload(kernel->module);
        fr_cuda_leave(context, NULL);
    }
    fr_free(kernel);
}

// ---- Compiling ----

static fr_status check(const cuda_api *api, nvrtcResult result) {
    if (result == NVRTC_SUCCESS) return NULL;
    return fr_error(result == NVRTC_ERROR_OUT_OF_MEMORY ? FERRULE_OUT_OF_MEMORY : FERRULE_BACKEND_ERROR,
                    "NVRTC failed: %s", api->nvrtcGetErrorString(result));
}

// The device's own, or if NVRTC is older than the device, the newest that it knows.
static fr_status choose_architecture(const cuda_context *context, int *chosen) {
    const cuda_api *api = &context->api;
    int count = 0, known[MOST_ARCHITECTURES];
    FR_TRY(check(api, api->nvrtcGetNumSupportedArchs(&count)));
    if (count > MOST_ARCHITECTURES) return fr_error(FERRULE_INTERNAL_ERROR, "NVRTC has %d architectures", count);
    FR_TRY(check(api, api->nvrtcGetSupportedArchs(known)));
    *chosen = 0;
    for (int i = 0; i < count; i++) {
        if (known[i] <= context->architecture) *chosen = (int)fr_max(*chosen, known[i]);
    }
    if (*chosen) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "NVRTC %d.%d cannot compile for a device as old as sm_%d", api->major,
                    api->minor, context->architecture);
}

static fr_status failure_with_log(const cuda_api *api, nvrtcProgram program, nvrtcResult result) {
    size_t size = 0;
    if (result != NVRTC_ERROR_COMPILATION || api->nvrtcGetProgramLogSize(program, &size)) return check(api, result);
    char *log = fr_alloc(1, size + 1);
    FR_NEED(log);
    api->nvrtcGetProgramLog(program, log);
    fr_status status = fr_error(FERRULE_BACKEND_ERROR, "NVRTC refused a kernel: %.*s", MOST_LOG_SHOWN, log);
    fr_free(log);
    return status;
}

// Machine code where it can be, since a driver reads PTX only from toolkits that are no newer than itself.
static fr_status build(const cuda_context *context, nvrtcProgram program, gpu_kernel **result) {
    const cuda_api *api = &context->api;
    int architecture = 0;
    FR_TRY(choose_architecture(context, &architecture));
    bool native = architecture == context->architecture;
    char target[48];
    snprintf(target, sizeof target, "--gpu-architecture=%s_%d", native ? "sm" : "compute", architecture);
    // The prelude says why the compiler may not choose where to fuse a multiply with an add.
    const char *options[] = {target, "--fmad=false", context->flushes_subnormals ? "--ftz=true" : "--ftz=false"};
    nvrtcResult compiled = api->nvrtcCompileProgram(program, FR_COUNT_OF(options), options);
    if (compiled != NVRTC_SUCCESS) return failure_with_log(api, program, compiled);
    size_t size = 0;
    FR_TRY(check(api, (native ? api->nvrtcGetCUBINSize : api->nvrtcGetPTXSize)(program, &size)));
    cuda_kernel *kernel = allocate_kernel(size);
    FR_NEED(kernel);
    fr_status status = check(api, (native ? api->nvrtcGetCUBIN : api->nvrtcGetPTX)(program, kernel->image));
    return finish_kernel(context, kernel, status, result);
}

fr_status fr_cuda_compile(void *opened, const char *source, gpu_kernel **kernel) {
    const cuda_context *context = opened;
    const cuda_api *api = &context->api;
    nvrtcProgram program = NULL;
    *kernel = NULL;
    FR_TRY(check(api, api->nvrtcCreateProgram(&program, source, GPU_KERNEL_NAME ".cu", 0, NULL, NULL)));
    fr_status status = build(context, program, kernel);
    api->nvrtcDestroyProgram(&program);
    return status;
}

// ---- Launching ----

fr_status fr_cuda_launch(ferrule_stream *handle, const gpu_launch *launch) {
    const cuda_stream *stream = (cuda_stream *)handle;
    const cuda_context *context = stream->context;
    CUdeviceptr pointers[GPU_MAX_BUFFERS];
    void *parameters[GPU_MAX_BUFFERS + 1];
    for (int i = 0; i < launch->buffer_count; i++) {
        pointers[i] = cuda_pointer(launch->buffers[i]);
        parameters[i] = &pointers[i];
    }
    parameters[launch->buffer_count] = (void *)launch->words;
    CUfunction function = ((const cuda_kernel *)launch->kernel)->function;
    FR_TRY(fr_cuda_enter(context));
    return fr_cuda_leave(context, CUDA_CALL(&context->api, cuLaunchKernel, function, launch->groups, 1, 1,
                                            CUDA_GROUP_SIZE, 1, 1, 0, stream->native, parameters, NULL));
}
