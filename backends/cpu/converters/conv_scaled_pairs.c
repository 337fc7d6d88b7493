// Winograd's F(2, 3) along one axis with block-scaled products, for filters with three taps there that square tiles do
// not fit. A tile is a pair of outputs, one dilation apart.
//
// The image is transformed and scaled once, into an image of tiles whose four groups of channels are the positions.
// Each position is then a direct convolution over the other axes, with two thirds of the multiplications in all.
#include "cpu/converters/conv_scaled.h"
#include "cpu/converters/winograd_repair.h"
#include "cpu/kernels/winograd.h"

enum { OUTPUTS = 2, POSITIONS = CPU_PAIR_POSITIONS };

int fr_cpu_pair_axis(const cpu_conv *conv) {
    int axis = conv->window.rank - 1;
    while (axis >= 0 && (conv->window.kernel[axis] != 3 || conv->window.stride[axis] != 1)) axis--;
    return conv->groups == 1 ? axis : -1;
}

cpu_conv fr_cpu_conv_of_pairs(const cpu_conv *conv, int axis) {
    cpu_conv tiled = *conv;
    fr_window *window = &tiled.window;
    const int64_t dilation = window->dilation[axis], span = OUTPUTS * dilation, outputs = window->output[axis];
    window->input[axis] = window->output[axis] = outputs / span * dilation + fr_min(dilation, outputs % span);
    window->kernel[axis] = window->dilation[axis] = 1;
    window->pad_begin[axis] = window->pad_end[axis] = 0;
    tiled.groups = POSITIONS;
    tiled.in_channels *= POSITIONS;
    tiled.taps /= 3;
    return tiled;
}

// `sides` is the window's input or output.
static cpu_pair_tiling tile_image(const cpu_conv *conv, const cpu_conv *tiled, int axis, const int64_t *sides) {
    cpu_pair_tiling tiling = {sides[axis], tiled->window.output[axis], conv->window.dilation[axis], .inner = 1};
    for (int i = axis + 1; i < conv->window.rank; i++) tiling.inner *= sides[i];
    return tiling;
}

// Those of a tile's `count` pixels that are inside the image. `pixel` gets the number of the first of those.
static cpu_pixel_run pixels_of(const cpu_pair_tiling *tiling, int64_t tile, int count, int64_t *pixel) {
    const int64_t outer = tile / tiling->inner, along = outer % tiling->tiles, dilation = tiling->dilation;
    const int64_t at = along / dilation * OUTPUTS * dilation + along % dilation - tiling->pad;
    cpu_pixel_run line = {NULL, dilation * tiling->inner * tiling->pixel_stride, tiling->channels, 0, count};
    while (line.begin < line.end && at + line.begin * dilation < 0) line.begin++;
    while (line.begin < line.end && at + (line.end - 1) * dilation >= tiling->length) line.end--;
    *pixel =
        (outer / tiling->tiles * tiling->length + at + line.begin * dilation) * tiling->inner + tile % tiling->inner;
    return line;
}

void fr_cpu_transform_pairs(const cpu_context *context, const cpu_pair_tiling *tiling, const float *input,
                            int64_t first, int64_t count, float *tiles) {
    for (int64_t i = 0; i < count; i++, tiles += POSITIONS * tiling->channels) {
        int64_t pixel;
        cpu_pixel_run line = pixels_of(tiling, first + i, POSITIONS, &pixel);
        if (line.begin < line.end) line.data = (float *)input + pixel * tiling->pixel_stride;
        context->target->isa.winograd->transform_input_pair(&line, tiles);
    }
}

typedef struct pairs_step {
    const cpu_scaled_matrix *filters; // for each position
    cpu_pair_tiling tiling;           // of the output
    fr_view rows;
    cpu_gemm gemm;
    const float *bias;
    int64_t block_tiles, panels, slices; // where there are few blocks, a task takes only a slice of the panels
    cpu_ref input, output, workspace;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
    cpu_repair repair;
} pairs_step;

