#include "support/offload.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/map.h"
#include "base/text.h"
#include "ferrule/onnx.h"
#include "ops/builder.h"

offload_state offload;

// ---- The backends: both evaluate nodes plainly ----

typedef struct engine {
    const fr_graph *graph;
    int device; // of "loose"; -1 for "rigid"
} engine;

static const char *check_loose(const ferrule_device *device, const ferrule_node *node) {
    (void)device;
    return offload.refuses && offload.refuses("loose", node) ? "it was told to refuse" : NULL;
}

static const char *check_rigid(const ferrule_device *device, const ferrule_node *node) {
    (void)device;
    return offload.refuses && offload.refuses("rigid", node) ? "it was told to refuse" : NULL;
}

static ferrule_status *convert_loose(void *builder, const ferrule_node *node) {
    (void)builder;
    bool fails = offload.fails_to_build && !strcmp(ferrule_node_op(node), offload.fails_to_build);
    return fails ? ferrule_status_create(FERRULE_BACKEND_ERROR, "the compiler gave up") : NULL;
}

static int device_number(const ferrule_device *device) {
    const char *suffix = ferrule_device_suffix(device);
    if (suffix) offload.calls[suffix[0] - '0']++;
    return suffix ? suffix[0] - '0' : -1;
}

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    (void)device;
    FR_TRY(ferrule_device_list_set_version(list, "2.5.1"));
    FR_TRY(ferrule_device_list_add(list, "0", "the first"));
    return ferrule_device_list_add(list, "1", "the second");
}

static ferrule_status *open_device(const ferrule_device *device, void **state) {
    (void)state;
    device_number(device);
    offload.open_devices++;
    return NULL;
}

static void close_device(void *state) {
    (void)state;
    offload.open_devices--;
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **handle) {
    offload.compiles++;
    FR_TRY(ferrule_job_convert(job, NULL));
    engine *made = *handle = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    *made = (engine){ferrule_job_graph(job), device_number(device)};
    return NULL;
}

static ferrule_status *wait_while_held(const ferrule_run *run) {
    ferrule_status *status = NULL;
    offload.held++;
    while (offload.holds_runs && !(status = ferrule_run_check(run))) usleep(200);
    offload.held--;
    return status;
}

static ferrule_status *evaluate(const engine *own, ferrule_run *run, ferrule_value **values) {
    const fr_graph *graph = own->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        values[graph->inputs.items[i]->id] = ferrule_value_retain(ferrule_run_input(run, i));
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_weight *weight = graph->edges.items[id]->weight;
        if (weight && !values[id]) FR_TRY(ferrule_weight_load(weight, &values[id]));
    }
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        ferrule_value *inputs[4];
        for (int i = 0; i < node->input_count; i++) inputs[i] = values[node->inputs[i]->id];
        FR_TRY(fr_node_evaluate(node, inputs, &values[node->outputs[0]->id]));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const fr_tensor *result = &values[graph->outputs.items[i]->id]->tensor;
        void *data;
        FR_TRY(ferrule_run_output(run, i, result->dtype, result->shape.dims, (size_t)result->shape.rank, &data));
        memcpy(data, result->data, fr_tensor_bytes(result));
        if (offload.gives_zeros && own->device >= 0) memset(data, 0, fr_tensor_bytes(result));
    }
    return NULL;
}

static ferrule_status *run_engine(void *handle, ferrule_run *run) {
    const engine *own = handle;
    offload.runs++;
    if (own->device >= 0) offload.calls[own->device]++;
    if (own->device >= 0 && offload.holds_runs) FR_TRY(wait_while_held(run));
    ferrule_value **values = fr_alloc(own->graph->edges.count, sizeof *values);
    FR_NEED(values);
    ferrule_status *status = evaluate(own, run, values);
    for (size_t id = 0; id < own->graph->edges.count; id++) ferrule_value_release(values[id]);
    fr_free(values);
    return status;
}

static const ferrule_converter loose_converter = {sizeof loose_converter, "*", .check = check_loose,
                                                  .convert = convert_loose};
static const ferrule_converter rigid_converter = {sizeof rigid_converter, "*", .check = check_rigid};

static const ferrule_backend loose = {.size = sizeof loose,
                                      .abi = FERRULE_BACKEND_ABI,
                                      .name = "loose",
                                      .flags = FERRULE_BACKEND_ANY_SHAPE,
                                      .converters = (const ferrule_converter *const[]){&loose_converter, NULL},
                                      .list_devices = list_devices,
                                      .open = open_device,
                                      .close = close_device,
                                      .compile = compile,
                                      .run = run_engine,
                                      .release = fr_free};

static const ferrule_backend rigid = {.size = sizeof rigid,
                                      .abi = FERRULE_BACKEND_ABI,
                                      .name = "rigid",
                                      .converters = (const ferrule_converter *const[]){&rigid_converter, NULL},
                                      .compile = compile,
                                      .run = run_engine,
                                      .release = fr_free};

int offload_set_up(void **state) {
    (void)state;
    offload = (offload_state){0};
    assert_ok(ferrule_runtime_create(&offload.runtime));
    assert_ok(ferrule_runtime_add_backend(offload.runtime, &loose));
    assert_ok(ferrule_runtime_add_backend(offload.runtime, &rigid));
    return 0;
}

int offload_tear_down(void **state) {
    (void)state;
    ferrule_runtime_release(offload.runtime);
    return offload.open_devices;
}

// ---- Models ----

