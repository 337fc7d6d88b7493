#define CPU_REAL_BITS 64
#include "cpu/kernels/elementwise_reals.h"

// Keeps 14 bits, and sets the last of them if any later one was set. That is at least two more than a 16-bit float has,
// and float32 holds them as far down as bfloat16 reaches.
VEC_INLINE float rounded_to_odd(double x) {
    const uint64_t dropped = (UINT64_C(1) << 39) - 1;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits = (bits | ((bits & dropped) + dropped)) & ~dropped;
    memcpy(&x, &bits, sizeof x);
    return (float)x;
}
SCALAR_KERNEL(round_to_odd, double, double, float, rounded_to_odd(a))

const kernel_row CPU_KERNELS(float64_instructions) = {[CPU_OP_ROUND_TO_ODD] = round_to_odd, REAL_KERNELS};
