// Reading facts off a decoder's graph, by following where the values of its special inputs go.
#include "base/numbers.h"
#include "generate/generator.h"
#include "graph/element.h"
#include "passes/steps.h"

// The inputs of GroupQueryAttention.
enum { GQA_PAST_KEY = 3, GQA_PAST_VALUE, GQA_LAST_PLACES, GQA_TOTAL, GQA_COS };

enum {
    // What an edge depends on.
    ON_PADDED_LENGTH = 1 << 0,
    ON_MASK = 1 << 1,
    ON_POSITIONS = 1 << 2,
    ON_ENCODER_MASK = 1 << 3,
    DEPENDENCES = (1 << 4) - 1,
    // What it is.
    HAS_LENGTH = 1 << 4,  // the mask or a past, whose shape tells the length
    IS_POSITION = 1 << 5, // positions or lengths, perhaps reshaped or with something added
    IS_MASK = 1 << 6,
    IS_MASK_SHAPE = 1 << 7,
    IS_MASK_LENGTH = 1 << 8,
    IS_TRUE = 1 << 9, // in each pass that has a past
};

typedef struct mark {
    unsigned flags;
    const fr_weight *weight; // of a constant, even one that a body has captured
    fr_cache_tensor *past;
} mark;

typedef struct walk {
    fr_arena arena;
    fr_graph_facts *facts;
    bool may_switch; // a pass can read enough tokens to be past the switch from the start
} walk;

static mark mark_of(const fr_node *node, int input, const mark *marks) {
    const fr_edge *edge = fr_node_input(node, input);
    return edge ? marks[edge->id] : (mark){0};
}

static void note_table(fr_graph_facts *facts, const fr_weight *table) {
    if (!table || table->tensor.shape.rank != 2 || table->tensor.shape.dims[0] < 1) return;
    int64_t rows = table->tensor.shape.dims[0];
    facts->table_length = facts->table_length ? fr_min(facts->table_length, rows) : rows;
}

// The width of an activation, to judge by the weights that it is multiplied with; or 0.
static int64_t width_of(const fr_edge *edge, const mark *marks) {
    for (int i = 0; edge && i < edge->use_count; i++) {
        const fr_node *use = edge->uses[i];
        const fr_weight *weight = mark_of(use, 1, marks).weight;
        if (fr_node_input(use, 0) != edge) continue;
        if (fr_node_is(use, OP_MS_MatMulNBits)) return ferrule_node_int(use, "K", 0);
        if (fr_node_is(use, OP_MatMul) && weight && weight->tensor.shape.rank == 2) return weight->tensor.shape.dims[0];
    }
    return 0;
}

// onnxruntime-genai does not declare the size of a head, and some models' layers differ in it.
static void learn_sizes(const fr_node *node, const mark *marks, fr_cache_tensor *past) {
    int64_t heads = ferrule_node_int(node, "num_heads", 0), width = width_of(fr_node_output(node, 0), marks);
    if (past->shape.rank != 4) return;
    if (past->shape.dims[1] <= 0) past->shape.dims[1] = ferrule_node_int(node, "kv_num_heads", 0);
    if (past->shape.dims[3] <= 0 && heads > 0 && width % heads == 0) past->shape.dims[3] = width / heads;
}

// GroupQueryAttention takes each row's own length, and what lies in the cache past that does not matter.
static void follow_grouped_attention(fr_graph_facts *facts, const fr_node *node, mark *marks) {
    unsigned flags = 0;
    for (int i = 0; i < node->input_count; i++) {
        mark input = mark_of(node, i, marks);
        bool is_past = (i == GQA_PAST_KEY || i == GQA_PAST_VALUE) && input.past;
        bool is_length = i == GQA_LAST_PLACES || i == GQA_TOTAL;
        if (is_past) learn_sizes(node, marks, input.past);
        facts->appends_at_length |= is_past;
        flags |= input.flags & DEPENDENCES & ~(is_past || is_length ? ON_PADDED_LENGTH : 0u);
    }
    if (ferrule_node_int(node, "do_rotary", 0)) note_table(facts, mark_of(node, GQA_COS, marks).weight);
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) marks[node->outputs[i]->id].flags = flags | (i ? ON_PADDED_LENGTH : 0);
    }
}

