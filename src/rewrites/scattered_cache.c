// ONNX's way to keep a KV cache in a buffer: two TensorScatters, and an Attention with 'nonpad_kv_seqlen' that reads
// their results. The attention takes over the writing, so that a backend can append in place.
#include <string.h>

#include "ops/nn/attention.h"
#include "rewrites/patterns.h"

// The node that writes new positions into `cache`, if it can wait until the attention runs; else NULL.
static const fr_node *writer_of(const fr_edge *cache, const fr_node *attention, const fr_attention_parameters *p) {
    const fr_node *scatter = fr_made_by(cache, OP_TensorScatter);
    if (!scatter) return NULL;
    int64_t axis = ferrule_node_int(scatter, "axis", -2);
    bool has_four_axes = !p->key_heads || (scatter->inputs[0]->shape_is_checked && scatter->inputs[0]->shape.rank == 4);
    if (!has_four_axes || (axis != 2 && axis != -2)) return NULL;
    if (strcmp(ferrule_node_string(scatter, "mode", "linear"), "linear") != 0) return NULL;
    int own_uses = 0;
    for (int i = 0; i < attention->input_count; i++) own_uses += attention->inputs[i] == cache;
    for (int i = 0; i < cache->use_count; i++) {
        if (cache->uses[i]->id < attention->id && !fr_node_is(cache->uses[i], OP_Shape)) return NULL;
    }
    return own_uses == 1 ? scatter : NULL;
}

// A Shape node may come before the attention, so it reads the past, whose shape is the same.
static void hand_over(fr_edge *cache, fr_edge *past, fr_edge *present) {
    for (int i = 0; i < cache->use_count; i++) {
        if (fr_node_is(cache->uses[i], OP_Shape)) cache->uses[i]->inputs[0] = past;
    }
    present->shape = cache->shape;
    fr_edge_replace(cache, present);
}

bool fr_rewrite_scattered_cache(fr_builder *builder, fr_node *node) {
    if (!fr_node_is(node, OP_INNER_Attention)) return false;
    fr_attention_parameters p = fr_attention_parameters_of(node);
    fr_edge *in[FR_ATTENTION_INPUTS], *out[FR_ATTENTION_OUTPUTS];
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) in[i] = fr_node_input(node, i);
    // A norm or a rotation would then apply to the new keys alone.
    if (p.cache != FR_CACHE_CONCAT || p.alignment != FR_ALIGN_END || !in[FR_ATTENTION_LENGTHS] || !in[FR_ATTENTION_K] ||
        in[FR_ATTENTION_PAST_K] || in[FR_ATTENTION_COS] || in[FR_ATTENTION_K_NORM])
        return false;
    const fr_node *writers[] = {writer_of(in[FR_ATTENTION_K], node, &p), writer_of(in[FR_ATTENTION_V], node, &p)};
    if (!writers[0] || !writers[1] || fr_node_input(writers[0], 2) != fr_node_input(writers[1], 2)) return false;

    p.cache = FR_CACHE_AT_LENGTH;
    in[FR_ATTENTION_STARTS] = fr_node_input(writers[0], 2);
    for (int i = 0; i < 2; i++) {
        in[FR_ATTENTION_PAST_K + i] = writers[i]->inputs[0];
        in[FR_ATTENTION_K + i] = writers[i]->inputs[1];
    }
    fr_emit_attention(builder, &p, in, true, out);
    if (builder->status) return false;
    fr_emit_attention_results(builder, node, out);
    for (int i = 0; i < 2; i++)
        hand_over(writers[i]->outputs[0], in[FR_ATTENTION_PAST_K + i], out[FR_ATTENTION_PRESENT_K + i]);
    return true;
}
