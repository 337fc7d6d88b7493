// InstanceNormalization and GroupNormalization: one step finds the statistics, and an element-wise one applies them.
#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/elementwise.h"
#include "cpu/kernels/normalise.h"
#include "cpu/layout.h"
#include "cpu/scalars.h"
#include "ops/rules.h"

// Each channel's pixels are cut into parts that stay in cache for two passes, and sum accurately in float32.
#define PLANAR_PART 4096
#define CHANNELS_LAST_PART 128

typedef struct statistics_step {
    cpu_ref source, scale, bias;
    cpu_ref moments;                 // [batch, parts, 2, channels]: means, then sums of squared deviations
    cpu_ref means, factors, offsets; // [batch, channels]
    int64_t batch, channels, groups, pixels, part_pixels, parts;
    int64_t batch_stride, channel_stride, pixel_stride;
    bool is_double, channels_last, scales_are_per_group;
    double epsilon;
} statistics_step;

static int64_t element_size(const statistics_step *step) {
    return step->is_double ? sizeof(double) : sizeof(float);
}

static int64_t pixels_in_part(const statistics_step *step, int64_t part) {
    return fr_min(step->part_pixels, step->pixels - part * step->part_pixels);
}

// An item is one part of the pixels: for all channels if they come last, and otherwise for one channel.
static void measure_parts(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const statistics_step *step = params;
    int64_t planes = step->channels_last ? 1 : step->channels, size = element_size(step);
    const cpu_normalise_kernels *kernels = context->target->isa.normalise;
    for (int64_t item = begin; item < end; item++) {
        int64_t part = item % step->parts, plane = item / step->parts % planes, image = item / step->parts / planes;
        const char *x = (const char *)cpu_at(context, step->source) +
                        size * (image * step->batch_stride + plane * step->channel_stride +
                                part * step->part_pixels * step->pixel_stride);
        char *means =
            (char *)cpu_at(context, step->moments) + size * ((image * step->parts + part) * 2 * step->channels + plane);
        char *squares = means + size * step->channels;
        if (step->channels_last)
            kernels->column_moments(step->is_double, x, step->pixel_stride, pixels_in_part(step, part), step->channels,
                                    means, squares);
        else
            kernels->run_moments(step->is_double, x, pixels_in_part(step, part), means, squares);
    }
}

