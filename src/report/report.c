#include "report/report.h"

#include <string.h>

#include "base/suggest.h"
#include "batch/split.h"
#include "ops/rules.h"
#include "partition/subgraph.h"
#include "partition/support.h"

typedef void (*plan_visitor)(const fr_plan *plan, void *context);

static void visit_plans(const fr_plan *plan, plan_visitor visit, void *context) {
    visit(plan, context);
    for (size_t i = 0; i < plan->step_count; i++) {
        for (int body = 0; body < FR_MAX_BODIES && plan->steps[i].bodies[body]; body++) {
            visit_plans(plan->steps[i].bodies[body], visit, context);
        }
    }
}

// ---- Segments ----

void fr_report_describe_edge(fr_json *out, const fr_edge *edge) {
    bool is_tensor = edge->type.kind == FERRULE_TENSOR;
    fr_json_string(out, "name", edge->name);
    fr_json_string(out, "type", is_tensor ? ferrule_dtype_name(edge->type.dtype) : fr_type_text(&edge->type).chars);
    if (!is_tensor || edge->shape.rank < 0) {
        fr_json_null(out, "shape");
        return;
    }
    fr_json_begin_array(out, "shape");
    for (int axis = 0; axis < edge->shape.rank; axis++) fr_json_number(out, NULL, (double)edge->shape.dims[axis]);
    fr_json_end(out);
}

static void add_edges(fr_json *out, const char *name, const fr_edge_list *edges, const bool *keyed,
                      const fr_cache_input *caches) {
    static const char *const parts[] = {
        [FR_LENGTH_VARIES] = "length", [FR_LAST_AXIS_VARIES] = "last axis", [FR_ELEMENTS_VARY] = "elements"};
    fr_json_begin_array(out, name);
    for (size_t i = 0; i < edges->count; i++) {
        fr_json_begin_object(out, NULL);
        fr_report_describe_edge(out, edges->items[i]);
        if (keyed) fr_json_bool(out, "keyed", keyed[i]);
        if (caches && caches[i].varies) fr_json_string(out, "run_time", parts[caches[i].varies]);
        fr_json_end(out);
    }
    fr_json_end(out);
}

// Whether it only makes, passes on or picks from strings, maps, sequences or optionals, which is quick anywhere.
static bool is_light(const fr_node *node) {
    if (!node->op || !fr_node_unusual_edge(node)) return false;
    switch (node->opcode) {
    case OP_ML_ZipMap:
    case OP_Identity:
    case OP_Optional:
    case OP_OptionalGetElement:
    case OP_OptionalHasElement:
    case OP_SequenceAt:
    case OP_SequenceConstruct:
    case OP_SequenceEmpty:
    case OP_SequenceErase:
    case OP_SequenceInsert:
    case OP_SequenceLength: return true;
    default:
        return fr_input_dtype(node, 0) == FERRULE_STRING &&
               node->op->flags & (FR_OP_RESHAPE | FR_OP_MOVES_DATA | FR_OP_SHAPE_ONLY);
    }
}

static void add_nodes(fr_json *out, const fr_node_list *nodes) {
    double flops = 0;
    bool all_light = true;
    fr_json_begin_array(out, "nodes");
    for (size_t i = 0; i < nodes->count; i++) {
        fr_json_string(out, NULL, nodes->items[i]->name);
        flops += nodes->items[i]->flops;
        all_light &= is_light(nodes->items[i]);
    }
    fr_json_end(out);
    fr_json_number(out, "node_count", (double)nodes->count);
    fr_json_number(out, "flops", flops);
    fr_json_bool(out, "light", all_light);
    fr_json_begin_object(out, "operators");
    for (size_t i = 0; i < nodes->count; i++) fr_json_count(out, nodes->items[i]->op_type);
    fr_json_end(out);
}

// Adds its number of engines to `engines`.
static fr_status add_segment(fr_json *out, const fr_step *step, size_t *engines) {
    const fr_segment *segment = &step->part->segment;
    fr_slot_state state = fr_slot_inspect(step->slot);
    const fr_cache_input *caches;
    FR_TRY(fr_slot_cache_inputs(step->slot, &caches));
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "name", segment->name);
    fr_json_string(out, "backend", state.device->backend.name);
    fr_json_string(out, "device", state.device->name);
    add_nodes(out, &step->part->nodes);
    add_edges(out, "inputs", &step->part->inputs, segment->keyed_inputs, caches);
    add_edges(out, "outputs", &step->part->outputs, NULL, NULL);
    fr_json_number(out, "engines", (double)state.engine_count);
    fr_json_string(out, "stand_in", segment->stand_in ? segment->stand_in->name : NULL);
    fr_json_string(out, "dry_run", step->dry_run);
    fr_json_begin_array(out, "failures");
    for (int i = 0; i < segment->candidate_count; i++) {
        if (!state.failures[i]) continue;
        fr_json_begin_object(out, NULL);
        fr_json_string(out, "device", segment->candidates[i]->name);
        fr_json_string(out, "reason", state.failures[i]);
        fr_json_end(out);
    }
    fr_json_end(out);
    fr_json_end(out);
    *engines += state.engine_count;
    return NULL;
}

