// cuBLASLt, for float32: D = epilogue(alpha * op(A) * op(B) + beta * C), all column-major.
#include <cublasLt.h>
#include <string.h>

#include "double.h"

#define INVALID CUBLAS_STATUS_INVALID_VALUE
#define WORKSPACE_BYTES 1024 // which it asks for, and overwrites

typedef struct blas_handle {
    object base;
} blas_handle;

typedef struct matmul {
    object base;
    int bits; // that the multiplied numbers are rounded to
    int32_t transpose[2];
    uint32_t epilogue;
    CUdeviceptr bias;
} matmul;

typedef struct layout {
    object base;
    int64_t rows, columns, leading, batch_stride;
    int32_t batch;
} layout;

typedef struct preference {
    object base;
    uint64_t workspace_bytes;
    uint32_t alignments[4];
} preference;

enum { A, B, C, D };

const char *cublasLtGetStatusName(cublasStatus_t status) {
    return status == CUBLAS_STATUS_EXECUTION_FAILED ? "CUBLAS_STATUS_EXECUTION_FAILED" : "another CUBLAS_STATUS";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    ENTER();
    REQUIRE(current_device() != ANY_DEVICE && spares_captures(), CUBLAS_STATUS_NOT_INITIALIZED);
    *handle = (cublasLtHandle_t)CREATE(blas_handle, current_device());
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    ENTER();
    return DESTROY(blas_handle, handle) ? CUBLAS_STATUS_SUCCESS : INVALID;
}

// ---- Descriptors ----

