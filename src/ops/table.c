// Finding descriptors: an index over every family, built once in static memory.
#include <pthread.h>
#include <string.h>

#include "ops/op.h"

#define FR_FAMILY(name) extern const fr_op fr_##name##_ops[];
#include "ops/families.h"
#undef FR_FAMILY

static const fr_op *const families[] = {
#define FR_FAMILY(name) fr_##name##_ops,
#include "ops/families.h" // NOLINT(readability-duplicate-include)
#undef FR_FAMILY
    NULL,
};

enum { MAX_DESCRIPTORS = 1024, SLOT_COUNT = 2 * MAX_DESCRIPTORS };

static const fr_op *descriptors[MAX_DESCRIPTORS];
static size_t descriptor_count;
static const fr_op *slots[SLOT_COUNT]; // open addressing by name, so an operator's versions lie in one run
static pthread_once_t indexed = PTHREAD_ONCE_INIT;

static size_t first_slot(const char *name) {
    size_t hash = 0;
    for (; *name; name++) hash = hash * 31 + (unsigned char)*name;
    return hash % SLOT_COUNT;
}

static void build_index(void) {
    for (const fr_op *const *family = families; *family; family++) {
        for (const fr_op *op = *family; op->name && descriptor_count < MAX_DESCRIPTORS; op++) {
            descriptors[descriptor_count++] = op;
            size_t slot = first_slot(op->name);
            while (slots[slot]) slot = (slot + 1) % SLOT_COUNT;
            slots[slot] = op;
        }
    }
}

const fr_op *fr_op_find(const char *domain, const char *name, int opset) {
    pthread_once(&indexed, build_index);
    const fr_op *best = NULL;
    for (size_t slot = first_slot(name); slots[slot]; slot = (slot + 1) % SLOT_COUNT) {
        const fr_op *op = slots[slot];
        if (op->since > opset || (best && best->since > op->since)) continue;
        if (strcmp(op->name, name) == 0 && strcmp(op->domain ? op->domain : "", domain) == 0) best = op;
    }
    return best;
}

const fr_op *fr_op_at(size_t index) {
    pthread_once(&indexed, build_index);
    return index < descriptor_count ? descriptors[index] : NULL;
}
