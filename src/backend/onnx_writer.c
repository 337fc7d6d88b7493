// Writing a graph as an ONNX model: the functions of ferrule/onnx.h.
#include <string.h>

#include "base/map.h"
#include "base/numbers.h"
#include "ferrule/onnx.h"
#include "graph/graph.h"
#include "onnx/encoder.h"
#include "onnx/fields.h"

#define MAX_MESSAGE_BYTES INT32_MAX // the most that protobuf's own readers take

typedef struct domain_use {
    const char *name;
    int opset;
} domain_use;

typedef struct writer {
    fr_text out;
    ferrule_onnx_options options;
    fr_arena arena;
    FR_LIST(ferrule_onnx_weight) weights; // on the heap
    size_t weights_file_bytes;
    FR_LIST(domain_use *) domains;
    fr_map domains_by_name, node_names;
    size_t name_count;
} writer;

// ---- Opsets ----

static fr_status check_opset(const writer *state, const fr_node *node) {
    int imported = ((const domain_use *)fr_map_get(&state->domains_by_name, fr_name_key(node->domain)))->opset;
    if (node->domain[0] || node->opset == imported ||
        ferrule_node_meaning_at(node, imported) != FERRULE_MEANING_CHANGED)
        return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "it is of opset %d, and cannot be written beside nodes of opset %d",
                    node->opset, imported);
}

static int capped(const writer *state, int opset) {
    return state->options.max_opset ? (int)fr_min(opset, state->options.max_opset) : opset;
}

static fr_status import_domain(writer *state, const char *name, int opset) {
    fr_arena *arena = &state->arena;
    domain_use *domain = fr_map_get(&state->domains_by_name, fr_name_key(name));
    if (!domain) {
        FR_NEED(domain = fr_arena_copy(arena, &(domain_use){name}, 1, sizeof *domain));
        FR_NEED(fr_map_put(&state->domains_by_name, fr_name_key(name), domain) &&
                FR_PUSH(arena, state->domains, domain));
    }
    if (opset > domain->opset) domain->opset = opset;
    return NULL;
}

static fr_status import_domains(writer *state, const fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        int lowered = capped(state, node->opset);
        bool can_lower = !node->domain[0] && ferrule_node_meaning_at(node, lowered) != FERRULE_MEANING_CHANGED;
        FR_TRY(import_domain(state, node->domain, can_lower ? lowered : node->opset));
        for (int i = 0; i < node->attribute_count; i++) {
            if (node->attributes[i].kind == FERRULE_ATTRIBUTE_GRAPH)
                FR_TRY(import_domains(state, node->attributes[i].graph));
        }
    }
    return NULL;
}

// ---- Tensors ----

static fr_status check_room(const fr_text *out, size_t bytes) {
    if (out->length + bytes <= MAX_MESSAGE_BYTES) return NULL;
    return fr_error(FERRULE_LIMIT_EXCEEDED, "the model would be past protobuf's limit of 2 GiB");
}

static fr_status write_elements(fr_text *out, const fr_weight *weight) {
    ferrule_value *value;
    FR_TRY(check_room(out, fr_tensor_bytes(&weight->tensor)));
    FR_TRY(ferrule_weight_load(weight, &value));
    fr_encode_elements(out, &value->tensor);
    ferrule_value_release(value);
    return NULL;
}

static fr_status write_external(writer *state, const fr_weight *source) {
    ferrule_onnx_weight weight = {source, (size_t)fr_round_up((int64_t)state->weights_file_bytes, FR_ALIGNMENT),
                                  fr_tensor_bytes(&source->tensor)};
    FR_NEED(FR_PUSH(NULL, state->weights, weight));
    state->weights_file_bytes = weight.offset + weight.bytes;
    fr_encode_external_data(&state->out, state->options.weights_file, weight.offset, weight.bytes);
    return NULL;
}

static fr_status write_tensor(writer *state, int number, const char *name, const fr_weight *weight,
                              bool may_be_external) {
    fr_text *out = &state->out;
    const fr_tensor *tensor = &weight->tensor;
    size_t opened = fr_encode_open(out, number);
    fr_encode_tensor_type(out, tensor->dtype, tensor->shape.rank, tensor->shape.dims);
    fr_encode_text(out, TENSOR_NAME, name);
    bool external = may_be_external && fr_shape_count(&tensor->shape) > FR_SMALL_ELEMENTS &&
                    tensor->dtype != FERRULE_STRING && fr_dtype_bits(tensor->dtype) >= 8;
    FR_TRY(external ? write_external(state, weight) : write_elements(out, weight));
    fr_encode_close(out, opened);
    return NULL;
}

// ---- Graphs ----

// The node whose body a graph is, and the names of that node's graph's edges. Zero for the top graph.
typedef struct owner {
    const fr_node *node;
    const char *const *names;
} owner;

static fr_status write_graph(writer *state, int number, const fr_graph *graph, owner outer);

