// 3x3 convolution by Winograd's method: transform tiles of the input, multiply at each position, transform back.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/winograd_repair.h"
#include "cpu/kernels/winograd.h"
#include "cpu/matrix.h"
#include "cpu/weight_pieces.h"

#define TAPS (3 * 3)
// Of transforming one value; see fr_cpu_parallel.
#define TRANSFORM_COST 3

typedef struct winograd_step {
    int size;
    int64_t positions;
    cpu_matrix filters; // at the first position; the others follow
    const float *bias;
    cpu_image input, output;
    int64_t pad_y, pad_x;
    int64_t tiles_across, image_tiles, tiles;
    int64_t in_stride, out_stride; // between the positions of a transformed tile
    int64_t block_tiles;
    bool shares_block; // there are too few tiles for a block on each thread, so the threads share each phase of one
    cpu_ref input_ref, output_ref, workspace;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
    cpu_repair repair;
} winograd_step;

typedef struct tile_block {
    int64_t first, count;
    float *inputs, *products;
} tile_block;

static int64_t block_floats(const winograd_step *step) {
    return step->block_tiles * step->positions * (step->in_stride + step->out_stride);
}

static tile_block block_at(const winograd_step *step, const cpu_context *context, int64_t index, int thread) {
    tile_block block = {index * step->block_tiles};
    block.count = fr_min(step->block_tiles, step->tiles - block.first);
    block.inputs = (float *)cpu_at(context, step->workspace) + thread * block_floats(step);
    block.products = block.inputs + step->block_tiles * step->positions * step->in_stride;
    return block;
}

typedef struct tile_place {
    int64_t image, y, x;
} tile_place;

static tile_place place_of(const winograd_step *step, int64_t tile) {
    int64_t within = tile % step->image_tiles;
    return (tile_place){tile / step->image_tiles, within / step->tiles_across * step->size,
                        within % step->tiles_across * step->size};
}

// Marks those pixels that have their bit, row by row, and are inside the image.
static void mark_tile(const winograd_step *step, const cpu_context *context, tile_place at, unsigned bits) {
    int64_t height = step->output.height, width = step->output.width;
    for (int64_t y = at.y; y < fr_min(at.y + step->size, height); y++, bits >>= step->size)
        fr_cpu_mark_pixels(&step->repair, context, (at.image * height + y) * width + at.x, 1,
                           bits & ((1u << fr_min(step->size, width - at.x)) - 1));
}

static void transform_inputs(const winograd_step *step, const cpu_context *context, const tile_block *block,
                             int64_t begin, int64_t end) {
    cpu_image first = step->input;
    first.data = cpu_at(context, step->input_ref);
    for (int64_t i = begin; i < end; i++) {
        tile_place at = place_of(step, block->first + i);
        cpu_image image = cpu_image_at(first, at.image);
        if (context->target->isa.winograd->transform_input(step->size, &image, at.y - step->pad_y, at.x - step->pad_x,
                                                           block->inputs + i * step->positions * step->in_stride,
                                                           step->in_stride))
            mark_tile(step, context, at, ~0u);
    }
}

static void multiply_positions(const winograd_step *step, const tile_block *block, int64_t begin, int64_t end) {
    cpu_matrix filters = step->filters;
    int64_t bytes = fr_cpu_matrix_bytes(&filters);
    filters.N = fr_round_up(filters.N, filters.target->isa.lanes); // the output transform reads whole vectors
    for (int64_t position = begin; position < end; position++) {
        filters.panels = (const char *)step->filters.panels + position * bytes;
        cpu_gemm gemm = {
            .M = block->count,
            .a = block->inputs + position * step->in_stride,
            .a_stride = step->positions * step->in_stride,
            .c = block->products + position * step->out_stride,
            .c_stride = step->positions * step->out_stride,
            .prefetch = (const char *)step->filters.panels + (position + 1) % step->positions * bytes,
            .prefetch_bytes = bytes,
        };
        if (position + 1 == step->positions && block->first + block->count == step->tiles) {
            gemm.prefetch = step->next_weights.weights;
            gemm.prefetch_bytes = step->next_weights.bytes;
        }
        fr_cpu_gemm_panels(&gemm, &filters, 0, fr_cpu_panel_count(&filters));
    }
}

