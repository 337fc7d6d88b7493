// Compiling a segment with OpenVINO, and saving and restoring the result.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "openvino.h"

#define BLOB_ALIGNMENT 64

// ---- Compiling ----

// They are copied, because a spoiled model is compiled again when the job is long gone.
static ferrule_status *copy_bounds(fr_openvino_engine *engine, const ferrule_job *job) {
    size_t count = ferrule_graph_input_count(engine->graph);
    const int64_t *min, *max;
    if (!count || ferrule_job_range(job, 0, NULL, NULL, NULL) < 0) return NULL;
    NEED(engine->bounds = calloc(count, sizeof *engine->bounds));
    for (size_t i = 0; i < count; i++) {
        for (int axis = 0, rank = ferrule_job_range(job, i, &min, NULL, &max); axis < rank; axis++)
            engine->bounds[i][axis] = (ov_dimension_t){min[axis], max[axis]};
    }
    return NULL;
}

// ONNX cannot say that a size lies in a range, so the model is told once it is read.
static ferrule_status *bound_inputs(const fr_openvino_engine *engine, ov_model_t *model, size_t *ports,
                                    ov_partial_shape_t *shapes) {
    NEED(ports && shapes);
    size_t count = ferrule_graph_input_count(engine->graph);
    bool varies = false;
    for (size_t i = 0; i < count; i++) {
        int rank = ferrule_edge_rank(ferrule_graph_input(engine->graph, i));
        ports[i] = i;
        shapes[i] = (ov_partial_shape_t){{rank, rank}, engine->bounds[i]};
        for (int axis = 0; axis < rank; axis++) varies |= shapes[i].dims[axis].max > shapes[i].dims[axis].min;
    }
    return varies ? FR_OPENVINO(engine->ov, model_reshape_by_port_indexes(model, ports, shapes, count)) : NULL;
}

static ferrule_status *compile_model(fr_openvino_engine *engine) {
    const fr_openvino_device *state = ferrule_device_state(engine->device);
    ov_model_t *model;
    FERRULE_TRY(fr_openvino_read_model(engine, &model));
    ferrule_status *status = NULL;
    if (engine->bounds) {
        size_t count = ferrule_graph_input_count(engine->graph), *ports = calloc(count, sizeof *ports);
        ov_partial_shape_t *shapes = calloc(count, sizeof *shapes);
        status = bound_inputs(engine, model, ports, shapes);
        free(ports);
        free(shapes);
    }
    const char *name = ferrule_device_suffix(engine->device);
    if (!status) status = FR_OPENVINO(engine->ov, core_compile_model(state->core, model, name, 0, &engine->compiled));
    engine->ov->model_free(model);
    return status;
}

// An imported model goes on reading its weights from the bytes that it was given, and the job's do not last.
static ferrule_status *import_model(fr_openvino_engine *engine, const void *blob, size_t size) {
    const fr_openvino_device *state = ferrule_device_state(engine->device);
    NEED(!posix_memalign(&engine->blob, BLOB_ALIGNMENT, size));
    memcpy(engine->blob, blob, size);
    const char *name = ferrule_device_suffix(engine->device);
    return FR_OPENVINO(engine->ov, core_import_model(state->core, engine->blob, size, name, &engine->compiled));
}

// ---- Ports ----

static void log_bounds(const ferrule_edge *input, const ov_dimension_t *dims, int rank) {
    char min[FERRULE_MAX_RANK * 24] = "", max[sizeof min] = "";
    for (int axis = 0; axis < rank; axis++) {
        const char *comma = axis ? ", " : "";
        sprintf(strchr(min, 0), "%s%lld", comma, dims[axis].min < 0 ? 0 : (long long)dims[axis].min);
        sprintf(strchr(max, 0), dims[axis].max < 0 ? "%s?" : "%s%lld", comma, (long long)dims[axis].max);
    }
    ferrule_log(FERRULE_LOG_DEBUG, "openvino: '%s' may be from [%s] to [%s]", ferrule_edge_name(input), min, max);
}

