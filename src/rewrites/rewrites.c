#include "rewrites/rewrites.h"

#include "passes/passes.h"
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

typedef bool (*pattern_fn)(fr_builder *builder, fr_node *node);

// Each list is one sweep over the graph, and sees the constants that the sweeps before it made.
static const pattern_fn signed_levels[] = {fr_make_levels_unsigned, NULL};
static const pattern_fn quantised_products[] = {fr_rewrite_integer_product, fr_rewrite_lowbit_product, NULL};
static const pattern_fn dequantised_weights[] = {fr_fold_dequantisation, NULL};
static const pattern_fn fusions[] = {
    fr_rewrite_activation, fr_rewrite_normalisation, fr_rewrite_padded_conv, fr_rewrite_einsum, NULL,
};
static const pattern_fn quantised_additions[] = {fr_dequantise_beside_addition, NULL};

typedef struct sweep {
    const pattern_fn *patterns;
    bool changed;
} sweep;

static fr_status visit(fr_builder *builder, fr_node *node, void *context) {
    sweep *state = context;
    bool done = false;
    for (const pattern_fn *pattern = state->patterns; *pattern && !done && node->op && fr_node_output(node, 0);
         pattern++)
        done = (*pattern)(builder, node);
    state->changed |= done;
    return NULL;
}

static fr_status apply(fr_graph *segment, const pattern_fn *patterns) {
    sweep state = {patterns};
    FR_TRY(fr_graph_rewrite(segment, visit, &state));
    return state.changed ? fr_fold_constants(segment) : NULL;
}

fr_status fr_rewrite(fr_graph *segment) {
    FR_TRY(apply(segment, signed_levels));
    FR_TRY(apply(segment, quantised_products));
    FR_TRY(apply(segment, dequantised_weights));

    FR_TRY(fr_widen_halves(segment));
    FR_TRY(apply(segment, fusions));
    return apply(segment, quantised_additions);
}
