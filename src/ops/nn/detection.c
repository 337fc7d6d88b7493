// RoiAlign, MaxRoiPool and NonMaxSuppression.
#include <math.h>
#include <stdlib.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/nn/regions.h"

// Limits the samples in a bin, so that one huge box cannot take unbounded time.
#define MOST_SAMPLES_ON_A_SIDE 4096

fr_status fr_roi_align_of(const fr_node *node, fr_roi_align *a) {
    *a = (fr_roi_align){.without_half_pixel = true,
                        .bins = {ferrule_node_int(node, "output_height", 1), ferrule_node_int(node, "output_width", 1)},
                        .samples = ferrule_node_int(node, "sampling_ratio", 0),
                        .scale = ferrule_node_float(node, "spatial_scale", 1)};
    FR_CHECK_MODEL(a->samples >= 0 && a->samples <= MOST_SAMPLES_ON_A_SIDE, "'sampling_ratio' is out of range");
    if (node->opset >= 16)
        FR_TRY(FR_CHOICE(node, "coordinate_transformation_mode", &a->without_half_pixel, "half_pixel",
                         "output_half_pixel"));
    return FR_CHOICE(node, "mode", &a->takes_max, "avg", "max");
}

static fr_status roi_align_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_roi_align a;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_roi_align_of(node, &a));
    FR_TRY(fr_inputs_alike(node, FR_INPUT(0) | FR_INPUT(1), FR_FLOATS));
    return fr_expect_dtype(node, 2, FR_INDICES);
}

static fr_status region_shapes(fr_call *call, int64_t columns, const int64_t *bins) {
    FR_TRY(fr_input_has_rank(call, 0, 4, 4));
    FR_TRY(fr_input_has_rank(call, 1, 2, 2));
    int64_t regions = call->in[1]->shape.dims[0];
    call->out[0].shape = FR_SHAPE(regions, call->in[0]->shape.dims[1], bins[0], bins[1]);
    FR_TRY(fr_input_has_shape(call, 1, FR_SHAPE(regions, columns)));
    return fr_input_has_shape(call, 2, FR_SHAPE(regions));
}

static fr_status roi_align_shapes(fr_call *call) {
    fr_roi_align a;
    FR_TRY(fr_roi_align_of(call->node, &a));
    return region_shapes(call, 4, a.bins);
}

// A box is x1, y1, x2, y2.
fr_status fr_region_of(const fr_roi_align *a, const fr_shape *input, const fr_tensor *boxes, const fr_tensor *images,
                       int64_t index, fr_region *region) {
    int64_t image = region->image = fr_get_int(images, index);
    FR_CHECK_INPUT(image >= 0 && image < input->dims[0], "batch index %" PRId64 " is out of range", image);
    for (int axis = 0; axis < 2; axis++) {
        float shift = a->without_half_pixel ? 0 : 0.5f;
        float start = (float)fr_get_real(boxes, index * 4 + 1 - axis) * a->scale - shift;
        float length = (float)fr_get_real(boxes, index * 4 + 3 - axis) * a->scale - shift - start;
        float bin = (a->without_half_pixel ? fmaxf(length, 1) : length) / (float)a->bins[axis];
        FR_CHECK_INPUT(a->samples || bin <= MOST_SAMPLES_ON_A_SIDE, "region %" PRId64 " is too large, or not finite",
                       index);
        int64_t samples = a->samples ? a->samples : (int64_t)ceilf(fmaxf(bin, 0));
        region->sides[axis] = (fr_region_side){start, bin, samples, input->dims[2 + axis]};
    }
    return NULL;
}

static fr_taps side_taps(const fr_region_side *side, int64_t bin, int64_t sample) {
    double x = fr_sample_place(side, bin, sample);
    if (x < 0) return (fr_taps){0};
    int64_t low = (int64_t)x;
    return (fr_taps){2, {low, fr_min(low + 1, side->size - 1)}, {1 - (x - (double)low), x - (double)low}};
}

