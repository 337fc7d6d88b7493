#include "precision/groups.h"

#include "passes/steps.h"

// Spelled-out attention has at most this many nodes from one product to the other.
#define ATTENTION_DEPTH 16
// A batch normalisation and a spelled-out activation have at most this many.
#define FUSION_DEPTH 8
// The time to write and read an element as a float and not as a byte, at about 50 GB/s.
#define CONVERSION_SECONDS 0.12e-9

const fr_precision fr_methods[FR_METHOD_COUNT] = {FR_PRECISION_F32, FR_PRECISION_F16, FR_PRECISION_WEIGHTS_INT8,
                                                  FR_PRECISION_INT8, FR_PRECISION_WEIGHTS_INT4};

// The model's graph, or a body. The marks are by edge id.
typedef struct scope {
    fr_harness *harness;
    fr_groups *groups;
    const fr_graph *graph;
    bool *varies;         // it depends on an input
    bool *follows_layers; // its elements depend on a layer
    bool *reaches_output; // a float output depends on it through floats alone
    size_t *visited;      // one more than the id of the last node from which a walk came here
} scope;

static bool may_hold_floats(const fr_edge *edge) {
    return edge->type.kind != FERRULE_TENSOR || !edge->type.dtype || fr_dtype_is_float(edge->type.dtype);
}

static bool has_layers(const fr_node *node) {
    for (int i = 0; i < node->attribute_count; i++) {
        const fr_graph *body = fr_body_at(node, i);
        for (size_t index = 0; body && index < body->nodes.count; index++)
            if (has_layers(body->nodes.items[index])) return true;
    }
    return fr_node_can_be_layer(node);
}

static bool any_input_is(const fr_node *node, const bool *marks) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && marks[node->inputs[i]->id]) return true;
    return false;
}

static bool reads_only_shapes(const fr_node *node) {
    return node->op && node->op->flags & FR_OP_SHAPE_ONLY;
}

static void mark_forwards(const scope *here) {
    for (size_t i = 0; i < here->graph->inputs.count; i++) here->varies[here->graph->inputs.items[i]->id] = true;
    for (size_t index = 0; index < here->graph->nodes.count; index++) {
        const fr_node *node = here->graph->nodes.items[index];
        bool varies = any_input_is(node, here->varies);
        bool follows = has_layers(node) || (!reads_only_shapes(node) && any_input_is(node, here->follows_layers));
        for (int i = 0; i < node->output_count; i++) {
            if (!node->outputs[i]) continue;
            here->varies[node->outputs[i]->id] = varies;
            here->follows_layers[node->outputs[i]->id] = follows;
        }
    }
}

static void mark_backwards(const scope *here) {
    for (size_t i = 0; i < here->graph->outputs.count; i++)
        here->reaches_output[here->graph->outputs.items[i]->id] = may_hold_floats(here->graph->outputs.items[i]);
    for (size_t index = here->graph->nodes.count; index-- > 0;) {
        const fr_node *node = here->graph->nodes.items[index];
        if (!fr_any_output_is(node, here->reaches_output)) continue;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] && may_hold_floats(node->inputs[i])) here->reaches_output[node->inputs[i]->id] = true;
    }
}

// ---- Which layers go together ----

static bool multiplies_activations(const scope *here, const fr_node *node) {
    bool is_product = fr_node_is(node, OP_MatMul) || fr_node_is(node, OP_Einsum) || fr_node_is(node, OP_MS_FusedMatMul);
    return is_product && node->input_count == 2 && node->inputs[0] && node->inputs[1] &&
           here->varies[node->inputs[0]->id] && here->varies[node->inputs[1]->id];
}

