// Images that are picked from one another form a family. Each distinct channel of a family has a slot, so the slots of
// Concat(x, MaxPool(x)) are those of x, twice. This file finds the range that each slot must cover.
#include "rewrites/int8/formats.h"

#include <math.h>

#include "ops/activation.h"
#include "rewrites/int8/balance.h"

// Inputs that the samples did not show reach further, so a range is widened by a share of the distance from the
// channel's mean to its extreme. The share is 1 for a channel of which this many values were seen (30 images of 49
// pixels), and falls with the cube root of the count. Clipping one large value costs more than coarser steps do.
#define COUNT_FOR_DOUBLING 1500
#define MOST_HEADROOM 2
#define ASSUMED_COUNT 10000

typedef struct member {
    size_t parent;        // towards the id of the family's head
    const fr_edge *next;  // in the graph's order
    const fr_edge *first; // this and the next two are the head's
    const fr_edge **last;
    const struct solution *solved;
    int32_t *slots; // for each channel
} member;

// What is remembered of a family.
typedef struct solution {
    int32_t has_format, zero;
    float scales[]; // for each slot
} solution;

struct fr_formats {
    fr_arena *arena;
    const fr_image *images;
    const fr_rewrite_context *context;
    member *members; // by edge id
};

typedef struct family {
    const fr_formats *formats;
    const fr_edge *first;
    int32_t slot_count;
} family;

const fr_calibration *fr_image_calibration(const fr_image *images, const fr_edge *edge) {
    const fr_calibration *given = edge->calibration;
    return given && given->axis == 1 && images[edge->id].rank && given->channels == images[edge->id].channels ? given
                                                                                                              : NULL;
}

// ---- Families ----

static member *head_of(member *members, size_t id) {
    while (members[id].parent != id) id = members[id].parent = members[members[id].parent].parent;
    return &members[id];
}

static int picked_inputs(const fr_node *picker) {
    return fr_node_is(picker, OP_Concat) ? picker->input_count : 1;
}

static void enlist(fr_formats *formats, const fr_edge *edge) {
    if (!edge || !formats->images[edge->id].rank) return;
    member *head = head_of(formats->members, edge->id);
    *(head->last ? head->last : &head->first) = edge;
    head->last = &formats->members[edge->id].next;
}

fr_formats *fr_formats_create(fr_arena *arena, const fr_graph *graph, const fr_image *images,
                              const fr_rewrite_context *context) {
    fr_formats *formats = fr_arena_alloc(arena, 1, sizeof *formats);
    member *members = fr_arena_alloc(arena, graph->edges.count, sizeof *members);
    if (!formats || !members) return NULL;
    *formats = (fr_formats){arena, images, context, members};
    for (size_t id = 0; id < graph->edges.count; id++) members[id].parent = id;
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_node *picker = graph->edges.items[id]->producer;
        for (int i = 0; images[id].source == FR_IMAGE_PICKED && i < picked_inputs(picker); i++)
            head_of(members, picker->inputs[i]->id)->parent = head_of(members, id)->parent;
    }
    for (size_t i = 0; i < graph->inputs.count; i++) enlist(formats, graph->inputs.items[i]);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        for (int output = 0; output < node->output_count; output++) enlist(formats, node->outputs[output]);
    }
    return formats;
}

static const fr_edge *next_of(const family *all, const fr_edge *edge) {
    return all->formats->members[edge->id].next;
}

static fr_status number_slots(family *all) {
    const fr_image *images = all->formats->images;
    member *members = all->formats->members;
    for (const fr_edge *edge = all->first; edge; edge = next_of(all, edge)) {
        fr_image image = images[edge->id];
        int32_t *slots = members[edge->id].slots = fr_arena_alloc(all->formats->arena, image.channels, sizeof *slots);
        FR_NEED(slots && image.channels <= INT32_MAX - all->slot_count);
        int64_t c = 0;
        for (int i = 0; image.source == FR_IMAGE_PICKED && i < picked_inputs(edge->producer); i++) {
            size_t input = edge->producer->inputs[i]->id;
            for (int64_t from = image.first; from < images[input].channels && c < image.channels; from++)
                slots[c++] = members[input].slots[from];
        }
        while (c < image.channels) slots[c++] = all->slot_count++;
    }
    return NULL;
}

