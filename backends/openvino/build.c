// Compiling a segment with OpenVINO, and saving and restoring the result.
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "openvino/openvino.h"

// ---- Compiling ----

// ONNX cannot say that a size lies in a range, so the model is told once it is read.
static fr_status bound_inputs(const fr_openvino *ov, const fr_vendor_job *job, fr_arena *arena, ov_model_t *model) {
    size_t count = job->graph->inputs.count;
    size_t *ports = fr_arena_alloc(arena, count, sizeof *ports);
    ov_partial_shape_t *shapes = fr_arena_alloc(arena, count, sizeof *shapes);
    ov_dimension_t *dims = fr_arena_alloc(arena, count, FR_MAX_RANK * sizeof *dims);
    FR_NEED(ports && shapes && dims);
    bool bounded = false;
    for (size_t i = 0; i < count; i++) {
        const fr_range *range = &job->inputs[i].range;
        ports[i] = i;
        shapes[i] = (ov_partial_shape_t){{range->max.rank, range->max.rank}, dims + i * FR_MAX_RANK};
        for (int axis = 0; axis < range->max.rank; axis++) {
            int64_t min = range->min.dims[axis], max = range->max.dims[axis];
            shapes[i].dims[axis] = (ov_dimension_t){max == FR_UNKNOWN ? -1 : min, max};
            bounded |= max > min;
        }
    }
    return bounded ? FR_OPENVINO(ov, model_reshape_by_port_indexes(model, ports, shapes, count)) : NULL;
}

static fr_status compile(const fr_vendor_job *job, fr_openvino_build *build) {
    const fr_openvino_device *state = job->device->state;
    const fr_openvino *ov = state->ov;
    ov_model_t *model;
    FR_TRY(fr_openvino_read_model(job, &model));
    fr_arena arena = {0};
    fr_status status = bound_inputs(ov, job, &arena, model);
    if (!status) {
        status = FR_OPENVINO(ov, core_compile_model(state->core, model, job->device->suffix, 0, &build->compiled));
    }
    fr_arena_free(&arena);
    ov->model_free(model);
    return status;
}

// An imported model goes on reading its weights from the bytes that it was given, and the job's do not last.
static fr_status restore(const fr_vendor_job *job, fr_openvino_build *build) {
    const fr_openvino_device *state = job->device->state;
    FR_NEED(build->blob = fr_alloc_aligned(job->blob_size));
    memcpy(build->blob, job->blob, job->blob_size);
    return FR_OPENVINO(
        state->ov, core_import_model(state->core, build->blob, job->blob_size, job->device->suffix, &build->compiled));
}

// ---- Ports ----

static fr_status read_port(const fr_openvino *ov, const ov_output_const_port_t *port, const fr_edge *edge,
                           fr_range *range) {
    ov_element_type_e type;
    FR_TRY(FR_OPENVINO(ov, port_get_element_type(port, &type)));
    if (type != fr_openvino_type(edge->type.dtype)) {
        return fr_error(FERRULE_BACKEND_ERROR, "OpenVINO gives '%s' a type other than %s", edge->name,
                        ferrule_dtype_name(edge->type.dtype));
    }
    ov_partial_shape_t shape = {0};
    FR_TRY(FR_OPENVINO(ov, port_get_partial_shape(port, &shape)));
    bool ranked = shape.rank.min == shape.rank.max && shape.rank.max >= 0 && shape.rank.max <= FR_MAX_RANK;
    range->min.rank = range->max.rank = ranked ? (int)shape.rank.max : FR_UNKNOWN;
    for (int axis = 0; axis < range->max.rank; axis++) {
        range->min.dims[axis] = fr_max(shape.dims[axis].min, 0);
        range->max.dims[axis] = shape.dims[axis].max < 0 ? FR_UNKNOWN : shape.dims[axis].max;
    }
    range->opt = range->max;
    ov->partial_shape_free(&shape);
    return NULL;
}

static fr_status describe_port(const fr_openvino_build *build, bool is_input, size_t index, fr_range *range) {
    const fr_openvino *ov = build->ov;
    ov_output_const_port_t *port;
    FR_TRY(is_input ? FR_OPENVINO(ov, compiled_model_input_by_index(build->compiled, index, &port))
                    : FR_OPENVINO(ov, compiled_model_output_by_index(build->compiled, index, &port)));
    fr_status status =
        read_port(ov, port, (is_input ? build->job.graph->inputs : build->job.graph->outputs).items[index], range);
    ov->output_const_port_free(port);
    return status;
}

