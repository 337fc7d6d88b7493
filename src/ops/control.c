// Control flow. The runtime runs the bodies, and their types are inferred with the graph's.
#include "ops/parameters.h"

enum { BATCHED = 1 };

bool fr_scan_is_batched(const fr_node *node) {
    const fr_op *op = fr_op_version(node->opcode, node->opset); // node->op is NULL if the node is left to a fallback
    return !op || op->variant == BATCHED;
}

#define CONTROL(least, most) FR_INPUTS(least, most), .max_outputs = FR_ANY_COUNT, .flags = FR_OP_CONTROL

FR_OPERATOR(If, 1, CONTROL(1, 1), FR_ATTRIBUTES({"else_branch", ATTR_GRAPH}, {"then_branch", ATTR_GRAPH}),
            FR_HISTORY({16, FR_EXTENDED}));
FR_OPERATOR(Loop, 1, CONTROL(0, FR_ANY_COUNT), FR_ATTRIBUTES({"body", ATTR_GRAPH}), FR_HISTORY({16, FR_EXTENDED}));
// At opset 8 its first input, the lengths of the sequences, is optional.
FR_OPERATOR(
    Scan, 8, CONTROL(1, FR_ANY_COUNT),
    FR_ATTRIBUTES({"body", ATTR_GRAPH}, {"directions", ATTR_SWITCHES, .until = 9}, {"num_scan_inputs", ATTR_INT},
                  {"scan_input_axes", ATTR_INTS, .since = 9}, {"scan_input_directions", ATTR_SWITCHES, .since = 9},
                  {"scan_output_axes", ATTR_INTS, .since = 9}, {"scan_output_directions", ATTR_SWITCHES, .since = 9}),
    FR_HISTORY({9, FR_REDEFINED, .old = &(fr_op){CONTROL(0, FR_ANY_COUNT), .variant = BATCHED}}, {11, FR_EXTENDED}));
