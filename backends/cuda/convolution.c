// Convolutions by cuDNN, through the functions that take descriptors, which do NCHW and float32 on every GPU.
#include <stdatomic.h>

#include "cuda/context.h"

#define MOST_WORKSPACE_BYTES ((size_t)256 << 20)
#define MOST_CANDIDATES (2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT) // each may be listed with and without tensor cores
#define MOST_RANK (2 + GPU_MAX_SPATIAL)

static const float one = 1, zero = 0;

typedef struct convolution_routine {
    cuda_routine base;
    cudnnTensorDescriptor_t input, output, bias;
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t operation;
    cudnnActivationDescriptor_t activation;
    cudnnConvolutionFwdAlgo_t algorithm;
    size_t workspace_bytes;
    gpu_epilogue epilogue;
    atomic_bool fuses; // cleared if cuDNN refuses the fused call, which planning cannot foresee
} convolution_routine;

// Since cuDNN 9, the thousands of a status are its category.
static bool is_unsupported(cudnnStatus_t result) {
    return CUDNN_STATUS_CATEGORY(result) == CUDNN_STATUS_NOT_SUPPORTED;
}

static fr_status check(const cuda_dnn_api *dnn, const char *function, cudnnStatus_t result) {
    if (result == CUDNN_STATUS_SUCCESS) return NULL;
    bool no_memory = result == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
                     result == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    return fr_error(no_memory ? FERRULE_OUT_OF_MEMORY : FERRULE_BACKEND_ERROR, "%s failed: %s", function,
                    dnn->cudnnGetErrorString(result));
}

#define CALL(dnn, function, ...) check(dnn, #function, (dnn)->function(__VA_ARGS__))

static fr_status start_dnn(cuda_context *context) {
    if (context->dnn_state != CUDA_UNTRIED) return NULL;
    FR_TRY(fr_cuda_start_blas(context)); // cuDNN opens it by name, and then finds the same copy
    cudnnHandle_t handle = NULL;
    fr_status status = fr_cuda_load_dnn(context->folders, &context->dnn);
    if (!status) status = CALL(&context->dnn, cudnnCreate, &handle);
    if (status) return fr_cuda_do_without(&context->dnn_state, "convolutions", status);
    context->dnn_handle = handle;
    context->dnn_state = CUDA_LOADED;
    return NULL;
}

// ---- Calling ----

// A handle serves one thread at a time, as a stream does.
static fr_status give_handle(cuda_stream *stream) {
    const cuda_dnn_api *dnn = &stream->context->dnn;
    cudnnHandle_t handle = NULL;
    FR_TRY(CALL(dnn, cudnnCreate, &handle));
    fr_status status = CALL(dnn, cudnnSetStream, handle, stream->native);
    if (status) dnn->cudnnDestroy(handle);
    if (!status) stream->dnn_handle = handle;
    return status;
}

static cudnnStatus_t call_fused(const cuda_stream *stream, const convolution_routine *routine, void *const *operands) {
    bool residual = routine->epilogue.residual;
    return stream->context->dnn.cudnnConvolutionBiasActivationForward(
        stream->dnn_handle, &one, routine->input, operands[GPU_A], routine->filter, operands[GPU_B], routine->operation,
        routine->algorithm, operands[GPU_WORKSPACE], routine->workspace_bytes, residual ? &one : &zero, routine->output,
        operands[residual ? GPU_RESIDUAL : GPU_RESULT], routine->bias, operands[GPU_BIAS], routine->activation,
        routine->output, operands[GPU_RESULT]);
}

static fr_status call_in_steps(const cuda_stream *stream, const convolution_routine *routine, void *const *operands) {
    const cuda_dnn_api *dnn = &stream->context->dnn;
    cudnnHandle_t handle = stream->dnn_handle;
    cudnnTensorDescriptor_t output = routine->output;
    void *result = operands[GPU_RESULT];
    FR_TRY(CALL(dnn, cudnnConvolutionForward, handle, &one, routine->input, operands[GPU_A], routine->filter,
                operands[GPU_B], routine->operation, routine->algorithm, operands[GPU_WORKSPACE],
                routine->workspace_bytes, &zero, output, result));
    if (routine->epilogue.bias)
        FR_TRY(CALL(dnn, cudnnAddTensor, handle, &one, routine->bias, operands[GPU_BIAS], &one, output, result));
    if (routine->epilogue.residual)
        FR_TRY(CALL(dnn, cudnnAddTensor, handle, &one, output, operands[GPU_RESIDUAL], &one, output, result));
    return NULL;
}