// ---- Ranges ----

// What is known of an image from the activation that makes it.
typedef struct activated {
    float lowest, highest;        // of any result
    const fr_calibration *before; // of its input, if large results follow that; else NULL
} activated;

static activated activation_of(const fr_image *images, const fr_edge *edge) {
    fr_activation function;
    if (images[edge->id].source != FR_IMAGE_MAPPED || !fr_activation_of(edge->producer, &function))
        return (activated){-INFINITY, INFINITY};
    const fr_calibration *before = fr_image_calibration(images, edge->producer->inputs[0]);
    switch (function.kind) {
    case FR_ACT_CLAMP: return (activated){fminf(function.alpha, function.beta), function.beta, before};
    case FR_ACT_HARD_SIGMOID:
    case FR_ACT_SIGMOID: return (activated){0, 1};
    case FR_ACT_TANH: return (activated){-1, 1};
    case FR_ACT_SWISH: return (activated){function.alpha > 0 ? -0.279f / function.alpha : -INFINITY, INFINITY, before};
    case FR_ACT_HARD_SWISH: return (activated){-0.375f, INFINITY, before};
    case FR_ACT_GELU:
    case FR_ACT_GELU_TANH: return (activated){-0.171f, INFINITY, before};
    default: return (activated){-INFINITY, INFINITY, before};
    }
}

static bool is_finite_at(const fr_calibration *seen, int64_t c) {
    return isfinite(seen->lowest[c]) && isfinite(seen->highest[c]) && isfinite(seen->mean[c]) && isfinite(seen->rms[c]);
}

static float headroom_of(const fr_calibration *seen) {
    return (float)fmin(MOST_HEADROOM, cbrt(COUNT_FOR_DOUBLING / (seen->count > 0 ? seen->count : ASSUMED_COUNT)));
}

// A channel that a ReLU left at 0 in every sample, or nearly, has no spread of its own. That of the ReLU's input tells
// how far it may reach. Returns false if a sample was not finite.
static bool widen_ranges(const family *all, const fr_edge *edge, fr_slot *slots) {
    const fr_calibration *seen = fr_image_calibration(all->formats->images, edge);
    activated known = activation_of(all->formats->images, edge);
    if (!seen) return true;
    float headroom = headroom_of(seen);
    for (int64_t c = 0; c < seen->channels; c++) {
        if (!is_finite_at(seen, c)) return false;
        float above = seen->highest[c] - seen->mean[c], below = seen->mean[c] - seen->lowest[c];
        if (known.before && is_finite_at(known.before, c)) {
            above = fmaxf(above, known.before->highest[c] - known.before->mean[c]);
            below = fminf(below, -seen->lowest[c]);
        }
        fr_slot *slot = &slots[all->formats->members[edge->id].slots[c]];
        slot->headroom = fmaxf(slot->headroom, headroom);
        slot->highest = fmaxf(slot->highest, fminf(seen->highest[c] + headroom * above, known.highest));
        if (seen->lowest[c] < 0)
            slot->lowest = fminf(slot->lowest, fmaxf(seen->lowest[c] - headroom * below, known.lowest));
    }
    return true;
}

// ---- Solving a family ----

static bool is_filtered_by(const fr_node *node, const fr_edge *edge) {
    return fr_is_constant_conv(node) && node->inputs[0] == edge;
}

// Whether the node may come to read the edge through a DequantizeLinear.
static bool may_dequantise(const fr_image *images, const fr_node *node) {
    fr_image_source source = fr_image_source_of(images, node);
    return source == FR_IMAGE_MAPPED || source == FR_IMAGE_AVERAGED;
}

