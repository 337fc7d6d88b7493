#include "backend/shape_check.h"

#include "passes/probe.h"

#define REMEMBERED 32

struct fr_shape_checker {
    const fr_graph *graph;
    _Atomic uint64_t passed[REMEMBERED]; // a direct-mapped table of the hashes of signatures
    bool decides_shape[];                // for each input, whether a shape depends on its elements
};

fr_status fr_shape_check_create(const fr_graph *graph, fr_shape_checker **check) {
    fr_probe probe;
    fr_status status = fr_probe_start(&probe, graph, FR_PROBE_ESTIMATE);
    *check = status ? NULL : fr_alloc(1, sizeof **check + graph->inputs.count * sizeof(bool));
    for (size_t i = 0; *check && i < graph->inputs.count; i++) {
        (*check)->decides_shape[i] = probe.decides_shape[graph->inputs.items[i]->id];
    }
    fr_probe_free(&probe);
    FR_TRY(status);
    FR_NEED(*check);
    (*check)->graph = graph;
    return NULL;
}

// The input, with its elements only if they are few, on the host, and decide shapes.
static fr_tensor known_part(const fr_shape_checker *check, ferrule_value *const *inputs, size_t index) {
    fr_tensor tensor = inputs[index]->tensor;
    bool is_needed = check->decides_shape[index] && fr_shape_count(&tensor.shape) <= FR_SMALL_ELEMENTS;
    tensor.data = is_needed ? ferrule_tensor_data(inputs[index]) : NULL;
    return tensor;
}

static fr_status propagate(fr_probe *probe, const fr_shape_checker *check, ferrule_value *const *inputs) {
    const fr_graph *graph = check->graph;
    fr_tensor *tensors = fr_arena_alloc(&probe->arena, graph->inputs.count, sizeof *tensors);
    FR_NEED(tensors);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        tensors[i] = known_part(check, inputs, i);
        if (inputs[i]->kind == FERRULE_TENSOR) probe->tensors[graph->inputs.items[i]->id] = &tensors[i];
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        double flops;
        const fr_node *node = graph->nodes.items[i];
        if (fr_probe_can_step(probe, node)) FR_TRY(fr_probe_step(probe, node, &flops));
    }
    return NULL;
}

fr_status fr_shape_check_run(fr_shape_checker *check, ferrule_value *const *inputs) {
    fr_key key = {.low = 1}; // so that a graph with no inputs does not match an empty slot
    for (size_t i = 0; i < check->graph->inputs.count; i++) {
        fr_tensor known = known_part(check, inputs, i);
        key = fr_key_bytes(key, known.shape.dims, (size_t)known.shape.rank * sizeof *known.shape.dims);
        if (known.data) key = fr_key_bytes(key, known.data, fr_tensor_bytes(&known));
    }
    _Atomic uint64_t *slot = &check->passed[key.high % REMEMBERED];
    if (*slot == key.low) return NULL;
    fr_probe probe;
    fr_status status = fr_probe_start(&probe, check->graph, FR_PROBE_ESTIMATE);
    if (!status) status = propagate(&probe, check, inputs);
    fr_probe_free(&probe);
    if (!status) *slot = key.low;
    return status;
}
