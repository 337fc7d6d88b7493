// Element-wise operators from quantised bytes to quantised bytes, with each rounding of the formula that they stand
// for.
#ifndef CPU_KERNELS_LEVELS_H
#define CPU_KERNELS_LEVELS_H

#include <stdbool.h>
#include <stdint.h>

// A byte b stands for ((b ^ flip) - zero) * scale. `flip` makes an int8 into a uint8, which `zero` is too.
typedef struct cpu_levels {
    float scale;
    uint8_t zero, flip;
} cpu_levels;

// A quicker way to a sum: (a * factors[0] + b * factors[1] + offset) >> fraction_bits, on the bytes as uint8. Before
// the shift, that is the formula's quotient plus a half, less something strictly between 0 and twice the error below.
typedef struct cpu_fixed_sum {
    uint32_t factors[2], offset;
    int fraction_bits;
} cpu_fixed_sum;

// In the last place. Rounding the two factors makes at most 255, and the formula's roundings of a number below 2^30 at
// most 192.
#define CPU_FIXED_SUM_ERROR 512

typedef struct cpu_level_arithmetic {
    cpu_levels a, b, result;
    bool multiplies; // or else adds
    cpu_fixed_sum fixed;
} cpu_level_arithmetic;

typedef struct cpu_levels_kernels {
    void (*combine)(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, uint8_t *result,
                    int64_t count);
    void (*look_up)(const uint8_t table[256], const uint8_t *bytes, uint8_t *result, int64_t count);
} cpu_levels_kernels;

#endif
