#include "weights.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// Locations are part of the disk cache's keys, so they must be the same in every process.
#define COPIES_LOCATION "copies"

struct ep_copied_weight {
    const char *data;
    size_t bytes, offset;
    struct ep_copied_weight *earlier;
};

OrtStatus *ep_weights_begin(ep_weights *weights, ep_pool *pool, const ep_graph *graph, bool may_use_host_files) {
    *weights = (ep_weights){.pool = pool, .descriptor = -1};
    size_t most_files = 1;
    for (const ep_value *value = graph->values; value; value = value->next) most_files += value->is_constant;
    EP_NEED(weights->locations = ep_alloc(pool, most_files, sizeof *weights->locations));
    EP_NEED(weights->paths = ep_alloc(pool, most_files, sizeof *weights->paths));
    if (may_use_host_files) EP_TRY(ep_ort->Graph_GetModelPath(graph->host, &weights->model_path));
    if (weights->model_path && !*weights->model_path) weights->model_path = NULL;
    return NULL;
}

// Leaves `location` NULL if the file is not beside the model.
static OrtStatus *find_host_file(ep_weights *weights, const char *name, const char **location) {
    const char *slash = strrchr(weights->model_path, '/');
    int folder_length = slash && *name != '/' ? (int)(slash + 1 - weights->model_path) : 0;
    const char *path = ep_format(weights->pool, "%.*s%s", folder_length, weights->model_path, name);
    EP_NEED(path);
    size_t index = 0;
    while (index < weights->file_count && strcmp(weights->paths[index], path) != 0) index++;
    if (index == weights->file_count) {
        if (access(path, R_OK) != 0) return NULL;
        EP_NEED(weights->locations[index] = ep_format(weights->pool, "file_%zu", index));
        weights->paths[weights->file_count++] = path;
    }
    *location = weights->locations[index];
    return NULL;
}

OrtStatus *ep_weights_add(ep_weights *weights, const ep_value *value, const ep_tensor *tensor, const char **location,
                          int64_t *offset) {
    OrtExternalInitializerInfo *external = NULL;
    *location = NULL;
    if (weights->model_path) EP_TRY(ep_ort->ValueInfo_GetExternalInitializerInfo(value->info, &external));
    if (external) {
        *offset = ep_ort->ExternalInitializerInfo_GetFileOffset(external);
        OrtStatus *status = find_host_file(weights, ep_ort->ExternalInitializerInfo_GetFilePath(external), location);
        ep_ort->ReleaseExternalInitializerInfo(external);
        if (status || *location) return status;
    }
    struct ep_copied_weight *copy = ep_alloc(weights->pool, 1, sizeof *copy);
    EP_NEED(copy);
    *copy = (struct ep_copied_weight){tensor->data, tensor->bytes, weights->copied_bytes, weights->copied};
    weights->copied = copy;
    weights->copied_bytes += tensor->bytes;
    *location = COPIES_LOCATION;
    *offset = (int64_t)copy->offset;
    return NULL;
}

static bool write_copy(int descriptor, const struct ep_copied_weight *copy) {
    for (size_t done = 0; done < copy->bytes;) {
        ssize_t wrote = pwrite(descriptor, copy->data + done, copy->bytes - done, (off_t)(copy->offset + done));
        if (wrote > 0) done += (size_t)wrote;
        if (wrote <= 0 && errno != EINTR) return false;
    }
    return true;
}

// Takes the descriptor, which may be -1, in place of any earlier one.
static bool fill(ep_weights *weights, int descriptor, bool hollow) {
    if (descriptor < 0) return false;
    ep_weights_end(weights);
    weights->descriptor = descriptor;
    bool filled = ftruncate(descriptor, (off_t)weights->copied_bytes) == 0;
    for (const struct ep_copied_weight *copy = weights->copied; filled && !hollow && copy; copy = copy->earlier) {
        filled = write_copy(descriptor, copy);
    }
    return filled;
}

static int open_temporary(void) {
    const char *folder = getenv("TMPDIR");
    return open(folder && *folder ? folder : "/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
}

OrtStatus *ep_weights_write(ep_weights *weights, bool hollow, bool may_use_disk) {
    if (!weights->copied) return NULL;
    // The system can drop a file's pages once they are packed. Memory serves where there is no room for one.
    bool on_disk = may_use_disk && !hollow && fill(weights, open_temporary(), false);
    if (!on_disk && !fill(weights, memfd_create("ferrule-weights", MFD_CLOEXEC), hollow)) {
        char buffer[128];
        return ep_error(ORT_FAIL, "cannot keep a copy of %zu bytes of weights: %s", weights->copied_bytes,
                        strerror_r(errno, buffer, sizeof buffer));
    }
    weights->locations[weights->file_count] = COPIES_LOCATION;
    EP_NEED(weights->paths[weights->file_count++] = ep_format(weights->pool, "/proc/self/fd/%d", weights->descriptor));
    return NULL;
}

void ep_weights_end(ep_weights *weights) {
    if (weights->descriptor >= 0) close(weights->descriptor);
    weights->descriptor = -1;
}
