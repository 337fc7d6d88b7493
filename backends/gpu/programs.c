// Compiled kernels, which a device keeps by their source, and the form in which an engine saves them.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "gpu/backend.h"
#include "gpu/device.h"

// A saved engine is a run of these, each followed by its binary.
typedef struct saved_header {
    fr_key key;
    uint64_t size;
} saved_header;

gpu_saved fr_gpu_saved_binary(gpu_saved saved, fr_key key) {
    for (saved_header header; saved.size >= sizeof header;) {
        memcpy(&header, saved.bytes, sizeof header);
        saved = (gpu_saved){saved.bytes + sizeof header, saved.size - sizeof header};
        if (header.size > saved.size) break;
        if (fr_key_equal(header.key, key)) return (gpu_saved){saved.bytes, header.size};
        saved = (gpu_saved){saved.bytes + header.size, saved.size - header.size};
    }
    return (gpu_saved){0};
}

static fr_status write_text(fr_atomic_file *file, void *text) {
    return fr_atomic_file_write(file, 0, text, strlen(text));
}

static fr_status dump(const char *folder, fr_key key, const char *source) {
    fr_arena arena = {0};
    const char *path = fr_arena_format(&arena, "%s/%016" PRIx64 "%016" PRIx64 ".cl", folder, key.high, key.low);
    fr_status status = path ? fr_atomic_file_save(path, write_text, (void *)source) : fr_out_of_memory();
    fr_arena_free(&arena);
    return fr_context(status, GPU_DUMP_SETTING " cannot write to '%s'", folder);
}

static fr_status build(gpu_device *device, fr_key key, const char *source, gpu_saved saved, gpu_kernel **kernel) {
    if (device->dump_folder) FR_TRY(dump(device->dump_folder, key, source));
    gpu_saved binary = fr_gpu_saved_binary(saved, key);
    if (binary.size) {
        fr_status status = device->driver->load(device->context, binary.bytes, binary.size, kernel);
        if (!status) return NULL;
        fr_log(FERRULE_LOG_INFO, "%s cannot load a saved kernel: %s", device->name, ferrule_status_message(status));
        ferrule_status_free(status);
    }
    int64_t start = fr_now_ns();
    FR_TRY(device->driver->compile(device->context, source, kernel));
    fr_log(FERRULE_LOG_DEBUG, "compiled a kernel on %s in %.1f ms", device->name, (double)(fr_now_ns() - start) / 1e6);
    return NULL;
}

const gpu_program *fr_gpu_program_find(gpu_device *device, fr_key key) {
    fr_monitor_enter(&device->monitor);
    const gpu_program *program = fr_map_get(&device->programs, key);
    fr_monitor_leave(&device->monitor);
    return program;
}

static fr_status add_program(gpu_device *device, fr_key key, const char *source, gpu_saved saved,
                             const gpu_program **result) {
    if ((*result = fr_gpu_program_find(device, key))) return NULL;
    gpu_kernel *kernel;
    FR_TRY(build(device, key, source, saved, &kernel));
    gpu_program *program = fr_alloc(1, sizeof *program);
    if (program) *program = (gpu_program){key, kernel};
    fr_monitor_enter(&device->monitor);
    if (program && fr_map_put(&device->programs, key, program)) *result = program;
    fr_monitor_leave(&device->monitor);
    if (*result) return NULL;
    device->driver->free_kernel(device->context, kernel);
    fr_free(program);
    return fr_out_of_memory();
}

fr_status fr_gpu_program_make(gpu_device *device, fr_key key, const char *source, gpu_saved saved,
                              const gpu_program **program) {
    pthread_mutex_lock(&device->making);
    fr_status status = add_program(device, key, source, saved, program);
    pthread_mutex_unlock(&device->making);
    return status;
}

static fr_status append_binary(gpu_device *device, const gpu_program *program, fr_text *saved) {
    void *bytes;
    size_t size;
    FR_TRY(device->driver->binary(device->context, program->kernel, &bytes, &size));
    fr_text_add_bytes(saved, &(saved_header){program->key, size}, sizeof(saved_header));
    fr_text_add_bytes(saved, bytes, size);
    fr_free(bytes);
    return saved->failed ? fr_out_of_memory() : NULL;
}

fr_status fr_gpu_programs_save(gpu_device *device, const gpu_program *const *programs, size_t count,
                               ferrule_value **blob) {
    fr_text saved = {0};
    fr_text_add_bytes(&saved, &(saved_header){0}, sizeof(saved_header)); // so that it is never empty
    fr_status status = saved.failed ? fr_out_of_memory() : NULL;
    for (size_t i = 0; i < count && !status; i++) status = append_binary(device, programs[i], &saved);
    fr_tensor tensor = {FERRULE_UINT8, {1, {(int64_t)saved.length}}, saved.chars};
    if (!status) status = fr_value_from_tensor(&tensor, blob);
    fr_text_free(&saved);
    return status;
}
