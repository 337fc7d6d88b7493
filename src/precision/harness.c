#include "precision/harness.h"

#include <math.h>
#include <stdlib.h>

#include "graph/pointer_buffer.h"
#include "passes/steps.h"
#include "session/call.h"

// Float32's outputs are kept up to this size, and computed again beyond it.
#define MOST_EXPECTED_BYTES ((size_t)512 << 20)

// As many float32 operations as these take the time of.
#define WORK_PER_BYTE 8
#define WORK_PER_STEP 1e5
#define WORK_PER_COMPILED_NODE 5e6

fr_status fr_harness_open(fr_harness *harness) {
    harness->output_count = harness->session->model->outputs.count;
    FR_TRY(fr_layers_find(harness->session->model->graph, &harness->layers));
    FR_TRY(fr_trials_create(harness->session, &harness->trials));
    return fr_trial_open(harness->trials, &(fr_trial_options){0}, &harness->float32);
}

void fr_harness_close(fr_harness *harness) {
    ferrule_session_release(harness->float32);
    fr_trials_free(harness->trials);
    fr_layers_free(&harness->layers);
    fr_arena_free(&harness->arena);
}

// ---- Running ----

fr_status fr_harness_run(fr_harness *harness, ferrule_session *trial, const fr_sample_inputs *sample,
                         const bool *wanted, fr_trace *trace, ferrule_value **outputs) {
    FR_TRY(fr_stop_check(harness->stop));
    fr_status status = fr_session_call(trial, &(fr_execution){.stop = harness->stop, .trace = trace},
                                       &(fr_plan_call){.inputs = sample->inputs, .outputs = outputs, .wanted = wanted});
    return ferrule_status_code(status) == FERRULE_CANCELLED ? status : fr_context(status, "sample %zu", sample->number);
}

fr_status fr_harness_trace(fr_harness *harness, ferrule_session *trial, const fr_sample_inputs *sample,
                           fr_trace *trace) {
    fr_buffer buffer;
    ferrule_value **outputs = fr_buffer_open(&buffer, harness->output_count);
    FR_NEED(outputs);
    fr_status status = fr_harness_run(harness, trial, sample, NULL, trace, outputs);
    fr_values_clear(outputs, harness->output_count);
    fr_buffer_close(&buffer);
    return status;
}

fr_status fr_harness_estimate_work(fr_harness *harness, const fr_sample_list *samples) {
    fr_sample_inputs **sorted = fr_arena_copy(&harness->arena, samples->items, samples->count, sizeof *sorted);
    FR_NEED(sorted);
    qsort(sorted, samples->count, sizeof *sorted, fr_compare_sample_sizes);
    fr_trace trace = {0};
    fr_status status = fr_harness_trace(harness, harness->float32, sorted[samples->count * 2 / 3], &trace);
    harness->run_work = WORK_PER_STEP;
    for (const fr_trace_step *step = trace.steps.items; step < trace.steps.items + trace.steps.count; step++)
        harness->run_work += step->flops + WORK_PER_BYTE * step->bytes + WORK_PER_STEP;
    harness->open_work = WORK_PER_COMPILED_NODE * (double)harness->layers.graph->nodes.count;
    fr_arena_free(&trace.arena);
    return status;
}

size_t fr_harness_affordable_runs(const fr_harness *harness, double work, size_t fewest, size_t most) {
    return (size_t)fmin(fmax(work / harness->run_work, (double)fewest), (double)most);
}

fr_status fr_harness_expected(fr_harness *harness, fr_sample_inputs *sample, ferrule_value **outputs) {
    size_t count = harness->output_count, bytes = 0;
    if (sample->expected) {
        for (size_t i = 0; i < count; i++) outputs[i] = ferrule_value_retain(sample->expected[i]);
        return NULL;
    }
    FR_TRY(fr_harness_run(harness, harness->float32, sample, NULL, NULL, outputs));
    for (size_t i = 0; i < count; i++) bytes += fr_value_bytes(outputs[i]);
    if (harness->expected_bytes + bytes > MOST_EXPECTED_BYTES) return NULL;
    if (!(sample->expected = fr_alloc(count, sizeof *sample->expected))) {
        fr_values_clear(outputs, count);
        return fr_out_of_memory();
    }
    for (size_t i = 0; i < count; i++) sample->expected[i] = ferrule_value_retain(outputs[i]);
    sample->expected_count = count;
    harness->expected_bytes += bytes;
    return NULL;
}

fr_status fr_harness_compare(fr_harness *harness, ferrule_session *trial, fr_sample_inputs *sample,
                             fr_difference *differences) {
    size_t count = harness->output_count;
    fr_buffer buffer;
    ferrule_value **got = fr_buffer_open(&buffer, 2 * count);
    FR_NEED(got);
    ferrule_value **expected = got + count;
    fr_status status = fr_harness_expected(harness, sample, expected);
    if (!status) status = fr_harness_run(harness, trial, sample, NULL, NULL, got);
    for (size_t i = 0; !status && i < count; i++) differences[i] = fr_difference_between(got[i], expected[i]);
    fr_values_clear(got, 2 * count);
    fr_buffer_close(&buffer);
    return status;
}

// ---- Random operators ----

static const fr_node *random_node_in(const fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        if (node->op && node->op->flags & FR_OP_RANDOM) return node;
        for (int i = 0; i < node->attribute_count; i++) {
            const fr_node *found = fr_body_at(node, i) ? random_node_in(fr_body_at(node, i)) : NULL;
            if (found) return found;
        }
    }
    return NULL;
}

// It looks in a program's graph, which has no Dropout outside training.
const fr_node *fr_harness_random_node(const fr_harness *harness) {
    return random_node_in(harness->float32->edition->program->graph);
}

// ---- Progress ----

static void show(fr_harness *harness, size_t percent) {
    harness->shown = percent;
    if (harness->progress) harness->progress(harness->progress_context, percent, 100, harness->stage);
}

void fr_harness_begin_stage(fr_harness *harness, const char *what, size_t end) {
    harness->stage = what;
    harness->stage_start = harness->stage_end;
    harness->stage_end = end;
    show(harness, harness->stage_start);
}

void fr_harness_advance(fr_harness *harness, size_t done, size_t total) {
    if (done >= total) return;
    size_t percent = harness->stage_start + (harness->stage_end - harness->stage_start) * done / total;
    if (percent > harness->shown) show(harness, percent);
}