static void transform_outputs(const winograd_step *step, const cpu_context *context, const tile_block *block,
                              int64_t begin, int64_t end) {
    cpu_image first = step->output;
    first.data = cpu_at(context, step->output_ref);
    cpu_epilogue epilogue = cpu_epilogue_at(context, &step->epilogue), none = {0};
    bool is_applied = cpu_winograd_applies(&epilogue);
    cpu_winograd_channels channels = {step->bias, step->repair.inverse_norms};
    for (int64_t i = begin; i < end; i++) {
        tile_place at = place_of(step, block->first + i);
        cpu_image image = cpu_image_at(first, at.image);
        cpu_epilogue own = cpu_epilogue_from(epilogue, at.image * image.height * image.width, 0);
        unsigned inaccurate = context->target->isa.winograd->transform_output(
            step->size, block->products + i * step->positions * step->out_stride, step->out_stride, channels,
            is_applied ? &own : &none, &image, at.y, at.x);
        if (inaccurate) mark_tile(step, context, at, inaccurate);
        for (int64_t y = at.y; !is_applied && y < fr_min(at.y + step->size, image.height); y++) {
            cpu_epilogue row = cpu_epilogue_from(own, y * image.width + at.x, 0);
            context->target->isa.gemm->epilogue(&row, cpu_pixel(&image, y, at.x), image.pixel_stride,
                                                fr_min(step->size, image.width - at.x), image.channels);
        }
    }
}

static void run_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const winograd_step *step = params;
    for (int64_t i = begin; i < end; i++) {
        tile_block block = block_at(step, context, i, thread);
        transform_inputs(step, context, &block, 0, block.count);
        multiply_positions(step, &block, 0, step->positions);
        transform_outputs(step, context, &block, 0, block.count);
    }
}

typedef struct shared_phase {
    const winograd_step *step;
    enum { INPUTS, PRODUCTS, OUTPUTS } phase;
} shared_phase;

static void run_phase(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const shared_phase *shared = params;
    tile_block block = block_at(shared->step, context, 0, 0);
    switch (shared->phase) {
    case INPUTS: transform_inputs(shared->step, context, &block, begin, end); break;
    case PRODUCTS: multiply_positions(shared->step, &block, begin, end); break;
    case OUTPUTS: transform_outputs(shared->step, context, &block, begin, end); break;
    }
}

static void run_tiles(const winograd_step *step, const cpu_context *context) {
    int64_t gemm_cost = step->block_tiles * step->filters.K * step->filters.N / CPU_MULTIPLIES_PER_COST;
    if (!step->shares_block) {
        fr_cpu_parallel(context, fr_ceil_div(step->tiles, step->block_tiles), step->positions * gemm_cost, run_blocks,
                        step);
        return;
    }
    fr_cpu_parallel(context, step->tiles, TRANSFORM_COST * step->positions * step->in_stride, run_phase,
                    &(shared_phase){step, INPUTS});
    fr_cpu_parallel(context, step->positions, gemm_cost, run_phase, &(shared_phase){step, PRODUCTS});
    fr_cpu_parallel(context, step->tiles, TRANSFORM_COST * step->positions * step->out_stride, run_phase,
                    &(shared_phase){step, OUTPUTS});
}

static fr_status run_winograd(const void *params, const cpu_context *context) {
    const winograd_step *step = params;
    fr_cpu_clear_marks(&step->repair, context);
    run_tiles(step, context);
    return fr_cpu_repair_marked(&step->repair, context);
}

