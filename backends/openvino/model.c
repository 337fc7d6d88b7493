// Handing a graph to OpenVINO. From memory it takes only a whole ONNX file, of under 2 GiB, and copies it several
// times over. From disk it maps the weights, so large ones go through temporary files that are unlinked once mapped.
// A session without a disk tier, as for a model from memory, keeps even those files off the disk.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "openvino.h"

#define SMALL_MODEL_BYTES ((size_t)16 << 20)
#define LARGEST_IN_MEMORY_BYTES ((size_t)2000 << 20)
#define WEIGHTS_FILE "weights"

static ferrule_status *cannot_write(const char *path) {
    return ferrule_status_format(FERRULE_IO_ERROR,
                                 "cannot write %s: %s; make room there, or name both cache_dir and a TMPDIR with room",
                                 path, strerror(errno));
}

static ferrule_status *write_weights(const ferrule_onnx *onnx, FILE *file, const char *path) {
    for (size_t i = 0; i < onnx->weight_count; i++) {
        const ferrule_onnx_weight *external = &onnx->weights[i];
        ferrule_value *value;
        FERRULE_TRY(ferrule_weight_load(external->weight, &value));
        bool done = !fseeko(file, (off_t)external->offset, SEEK_SET) &&
                    fwrite(ferrule_tensor_data(value), 1, external->bytes, file) == external->bytes;
        ferrule_status *status = done ? NULL : cannot_write(path);
        ferrule_value_release(value);
        FERRULE_TRY(status);
    }
    return NULL;
}

static ferrule_status *write_graph(const ferrule_onnx *onnx, FILE *file, const char *path) {
    return fwrite(onnx->model, 1, onnx->model_bytes, file) == onnx->model_bytes ? NULL : cannot_write(path);
}

static ferrule_status *write_file(const ferrule_onnx *onnx, const char *path,
                                  ferrule_status *(*fill)(const ferrule_onnx *, FILE *, const char *)) {
    FILE *file = fopen(path, "wxe");
    if (!file) return cannot_write(path);
    ferrule_status *status = fill(onnx, file, path);
    if (fclose(file) && !status) status = cannot_write(path);
    return status;
}

static const char *temporary_folder(const ferrule_device *device) {
    if (!ferrule_device_may_use_disk(device)) return "/dev/shm";
    const char *named = secure_getenv("TMPDIR");
    return named && *named ? named : "/tmp";
}

// Only its owner can enter the folder that mkdtemp makes.
static ferrule_status *read_through_files(const ferrule_device *device, const ferrule_onnx *onnx, ov_model_t **model) {
    const fr_openvino_device *state = ferrule_device_state(device);
    char folder[PATH_MAX - 16], graph_path[PATH_MAX], weights_path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/ferrule-XXXXXX", temporary_folder(device));
    if (!mkdtemp(folder)) return cannot_write(folder);
    snprintf(graph_path, sizeof graph_path, "%s/model.onnx", folder);
    snprintf(weights_path, sizeof weights_path, "%s/" WEIGHTS_FILE, folder);

    ferrule_status *status = write_file(onnx, graph_path, write_graph);
    if (!status) status = write_file(onnx, weights_path, write_weights);
    if (!status) status = FR_OPENVINO(state->ov, core_read_model(state->core, graph_path, NULL, model));
    unlink(graph_path);
    unlink(weights_path);
    rmdir(folder);
    return status;
}

static ferrule_status *read_model(const fr_openvino_engine *engine, bool through_files, ov_model_t **model) {
    const fr_openvino_device *state = ferrule_device_state(engine->device);
    ferrule_onnx_options options = {sizeof options, ferrule_device_model_opset(engine->device), .with_shapes = true,
                                    .weights_file = through_files ? WEIGHTS_FILE : NULL};
    ferrule_onnx *onnx;
    FERRULE_TRY(ferrule_graph_to_onnx(engine->graph, &options, &onnx));
    ferrule_status *status =
        through_files ? read_through_files(engine->device, onnx, model)
                      : FR_OPENVINO(state->ov, core_read_model_from_memory_buffer(state->core, onnx->model,
                                                                                  onnx->model_bytes, NULL, model));
    ferrule_onnx_free(onnx);
    return status;
}

ferrule_status *fr_openvino_read_model(const fr_openvino_engine *engine, ov_model_t **model) {
    size_t bytes = fr_vendor_weight_bytes(engine->graph);
    if (bytes > SMALL_MODEL_BYTES) {
        ferrule_status *status = read_model(engine, true, model);
        if (ferrule_status_code(status) != FERRULE_IO_ERROR || bytes > LARGEST_IN_MEMORY_BYTES) return status;
        ferrule_log(FERRULE_LOG_INFO, "openvino: passing weights through memory: %s", ferrule_status_message(status));
        ferrule_status_free(status);
    }
    return read_model(engine, false, model);
}
