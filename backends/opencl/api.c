// Loading OpenCL, and finding its devices.
#include <stdio.h>
#include <string.h>

#include "opencl/opencl.h"
#include "vendor/library.h"

#define MAX_PLATFORMS 16
#define NO_PLATFORM (-1001) // CL_PLATFORM_NOT_FOUND_KHR

fr_status fr_opencl_status(cl_int code, const char *function) {
    switch (code) {
    case CL_SUCCESS: return NULL;
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_INVALID_BUFFER_SIZE: return fr_error(FERRULE_OUT_OF_MEMORY, "%s: the device is out of memory", function);
    case CL_OUT_OF_HOST_MEMORY: return fr_error(FERRULE_OUT_OF_MEMORY, "%s: the driver is out of memory", function);
    case CL_OUT_OF_RESOURCES: return fr_error(FERRULE_BACKEND_ERROR, "%s: the device is out of resources", function);
    case CL_DEVICE_NOT_AVAILABLE: return fr_error(FERRULE_UNAVAILABLE, "%s: the device is not available", function);
    default: return fr_error(FERRULE_BACKEND_ERROR, "%s failed with OpenCL error %d", function, code);
    }
}

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

void fr_opencl_begin_turn(const opencl_context *context) {
    if (context->device->takes_turns) pthread_mutex_lock(&turn);
}

void fr_opencl_end_turn(const opencl_context *context, cl_command_queue queue) {
    if (!context->device->takes_turns) return;
    if (queue) context->cl->clFinish(queue);
    pthread_mutex_unlock(&turn);
}

static void read_text(const opencl_api *cl, cl_device_id id, cl_device_info name, char *text, size_t size) {
    char whole[1024] = "";
    cl->clGetDeviceInfo(id, name, sizeof whole - 1, whole, NULL);
    snprintf(text, size, "%.*s", (int)size - 1, whole);
}

// Passes over a device that is older than OpenCL 1.2, or that need not have a compiler and 64-bit integers.
static void add_device(opencl_api *cl, cl_platform_id platform, cl_device_id id, bool gpus) {
    opencl_device device = {.id = id, .platform = platform};
    char version[32], profile[32];
    cl->clGetDeviceInfo(id, CL_DEVICE_TYPE, sizeof device.type, &device.type, NULL);
    cl->clGetDeviceInfo(id, CL_DEVICE_GLOBAL_MEM_SIZE, sizeof device.memory_bytes, &device.memory_bytes, NULL);
    read_text(cl, id, CL_DEVICE_NAME, device.name, sizeof device.name);
    read_text(cl, id, CL_DRIVER_VERSION, device.driver_version, sizeof device.driver_version);
    read_text(cl, id, CL_DEVICE_VERSION, version, sizeof version);
    read_text(cl, id, CL_DEVICE_PROFILE, profile, sizeof profile);
    bool is_usable = strcmp(version, "OpenCL 1.2") >= 0 && !strcmp(profile, "FULL_PROFILE");
    if (!is_usable || !(device.type & CL_DEVICE_TYPE_GPU) == gpus || cl->device_count == OPENCL_MAX_DEVICES) return;
    device.takes_turns = (device.type & CL_DEVICE_TYPE_CPU) && strcasestr(version, "pocl");
    memcpy(&cl->devices[cl->device_count], &device, sizeof device);
    pthread_mutex_init(&cl->devices[cl->device_count++].mutex, NULL);
}

static fr_status start(void *handle, void *api) {
    opencl_api *cl = api;
#define OPENCL_FIND(name) FR_TRY(fr_vendor_symbol(handle, #name, &cl->name));
    OPENCL_FUNCTIONS(OPENCL_FIND)
#undef OPENCL_FIND
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint platform_count = 0;
    cl_int code = cl->clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count);
    if (code == NO_PLATFORM || (!code && !platform_count))
        return fr_error(FERRULE_UNAVAILABLE, "no OpenCL driver is installed; install your GPU's, or pocl-opencl-icd");
    FR_TRY(fr_opencl_status(code, "clGetPlatformIDs"));
    FR_NEED(cl->devices = fr_alloc(OPENCL_MAX_DEVICES, sizeof *cl->devices));
    for (int gpus = 1; gpus >= 0; gpus--) {
        for (cl_uint i = 0; i < platform_count && i < MAX_PLATFORMS; i++) {
            cl_device_id ids[OPENCL_MAX_DEVICES];
            cl_uint count = 0;
            if (cl->clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, OPENCL_MAX_DEVICES, ids, &count)) continue;
            for (cl_uint j = 0; j < count && j < OPENCL_MAX_DEVICES; j++) add_device(cl, platforms[i], ids[j], gpus);
        }
    }
    cl->process = fr_claim_now();
    return NULL;
}

fr_status fr_opencl_load(const ferrule_device *device, const opencl_api **api) {
    static const fr_vendor_library library = {
        .file = "libOpenCL.so",
        .soname = "libOpenCL.so.1",
        .start = start,
        .api_size = sizeof(opencl_api),
        .advice =
            "install an OpenCL loader (ocl-icd-libopencl1) and your GPU's driver, or set the option opencl.library"};
    const void *loaded;
    FR_TRY(fr_vendor_load(&library, device, &loaded));
    *api = loaded;
    if (fr_claim_holds((*api)->process)) return NULL;
    return fr_error(FERRULE_UNAVAILABLE, "OpenCL was started before a fork, and a child process cannot use it");
}
