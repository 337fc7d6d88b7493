// The element-wise operators that `cpu` takes. Each is one row here, from which its converter and its rule for emitting
// instructions are derived, and for a formula its kernels too.
#ifndef CPU_CONVERTERS_ELEMENTWISE_TABLE_H
#define CPU_CONVERTERS_ELEMENTWISE_TABLE_H

// clang-format off
// Functions of one float that have no attributes: the name, and the result for a vector `a` of float32 or float64. A
// formula may use `zero`, `one`, C's arithmetic and the functions of vector/real_functions.h and vector/real_type.h. It
// becomes the instruction CPU_OP_name.
#define CPU_FORMULA_OPS(X)                                                          \
    X(Acos, real_acos(a))                                                           \
    X(Acosh, real_acosh(a))                                                         \
    X(Asin, real_asin(a))                                                           \
    X(Asinh, real_asinh(a))                                                         \
    X(Atan, real_atan(a))                                                           \
    X(Atanh, real_atanh(a))                                                         \
    X(Ceil, -real_floor(-a))                                                        \
    X(Cos, real_cos(a))                                                             \
    X(Cosh, real_cosh(a))                                                           \
    X(Erf, real_erf(a))                                                             \
    X(Exp, real_exp(a))                                                             \
    X(Expm1, real_expm1(a))                                                         \
    X(Floor, real_floor(a))                                                         \
    X(Log, real_log(a))                                                             \
    X(Log1p, real_log1p(a))                                                         \
    X(Mish, real_mish(a))                                                           \
    X(Reciprocal, one / a)                                                          \
    X(Round, real_round(a))                                                         \
    X(Sin, real_sin(a))                                                             \
    X(Sinh, real_sinh(a))                                                           \
    X(Softplus, real_softplus(a))                                                   \
    X(Softsign, a / (real_abs(a) + one))                                            \
    X(Sqrt, real_sqrt(a))                                                           \
    X(Tan, real_tan(a))

// The other operators: the name, the function in elementwise_ops.c that emits it, and the instruction that this
// function is to use. The instruction is the same for every element type.
#define CPU_EMITTED_OPS(X)                                                          \
    X(Abs, unary, CPU_OP_ABS)                                                       \
    X(Add, fold, CPU_OP_ADD)                                                        \
    X(And, fold, CPU_OP_AND)                                                        \
    X(BatchNormalization, fr_cpu_emit_batch_norm)                                   \
    X(BitShift, shift)                                                              \
    X(BitwiseAnd, fold, CPU_OP_AND)                                                 \
    X(BitwiseNot, bitwise_not)                                                      \
    X(BitwiseOr, fold, CPU_OP_OR)                                                   \
    X(BitwiseXor, fold, CPU_OP_XOR)                                                 \
    X(Cast, cast)                                                                   \
    X(Celu, elu)                                                                    \
    X(Clip, clip)                                                                   \
    X(DequantizeLinear, fr_cpu_emit_quantiser)                                      \
    X(Div, fold, CPU_OP_DIVIDE)                                                     \
    X(Elu, elu)                                                                     \
    X(Equal, fold, CPU_OP_EQUAL)                                                    \
    X(Gelu, activation)                                                             \
    X(Greater, swapped, CPU_OP_LESS)                                                \
    X(GreaterOrEqual, swapped, CPU_OP_LESS_OR_EQUAL)                                \
    X(HardSigmoid, activation)                                                      \
    X(HardSwish, activation)                                                        \
    X(IsInf, is_infinite, CPU_OP_EQUALS_EITHER)                                     \
    X(IsNaN, unary, CPU_OP_IS_NAN)                                                  \
    X(LeakyRelu, activation)                                                        \
    X(Less, fold, CPU_OP_LESS)                                                      \
    X(LessOrEqual, fold, CPU_OP_LESS_OR_EQUAL)                                      \
    X(Max, fold, CPU_OP_MAXIMUM)                                                    \
    X(Mean, mean, CPU_OP_ADD)                                                       \
    X(Min, fold, CPU_OP_MINIMUM)                                                    \
    X(Mod, modulo)                                                                  \
    X(Mul, fold, CPU_OP_MULTIPLY)                                                   \
    X(Neg, unary, CPU_OP_NEGATE)                                                    \
    X(Not, against_zero, CPU_OP_EQUAL)                                              \
    X(Or, fold, CPU_OP_OR)                                                          \
    X(PRelu, fold, CPU_OP_PRELU)                                                    \
    X(Pow, power)                                                                   \
    X(QuantizeLinear, fr_cpu_emit_quantiser)                                        \
    X(Relu, relu)                                                                   \
    X(Selu, selu)                                                                   \
    X(Shrink, shrink)                                                               \
    X(Sigmoid, activation)                                                          \
    X(Sign, unary, CPU_OP_SIGN)                                                     \
    X(Sub, fold, CPU_OP_SUBTRACT)                                                   \
    X(Sum, fold, CPU_OP_ADD)                                                        \
    X(Swish, activation)                                                            \
    X(Tanh, activation)                                                             \
    X(ThresholdedRelu, thresholded_relu)                                            \
    X(Where, where)                                                                 \
    X(Xor, fold, CPU_OP_UNEQUAL)

// clang-format on

#endif
