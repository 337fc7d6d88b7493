// Handing a graph to OpenVINO. From memory it takes only a whole ONNX file, of under 2 GiB, and copies it several
// times over. From disk it maps the weights, so large ones go through temporary files that are unlinked once mapped.
// A session without a disk tier, as for a model from memory, keeps even those files off the disk.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "openvino/openvino.h"

#define SMALL_MODEL_BYTES ((size_t)16 << 20)
#define LARGEST_IN_MEMORY_BYTES ((size_t)2000 << 20)
#define WEIGHTS_FILE "weights"

static fr_status cannot_write(const char *path) {
    return fr_error(FERRULE_IO_ERROR,
                    "cannot write %s: %s; make room there, or name both cache_dir and a TMPDIR with room", path,
                    strerror(errno));
}

static fr_status write_weights(const fr_written_model *written, FILE *file, const char *path) {
    for (size_t i = 0; i < written->externals.count; i++) {
        const fr_external_weight *external = &written->externals.items[i];
        ferrule_value *value;
        FR_TRY(fr_weight_load(external->weight, &value));
        size_t bytes = fr_tensor_bytes(&value->tensor);
        bool done = !fseeko(file, external->offset, SEEK_SET) && fwrite(value->tensor.data, 1, bytes, file) == bytes;
        fr_status status = done ? NULL : cannot_write(path);
        ferrule_value_release(value);
        FR_TRY(status);
    }
    return NULL;
}

static fr_status write_graph(const fr_written_model *written, FILE *file, const char *path) {
    return fwrite(written->bytes, 1, written->size, file) == written->size ? NULL : cannot_write(path);
}

static fr_status write_file(const fr_written_model *written, const char *path,
                            fr_status (*fill)(const fr_written_model *, FILE *, const char *)) {
    FILE *file = fopen(path, "wxe");
    if (!file) return cannot_write(path);
    fr_status status = fill(written, file, path);
    if (fclose(file) && !status) status = cannot_write(path);
    return status;
}

static const char *temporary_folder(const ferrule_device *device) {
    if (!*device->settings->cache_dir) return "/dev/shm";
    const char *named = secure_getenv("TMPDIR");
    return named && *named ? named : "/tmp";
}

// Only its owner can enter the folder that mkdtemp makes.
static fr_status read_through_files(const ferrule_device *device, const fr_written_model *written, ov_model_t **model) {
    const fr_openvino_device *state = device->state;
    char folder[PATH_MAX - 16], graph_path[PATH_MAX], weights_path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/ferrule-XXXXXX", temporary_folder(device));
    if (!mkdtemp(folder)) return cannot_write(folder);
    snprintf(graph_path, sizeof graph_path, "%s/model.onnx", folder);
    snprintf(weights_path, sizeof weights_path, "%s/" WEIGHTS_FILE, folder);

    fr_status status = write_file(written, graph_path, write_graph);
    if (!status) status = write_file(written, weights_path, write_weights);
    if (!status) status = FR_OPENVINO(state->ov, core_read_model(state->core, graph_path, NULL, model));
    unlink(graph_path);
    unlink(weights_path);
    rmdir(folder);
    return status;
}

static fr_status read_model(const fr_vendor_job *job, bool through_files, ov_model_t **model) {
    const fr_openvino_device *state = job->device->state;
    fr_written_model written;
    FR_TRY(fr_vendor_write(job, through_files ? WEIGHTS_FILE : NULL, &written));
    fr_status status =
        through_files ? read_through_files(job->device, &written, model)
                      : FR_OPENVINO(state->ov, core_read_model_from_memory_buffer(state->core, (char *)written.bytes,
                                                                                  written.size, NULL, model));
    fr_written_model_free(&written);
    return status;
}

fr_status fr_openvino_read_model(const fr_vendor_job *job, ov_model_t **model) {
    size_t bytes = fr_vendor_weight_bytes(job->graph);
    if (bytes > SMALL_MODEL_BYTES) {
        fr_status status = read_model(job, true, model);
        if (ferrule_status_code(status) != FERRULE_IO_ERROR || bytes > LARGEST_IN_MEMORY_BYTES) return status;
        fr_log(FERRULE_LOG_INFO, "openvino: passing weights through memory: %s", ferrule_status_message(status));
        ferrule_status_free(status);
    }
    return read_model(job, false, model);
}
