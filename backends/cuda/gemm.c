// GEMM by cuBLASLt. It is column-major, so it computes the transposed result, from b and then a.
#include "cuda/context.h"

#define MOST_WORKSPACE_BYTES ((uint64_t)32 << 20) // what NVIDIA advises for its largest GPUs
#define MOST_BATCH 65535                          // which is one dimension of a grid

typedef struct gemm_routine {
    cuda_routine base;
    pthread_mutex_t calling; // `operation` holds the address of the bias, which is each call's own
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t first, second, result;
    cublasLtMatmulHeuristicResult_t choice;
    float alpha;
    gpu_epilogue epilogue;
} gemm_routine;

static fr_status check(const cuda_blas_api *blas, const char *function, cublasStatus_t result) {
    if (result == CUBLAS_STATUS_SUCCESS) return NULL;
    return fr_error(result == CUBLAS_STATUS_ALLOC_FAILED ? FERRULE_OUT_OF_MEMORY : FERRULE_BACKEND_ERROR,
                    "%s failed: %s", function, blas->cublasLtGetStatusName(result));
}

#define CALL(blas, function, ...) check(blas, #function, (blas)->function(__VA_ARGS__))
// The value must have the very type that the attribute is documented with.
#define SET(blas, kind, object, attribute, type, value) \
    CALL(blas, cublasLt##kind##SetAttribute, object, attribute, &(type){value}, sizeof(type))

fr_status fr_cuda_start_blas(cuda_context *context) {
    if (context->blas_state != CUDA_UNTRIED) return NULL;
    cublasLtHandle_t handle = NULL;
    fr_status status = fr_cuda_load_blas(context->folders, &context->api, &context->blas);
    if (!status) status = CALL(&context->blas, cublasLtCreate, &handle);
    if (status) return fr_cuda_do_without(&context->blas_state, "matrix products", status);
    context->blas_handle = handle;
    context->blas_state = CUDA_LOADED;
    return NULL;
}

// ---- Calling ----

static fr_status multiply(const cuda_stream *stream, const gemm_routine *routine, const ferrule_address *operands) {
    const cuda_blas_api *blas = &stream->context->blas;
    if (routine->epilogue.bias) {
        FR_TRY(SET(blas, MatmulDesc, routine->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *,
                   cuda_operand(operands[GPU_BIAS])));
    }
    float beta = routine->epilogue.residual ? 1.0F : 0.0F;
    void *result = cuda_operand(operands[GPU_RESULT]);
    const void *addend = routine->epilogue.residual ? cuda_operand(operands[GPU_RESIDUAL]) : result;
    size_t workspace_bytes = routine->choice.workspaceSize;
    return CALL(blas, cublasLtMatmul, stream->context->blas_handle, routine->operation, &routine->alpha,
                cuda_operand(operands[GPU_B]), routine->first, cuda_operand(operands[GPU_A]), routine->second, &beta,
                addend, routine->result, result, routine->result, &routine->choice.algo,
                workspace_bytes ? cuda_operand(operands[GPU_WORKSPACE]) : NULL, workspace_bytes, stream->native);
}

static fr_status call(cuda_stream *stream, cuda_routine *base, const ferrule_address *operands) {
    gemm_routine *routine = (gemm_routine *)base;
    pthread_mutex_lock(&routine->calling);
    fr_status status = multiply(stream, routine, operands);
    pthread_mutex_unlock(&routine->calling);
    return status;
}

static void free_routine(cuda_context *context, cuda_routine *base) {
    gemm_routine *routine = (gemm_routine *)base;
    const cublasLtMatrixLayout_t layouts[] = {routine->first, routine->second, routine->result};
    for (size_t i = 0; i < FR_COUNT_OF(layouts); i++) {
        if (layouts[i]) context->blas.cublasLtMatrixLayoutDestroy(layouts[i]);
    }
    if (routine->operation) context->blas.cublasLtMatmulDescDestroy(routine->operation);
    pthread_mutex_destroy(&routine->calling);
    fr_free(routine);
}

// ---- Planning ----

// A row-major matrix of `rows` by `columns` is, as it lies, a column-major one of `columns` by `rows`.
static fr_status describe_matrix(const cuda_blas_api *blas, const gpu_matrix *matrix, int64_t batch, int64_t rows,
                                 int64_t columns, cublasLtMatrixLayout_t *layout) {
    FR_TRY(CALL(blas, cublasLtMatrixLayoutCreate, layout, CUDA_R_32F, (uint64_t)(matrix->transposed ? rows : columns),
                (uint64_t)(matrix->transposed ? columns : rows), matrix->leading));
    if (batch == 1) return NULL;
    FR_TRY(SET(blas, MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)batch));
    return SET(blas, MatrixLayout, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, matrix->batch_stride);
}