static fr_status write_attribute(writer *state, const fr_attribute *attribute, owner outer) {
    fr_text *out = &state->out;
    size_t opened = fr_encode_open(out, NODE_ATTRIBUTE);
    int field = fr_encode_attribute_head(out, attribute->name, attribute->kind);
    for (size_t i = 0; i < attribute->count; i++) {
        switch (attribute->kind) {
        case FERRULE_ATTRIBUTE_FLOAT:
        case FERRULE_ATTRIBUTE_FLOATS: fr_encode_float(out, field, attribute->floats[i]); break;
        case FERRULE_ATTRIBUTE_INT:
        case FERRULE_ATTRIBUTE_INTS: fr_encode_int(out, field, attribute->ints[i]); break;
        case FERRULE_ATTRIBUTE_STRING:
        case FERRULE_ATTRIBUTE_STRINGS:
            fr_encode_bytes(out, field, attribute->strings[i].bytes, attribute->strings[i].length);
            break;
        case FERRULE_ATTRIBUTE_TENSOR: FR_TRY(write_tensor(state, field, "", attribute->tensor, false)); break;
        case FERRULE_ATTRIBUTE_GRAPH: FR_TRY(write_graph(state, field, attribute->graph, outer)); break;
        case FERRULE_ATTRIBUTE_TYPE: fr_encode_type(out, field, attribute->type, FR_UNKNOWN, NULL); break;
        }
    }
    fr_encode_close(out, opened);
    return NULL;
}

// Nodes may share a name in Ferrule, but not in ONNX Runtime.
static fr_status write_node_name(writer *state, const fr_node *node) {
    const char *name = node->name;
    while (fr_map_get(&state->node_names, fr_name_key(name)))
        FR_NEED(name = fr_arena_format(&state->arena, "%s#%zu", node->name, state->name_count++));
    FR_NEED(fr_map_put(&state->node_names, fr_name_key(name), (void *)name));
    fr_encode_text(&state->out, NODE_NAME, name);
    return NULL;
}

static fr_status write_node(writer *state, const fr_node *node, const char *const *names) {
    fr_text *out = &state->out;
    FR_TRY(check_opset(state, node));
    size_t opened = fr_encode_open(out, GRAPH_NODE);
    for (int i = 0; i < node->input_count - node->capture_count; i++) {
        fr_encode_text(out, NODE_INPUT, node->inputs[i] ? names[node->inputs[i]->id] : "");
    }
    for (int i = 0; i < node->output_count; i++) {
        fr_encode_text(out, NODE_OUTPUT, node->outputs[i] ? names[node->outputs[i]->id] : "");
    }
    FR_TRY(write_node_name(state, node));
    fr_encode_text(out, NODE_OP_TYPE, node->op_type);
    fr_encode_text(out, NODE_DOMAIN, node->domain);
    for (int i = 0; i < node->attribute_count; i++)
        FR_TRY(write_attribute(state, &node->attributes[i], (owner){node, names}));
    fr_encode_close(out, opened);
    return NULL;
}

static void write_identity(fr_text *out, const char *input, const char *output) {
    size_t opened = fr_encode_open(out, GRAPH_NODE);
    fr_encode_text(out, NODE_INPUT, input);
    fr_encode_text(out, NODE_OUTPUT, output);
    fr_encode_text(out, NODE_OP_TYPE, "Identity");
    fr_encode_close(out, opened);
}

static size_t declared_input_count(const fr_graph *graph, owner outer) {
    return graph->inputs.count - (size_t)(outer.node ? outer.node->capture_count : 0);
}

static const char *inner_name(writer *state) {
    return fr_arena_format(&state->arena, "v%zu", state->name_count++);
}

static const char *port_name(writer *state, char letter, size_t index, owner outer) {
    return outer.node ? inner_name(state) : fr_arena_format(&state->arena, "%c%zu", letter, index);
}

// A node's result takes the name of the first output that it is. Other outputs are written as copies.
static fr_status name_edges(writer *state, const fr_graph *graph, owner outer, const char **names,
                            const char **output_names) {
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const char **name = &names[graph->inputs.items[i]->id];
        if (i < declared_input_count(graph, outer)) {
            FR_NEED(*name = port_name(state, 'i', i, outer));
        } else {
            *name = outer.names[outer.node->inputs[(size_t)outer.node->input_count - (graph->inputs.count - i)]->id];
        }
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const fr_edge *output = graph->outputs.items[i];
        FR_NEED(output_names[i] = port_name(state, 'o', i, outer));
        if (output->producer && !names[output->id]) names[output->id] = output_names[i];
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        if (!names[id]) FR_NEED(names[id] = inner_name(state));
    }
    return NULL;
}

static bool declares_shape(const writer *state, size_t input, owner outer) {
    // Runtimes take the ranks of a loop's counter and condition from their declarations.
    return outer.node ? fr_node_is(outer.node, OP_Loop) && input < 2 : state->options.with_shapes;
}

