// Models of one node: to learn whether ONNX Runtime has a kernel for it, and to make what its C API cannot.
#include <string.h>

#include "base/float_mode.h"
#include "base/numbers.h"
#include "onnxruntime/onnxruntime.h"

// Every release that we load knows this opset.
#define KNOWN_OPSET 21

static const char no_memory[] = "there was no memory to try it";

// Inputs whose types are unknown are taken to be float32.
static fr_status fill_lone_graph(fr_graph *graph, const fr_node *like, int opset) {
    fr_node *node = fr_graph_add_node(graph, like);
    FR_NEED(node);
    node->opset = opset;
    node->name = like->op_type;
    for (int i = 0; i < like->input_count; i++) {
        if (!like->inputs[i]) continue;
        fr_edge *edge = node->inputs[i] = fr_graph_add_edge(graph, "input");
        FR_NEED(edge && FR_PUSH(&graph->arena, graph->inputs, edge));
        const fr_type *type = &like->inputs[i]->type;
        edge->type = fr_type_is_known(type) ? *type : (fr_type){FERRULE_TENSOR, FERRULE_FLOAT32};
    }
    for (int i = 0; i < like->output_count; i++) {
        if (!like->outputs[i]) continue;
        fr_edge *edge = node->outputs[i] = fr_graph_add_edge(graph, "output");
        FR_NEED(edge && FR_PUSH(&graph->arena, graph->outputs, edge));
        edge->type = like->outputs[i]->type;
        edge->producer = node;
    }
    return fr_graph_tidy(graph);
}

// Gives a graph to free even when it fails.
static fr_status lone_graph(const fr_node *like, int opset, int model_opset, fr_graph **graph) {
    FR_NEED(*graph = fr_graph_create("trial", *like->domain ? model_opset : opset));
    return fill_lone_graph(*graph, like, opset);
}

// `shapes` may be NULL, or has one for each input.
static fr_status open_session(const fr_ort *ort, const ferrule_device *device, const fr_graph *graph,
                              const fr_shape *shapes, OrtSession **session) {
    fr_written_model written;
    FR_TRY(fr_onnx_write(graph, &(fr_write_options){shapes}, &written));
    OrtSessionOptions *options;
    fr_status status = fr_ort_options_create(ort, device, NULL, false, &options);
    if (!status) {
        fr_float_mode callers = fr_float_mode_get(); // which the first session of a process overwrites
        status = FR_ORT(ort, CreateSessionFromArray(ort->env, written.bytes, written.size, options, session));
        fr_float_mode_set(callers);
        ort->api->ReleaseSessionOptions(options);
    }
    fr_written_model_free(&written);
    return status;
}

// ---- Trials ----

static bool inputs_are_typed(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !fr_type_is_known(&node->inputs[i]->type)) return false;
    }
    return true;
}

static const char *verdict_of(const fr_node *node, const ferrule_status *status, fr_arena *arena) {
    if (!status) return "";
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return NULL;
    const char *message = ferrule_status_message(status);
    if (strstr(message, "is not a registered function/op") || strstr(message, "No Op registered for")) {
        return "ONNX Runtime does not know the operator";
    }
    // Any other objection may be to the types that were guessed.
    if (!inputs_are_typed(node)) return "";
    if (strstr(message, "Could not find an implementation")) return "ONNX Runtime has no kernel for these types";
    return fr_arena_string(arena, message, strlen(message));
}

// Nodes that differ only in their names and their inputs' values share one trial.
static const char *try_graph(const ferrule_device *device, const fr_node *node, const fr_graph *graph,
                             const fr_shape *shapes) {
    fr_ort_device *state = device->state;
    fr_key key = fr_key_int(fr_graph_key(graph), inputs_are_typed(node));
    for (size_t i = 0; shapes && i < graph->inputs.count; i++)
        key = fr_key_string(key, fr_shape_text(&shapes[i]).chars);
    fr_monitor_enter(&state->monitor);
    const char *verdict = fr_map_get(&state->verdicts, key);
    fr_monitor_leave(&state->monitor);
    if (verdict) return verdict;

    OrtSession *session = NULL;
    fr_status status = open_session(state->ort, device, graph, shapes, &session);
    if (!status) state->ort->api->ReleaseSession(session);
    fr_monitor_enter(&state->monitor);
    verdict = verdict_of(node, status, &state->arena);
    if (verdict) fr_map_put(&state->verdicts, key, (void *)verdict);
    fr_monitor_leave(&state->monitor);
    ferrule_status_free(status);
    return verdict ? verdict : no_memory;
}

