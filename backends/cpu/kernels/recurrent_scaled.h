// The recurrent layers' GEMV for block-scaled weights.
#ifndef CPU_KERNELS_RECURRENT_SCALED_H
#define CPU_KERNELS_RECURRENT_SCALED_H

#include "cpu/kernels/recurrent.h"
#include "cpu/vector/vector.h"

#define scaled_gemv CPU_KERNELS(recurrent_scaled_gemv)
void scaled_gemv(const cpu_gemv *args, cpu_gemv_method method);

#endif
