#include "rewrites/int8/guard.h"

typedef struct watch {
    bool will_be_rounded; // a quantised convolution depends on the image, through image nodes alone
    bool was_rounded;     // the converse
    bool is_doubtful;     // it may not be finite even where `flaw` is 0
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

static fr_edge *emit_flaw(fr_builder *builder, fr_edge *image, int rank) {
    int64_t axes[FR_MAX_RANK];
    for (int axis = 1; axis < rank; axis++) axes[axis - 1] = axis;
    fr_edge *sum = FR_EMIT(builder, OP_ReduceSum, image, fr_emit_ints(builder, axes, (size_t)rank - 1));
    return FR_EMIT(builder, OP_Sub, sum, sum);
}

// Either may be NULL.
static fr_edge *add_flaws(fr_builder *builder, fr_edge *a, fr_edge *b) {
    if (!a || !b || a == b) return a ? a : b;
    return FR_EMIT(builder, OP_Add, a, b);
}

// A doubtful image is summed only where it is rounded, since a node before that may make it finite again.
static fr_edge *flaw_of(fr_builder *builder, fr_guard *guard, const fr_node *reader, fr_edge *edge) {
    fr_image image = guard->plan->images[edge->id];
    watch *state = &guard->watches[edge->id];
    if (!image.rank) return NULL;
    if (image.source == FR_IMAGE_FOREIGN && state->will_be_rounded && !state->flaw)
        state->flaw = emit_flaw(builder, edge, image.rank);
    if (state->is_doubtful && (guard->plan->planned[edge->id].is_held || fr_is_quantised(guard->plan, reader))) {
        state->flaw = add_flaws(builder, state->flaw, emit_flaw(builder, edge, image.rank));
        state->is_doubtful = false;
    }
    return state->flaw;
}

// Whether ordinary inputs can give a result that is not finite.
static bool is_partial_function(const fr_node *node) {
    switch (node->opcode) {
    case OP_Acos:
    case OP_Acosh:
    case OP_Asin:
    case OP_Atanh:
    case OP_Log:
    case OP_Pow:
    case OP_Reciprocal:
    case OP_Sqrt: return true;
    case OP_Div:
    case OP_Mod: return !node->inputs[1]->weight;
    default: return false;
    }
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
    bool was_rounded = fr_is_quantised(guard->plan, node), is_doubtful = is_partial_function(node);
    fr_edge *flaw = NULL;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        flaw = add_flaws(builder, flaw, flaw_of(builder, guard, node, node->inputs[i]));
        is_doubtful |= guard->watches[node->inputs[i]->id].is_doubtful;
        was_rounded |= guard->watches[node->inputs[i]->id].was_rounded;
    }
    for (int i = 0; i < node->output_count; i++) {
        guard->watches[node->outputs[i]->id].flaw = flaw;
        guard->watches[node->outputs[i]->id].was_rounded = was_rounded;
        guard->watches[node->outputs[i]->id].is_doubtful = is_doubtful;
    }
}
