#define CPU_REAL_BITS 32
#include "cpu/kernels/elementwise_reals.h"
#include "cpu/vector/truncate.h"

// NaN gives the lowest level.
VEC_INLINE vec quantised(vec x, vec scale, vec zero_point, vec lowest, vec highest) {
    return vec_min(vec_max(vec_round(x / scale) + zero_point, lowest), highest);
}

KERNEL(quantise_to_byte) {
    const vec lowest = vec_splat((float)instruction->alpha), highest = vec_splat((float)instruction->beta);
    FOR_EACH_RUN(float, float, uint8_t, IVEC_GROUP *VEC_LANES, 0, {
        ivec levels[IVEC_GROUP];
        VEC_FOR (v, IVEC_GROUP, IVEC_GROUP) {
            const int i = v * VEC_LANES;
            levels[v] = __builtin_convertvector(
                quantised(vec_load(as + i), vec_load(bs + i), vec_load(cs + i), lowest, highest), ivec);
        }
        ivec_store_low(results, levels, 1);
    });
}

DEFINE_ARITHMETIC(QUANTISE, quantised(a, b, c, alpha, beta))
DEFINE_ARITHMETIC(DEQUANTISE, (a - c) * b)

const kernel_row CPU_KERNELS(float32_instructions) = {[CPU_OP_QUANTISE] = run_QUANTISE,
                                                      [CPU_OP_QUANTISE_TO_BYTE] = quantise_to_byte,
                                                      [CPU_OP_DEQUANTISE] = run_DEQUANTISE,
                                                      REAL_KERNELS};
