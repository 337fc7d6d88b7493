// RoiAlign and MaxRoiPool; see kernels/regions.h. The result is channels-last, unless it leaves the segment.
#include "cpu/kernels/regions.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/kernels/copy.h"
#include "cpu/layout.h"
#include "ops/nn/regions.h"

// A task is a band of one region's rows of bins, which has about this many words unless one row has more.
#define BAND_WORDS (16 << 10)
// The pixels that a bin is expected to read, when the boxes are not known yet.
#define USUAL_TAPS 12

typedef struct placed_region {
    fr_region region;
    int64_t index;
} placed_region;

typedef struct regions_step {
    const fr_node *node;
    fr_roi_align alignment; // of RoiAlign
    cpu_bin_method method;
    fr_view input, output;
    int64_t words; // in an element
    // A task of a planar result fills a channels-last band in scratch memory, and then transposes it.
    bool is_planar;
    int64_t band_rows, bands;
    // Channels go through all the regions in slices, so that an image that is read in planes stays in the cache.
    int64_t slice_channels, slices;
    int64_t max_taps[2]; // of one bin, along each axis
    cpu_ref input_ref, output_ref, boxes, images, regions;
    // For each thread: the sides of the columns of bins, the taps of a row and of those columns, and the band.
    const cpu_thread_scratch *scratch;
} regions_step;

static cpu_real real_of(const regions_step *step, double x) {
    return step->words == 2 ? (cpu_real){.f64 = x} : (cpu_real){.f32 = (float)x};
}

// Samples move along the axis in one direction, so a place that is listed already is one of the last two.
static void add_tap(cpu_bin_side *bin, cpu_bin_method method, int64_t place, double weight) {
    for (int64_t i = fr_max(bin->count - 2, 0); i < bin->count; i++) {
        cpu_bin_tap *tap = &bin->taps[i];
        if (tap->offset != place) continue;
        if (method == CPU_BIN_SUM)
            tap->weight.f64 += weight;
        else if (weight > tap->weight.f64)
            tap->weight.f64 = weight;
        else if (weight < tap->least_weight.f64)
            tap->least_weight.f64 = weight;
        return;
    }
    bin->taps[bin->count++] = (cpu_bin_tap){place, {.f64 = weight}, {.f64 = weight}};
}

static void list_samples(cpu_bin_method method, const fr_region_side *side, int64_t index, cpu_bin_side *bin) {
    const double share = method == CPU_BIN_SUM && side->samples ? 1 / (double)side->samples : 1;
    bin->has_zero = !side->samples;
    for (int64_t i = 0; i < side->samples; i++) {
        const double x = fr_sample_place(side, index, side->bin < 0 ? side->samples - 1 - i : i);
        bin->has_zero |= x < 0;
        if (x < 0) continue;
        const int64_t low = (int64_t)x;
        add_tap(bin, method, low, share * (1 - (x - (double)low)));
        add_tap(bin, method, fr_min(low + 1, side->size - 1), share * (x - (double)low));
    }
}

static cpu_bin_side list_taps(const regions_step *step, const fr_region *region, int axis, int64_t index,
                              cpu_bin_tap *taps) {
    const int64_t stride = step->input.strides[2 + axis] * step->words;
    cpu_bin_side bin = {taps};
    if (step->method == CPU_BIN_MAX) {
        const fr_bin_span span = fr_pooled_span(&region->sides[axis], index);
        for (int64_t place = span.from; place < span.to; place++) taps[bin.count++] = (cpu_bin_tap){place * stride};
        bin.has_zero = !bin.count;
        return bin;
    }
    list_samples(step->method, &region->sides[axis], index, &bin);
    for (cpu_bin_tap *tap = taps; tap < taps + bin.count; tap++)
        *tap =
            (cpu_bin_tap){tap->offset * stride, real_of(step, tap->weight.f64), real_of(step, tap->least_weight.f64)};
    return bin;
}

