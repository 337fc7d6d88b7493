// A program as a step runs it. program_step.c plans it, and program_run.c runs it.
//
// The step walks tiles of rows x middle x columns elements, and runs each instruction over a whole tile. The middle
// loop has one iteration, unless the two innermost loops are too short to fill a block.
#ifndef CPU_PROGRAM_RUN_H
#define CPU_PROGRAM_RUN_H

#include "cpu/kernels/copy.h"
#include "cpu/program.h"

typedef enum cpu_access {
    CPU_IN_PLACE, // its part of a tile is contiguous
    CPU_STAGED,   // it passes through a register
    CPU_UNIFORM,  // it is an input that is the same throughout a tile
} cpu_access;

typedef struct cpu_program_operand {
    cpu_ref ref;
    int64_t element_size;
    bool is_output;
    cpu_access access;
} cpu_program_operand;

typedef struct cpu_program_constant {
    uint64_t element;
    int64_t element_size;
} cpu_program_constant;

// The slots are the operands, then the constants, then the registers.
typedef struct cpu_program_step {
    const cpu_elementwise_kernels *kernels;
    const cpu_copy_kernels *copier;
    cpu_tiling tiling;
    cpu_loop middle;
    cpu_program_operand operands[CPU_MAX_OPERANDS];
    int operand_count, constant_count, register_count, length;
    const cpu_program_constant *constants;
    cpu_instruction *code;
    int64_t tile_cost;
    // Each thread has a block of `register_bytes` for each register and staged operand, and one of `small_bytes` for
    // each constant and each other operand.
    cpu_ref memory;
    int64_t register_bytes, small_bytes, thread_bytes;
} cpu_program_step;

fr_status fr_cpu_run_program(const void *params, const cpu_context *context);

#endif
