#include "backend/prelude.h"

#include <string.h>

#include "backend/prepared.h"
#include "base/clock.h"
#include "passes/steps.h"

// A decoding step's prelude is quickest in the operators' plain loops. One with a value of more elements than this, as
// a prompt's mask is, is worth planning for its exact shapes.
#define MOST_PLAIN_ELEMENTS (INT64_C(1) << 15)

bool fr_device_takes_caches(const ferrule_device *device) {
    return !strcmp(device->backend.name, "cpu");
}

fr_status fr_device_cache_inputs(const ferrule_device *device, const fr_graph *prepared, const bool *keyed,
                                 fr_cache_input *inputs) {
    FR_TRY(fr_find_cache_inputs(prepared, keyed, inputs));
    for (size_t i = 0; i < prepared->inputs.count; i++) {
        // An operator's plain evaluation takes any length, but reads no pages.
        const fr_node *reader = inputs[i].reader;
        const ferrule_converter *converter = reader ? fr_device_converter(device, reader, NULL) : NULL;
        if (!converter || !converter->convert) inputs[i].port.use = FR_NO_PAGES;
    }
    return NULL;
}

fr_status fr_prelude_load(const ferrule_device *device, fr_prelude *prelude) {
    fr_graph *graph = prelude->graph;
    for (size_t id = 0; id < graph->edges.count; id++) {
        fr_edge *edge = graph->edges.items[id];
        if (!edge->weight || edge->weight->tensor.data) continue;
        const void *elements;
        FR_TRY(fr_prepared_elements(device->prepared, edge->weight, &elements));
        fr_weight resident = {{edge->type.dtype, edge->shape, (void *)elements}, edge->weight->key};
        FR_NEED(edge->weight = fr_arena_copy(&graph->arena, &resident, 1, sizeof resident));
    }
    return NULL;
}

// One run of a prelude.
typedef struct prelude_run {
    const fr_engine *engine;
    const fr_graph *graph;
    ferrule_run *run;
    fr_prelude_results *results;
    ferrule_value **sources;   // by input of the prelude
    const fr_tensor **tensors; // by edge id
} prelude_run;

// A value that borrows the tensor's elements, and that nothing may keep beyond the run.
static ferrule_value *borrow(fr_arena *arena, const fr_tensor *tensor) {
    ferrule_value *value = fr_arena_alloc(arena, 1, sizeof *value);
    if (!value) return NULL;
    value->references = 1;
    value->tensor = *tensor;
    value->borrowed = true;
    return value;
}

static fr_status gather_sources(prelude_run *work) {
    fr_arena *arena = &work->results->arena;
    const fr_graph *graph = work->graph;
    FR_NEED(work->sources = fr_arena_alloc(arena, graph->inputs.count, sizeof *work->sources));
    FR_NEED(work->tensors = fr_arena_alloc(arena, graph->edges.count, sizeof *work->tensors));
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const fr_prelude_source *source = &work->engine->prelude.sources[i];
        ferrule_value *value = work->run->inputs[source->input];
        if (source->added) {
            FR_NEED(value = borrow(arena, &(fr_tensor){value->tensor.dtype, value->tensor.shape}));
            value->tensor.shape.dims[FR_LENGTH_AXIS] += source->added;
        }
        work->sources[i] = value;
        work->tensors[graph->inputs.items[i]->id] = &value->tensor;
    }
    return NULL;
}

static const fr_tensor *tensor_of(const prelude_run *work, const fr_edge *edge) {
    return edge->weight ? &edge->weight->tensor : work->tensors[edge->id];
}

// ---- In plain loops ----

static fr_status evaluate_node(prelude_run *work, const fr_node *node, bool *is_large) {
    fr_arena *arena = &work->results->arena;
    fr_tensor *out = fr_arena_alloc(arena, 1, node->output_count * sizeof *out + node->input_count * sizeof(void *));
    FR_NEED(out);
    const fr_tensor **in = (const fr_tensor **)(out + node->output_count);
    for (int i = 0; i < node->input_count; i++) in[i] = node->inputs[i] ? tensor_of(work, node->inputs[i]) : NULL;
    fr_call call = {node, in, out, arena};
    FR_TRY(fr_call_shapes(&call));
    bool is_view = node->op->flags & FR_OP_RESHAPE && node->output_count == 1;
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        if (!is_view && fr_shape_count(&out[i].shape) > MOST_PLAIN_ELEMENTS) *is_large = true;
        if (*is_large) return NULL;
        FR_NEED(out[i].data = is_view ? in[0]->data : fr_arena_alloc(arena, 1, fr_tensor_bytes(&out[i])));
        work->tensors[node->outputs[i]->id] = &out[i];
    }
    return is_view ? NULL : fr_call_evaluate(&call);
}

// ---- As a plan ----

static fr_status run_plan(prelude_run *work, const fr_engine *plan) {
    const fr_graph *graph = work->graph;
    fr_prelude_results *results = work->results;
    FR_NEED(results->made = fr_arena_alloc(&results->arena, graph->outputs.count, sizeof *results->made));
    results->made_count = graph->outputs.count;
    ferrule_run run = {.inputs = work->sources,
                       .outputs = results->made,
                       .input_count = graph->inputs.count,
                       .output_count = graph->outputs.count,
                       .scratch = work->run->scratch,
                       .stop = work->run->stop};
    fr_status status = plan->device->backend.run(plan->handle, &run);
    fr_budget_refund(&run.scratch_charge);
    for (size_t i = 0; !status && i < graph->outputs.count; i++)
        work->tensors[graph->outputs.items[i]->id] = &results->made[i]->tensor;
    return status;
}

