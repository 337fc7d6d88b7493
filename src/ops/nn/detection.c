// RoiAlign and MaxRoiPool.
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

FR_OPERATOR(RoiAlign, 10, FR_INPUTS(3, 3), .types = roi_align_types, .shapes = roi_align_shapes,
            .evaluate = roi_align_evaluate,
            FR_ATTRIBUTES({"mode", ATTR_STRING}, {"output_height", ATTR_INT}, {"output_width", ATTR_INT},
                          {"sampling_ratio", ATTR_INT}, {"spatial_scale", ATTR_FLOAT},
                          {"coordinate_transformation_mode", ATTR_STRING, .since = 16}),
            FR_HISTORY({16, FR_REDEFINED}));
FR_OPERATOR(MaxRoiPool, 1, FR_INPUTS(2, 2), .types = fr_types_all_floats, .shapes = roi_pool_shapes,
            .evaluate = roi_pool_evaluate, FR_ATTRIBUTES({"pooled_shape", ATTR_INTS}, {"spatial_scale", ATTR_FLOAT}));
