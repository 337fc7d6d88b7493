// DeformConv. A thread samples the windows of a block of pixels into its cache, as [pixel][tap][channel], and those are
// the rows of the GEMM that an ordinary convolution has.
#include "base/numbers.h"
#include "cpu/converters/conv.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/sample.h"
#include "ops/loops.h"

typedef struct deform_step {
    fr_window window;
    cpu_sample_points points; // without what depends on the block and the tap
    cpu_conv_filters filters;
    cpu_gemm gemm;
    cpu_planned_epilogue epilogue;
    fr_view input, offsets, mask; // the last two as [images, channels, pixels]
    int64_t groups, offset_groups, taps;
    int64_t pixels, block_pixels, blocks; // in one image of the result
    cpu_ref input_ref, offsets_ref, mask_ref, output_ref;
    const cpu_thread_scratch *scratch;
} deform_step;

static const float *element_of(const cpu_context *context, cpu_ref ref, const fr_view *view, int64_t image,
                               int64_t channel, int64_t pixel) {
    const float *data = cpu_at(context, ref);
    return data ? data + image * view->strides[0] + channel * view->strides[1] + pixel * view->strides[2] : NULL;
}

// Where the windows of `count` pixels start along each axis, before their offsets.
static void find_corners(const fr_window *window, int64_t first, int64_t count, int32_t corners[][CPU_SAMPLE_POINTS]) {
    int64_t index[FR_MAX_SPATIAL];
    for (int axis = window->rank - 1; axis >= 0; first /= window->output[axis--])
        index[axis] = first % window->output[axis];
    for (int64_t i = 0; i < count; i++, fr_index_next(index, window->output, window->rank))
        for (int axis = 0; axis < window->rank; axis++)
            corners[axis][i] = (int32_t)(index[axis] * window->stride[axis] - window->pad_begin[axis]);
}

static void sample_windows(const deform_step *step, const cpu_context *context, int64_t image, int64_t first,
                           const cpu_sample_taps *taps, float *windows) {
    const fr_window *window = &step->window;
    const int64_t channels = step->input.shape.dims[1], members = channels / step->offset_groups;
    const float *input = (const float *)cpu_at(context, step->input_ref) + image * step->input.strides[0];
    int32_t corners[FR_MAX_SPATIAL][CPU_SAMPLE_POINTS] = {0};
    find_corners(window, first, taps->points, corners);
    cpu_sample_points points = step->points;
    int64_t tap[FR_MAX_SPATIAL] = {0};
    for (int64_t i = 0; i < step->offset_groups * step->taps; i++, fr_index_next(tap, window->kernel, window->rank)) {
        for (int axis = 0; axis < window->rank; axis++) {
            cpu_sample_axis *along = &points.axes[axis];
            along->values =
                element_of(context, step->offsets_ref, &step->offsets, image, i * window->rank + axis, first);
            along->shift = (double)(tap[axis] * window->dilation[axis]);
            along->bases = corners[axis];
        }
        points.factors = element_of(context, step->mask_ref, &step->mask, image, i, first);
        context->target->isa.sample->locate(&points, taps);
        const int64_t channel = i / step->taps * members;
        context->target->isa.sample->blend(taps, &(cpu_sample_channels){input + channel,
                                                                        windows + i % step->taps * channels + channel,
                                                                        members, step->gemm.a_stride});
    }
}

static void convolve_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const deform_step *step = params;
    char *scratch = cpu_scratch_at(context, step->scratch, thread);
    cpu_sample_taps taps = cpu_sample_taps_in(scratch, 1 << step->window.rank, false);
    float *windows = (float *)(scratch + cpu_sample_taps_bytes(taps.count));
    for (int64_t i = begin; i < end; i++) {
        const int64_t image = i / step->blocks, first = i % step->blocks * step->block_pixels;
        const int64_t row = image * step->pixels + first;
        taps.points = fr_min(step->block_pixels, step->pixels - first);
        sample_windows(step, context, image, first, &taps, windows);
        for (int64_t group = 0; group < step->groups; group++) {
            const cpu_matrix filters = cpu_group_filters(context, &step->filters, group);
            cpu_gemm gemm = step->gemm;
            gemm.M = taps.points;
            gemm.a = windows + group * gemm.K;
            gemm.c = (float *)cpu_at(context, step->output_ref) + row * gemm.c_stride;
            gemm.epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), row, 0);
            cpu_gemm_skip_columns(&gemm, group * filters.N);
            fr_cpu_gemm_panels(&gemm, &filters, 0, fr_cpu_panel_count(&filters));
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const deform_step *step = params;
    const int64_t cost = cpu_gemm_cost(step->block_pixels, step->groups * fr_cpu_matrix_bytes(&step->filters.layout)) +
                         (step->block_pixels * step->gemm.a_stride << step->window.rank);
    fr_cpu_parallel(context, step->input.shape.dims[0] * step->blocks, cost, convolve_blocks, step);
    return NULL;
}

