// What the files of the `openvino` backend share.
#ifndef FR_OPENVINO_OPENVINO_H
#define FR_OPENVINO_OPENVINO_H

#include "base/monitor.h"
#include "openvino/api.h"
#include "vendor/engine.h"

// A device's state. Each has a core of its own, because settings for imported models can only be made on the core.
typedef struct fr_openvino_device {
    const fr_openvino *ov;
    ov_core_t *core;
    fr_claim process; // that may free the core
} fr_openvino_device;

typedef struct fr_openvino_request {
    ov_infer_request_t *handle;
    fr_key shapes;       // of the inputs of its last run
    int64_t duration_ns; // of that run
} fr_openvino_request;

// If a run with dynamic shapes stops part of the way, OpenVINO's nodes keep some sizes from it, and later runs give
// wrong answers. So such runs are never interrupted, and one that fails spoils the compiled model, which is made anew.
typedef struct fr_openvino_build {
    const fr_openvino *ov;
    fr_vendor_job job;
    fr_shape *output_shapes; // with FR_UNKNOWN where only a run tells
    bool *deciding_inputs;   // those whose elements decide shapes
    bool is_static;

    pthread_rwlock_t renewal; // held for writing to replace the next three, and for reading to use them
    ov_compiled_model_t *compiled;
    char *blob;       // that it was imported from, if it was
    fr_claim process; // that has its threads
    atomic_bool spoiled;

    fr_monitor monitor; // guards `idle`
    FR_LIST(fr_openvino_request) idle;
} fr_openvino_build;

extern const ferrule_converter *const fr_openvino_converters[];

// `ops` ends with NULL, and `node` may be NULL.
static inline bool fr_openvino_is_one_of(const fr_node *node, const fr_opcode *ops) {
    while (*ops && !fr_node_is(node, *ops)) ops++;
    return *ops;
}

// constants.c
typedef struct fr_extremes {
    double least, largest;
} fr_extremes;
// Of the magnitudes of the elements that are not zero. The widest possible if the weight cannot be read.
fr_extremes fr_openvino_extremes(const fr_weight *weight);
// NULL, or the reason to refuse the node.
const char *fr_openvino_check_constants(const ferrule_device *device, const fr_node *node);

// Whether the elements of the node's input can reach its outputs, rather than serve as indices, axes or sizes.
bool fr_openvino_is_data_input(const fr_node *node, int input);

// Has OpenVINO read the job's graph.
fr_status fr_openvino_read_model(const fr_vendor_job *job, ov_model_t **model);

// inputs.c: what OpenVINO would not notice.
fr_status fr_openvino_find_deciding_inputs(fr_openvino_build *build);
// Names all that fr_openvino_check_shapes looks at.
fr_key fr_openvino_shapes_key(const fr_openvino_build *build, ferrule_value *const *inputs);
// Follows the inputs' shapes through the graph, as far as they decide it, and fails where they do not fit.
fr_status fr_openvino_check_shapes(const fr_openvino_build *build, ferrule_value *const *inputs);
// Fails if an int64 input would lose bits that matter. May point `tensor` at a copy in `arena`.
fr_status fr_openvino_fit_integers(const fr_edge *edge, fr_tensor *tensor, fr_arena *arena);

// The entries of fr_vendor.
fr_status fr_openvino_build_create(fr_vendor_job *job, void **handle);
fr_status fr_openvino_build_run(void *handle, ferrule_run *run);
void fr_openvino_build_free(void *handle);

// Compiles it again if it is spoiled.
fr_status fr_openvino_build_renew(fr_openvino_build *build);
fr_status fr_openvino_build_export(fr_openvino_build *build, ferrule_value **blob);

#endif
