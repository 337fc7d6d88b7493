// The functions of NVIDIA's libraries that the backend calls. They are looked up at run time, under the names that
// the headers' macros give them (cuMemAlloc is cuMemAlloc_v2), and are the same in CUDA 12 and 13.
#ifndef CUDA_API_H
#define CUDA_API_H

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>

#include "base/status.h"

// clang-format off
#define CUDA_DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) \
    X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuThreadExchangeStreamCaptureMode) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuPointerGetAttribute) \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamBeginCapture) X(cuStreamEndCapture) \
    X(cuStreamIsCapturing) X(cuStreamWaitEvent) \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize) \
    X(cuGraphInstantiateWithFlags) X(cuGraphDestroy) X(cuGraphLaunch) X(cuGraphExecDestroy) \
    X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) X(cuLaunchKernel)

#define CUDA_NVRTC_FUNCTIONS(X) \
    X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs) \
    X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
    X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
    X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)

#define CUDA_BLAS_FUNCTIONS(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetStatusName) \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
    X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) \
    X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute) \
    X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmul)

#define CUDA_DNN_FUNCTIONS(X) \
    X(cudnnCreate) X(cudnnDestroy) X(cudnnSetStream) X(cudnnGetErrorString) \
    X(cudnnCreateTensorDescriptor) X(cudnnDestroyTensorDescriptor) X(cudnnSetTensorNdDescriptor) \
    X(cudnnCreateFilterDescriptor) X(cudnnDestroyFilterDescriptor) X(cudnnSetFilterNdDescriptor) \
    X(cudnnCreateConvolutionDescriptor) X(cudnnDestroyConvolutionDescriptor) X(cudnnSetConvolutionNdDescriptor) \
    X(cudnnSetConvolutionGroupCount) X(cudnnSetConvolutionMathType) \
    X(cudnnCreateActivationDescriptor) X(cudnnDestroyActivationDescriptor) X(cudnnSetActivationDescriptor) \
    X(cudnnGetConvolutionForwardAlgorithm_v7) X(cudnnGetConvolutionForwardWorkspaceSize) \
    X(cudnnConvolutionForward) X(cudnnConvolutionBiasActivationForward) X(cudnnAddTensor)
// clang-format on

#define CUDA_POINTER_TO(function) __typeof__(function) *(function);

typedef struct cuda_api {
    CUDA_DRIVER_FUNCTIONS(CUDA_POINTER_TO)
    CUDA_NVRTC_FUNCTIONS(CUDA_POINTER_TO)
    int major; // of the NVRTC that was found, which cuBLASLt's should match
    int minor;
} cuda_api;

typedef struct cuda_blas_api {
    CUDA_BLAS_FUNCTIONS(CUDA_POINTER_TO)
} cuda_blas_api;

typedef struct cuda_dnn_api {
    CUDA_DNN_FUNCTIONS(CUDA_POINTER_TO)
} cuda_dnn_api;

// `folders` is NULL, or where to look first, separated by colons. The libraries stay for the life of the process.
// The first loads the driver and NVRTC, but does not start the driver.
fr_status fr_cuda_load(const char *folders, cuda_api *table);
fr_status fr_cuda_load_blas(const char *folders, const cuda_api *api, cuda_blas_api *table);
fr_status fr_cuda_load_dnn(const char *folders, cuda_dnn_api *table);

fr_status fr_cuda_check(const cuda_api *api, const char *function, CUresult result);
// Calls a function of the driver, and gives a status.
#define CUDA_CALL(api, function, ...) fr_cuda_check(api, #function, (api)->function(__VA_ARGS__))

#endif
