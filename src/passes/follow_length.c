#include "passes/follow_length.h"

#include <string.h>

#include "graph/element.h"
#include "ops/nn/inner_attention.h"

typedef struct follower {
    const fr_graph *graph;
    const fr_tensor *const *sample; // by edge id
    fr_probe other;                 // at the other length; a tensor is NULL where a shape rule failed there
    int64_t change;
    fr_length_mark *marks;
    bool *is_late; // by edge id: it takes the body's heavy work to compute
    bool failed;
} follower;

const fr_edge *fr_past_of(const fr_edge *present) {
    const fr_node *node = present->producer;
    bool keys = present == fr_node_output(node, FR_ATTENTION_PRESENT_K);
    return fr_node_input(node, keys ? FR_ATTENTION_PAST_K : FR_ATTENTION_PAST_V);
}

static bool depends(const follower *work, const fr_edge *edge) {
    return edge && work->marks[edge->id].depends;
}

static bool shape_varies(const follower *work, const fr_edge *edge) {
    const fr_tensor *other = work->other.tensors[edge->id];
    return !other || !fr_shape_equal(&other->shape, &work->sample[edge->id]->shape);
}

static bool elements_vary(const follower *work, const fr_edge *edge) {
    const fr_tensor *sample = work->sample[edge->id], *other = work->other.tensors[edge->id];
    return shape_varies(work, edge) || !sample->data || !other->data || sample->dtype == FERRULE_STRING ||
           memcmp(sample->data, other->data, fr_tensor_bytes(sample)) != 0;
}

// Marks an input or a present, and gives it its form at the other length.
static fr_status vary(follower *work, const fr_edge *edge, fr_run_time_part varies) {
    const fr_tensor *sample = work->sample[edge->id];
    fr_tensor *other = fr_arena_copy(&work->other.arena, sample, 1, sizeof *other);
    FR_NEED(other);
    work->marks[edge->id].depends = true;
    work->other.tensors[edge->id] = other;
    int axis = fr_varying_axis(varies, other->shape.rank);
    if (axis >= 0) {
        other->shape.dims[axis] += work->change;
        other->data = NULL;
        if (other->shape.dims[axis] < 0) work->other.tensors[edge->id] = NULL;
    } else if (other->data && fr_dtype_is_integer(other->dtype)) {
        FR_NEED(other->data = fr_arena_alloc(&work->other.arena, 1, fr_tensor_bytes(other)));
        for (int64_t i = 0; i < fr_shape_count(&other->shape); i++)
            fr_set_int(other, i, (int64_t)((uint64_t)fr_get_int(sample, i) + (uint64_t)work->change));
    }
    return NULL;
}

// Notes that the body reads the edge.
static void rely(follower *work, const fr_edge *edge, fr_reliance reliance) {
    if (!depends(work, edge)) return;
    fr_length_mark *mark = &work->marks[edge->id];
    work->failed |= mark->is_present || (reliance >= FR_RELIES_ON_SHAPE && shape_varies(work, edge));
    if (reliance > mark->reliance) mark->reliance = reliance;
}

// ---- Attention ----

static bool takes_any_size(int slot) {
    switch (slot) {
    case FR_ATTENTION_PAST_K:
    case FR_ATTENTION_PAST_V:
    case FR_ATTENTION_MASK:
    case FR_ATTENTION_BIAS:
    case FR_ATTENTION_PADDING:
    case FR_ATTENTION_TOTAL:
    case FR_ATTENTION_POSITIONS:
    case FR_ATTENTION_COS:
    case FR_ATTENTION_SIN: return true;
    default: return false;
    }
}

static fr_status follow_attention(follower *work, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++)
        rely(work, node->inputs[i], takes_any_size(i) ? FR_RELIES_ON_RANK : FR_RELIES_ON_SHAPE);
    // A past that is an input has its other sizes in the signature, and Y's shape may follow from those.
    bool grows = depends(work, fr_node_input(node, FR_ATTENTION_TOTAL));
    for (int slot = FR_ATTENTION_PAST_K; slot <= FR_ATTENTION_PAST_V; slot++) {
        const fr_edge *past = fr_node_input(node, slot);
        grows |= depends(work, past);
        work->failed |= depends(work, past) && past->producer;
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (!output) continue;
        const fr_tensor *sample = work->sample[output->id];
        work->is_late[output->id] = true;
        // A backend may leave out a node whose outputs are empty, and a result that is known would be folded.
        work->failed |= sample->data || (i == FR_ATTENTION_Y && !fr_shape_count(&sample->shape));
        if (i == FR_ATTENTION_Y || !grows) continue;
        FR_TRY(vary(work, output, FR_LENGTH_VARIES));
        work->marks[output->id].is_present = true;
    }
    return NULL;
}

