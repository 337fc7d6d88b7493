// Opening a device, and the memory that is put on it.
#include "gpu/device.h"

#include <string.h>

#include "base/numbers.h"
#include "gpu/backend.h"

#define TRANSPOSED_BLOCK 32

fr_status fr_gpu_open(const gpu_driver *driver, const ferrule_device *device, void **state) {
    gpu_device *gpu = fr_alloc(1, sizeof *gpu);
    FR_NEED(gpu);
    *gpu = (gpu_device){.driver = driver, .name = device->name, .process = fr_claim_now()};
    fr_status status = driver->open(device, &gpu->context, &gpu->traits);
    if (!status) status = fr_gpu_space_create(driver, gpu->context, &gpu->traits, device, &gpu->space);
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

static void free_on_device(gpu_device *gpu) {
    fr_gpu_lanes_free(gpu);
    for (size_t i = 0; i < gpu->weights.capacity; i++) {
        if (gpu->weights.slots[i].value) gpu->driver->free(gpu->context, gpu->weights.slots[i].value);
    }
    for (size_t i = 0; i < gpu->programs.capacity; i++) {
        gpu_program *program = gpu->programs.slots[i].value;
        if (program) gpu->driver->free_kernel(gpu->context, program->kernel);
        fr_free(program);
    }
    fr_space_release(gpu->space);
    pthread_mutex_destroy(&gpu->making);
}

void fr_gpu_close(void *state) {
    gpu_device *gpu = state;
    if (fr_claim_holds(gpu->process)) free_on_device(gpu);
    fr_map_free(&gpu->weights);
    fr_map_free(&gpu->programs);
    fr_free(gpu->idle.items);
    fr_monitor_destroy(&gpu->monitor);
    fr_free(gpu);
}

fr_status fr_gpu_check_process(const gpu_device *device) {
    if (fr_claim_holds(device->process)) return NULL;
    return fr_error(FERRULE_UNAVAILABLE, "%s was opened before a fork, and a child process cannot use it",
                    device->name);
}

fr_status fr_gpu_allocate(gpu_device *device, size_t bytes, void **memory) {
    *memory = NULL;
    if (bytes > device->traits.max_bytes) {
        return fr_error(FERRULE_OUT_OF_MEMORY,
                        "%s is out of memory: %zu bytes are needed at once, and its limit is %zu", device->name, bytes,
                        device->traits.max_bytes);
    }
    fr_status status = device->driver->allocate(device->context, bytes, memory);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) {
        ferrule_status_free(status);
        fr_gpu_lanes_trim(device, 0);
        device->space->entries->trim(device->space);
        status = device->driver->allocate(device->context, bytes, memory);
    }
    if (status) *memory = NULL;
    return fr_context(status, "allocating %zu bytes on %s", bytes, device->name);
}

fr_status fr_gpu_upload(gpu_device *device, const void *bytes, size_t size, void **memory) {
    FR_TRY(fr_gpu_allocate(device, size, memory));
    gpu_lane *lane;
    fr_status status = fr_gpu_lane_take(device, &lane);
    if (!status) {
        status = device->driver->upload(lane->queue, (gpu_address){*memory}, bytes, size);
        status = fr_gpu_lane_finish(device, lane, status);
    }
    if (status) {
        device->driver->free(device->context, *memory);
        *memory = NULL;
    }
    return status;
}

// ---- Weights ----

static void transpose(const float *from, int64_t rows, int64_t columns, float *to) {
    for (int64_t top = 0; top < rows; top += TRANSPOSED_BLOCK) {
        for (int64_t column = 0; column < columns; column++) {
            for (int64_t row = top; row < fr_min(top + TRANSPOSED_BLOCK, rows); row++)
                to[column * rows + row] = from[row * columns + column];
        }
    }
}

static fr_status upload_weight(gpu_device *device, const fr_weight *weight, bool transposed, void **memory) {
    ferrule_value *value;
    FR_TRY(fr_weight_load(weight, &value));
    const fr_tensor *tensor = &value->tensor;
    size_t bytes = fr_tensor_bytes(tensor);
    float *turned = transposed ? fr_alloc_aligned(bytes) : NULL;
    if (turned) transpose(tensor->data, tensor->shape.dims[0], tensor->shape.dims[1], turned);
    const void *elements = transposed ? turned : tensor->data;
    fr_status status = elements ? fr_gpu_upload(device, elements, bytes, memory) : fr_out_of_memory();
    fr_free(turned);
    ferrule_value_release(value);
    return status;
}

static void *find_weight(gpu_device *device, fr_key key) {
    fr_monitor_enter(&device->monitor);
    void *memory = fr_map_get(&device->weights, key);
    fr_monitor_leave(&device->monitor);
    return memory;
}

static fr_status add_weight(gpu_device *device, fr_key key, const fr_weight *weight, bool transposed, void **memory) {
    if ((*memory = find_weight(device, key))) return NULL;
    FR_TRY(upload_weight(device, weight, transposed, memory));
    fr_monitor_enter(&device->monitor);
    bool kept = fr_map_put(&device->weights, key, *memory);
    fr_monitor_leave(&device->monitor);
    if (!kept) device->driver->free(device->context, *memory);
    return kept ? NULL : fr_out_of_memory();
}

fr_status fr_gpu_weight(gpu_device *device, const fr_weight *weight, bool transposed, void **memory) {
    fr_key key = transposed ? fr_key_int(weight->key, weight->tensor.shape.dims[0]) : weight->key;
    if ((*memory = find_weight(device, key))) return NULL;
    pthread_mutex_lock(&device->making);
    fr_status status = add_weight(device, key, weight, transposed, memory);
    pthread_mutex_unlock(&device->making);
    return status;
}
