#include "partition/growing_state.h"

#include <limits.h>

#include "ops/op.h"

// The Concat that appends to this state, if nothing else in the body reads the state before or after it; else NULL.
// State 0 is the condition, and the body's first input is the trip's number.
static const fr_node *join_of(const fr_graph *body, size_t state) {
    const fr_edge *before = body->inputs.items[1 + state], *after = body->outputs.items[state];
    const fr_node *join = after->producer;
    if (!fr_node_is(join, OP_Concat) || !fr_node_is_static(join) || join->input_count != 2) return NULL;
    if (join->inputs[0] != before || before->use_count != 1 || before->is_output || after->use_count) return NULL;
    for (size_t i = 0; i < body->outputs.count; i++) {
        if (i != state && body->outputs.items[i] == after) return NULL;
    }
    return join;
}

fr_status fr_trim_growing_state(fr_arena *arena, fr_part *part, const fr_graph *body) {
    const size_t states = (size_t)(part->control->input_count - part->control->capture_count - 1);
    if (states >= body->inputs.count || states > body->outputs.count) return NULL; // running it reports that
    for (size_t state = 1; state < states; state++) {
        const fr_node *join = join_of(body, state);
        if (!join) continue;
        if (!part->joins) {
            FR_NEED(part->joins = fr_arena_alloc(arena, states, sizeof *part->joins));
            FR_TRY(fr_graph_clone(body, &part->trimmed_body));
        }
        part->joins[state] = join;
        fr_edge **output = &part->trimmed_body->outputs.items[state];
        *output = (*output)->producer->inputs[1];
    }
    return part->joins ? fr_graph_tidy(part->trimmed_body) : NULL;
}

fr_status fr_join_pieces(const fr_node *join, ferrule_value *const *pieces, size_t count, ferrule_value **joined) {
    if (count > INT_MAX) return fr_error(FERRULE_LIMIT_EXCEEDED, "it has made too many trips");
    fr_node wide = *join;
    wide.input_count = (int)count;
    FR_NEED(wide.inputs = fr_alloc(count, sizeof *wide.inputs));
    for (size_t i = 0; i < count; i++) wide.inputs[i] = join->inputs[i > 0];
    fr_status status = fr_node_evaluate(&wide, pieces, joined);
    fr_free(wide.inputs);
    return status;
}