// The standard's "max" mode takes the greatest weighted corner, not the greatest sample.
static double greatest_corner(const double *plane, int64_t width, const fr_taps *taps) {
    if (!taps[0].count || !taps[1].count) return 0;
    double greatest = -INFINITY;
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 2; j++)
            greatest = fmax(greatest, taps[0].weights[i] * taps[1].weights[j] *
                                          plane[taps[0].places[i] * width + taps[1].places[j]]);
    return greatest;
}

// Sets values[c] to a bin's value in each channel of an image.
static void pool_bin(const fr_shape *input, const double *image, const fr_region_side *sides, const int64_t *bin,
                     bool takes_max, double *values) {
    int64_t count = sides[0].samples * sides[1].samples, plane = input->dims[2] * input->dims[3];
    for (int64_t c = 0; c < input->dims[1]; c++) values[c] = takes_max && count ? -INFINITY : 0;
    for (int64_t i = 0; i < count; i++) {
        fr_taps taps[] = {side_taps(&sides[0], bin[0], i / sides[1].samples),
                          side_taps(&sides[1], bin[1], i % sides[1].samples)};
        for (int64_t c = 0; c < input->dims[1]; c++) {
            if (takes_max)
                values[c] = fmax(values[c], greatest_corner(image + c * plane, input->dims[3], taps));
            else
                values[c] += fr_sample(image + c * plane, input->dims + 2, 2, taps) / (double)count;
        }
    }
}

static fr_status roi_align_evaluate(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    fr_roi_align a;
    FR_TRY(fr_roi_align_of(call->node, &a));
    int64_t channels = input->dims[1], bins = a.bins[0] * a.bins[1];
    double *x = fr_reals(call, call->in[0]), *values = fr_zeros(call, channels);
    FR_NEED(x && values);
    for (int64_t region = 0; region < call->out[0].shape.dims[0]; region++) {
        int64_t bin[2] = {0};
        fr_region box;
        FR_TRY(fr_region_of(&a, input, call->in[1], call->in[2], region, &box));
        for (int64_t i = 0; i < bins; i++, fr_index_next(bin, a.bins, 2)) {
            pool_bin(input, x + box.image * fr_shape_span(input, 1, 4), box.sides, bin, a.takes_max, values);
            for (int64_t c = 0; c < channels; c++)
                fr_set_real(&call->out[0], (region * channels + c) * bins + i, values[c]);
        }
    }
    return NULL;
}

static fr_status roi_pool_shapes(fr_call *call) {
    size_t count = 0;
    const int64_t *bins = ferrule_node_ints(call->node, "pooled_shape", &count);
    FR_CHECK_MODEL(count == 2, "'pooled_shape' needs 2 values");
    return region_shapes(call, 5, bins);
}

// A box is a batch index, x1, y1, x2, y2.
fr_status fr_pooled_region_of(const fr_node *node, const fr_shape *input, const fr_tensor *boxes, int64_t index,
                              fr_region *region) {
    size_t count;
    const int64_t *bins = ferrule_node_ints(node, "pooled_shape", &count);
    float scale = ferrule_node_float(node, "spatial_scale", 1);
    double image = fr_get_real(boxes, index * 5);
    FR_CHECK_INPUT(image >= 0 && image < (double)input->dims[0], "batch index %g is out of range", image);
    region->image = (int64_t)image;
    for (int axis = 0; axis < 2; axis++) {
        float start = roundf((float)fr_get_real(boxes, index * 5 + 2 - axis) * scale);
        float end = roundf((float)fr_get_real(boxes, index * 5 + 4 - axis) * scale);
        region->sides[axis] =
            (fr_region_side){start, fmaxf(end - start + 1, 1) / (float)bins[axis], .size = input->dims[2 + axis]};
    }
    return NULL;
}

// A NaN becomes 0.
static int64_t clamp_place(float place, int64_t size) {
    return place >= (float)size ? size : place > 0 ? (int64_t)place : 0;
}

