#include "onnx/encoder.h"

#include <stdio.h>
#include <string.h>

#include "onnx/fields.h"
#include "onnx/wire.h"

// The length of a nested message is filled in afterwards, so its varint is padded to this many bytes.
#define SIZE_BYTES 5

static void add_varint(fr_text *out, uint64_t value) {
    uint8_t bytes[10];
    size_t count = 0;
    for (; value >= 0x80; value >>= 7) bytes[count++] = (uint8_t)(value | 0x80);
    bytes[count++] = (uint8_t)value;
    fr_text_add_bytes(out, bytes, count);
}

static void add_tag(fr_text *out, int number, fr_wire_type type) {
    add_varint(out, (uint64_t)number << 3 | type);
}

void fr_encode_int(fr_text *out, int number, int64_t value) {
    add_tag(out, number, FR_WIRE_VARINT);
    add_varint(out, (uint64_t)value);
}

void fr_encode_float(fr_text *out, int number, float value) {
    add_tag(out, number, FR_WIRE_FIXED32);
    fr_text_add_bytes(out, &value, sizeof value);
}

void fr_encode_bytes(fr_text *out, int number, const void *bytes, size_t size) {
    add_tag(out, number, FR_WIRE_BYTES);
    add_varint(out, size);
    fr_text_add_bytes(out, bytes, size);
}

void fr_encode_text(fr_text *out, int number, const char *text) {
    fr_encode_bytes(out, number, text, strlen(text));
}

size_t fr_encode_open(fr_text *out, int number) {
    add_tag(out, number, FR_WIRE_BYTES);
    fr_text_add_bytes(out, (char[SIZE_BYTES]){0}, SIZE_BYTES);
    return out->length;
}

void fr_encode_close(fr_text *out, size_t opened) {
    if (out->failed) return;
    uint8_t *bytes = (uint8_t *)out->chars + opened - SIZE_BYTES;
    size_t size = out->length - opened;
    for (int i = 0; i < SIZE_BYTES; i++, size >>= 7) bytes[i] = (size & 0x7F) | (i + 1 < SIZE_BYTES ? 0x80 : 0);
}

// ---- ONNX's messages ----

void fr_encode_opset(fr_text *out, const char *domain, int64_t version) {
    size_t opened = fr_encode_open(out, MODEL_OPSET_IMPORT);
    fr_encode_text(out, OPSET_DOMAIN, domain);
    fr_encode_int(out, OPSET_VERSION, version);
    fr_encode_close(out, opened);
}

static void add_shape(fr_text *out, int rank, const int64_t *dims) {
    size_t opened = fr_encode_open(out, TENSOR_TYPE_SHAPE);
    for (int axis = 0; axis < rank; axis++) {
        size_t dim = fr_encode_open(out, SHAPE_DIM);
        if (dims[axis] >= 0) fr_encode_int(out, DIM_SIZE, dims[axis]);
        fr_encode_close(out, dim);
    }
    fr_encode_close(out, opened);
}

void fr_encode_type(fr_text *out, int number, const fr_type *type, int rank, const int64_t *dims) {
    static const int fields[] = {[FERRULE_TENSOR] = TYPE_TENSOR,
                                 [FERRULE_SEQUENCE] = TYPE_SEQUENCE,
                                 [FERRULE_MAP] = TYPE_MAP,
                                 [FERRULE_OPTIONAL] = TYPE_OPTIONAL};
    if (!fr_type_is_known(type)) return;
    size_t outer = fr_encode_open(out, number), inner = fr_encode_open(out, fields[type->kind]);
    if (type->kind == FERRULE_TENSOR) {
        fr_encode_int(out, TENSOR_TYPE_ELEMENT, type->dtype);
        if (rank != FR_UNKNOWN) add_shape(out, rank, dims);
    } else if (type->kind == FERRULE_MAP) {
        fr_encode_int(out, MAP_KEY, type->dtype);
        fr_encode_type(out, MAP_VALUE, type->item, FR_UNKNOWN, NULL);
    } else {
        fr_encode_type(out, CONTAINER_ITEM, type->item, FR_UNKNOWN, NULL);
    }
    fr_encode_close(out, inner);
    fr_encode_close(out, outer);
}

void fr_encode_value(fr_text *out, int number, const char *name, const fr_type *type, int rank, const int64_t *dims) {
    size_t opened = fr_encode_open(out, number);
    fr_encode_text(out, VALUE_NAME, name);
    fr_encode_type(out, VALUE_TYPE, type, rank, dims);
    fr_encode_close(out, opened);
}

