#include "precision/ranges.h"

#include <math.h>

#include "graph/half.h"
#include "graph/pointer_buffer.h"
#include "rewrites/int8/images.h"

// One run gives about this much of the values at most. If a sample has more, it is run again for the others.
#define BYTES_PER_RUN ((size_t)256 << 20)
// Until a value has been seen, it is taken to be this large.
#define UNSEEN_BYTES (BYTES_PER_RUN >> 4)
// A sample is left out if a value's peak in it is this many times the upper quartile of the samples' peaks. Scales that
// made room for it would leave the others about one level of the 256.
#define OUTLYING 100

typedef struct channel {
    float lowest, highest;
    double sum, squares;
} channel;

typedef struct watched_value {
    const fr_edge *edge;
    unsigned kind;
    channel *channels; // NULL until it has been seen
    int64_t channel_count;
    double elements;       // of all channels and samples
    double bytes_per_byte; // its size over that of the sample's inputs, at most
    bool is_unusable;      // its channels vary, or it is not finite in most samples
} watched_value;

typedef struct observation {
    const fr_sample_inputs *sample;
    float *peaks; // the largest magnitude of each value, or infinity if any element is not finite
    bool is_left_out;
} observation;

struct fr_ranges {
    fr_harness *harness;
    FR_LIST(watched_value) values;
    FR_LIST(observation) observations;
    size_t *place_of; // by edge id: one more than its index in `values`, or 0
};

bool fr_is_dense_layer(const fr_node *layer) {
    bool is_gemm = fr_node_is(layer, OP_Gemm) && !ferrule_node_int(layer, "transA", 0);
    if (!is_gemm && !fr_node_is(layer, OP_MatMul)) return false;
    // The graph has not been folded, so weights may still be on their way through a Transpose or a Cast.
    const fr_edge *weights = layer->inputs[1];
    while (weights->producer && weights->producer->op && weights->producer->input_count == 1 &&
           weights->producer->inputs[0])
        weights = weights->producer->inputs[0];
    return weights->weight && !layer->inputs[0]->weight;
}

static bool is_in_graph(const fr_node *node, const fr_graph *graph) {
    return node->id < graph->nodes.count && graph->nodes.items[node->id] == node;
}

static fr_status watch(fr_ranges *ranges, const fr_edge *edge, unsigned kind) {
    bool is_float = edge->type.dtype == FERRULE_FLOAT32 || fr_dtype_is_half(edge->type.dtype);
    if (ranges->place_of[edge->id] || !is_float) return NULL;
    FR_NEED(FR_PUSH(&ranges->harness->arena, ranges->values, ((watched_value){edge, kind})));
    ranges->place_of[edge->id] = ranges->values.count;
    return NULL;
}

fr_status fr_ranges_create(fr_harness *harness, fr_ranges **result) {
    const fr_graph *graph = harness->layers.graph;
    fr_ranges *ranges = *result = fr_arena_alloc(&harness->arena, 1, sizeof *ranges);
    bool *is_image = fr_arena_alloc(&harness->arena, graph->edges.count, sizeof *is_image);
    FR_NEED(ranges && is_image);
    ranges->harness = harness;
    FR_NEED(ranges->place_of = fr_arena_alloc(&harness->arena, graph->edges.count, sizeof *ranges->place_of));
    FR_TRY(fr_mark_images(graph, is_image));
    for (size_t i = 0; i < graph->edges.count; i++)
        if (is_image[i]) FR_TRY(watch(ranges, graph->edges.items[i], FR_CALIBRATE_IMAGES));
    for (size_t i = 0; i < harness->layers.nodes.count; i++) {
        const fr_node *layer = harness->layers.nodes.items[i];
        if (is_in_graph(layer, graph) && fr_is_dense_layer(layer))
            FR_TRY(watch(ranges, layer->inputs[0], FR_CALIBRATE_ROWS));
    }
    return NULL;
}

