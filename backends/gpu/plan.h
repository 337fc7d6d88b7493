// A plan, which is a GPU's engine: the launches and library calls that compute one signature of a segment.
#ifndef GPU_PLAN_H
#define GPU_PLAN_H

#include "gpu/device.h"

typedef enum gpu_buffer_kind {
    GPU_NO_BUFFER,
    GPU_IN_ARENA,     // of the lane that runs the plan
    GPU_IN_WEIGHT,    // the device's copy of one
    GPU_IN_CONSTANTS, // the plan's own, which follow from the signature
    GPU_IN_FAULT,     // the lane's gpu_fault
} gpu_buffer_kind;

typedef struct gpu_buffer {
    gpu_buffer_kind kind;
    gpu_address address; // only a weight's has its memory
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

// What a plan has recorded on one lane.
typedef struct gpu_replay {
    struct gpu_replay *next;
    const gpu_lane *lane;
    uint64_t generation;
    int runs;                 // since it was last recorded in vain, or else since its arena was made
    int failures;             // of attempts to record it
    gpu_recording *recording; // NULL until the plan is hot
} gpu_replay;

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
    void *constants;
    int64_t arena_bytes, constant_bytes;
    gpu_replay *replays; // the device's monitor guards the links
} gpu_plan;

// The job's graph is specialised, and outlives the plan. A quick job fails rather than compile a kernel.
fr_status fr_gpu_plan_create(const ferrule_job *job, gpu_plan **result);
void fr_gpu_plan_free(gpu_plan *plan);

#endif
