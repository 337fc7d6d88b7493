// What the engines leave out, found by taking each segment through the pipeline at nominal shapes.
#include <string.h>

#include "backend/engine.h"
#include "base/text.h"
#include "report/nominal_signatures.h"
#include "report/report.h"

// The stages that skip work, and what the report calls it.
static const struct {
    const char *stage, *work;
} kinds_of_work[] = {
    {"narrow_broadcasts", "broadcasts"},
    {"skip_unread_rows", "unread rows"},
    {"pack_tokens", "padding"},
    {"hoist_constants", "constants"},
};

static bool skips_anything(const ferrule_device *device) {
    for (size_t i = 0; i < FR_COUNT_OF(kinds_of_work); i++)
        if (fr_has_word(device->backend.rewrites, kinds_of_work[i].stage)) return true;
    return false;
}

static fr_status find(fr_step *step, const ferrule_device *device, const fr_tensor *signature, fr_findings *findings) {
    const fr_segment *segment = &step->part->segment;
    const fr_cache_input *caches = NULL;
    if (device == segment->candidates[0]) FR_TRY(fr_slot_cache_inputs(step->slot, &caches));
    if (!fr_anything_varies(caches, segment->graph->inputs.count)) caches = NULL;
    fr_pipeline pipeline = fr_signature_pipeline(device);
    pipeline.planning.gives_final_outputs = segment->gives_final_outputs;
    pipeline.planning.findings = findings;
    fr_graph *prepared, *specialised = NULL;
    fr_prelude prelude;
    FR_TRY(fr_engine_prepare(device, segment->graph, NULL, &prepared));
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

// Nominal shapes are a guess, so a segment that refuses them has nothing to report.
static fr_status add_segment(fr_step *step, const fr_tensor *signature, void *out) {
    const ferrule_device *device = fr_slot_inspect(step->slot).device;
    if (fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE) || !skips_anything(device)) return NULL;
    fr_findings findings = {0};
    fr_status status = find(step, device, signature, &findings);
    for (size_t kind = 0; !status && kind < FR_COUNT_OF(kinds_of_work); kind++) {
        for (size_t i = 0; i < findings.list.count; i++) {
            if (!strcmp(findings.list.items[i].stage, kinds_of_work[kind].stage))
                add_finding(out, step->part->segment.name, kinds_of_work[kind].work, &findings.list.items[i]);
        }
    }
    fr_arena_free(&findings.arena);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status);
    return NULL;
}

fr_status fr_report_add_skipping(fr_json *out, const fr_plan *plan) {
    fr_json_begin_array(out, "skipping");
    fr_status status = fr_visit_nominal_signatures(plan, add_segment, out);
    fr_json_end(out);
    return status;
}