static fr_status view_pixels(cpu_lowering *lowering, const fr_edge *edge, int64_t pixels, fr_view *view) {
    const fr_shape shape = {3, {edge->shape.dims[0], edge->shape.dims[1], pixels}};
    fr_view whole;
    FR_TRY(fr_cpu_view(lowering, edge, &whole));
    if (fr_view_reshape(&whole, &shape, view)) return NULL;
    FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &whole));
    fr_view_reshape(&whole, &shape, view);
    return NULL;
}

static bool has_small_places(const fr_window *window) {
    for (int axis = 0; axis < window->rank; axis++)
        if (window->pad_begin[axis] + window->input[axis] + window->pad_end[axis] > CPU_SAMPLE_MAX_SIZE) return false;
    return true;
}

// A block's windows take at most half of L2, and each thread gets the same number of blocks.
static void divide_pixels(const cpu_lowering *lowering, deform_step *plan) {
    const int64_t tile_rows = plan->filters.layout.kernel->tile_rows;
    const int64_t fitting = lowering->target->processor.l2_bytes / 2 / (plan->gemm.a_stride * (int64_t)sizeof(float));
    const int64_t most = fr_clamp(fitting / tile_rows * tile_rows, CPU_SAMPLE_POINTS / 4, CPU_SAMPLE_POINTS);
    const int64_t blocks = fr_round_up(fr_ceil_div(plan->pixels, most), lowering->threads);
    plan->block_pixels = fr_round_up(fr_ceil_div(plan->pixels, blocks), tile_rows);
    plan->blocks = fr_ceil_div(plan->pixels, plan->block_pixels);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    cpu_conv conv;
    deform_step plan = {.points.how = {FR_SAMPLE_LINEAR, FR_PAD_WITH_ZEROS}};
    FR_TRY(fr_cpu_conv_geometry(node, &conv));
    FR_TRY(fr_cpu_rows_view(lowering, node->inputs[0], 1, &plan.input, &(int64_t){0}));
    if (!fr_cpu_sample_axes(&plan.input, &plan.points)) {
        const fr_order order = fr_order_channels_last(plan.input.shape.rank);
        FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], &order, &plan.input));
    }
    if (!fr_cpu_sample_axes(&plan.input, &plan.points) || !has_small_places(&conv.window))
        return fr_cpu_generic_step(lowering, node);

    FR_TRY(fr_cpu_describe_conv(lowering, node, &conv));
    plan.window = conv.window;
    plan.groups = conv.groups;
    plan.offset_groups = ferrule_node_int(node, "offset_group", 1);
    plan.taps = conv.taps;
    plan.pixels = cpu_conv_pixels(&conv) / conv.batch;
    const fr_edge *mask = fr_node_input(node, FR_DEFORM_MASK);
    FR_TRY(view_pixels(lowering, node->inputs[FR_DEFORM_OFFSETS], plan.pixels, &plan.offsets));
    if (mask) FR_TRY(view_pixels(lowering, mask, plan.pixels, &plan.mask));
    plan.points.factor_stride = plan.mask.strides[2];
    for (int axis = 0; axis < conv.window.rank; axis++) {
        plan.points.axes[axis].value_stride = plan.offsets.strides[2];
        plan.points.axes[axis].scale = 1;
    }
    FR_TRY(fr_cpu_pack_filters(lowering, &conv, &plan.filters));
    int64_t *runs = fr_arena_alloc(lowering->arena, (size_t)conv.taps, sizeof *runs);
    FR_NEED(runs);
    for (int64_t tap = 0; tap < conv.taps; tap++) runs[tap] = tap * conv.in_channels;
    plan.gemm = (cpu_gemm){.a_stride = cpu_odd_stride(conv.taps * conv.in_channels),
                           .run_offsets = conv.groups > 1 ? runs : NULL,
                           .runs = conv.taps,
                           .K = conv.in_channels / conv.groups,
                           .bias = conv.fusion.bias};
    divide_pixels(lowering, &plan);
    fr_view output;
    FR_TRY(fr_cpu_rows_output(lowering, conv.fusion.result, 1, &output, &plan.gemm.c_stride));

    const cpu_step_info info = fr_cpu_conv_info(&conv, "deform_conv", run, sizeof plan);
    deform_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = plan;
    cpu_use_filters(lowering, &step->filters);
    step->input_ref = fr_cpu_use(lowering, &plan.input);
    step->offsets_ref = fr_cpu_use(lowering, &plan.offsets);
    if (mask) step->mask_ref = fr_cpu_use(lowering, &plan.mask);
    step->output_ref = fr_cpu_use(lowering, &output);
    step->epilogue = fr_cpu_plan_epilogue(lowering, &conv.fusion);
    const int64_t windows_bytes = plan.block_pixels * plan.gemm.a_stride * (int64_t)sizeof(float);
    return fr_cpu_thread_scratch(lowering, cpu_sample_taps_bytes(1 << conv.window.rank) + windows_bytes,
                                 &step->scratch);
}

CPU_CONVERTER(deform_conv, FR_OPS(DeformConv), CPU_FLOATS, convert);
