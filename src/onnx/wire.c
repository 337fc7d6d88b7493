#include "onnx/wire.h"

#include <inttypes.h>
#include <string.h>

#include "base/numbers.h"

#define WINDOW_BYTES (64 << 10)
// After a weight is skipped, another is likely to start within a few bytes, so less is read ahead.
#define WINDOW_BYTES_AFTER_SKIP (4 << 10)
#define LONGEST_VARINT 10

bool fr_wire_check(fr_wire *wire, fr_status status) {
    if (wire->status) {
        ferrule_status_free(status);
    } else {
        wire->status = status;
    }
    return !wire->status;
}

bool fr_wire_need(fr_wire *wire, bool allocated) {
    return fr_wire_check(wire, allocated ? NULL : fr_out_of_memory());
}

fr_status fr_wire_finish(fr_wire *wire) {
    fr_status status = wire->status;
    fr_free(wire->buffer);
    *wire = (fr_wire){wire->source};
    return status;
}

static bool malformed(fr_wire *wire, int64_t offset, const char *fault) {
    return fr_wire_check(
        wire, fr_error(FERRULE_INVALID_MODEL, "it is damaged, or is not ONNX (%s at byte %" PRId64 ")", fault, offset));
}

// Reports a value at `offset` that runs past the end of `span`.
static bool overrun(fr_wire *wire, fr_span span, int64_t offset) {
    if (span.end < wire->source->size) return malformed(wire, offset, "a value overruns its message");
    return fr_wire_check(wire, fr_error(FERRULE_INVALID_MODEL,
                                        "it is cut short after %" PRId64
                                        " bytes, or is not ONNX; download, copy or export it again",
                                        wire->source->size));
}

static bool slide(fr_wire *wire, int64_t begin, int64_t needed) {
    const fr_source *source = wire->source;
    if (!source->file) {
        wire->window = (const uint8_t *)source->memory + source->offset;
        wire->visible = (fr_span){0, source->size};
        return true;
    }
    if (!wire->buffer) wire->buffer = fr_alloc_aligned(WINDOW_BYTES);
    if (!fr_wire_need(wire, wire->buffer)) return false;
    bool follows_on = begin >= wire->visible.begin && begin <= wire->visible.end;
    int64_t size = fr_min(follows_on ? WINDOW_BYTES : fr_max(needed, WINDOW_BYTES_AFTER_SKIP), source->size - begin);
    wire->window = wire->buffer;
    wire->visible = (fr_span){begin, begin + size};
    return fr_wire_check(wire, fr_source_read(source, begin, (size_t)size, wire->buffer));
}

// Returns a pointer to these bytes of the source, or NULL on failure. `size` is from 1 to WINDOW_BYTES, and the bytes
// must lie within the source.
static inline const uint8_t *view(fr_wire *wire, int64_t begin, int64_t size) {
    if (wire->status) return NULL;
    bool visible = begin >= wire->visible.begin && begin + size <= wire->visible.end;
    return visible || slide(wire, begin, size) ? wire->window + (begin - wire->visible.begin) : NULL;
}

void fr_wire_copy(fr_wire *wire, fr_span span, void *bytes) {
    int64_t size = fr_span_size(span);
    if (size > WINDOW_BYTES) {
        if (!wire->status) wire->status = fr_source_read(wire->source, span.begin, (size_t)size, bytes);
    } else if (size > 0) {
        const uint8_t *seen = view(wire, span.begin, size);
        if (seen) memcpy(bytes, seen, (size_t)size);
    }
}

static bool take_any_varint(fr_wire *wire, fr_span *span, uint64_t *value) {
    int64_t available = fr_min(fr_span_size(*span), LONGEST_VARINT);
    if (available == 0) return overrun(wire, *span, span->begin);
    const uint8_t *bytes = view(wire, span->begin, available);
    if (!bytes) return false;
    *value = 0;
    for (int i = 0; i < available; i++) {
        *value |= (uint64_t)(bytes[i] & 0x7F) << (7 * i);
        if (bytes[i] < 0x80) {
            span->begin += i + 1;
            return true;
        }
    }
    if (available < LONGEST_VARINT) return overrun(wire, *span, span->begin);
    return malformed(wire, span->begin, "an overlong number");
}

