// The entries that every GPU backend shares. A backend adds its name, `list_devices`, and an `open` that calls
// fr_gpu_open with its driver.
#ifndef GPU_BACKEND_H
#define GPU_BACKEND_H

#include "gpu/driver.h"

// The backend's setting that names a folder, into which each kernel's source is written as KEY.cl.
#define GPU_DUMP_SETTING "dump_kernels"

extern const ferrule_converter *const fr_gpu_converters[];

fr_status fr_gpu_open(const gpu_driver *driver, const ferrule_device *device, void **state);
void fr_gpu_close(void *state);
fr_status fr_gpu_compile(const ferrule_device *device, ferrule_job *job, void **engine);
fr_status fr_gpu_run(void *engine, ferrule_run *run);
void fr_gpu_release(void *engine);
fr_status fr_gpu_save(void *engine, ferrule_value **blob);

#define GPU_BACKEND_ENTRIES                                                                         \
    .size = sizeof(ferrule_backend), .abi = FERRULE_BACKEND_ABI, .flags = FERRULE_BACKEND_REPLANS,  \
    .converters = fr_gpu_converters,                                                                \
    .rewrites = "widen_float16 fuse_activations fuse_norms sink_transposes fuse_padding "           \
                "einsum_to_matmul merge_sibling_matmuls",                                           \
    .close = fr_gpu_close, .compile = fr_gpu_compile, .run = fr_gpu_run, .release = fr_gpu_release, \
    .save = fr_gpu_save

#endif
