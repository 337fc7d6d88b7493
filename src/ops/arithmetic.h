// What it means to combine two numbers, for element-wise operators, reductions, scans and scatters alike.
#ifndef FR_OPS_ARITHMETIC_H
#define FR_OPS_ARITHMETIC_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef enum fr_operation {
    FR_ADD,
    FR_SUB,
    FR_MUL,
    FR_DIV,
    FR_MOD,  // the remainder has the divisor's sign
    FR_FMOD, // it has the dividend's
    FR_POW,
    FR_PRELU,
    FR_MAX,
    FR_MIN,
    FR_EQUAL,
    FR_LESS,
    FR_LESS_OR_EQUAL,
    FR_GREATER,
    FR_GREATER_OR_EQUAL,
    FR_AND,
    FR_OR,
    FR_XOR,
    FR_SHIFT_LEFT,
    FR_SHIFT_RIGHT,
} fr_operation;

// A NaN wins both FR_MAX and FR_MIN.
static inline __attribute__((always_inline)) double fr_combine_reals(fr_operation operation, double a, double b) {
    switch (operation) {
    case FR_ADD: return a + b;
    case FR_SUB: return a - b;
    case FR_MUL: return a * b;
    case FR_DIV: return a / b;
    case FR_MOD: {
        double rest = fmod(a, b);
        return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
    }
    case FR_FMOD: return fmod(a, b);
    case FR_POW: return b == 2 ? a * a : pow(a, b);
    case FR_PRELU: return a < 0 ? a * b : a;
    case FR_MAX: return a >= b || isnan(a) ? a : b;
    case FR_MIN: return a <= b || isnan(a) ? a : b;
    case FR_EQUAL: return a == b;
    case FR_LESS: return a < b;
    case FR_LESS_OR_EQUAL: return a <= b;
    case FR_GREATER: return a > b;
    case FR_GREATER_OR_EQUAL: return a >= b;
    default: return NAN;
    }
}

static inline int64_t fr_int_power(int64_t base, int64_t exponent, bool is_unsigned) {
    if (exponent < 0 && !is_unsigned && base != 1 && base != -1) return 0;
    uint64_t result = 1, square = (uint64_t)base;
    for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, square *= square) {
        if (rest & 1) result *= square;
    }
    return (int64_t)result;
}

static inline int64_t fr_int_quotient(int64_t a, int64_t b, bool is_unsigned) {
    if (b == 0) return 0;
    if (is_unsigned) return (int64_t)((uint64_t)a / (uint64_t)b);
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

static inline int64_t fr_int_remainder(int64_t a, int64_t b, bool is_unsigned) {
    if (b == 0) return 0;
    if (is_unsigned) return (int64_t)((uint64_t)a % (uint64_t)b);
    return b == -1 ? 0 : a % b;
}

static inline bool fr_int_less(int64_t a, int64_t b, bool is_unsigned) {
    return is_unsigned ? (uint64_t)a < (uint64_t)b : a < b;
}

// Results wrap round, and a quotient or remainder by zero is zero. `is_unsigned` matters only for uint64.
static inline __attribute__((always_inline)) int64_t fr_combine_ints(fr_operation operation, int64_t a, int64_t b,
                                                                     bool is_unsigned) {
    uint64_t x = (uint64_t)a, y = (uint64_t)b;
    switch (operation) {
    case FR_ADD: return (int64_t)(x + y);
    case FR_SUB: return (int64_t)(x - y);
    case FR_MUL: return (int64_t)(x * y);
    case FR_DIV: return fr_int_quotient(a, b, is_unsigned);
    case FR_MOD: {
        int64_t rest = fr_int_remainder(a, b, is_unsigned);
        return !is_unsigned && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    }
    case FR_FMOD: return fr_int_remainder(a, b, is_unsigned);
    case FR_POW: return fr_int_power(a, b, is_unsigned);
    case FR_PRELU: return fr_int_less(a, 0, is_unsigned) ? (int64_t)(x * y) : a;
    case FR_MAX: return fr_int_less(a, b, is_unsigned) ? b : a;
    case FR_MIN: return fr_int_less(b, a, is_unsigned) ? b : a;
    case FR_EQUAL: return a == b;
    case FR_LESS: return fr_int_less(a, b, is_unsigned);
    case FR_LESS_OR_EQUAL: return !fr_int_less(b, a, is_unsigned);
    case FR_GREATER: return fr_int_less(b, a, is_unsigned);
    case FR_GREATER_OR_EQUAL: return !fr_int_less(a, b, is_unsigned);
    case FR_AND: return a & b;
    case FR_OR: return a | b;
    case FR_XOR: return a ^ b;
    case FR_SHIFT_LEFT: return y < 64 ? (int64_t)(x << y) : 0;
    case FR_SHIFT_RIGHT: return is_unsigned ? (y < 64 ? (int64_t)(x >> y) : 0) : a >> (y < 64 ? y : 63);
    }
    return 0;
}

#endif
