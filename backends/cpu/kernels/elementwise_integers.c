// The kernels of the instructions on integers and booleans, and on the bits of 16-bit floats.
#include "cpu/kernels/elementwise_loops.h"

#define BITS(T) (8 * sizeof(T))
#define IS_NEGATIVE(T, x) (CPU_IS_SIGNED(T) && (x) < (T){0})

// clang-format off
// Each line has an instruction's name, its result's type, and its result. These give the same bits for signed types.
#define BY_WIDTH(X, name, T, W)                                                                             \
    X(name, T, ADD, T, (W)a + (W)b)                                                                         \
    X(name, T, SUBTRACT, T, (W)a - (W)b)                                                                    \
    X(name, T, MULTIPLY, T, (W)a * (W)b)                                                                    \
    X(name, T, NEGATE, T, -(W)a)                                                                            \
    X(name, T, AND, T, a & b)                                                                               \
    X(name, T, OR, T, a | b)                                                                                \
    X(name, T, XOR, T, a ^ b)                                                                               \
    X(name, T, SHIFT_LEFT, T, b < BITS(T) ? (W)a << (b & (BITS(T) - 1)) : 0)                                \
    X(name, T, EQUAL, uint8_t, a == b)                                                                      \
    X(name, T, UNEQUAL, uint8_t, a != b)

#define BY_TYPE(X, name, T, W)                                                                              \
    X(name, T, ABS, T, IS_NEGATIVE(T, a) ? -(W)a : (W)a)                                                    \
    X(name, T, SIGN, T, IS_NEGATIVE(T, a) ? (T)-1 : (T)(a != 0))                                            \
    X(name, T, MAXIMUM, T, larger_##name(a, b))                                                             \
    X(name, T, MINIMUM, T, smaller_##name(a, b))                                                            \
    X(name, T, CLIP, T, smaller_##name(larger_##name(a, b), c))                                             \
    X(name, T, PRELU, T, IS_NEGATIVE(T, a) ? (W)a * (W)b : (W)a)                                            \
    X(name, T, SHIFT_RIGHT, T, shifted_right_##name(a, b))                                                  \
    X(name, T, LESS, uint8_t, a < b)                                                                        \
    X(name, T, LESS_OR_EQUAL, uint8_t, a <= b)

// Given a function for the quotient.
#define DIVISIONS(X, name, T)                                                                               \
    X(name, T, DIVIDE, QUOTIENT_OF) X(name, T, REMAINDER, REMAINDER_OF) X(name, T, MODULO, MODULO_OF)
#define QUOTIENT_OF(name, quotient) (quotient)
#define REMAINDER_OF(name, quotient) remainder_##name(a, b, quotient)
#define MODULO_OF(name, quotient) with_sign_of_divisor_##name(remainder_##name(a, b, quotient), b)

#define ON_BOOLEANS(X)                                                                                      \
    X(boolean, uint8_t, AND, uint8_t, smaller_u8(smaller_u8(a, b), 1))                                         \
    X(boolean, uint8_t, OR, uint8_t, smaller_u8(a | b, 1))                                                     \
    X(boolean, uint8_t, EQUAL, uint8_t, smaller_u8(a, 1) ^ smaller_u8(b, 1) ^ 1)                               \
    X(boolean, uint8_t, UNEQUAL, uint8_t, smaller_u8(a, 1) ^ smaller_u8(b, 1))

// Given the bits of infinity and of 1.
#define ON_HALVES(X, name, infinity, one)                                                                   \
    X(name, int16_t, ABS, int16_t, a & INT16_MAX)                                                           \
    X(name, int16_t, NEGATE, int16_t, a ^ INT16_MIN)                                                        \
    X(name, int16_t, SIGN, int16_t, (uint16_t)((a & INT16_MAX) - 1) < (infinity) ? (a & INT16_MIN) | (one) : a) \
    X(name, int16_t, IS_NAN, uint8_t, (int16_t)(a & INT16_MAX) > (infinity))                                \
    X(name, int16_t, EQUALS_EITHER, uint8_t, (a == b) | (a == c))
// clang-format on

// No processor divides vectors of integers, but a quotient of floats that hold the operands exactly is never rounded up
// to the next whole number. So float32 serves up to 16 bits, and float64 for 32.
#define DEFINE_HELPERS(name, T, dtype, W, lowest, highest)                             \
    VEC_INLINE T larger_##name(T a, T b) {                                             \
        return a < b ? b : a;                                                          \
    }                                                                                  \
    VEC_INLINE T smaller_##name(T a, T b) {                                            \
        return b < a ? b : a;                                                          \
    }                                                                                  \
    VEC_INLINE T shifted_right_##name(T a, T b) {                                      \
        const T shifted = (T)(a >> ((W)b < BITS(T) ? (W)b : (W)BITS(T) - 1));          \
        return CPU_IS_SIGNED(T) || (W)b < BITS(T) ? shifted : 0;                       \
    }                                                                                  \
    VEC_INLINE T remainder_##name(T a, T b, T quotient) {                              \
        return b ? (T)((W)a - (W)quotient * (W)b) : 0;                                 \
    }                                                                                  \
    VEC_INLINE T with_sign_of_divisor_##name(T rest, T b) {                            \
        return (T)((W)rest + (rest != 0 && IS_NEGATIVE(T, (T)(rest ^ b)) ? (W)b : 0)); \
    }
CPU_INTEGER_TYPES(DEFINE_HELPERS)

VEC_INLINE int32_t short_quotient(int32_t a, int32_t b) {
    return (int32_t)((float)(b ? a : 0) / (float)(b ? b : 1));
}