static fr_status write_graph(writer *state, int number, const fr_graph *graph, owner outer) {
    fr_text *out = &state->out;
    const char **names = fr_arena_alloc(&state->arena, graph->edges.count + graph->outputs.count, sizeof *names);
    FR_NEED(names);
    const char **output_names = names + graph->edges.count;
    FR_TRY(name_edges(state, graph, outer, names, output_names));

    size_t opened = fr_encode_open(out, number);
    fr_encode_text(out, GRAPH_NAME, graph->name && graph->name[0] ? graph->name : "graph");
    for (size_t i = 0; i < declared_input_count(graph, outer); i++) {
        const fr_edge *input = graph->inputs.items[i];
        int rank = declares_shape(state, i, outer) ? input->shape.rank : FR_UNKNOWN;
        fr_encode_value(out, GRAPH_INPUT, names[input->id], &input->type, rank, input->shape.dims);
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        FR_TRY(fr_node_context(write_node(state, graph->nodes.items[i], names), graph->nodes.items[i]));
    }
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const fr_edge *output = graph->outputs.items[i];
        if (names[output->id] != output_names[i]) write_identity(out, names[output->id], output_names[i]);
        fr_encode_value(out, GRAPH_OUTPUT, output_names[i], &output->type, FR_UNKNOWN, NULL);
    }
    bool may_be_external = !outer.node && state->options.weights_file;
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_weight *weight = graph->edges.items[id]->weight;
        if (weight) FR_TRY(write_tensor(state, GRAPH_INITIALIZER, names[id], weight, may_be_external));
    }
    fr_encode_close(out, opened);
    return NULL;
}

static fr_status write_model(writer *state, const fr_graph *graph, ferrule_onnx *onnx) {
    fr_text *out = &state->out;
    FR_TRY(import_domain(state, "", 0));
    FR_TRY(import_domains(state, graph));
    domain_use *own = state->domains.items[0];
    if (!own->opset) own->opset = capped(state, graph->opset);

    fr_encode_int(out, MODEL_IR_VERSION, fr_ir_version_for(own->opset));
    fr_encode_text(out, MODEL_PRODUCER_NAME, "ferrule");
    for (size_t i = 0; i < state->domains.count; i++)
        fr_encode_opset(out, state->domains.items[i]->name, state->domains.items[i]->opset);
    FR_TRY(write_graph(state, MODEL_GRAPH, graph, (owner){0}));
    FR_TRY(check_room(out, 0));
    size_t model_bytes = out->length;
    char *model;
    FR_TRY(fr_text_finish(out, &model));
    *onnx = (ferrule_onnx){model, model_bytes, state->weights.items, state->weights.count, state->weights_file_bytes};
    return NULL;
}

// ---- Entry points ----

ferrule_status *ferrule_graph_to_onnx(const ferrule_graph *graph, const ferrule_onnx_options *options,
                                      ferrule_onnx **onnx) {
    writer state = {0};
    if (options) memcpy(&state.options, options, options->size < sizeof *options ? options->size : sizeof *options);
    FR_NEED(*onnx = fr_alloc(1, sizeof **onnx));
    fr_status status = write_model(&state, graph, *onnx);
    fr_text_free(&state.out);
    fr_map_free(&state.domains_by_name);
    fr_map_free(&state.node_names);
    fr_arena_free(&state.arena);
    if (status) {
        fr_free(state.weights.items);
        fr_free(*onnx);
        *onnx = NULL;
    }
    return status;
}

static fr_status add_lone_node(fr_graph *graph, const fr_node *like) {
    fr_node *node = fr_graph_add_node(graph, like);
    FR_NEED(node);
    node->name = like->op_type;
    for (int i = 0; i < like->input_count; i++) {
        const fr_edge *input = like->inputs[i];
        if (!input) continue;
        fr_edge *edge = node->inputs[i] = fr_graph_add_edge(graph, "input");
        FR_NEED(edge && FR_PUSH(&graph->arena, graph->inputs, edge));
        edge->type = fr_type_is_known(&input->type) ? input->type : (fr_type){FERRULE_TENSOR, FERRULE_FLOAT32};
        edge->shape = input->shape;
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

ferrule_status *ferrule_node_to_onnx(const ferrule_node *node, const ferrule_onnx_options *options,
                                     ferrule_onnx **onnx) {
    *onnx = NULL;
    // Every model imports ONNX's own domain, even if its one node is of another.
    int default_opset = options && options->max_opset ? options->max_opset : FR_BASE_OPSET;
    fr_graph *graph = fr_graph_create("node", node->domain[0] ? default_opset : node->opset);
    FR_NEED(graph);
    fr_status status = add_lone_node(graph, node);
    if (!status) status = ferrule_graph_to_onnx(graph, options, onnx);
    fr_graph_free(graph);
    return status;
}

void ferrule_onnx_free(ferrule_onnx *onnx) {
    if (!onnx) return;
    fr_free((void *)onnx->model);
    fr_free((void *)onnx->weights);
    fr_free(onnx);
}
