// Building a host's graph.
#include <limits.h>
#include <string.h>

#include "base/numbers.h"
#include "host/host.h"
#include "onnx/encoder.h"
#include "onnx/fields.h"

ferrule_status *ferrule_host_graph_create(ferrule_host_graph **graph) {
    FR_HOST_REQUIRE(graph, "a place for the graph is needed");
    FR_NEED(*graph = fr_alloc(1, sizeof **graph));
    if (((*graph)->skeleton = fr_graph_create("host", 0))) return NULL;
    fr_free(*graph);
    *graph = NULL;
    return fr_out_of_memory();
}

void ferrule_host_graph_free(ferrule_host_graph *graph) {
    if (!graph) return;
    fr_graph_free(graph->skeleton);
    fr_map_free(&graph->values);
    fr_text_free(&graph->opsets);
    fr_text_free(&graph->operators);
    fr_arena_free(&graph->group_arena);
    fr_arena_free(&graph->reason_arena);
    fr_free(graph);
}

// The groups and their ports would no longer be right for the graph.
static void discard_groups(ferrule_host_graph *graph) {
    graph->groups.count = 0;
}

ferrule_status *ferrule_host_add_opset(ferrule_host_graph *graph, const char *domain, int64_t version) {
    FR_HOST_REQUIRE(graph && domain && version > 0 && version <= INT_MAX, "an opset needs a domain and a version");
    discard_groups(graph);
    if (!*domain || !strcmp(domain, "ai.onnx")) graph->opset = (int)version;
    fr_encode_opset(&graph->opsets, domain, version);
    FR_NEED(!graph->opsets.failed);
    return NULL;
}

// ---- Values ----

// Sorting drops the nodes that no output needs, so every edge is made an output of the skeleton.
static fr_edge *add_edge(fr_graph *skeleton, const char *name) {
    fr_arena *arena = &skeleton->arena;
    fr_edge *edge = fr_arena_alloc(arena, 1, sizeof(fr_host_value));
    bool added = edge && (edge->name = fr_arena_format(arena, "%s", name)) && FR_PUSH(arena, skeleton->edges, edge) &&
                 FR_PUSH(arena, skeleton->outputs, edge);
    return added ? edge : NULL;
}

static fr_status check_type(const ferrule_host_tensor *tensor) {
    FR_HOST_REQUIRE(tensor->dtype == FERRULE_UNDEFINED || ferrule_dtype_size(tensor->dtype),
                    "%d is not an element type", (int)tensor->dtype);
    FR_HOST_REQUIRE(tensor->rank >= FR_UNKNOWN, "its rank is %d", tensor->rank);
    FR_HOST_REQUIRE(tensor->rank <= 0 || tensor->dims, "it has a rank but no sizes");
    for (int axis = 0; axis < tensor->rank; axis++)
        FR_HOST_REQUIRE(tensor->dims[axis] >= FR_UNKNOWN, "one of its sizes is %lld", (long long)tensor->dims[axis]);
    return NULL;
}

// Gives the size that its elements must have. One past the limit on ranks passes, and so only costs the nodes that
// read it.
static fr_status check_constant(const ferrule_host_tensor *tensor, size_t *bytes) {
    FR_TRY(check_type(tensor));
    FR_HOST_REQUIRE(tensor->dtype && tensor->dtype != FERRULE_STRING, "a constant needs a type of numbers");
    FR_HOST_REQUIRE(tensor->rank >= 0, "a constant needs a shape");
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        FR_HOST_REQUIRE(tensor->dims[axis] >= 0, "a constant needs all of its sizes");
        FR_HOST_REQUIRE(!__builtin_mul_overflow(count, tensor->dims[axis], &count) && count <= FR_MAX_ELEMENTS,
                        "it has too many elements");
    }
    *bytes = (size_t)fr_ceil_div(count * ferrule_dtype_bits(tensor->dtype), CHAR_BIT);
    FR_HOST_REQUIRE(!(tensor->data || tensor->path) || tensor->bytes == *bytes,
                    "it has %zu bytes, but its type and shape need %zu", tensor->bytes, *bytes);
    FR_HOST_REQUIRE(!tensor->path || tensor->offset >= 0, "its offset is negative");
    return NULL;
}

