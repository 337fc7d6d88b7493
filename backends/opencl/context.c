// A session's use of a device: its settings and memory.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/backend.h"
#include "opencl/opencl.h"
#include "vendor/library.h"

#define LEAST_GROUP 16
#define GREATEST_GROUP 256
// About how many threads keep a compute unit busy.
#define THREADS_PER_GPU_UNIT 1024
#define THREADS_PER_OTHER_UNIT 512

static fr_status read_settings(const ferrule_device *device, opencl_context *context, size_t most_threads) {
    const char *name, *value, *clblast = NULL;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (!strcmp(name, "clblast")) {
            clblast = *value ? value : NULL;
        } else if (!strcmp(name, "group_size")) {
            char *end;
            size_t size = context->group_size = strtoul(value, &end, 10);
            if (*end || size < LEAST_GROUP || size > most_threads || (size & (size - 1))) {
                return fr_error(FERRULE_INVALID_ARGUMENT,
                                "opencl.group_size is '%s', not a power of two from %d to %zu", value, LEAST_GROUP,
                                most_threads);
            }
        } else if (strcmp(name, FR_LIBRARY_SETTING) != 0 && strcmp(name, GPU_DUMP_SETTING) != 0) {
            return fr_error(FERRULE_INVALID_ARGUMENT,
                            "there is no option opencl.%s, only clblast, " GPU_DUMP_SETTING ", group_size and library",
                            name);
        }
    }
    return fr_opencl_find_clblast(context, clblast);
}

static fr_status start_device(const opencl_api *cl, opencl_device *device) {
    cl_int code = CL_SUCCESS;
    const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM, (cl_context_properties)device->platform, 0};
    pthread_mutex_lock(&device->mutex);
    if (!device->context) device->context = cl->clCreateContext(properties, 1, &device->id, NULL, NULL, &code);
    pthread_mutex_unlock(&device->mutex);
    return fr_opencl_status(code, "clCreateContext");
}

fr_status fr_opencl_open(const ferrule_device *device, void **opened, gpu_traits *traits) {
    opencl_context context = {.group_size = GREATEST_GROUP};
    FR_TRY(fr_opencl_load(device, &context.cl));
    const opencl_api *cl = context.cl;
    context.device = &cl->devices[strtol(ferrule_device_suffix(device), NULL, 10)];
    cl_device_id id = context.device->id;
    size_t most_threads;
    cl_uint units;
    cl_ulong most_bytes;
    cl_device_fp_config floats;
    FR_TRY(
        OPENCL_CALL(cl, clGetDeviceInfo, id, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof most_threads, &most_threads, NULL));
    FR_TRY(OPENCL_CALL(cl, clGetDeviceInfo, id, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL));
    FR_TRY(OPENCL_CALL(cl, clGetDeviceInfo, id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof most_bytes, &most_bytes, NULL));
    FR_TRY(OPENCL_CALL(cl, clGetDeviceInfo, id, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL));
    while (context.group_size > most_threads) context.group_size /= 2;
    if (context.group_size < LEAST_GROUP)
        return fr_error(FERRULE_UNSUPPORTED, "its work-groups hold fewer than %d threads", LEAST_GROUP);
    bool flushes = ferrule_device_flushes_subnormals(device);
    if (!(floats & CL_FP_DENORM) && !flushes)
        return fr_error(FERRULE_UNSUPPORTED, "it treats subnormal numbers as zero; set flush_subnormals to allow that");
    snprintf(context.build_options, sizeof context.build_options, "-cl-std=CL1.2 -w%s%s",
             floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? " -cl-fp32-correctly-rounded-divide-sqrt" : "",
             flushes ? " -cl-denorms-are-zero" : "");
    FR_TRY(read_settings(device, &context, context.group_size));
    FR_TRY(start_device(cl, context.device));

    opencl_context *kept = fr_alloc(1, sizeof *kept);
    FR_NEED(kept);
    *kept = context;
    *opened = kept;
    int64_t per_unit = context.device->type & CL_DEVICE_TYPE_GPU ? THREADS_PER_GPU_UNIT : THREADS_PER_OTHER_UNIT;
    *traits = (gpu_traits){(int)context.group_size, units * per_unit, most_bytes, context.device->context};
    return NULL;
}

void fr_opencl_close(void *context) {
    fr_free(context);
}

// ---- Memory ----

// Drivers put off allocating until a buffer is used, and may then fail badly, so the total is held to the device's.
fr_status fr_opencl_allocate(void *opened, size_t bytes, void **memory) {
    const opencl_context *context = opened;
    opencl_device *device = context->device;
    size_t used = atomic_fetch_add(&device->used_bytes, bytes);
    cl_int code = CL_SUCCESS;
    bool fits = used + bytes <= device->memory_bytes;
    *memory = fits ? context->cl->clCreateBuffer(device->context, CL_MEM_READ_WRITE, bytes, NULL, &code) : NULL;
    if (*memory) return NULL;
    atomic_fetch_sub(&device->used_bytes, bytes);
    if (fits && code != CL_OUT_OF_RESOURCES) return fr_opencl_status(code, "clCreateBuffer");
    return fr_error(FERRULE_OUT_OF_MEMORY, "the device is out of memory, with %zu of its %zu MiB in use here",
                    used >> 20, (size_t)(device->memory_bytes >> 20));
}

void fr_opencl_free(void *opened, void *memory) {
    const opencl_context *context = opened;
    size_t bytes = 0;
    context->cl->clGetMemObjectInfo(memory, CL_MEM_SIZE, sizeof bytes, &bytes, NULL);
    context->cl->clReleaseMemObject(memory);
    atomic_fetch_sub(&context->device->used_bytes, bytes);
}