fr_bin_span fr_pooled_span(const fr_region_side *side, int64_t bin) {
    return (fr_bin_span){clamp_place(floorf((float)bin * side->bin) + side->start, side->size),
                         clamp_place(ceilf((float)(bin + 1) * side->bin) + side->start, side->size)};
}

static fr_status roi_pool_evaluate(fr_call *call) {
    const int64_t *dims = call->in[0]->shape.dims;
    int64_t index[4] = {0}, position = 0;
    fr_region box = {0};
    do {
        if (position % fr_shape_span(&call->out[0].shape, 1, 4) == 0)
            FR_TRY(fr_pooled_region_of(call->node, &call->in[0]->shape, call->in[1], index[0], &box));
        fr_bin_span rows = fr_pooled_span(&box.sides[0], index[2]), columns = fr_pooled_span(&box.sides[1], index[3]);
        int64_t top = (box.image * dims[1] + index[1]) * dims[2];
        double greatest = -INFINITY;
        for (int64_t y = rows.from; y < rows.to; y++)
            for (int64_t x = columns.from; x < columns.to; x++)
                greatest = fmax(greatest, fr_get_real(call->in[0], (top + y) * dims[3] + x));
        fr_set_real(&call->out[0], position++, rows.from < rows.to && columns.from < columns.to ? greatest : 0);
    } while (fr_index_next(index, call->out[0].shape.dims, 4));
    return NULL;
}

enum { BOXES, SCORES, MOST_BOXES, MOST_OVERLAP, LEAST_SCORE };

typedef struct candidate {
    float score, low[2], high[2];
    int64_t index;
} candidate;

typedef struct suppression {
    const float *boxes, *scores;
    int64_t batch, classes, count, most_boxes;
    double most_overlap, least_score;
    bool centred, has_least_score;
} suppression;

static fr_status suppression_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    FR_TRY(fr_inputs_among(node, ~FR_INPUT(MOST_BOXES), FERRULE_BIT(FERRULE_FLOAT32)));
    return fr_expect_dtype(node, MOST_BOXES, FERRULE_BIT(FERRULE_INT64));
}

static fr_status suppression_of(const fr_node *node, ferrule_value *const *inputs, suppression *s) {
    const fr_tensor *in[LEAST_SCORE + 1] = {&inputs[BOXES]->tensor, &inputs[SCORES]->tensor};
    for (int i = MOST_BOXES; i <= LEAST_SCORE; i++) in[i] = fr_node_input(node, i) ? &inputs[i]->tensor : NULL;
    fr_call call = {node, in};
    FR_TRY(fr_input_has_rank(&call, SCORES, 3, 3));
    const int64_t *dims = in[SCORES]->shape.dims;
    FR_TRY(fr_input_has_shape(&call, BOXES, FR_SHAPE(dims[0], dims[2], 4)));
    *s = (suppression){in[BOXES]->data,
                       in[SCORES]->data,
                       dims[0],
                       dims[1],
                       dims[2],
                       .centred = ferrule_node_int(node, "center_point_box", 0),
                       .has_least_score = in[LEAST_SCORE]};
    FR_TRY(fr_call_int(&call, MOST_BOXES, &s->most_boxes));
    FR_TRY(fr_call_real(&call, MOST_OVERLAP, &s->most_overlap));
    FR_CHECK_INPUT(s->most_overlap >= 0 && s->most_overlap <= 1, "'iou_threshold' must be from 0 to 1");
    return fr_call_real(&call, LEAST_SCORE, &s->least_score);
}

static candidate candidate_of(const float *box, bool centred, float score, int64_t index) {
    candidate c = {score, .index = index};
    for (int axis = 0; axis < 2; axis++) {
        c.low[axis] = centred ? box[axis] - box[axis + 2] / 2 : fminf(box[axis], box[axis + 2]);
        c.high[axis] = centred ? box[axis] + box[axis + 2] / 2 : fmaxf(box[axis], box[axis + 2]);
    }
    return c;
}