static fr_status call(cuda_stream *stream, cuda_routine *base, const ferrule_address *addresses) {
    convolution_routine *routine = (convolution_routine *)base;
    void *operands[GPU_OPERAND_COUNT];
    for (int i = 0; i < GPU_OPERAND_COUNT; i++) operands[i] = cuda_operand(addresses[i]);
    if (!stream->dnn_handle) FR_TRY(give_handle(stream));
    if (routine->fuses) {
        cudnnStatus_t result = call_fused(stream, routine, operands);
        if (!is_unsupported(result))
            return check(&stream->context->dnn, "cudnnConvolutionBiasActivationForward", result);
        routine->fuses = false;
    }
    return call_in_steps(stream, routine, operands);
}

static void free_routine(cuda_context *context, cuda_routine *base) {
    convolution_routine *routine = (convolution_routine *)base;
    const cuda_dnn_api *dnn = &context->dnn;
    const cudnnTensorDescriptor_t tensors[] = {routine->input, routine->output, routine->bias};
    for (size_t i = 0; i < FR_COUNT_OF(tensors); i++) {
        if (tensors[i]) dnn->cudnnDestroyTensorDescriptor(tensors[i]);
    }
    if (routine->filter) dnn->cudnnDestroyFilterDescriptor(routine->filter);
    if (routine->operation) dnn->cudnnDestroyConvolutionDescriptor(routine->operation);
    if (routine->activation) dnn->cudnnDestroyActivationDescriptor(routine->activation);
    fr_free(routine);
}

// ---- Planning ----

// Sizes as cuDNN takes them: two that lead, and then the spatial ones. `fits` is cleared if they are past its limit
// of 2^31 elements.
typedef struct int_sizes {
    int rank, dims[MOST_RANK];
} int_sizes;

static int_sizes narrow(int64_t first, int64_t second, const int64_t *spatial, int count, bool *fits) {
    int_sizes sizes = {.rank = 2 + count};
    double elements = 1;
    for (int axis = 0; axis < sizes.rank; axis++) {
        int64_t size = axis == 0 ? first : axis == 1 ? second : spatial[axis - 2];
        elements *= (double)size;
        *fits &= size <= INT32_MAX && elements <= INT32_MAX;
        sizes.dims[axis] = (int)size;
    }
    return sizes;
}

static fr_status describe_tensor(const cuda_dnn_api *dnn, const int_sizes *sizes, cudnnTensorDescriptor_t *tensor) {
    int strides[MOST_RANK];
    for (int axis = sizes->rank - 1, stride = 1; axis >= 0; stride *= sizes->dims[axis--]) strides[axis] = stride;
    FR_TRY(CALL(dnn, cudnnCreateTensorDescriptor, tensor));
    return CALL(dnn, cudnnSetTensorNdDescriptor, *tensor, CUDNN_DATA_FLOAT, sizes->rank, sizes->dims, strides);
}

// Left to its default, cuDNN would round float32 to tf32. It cannot round float32 to bf16, so tf32 serves for that.
static cudnnMathType_t math_for(cuda_precision precision) {
    if (precision == CUDA_EXACT_F32) return CUDNN_FMA_MATH;
    return precision == CUDA_F16 ? CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION : CUDNN_DEFAULT_MATH;
}

