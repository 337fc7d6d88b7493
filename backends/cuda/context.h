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

typedef struct cuda_queue {
    cuda_context *context;
    CUstream stream;
    cudnnHandle_t dnn_handle; // NULL until the first convolution
} cuda_queue;

// The start of each kind of routine. `call` is made with the context entered.
typedef struct cuda_routine {
    fr_status (*call)(cuda_queue *queue, struct cuda_routine *routine, const gpu_address *operands);
    void (*free)(cuda_context *context, struct cuda_routine *routine);
} cuda_routine;

#define CUDA_GROUP_SIZE 256

// Makes the context current, and relaxes the thread's capture mode, so that allocating or freeing voids no capture of
// the user's. Leaving restores the thread's own context and mode, and passes `status` through. These do not nest.
fr_status fr_cuda_enter(const cuda_context *context);
fr_status fr_cuda_leave(const cuda_context *context, fr_status status);
// The same for freeing, which cannot report that the driver is gone, as it is after a fork or during exit.
bool fr_cuda_try_enter(const cuda_context *context);

static inline CUdeviceptr cuda_pointer(gpu_address address) {
    return (CUdeviceptr)(uintptr_t)address.memory + address.offset;
}

// As the libraries take it; NULL for an operand that is absent.
static inline void *cuda_operand(gpu_address address) {
    return address.memory ? (char *)address.memory + address.offset : NULL;
}

// ---- context.c ----

fr_status fr_cuda_open(const ferrule_device *device, gpu_context **opened, gpu_traits *traits);
void fr_cuda_close(gpu_context *opened);
fr_status fr_cuda_allocate(gpu_context *opened, size_t bytes, void **memory);
void fr_cuda_free(gpu_context *opened, void *memory);
fr_status fr_cuda_check_memory(gpu_context *opened, void *memory, size_t bytes);
fr_status fr_cuda_wait_for_user(gpu_context *opened);
fr_status fr_cuda_architecture(const cuda_api *api, CUdevice device, int *architecture);

// ---- queue.c ----

fr_status fr_cuda_create_queue(gpu_context *context, gpu_queue **created);
void fr_cuda_destroy_queue(gpu_queue *handle);
fr_status fr_cuda_upload(gpu_queue *handle, gpu_address target, const void *source, size_t bytes);
fr_status fr_cuda_download(gpu_queue *handle, void *target, gpu_address source, size_t bytes);
fr_status fr_cuda_copy(gpu_queue *handle, gpu_address target, gpu_address source, size_t bytes);
fr_status fr_cuda_finish(gpu_queue *handle);
fr_status fr_cuda_begin_recording(gpu_queue *handle);
fr_status fr_cuda_end_recording(gpu_queue *handle, gpu_recording **recording);
fr_status fr_cuda_replay(gpu_queue *handle, const gpu_recording *recording);
void fr_cuda_free_recording(gpu_context *opened, gpu_recording *recording);

// ---- kernel.c ----

fr_status fr_cuda_compile(gpu_context *opened, const char *source, gpu_kernel **kernel);
fr_status fr_cuda_binary(gpu_context *context, const gpu_kernel *handle, void **bytes, size_t *size);
fr_status fr_cuda_load_kernel(gpu_context *context, const void *bytes, size_t size, gpu_kernel **result);
void fr_cuda_free_kernel(gpu_context *opened, gpu_kernel *handle);
fr_status fr_cuda_launch(gpu_queue *handle, const gpu_launch *launch);

// ---- product.c and convolution.c. Called with the context entered and `planning` held. ----

// Loads cuBLASLt if need be. Without it, this warns once and the state is CUDA_MISSING.
fr_status fr_cuda_start_blas(cuda_context *context);
// These set `*routine`, which the caller frees unless it is `usable`, even if they fail.
fr_status fr_cuda_plan_product(cuda_context *context, const gpu_product *product, cuda_routine **planned,
                               size_t *workspace_bytes, bool *usable);
fr_status fr_cuda_plan_convolution(cuda_context *context, const gpu_convolution *problem, cuda_routine **planned,
                                   size_t *workspace_bytes, bool *usable);
// Takes over the reason why a library cannot be used.
fr_status fr_cuda_do_without(cuda_library_state *state, const char *work, fr_status cause);

#endif
