// Convolution by Winograd's method along one axis, and its cost model. See winograd_1d_filters.h.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/winograd_1d_filters.h"
#include "cpu/converters/winograd_repair.h"

typedef struct winograd_1d_step {
    fr_window window;
    int axis;
    int64_t in_channels, out_channels;
    cpu_winograd_1d_filters filters;
    const float *bias;
    int64_t tile_counts[FR_MAX_SPATIAL], tiles, block_tiles;
    int64_t panels, slices;        // where there are few blocks, a task takes only a slice of the panels
    int64_t in_stride, out_stride; // between transformed tiles
    // Between neighbours along each axis, with the batch last: in floats for the input, and in pixels for the output.
    int64_t input_steps[FR_MAX_SPATIAL + 1], output_steps[FR_MAX_SPATIAL + 1], pixel_stride;
    cpu_ref input, output, workspace;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
    cpu_repair repair;
} winograd_1d_step;

typedef struct tile_place {
    int64_t image, at[FR_MAX_SPATIAL]; // of its first output
    bool has_outliers;
} tile_place;

typedef struct tile_block {
    tile_place places[CPU_MAX_BLOCK_TILES];
    int64_t count, first_panel, end_panel;
    bool is_last;
    float *inputs, *products; // by position, then by tile
} tile_block;

// A tile's outputs are one dilation apart. So with a dilation of d, there are d interleaved tiles in each span of
// outputs.
static int64_t tiles_along(const fr_window *window, int axis) {
    int64_t dilation = window->dilation[axis], span = CPU_WINOGRAD_1D_OUTPUTS * dilation;
    return window->output[axis] / span * dilation + fr_min(dilation, window->output[axis] % span);
}

static int64_t count_tiles(const cpu_conv *conv, int axis) {
    int64_t tiles = conv->batch;
    for (int i = 0; i < conv->window.rank; i++)
        tiles *= i == axis ? tiles_along(&conv->window, axis) : conv->window.output[i];
    return tiles;
}

static tile_place place_of(const winograd_1d_step *step, int64_t tile) {
    tile_place place = {0};
    for (int i = step->window.rank - 1; i >= 0; tile /= step->tile_counts[i--])
        place.at[i] = tile % step->tile_counts[i];
    place.image = tile;
    int64_t dilation = step->window.dilation[step->axis], along = place.at[step->axis];
    place.at[step->axis] = along / dilation * CPU_WINOGRAD_1D_OUTPUTS * dilation + along % dilation;
    return place;
}

static cpu_pixel_run inputs_of(const winograd_1d_step *step, const float *input, const tile_place *place,
                               const cpu_filter_part *part) {
    const fr_window *window = &step->window;
    int64_t offset = place->image * step->input_steps[window->rank], along = 0;
    for (int i = 0; i < window->rank; i++) {
        int64_t at = place->at[i] * window->stride[i] + part->offset[i];
        if (i == step->axis)
            along = at;
        else if (at < 0 || at >= window->input[i])
            return (cpu_pixel_run){.channels = step->in_channels};
        offset += at * step->input_steps[i];
    }
    int64_t spacing = window->stride[step->axis] * window->dilation[step->axis];
    cpu_pixel_run line = {NULL, spacing * step->input_steps[step->axis], step->in_channels, 0,
                          CPU_WINOGRAD_1D_POSITIONS};
    while (line.begin < line.end && along + line.begin * spacing < 0) line.begin++;
    while (line.begin < line.end && along + (line.end - 1) * spacing >= window->input[step->axis]) line.end--;
    if (line.begin < line.end) line.data = (float *)input + (offset + line.begin * line.step);
    return line;
}

static void transform_inputs(const winograd_1d_step *step, const cpu_context *context, tile_block *block,
                             int64_t chunk) {
    const cpu_winograd_1d_filters *filters = &step->filters;
    const float *input = cpu_at(context, step->input);
    int64_t first = chunk * filters->chunk_parts, parts = fr_min(filters->chunk_parts, filters->part_count - first);
    for (int64_t i = 0; i < block->count; i++) {
        for (int64_t part = 0; part < parts; part++) {
            cpu_pixel_run line = inputs_of(step, input, &block->places[i], &filters->parts[first + part]);
            block->places[i].has_outliers |= context->target->isa.winograd->transform_input_1d(
                &line, block->inputs + i * step->in_stride + part * step->in_channels,
                (step->block_tiles + 1) * step->in_stride);
        }
    }
}