static void add_segment_names(const fr_plan *plan, void *out) {
    for (size_t i = 0; i < plan->step_count; i++) {
        if (plan->steps[i].slot) fr_json_string(out, NULL, plan->steps[i].part->segment.name);
    }
}

static void add_control_flow(const fr_plan *plan, void *out) {
    for (size_t i = 0; i < plan->step_count; i++) {
        const fr_step *step = &plan->steps[i];
        if (!step->part->control) continue;
        fr_json_begin_object(out, NULL);
        fr_json_string(out, "node", step->part->control->name);
        fr_json_string(out, "op", step->part->control->op_type);
        fr_json_begin_array(out, "segments");
        for (int body = 0; body < FR_MAX_BODIES && step->bodies[body]; body++)
            add_segment_names(step->bodies[body], out);
        fr_json_end(out);
        fr_json_end(out);
    }
}

static void add_refusals(const fr_plan *plan, void *out) {
    for (size_t i = 0; i < plan->partition->refusals.count; i++) {
        const fr_refusal *refusal = &plan->partition->refusals.items[i];
        fr_json_begin_object(out, NULL);
        fr_json_string(out, "node", refusal->node->name);
        fr_json_string(out, "op", refusal->node->op_type);
        fr_json_string(out, "domain", refusal->node->domain);
        fr_json_string(out, "backend", refusal->device->backend.name);
        fr_json_string(out, "device", refusal->device->name);
        fr_json_string(out, "reason", refusal->reason);
        fr_json_end(out);
    }
}

// ---- Totals ----

typedef struct totals {
    double nodes, converted_nodes, flops, converted_flops;
    bool failed;
} totals;

// A node that is repeated in several segments counts once, for the first.
static void add_up(const fr_plan *plan, void *context) {
    totals *sum = context;
    bool *counted = fr_alloc(plan->graph->nodes.count, sizeof *counted);
    sum->failed |= !counted;
    for (size_t i = 0; counted && i < plan->step_count; i++) {
        const fr_step *step = &plan->steps[i];
        if (!step->slot) continue;
        const ferrule_device *device = fr_slot_inspect(step->slot).device;
        bool is_left = fr_device_is_reference(device) || !strcmp(device->name, FR_NO_BACKEND);
        bool converted = !is_left || device == plan->partition->preferred;
        for (size_t n = 0; n < step->part->nodes.count; n++) {
            const fr_node *node = step->part->nodes.items[n];
            if (counted[node->id]) continue;
            counted[node->id] = true;
            sum->nodes++;
            sum->flops += node->flops;
            sum->converted_nodes += converted;
            sum->converted_flops += converted ? node->flops : 0;
        }
    }
    fr_free(counted);
}

static void add_totals(fr_json *out, const fr_plan *plan) {
    totals sum = {0};
    visit_plans(plan, add_up, &sum);
    out->failed |= sum.failed;
    double node_share = sum.nodes > 0 ? sum.converted_nodes / sum.nodes : 1;
    fr_json_number(out, "node_count", sum.nodes);
    fr_json_number(out, "converted_nodes", sum.converted_nodes);
    fr_json_number(out, "node_share", node_share);
    fr_json_number(out, "flops", sum.flops);
    fr_json_number(out, "flop_share", sum.flops > 0 ? sum.converted_flops / sum.flops : node_share);
}

static void add_plain_time(fr_json *out, const ferrule_session *session) {
    double total = (double)(session->latencies.total_ns - session->waits.total_ns), plain = 0;
    if (total <= 0) {
        fr_json_null(out, "plain_loops");
        return;
    }
    int64_t ns[OP_COUNT];
    for (fr_opcode op = OP_UNKNOWN + 1; op < OP_COUNT; op++) plain += (double)(ns[op] = session->plain_time.ns[op]);
    // The parts of a split batch run at the same time, and a run that is not over is not in the total yet.
    if (plain > total) total = plain;
    fr_json_begin_object(out, "plain_loops");
    fr_json_number(out, "time_share", plain / total);
    fr_json_begin_object(out, "operators");
    for (fr_opcode op = OP_UNKNOWN + 1; op < OP_COUNT; op++) {
        if (ns[op]) fr_json_number(out, fr_opcode_name(op), (double)ns[op] / total);
    }
    fr_json_end(out);
    fr_json_end(out);
}

static void add_batch_split(fr_json *out, const fr_edition *edition, const fr_batch_state *state) {
    if (!edition->splitter) {
        fr_json_null(out, "batch_split");
        return;
    }
    fr_json_begin_object(out, "batch_split");
    fr_json_number(out, "parts", (double)edition->session->settings.batch_split);
    fr_json_bool(out, "splits", state->splits);
    fr_json_string(out, "reason", state->splits ? NULL : state->reason);
    fr_json_number(out, "split_runs", (double)state->split_runs);
    fr_json_end(out);
}

