// cuDNN's convolutions, for dense float32 tensors with the channels first.
#include <cudnn.h>
#include <string.h>

#include "double.h"

#define BAD CUDNN_STATUS_BAD_PARAM
#define MOST_RANK 5
#define WORKSPACE_BYTES 2048 // for each step of an algorithm's number

typedef struct dnn_handle {
    object base;
    CUstream stream;
} dnn_handle;

// One of rank 4 is kept with a depth of 1.
typedef struct tensor {
    object base;
    int rank;
    int64_t dims[MOST_RANK], count;
} tensor, filter;

typedef struct convolution {
    object base;
    int rank, groups, pads[MOST_RANK], strides[MOST_RANK], dilations[MOST_RANK]; // by the axes of a tensor
    cudnnMathType_t math;
} convolution;

typedef struct activation {
    object base;
    cudnnActivationMode_t mode;
} activation;

const char *cudnnGetErrorString(cudnnStatus_t status) {
    return status == CUDNN_STATUS_EXECUTION_FAILED ? "CUDNN_STATUS_EXECUTION_FAILED" : "another CUDNN_STATUS";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    ENTER();
    REQUIRE(current_device() != ANY_DEVICE && spares_captures(), CUDNN_STATUS_NOT_INITIALIZED);
    *handle = (cudnnHandle_t)CREATE(dnn_handle, current_device());
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    ENTER();
    return DESTROY(dnn_handle, handle) ? CUDNN_STATUS_SUCCESS : BAD;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    ENTER();
    REQUIRE(USABLE(dnn_handle, handle) && is_usable(stream, "stream", current_device()), BAD);
    ((dnn_handle *)handle)->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

// ---- Descriptors ----

#define DESCRIPTOR(Name, type)                                                               \
    cudnnStatus_t cudnnCreate##Name##Descriptor(cudnn##Name##Descriptor_t *handle) {         \
        ENTER();                                                                             \
        *handle = (cudnn##Name##Descriptor_t)create_object(#type, sizeof(type), ANY_DEVICE); \
        return CUDNN_STATUS_SUCCESS;                                                         \
    }                                                                                        \
    cudnnStatus_t cudnnDestroy##Name##Descriptor(cudnn##Name##Descriptor_t handle) {         \
        ENTER();                                                                             \
        return DESTROY(type, handle) ? CUDNN_STATUS_SUCCESS : BAD;                           \
    }

DESCRIPTOR(Tensor, tensor)
DESCRIPTOR(Filter, filter)
DESCRIPTOR(Convolution, convolution)
DESCRIPTOR(Activation, activation)

