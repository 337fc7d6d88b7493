// The kernels of the instructions on floats, for the type that CPU_REAL_BITS names (see vector/real_type.h).
#ifndef CPU_KERNELS_ELEMENTWISE_REALS_H
#define CPU_KERNELS_ELEMENTWISE_REALS_H

#include "cpu/kernels/elementwise_loops.h"
#include "cpu/vector/real_functions.h"

// clang-format off
// Each line has an instruction's name, and its result for vectors.
#define ARITHMETIC(X)                                                                                       \
    CPU_FORMULA_OPS(X)                                                                                      \
    X(ADD, a + b)                                                                                           \
    X(SUBTRACT, a - b)                                                                                      \
    X(MULTIPLY, a * b)                                                                                      \
    X(DIVIDE, a / b)                                                                                        \
    X(MULTIPLY_ADD, real_fma(a, b, c))                                                                      \
    X(NEGATE, -a)                                                                                           \
    X(ABS, real_abs(a))                                                                                     \
    X(SIGN, real_select(real_less(zero, real_abs(a)), real_with_sign(one, a), a))                           \
    X(MAXIMUM, real_max_or_nan(a, b))                                                                       \
    X(MINIMUM, real_min_or_nan(a, b))                                                                       \
    X(CLIP, real_clamp(a, b, c))                                                                            \
    X(PRELU, real_select(real_less(a, zero), a * b, a))                                                     \
    X(THRESHOLD, real_select(real_less(alpha, a), a, zero))                                                 \
    X(SHRINK, real_select(real_less(a, -alpha), a + beta, real_select(real_less(alpha, a), a - beta, zero))) \
    X(REMAINDER, real_fmod(a, b))                                                                           \
    X(MODULO, real_modulo(a, b))                                                                            \
    X(POWER, real_pow(a, b))                                                                                \
    X(POWER_ONE_HALF, real_pow_one_half(a))                                                                 \
    X(ELU, real_select(real_less(a, zero), alpha * real_expm1(beta * a), a))

// The same for single elements.
#define COMPARISONS(X)                                                                                      \
    X(EQUAL, a == b)                                                                                        \
    X(UNEQUAL, a != b)                                                                                      \
    X(LESS, a < b)                                                                                          \
    X(LESS_OR_EQUAL, a <= b)                                                                                \
    X(IS_NAN, a != a)                                                                                       \
    X(EQUALS_EITHER, (a == b) | (a == c))

#define ACTIVATIONS(X)                                                                                      \
    X(IDENTITY) X(CLAMP) X(LEAKY_RELU) X(HARD_SIGMOID) X(HARD_SWISH) X(SIGMOID) X(SWISH) X(TANH) X(GELU) X(GELU_TANH)
// clang-format on

#define REAL_KERNEL(name, family, vectors, formula) \
    VECTOR_KERNEL(name, family, real_number, real_number, vectors, real_load(as), formula)
#define DEFINE_ARITHMETIC(name, formula) \
    REAL_KERNEL(run_##name, REAL_BY_TYPE(vec, dvec), CPU_OP_##name < CPU_OP_FIRST_COSTLY ? 4 : 2, formula)
#define DEFINE_COMPARISON(name, formula) SCALAR_KERNEL(run_##name, real_number, real_number, uint8_t, formula)
#define DEFINE_ACTIVATION(kind) \
    REAL_KERNEL(run_##kind, REAL_BY_TYPE(vec, dvec), 2, real_activate(a, FR_ACT_##kind, alpha, beta))
ARITHMETIC(DEFINE_ARITHMETIC)
COMPARISONS(DEFINE_COMPARISON)
ACTIVATIONS(DEFINE_ACTIVATION)

#define OPERATION_ENTRY(name, formula) [CPU_OP_##name] = run_##name,
#define ACTIVATION_ENTRY(kind) [CPU_OP_ACTIVATE + FR_ACT_##kind] = run_##kind,
// The entries of a kernel_row.
#define REAL_KERNELS ARITHMETIC(OPERATION_ENTRY) COMPARISONS(OPERATION_ENTRY) ACTIVATIONS(ACTIVATION_ENTRY)

#endif
