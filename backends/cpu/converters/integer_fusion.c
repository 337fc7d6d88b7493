#include "cpu/converters/integer_fusion.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/quantisers.h"

// Three terms up to this size have a sum within the range of int32.
#define MAX_TERM 0x1p29f

static void advance(cpu_lowering *lowering, cpu_fusion *fusion, const fr_node *node) {
    fr_cpu_absorb(lowering, node);
    fusion->result = node->outputs[0];
}

static const fr_node *next_node(const cpu_lowering *lowering, const fr_node *node) {
    return fr_cpu_sole_reader(lowering, node->outputs[0]);
}

// ---- The limits of the result ----

// Whether x * (1 / scale) will not do for x / scale. The two round differently at a tie between quantised values, and
// ties are common only if the scale has few significant bits. A power of two has an exact inverse. Among a scale for
// each channel a few are like that by chance, so only the first is asked.
static bool needs_division(const cpu_quantiser *q) {
    float fraction = frexpf(cpu_scale_at(q, 0), &(int){0}), digits = ldexpf(fraction, FLT_MANT_DIG - CHAR_BIT);
    return digits == floorf(digits) && fraction != 0.5f;
}

// The value's byte in this channel, as a uint8.
static uint8_t byte_of(const cpu_quantiser *q, int64_t channel, float value) {
    float byte = value / cpu_scale_at(q, channel);
    if (!(fabsf(byte) < 2 * UINT8_MAX)) return byte > 0 ? UINT8_MAX : 0;
    return (uint8_t)fr_clamp((int)rintf(byte) + q->zero + (q->is_signed ? CPU_SIGN_BIT : 0), 0, UINT8_MAX);
}

// Folds a clamp into the limits of the quantiser that follows it.
static fr_status set_range(cpu_lowering *lowering, const cpu_quantiser *q, fr_activation clamp,
                           cpu_integer_fusion *fused) {
    const int64_t channels = fused->fusion.channels, padded = channels + CPU_MAX_PANEL_WIDTH;
    uint8_t *lowest = fr_arena_alloc(lowering->arena, 2, padded), flip = q->is_signed ? CPU_SIGN_BIT : 0;
    FR_NEED(lowest);
    uint8_t *highest = lowest + padded;
    memset(lowest, byte_of(q, 0, clamp.alpha), channels);
    memset(highest, byte_of(q, 0, clamp.beta), channels);
    for (int64_t n = 1; q->scale.step && n < channels; n++) {
        lowest[n] = byte_of(q, n, clamp.alpha);
        highest[n] = byte_of(q, n, clamp.beta);
    }
    fused->terms.range = (cpu_byte_range){(uint8_t)(q->zero + flip), flip, lowest, highest};
    return NULL;
}

static const fr_activation no_clamp = {FR_ACT_CLAMP, -INFINITY, INFINITY};

// ---- Quantised residuals ----

// Matches an Add of the fusion's result and a DequantizeLinear that is still to be lowered and has no other reader.
static fr_status match_addend(cpu_lowering *lowering, const cpu_fusion *fusion, const fr_node *add,
                              cpu_quantiser *other) {
    *other = (cpu_quantiser){0};
    const fr_edge *operand = fr_node_is(add, OP_Add) ? fr_cpu_other_operand(fusion, add) : NULL;
    const fr_node *node = operand ? operand->producer : NULL;
    if (!fr_node_is(node, OP_DequantizeLinear) || !fr_cpu_is_ready(lowering, node->inputs[0]) ||
        !fr_shape_equal(&operand->shape, &fusion->result->shape) || fr_cpu_is_absorbed(lowering, node) ||
        next_node(lowering, node) != add)
        return NULL;
    return fr_cpu_match_quantiser(lowering, node, OP_DequantizeLinear, fusion->axis, other);
}

static fr_status take_addend(cpu_lowering *lowering, const cpu_quantiser *other, cpu_addend_place place,
                             cpu_integer_fusion *fused) {
    const float *scale = fr_cpu_channel_scales(lowering, other, fused->fusion.channels);
    FR_NEED(scale);
    fused->terms.addend = (cpu_byte_addend){place, .is_signed = other->is_signed, .zero = other->zero, .scale = scale};
    const fr_node *add = next_node(lowering, other->node);
    fr_cpu_absorb(lowering, other->node);
    advance(lowering, &fused->fusion, add);
    return fr_cpu_rows_view(lowering, other->node->inputs[0], fused->fusion.axis, &fused->addend,
                            &fused->terms.addend.stride);
}

