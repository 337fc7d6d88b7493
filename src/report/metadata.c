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

static void add_port(fr_json *out, const ferrule_port *port) {
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "name", port->name);
    fr_json_string(out, "type", port->type);
    if (port->rank < 0) {
        fr_json_null(out, "shape");
    } else {
        fr_json_begin_array(out, "shape");
        for (int axis = 0; axis < port->rank; axis++) {
            if (port->dims[axis] >= 0)
                fr_json_number(out, NULL, (double)port->dims[axis]);
            else
                fr_json_string(out, NULL, port->dim_names ? port->dim_names[axis] : NULL);
        }
        fr_json_end(out);
    }
    fr_json_end(out);
}

static void add_ports(fr_json *out, const char *key, const fr_port_list *ports) {
    fr_json_begin_array(out, key);
    for (size_t i = 0; i < ports->count; i++) add_port(out, &ports->items[i]);
    fr_json_end(out);
}

static fr_status describe(const fr_model *model, char **json) {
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
    add_ports(&out, "inputs", &model->inputs);
    add_ports(&out, "default_inputs", &model->default_inputs);
    add_ports(&out, "outputs", &model->outputs);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}

ferrule_status *ferrule_session_metadata(ferrule_session *session, char **json) {
    if (!session || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a place for the text are needed");
    return describe(session->model, json);
}

ferrule_status *ferrule_model_metadata(const char *path, char **json) {
    if (!path || !json) return fr_error(FERRULE_INVALID_ARGUMENT, "a path and a place for the text are needed");
    *json = NULL;
    fr_model *model;
    FR_TRY(fr_model_open_without_data(path, &model));
    fr_status status = describe(model, json);
    fr_model_free(model);
    return status;
}
