#include "model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "message.h"
#include "weights.h"

// A weight of up to this size is part of the model. That covers all whose values Ferrule looks at as it loads.
#define INLINE_BYTES (16 << 10)
#define IR_VERSION 10

// The numbers of onnx.proto's fields.
enum { MODEL_IR_VERSION = 1, MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_WEIGHT = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12, GRAPH_HINT = 13 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, NODE_OP = 4, NODE_ATTRIBUTE = 5, NODE_DOMAIN = 7 };
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_KIND = 20 };
enum { TENSOR_DIM = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9, TENSOR_PLACE = 13, TENSOR_IS_EXTERNAL = 14 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_SIZE = 1 };

// For each of the host's types of attribute, ONNX's number for it and the field that holds its values.
static const struct {
    int kind, field;
} attribute_forms[] = {
    [ORT_OP_ATTR_FLOAT] = {1, 2},   [ORT_OP_ATTR_INT] = {2, 3},    [ORT_OP_ATTR_STRING] = {3, 4},
    [ORT_OP_ATTR_TENSOR] = {4, 5},  [ORT_OP_ATTR_FLOATS] = {6, 7}, [ORT_OP_ATTR_INTS] = {7, 8},
    [ORT_OP_ATTR_STRINGS] = {8, 9},
};

typedef struct writer {
    ep_graph *graph;
    size_t first, end;
    bool is_probe;
    ep_pool pool;
    ep_message out;
    ep_weights weights;
} writer;

static bool is_chosen(const writer *state, const ep_node *node) {
    if (!node || node->is_left) return false;
    size_t index = (size_t)(node - state->graph->nodes);
    return index >= state->first && index < state->end;
}

// ---- Tensors ----

static void put_type_and_dims(ep_message *out, const ep_tensor *tensor) {
    ep_put_int(out, TENSOR_TYPE, tensor->dtype);
    for (size_t axis = 0; axis < tensor->shape.rank; axis++) ep_put_int(out, TENSOR_DIM, tensor->shape.dims[axis]);
}

static void put_place(ep_message *out, const char *key, const char *value) {
    size_t start = out->size;
    ep_put_text(out, ENTRY_KEY, key);
    ep_put_text(out, ENTRY_VALUE, value);
    ep_enclose(out, TENSOR_PLACE, start);
}

static OrtStatus *put_weight(writer *state, const ep_value *value) {
    ep_message *out = &state->out;
    const OrtValue *host;
    ep_tensor tensor;
    EP_TRY(ep_ort->ValueInfo_GetInitializerValue(value->info, &host));
    if (!host) return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime does not give the weight '%s'", value->name);
    EP_TRY(ep_tensor_read(host, &tensor));
    if (tensor.dtype != value->dtype) {
        return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime gives two types for the weight '%s'", value->name);
    }
    size_t start = out->size;
    ep_put_text(out, TENSOR_NAME, value->name);
    put_type_and_dims(out, &tensor);
    if (tensor.bytes <= INLINE_BYTES) {
        ep_put_bytes(out, TENSOR_DATA, tensor.data, tensor.bytes);
    } else {
        const char *location;
        int64_t offset;
        char digits[24];
        EP_TRY(ep_weights_add(&state->weights, value, &tensor, &location, &offset));
        snprintf(digits, sizeof digits, "%" PRId64, offset);
        ep_put_int(out, TENSOR_IS_EXTERNAL, true);
        put_place(out, "location", location);
        put_place(out, "offset", digits);
    }
    ep_enclose(out, GRAPH_WEIGHT, start);
    return NULL;
}

// ---- Nodes ----

static OrtStatus *put_tensor_attribute(ep_message *out, const OrtOpAttr *attribute, int field) {
    OrtValue *host;
    ep_tensor tensor;
    EP_TRY(ep_ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &host));
    OrtStatus *status = ep_tensor_read(host, &tensor);
    if (!status) {
        size_t start = out->size;
        put_type_and_dims(out, &tensor);
        ep_put_bytes(out, TENSOR_DATA, tensor.data, tensor.bytes);
        ep_enclose(out, field, start);
    }
    ep_ort->ReleaseValue(host);
    return status;
}