static fr_status create_report(const fr_edition *edition, fr_json *report) {
    const ferrule_session *session = edition->session;
    fr_batch_state batch = {0};
    if (edition->splitter) FR_TRY(fr_splitter_inspect(edition->splitter, edition->program->graph, &batch));
    const fr_plan *plan = edition->program->plan;
    fr_json_begin_object(report, NULL);
    fr_json_begin_array(report, "backends");
    for (size_t i = 0; i < session->devices.order.count; i++)
        fr_json_string(report, NULL, session->devices.order.items[i]->name);
    fr_json_end(report);

    size_t engines = 0;
    fr_status status = NULL;
    fr_json_begin_array(report, "segments");
    for (const fr_program *program = edition->program; program; program = program->next) {
        for (size_t i = 0; !status && i < program->segments.count; i++)
            status = add_segment(report, program->segments.items[i], &engines);
    }
    fr_json_end(report);
    fr_json_begin_array(report, "control_flow");
    visit_plans(plan, add_control_flow, report);
    fr_json_end(report);
    fr_json_begin_array(report, "refusals");
    for (const fr_program *program = edition->program; program; program = program->next) {
        if (!program->fed) visit_plans(program->plan, add_refusals, report);
    }
    fr_json_end(report);
    if (!status) status = fr_report_add_skipping(report, edition);
    if (!status) status = fr_report_add_precision(report, edition);

    fr_json_number(report, "engines", (double)engines);
    add_totals(report, plan);
    add_plain_time(report, session);
    add_batch_split(report, edition, &batch);
    fr_json_end(report);
    if (!status && !report->failed) return NULL;
    fr_json_free(report);
    return status ? status : fr_out_of_memory();
}

fr_status fr_report_create(ferrule_session *session, fr_json *report) {
    fr_edition *edition = fr_session_hold(session);
    fr_status status = create_report(edition, report);
    fr_edition_release(edition);
    return status;
}

ferrule_status *ferrule_session_report(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    *json = NULL;
    fr_json report = {0};
    FR_TRY(fr_report_create(session, &report));
    return fr_json_finish(&report, json);
}

// ---- One node ----

static const fr_node *find_node(const fr_graph *graph, fr_suggestion *name) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (!strcmp(graph->nodes.items[i]->name, name->wanted)) return graph->nodes.items[i];
    }
    for (size_t i = 0; i < graph->bodies.count; i++) {
        const fr_node *node = find_node(graph->bodies.items[i], name);
        if (node) return node;
    }
    for (size_t i = 0; i < graph->nodes.count; i++) fr_suggest(name, graph->nodes.items[i]->name);
    return NULL;
}

// If the named node was expanded, returns the first of its pieces that the device refuses.
static const fr_node *find_refused_piece(const fr_graph *graph, const char *name, const ferrule_device *device) {
    size_t length = strlen(name);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        bool is_piece = !strncmp(node->name, name, length) && node->name[length] == '/';
        if (is_piece && !fr_device_supports(device, node, false, NULL)) return node;
    }
    for (size_t i = 0; i < graph->bodies.count; i++) {
        const fr_node *node = find_refused_piece(graph->bodies.items[i], name, device);
        if (node) return node;
    }
    return NULL;
}

static fr_status find_reason(const fr_edition *edition, const ferrule_device *device, const char *node, char **reason) {
    fr_text text = {0};
    fr_suggestion name = {.wanted = node};
    const fr_node *found = find_node(edition->program->graph, &name);
    if (!found && !find_node(edition->session->model->graph, &name)) {
        fr_text_add(&text, "the model has no node '%s'", node);
        fr_text_add_suggestion(&text, &name);
        return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
    }
    // A node that was folded away at load needs no support.
    const fr_node *subject = found ? found : find_refused_piece(edition->program->graph, node, device);
    char why[FR_REASON_SIZE];
    if (!subject || fr_device_supports(device, subject, false, why)) return NULL;
    if (!found) {
        fr_text_add(&text, "it expands to '");
        fr_text_add_escaped(&text, subject->name);
        fr_text_add(&text, "' (%s): ", subject->op_type);
    }
    fr_text_add_escaped(&text, why);
    return fr_text_finish(&text, reason);
}

ferrule_status *ferrule_session_supports(ferrule_session *session, const char *backend, const char *node,
                                         char **reason) {
    if (!session || !backend || !node || !reason) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "a session, two names and a place for the reason are needed");
    }
    *reason = NULL;
    const ferrule_device *device;
    fr_session_lock(session);
    fr_status status = fr_device_set_get(&session->devices, backend, &device);
    fr_session_unlock(session);
    FR_TRY(status);
    fr_edition *edition = fr_session_hold(session);
    status = find_reason(edition, device, node, reason);
    fr_edition_release(edition);
    return status;
}
