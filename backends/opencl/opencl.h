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
    X(clRetainCommandQueue) X(clGetCommandQueueInfo) X(clFlush) \
    X(clEnqueueMarkerWithWaitList) X(clEnqueueBarrierWithWaitList) X(clWaitForEvents) X(clGetEventInfo) X(clReleaseEvent) \
    X(clCreateBuffer) X(clGetMemObjectInfo) X(clReleaseMemObject) \
    X(clEnqueueWriteBuffer) X(clEnqueueReadBuffer) X(clEnqueueCopyBuffer) \
    X(clCreateProgramWithSource) X(clCreateProgramWithBinary) X(clBuildProgram) X(clGetProgramBuildInfo) \
    X(clGetProgramInfo) X(clReleaseProgram) \
    X(clCreateKernel) X(clGetKernelWorkGroupInfo) X(clReleaseKernel) X(clSetKernelArg) X(clEnqueueNDRangeKernel)
// clang-format on

#define OPENCL_MAX_DEVICES 32

typedef enum opencl_probe { OPENCL_UNTRIED, OPENCL_WORKS, OPENCL_FAILS } opencl_probe;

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
    opencl_probe clblast;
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

typedef struct opencl_stream {
    const opencl_context *context;
    cl_command_queue queue;
} opencl_stream;

// api.c

fr_status fr_opencl_load(const ferrule_device *device, const opencl_api **api);
// NULL for CL_SUCCESS.
fr_status fr_opencl_status(cl_int code, const char *function);
#define OPENCL_CALL(cl, function, ...) fr_opencl_status((cl)->function(__VA_ARGS__), #function)

// PoCL may crash if one kernel runs on two queues at once, or if its binary is read while it is being specialised for a
// launch. So on its CPU devices these take turns, across the process. A turn ends once `queue`, if given, is idle.
void fr_opencl_begin_turn(const opencl_context *context);
void fr_opencl_end_turn(const opencl_context *context, cl_command_queue queue);

// The driver's entries, which gpu_driver describes: context.c, stream.c, kernel.c and gemm.c.

fr_status fr_opencl_open(const ferrule_device *device, void **opened, gpu_traits *traits);
void fr_opencl_close(void *context);
fr_status fr_opencl_allocate(void *opened, size_t bytes, void **memory);
void fr_opencl_free(void *opened, void *memory);
extern const ferrule_driver fr_opencl_base_driver;

fr_status fr_opencl_compile(void *opened, const char *source, gpu_kernel **kernel);
fr_status fr_opencl_binary(void *opened, const gpu_kernel *kernel, void **bytes, size_t *size);
fr_status fr_opencl_load_kernel(void *opened, const void *bytes, size_t size, gpu_kernel **kernel);
void fr_opencl_free_kernel(void *opened, gpu_kernel *handle);
fr_status fr_opencl_launch(ferrule_stream *handle, const gpu_launch *launch);

// `setting` is a path, "off", or NULL for the system's copy if there is one.
fr_status fr_opencl_find_clblast(opencl_context *context, const char *setting);
fr_status fr_opencl_plan_gemm(void *context, const gpu_gemm *gemm, gpu_routine **routine, size_t *workspace_bytes);
fr_status fr_opencl_call(ferrule_stream *handle, const gpu_routine *routine,
                         const ferrule_address operands[GPU_OPERAND_COUNT]);

#endif
