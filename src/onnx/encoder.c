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
