// Turning expressions into a kernel's source and arguments.
#ifndef GPU_SOURCE_H
#define GPU_SOURCE_H

#include "gpu/expression.h"

// What every kernel starts with, after the definition of GROUP.
extern const char fr_gpu_prelude[];

// The type in which kernels compute with such elements, which is float for float16; NULL if they cannot.
const char *fr_gpu_value_type(ferrule_dtype dtype);
// Adds a step that runs the anchor's code, in which store(i) is `writer`.
void fr_gpu_launch(gpu_expression *anchor, gpu_expression *writer);

#endif
