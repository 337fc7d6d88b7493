// Names of operators that the compiler checks: OP_Add, or with a prefix for the domain, OP_MS_Gelu for com.microsoft.
// The build finds them in the descriptors of src/ops; see cmake/opcodes.cmake.
#ifndef FR_GRAPH_OPCODE_H
#define FR_GRAPH_OPCODE_H

#include <stdbool.h>

#include "opcode_list.h"

#define FR_OPCODE_ENUMERATOR(code, domain, name) OP_##code,
typedef enum fr_opcode { OP_UNKNOWN, FR_FOR_EACH_OPCODE(FR_OPCODE_ENUMERATOR) OP_COUNT } fr_opcode;

// OP_UNKNOWN if Ferrule has no such operator. `domain` is "" for ONNX's own.
fr_opcode fr_opcode_find(const char *domain, const char *name);
// The domain of the operators that only Ferrule's own passes make. fr_opcode_find does not find them, so a model that
// names one has an unknown operator.
#define FR_INNER "ferrule"
bool fr_opcode_is_inner(fr_opcode opcode);
const char *fr_opcode_domain(fr_opcode opcode);
const char *fr_opcode_name(fr_opcode opcode);

// A converter's `ops`: FR_OPS(Add, Sub) is "Add Sub ". It takes up to 16 names; for more, write it twice in a row.
#define FR_OPS(...) FR_OPS_JOIN(__VA_ARGS__, , , , , , , , , , , , , , , , , , )
#define FR_OPS_JOIN(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, more, ...)                                   \
    FR_OP_NAME_##a FR_OP_NAME_##b FR_OP_NAME_##c FR_OP_NAME_##d FR_OP_NAME_##e FR_OP_NAME_##f FR_OP_NAME_##g     \
        FR_OP_NAME_##h FR_OP_NAME_##i FR_OP_NAME_##j FR_OP_NAME_##k FR_OP_NAME_##l FR_OP_NAME_##m FR_OP_NAME_##n \
            FR_OP_NAME_##o FR_OP_NAME_##p FR_OPS_AT_MOST_16##more
#define FR_OP_NAME_ ""
#define FR_OPS_AT_MOST_16 ""

#endif
