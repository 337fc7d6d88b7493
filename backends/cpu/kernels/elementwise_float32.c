#define CPU_REAL_BITS 32
#include "cpu/kernels/elementwise_reals.h"

#define QUANTISED vec_min(vec_max(vec_round(a / b) + c, alpha), beta) // NaN gives the lowest level
DEFINE_ARITHMETIC(QUANTISE, QUANTISED)
VECTOR_KERNEL(quantise_to_byte, vec, float, float, uint8_t, vec_load(as), QUANTISED, vec_store_bytes(results, result))
DEFINE_ARITHMETIC(DEQUANTISE, (a - c) * b)

const kernel_row CPU_KERNELS(float32_instructions) = {[CPU_OP_QUANTISE] = run_QUANTISE,
                                                      [CPU_OP_QUANTISE_TO_BYTE] = quantise_to_byte,
                                                      [CPU_OP_DEQUANTISE] = run_DEQUANTISE,
                                                      REAL_KERNELS};
