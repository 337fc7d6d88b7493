// A quantised convolution reads bytes, so its input is rounded in any case. If other nodes read that image too, such as
// a residual sum, holding it only as bytes saves storing floats, but they then see the rounding as well. That is done
// where the image comes from a quantised layer and goes on to one, and no layer in float would be the worse for it.
#include "rewrites/int8/plan.h"

// With fewer filters in a group, most of an integer GEMM's vectors would be idle.
#define LEAST_GROUP_FILTERS 16
#define MOST_PICTURE_CHANNELS 4

typedef struct facts {
    bool from_integers; // it comes from quantised convolutions, with none in float on the way
    bool is_fresh;      // one node reads it, and it can be computed in a quantised convolution's epilogue
    size_t born;        // the id of the last node before it that is not element-wise, plus 1
    bool feeds;         // a quantised convolution reads it, or what is picked, mapped or averaged from it
    bool loses_nothing; // every reader would round it anyway
    bool accepts;       // every reader can take it in bytes
} facts;

typedef struct planner {
    fr_graph *graph;
    const fr_rewrite_context *context;
    fr_int8_plan *plan;
    fr_formats *formats;
    facts *facts; // by edge id
} planner;

static bool is_image(const planner *state, const fr_edge *edge) {
    return edge && state->plan->images[edge->id].rank;
}

static bool reads_elements(const fr_node *node) {
    return !node->op || !(node->op->flags & FR_OP_SHAPE_ONLY);
}

static fr_status find_format(planner *state, const fr_edge *edge) {
    fr_byte_format *format = &state->plan->planned[edge->id].format;
    return format->scales ? NULL : fr_format_of(state->formats, edge, format);
}

// How many of the node's inputs are images, and how many of those come from integers.
typedef struct sources {
    int count, from_integers;
} sources;

static sources sources_of(const planner *state, const fr_node *node) {
    sources found = {0};
    for (int i = 0; i < node->input_count; i++) {
        if (!is_image(state, node->inputs[i])) continue;
        found.count++;
        found.from_integers += state->facts[node->inputs[i]->id].from_integers;
    }
    return found;
}

// ---- Forwards: the convolutions, and what comes from them ----

bool fr_asks_for_bytes(const fr_node *node) {
    return fr_node_is(node, OP_Conv) && node->inputs[0]->calibration && fr_is_constant_conv(node) &&
           node->choice.precision == FR_PRECISION_INT8;
}

// Whether the convolution turns a picture straight into something that is no image, as a transformer's patches do. That
// is a tiny part of the model's work, and rounding the picture would be much of its error.
static bool embeds_patches(const planner *state, const fr_node *conv) {
    const fr_edge *result = conv->outputs[0];
    for (int i = 0; i < result->use_count; i++)
        if (fr_image_source_of(state->plan->images, result->uses[i]) != FR_IMAGE_FOREIGN) return false;
    fr_image picture = state->plan->images[conv->inputs[0]->id];
    return !result->is_output && picture.source == FR_IMAGE_FOREIGN && picture.channels <= MOST_PICTURE_CHANNELS;
}

// A depthwise filter does so little arithmetic that it gains only if its input is in bytes already.
static bool pays(const planner *state, const fr_node *conv) {
    const fr_shape *filters = &conv->inputs[1]->shape;
    int64_t groups = ferrule_node_int(conv, "group", 1);
    if (groups == 1 || filters->dims[0] / groups >= LEAST_GROUP_FILTERS) return !embeds_patches(state, conv);
    bool is_depthwise = filters->dims[0] == groups && filters->dims[1] == 1 && filters->rank <= 4;
    return is_depthwise && state->facts[conv->inputs[0]->id].from_integers;
}

static fr_status plan_conv(planner *state, const fr_node *conv) {
    const fr_edge *input = conv->inputs[0];
    const fr_calibration *seen = fr_image_calibration(state->plan->images, input);
    fr_image image = state->plan->images[input->id];
    if (!seen || image.is_pixel || image.rank != conv->inputs[1]->shape.rank) return NULL;
    const fr_edge *bias = fr_node_input(conv, 2);
    if (bias && (!bias->weight || bias->shape.rank != 1 || bias->shape.dims[0] != conv->inputs[1]->shape.dims[0]))
        return NULL;
    if (!conv->choice.is_forced && !pays(state, conv)) return NULL;
    FR_TRY(find_format(state, input));
    fr_byte_format format = state->plan->planned[input->id].format;
    if (!format.scales) return NULL;
    return fr_round_filters(&state->graph->arena, state->context, conv, format, seen,
                            &state->plan->planned[conv->outputs[0]->id].filters);
}

static facts follow_inputs(const planner *state, const fr_node *node) {
    sources inputs = sources_of(state, node);
    facts found = {.from_integers = inputs.from_integers == inputs.count, .born = node->id + 1};
    switch (fr_image_source_of(state->plan->images, node)) {
    case FR_IMAGE_PICKED:
    case FR_IMAGE_AVERAGED: return found;
    case FR_IMAGE_MAPPED:
        found.born = 0;
        for (int i = 0; i < node->input_count; i++) {
            if (!is_image(state, node->inputs[i])) continue;
            facts input = state->facts[node->inputs[i]->id];
            found.born = input.born > found.born ? input.born : found.born;
            found.is_fresh |= input.is_fresh;
        }
        found.from_integers |= found.is_fresh;
        return found;
    default: found.from_integers = found.is_fresh = fr_is_quantised(state->plan, node); return found;
    }
}

