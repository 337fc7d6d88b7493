// Reading protobuf's wire format through a small window on a source, so that what is skipped is never read.
//
// The first failure is kept in `status`, and after it every call does nothing and gives a harmless result, so
// a loop over fields needs one check at its end.
#ifndef FR_ONNX_WIRE_H
#define FR_ONNX_WIRE_H

#include "onnx/model.h"

typedef enum fr_wire_type { FR_WIRE_VARINT, FR_WIRE_FIXED64, FR_WIRE_BYTES, FR_WIRE_FIXED32 = 5 } fr_wire_type;

// A range of byte offsets in the source.
typedef struct fr_span {
    int64_t begin, end;
} fr_span;

typedef struct fr_field {
    uint32_t number;
    fr_wire_type type;
    uint64_t value; // of a varint or a fixed-width number
    fr_span span;   // the bytes of the value, whatever its type
} fr_field;

// Start from a struct that is zero but for its source.
typedef struct fr_wire {
    const fr_source *source;
    fr_status status;
    const uint8_t *window;
    fr_span visible;
    uint8_t *buffer;
} fr_wire;

// Frees the window, and hands over the status.
fr_status fr_wire_finish(fr_wire *wire);
// Keeps `status` if it is the first failure. Returns whether there has been no failure.
bool fr_wire_check(fr_wire *wire, fr_status status);
// Records "out of memory" unless `allocated` is true. Returns whether there has been no failure.
bool fr_wire_need(fr_wire *wire, bool allocated);

// Takes the next field off the front of `message`. False at its end.
bool fr_wire_next(fr_wire *wire, fr_span *message, fr_field *field);
// Takes the next number off the front of the span of a repeated field, whether that is packed or not.
bool fr_wire_next_number(fr_wire *wire, fr_span *numbers, fr_wire_type type, uint64_t *value);
void fr_wire_copy(fr_wire *wire, fr_span span, void *bytes);

// These check the field's wire type.
fr_span fr_wire_bytes(fr_wire *wire, const fr_field *field);
int64_t fr_wire_int(fr_wire *wire, const fr_field *field);
fr_span fr_wire_numbers(fr_wire *wire, const fr_field *field, fr_wire_type type);
// Copies the field into the arena, and adds a NUL.
fr_string fr_wire_string(fr_wire *wire, const fr_field *field, fr_arena *arena);

static inline int64_t fr_span_size(fr_span span) {
    return span.end - span.begin;
}

#endif
