// Building a step that runs a chain of element-wise operations over views of one shape, a block at a time.
//
// Values are numbered as they are made. float16, bool, int8 and uint8 are held as reals, and int32 as integers.
#ifndef CPU_CHAIN_H
#define CPU_CHAIN_H

#include "cpu/kernels/chain.h"
#include "cpu/lowering.h"
#include "cpu/nest.h"

// The most values in a chain, constants and elements as they are stored included.
#define CPU_CHAIN_VALUES 256

typedef struct cpu_chain_value {
    enum { CPU_VALUE_COMPUTED, CPU_VALUE_CONSTANT, CPU_VALUE_INPUT } kind;
    int operand;                 // the view that it is read from or written to, or -1
    cpu_instruction instruction; // that computes it; a constant is `alpha`
} cpu_chain_value;

typedef struct cpu_chain {
    fr_shape shape;
    int view_count, value_count;
    fr_view views[CPU_MAX_OPERANDS];
    cpu_chain_value values[CPU_CHAIN_VALUES];
} cpu_chain;

// Whether a chain can read and write this type, and whether it holds it as integers.
bool fr_cpu_chain_takes(ferrule_dtype dtype);
static inline bool cpu_chain_is_integer(ferrule_dtype dtype) {
    return dtype == FERRULE_INT32 || dtype == FERRULE_INT64;
}

// The caller keeps within CPU_MAX_OPERANDS views and CPU_CHAIN_VALUES values. An input adds at most two values,
// and each other call at most one.
void fr_cpu_chain_start(cpu_chain *chain, const fr_shape *shape);
// The view is broadcast to the chain's shape.
int fr_cpu_chain_input(cpu_chain *chain, const fr_view *view);
int fr_cpu_chain_constant(cpu_chain *chain, float value);
int fr_cpu_chain_emit(cpu_chain *chain, cpu_instruction instruction);
// `value` is a computed one.
void fr_cpu_chain_output(cpu_chain *chain, int value, const fr_view *view);
// The step walks memory in the order of the last output.
fr_status fr_cpu_chain_add_step(cpu_lowering *lowering, const fr_node *node, const char *kind, const cpu_chain *chain);

static inline int cpu_chain_ternary(cpu_chain *chain, cpu_operation operation, int a, int b, int c) {
    return fr_cpu_chain_emit(chain, (cpu_instruction){.operation = operation, .operands = {a, b, c}});
}

static inline int cpu_chain_binary(cpu_chain *chain, cpu_operation operation, int a, int b) {
    return cpu_chain_ternary(chain, operation, a, b, a);
}

static inline int cpu_chain_unary(cpu_chain *chain, cpu_operation operation, int a) {
    return cpu_chain_ternary(chain, operation, a, a, a);
}

// An operation on one value that takes `alpha` and `beta`.
static inline int cpu_chain_with(cpu_chain *chain, cpu_operation operation, int a, float alpha, float beta) {
    return fr_cpu_chain_emit(
        chain, (cpu_instruction){.operation = operation, .operands = {a, a, a}, .alpha = alpha, .beta = beta});
}

static inline int cpu_chain_activate(cpu_chain *chain, int a, fr_activation activation) {
    int result = cpu_chain_with(chain, CPU_OP_ACTIVATE, a, activation.alpha, activation.beta);
    chain->values[result].instruction.activation = activation.kind;
    return result;
}

#endif
