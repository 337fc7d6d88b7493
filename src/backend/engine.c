#include "backend/engine.h"

#include "backend/converter.h"
#include "backend/prelude.h"
#include "backend/prepared.h"
#include "backend/sizing.h"
#include "base/clock.h"
#include "base/float_mode.h"
#include "graph/demand.h"
#include "graph/pointer_buffer.h"
#include "ops/op.h"

// ---- Jobs ----

const ferrule_graph *ferrule_job_graph(const ferrule_job *job) {
    return job->graph;
}

bool ferrule_job_is_quick(const ferrule_job *job) {
    return job->quick;
}

ferrule_status *ferrule_job_convert(const ferrule_job *job, void *builder) {
    for (size_t i = 0; i < job->graph->nodes.count; i++) {
        const fr_node *node = job->graph->nodes.items[i];
        char reason[FR_REASON_SIZE];
        const ferrule_converter *converter = fr_device_converter(job->device, node, reason);
        if (!converter) return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "%s", reason), node);
        if (converter->convert) FR_TRY(fr_node_context(converter->convert(builder, node), node));
    }
    return NULL;
}

int ferrule_job_range(const ferrule_job *job, size_t input, const int64_t **min, const int64_t **opt,
                      const int64_t **max) {
    if (!job->ranges || input >= job->graph->inputs.count) return -1;
    const fr_range *range = &job->ranges[input];
    if (min) *min = range->min.dims;
    if (opt) *opt = range->opt.dims;
    if (max) *max = range->max.dims;
    return range->opt.rank;
}

const void *ferrule_job_blob(const ferrule_job *job, size_t *size) {
    *size = job->blob ? job->blob_size : 0;
    return job->blob;
}

void ferrule_job_set_bytes(ferrule_job *job, size_t bytes) {
    job->engine_bytes = bytes;
}

// ---- Engines ----

static fr_keeping device_keeps(const fr_node *node, void *device) {
    return fr_device_keeps(device, node);
}

static fr_status remember(const ferrule_device *device, fr_key key, size_t size, fr_fill_fn fill, const void *context,
                          const void **bytes) {
    return fr_prepared_get(device->prepared, key, size, fill, context, bytes);
}

static fr_status prepare(const ferrule_device *device, const fr_graph *segment, const char *last_stage,
                         bool assumes_nothing, fr_graph **prepared) {
    FR_TRY(fr_graph_clone(segment, prepared));
    fr_pipeline pipeline = {device_keeps, (void *)device, device, &device->backend, last_stage, assumes_nothing};
    pipeline.rewriting = (fr_rewrite_context){device, remember, fr_precision_named(device->settings->precision)};
    fr_status status = fr_run_segment_stages(*prepared, &pipeline);
    if (status) {
        fr_graph_free(*prepared);
        *prepared = NULL;
    }
    return status;
}

fr_status fr_engine_prepare(const ferrule_device *device, const fr_graph *segment, const char *last_stage,
                            fr_graph **prepared) {
    return prepare(device, segment, last_stage, false, prepared);
}

fr_pipeline fr_signature_pipeline(const ferrule_device *device) {
    return (fr_pipeline){.device = device, .backend = &device->backend, .planning = {device, device->settings}};
}

static double count_elements(const fr_edge *edge) {
    return edge ? (double)fr_shape_count(&edge->shape) : 0;
}

static double estimate_work(const fr_graph *specialised) {
    double work = 0;
    for (size_t i = 0; i < specialised->nodes.count; i++) {
        const fr_node *node = specialised->nodes.items[i];
        const fr_edge *result = node->op->flags & FR_OP_RESHAPE ? NULL : fr_node_output(node, 0);
        // A product with few rows spends its time reading weights.
        const fr_edge *weights = node->op->flags & FR_OP_HEAVY ? fr_node_input(node, 1) : NULL;
        work += node->flops + FR_FLOPS_PER_ELEMENT * (count_elements(result) + count_elements(weights));
    }
    return work;
}

static fr_status compute_constants(const ferrule_device *device, const fr_graph *graph, ferrule_value **outputs) {
    fr_engine plan;
    FR_TRY(fr_engine_compile(&(ferrule_job){.device = device, .graph = graph, .quick = true}, NULL, &plan));
    fr_scratch scratch = {0};
    ferrule_run run = {.outputs = outputs, .output_count = graph->outputs.count, .scratch = &scratch};
    fr_status status = fr_engine_run(&plan, &run);
    fr_scratch_free(&scratch);
    fr_engine_release(&plan);
    return status;
}