// The tiles and panels of a task. Its products are by position, and then by tile.
typedef struct tile_block {
    int64_t first, count, first_panel, end_panel;
    float *products;
} tile_block;

// A spare row at each position keeps the positions in different sets of the cache.
static int64_t position_floats(const pairs_step *step) {
    return (step->block_tiles + 1) * step->gemm.c_stride;
}

// The two middle positions mix the taps, so there an input that drowns the rest spoils even a result whose own tap is
// 0 or small.
static void mark_drowned(const pairs_step *step, const cpu_context *context, const tile_block *block,
                         const int64_t *offsets) {
    const cpu_scaled_matrix *filters = step->filters;
    const uint32_t *image = cpu_at(context, step->input);
    const int64_t run_words = cpu_scaled_run_words(filters);
    for (int64_t i = 0; i < block->count; i++) {
        for (int64_t run = 0; run < filters->runs; run++) {
            const uint32_t *tile = image + offsets[i] + (step->gemm.run_offsets ? step->gemm.run_offsets[run] : 0);
            if (!cpu_run_has_remainder(filters, tile + run_words) &&
                !cpu_run_has_remainder(filters, tile + 2 * run_words))
                continue;
            int64_t pixel;
            const cpu_pixel_run line = pixels_of(&step->tiling, block->first + i, OUTPUTS, &pixel);
            fr_cpu_mark_pixels(&step->repair, context, pixel, step->tiling.dilation * step->tiling.inner,
                               (1u << line.end) - 1);
        }
    }
}

static void multiply_positions(const pairs_step *step, const cpu_context *context, const tile_block *block) {
    int64_t offsets[CPU_MAX_BLOCK_ROWS];
    fr_cpu_locate_rows(&step->rows, block->first, block->count, offsets);
    cpu_gemm gemm = step->gemm;
    gemm.M = block->count;
    gemm.row_offsets = offsets;
    for (int position = 0; position < POSITIONS; position++) {
        const cpu_matrix *next = &step->filters[(position + 1) % POSITIONS].words;
        cpu_next_weights upcoming = {(const uint32_t *)next->panels + fr_cpu_panel(next, block->first_panel).offset,
                                     fr_cpu_matrix_bytes(next)};
        if (position + 1 == POSITIONS && block->first + block->count == step->gemm.M) upcoming = step->next_weights;
        gemm.prefetch = upcoming.weights;
        gemm.prefetch_bytes = upcoming.bytes;
        gemm.a = (const float *)cpu_at(context, step->input) + position * cpu_scaled_run_words(step->filters);
        gemm.c = block->products + position * position_floats(step);
        fr_cpu_scaled_panels(&gemm, &step->filters[position], block->first_panel, block->end_panel);
    }
    if (block->first_panel == 0) mark_drowned(step, context, block, offsets);
}

static void transform_outputs(const pairs_step *step, const cpu_context *context, const tile_block *block) {
    const cpu_pair_tiling *tiling = &step->tiling;
    const int64_t width = step->filters->words.panel_width, channel = block->first_panel * width;
    const int64_t pixel_step = tiling->dilation * tiling->inner;
    const cpu_epilogue epilogue = cpu_epilogue_at(context, &step->epilogue);
    for (int64_t i = 0; i < block->count; i++) {
        int64_t pixel;
        cpu_pixel_run line = pixels_of(tiling, block->first + i, OUTPUTS, &pixel);
        line.data = (float *)cpu_at(context, step->output) + pixel * tiling->pixel_stride + channel;
        line.channels = fr_min(block->end_panel * width, tiling->channels) - channel;
        if (!context->target->isa.winograd->transform_output_pair(block->products + i * step->gemm.c_stride + channel,
                                                                  position_floats(step),
                                                                  step->bias ? step->bias + channel : NULL, &line))
            fr_cpu_mark_pixels(&step->repair, context, pixel, pixel_step, (1u << line.end) - 1);
        cpu_epilogue own = cpu_epilogue_from(epilogue, pixel, channel);
        own.residual_stride *= pixel_step;
        context->target->isa.gemm->epilogue(&own, line.data, line.step, line.end, line.channels);
    }
}

