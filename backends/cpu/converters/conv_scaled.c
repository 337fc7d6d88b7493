// Direct convolution by the block-scaled GEMM. Where each pixel is read once, it is scaled just before it is
// multiplied. Otherwise a step of its own first scales the whole image, in place of the padded copy.
#include "cpu/converters/conv_scaled.h"

// Of scaling one element; see fr_cpu_parallel.
#define SCALING_COST 3
#define TILES_AT_ONCE 16 // that are transformed and then scaled

// ---- Scaling the image ----

typedef struct scale_step {
    const cpu_scaled_matrix *filters;
    int64_t groups, pixels, input_stride;
    fr_view targets; // its elements are the pixels inside the padding
    cpu_pair_tiling pairs;
    cpu_ref input, scaled, remainders;
    cpu_ref tiles; // for each thread, if `pairs` applies
} scale_step;

static void scale_pixels(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const scale_step *step = params;
    const int rank = step->targets.shape.rank;
    const int64_t width = step->targets.shape.dims[rank - 1], length = step->filters->run_length;
    for (int64_t count; begin < end; begin += count) {
        count = fr_min(end - begin, width - begin % width);
        uint32_t *target = (uint32_t *)cpu_at(context, step->scaled) + fr_view_locate(&step->targets, rank, begin);
        const float *source = cpu_at(context, step->input);
        if (step->tiles.buffer) {
            float *tiles = (float *)cpu_at(context, step->tiles) + step->input_stride * TILES_AT_ONCE * thread;
            count = fr_min(count, TILES_AT_ONCE);
            fr_cpu_transform_pairs(context, &step->pairs, source, begin, count, tiles);
            source = tiles;
        } else {
            source += begin * step->input_stride;
        }
        float *remainders = (float *)cpu_at(context, step->remainders) + begin * step->groups * length;
        for (int64_t group = 0; group < step->groups; group++)
            fr_cpu_scale_rows(&step->filters[group],
                              (cpu_scaling){.count = count,
                                            .source = source + group * length,
                                            .source_stride = step->input_stride,
                                            .target = target + group * cpu_scaled_run_words(step->filters),
                                            .target_stride = step->targets.strides[rank - 1],
                                            .remainders = remainders + group * length,
                                            .remainder_stride = step->groups * length});
    }
}

static fr_status run_scale(const void *params, const cpu_context *context) {
    const scale_step *step = params;
    fr_cpu_parallel(context, step->pixels, SCALING_COST * step->groups * step->filters->run_length, scale_pixels, step);
    return NULL;
}

// The pixels of a channels-last view, in one row if they are evenly spaced.
static fr_view pixels_of(const fr_view *image) {
    fr_view pixels = {.shape = {image->shape.rank - 1, {image->shape.dims[0]}}, .strides = {image->strides[0]}};
    for (int i = 1; i < pixels.shape.rank; i++) {
        pixels.shape.dims[i] = image->shape.dims[i + 1];
        pixels.strides[i] = image->strides[i + 1];
    }
    int64_t stride;
    if (!fr_view_merge(&pixels, 0, pixels.shape.rank, &stride)) return pixels;
    return (fr_view){.shape = {1, {fr_shape_count(&pixels.shape)}}, .strides = {stride}};
}

// The remainders follow the image in one buffer, so that they live for as long as it does.
fr_status fr_cpu_scaled_im2col(cpu_lowering *lowering, const cpu_conv *conv, const cpu_scaled_matrix *filters,
                               const cpu_pair_tiling *pairs, cpu_im2col *im2col) {
    const fr_edge *edge = conv->node->inputs[0];
    fr_shape shape = fr_cpu_padded_shape(conv);
    shape.dims[1] = conv->groups * cpu_scaled_run_words(filters);
    FR_TRY(fr_shape_check(&shape));
    const int64_t words = fr_shape_count(&shape), floats = cpu_conv_input_pixels(conv) * conv->in_channels;
    fr_view input, buffer;
    int64_t input_stride;
    FR_TRY(fr_cpu_rows_view(lowering, edge, 1, &input, &input_stride));
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_FLOAT32, &(fr_shape){1, {words + floats}}, NULL, &buffer));
    const fr_view remainders = fr_view_narrow(&buffer, 0, words, floats);
    const fr_order order = fr_order_channels_last(shape.rank);
    im2col->input = buffer;
    im2col->input.shape = shape;
    fr_view_lay_out(&im2col->input, &order);
    const fr_view inside = fr_cpu_inside_padding(conv, &im2col->input);

    cpu_step_info info = {conv->node, "scale", run_scale, sizeof(scale_step), .bytes = 4.0 * (double)(words + floats)};
    scale_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (scale_step){
        .filters = filters,
        .groups = conv->groups,
        .pixels = floats / conv->in_channels,
        .input_stride = pairs ? conv->in_channels : input_stride,
        .targets = pixels_of(&inside),
        .input = fr_cpu_use(lowering, &input),
        .scaled = fr_cpu_use(lowering, &inside),
        .remainders = fr_cpu_use(lowering, &remainders),
    };
    if (pairs) {
        step->pairs = *pairs;
        FR_TRY(fr_cpu_temporary(
            lowering, conv->in_channels * TILES_AT_ONCE * lowering->threads * (int64_t)sizeof(float), &step->tiles));
    }
    if (!fr_shape_equal(&inside.shape, &shape)) FR_TRY(fr_cpu_clear_border(lowering, conv, &im2col->input));
    return fr_cpu_locate_taps(lowering, conv, im2col);
}

