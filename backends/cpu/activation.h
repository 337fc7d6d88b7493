// The functions of one value that can be applied as a kernel stores its results.
#ifndef CPU_ACTIVATION_H
#define CPU_ACTIVATION_H

#include "graph/graph.h"

typedef enum cpu_activation_kind {
    CPU_IDENTITY,
    CPU_CLAMP,        // to [alpha, beta]
    CPU_LEAKY_RELU,   // with slope alpha
    CPU_HARD_SIGMOID, // alpha * x + beta, clamped to [0, 1]
    CPU_HARD_SWISH,   // x times the above
    CPU_SIGMOID,
    CPU_SWISH, // x * sigmoid(alpha * x)
    CPU_TANH,
    CPU_GELU,
    CPU_GELU_TANH,
} cpu_activation_kind;

typedef struct cpu_activation {
    cpu_activation_kind kind;
    float alpha, beta;
} cpu_activation;

// Whether the node is such a function of its first input, with any other inputs constant.
bool fr_cpu_activation_of(const fr_node *node, cpu_activation *activation);

#endif
