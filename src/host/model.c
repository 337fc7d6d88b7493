// Some of a host's nodes as an ONNX model, and as a session.
//
// A session reads each large weight when it packs it, and keeps no other copy. So such a weight is external data: in
// the host's own file if it has one, and otherwise in a file without a name. The host may have decrypted it, so that
// file is in memory unless the user names `cache_dir`.
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "host/host.h"
#include "onnx/encoder.h"
#include "onnx/fields.h"
#include "session/session.h"

// A weight of up to this size is part of the model. That covers all whose values Ferrule looks at as it loads.
#define INLINE_BYTES (16 << 10)
#define COPIES_LOCATION "copies"

// ---- Encoding ----

typedef struct writer {
    ferrule_host_graph *graph;
    const fr_settings *settings; // NULL for an outline
    fr_arena arena;
    fr_text out;
    fr_name_list locations, paths;
    fr_atomic_file file;                 // the one without a name, for the weights that are in none of `paths`
    FR_LIST(ferrule_host_tensor) copies; // with their offsets in it
    int64_t copied_bytes;
} writer;

// Locations are part of the disk cache's keys, so they must be the same in every process.
static fr_status locate_file(writer *state, const char *path, const char **location) {
    size_t index = 0;
    while (index < state->paths.count && strcmp(state->paths.items[index], path) != 0) index++;
    if (index == state->paths.count) {
        FR_NEED(*location = fr_arena_format(&state->arena, "file_%zu", index));
        FR_NEED(FR_PUSH(&state->arena, state->locations, *location) && FR_PUSH(&state->arena, state->paths, path));
    }
    *location = state->locations.items[index];
    return NULL;
}

static fr_status write_external(writer *state, ferrule_host_tensor tensor) {
    const char *location = COPIES_LOCATION;
    if (tensor.path && state->settings) {
        FR_TRY(locate_file(state, tensor.path, &location));
    } else {
        tensor.offset = state->copied_bytes;
        state->copied_bytes += (int64_t)tensor.bytes;
        FR_NEED(FR_PUSH(&state->arena, state->copies, tensor));
    }
    fr_encode_external_data(&state->out, location, (size_t)tensor.offset, tensor.bytes);
    return NULL;
}

static fr_status write_weight(writer *state, const fr_host_value *weight) {
    const ferrule_host_tensor *tensor = &weight->tensor;
    FR_HOST_REQUIRE(!state->settings || tensor->data || tensor->path || !tensor->bytes,
                    "the weight '%s' has no elements", weight->edge.name);
    size_t opened = fr_encode_open(&state->out, GRAPH_INITIALIZER);
    fr_encode_text(&state->out, TENSOR_NAME, weight->edge.name);
    fr_encode_tensor_type(&state->out, tensor->dtype, tensor->rank, tensor->dims);
    if (tensor->data && tensor->bytes <= INLINE_BYTES) {
        fr_encode_bytes(&state->out, TENSOR_RAW_DATA, tensor->data, tensor->bytes);
    } else if (tensor->bytes) {
        FR_TRY(write_external(state, *tensor));
    }
    fr_encode_close(&state->out, opened);
    return NULL;
}

// A run is held to the shapes of a model's inputs, so one that is not exact goes only into the input's value_info.
static void write_value(writer *state, int field, const char *name) {
    const fr_host_value *value = fr_map_get(&state->graph->values, fr_name_key(name));
    const ferrule_host_tensor *tensor = &value->tensor;
    bool has_shape = field == GRAPH_VALUE_INFO || (field == GRAPH_INPUT && tensor->is_exact);
    fr_type type = {FERRULE_TENSOR, tensor->dtype};
    fr_encode_value(&state->out, field, name, &type, has_shape ? tensor->rank : FR_UNKNOWN, tensor->dims);
}

// In an outline, each ONNX node is named NUMBER:NAME after its source. What it expands to has names that start so too.
static fr_status write_translation(writer *state, const fr_host_node *node) {
    const ferrule_host_graph *graph = state->graph;
    const size_t *starts = graph->operator_starts.items;
    const char *name = NULL;
    if (!state->settings) FR_NEED(name = fr_arena_format(&state->arena, "%zu:%s", node->number, node->node.name));
    for (size_t i = node->first_operator; i < node->first_operator + node->operator_count; i++) {
        size_t end = i + 1 < graph->operator_starts.count ? starts[i + 1] : graph->operators.length;
        size_t opened = fr_encode_open(&state->out, GRAPH_NODE);
        if (end > starts[i]) fr_text_add_bytes(&state->out, graph->operators.chars + starts[i], end - starts[i]);
        if (name) fr_encode_text(&state->out, NODE_NAME, name); // in protobuf, the last of two names counts
        fr_encode_close(&state->out, opened);
    }
    return NULL;
}

fr_host_node *fr_host_source_of(const ferrule_host_graph *graph, const fr_node *node) {
    char *end;
    size_t number = strtoul(node->name, &end, 10);
    bool is_named_so = end > node->name && *end == ':' && number < graph->nodes.count;
    return is_named_so ? fr_host_node_of(graph->nodes.items[number]) : NULL;
}