static fr_status solve_in(const family *all, fr_arena *scratch, solution *solved) {
    const fr_image *images = all->formats->images;
    fr_slot *slots = fr_arena_alloc(scratch, (size_t)all->slot_count, sizeof *slots);
    FR_NEED(slots);
    FR_LIST(fr_slot_reader) readers = {0};
    for (const fr_edge *edge = all->first; edge; edge = next_of(all, edge)) {
        if (!widen_ranges(all, edge, slots)) return NULL;
        fr_slot_reader reader = {all->formats->members[edge->id].slots, fr_image_calibration(images, edge)};
        for (int i = 0; reader.seen && i < edge->use_count; i++) {
            reader.conv = is_filtered_by(edge->uses[i], edge) ? edge->uses[i] : NULL;
            if (reader.conv || may_dequantise(images, edge->uses[i])) FR_NEED(FR_PUSH(scratch, readers, reader));
        }
    }
    fr_balance problem = {slots, all->slot_count, readers.items, readers.count};
    FR_TRY(fr_balance_scales(&problem, scratch, solved->scales, &solved->zero));
    solved->has_format = true;
    return NULL;
}

static fr_status solve(const void *context, void *bytes) {
    fr_arena scratch = {0};
    fr_status status = solve_in(context, &scratch, bytes);
    fr_arena_free(&scratch);
    return status;
}

static fr_key with_calibration(fr_key key, const fr_calibration *seen) {
    return fr_key_join(key, seen ? seen->key : (fr_key){0});
}

// Covers everything that `solve` reads.
static fr_key key_of(const family *all) {
    const fr_image *images = all->formats->images;
    fr_key key = fr_key_string((fr_key){0}, "byte format");
    for (const fr_edge *edge = all->first; edge; edge = next_of(all, edge)) {
        activated known = activation_of(images, edge);
        key = fr_key_bytes(key, all->formats->members[edge->id].slots, images[edge->id].channels * sizeof(int32_t));
        key = fr_key_bytes(key, (float[]){known.lowest, known.highest}, 2 * sizeof(float));
        key = with_calibration(with_calibration(key, fr_image_calibration(images, edge)), known.before);
        for (int i = 0; i < edge->use_count; i++) {
            const fr_node *reader = edge->uses[i];
            if (is_filtered_by(reader, edge))
                key =
                    fr_key_int(fr_key_join(key, reader->inputs[1]->weight->key), ferrule_node_int(reader, "group", 1));
            else if (may_dequantise(images, reader))
                key = fr_key_string(key, "dequantised");
        }
    }
    return key;
}

// What is remembered may have been read from a damaged file.
static bool is_usable(const solution *solved, int32_t slot_count) {
    bool usable = solved->has_format && solved->zero >= 0 && solved->zero <= UINT8_MAX;
    for (int32_t i = 0; i < slot_count; i++)
        usable &= solved->scales[i] >= FR_LEAST_SCALE && solved->scales[i] <= FR_GREATEST_SCALE;
    return usable;
}

fr_status fr_format_of(fr_formats *formats, const fr_edge *image, fr_byte_format *format) {
    static const solution none;
    member *head = head_of(formats->members, image->id);
    if (!head->solved) {
        family all = {formats, head->first};
        const void *bytes;
        FR_TRY(number_slots(&all));
        FR_TRY(formats->context->remember(formats->context->device, key_of(&all),
                                          sizeof(solution) + all.slot_count * sizeof(float), solve, &all, &bytes));
        head->solved = is_usable(bytes, all.slot_count) ? bytes : &none;
    }
    *format = (fr_byte_format){0};
    if (head->solved == &none) return NULL;
    int64_t channels = formats->images[image->id].channels;
    float *scales = fr_arena_alloc(formats->arena, channels, sizeof *scales);
    FR_NEED(scales);
    for (int64_t c = 0; c < channels; c++) scales[c] = head->solved->scales[formats->members[image->id].slots[c]];
    *format = (fr_byte_format){scales, head->solved->zero};
    return NULL;
}
