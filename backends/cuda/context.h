// What the parts of the `cuda` driver share.
#ifndef CUDA_CONTEXT_H
#define CUDA_CONTEXT_H

#include <pthread.h>

#include "cuda/api.h"
#include "gpu/driver.h"

typedef enum cuda_precision { CUDA_EXACT_F32, CUDA_TF32, CUDA_F16, CUDA_BF16 } cuda_precision;
typedef enum cuda_library_state { CUDA_UNTRIED, CUDA_LOADED, CUDA_MISSING } cuda_library_state;

// It is in the device's primary context, which PyTorch and every other user of the CUDA runtime share.
typedef struct cuda_context {
    cuda_api api;
    char *folders; // see fr_cuda_load
    int ordinal;
    int architecture; // 90 for compute capability 9.0
    CUdevice device;
    CUcontext primary;
    cuda_precision precision;
    bool flushes_subnormals;

    // cuBLASLt and cuDNN are large, so each is loaded when a routine first needs it.
    pthread_mutex_t planning; // guards the states, and the use of `dnn_handle`
    cuda_library_state blas_state, dnn_state;
    cuda_blas_api blas;
    cuda_dnn_api dnn;
    cublasLtHandle_t blas_handle; // which all threads may share
    cudnnHandle_t dnn_handle;     // for planning
} cuda_context;

typedef struct cuda_stream {
    cuda_context *context;
    CUstream native;
    bool is_lent;             // it is the user's, who destroys it
    cudnnHandle_t dnn_handle; // NULL until the first convolution
} cuda_stream;

// The start of each kind of routine. `call` is made with the context entered.
typedef struct cuda_routine {
    fr_status (*call)(cuda_stream *stream, struct cuda_routine *routine, const ferrule_address *operands);
    void (*free)(cuda_context *context, struct cuda_routine *routine);
} cuda_routine;

#define CUDA_GROUP_SIZE 256

// Makes the context current, and relaxes the thread's capture mode, so that allocating or freeing voids no capture of
// the user's. Leaving restores the thread's own context and mode, and passes `status` through. These do not nest.
fr_status fr_cuda_enter(const cuda_context *context);
fr_status fr_cuda_leave(const cuda_context *context, fr_status status);
// The same for freeing, which cannot report that the driver is gone, as it is after a fork or during exit.
bool fr_cuda_try_enter(const cuda_context *context);

static inline CUdeviceptr cuda_pointer(ferrule_address address) {
    return (CUdeviceptr)(uintptr_t)address.memory + address.offset;
}

// As the libraries take it; NULL for an operand that is absent.
static inline void *cuda_operand(ferrule_address address) {
    return address.memory ? (char *)address.memory + address.offset : NULL;
}

// ---- context.c ----

fr_status fr_cuda_open(const ferrule_device *device, void **opened, gpu_traits *traits);
void fr_cuda_close(void *opened);
fr_status fr_cuda_allocate(void *opened, size_t bytes, void **memory);
void fr_cuda_free(void *opened, void *memory);
fr_status fr_cuda_check_memory(void *opened, void *memory, size_t bytes);
fr_status fr_cuda_synchronize_user(void *opened);
fr_status fr_cuda_architecture(const cuda_api *api, CUdevice device, int *architecture);

// ---- stream.c ----

extern const ferrule_driver fr_cuda_base_driver;
fr_status fr_cuda_begin_capture(ferrule_stream *handle);
fr_status fr_cuda_end_capture(ferrule_stream *handle, gpu_graph **graph);
fr_status fr_cuda_launch_graph(ferrule_stream *handle, const gpu_graph *graph);
void fr_cuda_free_graph(void *opened, gpu_graph *graph);

// ---- kernel.c ----

fr_status fr_cuda_compile(void *opened, const char *source, gpu_kernel **kernel);
fr_status fr_cuda_binary(void *context, const gpu_kernel *handle, void **bytes, size_t *size);
fr_status fr_cuda_load_kernel(void *context, const void *bytes, size_t size, gpu_kernel **result);
void fr_cuda_free_kernel(void *opened, gpu_kernel *handle);
fr_status fr_cuda_launch(ferrule_stream *handle, const gpu_launch *launch);

// ---- gemm.c and convolution.c. Called with the context entered and `planning` held. ----

// Loads cuBLASLt if need be. Without it, this warns once and the state is CUDA_MISSING.
fr_status fr_cuda_start_blas(cuda_context *context);
// These set `*routine`, which the caller frees unless it is `usable`, even if they fail.
fr_status fr_cuda_plan_gemm(cuda_context *context, const gpu_gemm *gemm, cuda_routine **planned,
                            size_t *workspace_bytes, bool *usable);
fr_status fr_cuda_plan_convolution(cuda_context *context, const gpu_convolution *problem, cuda_routine **planned,
                                   size_t *workspace_bytes, bool *usable);
// Takes over the reason why a library cannot be used.
fr_status fr_cuda_do_without(cuda_library_state *state, const char *work, fr_status cause);

#endif
