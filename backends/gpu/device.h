// What a session keeps on one GPU for all its engines: the driver and its compiled kernels.
#ifndef GPU_DEVICE_H
#define GPU_DEVICE_H

#include "base/map.h"
#include "base/monitor.h"
#include "gpu/driver.h"

typedef struct gpu_program {
    fr_key key; // of its source
    gpu_kernel *kernel;
} gpu_program;

typedef struct gpu_device {
    const gpu_driver *driver;
    void *context;
    gpu_traits traits;
    const char *name;
    const char *dump_folder; // may be NULL
    fr_claim process;        // a driver does not survive a fork

    pthread_mutex_t making; // held while a program is made, so that it is made once
    fr_monitor monitor;     // guards the rest
    fr_map programs;
} gpu_device;

// ---- Programs ----

// What fr_gpu_programs_save gave, or nothing.
typedef struct gpu_saved {
    const char *bytes;
    size_t size;
} gpu_saved;

// The part that is one program's binary, which is empty if it is not there.
gpu_saved fr_gpu_saved_binary(gpu_saved saved, fr_key key);
// NULL if the device does not have it yet.
const gpu_program *fr_gpu_program_find(gpu_device *device, fr_key key);
// Loads the program if it is among those saved, and compiles it otherwise.
fr_status fr_gpu_program_make(gpu_device *device, fr_key key, const char *source, gpu_saved saved,
                              const gpu_program **program);
fr_status fr_gpu_programs_save(gpu_device *device, const gpu_program *const *programs, size_t count,
                               ferrule_value **blob);

#endif
