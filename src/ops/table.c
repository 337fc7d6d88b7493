// Finding descriptors.
#include "ops/op.h"

#define DECLARE(code, domain, name) extern const fr_op fr_op_##code;
#define ADDRESS(code, domain, name) &fr_op_##code,
FR_FOR_EACH_OPCODE(DECLARE)
static const fr_op *const descriptors[OP_COUNT] = {NULL, FR_FOR_EACH_OPCODE(ADDRESS)};

const fr_op *fr_op_of(fr_opcode opcode) {
    return descriptors[opcode];
}

const fr_op *fr_op_version(fr_opcode opcode, int opset) {
    const fr_op *op = descriptors[opcode];
    if (!op || opset < op->since) return NULL;
    for (const fr_change *change = op->history; change && change->opset; change++) {
        if (opset < change->opset && change->old) return change->old;
    }
    return op;
}

const fr_op *fr_op_find(const char *domain, const char *name, int opset) {
    return fr_op_version(fr_opcode_find(domain, name), opset);
}
