// Parsing tensors into weights. The elements of a large one are left in the file.
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "onnx/fields.h"
#include "onnx/proto.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are read as the file has them");

// Where a weight's elements are: the bytes themselves, or a TensorProto that lists them as numbers.
typedef struct place {
    const fr_source *source;
    fr_span span;
} place;

typedef struct tensor_fields {
    fr_span message;
    fr_tensor tensor;
    bool is_raw, is_external;
    fr_span raw;
    const char *location, *offset, *length;
    int64_t list_pieces, list_bytes; // of the fields that list numbers or strings
    fr_field last_piece;
} tensor_fields;

static uint32_t list_field_of(ferrule_dtype dtype) {
    switch (dtype) {
    case FERRULE_FLOAT32:
    case FERRULE_COMPLEX64: return TENSOR_FLOAT_DATA;
    case FERRULE_FLOAT64:
    case FERRULE_COMPLEX128: return TENSOR_DOUBLE_DATA;
    case FERRULE_INT64: return TENSOR_INT64_DATA;
    case FERRULE_UINT32:
    case FERRULE_UINT64: return TENSOR_UINT64_DATA;
    case FERRULE_STRING: return TENSOR_STRING_DATA;
    default: return TENSOR_INT32_DATA;
    }
}

static int64_t stored_bytes(ferrule_dtype dtype, int64_t count) {
    return fr_ceil_div(count * fr_dtype_bits(dtype), 8);
}

// Extracts the element of under 8 bits that starts at bit offset `bit`. One of 6 bits may straddle two bytes.
static uint8_t element_at_bit(const uint8_t *bytes, int64_t bit, int bits) {
    unsigned window = bytes[bit >> 3];
    if ((bit & 7) + bits > 8) window |= (unsigned)bytes[(bit >> 3) + 1] << 8;
    return (uint8_t)(window >> (bit & 7) & ((1u << bits) - 1));
}

// Converts ONNX's packed storage, in place, to one element for each byte. Also makes every bool 0 or 1.
static void unpack(ferrule_dtype dtype, uint8_t *bytes, int64_t count) {
    int bits = fr_dtype_bits(dtype);
    if (dtype == FERRULE_BOOL) {
        for (int64_t i = 0; i < count; i++) bytes[i] = bytes[i] != 0;
    }
    if (bits >= 8) return;
    for (int64_t i = count - 1; i >= 0; i--) bytes[i] = element_at_bit(bytes, i * bits, bits);
}

static fr_status read_raw(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    const place *where = weight->origin;
    ferrule_dtype dtype = weight->tensor.dtype;
    int bits = fr_dtype_bits(dtype);
    uint8_t *bytes = elements;
    // Elements that start within a byte are taken one by one, so that the rest can be unpacked in place.
    for (; count > 0 && first * bits % 8; first++, count--, bytes++) {
        uint8_t pair[2] = {0};
        int bit = (int)(first * bits % 8);
        FR_TRY(fr_source_read(where->source, where->span.begin + first * bits / 8, bit + bits > 8 ? 2 : 1, pair));
        *bytes = element_at_bit(pair, bit, bits);
    }
    FR_TRY(
        fr_source_read(where->source, where->span.begin + first * bits / 8, (size_t)stored_bytes(dtype, count), bytes));
    unpack(dtype, bytes, count);
    return NULL;
}

static fr_status count_error(const fr_tensor *tensor) {
    return fr_error(FERRULE_INVALID_MODEL, "the number of its elements does not match its shape %s",
                    fr_shape_text(&tensor->shape).chars);
}

static void decode_list(fr_wire *wire, fr_span message, const fr_tensor *tensor) {
    uint32_t number = list_field_of(tensor->dtype);
    fr_wire_type type = FR_WIRE_VARINT;
    int64_t width = (int64_t)ferrule_dtype_size(tensor->dtype);
    if (number == TENSOR_FLOAT_DATA || number == TENSOR_DOUBLE_DATA) {
        type = number == TENSOR_FLOAT_DATA ? FR_WIRE_FIXED32 : FR_WIRE_FIXED64;
        width = number == TENSOR_FLOAT_DATA ? 4 : 8;
    }
    // int32_data packs 2-bit and 4-bit types into bytes as raw_data does, but gives each 6-bit element its own number.
    bool is_loose = fr_dtype_bits(tensor->dtype) == 6;
    int64_t count = fr_shape_count(&tensor->shape), size = is_loose ? count : stored_bytes(tensor->dtype, count);
    int64_t filled = 0;
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number != number) continue;
        fr_span numbers = fr_wire_numbers(wire, &field, type);
        for (uint64_t value; fr_wire_next_number(wire, &numbers, type, &value); filled += width) {
            if (is_loose) value &= 0x3F;
            if (filled < size) memcpy((char *)tensor->data + filled, &value, (size_t)width);
        }
    }
    if (fr_wire_check(wire, filled == size ? NULL : count_error(tensor)) && !is_loose)
        unpack(tensor->dtype, tensor->data, count);
}

