// A GPU's memory as the runtime sees it, and the ways in and out of a run.
#ifndef GPU_SPACE_H
#define GPU_SPACE_H

#include "backend/engine.h"
#include "gpu/driver.h"

// Takes `context` over, whether or not it succeeds, and gives the device its space. The context is closed with the
// last reference to the space, one of which is the caller's.
fr_status fr_gpu_space_create(const gpu_driver *driver, gpu_context *context, const gpu_traits *traits,
                              const ferrule_device *device, fr_space **space);

// These only queue their copies, of which an empty tensor needs none. The run must finish the queue before it returns.

// Copies an input, which is on the host or in this space, to `target`.
fr_status fr_gpu_read_input(fr_space *space, gpu_queue *queue, const ferrule_value *input, gpu_address target);
// Gives the run an output, on the host or in this space as the runtime wants, and copies `source` to it.
fr_status fr_gpu_write_output(fr_space *space, gpu_queue *queue, ferrule_run *run, size_t index, ferrule_dtype dtype,
                              const fr_shape *shape, gpu_address source);

#endif
