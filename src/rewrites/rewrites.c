#include "rewrites/rewrites.h"

#include "base/suggest.h"
#include "passes/passes.h"
#include "rewrites/patterns.h"

const fr_rewrite fr_rewrites[] = {
    {"unsigned_activations", fr_rewrite_signed_activation},
    {"integer_matmul", fr_rewrite_integer_matmul},
    {"lowbit_matmul", fr_rewrite_lowbit_matmul},
    {"dequantise_weights", fr_rewrite_dequantised_weight}, // after the two above, which need the weights quantised
    {"fuse_cache_updates", fr_rewrite_scattered_cache},
    {"widen_bfloat16", .pass = fr_widen_bfloat16}, // before the next, which does not match bfloat16
    // Before the next, which would put casts round the cache.
    {"raise_attention", .pass = fr_raise_attention, .assumes_shapes = true},
    {"widen_float16", .pass = fr_widen_float16}, // before the fusions, which match only float32
    {"fuse_activations", fr_rewrite_activation},
    {"fuse_norms", fr_rewrite_normalisation},
    {"sink_transposes", .pass = fr_sink_transposes}, // after the two above, whose patterns it would cut
    {"fuse_padding", fr_rewrite_padded_conv},
    {"einsum_to_matmul", fr_rewrite_einsum},
    {"typed_einsum_to_matmul", fr_rewrite_typed_einsum},
    {"quantise_weights", fr_rewrite_rounded_weights},
    {"merge_sibling_matmuls", .pass = fr_merge_sibling_matmuls},
    {"merge_int8_projections", .session_pass = fr_merge_int8_projections},
    {"keep_bytes", fr_rewrite_selected_bytes},
    {"quantised_add", fr_rewrite_quantised_add},
    {"quantise_convolutions", .session_pass = fr_quantise_convolutions}, // last, so that it sees the fused forms
    {0},
};

// ---- Applying ----

typedef struct sweep {
    const fr_rewrite *rewrite;
    bool changed;
} sweep;

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    sweep *state = context;
    if (node->op && fr_node_output(node, 0)) state->changed |= state->rewrite->pattern(builder, node);
    return NULL;
}

fr_status fr_rewrite_apply(const fr_rewrite *rewrite, fr_graph *segment, const fr_rewrite_context *context) {
    if (rewrite->session_pass) return rewrite->session_pass(segment, context);
    if (rewrite->pass) return rewrite->pass(segment);
    sweep state = {rewrite};
    FR_TRY(fr_graph_rewrite(segment, visit, &state));
    return state.changed ? fr_fold_constants(segment) : NULL;
}

// ---- Names ----

const fr_rewrite *fr_rewrite_find(fr_string name) {
    for (const fr_rewrite *each = fr_rewrites; each->name; each++) {
        if (fr_word_is(name, each->name)) return each;
    }
    return NULL;
}

void fr_text_add_rewrites(fr_text *text) {
    for (const fr_rewrite *each = fr_rewrites; each->name; each++) fr_text_add(text, " %s", each->name);
}
