// GEMM by CLBlast, which is optional: without it, generated kernels do the work.
#include <dlfcn.h>
#include <string.h>

#include "base/log.h"
#include "opencl/opencl.h"
#include "vendor/library.h"

// With a smaller matrix on the right, a generated kernel that does the epilogue too saves more than CLBlast would.
#define LEAST_RIGHT_ELEMENTS (128 * 128)
// CLBlast gets one call for each matrix of a batch, so a generated kernel takes a batch of smaller GEMMs at once.
#define LEAST_BATCHED_MULTIPLIES (1 << 24)
#define FIRST_CLBLAST_ERROR (-1000) // those above are OpenCL's own

// From clblast_c.h, so that building needs no part of CLBlast. Its batched GEMMs are not used: where a large matrix
// needs no padding, they ignore its offset and its batch stride.
enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };
typedef int (*sgemm_fn)(int layout, int a_transpose, int b_transpose, size_t m, size_t n, size_t k, float alpha,
                        cl_mem a, size_t a_offset, size_t a_leading, cl_mem b, size_t b_offset, size_t b_leading,
                        float beta, cl_mem c, size_t c_offset, size_t c_leading, cl_command_queue *queue,
                        cl_event *event);

fr_status fr_opencl_find_clblast(opencl_context *context, const char *setting) {
    if (setting && !strcmp(setting, "off")) return NULL;
    void *library = dlopen(setting ? setting : "libclblast.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library) return fr_context(fr_vendor_symbol(library, "CLBlastSgemm", &context->multiply), "CLBlast");
    if (setting) return fr_error(FERRULE_UNAVAILABLE, "cannot load CLBlast: %s", dlerror());
    fr_log(FERRULE_LOG_INFO, "opencl multiplies matrices without CLBlast: %s", dlerror());
    return NULL;
}

// In elements, from the start of the buffer.
static size_t start_of(ferrule_address address, int64_t batch_stride, int64_t index) {
    return address.offset / sizeof(float) + (size_t)(batch_stride * index);
}

// CLBlast's kernels index a buffer with an int, and it does not check that one is enough.
static bool is_in_reach(ferrule_address address, const gpu_matrix *matrix, int64_t batch, int64_t rows,
                        int64_t columns) {
    size_t span = (size_t)(matrix->leading * (matrix->transposed ? columns : rows));
    return start_of(address, matrix->batch_stride, batch - 1) + span <= INT32_MAX;
}

fr_status fr_opencl_call(ferrule_stream *handle, const gpu_routine *routine,
                         const ferrule_address operands[GPU_OPERAND_COUNT]) {
    opencl_stream *stream = (opencl_stream *)handle;
    const gpu_gemm *p = (const gpu_gemm *)routine;
    ferrule_address a = operands[GPU_A], b = operands[GPU_B], c = operands[GPU_RESULT];
    const gpu_matrix result = {.leading = p->columns, .batch_stride = p->rows * p->columns};
    if (!is_in_reach(a, &p->a, p->batch, p->rows, p->depth) || !is_in_reach(b, &p->b, p->batch, p->depth, p->columns) ||
        !is_in_reach(c, &result, p->batch, p->rows, p->columns))
        return fr_error(FERRULE_BACKEND_ERROR, "CLBlast cannot reach past 8 GiB of a buffer; set opencl.clblast=off");
    sgemm_fn sgemm;
    memcpy(&sgemm, &stream->context->multiply, sizeof sgemm);
    int code = 0;
    fr_opencl_begin_turn(stream->context);
    for (int64_t i = 0; i < p->batch && !code; i++) {
        code = sgemm(ROW_MAJOR, p->a.transposed ? TRANSPOSED : AS_IT_IS, p->b.transposed ? TRANSPOSED : AS_IT_IS,
                     p->rows, p->columns, p->depth, p->alpha, a.memory, start_of(a, p->a.batch_stride, i), p->a.leading,
                     b.memory, start_of(b, p->b.batch_stride, i), p->b.leading, 0, c.memory,
                     start_of(c, result.batch_stride, i), result.leading, &stream->queue, NULL);
    }
    fr_opencl_end_turn(stream->context, stream->queue);
    if (code <= FIRST_CLBLAST_ERROR) return fr_error(FERRULE_BACKEND_ERROR, "CLBlast failed with error %d", code);
    return fr_opencl_status(code, "CLBlast");
}

// CLBlast compiles its kernels in its first call, which had better not be a request's.
static fr_status try_clblast(void *context) {
    const gpu_gemm one = {1, 1, 1, 1, {.leading = 1}, {.leading = 1}, .alpha = 1};
    void *memory;
    ferrule_stream *stream = NULL;
    FR_TRY(fr_opencl_allocate(context, 2 * GPU_ALIGNMENT, &memory));
    ferrule_address operands[GPU_OPERAND_COUNT] = {
        [GPU_A] = {memory}, [GPU_B] = {memory}, [GPU_RESULT] = {memory, GPU_ALIGNMENT}};
    fr_status status = fr_opencl_base_driver.create_stream(context, &stream);
    if (!status) status = fr_opencl_call(stream, (const gpu_routine *)&one, operands);
    if (!status) status = fr_opencl_base_driver.synchronize(stream);
    if (stream) fr_opencl_base_driver.destroy_stream(stream);
    fr_opencl_free(context, memory);
    return status;
}

static fr_status clblast_works(void *context, bool *works) {
    opencl_device *device = ((opencl_context *)context)->device;
    pthread_mutex_lock(&device->mutex);
    fr_status status = device->clblast == OPENCL_UNTRIED ? try_clblast(context) : NULL;
    bool is_transient = ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY;
    if (device->clblast == OPENCL_UNTRIED && !is_transient) device->clblast = status ? OPENCL_FAILS : OPENCL_WORKS;
    *works = device->clblast == OPENCL_WORKS;
    pthread_mutex_unlock(&device->mutex);
    if (!status || is_transient) return status;
    fr_log(FERRULE_LOG_WARNING, "%s multiplies matrices without CLBlast: %s", device->name,
           ferrule_status_message(status));
    ferrule_status_free(status);
    return NULL;
}

fr_status fr_opencl_plan_gemm(void *context, const gpu_gemm *gemm, gpu_routine **routine, size_t *workspace_bytes) {
    const gpu_epilogue *epilogue = &gemm->epilogue;
    *routine = NULL;
    *workspace_bytes = 0;
    int64_t right_elements = gemm->columns * gemm->depth;
    bool is_large = right_elements >= LEAST_RIGHT_ELEMENTS &&
                    (gemm->batch == 1 || gemm->rows * right_elements >= LEAST_BATCHED_MULTIPLIES);
    bool works = ((opencl_context *)context)->multiply && is_large && !epilogue->bias && !epilogue->residual;
    if (works) FR_TRY(clblast_works(context, &works));
    if (!works) return NULL;
    gpu_gemm *kept = fr_alloc(1, sizeof *kept);
    FR_NEED(kept);
    *kept = *gemm;
    *routine = (gpu_routine *)kept;
    return NULL;
}