static int64_t taps_bytes(const regions_step *step) {
    const int64_t width = step->output.shape.dims[3], taps = step->max_taps[0] + width * step->max_taps[1];
    return fr_round_up(width * (int64_t)sizeof(cpu_bin_side) + taps * (int64_t)sizeof(cpu_bin_tap), FR_ALIGNMENT);
}

static void pool_bands(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const regions_step *step = params;
    const int64_t *dims = step->output.shape.dims, *from = step->input.strides, *to = step->output.strides;
    const int64_t words = step->words, width = dims[3];
    cpu_bin_side *columns = cpu_scratch_at(context, step->scratch, thread);
    cpu_bin_tap *row_taps = (cpu_bin_tap *)(columns + width);
    float *band = (float *)((char *)columns + taps_bytes(step));
    for (int64_t task = begin; task < end; task++) {
        const int64_t top = task % step->bands * step->band_rows, rows = fr_min(step->band_rows, dims[2] - top);
        const int64_t first = task / step->bands / dims[0] * step->slice_channels;
        const int64_t channels = fr_min(step->slice_channels, dims[1] - first);
        const placed_region *box = (const placed_region *)cpu_at(context, step->regions) + task / step->bands % dims[0];
        cpu_bin_tap *taps = row_taps + step->max_taps[0];
        for (int64_t x = 0; x < width && (task == begin || top == 0); taps += columns[x++].count)
            columns[x] = list_taps(step, &box->region, 1, x, taps);

        const float *input = cpu_at(context, step->input_ref);
        float *output = cpu_at(context, step->output_ref);
        output += (box->index * to[0] + first * to[1] + top * to[2]) * words;
        cpu_bin_row row = {.method = step->method,
                           .is_double = words == 2,
                           .image = input + (box->region.image * from[0] + first * from[1]) * words,
                           .length = channels * words,
                           .channel_stride = from[1] == 1 || dims[1] == 1 ? 0 : from[1] * words,
                           .columns = columns,
                           .bins = width,
                           .target_stride = (step->is_planar ? channels : to[3]) * words};
        for (int64_t y = 0; y < rows; y++) {
            const cpu_bin_side side = list_taps(step, &box->region, 0, top + y, row_taps);
            row.rows = &side;
            row.target = step->is_planar ? band + y * width * row.length : output + y * to[2] * words;
            context->target->isa.regions->pool_row(&row);
        }
        if (step->is_planar)
            context->target->isa.copy->plane(&(cpu_plane){channels, rows * width, words * (int64_t)sizeof(float),
                                                          (const char *)band, 1, channels, (char *)output, to[1], 1});
    }
}

// Regions that follow each other then read many of the same pixels.
static int top_to_bottom(const void *left, const void *right) {
    const fr_region *a = left, *b = right;
    if (a->image != b->image) return a->image < b->image ? -1 : 1;
    const float y = a->sides[0].start, other = b->sides[0].start;
    return y != y || other != other ? (y != y) - (other != other) : (y > other) - (y < other);
}

static fr_status run(const void *params, const cpu_context *context) {
    const regions_step *step = params;
    const fr_node *node = step->node;
    const int64_t *dims = step->output.shape.dims;
    const fr_tensor boxes = {node->inputs[1]->type.dtype, .data = cpu_at(context, step->boxes)};
    placed_region *regions = cpu_at(context, step->regions);
    for (int64_t i = 0; i < dims[0]; i++) {
        regions[i].index = i;
        fr_status status;
        if (step->method == CPU_BIN_MAX) {
            status = fr_pooled_region_of(node, &step->input.shape, &boxes, i, &regions[i].region);
        } else {
            const fr_tensor images = {node->inputs[2]->type.dtype, .data = cpu_at(context, step->images)};
            status = fr_region_of(&step->alignment, &step->input.shape, &boxes, &images, i, &regions[i].region);
        }
        if (status) return fr_node_context(status, node);
    }
    const int64_t bytes = fr_shape_count(&step->input.shape) * step->words * (int64_t)sizeof(float);
    if (bytes > context->target->processor.l2_bytes) qsort(regions, (size_t)dims[0], sizeof *regions, top_to_bottom);
    const int64_t cost = step->band_rows * dims[3] * fr_max(step->slice_channels, CPU_MAX_LANES) * USUAL_TAPS / 2;
    fr_cpu_parallel(context, step->slices * dims[0] * step->bands, cost, pool_bands, step);
    return NULL;
}

