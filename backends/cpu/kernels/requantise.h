// The epilogue of every integer GEMM and convolution. It turns int32 sums into the step's result:
//
//   x = sum * scale + bias
//   x += (addend - zero) * its scale           a quantised residual, here or after the activation
//   x = activation(x), with any float residual
//   byte = clamp(round(x / divisor) + zero, lowest, highest)
//
// Arrays have an entry for each column of the result. Those of floats are padded by a vector, and those of bytes by
// CPU_MAX_PANEL_WIDTH entries.
#ifndef CPU_KERNELS_REQUANTISE_H
#define CPU_KERNELS_REQUANTISE_H

#include "cpu/kernels/gemm.h"

// Flipping it adds 128 to an int8, or takes 128 from a uint8.
#define CPU_SIGN_BIT 0x80

typedef enum cpu_integer_output { CPU_OUT_INT32, CPU_OUT_FLOAT, CPU_OUT_QUANTISED } cpu_integer_output;

// When a quantised residual is added. The last two are only for CPU_OUT_QUANTISED.
typedef enum cpu_addend_place {
    CPU_NO_ADDEND,
    CPU_ADDEND_BEFORE_ACTIVATION,
    CPU_ADDEND_AFTER_ACTIVATION,
    CPU_ADDEND_AFTER_ROUNDING, // see cpu_rounded_sum
} cpu_addend_place;

typedef struct cpu_byte_addend {
    cpu_addend_place place;
    const uint8_t *bytes; // laid out as the result, with its own stride
    int64_t stride;
    bool is_signed;
    int32_t zero;
    const float *scale;
} cpu_byte_addend;

// A residual connection in a QDQ model, which quantises x both before and after the addition. With q the first of
// those, less its zero point and clamped to these limits, the value that becomes a byte is
//
//   ((q + offset) * scale + the addend's value) / divisor
//
// Each operation is rounded as in the graph, because such sums often land exactly on ties. The addend has one scale,
// and the value must be within the range of int32.
typedef struct cpu_rounded_sum {
    float lowest, highest, offset, scale, divisor;
} cpu_rounded_sum;

// The zero point and the limits are those of uint8. For int8 they are 128 too high, and `flip` is CPU_SIGN_BIT.
typedef struct cpu_byte_range {
    uint8_t zero, flip;
    const uint8_t *lowest, *highest;
} cpu_byte_range;

typedef struct cpu_requantise {
    cpu_integer_output result; // the sum, x or the byte
    const float *scale, *bias;
    cpu_byte_addend addend;
    cpu_epilogue epilogue;
    // NULL if the divisor has been folded into the scales and the bias, which needs an empty `epilogue`, and x
    // within the range of int32 whatever the sums are.
    const float *divisor;
    bool is_inverted; // `divisor` holds inverses, since multiplying is faster
    cpu_rounded_sum rounded_sum;
    cpu_byte_range range;
    void *c;
    int64_t c_stride;
} cpu_requantise;

#endif