static fr_status compute_list(const fr_weight *weight, void *elements) {
    const place *where = weight->origin;
    fr_wire wire = {where->source};
    decode_list(&wire, where->span, &(fr_tensor){weight->tensor.dtype, weight->tensor.shape, elements});
    return fr_wire_finish(&wire);
}

static void decode_strings(fr_parser *parser, fr_span message, const fr_tensor *tensor) {
    fr_string *next = tensor->data;
    for (fr_field field; fr_wire_next(&parser->wire, &message, &field);) {
        if (field.number == TENSOR_STRING_DATA) *next++ = fr_wire_string(&parser->wire, &field, parser->lasting);
        if (next == (fr_string *)tensor->data + fr_shape_count(&tensor->shape)) break;
    }
}

static fr_status parse_size(const char *text, const char *what, int64_t *size) {
    char *end;
    errno = 0;
    *size = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && *size >= 0) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "its external data has the bad %s '%s'", what, text);
}

static fr_status locate_external(fr_parser *parser, const tensor_fields *fields, int64_t size, place *where) {
    if (!parser->finder) return fr_error(FERRULE_UNSUPPORTED, "its elements are in an external data file");
    FR_TRY(fr_source_find(parser->finder, fields->location ? fields->location : "", &where->source));
    int64_t offset = 0, length = 0;
    if (fields->offset) FR_TRY(parse_size(fields->offset, "offset", &offset));
    if (fields->length) FR_TRY(parse_size(fields->length, "length", &length));
    if (length && length != size) return count_error(&fields->tensor);
    if (size > where->source->size - offset) {
        return fr_error(FERRULE_INVALID_MODEL,
                        "it needs %" PRId64 " bytes at offset %" PRId64 " of the external data file '%s', which is cut "
                        "short after %" PRId64 " bytes; download, copy or export it again",
                        size, offset, where->source->path, where->source->size);
    }
    where->span = (fr_span){offset, offset + size};
    return NULL;
}

// Finds the elements, and checks that the file is big enough to hold them before anything is allocated.
static fr_status locate(fr_parser *parser, const tensor_fields *fields, fr_weight *weight, place *where) {
    const fr_tensor *tensor = &fields->tensor;
    int64_t count = fr_shape_count(&tensor->shape), size = stored_bytes(tensor->dtype, count);
    *where = (place){parser->wire.source, fields->message};
    if (tensor->dtype == FERRULE_STRING) return fields->list_pieces == count ? NULL : count_error(tensor);
    if (fields->is_external) {
        weight->read = read_raw;
        weight->is_external = true;
        return locate_external(parser, fields, size, where);
    }
    uint32_t list = list_field_of(tensor->dtype);
    bool list_is_raw = fields->list_pieces == 1 && fields->last_piece.number == list &&
                       (list == TENSOR_FLOAT_DATA || list == TENSOR_DOUBLE_DATA);
    if (fields->is_raw || list_is_raw) {
        weight->read = read_raw;
        where->span = fields->is_raw ? fields->raw : fields->last_piece.span;
        return fr_span_size(where->span) == size ? NULL : count_error(tensor);
    }
    weight->compute = compute_list;
    return fields->list_bytes >= fr_min(count, size) ? NULL : count_error(tensor);
}