// ---- Observing ----

static void forget(watched_value *value) {
    for (int64_t i = 0; i < value->channel_count; i++) value->channels[i] = (channel){INFINITY, -INFINITY};
    value->elements = 0;
}

// Returns the peak. The tensor is [outer, channels, inner].
static float add_elements(channel *channels, const float *data, int64_t outer, int64_t channel_count, int64_t inner) {
    float peak = 0;
    for (int64_t i = 0; i < outer; i++) {
        for (channel *total = channels; total < channels + channel_count; total++, data += inner) {
            channel part = {INFINITY, -INFINITY};
            for (const float *x = data; x < data + inner; x++) {
                part.lowest = *x < part.lowest ? *x : part.lowest;
                part.highest = *x > part.highest ? *x : part.highest;
                part.sum += *x;
                part.squares += (double)*x * *x;
            }
            float largest = -part.lowest > part.highest ? -part.lowest : part.highest;
            peak = !isfinite(part.sum) ? INFINITY : largest > peak ? largest : peak;
            *total = (channel){part.lowest < total->lowest ? part.lowest : total->lowest,
                               part.highest > total->highest ? part.highest : total->highest, total->sum + part.sum,
                               total->squares + part.squares};
        }
    }
    return peak;
}

static fr_status add_tensor(fr_arena *arena, watched_value *value, const fr_tensor *tensor, float *peak) {
    const fr_shape *shape = &tensor->shape;
    int axis = value->kind == FR_CALIBRATE_IMAGES ? 1 : shape->rank - 1;
    if (!fr_shape_count(shape)) return NULL;
    value->is_unusable |= tensor->dtype != FERRULE_FLOAT32 || axis < 0 || axis >= shape->rank ||
                          (value->channels && value->channel_count != shape->dims[axis]);
    if (value->is_unusable) return NULL;
    if (!value->channels) {
        FR_NEED(value->channels = fr_arena_alloc(arena, (size_t)shape->dims[axis], sizeof *value->channels));
        value->channel_count = shape->dims[axis];
        forget(value);
    }
    *peak = add_elements(value->channels, tensor->data, fr_shape_span(shape, 0, axis), value->channel_count,
                         fr_shape_span(shape, axis + 1, shape->rank));
    value->elements += (double)fr_shape_count(shape);
    return NULL;
}

static fr_status add_widened(fr_arena *arena, watched_value *value, const fr_tensor *tensor, float *peak) {
    if (!fr_dtype_is_half(tensor->dtype)) return add_tensor(arena, value, tensor, peak);
    const int64_t count = fr_shape_count(&tensor->shape);
    float *floats = fr_alloc((size_t)count + 1, sizeof *floats);
    FR_NEED(floats);
    for (int64_t i = 0; i < count; i++)
        floats[i] = fr_half_to_float(tensor->dtype, ((const uint16_t *)tensor->data)[i]);
    fr_status status = add_tensor(arena, value, &(fr_tensor){FERRULE_FLOAT32, tensor->shape, floats}, peak);
    fr_free(floats);
    return status;
}

// A trial whose outputs are the model's, and then the watched values.
typedef struct probe {
    ferrule_session *trial;
    ferrule_value **outputs;
    bool *wanted;
} probe;

static size_t end_of_run(const fr_ranges *ranges, size_t first, const fr_sample_inputs *sample) {
    double bytes = 0;
    for (size_t i = first; i < ranges->values.count; i++) {
        double ratio = ranges->values.items[i].bytes_per_byte;
        bytes += ratio > 0 ? ratio * (double)(sample->bytes + 1) : (double)UNSEEN_BYTES;
        if (i > first && bytes > BYTES_PER_RUN) return i;
    }
    return ranges->values.count;
}