// Points the GEMM's prefetching at the weights that follow matrix `index`.
static void prefetch_next(const winograd_1d_step *step, const tile_block *block, int64_t index, cpu_gemm *gemm) {
    const cpu_winograd_1d_filters *filters = &step->filters;
    int64_t count = filters->chunks * CPU_WINOGRAD_1D_POSITIONS;
    do index++;
    while (index < count && !filters->matrices[index].K);
    if (index == count && block->is_last) {
        gemm->prefetch = step->next_weights.weights;
        gemm->prefetch_bytes = step->next_weights.bytes;
        return;
    }
    const cpu_matrix *next = &filters->matrices[index % count];
    cpu_panel panel = fr_cpu_panel(next, block->first_panel);
    gemm->prefetch = (const float *)next->panels + panel.offset;
    gemm->prefetch_bytes = next->K * panel.width * (int64_t)sizeof(float);
}

static void multiply_positions(const winograd_1d_step *step, const tile_block *block, int64_t chunk) {
    for (int64_t position = 0; position < CPU_WINOGRAD_1D_POSITIONS; position++) {
        int64_t index = chunk * CPU_WINOGRAD_1D_POSITIONS + position, row = position * (step->block_tiles + 1);
        cpu_matrix matrix = step->filters.matrices[index];
        matrix.N = fr_round_up(matrix.N, matrix.target->isa.lanes); // the output transform reads whole vectors
        cpu_gemm gemm = {
            .M = block->count,
            .a = block->inputs + row * step->in_stride,
            .a_stride = step->in_stride,
            .c = block->products + row * step->out_stride,
            .c_stride = step->out_stride,
            .accumulate = chunk > 0,
        };
        prefetch_next(step, block, index, &gemm);
        if (matrix.K)
            fr_cpu_gemm_panels(&gemm, &matrix, block->first_panel, block->end_panel);
        else if (chunk == 0)
            memset(gemm.c, 0, block->count * step->out_stride * sizeof(float));
    }
}

static void transform_outputs(const winograd_1d_step *step, const cpu_context *context, const tile_block *block) {
    const fr_window *window = &step->window;
    const cpu_matrix *layout = &step->filters.matrices[0];
    int64_t channel = block->first_panel * layout->panel_width, dilation = window->dilation[step->axis];
    int64_t pixel_step = dilation * step->output_steps[step->axis];
    cpu_pixel_run line = {.step = pixel_step * step->pixel_stride,
                          .channels = fr_min(block->end_panel * layout->panel_width, step->out_channels) - channel};
    cpu_epilogue epilogue = cpu_epilogue_at(context, &step->epilogue), none = {0};
    bool is_applied = cpu_winograd_applies(&epilogue);
    cpu_winograd_channels channels = {step->bias ? step->bias + channel : NULL, step->repair.inverse_norms + channel};
    for (int64_t i = 0; i < block->count; i++) {
        const tile_place *place = &block->places[i];
        int64_t pixel = place->image * step->output_steps[window->rank];
        for (int axis = 0; axis < window->rank; axis++) pixel += place->at[axis] * step->output_steps[axis];
        line.data = (float *)cpu_at(context, step->output) + pixel * step->pixel_stride + channel;
        line.end = CPU_WINOGRAD_1D_OUTPUTS;
        while (place->at[step->axis] + (line.end - 1) * dilation >= window->output[step->axis]) line.end--;
        cpu_epilogue own = cpu_epilogue_from(epilogue, pixel, channel);
        own.residual_stride *= pixel_step;
        unsigned inaccurate = context->target->isa.winograd->transform_output_1d(
            block->products + i * step->out_stride + channel, (step->block_tiles + 1) * step->out_stride, channels,
            is_applied ? &own : &none, &line);
        if (place->has_outliers) inaccurate = (1u << line.end) - 1;
        if (inaccurate) fr_cpu_mark_pixels(&step->repair, context, pixel, pixel_step, inaccurate);
        if (!is_applied) context->target->isa.gemm->epilogue(&own, line.data, line.step, line.end, line.channels);
    }
}

// A spare row at each position keeps the positions in different sets of the cache.
static int64_t block_rows(const winograd_1d_step *step) {
    return CPU_WINOGRAD_1D_POSITIONS * (step->block_tiles + 1);
}

static void run_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const winograd_1d_step *step = params;
    tile_block block;
    block.inputs =
        (float *)cpu_at(context, step->workspace) + thread * block_rows(step) * (step->in_stride + step->out_stride);
    block.products = block.inputs + block_rows(step) * step->in_stride;
    for (int64_t task = begin; task < end; task++) {
        int64_t first = task / step->slices * step->block_tiles, slice = task % step->slices;
        block.count = fr_min(step->block_tiles, step->tiles - first);
        block.first_panel = slice * step->panels / step->slices;
        block.end_panel = (slice + 1) * step->panels / step->slices;
        block.is_last = first + block.count == step->tiles;
        for (int64_t i = 0; i < block.count; i++) block.places[i] = place_of(step, first + i);
        for (int64_t chunk = 0; chunk < step->filters.chunks; chunk++) {
            transform_inputs(step, context, &block, chunk);
            multiply_positions(step, &block, chunk);
        }
        transform_outputs(step, context, &block);
    }
}