int fr_encode_attribute_head(fr_text *out, const char *name, ferrule_attribute_kind kind) {
    static const struct {
        int kind, field;
    } forms[] = {
        [FERRULE_ATTRIBUTE_FLOAT] = {KIND_FLOAT, ATTRIBUTE_FLOAT},
        [FERRULE_ATTRIBUTE_FLOATS] = {KIND_FLOATS, ATTRIBUTE_FLOATS},
        [FERRULE_ATTRIBUTE_INT] = {KIND_INT, ATTRIBUTE_INT},
        [FERRULE_ATTRIBUTE_INTS] = {KIND_INTS, ATTRIBUTE_INTS},
        [FERRULE_ATTRIBUTE_STRING] = {KIND_STRING, ATTRIBUTE_STRING},
        [FERRULE_ATTRIBUTE_STRINGS] = {KIND_STRINGS, ATTRIBUTE_STRINGS},
        [FERRULE_ATTRIBUTE_TENSOR] = {KIND_TENSOR, ATTRIBUTE_TENSOR},
        [FERRULE_ATTRIBUTE_GRAPH] = {KIND_GRAPH, ATTRIBUTE_GRAPH},
        [FERRULE_ATTRIBUTE_TYPE] = {KIND_TYPE, ATTRIBUTE_TYPE},
    };
    fr_encode_text(out, ATTRIBUTE_NAME, name);
    fr_encode_int(out, ATTRIBUTE_KIND, forms[kind].kind);
    return forms[kind].field;
}

void fr_encode_tensor_type(fr_text *out, ferrule_dtype dtype, int rank, const int64_t *dims) {
    for (int axis = 0; axis < rank; axis++) fr_encode_int(out, TENSOR_DIMS, dims[axis]);
    fr_encode_int(out, TENSOR_DATA_TYPE, dtype);
}

static void encode_packed(fr_text *out, const uint8_t *elements, int64_t count, int bits) {
    size_t opened = fr_encode_open(out, TENSOR_RAW_DATA);
    unsigned pending = 0;
    int pending_bits = 0;
    for (int64_t i = 0; i < count || pending_bits > 0; pending >>= 8, pending_bits -= 8) {
        for (; pending_bits < 8 && i < count; pending_bits += bits) pending |= (unsigned)elements[i++] << pending_bits;
        fr_text_add_bytes(out, &(uint8_t){(uint8_t)pending}, 1);
    }
    fr_encode_close(out, opened);
}

void fr_encode_elements(fr_text *out, const fr_tensor *tensor) {
    int64_t count = fr_shape_count(&tensor->shape);
    if (tensor->dtype == FERRULE_STRING) {
        const fr_string *strings = tensor->data;
        for (int64_t i = 0; i < count; i++)
            fr_encode_bytes(out, TENSOR_STRING_DATA, strings[i].bytes, strings[i].length);
    } else if (fr_dtype_bits(tensor->dtype) < 8) {
        encode_packed(out, tensor->data, count, fr_dtype_bits(tensor->dtype));
    } else {
        fr_encode_bytes(out, TENSOR_RAW_DATA, tensor->data, fr_tensor_bytes(tensor));
    }
}

static void add_external_entry(fr_text *out, const char *key, const char *value) {
    size_t opened = fr_encode_open(out, TENSOR_EXTERNAL_DATA);
    fr_encode_text(out, ENTRY_KEY, key);
    fr_encode_text(out, ENTRY_VALUE, value);
    fr_encode_close(out, opened);
}

void fr_encode_external_data(fr_text *out, const char *location, size_t offset, size_t length) {
    char digits[24];
    add_external_entry(out, "location", location);
    snprintf(digits, sizeof digits, "%zu", offset);
    add_external_entry(out, "offset", digits);
    snprintf(digits, sizeof digits, "%zu", length);
    add_external_entry(out, "length", digits);
    fr_encode_int(out, TENSOR_IS_EXTERNAL, true);
}

int fr_ir_version_for(int opset) {
    static const int last_opsets[] = {[8] = 18, [9] = 20, [10] = 22, [11] = 23, [12] = 24, [13] = 27};
    int version = 8;
    while (version < FR_NEWEST_IR_VERSION && opset > last_opsets[version]) version++;
    return version;
}
