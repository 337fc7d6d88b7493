// QuantizeLinear and DequantizeLinear of activations, for the steps that fuse them.
#ifndef CPU_CONVERTERS_QUANTISERS_H
#define CPU_CONVERTERS_QUANTISERS_H

#include "cpu/lowering.h"

typedef struct cpu_quantiser {
    const fr_node *node; // NULL if there was no match
    cpu_constant scale;  // of floats
    int zero;
    bool is_signed;
} cpu_quantiser;

static inline float cpu_scale_at(const cpu_quantiser *q, int64_t channel) {
    return ((const float *)q->scale.elements)[channel * q->scale.step];
}

// Matches a node, which may be NULL, that is `op` between bytes and float32. It must have one zero point, and one scale
// or one for each index of `axis`, all safe to invert.
fr_status fr_cpu_match_quantiser(cpu_lowering *lowering, const fr_node *node, fr_opcode op, int axis, cpu_quantiser *q);
// A scale for each channel, padded to whole vectors, that lives as long as the plan; NULL if there is no memory.
float *fr_cpu_channel_scales(cpu_lowering *lowering, const cpu_quantiser *q, int64_t channels);

// Has the readers of this DequantizeLinear read its bytes instead, where they can. Sets `all` if none is left, so that
// the node needs no step.
fr_status fr_cpu_fuse_byte_readers(cpu_lowering *lowering, const fr_node *node, bool *all);
// The part of that for element-wise readers that end in bytes again, which is in levels.c. Sets `fused` if it did.
fr_status fr_cpu_fuse_levels(cpu_lowering *lowering, const fr_node *node, bool *fused);
// The part of that for an AveragePool of channels-last bytes, which is in pool.c.
fr_status fr_cpu_fuse_byte_average(cpu_lowering *lowering, const fr_node *pool, const cpu_quantiser *from);

#endif