// Checks the port's type, and gives its shape if it has only one.
static ferrule_status *read_port(const fr_openvino *ov, const ov_output_const_port_t *port, const ferrule_edge *edge,
                                 bool is_input, fr_openvino_shape *fixed) {
    ov_element_type_e type;
    FERRULE_TRY(FR_OPENVINO(ov, port_get_element_type(port, &type)));
    if (type != fr_openvino_type(ferrule_edge_dtype(edge))) {
        return ferrule_status_format(FERRULE_BACKEND_ERROR, "OpenVINO gives '%s' a type other than %s",
                                     ferrule_edge_name(edge), ferrule_dtype_name(ferrule_edge_dtype(edge)));
    }
    ov_partial_shape_t shape = {0};
    FERRULE_TRY(FR_OPENVINO(ov, port_get_partial_shape(port, &shape)));
    bool is_ranked = shape.rank.min == shape.rank.max && shape.rank.max >= 0 && shape.rank.max <= FERRULE_MAX_RANK;
    int rank = fixed->rank = is_ranked ? (int)shape.rank.max : -1;
    for (int axis = 0; axis < rank; axis++) {
        int64_t size = fixed->dims[axis] = shape.dims[axis].max;
        if (size < 0 || (size > 0 && shape.dims[axis].min != size)) fixed->rank = -1;
    }
    if (is_input) log_bounds(edge, shape.dims, rank);
    ov->partial_shape_free(&shape);
    return NULL;
}

static ferrule_status *describe_port(fr_openvino_engine *engine, bool is_input, size_t index,
                                     fr_openvino_shape *fixed) {
    const fr_openvino *ov = engine->ov;
    ov_output_const_port_t *port;
    FERRULE_TRY(is_input ? FR_OPENVINO(ov, compiled_model_input_by_index(engine->compiled, index, &port))
                         : FR_OPENVINO(ov, compiled_model_output_by_index(engine->compiled, index, &port)));
    const ferrule_edge *edge = (is_input ? ferrule_graph_input : ferrule_graph_output)(engine->graph, index);
    ferrule_status *status = read_port(ov, port, edge, is_input, fixed);
    ov->output_const_port_free(port);
    engine->is_static &= fixed->rank >= 0;
    return status;
}

static ferrule_status *describe_ports(fr_openvino_engine *engine) {
    size_t inputs, outputs;
    size_t our_inputs = ferrule_graph_input_count(engine->graph),
           our_outputs = ferrule_graph_output_count(engine->graph);
    FERRULE_TRY(FR_OPENVINO(engine->ov, compiled_model_inputs_size(engine->compiled, &inputs)));
    FERRULE_TRY(FR_OPENVINO(engine->ov, compiled_model_outputs_size(engine->compiled, &outputs)));
    if (inputs != our_inputs || outputs != our_outputs) {
        return ferrule_status_format(FERRULE_BACKEND_ERROR, "OpenVINO made %zu inputs and %zu outputs of %zu and %zu",
                                     inputs, outputs, our_inputs, our_outputs);
    }
    NEED(engine->output_shapes = calloc(outputs, sizeof *engine->output_shapes));
    engine->is_static = true;
    for (size_t i = 0; i < inputs; i++) FERRULE_TRY(describe_port(engine, true, i, &(fr_openvino_shape){0}));
    for (size_t i = 0; i < outputs; i++) FERRULE_TRY(describe_port(engine, false, i, &engine->output_shapes[i]));
    return NULL;
}

// ---- Engines ----