typedef struct filter_transform {
    const ferrule_device *device;
    const cpu_conv *conv;
    cpu_matrix layout;
    int side;
    double rows[CPU_WINOGRAD_MAX_SIDE][3];
    float *panels;
} filter_transform;

// Row i evaluates the filter as a polynomial at point i, and divides by the product of that point's distances to the
// others.
void fr_cpu_winograd_rows(int positions, double rows[][3]) {
    const double near = positions == 4 ? 1 : CPU_WINOGRAD_NEAR,
                 points[] = {0, near, -near, CPU_WINOGRAD_FAR, -CPU_WINOGRAD_FAR};
    for (int i = 0; i < positions - 1; i++) {
        double distances = 1;
        for (int j = 0; j < positions - 1; j++) distances *= j == i ? 1 : points[i] - points[j];
        rows[i][0] = 1 / distances;
        rows[i][1] = points[i] / distances;
        rows[i][2] = points[i] * points[i] / distances;
    }
    memcpy(rows[positions - 1], (double[]){0, 0, 1}, sizeof *rows); // at infinity
}

static void transform_filter(const filter_transform *job, const float filter[TAPS], double scale, float *target,
                             int64_t position_stride) {
    for (int y = 0; y < job->side; y++) {
        const double *down = job->rows[y];
        double line[3];
        for (int i = 0; i < 3; i++)
            line[i] = scale * (down[0] * filter[i] + down[1] * filter[3 + i] + down[2] * filter[6 + i]);
        for (int x = 0; x < job->side; x++, target += position_stride)
            *target = (float)(job->rows[x][0] * line[0] + job->rows[x][1] * line[1] + job->rows[x][2] * line[2]);
    }
}

// Transforms the filters of one panel. The positions are often a power of two apart, and scattered stores to them would
// fall in the same cache sets. So whole rows are built on the stack and then copied.
static void transform_panel(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)count;
    const filter_transform *job = context;
    const float *scale = job->conv->fusion.scale;
    cpu_panel panel = fr_cpu_panel(&job->layout, piece);
    int64_t K = job->layout.K, position_stride = fr_cpu_matrix_bytes(&job->layout) / (int64_t)sizeof(float);
    float staged[CPU_WINOGRAD_MAX_SIDE * CPU_WINOGRAD_MAX_SIDE][CPU_MAX_PANEL_WIDTH];
    for (int64_t k = 0; k < K; k++) {
        for (int64_t n = 0; n < panel.N; n++)
            transform_filter(job, (const float *)elements + (n * K + k) * TAPS, scale ? scale[panel.first + n] : 1,
                             &staged[0][n], CPU_MAX_PANEL_WIDTH);
        for (int position = 0; position < job->side * job->side; position++)
            memcpy(job->panels + position * position_stride + panel.offset + k * panel.width, staged[position],
                   panel.N * sizeof(float));
    }
}

static fr_status fill_filters(const void *context, void *bytes) {
    filter_transform job = *(const filter_transform *)context;
    job.panels = bytes;
    fr_cpu_winograd_rows(job.side, job.rows);
    int64_t filter = job.layout.K * TAPS;
    cpu_weight_pieces pieces = {.weight = job.conv->node->inputs[1]->weight,
                                .count = job.layout.N * filter,
                                .piece = job.layout.panel_width * filter,
                                .widen = true,
                                .visit = transform_panel,
                                .context = &job};
    return fr_cpu_visit_weight(job.device, &pieces);
}

static int64_t count_tiles(const cpu_conv *conv, int size) {
    return conv->batch * fr_ceil_div(conv->window.output[0], size) * fr_ceil_div(conv->window.output[1], size);
}

