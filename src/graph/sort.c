// Topological sorting, by a depth-first search with its own stack, as chains can be very long.
#include "graph/graph.h"

typedef enum progress { UNSEEN, OPEN, PLACED } progress;

typedef struct visit {
    fr_node *node;
    int next_input;
} visit;

typedef struct sorter {
    uint8_t *progress; // by node id
    visit *stack;
    fr_node **sorted;
    size_t sorted_count;
} sorter;

static fr_status place(sorter *state, fr_node *root) {
    size_t depth = 0;
    state->stack[depth++] = (visit){root};
    state->progress[root->id] = OPEN;
    while (depth) {
        visit *top = &state->stack[depth - 1];
        if (top->next_input == top->node->input_count) {
            state->progress[top->node->id] = PLACED;
            state->sorted[state->sorted_count++] = top->node;
            depth--;
            continue;
        }
        const fr_edge *input = fr_edge_resolve(top->node->inputs[top->next_input++]);
        fr_node *producer = input ? input->producer : NULL;
        if (!producer || state->progress[producer->id] == PLACED) continue;
        if (state->progress[producer->id] == OPEN) {
            return fr_node_context(
                fr_error(FERRULE_INVALID_MODEL, "its input '%s' depends on its own output (a cycle)", input->name),
                top->node);
        }
        state->progress[producer->id] = OPEN;
        state->stack[depth++] = (visit){producer};
    }
    return NULL;
}

static fr_status sort_nodes(fr_node_list *nodes, fr_arena *scratch) {
    sorter state = {.progress = fr_arena_alloc(scratch, nodes->count, 1),
                    .stack = fr_arena_alloc(scratch, nodes->count, sizeof(visit)),
                    .sorted = fr_arena_alloc(scratch, nodes->count, sizeof(fr_node *))};
    FR_NEED(state.progress && state.stack && state.sorted);
    for (size_t i = 0; i < nodes->count; i++) nodes->items[i]->id = i;
    for (size_t i = 0; i < nodes->count; i++) {
        if (state.progress[i] == UNSEEN) FR_TRY(place(&state, nodes->items[i]));
    }
    for (size_t i = 0; i < nodes->count; i++) nodes->items[i] = state.sorted[i];
    return NULL;
}

fr_status fr_graph_sort(fr_graph *graph) {
    fr_arena scratch = {0};
    fr_status status = sort_nodes(&graph->nodes, &scratch);
    fr_arena_free(&scratch);
    return status ? status : fr_graph_tidy(graph);
}

int fr_compare_node_ids(const void *a, const void *b) {
    size_t x = (*(fr_node *const *)a)->id, y = (*(fr_node *const *)b)->id;
    return (x > y) - (x < y);
}