// An item is one group of one image.
static void merge_parts(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const statistics_step *step = params;
    const void *scale = cpu_at(context, step->scale), *bias = cpu_at(context, step->bias),
               *moments = cpu_at(context, step->moments);
    void *means = cpu_at(context, step->means), *factors = cpu_at(context, step->factors);
    void *offsets = cpu_at(context, step->offsets);
    int64_t members = step->channels / step->groups;
    for (int64_t item = begin; item < end; item++) {
        int64_t image = item / step->groups, group = item % step->groups;
        const int64_t first = image * step->parts * 2 * step->channels + group * members;
        double from = cpu_get_real(moments, first, step->is_double), sum = 0, squares = 0,
               count = (double)(members * step->pixels);
        for (int64_t part = 0; part < step->parts; part++) {
            const int64_t row = first + part * 2 * step->channels;
            double weight = (double)pixels_in_part(step, part);
            for (int64_t i = 0; i < members; i++) {
                double deviation = cpu_get_real(moments, row + i, step->is_double) - from;
                sum += weight * deviation;
                squares +=
                    cpu_get_real(moments, row + step->channels + i, step->is_double) + weight * deviation * deviation;
            }
        }
        double shift = sum / count, factor = 1 / sqrt(squares / count - shift * shift + step->epsilon);
        for (int64_t i = 0; i < members; i++) {
            int64_t index = step->scales_are_per_group ? group : group * members + i;
            cpu_set_real(means, item * members + i, from + shift, step->is_double);
            cpu_set_real(factors, item * members + i, factor * cpu_get_real(scale, index, step->is_double),
                         step->is_double);
            cpu_set_real(offsets, item * members + i, cpu_get_real(bias, index, step->is_double), step->is_double);
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const statistics_step *step = params;
    int64_t planes = step->channels_last ? 1 : step->channels, members = step->channels / step->groups;
    fr_cpu_parallel(context, step->batch * planes * step->parts, 2 * step->part_pixels * step->channels / planes,
                    measure_parts, step);
    enum { MERGE_COST = 16 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, step->batch * step->groups, MERGE_COST * step->parts * members, merge_parts, step);
    return NULL;
}

// `image` is normalised in `groups`, and becomes the result of `last`.
static fr_status lower(cpu_lowering *lowering, const fr_node *node, const fr_edge *image, int64_t groups,
                       const fr_node *last) {
    const fr_shape *shape = &image->shape;
    cpu_standardising terms;
    fr_view scale, bias;
    int64_t pixel_stride = 0;
    FR_TRY(fr_cpu_image_view(lowering, image, &terms.x));
    if (!fr_view_merge(&terms.x, 2, shape->rank, &pixel_stride)) {
        FR_TRY(fr_cpu_dense_view(lowering, image, NULL, &terms.x));
        pixel_stride = 1;
    }
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &scale));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], NULL, &bias));
    fr_shape per_channel = *shape;
    for (int axis = 2; axis < shape->rank; axis++) per_channel.dims[axis] = 1;
    FR_TRY(fr_cpu_new_view(lowering, image->type.dtype, &per_channel, NULL, &terms.mean));
    FR_TRY(fr_cpu_new_view(lowering, image->type.dtype, &per_channel, NULL, &terms.factor));
    FR_TRY(fr_cpu_new_view(lowering, image->type.dtype, &per_channel, NULL, &terms.offset));

    statistics_step *step = fr_cpu_add_node_step(lowering, node, "group_statistics", run, sizeof *step);
    FR_NEED(step);
    *step = (statistics_step){.source = fr_cpu_use(lowering, &terms.x),
                              .scale = fr_cpu_use(lowering, &scale),
                              .bias = fr_cpu_use(lowering, &bias),
                              .means = fr_cpu_use(lowering, &terms.mean),
                              .factors = fr_cpu_use(lowering, &terms.factor),
                              .offsets = fr_cpu_use(lowering, &terms.offset),
                              .batch = shape->dims[0],
                              .channels = shape->dims[1],
                              .groups = groups,
                              .pixels = fr_shape_span(shape, 2, shape->rank),
                              .batch_stride = terms.x.strides[0],
                              .channel_stride = terms.x.strides[1],
                              .pixel_stride = pixel_stride,
                              .is_double = image->type.dtype == FERRULE_FLOAT64,
                              .channels_last = fr_cpu_is_channels_last(&terms.x),
                              .scales_are_per_group = scale.shape.dims[0] != shape->dims[1],
                              .epsilon = ferrule_node_float(node, "epsilon", 1e-5f)};
    step->part_pixels = fr_min(step->pixels, step->channels_last ? CHANNELS_LAST_PART : PLANAR_PART);
    step->parts = fr_ceil_div(step->pixels, step->part_pixels);
    FR_TRY(fr_cpu_temporary(lowering, step->batch * step->parts * 2 * step->channels * element_size(step),
                            &step->moments));
    return fr_cpu_standardise(lowering, last, &terms);
}

// Exporters spell group normalisation as a reshape to [batch, groups, rest], this node, and a reshape back. Returns
// the second reshape, if that is what surrounds the node.
static const fr_node *reshape_back(const cpu_lowering *lowering, const fr_node *node) {
    const fr_node *before = node->inputs[0]->producer, *after = fr_cpu_sole_reader(lowering, node->outputs[0]);
    if (!fr_node_is(before, OP_Reshape) || !fr_node_is(after, OP_Reshape) || after->inputs[0] != node->outputs[0])
        return NULL;
    const fr_shape *image = &before->inputs[0]->shape, *grouped = &node->inputs[0]->shape;
    bool fits = image->rank >= 2 && image->dims[0] == grouped->dims[0] && image->dims[1] % grouped->dims[1] == 0;
    return fits && fr_cpu_is_ready(lowering, before->inputs[0]) && fr_shape_equal(image, &after->outputs[0]->shape)
               ? after
               : NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0];
    if (fr_node_is(node, OP_GroupNormalization))
        return lower(lowering, node, x, ferrule_node_int(node, "num_groups", 1), node);
    const fr_node *last = reshape_back(lowering, node);
    if (!last) return lower(lowering, node, x, x->shape.dims[1], node);
    fr_cpu_absorb(lowering, last);
    return lower(lowering, node, x->producer->inputs[0], x->shape.dims[1], last);
}

CPU_CONVERTER(group_norm, FR_OPS(InstanceNormalization, GroupNormalization), FR_FLOATS, convert);