static void run_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const pairs_step *step = params;
    for (int64_t task = begin; task < end; task++) {
        const int64_t first = task / step->slices * step->block_tiles, slice = task % step->slices;
        const tile_block block = {first, fr_min(step->block_tiles, step->gemm.M - first),
                                  slice * step->panels / step->slices, (slice + 1) * step->panels / step->slices,
                                  (float *)cpu_at(context, step->workspace) +
                                      position_floats(step) * POSITIONS * thread};
        multiply_positions(step, context, &block);
        transform_outputs(step, context, &block);
    }
}

static fr_status run_pairs(const void *params, const cpu_context *context) {
    const pairs_step *step = params;
    fr_cpu_clear_marks(&step->repair, context);
    fr_cpu_parallel(context, fr_ceil_div(step->gemm.M, step->block_tiles) * step->slices,
                    cpu_gemm_cost(step->block_tiles, POSITIONS * fr_cpu_matrix_bytes(&step->filters->words)) /
                        step->slices,
                    run_blocks, step);
    return fr_cpu_repair_marked(&step->repair, context);
}

static fr_status size_blocks(cpu_lowering *lowering, pairs_step *step) {
    int64_t blocks = fr_ceil_div(step->gemm.M, lowering->target->blocking->scaled_conv.tiles);
    step->panels = fr_cpu_panel_count(&step->filters->words);
    step->slices = fr_clamp(lowering->threads / blocks, 1, step->panels);
    if (step->slices == 1) blocks = fr_round_up(blocks, lowering->threads);
    step->block_tiles = fr_round_up(fr_ceil_div(step->gemm.M, blocks), step->filters->words.kernel->tile_rows);
    return fr_cpu_temporary(lowering, position_floats(step) * POSITIONS * lowering->threads * (int64_t)sizeof(float),
                            &step->workspace);
}

fr_status fr_cpu_lower_scaled_pairs(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered) {
    const int axis = fr_cpu_pair_axis(conv);
    const cpu_scaled_matrix *filters;
    FR_TRY(fr_cpu_prepare_scaled_winograd(lowering, conv, axis, &filters));
    if (!filters) return NULL;
    *lowered = true;
    const cpu_conv tiled = fr_cpu_conv_of_pairs(conv, axis);
    cpu_pair_tiling inputs = tile_image(conv, &tiled, axis, conv->window.input);
    cpu_pair_tiling outputs = tile_image(conv, &tiled, axis, conv->window.output);
    inputs.pad = conv->window.pad_begin[axis];
    inputs.channels = conv->in_channels;
    outputs.channels = conv->out_channels;
    fr_view input, output;
    cpu_im2col im2col;
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &input, &inputs.pixel_stride));
    FR_TRY(fr_cpu_scaled_im2col(lowering, &tiled, filters, &inputs, &im2col));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &outputs.pixel_stride));

    cpu_step_info info = fr_cpu_conv_info(conv, "scaled winograd 1x2", run_pairs, sizeof(pairs_step));
    fr_cpu_describe_scaled_step(&info, conv, filters, POSITIONS);
    pairs_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (pairs_step){
        .filters = filters,
        .tiling = outputs,
        .rows = im2col.rows,
        .gemm = {.M = fr_shape_count(&im2col.rows.shape),
                 .run_offsets = im2col.run_offsets,
                 .c_stride = cpu_odd_stride(conv->out_channels)},
        .bias = conv->fusion.bias,
        .input = fr_cpu_use(lowering, &im2col.input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    fr_cpu_link_prefetch(lowering, filters->words.panels, fr_cpu_matrix_bytes(&filters->words), &step->next_weights);
    FR_TRY(
        fr_cpu_plan_repair(lowering, conv, &input, inputs.pixel_stride, &output, outputs.pixel_stride, &step->repair));
    return size_blocks(lowering, step);
}
