// Control flow. The runtime runs the bodies, and their types are inferred with the graph's.
#include "ops/op.h"

#define CONTROL(op_name, opset, least, most)                                                                           \
    {                                                                                                                  \
        .name = (op_name), .since = (opset), .min_inputs = (least), .max_inputs = (most), .max_outputs = FR_ANY_COUNT, \
        .flags = FR_OP_CONTROL                                                                                         \
    }

const fr_op fr_control_ops[] = {
    CONTROL("If", 1, 1, 1),
    CONTROL("Loop", 1, 0, FR_ANY_COUNT),
    CONTROL("Scan", 8, 0, FR_ANY_COUNT), // its first input, the lengths of the sequences, is optional
    CONTROL("Scan", 9, 1, FR_ANY_COUNT),
    {0},
};
