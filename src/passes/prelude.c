// Cutting a probed graph into its prelude and its body, once fr_follow_length has found where.
#include "passes/prelude.h"

#include <string.h>

#include "passes/follow_length.h"

typedef struct splitter {
    const fr_graph *graph;
    const fr_cache_input *caches;
    fr_probed_graph probed;
    const fr_tensor **sample; // by edge id: the probe's tensors, before any is hidden
    fr_length_mark *marks;
    fr_edge_list sources, results; // the prelude's inputs and outputs
    fr_prelude *prelude;
} splitter;

// ---- Where to cut ----

static void rely_on_the_sample(splitter *work) {
    memset(work->marks, 0, work->graph->edges.count * sizeof *work->marks);
    for (size_t i = 0; i < work->graph->inputs.count; i++) {
        size_t id = work->graph->inputs.items[i]->id;
        if (!work->caches[i].varies) continue;
        work->marks[id].depends = true;
        work->marks[id].reliance = work->sample[id]->data ? FR_RELIES_ON_ELEMENTS : FR_RELIES_ON_SHAPE;
    }
    work->prelude->serves_one_length = true;
}

// A shorter cache is tried too, since the sample's may be the longest that the model has positions for.
static fr_status mark_edges(splitter *work) {
    bool found;
    FR_TRY(fr_follow_length(&work->probed, work->caches, 1, work->marks, &found));
    if (!found) FR_TRY(fr_follow_length(&work->probed, work->caches, -1, work->marks, &found));
    if (!found) rely_on_the_sample(work);
    return NULL;
}

// Hides the elements of what depends on the length, so that a copy does not fold it. With `but_guarded`, the elements
// that a guard checks are shown.
static fr_status hide_elements(splitter *work, bool but_guarded) {
    fr_probe *probe = &work->probed.probe;
    for (size_t id = 0; id < work->graph->edges.count; id++) {
        const fr_length_mark *mark = &work->marks[id];
        const fr_tensor *sample = probe->tensors[id] = work->sample[id];
        if (!mark->depends || !sample->data || (but_guarded && mark->reliance == FR_RELIES_ON_ELEMENTS)) continue;
        fr_tensor hidden = {sample->dtype, sample->shape};
        FR_NEED(probe->tensors[id] = fr_arena_copy(&probe->arena, &hidden, 1, sizeof hidden));
    }
    return NULL;
}

static fr_status list_ports(splitter *work) {
    fr_arena *arena = &work->probed.probe.arena;
    const fr_graph *graph = work->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) FR_NEED(FR_PUSH(arena, work->sources, graph->inputs.items[i]));
    for (size_t id = 0; id < graph->edges.count; id++) {
        fr_edge *edge = graph->edges.items[id];
        const fr_length_mark *mark = &work->marks[id];
        if (mark->is_present && edge->use_count) FR_NEED(FR_PUSH(arena, work->sources, edge));
        // The signature has the ranks of inputs.
        if (mark->reliance > (edge->producer ? FR_RELIES_ON_NOTHING : FR_RELIES_ON_RANK))
            FR_NEED(FR_PUSH(arena, work->results, edge));
    }
    return NULL;
}

// ---- The prelude ----

static fr_prelude_source source_of(const splitter *work, const fr_edge *edge) {
    const fr_edge *input = edge->producer ? fr_past_of(edge) : edge;
    const fr_tensor *own = work->sample[edge->id];
    fr_prelude_source source = {.is_keyed = own->data};
    while (work->graph->inputs.items[source.input] != input) source.input++;
    if (input != edge)
        source.added = own->shape.dims[FR_LENGTH_AXIS] - work->sample[input->id]->shape.dims[FR_LENGTH_AXIS];
    return source;
}

// Whether two sources are pasts, or presents, that are likely to have one shape at every step.
static bool grow_together(const splitter *work, size_t a, size_t b) {
    const fr_prelude_source *sources = work->prelude->sources;
    const fr_cache_input *first = &work->caches[sources[a].input], *second = &work->caches[sources[b].input];
    const fr_edge *const *edges = (const fr_edge *const *)work->prelude->graph->inputs.items;
    return first->varies == FR_LENGTH_VARIES && second->varies == FR_LENGTH_VARIES &&
           first->port.use == second->port.use && sources[a].added == sources[b].added &&
           edges[a]->type.dtype == edges[b]->type.dtype && fr_shape_equal(&edges[a]->shape, &edges[b]->shape);
}

// Exporters have each layer cut its own mask to its own past's length. Reading one past's shape for all of them makes
// those nodes equal, so that they merge.
static fr_status share_lengths(splitter *work) {
    fr_prelude *prelude = work->prelude;
    fr_edge_list *inputs = &prelude->graph->inputs;
    for (size_t i = 0; i < inputs->count; i++) {
        for (size_t first = 0; first < i && inputs->items[i]->use_count; first++) {
            if (!inputs->items[first]->use_count || !grow_together(work, first, i)) continue;
            fr_edge_replace(inputs->items[i], inputs->items[first]);
            fr_equal_lengths pair = {prelude->sources[i].input, prelude->sources[first].input};
            FR_NEED(FR_PUSH(&prelude->graph->arena, prelude->equal_lengths, pair));
            break;
        }
    }
    FR_TRY(fr_graph_tidy(prelude->graph));
    return fr_merge_equal_nodes(prelude->graph);
}

