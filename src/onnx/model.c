// Opening a model: its sources are parsed and linked, and its ports described.
#include "onnx/model.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "onnx/fields.h"
#include "onnx/proto.h"

#define FIRST_IR_WITH_OPSETS 3

void fr_model_free(fr_model *model) {
    if (!model) return;
    fr_graph_free(model->graph);
    for (size_t i = 0; i < model->sources.count; i++) fr_source_close(model->sources.items[i]);
    fr_arena_free(&model->arena);
    fr_free(model);
}

static fr_status add_port(fr_arena *arena, const fr_value_proto *value, fr_port_list *ports) {
    const fr_type *innermost = &value->type;
    while (innermost->kind != FERRULE_TENSOR) innermost = innermost->item;
    const char **dim_names = fr_arena_alloc(arena, FR_MAX_RANK, sizeof *dim_names);
    ferrule_port port = {.size = sizeof port,
                         .name = value->name,
                         .type = fr_arena_format(arena, "%s", fr_type_text(&value->type).chars),
                         .kind = value->type.kind,
                         .dtype = innermost->dtype,
                         .rank = value->shape.rank,
                         .dims = fr_arena_copy(arena, value->shape.dims, FR_MAX_RANK, sizeof(int64_t)),
                         .dim_names = dim_names};
    FR_NEED(port.type && port.dims && dim_names);
    for (int axis = 0; axis < port.rank; axis++) {
        const char *name = value->dim_names[axis];
        if (name && name[0]) FR_NEED(dim_names[axis] = fr_arena_string(arena, name, strlen(name)));
    }
    FR_NEED(FR_PUSH(arena, *ports, port));
    return NULL;
}

static fr_status add_ports(fr_model *model, const fr_graph_proto *graph) {
    const fr_edge_list *defaults = &model->default_edges; // in the order of the inputs
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const fr_value_proto *input = graph->inputs.items[i];
        size_t next = model->default_inputs.count;
        bool has_default = next < defaults->count && strcmp(defaults->items[next]->name, input->name) == 0;
        FR_TRY(add_port(&model->arena, input, has_default ? &model->default_inputs : &model->inputs));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        FR_TRY(add_port(&model->arena, graph->outputs.items[i], &model->outputs));
    }
    return NULL;
}

static fr_status check_whole(const fr_model *model, const fr_model_proto *proto) {
    if (!proto->graph)
        return fr_error(FERRULE_INVALID_MODEL, "it has no graph, so it is cut short or is not an ONNX model");
    if (!proto->opsets.count && model->ir_version >= FIRST_IR_WITH_OPSETS) {
        return fr_error(FERRULE_INVALID_MODEL,
                        "it imports no opset, so it may be cut short; download or export it again");
    }
    return NULL;
}

static void warn_if_newer(const fr_model *model) {
    const char *path = model->sources.items[0]->path;
    if (model->ir_version > FR_NEWEST_IR_VERSION) {
        fr_log(FERRULE_LOG_WARNING,
               "'%s' has IR version %" PRId64 ", but the newest known is %d; it is read as that one", path,
               model->ir_version, FR_NEWEST_IR_VERSION);
    }
    if (model->graph->opset > FR_NEWEST_OPSET) {
        fr_log(FERRULE_LOG_WARNING, "'%s' uses opset %d, but the newest known is %d; operators have that one's meaning",
               path, model->graph->opset, FR_NEWEST_OPSET);
    }
}

// If the file is of another well-known kind, replaces the parser's error with one that says so.
static fr_status explain(fr_status status, const fr_source *source) {
    if (!status) return NULL;
    const char *diagnosis = fr_source_diagnose(source);
    if (!diagnosis) return fr_context(status, "cannot load '%s'", source->path);
    ferrule_status_free(status);
    return fr_error(FERRULE_INVALID_MODEL, "'%s' is not an ONNX model: it is %s", source->path, diagnosis);
}

// Where a model's external data is looked for, unless an override says.
typedef enum data_place { DATA_IN_SOURCES, DATA_BESIDE_FILE, DATA_NOWHERE } data_place;