// An image in planes is transposed first, unless the regions read only a small part of it.
static fr_status view_input(cpu_lowering *lowering, const fr_node *node, int64_t samples, fr_view *input) {
    const int64_t *bins = node->outputs[0]->shape.dims, *dims = node->inputs[0]->shape.dims;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], input));
    const bool reads_little =
        bins[0] * bins[2] * bins[3] < dims[0] * dims[2] * dims[3] / (samples == 1 ? 4 : USUAL_TAPS);
    if (input->strides[1] == 1 || dims[1] == 1 || (reads_little && input->strides[1])) return NULL;
    return fr_cpu_rows_view(lowering, node->inputs[0], 1, input, &(int64_t){0});
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *result = node->outputs[0];
    const int64_t *dims = result->shape.dims;
    regions_step plan = {node, .method = CPU_BIN_MAX, .is_planar = result->is_output && dims[1] > 1};
    fr_view boxes, images;
    const bool aligns = fr_node_is(node, OP_RoiAlign);
    if (aligns) {
        FR_TRY(fr_roi_align_of(node, &plan.alignment));
        FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], NULL, &images));
        plan.method = plan.alignment.takes_max ? CPU_BIN_WEIGHTED_MAX : CPU_BIN_SUM;
    }
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &boxes));
    FR_TRY(view_input(lowering, node, plan.alignment.samples, &plan.input));
    FR_TRY(plan.is_planar ? fr_cpu_output(lowering, result, NULL, &plan.output)
                          : fr_cpu_rows_output(lowering, result, 1, &plan.output, &(int64_t){0}));
    plan.words = plan.input.dtype == FERRULE_FLOAT64 ? 2 : 1;
    plan.slice_channels = plan.input.strides[1] == 1 ? dims[1] : fr_min(dims[1], CPU_MAX_LANES);
    plan.slices = fr_ceil_div(dims[1], plan.slice_channels);
    const int64_t row_words = dims[3] * plan.slice_channels * plan.words;
    plan.bands = fr_ceil_div(dims[2], fr_max(BAND_WORDS / row_words, 1));
    plan.band_rows = fr_ceil_div(dims[2], plan.bands);
    for (int axis = 0; axis < 2; axis++) {
        const int64_t size = plan.input.shape.dims[2 + axis];
        plan.max_taps[axis] = plan.alignment.samples ? fr_min(size, 2 * plan.alignment.samples) : size;
    }

    regions_step *step = fr_cpu_add_node_step(lowering, node, aligns ? "roi_align" : "roi_pool", run, sizeof *step);
    FR_NEED(step);
    *step = plan;
    step->input_ref = fr_cpu_use(lowering, &plan.input);
    step->output_ref = fr_cpu_use(lowering, &plan.output);
    step->boxes = fr_cpu_use(lowering, &boxes);
    if (aligns) step->images = fr_cpu_use(lowering, &images);
    const int64_t band_bytes = plan.is_planar ? plan.band_rows * row_words * (int64_t)sizeof(float) : 0;
    FR_TRY(fr_cpu_thread_scratch(lowering, taps_bytes(step) + band_bytes, &step->scratch));
    return fr_cpu_temporary(lowering, dims[0] * (int64_t)sizeof(placed_region), &step->regions);
}

CPU_CONVERTER(regions, FR_OPS(RoiAlign, MaxRoiPool), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert);
