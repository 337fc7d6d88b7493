// The functions of one value that can be applied as a kernel stores its results.
#ifndef FR_OPS_ACTIVATION_H
#define FR_OPS_ACTIVATION_H

#include "graph/graph.h"

typedef enum fr_activation_kind {
    FR_ACT_IDENTITY,
    FR_ACT_CLAMP,        // to [alpha, beta]
    FR_ACT_LEAKY_RELU,   // with slope alpha
    FR_ACT_HARD_SIGMOID, // alpha * x + beta, clamped to [0, 1]
    FR_ACT_HARD_SWISH,   // x times the above
    FR_ACT_SIGMOID,
    FR_ACT_SWISH, // x * sigmoid(alpha * x)
    FR_ACT_TANH,
    FR_ACT_GELU,
    FR_ACT_GELU_TANH,
} fr_activation_kind;

typedef struct fr_activation {
    fr_activation_kind kind;
    float alpha, beta;
} fr_activation;

// Whether the node is such a function of its first input, with any other inputs constant.
bool fr_activation_of(const fr_node *node, fr_activation *activation);

#endif
