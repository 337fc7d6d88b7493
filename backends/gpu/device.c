// Opening and closing a device.
#include "gpu/device.h"

#include <string.h>

#include "gpu/backend.h"

fr_status fr_gpu_open(const gpu_driver *driver, const ferrule_device *device, void **state) {
    gpu_device *gpu = fr_alloc(1, sizeof *gpu);
    FR_NEED(gpu);
    *gpu = (gpu_device){.driver = driver, .name = ferrule_device_name(device), .process = fr_claim_now()};
    fr_status status = driver->open(device, &gpu->context, &gpu->traits);
    if (!status)
        status =
            ferrule_device_set_driver(device, driver->base, gpu->context, gpu->traits.domain, gpu->traits.max_bytes);
    if (status) {
        fr_free(gpu);
        return status;
    }
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (!strcmp(name, GPU_DUMP_SETTING)) gpu->dump_folder = *value ? value : NULL;
    }
    pthread_mutex_init(&gpu->making, NULL);
    fr_monitor_init(&gpu->monitor);
    *state = gpu;
    return NULL;
}

void fr_gpu_close(void *state) {
    gpu_device *gpu = state;
    for (size_t i = 0; i < gpu->programs.capacity; i++) {
        gpu_program *program = gpu->programs.slots[i].value;
        if (program && fr_claim_holds(gpu->process)) gpu->driver->free_kernel(gpu->context, program->kernel);
        fr_free(program);
    }
    fr_map_free(&gpu->programs);
    pthread_mutex_destroy(&gpu->making);
    fr_monitor_destroy(&gpu->monitor);
    fr_free(gpu);
}
