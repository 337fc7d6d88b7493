#include "batch/split.h"

#include <string.h>

#include "base/monitor.h"
#include "base/numbers.h"
#include "graph/value.h"
#include "passes/nominal.h"

// Decisions are kept in a direct-mapped table of this size, keyed by the input shapes.
#define KEPT_DECISIONS 64

typedef struct decision {
    fr_key shapes;
    fr_split split;
} decision;

struct fr_splitter {
    fr_batch_config config;
    fr_monitor monitor; // guards what follows
    fr_arena arena;
    decision decisions[KEPT_DECISIONS];
    bool has_state;
    fr_batch_state state;
};

fr_status fr_splitter_create(const fr_model *model, const fr_settings *settings, fr_splitter **splitter) {
    *splitter = NULL;
    fr_batch_config config = {model, settings};
    FR_TRY(fr_context(fr_batch_axes_check(&config), "option batch_axes"));
    if (settings->batch_devices.count == 1) {
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "option batch_split: a batch needs at least two devices to be split over");
    }
    if (settings->batch_split < 2) return NULL;
    fr_splitter *created = *splitter = fr_alloc(1, sizeof *created);
    FR_NEED(created);
    created->config = config;
    fr_monitor_init(&created->monitor);
    size_t input_count = model->inputs.count + model->default_inputs.count;
    for (size_t i = 0; i < KEPT_DECISIONS; i++) {
        fr_split *split = &created->decisions[i].split;
        FR_NEED(split->input_axes = fr_arena_alloc(&created->arena, input_count, sizeof(int)));
        FR_NEED(split->output_axes = fr_arena_alloc(&created->arena, model->outputs.count, sizeof(int)));
    }
    return NULL;
}

void fr_splitter_free(fr_splitter *splitter) {
    if (!splitter) return;
    fr_monitor_destroy(&splitter->monitor);
    fr_arena_free(&splitter->arena);
    fr_free(splitter);
}

static void copy_split(const fr_graph *graph, fr_split *to, const fr_split *from) {
    fr_split copy = *from;
    copy.input_axes = memcpy(to->input_axes, from->input_axes, graph->inputs.count * sizeof(int));
    copy.output_axes = memcpy(to->output_axes, from->output_axes, graph->outputs.count * sizeof(int));
    *to = copy;
}

// The caller holds the monitor.
static void note_state(fr_splitter *splitter, const fr_split *split) {
    if (!split->parts && !*split->reason) return;
    splitter->has_state = true;
    splitter->state.splits = split->parts;
    memcpy(splitter->state.reason, split->reason, sizeof split->reason);
}

static fr_status allocate_split(fr_arena *arena, const fr_graph *graph, fr_tensor **inputs, fr_split *split) {
    FR_NEED(*inputs = fr_arena_alloc(arena, graph->inputs.count, sizeof **inputs));
    FR_NEED(split->input_axes = fr_arena_alloc(arena, graph->inputs.count, sizeof(int)));
    FR_NEED(split->output_axes = fr_arena_alloc(arena, graph->outputs.count, sizeof(int)));
    return NULL;
}

fr_status fr_splitter_decide(fr_splitter *splitter, const fr_graph *graph, ferrule_value *const *values,
                             fr_arena *arena, fr_split *split) {
    fr_tensor *inputs;
    FR_TRY(allocate_split(arena, graph, &inputs, split));
    fr_key shapes = fr_key_int((fr_key){0}, (int64_t)(uintptr_t)graph);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        if (values[i]->kind == FERRULE_TENSOR) inputs[i] = values[i]->tensor;
        shapes = fr_key_int(shapes, inputs[i].shape.rank * FR_DTYPE_COUNT + (int)inputs[i].dtype);
        shapes = fr_key_bytes(shapes, inputs[i].shape.dims, (size_t)inputs[i].shape.rank * sizeof(int64_t));
    }
    decision *kept = &splitter->decisions[shapes.low % KEPT_DECISIONS];
    fr_monitor_enter(&splitter->monitor);
    if (fr_key_equal(kept->shapes, shapes)) {
        copy_split(graph, split, &kept->split);
    } else {
        fr_monitor_leave(&splitter->monitor);
        FR_TRY(fr_split_decide(&splitter->config, graph, inputs, split));
        fr_monitor_enter(&splitter->monitor);
        kept->shapes = shapes;
        copy_split(graph, &kept->split, split);
    }
    note_state(splitter, split);
    splitter->state.split_runs += split->parts > 0;
    fr_monitor_leave(&splitter->monitor);
    return NULL;
}

// Decides for batches of nominal shapes, one size after another, until one splits. If none does, the reason is the
// first size's.
static fr_status predict(const fr_splitter *splitter, const fr_graph *graph, fr_arena *arena, fr_split *prediction) {
    fr_tensor *inputs;
    fr_split split;
    FR_TRY(allocate_split(arena, graph, &inputs, &split));
    for (size_t attempt = 0; attempt < FR_COUNT_OF(fr_nominal_sizes) && !prediction->parts; attempt++) {
        for (size_t i = 0; i < graph->inputs.count; i++) {
            const fr_edge *edge = graph->inputs.items[i];
            if (edge->type.kind != FERRULE_TENSOR) continue;
            inputs[i] = (fr_tensor){edge->type.dtype, fr_nominal_shape(&edge->shape, fr_nominal_sizes[attempt])};
            int axis = fr_likely_batch_axis(&splitter->config, i);
            if (axis != FR_NO_AXIS && axis < inputs[i].shape.rank)
                inputs[i].shape.dims[axis] = splitter->config.settings->batch_split;
            fr_status too_large = fr_shape_check(&inputs[i].shape);
            if (too_large) inputs[i].shape.rank = 0;
            ferrule_status_free(too_large);
        }
        FR_TRY(fr_split_decide(&splitter->config, graph, inputs, &split));
        if (!attempt || split.parts) *prediction = split;
    }
    return NULL;
}

fr_status fr_splitter_inspect(fr_splitter *splitter, const fr_graph *graph, fr_batch_state *state) {
    fr_monitor_enter(&splitter->monitor);
    bool has_state = splitter->has_state;
    *state = splitter->state;
    fr_monitor_leave(&splitter->monitor);
    if (has_state) return NULL;
    fr_arena arena = {0};
    fr_split prediction = {0};
    fr_status status = predict(splitter, graph, &arena, &prediction);
    fr_arena_free(&arena);
    state->splits = prediction.parts;
    memcpy(state->reason, prediction.reason, sizeof state->reason);
    return status;
}

fr_status fr_splitter_narrow_range(const fr_splitter *splitter, const fr_graph *graph, fr_tensor *min, fr_tensor *opt,
                                   fr_tensor *max) {
    fr_arena arena = {0};
    fr_tensor *unused;
    fr_split split;
    fr_status status = allocate_split(&arena, graph, &unused, &split);
    if (!status) status = fr_split_decide(&splitter->config, graph, max, &split);
    for (size_t i = 0; !status && split.parts && i < graph->inputs.count; i++) {
        int axis = split.input_axes[i];
        if (axis == FR_NO_AXIS) continue;
        int64_t parts = splitter->config.settings->batch_split, *least = &min[i].shape.dims[axis];
        *least = fr_max(fr_min(*least, 1), *least / parts);
        opt[i].shape.dims[axis] = fr_ceil_div(opt[i].shape.dims[axis], parts);
        max[i].shape.dims[axis] = fr_ceil_div(max[i].shape.dims[axis], parts);
    }
    fr_arena_free(&arena);
    return status;
}
