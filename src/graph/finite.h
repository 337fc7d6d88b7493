// Whether a tensor holds a NaN or an infinity.
#ifndef FR_GRAPH_FINITE_H
#define FR_GRAPH_FINITE_H

#include "graph/tensor.h"

// The elements must be in host memory. A tensor of anything but floats of 16 bits or more counts as finite.
bool fr_tensor_is_finite(const fr_tensor *tensor);

#endif