static fr_status describe(const cuda_context *context, const gpu_convolution *problem, convolution_routine *routine,
                          bool *fits) {
    const cuda_dnn_api *dnn = &context->dnn;
    int spatial = problem->spatial;
    int64_t group_channels = problem->input_channels / problem->groups;
    int_sizes input = narrow(problem->batch, problem->input_channels, problem->input, spatial, fits);
    int_sizes output = narrow(problem->batch, problem->output_channels, problem->output, spatial, fits);
    int_sizes filter = narrow(problem->output_channels, group_channels, problem->kernel, spatial, fits);
    int_sizes bias = narrow(1, problem->output_channels, (const int64_t[]){1, 1, 1}, spatial, fits);
    int_sizes pads = narrow(1, 1, problem->pads, spatial, fits),
              strides = narrow(1, 1, problem->strides, spatial, fits);
    int_sizes dilations = narrow(1, 1, problem->dilations, spatial, fits);
    if (!*fits) return NULL;

    FR_TRY(describe_tensor(dnn, &input, &routine->input));
    FR_TRY(describe_tensor(dnn, &output, &routine->output));
    FR_TRY(describe_tensor(dnn, &bias, &routine->bias));
    FR_TRY(CALL(dnn, cudnnCreateFilterDescriptor, &routine->filter));
    FR_TRY(CALL(dnn, cudnnSetFilterNdDescriptor, routine->filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, filter.rank,
                filter.dims));
    FR_TRY(CALL(dnn, cudnnCreateConvolutionDescriptor, &routine->operation));
    FR_TRY(CALL(dnn, cudnnSetConvolutionNdDescriptor, routine->operation, spatial, pads.dims + 2, strides.dims + 2,
                dilations.dims + 2, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    FR_TRY(CALL(dnn, cudnnSetConvolutionGroupCount, routine->operation, (int)problem->groups));
    FR_TRY(CALL(dnn, cudnnSetConvolutionMathType, routine->operation, math_for(context->precision)));
    FR_TRY(CALL(dnn, cudnnCreateActivationDescriptor, &routine->activation));
    return CALL(dnn, cudnnSetActivationDescriptor, routine->activation, CUDNN_ACTIVATION_IDENTITY, CUDNN_PROPAGATE_NAN,
                0.0);
}

// Algorithms that transform the input are left out. Winograd spreads one NaN, or the rounding of one huge value, over a
// tile, and an FFT spreads it over a whole image.
static bool is_direct(cudnnConvolutionFwdAlgo_t algorithm) {
    return algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM || algorithm == CUDNN_CONVOLUTION_FWD_ALGO_GEMM ||
           algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM ||
           algorithm == CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
}

// The candidates come fastest first. The descriptor keeps its own math type, under which each is asked about again.
static fr_status choose_algorithm(const cuda_context *context, convolution_routine *routine, bool *usable) {
    const cuda_dnn_api *dnn = &context->dnn;
    cudnnConvolutionFwdAlgoPerf_t candidates[MOST_CANDIDATES];
    int count = 0;
    cudnnStatus_t listed = dnn->cudnnGetConvolutionForwardAlgorithm_v7(
        context->dnn_handle, routine->input, routine->filter, routine->operation, routine->output, MOST_CANDIDATES,
        &count, candidates);
    if (is_unsupported(listed)) return NULL;
    FR_TRY(check(dnn, "cudnnGetConvolutionForwardAlgorithm_v7", listed));
    for (int i = 0; i < count && !*usable; i++) {
        routine->algorithm = candidates[i].algo;
        if (candidates[i].status != CUDNN_STATUS_SUCCESS || !is_direct(routine->algorithm)) continue;
        cudnnStatus_t sized = dnn->cudnnGetConvolutionForwardWorkspaceSize(
            context->dnn_handle, routine->input, routine->filter, routine->operation, routine->output,
            routine->algorithm, &routine->workspace_bytes);
        *usable = sized == CUDNN_STATUS_SUCCESS && routine->workspace_bytes <= MOST_WORKSPACE_BYTES;
    }
    return NULL;
}

fr_status fr_cuda_plan_convolution(cuda_context *context, const gpu_convolution *problem, cuda_routine **planned,
                                   size_t *workspace_bytes, bool *usable) {
    FR_TRY(start_dnn(context));
    if (context->dnn_state != CUDA_LOADED) return NULL;
    convolution_routine *routine = fr_alloc(1, sizeof *routine);
    FR_NEED(routine);
    routine->base = (cuda_routine){call, free_routine};
    routine->epilogue = problem->epilogue;
    *planned = &routine->base;
    bool fits = true;
    FR_TRY(describe(context, problem, routine, &fits));
    if (fits) FR_TRY(choose_algorithm(context, routine, usable));
    // The fused function needs a bias, and does without an activation for one algorithm only.
    routine->fuses = problem->epilogue.bias && routine->algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
    *workspace_bytes = routine->workspace_bytes;
    return NULL;
}