// The product of activations that gives the scores from which `edge` follows through a Softmax, or NULL.
static const fr_node *scores_behind(const scope *here, const fr_node *from, const fr_edge *edge, int depth,
                                    bool passed_softmax) {
    const fr_node *node = edge ? edge->producer : NULL;
    if (!node || depth == ATTENTION_DEPTH || reads_only_shapes(node) || here->visited[edge->id] == from->id + 1)
        return NULL;
    here->visited[edge->id] = from->id + 1;
    if (fr_node_can_be_layer(node)) return passed_softmax && multiplies_activations(here, node) ? node : NULL;
    passed_softmax |= fr_node_is(node, OP_Softmax);
    for (int i = 0; i < node->input_count; i++) {
        const fr_node *found = scores_behind(here, from, node->inputs[i], depth + 1, passed_softmax);
        if (found) return found;
    }
    return NULL;
}

static fr_group *group_to_join(const scope *here, const fr_node *layer) {
    for (int i = 0; i < 2 && multiplies_activations(here, layer); i++) {
        const fr_node *scores = scores_behind(here, layer, layer->inputs[i], 0, false);
        if (scores) return fr_group_of(here->groups, scores->name);
    }
    const fr_edge *input = layer->inputs[0];
    for (int i = 0; fr_is_dense_layer(layer) && i < input->use_count; i++) {
        const fr_node *sibling = input->uses[i];
        fr_group *group = fr_group_of(here->groups, sibling->name);
        if (group && fr_is_dense_layer(sibling) &&
            group->is_measurable == fr_any_output_is(layer, here->reaches_output) &&
            fr_shape_equal(&sibling->inputs[1]->shape, &layer->inputs[1]->shape))
            return group;
    }
    return NULL;
}

// `next` counts off the harness's layers, which are in the order in which this meets them.
static fr_status add_graph(fr_harness *harness, fr_groups *groups, const fr_graph *graph, bool reaches_output,
                           size_t *next) {
    size_t count = graph->edges.count;
    bool *marks = fr_arena_alloc(&harness->arena, 3 * count, sizeof *marks);
    size_t *visited = fr_arena_alloc(&harness->arena, count, sizeof *visited);
    FR_NEED(marks && visited);
    scope here = {harness, groups, graph, marks, marks + count, marks + 2 * count, visited};
    mark_forwards(&here);
    if (reaches_output) mark_backwards(&here);
    for (size_t i = 0; graph == harness->layers.graph && i < graph->outputs.count; i++)
        groups->follows_layers[i] = here.follows_layers[graph->outputs.items[i]->id];

    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        bool is_measurable = fr_any_output_is(node, here.reaches_output);
        if (*next < harness->layers.nodes.count && harness->layers.nodes.items[*next] == node) {
            ++*next;
            fr_group *group = group_to_join(&here, node);
            if (!group) group = &groups->items[groups->count++];
            group->is_measurable = is_measurable;
            FR_NEED(FR_PUSH(&harness->arena, group->layers, node));
            FR_NEED(fr_map_put(&groups->by_layer, fr_name_key(node->name), group));
        }
        for (int i = 0; i < node->attribute_count; i++)
            if (fr_body_at(node, i)) FR_TRY(add_graph(harness, groups, fr_body_at(node, i), is_measurable, next));
    }
    return NULL;
}

fr_status fr_find_groups(fr_harness *harness, fr_groups *groups) {
    *groups = (fr_groups){0};
    FR_NEED(groups->items = fr_arena_alloc(&harness->arena, harness->layers.nodes.count, sizeof *groups->items));
    FR_NEED(groups->follows_layers = fr_arena_alloc(&harness->arena, harness->output_count, sizeof(bool)));
    return add_graph(harness, groups, harness->layers.graph, true, &(size_t){0});
}

// The first layer that the node's result reaches, if nothing else reads it on the way.
static const fr_node *only_reader(const fr_node *node, int depth) {
    const fr_edge *result = fr_node_output(node, 0);
    if (!result || !result->use_count || result->is_output || depth == FUSION_DEPTH) return NULL;
    const fr_node *last = result->uses[result->use_count - 1]; // a spelled-out activation reads its input twice
    return fr_node_can_be_layer(last) ? (result->use_count == 1 ? last : NULL) : only_reader(last, depth + 1);
}