// Most tags and numbers have one byte or two, and lie in the window.
static inline bool take_varint(fr_wire *wire, fr_span *span, uint64_t *value) {
    int64_t at = span->begin;
    if (wire->status || at < wire->visible.begin || at + 2 > fr_min(span->end, wire->visible.end))
        return take_any_varint(wire, span, value);
    const uint8_t *bytes = wire->window + (at - wire->visible.begin);
    unsigned has_second = bytes[0] >> 7, second = bytes[1] * has_second;
    if (second >> 7) return take_any_varint(wire, span, value);
    *value = (bytes[0] & 0x7Fu) | second << 7;
    span->begin += 1 + has_second;
    return true;
}

static inline bool take_number(fr_wire *wire, fr_span *span, fr_wire_type type, uint64_t *value) {
    if (type == FR_WIRE_VARINT) return take_varint(wire, span, value);
    int64_t size = type == FR_WIRE_FIXED32 ? 4 : 8;
    if (size > fr_span_size(*span)) return overrun(wire, *span, span->begin);
    *value = 0;
    fr_wire_copy(wire, (fr_span){span->begin, span->begin + size}, value);
    span->begin += size;
    return !wire->status;
}

bool fr_wire_next_number(fr_wire *wire, fr_span *numbers, fr_wire_type type, uint64_t *value) {
    return numbers->begin < numbers->end && take_number(wire, numbers, type, value);
}

bool fr_wire_next(fr_wire *wire, fr_span *message, fr_field *field) {
    int64_t start = message->begin;
    uint64_t tag = 0;
    if (start == message->end || !take_varint(wire, message, &tag)) return false;
    if (tag < 8 || tag > UINT32_MAX) return malformed(wire, start, "a bad field number");
    *field = (fr_field){.number = (uint32_t)(tag >> 3), .type = tag & 7, .span.begin = message->begin};
    switch (field->type) {
    case FR_WIRE_VARINT:
    case FR_WIRE_FIXED32:
    case FR_WIRE_FIXED64:
        if (!take_number(wire, message, field->type, &field->value)) return false;
        break;
    case FR_WIRE_BYTES:
        if (!take_varint(wire, message, &field->value)) return false;
        if (field->value > (uint64_t)fr_span_size(*message)) return overrun(wire, *message, start);
        field->span.begin = message->begin;
        message->begin += (int64_t)field->value;
        break;
    default: return malformed(wire, start, "an unknown kind of field");
    }
    field->span.end = message->begin;
    return true;
}

static bool expect(fr_wire *wire, const fr_field *field, fr_wire_type type) {
    return field->type == type || malformed(wire, field->span.begin, "a field of the wrong kind");
}

fr_span fr_wire_bytes(fr_wire *wire, const fr_field *field) {
    return expect(wire, field, FR_WIRE_BYTES) ? field->span : (fr_span){0};
}

int64_t fr_wire_int(fr_wire *wire, const fr_field *field) {
    return expect(wire, field, FR_WIRE_VARINT) ? (int64_t)field->value : 0;
}

fr_span fr_wire_numbers(fr_wire *wire, const fr_field *field, fr_wire_type type) {
    return field->type == type ? field->span : fr_wire_bytes(wire, field);
}

fr_string fr_wire_string(fr_wire *wire, const fr_field *field, fr_arena *arena) {
    fr_span span = fr_wire_bytes(wire, field);
    size_t length = (size_t)fr_span_size(span);
    char *bytes = length ? fr_arena_alloc(arena, length + 1, 1) : NULL;
    if (length && fr_wire_need(wire, bytes)) fr_wire_copy(wire, span, bytes);
    return bytes ? (fr_string){bytes, length} : (fr_string){"", 0};
}
