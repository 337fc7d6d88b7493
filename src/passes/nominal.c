#include "passes/nominal.h"

#include "ops/nn/inner_attention.h"

// The size of a new key (`which` is FR_ATTENTION_K) or value, or FR_UNKNOWN.
static int64_t head_size(const fr_probe *probe, const fr_node *node, int which) {
    fr_attention_parameters p = fr_attention_parameters_of(node);
    const fr_edge *edge = fr_node_input(node, p.packed ? FR_ATTENTION_Q : which);
    const fr_shape *shape = edge ? &probe->tensors[edge->id]->shape : NULL;
    if (shape && shape->rank == 4) return shape->dims[3];
    int64_t heads = p.packed ? p.heads + 2 * p.key_heads : p.key_heads;
    return shape && shape->rank == 3 && heads ? shape->dims[2] / heads : FR_UNKNOWN;
}

fr_status fr_fit_nominal_pasts(fr_probe *probe, const fr_node *node) {
    if (!fr_node_is(node, OP_INNER_Attention) || !fr_probe_can_step(probe, node)) return NULL;
    for (int i = 0; i < 2; i++) {
        const fr_edge *past = fr_node_input(node, FR_ATTENTION_PAST_K + i);
        if (!past || past->producer || past->shape.rank != 4 || past->shape.dims[3] != FR_UNKNOWN) continue;
        fr_tensor fitted = {past->type.dtype, probe->tensors[past->id]->shape};
        fitted.shape.dims[3] = head_size(probe, node, FR_ATTENTION_K + i);
        fr_status misfit = fr_shape_check(&fitted.shape);
        if (!misfit) FR_NEED(probe->tensors[past->id] = fr_arena_copy(&probe->arena, &fitted, 1, sizeof fitted));
        FR_TRY(fr_unless_fatal(misfit));
    }
    return NULL;
}
