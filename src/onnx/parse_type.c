// Parsing declared types and shapes.
#include "onnx/fields.h"
#include "onnx/proto.h"

bool fr_parser_descend(fr_parser *parser) {
    if (parser->depth == FR_MAX_NESTING) {
        return fr_wire_check(
            &parser->wire,
            fr_error(FERRULE_LIMIT_EXCEEDED, "graphs or types nest deeper than the limit of %d", FR_MAX_NESTING));
    }
    parser->depth++;
    return true;
}

static ferrule_dtype parse_dtype(fr_wire *wire, const fr_field *field) {
    uint64_t number = (uint64_t)fr_wire_int(wire, field);
    if (number < FR_DTYPE_COUNT) return (ferrule_dtype)number;
    fr_wire_check(wire, fr_error(FERRULE_UNSUPPORTED, "element type number %u is unknown", (unsigned)number));
    return FERRULE_UNDEFINED;
}

static int64_t parse_dim(fr_parser *parser, fr_span message, const char **name) {
    int64_t size = FR_UNKNOWN;
    const char *denotation = NULL;
    for (fr_field field; fr_wire_next(&parser->wire, &message, &field);) {
        if (field.number == DIM_SIZE) size = fr_wire_int(&parser->wire, &field);
        if (field.number == DIM_NAME) *name = fr_wire_string(&parser->wire, &field, &parser->scratch).bytes;
        if (field.number == DIM_DENOTATION) denotation = fr_wire_string(&parser->wire, &field, &parser->scratch).bytes;
    }
    if (parser->is_in_input)
        fr_wire_check(&parser->wire, fr_override_size(parser->overrides, *name, denotation, &size));
    return size;
}

// A size or rank that no tensor could have is treated as unknown, so that arithmetic on declared shapes cannot
// overflow.
static void parse_shape(fr_parser *parser, fr_span message, fr_value_proto *value) {
    int rank = 0;
    int64_t room = FR_MAX_ELEMENTS;
    for (fr_field field; fr_wire_next(&parser->wire, &message, &field);) {
        if (field.number != SHAPE_DIM) continue;
        if (rank == FR_MAX_RANK) return;
        int64_t size = parse_dim(parser, fr_wire_bytes(&parser->wire, &field), &value->dim_names[rank]);
        if (size < 0 || size > room) size = FR_UNKNOWN;
        if (size > 0) room /= size;
        value->shape.dims[rank++] = size;
    }
    value->shape.rank = rank;
}

static void parse_tensor_type(fr_parser *parser, fr_span message, fr_value_proto *value) {
    fr_wire *wire = &parser->wire;
    value->type = (fr_type){FERRULE_TENSOR};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number == TENSOR_TYPE_ELEMENT) value->type.dtype = parse_dtype(wire, &field);
        if (field.number == TENSOR_TYPE_SHAPE) parse_shape(parser, fr_wire_bytes(wire, &field), value);
    }
}

static fr_type parse_container_type(fr_parser *parser, fr_span message, ferrule_kind kind) {
    fr_wire *wire = &parser->wire;
    fr_type type = {kind};
    fr_value_proto item = {0};
    uint32_t item_field = kind == FERRULE_MAP ? MAP_VALUE : CONTAINER_ITEM;
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number == item_field) fr_parse_type(parser, fr_wire_bytes(wire, &field), &item);
        if (kind == FERRULE_MAP && field.number == MAP_KEY) type.dtype = parse_dtype(wire, &field);
    }
    type.item = fr_arena_copy(parser->lasting, &item.type, 1, sizeof item.type);
    fr_wire_need(wire, type.item);
    return type;
}

void fr_parse_type(fr_parser *parser, fr_span message, fr_value_proto *value) {
    fr_wire *wire = &parser->wire;
    if (!fr_parser_descend(parser)) return;
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.type != FR_WIRE_BYTES) continue;
        switch (field.number) {
        case TYPE_TENSOR:
        case TYPE_SPARSE_TENSOR: parse_tensor_type(parser, field.span, value); break;
        case TYPE_SEQUENCE: value->type = parse_container_type(parser, field.span, FERRULE_SEQUENCE); break;
        case TYPE_MAP: value->type = parse_container_type(parser, field.span, FERRULE_MAP); break;
        case TYPE_OPTIONAL: value->type = parse_container_type(parser, field.span, FERRULE_OPTIONAL); break;
        default: break;
        }
    }
    parser->depth--;
}