static bool gives_positions(const fr_node *node, const mark *marks) {
    bool first = mark_of(node, 0, marks).flags & IS_POSITION, second = mark_of(node, 1, marks).flags & IS_POSITION;
    switch (node->opcode) {
    case OP_Shape: return mark_of(node, 0, marks).flags & HAS_LENGTH;
    case OP_Add:
    case OP_Range: return first || second;
    case OP_Cast:
    case OP_Expand:
    case OP_Gather:
    case OP_Identity:
    case OP_Reshape:
    case OP_Slice:
    case OP_Squeeze:
    case OP_Tile:
    case OP_Unsqueeze: return first;
    default: return false;
    }
}

static void note_node(fr_graph_facts *facts, const fr_node *node, const mark *marks) {
    mark first = mark_of(node, 0, marks), second = mark_of(node, 1, marks);
    switch (node->opcode) {
    case OP_Gather:
        if (second.flags & IS_POSITION && ferrule_node_int(node, "axis", 0) == 0) note_table(facts, first.weight);
        break;
    case OP_RotaryEmbedding: note_table(facts, fr_node_input(node, 3) ? second.weight : NULL); break;
    case OP_MS_RotaryEmbedding: note_table(facts, mark_of(node, 2, marks).weight); break;
    case OP_TensorScatter:
        if (first.past) facts->appends_at_length = facts->needs_room = true;
        break;
    // Long-context rotation switches its frequencies by the largest position.
    case OP_ReduceMax: facts->sees_other_lengths |= (first.flags & IS_POSITION) != 0; break;
    // It takes one scale from the whole batch.
    case OP_DynamicQuantizeLinear:
    case OP_MS_DynamicQuantizeMatMul: facts->mixes_rows = true; break;
    default: break;
    }
}

static fr_status start_marks(walk *work, const fr_graph *graph, mark **marks) {
    FR_NEED(*marks = fr_arena_alloc(&work->arena, graph->edges.count, sizeof **marks));
    for (size_t id = 0; id < graph->edges.count; id++) (*marks)[id].weight = graph->edges.items[id]->weight;
    return NULL;
}

static fr_status follow_graph(walk *work, const fr_graph *graph, mark *marks);

static fr_status follow_branch(walk *work, const fr_node *node, const fr_graph *body, mark *outer) {
    mark *inner;
    FR_TRY(start_marks(work, body, &inner));
    for (int i = 0; i < node->capture_count; i++)
        inner[fr_inner_captures(node, body)[i]->id] = outer[fr_outer_captures(node)[i]->id];
    FR_TRY(follow_graph(work, body, inner));
    for (int i = 0; i < node->output_count && i < (int)body->outputs.count; i++) {
        unsigned flags = inner[body->outputs.items[i]->id].flags | mark_of(node, 0, outer).flags;
        if (node->outputs[i]) outer[node->outputs[i]->id].flags |= flags & DEPENDENCES;
    }
    return NULL;
}

// The whole number in a constant of one element, or -1.
static int64_t number_in(const fr_weight *weight) {
    const fr_tensor *tensor = weight ? &weight->tensor : NULL;
    bool is_number =
        tensor && tensor->data && fr_dtype_is_integer(tensor->dtype) && fr_shape_count(&tensor->shape) == 1;
    return is_number ? fr_get_int(tensor, 0) : -1;
}

