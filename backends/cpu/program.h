// Building a step that runs a program of element-wise instructions over views of one shape, a block at a time.
//
// Values are in SSA form, and are numbered as they are made. In registers, float16, bool, int8 and uint8 are held as
// float32, and int32 as int64.
#ifndef CPU_PROGRAM_H
#define CPU_PROGRAM_H

#include "cpu/kernels/elementwise.h"
#include "cpu/loop_nest.h"
#include "cpu/lowering.h"

// The most values in a program, counting its constants and its inputs before their conversion.
#define CPU_PROGRAM_VALUES 256

typedef struct cpu_program_value {
    enum { CPU_VALUE_COMPUTED, CPU_VALUE_CONSTANT, CPU_VALUE_INPUT } kind;
    int operand;                 // the view that it is read from or written to, or -1
    cpu_instruction instruction; // that computes it; a constant's value is in `alpha`
} cpu_program_value;

typedef struct cpu_program {
    fr_shape shape;
    int view_count, value_count;
    fr_view views[CPU_MAX_OPERANDS];
    cpu_program_value values[CPU_PROGRAM_VALUES];
} cpu_program;

// Whether a program can read and write this type, and whether it holds it as integers.
bool fr_cpu_program_takes(ferrule_dtype dtype);
static inline bool cpu_program_is_integer(ferrule_dtype dtype) {
    return dtype == FERRULE_INT32 || dtype == FERRULE_INT64;
}

// The caller keeps within CPU_MAX_OPERANDS views and CPU_PROGRAM_VALUES values. An input adds at most two values,
// and each other call at most one.
void fr_cpu_program_start(cpu_program *program, const fr_shape *shape);
// The view is broadcast to the program's shape.
int fr_cpu_program_input(cpu_program *program, const fr_view *view);
int fr_cpu_program_constant(cpu_program *program, float value);
int fr_cpu_program_emit(cpu_program *program, cpu_instruction instruction);
// Stores a value in the view. It must be the result of an instruction.
void fr_cpu_program_output(cpu_program *program, int value, const fr_view *view);
// The step walks memory in the order of the last output.
fr_status fr_cpu_program_add_step(cpu_lowering *lowering, const fr_node *node, const char *kind,
                                  const cpu_program *program);

static inline int cpu_program_ternary(cpu_program *program, cpu_operation operation, int a, int b, int c) {
    return fr_cpu_program_emit(program, (cpu_instruction){.operation = operation, .operands = {a, b, c}});
}

static inline int cpu_program_binary(cpu_program *program, cpu_operation operation, int a, int b) {
    return cpu_program_ternary(program, operation, a, b, a);
}

static inline int cpu_program_unary(cpu_program *program, cpu_operation operation, int a) {
    return cpu_program_ternary(program, operation, a, a, a);
}

// An operation on one value that takes `alpha` and `beta`.
static inline int cpu_program_with(cpu_program *program, cpu_operation operation, int a, float alpha, float beta) {
    return fr_cpu_program_emit(
        program, (cpu_instruction){.operation = operation, .operands = {a, a, a}, .alpha = alpha, .beta = beta});
}

static inline int cpu_program_activate(cpu_program *program, int a, fr_activation activation) {
    int result = cpu_program_with(program, CPU_OP_ACTIVATE, a, activation.alpha, activation.beta);
    program->values[result].instruction.activation = activation.kind;
    return result;
}

#endif
