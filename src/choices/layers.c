// Finding a model's layers.
#include "base/log.h"
#include "choices/choices.h"
#include "passes/steps.h"

bool fr_node_can_be_layer(const fr_node *node) {
    switch (node->opcode) {
    case OP_MatMul:
    case OP_Gemm:
    case OP_Conv:
    case OP_ConvTranspose:
    case OP_RNN:
    case OP_GRU:
    case OP_LSTM:
    case OP_DeformConv:
    case OP_CausalConvWithState:
    case OP_GroupedMatMul:
    case OP_LinearAttention:
    case OP_PREVIEW_FlexAttention:
    case OP_MS_FusedConv:
    case OP_MS_FusedGemm:
    case OP_MS_FusedMatMul:
    case OP_MS_TransposeMatMul:
    case OP_MS_Attention:
    case OP_Attention:
    case OP_MS_GroupQueryAttention:
    case OP_MS_MultiHeadAttention: return true;
    case OP_Einsum: return node->input_count > 1;
    default: return false;
    }
}

// A backend may widen 16-bit floats, and their products then follow the choices too.
static bool may_multiply_in_float32(ferrule_dtype dtype) {
    return !dtype || dtype == FERRULE_FLOAT32 || dtype == FERRULE_FLOAT16 || dtype == FERRULE_BFLOAT16;
}

static fr_status add_layers(const fr_graph *graph, fr_node_list *nodes) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        const fr_edge *operand = fr_node_input(node, 0);
        if (fr_node_can_be_layer(node) && operand && may_multiply_in_float32(operand->type.dtype))
            FR_NEED(FR_PUSH(NULL, *nodes, node));
        for (int i = 0; i < node->attribute_count; i++)
            if (fr_body_at(node, i)) FR_TRY(add_layers(fr_body_at(node, i), nodes));
    }
    return NULL;
}

fr_status fr_layers_find(const fr_graph *model, fr_layers *layers) {
    *layers = (fr_layers){0};
    FR_TRY(fr_graph_clone(model, &layers->graph));
    bool was_muted = fr_log_mute(true); // the model's warnings were given when it was opened
    fr_status status = fr_infer_types(layers->graph);
    fr_log_mute(was_muted);
    FR_TRY(status);
    FR_TRY(fr_estimate_shapes(layers->graph, NULL));
    return add_layers(layers->graph, &layers->nodes);
}

void fr_layers_free(fr_layers *layers) {
    fr_graph_free(layers->graph);
    fr_free(layers->nodes.items);
    *layers = (fr_layers){0};
}
