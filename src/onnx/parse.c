// Parsing a model's graphs, nodes, attributes and functions.
#include <limits.h>
#include <string.h>

#include "base/numbers.h"
#include "onnx/fields.h"
#include "onnx/proto.h"

// Appends to a list in the parser's scratch memory.
#define APPEND(parser, list, item) fr_wire_need(&(parser)->wire, FR_PUSH(&(parser)->scratch, list, item))

static const fr_graph_proto *parse_graph(fr_parser *parser, fr_span message);

static const char *lasting_text(fr_parser *parser, const fr_field *field) {
    return fr_wire_string(&parser->wire, field, parser->lasting).bytes;
}

static const char *scratch_text(fr_parser *parser, const fr_field *field) {
    return fr_wire_string(&parser->wire, field, &parser->scratch).bytes;
}

static const char *parse_domain(fr_parser *parser, const fr_field *field) {
    const char *domain = lasting_text(parser, field);
    return strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static void *keep(fr_parser *parser, fr_arena *arena, const void *items, size_t count, size_t size) {
    void *copy = fr_arena_copy(arena, items, count, size);
    fr_wire_need(&parser->wire, copy);
    return copy;
}

fr_setting fr_parse_entry(fr_parser *parser, fr_span message, fr_arena *arena) {
    fr_setting entry = {"", ""};
    for (fr_field field; fr_wire_next(&parser->wire, &message, &field);) {
        if (field.number == ENTRY_KEY) entry.name = fr_wire_string(&parser->wire, &field, arena).bytes;
        if (field.number == ENTRY_VALUE) entry.value = fr_wire_string(&parser->wire, &field, arena).bytes;
    }
    return entry;
}

static fr_opset_import parse_opset(fr_parser *parser, fr_span message) {
    fr_opset_import import = {""};
    for (fr_field field; fr_wire_next(&parser->wire, &message, &field);) {
        if (field.number == OPSET_DOMAIN) import.domain = parse_domain(parser, &field);
        if (field.number == OPSET_VERSION)
            import.version = (int)fr_clamp(fr_wire_int(&parser->wire, &field), 0, INT_MAX);
    }
    return import;
}

// ---- Attributes ----

// A tree ensemble's lists have millions of items. They grow on the heap, since an arena would keep every outgrown copy.
#define COLLECT(parser, list, item) ((void)(FR_PUSH(NULL, list, item) || fr_wire_need(&(parser)->wire, false)))

typedef struct attribute_fields {
    int64_t declared_kind, seen_kind; // the oldest files declare none
    FR_LIST(float) floats;
    FR_LIST(int64_t) ints;
    FR_LIST(fr_string) strings;
    fr_weight *tensor;
    fr_value_proto typed;
} attribute_fields;

static void add_float(fr_parser *parser, uint64_t bits, attribute_fields *fields) {
    float value;
    memcpy(&value, &bits, sizeof value);
    COLLECT(parser, fields->floats, value);
}

// A field is one number, or a packed run of them.
static void parse_floats(fr_parser *parser, const fr_field *field, attribute_fields *fields) {
    if (field->type == FR_WIRE_FIXED32) {
        add_float(parser, field->value, fields);
        return;
    }
    fr_span numbers = fr_wire_bytes(&parser->wire, field);
    for (uint64_t bits; fr_wire_next_number(&parser->wire, &numbers, FR_WIRE_FIXED32, &bits);)
        add_float(parser, bits, fields);
}

static void parse_ints(fr_parser *parser, const fr_field *field, attribute_fields *fields) {
    if (field->type == FR_WIRE_VARINT) {
        COLLECT(parser, fields->ints, (int64_t)field->value);
        return;
    }
    fr_span numbers = fr_wire_bytes(&parser->wire, field);
    for (uint64_t value; fr_wire_next_number(&parser->wire, &numbers, FR_WIRE_VARINT, &value);)
        COLLECT(parser, fields->ints, (int64_t)value);
}

// Returns the kind of value that the field holds, or 0 if it holds none.
static int parse_attribute_value(fr_parser *parser, const fr_field *field, attribute_fields *fields,
                                 fr_attribute_proto *proto) {
    fr_wire *wire = &parser->wire;
    switch (field->number) {
    case ATTRIBUTE_FLOAT: parse_floats(parser, field, fields); return KIND_FLOAT;
    case ATTRIBUTE_FLOATS: parse_floats(parser, field, fields); return KIND_FLOATS;
    case ATTRIBUTE_INT: parse_ints(parser, field, fields); return KIND_INT;
    case ATTRIBUTE_INTS: parse_ints(parser, field, fields); return KIND_INTS;
    case ATTRIBUTE_STRING:
    case ATTRIBUTE_STRINGS:
        COLLECT(parser, fields->strings, fr_wire_string(wire, field, parser->lasting));
        return field->number == ATTRIBUTE_STRING ? KIND_STRING : KIND_STRINGS;
    case ATTRIBUTE_TENSOR:
        fields->tensor = fr_parse_tensor(parser, fr_wire_bytes(wire, field)).weight;
        return KIND_TENSOR;
    case ATTRIBUTE_SPARSE_TENSOR:
        fields->tensor = fr_parse_sparse_tensor(parser, fr_wire_bytes(wire, field)).weight;
        return KIND_SPARSE_TENSOR;
    case ATTRIBUTE_GRAPH: proto->body = parse_graph(parser, fr_wire_bytes(wire, field)); return KIND_GRAPH;
    case ATTRIBUTE_TYPE: fr_parse_type(parser, fr_wire_bytes(wire, field), &fields->typed); return KIND_TYPE;
    default: return 0;
    }
}

// A list keeps all its items. A single value is the last one given, or `absent`.
static const void *keep_items(fr_parser *parser, fr_attribute *attribute, const void *items, size_t count, size_t size,
                              const void *absent) {
    if (attribute->kind >= FERRULE_ATTRIBUTE_FLOATS) {
        attribute->count = count;
        return keep(parser, parser->lasting, items, count, size);
    }
    return keep(parser, parser->lasting, count ? (const char *)items + (count - 1) * size : absent, 1, size);
}

static fr_status finish_attribute(fr_parser *parser, const attribute_fields *fields, fr_attribute_proto *proto) {
    fr_attribute *value = &proto->value;
    int64_t kind = fields->declared_kind ? fields->declared_kind : fields->seen_kind;
    switch (kind) {
    case KIND_FLOAT:
    case KIND_FLOATS:
        value->kind = kind == KIND_FLOAT ? FERRULE_ATTRIBUTE_FLOAT : FERRULE_ATTRIBUTE_FLOATS;
        value->floats =
            keep_items(parser, value, fields->floats.items, fields->floats.count, sizeof(float), &(float){0});
        return NULL;
    case KIND_INT:
    case KIND_INTS:
        value->kind = kind == KIND_INT ? FERRULE_ATTRIBUTE_INT : FERRULE_ATTRIBUTE_INTS;
        value->ints = keep_items(parser, value, fields->ints.items, fields->ints.count, sizeof(int64_t), &(int64_t){0});
        return NULL;
    case KIND_STRING:
    case KIND_STRINGS:
        value->kind = kind == KIND_STRING ? FERRULE_ATTRIBUTE_STRING : FERRULE_ATTRIBUTE_STRINGS;
        value->strings = keep_items(parser, value, fields->strings.items, fields->strings.count, sizeof(fr_string),
                                    &(fr_string){""});
        return NULL;
    case KIND_TYPE:
        value->kind = FERRULE_ATTRIBUTE_TYPE;
        value->type = keep(parser, parser->lasting, &fields->typed.type, 1, sizeof(fr_type));
        return NULL;
    case KIND_TENSOR:
    case KIND_SPARSE_TENSOR:
        value->kind = FERRULE_ATTRIBUTE_TENSOR;
        value->tensor = fields->tensor;
        if (fields->tensor) return NULL;
        break;
    case KIND_GRAPH:
        value->kind = FERRULE_ATTRIBUTE_GRAPH;
        if (proto->body) return NULL;
        break;
    case 0: break;
    default:
        return fr_error(FERRULE_UNSUPPORTED, "attribute '%s' is of a kind that no operator here takes", value->name);
    }
    return fr_error(FERRULE_INVALID_MODEL, "attribute '%s' has no value", value->name);
}

static fr_attribute_proto parse_attribute(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_attribute_proto proto = {.value = {.name = "", .count = 1}};
    attribute_fields fields = {0};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number == ATTRIBUTE_NAME) proto.value.name = lasting_text(parser, &field);
        if (field.number == ATTRIBUTE_KIND) fields.declared_kind = fr_wire_int(wire, &field);
        if (field.number == ATTRIBUTE_REFERENCE) proto.reference = scratch_text(parser, &field);
        int kind = parse_attribute_value(parser, &field, &fields, &proto);
        if (kind) fields.seen_kind = kind;
    }
    if (proto.reference && !proto.reference[0]) proto.reference = NULL;
    if (!wire->status && !proto.reference) fr_wire_check(wire, finish_attribute(parser, &fields, &proto));
    if (proto.value.kind != FERRULE_ATTRIBUTE_GRAPH) proto.body = NULL;
    fr_free(fields.floats.items);
    fr_free(fields.ints.items);
    fr_free(fields.strings.items);
    return proto;
}

