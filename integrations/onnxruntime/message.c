#include "message.h"

#include <stdlib.h>
#include <string.h>

enum { WIRE_VARINT = 0, WIRE_BYTES = 2, WIRE_FIXED32 = 5 };
#define LONGEST_VARINT 10

static void insert(ep_message *message, size_t at, const void *bytes, size_t size) {
    if (message->failed || !size) return;
    if (size > message->capacity - message->size) {
        size_t capacity = 2 * (message->size + size);
        uint8_t *grown = realloc(message->bytes, capacity);
        message->failed = !grown;
        if (!grown) return;
        message->bytes = grown;
        message->capacity = capacity;
    }
    memmove(message->bytes + at + size, message->bytes + at, message->size - at);
    memcpy(message->bytes + at, bytes, size);
    message->size += size;
}

static uint8_t *spell(uint8_t *end, uint64_t number) {
    do {
        *end++ = (number & 0x7F) | (number > 0x7F ? 0x80 : 0);
    } while (number >>= 7);
    return end;
}

// A field's tag, and then its value or its length.
static void insert_head(ep_message *message, size_t at, int field, int wire, uint64_t number) {
    uint8_t head[2 * LONGEST_VARINT], *end = spell(head, (uint64_t)field << 3 | wire);
    if (wire != WIRE_FIXED32) end = spell(end, number);
    insert(message, at, head, (size_t)(end - head));
}

void ep_put_int(ep_message *message, int field, int64_t value) {
    insert_head(message, message->size, field, WIRE_VARINT, (uint64_t)value);
}

void ep_put_float(ep_message *message, int field, float value) {
    insert_head(message, message->size, field, WIRE_FIXED32, 0);
    insert(message, message->size, &value, sizeof value);
}

void ep_put_bytes(ep_message *message, int field, const void *bytes, size_t size) {
    insert_head(message, message->size, field, WIRE_BYTES, size);
    insert(message, message->size, bytes, size);
}

void ep_put_text(ep_message *message, int field, const char *text) {
    ep_put_bytes(message, field, text, strlen(text));
}

void ep_enclose(ep_message *message, int field, size_t start) {
    insert_head(message, start, field, WIRE_BYTES, message->size - start);
}
