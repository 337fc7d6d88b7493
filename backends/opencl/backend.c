// The `opencl` backend: the GPU backends' shared entries, over any OpenCL 1.2 device.
#include "gpu/backend.h"

#include <stdio.h>
#include <string.h>

#include "opencl/opencl.h"

static void free_routine(void *context, gpu_routine *routine) {
    (void)context;
    fr_free(routine);
}

static const gpu_driver driver = {
    .base = &fr_opencl_base_driver,
    .open = fr_opencl_open,
    .compile = fr_opencl_compile,
    .binary = fr_opencl_binary,
    .load = fr_opencl_load_kernel,
    .free_kernel = fr_opencl_free_kernel,
    .launch = fr_opencl_launch,
    .plan_gemm = fr_opencl_plan_gemm,
    .free_routine = free_routine,
    .call = fr_opencl_call,
};

// The version is that of every device's driver, so that a new driver gets new kernels.
static fr_status list_devices(const ferrule_device *device, ferrule_device_list *list) {
    const opencl_api *cl;
    FR_TRY(fr_opencl_load(device, &cl));
    for (int i = 0; i < cl->device_count; i++) {
        const opencl_device *each = &cl->devices[i];
        char suffix[16], description[sizeof each->name + 64];
        const char *kind = each->type & CL_DEVICE_TYPE_GPU   ? "GPU"
                           : each->type & CL_DEVICE_TYPE_CPU ? "CPU"
                                                             : "accelerator";
        snprintf(suffix, sizeof suffix, "%d", i);
        snprintf(description, sizeof description, "%s, %s, %zu MiB", each->name, kind,
                 (size_t)(each->memory_bytes >> 20));
        FR_TRY(ferrule_device_list_add(list, suffix, description));
        if (i && !strcmp(each->driver_version, each[-1].driver_version)) continue;
        const char *versions =
            fr_arena_format(list->arena, "%s%s%s", list->version, i ? ", " : "", each->driver_version);
        FR_NEED(list->version = versions);
    }
    return NULL;
}

static fr_status open_device(const ferrule_device *device, void **state) {
    return fr_gpu_open(&driver, device, state);
}

const ferrule_backend fr_opencl_backend = {
    GPU_BACKEND_ENTRIES,
    .name = "opencl",
    .list_devices = list_devices,
    .open = open_device,
};