// Absorbs a residual that is added to the floats, and what may follow it.
static fr_status absorb_addend(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    const fr_node *add = fr_cpu_sole_reader(lowering, fusion->result);
    cpu_quantiser other, last;
    FR_TRY(match_addend(lowering, fusion, add, &other));
    if (!other.node || fusion->has_residual) return NULL;
    if (fusion->activation.kind == FR_ACT_IDENTITY) {
        FR_TRY(take_addend(lowering, &other, CPU_ADDEND_BEFORE_ACTIVATION, fused));
        const fr_node *next = next_node(lowering, add);
        if (next && next->outputs[0] && fr_activation_of(next, &fusion->activation)) advance(lowering, fusion, next);
        return NULL;
    }
    FR_TRY(fr_cpu_match_quantiser(lowering, next_node(lowering, add), OP_QuantizeLinear, fusion->axis, &last));
    return last.node ? take_addend(lowering, &other, CPU_ADDEND_AFTER_ACTIVATION, fused) : NULL;
}

// Absorbs a residual that is added to the bytes, as in a QDQ model: DequantizeLinear, Add, any clamp, QuantizeLinear.
static fr_status absorb_rounded_sum(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion ahead = fused->fusion;
    cpu_quantiser own, other, last;
    FR_TRY(fr_cpu_match_quantiser(lowering, fr_cpu_sole_reader(lowering, ahead.result), OP_DequantizeLinear, ahead.axis,
                                  &own));
    if (!own.node || own.scale.step) return NULL;
    ahead.result = own.node->outputs[0];
    const fr_node *add = next_node(lowering, own.node);
    FR_TRY(match_addend(lowering, &ahead, add, &other));
    if (!other.node) return NULL;
    const fr_node *next = next_node(lowering, add);
    fr_activation clamp;
    const bool clamps = next && fr_activation_of(next, &clamp) && clamp.kind == FR_ACT_CLAMP;
    FR_TRY(fr_cpu_match_quantiser(lowering, clamps ? next_node(lowering, next) : next, OP_QuantizeLinear, ahead.axis,
                                  &last));
    if (!last.node || last.scale.step || other.scale.step ||
        fmaxf(cpu_scale_at(&own, 0), cpu_scale_at(&other, 0)) * 2 * UINT8_MAX > MAX_TERM * cpu_scale_at(&last, 0))
        return NULL;

    const cpu_byte_range *first = &fused->terms.range;
    fused->terms.rounded_sum = (cpu_rounded_sum){
        .lowest = (float)(first->lowest[0] - first->zero),
        .highest = (float)(first->highest[0] - first->zero),
        .offset = (float)(first->zero - first->flip - own.zero),
        .scale = cpu_scale_at(&own, 0),
        .divisor = cpu_scale_at(&last, 0),
    };
    fr_cpu_absorb(lowering, own.node);
    FR_TRY(take_addend(lowering, &other, CPU_ADDEND_AFTER_ROUNDING, fused));
    if (clamps) fr_cpu_absorb(lowering, next);
    advance(lowering, &fused->fusion, last.node);
    return set_range(lowering, &last, clamps ? clamp : no_clamp, fused);
}

// ---- Quantising the result ----

// Divides the scales and the bias by the quantiser's scale, unless that takes one of them out of range.
static fr_status fold_divisor(cpu_lowering *lowering, const cpu_quantiser *q, cpu_integer_fusion *fused, bool *folded) {
    cpu_requantise *terms = &fused->terms;
    const float **vectors[] = {&terms->scale, &terms->bias, &terms->addend.scale};
    const float limits[] = {MAX_TERM / 0x1p31f, MAX_TERM, MAX_TERM / UINT8_MAX};
    const int count = terms->addend.place ? 3 : 2;
    float *quotients[FR_COUNT_OF(vectors)];
    *folded = true;
    for (int i = 0; i < count; i++) {
        FR_NEED(quotients[i] = fr_cpu_channel_vector(lowering, &fused->fusion));
        for (int64_t n = 0; n < fused->fusion.channels; n++) {
            quotients[i][n] = (*vectors[i])[n] / cpu_scale_at(q, n);
            *folded &= fabsf(quotients[i][n]) <= limits[i];
        }
    }
    for (int i = 0; i < count && *folded; i++) *vectors[i] = quotients[i];
    return NULL;
}

static fr_status set_divisor(cpu_lowering *lowering, const cpu_quantiser *q, cpu_integer_fusion *fused) {
    const cpu_fusion *fusion = &fused->fusion;
    const bool is_inverted = !needs_division(q);
    bool folded = false;
    if (is_inverted && fusion->activation.kind == FR_ACT_IDENTITY && !fusion->has_residual && !fused->factor)
        FR_TRY(fold_divisor(lowering, q, fused, &folded));
    if (folded) return NULL;
    float *divisor = fr_cpu_channel_vector(lowering, fusion);
    FR_NEED(fused->terms.divisor = divisor);
    for (int64_t n = 0; n < fusion->channels; n++)
        divisor[n] = is_inverted ? 1 / cpu_scale_at(q, n) : cpu_scale_at(q, n);
    fused->terms.is_inverted = is_inverted;
    return NULL;
}

