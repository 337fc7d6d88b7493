// Making the pairs and quads of typed_gemm.h.
#ifndef CPU_KERNELS_TYPED_GEMM_WORDS_H
#define CPU_KERNELS_TYPED_GEMM_WORDS_H

#include "cpu/kernels/typed_gemm.h"
#include "cpu/vector/vector.h"

#define fr_cpu_centre CPU_KERNELS(centre)
void fr_cpu_centre(const cpu_centred_bytes *bytes);

#endif