static fr_status plan_and_run(prelude_run *work) {
    const fr_graph *graph = work->graph;
    fr_tensor *signature = fr_arena_alloc(&work->results->arena, graph->inputs.count, sizeof *signature);
    FR_NEED(signature);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        signature[i] = work->sources[i]->tensor;
        if (!work->engine->prelude.sources[i].is_keyed) signature[i].data = NULL;
    }
    ferrule_job job = {.device = work->engine->device, .graph = graph, .quick = true};
    fr_engine plan;
    fr_budget *budget = fr_budget_swap(NULL); // as no engine is charged to a run
    fr_status status = fr_engine_compile(&job, signature, &plan);
    fr_budget_swap(budget);
    FR_TRY(status);
    status = run_plan(work, &plan);
    fr_engine_release(&plan);
    return status;
}

// ---- Guards ----

static bool lengths_agree(const fr_prelude *prelude, ferrule_value *const *inputs) {
    for (size_t i = 0; i < prelude->equal_lengths.count; i++) {
        fr_equal_lengths pair = prelude->equal_lengths.items[i];
        if (!fr_shape_equal(&inputs[pair.input]->tensor.shape, &inputs[pair.other]->tensor.shape)) return false;
    }
    return true;
}

static bool passes(const fr_guard *guard, const fr_tensor *tensor) {
    if (guard->reliance == FR_RELIES_ON_RANK) return tensor->shape.rank == guard->sample.shape.rank;
    if (!fr_shape_equal(&tensor->shape, &guard->sample.shape)) return false;
    return !guard->sample.data || !memcmp(tensor->data, guard->sample.data, fr_tensor_bytes(tensor));
}

// The body's own steps would find a size that does not fit, but too late to leave the run to another engine.
static fr_status check_attention(const prelude_run *work, ferrule_value *const *inputs) {
    const fr_prelude *prelude = &work->engine->prelude;
    for (size_t index = 0; index < prelude->attentions.count; index++) {
        const fr_guarded_attention *each = &prelude->attentions.items[index];
        fr_tensor fixed[FR_ATTENTION_INPUTS];
        const fr_tensor *in[FR_ATTENTION_INPUTS] = {0};
        for (int i = 0; i < each->node->input_count; i++) {
            const fr_edge *edge = each->node->inputs[i];
            if (!edge) continue;
            fixed[i] = edge->weight ? edge->weight->tensor : (fr_tensor){edge->type.dtype, edge->shape};
            in[i] = each->body_inputs[i] >= 0 ? &inputs[each->body_inputs[i]]->tensor : &fixed[i];
        }
        FR_TRY(fr_attention_measure(&each->parameters, in, &(fr_attention_sizes){0}));
    }
    return NULL;
}

static fr_status hand_to_body(const prelude_run *work) {
    fr_arena *arena = &work->results->arena;
    ferrule_value **inputs = fr_arena_alloc(arena, work->engine->specialised->inputs.count, sizeof *inputs);
    FR_NEED(inputs);
    memcpy(inputs, work->run->inputs, work->run->input_count * sizeof *inputs);
    for (size_t i = 0; i < work->graph->outputs.count; i++) {
        const fr_guard *guard = &work->engine->prelude.guards[i];
        const fr_tensor *tensor = tensor_of(work, work->graph->outputs.items[i]);
        if (!passes(guard, tensor)) return NULL;
        if (guard->body_input >= 0) FR_NEED(inputs[guard->body_input] = borrow(arena, tensor));
    }
    FR_TRY(check_attention(work, inputs));
    work->results->inputs = inputs;
    return NULL;
}

static fr_status work_out(prelude_run *work) {
    FR_TRY(gather_sources(work));
    bool is_large = false;
    for (size_t i = 0; i < work->graph->nodes.count && !is_large; i++)
        FR_TRY(evaluate_node(work, work->graph->nodes.items[i], &is_large));
    if (is_large) FR_TRY(plan_and_run(work));
    return hand_to_body(work);
}

fr_status fr_prelude_run(const fr_engine *engine, ferrule_run *run, fr_prelude_results *results) {
    *results = (fr_prelude_results){0};
    if (!lengths_agree(&engine->prelude, run->inputs)) return NULL;
    int64_t start = run->trace ? fr_now_ns() : 0;
    prelude_run work = {.engine = engine, .graph = engine->prelude.graph, .run = run, .results = results};
    FR_TRY(fr_unless_fatal(work_out(&work)));
    FR_TRY(ferrule_run_check(run));
    if (!run->trace || !results->inputs || !work.graph->nodes.count) return NULL;
    run->trace->backend = engine->device->backend.name;
    return fr_trace_add(run->trace, "prelude", "prelude", start, 0, 0);
}

void fr_prelude_results_free(fr_prelude_results *results) {
    for (size_t i = 0; i < results->made_count; i++) ferrule_value_release(results->made[i]);
    fr_arena_free(&results->arena);
}
