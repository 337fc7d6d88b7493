#include "rewrites/rewrites.h"

#include "base/suggest.h"
#include "passes/passes.h"
#include "rewrites/patterns.h"

const fr_rewrite fr_rewrites[] = {
    {"unsigned_activations", fr_rewrite_signed_activation},
    {"integer_matmul", fr_rewrite_integer_matmul},
    {"lowbit_matmul", fr_rewrite_lowbit_matmul},
    {"dequantise_weights", fr_rewrite_dequantised_weight}, // after the two above, which need the weights quantised
    {"widen_float16", .pass = fr_widen_float16},           // before the fusions, which match only float32
    {"fuse_activations", fr_rewrite_activation},
    {"fuse_norms", fr_rewrite_normalisation},
    {"fuse_padding", fr_rewrite_padded_conv},
    {"einsum_to_matmul", fr_rewrite_einsum},
    {"merge_sibling_matmuls", .pass = fr_merge_sibling_matmuls},
    {"quantised_add", fr_rewrite_quantised_add},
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

fr_status fr_rewrite_apply(const fr_rewrite *rewrite, fr_graph *segment) {
    if (rewrite->pass) return rewrite->pass(segment);
    sweep state = {rewrite};
    FR_TRY(fr_graph_rewrite(segment, visit, &state));
    return state.changed ? fr_fold_constants(segment) : NULL;
}

// ---- Backends' lists ----

// Moves `list` to its next name, and returns that name's length, or 0 at the end.
static size_t next_name(const char **list) {
    *list += strspn(*list, " ");
    return strcspn(*list, " ");
}

static bool has_name(const fr_rewrite *rewrite, const char *name, size_t length) {
    return strlen(rewrite->name) == length && !memcmp(rewrite->name, name, length);
}

bool fr_rewrite_is_listed(const fr_rewrite *rewrite, const char *list) {
    for (size_t length; list && (length = next_name(&list)); list += length) {
        if (has_name(rewrite, list, length)) return true;
    }
    return false;
}

static fr_status check_name(const char *name, size_t length) {
    for (const fr_rewrite *each = fr_rewrites; each->name; each++) {
        if (has_name(each, name, length)) return NULL;
    }
    fr_text text = {0};
    fr_text_add(&text, "unknown rewrite '%.*s'; the rewrites are", (int)length, name);
    for (const fr_rewrite *each = fr_rewrites; each->name; each++) fr_text_add(&text, " %s", each->name);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

fr_status fr_rewrites_check(const char *list) {
    for (size_t length; list && (length = next_name(&list)); list += length) FR_TRY(check_name(list, length));
    return NULL;
}