static fr_status declare(ferrule_host_graph *graph, const char *name, ferrule_host_tensor tensor, bool is_weight) {
    size_t bytes = 0;
    FR_TRY(is_weight ? check_constant(&tensor, &bytes) : check_type(&tensor));
    fr_host_value *value = fr_map_get(&graph->values, fr_name_key(name));
    FR_HOST_REQUIRE(!value || value->tensor.dtype == tensor.dtype, "it has been declared with another element type");
    if (value && !is_weight) return NULL;
    FR_HOST_REQUIRE(!value || !value->edge.producer, "node '%s' writes it", value->edge.producer->name);
    fr_arena *arena = &graph->skeleton->arena;
    tensor.bytes = bytes;
    if (tensor.rank > 0) FR_NEED(tensor.dims = fr_arena_copy(arena, tensor.dims, (size_t)tensor.rank, sizeof(int64_t)));
    if (is_weight && tensor.path) FR_NEED(tensor.path = fr_arena_format(arena, "%s", tensor.path));
    if (value && !value->is_weight) discard_groups(graph);
    if (!value) FR_NEED(value = fr_host_value_of(add_edge(graph->skeleton, name)));
    value->tensor = tensor;
    value->is_weight = is_weight;
    FR_NEED(fr_map_put(&graph->values, fr_name_key(name), value));
    return NULL;
}

ferrule_status *ferrule_host_add_value(ferrule_host_graph *graph, const char *name, const ferrule_host_tensor *type) {
    FR_HOST_REQUIRE(graph && name && *name && type, "a value needs a graph, a name and a type");
    return fr_context(declare(graph, name, *type, false), "value '%s'", name);
}

ferrule_status *ferrule_host_add_weight(ferrule_host_graph *graph, const char *name,
                                        const ferrule_host_tensor *weight) {
    FR_HOST_REQUIRE(graph && name && *name && weight, "a weight needs a graph, a name and a tensor");
    return fr_context(declare(graph, name, *weight, true), "weight '%s'", name);
}

static fr_status find_value(const ferrule_host_graph *graph, const char *name, fr_host_value **value) {
    FR_HOST_REQUIRE(graph && name, "a graph and a value's name are needed");
    FR_HOST_REQUIRE(*value = fr_map_get(&graph->values, fr_name_key(name)), "'%s' has not been declared", name);
    return NULL;
}

ferrule_status *ferrule_host_add_output(ferrule_host_graph *graph, const char *name) {
    fr_host_value *value;
    FR_TRY(find_value(graph, name, &value));
    if (!value->is_output) discard_groups(graph);
    value->is_output = true;
    return NULL;
}

// ---- Nodes ----

static fr_status connect(const ferrule_host_graph *graph, fr_node *node, const char *name, bool writes) {
    fr_host_value *value;
    if (name && !*name) return NULL;
    FR_TRY(find_value(graph, name, &value));
    if (writes) {
        FR_HOST_REQUIRE(!value->is_weight, "it writes the weight '%s'", name);
        FR_HOST_REQUIRE(!value->edge.producer, "node '%s' writes '%s' too", value->edge.producer->name, name);
        value->edge.producer = node;
    }
    *(writes ? &node->outputs[node->output_count++] : &node->inputs[node->input_count++]) = &value->edge;
    return NULL;
}