static fr_status run_winograd_1d(const void *params, const cpu_context *context) {
    const winograd_1d_step *step = params;
    fr_cpu_clear_marks(&step->repair, context);
    fr_cpu_parallel(context, fr_ceil_div(step->tiles, step->block_tiles) * step->slices,
                    cpu_gemm_cost(step->block_tiles, step->filters.bytes) / step->slices, run_blocks, step);
    return fr_cpu_repair_marked(&step->repair, context);
}

int fr_cpu_winograd_axis(const cpu_lowering *lowering, const cpu_conv *conv, double *to_beat) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const fr_window *window = &conv->window;
    // The choice among axes hardly depends on sizes, so that one form of the weights serves most shapes.
    int axis = -1;
    for (int i = 0; i < window->rank; i++) {
        if (window->stride[i] > 1 && window->dilation[i] > 1) continue;
        if (window->kernel[i] <= window->stride[i] || window->output[i] <= window->dilation[i]) continue;
        if (axis < 0 || fr_cpu_winograd_1d_multiplies(conv, i) <= fr_cpu_winograd_1d_multiplies(conv, axis)) axis = i;
    }
    if (axis < 0) return -1;

    double inputs = (double)fr_round_up(conv->in_channels, CPU_MAX_LANES),
           outputs = (double)fr_round_up(conv->out_channels, CPU_MAX_LANES);
    double weights = (double)conv->in_channels * outputs, tiles = (double)count_tiles(conv, axis);
    double parts = (double)fr_cpu_filter_part_count(conv, axis);
    double transforms =
        CPU_WINOGRAD_1D_POSITIONS * (double)blocking->winograd_1d.transform_cost * (parts * inputs + outputs) +
        (parts + 1) * (double)blocking->winograd_1d.part_cost;
    double cost =
        (double)fr_cpu_winograd_1d_multiplies(conv, axis) * weights * (tiles + (double)blocking->conv.weight_cost / 2);
    cost += tiles * transforms;
    if (cost >= *to_beat || !fr_cpu_may_prepare_winograd_1d(lowering, conv, axis)) return -1;
    *to_beat = cost;
    return axis;
}

static fr_status size_blocks(cpu_lowering *lowering, winograd_1d_step *step) {
    int64_t most_tiles = lowering->target->blocking->winograd_1d.tiles;
    int64_t blocks = fr_ceil_div(step->tiles, most_tiles), tile_rows = step->filters.matrices[0].kernel->tile_rows;
    step->panels = fr_cpu_panel_count(&step->filters.matrices[0]);
    step->slices = fr_clamp(lowering->threads / blocks, 1, step->panels);
    if (step->slices == 1) blocks = fr_round_up(blocks, lowering->threads);
    step->block_tiles = fr_min(most_tiles, fr_round_up(fr_ceil_div(step->tiles, blocks), tile_rows));
    int64_t floats = lowering->threads * block_rows(step) * (step->in_stride + step->out_stride);
    return fr_cpu_temporary(lowering, floats * (int64_t)sizeof(float), &step->workspace);
}

fr_status fr_cpu_lower_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis) {
    const fr_window *window = &conv->window;
    cpu_winograd_1d_filters filters;
    fr_view input, output;
    int64_t input_step, pixel_stride;
    FR_TRY(fr_cpu_prepare_winograd_1d(lowering, conv, axis, &filters));
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &input, &input_step));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &pixel_stride));

    cpu_step_info info = fr_cpu_conv_info(conv, "winograd 1x4", run_winograd_1d, sizeof(winograd_1d_step));
    winograd_1d_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (winograd_1d_step){
        .window = *window,
        .axis = axis,
        .in_channels = conv->in_channels,
        .out_channels = conv->out_channels,
        .filters = filters,
        .bias = conv->fusion.bias,
        .tiles = count_tiles(conv, axis),
        // The last part's last vector may reach past its channels.
        .in_stride = cpu_odd_stride((filters.chunk_parts - 1) * conv->in_channels +
                                    fr_round_up(conv->in_channels, CPU_MAX_LANES)),
        .out_stride = cpu_odd_stride(conv->out_channels),
        .pixel_stride = pixel_stride,
        .input = fr_cpu_use(lowering, &input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    FR_TRY(fr_cpu_plan_repair(lowering, conv, &input, input_step, &output, pixel_stride, &step->repair));
    int64_t output_step = 1;
    for (int i = window->rank - 1; i >= 0; input_step *= window->input[i], output_step *= window->output[i--]) {
        step->tile_counts[i] = i == axis ? tiles_along(window, axis) : window->output[i];
        step->input_steps[i] = input_step;
        step->output_steps[i] = output_step;
    }
    step->input_steps[window->rank] = input_step;
    step->output_steps[window->rank] = output_step;
    fr_cpu_link_prefetch(lowering, filters.matrices[0].panels, filters.bytes, &step->next_weights);
    return size_blocks(lowering, step);
}
