// Keeping quantised activations as bytes, in the form that integer kernels read.
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

// Adding this to an int8 value and to its zero point gives uint8 values with the same meaning.
#define SIGNED_OFFSET 128
// Between these, a byte times a scale is 0 or a normal float32 number.
#define MIN_SCALE 1e-30
#define MAX_SCALE 1e30

// Whether the node is `op` of an activation, with a scalar for its scale.
static bool is_per_tensor(const fr_node *node, fr_opcode op, double *zero) {
    return fr_match_byte_quantiser(node, op, &(double){0}, zero) && node->inputs[1]->shape.rank == 0 &&
           !ferrule_node_int(node, "block_size", 0) && (op == OP_QuantizeLinear || !node->inputs[0]->weight);
}

static fr_edge *emit_unsigned(fr_builder *builder, const fr_node *quantiser, fr_edge *input, double signed_zero) {
    return FR_EMIT(builder, quantiser->opcode, input, quantiser->inputs[1],
                   fr_emit_scalar(builder, FERRULE_UINT8, signed_zero + SIGNED_OFFSET));
}

bool fr_rewrite_signed_activation(fr_builder *builder, fr_node *node) {
    const fr_edge *bytes = node->outputs[0];
    double zero;
    if (bytes->type.dtype != FERRULE_INT8 || bytes->is_output || !is_per_tensor(node, OP_QuantizeLinear, &zero))
        return false;
    for (int i = 0; i < bytes->use_count; i++) {
        if (!is_per_tensor(bytes->uses[i], OP_DequantizeLinear, &(double){0})) return false;
    }
    fr_edge *raised = emit_unsigned(builder, node, node->inputs[0], zero);
    for (int i = 0; i < bytes->use_count; i++) {
        fr_node *reader = bytes->uses[i];
        is_per_tensor(reader, OP_DequantizeLinear, &zero);
        fr_emit_result(builder, reader, 0, emit_unsigned(builder, reader, raised, zero));
    }
    return true;
}

// ---- Operators that only select elements ----

// Whether each element of the result is an element of the first input, or for Concat of any input. MaxPool selects the
// same one among bytes as among their values, unless a window has only padding, as a dilated one can.
static bool selects_elements(const fr_node *node) {
    if (!node || !fr_is_plain(node, node->opcode) || node->output_count != 1) return false;
    if (!fr_node_is(node, OP_MaxPool))
        return fr_node_is(node, OP_Concat) || fr_node_is(node, OP_Transpose) || fr_node_is(node, OP_Flatten) ||
               fr_node_is(node, OP_Reshape);
    size_t axes = 0, pad_count = 0, dilation_count = 0;
    const int64_t *kernel = ferrule_node_ints(node, "kernel_shape", &axes);
    const int64_t *pads = ferrule_node_ints(node, "pads", &pad_count);
    const int64_t *dilations = ferrule_node_ints(node, "dilations", &dilation_count);
    bool fits = kernel && axes > 0;
    for (size_t i = 0; fits && pads && i < pad_count; i++) fits = pads[i] < kernel[i % axes];
    for (size_t i = 0; fits && dilations && i < dilation_count; i++) fits = dilations[i] == 1;
    return fits;
}

// Whether the node is a per-tensor DequantizeLinear whose values are finite, distinct and in the order of its bytes.
static bool keeps_order(const fr_node *node) {
    double scale, zero;
    return is_per_tensor(node, OP_DequantizeLinear, &zero) && fr_edge_scalar(node->inputs[1], &scale) &&
           scale > MIN_SCALE && scale < MAX_SCALE;
}

// QuantizeLinear of DequantizeLinear of `bytes`, which is `bytes` itself if their parameters agree.
static fr_edge *emit_requantised(fr_builder *builder, fr_edge *bytes, const fr_node *from, const fr_node *to) {
    double scales[2], zeros[2];
    fr_match_byte_quantiser(from, OP_DequantizeLinear, &scales[0], &zeros[0]);
    fr_match_byte_quantiser(to, OP_QuantizeLinear, &scales[1], &zeros[1]);
    if (scales[0] == scales[1] && zeros[0] == zeros[1] && from->inputs[0]->type.dtype == to->outputs[0]->type.dtype)
        return bytes;
    fr_edge *floats = FR_EMIT(builder, OP_DequantizeLinear, bytes, from->inputs[1], fr_node_input(from, 2));
    return FR_EMIT(builder, OP_QuantizeLinear, floats, to->inputs[1],
                   fr_emit_scalar(builder, to->outputs[0]->type.dtype, zeros[1]));
}

bool fr_rewrite_selected_bytes(fr_builder *builder, fr_node *node) {
    if (!is_per_tensor(node, OP_QuantizeLinear, &(double){0})) return false;
    const fr_edge *floats = node->inputs[0];
    const fr_node *selects = floats->producer;
    if (floats->use_count != 1 || floats->is_output || !selects_elements(selects)) return false;
    const bool joins = fr_node_is(selects, OP_Concat);
    for (int i = 0; i < (joins ? selects->input_count : 1); i++)
        if (!keeps_order(selects->inputs[i]->producer)) return false;
    fr_edge **inputs = fr_builder_need(
        builder, fr_arena_copy(&builder->graph->arena, selects->inputs, selects->input_count, sizeof(fr_edge *)));
    if (!inputs) return false;
    // Requantising comes after pooling, which leaves fewer elements, and before a Concat, whose inputs may differ.
    const fr_node *first = inputs[0]->producer;
    inputs[0] = first->inputs[0];
    for (int i = 0; joins && i < selects->input_count; i++) {
        const fr_node *from = selects->inputs[i]->producer;
        inputs[i] = emit_requantised(builder, from->inputs[0], from, node);
    }
    for (int i = 0; i < selects->attribute_count; i++) fr_with_attribute(builder, &selects->attributes[i]);
    fr_edge *bytes = fr_emit_edge(builder, selects->opcode, inputs, selects->input_count);
    fr_emit_result(builder, node, 0, joins ? bytes : emit_requantised(builder, bytes, first, node));
    return true;
}

// ---- Residuals ----

bool fr_rewrite_quantised_add(fr_builder *builder, fr_node *node) {
    if (!fr_is_plain(node, OP_Add)) return false;
    fr_edge *floats[] = {node->inputs[0], node->inputs[1]};
    for (int i = 0; i < 2; i++) {
        const fr_node *source = floats[i]->producer;
        if (fr_is_byte_quantiser(source, OP_DequantizeLinear) && !source->inputs[0]->weight)
            floats[i] = fr_emit_copy(builder, source, source->inputs);
    }
    if (floats[0] == node->inputs[0] && floats[1] == node->inputs[1]) return false;
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_Add, floats[0], floats[1]));
    return true;
}
