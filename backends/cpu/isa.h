// Choosing among the copies of a kernel that are built for each instruction set.
#ifndef CPU_ISA_H
#define CPU_ISA_H

#include "base/settings.h"

// The best instruction set that this processor has, up to `cap`. Never FR_ISA_BEST.
fr_isa fr_cpu_choose_isa(fr_isa cap);
const char *fr_cpu_isa_name(fr_isa isa);
// Whether the processor has AVX-512 VNNI.
bool fr_cpu_has_vnni(void);
// Bytes of second-level cache for one core.
int64_t fr_cpu_l2_bytes(void);

// A family of kernels is a struct of functions, of type cpu_FAMILY_kernels, that a file in kernels/ defines as
// CPU_KERNELS(FAMILY). Its header declares the copies, and CPU_PICK gives a pointer to one.
#if defined(__x86_64__)
#define CPU_DECLARE_KERNELS(family) \
    extern const cpu_##family##_kernels fr_cpu_##family##_portable, fr_cpu_##family##_avx2, fr_cpu_##family##_avx512
#define CPU_PICK(family, isa)                           \
    ((isa) == FR_ISA_AVX512 ? &fr_cpu_##family##_avx512 \
     : (isa) == FR_ISA_AVX2 ? &fr_cpu_##family##_avx2   \
                            : &fr_cpu_##family##_portable)
#elif defined(__aarch64__)
#define CPU_DECLARE_KERNELS(family) \
    extern const cpu_##family##_kernels fr_cpu_##family##_portable, fr_cpu_##family##_neon
#define CPU_PICK(family, isa) ((isa) == FR_ISA_NEON ? &fr_cpu_##family##_neon : &fr_cpu_##family##_portable)
#else
#define CPU_DECLARE_KERNELS(family) extern const cpu_##family##_kernels fr_cpu_##family##_portable
#define CPU_PICK(family, isa) (&fr_cpu_##family##_portable)
#endif

#endif
