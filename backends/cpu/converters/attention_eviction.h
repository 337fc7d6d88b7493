// Making room in a window-sized cache (`evicts` in ops/nn/inner_attention.h). The queries may still need the positions
// that go, so attention first reads the past as it is, with the new positions beside it, and this runs afterwards.
#ifndef CPU_CONVERTERS_ATTENTION_EVICTION_H
#define CPU_CONVERTERS_ATTENTION_EVICTION_H

#include "cpu/step.h"
#include "ops/nn/inner_attention.h"

typedef struct cpu_eviction {
    const fr_attention_sizes *sizes;
    const fr_attention_row *rows; // for each row of the batch
    const char *past, *added;     // [B, G, P, .] and [B, G, N, .]
    char *present;                // it may be `past`
    int64_t position_bytes;
} cpu_eviction;

void fr_cpu_evict(const cpu_context *context, const cpu_eviction *eviction);

#endif