static OrtStatus *put_plain_attribute(writer *state, const OrtOpAttr *attribute, OrtOpAttrType type, int field) {
    ep_message *out = &state->out;
    size_t size = 0;
    ep_ort->ReleaseStatus(ep_ort->ReadOpAttr(attribute, type, NULL, 0, &size)); // it fails, but gives the size
    bool is_number = type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_FLOAT;
    if (is_number && !size) return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime does not give an attribute's number");
    void *data = ep_alloc(&state->pool, size + 1, 1);
    EP_NEED(data);
    if (size) EP_TRY(ep_ort->ReadOpAttr(attribute, type, data, size, &size));
    const char *text = data;
    if (type == ORT_OP_ATTR_STRING) {
        ep_put_bytes(out, field, text, size);
    } else if (type == ORT_OP_ATTR_STRINGS) {
        for (size_t at = 0; at < size; at += strlen(text + at) + 1) ep_put_text(out, field, text + at);
    } else if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS) {
        for (size_t i = 0; i < size / sizeof(int64_t); i++) ep_put_int(out, field, ((const int64_t *)data)[i]);
    } else {
        for (size_t i = 0; i < size / sizeof(float); i++) ep_put_float(out, field, ((const float *)data)[i]);
    }
    return NULL;
}

static OrtStatus *put_attribute(writer *state, const OrtOpAttr *attribute) {
    const char *name;
    OrtOpAttrType type;
    EP_TRY(ep_ort->OpAttr_GetName(attribute, &name));
    EP_TRY(ep_ort->OpAttr_GetType(attribute, &type));
    if ((size_t)type >= sizeof attribute_forms / sizeof *attribute_forms || !attribute_forms[type].kind) {
        return ep_error(ORT_NOT_IMPLEMENTED, "ONNX Runtime does not give the value of the attribute '%s'", name);
    }
    size_t start = state->out.size;
    int field = attribute_forms[type].field;
    ep_put_text(&state->out, ATTRIBUTE_NAME, name);
    ep_put_int(&state->out, ATTRIBUTE_KIND, attribute_forms[type].kind);
    EP_TRY(type == ORT_OP_ATTR_TENSOR ? put_tensor_attribute(&state->out, attribute, field)
                                      : put_plain_attribute(state, attribute, type, field));
    ep_enclose(&state->out, NODE_ATTRIBUTE, start);
    return NULL;
}

static void put_names(ep_message *out, int field, const ep_values *values) {
    for (size_t i = 0; i < values->count; i++) ep_put_text(out, field, values->items[i] ? values->items[i]->name : "");
}

static OrtStatus *put_node(writer *state, size_t index) {
    const ep_node *node = &state->graph->nodes[index];
    ep_message *out = &state->out;
    size_t start = out->size, count;
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", index);
    ep_put_text(out, NODE_NAME, state->is_probe ? digits : node->name);
    ep_put_text(out, NODE_OP, node->op);
    ep_put_text(out, NODE_DOMAIN, node->domain);
    put_names(out, NODE_INPUT, &node->inputs);
    put_names(out, NODE_OUTPUT, &node->outputs);
    EP_TRY(ep_ort->Node_GetNumAttributes(node->host, &count));
    const OrtOpAttr **attributes = ep_alloc(&state->pool, count, sizeof *attributes);
    EP_NEED(attributes);
    if (count) EP_TRY(ep_ort->Node_GetAttributes(node->host, attributes, count));
    for (size_t i = 0; i < count; i++) EP_TRY(put_attribute(state, attributes[i]));
    ep_enclose(out, GRAPH_NODE, start);
    return NULL;
}

// ---- Values ----

