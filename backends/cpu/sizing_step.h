// The steps of a sizing segment (see backend/sizing.h). They know no shape until they run.
#ifndef CPU_SIZING_STEP_H
#define CPU_SIZING_STEP_H

#include "cpu/operand.h"

#define CPU_MAX_SIZING_INPUTS 5

// One run of such a step. Inputs are dense and row-major, may be empty, and are NULL where left out.
typedef struct cpu_sizing {
    const fr_node *node;
    const cpu_context *context;
    const fr_tensor *in[CPU_MAX_SIZING_INPUTS];
    const cpu_operand *outputs;
    FR_LIST(ferrule_value *) temporaries;
} cpu_sizing;

typedef fr_status cpu_sizing_fn(cpu_sizing *call);

fr_status fr_cpu_sizing_step(cpu_lowering *lowering, const fr_node *node, const char *kind, cpu_sizing_fn *run);

// ---- While running, on the thread that entered the step ----

// Gives an output its shape and memory, or NULL if nothing reads it.
fr_status fr_cpu_sized_output(cpu_sizing *call, int index, fr_shape shape, void **data);
// Room for `count` items that lasts until the step ends, and is not zeroed. NULL if there is no memory.
void *fr_cpu_sized_temporary(cpu_sizing *call, int64_t count, size_t size);
// Makes the first output from the slices of `input` at these positions along the axis, all of which exist.
fr_status fr_cpu_output_slices(cpu_sizing *call, const fr_tensor *input, int axis, const int64_t *positions,
                               int64_t count);

#endif
