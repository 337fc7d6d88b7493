// What the files of the `opencl` backend share.
#ifndef OPENCL_OPENCL_H
#define OPENCL_OPENCL_H

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "base/monitor.h"
#include "gpu/driver.h"

// clang-format off
#define OPENCL_FUNCTIONS(X) \
    X(clGetPlatformIDs) X(clGetDeviceIDs) X(clGetDeviceInfo) X(clCreateContext) \
    X(clCreateCommandQueue) X(clReleaseCommandQueue) X(clFinish) \
    X(clCreateBuffer) X(clGetMemObjectInfo) X(clReleaseMemObject) \
    X(clEnqueueWriteBuffer) X(clEnqueueReadBuffer) X(clEnqueueCopyBuffer) \
    X(clCreateProgramWithSource) X(clCreateProgramWithBinary) X(clBuildProgram) X(clGetProgramBuildInfo) \
    X(clGetProgramInfo) X(clReleaseProgram) \
    X(clCreateKernel) X(clGetKernelWorkGroupInfo) X(clReleaseKernel) X(clSetKernelArg) X(clEnqueueNDRangeKernel)
// clang-format on

#define OPENCL_MAX_DEVICES 32

typedef enum opencl_trial { OPENCL_UNTRIED, OPENCL_WORKS, OPENCL_FAILS } opencl_trial;

// A device, for the whole process. Its context is never released, because CLBlast keeps programs under its address.
typedef struct opencl_device {
    cl_device_id id;
    cl_platform_id platform;
    cl_device_type type;
    cl_ulong memory_bytes;
    char name[128], driver_version[64];
    bool takes_turns; // see fr_opencl_begin_turn
    atomic_size_t used_bytes;

    pthread_mutex_t mutex; // guards the rest
    cl_context context;    // NULL until a session opens it
    opencl_trial clblast;
} opencl_device;

typedef struct opencl_api {
#define OPENCL_POINTER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    OPENCL_FUNCTIONS(OPENCL_POINTER)
#undef OPENCL_POINTER
    fr_claim process;
    opencl_device *devices; // GPUs first
    int device_count;
} opencl_api;

typedef struct opencl_context {
    const opencl_api *cl;
    opencl_device *device;
    size_t group_size;
    char build_options[96];
    void *multiply; // CLBlast's function, or NULL
} opencl_context;

typedef struct opencl_queue {
    const opencl_context *context;
    cl_command_queue handle;
} opencl_queue;

// api.c

fr_status fr_opencl_load(const ferrule_device *device, const opencl_api **api);
// NULL for CL_SUCCESS.
fr_status fr_opencl_status(cl_int code, const char *function);
#define OPENCL_CALL(cl, function, ...) fr_opencl_status((cl)->function(__VA_ARGS__), #function)

// PoCL may crash if one kernel runs on two queues at once, or if its binary is read while it is being specialised for a
// launch. So on its CPU devices these take turns, across the process. A turn ends once `queue`, if given, is idle.
void fr_opencl_begin_turn(const opencl_context *context);
void fr_opencl_end_turn(const opencl_context *context, cl_command_queue queue);

// The driver's entries, which gpu_driver describes: context.c, kernel.c and product.c.

fr_status fr_opencl_open(const ferrule_device *device, gpu_context **opened, gpu_traits *traits);
void fr_opencl_close(gpu_context *context);
fr_status fr_opencl_allocate(gpu_context *opened, size_t bytes, void **memory);
void fr_opencl_free(gpu_context *opened, void *memory);
fr_status fr_opencl_create_queue(gpu_context *opened, gpu_queue **created);
void fr_opencl_destroy_queue(gpu_queue *handle);
fr_status fr_opencl_upload(gpu_queue *handle, gpu_address target, const void *source, size_t bytes);
fr_status fr_opencl_download(gpu_queue *handle, void *target, gpu_address source, size_t bytes);
fr_status fr_opencl_copy(gpu_queue *handle, gpu_address target, gpu_address source, size_t bytes);
fr_status fr_opencl_finish(gpu_queue *handle);

fr_status fr_opencl_compile(gpu_context *opened, const char *source, gpu_kernel **kernel);
fr_status fr_opencl_binary(gpu_context *opened, const gpu_kernel *kernel, void **bytes, size_t *size);
fr_status fr_opencl_load_kernel(gpu_context *opened, const void *bytes, size_t size, gpu_kernel **kernel);
void fr_opencl_free_kernel(gpu_context *opened, gpu_kernel *handle);
fr_status fr_opencl_launch(gpu_queue *handle, const gpu_launch *launch);

// `setting` is a path, "off", or NULL for the system's copy if there is one.
fr_status fr_opencl_find_clblast(opencl_context *context, const char *setting);
fr_status fr_opencl_plan_product(gpu_context *context, const gpu_product *product, gpu_routine **routine,
                                 size_t *workspace_bytes);
fr_status fr_opencl_call(gpu_queue *handle, const gpu_routine *routine, const gpu_address operands[GPU_OPERAND_COUNT]);

#endif
