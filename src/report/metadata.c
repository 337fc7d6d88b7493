// What a model's file says about itself.
#include "base/json.h"
#include "base/map.h"
#include "session/session.h"

typedef struct census {
    fr_map weights; // a body has its own edges for the constants that it captures
    double nodes, weight_bytes;
} census;

// Counts operators into the open object.
static void count_graph(fr_json *out, const fr_graph *graph, census *found) {
    found->nodes += (double)graph->nodes.count;
    for (size_t i = 0; i < graph->nodes.count; i++) fr_json_count(out, graph->nodes.items[i]->op_type);
    for (size_t i = 0; i < graph->edges.count; i++) {
        const fr_weight *weight = graph->edges.items[i]->weight;
        if (!weight) continue;
        fr_key identity = fr_key_int((fr_key){0}, (int64_t)(uintptr_t)weight);
        if (fr_map_get(&found->weights, identity)) continue;
        out->failed |= !fr_map_put(&found->weights, identity, found);
        found->weight_bytes +=
            (double)((fr_shape_count(&weight->tensor.shape) * fr_dtype_bits(weight->tensor.dtype) + 7) >> 3);
    }
    for (size_t i = 0; i < graph->bodies.count; i++) count_graph(out, graph->bodies.items[i], found);
}

ferrule_status *ferrule_session_metadata(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    const fr_model *model = session->model;
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    fr_json_string(&out, "producer_name", model->producer_name);
    fr_json_string(&out, "producer_version", model->producer_version);
    fr_json_string(&out, "graph_name", model->graph->name ? model->graph->name : "");
    fr_json_string(&out, "graph_description", model->graph_description);
    fr_json_string(&out, "domain", model->domain);
    fr_json_string(&out, "description", model->description);
    fr_json_number(&out, "version", (double)model->version);
    fr_json_number(&out, "ir_version", (double)model->ir_version);
    fr_json_begin_object(&out, "opsets");
    for (size_t i = 0; i < model->opsets.count; i++) {
        fr_json_number(&out, model->opsets.items[i].domain, model->opsets.items[i].version);
    }
    fr_json_end(&out);
    fr_json_begin_object(&out, "custom");
    for (size_t i = 0; i < model->custom.count; i++) {
        fr_json_string(&out, model->custom.items[i].name, model->custom.items[i].value);
    }
    fr_json_end(&out);

    census found = {0};
    fr_json_begin_object(&out, "operators");
    count_graph(&out, model->graph, &found);
    fr_json_end(&out);
    fr_json_number(&out, "nodes", found.nodes);
    fr_json_number(&out, "weight_count", (double)found.weights.count);
    fr_json_number(&out, "weight_bytes", found.weight_bytes);
    fr_map_free(&found.weights);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}
