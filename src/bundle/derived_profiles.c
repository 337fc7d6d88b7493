#include "bundle/profiles.h"
#include "graph/element.h"
#include "ops/parameters.h"
#include "passes/probe.h"

// What each segment's inputs are at one bound of the range.
typedef struct derivation {
    const fr_program *program;
    fr_map numbers;            // from a step to its place in `signatures`
    fr_signature **signatures; // by segment; NULL where not known
    bool may_not_fit;          // the inputs' shapes need not suit each other
} derivation;

static const fr_tensor not_a_tensor = {0};

static fr_key step_key(const fr_step *step) {
    return fr_key_int((fr_key){0}, (intptr_t)step);
}

static const fr_tensor *known(const fr_probe *probe, const fr_edge *edge) {
    return edge ? probe->tensors[edge->id] : NULL;
}

// The type and shape alone, in the probe's memory.
static fr_status set_shape(fr_probe *probe, const fr_edge *edge, const fr_tensor *like) {
    if (!edge || !like) return NULL;
    FR_NEED(probe->tensors[edge->id] =
                fr_arena_copy(&probe->arena, &(fr_tensor){like->dtype, like->shape}, 1, sizeof *like));
    return NULL;
}

static bool same_shape(const fr_tensor *a, const fr_tensor *b) {
    return a && b && fr_shape_equal(&a->shape, &b->shape);
}

static fr_status note_segment(derivation *work, const fr_step *step, fr_probe *probe) {
    const fr_edge_list *edges = &step->part->inputs;
    const bool *keyed = step->part->segment.keyed_inputs;
    fr_tensor *tensors = fr_arena_alloc(&probe->arena, edges->count, sizeof *tensors);
    FR_NEED(tensors);
    for (size_t i = 0; i < edges->count; i++) {
        const fr_edge *edge = edges->items[i];
        const fr_tensor *tensor = edge->type.kind == FERRULE_TENSOR ? known(probe, edge) : &not_a_tensor;
        if (!tensor || (keyed[i] && fr_dtype_can_be_keyed(tensor->dtype) && !tensor->data)) return NULL;
        tensors[i] = *tensor;
    }
    fr_signature **signature = fr_map_get(&work->numbers, step_key(step));
    FR_NEED(*signature = fr_signature_create(&(fr_inputs){NULL, tensors, edges->count, keyed}));
    return NULL;
}

static fr_status follow_plan(derivation *work, const fr_plan *plan, fr_probe *probe);

// A loop's body is followed for its first iteration. Scan's inputs lose the axis that is scanned.
static fr_status enter_body(const fr_node *node, const fr_probe *outer, const fr_graph *body, fr_probe *inner) {
    size_t first_capture = body->inputs.count - node->capture_count;
    for (int i = 0; i < node->capture_count; i++) {
        const fr_edge *captured = node->inputs[node->input_count - node->capture_count + i];
        inner->tensors[body->inputs.items[first_capture + i]->id] = known(outer, captured);
    }
    bool is_loop = fr_node_is(node, OP_Loop);
    if (!is_loop && !(fr_node_is(node, OP_Scan) && !fr_scan_is_batched(node))) return NULL;

    size_t axis_count, first_scanned = first_capture - ferrule_node_int(node, "num_scan_inputs", 0);
    const int64_t *axes = ferrule_node_ints(node, "scan_input_axes", &axis_count);
    for (size_t i = 0; i < first_capture; i++) {
        const fr_tensor *given = known(outer, fr_node_input(node, (int)i));
        fr_tensor tensor = given ? *given : not_a_tensor;
        if (is_loop && i < 2) {
            tensor = (fr_tensor){i == 0 ? FERRULE_INT64 : FERRULE_BOOL};
        } else if (!given) {
            continue;
        } else if (i >= first_scanned) {
            int64_t axis = i - first_scanned < axis_count ? axes[i - first_scanned] : 0;
            if (axis < 0) axis += tensor.shape.rank;
            if (axis < 0 || axis >= tensor.shape.rank) continue;
            for (tensor.shape.rank--; axis < tensor.shape.rank; axis++)
                tensor.shape.dims[axis] = given->shape.dims[axis + 1];
        }
        FR_TRY(set_shape(inner, body->inputs.items[i], &tensor));
    }
    return NULL;
}

// An If's output is known if its condition is, or where its branches agree. A loop's is known where an iteration leaves
// the shape as it was.
static fr_status leave_bodies(const fr_step *step, const fr_probe *inner, fr_probe *outer) {
    const fr_node *node = step->part->control;
    const fr_graph *body = step->bodies[0]->graph;
    bool is_loop = fr_node_is(node, OP_Loop);
    int64_t carried = (int64_t)body->inputs.count - node->capture_count -
                      (is_loop ? 2 : ferrule_node_int(node, "num_scan_inputs", 0));
    const fr_tensor *condition = step->bodies[1] ? known(outer, node->inputs[0]) : NULL;
    bool is_decided = condition && condition->data && fr_shape_count(&condition->shape) == 1;
    for (int i = 0; i < node->output_count; i++) {
        const fr_tensor *result = known(&inner[0], body->outputs.items[i + is_loop]), *other = NULL;
        if (step->bodies[1]) {
            other = known(&inner[1], step->bodies[1]->graph->outputs.items[i]);
            if (is_decided) result = other = fr_get_int(condition, 0) ? result : other;
        } else if (i < carried && !(step->part->joins && step->part->joins[1 + i])) {
            other = known(&inner[0], body->inputs.items[i + 2 * is_loop]);
        }
        if (same_shape(result, other)) FR_TRY(set_shape(outer, node->outputs[i], result));
    }
    return NULL;
}

