// An interpreter that runs a program of element-wise instructions over one block of elements. Each instruction is a
// vector loop over the whole block, so decoding it costs little.
//
// A register is a block of float32 or int64 values. Booleans are the floats 0 and 1.
#ifndef CPU_KERNELS_ELEMENTWISE_H
#define CPU_KERNELS_ELEMENTWISE_H

#include "cpu/converters/elementwise_table.h"
#include "ops/activation.h"

// clang-format off
// The instructions on floats, after those that elementwise_table.h defines. Each line has a name, and the result for
// vectors of the operands `a`, `b` and `c` and of the instruction's `alpha` and `beta`. An instruction whose name has a
// stored type in it loads `a`, or stores its result, in that type.
#define CPU_FLOAT_OPERATIONS(X)                                                             \
    CPU_FORMULA_OPS(X)                                                                      \
    X(MOVE, a)                                                                              \
    X(ADD, a + b)                                                                           \
    X(SUBTRACT, a - b)                                                                      \
    X(MULTIPLY, a * b)                                                                      \
    X(DIVIDE, a / b)                                                                        \
    X(MULTIPLY_ADD, vec_fma(a, b, c))                                                       \
    X(MAXIMUM, vec_max_or_nan(a, b))                                                        \
    X(MINIMUM, vec_min_or_nan(a, b))                                                        \
    X(LESS, vec_truth(vec_less(a, b)))                                                      \
    X(LESS_OR_EQUAL, vec_select(vec_less(a, b), one, vec_truth(vec_equal(a, b))))           \
    X(EQUAL, vec_truth(vec_equal(a, b)))                                                    \
    X(UNEQUAL, vec_select(vec_equal(a, b), zero, one))                                      \
    X(SELECT, vec_select(vec_equal(a, zero), c, b))                                         \
    X(NEGATE, -a)                                                                           \
    X(ABS, vec_abs(a))                                                                      \
    X(ROUND_TO_F16, round_to_f16(a))                                                        \
    X(ROUND_TO_BF16, vec_round_to_bf16(a))                                                  \
    X(POWER, power(a, b))                                                                   \
    X(ELU, vec_select(vec_less(a, zero), alpha * vec_expm1(beta * a), a))                   \
    X(QUANTISE, vec_min(vec_max(vec_round(a / b) + c, alpha), beta))                        \
    X(DEQUANTISE, (a - c) * b)                                                              \
    X(FROM_F16, a)                                                                          \
    X(FROM_BF16, a)                                                                         \
    X(FROM_BOOL, vec_min(a, one))                                                           \
    X(FROM_UINT8, a)                                                                        \
    X(FROM_INT8, a)                                                                         \
    X(DEQUANTISE_UINT8, (a - c) * b)                                                        \
    X(DEQUANTISE_INT8, (a - c) * b)                                                         \
    X(TO_F16, a)                                                                            \
    X(TO_BF16, a)                                                                           \
    X(TO_BYTE, a)                                                                           \
    X(QUANTISE_TO_BYTE, vec_min(vec_max(vec_round(a / b) + c, alpha), beta))

// The same for single int64 values. `x` and `y` are `a` and `b` as unsigned numbers, whose overflow is defined.
// INT_WRAP wraps `a` into the range from `alpha` to `alpha + beta - 1`.
#define CPU_INTEGER_OPERATIONS(X)                                                           \
    X(INT_MOVE, a)                                                                          \
    X(INT_ADD, (int64_t)(x + y))                                                            \
    X(INT_SUBTRACT, (int64_t)(x - y))                                                       \
    X(INT_MULTIPLY, (int64_t)(x * y))                                                       \
    X(INT_DIVIDE, b == 0 ? 0 : b == -1 ? (int64_t)-x : a / b)                               \
    X(INT_REMAINDER, b == 0 || b == -1 ? 0 : a % b)                                         \
    X(INT_MODULO, floored_modulo(a, b))                                                     \
    X(INT_MAXIMUM, fr_max(a, b))                                                            \
    X(INT_MINIMUM, fr_min(a, b))                                                            \
    X(INT_NEGATE, (int64_t)-x)                                                              \
    X(INT_ABS, (int64_t)(a < 0 ? -x : x))                                                   \
    X(INT_AND, a & b)                                                                       \
    X(INT_OR, a | b)                                                                        \
    X(INT_XOR, a ^ b)                                                                       \
    X(INT_WRAP, (int64_t)((x - (uint64_t)low) & mask) + low)

// Instructions whose operands and result differ in type.
#define CPU_MIXED_OPERATIONS(X)                                                                                 \
    X(INT_LESS) X(INT_LESS_OR_EQUAL) X(INT_EQUAL) X(INT_SELECT) X(INT_TO_FLOAT) X(FLOAT_TO_INT)                   \
    X(FROM_INT32) X(TO_INT32)
// clang-format on

#define CPU_DECLARE_OPERATION(name, ...) CPU_OP_##name,
#define CPU_DECLARE_MIXED(name) CPU_OP_##name,

typedef enum cpu_operation {
    CPU_OP_ACTIVATE,
    CPU_FLOAT_OPERATIONS(CPU_DECLARE_OPERATION) CPU_INTEGER_OPERATIONS(CPU_DECLARE_OPERATION)
        CPU_MIXED_OPERATIONS(CPU_DECLARE_MIXED)
} cpu_operation;

// The operands and the result are indices of slots. Operands that an operation lacks repeat the first.
typedef struct cpu_instruction {
    cpu_operation operation;
    int result, operands[3];
    fr_activation_kind activation;
    float alpha, beta;
} cpu_instruction;

#define CPU_UNIFORM_FLOATS 16

// The memory of one register or operand. A uniform slot holds a constant, as CPU_UNIFORM_FLOATS copies of one float.
// Only the float instructions and ACTIVATE know that, so the others must not read more elements from it.
typedef struct cpu_slot {
    void *data;
    bool is_uniform;
} cpu_slot;

typedef struct cpu_elementwise_kernels {
    // No result may overlap its operands.
    void (*run)(const cpu_instruction *code, int length, const cpu_slot *slots, int64_t count);
} cpu_elementwise_kernels;

#endif