// Whether the present is as long as an input plus a fixed number, so that the prelude can know its shape.
static bool follows_its_past(const fr_edge *present) {
    const fr_edge *past = fr_past_of(present);
    return past && !past->producer && !past->weight && !fr_node_input(present->producer, FR_ATTENTION_TOTAL);
}

// ---- Other nodes ----

static fr_status step_at_other_length(follower *work, const fr_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) work->other.tensors[node->outputs[i]->id] = NULL;
    }
    if (!fr_probe_can_step(&work->other, node)) return NULL;
    return fr_unless_fatal(fr_probe_step(&work->other, node, &(double){0}));
}

// For a node that reads something that depends on the length. The body takes it if it is the same work at any length.
static bool belongs_in_prelude(const follower *work, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!depends(work, input)) continue;
        if (fr_decides_shape(node, i) ? elements_vary(work, input) : shape_varies(work, input)) return true;
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output && (work->sample[output->id]->data || shape_varies(work, output))) return true;
    }
    return false;
}

static void put_in_prelude(follower *work, const fr_node *node) {
    work->failed |= (node->op->flags & FR_OP_NEVER_FOLDED) != 0;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input || !work->is_late[input->id]) continue;
        work->failed |= !work->marks[input->id].is_present || !fr_reads_only_sizes(node) || !follows_its_past(input);
    }
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) work->marks[node->outputs[i]->id].depends = true;
    }
}

// The prelude may still repeat the node, if it is light and the prelude needs its result.
static void put_in_body(follower *work, const fr_node *node) {
    bool is_late = node->op->flags & (FR_OP_HEAVY | FR_OP_NEVER_FOLDED);
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        is_late |= work->is_late[node->inputs[i]->id];
        rely(work, node->inputs[i], fr_decides_shape(node, i) ? FR_RELIES_ON_ELEMENTS : FR_RELIES_ON_SHAPE);
    }
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (!output) continue;
        work->other.tensors[output->id] = work->sample[output->id];
        work->is_late[output->id] = is_late && !work->sample[output->id]->data;
    }
}

static fr_status follow_node(follower *work, const fr_node *node) {
    bool any_depends = false;
    for (int i = 0; i < node->input_count; i++) any_depends |= depends(work, node->inputs[i]);
    if (any_depends && fr_node_is(node, OP_INNER_Attention)) return follow_attention(work, node);
    if (any_depends) FR_TRY(step_at_other_length(work, node));
    if (any_depends && belongs_in_prelude(work, node)) {
        put_in_prelude(work, node);
    } else {
        put_in_body(work, node);
    }
    return NULL;
}

static fr_status follow(follower *work, const fr_cache_input *caches) {
    const fr_graph *graph = work->graph;
    FR_TRY(fr_probe_start(&work->other, graph, FR_PROBE_SPECIALISE));
    FR_NEED(work->is_late = fr_arena_alloc(&work->other.arena, graph->edges.count, sizeof *work->is_late));
    memcpy(work->other.tensors, work->sample, graph->edges.count * sizeof *work->sample);
    memset(work->marks, 0, graph->edges.count * sizeof *work->marks);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        if (caches[i].varies) FR_TRY(vary(work, graph->inputs.items[i], caches[i].varies));
    }
    for (size_t i = 0; i < graph->nodes.count && !work->failed; i++) FR_TRY(follow_node(work, graph->nodes.items[i]));
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const fr_edge *output = graph->outputs.items[i];
        if (!work->marks[output->id].is_present) rely(work, output, FR_RELIES_ON_SHAPE);
    }
    return NULL;
}

fr_status fr_follow_length(const fr_probed_graph *probed, const fr_cache_input *caches, int64_t change,
                           fr_length_mark *marks, bool *found) {
    follower work = {.graph = probed->graph, .sample = probed->probe.tensors, .change = change, .marks = marks};
    fr_status status = follow(&work, caches);
    fr_probe_free(&work.other);
    *found = !work.failed;
    return status;
}
