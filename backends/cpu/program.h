// Building a step that runs a program of element-wise instructions over views of one shape, a block at a time.
//
// Values are in SSA form, and are numbered as they are made. Each has an element type, and a register holds it at that
// type's own width. A boolean is a byte that is true unless it is 0. Arithmetic on float16 and bfloat16 is done in
// float32.
#ifndef CPU_PROGRAM_H
#define CPU_PROGRAM_H

#include "cpu/kernels/elementwise.h"
#include "cpu/loop_nest.h"
#include "cpu/lowering.h"
#include "ops/rules.h"

// The types that a program can read, compute and write.
#define CPU_PROGRAM_TYPES (FR_NUMBERS | FR_BOOLS)
// The most values in a program, counting its inputs, its constants and its casts.
#define CPU_PROGRAM_VALUES 320

typedef struct cpu_program_value {
    enum { CPU_VALUE_COMPUTED, CPU_VALUE_CONSTANT, CPU_VALUE_INPUT } kind;
    ferrule_dtype dtype; // FERRULE_UNDEFINED for a constant that has not been used yet
    int operand;         // the view that it is read from or written to, or -1
    union {
        cpu_instruction instruction; // that computes it
        double number;               // of a constant with no type
        uint64_t element;            // holds the bytes of any other constant
    };
} cpu_program_value;

typedef struct cpu_program {
    fr_shape shape;
    int view_count, value_count;
    fr_view views[CPU_MAX_OPERANDS];
    cpu_program_value values[CPU_PROGRAM_VALUES];
} cpu_program;

// The caller keeps within CPU_MAX_OPERANDS views and CPU_PROGRAM_VALUES values. Each call adds at most one value,
// besides the casts that it needs. A cast takes at most CPU_CAST_VALUES.
#define CPU_CAST_VALUES 3
void fr_cpu_program_start(cpu_program *program, const fr_shape *shape);
// The view is broadcast to the program's shape.
int fr_cpu_program_input(cpu_program *program, const fr_view *view);
// A constant that takes its type from the instruction that first uses it.
int fr_cpu_program_constant(cpu_program *program, double number);
// The tensor's first element, with its type.
int fr_cpu_program_scalar(cpu_program *program, const fr_tensor *tensor);
// As ONNX's Cast, between any two of CPU_PROGRAM_TYPES.
int fr_cpu_program_cast(cpu_program *program, int value, ferrule_dtype to);
// The instruction works in the type of its first operand that has one, and the others are cast to that. The condition
// of CPU_OP_SELECT is apart from this, and quantising and dequantising work in float32.
int fr_cpu_program_emit(cpu_program *program, cpu_instruction instruction);
// Casts a value to the view's type, and stores it there.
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
static inline int cpu_program_with(cpu_program *program, cpu_operation operation, int a, double alpha, double beta) {
    return fr_cpu_program_emit(
        program, (cpu_instruction){.operation = operation, .operands = {a, a, a}, .alpha = alpha, .beta = beta});
}

#endif