ferrule_status *fr_openvino_compile(const ferrule_device *device, ferrule_job *job, void **handle) {
    FERRULE_TRY(ferrule_job_convert(job, NULL));
    const fr_openvino_device *state = ferrule_device_state(device);
    fr_openvino_engine *engine = malloc(sizeof *engine);
    NEED(engine);
    *engine = (fr_openvino_engine){state->ov, device, ferrule_job_graph(job), .generation = ferrule_fork_generation()};
    pthread_rwlock_init(&engine->lock, NULL);
    size_t blob_size;
    const void *blob = ferrule_job_blob(job, &blob_size);
    ferrule_status *status = copy_bounds(engine, job);
    if (!status) status = blob ? import_model(engine, blob, blob_size) : compile_model(engine);
    if (!status) status = describe_ports(engine);
    if (status) {
        fr_openvino_release(engine);
        return status;
    }
    ferrule_job_set_bytes(job, sizeof *engine + fr_vendor_weight_bytes(engine->graph));
    *handle = engine;
    return NULL;
}

static void drop_compiled(fr_openvino_engine *engine) {
    // In the child of a fork, freeing OpenVINO's objects would join threads that are not there.
    bool may_free = engine->generation == ferrule_fork_generation();
    for (fr_openvino_request *request = atomic_exchange(&engine->requests, NULL), *next; request; request = next) {
        next = request->next;
        if (may_free && request->handle) engine->ov->infer_request_free(request->handle);
        free(request);
    }
    if (may_free && engine->compiled) engine->ov->compiled_model_free(engine->compiled);
    engine->compiled = NULL;
    free(engine->blob);
    engine->blob = NULL;
}

ferrule_status *fr_openvino_renew(fr_openvino_engine *engine) {
    ferrule_status *status = NULL;
    pthread_rwlock_wrlock(&engine->lock);
    if (engine->spoiled) {
        drop_compiled(engine);
        status = compile_model(engine);
        engine->generation = ferrule_fork_generation();
        engine->spoiled = status != NULL;
    }
    pthread_rwlock_unlock(&engine->lock);
    return status;
}

void fr_openvino_release(void *handle) {
    fr_openvino_engine *engine = handle;
    drop_compiled(engine);
    pthread_rwlock_destroy(&engine->lock);
    free(engine->bounds);
    free(engine->output_shapes);
    free(engine);
}

// ---- Saving ----

typedef struct mapping {
    void *bytes;
    size_t size;
} mapping;

static void unmap(void *context) {
    mapping *mapped = context;
    if (mapped->bytes != MAP_FAILED) munmap(mapped->bytes, mapped->size);
    free(mapped);
}

static ferrule_status *cannot(const char *what) {
    return ferrule_status_format(FERRULE_IO_ERROR, "cannot %s: %s", what, strerror(errno));
}

// The C API exports only to a path, so it is given that of a file in memory, which is then mapped.
static ferrule_status *export_through(const fr_openvino_engine *engine, int descriptor, ferrule_value **blob) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    FERRULE_TRY(FR_OPENVINO(engine->ov, compiled_model_export_model(engine->compiled, path)));
    int64_t size = lseek(descriptor, 0, SEEK_END);
    mapping *mapped = malloc(sizeof *mapped);
    NEED(mapped);
    *mapped = (mapping){mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, descriptor, 0), (size_t)size};
    ferrule_status *status = mapped->bytes == MAP_FAILED ? cannot("map OpenVINO's blob")
                                                         : ferrule_tensor_wrap(FERRULE_UINT8, &size, 1, mapped->bytes,
                                                                               mapped->size, unmap, mapped, blob);
    if (status) unmap(mapped);
    return status;
}

ferrule_status *fr_openvino_save(void *handle, ferrule_value **blob) {
    fr_openvino_engine *engine = handle;
    *blob = NULL;
    int descriptor = memfd_create("openvino-blob", MFD_CLOEXEC);
    if (descriptor < 0) return cannot("make a file in memory");
    pthread_rwlock_rdlock(&engine->lock);
    ferrule_status *status = engine->compiled ? export_through(engine, descriptor, blob) : NULL;
    pthread_rwlock_unlock(&engine->lock);
    close(descriptor);
    return status;
}