static int count_readers(const fr_edge *edge) {
    int count = edge->is_output;
    for (int i = 0; i < edge->use_count; i++) count += reads_elements(edge->uses[i]);
    return count;
}

// ---- Backwards: what the readers can take ----

// What holds of all of a node's outputs, except that `feeds` holds of any.
static facts outputs_of(const planner *state, const fr_node *node) {
    facts all = {.loses_nothing = true, .accepts = true};
    for (int i = 0; i < node->output_count; i++) {
        facts output = state->facts[node->outputs[i]->id];
        all.feeds |= output.feeds;
        all.loses_nothing &= output.loses_nothing;
        all.accepts &= output.accepts;
    }
    return all;
}

// What the node says of the images that it reads.
static facts demand_of(const planner *state, const fr_node *node) {
    if (fr_is_quantised(state->plan, node)) return (facts){.feeds = true, .loses_nothing = true, .accepts = true};
    fr_image_source source = fr_image_source_of(state->plan->images, node);
    if (source != FR_IMAGE_PICKED && source != FR_IMAGE_MAPPED && source != FR_IMAGE_AVERAGED) return (facts){0};
    facts after = outputs_of(state, node);
    sources inputs = sources_of(state, node);
    bool all_from_integers = inputs.from_integers == inputs.count;
    if (source != FR_IMAGE_PICKED)
        return (facts){.feeds = after.feeds, .accepts = after.loses_nothing || all_from_integers};
    after.accepts = after.loses_nothing || (after.accepts && all_from_integers);
    return after;
}

static void follow_readers(planner *state, const fr_edge *edge) {
    facts *found = &state->facts[edge->id];
    found->loses_nothing = found->accepts = !edge->is_output;
    for (int i = 0; i < edge->use_count; i++) {
        if (!reads_elements(edge->uses[i])) continue;
        facts demand = demand_of(state, edge->uses[i]);
        found->feeds |= demand.feeds;
        found->loses_nothing &= demand.loses_nothing;
        found->accepts &= demand.accepts;
    }
    if (!found->loses_nothing && !fr_image_calibration(state->plan->images, edge)) found->accepts = false;
}

// ---- Forwards again: what is held ----

// Whether the image has to be in memory, since not all its readers can go on from it in the same pass.
static bool is_stored(const planner *state, const fr_edge *edge) {
    for (int i = 0; i < edge->use_count; i++) {
        const fr_node *reader = edge->uses[i];
        if (reads_elements(reader) && (fr_image_source_of(state->plan->images, reader) != FR_IMAGE_MAPPED ||
                                       state->facts[reader->outputs[0]->id].born > state->facts[edge->id].born))
            return true;
    }
    return false;
}

static fr_status plan_holding(planner *state, const fr_node *node) {
    fr_planned_image *planned = state->plan->planned;
    bool is_picker = fr_image_source_of(state->plan->images, node) == FR_IMAGE_PICKED, holds = false;
    if (is_picker) {
        for (int i = 0; i < node->input_count; i++)
            holds |= is_image(state, node->inputs[i]) && planned[node->inputs[i]->id].is_held;
        holds = holds && demand_of(state, node).accepts;
    } else if (is_image(state, fr_node_output(node, 0))) {
        facts known = state->facts[node->outputs[0]->id];
        holds = known.from_integers && known.feeds && known.accepts && is_stored(state, node->outputs[0]);
    }
    for (int i = 0; holds && i < (is_picker ? node->output_count : 1); i++) {
        FR_TRY(find_format(state, node->outputs[i]));
        planned[node->outputs[i]->id].is_held = planned[node->outputs[i]->id].format.scales;
    }
    for (int i = 0; holds && is_picker && i < node->input_count; i++)
        if (is_image(state, node->inputs[i])) FR_TRY(find_format(state, node->inputs[i]));
    return NULL;
}

fr_status fr_plan_int8(fr_graph *graph, const fr_rewrite_context *context, fr_arena *scratch, fr_int8_plan *plan) {
    fr_image *images = fr_arena_alloc(scratch, graph->edges.count, sizeof *images);
    *plan = (fr_int8_plan){images, fr_arena_alloc(scratch, graph->edges.count, sizeof *plan->planned)};
    planner state = {graph, context, plan, .facts = fr_arena_alloc(scratch, graph->edges.count, sizeof(facts))};
    FR_NEED(images && plan->planned && state.facts);
    fr_find_images(graph, images);
    FR_NEED(state.formats = fr_formats_create(scratch, graph, images, context));

    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (fr_asks_for_bytes(node)) FR_TRY(plan_conv(&state, node));
        plan->quantises_any |= fr_is_quantised(plan, node);
        for (int output = 0; output < node->output_count; output++) {
            const fr_edge *edge = node->outputs[output];
            if (!is_image(&state, edge)) continue;
            state.facts[edge->id] = follow_inputs(&state, node);
            state.facts[edge->id].is_fresh &= count_readers(edge) == 1;
        }
    }
    for (size_t i = graph->nodes.count; i-- > 0;) {
        const fr_node *node = graph->nodes.items[i];
        for (int output = 0; output < node->output_count; output++)
            if (is_image(&state, node->outputs[output])) follow_readers(&state, node->outputs[output]);
    }
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(plan_holding(&state, graph->nodes.items[i]));
    return NULL;
}
