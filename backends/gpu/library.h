// Handing a GEMM or a convolution, with its epilogue, to the driver's libraries.
#ifndef GPU_LIBRARY_H
#define GPU_LIBRARY_H

#include "gpu/expression.h"

typedef struct gpu_library_call {
    bool is_convolution;
    gpu_gemm gemm;
    gpu_convolution convolution;
    gpu_reference a, b;
    gpu_view bias; // how the result reads a bias
} gpu_library_call;

// Adds a step that computes `value`, which has this anchor, into `memory`; or returns false if the library cannot.
bool fr_gpu_call_library(gpu_expression *anchor, gpu_expression *value, const gpu_expression *memory);

#endif