static cublasStatus_t store(void *field, size_t field_size, const void *value, size_t size) {
    REQUIRE(value && size == field_size, INVALID);
    memcpy(field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

#define STORE(field) store(&(field), sizeof(field), value, size)

static cublasStatus_t unknown_attribute(int attribute) {
    violation("attribute %d is unknown", attribute);
    return INVALID;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    ENTER();
    int bits = compute == CUBLAS_COMPUTE_32F ? 23 : compute == CUBLAS_COMPUTE_32F_FAST_16BF ? 7 : 10;
    REQUIRE(bits != 10 || compute == CUBLAS_COMPUTE_32F_FAST_TF32 || compute == CUBLAS_COMPUTE_32F_FAST_16F, INVALID);
    REQUIRE(scale == CUDA_R_32F, INVALID);
    matmul *created = CREATE(matmul, ANY_DEVICE);
    created->bits = bits;
    created->epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    *handle = (cublasLtMatmulDesc_t)created;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
    ENTER();
    return DESTROY(matmul, handle) ? CUBLAS_STATUS_SUCCESS : INVALID;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t size) {
    ENTER();
    REQUIRE(USABLE(matmul, handle), INVALID);
    matmul *operation = (matmul *)handle;
    switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return STORE(operation->transpose[A]);
    case CUBLASLT_MATMUL_DESC_TRANSB: return STORE(operation->transpose[B]);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return STORE(operation->epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return STORE(operation->bias);
    default: return unknown_attribute(attribute);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    ENTER();
    REQUIRE(type == CUDA_R_32F && rows > 0 && columns > 0 && leading >= (int64_t)rows, INVALID);
    layout *created = CREATE(layout, ANY_DEVICE);
    *created = (layout){created->base, (int64_t)rows, (int64_t)columns, leading, .batch = 1};
    *handle = (cublasLtMatrixLayout_t)created;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
    ENTER();
    return DESTROY(layout, handle) ? CUBLAS_STATUS_SUCCESS : INVALID;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void *value,
                                                size_t size) {
    ENTER();
    REQUIRE(USABLE(layout, handle), INVALID);
    switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return STORE(((layout *)handle)->batch);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return STORE(((layout *)handle)->batch_stride);
    default: return unknown_attribute(attribute);
    }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) {
    ENTER();
    preference *created = CREATE(preference, ANY_DEVICE);
    *created = (preference){created->base, .alignments = {256, 256, 256, 256}};
    *handle = (cublasLtMatmulPreference_t)created;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
    ENTER();
    return DESTROY(preference, handle) ? CUBLAS_STATUS_SUCCESS : INVALID;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
                                                    size_t size) {
    ENTER();
    REQUIRE(USABLE(preference, handle), INVALID);
    preference *wishes = (preference *)handle;
    switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return STORE(wishes->workspace_bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return STORE(wishes->alignments[A]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return STORE(wishes->alignments[B]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return STORE(wishes->alignments[C]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return STORE(wishes->alignments[D]);
    default: return unknown_attribute(attribute);
    }
}

// ---- Products ----

typedef struct product {
    matmul operation;
    layout layouts[4];
    int64_t depth;
    CUdeviceptr addresses[4], workspace;
    size_t workspace_bytes;
    float alpha, beta;
} product;

// An algorithm counts on the alignments that it was chosen for.
typedef struct algorithm {
    const matmul *operation;
    preference wishes;
} algorithm;

_Static_assert(sizeof(algorithm) <= sizeof(cublasLtMatmulAlgo_t), "it is kept in one");

static cublasStatus_t describe(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                               const cublasLtMatrixLayout_t layouts[4], product *call) {
    REQUIRE(USABLE(blas_handle, handle) && USABLE(matmul, operation), INVALID);
    call->operation = *(matmul *)operation;
    for (int i = A; i <= D; i++) {
        REQUIRE(USABLE(layout, layouts[i]), INVALID);
        call->layouts[i] = *(layout *)layouts[i];
        REQUIRE(call->layouts[i].batch == call->layouts[A].batch, INVALID);
    }
    const layout *a = &call->layouts[A], *b = &call->layouts[B], *c = &call->layouts[C], *d = &call->layouts[D];
    bool flip_a = call->operation.transpose[A] == CUBLAS_OP_T, flip_b = call->operation.transpose[B] == CUBLAS_OP_T;
    call->depth = flip_a ? a->rows : a->columns;
    REQUIRE(call->depth == (flip_b ? b->columns : b->rows), INVALID);
    REQUIRE(d->rows == (flip_a ? a->columns : a->rows) && d->columns == (flip_b ? b->rows : b->columns), INVALID);
    REQUIRE(c->rows == d->rows && c->columns == d->columns, INVALID);
    uint32_t epilogue = call->operation.epilogue;
    REQUIRE(epilogue == CUBLASLT_EPILOGUE_DEFAULT || (epilogue && !(epilogue & ~CUBLASLT_EPILOGUE_RELU_BIAS)), INVALID);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    ENTER();
    product call;
    REQUIRE(!describe(handle, operation, (cublasLtMatrixLayout_t[]){a, b, c, d}, &call), INVALID);
    REQUIRE(USABLE(preference, wishes) && wanted > 0, INVALID);
    algorithm chosen = {(matmul *)operation, *(preference *)wishes};
    chosen.wishes.workspace_bytes = chosen.wishes.workspace_bytes >= WORKSPACE_BYTES ? WORKSPACE_BYTES : 0;
    *results = (cublasLtMatmulHeuristicResult_t){.workspaceSize = chosen.wishes.workspace_bytes};
    memcpy(&results->algo, &chosen, sizeof chosen);
    *count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

static int64_t index_of(const layout *form, bool transposed, int64_t batch, int64_t row, int64_t column) {
    return batch * form->batch_stride + (transposed ? column + row * form->leading : row + column * form->leading);
}

static size_t bytes_of(const layout *form) {
    return sizeof(float) * (size_t)(index_of(form, false, form->batch - 1, form->rows - 1, form->columns - 1) + 1);
}

static float element_of(const product *call, float *const data[4], int64_t batch, int64_t row, int64_t column) {
    const matmul *operation = &call->operation;
    double sum = 0;
    for (int64_t k = 0; k < call->depth; k++) {
        float a = data[A][index_of(&call->layouts[A], operation->transpose[A], batch, row, k)];
        float b = data[B][index_of(&call->layouts[B], operation->transpose[B], batch, k, column)];
        sum += (double)round_to_bits(a, operation->bits) * round_to_bits(b, operation->bits);
    }
    float addend = call->beta != 0 ? data[C][index_of(&call->layouts[C], false, batch, row, column)] : 0;
    return call->alpha * (float)sum + call->beta * addend;
}

static void run_product(const void *arguments, int device) {
    const product *call = arguments;
    const layout *result = &call->layouts[D];
    uint32_t epilogue = call->operation.epilogue;
    float *data[4], *bias = NULL;
    for (int i = A; i <= D; i++) {
        data[i] = double_resolve(call->addresses[i], bytes_of(&call->layouts[i]), device);
        if (!data[i]) return;
    }
    if (epilogue & CUBLASLT_EPILOGUE_BIAS) {
        bias = double_resolve(call->operation.bias, sizeof(float) * (size_t)result->rows, device);
        if (!bias) return;
    }
    scribble(call->workspace, call->workspace_bytes, device);
    for (int64_t i = 0; i < result->batch * result->columns * result->rows; i++) {
        int64_t row = i % result->rows, column = i / result->rows % result->columns;
        int64_t batch = i / result->rows / result->columns;
        float number = element_of(call, data, batch, row, column) + (bias ? bias[row] : 0);
        data[D][index_of(result, false, batch, row, column)] =
            epilogue & CUBLASLT_EPILOGUE_RELU && !(number > 0) ? 0 : number; // which may lose a NaN
    }
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *choice, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    ENTER();
    product call = {.addresses = {(uintptr_t)a, (uintptr_t)b, (uintptr_t)c, (uintptr_t)d},
                    .workspace = (uintptr_t)workspace,
                    .workspace_bytes = workspace_bytes,
                    .alpha = *(const float *)alpha,
                    .beta = *(const float *)beta};
    REQUIRE(!describe(handle, operation, (cublasLtMatrixLayout_t[]){a_layout, b_layout, c_layout, d_layout}, &call),
            INVALID);
    algorithm chosen;
    memcpy(&chosen, choice, sizeof chosen);
    REQUIRE(chosen.operation == (matmul *)operation, INVALID);
    REQUIRE(workspace_bytes >= chosen.wishes.workspace_bytes && call.workspace % 256 == 0, INVALID);
    for (int i = A; i <= D; i++) {
        CUdeviceptr second = call.addresses[i] + sizeof(float) * (size_t)call.layouts[i].batch_stride;
        REQUIRE((call.addresses[i] | second) % chosen.wishes.alignments[i] == 0, CUBLAS_STATUS_NOT_SUPPORTED);
    }
    REQUIRE(d != a && d != b, INVALID);
    return enqueue(stream, run_product, &call, sizeof call) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
