// What the GPU backends' shared code asks of a vendor's API. `cuda` and `opencl` each fill in one gpu_driver.
//
// Memory, streams and events are a ferrule_driver, as in any plug-in. This adds kernels, library calls and CUDA graphs,
// under the same rules: any thread may call any entry, so a driver makes its device current itself.
#ifndef GPU_DRIVER_H
#define GPU_DRIVER_H

#include "backend/device.h"

#define GPU_ALIGNMENT 256 // of what `allocate` gives, and of every buffer that is cut from it
#define GPU_KERNEL_NAME "fused"
#define GPU_MAX_BUFFERS 16 // of one launch
#define GPU_MAX_WORDS 176  // of one launch; with the buffers, that is within OpenCL's least limit of 1024 bytes
#define GPU_MAX_SPATIAL 3

// Each driver defines these for itself, and casts.
typedef struct gpu_kernel gpu_kernel;   // loaded and ready to launch
typedef struct gpu_routine gpu_routine; // a library's GEMM or convolution, planned for fixed sizes
typedef struct gpu_graph gpu_graph;     // a CUDA graph: launches and library calls that are replayed as one

typedef struct gpu_traits {
    int group_size;   // the threads in each group of every launch: a power of two from 16 to 256
    int64_t threads;  // about how many it takes to keep the whole device busy
    size_t max_bytes; // of one allocation
    // Contexts that give the same one can use each other's memory: a CUcontext or a cl_context. May be NULL.
    const void *domain;
    bool captures_graphs; // whether hot plans become CUDA graphs
} gpu_traits;

// The kernel's parameters are one pointer for each buffer, then one struct of `word_count` 32-bit words by value.
// In CUDA the driver adds a buffer's offset to its pointer; in OpenCL the offset follows it as a ulong.
// The grid has one dimension, and shared memory is static.
typedef struct gpu_launch {
    const gpu_kernel *kernel;
    uint32_t groups; // at least 1, and below 2^31
    const ferrule_address *buffers;
    const int32_t *words;
    int buffer_count, word_count; // at least 1 each
} gpu_launch;

// ---- Library routines ----
//
// Their operands are float32 in memory whatever the `precision`, which only says how a driver may multiply.

// result = A * B + bias + residual. A driver that plans a routine does all of its epilogue. It has no activation,
// because NVIDIA's fused ReLU may turn a NaN into 0.
typedef struct gpu_epilogue {
    bool bias;     // one for each column of a GEMM, or for each output channel of a convolution
    bool residual; // laid out as the result is, and never in the same memory
} gpu_epilogue;

// Element (i, j) of matrix b is at b * batch_stride + i * leading + j, or with i and j swapped if `transposed`.
typedef struct gpu_matrix {
    bool transposed;
    int64_t leading;      // at least the length of the contiguous side
    int64_t batch_stride; // 0 if one matrix serves the whole batch
    int alignment;        // of its address, in bytes: a power of two from 4 to GPU_ALIGNMENT
} gpu_matrix;

// result[batch, rows, columns] = alpha * a[batch, rows, depth] * b[batch, depth, columns], with no size 0. The
// result is dense and row-major. It, the bias and the residual are aligned to GPU_ALIGNMENT.
typedef struct gpu_gemm {
    int64_t batch, rows, columns, depth;
    gpu_matrix a, b;
    float alpha;
    gpu_epilogue epilogue;
} gpu_gemm;

// ONNX's Conv with 2 or 3 spatial axes (one of 1 comes with a height of 1) and no size 0. Every operand is dense,
// row-major (NCHW and OIHW) and aligned to GPU_ALIGNMENT.
typedef struct gpu_convolution {
    int spatial;
    int64_t batch, groups, input_channels, output_channels; // channels of all groups together
    int64_t input[GPU_MAX_SPATIAL], output[GPU_MAX_SPATIAL], kernel[GPU_MAX_SPATIAL];
    int64_t strides[GPU_MAX_SPATIAL], dilations[GPU_MAX_SPATIAL];
    int64_t pads[GPU_MAX_SPATIAL]; // the same at both ends
    gpu_epilogue epilogue;
} gpu_convolution;

// Indices into a call's operands. A convolution's input is A, and its weights are B. One that is absent has NULL
// memory.
enum { GPU_A, GPU_B, GPU_BIAS, GPU_RESIDUAL, GPU_RESULT, GPU_WORKSPACE, GPU_OPERAND_COUNT };

typedef struct gpu_driver {
    const ferrule_driver *base;
    // `device` is the session's: its suffix is the ordinal, and it has the settings and the precision. The context
    // keeps no pointer into it, since tensors on the device may keep the context open after the session is gone.
    fr_status (*open)(const ferrule_device *device, void **context, gpu_traits *traits);

    // The source is whole, includes nothing, needs no option, and has one kernel, named GPU_KERNEL_NAME. It tells
    // the dialects apart by __OPENCL_VERSION__. No fast-math option may be used, and a multiply may be fused with
    // an add only where the source asks. Subnormal numbers are kept unless the session has `flush_subnormals`.
    fr_status (*compile)(void *context, const char *source, gpu_kernel **kernel);
    // What `load` can make the kernel from, on the heap for fr_free.
    fr_status (*binary)(void *context, const gpu_kernel *kernel, void **bytes, size_t *size);
    // If it fails, as for another device's binary, the source is compiled instead. It keeps no pointer to `bytes`.
    fr_status (*load)(void *context, const void *bytes, size_t size, gpu_kernel **kernel);
    void (*free_kernel)(void *context, gpu_kernel *kernel);
    fr_status (*launch)(ferrule_stream *stream, const gpu_launch *launch);

    // Either may decline by setting `*routine` to NULL, and generated kernels then do the work. The workspace that
    // they ask for is given to each call, aligned to GPU_ALIGNMENT. `plan_convolution` may be NULL.
    fr_status (*plan_gemm)(void *context, const gpu_gemm *gemm, gpu_routine **routine, size_t *workspace_bytes);
    fr_status (*plan_convolution)(void *context, const gpu_convolution *convolution, gpu_routine **routine,
                                  size_t *workspace_bytes);
    void (*free_routine)(void *context, gpu_routine *routine);
    fr_status (*call)(ferrule_stream *stream, const gpu_routine *routine,
                      const ferrule_address operands[GPU_OPERAND_COUNT]);

    // Needed only with `captures_graphs`. Only `launch` and `call` come between the first two, and they then run
    // nothing. The same calls have run on that stream before, so libraries have done their lazy set-up.
    // `end_capture` is called after a failure too. A graph is launched only on the stream that it was captured from.
    fr_status (*begin_capture)(ferrule_stream *stream);
    fr_status (*end_capture)(ferrule_stream *stream, gpu_graph **graph);
    fr_status (*launch_graph)(ferrule_stream *stream, const gpu_graph *graph);
    void (*free_graph)(void *context, gpu_graph *graph);
} gpu_driver;

#endif
