#include "cpu/activation.h"

#include <math.h>
#include <string.h>

#include "ops/parameters.h"

static bool clip_of(const fr_node *node, cpu_activation *activation) {
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && !fr_edge_tensor(node->inputs[i])) return false;
    fr_edge_call call;
    double low, high;
    fr_status status = fr_clip_bounds_of(fr_call_from_edges(&call, node), &low, &high);
    bool known = !status && !isnan(low) && !isnan(high);
    ferrule_status_free(status);
    if (known) *activation = (cpu_activation){CPU_CLAMP, (float)low, (float)high};
    return known;
}

bool fr_cpu_activation_of(const fr_node *node, cpu_activation *activation) {
    if (fr_node_is(node, "Clip")) return clip_of(node, activation);
    if (fr_node_is(node, "Relu"))
        *activation = (cpu_activation){CPU_CLAMP, 0, INFINITY};
    else if (fr_node_is(node, "LeakyRelu"))
        *activation = (cpu_activation){CPU_LEAKY_RELU, ferrule_node_float(node, "alpha", 0.01f)};
    else if (fr_node_is(node, "HardSigmoid"))
        *activation = (cpu_activation){CPU_HARD_SIGMOID, ferrule_node_float(node, "alpha", 0.2f),
                                       ferrule_node_float(node, "beta", 0.5f)};
    else if (fr_node_is(node, "HardSwish"))
        *activation = (cpu_activation){CPU_HARD_SWISH, 1.0f / 6, 0.5f};
    else if (fr_node_is(node, "Sigmoid"))
        *activation = (cpu_activation){CPU_SIGMOID};
    else if (fr_node_is(node, "Swish"))
        *activation = (cpu_activation){CPU_SWISH, ferrule_node_float(node, "alpha", 1)};
    else if (fr_node_is(node, "Tanh"))
        *activation = (cpu_activation){CPU_TANH};
    else if (fr_node_is(node, "Gelu"))
        *activation = (cpu_activation){
            strcmp(ferrule_node_string(node, "approximate", "none"), "tanh") ? CPU_GELU : CPU_GELU_TANH};
    else
        return false;
    return true;
}
