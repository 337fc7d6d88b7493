// What the engines leave out, found by taking each segment through the pipeline at nominal shapes.
#include <string.h>

#include "backend/engine.h"
#include "backend/sizing.h"
#include "base/text.h"
#include "report/nominal_signatures.h"
#include "report/report.h"

// The stages that skip work, and what the report calls it.
static const struct {
    const char *stage, *work;
} kinds_of_work[] = {
    {"skip_unread_rows", "unread rows"},
    {"pack_tokens", "padding"},
    {"hoist_constants", "constants"},
};

// With more outputs than this, they are not tried one by one.
#define MOST_OUTPUTS_TRIED 8

typedef struct reporter {
    const fr_edition *edition;
    fr_json *out;
} reporter;

static bool skips_anything(const ferrule_device *device) {
    for (size_t i = 0; i < FR_COUNT_OF(kinds_of_work); i++)
        if (fr_has_word(device->backend.rewrites, kinds_of_work[i].stage)) return true;
    return false;
}

// `graph` is the step's segment, or a copy with fewer outputs.
static fr_status find(fr_step *step, const fr_graph *graph, const fr_tensor *signature, fr_findings *findings) {
    const fr_segment *segment = &step->part->segment;
    const ferrule_device *device = fr_slot_inspect(step->slot).device;
    const fr_cache_input *caches = NULL;
    if (device == segment->candidates[0] && graph == segment->graph) FR_TRY(fr_slot_cache_inputs(step->slot, &caches));
    if (!fr_anything_varies(caches, segment->graph->inputs.count)) caches = NULL;
    fr_pipeline pipeline = fr_signature_pipeline(device);
    pipeline.planning.gives_final_outputs = segment->gives_final_outputs;
    pipeline.planning.findings = findings;
    fr_graph *prepared, *specialised = NULL;
    fr_prelude prelude;
    FR_TRY(fr_engine_prepare(device, graph, NULL, &prepared));
    fr_status status = fr_run_signature_stages(prepared, &pipeline, signature, caches, &prelude, &specialised);
    fr_graph_free(prelude.graph);
    fr_graph_free(specialised);
    fr_graph_free(prepared);
    return status;
}

static void add_finding(fr_json *out, const char *segment, const char *work, const fr_finding *finding) {
    static const char *const verdicts[] = {
        [FR_SKIPPED] = "skipped", [FR_STOPPED] = "prevented", [FR_ADVICE] = "advice"};
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "segment", segment);
    fr_json_string(out, "work", work);
    fr_json_string(out, "verdict", verdicts[finding->kind]);
    fr_json_string(out, "node", finding->node);
    fr_json_string(out, "op", finding->op_type);
    fr_json_string(out, "text", finding->text);
    fr_json_end(out);
}

static bool has_padding_finding(const fr_findings *findings, fr_finding_kind kind) {
    for (size_t i = 0; i < findings->list.count; i++)
        if (findings->list.items[i].kind == kind && !strcmp(findings->list.items[i].stage, "pack_tokens")) return true;
    return false;
}

static fr_status skips_padding_alone(fr_step *step, const fr_tensor *signature, size_t output, bool *skips) {
    fr_graph *graph;
    FR_TRY(fr_graph_clone(step->part->segment.graph, &graph));
    graph->outputs.items[0] = graph->outputs.items[output];
    graph->outputs.count = 1;
    fr_findings findings = {0};
    fr_status status = fr_graph_tidy(graph);
    if (!status) status = find(step, graph, signature, &findings);
    *skips = !status && has_padding_finding(&findings, FR_SKIPPED) && !has_padding_finding(&findings, FR_ADVICE);
    fr_arena_free(&findings.arena);
    fr_graph_free(graph);
    return status;
}

// Many embedding models give both a vector for each token and a pooled one.
static fr_status add_outputs_that_skip(const reporter *to, fr_step *step, const fr_tensor *signature) {
    const fr_edge_list *own = &step->part->outputs, *all = &to->edition->program->graph->outputs;
    if (own->count < 2 || own->count > MOST_OUTPUTS_TRIED) return NULL;
    for (size_t port = 0; port < all->count; port++) {
        bool skips = false;
        for (size_t i = 0; i < own->count; i++)
            if (own->items[i] == all->items[port]) FR_TRY(skips_padding_alone(step, signature, i, &skips));
        fr_finding advice = {.kind = FR_ADVICE,
                             .node = to->edition->session->model->outputs.items[port].name,
                             .op_type = "output",
                             .text = "does not depend on masked tokens, so a run that asks only for it skips them"};
        if (skips) add_finding(to->out, step->part->segment.name, "padding", &advice);
    }
    return NULL;
}

static fr_status add_findings(const reporter *to, fr_step *step, const fr_tensor *signature, fr_findings *findings) {
    FR_TRY(find(step, step->part->segment.graph, signature, findings));
    for (size_t kind = 0; kind < FR_COUNT_OF(kinds_of_work); kind++) {
        for (size_t i = 0; i < findings->list.count; i++) {
            const fr_finding *finding = &findings->list.items[i];
            if (strcmp(finding->stage, kinds_of_work[kind].stage) != 0) continue;
            add_finding(to->out, step->part->segment.name, kinds_of_work[kind].work, finding);
            if (finding->kind == FR_ADVICE) FR_TRY(add_outputs_that_skip(to, step, signature));
        }
    }
    return NULL;
}

// Nominal shapes are a guess, so a segment that refuses them has nothing to report.
static fr_status add_segment(fr_step *step, const fr_tensor *signature, void *context) {
    const ferrule_device *device = fr_slot_inspect(step->slot).device;
    if (!fr_device_specialises(device, step->part->segment.graph) || !skips_anything(device)) return NULL;
    fr_findings findings = {0};
    fr_status status = add_findings(context, step, signature, &findings);
    fr_arena_free(&findings.arena);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status);
    return NULL;
}

fr_status fr_report_add_skipping(fr_json *out, const fr_edition *edition) {
    fr_json_begin_array(out, "skipping");
    fr_status status = fr_visit_nominal_signatures(edition->program->plan, add_segment, &(reporter){edition, out});
    fr_json_end(out);
    return status;
}
