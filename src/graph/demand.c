#include "graph/demand.h"

#define WORD_BITS 64

ferrule_value fr_absent_input = {.references = 1, .tensor.shape.rank = 1, .borrowed = true};

fr_status fr_graph_keep_outputs(fr_graph *graph, const bool *wanted) {
    size_t kept = 0;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        if (wanted[i]) graph->outputs.items[kept++] = graph->outputs.items[i];
    }
    graph->outputs.count = kept;
    return fr_graph_tidy(graph);
}

fr_dependents *fr_dependents_create(const fr_graph *graph) {
    size_t words = (graph->outputs.count + WORD_BITS - 1) / WORD_BITS;
    fr_dependents *made = fr_alloc(1, sizeof *made + graph->inputs.count * words * sizeof *made->sets);
    if (made) *made = (fr_dependents){graph->inputs.count, graph->outputs.count, words};
    return made;
}

// Follows one word of outputs back through the graph. `sets` has a word for each edge.
static void add_word(fr_dependents *dependents, const fr_graph *graph, size_t word, uint64_t *sets) {
    for (size_t id = 0; id < graph->edges.count; id++) sets[id] = 0;
    for (size_t bit = 0, i = word * WORD_BITS; bit < WORD_BITS && i < graph->outputs.count; bit++, i++)
        sets[graph->outputs.items[i]->id] |= UINT64_C(1) << bit;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        uint64_t set = 0;
        for (int i = 0; i < node->output_count; i++) set |= node->outputs[i] ? sets[node->outputs[i]->id] : 0;
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i]) sets[node->inputs[i]->id] |= set;
        }
    }
    for (size_t i = 0; i < graph->inputs.count; i++)
        dependents->sets[i * dependents->words + word] |= sets[graph->inputs.items[i]->id];
}

fr_status fr_dependents_add(fr_dependents *dependents, const fr_graph *graph) {
    uint64_t *sets = fr_alloc(graph->edges.count, sizeof *sets);
    FR_NEED(sets);
    for (size_t word = 0; word < dependents->words; word++) add_word(dependents, graph, word, sets);
    fr_free(sets);
    return NULL;
}

void fr_dependents_find_inputs(const fr_dependents *dependents, const bool *wanted, bool *inputs) {
    for (size_t i = 0; i < dependents->input_count; i++) inputs[i] = false;
    for (size_t word = 0; word < dependents->words; word++) {
        uint64_t set = 0;
        for (size_t bit = 0, i = word * WORD_BITS; bit < WORD_BITS && i < dependents->output_count; bit++, i++)
            set |= (uint64_t)wanted[i] << bit;
        for (size_t i = 0; i < dependents->input_count; i++)
            inputs[i] |= (dependents->sets[i * dependents->words + word] & set) != 0;
    }
}