// The operands stay float32, and so do the sums. The FAST types let tensor cores round what is multiplied.
static fr_status describe_operation(const cuda_context *context, const gpu_gemm *gemm,
                                    cublasLtMatmulDesc_t *operation) {
    static const cublasComputeType_t types[] = {[CUDA_EXACT_F32] = CUBLAS_COMPUTE_32F,
                                                [CUDA_TF32] = CUBLAS_COMPUTE_32F_FAST_TF32,
                                                [CUDA_F16] = CUBLAS_COMPUTE_32F_FAST_16F,
                                                [CUDA_BF16] = CUBLAS_COMPUTE_32F_FAST_16BF};
    const cuda_blas_api *blas = &context->blas;
    FR_TRY(CALL(blas, cublasLtMatmulDescCreate, operation, types[context->precision], CUDA_R_32F));
    FR_TRY(SET(blas, MatmulDesc, *operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
               gemm->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    FR_TRY(SET(blas, MatmulDesc, *operation, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
               gemm->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    FR_TRY(SET(blas, MatmulDesc, *operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t,
               gemm->epilogue.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
    if (!gemm->epilogue.bias) return NULL;
    // The heuristic reads no more than the alignment of this address.
    return SET(blas, MatmulDesc, *operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t, GPU_ALIGNMENT);
}

// The alignment that every matrix of the batch has.
static uint32_t alignment_of(const gpu_matrix *matrix, int64_t batch) {
    uint32_t alignment = (uint32_t)matrix->alignment;
    while (batch > 1 && matrix->batch_stride * (int64_t)sizeof(float) % alignment) alignment /= 2;
    return alignment;
}

static fr_status choose_algorithm(const cuda_context *context, const gpu_gemm *gemm, const gpu_matrix *result,
                                  cublasLtMatmulPreference_t preference, gemm_routine *routine, bool *usable) {
    const cuda_blas_api *blas = &context->blas;
    const struct {
        cublasLtMatmulPreferenceAttributes_t attribute;
        const gpu_matrix *matrix;
    } alignments[] = {{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &gemm->b},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &gemm->a},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result}};
    for (size_t i = 0; i < FR_COUNT_OF(alignments); i++) {
        FR_TRY(SET(blas, MatmulPreference, preference, alignments[i].attribute, uint32_t,
                   alignment_of(alignments[i].matrix, gemm->batch)));
    }
    FR_TRY(SET(blas, MatmulPreference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
               MOST_WORKSPACE_BYTES));
    int count = 0;
    cublasStatus_t found =
        blas->cublasLtMatmulAlgoGetHeuristic(context->blas_handle, routine->operation, routine->first, routine->second,
                                             routine->result, routine->result, preference, 1, &routine->choice, &count);
    if (found == CUBLAS_STATUS_NOT_SUPPORTED) return NULL;
    FR_TRY(check(blas, "cublasLtMatmulAlgoGetHeuristic", found));
    *usable = count > 0 && routine->choice.state == CUBLAS_STATUS_SUCCESS;
    return NULL;
}

static bool is_within_limits(const gpu_gemm *gemm) {
    const int64_t sizes[] = {gemm->rows, gemm->columns, gemm->depth, gemm->a.leading, gemm->b.leading};
    for (size_t i = 0; i < FR_COUNT_OF(sizes); i++) {
        if (sizes[i] > INT32_MAX) return false;
    }
    return gemm->batch <= MOST_BATCH;
}

fr_status fr_cuda_plan_gemm(cuda_context *context, const gpu_gemm *gemm, cuda_routine **planned,
                            size_t *workspace_bytes, bool *usable) {
    FR_TRY(fr_cuda_start_blas(context));
    if (context->blas_state != CUDA_LOADED || !is_within_limits(gemm)) return NULL;
    gemm_routine *routine = fr_alloc(1, sizeof *routine);
    FR_NEED(routine);
    *routine = (gemm_routine){.base = {call, free_routine}, .alpha = gemm->alpha, .epilogue = gemm->epilogue};
    pthread_mutex_init(&routine->calling, NULL);
    *planned = &routine->base;

    const cuda_blas_api *blas = &context->blas;
    gpu_matrix result = {
        .leading = gemm->columns, .batch_stride = gemm->rows * gemm->columns, .alignment = GPU_ALIGNMENT};
    FR_TRY(describe_operation(context, gemm, &routine->operation));
    FR_TRY(describe_matrix(blas, &gemm->b, gemm->batch, gemm->depth, gemm->columns, &routine->first));
    FR_TRY(describe_matrix(blas, &gemm->a, gemm->batch, gemm->rows, gemm->depth, &routine->second));
    FR_TRY(describe_matrix(blas, &result, gemm->batch, gemm->rows, gemm->columns, &routine->result));
    cublasLtMatmulPreference_t preference = NULL;
    FR_TRY(CALL(blas, cublasLtMatmulPreferenceCreate, &preference));
    fr_status status = choose_algorithm(context, gemm, &result, preference, routine, usable);
    blas->cublasLtMatmulPreferenceDestroy(preference);
    *workspace_bytes = routine->choice.workspaceSize;
    return status;
}