static fr_status observe(fr_ranges *ranges, const probe *with, const observation *seen) {
    fr_harness *harness = ranges->harness;
    size_t count = harness->output_count + ranges->values.count;
    for (size_t first = 0, end; first < ranges->values.count; first = end) {
        end = end_of_run(ranges, first, seen->sample);
        memset(with->wanted, false, count * sizeof *with->wanted);
        memset(with->wanted + harness->output_count + first, true, (end - first) * sizeof *with->wanted);
        fr_status status = fr_harness_run(harness, with->trial, seen->sample, with->wanted, NULL, with->outputs);
        for (size_t i = first; !status && i < end; i++) {
            watched_value *value = &ranges->values.items[i];
            const ferrule_value *result = with->outputs[harness->output_count + i];
            double ratio = (double)(fr_value_bytes(result) + 1) / (double)(seen->sample->bytes + 1);
            value->bytes_per_byte = fmax(value->bytes_per_byte, ratio);
            status = add_widened(&harness->arena, value, &result->tensor, &seen->peaks[i]);
        }
        fr_values_clear(with->outputs, count);
        FR_TRY(status);
    }
    return NULL;
}

// Judges one value over all observations, and returns whether that leaves out any more of them. `peaks` is scratch.
static bool leave_out_outliers(fr_ranges *ranges, size_t index, double *peaks) {
    watched_value *value = &ranges->values.items[index];
    size_t count = ranges->observations.count, finite = 0;
    for (size_t i = 0; i < count; i++) {
        float peak = ranges->observations.items[i].peaks[index];
        if (isfinite(peak)) peaks[finite++] = peak;
    }
    value->is_unusable |= 2 * finite < count;
    if (value->is_unusable) return false;
    double usual = fr_quantile(peaks, finite, 0.75);
    bool found = false;
    for (observation *seen = ranges->observations.items; seen < ranges->observations.items + count; seen++) {
        bool outlies = isinf(seen->peaks[index]) || (usual > 0 && seen->peaks[index] > OUTLYING * usual);
        found |= outlies && !seen->is_left_out;
        seen->is_left_out |= outlies;
    }
    return found;
}

// Statistics are gathered as the samples come, so those with an outlier in them have to be gathered again.
static fr_status observe_from(fr_ranges *ranges, const probe *with, size_t first) {
    fr_harness *harness = ranges->harness;
    const observation *all = ranges->observations.items;
    size_t count = ranges->observations.count;
    for (size_t i = first; i < count; i++) {
        FR_TRY(observe(ranges, with, &all[i]));
        fr_harness_advance(harness, i - first, count - first);
    }
    double *peaks = fr_arena_alloc(&harness->arena, count, sizeof *peaks);
    FR_NEED(peaks);
    bool has_outliers = false;
    for (size_t i = 0; i < ranges->values.count; i++) has_outliers |= leave_out_outliers(ranges, i, peaks);
    if (!has_outliers) return NULL;
    for (size_t i = 0; i < ranges->values.count; i++) forget(&ranges->values.items[i]);
    for (size_t i = 0; i < count; i++)
        if (!all[i].is_left_out) FR_TRY(observe(ranges, with, &all[i]));
    return NULL;
}

fr_status fr_ranges_observe(fr_ranges *ranges, const fr_sample_list *samples) {
    fr_harness *harness = ranges->harness;
    fr_arena *arena = &harness->arena;
    size_t first = ranges->observations.count, count = ranges->values.count;
    for (size_t i = 0; count && i < samples->count; i++) {
        if (samples->items[i]->is_blank) continue;
        observation seen = {samples->items[i], fr_arena_alloc(arena, count, sizeof *seen.peaks)};
        FR_NEED(seen.peaks && FR_PUSH(arena, ranges->observations, seen));
    }
    if (ranges->observations.count == first) return NULL;

    const fr_edge **edges = fr_arena_alloc(arena, count, sizeof *edges);
    probe with = {.outputs = fr_arena_alloc(arena, harness->output_count + count, sizeof *with.outputs),
                  .wanted = fr_arena_alloc(arena, harness->output_count + count, sizeof *with.wanted)};
    FR_NEED(edges && with.outputs && with.wanted);
    for (size_t i = 0; i < count; i++) edges[i] = ranges->values.items[i].edge;
    FR_TRY(
        fr_trial_open(harness->trials, &(fr_trial_options){.extra_outputs = edges, .extra_count = count}, &with.trial));
    fr_status status = observe_from(ranges, &with, first);
    ferrule_session_release(with.trial);
    return status;
}