static fr_status follow_body(derivation *work, const fr_node *node, const fr_plan *body, const fr_probe *outer,
                             fr_probe *inner) {
    FR_TRY(fr_probe_start(inner, body->graph, FR_PROBE_SPECIALISE));
    FR_TRY(enter_body(node, outer, body->graph, inner));
    fr_status status = follow_plan(work, body, inner);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status); // a body need not suit inputs for which it never runs
    return NULL;
}

static fr_status follow_control(derivation *work, const fr_step *step, fr_probe *probe) {
    fr_probe inner[FR_MAX_BODIES] = {0};
    fr_status status = NULL;
    for (int i = 0; i < FR_MAX_BODIES && step->bodies[i] && !status; i++) {
        status = follow_body(work, step->part->control, step->bodies[i], probe, &inner[i]);
    }
    if (!status) status = leave_bodies(step, inner, probe);
    for (int i = 0; i < FR_MAX_BODIES; i++) fr_probe_free(&inner[i]);
    return status;
}

static fr_status follow_segment(derivation *work, const fr_step *step, fr_probe *probe, bool *stepped) {
    for (size_t i = 0; i < step->part->nodes.count; i++) {
        const fr_node *node = step->part->nodes.items[i];
        if (stepped[node->id] || !fr_probe_can_step(probe, node)) continue;
        stepped[node->id] = true; // shape arithmetic may be in several segments
        fr_status status = fr_probe_step(probe, node, &(double){0});
        FR_TRY(work->may_not_fit ? fr_unless_fatal(status) : status);
    }
    return note_segment(work, step, probe);
}

static fr_status follow_plan(derivation *work, const fr_plan *plan, fr_probe *probe) {
    bool *stepped = fr_arena_alloc(&probe->arena, plan->graph->nodes.count, sizeof *stepped);
    FR_NEED(stepped);
    for (const fr_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        FR_TRY(step->slot ? follow_segment(work, step, probe, stepped) : follow_control(work, step, probe));
    }
    return NULL;
}

static fr_status derive_bound(derivation *work, const fr_tensor *inputs) {
    const fr_program *program = work->program;
    FR_NEED(work->signatures = fr_alloc(program->segments.count, sizeof *work->signatures));
    for (size_t i = 0; i < program->segments.count; i++) {
        FR_NEED(fr_map_put(&work->numbers, step_key(program->segments.items[i]), &work->signatures[i]));
    }
    const fr_graph *graph = program->plan->graph;
    fr_probe probe;
    fr_status status = fr_probe_start(&probe, graph, FR_PROBE_SPECIALISE);
    for (size_t i = 0; i < graph->inputs.count && !status; i++) {
        if (inputs[i].dtype != FERRULE_UNDEFINED) probe.tensors[graph->inputs.items[i]->id] = &inputs[i];
    }
    if (!status) status = follow_plan(work, program->plan, &probe);
    fr_probe_free(&probe);
    return status;
}

// An inner size need not grow with the inputs, so the profile spans all three bounds.
static fr_status add_profile(const derivation *bounds, size_t segment, fr_profile_list *profiles) {
    const fr_signature *opt = bounds[FR_OPT].signatures[segment];
    if (!opt) return NULL;
    const fr_signature *min = bounds[FR_MIN].signatures[segment], *max = bounds[FR_MAX].signatures[segment];
    if (!min || !fr_signatures_alike(opt, &min->inputs)) min = opt;
    if (!max || !fr_signatures_alike(opt, &max->inputs)) max = opt;
    fr_profile profile;
    FR_TRY(fr_profile_span(&min->inputs, &opt->inputs, &max->inputs, &profile));
    return fr_profiles_add(profiles, &profile);
}

fr_status fr_derive_profiles(const fr_program *program, const fr_bounds *inputs, bool recorded,
                             fr_profile_list *profiles) {
    static const char *const names[FR_BOUND_COUNT] = {"min", "opt", "max"};
    derivation bounds[FR_BOUND_COUNT] = {{program}, {program}, {program}};
    fr_status status = NULL;
    for (int bound = 0; bound < FR_BOUND_COUNT && !status; bound++) {
        bounds[bound].may_not_fit = recorded && bound != FR_OPT;
        status = fr_context(derive_bound(&bounds[bound], inputs->tensors[bound]), "at the %s shapes", names[bound]);
    }
    for (size_t i = 0; i < program->segments.count && !status; i++) status = add_profile(bounds, i, &profiles[i]);

    for (int bound = 0; bound < FR_BOUND_COUNT; bound++) {
        for (size_t i = 0; bounds[bound].signatures && i < program->segments.count; i++) {
            fr_free(bounds[bound].signatures[i]);
        }
        fr_free(bounds[bound].signatures);
        fr_map_free(&bounds[bound].numbers);
    }
    return status;
}
