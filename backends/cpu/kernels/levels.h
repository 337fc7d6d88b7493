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

typedef struct cpu_level_arithmetic {
    cpu_levels a, b, result;
    bool multiplies;     // or else adds
    float factors[2];    // of a and of b, over the result's scale; for a product, the first has both
    float safe_distance; // a result that is this near to a whole number rounds alike with the factors
} cpu_level_arithmetic;

typedef struct cpu_levels_kernels {
    void (*combine)(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, uint8_t *result,
                    int64_t count);
    void (*look_up)(const uint8_t table[256], const uint8_t *bytes, uint8_t *result, int64_t count);
} cpu_levels_kernels;

#endif
