// The partitioned graph as JSON, for tools that draw it.
#include "ops/op.h"
#include "report/report.h"

static void add_ids(fr_json *out, const char *name, fr_edge *const *edges, size_t count) {
    fr_json_begin_array(out, name);
    for (size_t i = 0; i < count; i++) fr_json_number(out, NULL, edges[i] ? (double)edges[i]->id : -1);
    fr_json_end(out);
}

static void add_values(fr_json *out, const fr_graph *graph) {
    fr_json_begin_array(out, "values");
    for (size_t i = 0; i < graph->edges.count; i++) {
        fr_json_begin_object(out, NULL);
        fr_report_describe_edge(out, graph->edges.items[i]);
        fr_json_bool(out, "constant", graph->edges.items[i]->weight != NULL);
        fr_json_end(out);
    }
    fr_json_end(out);
}

static void add_nodes(fr_json *out, const fr_graph *graph) {
    fr_json_begin_array(out, "nodes");
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        fr_json_begin_object(out, NULL);
        fr_json_string(out, "name", node->name);
        fr_json_string(out, "op", node->op_type);
        fr_json_string(out, "domain", node->domain);
        if (node->choice.precision > FR_PRECISION_F32 && node->op && node->op->flags & FR_OP_HEAVY)
            fr_json_string(out, "precision", fr_precision_name(node->choice.precision));
        add_ids(out, "inputs", node->inputs, (size_t)node->input_count);
        add_ids(out, "outputs", node->outputs, (size_t)node->output_count);
        fr_json_end(out);
    }
    fr_json_end(out);
}

static void add_parts(fr_json *out, const fr_plan *plan) {
    fr_json_begin_array(out, "parts");
    for (size_t i = 0; i < plan->step_count; i++) {
        const fr_part *part = plan->steps[i].part;
        fr_json_begin_object(out, NULL);
        fr_json_string(out, "segment", part->control ? NULL : part->segment.name);
        fr_json_begin_array(out, "nodes");
        if (part->control) fr_json_number(out, NULL, (double)part->control->id);
        for (size_t n = 0; !part->control && n < part->nodes.count; n++)
            fr_json_number(out, NULL, (double)part->nodes.items[n]->id);
        fr_json_end(out);
        fr_json_end(out);
    }
    fr_json_end(out);
}

static void add_refusals(fr_json *out, const fr_partition *partition) {
    fr_json_begin_array(out, "refusals");
    for (size_t i = 0; i < partition->refusals.count; i++) {
        const fr_refusal *refusal = &partition->refusals.items[i];
        fr_json_begin_object(out, NULL);
        fr_json_number(out, "node", (double)refusal->node->id);
        fr_json_string(out, "device", refusal->device->name);
        fr_json_string(out, "reason", refusal->reason);
        fr_json_end(out);
    }
    fr_json_end(out);
}

// Adds the graph, and then its bodies. `owner` and `role` are NULL for the model's own.
static void add_graphs(fr_json *out, const fr_plan *plan, const fr_node *owner, const char *role) {
    const fr_graph *graph = plan->graph;
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "owner", owner ? owner->name : NULL);
    fr_json_string(out, "role", role);
    add_values(out, graph);
    add_ids(out, "inputs", graph->inputs.items, graph->inputs.count);
    add_ids(out, "outputs", graph->outputs.items, graph->outputs.count);
    add_nodes(out, graph);
    add_parts(out, plan);
    add_refusals(out, plan->partition);
    fr_json_end(out);
    for (size_t i = 0; i < plan->step_count; i++) {
        const fr_step *step = &plan->steps[i];
        if (step->bodies[0])
            add_graphs(out, step->bodies[0], step->part->control, step->bodies[1] ? "then_branch" : "body");
        if (step->bodies[1]) add_graphs(out, step->bodies[1], step->part->control, "else_branch");
    }
}

ferrule_status *ferrule_session_graph(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    *json = NULL;
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    fr_json_begin_array(&out, "graphs");
    fr_edition *edition = fr_session_hold(session);
    add_graphs(&out, edition->program->plan, NULL, NULL);
    fr_edition_release(edition);
    fr_json_end(&out);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}