static fr_status drop_unread_sources(fr_prelude *prelude) {
    fr_edge_list *inputs = &prelude->graph->inputs;
    size_t kept = 0;
    for (size_t i = 0; i < inputs->count; i++) {
        if (!fr_edge_is_read(inputs->items[i])) continue;
        prelude->sources[kept] = prelude->sources[i];
        inputs->items[kept++] = inputs->items[i];
    }
    inputs->count = kept;
    return fr_graph_tidy(prelude->graph);
}

static fr_status make_prelude(splitter *work) {
    fr_prelude *prelude = work->prelude;
    FR_TRY(hide_elements(work, false));
    FR_TRY(fr_copy_probed(&work->probed, &work->sources, &work->results, &prelude->graph));
    fr_arena *arena = &prelude->graph->arena;
    FR_NEED(prelude->sources = fr_arena_alloc(arena, work->sources.count, sizeof *prelude->sources));
    for (size_t i = 0; i < work->sources.count; i++) prelude->sources[i] = source_of(work, work->sources.items[i]);
    FR_TRY(share_lengths(work));
    return drop_unread_sources(prelude);
}

// ---- The body ----

static fr_status make_body(splitter *work, fr_graph **body) {
    fr_prelude *prelude = work->prelude;
    fr_arena *arena = &prelude->graph->arena;
    fr_edge_list inputs = work->sources;
    inputs.count = work->graph->inputs.count;
    FR_NEED(prelude->guards = fr_arena_alloc(arena, work->results.count, sizeof *prelude->guards));
    for (size_t i = 0; i < work->results.count; i++) {
        fr_edge *edge = work->results.items[i];
        const fr_tensor *sample = work->sample[edge->id];
        fr_guard *guard = &prelude->guards[i];
        *guard = (fr_guard){work->marks[edge->id].reliance, {sample->dtype, sample->shape}, -1};
        if (guard->reliance == FR_RELIES_ON_ELEMENTS) {
            FR_NEED(guard->sample.data = fr_arena_copy(arena, sample->data, 1, fr_tensor_bytes(sample)));
        } else if (edge->producer) {
            guard->body_input = (int)inputs.count;
            FR_NEED(FR_PUSH(&work->probed.probe.arena, inputs, edge));
        }
    }
    FR_TRY(hide_elements(work, true));
    return fr_copy_probed(&work->probed, &inputs, &work->graph->outputs, body);
}

static int input_index(const fr_graph *graph, const fr_edge *edge) {
    for (size_t i = 0; edge && !edge->producer && i < graph->inputs.count; i++) {
        if (graph->inputs.items[i] == edge) return (int)i;
    }
    return -1;
}

// A GroupQueryAttention is left out, since no rewrite assumes anything of it.
fr_status fr_guard_attention(fr_prelude *prelude, const fr_graph *body) {
    for (size_t index = 0; index < body->nodes.count; index++) {
        const fr_node *node = body->nodes.items[index];
        if (!fr_node_is(node, OP_INNER_Attention) || fr_node_input(node, FR_ATTENTION_TOTAL)) continue;
        fr_guarded_attention guarded = {node, fr_attention_parameters_of(node)};
        for (int i = 0; i < node->input_count; i++) guarded.body_inputs[i] = input_index(body, node->inputs[i]);
        FR_NEED(FR_PUSH(&prelude->graph->arena, prelude->attentions, guarded));
    }
    return NULL;
}

static fr_status split(splitter *work, const fr_tensor *sample, fr_graph **body) {
    FR_TRY(fr_probe_graph(work->graph, sample, &work->probed));
    fr_probe *probe = &work->probed.probe;
    size_t edge_count = work->graph->edges.count;
    FR_NEED(work->sample = fr_arena_copy(&probe->arena, probe->tensors, edge_count, sizeof *work->sample));
    FR_NEED(work->marks = fr_arena_alloc(&probe->arena, edge_count, sizeof *work->marks));
    FR_TRY(mark_edges(work));
    FR_TRY(list_ports(work));
    FR_TRY(make_prelude(work));
    return make_body(work, body);
}

fr_status fr_split_prelude(const fr_graph *graph, const fr_cache_input *caches, const fr_tensor *sample,
                           fr_prelude *prelude, fr_graph **body) {
    *prelude = (fr_prelude){0};
    *body = NULL;
    splitter work = {.graph = graph, .caches = caches, .prelude = prelude};
    fr_status status = split(&work, sample, body);
    fr_probe_free(&work.probed.probe);
    if (status) {
        fr_graph_free(prelude->graph);
        fr_graph_free(*body);
        *prelude = (fr_prelude){0};
        *body = NULL;
    }
    return status;
}