// Makes a weight resident. It reads through the parser's buffer, which most likely holds the elements already.
static void fetch(fr_parser *parser, const place *where, fr_weight *weight) {
    fr_wire *wire = &parser->wire;
    fr_tensor tensor = weight->tensor;
    int64_t count = fr_shape_count(&tensor.shape);
    tensor.data = fr_arena_alloc(parser->lasting, 1, fr_tensor_bytes(&tensor));
    if (!fr_wire_need(wire, tensor.data)) return;
    if (tensor.dtype == FERRULE_STRING) {
        decode_strings(parser, where->span, &tensor);
    } else if (!weight->read) {
        decode_list(wire, where->span, &tensor);
    } else if (where->source == wire->source) {
        fr_wire_copy(wire, where->span, tensor.data);
        unpack(tensor.dtype, tensor.data, count);
    } else {
        fr_wire_check(wire, read_raw(weight, 0, count, tensor.data));
    }
    *weight = (fr_weight){tensor, fr_tensor_key(&tensor)};
}

static fr_key key_of_place(const place *where, const fr_tensor *tensor) {
    fr_key key = fr_key_string((fr_key){(uint64_t)where->span.begin, tensor->dtype}, where->source->location);
    return fr_key_bytes(key, tensor->shape.dims, (size_t)tensor->shape.rank * sizeof(int64_t));
}

static fr_status check_type_and_shape(const fr_tensor *tensor) {
    if (tensor->dtype == FERRULE_UNDEFINED) return fr_error(FERRULE_INVALID_MODEL, "it has no element type");
    if (!ferrule_dtype_size(tensor->dtype)) {
        return fr_error(FERRULE_UNSUPPORTED, "its element type, number %u, is unknown", tensor->dtype);
    }
    return fr_shape_check(&tensor->shape);
}

static fr_status read_absent(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    (void)weight, (void)first, (void)count, (void)elements;
    return fr_error(FERRULE_UNSUPPORTED, "its elements are in an external data file");
}

// Small weights are always resident, so such a one gets zeros.
static fr_weight *make_absent_weight(fr_parser *parser, const fr_tensor *tensor) {
    fr_weight *weight = fr_arena_copy(parser->lasting, &(fr_weight){*tensor, .read = read_absent}, 1, sizeof *weight);
    if (!fr_wire_need(&parser->wire, weight)) return NULL;
    if (fr_shape_count(&tensor->shape) > FR_SMALL_ELEMENTS) return weight;
    weight->tensor.data = fr_arena_alloc(parser->lasting, 1, fr_tensor_bytes(tensor));
    return fr_wire_need(&parser->wire, weight->tensor.data) ? weight : NULL;
}

static fr_weight *make_weight(fr_parser *parser, const tensor_fields *fields) {
    fr_wire *wire = &parser->wire;
    const fr_tensor *tensor = &fields->tensor;
    place where;
    fr_weight weight = {.tensor = *tensor, .origin = &where};
    if (!fr_wire_check(wire, check_type_and_shape(tensor))) return NULL;
    if (fields->is_external && tensor->dtype != FERRULE_STRING && parser->finder && parser->finder->skips_data)
        return make_absent_weight(parser, tensor);
    if (!fr_wire_check(wire, locate(parser, fields, &weight, &where))) return NULL;
    if (fr_shape_count(&tensor->shape) <= FR_SMALL_ELEMENTS || tensor->dtype == FERRULE_STRING) {
        fetch(parser, &where, &weight);
    } else {
        weight.key = key_of_place(&where, tensor);
        weight.origin = fr_arena_copy(parser->lasting, &where, 1, sizeof where);
        fr_wire_need(wire, weight.origin);
    }
    fr_weight *kept = fr_arena_copy(parser->lasting, &weight, 1, sizeof weight);
    return fr_wire_need(wire, kept) ? kept : NULL;
}

void fr_parse_dims(fr_parser *parser, const fr_field *field, fr_shape *shape) {
    fr_wire *wire = &parser->wire;
    fr_span numbers = fr_wire_numbers(wire, field, FR_WIRE_VARINT);
    for (uint64_t size; fr_wire_next_number(wire, &numbers, FR_WIRE_VARINT, &size);) {
        if (size > INT64_MAX) {
            fr_wire_check(wire, fr_error(FERRULE_INVALID_MODEL, "a tensor has a negative size"));
        } else if (shape->rank == FR_MAX_RANK) {
            fr_wire_check(wire,
                          fr_error(FERRULE_LIMIT_EXCEEDED, "a tensor's rank is past the limit of %d", FR_MAX_RANK));
        } else {
            shape->dims[shape->rank++] = (int64_t)size;
        }
    }
}

