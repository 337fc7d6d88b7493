// Reading and writing single elements of any real type, for code where speed does not matter.
#ifndef FR_GRAPH_ELEMENT_H
#define FR_GRAPH_ELEMENT_H

#include "graph/tensor.h"

double fr_get_real(const fr_tensor *tensor, int64_t index);
// Floats are truncated. A uint64 is returned as its bit pattern.
int64_t fr_get_int(const fr_tensor *tensor, int64_t index);
// Rounds to the nearest, ties to even, for floats (those of 8 bits or fewer saturate); truncates for integers.
void fr_set_real(const fr_tensor *tensor, int64_t index, double value);
// The same, but what is too large for an 8-bit float becomes infinity, or NaN if the type has none.
void fr_set_real_unsaturated(const fr_tensor *tensor, int64_t index, double value);
// An integer type that is too narrow for the value keeps its low bits.
void fr_set_int(const fr_tensor *tensor, int64_t index, int64_t value);

float fr_float16_to_float(uint16_t code);
uint16_t fr_float_to_float16(float value);

#endif
