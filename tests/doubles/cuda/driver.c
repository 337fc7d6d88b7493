// Devices and their contexts.
#include <stdio.h>

#include "double.h"

#define DEEPEST_STACK 16

struct CUctx_st {
    bool retained;
};

static struct CUctx_st primaries[DEVICE_COUNT];
static bool started;
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local int depth;

int architecture_of(int device) {
    static const int architectures[DEVICE_COUNT] = {80, 90, 990};
    return architectures[device];
}

int current_device(void) {
    return depth ? (int)(stack[depth - 1] - primaries) : ANY_DEVICE;
}

// A CUdevice is a handle, and need not be the ordinal.
#define FIRST_HANDLE 100

static bool is_device(CUdevice device) {
    return started && device >= FIRST_HANDLE && device < FIRST_HANDLE + DEVICE_COUNT;
}

CUresult cuInit(unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    started = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = 12080;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED"
                                                : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return cuGetErrorName(error, text);
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    REQUIRE(started, CUDA_ERROR_NOT_INITIALIZED);
    *count = DEVICE_COUNT;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    REQUIRE(is_device(FIRST_HANDLE + ordinal), CUDA_ERROR_INVALID_DEVICE);
    *device = FIRST_HANDLE + ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER();
    REQUIRE(is_device(device) && length > 0, CUDA_ERROR_INVALID_VALUE);
    snprintf(name, (size_t)length, "Test double %d", device - FIRST_HANDLE);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture_of(device - FIRST_HANDLE) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture_of(device - FIRST_HANDLE) % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 108; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: *value = 2048; break;
    default: violation("attribute %d is unknown", attribute); return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER();
    REQUIRE(is_device(device), CUDA_ERROR_INVALID_DEVICE);
    *bytes = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

// A context takes memory, so making one counts as a call on its device.
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    REQUIRE(is_device(device) && depth < DEEPEST_STACK, CUDA_ERROR_INVALID_DEVICE);
    stack[depth++] = *context = &primaries[device - FIRST_HANDLE];
    int failure = begin_call(__func__);
    (*context)->retained = true;
    depth--;
    end_call(&failure);
    return failure;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER();
    REQUIRE(context >= primaries && context < primaries + DEVICE_COUNT && context->retained,
            CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(depth < DEEPEST_STACK, CUDA_ERROR_UNKNOWN);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER();
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}
