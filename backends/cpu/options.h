// The options that only `cpu` reads. fr_backend_option gives their values.
#ifndef CPU_OPTIONS_H
#define CPU_OPTIONS_H

#include "base/option.h"

extern const fr_option fr_cpu_isa_option, fr_cpu_winograd_option, fr_cpu_vnni_option;

#endif
