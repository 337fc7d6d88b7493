// Operands: inputs and outputs of a step whose shapes are read when the step runs.
//
// A plan that serves every length of a cache (see backend/prelude.h) was lowered for one sample length. There the shape
// of an edge that holds a past, a present or a mask is only that sample's. A step that reaches such an edge through an
// operand sees the real shape, and works alike in a plan for exact shapes. Operands are dense and row-major.
#ifndef CPU_OPERAND_H
#define CPU_OPERAND_H

#include "cpu/lowering.h"

typedef enum cpu_operand_kind {
    CPU_NO_OPERAND,     // left out, or an output that nothing reads
    CPU_BUFFER_OPERAND, // in a buffer of the plan, with the shape that it was lowered for
    CPU_INPUT_OPERAND,  // an input of the run, which may be paged
    CPU_OUTPUT_OPERAND, // an output of the run, which the step sizes
} cpu_operand_kind;

// Plain data, for a step's parameters.
typedef struct cpu_operand {
    cpu_operand_kind kind;
    int port; // the number of the run's input or output
    cpu_ref ref;
    const fr_edge *edge;
} cpu_operand;

// ---- While lowering. Call the first two before fr_cpu_add_step, and the third after it. `edge` may be NULL. ----

fr_status fr_cpu_input_operand(cpu_lowering *lowering, const fr_edge *edge, cpu_operand *operand);
fr_status fr_cpu_output_operand(cpu_lowering *lowering, const fr_edge *edge, cpu_operand *operand);
void fr_cpu_use_operand(cpu_lowering *lowering, const cpu_operand *operand);

// ---- While running, on the thread that entered the step ----

// Returns an input with its real shape, or NULL if it is left out. `room` may hold the result. A paged one has no data.
const fr_tensor *fr_cpu_operand_tensor(const cpu_context *context, const cpu_operand *operand, fr_tensor *room);
// Returns the value of an input of the run, from which its pages can be had; NULL for any other operand.
ferrule_value *fr_cpu_operand_value(const cpu_context *context, const cpu_operand *operand);
// Gives the memory of an output of this shape, or NULL for CPU_NO_OPERAND. A present that has its past's shape may get
// the past's own memory. The step then writes only what is new.
fr_status fr_cpu_operand_memory(const cpu_context *context, const cpu_operand *operand, const fr_shape *shape,
                                void **data);
// Instead of that, for a paged past that the step appends to: makes the past's value the present too.
fr_status fr_cpu_operand_pass(const cpu_context *context, const cpu_operand *present, ferrule_value *past);

#endif
