// A small register machine that runs a chain of element-wise operations over one block of elements.
//
// A register holds reals (float32) or integers (int64). Truth values are the reals 0 and 1.
#ifndef CPU_KERNELS_ELEMENTWISE_H
#define CPU_KERNELS_ELEMENTWISE_H

#include "cpu/isa.h"
#include "ops/activation.h"

// clang-format off
// Those named for a stored type read their first operand, or write their result, in that type.
#define CPU_FLOAT_OPERATIONS(X)                                                                                  \
    X(MOVE) X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(MULTIPLY_ADD) X(MAXIMUM) X(MINIMUM) X(PRELU)             \
    X(LESS) X(LESS_OR_EQUAL) X(EQUAL) X(UNEQUAL) X(SELECT)                                                      \
    X(NEGATE) X(ABS) X(SIGN) X(FLOOR) X(CEIL) X(ROUND) X(ROUND_TO_HALF) X(SQRT) X(EXP) X(LOG) X(ERF)            \
    X(SINE) X(POWER) X(ELU) X(EXPM1) X(LOG1P) X(SOFTPLUS) X(MISH) X(QUANTISE) X(DEQUANTISE)                     \
    X(FROM_HALF) X(FROM_BOOL) X(FROM_UINT8) X(FROM_INT8) X(DEQUANTISE_UINT8) X(DEQUANTISE_INT8)                 \
    X(TO_HALF) X(TO_BYTE) X(QUANTISE_TO_BYTE)

// They wrap round, and division by 0 gives 0.
#define CPU_INTEGER_OPERATIONS(X)                                                                               \
    X(INT_MOVE) X(INT_ADD) X(INT_SUBTRACT) X(INT_MULTIPLY) X(INT_DIVIDE) X(INT_REMAINDER) X(INT_MODULO)         \
    X(INT_MAXIMUM) X(INT_MINIMUM) X(INT_NEGATE) X(INT_ABS) X(INT_AND) X(INT_OR) X(INT_XOR) X(INT_WRAP)

// The operands and the result are not all of one type.
#define CPU_MIXED_OPERATIONS(X)                                                                                 \
    X(INT_LESS) X(INT_LESS_OR_EQUAL) X(INT_EQUAL) X(INT_SELECT) X(INT_TO_FLOAT) X(FLOAT_TO_INT)                   \
    X(FROM_INT32) X(TO_INT32)
// clang-format on

#define CPU_DECLARE_OPERATION(name) CPU_OP_##name,

// Most are what they are called. MULTIPLY_ADD is a * b + c, and SELECT is a ? b : c. SINE adds `alpha` quarter
// turns, and ELU is alpha * (e^(beta * a) - 1) below 0. INT_WRAP brings a into the `beta` values from `alpha` on.
// QUANTISE is round(a / b) + c, brought into [alpha, beta], and DEQUANTISE is (a - c) * b.
typedef enum cpu_operation {
    CPU_OP_ACTIVATE,
    CPU_FLOAT_OPERATIONS(CPU_DECLARE_OPERATION) CPU_INTEGER_OPERATIONS(CPU_DECLARE_OPERATION)
        CPU_MIXED_OPERATIONS(CPU_DECLARE_OPERATION)
} cpu_operation;

// The operands and the result are indices of slots. Operands that an operation lacks repeat the first.
typedef struct cpu_instruction {
    cpu_operation operation;
    int result, operands[3];
    fr_activation_kind activation;
    float alpha, beta;
} cpu_instruction;

#define CPU_UNIFORM_FLOATS 16

// Where a block of one value lies. A uniform one is CPU_UNIFORM_FLOATS copies of one real, and only the real
// operations and ACTIVATE can read more elements than that from it.
typedef struct cpu_slot {
    void *data;
    bool is_uniform;
} cpu_slot;

typedef struct cpu_elementwise_kernels {
    // No result may overlap its operands.
    void (*run)(const cpu_instruction *code, int length, const cpu_slot *slots, int64_t count);
} cpu_elementwise_kernels;

CPU_DECLARE_KERNELS(elementwise);

#endif
