// What the files of the `openvino` backend share.
#ifndef FR_OPENVINO_OPENVINO_H
#define FR_OPENVINO_OPENVINO_H

#include <pthread.h>
#include <stdatomic.h>

#include "api.h"

#define FLOAT32 FERRULE_BIT(FERRULE_FLOAT32)
#define FLOATS (FLOAT32 | FERRULE_BIT(FERRULE_FLOAT16))

// A device's state. Each has a core of its own, because settings for imported models can only be made on the core.
typedef struct fr_openvino_device {
    const fr_openvino *ov;
    ov_core_t *core;
    unsigned generation; // ferrule_fork_generation() of the process that made the core, which alone may free it
} fr_openvino_device;

typedef struct fr_openvino_shape {
    int rank; // -1 if only a run tells the shape
    int64_t dims[FERRULE_MAX_RANK];
} fr_openvino_shape;

// What one run at a time uses. An engine has as many as it has ever had runs at once.
typedef struct fr_openvino_request {
    struct fr_openvino_request *next;
    atomic_bool is_busy;
    ov_infer_request_t *handle; // NULL until a run needs it
    int64_t duration_ns;        // of its last run
    void *memory[];             // for each input its clamped copy, if any; then for each output its elements
} fr_openvino_request;

// If a run with dynamic shapes stops part of the way, OpenVINO's nodes keep some sizes from it, and later runs give
// wrong answers. So such runs are never interrupted, and one that fails spoils the compiled model, which is made anew.
typedef struct fr_openvino_engine {
    const fr_openvino *ov;
    const ferrule_device *device;
    const ferrule_graph *graph;
    ov_dimension_t (*bounds)[FERRULE_MAX_RANK]; // of each input's sizes; NULL unless a profile gives them
    fr_openvino_shape *output_shapes;
    bool is_static; // every input and output has one shape

    pthread_rwlock_t lock; // held for writing to replace the members below, and for reading to use them
    ov_compiled_model_t *compiled;
    void *blob;          // the bytes that it was imported from, or NULL
    unsigned generation; // ferrule_fork_generation() of the process that has its threads
    atomic_bool spoiled;
    fr_openvino_request *_Atomic requests; // a list without a lock of its own, which a fork could leave held
} fr_openvino_engine;

// ---- converters.c ----

extern const ferrule_converter *const fr_openvino_converters[];
// Whether the elements of the node's input can reach its outputs, rather than serve as indices, axes or sizes.
bool fr_openvino_is_data_input(const ferrule_node *node, size_t input);

// ---- constants.c ----

typedef struct fr_extremes {
    double least, largest; // magnitudes, among the elements that are not zero
    double minimum;        // with its sign, among all the elements
} fr_extremes;
// The widest possible if the weight cannot be read.
fr_extremes fr_openvino_extremes(const ferrule_weight *weight);
// NULL, or the reason to refuse the node.
const char *fr_openvino_check_constants(const ferrule_device *device, const ferrule_node *node);

// ---- model.c ----

// Has OpenVINO read the engine's graph.
ferrule_status *fr_openvino_read_model(const fr_openvino_engine *engine, ov_model_t **model);

// ---- engine.c and run.c: the backend's entries ----

ferrule_status *fr_openvino_compile(const ferrule_device *device, ferrule_job *job, void **handle);
ferrule_status *fr_openvino_run(void *handle, ferrule_run *run);
void fr_openvino_release(void *handle);
ferrule_status *fr_openvino_save(void *handle, ferrule_value **blob);
// Compiles the model again if it is spoiled.
ferrule_status *fr_openvino_renew(fr_openvino_engine *engine);

#endif
