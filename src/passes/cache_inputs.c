#include "passes/cache_inputs.h"

#include "ops/nn/inner_attention.h"
#include "passes/passes.h"

// ---- Pasts ----

static int output_index(const fr_graph *graph, const fr_edge *edge) {
    for (size_t i = 0; edge && edge->is_output && i < graph->outputs.count; i++) {
        if (graph->outputs.items[i] == edge) return (int)i;
    }
    return -1;
}

// How many inputs of nodes read the edge's elements.
static int count_element_reads(const fr_edge *edge) {
    int count = 0;
    for (int i = 0; edge && i < edge->use_count; i++) count += !fr_reads_only_sizes(edge->uses[i]);
    return count;
}

// Describes one reader's use of the edge. Returns false unless it reads the edge once, as a cache.
static bool describe_use(const fr_graph *graph, const fr_node *node, const fr_edge *edge, fr_cache_port *port) {
    int slot = -1;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] != edge) continue;
        if (slot >= 0) return false;
        slot = i;
    }
    if (fr_node_is(node, OP_TensorScatter) && slot == 0) {
        *port = (fr_cache_port){.present = output_index(graph, node->outputs[0]), .in_place = true};
        return true;
    }
    bool keys = slot == FR_ATTENTION_PAST_K;
    if (!fr_node_is(node, OP_INNER_Attention) || (!keys && slot != FR_ATTENTION_PAST_V)) return false;
    fr_attention_parameters parameters = fr_attention_parameters_of(node);
    const fr_edge *present = fr_node_output(node, keys ? FR_ATTENTION_PRESENT_K : FR_ATTENTION_PRESENT_V);
    bool at_length = parameters.cache == FR_CACHE_AT_LENGTH;
    *port = (fr_cache_port){.holds_keys = keys, .present = output_index(graph, present), .in_place = at_length};
    if (count_element_reads(present)) return true;
    bool adds_keys = parameters.packed || fr_node_input(node, FR_ATTENTION_K);
    if (!adds_keys && port->present < 0) {
        port->use = FR_PAGES_READ_ONLY;
    } else {
        port->use = at_length ? FR_PAGES_AT_LENGTH : FR_PAGES_CONCAT;
    }
    return true;
}

static fr_cache_input describe_input(const fr_graph *graph, const fr_edge *edge) {
    const fr_cache_input dense = {.port.present = -1};
    fr_cache_input input = {.port = {.present = -1, .only_shaped = true}};
    if (edge->is_output) return dense;
    for (int i = 0; i < edge->use_count; i++) {
        fr_cache_port port;
        if (fr_reads_only_sizes(edge->uses[i])) continue;
        if (!describe_use(graph, edge->uses[i], edge, &port)) return dense;
        bool may_share = port.use == FR_PAGES_READ_ONLY && input.port.use == FR_PAGES_READ_ONLY &&
                         port.holds_keys == input.port.holds_keys;
        if (input.reader && !may_share) return dense;
        input = (fr_cache_input){port.use ? FR_LENGTH_VARIES : FR_NOTHING_VARIES, port, edge->uses[i]};
    }
    input.port.in_place &= input.port.present >= 0;
    return input;
}

// ---- Masks and lengths ----

enum {
    FEEDS_MASK = 1, // a mask or a length that Attention reads is computed from the edge
    SIZES_BODY = 2, // the edge's sizes pass to something that is planned for exact shapes
};

static int marks_for_attention(int slot) {
    switch (slot) {
    case FR_ATTENTION_MASK:
    case FR_ATTENTION_BIAS:
    case FR_ATTENTION_PADDING:
    case FR_ATTENTION_TOTAL: return FEEDS_MASK;
    case FR_ATTENTION_LENGTHS:
    case FR_ATTENTION_STARTS:
    case FR_ATTENTION_QUERY_COUNTS: return FEEDS_MASK | SIZES_BODY;
    default: return SIZES_BODY;
    }
}

// Whether the node's result need not grow when its first input does.
static bool can_drop_an_axis(const fr_node *node) {
    switch (node->opcode) {
    case OP_Slice:
    case OP_Split:
    case OP_Gather:
    case OP_GatherElements:
    case OP_GatherND:
    case OP_ReduceSum:
    case OP_ReduceMax:
    case OP_ReduceMin:
    case OP_ArgMax:
    case OP_ArgMin: return true;
    default: return false;
    }
}

static int marks_for_input(const fr_node *node, int slot, int output_marks) {
    const fr_edge *edge = node->inputs[slot];
    if (fr_node_is(node, OP_INNER_Attention)) return marks_for_attention(slot);
    if (fr_reads_only_sizes(node)) return edge->producer || count_element_reads(edge) ? 0 : output_marks & FEEDS_MASK;
    if (!node->op || node->op->flags & FR_OP_HEAVY) return SIZES_BODY;
    bool hides_size = fr_decides_shape(node, slot) || (slot == 0 && can_drop_an_axis(node));
    return hides_size ? output_marks & FEEDS_MASK : output_marks;
}

static fr_status find_masks(const fr_graph *graph, const bool *keyed, fr_cache_input *inputs) {
    uint8_t *marks = fr_alloc(graph->edges.count, sizeof *marks);
    FR_NEED(marks);
    for (size_t i = 0; i < graph->outputs.count; i++) marks[graph->outputs.items[i]->id] = SIZES_BODY;
    for (size_t index = graph->nodes.count; index-- > 0;) {
        const fr_node *node = graph->nodes.items[index];
        int output_marks = 0;
        for (int i = 0; i < node->output_count; i++) output_marks |= node->outputs[i] ? marks[node->outputs[i]->id] : 0;
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i]) marks[node->inputs[i]->id] |= marks_for_input(node, i, output_marks);
        }
    }
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const fr_edge *edge = graph->inputs.items[i];
        int own = fr_edge_is_read(edge) ? marks[edge->id] : FEEDS_MASK;
        if (inputs[i].varies || !(own & FEEDS_MASK)) continue;
        if (keyed[i]) {
            inputs[i].varies = FR_ELEMENTS_VARY;
        } else if (!(own & SIZES_BODY)) {
            inputs[i].varies = FR_LAST_AXIS_VARIES;
        }
    }
    fr_free(marks);
    return NULL;
}

bool fr_anything_varies(const fr_cache_input *inputs, size_t count) {
    for (size_t i = 0; inputs && i < count; i++) {
        if (inputs[i].varies) return true;
    }
    return false;
}

fr_status fr_find_cache_inputs(const fr_graph *graph, const bool *keyed, fr_cache_input *inputs) {
    for (size_t i = 0; i < graph->inputs.count; i++) inputs[i] = describe_input(graph, graph->inputs.items[i]);
    return fr_anything_varies(inputs, graph->inputs.count) ? find_masks(graph, keyed, inputs) : NULL;
}