static void parse_node(fr_builder *builder, fr_map *edges, char *statement) {
    char *rest;
    const char *name = strtok_r(statement, " =", &rest), *op = strtok_r(NULL, " =", &rest);
    fr_edge *inputs[4];
    int count = 0;
    for (const char *input; (input = strtok_r(NULL, " ", &rest));) {
        assert_non_null(inputs[count++] = fr_map_get(edges, fr_name_key(input)));
    }
    fr_node *node = fr_emit_node(builder, fr_opcode_find("", op), inputs, count, 1);
    assert_ok(builder->status);
    node->name = name;
    assert_true(fr_map_put(edges, fr_name_key(name), node->outputs[0]));
}

static void write_script(const char *script, ferrule_onnx **written) {
    char *text = strdup(script), *rest = text;
    char *inputs = strsep(&rest, ":"), *nodes = strsep(&rest, ":"), *outputs = rest;
    fr_graph *graph = fr_graph_create("script", FR_NEWEST_OPSET);
    fr_builder builder = {.graph = graph};
    fr_map edges = {0};
    for (char *name = strtok_r(inputs, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
        fr_edge *edge = fr_graph_add_edge(graph, name);
        edge->type.dtype = FERRULE_FLOAT32;
        assert_true(FR_PUSH(&graph->arena, graph->inputs, edge) && fr_map_put(&edges, fr_name_key(name), edge));
    }
    for (char *line = strtok_r(nodes, ";", &rest); line; line = strtok_r(NULL, ";", &rest))
        parse_node(&builder, &edges, line);
    for (char *name = strtok_r(outputs, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
        assert_true(FR_PUSH(&graph->arena, graph->outputs, fr_map_get(&edges, fr_name_key(name))));
    }
    assert_ok(fr_graph_tidy(graph));
    assert_ok(ferrule_graph_to_onnx(graph, NULL, written));
    fr_map_free(&edges);
    fr_graph_free(graph);
    free(text);
}

ferrule_status *offload_try_open(const char *script, const char *options, ferrule_session **session) {
    ferrule_options *parsed;
    assert_ok(ferrule_options_create(&parsed));
    char text[512], *rest;
    snprintf(text, sizeof text, "threads=1 compile_mode=strict cache_dir= %s", options);
    for (char *value = strtok_r(text, " ", &rest); value; value = strtok_r(NULL, " ", &rest)) {
        const char *name = strsep(&value, "=");
        assert_ok(ferrule_options_set(parsed, name, value));
    }
    ferrule_onnx *onnx;
    write_script(script, &onnx);
    fr_fail_allocation_after(offload.failing_allocation - 1);
    ferrule_status *status =
        ferrule_session_open_memory(offload.runtime, onnx->model, onnx->model_bytes, parsed, session);
    ferrule_onnx_free(onnx);
    ferrule_options_free(parsed);
    return status;
}

ferrule_session *offload_open(const char *script, const char *options) {
    ferrule_session *session;
    assert_ok(offload_try_open(script, options, &session));
    return session;
}

// ---- Runs and reports ----

ferrule_value *offload_vector(int64_t length) {
    ferrule_value *vector;
    assert_ok(ferrule_tensor_create(FERRULE_FLOAT32, &length, 1, &vector));
    for (int64_t i = 0; i < length; i++) ((float *)ferrule_tensor_data(vector))[i] = (float)i - 1.5f;
    return vector;
}

ferrule_value *offload_run(ferrule_session *session, int64_t length) {
    ferrule_value *vector = offload_vector(length), *output = NULL;
    assert_ok(ferrule_session_run(session, NULL, (ferrule_value *[]){vector, vector, vector},
                                  ferrule_session_input_count(session), (const char *[]){"o0"}, &output, 1));
    ferrule_value_release(vector);
    return output;
}

static const char *keep_text(fr_text *text) {
    static char kept[4096];
    snprintf(kept, sizeof kept, "%.*s", (int)text->length, text->length ? text->chars : "");
    fr_text_free(text);
    return kept;
}

const char *offload_answer(ferrule_session *session, int64_t length) {
    ferrule_value *output = offload_run(session, length);
    fr_text text = {0};
    for (size_t i = 0; i < ferrule_tensor_count(output); i++) {
        fr_text_add(&text, "%s%g", i ? " " : "", (double)((float *)ferrule_tensor_data(output))[i] + 0.0);
    }
    ferrule_value_release(output);
    return keep_text(&text);
}

cJSON *offload_report(ferrule_session *session) {
    char *json;
    assert_ok(ferrule_session_report(session, &json));
    cJSON *report = cJSON_Parse(json);
    ferrule_string_free(json);
    assert_non_null(report);
    return report;
}

const char *offload_layout(ferrule_session *session) {
    cJSON *report = offload_report(session);
    const cJSON *segment, *name;
    fr_text text = {0};
    cJSON_ArrayForEach(segment, cJSON_GetObjectItem(report, "segments")) {
        fr_text_add(&text, "%s%s(", text.length ? " " : "", cJSON_GetObjectItem(segment, "device")->valuestring);
        cJSON_ArrayForEach(name, cJSON_GetObjectItem(segment, "nodes")) {
            fr_text_add(&text, "%s%s", name->valuestring, name->next ? " " : ")");
        }
    }
    cJSON_Delete(report);
    return keep_text(&text);
}

void assert_summary_has(ferrule_session *session, const char *words) {
    char *summary;
    assert_ok(ferrule_session_summary(session, &summary));
    bool found = strstr(summary, words);
    if (!found) print_error("expected \"%s\" in:\n%s", words, summary);
    ferrule_string_free(summary);
    assert_true(found);
}