int fr_cpu_winograd_size(const cpu_blocking *blocking, const cpu_conv *conv, double to_beat) {
    const fr_window *window = &conv->window;
    if (window->rank != 2) return 0;
    for (int i = 0; i < 2; i++)
        if (window->kernel[i] != 3 || window->stride[i] != 1 || window->dilation[i] != 1) return 0;

    double inputs = (double)fr_round_up(conv->in_channels, CPU_MAX_LANES),
           outputs = (double)fr_round_up(conv->out_channels, CPU_MAX_LANES);
    double weights = (double)conv->in_channels * outputs;
    double best = to_beat;
    int best_size = 0;
    for (int size = 2; size <= 4; size += 2) {
        int64_t tiles = count_tiles(conv, size);
        double cost = (size + 2) * (size + 2) *
                      (weights * (double)fr_max(tiles, blocking->conv.weight_cost) +
                       (double)tiles * (inputs + outputs) * (double)blocking->winograd.transform_cost);
        if (cost < best) best_size = size;
        if (cost < best) best = cost;
    }
    return best_size;
}

static fr_status size_blocks(cpu_lowering *lowering, winograd_step *step) {
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t min_tiles = blocking->winograd.min_gemm_tiles * step->filters.kernel->tile_rows;
    int64_t blocks = fr_round_up(fr_ceil_div(step->tiles, blocking->winograd.tiles), lowering->threads);
    step->shares_block = lowering->threads > 1 && step->tiles < blocks * min_tiles;
    step->block_tiles = step->shares_block ? step->tiles : fr_ceil_div(step->tiles, blocks);
    return fr_cpu_temporary(lowering,
                            (step->shares_block ? 1 : lowering->threads) * block_floats(step) * (int64_t)sizeof(float),
                            &step->workspace);
}

// Layers with many channels have small images, so their few tiles wait for the filters to come from memory. Panels of
// half the width stay in L1, and two tall GEMM tiles prefetch the whole of the next one.
static cpu_matrix lay_out_filters(const cpu_target *target, const cpu_conv *conv) {
    cpu_matrix filters = fr_cpu_matrix_layout(target, conv->in_channels, conv->out_channels);
    if (filters.panel_width == CPU_MAX_PANEL_WIDTH &&
        filters.K * filters.N >= target->blocking->winograd.streamed_weights)
        filters.panel_width /= 2;
    return filters;
}

fr_status fr_cpu_lower_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size) {
    cpu_matrix filters = lay_out_filters(lowering->target, conv);
    filter_transform job = {lowering->device, conv, filters, size + 2};
    int64_t positions = job.side * job.side, bytes = positions * fr_cpu_matrix_bytes(&filters);
    fr_key recipe =
        fr_key_int(fr_cpu_recipe("winograd", size, conv->fusion.scale, conv->out_channels), conv->in_channels);
    cpu_conv_images images;
    FR_TRY(fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe, bytes, fill_filters, &job, &filters.panels));
    FR_TRY(fr_cpu_conv_images(lowering, conv, &images));

    cpu_step_info info =
        fr_cpu_conv_info(conv, size == 2 ? "winograd 2x2" : "winograd 4x4", run_winograd, sizeof(winograd_step));
    winograd_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (winograd_step){
        .size = size,
        .positions = positions,
        .filters = filters,
        .bias = conv->fusion.bias,
        .input = images.input,
        .output = images.output,
        .pad_y = conv->window.pad_begin[0],
        .pad_x = conv->window.pad_begin[1],
        .tiles_across = fr_ceil_div(images.output.width, size),
        .image_tiles = count_tiles(conv, size) / conv->batch,
        .tiles = count_tiles(conv, size),
        .in_stride = cpu_odd_stride(conv->in_channels),
        .out_stride = cpu_odd_stride(conv->out_channels),
        .input_ref = fr_cpu_use(lowering, &images.input_view),
        .output_ref = fr_cpu_use(lowering, &images.output_view),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    fr_cpu_link_prefetch(lowering, filters.panels, bytes, &step->next_weights);
    FR_TRY(fr_cpu_plan_repair(lowering, conv, &images.input_view, images.input.pixel_stride, &images.output_view,
                              images.output.pixel_stride, &step->repair));
    return size_blocks(lowering, step);
}