static fr_status compile(ferrule_job *job, const fr_tensor *inputs, fr_engine *engine) {
    const ferrule_device *device = job->device;
    const fr_graph *general = job->graph;
    *engine = (fr_engine){0};
    if (device->space) FR_TRY(fr_space_check_process(device->space));
    fr_graph *specialised = NULL;
    fr_prelude prelude = {0};
    if (fr_device_specialises(device, general)) {
        fr_pipeline pipeline = fr_signature_pipeline(device);
        pipeline.planning.is_quick = job->quick;
        pipeline.planning.compute = compute_constants;
        pipeline.planning.gives_final_outputs = job->gives_final_outputs;
        FR_TRY(fr_run_signature_stages(general, &pipeline, inputs, job->any_length ? job->caches : NULL, &prelude,
                                       &specialised));
        job->graph = specialised;
        job->arena = &specialised->arena;
    }
    void *handle = NULL;
    job->inputs = inputs;
    job->engine_bytes = 0;
    fr_shape_checker *shape_check = NULL;
    fr_status status =
        fr_device_has(device, FERRULE_BACKEND_CHECK_SHAPES) ? fr_shape_check_create(job->graph, &shape_check) : NULL;
    if (!status && prelude.graph) status = fr_prelude_load(device, &prelude);
    if (!status) status = device->backend.compile(device, job, &handle);
    job->graph = general;
    job->arena = NULL;
    if (status) {
        fr_free(shape_check);
        fr_graph_free(specialised);
        fr_graph_free(prelude.graph);
        return status;
    }
    *engine = (fr_engine){.device = device,
                          .specialised = specialised,
                          .handle = handle,
                          .shape_check = shape_check,
                          .caches = job->caches,
                          .prelude = prelude,
                          .work = specialised ? estimate_work(specialised) : 0,
                          .bytes = job->engine_bytes + (specialised ? specialised->arena.bytes : 0)};
    if (prelude.graph) engine->bytes += prelude.graph->arena.bytes;
    return NULL;
}

// Every assumption is left in an Attention node, which checks it when it is specialised.
static bool may_have_assumed(const ferrule_job *job, const ferrule_status *failure) {
    if (!job->segment || job->any_length || ferrule_status_code(failure) != FERRULE_INVALID_ARGUMENT) return false;
    for (size_t i = 0; i < job->graph->nodes.count; i++) {
        if (fr_node_is(job->graph->nodes.items[i], OP_INNER_Attention)) return true;
    }
    return false;
}

// If the inputs are wrong for the segment as it is written too, `refusal` is the error, since it speaks of keys and
// masks and not of an Add deep in the graph.
static fr_status compile_unassuming(ferrule_job job, const fr_tensor *inputs, fr_status refusal, fr_engine *engine) {
    fr_graph *graph = NULL;
    fr_status status = prepare(job.device, job.segment, NULL, true, &graph);
    job.graph = graph;
    job.caches = NULL;
    if (!status && job.wanted) status = fr_graph_keep_outputs(graph, job.wanted);
    if (!status) status = compile(&job, inputs, engine);
    bool is_refused = ferrule_status_code(status) == FERRULE_INVALID_ARGUMENT;
    ferrule_status_free(is_refused ? status : refusal);
    if (status) {
        fr_graph_free(graph);
        return is_refused ? refusal : status;
    }
    engine->unassuming = graph;
    engine->bytes += graph->arena.bytes;
    return NULL;
}

fr_status fr_engine_compile(ferrule_job *job, const fr_tensor *inputs, fr_engine *engine) {
    fr_float_mode callers = fr_float_mode_enter();
    fr_status status = compile(job, inputs, engine);
    if (may_have_assumed(job, status)) status = compile_unassuming(*job, inputs, status, engine);
    fr_float_mode_set(callers);
    return status;
}

static fr_status run_traced(const fr_engine *engine, ferrule_run *run) {
    fr_trace *trace = run->trace;
    trace->backend = engine->device->backend.name;
    size_t steps_before = trace->steps.count;
    int64_t start = fr_now_ns();
    FR_TRY(engine->device->backend.run(engine->handle, run));
    if (trace->steps.count > steps_before) return NULL;
    return fr_trace_add(trace, trace->segment ? trace->segment : trace->backend, "segment", start, 0, 0);
}

static fr_status call_backend(const fr_engine *engine, ferrule_run *run) {
    return run->trace ? run_traced(engine, run) : engine->device->backend.run(engine->handle, run);
}

static fr_status run_after_prelude(const fr_engine *engine, ferrule_run *run) {
    ferrule_value *const *given = run->inputs;
    size_t given_count = run->input_count;
    fr_prelude_results results;
    fr_status status = fr_prelude_run(engine, run, &results);
    run->is_declined = !status && !results.inputs;
    if (!status && results.inputs) {
        run->inputs = results.inputs;
        run->input_count = engine->specialised->inputs.count;
        status = call_backend(engine, run);
        run->inputs = given;
        run->input_count = given_count;
    }
    fr_prelude_results_free(&results);
    return status;
}

