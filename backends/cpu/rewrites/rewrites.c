#include "cpu/rewrites/rewrites.h"

#include "cpu/rewrites/patterns.h"
#include "passes/passes.h"

static bool (*const patterns[])(fr_builder *builder, fr_node *node) = {
    fr_cpu_rewrite_activation,
    fr_cpu_rewrite_normalisation,
    fr_cpu_rewrite_padded_conv,
    fr_cpu_rewrite_einsum,
};

static fr_status visit(fr_builder *builder, fr_node *node, void *changed) {
    bool done = false;
    for (size_t i = 0; i < FR_COUNT_OF(patterns) && !done && node->op && fr_node_output(node, 0); i++)
        done = patterns[i](builder, node);
    *(bool *)changed |= done;
    return NULL;
}

fr_status fr_cpu_rewrite(fr_graph *segment) {
    bool changed = false;
    FR_TRY(fr_graph_rewrite(segment, visit, &changed));
    return changed ? fr_fold_constants(segment) : NULL;
}
