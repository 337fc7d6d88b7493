#include "report/nominal_signatures.h"

#include "graph/element.h"
#include "ops/parameters.h"
#include "passes/nominal.h"
#include "passes/probe.h"

// A made-up input for an edge. Where its elements are needed, they are ones.
static fr_status make_up(fr_arena *arena, const fr_edge *edge, int64_t size, fr_tensor *tensor) {
    *tensor = (fr_tensor){edge->type.dtype, fr_nominal_shape(&edge->shape, size)};
    fr_status too_large = fr_shape_check(&tensor->shape);
    if (too_large) tensor->shape.rank = 0;
    ferrule_status_free(too_large);
    int64_t count = fr_shape_count(&tensor->shape);
    bool is_number = fr_dtype_is_integer(tensor->dtype) || fr_dtype_is_float(tensor->dtype);
    if (edge->type.kind != FERRULE_TENSOR || !is_number || count > FR_SMALL_ELEMENTS) return NULL;
    FR_NEED(tensor->data = fr_arena_alloc(arena, 1, fr_tensor_bytes(tensor)));
    for (int64_t i = 0; i < count; i++) fr_set_real(tensor, i, 1);
    return NULL;
}

// Where a body is called from; zeroed for the model's own graph.
typedef struct call_site {
    const fr_node *node;
    const fr_probe *probe;
} call_site;

// What the call site passes unchanged to an input of the body: a capture, or the first value of some state.
static const fr_tensor *passed_in(call_site site, const fr_graph *body, size_t input) {
    if (!site.node) return NULL;
    size_t from_end = body->inputs.count - input, captures = (size_t)site.node->capture_count;
    bool is_state = fr_node_is(site.node, OP_Loop)
                        ? input >= 2
                        : !fr_scan_is_batched(site.node) &&
                              (int64_t)(from_end - captures) > ferrule_node_int(site.node, "num_scan_inputs", 0);
    if (from_end > (size_t)site.node->input_count || (from_end > captures && !is_state)) return NULL;
    const fr_edge *edge = site.node->inputs[(size_t)site.node->input_count - from_end];
    return edge ? site.probe->tensors[edge->id] : NULL;
}

// Follows shapes through the whole graph, making up what the shape rules cannot tell. Counts the rules that fail.
static fr_status follow(fr_probe *probe, const fr_graph *graph, call_site site, int64_t size, size_t *failures) {
    FR_TRY(fr_probe_start(probe, graph, FR_PROBE_ESTIMATE));
    fr_tensor *made_up = fr_arena_alloc(&probe->arena, graph->edges.count, sizeof *made_up);
    FR_NEED(made_up);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const fr_edge *input = graph->inputs.items[i];
        FR_TRY(make_up(&probe->arena, input, size, &made_up[input->id]));
        const fr_tensor *passed = passed_in(site, graph, i);
        probe->tensors[input->id] = passed && passed->dtype == input->type.dtype ? passed : &made_up[input->id];
    }
    *failures = 0;
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        double flops;
        FR_TRY(fr_fit_nominal_pasts(probe, node));
        fr_status failure = fr_probe_can_step(probe, node) ? fr_probe_step(probe, node, &flops) : NULL;
        if (ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) return failure;
        *failures += failure != NULL;
        ferrule_status_free(failure);
        for (int i = 0; i < node->output_count; i++) {
            const fr_edge *output = node->outputs[i];
            if (!output || probe->tensors[output->id]) continue;
            FR_TRY(make_up(&probe->arena, output, size, &made_up[output->id]));
            probe->tensors[output->id] = &made_up[output->id];
        }
    }
    return NULL;
}

// Leaves the probe at the first nominal size that every shape rule accepts, or at the last.
static fr_status follow_nominal(fr_probe *probe, const fr_graph *graph, call_site site) {
    for (size_t attempt = 0;; attempt++) {
        size_t failures = 0;
        FR_TRY(follow(probe, graph, site, fr_nominal_sizes[attempt], &failures));
        if (!failures || attempt + 1 == FR_COUNT_OF(fr_nominal_sizes)) return NULL;
        fr_probe_free(probe);
    }
}

// Every dynamic size has one nominal value, so a mask is as long as the new tokens. That fits only an empty past.
static bool can_be_empty(const fr_cache_input *cache, const fr_edge *edge) {
    return cache->port.use == FR_PAGES_CONCAT && edge->shape.rank > FR_LENGTH_AXIS &&
           edge->shape.dims[FR_LENGTH_AXIS] == FR_UNKNOWN;
}

static fr_status visit_segment(fr_step *step, fr_probe *probe, fr_signature_fn visit, void *context) {
    const fr_part *part = step->part;
    fr_tensor *signature = fr_arena_alloc(&probe->arena, part->inputs.count, sizeof *signature);
    FR_NEED(signature);
    const fr_cache_input *caches;
    FR_TRY(fr_slot_cache_inputs(step->slot, &caches));
    for (size_t i = 0; i < part->inputs.count; i++) {
        signature[i] = *probe->tensors[part->inputs.items[i]->id];
        if (caches && can_be_empty(&caches[i], part->inputs.items[i])) signature[i].shape.dims[FR_LENGTH_AXIS] = 0;
        if (!part->segment.keyed_inputs[i]) signature[i].data = NULL;
        if (!part->segment.keyed_inputs[i] || signature[i].data) continue;
        fr_edge known = {.type = part->inputs.items[i]->type, .shape = signature[i].shape};
        FR_TRY(make_up(&probe->arena, &known, 1, &signature[i]));
    }
    return visit(step, signature, context);
}

static fr_status visit_plan(const fr_plan *plan, call_site site, fr_signature_fn visit, void *context) {
    fr_probe probe = {0};
    fr_status status = follow_nominal(&probe, plan->graph, site);
    for (size_t i = 0; !status && i < plan->step_count; i++) {
        fr_step *step = &plan->steps[i];
        if (step->slot) status = visit_segment(step, &probe, visit, context);
        for (int body = 0; !status && body < FR_MAX_BODIES && step->bodies[body]; body++) {
            status = visit_plan(step->bodies[body], (call_site){step->part->control, &probe}, visit, context);
        }
    }
    fr_probe_free(&probe);
    return status;
}

fr_status fr_visit_nominal_signatures(const fr_plan *plan, fr_signature_fn visit, void *context) {
    return visit_plan(plan, (call_site){0}, visit, context);
}