static int best_first(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

// Intersection over union.
static float overlap_of(const candidate *a, const candidate *b) {
    float shared = 1, area_a = 1, area_b = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = a->low[axis] > b->low[axis] ? a->low[axis] : b->low[axis];
        float high = a->high[axis] < b->high[axis] ? a->high[axis] : b->high[axis];
        if (!(high > low)) return 0;
        shared *= high - low;
        area_a *= a->high[axis] - a->low[axis];
        area_b *= b->high[axis] - b->low[axis];
    }
    return shared / (area_a + area_b - shared);
}

// Leaves the boxes that one class of one image keeps at the front of `candidates`, and returns how many.
static int64_t select_boxes(const suppression *s, int64_t row, candidate *candidates) {
    int64_t count = 0, kept = 0;
    for (int64_t i = 0; i < s->count; i++) {
        float score = s->scores[row * s->count + i];
        if (s->has_least_score ? score > s->least_score : !isnan(score))
            candidates[count++] = candidate_of(s->boxes + (row / s->classes * s->count + i) * 4, s->centred, score, i);
    }
    qsort(candidates, count, sizeof *candidates, best_first);
    for (int64_t i = 0; i < count && kept < s->most_boxes; i++) {
        int64_t j = 0;
        while (j < kept && !(overlap_of(&candidates[i], &candidates[j]) > s->most_overlap)) j++;
        if (j == kept) candidates[kept++] = candidates[i];
    }
    return kept;
}

static fr_status suppress(const suppression *s, fr_arena *arena, ferrule_value **output) {
    FR_LIST(int64_t) selected = {0};
    candidate *candidates = fr_arena_alloc(arena, s->count, sizeof *candidates);
    FR_NEED(candidates);
    for (int64_t row = 0; s->count > 0 && row < s->batch * s->classes; row++) {
        for (int64_t i = 0, kept = select_boxes(s, row, candidates); i < kept; i++)
            FR_NEED(FR_PUSH(arena, selected, row / s->classes) && FR_PUSH(arena, selected, row % s->classes) &&
                    FR_PUSH(arena, selected, candidates[i].index));
    }
    return fr_value_from_tensor(&(fr_tensor){FERRULE_INT64, {2, {(int64_t)selected.count / 3, 3}}, selected.items},
                                output);
}

static fr_status suppression_evaluate(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    suppression s;
    FR_TRY(suppression_of(node, inputs, &s));
    fr_arena arena = {0};
    fr_status status = node->outputs[0] ? suppress(&s, &arena, &outputs[0]) : NULL;
    fr_arena_free(&arena);
    return status;
}

static fr_shape suppression_guess(const fr_node *node) {
    (void)node;
    return FR_SHAPE(FR_UNKNOWN, 3);
}

FR_OPERATOR(RoiAlign, 10, FR_INPUTS(3, 3), .types = roi_align_types, .shapes = roi_align_shapes,
            .evaluate = roi_align_evaluate,
            FR_ATTRIBUTES({"mode", ATTR_STRING}, {"output_height", ATTR_INT}, {"output_width", ATTR_INT},
                          {"sampling_ratio", ATTR_INT}, {"spatial_scale", ATTR_FLOAT},
                          {"coordinate_transformation_mode", ATTR_STRING, .since = 16}),
            FR_HISTORY({16, FR_REDEFINED}));
FR_OPERATOR(MaxRoiPool, 1, FR_INPUTS(2, 2), .types = fr_types_all_floats, .shapes = roi_pool_shapes,
            .evaluate = roi_pool_evaluate, FR_ATTRIBUTES({"pooled_shape", ATTR_INTS}, {"spatial_scale", ATTR_FLOAT}));
FR_OPERATOR(NonMaxSuppression, 10, FR_INPUTS(2, 5), .types = suppression_types, .evaluate_values = suppression_evaluate,
            .guess_shape = suppression_guess, FR_ATTRIBUTES({"center_point_box", ATTR_SWITCH}),
            FR_HISTORY({11, FR_EXTENDED}));
