// Measuring the machine's limits, against which a step's speed is judged.
#ifndef FR_BACKEND_ROOFLINE_H
#define FR_BACKEND_ROOFLINE_H

#include "base/pool.h"
#include "base/settings.h"

typedef struct fr_roofline {
    const char *isa;
    double gflops; // of multiply-adds in registers
    double gbytes; // read from memory
} fr_roofline;

// The cpu backend measures them with its own kernels, on settings->threads threads. It takes a fraction of a second.
fr_status fr_measure_roofline(fr_pool *pool, const fr_settings *settings, fr_roofline *limits);

#endif
