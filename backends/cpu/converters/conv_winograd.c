// 3x3 convolution by Winograd's method: transform tiles of the input, multiply at each position, transform back.
#include "base/numbers.h"
#include "cpu/converters/conv_scaled.h"
#include "cpu/converters/winograd_repair.h"
#include "cpu/kernels/winograd.h"
#include "cpu/matrix.h"

// Of transforming one value; see fr_cpu_parallel.
#define TRANSFORM_COST 3

typedef struct winograd_step {
    int size;
    int64_t positions;
    cpu_matrix filters; // at the first position; the others follow
    // For each position, if the products are block-scaled. `filters` then has the first one's words.
    const cpu_scaled_matrix *scaled;
    const float *bias;
    cpu_image input, output;
    int64_t pad_y, pad_x;
    int64_t tiles_across, image_tiles, tiles;
    int64_t in_stride, out_stride; // between the positions of a transformed tile
    int64_t block_tiles;
    int64_t scaled_floats; // that a thread needs to scale the inputs at one position
    bool shares_block;     // there are too few tiles for a block on each thread, so the threads share each phase of one
    cpu_ref input_ref, output_ref, workspace, scaled_inputs;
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

static const void *panels_at(const winograd_step *step, int64_t position) {
    return step->scaled ? step->scaled[position].words.panels
                        : (const char *)step->filters.panels + position * fr_cpu_matrix_bytes(&step->filters);
}

// Both kinds of GEMM fill whole vectors of the products, since the output transform reads those.
static void multiply_floats(const winograd_step *step, int64_t position, const cpu_gemm *gemm) {
    cpu_matrix filters = step->filters;
    filters.panels = panels_at(step, position);
    filters.N = fr_round_up(filters.N, filters.target->isa.lanes);
    fr_cpu_gemm_panels(gemm, &filters, 0, fr_cpu_panel_count(&filters));
}

static void multiply_scaled(cpu_scaled_matrix filters, cpu_gemm gemm, float *scaled) {
    const int64_t stride = cpu_scaled_run_words(&filters);
    fr_cpu_scale_rows(&filters, (cpu_scaling){.count = gemm.M,
                                              .source = gemm.a,
                                              .source_stride = gemm.a_stride,
                                              .target = (uint32_t *)scaled,
                                              .remainders = scaled + gemm.M * stride});
    gemm.a = scaled;
    gemm.a_stride = stride;
    filters.words.N = fr_round_up(filters.words.N, filters.words.target->isa.lanes);
    fr_cpu_scaled_panels(&gemm, &filters, 0, fr_cpu_panel_count(&filters.words));
}

// All positions but the corners mix the taps, so there an input that drowns the rest spoils even a result whose own tap
// is 0 or small.
static void mark_drowned(const winograd_step *step, const cpu_context *context, const tile_block *block,
                         int64_t position, const uint32_t *scaled) {
    if (position / 4 % 3 == 0 && position % 4 % 3 == 0) return;
    const int64_t stride = cpu_scaled_run_words(step->scaled);
    for (int64_t i = 0; i < block->count; i++)
        if (cpu_run_has_remainder(step->scaled, scaled + i * stride))
            mark_tile(step, context, place_of(step, block->first + i), ~0u);
}

static void multiply_positions(const winograd_step *step, const cpu_context *context, const tile_block *block,
                               int64_t begin, int64_t end, int thread) {
    for (int64_t position = begin; position < end; position++) {
        cpu_gemm gemm = {
            .M = block->count,
            .a = block->inputs + position * step->in_stride,
            .a_stride = step->positions * step->in_stride,
            .c = block->products + position * step->out_stride,
            .c_stride = step->positions * step->out_stride,
            .prefetch = panels_at(step, (position + 1) % step->positions),
            .prefetch_bytes = fr_cpu_matrix_bytes(&step->filters),
        };
        if (position + 1 == step->positions && block->first + block->count == step->tiles) {
            gemm.prefetch = step->next_weights.weights;
            gemm.prefetch_bytes = step->next_weights.bytes;
        }
        if (step->scaled) {
            float *scaled = (float *)cpu_at(context, step->scaled_inputs) + thread * step->scaled_floats;
            multiply_scaled(step->scaled[position], gemm, scaled);
            mark_drowned(step, context, block, position, (const uint32_t *)scaled);
        } else {
            multiply_floats(step, position, &gemm);
        }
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
        multiply_positions(step, context, &block, 0, step->positions, thread);
        transform_outputs(step, context, &block, 0, block.count);
    }
}

typedef struct shared_phase {
    const winograd_step *step;
    enum { INPUTS, PRODUCTS, OUTPUTS } phase;
} shared_phase;

static void run_phase(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const shared_phase *shared = params;
    tile_block block = block_at(shared->step, context, 0, 0);
    switch (shared->phase) {
    case INPUTS: transform_inputs(shared->step, context, &block, begin, end); break;
    case PRODUCTS: multiply_positions(shared->step, context, &block, begin, end, thread); break;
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

int64_t fr_cpu_square_tiles(const cpu_conv *conv, int size) {
    return conv->batch * fr_ceil_div(conv->window.output[0], size) * fr_ceil_div(conv->window.output[1], size);
}

bool fr_cpu_suits_square_tiles(const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    for (int i = 0; i < window->rank; i++)
        if (window->kernel[i] != 3 || window->stride[i] != 1 || window->dilation[i] != 1) return false;
    return window->rank == 2 && conv->groups == 1;
}

int fr_cpu_winograd_size(const cpu_lowering *lowering, const cpu_conv *conv, double *to_beat) {
    const cpu_blocking *blocking = lowering->target->blocking;
    if (!fr_cpu_suits_square_tiles(conv)) return 0;
    double inputs = (double)fr_round_up(conv->in_channels, CPU_MAX_LANES),
           outputs = (double)fr_round_up(conv->out_channels, CPU_MAX_LANES);
    double weights = (double)conv->in_channels * outputs;
    int best_size = 0;
    for (int size = 2; size <= 4; size += 2) {
        int64_t tiles = fr_cpu_square_tiles(conv, size);
        double cost = (size + 2) * (size + 2) *
                      (weights * (double)fr_max(tiles, blocking->conv.weight_cost) +
                       (double)tiles * (inputs + outputs) * (double)blocking->winograd.transform_cost);
        if (cost >= *to_beat || !fr_cpu_may_prepare_winograd(lowering, conv, size)) continue;
        best_size = size;
        *to_beat = cost;
    }
    return best_size;
}

static fr_status size_blocks(cpu_lowering *lowering, winograd_step *step) {
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t min_tiles = blocking->winograd.min_gemm_tiles * step->filters.kernel->tile_rows;
    int64_t most_tiles = step->scaled ? blocking->scaled_conv.tiles : blocking->winograd.tiles;
    int64_t blocks = fr_round_up(fr_ceil_div(step->tiles, most_tiles), lowering->threads);
    step->shares_block = lowering->threads > 1 && step->tiles < blocks * min_tiles;
    step->block_tiles = step->shares_block ? step->tiles : fr_ceil_div(step->tiles, blocks);
    if (step->scaled) {
        step->scaled_floats =
            fr_round_up(step->block_tiles * (cpu_scaled_run_words(step->scaled) + step->input.channels), CPU_MAX_LANES);
        FR_TRY(fr_cpu_temporary(lowering, lowering->threads * step->scaled_floats * (int64_t)sizeof(float),
                                &step->scaled_inputs));
    }
    return fr_cpu_temporary(lowering,
                            (step->shares_block ? 1 : lowering->threads) * block_floats(step) * (int64_t)sizeof(float),
                            &step->workspace);
}

static fr_status add_step(cpu_lowering *lowering, const cpu_conv *conv, int size, cpu_matrix filters,
                          const cpu_scaled_matrix *scaled) {
    const int64_t positions = (size + 2) * (size + 2);
    cpu_conv_images images;
    FR_TRY(fr_cpu_conv_images(lowering, conv, &images));

    const char *kind = scaled ? "scaled winograd" : size == 2 ? "winograd 2x2" : "winograd 4x4";
    cpu_step_info info = fr_cpu_conv_info(conv, kind, run_winograd, sizeof(winograd_step));
    if (scaled) fr_cpu_describe_scaled_step(&info, conv, scaled, positions);
    winograd_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (winograd_step){
        .size = size,
        .positions = positions,
        .filters = filters,
        .scaled = scaled,
        .bias = conv->fusion.bias,
        .input = images.input,
        .output = images.output,
        .pad_y = conv->window.pad_begin[0],
        .pad_x = conv->window.pad_begin[1],
        .tiles_across = fr_ceil_div(images.output.width, size),
        .image_tiles = fr_cpu_square_tiles(conv, size) / conv->batch,
        .tiles = fr_cpu_square_tiles(conv, size),
        .in_stride = cpu_odd_stride(conv->in_channels),
        .out_stride = cpu_odd_stride(conv->out_channels),
        .input_ref = fr_cpu_use(lowering, &images.input_view),
        .output_ref = fr_cpu_use(lowering, &images.output_view),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    fr_cpu_link_prefetch(lowering, filters.panels, positions * fr_cpu_matrix_bytes(&filters), &step->next_weights);
    FR_TRY(fr_cpu_plan_repair(lowering, conv, &images.input_view, images.input.pixel_stride, &images.output_view,
                              images.output.pixel_stride, &step->repair));
    return size_blocks(lowering, step);
}

fr_status fr_cpu_lower_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size) {
    cpu_matrix filters;
    FR_TRY(fr_cpu_prepare_winograd(lowering, conv, size, &filters));
    return add_step(lowering, conv, size, filters, NULL);
}

fr_status fr_cpu_lower_scaled_winograd(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered) {
    const cpu_scaled_matrix *positions;
    FR_TRY(fr_cpu_prepare_scaled_winograd(lowering, conv, -1, &positions));
    *lowered = positions != NULL;
    return positions ? add_step(lowering, conv, 2, positions->words, positions) : NULL;
}