static cudnnStatus_t set_sizes(tensor *form, cudnnDataType_t type, int rank, const int dims[]) {
    REQUIRE(type == CUDNN_DATA_FLOAT && (rank == 4 || rank == 5), BAD);
    *form = (tensor){form->base, rank, {[2] = 1}, 1};
    for (int axis = 0; axis < rank; axis++) {
        REQUIRE(dims[axis] > 0, BAD);
        form->dims[axis < 2 ? axis : axis + MOST_RANK - rank] = dims[axis];
        form->count *= dims[axis];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t handle, cudnnDataType_t type, int rank,
                                         const int dims[], const int strides[]) {
    ENTER();
    REQUIRE(USABLE(tensor, handle), BAD);
    for (int axis = 0; axis < rank; axis++)
        REQUIRE(strides[axis] == (axis == rank - 1 ? 1 : strides[axis + 1] * dims[axis + 1]), BAD);
    return set_sizes((tensor *)handle, type, rank, dims);
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t handle, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int dims[]) {
    ENTER();
    REQUIRE(USABLE(filter, handle) && format == CUDNN_TENSOR_NCHW, BAD);
    return set_sizes((filter *)handle, type, rank, dims);
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t handle, int spatial, const int pads[],
                                              const int strides[], const int dilations[], cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
    ENTER();
    REQUIRE(USABLE(convolution, handle) && (spatial == 2 || spatial == 3), BAD);
    REQUIRE(mode == CUDNN_CROSS_CORRELATION && type == CUDNN_DATA_FLOAT, BAD);
    convolution *operation = (convolution *)handle;
    *operation = (convolution){operation->base, spatial + 2, 1, .strides[2] = 1, .dilations[2] = 1};
    for (int i = 0, axis = MOST_RANK - spatial; i < spatial; i++, axis++) {
        REQUIRE(pads[i] >= 0 && strides[i] > 0 && dilations[i] > 0, BAD);
        operation->pads[axis] = pads[i];
        operation->strides[axis] = strides[i];
        operation->dilations[axis] = dilations[i];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t handle, int groups) {
    ENTER();
    REQUIRE(USABLE(convolution, handle) && groups > 0, BAD);
    ((convolution *)handle)->groups = groups;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t handle, cudnnMathType_t math) {
    ENTER();
    REQUIRE(USABLE(convolution, handle), BAD);
    ((convolution *)handle)->math = math;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t handle, cudnnActivationMode_t mode,
                                           cudnnNanPropagation_t nans, double ceiling) {
    ENTER();
    (void)ceiling;
    REQUIRE(USABLE(activation, handle) && nans == CUDNN_PROPAGATE_NAN, BAD);
    REQUIRE(mode == CUDNN_ACTIVATION_RELU || mode == CUDNN_ACTIVATION_IDENTITY, BAD);
    ((activation *)handle)->mode = mode;
    return CUDNN_STATUS_SUCCESS;
}

// ---- Every call is y = activation(alpha * conv(x, w) + z_scale * z + bias), less the parts that it lacks ----

typedef struct step {
    tensor x, w, z, y;
    convolution operation;
    CUdeviceptr x_address, w_address, z_address, bias_address, y_address, workspace;
    size_t workspace_bytes;
    float alpha, z_scale, y_scale;
    bool relu;
} step;

static float convolve_at(const step *call, const float *x, const float *w, int64_t index) {
    const convolution *operation = &call->operation;
    int bits = operation->math == CUDNN_FMA_MATH ? 23 : 10; // tf32 is the default
    int64_t at[MOST_RANK];
    for (int axis = MOST_RANK - 1; axis >= 0; index /= call->y.dims[axis--]) at[axis] = index % call->y.dims[axis];
    int64_t taps = call->w.count / call->w.dims[0], group = at[1] / (call->w.dims[0] / operation->groups);
    double sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t rest = tap, source = 0, stride = 1;
        bool inside = true;
        for (int axis = MOST_RANK - 1; axis >= 2; rest /= call->w.dims[axis], stride *= call->x.dims[axis--]) {
            int64_t position = at[axis] * operation->strides[axis] - operation->pads[axis] +
                               rest % call->w.dims[axis] * operation->dilations[axis];
            inside &= position >= 0 && position < call->x.dims[axis];
            source += position * stride;
        }
        source += (at[0] * call->x.dims[1] + group * call->w.dims[1] + rest) * stride;
        if (inside) sum += (double)round_to_bits(x[source], bits) * round_to_bits(w[at[1] * taps + tap], bits);
    }
    return (float)sum;
}

static bool resolve(CUdeviceptr address, int64_t count, int device, float **data) {
    *data = address ? double_resolve(address, sizeof(float) * (size_t)count, device) : NULL;
    return *data || !address;
}

static void run_step(const void *arguments, int device) {
    const step *call = arguments;
    int64_t channels = call->y.dims[1], plane = call->y.count / call->y.dims[0] / channels;
    float *x, *w, *z, *bias, *y;
    if (!resolve(call->x_address, call->x.count, device, &x) || !resolve(call->w_address, call->w.count, device, &w) ||
        !resolve(call->z_address, call->z.count, device, &z) || !resolve(call->bias_address, channels, device, &bias) ||
        !resolve(call->y_address, call->y.count, device, &y) || !y)
        return;
    scribble(call->workspace, call->workspace_bytes, device);
    for (int64_t i = 0; i < call->y.count; i++) {
        float number = x && w ? call->alpha * convolve_at(call, x, w, i) : 0;
        int64_t channel = i / plane % channels;
        if (z && call->z_scale != 0) number += call->z_scale * z[call->z.count == call->y.count ? i : channel];
        if (bias) number += bias[channel];
        if (call->relu && !(number > 0)) number = 0; // NVIDIA does not promise to keep a NaN
        y[i] = call->y_scale != 0 ? number + call->y_scale * y[i] : number;
    }
}

static cudnnStatus_t queue_step(cudnnHandle_t handle, const step *call) {
    REQUIRE(USABLE(dnn_handle, handle) && call->y_address, BAD);
    bool queued = !enqueue(((dnn_handle *)handle)->stream, run_step, call, sizeof *call);
    return queued ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

static bool same_sizes(const tensor *a, const tensor *b) {
    return a->rank == b->rank && !memcmp(a->dims, b->dims, sizeof a->dims);
}

static bool is_bias_of(const tensor *bias, const tensor *y) {
    return bias->rank == y->rank && bias->dims[1] == y->dims[1] && bias->count == y->dims[1];
}

static cudnnStatus_t describe(cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
                              cudnnConvolutionDescriptor_t operation, cudnnTensorDescriptor_t y, step *call) {
    REQUIRE(USABLE(dnn_handle, handle) && USABLE(tensor, x) && USABLE(filter, w) && USABLE(tensor, y), BAD);
    REQUIRE(USABLE(convolution, operation), BAD);
    *call = (step){.x = *(tensor *)x, .w = *(filter *)w, .y = *(tensor *)y, .operation = *(convolution *)operation};
    const convolution *how = &call->operation;
    REQUIRE(call->x.rank == how->rank && call->w.rank == how->rank && call->y.rank == how->rank, BAD);
    REQUIRE(call->x.dims[0] == call->y.dims[0] && call->x.dims[1] == call->w.dims[1] * how->groups, BAD);
    REQUIRE(call->y.dims[1] == call->w.dims[0] && call->w.dims[0] % how->groups == 0, BAD);
    for (int axis = 2; axis < MOST_RANK; axis++) {
        int64_t reach = (call->w.dims[axis] - 1) * how->dilations[axis] + 1;
        int64_t room = call->x.dims[axis] + 2 * (int64_t)how->pads[axis] - reach;
        REQUIRE(room >= 0 && call->y.dims[axis] == 1 + room / how->strides[axis], BAD);
    }
    return CUDNN_STATUS_SUCCESS;
}

// ---- Algorithms ----

static bool has_algorithm(const step *call, cudnnConvolutionFwdAlgo_t algorithm) {
    if (algorithm != CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD) return algorithm != CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
    return call->w.rank == 4 && call->w.dims[3] == 3 && call->w.dims[4] == 3 && call->operation.strides[4] == 1;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t x,
                                                     cudnnFilterDescriptor_t w, cudnnConvolutionDescriptor_t operation,
                                                     cudnnTensorDescriptor_t y, int wanted, int *count,
                                                     cudnnConvolutionFwdAlgoPerf_t *results) {
    ENTER();
    static const cudnnConvolutionFwdAlgo_t order[] = {CUDNN_CONVOLUTION_FWD_ALGO_DIRECT, CUDNN_CONVOLUTION_FWD_ALGO_FFT,
                                                      CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD,
                                                      CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM};
    step call;
    REQUIRE(!describe(handle, x, w, operation, y, &call) && wanted > 0, BAD);
    for (*count = 0; *count < wanted && *count < (int)(sizeof order / sizeof *order); ++*count) {
        bool works = has_algorithm(&call, order[*count]);
        results[*count] = (cudnnConvolutionFwdAlgoPerf_t){
            .algo = order[*count], .status = works ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED};
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, cudnnTensorDescriptor_t x,
                                                      cudnnFilterDescriptor_t w, cudnnConvolutionDescriptor_t operation,
                                                      cudnnTensorDescriptor_t y, cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t *bytes) {
    ENTER();
    step call;
    REQUIRE(!describe(handle, x, w, operation, y, &call), BAD);
    *bytes = WORKSPACE_BYTES * (size_t)algorithm;
    return has_algorithm(&call, algorithm) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

// ---- Calls ----

static cudnnStatus_t bind(step *call, const void *alpha, const void *x, const void *w, void *y,
                          cudnnConvolutionFwdAlgo_t algorithm, void *workspace, size_t workspace_bytes) {
    REQUIRE(x && w && x != y && has_algorithm(call, algorithm), BAD);
    REQUIRE(workspace_bytes >= WORKSPACE_BYTES * (size_t)algorithm, BAD);
    if (algorithm == CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD) end_call(&(int){begin_call("Winograd")});
    call->alpha = *(const float *)alpha;
    call->x_address = (uintptr_t)x;
    call->w_address = (uintptr_t)w;
    call->y_address = (uintptr_t)y;
    call->workspace = (uintptr_t)workspace;
    call->workspace_bytes = workspace_bytes;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t x_form,
                                      const void *x, cudnnFilterDescriptor_t w_form, const void *w,
                                      cudnnConvolutionDescriptor_t operation, cudnnConvolutionFwdAlgo_t algorithm,
                                      void *workspace, size_t workspace_bytes, const void *beta,
                                      cudnnTensorDescriptor_t y_form, void *y) {
    ENTER();
    step call;
    REQUIRE(!describe(handle, x_form, w_form, operation, y_form, &call), BAD);
    REQUIRE(!bind(&call, alpha, x, w, y, algorithm, workspace, workspace_bytes), BAD);
    call.y_scale = *(const float *)beta;
    return queue_step(handle, &call);
}

cudnnStatus_t cudnnConvolutionBiasActivationForward(
    cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t x_form, const void *x,
    cudnnFilterDescriptor_t w_form, const void *w, cudnnConvolutionDescriptor_t operation,
    cudnnConvolutionFwdAlgo_t algorithm, void *workspace, size_t workspace_bytes, const void *z_scale,
    cudnnTensorDescriptor_t z_form, const void *z, cudnnTensorDescriptor_t bias_form, const void *bias,
    cudnnActivationDescriptor_t function, cudnnTensorDescriptor_t y_form, void *y) {
    ENTER();
    step call;
    REQUIRE(!describe(handle, x_form, w_form, operation, y_form, &call), BAD);
    REQUIRE(!bind(&call, alpha, x, w, y, algorithm, workspace, workspace_bytes), BAD);
    REQUIRE(z && USABLE(tensor, z_form) && same_sizes((tensor *)z_form, &call.y), BAD);
    REQUIRE(bias && USABLE(tensor, bias_form) && is_bias_of((tensor *)bias_form, &call.y), BAD);
    REQUIRE(USABLE(activation, function), BAD);
    call.relu = ((activation *)function)->mode == CUDNN_ACTIVATION_RELU;
    REQUIRE(call.relu || algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, CUDNN_STATUS_NOT_SUPPORTED);
    call.z = call.y;
    call.z_scale = *(const float *)z_scale;
    call.z_address = (uintptr_t)z;
    call.bias_address = (uintptr_t)bias;
    return queue_step(handle, &call);
}

cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const void *alpha, cudnnTensorDescriptor_t z_form, const void *z,
                             const void *beta, cudnnTensorDescriptor_t y_form, void *y) {
    ENTER();
    REQUIRE(z && USABLE(tensor, z_form) && USABLE(tensor, y_form), BAD);
    step call = {.z = *(tensor *)z_form,
                 .y = *(tensor *)y_form,
                 .z_address = (uintptr_t)z,
                 .y_address = (uintptr_t)y,
                 .z_scale = *(const float *)alpha,
                 .y_scale = *(const float *)beta};
    REQUIRE(same_sizes(&call.z, &call.y) || is_bias_of(&call.z, &call.y), BAD);
    return queue_step(handle, &call);
}