// ---- Graphs ----

static const fr_node_proto *parse_node(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_node_proto node = {"", "", "", ""};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        switch (field.number) {
        case NODE_INPUT: APPEND(parser, node.inputs, scratch_text(parser, &field)); break;
        case NODE_OUTPUT: APPEND(parser, node.outputs, lasting_text(parser, &field)); break;
        case NODE_NAME: node.name = lasting_text(parser, &field); break;
        case NODE_OP_TYPE: node.op_type = lasting_text(parser, &field); break;
        case NODE_DOMAIN: node.domain = parse_domain(parser, &field); break;
        case NODE_OVERLOAD: node.overload = scratch_text(parser, &field); break;
        case NODE_ATTRIBUTE:
            APPEND(parser, node.attributes, parse_attribute(parser, fr_wire_bytes(wire, &field)));
            break;
        default: break;
        }
    }
    if (wire->status && node.op_type[0])
        wire->status = fr_context(wire->status, "node '%s' (%s)", node.name, node.op_type);
    return keep(parser, &parser->scratch, &node, 1, sizeof node);
}

static const fr_value_proto *parse_value(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_value_proto value = {"", .shape.rank = FR_UNKNOWN};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number == VALUE_NAME) value.name = lasting_text(parser, &field);
        if (field.number == VALUE_TYPE) fr_parse_type(parser, fr_wire_bytes(wire, &field), &value);
    }
    if (wire->status && value.name[0]) wire->status = fr_context(wire->status, "value '%s'", value.name);
    return keep(parser, &parser->scratch, &value, 1, sizeof value);
}

