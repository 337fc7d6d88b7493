// Changes one field of a protobuf message, at any depth, and mends the lengths around it. It knows no schema.
#include <string.h>

#include "base/status.h"
#include "fuzzing.h"

#define MAX_FIELDS 4096
#define MAX_DEPTH 16
#define MAX_BYTES (1 << 16)

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };

// The tag is from `start` to `after_tag`, any length from there to `value`, and the value from there to `end`.
typedef struct field {
    size_t start, after_tag, value, end;
    uint64_t tag;
    int parent; // -1 at the top
    bool is_leaf;
} field;

typedef struct message {
    uint8_t *bytes;
    size_t size, room;
    field fields[MAX_FIELDS];
    int count;
} message;

static bool read_varint(const uint8_t *bytes, size_t *at, size_t end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && *at < end; shift += 7) {
        *value |= (uint64_t)(bytes[*at] & 127) << shift;
        if (bytes[(*at)++] < 128) return true;
    }
    return false;
}

static size_t write_varint(uint64_t value, uint8_t *bytes) {
    size_t size = 0;
    for (; value >= 128; value >>= 7) bytes[size++] = value | 128;
    bytes[size] = value;
    return size + 1;
}

// Whatever parses as a message is taken for one.
static bool find_fields(message *m, size_t at, size_t end, int parent, int depth) {
    while (at < end) {
        field found = {.start = at, .parent = parent, .is_leaf = true};
        uint64_t length = 0;
        if (m->count == MAX_FIELDS || !read_varint(m->bytes, &at, end, &found.tag) || found.tag < 8) return false;
        found.after_tag = found.value = at;
        int type = found.tag % 8;
        if ((type == VARINT || type == DELIMITED) && !read_varint(m->bytes, &at, end, &length)) return false;
        if (type == DELIMITED) found.value = at;
        if (type != DELIMITED) length = type == VARINT ? 0 : type == FIXED32 ? 4 : type == FIXED64 ? 8 : UINT64_MAX;
        if (length > end - at) return false;
        found.end = at += length;
        int index = m->count++;
        if (type == DELIMITED && length && depth < MAX_DEPTH)
            found.is_leaf = !find_fields(m, found.value, at, index, depth + 1);
        if (found.is_leaf) m->count = index + 1;
        m->fields[index] = found;
    }
    return true;
}

// Replaces bytes that lie in the value of field `parent`.
static void replace(message *m, int parent, size_t start, size_t end, const uint8_t *with, size_t size) {
    if (m->size + size + 10 * MAX_DEPTH > m->room) return;
    for (int64_t growth = 0;; parent = m->fields[parent].parent) {
        static uint8_t length[10];
        memmove(m->bytes + start + size, m->bytes + end, m->size - end);
        memcpy(m->bytes + start, with, size);
        m->size = m->size + size - (end - start);
        growth += (int64_t)size - (int64_t)(end - start);
        if (parent < 0) return;
        const field *outer = &m->fields[parent];
        start = outer->after_tag;
        end = outer->value;
        size = write_varint(outer->end - outer->value + growth, length);
        with = length;
    }
}

static uint64_t draw(uint64_t *state, uint64_t count) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % count;
}

static int64_t telling_integer(uint64_t *state) {
    static const int64_t extremes[] = {INT32_MAX,        INT32_MIN,        INT64_MAX, INT64_MIN, INT64_C(1) << 32,
                                       INT64_C(1) << 40, INT64_C(1) << 62, 65536,     255};
    return draw(state, 5) ? (int64_t)draw(state, 3 + 10 * draw(state, 3)) - (int64_t)draw(state, 3)
                          : extremes[draw(state, FR_COUNT_OF(extremes))];
}

static size_t change_value(const message *m, const field *chosen, uint64_t *state, uint8_t *value) {
    size_t size = chosen->end - chosen->value;
    int64_t integer = telling_integer(state);
    if (chosen->tag % 8 == VARINT) return write_varint(integer, value);
    memcpy(value, m->bytes + chosen->value, size);
    size_t width = size % 8 || draw(state, 2) ? 4 : 8; // raw data is often a shape, indices or scales
    if (size >= width && size % width == 0 && draw(state, 4)) {
        float real = (float)integer / 2;
        memcpy(value + draw(state, size / width) * width, width == 4 && draw(state, 2) ? (void *)&real : &integer,
               width);
        return size;
    }
    if (chosen->tag % 8 == DELIMITED) return LLVMFuzzerMutate(value, size, size + 16);
    LLVMFuzzerMutate(value, size, size);
    return size;
}

static void mutate(message *m, uint64_t *state) {
    static uint8_t value[MAX_BYTES + 16];
    const field *chosen = &m->fields[draw(state, m->count)];
    for (int tries = 0; tries < 2 && chosen->tag % 8 != VARINT; tries++) chosen = &m->fields[draw(state, m->count)];
    uint64_t action = draw(state, chosen->is_leaf ? 12 : 3);
    if (action >= 3) {
        int parent = chosen->tag % 8 == DELIMITED ? (int)(chosen - m->fields) : chosen->parent;
        replace(m, parent, chosen->value, chosen->end, value, change_value(m, chosen, state, value));
        return;
    }
    // Dropped, doubled, or replaced by another field of its kind.
    const field *source = action == 2 ? &m->fields[draw(state, m->count)] : chosen;
    while (source->tag != chosen->tag) source = &m->fields[(source - m->fields + 1) % m->count];
    size_t size = action ? source->end - source->start : 0;
    memcpy(value, m->bytes + source->start, size);
    replace(m, chosen->parent, chosen->start, action == 1 ? chosen->start : chosen->end, value, size);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    static message m;
    uint64_t state = seed;
    m.bytes = data;
    m.size = size;
    m.room = max_size;
    m.count = 0;
    if (size > MAX_BYTES || !find_fields(&m, 0, size, -1, 0) || !m.count) return LLVMFuzzerMutate(data, size, max_size);
    mutate(&m, &state);
    return m.size;
}