static fr_status run_on_stream(const fr_engine *engine, ferrule_run *run) {
    fr_device_run on_device = {.space = engine->device->space};
    FR_TRY(fr_stream_take(on_device.space, FR_FOR_RUNS, &on_device.stream));
    run->on_device = &on_device;
    fr_status status = fr_device_run_begin(run);
    status = fr_device_run_end(run, status ? status : call_backend(engine, run));
    run->on_device = NULL;
    return status;
}

static bool is_out_of_reach(const ferrule_value *input, const ferrule_device *device) {
    return input && input->place.space && !fr_value_is_in(input, device->space);
}

static fr_status run_engine(const fr_engine *engine, ferrule_run *run);

static fr_status run_on_host_copies(const fr_engine *engine, ferrule_run *run) {
    ferrule_value *const *given = run->inputs;
    ferrule_value **inputs = fr_alloc(run->input_count, sizeof *inputs);
    FR_NEED(inputs);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < run->input_count; i++) {
        inputs[i] = ferrule_value_retain(given[i]);
        if (is_out_of_reach(given[i], engine->device)) status = fr_value_move_to(NULL, &inputs[i]);
    }
    run->inputs = inputs;
    if (!status) status = run_engine(engine, run);
    run->inputs = given;
    for (size_t i = 0; i < run->input_count; i++) ferrule_value_release(inputs[i]);
    fr_free(inputs);
    return status;
}

static bool takes_pages(const fr_engine *engine, size_t input) {
    return engine->caches && (engine->caches[input].port.use || engine->caches[input].port.only_shaped);
}

static fr_status run_engine(const fr_engine *engine, ferrule_run *run) {
    const ferrule_device *device = engine->device;
    for (size_t i = 0; i < run->input_count; i++) {
        if (is_out_of_reach(run->inputs[i], device)) return run_on_host_copies(engine, run);
        if (run->inputs[i] && run->inputs[i]->paged && !takes_pages(engine, i))
            return fr_error(FERRULE_UNSUPPORTED, "%s cannot take a paged cache as input %zu", device->name, i);
    }
    if (engine->shape_check) FR_TRY(fr_shape_check_run(engine->shape_check, run->inputs));
    fr_float_mode callers = fr_float_mode_enter();
    if (fr_device_has(device, FERRULE_BACKEND_FLUSHES_SUBNORMALS) && device->settings->flush_subnormals)
        fr_float_mode_set(FR_FLOAT_FLUSH);
    fr_status status = engine->prelude.graph ? run_after_prelude(engine, run)
                       : device->space       ? run_on_stream(engine, run)
                                             : call_backend(engine, run);
    fr_float_mode_set(callers);
    fr_budget_refund(&run->scratch_charge);
    if (status || run->is_declined) return status;
    for (size_t i = 0; i < run->output_count; i++) {
        if (!run->outputs[i]) return fr_error(FERRULE_BACKEND_ERROR, "%s did not give output %zu", device->name, i);
    }
    return NULL;
}

// The engine numbers only the outputs that it gives, so it gets a run whose arrays have only those.
static fr_status run_pruned(const fr_engine *engine, ferrule_run *run) {
    size_t count = run->output_count;
    fr_buffer buffer;
    ferrule_value **outputs = fr_buffer_open(&buffer, 2 * count + fr_slots_for_flags(count));
    FR_NEED(outputs);
    ferrule_value **destinations = outputs + count;
    bool *stays = (bool *)(destinations + count);
    ferrule_run pruned = *run;
    pruned.outputs = outputs;
    pruned.destinations = run->destinations ? destinations : NULL;
    pruned.stays = run->stays ? stays : NULL;
    pruned.wanted = NULL;
    pruned.output_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (!engine->gives[i]) continue;
        if (run->destinations) destinations[pruned.output_count] = run->destinations[i];
        if (run->stays) stays[pruned.output_count] = run->stays[i];
        pruned.output_count++;
    }
    fr_status status = run_engine(engine, &pruned);
    run->is_declined = pruned.is_declined;
    for (size_t i = 0, given = 0; i < count; i++) {
        if (engine->gives[i]) run->outputs[i] = outputs[given++];
    }
    fr_buffer_close(&buffer);
    return status;
}

fr_status fr_engine_run(const fr_engine *engine, ferrule_run *run) {
    return engine->gives ? run_pruned(engine, run) : run_engine(engine, run);
}

void fr_engine_release(fr_engine *engine) {
    if (engine->device && engine->device->space) fr_work_drain(engine->device->space); // it may be using the engine
    if (engine->device && engine->device->backend.release) engine->device->backend.release(engine->handle);
    fr_free(engine->shape_check);
    fr_free(engine->gives);
    fr_graph_free(engine->specialised);
    fr_graph_free(engine->unassuming);
    fr_graph_free(engine->prelude.graph);
    *engine = (fr_engine){0};
}
