// The recurrent layers' GEMV for block-scaled int16 weights.
#ifndef CPU_KERNELS_RECURRENT_INT16_H
#define CPU_KERNELS_RECURRENT_INT16_H

#include "cpu/kernels/recurrent.h"
#include "cpu/vector/vector.h"

#define int16_gemv CPU_KERNELS(recurrent_int16_gemv)
#define vnni_gemv CPU_KERNELS(recurrent_vnni_gemv)
void int16_gemv(const cpu_gemv *args);
void vnni_gemv(const cpu_gemv *args);

#endif
