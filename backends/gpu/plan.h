// A plan, which is a GPU's engine: the launches and library calls that compute one signature of a segment.
#ifndef GPU_PLAN_H
#define GPU_PLAN_H

#include "backend/engine.h"
#include "gpu/device.h"

typedef enum gpu_buffer_kind {
    GPU_NO_BUFFER,
    GPU_IN_ARENA,     // the device scratch of the stream that runs the plan
    GPU_IN_WEIGHT,    // the device's copy of one
    GPU_IN_CONSTANTS, // the plan's own, which follow from the signature
} gpu_buffer_kind;

typedef struct gpu_buffer {
    gpu_buffer_kind kind;
    ferrule_value *tensor; // a weight's copy on the device
    size_t offset;         // in the arena or the constants
    int64_t bytes;
    size_t steps_before, steps_through; // it lives from step `steps_before` until this many steps have run
    // What fills it, while the plan is being made.
    const fr_weight *weight;
    bool transposed;
    const void *constant;
} gpu_buffer;

// A place in a buffer. A zeroed one is no place.
typedef struct gpu_reference {
    int buffer;
    size_t offset; // in bytes
} gpu_reference;

typedef struct gpu_step {
    const gpu_program *program; // or else:
    gpu_routine *routine;
    uint32_t groups;
    int reference_count, word_count;
    const gpu_reference *references;
    const int32_t *words;
    const char *name, *kind; // for traces
    double flops, bytes;
} gpu_step;

// A place where kernels check an index against a size.
typedef struct gpu_check {
    const fr_node *node;
    int64_t size;
} gpu_check;

// What a kernel writes when it meets an index that is out of range.
typedef struct gpu_fault {
    int64_t check; // the number of the plan's check, plus one; 0 if there was no fault
    int64_t index;
} gpu_fault;

// A plan's CUDA graph for one stream.
typedef struct gpu_capture {
    struct gpu_capture *next;
    const ferrule_stream *stream;
    const void *arena; // whose addresses are in the graph
    int runs;          // since the last capture failed, or else since the arena moved
    int failures;      // of attempts to capture it
    gpu_graph *graph;  // NULL until the plan is hot
} gpu_capture;

typedef struct gpu_plan {
    fr_arena arena;
    gpu_device *device;
    const fr_graph *graph;
    FR_LIST(gpu_step) steps;
    FR_LIST(gpu_buffer) buffers; // the first stands for no buffer
    FR_LIST(gpu_check) checks;
    FR_LIST(const gpu_program *) programs; // each once
    // No place for an input that is not read, or for an output that is constant or empty.
    gpu_reference *inputs, *outputs;
    gpu_reference fault; // a gpu_fault, if there are checks
    ferrule_value *constants;
    int64_t arena_bytes, constant_bytes;
    gpu_capture *captures; // the device's monitor guards the links
} gpu_plan;

// The job's graph is specialised, and outlives the plan. A quick job fails rather than compile a kernel.
fr_status fr_gpu_plan_create(gpu_device *device, ferrule_job *job, gpu_plan **result);
void fr_gpu_plan_free(gpu_plan *plan);
// Puts the weights and tables that the plan's steps read on the device.
fr_status fr_gpu_upload_constants(gpu_plan *plan, ferrule_job *job);

#endif