static fr_status parse_and_link(fr_model *model, data_place data, fr_overrides *overrides) {
    const fr_source *source = model->sources.items[0];
    bool may_open_files = (data == DATA_BESIDE_FILE || overrides->data_folder) && !overrides->has_data_files;
    fr_source_finder finder = {model, may_open_files, overrides->data_folder, data == DATA_NOWHERE};
    fr_parser parser = {.wire = {source}, .lasting = &model->arena, .finder = &finder, .overrides = overrides};
    fr_model_proto proto = fr_parse_model(&parser, model);
    fr_status status = fr_wire_finish(&parser.wire);
    if (!status) status = check_whole(model, &proto);
    if (!status) status = fr_overrides_check_used(overrides);
    if (!status) status = fr_link_model(&proto, model);
    if (!status) status = add_ports(model, proto.graph);
    if (!status) warn_if_newer(model);
    fr_source_finder_free(&finder);
    fr_arena_free(&parser.scratch);
    return explain(status, source);
}

static fr_status read_model(fr_model *model, data_place data, const ferrule_override *given, size_t count) {
    fr_overrides overrides = {model, given, count};
    fr_status status = fr_overrides_start(&overrides);
    if (!status) status = parse_and_link(model, data, &overrides);
    fr_overrides_free(&overrides);
    return status;
}

static fr_status drop_on_failure(fr_status status, fr_model **model) {
    if (status) {
        fr_model_free(*model);
        *model = NULL;
    }
    return status;
}

static fr_status add_bytes(fr_model *model, const void *bytes, size_t size) {
    return fr_source_add_copy(model, &(fr_source){"", "<bytes>", NULL, bytes, .size = (int64_t)size});
}

fr_status fr_model_open_overridden(const char *path, const void *bytes, size_t size, const ferrule_override *overrides,
                                   size_t count, fr_model **model) {
    FR_NEED(*model = fr_alloc(1, sizeof **model));
    FR_TRY(drop_on_failure(path ? fr_source_add_file(*model, "", path) : add_bytes(*model, bytes, size), model));
    return drop_on_failure(read_model(*model, path ? DATA_BESIDE_FILE : DATA_IN_SOURCES, overrides, count), model);
}

fr_status fr_model_open(const char *path, fr_model **model) {
    return fr_model_open_overridden(path, NULL, 0, NULL, 0, model);
}

fr_status fr_model_open_without_data(const char *path, fr_model **model) {
    FR_NEED(*model = fr_alloc(1, sizeof **model));
    FR_TRY(drop_on_failure(fr_source_add_file(*model, "", path), model));
    return drop_on_failure(read_model(*model, DATA_NOWHERE, NULL, 0), model);
}

fr_status fr_model_open_sources(const fr_source *sources, size_t count, fr_model **model) {
    *model = NULL;
    if (count == 0) return fr_error(FERRULE_INVALID_ARGUMENT, "there is no model to open");
    FR_NEED(*model = fr_alloc(1, sizeof **model));
    for (size_t i = 0; i < count; i++) FR_TRY(drop_on_failure(fr_source_add_copy(*model, &sources[i]), model));
    return drop_on_failure(read_model(*model, DATA_IN_SOURCES, NULL, 0), model);
}

fr_status fr_model_open_with_data(const void *bytes, size_t size, const char *const *locations,
                                  const char *const *paths, size_t count, fr_model **model) {
    FR_NEED(*model = fr_alloc(1, sizeof **model));
    fr_status status = add_bytes(*model, bytes, size);
    for (size_t i = 0; !status && i < count; i++) {
        status = fr_source_add_data(*model, locations[i], paths[i]);
    }
    return drop_on_failure(status ? status : read_model(*model, DATA_IN_SOURCES, NULL, 0), model);
}

fr_status fr_model_open_memory(const void *bytes, size_t size, fr_model **model) {
    return fr_model_open_with_data(bytes, size, NULL, NULL, 0, model);
}