static const fr_value_proto *parse_input(fr_parser *parser, fr_span message) {
    parser->is_in_input = parser->depth == 1;
    const fr_value_proto *input = parse_value(parser, message);
    parser->is_in_input = false;
    return input;
}

static fr_tensor_proto parse_sparse_initializer(fr_parser *parser, fr_span message) {
    fr_tensor_proto tensor = fr_parse_sparse_tensor(parser, message);
    fr_weight *override = fr_parse_override(parser, tensor.name);
    if (override) tensor.weight = override;
    return tensor;
}

// A Constant node can be overridden like an initializer, and then becomes one.
static void add_node(fr_parser *parser, const fr_node_proto *node, fr_graph_proto *graph) {
    bool is_constant = node && !node->domain[0] && !strcmp(node->op_type, "Constant") && node->outputs.count == 1;
    fr_weight *override = is_constant ? fr_parse_override(parser, node->outputs.items[0]) : NULL;
    if (override)
        APPEND(parser, graph->initializers, ((fr_tensor_proto){node->outputs.items[0], override}));
    else
        APPEND(parser, graph->nodes, node);
}

static const fr_graph_proto *parse_graph(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    if (!fr_parser_descend(parser)) return NULL;
    fr_graph_proto graph = {"", ""};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        fr_span inner = fr_wire_bytes(wire, &field);
        switch (field.number) {
        case GRAPH_NAME: graph.name = lasting_text(parser, &field); break;
        case GRAPH_DOC_STRING: graph.description = lasting_text(parser, &field); break;
        case GRAPH_NODE: add_node(parser, parse_node(parser, inner), &graph); break;
        case GRAPH_INITIALIZER: APPEND(parser, graph.initializers, fr_parse_initializer(parser, inner)); break;
        case GRAPH_SPARSE_INITIALIZER:
            APPEND(parser, graph.initializers, parse_sparse_initializer(parser, inner));
            break;
        case GRAPH_INPUT: APPEND(parser, graph.inputs, parse_input(parser, inner)); break;
        case GRAPH_OUTPUT: APPEND(parser, graph.outputs, parse_value(parser, inner)); break;
        case GRAPH_VALUE_INFO: APPEND(parser, graph.inner_values, parse_value(parser, inner)); break;
        default: break;
        }
    }
    parser->depth--;
    return keep(parser, &parser->scratch, &graph, 1, sizeof graph);
}