static fr_status describe_ports(fr_vendor_job *job, fr_openvino_build *build) {
    const fr_graph *graph = job->graph;
    size_t inputs, outputs;
    FR_TRY(FR_OPENVINO(build->ov, compiled_model_inputs_size(build->compiled, &inputs)));
    FR_TRY(FR_OPENVINO(build->ov, compiled_model_outputs_size(build->compiled, &outputs)));
    if (inputs != graph->inputs.count || outputs != graph->outputs.count) {
        return fr_error(FERRULE_BACKEND_ERROR, "OpenVINO made %zu inputs and %zu outputs of %zu and %zu", inputs,
                        outputs, graph->inputs.count, graph->outputs.count);
    }
    for (size_t i = 0; i < inputs; i++) {
        fr_range range = {0};
        FR_TRY(describe_port(build, true, i, &range));
        fr_log(FERRULE_LOG_DEBUG, "openvino: '%s' may be from %s to %s", graph->inputs.items[i]->name,
               fr_shape_text(&range.min).chars, fr_shape_text(&range.max).chars);
        build->is_static &= fr_shape_equal(&range.min, &range.max);
        if (job->blob) job->inputs[i].range = range;
    }
    FR_NEED(build->output_shapes = fr_alloc(outputs, sizeof(fr_shape)));
    for (size_t i = 0; i < outputs; i++) {
        fr_range range = {0};
        FR_TRY(describe_port(build, false, i, &range));
        bool fixed = fr_shape_equal(&range.min, &range.max) && fr_shape_is_known(&range.max);
        build->output_shapes[i] = fixed ? range.max : (fr_shape){.rank = FR_UNKNOWN};
        build->is_static &= fixed;
    }
    return NULL;
}

// ---- Builds ----

fr_status fr_openvino_build_create(fr_vendor_job *job, void **handle) {
    fr_openvino_build *build = fr_alloc(1, sizeof *build);
    FR_NEED(build);
    build->ov = ((const fr_openvino_device *)job->device->state)->ov;
    build->job = (fr_vendor_job){job->device, job->graph, job->inputs};
    build->process = fr_claim_now();
    build->is_static = true;
    pthread_rwlock_init(&build->renewal, NULL);
    fr_monitor_init(&build->monitor);
    fr_status status = job->blob ? restore(job, build) : compile(job, build);
    if (!status) status = describe_ports(job, build);
    if (!status) status = fr_openvino_find_deciding_inputs(build);
    if (status) {
        fr_openvino_build_free(build);
        return status;
    }
    *handle = build;
    return NULL;
}

static void drop_compiled(fr_openvino_build *build) {
    // In the child of a fork, freeing them would join threads that are not there.
    if (fr_claim_holds(build->process)) {
        for (size_t i = 0; i < build->idle.count; i++) build->ov->infer_request_free(build->idle.items[i].handle);
        if (build->compiled) build->ov->compiled_model_free(build->compiled);
    }
    build->idle.count = 0;
    build->compiled = NULL;
    fr_free(build->blob);
    build->blob = NULL;
}

fr_status fr_openvino_build_renew(fr_openvino_build *build) {
    fr_status status = NULL;
    pthread_rwlock_wrlock(&build->renewal);
    if (build->spoiled) {
        drop_compiled(build);
        status = compile(&build->job, build);
        build->process = fr_claim_now();
        build->spoiled = status != NULL;
    }
    pthread_rwlock_unlock(&build->renewal);
    return status;
}

void fr_openvino_build_free(void *handle) {
    fr_openvino_build *build = handle;
    drop_compiled(build);
    pthread_rwlock_destroy(&build->renewal);
    fr_monitor_destroy(&build->monitor);
    fr_free(build->idle.items);
    fr_free(build->output_shapes);
    fr_free(build->deciding_inputs);
    fr_free(build);
}

static void unmap_blob(void *context) {
    const fr_tensor *mapped = context;
    munmap(mapped->data, fr_tensor_bytes(mapped));
}

// The C API exports only to a path, so it is given that of a file in memory, which is then mapped.
static fr_status export_through(const fr_openvino_build *build, int descriptor, ferrule_value **blob) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    FR_TRY(FR_OPENVINO(build->ov, compiled_model_export_model(build->compiled, path)));
    int64_t size = lseek(descriptor, 0, SEEK_END);
    void *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED) return fr_error(FERRULE_IO_ERROR, "cannot map OpenVINO's blob: %s", strerror(errno));
    fr_status status = ferrule_tensor_wrap(FERRULE_UINT8, &size, 1, bytes, (size_t)size, unmap_blob, NULL, blob);
    if (status) {
        munmap(bytes, (size_t)size);
        return status;
    }
    (*blob)->release_context = &(*blob)->tensor;
    return NULL;
}

fr_status fr_openvino_build_export(fr_openvino_build *build, ferrule_value **blob) {
    int descriptor = memfd_create("openvino-blob", MFD_CLOEXEC);
    if (descriptor < 0) return fr_error(FERRULE_IO_ERROR, "cannot make a file in memory: %s", strerror(errno));
    pthread_rwlock_rdlock(&build->renewal);
    fr_status status = build->compiled ? export_through(build, descriptor, blob) : NULL;
    pthread_rwlock_unlock(&build->renewal);
    close(descriptor);
    return status;
}