// The node's first output is a control edge that nothing reads, so that even a node that writes nothing has one.
static fr_status add_node(ferrule_host_graph *graph, fr_node *node, const char *const *inputs, size_t input_count,
                          const char *const *outputs, size_t output_count) {
    fr_arena *arena = &graph->skeleton->arena;
    FR_NEED(node->inputs = fr_arena_alloc(arena, input_count + output_count + 1, sizeof(fr_edge *)));
    node->outputs = node->inputs + input_count;
    FR_NEED(node->outputs[0] = add_edge(graph->skeleton, node->name));
    node->outputs[node->output_count++]->producer = node;
    for (size_t i = 0; i < input_count; i++) FR_TRY(connect(graph, node, inputs[i], false));
    for (size_t i = 0; i < output_count; i++) FR_TRY(connect(graph, node, outputs[i], true));
    FR_NEED(FR_PUSH(arena, graph->nodes, node));
    if (FR_PUSH(arena, graph->skeleton->nodes, node)) return NULL;
    graph->nodes.count--;
    return fr_out_of_memory();
}

ferrule_status *ferrule_host_add_node(ferrule_host_graph *graph, const char *name, bool is_repeatable,
                                      const char *const *inputs, size_t input_count, const char *const *outputs,
                                      size_t output_count) {
    FR_HOST_REQUIRE(graph && name && (inputs || !input_count) && (outputs || !output_count),
                    "a node needs a name, and the names of its values");
    fr_host_node *added = fr_arena_alloc(&graph->skeleton->arena, 1, sizeof *added);
    FR_NEED(added && (name = fr_arena_format(&graph->skeleton->arena, "%s", name)));
    *added = (fr_host_node){{.name = name, .domain = "", .op_type = "of the host"},
                            graph->nodes.count,
                            graph->operator_starts.count,
                            .is_repeatable = is_repeatable};
    fr_status status = add_node(graph, &added->node, inputs, input_count, outputs, output_count);
    for (int i = 0; status && i < added->node.output_count; i++) added->node.outputs[i]->producer = NULL;
    if (!status) discard_groups(graph);
    return fr_context(status, "node '%s'", name);
}

static fr_status last_node(const ferrule_host_graph *graph, fr_host_node **node) {
    FR_HOST_REQUIRE(graph && graph->nodes.count, "no node has been added");
    *node = fr_host_node_of(graph->nodes.items[graph->nodes.count - 1]);
    return NULL;
}

ferrule_status *ferrule_host_keep_node(ferrule_host_graph *graph, const char *reason) {
    fr_host_node *node;
    FR_TRY(last_node(graph, &node));
    FR_HOST_REQUIRE(reason && *reason, "a node that the host keeps needs a reason");
    discard_groups(graph);
    FR_NEED(node->kept_reason = fr_arena_format(&graph->skeleton->arena, "%s", reason));
    return NULL;
}

// ---- Translations ----

ferrule_status *ferrule_host_add_onnx(ferrule_host_graph *graph, const void *bytes, size_t size) {
    fr_host_node *node;
    FR_TRY(last_node(graph, &node));
    FR_HOST_REQUIRE(bytes, "the bytes of an ONNX node are needed");
    discard_groups(graph);
    FR_NEED(FR_PUSH(&graph->skeleton->arena, graph->operator_starts, graph->operators.length));
    node->operator_count++;
    fr_text_add_bytes(&graph->operators, bytes, size);
    FR_NEED(!graph->operators.failed);
    return NULL;
}

ferrule_status *ferrule_host_add_operator(ferrule_host_graph *graph, const char *domain, const char *op,
                                          const char *const *inputs, size_t input_count, const char *const *outputs,
                                          size_t output_count) {
    bool is_named = domain && op && (inputs || !input_count) && (outputs || !output_count);
    for (size_t i = 0; i < input_count + output_count; i++)
        is_named = is_named && (i < input_count ? inputs[i] : outputs[i - input_count]);
    FR_HOST_REQUIRE(is_named, "an operator needs a domain, a name, and the names of its values");
    FR_TRY(ferrule_host_add_onnx(graph, "", 0));
    fr_text *out = &graph->operators;
    fr_encode_text(out, NODE_NAME, graph->nodes.items[graph->nodes.count - 1]->name);
    fr_encode_text(out, NODE_DOMAIN, domain);
    fr_encode_text(out, NODE_OP_TYPE, op);
    for (size_t i = 0; i < input_count; i++) fr_encode_text(out, NODE_INPUT, inputs[i]);
    for (size_t i = 0; i < output_count; i++) fr_encode_text(out, NODE_OUTPUT, outputs[i]);
    FR_NEED(!out->failed);
    return NULL;
}

