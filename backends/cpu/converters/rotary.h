// Rotary position embeddings outside attention, in the form that RotaryEmbedding expands to.
#ifndef CPU_CONVERTERS_ROTARY_H
#define CPU_CONVERTERS_ROTARY_H

#include "cpu/lowering.h"

// Absorbs the nodes of each, and has them lowered as one step.
fr_status fr_cpu_find_rotations(cpu_lowering *lowering);

#endif