VEC_INLINE int32_t signed_quotient(int32_t a, int32_t b) {
    const double quotient = (double)(b ? a : 0) / (double)(b ? b : 1);
    return (int32_t)(quotient > INT32_MAX ? INT32_MIN : quotient);
}

VEC_INLINE uint32_t unsigned_quotient(uint32_t a, uint32_t b) {
    return (uint32_t)((double)(b ? a : 0) / (double)(b ? b : 1));
}

#define DEFINE(name, T, operation, R, formula) SCALAR_KERNEL(operation##_##name, T, T, R, formula)
#define DEFINE_DIVISION(name, T, operation, of)                          \
    SCALAR_KERNEL(operation##_##name, T, T, T,                           \
                  of(name, sizeof(T) < 4      ? (T)short_quotient(a, b)  \
                           : CPU_IS_SIGNED(T) ? (T)signed_quotient(a, b) \
                                              : (T)unsigned_quotient(a, b)))
// 64-bit operands are usually small, and then they are divided as 32-bit ones.
#define DEFINE_LONG_DIVISION(name, T, operation, of)                                    \
    VEC_INLINE int32_t small_##operation##_##name(int32_t a, int32_t b) {               \
        return of(i32, signed_quotient(a, b));                                          \
    }                                                                                   \
    GUARDED_KERNEL(operation##_##name, T, T, uint64_t, IS_LARGE(T, a) | IS_LARGE(T, b), \
                   small_##operation##_##name((int32_t)a, (int32_t)b),                  \
                   of(name, b == 0                           ? 0                        \
                            : CPU_IS_SIGNED(T) && b == (T)-1 ? (T) - (uint64_t)a        \
                                                             : a / b))
#define DEFINE_BY_WIDTH(name, T, dtype, W, ...) BY_WIDTH(DEFINE, name, T, W)
#define DEFINE_BY_TYPE(name, T, dtype, W, ...) BY_TYPE(DEFINE, name, T, W)
CPU_UNSIGNED_TYPES(DEFINE_BY_WIDTH)
CPU_INTEGER_TYPES(DEFINE_BY_TYPE)
ON_BOOLEANS(DEFINE)
ON_HALVES(DEFINE, f16, 0x7c00, 0x3c00)
ON_HALVES(DEFINE, bf16, 0x7f80, 0x3f80)
DIVISIONS(DEFINE_DIVISION, i8, int8_t)
DIVISIONS(DEFINE_DIVISION, u8, uint8_t)
DIVISIONS(DEFINE_DIVISION, i16, int16_t)
DIVISIONS(DEFINE_DIVISION, u16, uint16_t)
DIVISIONS(DEFINE_DIVISION, i32, int32_t)
DIVISIONS(DEFINE_DIVISION, u32, uint32_t)
DIVISIONS(DEFINE_LONG_DIVISION, i64, int64_t)
DIVISIONS(DEFINE_LONG_DIVISION, u64, uint64_t)

// The exponent's bits are taken from the lowest. A negative exponent leaves only the bases 1 and -1 a result but 0.
VEC_INLINE uint64_t wrapped_power(uint64_t base, uint64_t exponent, bool is_negative) {
    if (is_negative) return base == 1 || base == UINT64_MAX ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

KERNEL(POWER_i64) {
    ONE_BY_ONE(int64_t, int64_t, wrapped_power((uint64_t)a, (uint64_t)b, b < 0));
}

KERNEL(POWER_u64) {
    ONE_BY_ONE(uint64_t, uint64_t, wrapped_power(a, b, false));
}

VECTOR_KERNEL(DEQUANTISE_u8, vec, uint8_t, float, 4, vec_load_bytes(as, false), (a - c) * b)
VECTOR_KERNEL(DEQUANTISE_i8, vec, uint8_t, float, 4, vec_load_bytes(as, true), (a - c) * b)
SCALAR_KERNEL(DEQUANTISE_i32, int32_t, float, float, ((float)a - c) * b)

#define ENTRY(name, T, operation, ...) [CPU_OP_##operation] = operation##_##name,
#define ROW(name, T, unsigned_name, ...)                                                                  \
    static const kernel_row name##_row = {BY_WIDTH(ENTRY, unsigned_name, T, T) BY_TYPE(ENTRY, name, T, T) \
                                              DIVISIONS(ENTRY, name, T) __VA_ARGS__};
ROW(i8, int8_t, u8, [CPU_OP_DEQUANTISE] = DEQUANTISE_i8)
ROW(u8, uint8_t, u8, [CPU_OP_DEQUANTISE] = DEQUANTISE_u8)
ROW(i16, int16_t, u16, )
ROW(u16, uint16_t, u16, )
ROW(i32, int32_t, u32, [CPU_OP_DEQUANTISE] = DEQUANTISE_i32)
ROW(u32, uint32_t, u32, )
ROW(i64, int64_t, u64, [CPU_OP_POWER] = POWER_i64)
ROW(u64, uint64_t, u64, [CPU_OP_POWER] = POWER_u64)
static const kernel_row bool_row = {ON_BOOLEANS(ENTRY)};
static const kernel_row f16_row = {ON_HALVES(ENTRY, f16, , )}, bf16_row = {ON_HALVES(ENTRY, bf16, , )};

#define ROW_OF(name, T, dtype, ...) [dtype] = name##_row,
cpu_instruction_fn CPU_KERNELS(integer_instruction)(cpu_operation operation, ferrule_dtype type) {
    static const cpu_instruction_fn *const rows[FR_DTYPE_COUNT] = {[FERRULE_BOOL] = bool_row,
                                                                   [FERRULE_FLOAT16] = f16_row,
                                                                   [FERRULE_BFLOAT16] = bf16_row,
                                                                   CPU_INTEGER_TYPES(ROW_OF)};
    return rows[type] ? rows[type][operation] : NULL;
}
