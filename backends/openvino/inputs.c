// Checks on a run's inputs that OpenVINO does not make. Given sizes that do not fit it reads past a
// tensor, and of an int64 it keeps the low 32 bits.
#include "base/numbers.h"
#include "openvino/openvino.h"
#include "passes/trial.h"

fr_status fr_openvino_find_deciding_inputs(fr_openvino_build *build) {
    const fr_graph *graph = build->job.graph;
    FR_NEED(build->deciding_inputs = fr_alloc(graph->inputs.count, sizeof(bool)));
    fr_trial trial;
    fr_status status = fr_trial_start(&trial, graph, FR_TRIAL_ESTIMATE);
    for (size_t i = 0; !status && i < graph->inputs.count; i++) {
        build->deciding_inputs[i] = trial.decides_shape[graph->inputs.items[i]->id];
    }
    fr_trial_free(&trial);
    return status;
}

// The input, with its elements only if they are few and decide shapes.
static fr_tensor known_of(const fr_openvino_build *build, ferrule_value *const *inputs, size_t index) {
    fr_tensor tensor = inputs[index]->tensor;
    if (!build->deciding_inputs[index] || fr_shape_count(&tensor.shape) > FR_SMALL_ELEMENTS) tensor.data = NULL;
    return tensor;
}

fr_key fr_openvino_shapes_key(const fr_openvino_build *build, ferrule_value *const *inputs) {
    fr_key key = fr_key_int((fr_key){0}, (int64_t)build->job.graph->inputs.count);
    for (size_t i = 0; i < build->job.graph->inputs.count; i++) {
        fr_tensor known = known_of(build, inputs, i);
        key = fr_key_bytes(key, known.shape.dims, (size_t)known.shape.rank * sizeof *known.shape.dims);
        if (known.data) key = fr_key_bytes(key, known.data, fr_tensor_bytes(&known));
    }
    return key;
}

static fr_status follow_shapes(fr_trial *trial, const fr_openvino_build *build, ferrule_value *const *inputs) {
    const fr_graph *graph = build->job.graph;
    fr_tensor *tensors = fr_arena_alloc(&trial->arena, graph->inputs.count, sizeof *tensors);
    FR_NEED(tensors);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        tensors[i] = known_of(build, inputs, i);
        trial->tensors[graph->inputs.items[i]->id] = &tensors[i];
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        double flops;
        const fr_node *node = graph->nodes.items[i];
        if (fr_trial_can_step(trial, node)) FR_TRY(fr_trial_step(trial, node, &flops));
    }
    return NULL;
}

fr_status fr_openvino_check_shapes(const fr_openvino_build *build, ferrule_value *const *inputs) {
    fr_trial trial;
    fr_status status = fr_trial_start(&trial, build->job.graph, FR_TRIAL_ESTIMATE);
    if (!status) status = follow_shapes(&trial, build, inputs);
    fr_trial_free(&trial);
    return status;
}

static bool is_read_as_data(const fr_edge *edge) {
    for (int use = 0; use < edge->use_count; use++) {
        const fr_node *node = edge->uses[use];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == edge && fr_openvino_is_data_input(node, i)) return true;
        }
    }
    return false;
}

fr_status fr_openvino_fit_integers(const fr_edge *edge, fr_tensor *tensor, fr_arena *arena) {
    if (tensor->dtype != FERRULE_INT64) return NULL;
    const int64_t *values = tensor->data;
    int64_t count = fr_shape_count(&tensor->shape), first = 0;
    while (first < count && values[first] == (int32_t)values[first]) first++;
    if (first == count) return NULL;
    if (is_read_as_data(edge)) {
        return fr_error(FERRULE_UNSUPPORTED,
                        "'%s' holds %lld, but OpenVINO keeps only 32 bits of an int64; leave the nodes that read it to "
                        "another backend, with `exclude_ops` or `placement`",
                        edge->name, (long long)values[first]);
    }
    // As an index or the end of a slice, any value that is far enough out means the same.
    int64_t *clamped = tensor->data = fr_arena_alloc(arena, (size_t)count, sizeof *clamped);
    FR_NEED(clamped);
    for (int64_t i = 0; i < count; i++) clamped[i] = fr_clamp(values[i], INT32_MIN, INT32_MAX);
    return NULL;
}