// ---- Multiplying ----

typedef struct direct_step {
    const cpu_scaled_matrix *filters; // for each group
    int64_t groups;
    fr_view rows;
    bool rows_are_even; // the rows are `gemm.a_stride` apart, so they need no table of offsets
    cpu_gemm gemm;
    cpu_ref input, output;
    cpu_ref workspace; // if the input is float32
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
} direct_step;

static cpu_gemm group_gemm(const direct_step *step, const cpu_context *context, int64_t group) {
    cpu_gemm gemm = step->gemm;
    gemm.a = (const float *)cpu_at(context, step->input) + group * cpu_scaled_run_words(step->filters);
    gemm.c = cpu_at(context, step->output);
    gemm.epilogue = cpu_epilogue_at(context, &step->epilogue);
    cpu_gemm_skip_columns(&gemm, group * step->filters->words.N);
    return gemm;
}

static void convolve_groups(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const direct_step *step = params;
    int64_t offsets[CPU_MAX_BLOCK_ROWS], block_rows = context->target->blocking->conv.group_rows;
    for (int64_t i = begin; i < end; i++) {
        const int64_t row = i / step->groups * block_rows, group = i % step->groups;
        const cpu_gemm whole = group_gemm(step, context, group);
        const cpu_gemm gemm = fr_cpu_gemm_rows(&whole, &step->rows, row, fr_min(block_rows, whole.M - row), offsets);
        fr_cpu_scaled_panels(&gemm, &step->filters[group], 0, fr_cpu_panel_count(&step->filters->words));
    }
}

static fr_status run_direct(const void *params, const cpu_context *context) {
    const direct_step *step = params;
    if (step->groups > 1) {
        int64_t block_rows = context->target->blocking->conv.group_rows;
        int64_t cost = cpu_gemm_cost(block_rows, fr_cpu_matrix_bytes(&step->filters->words));
        fr_cpu_parallel(context, fr_ceil_div(step->gemm.M, block_rows) * step->groups, cost, convolve_groups, step);
        return NULL;
    }
    cpu_gemm gemm = group_gemm(step, context, 0);
    gemm.prefetch = step->next_weights.weights;
    gemm.prefetch_bytes = step->next_weights.bytes;
    const fr_view *rows = step->rows_are_even ? NULL : &step->rows;
    if (step->workspace.buffer)
        fr_cpu_scaled_gemm(context, &gemm, step->filters, rows, cpu_at(context, step->workspace));
    else
        fr_cpu_prescaled_gemm(context, &gemm, step->filters, rows);
    return NULL;
}

fr_status fr_cpu_lower_scaled_direct(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered) {
    cpu_scaled_matrix *filters = fr_arena_alloc(lowering->arena, (size_t)conv->groups, sizeof *filters);
    FR_NEED(filters);
    for (int64_t group = 0; group < conv->groups; group++) {
        FR_TRY(fr_cpu_pack_scaled_filters(lowering, conv, group, &filters[group]));
        if (!filters[group].words.panels) return NULL;
    }
    *lowered = true;
    const bool reads_floats = conv->taps == 1 && conv->groups == 1;
    cpu_im2col im2col;
    fr_view output;
    int64_t output_stride;
    FR_TRY(reads_floats ? fr_cpu_implicit_im2col(lowering, conv, NULL, &im2col)
                        : fr_cpu_scaled_im2col(lowering, conv, filters, NULL, &im2col));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &output_stride));

    cpu_step_info info =
        fr_cpu_conv_info(conv, conv->taps == 1 ? "scaled pointwise" : "scaled conv", run_direct, sizeof(direct_step));
    fr_cpu_describe_scaled_step(&info, conv, filters, conv->groups);
    direct_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (direct_step){
        .filters = filters,
        .groups = conv->groups,
        .rows = im2col.rows,
        .gemm = {.M = cpu_conv_pixels(conv),
                 .run_offsets = im2col.run_offsets,
                 .c_stride = output_stride,
                 .bias = conv->fusion.bias},
        .input = fr_cpu_use(lowering, &im2col.input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    step->rows_are_even = fr_view_merge(&im2col.rows, 0, im2col.rows.shape.rank, &step->gemm.a_stride);
    fr_cpu_link_prefetch(lowering, filters->words.panels, fr_cpu_matrix_bytes(&filters->words), &step->next_weights);
    if (!reads_floats) return NULL;
    return fr_cpu_temporary(lowering, fr_cpu_scaled_workspace_bytes(filters, step->gemm.M, lowering->threads),
                            &step->workspace);
}