static fr_status absorb_quantisation(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    cpu_quantiser q;
    FR_TRY(fr_cpu_match_quantiser(lowering, fr_cpu_sole_reader(lowering, fusion->result), OP_QuantizeLinear,
                                  fusion->axis, &q));
    if (!q.node) return NULL;
    fused->terms.result = CPU_OUT_QUANTISED;
    // A clamp lets NaN through, which then becomes the type's lowest value. Only these two can bring one.
    const bool may_be_nan = fusion->has_residual || fused->factor;
    const bool clamps = fusion->activation.kind == FR_ACT_CLAMP && !may_be_nan &&
                        fused->terms.addend.place != CPU_ADDEND_AFTER_ACTIVATION;
    FR_TRY(set_range(lowering, &q, clamps ? fusion->activation : no_clamp, fused));
    if (clamps) fusion->activation.kind = FR_ACT_IDENTITY;
    FR_TRY(set_divisor(lowering, &q, fused));
    advance(lowering, fusion, q.node);
    return q.scale.step || fused->terms.addend.place ? NULL : absorb_rounded_sum(lowering, fused);
}

// ---- The whole chain ----

static fr_status absorb_integer_bias(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    const fr_node *node = fr_cpu_sole_reader(lowering, fusion->result);
    const fr_edge *bias = fr_node_is(node, OP_Add) ? fr_cpu_other_operand(fusion, node) : NULL;
    if (!bias || !bias->weight || !fr_cpu_is_per_channel(fusion, bias)) return NULL;
    cpu_constant given;
    FR_TRY(fr_cpu_read_constant(lowering, bias, &given));
    int32_t *int_bias = fr_arena_alloc(lowering->arena, fusion->channels + CPU_MAX_LANES, sizeof *int_bias);
    FR_NEED(fused->int_bias = int_bias);
    for (int64_t n = 0; n < fusion->channels; n++) int_bias[n] = ((const int32_t *)given.elements)[n * given.step];
    advance(lowering, fusion, node);
    return NULL;
}

fr_status fr_cpu_start_integer_fusion(cpu_lowering *lowering, const fr_node *node, cpu_integer_fusion *fused) {
    const fr_edge *sums = node->outputs[0];
    cpu_fusion *fusion = &fused->fusion;
    *fused = (cpu_integer_fusion){
        .fusion = fr_cpu_fusion_start(sums, fr_node_is(node, OP_ConvInteger) ? 1 : sums->shape.rank - 1)};
    fusion->scales_sums = true;
    FR_TRY(absorb_integer_bias(lowering, fused));
    const fr_node *cast = fr_cpu_sole_reader(lowering, fusion->result);
    if (!fr_node_is(cast, OP_Cast) || cast->outputs[0]->type.dtype != FERRULE_FLOAT32) return NULL;
    advance(lowering, fusion, cast);
    fused->terms.result = CPU_OUT_FLOAT;

    const fr_node *scaling = fr_cpu_sole_reader(lowering, fusion->result);
    const fr_edge *factor = fr_node_is(scaling, OP_Mul) ? fr_cpu_other_operand(fusion, scaling) : NULL;
    if (!factor || factor->weight || !fr_cpu_is_per_channel(fusion, factor)) return NULL;
    fused->factor = factor;
    fusion->result = scaling->outputs[0];
    return NULL;
}

static fr_status absorb_floats(cpu_lowering *lowering, cpu_integer_fusion *fused) {
    cpu_fusion *fusion = &fused->fusion;
    // A computed factor has no known range, so no constant one is multiplied into it.
    FR_TRY(fr_cpu_fuse_readers(lowering, fusion, !fused->factor));
    if (!fusion->bias) FR_NEED(fusion->bias = fr_cpu_channel_vector(lowering, fusion));
    if (!fusion->scale) {
        FR_NEED(fusion->scale = fr_cpu_channel_vector(lowering, fusion));
        for (int64_t n = 0; n < fusion->channels; n++) fusion->scale[n] = 1;
    }
    fused->terms.scale = fusion->scale;
    fused->terms.bias = fusion->bias;
    FR_TRY(absorb_addend(lowering, fused));
    return absorb_quantisation(lowering, fused);
}

fr_status fr_cpu_finish_integer_fusion(cpu_lowering *lowering, const fr_node *node, cpu_integer_fusion *fused) {
    if (fused->terms.result == CPU_OUT_FLOAT) FR_TRY(absorb_floats(lowering, fused));
    if (fr_node_input(node, 2)) FR_TRY(fr_cpu_view(lowering, node->inputs[2], &fused->zero));
    if (fused->factor) FR_TRY(fr_cpu_dense_view(lowering, fused->factor, NULL, &fused->factors));
    return fr_cpu_rows_output(lowering, fused->fusion.result, fused->fusion.axis, &fused->output,
                              &fused->terms.c_stride);
}
