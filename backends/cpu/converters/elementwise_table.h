// The element-wise operators that `cpu` takes. Each is one row here, from which its converter and its rule for emitting
// instructions are derived, and for a formula its kernel too.
#ifndef CPU_CONVERTERS_ELEMENTWISE_TABLE_H
#define CPU_CONVERTERS_ELEMENTWISE_TABLE_H

// clang-format off
// Operators on floats that have no attributes: the name, and the result for vectors of the inputs `a`, `b` and `c`.
// A formula may use `zero`, `one`, C's arithmetic and the functions of vector/. It becomes the instruction CPU_OP_name.
#define CPU_FORMULA_OPS(X)                                                          \
    X(Ceil, -vec_floor(-a))                                                         \
    X(Cos, sine(a, 1))                                                              \
    X(Erf, vec_erf(a))                                                              \
    X(Exp, vec_exp(a))                                                              \
    X(Expm1, vec_expm1(a))                                                          \
    X(Floor, vec_floor(a))                                                          \
    X(IsNaN, vec_select(vec_equal(a, a), zero, one))                                \
    X(Log, vec_log(a))                                                              \
    X(Log1p, vec_log1p(a))                                                          \
    X(Mish, vec_mish(a))                                                            \
    X(PRelu, vec_select(vec_less(a, zero), a * b, a))                               \
    X(Reciprocal, one / a)                                                          \
    X(Round, vec_round(a))                                                          \
    X(Sign, vec_select(vec_less(zero, vec_abs(a)), vec_with_sign(one, a), a))       \
    X(Sin, sine(a, 0))                                                              \
    X(Softplus, vec_softplus(a))                                                    \
    X(Softsign, a / (vec_abs(a) + one))                                             \
    X(Sqrt, vec_sqrt(a))

// The other operators, grouped by the types that their first input may have: the name, the function in
// elementwise_ops.c that emits it, and the instructions that this function is to use on floats and on integers.
#define CPU_FLOAT_OPS(X)                                                            \
    X(BatchNormalization, batch_norm, CPU_OP_MULTIPLY_ADD)                          \
    X(Celu, elu, CPU_OP_ELU)                                                        \
    X(Elu, elu, CPU_OP_ELU)                                                         \
    X(Gelu, activation)                                                             \
    X(HardSigmoid, activation)                                                      \
    X(HardSwish, activation)                                                        \
    X(IsInf, is_infinite, CPU_OP_ABS)                                               \
    X(LeakyRelu, activation)                                                        \
    X(Mean, mean, CPU_OP_ADD)                                                       \
    X(Pow, power)                                                                   \
    X(Relu, activation)                                                             \
    X(Selu, selu, CPU_OP_ELU)                                                       \
    X(Sigmoid, activation)                                                          \
    X(Sum, fold, CPU_OP_ADD)                                                        \
    X(Swish, activation)                                                            \
    X(Tanh, activation)                                                             \
    X(ThresholdedRelu, thresholded_relu, CPU_OP_LESS)

#define CPU_INTEGER_OPS(X)                                                          \
    X(BitwiseAnd, fold, .on_integers = CPU_OP_INT_AND)                              \
    X(BitwiseOr, fold, .on_integers = CPU_OP_INT_OR)                                \
    X(BitwiseXor, fold, .on_integers = CPU_OP_INT_XOR)                              \
    X(Mod, modulo)

#define CPU_NUMBER_OPS(X)                                                           \
    X(Abs, unary, CPU_OP_ABS, CPU_OP_INT_ABS)                                       \
    X(Add, fold, CPU_OP_ADD, CPU_OP_INT_ADD)                                        \
    X(Div, fold, CPU_OP_DIVIDE, CPU_OP_INT_DIVIDE)                                  \
    X(Mul, fold, CPU_OP_MULTIPLY, CPU_OP_INT_MULTIPLY)                              \
    X(Neg, unary, CPU_OP_NEGATE, CPU_OP_INT_NEGATE)                                 \
    X(Sub, fold, CPU_OP_SUBTRACT, CPU_OP_INT_SUBTRACT)

#define CPU_LOGICAL_OPS(X)                                                          \
    X(And, fold, CPU_OP_MULTIPLY)                                                   \
    X(Not, against_zero, CPU_OP_EQUAL)                                              \
    X(Or, fold, CPU_OP_MAXIMUM)                                                     \
    X(Xor, fold, CPU_OP_UNEQUAL)

#define CPU_ANY_TYPE_OPS(X)                                                         \
    X(Cast, cast)                                                                   \
    X(Clip, clip)                                                                   \
    X(Equal, fold, CPU_OP_EQUAL, CPU_OP_INT_EQUAL)                                  \
    X(Greater, swapped, CPU_OP_LESS, CPU_OP_INT_LESS)                               \
    X(GreaterOrEqual, swapped, CPU_OP_LESS_OR_EQUAL, CPU_OP_INT_LESS_OR_EQUAL)      \
    X(Less, fold, CPU_OP_LESS, CPU_OP_INT_LESS)                                     \
    X(LessOrEqual, fold, CPU_OP_LESS_OR_EQUAL, CPU_OP_INT_LESS_OR_EQUAL)            \
    X(Max, fold, CPU_OP_MAXIMUM, CPU_OP_INT_MAXIMUM)                                \
    X(Min, fold, CPU_OP_MINIMUM, CPU_OP_INT_MINIMUM)                                \
    X(Where, where, CPU_OP_SELECT, CPU_OP_INT_SELECT)

#define CPU_QUANTISER_OPS(X)                                                        \
    X(DequantizeLinear, quantiser, CPU_OP_DEQUANTISE)                               \
    X(QuantizeLinear, quantiser, CPU_OP_QUANTISE)

// clang-format on

#endif