static fr_function_proto *parse_function(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_function_proto function = {"", "", ""};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        switch (field.number) {
        case FUNCTION_NAME: function.name = scratch_text(parser, &field); break;
        case FUNCTION_DOMAIN: function.domain = parse_domain(parser, &field); break;
        case FUNCTION_OVERLOAD: function.overload = scratch_text(parser, &field); break;
        case FUNCTION_INPUT: APPEND(parser, function.inputs, scratch_text(parser, &field)); break;
        case FUNCTION_OUTPUT: APPEND(parser, function.outputs, scratch_text(parser, &field)); break;
        case FUNCTION_NODE: APPEND(parser, function.nodes, parse_node(parser, fr_wire_bytes(wire, &field))); break;
        case FUNCTION_OPSET_IMPORT:
            APPEND(parser, function.opsets, parse_opset(parser, fr_wire_bytes(wire, &field)));
            break;
        case FUNCTION_DEFAULT_ATTRIBUTE:
            APPEND(parser, function.defaults, parse_attribute(parser, fr_wire_bytes(wire, &field)));
            break;
        default: break;
        }
    }
    return keep(parser, &parser->scratch, &function, 1, sizeof function);
}

fr_model_proto fr_parse_model(fr_parser *parser, fr_model *model) {
    fr_wire *wire = &parser->wire;
    fr_model_proto proto = {0};
    fr_span message = {0, wire->source->size};
    model->producer_name = model->producer_version = model->domain = model->description = "";
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        switch (field.number) {
        case MODEL_IR_VERSION: model->ir_version = fr_wire_int(wire, &field); break;
        case MODEL_VERSION: model->version = fr_wire_int(wire, &field); break;
        case MODEL_PRODUCER_NAME: model->producer_name = lasting_text(parser, &field); break;
        case MODEL_PRODUCER_VERSION: model->producer_version = lasting_text(parser, &field); break;
        case MODEL_DOMAIN: model->domain = lasting_text(parser, &field); break;
        case MODEL_DOC_STRING: model->description = lasting_text(parser, &field); break;
        case MODEL_GRAPH: proto.graph = parse_graph(parser, fr_wire_bytes(wire, &field)); break;
        case MODEL_OPSET_IMPORT: APPEND(parser, proto.opsets, parse_opset(parser, fr_wire_bytes(wire, &field))); break;
        case MODEL_FUNCTION:
            APPEND(parser, proto.functions, parse_function(parser, fr_wire_bytes(wire, &field)));
            break;
        case MODEL_METADATA: {
            fr_setting entry = fr_parse_entry(parser, fr_wire_bytes(wire, &field), parser->lasting);
            fr_wire_need(wire, FR_PUSH(parser->lasting, model->custom, entry));
            break;
        }
        default: break;
        }
    }
    for (size_t i = 0; i < proto.opsets.count; i++) {
        fr_wire_need(wire, FR_PUSH(parser->lasting, model->opsets, proto.opsets.items[i]));
    }
    model->graph_description = proto.graph ? proto.graph->description : "";
    return proto;
}