fr_status fr_join_fused_groups(fr_harness *harness, fr_groups *groups, const fr_sample_inputs *sample) {
    bool *has_step = fr_arena_alloc(&harness->arena, groups->count, sizeof *has_step);
    FR_NEED(has_step);
    fr_trace trace = {0};
    fr_status status = fr_harness_trace(harness, harness->float32, sample, &trace);
    for (size_t i = 0; i < trace.steps.count; i++) {
        const fr_group *group = fr_group_of(groups, trace.steps.items[i].layer);
        if (group) has_step[group - groups->items] = true;
    }
    fr_arena_free(&trace.arena);
    FR_TRY(status);
    for (size_t i = 0; i < groups->count; i++) {
        fr_node *layer = groups->items[i].layers.items[0];
        const fr_node *reader = has_step[i] || !fr_node_is(layer, OP_Conv) ? NULL : only_reader(layer, 0);
        fr_group *joined = fr_node_is(reader, OP_Conv) ? fr_group_of(groups, reader->name) : NULL;
        if (!joined || !has_step[joined - groups->items]) continue;
        FR_NEED(FR_PUSH(&harness->arena, joined->layers, layer));
        FR_NEED(fr_map_put(&groups->by_layer, fr_name_key(layer->name), joined));
        groups->items[i] = (fr_group){0};
    }
    return NULL;
}

fr_status fr_calibrate_groups(fr_harness *harness, fr_groups *groups, const fr_ranges *ranges, unsigned kinds) {
    groups->ranges = ranges;
    groups->calibrated = kinds;
    if (!(kinds & FR_CALIBRATE_IMAGES)) return NULL;
    const fr_graph *graph = harness->layers.graph;
    fr_group **latest =
        fr_arena_alloc(&harness->arena, graph->edges.count, sizeof *latest); // convolution before each edge
    FR_NEED(latest);
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        fr_group *own = fr_group_of(groups, node->name), *source = NULL;
        for (int i = 0; i < node->input_count; i++) {
            const fr_edge *input = node->inputs[i];
            fr_group *each = input && fr_ranges_elements(ranges, input) > 0 ? latest[input->id] : NULL;
            if (each && (!source || each > source)) source = each;
        }
        if (own && !fr_node_is(node, OP_Conv)) continue;
        if (own && own != source) {
            own->source = source;
            own->conversion_seconds = CONVERSION_SECONDS * fr_ranges_elements(ranges, node->inputs[0]);
        }
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i]) latest[node->outputs[i]->id] = own ? own : source;
    }
    return NULL;
}

// ---- Choices ----

void fr_give_groups(const fr_groups *groups, fr_precision precision) {
    for (fr_group *group = groups->items; group < groups->items + groups->count; group++)
        group->precision = group->with[precision].is_offered ? precision : FR_PRECISION_F32;
}

fr_status fr_choices_of_groups(const fr_groups *groups, bool is_forced, fr_choices *choices) {
    for (const fr_group *group = groups->items; group < groups->items + groups->count; group++) {
        fr_layer_choice choice = {group->precision, is_forced && group->precision != FR_PRECISION_F32};
        for (size_t i = 0; i < group->layers.count; i++)
            FR_TRY(fr_choices_set_layer(choices, group->layers.items[i]->name, choice));
    }
    return groups->ranges ? fr_ranges_export(groups->ranges, groups->calibrated, choices) : NULL;
}

fr_status fr_open_trial_of_groups(fr_harness *harness, const fr_groups *groups, bool is_forced,
                                  ferrule_session **trial) {
    fr_choices choices = {0};
    fr_status status = fr_choices_of_groups(groups, is_forced, &choices);
    if (!status) status = fr_trial_open(harness->trials, &(fr_trial_options){&choices}, trial);
    fr_choices_free(&choices);
    return status;
}
