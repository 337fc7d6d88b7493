#include "cpu/converters/quantisers.h"

#include "cpu/kernels/gemm.h"
#include "rewrites/quantised.h"

// Within this range, a scale and its inverse are both normal float32 numbers.
#define MIN_SCALE 1e-30f
#define MAX_SCALE 1e30f

static bool has_channel_scales(const fr_node *node, int axis) {
    fr_quantisation layout;
    fr_status status = fr_quantisation_of(node, &node->inputs[0]->shape, &node->inputs[1]->shape, &layout);
    bool fits =
        !status && (layout.granularity == FR_PER_TENSOR || (layout.granularity == FR_PER_AXIS && layout.axis == axis));
    ferrule_status_free(status);
    return fits;
}

fr_status fr_cpu_match_quantiser(cpu_lowering *lowering, const fr_node *node, fr_opcode op, int axis,
                                 cpu_quantiser *q) {
    *q = (cpu_quantiser){0};
    if (!fr_is_byte_quantiser(node, op) || !has_channel_scales(node, axis)) return NULL;
    const fr_edge *zero = fr_node_input(node, 2);
    const int64_t count = fr_shape_count(&node->inputs[1]->shape);
    cpu_constant zeros = {&(uint8_t){0}};
    if (zero && fr_shape_count(&zero->shape) != count) return NULL;
    if (zero) FR_TRY(fr_cpu_read_constant(lowering, zero, &zeros));
    FR_TRY(fr_cpu_read_constant(lowering, node->inputs[1], &q->scale));
    const uint8_t *bytes = zeros.elements;
    for (int64_t n = 0; n < count; n++)
        if (bytes[n * zeros.step] != bytes[0] || !(cpu_scale_at(q, n) > MIN_SCALE && cpu_scale_at(q, n) < MAX_SCALE))
            return NULL;
    q->is_signed = (op == OP_QuantizeLinear ? node->outputs[0] : node->inputs[0])->type.dtype == FERRULE_INT8;
    q->zero = q->is_signed ? (int8_t)bytes[0] : bytes[0];
    q->node = node;
    return NULL;
}

float *fr_cpu_channel_scales(cpu_lowering *lowering, const cpu_quantiser *q, int64_t channels) {
    float *scales = fr_arena_alloc(lowering->arena, channels + CPU_MAX_LANES, sizeof *scales);
    for (int64_t n = 0; scales && n < channels; n++) scales[n] = cpu_scale_at(q, n);
    return scales;
}