// Follows Greater(Gather(Shape(mask), 1), number), by which onnxruntime-genai chooses between two tables of rotations.
// Returns the flags of the node's output.
static unsigned follow_switch(walk *work, const fr_node *node, const mark *marks, unsigned flags) {
    unsigned first = mark_of(node, 0, marks).flags;
    int64_t number = number_in(mark_of(node, 1, marks).weight), *length = &work->facts->switch_length;
    if (fr_node_is(node, OP_Shape) && first & IS_MASK && !node->attribute_count) return flags | IS_MASK_SHAPE;
    if (fr_node_is(node, OP_Gather) && first & IS_MASK_SHAPE && number == 1) return flags | IS_MASK_LENGTH;
    bool is_switch = fr_node_is(node, OP_Greater) && first & IS_MASK_LENGTH && number > 0 && number < INT32_MAX;
    if (!is_switch || !work->may_switch || (*length && *length != number)) return flags;
    *length = number;
    return 0;
}

static void follow_node(walk *work, const fr_node *node, mark *marks) {
    note_node(work->facts, node, marks);
    unsigned flags = 0;
    for (int i = 0; i < node->input_count; i++) flags |= mark_of(node, i, marks).flags & DEPENDENCES;
    if (fr_node_is(node, OP_Shape) || fr_node_is(node, OP_Size)) flags &= ON_PADDED_LENGTH;
    if (gives_positions(node, marks)) flags |= IS_POSITION;
    flags = follow_switch(work, node, marks, flags);
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) marks[node->outputs[i]->id].flags = flags;
    }
}

static fr_status follow_graph(walk *work, const fr_graph *graph, mark *marks) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        if (fr_node_is(node, OP_MS_GroupQueryAttention)) {
            follow_grouped_attention(work->facts, node, marks);
        } else if (fr_node_is(node, OP_If)) {
            const fr_graph *taken = fr_body_named(node, "then_branch"), *other = fr_body_named(node, "else_branch");
            if (taken) FR_TRY(follow_branch(work, node, taken, marks));
            if (other && !(mark_of(node, 0, marks).flags & IS_TRUE)) FR_TRY(follow_branch(work, node, other, marks));
        } else {
            follow_node(work, node, marks);
        }
    }
    return NULL;
}

static fr_status follow_decoder(walk *work, ferrule_generator *generator) {
    static const unsigned role_flags[FR_ROLE_COUNT] = {
        [FR_MASK] = ON_MASK | ON_PADDED_LENGTH | HAS_LENGTH | IS_MASK,
        [FR_POSITIONS] = ON_POSITIONS | IS_POSITION,
        [FR_CACHE_PLACES] = ON_PADDED_LENGTH | IS_POSITION,
        [FR_LAST_PLACES] = ON_MASK,
        [FR_TOTAL] = ON_PADDED_LENGTH,
        [FR_USES_PAST] = IS_TRUE,
        [FR_ENCODER_MASK] = ON_ENCODER_MASK,
    };
    const fr_decoder *decoder = &generator->decoder;
    const fr_graph *graph = decoder->session->model->graph;
    mark *marks;
    FR_TRY(start_marks(work, graph, &marks));
    for (int role = 0; role < FR_ROLE_COUNT; role++) {
        int input = decoder->inputs[role];
        if (input != FR_ABSENT) marks[graph->inputs.items[input]->id].flags = role_flags[role];
    }
    for (size_t i = 0; i < generator->self.tensors.count; i++) {
        fr_cache_tensor *past = &generator->self.tensors.items[i];
        if (past->length_axis != FR_ABSENT)
            marks[graph->inputs.items[past->input]->id] = (mark){ON_PADDED_LENGTH | HAS_LENGTH, .past = past};
    }
    FR_TRY(follow_graph(work, graph, marks));
    unsigned logits = marks[graph->outputs.items[decoder->logits]->id].flags;
    work->facts->sees_padded_length = logits & ON_PADDED_LENGTH;
    work->facts->reads_mask = logits & ON_MASK;
    work->facts->reads_positions = logits & ON_POSITIONS;
    work->facts->reads_encoder_mask = logits & ON_ENCODER_MASK;
    return NULL;
}

fr_status fr_graph_facts_find(ferrule_generator *generator, fr_graph_facts *facts) {
    *facts = (fr_graph_facts){0};
    walk work = {.facts = facts, .may_switch = !generator->decoder.one_token};
    fr_status status = follow_decoder(&work, generator);
    fr_arena_free(&work.arena);
    return status;
}
