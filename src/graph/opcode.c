#include "graph/opcode.h"

#include <pthread.h>
#include <string.h>

#define ROW(code, domain, name) {domain, name},
static const struct { const char *domain, *name; } names[OP_COUNT] = {{"", ""}, FR_FOR_EACH_OPCODE(ROW)};

// An index by name, with open addressing. An empty slot holds OP_UNKNOWN.
enum { SLOT_COUNT = 4 * OP_COUNT };
static fr_opcode slots[SLOT_COUNT];

static size_t find_slot(const char *domain, const char *name) {
    size_t slot = 0;
    for (const char *c = name; *c; c++) slot = slot * 31 + (unsigned char)*c;
    for (slot %= SLOT_COUNT; slots[slot]; slot = (slot + 1) % SLOT_COUNT) {
        if (strcmp(names[slots[slot]].name, name) == 0 && strcmp(names[slots[slot]].domain, domain) == 0) break;
    }
    return slot;
}

static void build_index(void) {
    for (fr_opcode code = OP_UNKNOWN + 1; code < OP_COUNT; code++) {
        if (!fr_opcode_is_inner(code)) slots[find_slot(names[code].domain, names[code].name)] = code;
    }
}

fr_opcode fr_opcode_find(const char *domain, const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build_index);
    return slots[find_slot(domain, name)];
}

bool fr_opcode_is_inner(fr_opcode opcode) {
    return strcmp(names[opcode].domain, FR_INNER) == 0;
}

const char *fr_opcode_domain(fr_opcode opcode) {
    return names[opcode].domain;
}

const char *fr_opcode_name(fr_opcode opcode) {
    return names[opcode].name;
}