// Where ONNX Runtime has no kernel it runs the operator's function body, and some bodies can be made only from shapes.
// The trial without them comes first, since layers of every size share it.
static const char *try_without_and_with_shapes(const ferrule_device *device, const fr_node *node, fr_graph *graph) {
    const char *verdict = try_graph(device, node, graph, NULL);
    if (!*verdict) return verdict;
    fr_shape *shapes = fr_arena_alloc(&graph->arena, (size_t)node->input_count, sizeof *shapes), *next = shapes;
    if (!shapes) return no_memory;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) *next++ = node->inputs[i]->shape;
    }
    return try_graph(device, node, graph, shapes);
}

const char *fr_ort_try_node(const ferrule_device *device, const fr_node *node) {
    if (!device->state) return NULL;
    fr_graph *graph;
    fr_status status = lone_graph(node, fr_ort_opset(device, node), fr_ort_model_opset(device), &graph);
    const char *verdict = status ? no_memory : try_without_and_with_shapes(device, node, graph);
    ferrule_status_free(status);
    fr_graph_free(graph);
    return *verdict ? verdict : NULL;
}

// ---- The library's opset ----

static fr_status try_opset(const fr_ort *ort, const ferrule_device *device, int opset) {
    fr_edge edge = {.type = {FERRULE_TENSOR, FERRULE_FLOAT32}}, *edges[] = {&edge};
    fr_node node = {
        .domain = "", .op_type = "Neg", .inputs = edges, .input_count = 1, .outputs = edges, .output_count = 1};
    fr_graph *graph;
    OrtSession *session = NULL;
    fr_status status = lone_graph(&node, opset, opset, &graph);
    if (!status) status = open_session(ort, device, graph, NULL, &session);
    if (!status) ort->api->ReleaseSession(session);
    fr_graph_free(graph);
    return status;
}

// The C API cannot be asked.
fr_status fr_ort_find_opset(const fr_ort *ort, const ferrule_device *device, int *opset) {
    for (*opset = device->model_opset; *opset > KNOWN_OPSET; *opset = (int)fr_min(*opset - 1, FR_NEWEST_OPSET)) {
        fr_status status = try_opset(ort, device, *opset);
        if (ferrule_status_code(status) != FERRULE_BACKEND_ERROR) return status;
        ferrule_status_free(status);
    }
    return NULL;
}

// ---- Empty sequences ----

fr_status fr_ort_empty_sequence(const ferrule_device *device, ferrule_dtype dtype, OrtValue **sequence) {
    enum { OPSET = 11 };
    const fr_ort *ort = ((const fr_ort_device *)device->state)->ort;
    fr_attribute attribute = {.name = "dtype", .kind = FR_ATTRIBUTE_INT, .count = 1, .ints = &(int64_t){dtype}};
    fr_edge output = {.type = {.kind = FERRULE_SEQUENCE, .item = &(fr_type){FERRULE_TENSOR, dtype}}};
    fr_node node = {.domain = "",
                    .op_type = "SequenceEmpty",
                    .outputs = (fr_edge *[]){&output},
                    .output_count = 1,
                    .attributes = &attribute,
                    .attribute_count = 1};
    fr_graph *graph;
    OrtSession *session = NULL;
    fr_status status = lone_graph(&node, OPSET, OPSET, &graph);
    if (!status) status = open_session(ort, device, graph, NULL, &session);
    fr_graph_free(graph);
    FR_TRY(status);
    *sequence = NULL;
    status = FR_ORT(ort, Run(session, NULL, NULL, NULL, 0, (const char *[]){"o0"}, 1, sequence));
    ort->api->ReleaseSession(session);
    return status;
}
