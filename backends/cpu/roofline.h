// Measuring the machine's limits, against which a step's speed is judged.
#ifndef CPU_ROOFLINE_H
#define CPU_ROOFLINE_H

#include "base/pool.h"
#include "base/settings.h"

typedef struct cpu_limits {
    const char *isa;
    double gflops; // of multiply-adds in registers
    double gbytes; // read from memory
} cpu_limits;

// On settings->threads threads. It takes a fraction of a second.
fr_status fr_cpu_measure_limits(fr_pool *pool, const fr_settings *settings, cpu_limits *limits);

#endif
