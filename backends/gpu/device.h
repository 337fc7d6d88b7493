// What a session keeps on one GPU for all its engines: weights, compiled kernels, and lanes to run on.
#ifndef GPU_DEVICE_H
#define GPU_DEVICE_H

#include "base/map.h"
#include "base/monitor.h"
#include "gpu/space.h"

// What a kernel writes when it meets an index that is out of range.
typedef struct gpu_fault {
    int64_t check; // the number of the plan's check, plus one; 0 if there was no fault
    int64_t index;
} gpu_fault;

// What one request needs to itself.
typedef struct gpu_lane {
    gpu_queue *queue;
    void *arena;
    size_t arena_bytes;
    uint64_t generation; // counts its arenas, since a recording is good for only one
    void *fault;         // a gpu_fault
    bool fault_is_clear;
    size_t recent_bytes; // the most that its last `recent_runs` runs needed
    int recent_runs;
    uint64_t last_used; // on the device's clock
} gpu_lane;

typedef struct gpu_program {
    fr_key key; // of its source
    gpu_kernel *kernel;
} gpu_program;

typedef struct gpu_device {
    const gpu_driver *driver;
    gpu_context *context;
    gpu_traits traits;
    fr_space *space;
    const char *name;
    const char *dump_folder; // may be NULL
    atomic_size_t plan_count;
    fr_claim process; // a driver does not survive a fork

    pthread_mutex_t making; // held while a weight or a program is made, so that it is made once
    fr_monitor monitor;     // guards the rest
    fr_map weights, programs;
    FR_LIST(gpu_lane *) idle; // the last used is last; it has room for all the lanes
    size_t lane_count;
    uint64_t clock; // counts the lanes that were given back
} gpu_device;

// An error in a process that was forked after the device was opened.
fr_status fr_gpu_check_process(const gpu_device *device);
// Gives back what is only kept for reuse, if it has to.
fr_status fr_gpu_allocate(gpu_device *device, size_t bytes, void **memory);
// New memory, with a copy of the bytes in it by the time that it returns.
fr_status fr_gpu_upload(gpu_device *device, const void *bytes, size_t size, void **memory);
// The device's copy of a weight that has a key. A matrix may be `transposed`.
fr_status fr_gpu_weight(gpu_device *device, const fr_weight *weight, bool transposed, void **memory);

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

// ---- Lanes ----

fr_status fr_gpu_lane_take(gpu_device *device, gpu_lane **lane);
// Makes its arena large enough for a run, or smaller if it has long been too large.
fr_status fr_gpu_lane_reserve(gpu_device *device, gpu_lane *lane, size_t bytes);
// Waits for its queue, and gives it back. Returns `status`, or else how the wait went.
fr_status fr_gpu_lane_finish(gpu_device *device, gpu_lane *lane, fr_status status);
// Frees the arenas of the lanes that have been idle for this many ticks of the clock.
void fr_gpu_lanes_trim(gpu_device *device, uint64_t ticks);
void fr_gpu_lanes_free(gpu_device *device);

#endif
