#include "ops/activation.h"

#include <math.h>
#include <string.h>

#include "ops/parameters.h"

static bool clip_of(const fr_node *node, fr_activation *activation) {
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && !fr_edge_tensor(node->inputs[i])) return false;
    fr_edge_call call;
    double low, high;
    fr_status status = fr_clip_bounds_of(fr_call_from_edges(&call, node), &low, &high);
    bool known = !status && !isnan(low) && !isnan(high);
    ferrule_status_free(status);
    if (known) *activation = (fr_activation){FR_ACT_CLAMP, (float)low, (float)high};
    return known;
}

bool fr_activation_of(const fr_node *node, fr_activation *activation) {
    if (fr_node_is(node, OP_Clip)) return clip_of(node, activation);
    if (fr_node_is(node, OP_Relu))
        *activation = (fr_activation){FR_ACT_CLAMP, 0, INFINITY};
    else if (fr_node_is(node, OP_LeakyRelu))
        *activation = (fr_activation){FR_ACT_LEAKY_RELU, fr_node_number(node, "alpha")};
    else if (fr_node_is(node, OP_HardSigmoid))
        *activation = (fr_activation){FR_ACT_HARD_SIGMOID, fr_node_number(node, "alpha"), fr_node_number(node, "beta")};
    else if (fr_node_is(node, OP_HardSwish))
        *activation = (fr_activation){FR_ACT_HARD_SWISH, 1.0f / 6, 0.5f};
    else if (fr_node_is(node, OP_Sigmoid))
        *activation = (fr_activation){FR_ACT_SIGMOID};
    else if (fr_node_is(node, OP_Swish))
        *activation = (fr_activation){FR_ACT_SWISH, fr_node_number(node, "alpha")};
    else if (fr_node_is(node, OP_Tanh))
        *activation = (fr_activation){FR_ACT_TANH};
    else if (fr_node_is(node, OP_Gelu))
        *activation = (fr_activation){
            strcmp(ferrule_node_string(node, "approximate", "none"), "tanh") ? FR_ACT_GELU : FR_ACT_GELU_TANH};
    else
        return false;
    return true;
}