static void put_shape(ep_message *out, const ep_shape *shape) {
    size_t start = out->size;
    for (size_t axis = 0; axis < shape->rank; axis++) {
        size_t dim_start = out->size;
        if (shape->dims[axis] >= 0) ep_put_int(out, DIM_SIZE, shape->dims[axis]);
        ep_enclose(out, SHAPE_DIM, dim_start);
    }
    ep_enclose(out, TYPE_SHAPE, start);
}

// The host's shapes may be stale, and Ferrule holds a run to those of its inputs. So they are given only as hints.
static void put_value(ep_message *out, int field, const ep_value *value) {
    size_t start = out->size;
    ep_put_text(out, VALUE_NAME, value->name);
    size_t type_start = out->size;
    ep_put_int(out, TYPE_ELEMENT, value->dtype);
    if (field == GRAPH_HINT) put_shape(out, &value->shape);
    ep_enclose(out, TYPE_TENSOR, type_start);
    ep_enclose(out, VALUE_TYPE, type_start);
    ep_enclose(out, field, start);
}

static void mark_reads(const writer *state) {
    const ep_graph *graph = state->graph;
    for (ep_value *value = graph->values; value; value = value->next) {
        value->read_inside = false;
        value->read_outside = value->is_output;
    }
    for (const ep_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        for (size_t i = 0; i < node->inputs.count; i++) {
            ep_value *input = node->inputs.items[i];
            if (input) *(is_chosen(state, node) ? &input->read_inside : &input->read_outside) = true;
        }
    }
}

static OrtStatus *put_values(writer *state) {
    mark_reads(state);
    for (const ep_value *value = state->graph->values; value; value = value->next) {
        if (is_chosen(state, value->producer)) {
            if (value->read_outside) put_value(&state->out, GRAPH_OUTPUT, value);
        } else if (value->read_inside && value->is_constant) {
            EP_TRY(put_weight(state, value));
        } else if (value->read_inside) {
            put_value(&state->out, GRAPH_INPUT, value);
            if (value->shape.rank) put_value(&state->out, GRAPH_HINT, value);
        }
    }
    return NULL;
}

// ---- Models ----

static OrtStatus *put_model(writer *state) {
    const ep_graph *graph = state->graph;
    ep_message *out = &state->out;
    ep_put_int(out, MODEL_IR_VERSION, IR_VERSION);
    for (size_t i = 0; i < graph->domain_count; i++) {
        size_t start = out->size;
        ep_put_text(out, OPSET_DOMAIN, graph->domains[i]);
        ep_put_int(out, OPSET_VERSION, graph->opsets[i]);
        ep_enclose(out, MODEL_OPSET, start);
    }
    size_t start = out->size;
    for (size_t index = state->first; index < state->end; index++) {
        if (!graph->nodes[index].is_left) EP_TRY(put_node(state, index));
    }
    EP_TRY(put_values(state));
    ep_enclose(out, MODEL_GRAPH, start);
    EP_NEED(!out->failed);
    return NULL;
}

static OrtStatus *open_session(writer *state, const ep_settings *settings, ferrule_session **session) {
    ep_weights *weights = &state->weights;
    *session = NULL;
    OrtStatus *status =
        ep_weights_begin(weights, &state->pool, state->graph, settings->may_use_host_files && !state->is_probe);
    if (!status) status = put_model(state);
    if (!status) status = ep_weights_write(weights, state->is_probe, settings->may_use_disk);
    if (!status) {
        status = ep_status(ferrule_session_open_with_data(
            NULL, state->out.bytes, state->out.size, weights->locations, weights->paths, weights->file_count,
            state->is_probe ? settings->probe_options : settings->options, session));
    }
    ep_weights_end(weights);
    free(state->out.bytes);
    ep_pool_free(&state->pool);
    return status;
}

OrtStatus *ep_open_graph(ep_graph *graph, const ep_settings *settings, ferrule_session **session) {
    return open_session(&(writer){graph, 0, graph->node_count}, settings, session);
}

OrtStatus *ep_open_probe(ep_graph *graph, size_t first, size_t end, const ep_settings *settings,
                         ferrule_session **session) {
    return open_session(&(writer){graph, first, end, .is_probe = true}, settings, session);
}
