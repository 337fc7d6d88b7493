// Outputs that have the bytes of an input.
#ifndef CPU_PASSING_H
#define CPU_PASSING_H

#include "cpu/lowering.h"

// A smaller output is simply copied.
#define CPU_MIN_PASSED_BYTES (256 << 10)

// Adds a step that gives a whole input of the run as an output, under that one's shape. It copies only if the input is
// the user's memory, or the output has to go there.
fr_status fr_cpu_pass_input(cpu_lowering *lowering, size_t input, size_t output);
// memcpy, on as many threads as it is worth.
void fr_cpu_copy_bytes(const cpu_context *context, void *target, const void *source, size_t bytes);

#endif
