// Writing a protobuf message. A zeroed struct is empty, and a failed allocation is remembered for the end.
#ifndef EP_MESSAGE_H
#define EP_MESSAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ep_message {
    uint8_t *bytes; // for free()
    size_t size, capacity;
    bool failed;
} ep_message;

void ep_put_int(ep_message *message, int field, int64_t value);
void ep_put_float(ep_message *message, int field, float value);
void ep_put_bytes(ep_message *message, int field, const void *bytes, size_t size);
void ep_put_text(ep_message *message, int field, const char *text);
// Makes all that was put since the message's size was `start` into one field.
void ep_enclose(ep_message *message, int field, size_t start);

#endif