// ---- Results ----

static bool has_statistics(const watched_value *value) {
    return !value->is_unusable && value->elements > 0;
}

size_t fr_ranges_sample_count(const fr_ranges *ranges) {
    size_t count = 0;
    for (size_t i = 0; i < ranges->observations.count; i++) count += !ranges->observations.items[i].is_left_out;
    return count;
}

unsigned fr_ranges_kinds(const fr_ranges *ranges) {
    unsigned kinds = 0;
    for (size_t i = 0; i < ranges->values.count; i++)
        if (has_statistics(&ranges->values.items[i])) kinds |= ranges->values.items[i].kind;
    return kinds;
}

double fr_ranges_elements(const fr_ranges *ranges, const fr_edge *edge) {
    const fr_edge_list *edges = &ranges->harness->layers.graph->edges;
    size_t place = edge->id < edges->count && edges->items[edge->id] == edge ? ranges->place_of[edge->id] : 0;
    if (!place || !has_statistics(&ranges->values.items[place - 1])) return 0;
    return ranges->values.items[place - 1].elements / (double)fr_ranges_sample_count(ranges);
}

static fr_status export_value(const watched_value *value, fr_choices *choices) {
    int64_t count = value->channel_count;
    float *lowest = fr_alloc(4 * (size_t)count, sizeof *lowest);
    FR_NEED(lowest);
    float *highest = lowest + count, *mean = highest + count, *rms = mean + count;
    double per_channel = value->elements / (double)count;
    for (int64_t i = 0; i < count; i++) {
        lowest[i] = value->channels[i].lowest;
        highest[i] = value->channels[i].highest;
        mean[i] = (float)(value->channels[i].sum / per_channel);
        rms[i] = (float)sqrt(value->channels[i].squares / per_channel);
    }
    fr_calibration calibration = {
        value->kind == FR_CALIBRATE_IMAGES ? 1 : -1, count, lowest, highest, mean, rms, per_channel};
    fr_status status = fr_choices_set_calibration(choices, value->edge, &calibration);
    fr_free(lowest);
    return status;
}

static bool is_int8(const fr_choices *choices, const fr_node *layer) {
    fr_precision precision = fr_choices_layer(choices, layer->name).precision;
    return !precision || precision == FR_PRECISION_INT8;
}

static bool has_int8_reader(const fr_choices *choices, const fr_edge *edge) {
    for (int i = 0; i < edge->use_count; i++)
        if (fr_node_can_be_layer(edge->uses[i]) && is_int8(choices, edge->uses[i])) return true;
    return false;
}

fr_status fr_ranges_export(const fr_ranges *ranges, unsigned kinds, fr_choices *choices) {
    const fr_node_list *layers = &ranges->harness->layers.nodes;
    bool has_int8_conv = false;
    for (size_t i = 0; i < layers->count; i++)
        has_int8_conv |= fr_node_is(layers->items[i], OP_Conv) && is_int8(choices, layers->items[i]);
    for (size_t i = 0; i < ranges->values.count; i++) {
        const watched_value *value = &ranges->values.items[i];
        if (!(value->kind & kinds) || !has_statistics(value)) continue;
        if (value->kind == FR_CALIBRATE_IMAGES ? has_int8_conv : has_int8_reader(choices, value->edge))
            FR_TRY(export_value(value, choices));
    }
    return NULL;
}
