// Building and launching generated kernels.
#include "opencl/opencl.h"

typedef struct opencl_kernel {
    cl_program program;
    cl_kernel handle;
    pthread_mutex_t launching; // a kernel holds its arguments until it is queued
} opencl_kernel;

static fr_status build_failure(const opencl_context *context, cl_program program) {
    size_t size = 0;
    cl_device_id id = context->device->id;
    context->cl->clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = fr_alloc(size + 1, 1);
    FR_NEED(log);
    context->cl->clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    fr_status status = fr_error(FERRULE_BACKEND_ERROR, "the driver cannot compile a kernel: %.1000s", log);
    fr_free(log);
    return status;
}

static fr_status build(const opencl_context *context, opencl_kernel *kernel) {
    const opencl_api *cl = context->cl;
    cl_device_id id = context->device->id;
    cl_int code = cl->clBuildProgram(kernel->program, 1, &id, context->build_options, NULL, NULL);
    if (code == CL_BUILD_PROGRAM_FAILURE) return build_failure(context, kernel->program);
    FR_TRY(fr_opencl_status(code, "clBuildProgram"));
    kernel->handle = cl->clCreateKernel(kernel->program, GPU_KERNEL_NAME, &code);
    FR_TRY(fr_opencl_status(code, "clCreateKernel"));
    size_t most;
    FR_TRY(OPENCL_CALL(cl, clGetKernelWorkGroupInfo, kernel->handle, id, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most,
                       NULL));
    if (most >= context->group_size) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "a kernel can have only %zu threads in a group; lower opencl.group_size",
                    most);
}

// Takes the program over.
static fr_status make_kernel(void *opened, cl_program program, gpu_kernel **made) {
    const opencl_context *context = opened;
    opencl_kernel *kernel = fr_alloc(1, sizeof *kernel);
    if (!kernel) context->cl->clReleaseProgram(program);
    FR_NEED(kernel);
    kernel->program = program;
    pthread_mutex_init(&kernel->launching, NULL);
    fr_opencl_begin_turn(context);
    fr_status status = build(context, kernel);
    fr_opencl_end_turn(context, NULL);
    if (status)
        fr_opencl_free_kernel(opened, (gpu_kernel *)kernel);
    else
        *made = (gpu_kernel *)kernel;
    return status;
}

fr_status fr_opencl_compile(void *opened, const char *source, gpu_kernel **kernel) {
    const opencl_context *context = opened;
    cl_int code;
    cl_program program = context->cl->clCreateProgramWithSource(context->device->context, 1, &source, NULL, &code);
    FR_TRY(fr_opencl_status(code, "clCreateProgramWithSource"));
    return make_kernel(opened, program, kernel);
}

fr_status fr_opencl_load_kernel(void *opened, const void *bytes, size_t size, gpu_kernel **kernel) {
    const opencl_context *context = opened;
    const unsigned char *binary = bytes;
    cl_int code;
    cl_program program = context->cl->clCreateProgramWithBinary(context->device->context, 1, &context->device->id,
                                                                &size, &binary, NULL, &code);
    FR_TRY(fr_opencl_status(code, "clCreateProgramWithBinary"));
    return make_kernel(opened, program, kernel);
}

static fr_status read_binary(const opencl_api *cl, cl_program program, void **bytes, size_t *size) {
    FR_TRY(OPENCL_CALL(cl, clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, NULL));
    FR_NEED(*bytes = fr_alloc(*size, 1));
    fr_status status = OPENCL_CALL(cl, clGetProgramInfo, program, CL_PROGRAM_BINARIES, sizeof *bytes, bytes, NULL);
    if (status) fr_free(*bytes);
    return status;
}

fr_status fr_opencl_binary(void *opened, const gpu_kernel *kernel, void **bytes, size_t *size) {
    const opencl_context *context = opened;
    fr_opencl_begin_turn(context);
    fr_status status = read_binary(context->cl, ((const opencl_kernel *)kernel)->program, bytes, size);
    fr_opencl_end_turn(context, NULL);
    return status;
}

void fr_opencl_free_kernel(void *opened, gpu_kernel *handle) {
    const opencl_api *cl = ((opencl_context *)opened)->cl;
    opencl_kernel *kernel = (opencl_kernel *)handle;
    if (kernel->handle) cl->clReleaseKernel(kernel->handle);
    cl->clReleaseProgram(kernel->program);
    pthread_mutex_destroy(&kernel->launching);
    fr_free(kernel);
}

static fr_status enqueue(const opencl_stream *stream, cl_kernel kernel, const gpu_launch *launch) {
    const opencl_api *cl = stream->context->cl;
    cl_uint argument = 0;
    for (int i = 0; i < launch->buffer_count; i++) {
        cl_ulong offset = launch->buffers[i].offset;
        FR_TRY(OPENCL_CALL(cl, clSetKernelArg, kernel, argument++, sizeof(cl_mem), &launch->buffers[i].memory));
        FR_TRY(OPENCL_CALL(cl, clSetKernelArg, kernel, argument++, sizeof offset, &offset));
    }
    FR_TRY(
        OPENCL_CALL(cl, clSetKernelArg, kernel, argument, launch->word_count * sizeof *launch->words, launch->words));
    size_t group = stream->context->group_size, threads = group * launch->groups;
    return OPENCL_CALL(cl, clEnqueueNDRangeKernel, stream->queue, kernel, 1, NULL, &threads, &group, 0, NULL, NULL);
}

fr_status fr_opencl_launch(ferrule_stream *handle, const gpu_launch *launch) {
    const opencl_stream *stream = (opencl_stream *)handle;
    opencl_kernel *kernel = (opencl_kernel *)launch->kernel;
    fr_opencl_begin_turn(stream->context);
    pthread_mutex_lock(&kernel->launching);
    fr_status status = enqueue(stream, kernel->handle, launch);
    pthread_mutex_unlock(&kernel->launching);
    fr_opencl_end_turn(stream->context, stream->queue);
    return status;
}