static void encode_values(fr_text *out, int field, const char *data, size_t bytes) {
    if (field == ATTRIBUTE_STRING) {
        fr_encode_bytes(out, field, data, bytes);
    } else if (field == ATTRIBUTE_STRINGS) {
        for (size_t at = 0, length; at < bytes; at += length + 1)
            fr_encode_bytes(out, field, data + at, length = strnlen(data + at, bytes - at));
    } else if (field == ATTRIBUTE_INT || field == ATTRIBUTE_INTS) {
        for (size_t i = 0; i < bytes / sizeof(int64_t); i++) fr_encode_int(out, field, ((const int64_t *)data)[i]);
    } else if (field == ATTRIBUTE_TENSOR) {
        const ferrule_host_tensor *tensor = (const void *)data;
        size_t opened = fr_encode_open(out, field);
        fr_encode_tensor_type(out, tensor->dtype, tensor->rank, tensor->dims);
        if (tensor->bytes) fr_encode_bytes(out, TENSOR_RAW_DATA, tensor->data, tensor->bytes);
        fr_encode_close(out, opened);
    } else {
        for (size_t i = 0; i < bytes / sizeof(float); i++) fr_encode_float(out, field, ((const float *)data)[i]);
    }
}

static const struct attribute_form {
    size_t element_bytes;
    bool is_list;
} attribute_forms[] = {
    [FERRULE_ATTRIBUTE_FLOAT] = {sizeof(float)},
    [FERRULE_ATTRIBUTE_INT] = {sizeof(int64_t)},
    [FERRULE_ATTRIBUTE_TENSOR] = {sizeof(ferrule_host_tensor)},
    [FERRULE_ATTRIBUTE_STRING] = {sizeof(char), .is_list = true},
    [FERRULE_ATTRIBUTE_FLOATS] = {sizeof(float), .is_list = true},
    [FERRULE_ATTRIBUTE_INTS] = {sizeof(int64_t), .is_list = true},
    [FERRULE_ATTRIBUTE_STRINGS] = {sizeof(char), .is_list = true},
};

static fr_status check_attribute(ferrule_attribute_kind kind, const void *data, size_t bytes) {
    FR_HOST_REQUIRE((size_t)kind < FR_COUNT_OF(attribute_forms) && attribute_forms[kind].element_bytes,
                    "its kind is not one of numbers, strings or a tensor; use ferrule_host_add_onnx");
    const struct attribute_form *form = &attribute_forms[kind];
    FR_HOST_REQUIRE(form->is_list ? bytes % form->element_bytes == 0 : bytes == form->element_bytes,
                    "a value of its kind cannot have %zu bytes", bytes);
    FR_HOST_REQUIRE(data || !bytes, "it has no value");
    if (kind != FERRULE_ATTRIBUTE_TENSOR) return NULL;
    const ferrule_host_tensor *tensor = data;
    FR_TRY(check_constant(tensor, &bytes));
    FR_HOST_REQUIRE(tensor->data || (!bytes && !tensor->bytes), "its tensor has no elements");
    return NULL;
}

ferrule_status *ferrule_host_add_attribute(ferrule_host_graph *graph, const char *name, ferrule_attribute_kind kind,
                                           const void *data, size_t bytes) {
    fr_host_node *node;
    FR_TRY(last_node(graph, &node));
    FR_HOST_REQUIRE(node->operator_count && name, "an attribute needs an operator and a name");
    FR_TRY(fr_context(check_attribute(kind, data, bytes), "attribute '%s'", name));
    discard_groups(graph);
    fr_text *out = &graph->operators;
    size_t opened = fr_encode_open(out, NODE_ATTRIBUTE);
    encode_values(out, fr_encode_attribute_head(out, name, kind), data ? data : "", bytes);
    fr_encode_close(out, opened);
    FR_NEED(!out->failed);
    return NULL;
}
