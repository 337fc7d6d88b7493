// The options that only `cpu` reads. fr_backend_option gives their values.
#ifndef CPU_OPTIONS_H
#define CPU_OPTIONS_H

#include "base/option.h"
#include "cpu/processor.h"

extern const fr_option fr_cpu_isa_option, fr_cpu_winograd_option, fr_cpu_vnni_option;

// The values of cpu_isa, in the order of its syntax.
enum { CPU_ISA_BEST, CPU_ISA_PORTABLE, CPU_ISA_AVX2, CPU_ISA_AVX512, CPU_ISA_NEON };

// The features that cpu_isa and vnni leave to the kernels.
cpu_features fr_cpu_allowed_features(const fr_settings *settings);

#endif
