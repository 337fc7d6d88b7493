// MatMul and Gemm in float64 and integers, thin ones in float32, and MatMulInteger of two fed operands.
#ifndef CPU_CONVERTERS_MATMUL_TYPED_H
#define CPU_CONVERTERS_MATMUL_TYPED_H

#include "cpu/lowering.h"

// Whether a float32 MatMul would leave most of the ordinary GEMM's tiles idle, or spend its time in setting them up.
bool fr_cpu_is_thin_matmul(const cpu_lowering *lowering, const fr_node *node);
fr_status fr_cpu_lower_typed_matmul(cpu_lowering *lowering, const fr_node *node);
// It takes any alpha, beta and C, so it also serves a float32 Gemm whose C fits no epilogue.
fr_status fr_cpu_lower_typed_gemm(cpu_lowering *lowering, const fr_node *node);
// Any MatMulInteger, with zero points of any shape.
fr_status fr_cpu_lower_centred_matmul(cpu_lowering *lowering, const fr_node *node);

#endif