static void note_external_entry(fr_setting entry, tensor_fields *fields) {
    if (strcmp(entry.name, "location") == 0) fields->location = entry.value;
    if (strcmp(entry.name, "offset") == 0) fields->offset = entry.value;
    if (strcmp(entry.name, "length") == 0) fields->length = entry.value;
}

fr_tensor_proto fr_parse_tensor(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_tensor_proto proto = {""};
    tensor_fields fields = {.message = message};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        switch (field.number) {
        case TENSOR_NAME: proto.name = fr_wire_string(wire, &field, parser->lasting).bytes; break;
        case TENSOR_DIMS: fr_parse_dims(parser, &field, &fields.tensor.shape); break;
        case TENSOR_DATA_TYPE: fields.tensor.dtype = (ferrule_dtype)fr_wire_int(wire, &field); break;
        case TENSOR_IS_EXTERNAL: fields.is_external = fr_wire_int(wire, &field) != 0; break;
        case TENSOR_EXTERNAL_DATA:
            note_external_entry(fr_parse_entry(parser, fr_wire_bytes(wire, &field), &parser->scratch), &fields);
            break;
        case TENSOR_RAW_DATA:
            fields.raw = fr_wire_bytes(wire, &field);
            fields.is_raw = fr_span_size(fields.raw) > 0;
            break;
        case TENSOR_FLOAT_DATA:
        case TENSOR_DOUBLE_DATA:
        case TENSOR_INT32_DATA:
        case TENSOR_INT64_DATA:
        case TENSOR_UINT64_DATA:
        case TENSOR_STRING_DATA:
            fields.list_pieces++;
            fields.list_bytes += fr_span_size(field.span);
            fields.last_piece = field;
            break;
        default: break;
        }
    }
    if (wire->status) return proto;
    proto.weight = make_weight(parser, &fields);
    wire->status = fr_context(wire->status, "tensor '%s'", proto.name);
    return proto;
}

fr_weight *fr_parse_override(fr_parser *parser, const char *name) {
    const fr_source *source;
    if (!fr_wire_check(&parser->wire, fr_override_weight(parser->overrides, name, &source)) || !source) return NULL;
    fr_parser inner = {.wire = {source}, .lasting = parser->lasting};
    fr_weight *weight = fr_parse_tensor(&inner, (fr_span){0, source->size}).weight;
    fr_arena_free(&inner.scratch);
    return fr_wire_check(&parser->wire, fr_wire_finish(&inner.wire)) ? weight : NULL;
}

fr_tensor_proto fr_parse_initializer(fr_parser *parser, fr_span message) {
    if (fr_overrides_are_empty(parser->overrides)) return fr_parse_tensor(parser, message);
    fr_tensor_proto proto = {""};
    fr_span rest = message;
    for (fr_field field; fr_wire_next(&parser->wire, &rest, &field);) {
        if (field.number == TENSOR_NAME) proto.name = fr_wire_string(&parser->wire, &field, parser->lasting).bytes;
    }
    proto.weight = fr_parse_override(parser, proto.name);
    return proto.weight ? proto : fr_parse_tensor(parser, message);
}

static fr_status parse_value(fr_parser *parser, ferrule_value **tensor, char **name) {
    fr_tensor_proto proto = fr_parse_tensor(parser, (fr_span){0, parser->wire.source->size});
    FR_TRY(fr_wire_finish(&parser->wire));
    const fr_weight *weight = proto.weight;
    if (name) FR_NEED(*name = fr_strdup(proto.name));
    return weight->tensor.data ? fr_value_from_tensor(&weight->tensor, tensor) : ferrule_weight_load(weight, tensor);
}

ferrule_status *ferrule_tensor_from_onnx(const void *bytes, size_t size, ferrule_value **tensor, char **name) {
    if (name) *name = NULL;
    if (!tensor || (size && !bytes)) return fr_error(FERRULE_INVALID_ARGUMENT, "'bytes' or 'tensor' is NULL");
    *tensor = NULL;
    fr_source source = {"", "the tensor", NULL, bytes, .size = (int64_t)size};
    fr_parser parser = {.wire = {&source}, .lasting = &parser.scratch};
    fr_status status = parse_value(&parser, tensor, name);
    fr_arena_free(&parser.scratch);
    if (status && name) {
        fr_free(*name);
        *name = NULL;
    }
    return fr_context(status, "cannot read an ONNX tensor");
}
