// What a device compiles for: the processor's features, less those that options turn off, and the kernels and block
// sizes that follow from them. It is worked out once, when the device opens.
#ifndef CPU_TARGET_H
#define CPU_TARGET_H

#include "base/settings.h"
#include "cpu/kernel_table.h"
#include "cpu/tuning.h"

typedef struct cpu_target {
    cpu_processor processor;
    cpu_isa isa;
    const cpu_tuning *tuning;
    const cpu_blocking *blocking; // the tuning's
    bool may_use_winograd;
    fr_key layout_key; // of everything here that can change a packed layout; it is in every prepared weight's key
} cpu_target;

// The target for this machine under a session's options.
cpu_target fr_cpu_target(const fr_settings *settings);
// The target for any processor, with no option applied.
cpu_target fr_cpu_target_for(cpu_processor processor);

#endif
