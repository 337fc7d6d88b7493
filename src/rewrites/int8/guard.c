#include "rewrites/int8/guard.h"

typedef struct watch {
    bool will_be_rounded; // a quantised convolution depends on the image, through image nodes alone
    bool was_rounded;     // the converse
    fr_edge *flaw;        // [batch, 1, 1...]: 0 or NaN
    fr_edge *guarded;
} watch;

struct fr_guard {
    const fr_int8_plan *plan;
    watch watches[]; // by edge id
};

fr_guard *fr_guard_create(fr_arena *scratch, const fr_graph *graph, const fr_int8_plan *plan) {
    fr_guard *guard = fr_arena_alloc(scratch, 1, sizeof *guard + graph->edges.count * sizeof(watch));
    if (!guard) return NULL;
    guard->plan = plan;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        if (fr_image_source_of(plan->images, node) == FR_IMAGE_FOREIGN) continue;
        bool matters = fr_is_quantised(plan, node);
        for (int i = 0; i < node->output_count; i++) matters |= guard->watches[node->outputs[i]->id].will_be_rounded;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i]) guard->watches[node->inputs[i]->id].will_be_rounded |= matters;
    }
    return guard;
}

static fr_edge *flaw_of(fr_builder *builder, fr_guard *guard, fr_edge *edge) {
    fr_image image = guard->plan->images[edge->id];
    watch *state = &guard->watches[edge->id];
    if (state->flaw || !image.rank || image.source != FR_IMAGE_FOREIGN || !state->will_be_rounded) return state->flaw;
    int64_t axes[FR_MAX_RANK];
    for (int axis = 1; axis < image.rank; axis++) axes[axis - 1] = axis;
    fr_edge *sum = FR_EMIT(builder, OP_ReduceSum, edge, fr_emit_ints(builder, axes, (size_t)image.rank - 1));
    return state->flaw = FR_EMIT(builder, OP_Sub, sum, sum);
}

fr_edge *fr_guarded(fr_builder *builder, fr_guard *guard, fr_edge *edge) {
    watch *state = &guard->watches[edge->id];
    if (!state->was_rounded || !state->flaw) return edge;
    if (!state->guarded) state->guarded = FR_EMIT(builder, OP_Sub, edge, state->flaw);
    return builder->status ? edge : state->guarded;
}

void fr_guard_node(fr_builder *builder, fr_guard *guard, fr_node *node) {
    if (node->op && node->op->flags & FR_OP_SHAPE_ONLY) return;
    if (fr_image_source_of(guard->plan->images, node) == FR_IMAGE_FOREIGN) {
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i]) node->inputs[i] = fr_guarded(builder, guard, node->inputs[i]);
        return;
    }
    bool was_rounded = fr_is_quantised(guard->plan, node);
    fr_edge *flaw = NULL;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        fr_edge *own = flaw_of(builder, guard, node->inputs[i]);
        if (own && own != flaw) flaw = flaw ? FR_EMIT(builder, OP_Add, flaw, own) : own;
        was_rounded |= guard->watches[node->inputs[i]->id].was_rounded;
    }
    for (int i = 0; i < node->output_count; i++) {
        guard->watches[node->outputs[i]->id].flaw = flaw;
        guard->watches[node->outputs[i]->id].was_rounded = was_rounded;
    }
}