static fr_status write_model(writer *state, fr_host_selection *selection) {
    ferrule_host_graph *graph = state->graph;
    FR_NEED(!graph->opsets.failed && !graph->operators.failed);
    FR_HOST_REQUIRE(graph->opsets.length || !graph->operator_starts.count, "the graph has no opset");
    FR_TRY(fr_host_find_ports(graph, selection, &state->arena));
    if (graph->opsets.length) { // a model that states its IR version must import one
        fr_encode_int(&state->out, MODEL_IR_VERSION, fr_ir_version_for(graph->opset));
        fr_text_add_bytes(&state->out, graph->opsets.chars, graph->opsets.length);
    }
    size_t opened = fr_encode_open(&state->out, MODEL_GRAPH);
    for (size_t i = 0; i < selection->nodes.count; i++)
        FR_TRY(write_translation(state, fr_host_node_of(selection->nodes.items[i])));
    for (size_t i = 0; i < selection->weights.count; i++)
        FR_TRY(write_weight(state, fr_host_value_of(selection->weights.items[i])));
    for (size_t i = 0; i < selection->inputs.count; i++) {
        write_value(state, GRAPH_INPUT, selection->inputs.items[i]);
        write_value(state, GRAPH_VALUE_INFO, selection->inputs.items[i]);
    }
    for (size_t i = 0; i < selection->outputs.count; i++) write_value(state, GRAPH_OUTPUT, selection->outputs.items[i]);
    fr_encode_close(&state->out, opened);
    FR_NEED(!state->out.failed);
    return NULL;
}

// ---- The file without a name ----

// Takes the descriptor over, which is -1 if opening failed. An outline's file is left as one hole.
static fr_status fill(writer *state, int descriptor) {
    fr_status status = descriptor < 0 || ftruncate(descriptor, state->copied_bytes) ? fr_system_error() : NULL;
    if (state->file.descriptor >= 0) close(state->file.descriptor);
    state->file.descriptor = descriptor;
    for (size_t i = 0; !status && state->settings && i < state->copies.count; i++) {
        const ferrule_host_tensor *copy = &state->copies.items[i];
        status = fr_atomic_file_write(&state->file, copy->offset, copy->data, copy->bytes);
    }
    return fr_context(status, "cannot keep a copy of %" PRId64 " bytes of weights", state->copied_bytes);
}

// The system can drop the pages of a file on disk once they are packed. Memory serves where there is no room for one.
static fr_status write_copies(writer *state) {
    const char *folder = getenv("TMPDIR"), *path;
    bool tries_disk = state->settings && state->settings->cache_dir_is_named && *state->settings->cache_dir;
    fr_status failure =
        tries_disk ? fill(state, open(folder && *folder ? folder : "/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600))
                   : NULL;
    bool is_on_disk = tries_disk && !failure;
    ferrule_status_free(failure);
    if (!is_on_disk) FR_TRY(fill(state, memfd_create("ferrule-weights", MFD_CLOEXEC)));
    FR_NEED(path = fr_arena_format(&state->arena, "/proc/self/fd/%d", state->file.descriptor));
    FR_NEED(FR_PUSH(&state->arena, state->locations, COPIES_LOCATION) && FR_PUSH(&state->arena, state->paths, path));
    return NULL;
}

// ---- Models and sessions ----

static fr_status load(ferrule_host_graph *graph, fr_host_selection selection, const fr_settings *settings,
                      fr_model **model) {
    writer state = {graph, settings, .file.descriptor = -1};
    fr_status status = write_model(&state, &selection);
    if (!status && state.copies.count) status = write_copies(&state);
    if (!status) {
        status = fr_model_open_with_data(state.out.chars, state.out.length, state.locations.items, state.paths.items,
                                         state.paths.count, model);
    }
    if (state.file.descriptor >= 0) close(state.file.descriptor);
    fr_text_free(&state.out);
    fr_arena_free(&state.arena);
    return status;
}

fr_status fr_host_load_outline(ferrule_host_graph *graph, fr_host_selection selection, fr_model **model) {
    return load(graph, selection, NULL, model);
}

static fr_status select_all(ferrule_host_graph *graph, fr_host_selection *selection) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_host_node *node = fr_host_node_of(graph->nodes.items[i]);
        FR_HOST_REQUIRE(!node->kept_reason, "the host keeps node '%s': %s", node->node.name, node->kept_reason);
        FR_HOST_REQUIRE(node->operator_count, "node '%s' has no translation to ONNX", node->node.name);
    }
    FR_TRY(fr_graph_sort(graph->skeleton));
    *selection = (fr_host_selection){graph->skeleton->nodes};
    return NULL;
}

static fr_status select_group(const ferrule_host_graph *graph, size_t index, fr_host_selection *selection) {
    FR_HOST_REQUIRE(graph->groups.count, "the graph has no groups; partition it after its last change");
    FR_HOST_REQUIRE(index < graph->groups.count, "there is no group %zu", index);
    FR_HOST_REQUIRE(graph->groups.items[index].public.is_supported, "group %zu is left to the host", index);
    *selection = (fr_host_selection){graph->groups.items[index].nodes, .is_group = true};
    return NULL;
}

ferrule_status *ferrule_host_open(ferrule_host_graph *graph, size_t group, ferrule_runtime *runtime,
                                  const ferrule_options *options, ferrule_session **session) {
    FR_HOST_REQUIRE(graph && session, "a graph and a place for the session are needed");
    *session = NULL;
    fr_host_selection selection = {0};
    FR_TRY(group == FERRULE_HOST_ALL_NODES ? select_all(graph, &selection) : select_group(graph, group, &selection));
    fr_settings settings;
    fr_model *model = NULL;
    FR_TRY(fr_settings_resolve(options, NULL, &settings));
    fr_status status = settings.outputs.count
                           ? fr_error(FERRULE_INVALID_ARGUMENT, "option outputs: a host's graph has the host's outputs")
                           : load(graph, selection, &settings, &model);
    fr_settings_free(&settings);
    FR_TRY(status);
    FR_TRY(fr_session_create(runtime, model, options, NULL, NULL, session));
    // A later group may read this one's outputs at masked positions too. Nothing has been compiled yet.
    if (group != FERRULE_HOST_ALL_NODES && group + 1 < graph->groups.count)
        (*session)->settings.padding = FR_PADDING_COMPUTE;
    return NULL;
}
