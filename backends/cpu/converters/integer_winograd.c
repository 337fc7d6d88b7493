// The step that runs a 3x3 ConvInteger by Winograd's method; kernels/integer_winograd.h says why it is exact.
#include "cpu/kernels/integer_winograd.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/converters/integer.h"
#include "cpu/weight_pieces.h"

#define TAPS 9
#define MAX_SIDE 6

// The shape of the packed filters. The last panel is half as wide if that holds its columns.
typedef struct filter_layout {
    int size;
    int64_t positions, channels, columns, width;
} filter_layout;

static int64_t panel_count(const filter_layout *layout) {
    return fr_ceil_div(layout->columns, layout->width);
}

static int64_t padded_columns(const filter_layout *layout) {
    return fr_round_up(layout->columns, layout->width / 2);
}

// The elements before this column's panel.
static int64_t panel_offset(const filter_layout *layout, int64_t column) {
    return column * layout->positions * layout->channels;
}

// ---- Packing ----

typedef struct packing {
    const ferrule_device *device;
    const fr_weight *weight;
    filter_layout layout;
    const uint8_t *elements;
    uint8_t flip;
    int16_t *panels;
} packing;

static int weight_at(const packing *job, int64_t index) {
    return (int8_t)(job->elements[index] ^ job->flip);
}

static fr_status load_filters(packing *job, ferrule_value **filters) {
    FR_TRY(ferrule_weight_load(job->weight, filters));
    job->elements = (*filters)->tensor.data;
    job->flip = (*filters)->tensor.dtype == FERRULE_UINT8 ? CPU_SIGN_BIT : 0;
    return NULL;
}

// Whatever its zero point, an input spans at most UINT8_MAX and includes 0.
static fr_status fill_largest_sum(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    ferrule_value *filters;
    FR_TRY(load_filters(&job, &filters));
    const int64_t depth = job.layout.channels * TAPS;
    int64_t largest = 0;
    for (int64_t n = 0; n < job.layout.columns; n++) {
        int64_t sum = 0, magnitudes = 0;
        for (int64_t k = n * depth; k < (n + 1) * depth; k++) {
            sum += weight_at(&job, k);
            magnitudes += abs(weight_at(&job, k));
        }
        largest = fr_max(largest, (magnitudes + llabs(sum)) / 2 * UINT8_MAX);
    }
    *(int64_t *)bytes = largest;
    ferrule_value_release(filters);
    return NULL;
}

// Gives the largest magnitude that any input can give a sum of these filters.
static fr_status find_largest_sum(cpu_lowering *lowering, const cpu_conv *conv, int64_t *largest) {
    const fr_weight *weight = conv->node->inputs[1]->weight;
    const packing job = {lowering->device, weight, {.channels = conv->in_channels, .columns = conv->out_channels}};
    const void *form;
    FR_TRY(fr_cpu_prepare(lowering, weight, fr_cpu_recipe("largest integer sum", conv->in_channels, NULL, 0),
                          sizeof *largest, fill_largest_sum, &job, &form));
    *largest = *(const int64_t *)form;
    return NULL;
}

// Multiplies three taps by G, scaled to whole numbers.
static inline void transform_taps(int size, int a, int b, int c, int *line) {
    if (size == 2)
        memcpy(line, (int[]){2 * a, a + b + c, a - b + c, 2 * c}, 4 * sizeof *line);
    else
        memcpy(line, (int[]){6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c},
               MAX_SIDE * sizeof *line);
}

static void pack_panel(const void *context, int64_t index, int thread) {
    (void)thread;
    const packing *job = context;
    const filter_layout *layout = &job->layout;
    const int64_t first = index * layout->width, width = fr_min(layout->width, padded_columns(layout) - first);
    const int side = layout->size + 2;
    for (int64_t c = 0; c < layout->channels; c++) {
        for (int64_t n = 0; n < fr_min(width, layout->columns - first); n++) {
            const int64_t from = ((first + n) * layout->channels + c) * TAPS;
            int16_t *to = job->panels + panel_offset(layout, first) + (c / 2 * width + n) * 2 + c % 2;
            int columns[3][MAX_SIDE], row[MAX_SIDE];
            for (int x = 0; x < 3; x++)
                transform_taps(layout->size, weight_at(job, from + x), weight_at(job, from + 3 + x),
                               weight_at(job, from + 6 + x), columns[x]);
            for (int y = 0; y < side; y++) {
                transform_taps(layout->size, columns[0][y], columns[1][y], columns[2][y], row);
                for (int x = 0; x < side; x++) to[(y * side + x) * layout->channels * width] = (int16_t)row[x];
            }
        }
    }
}

static fr_status fill_panels(const void *context, void *bytes) {
    packing job = *(const packing *)context;
    ferrule_value *filters;
    FR_TRY(load_filters(&job, &filters));
    job.panels = bytes;
    fr_pool_for(job.device->pool, job.device->settings->threads, panel_count(&job.layout), pack_panel, &job);
    ferrule_value_release(filters);
    return NULL;
}

static int64_t packed_bytes(const filter_layout *layout) {
    return panel_offset(layout, padded_columns(layout)) * (int64_t)sizeof(int16_t);
}

static fr_status pack_filters(cpu_lowering *lowering, const fr_weight *weight, filter_layout layout,
                              const int16_t **panels) {
    packing job = {lowering->device, weight, layout};
    const void *bytes;
    fr_key recipe = fr_key_int(fr_cpu_recipe("integer winograd panels", layout.size, NULL, 0), layout.channels);
    FR_TRY(fr_cpu_prepare(lowering, weight, recipe, packed_bytes(&layout), fill_panels, &job, &bytes));
    *panels = bytes;
    return NULL;
}

// ---- Running ----

typedef struct winograd_step {
    cpu_byte_tiles tiles; // `count` is that of all the tiles
    filter_layout layout;
    const int16_t *panels;
    int64_t blocks;
    cpu_planned_requantise output;
    cpu_ref input, zero, zero_pixel;
    // Each thread's scratch memory has a line with the number of the block that it has transformed, that block, and
    // its products.
    const cpu_thread_scratch *scratch;
    int64_t transformed_bytes;
    cpu_next_weights next_weights;
} winograd_step;

static int64_t *held_block(const winograd_step *step, const cpu_context *context, int thread) {
    return cpu_scratch_at(context, step->scratch, thread);
}

// An item is one panel for one block of tiles.
static void convolve_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const winograd_step *step = params;
    const filter_layout *layout = &step->layout;
    const cpu_integer_winograd_kernels *kernels = context->target->isa.integer_winograd;
    const cpu_requantise output = fr_cpu_requantise_at(&step->output, context);
    const int64_t panels = panel_count(layout), items = step->blocks * panels;
    int64_t *held = held_block(step, context, thread);
    cpu_byte_tiles tiles = step->tiles;
    tiles.input = cpu_at(context, step->input);
    tiles.zero_pixel = cpu_at(context, step->zero_pixel);
    tiles.output = &output;
    tiles.transformed = (int16_t *)((char *)held + FR_ALIGNMENT);
    tiles.products = (int32_t *)((char *)tiles.transformed + step->transformed_bytes);
    for (int64_t i = begin; i < end; i++) {
        const int64_t block = i / panels, column = i % panels * layout->width;
        tiles.first = step->tiles.count * block / step->blocks;
        tiles.count = step->tiles.count * (block + 1) / step->blocks - tiles.first;
        if (*held != block) kernels->transform(&tiles);
        *held = block;
        cpu_byte_filters filters = {step->panels + panel_offset(layout, column), column,
                                    fr_min(layout->width, layout->columns - column)};
        filters.is_half = filters.columns <= layout->width / 2;
        const cpu_next_task next = fr_cpu_next_task(i, items, (int)fr_min(context->threads, items));
        filters.next = next.in_next_loop && step->next_weights.weights
                           ? step->next_weights.weights
                           : step->panels + panel_offset(layout, next.task % panels * layout->width);
        kernels->multiply(&tiles, &filters);
    }
}

static fr_status run_winograd(const void *params, const cpu_context *context) {
    const winograd_step *step = params;
    const filter_layout *layout = &step->layout;
    const uint8_t *zero = cpu_at(context, step->zero);
    memset(cpu_at(context, step->zero_pixel), zero ? *zero : 0, layout->channels);
    for (int thread = 0; thread < context->threads; thread++) *held_block(step, context, thread) = -1;
    fr_cpu_apply_factor(&step->output, context);
    const int64_t multiplies = step->tiles.count / step->blocks * panel_offset(layout, layout->width) / 2;
    fr_cpu_parallel(context, step->blocks * panel_count(layout), multiplies / CPU_MULTIPLIES_PER_COST, convolve_blocks,
                    step);
    return NULL;
}

// ---- Planning ----

static filter_layout layout_for(const cpu_target *target, const cpu_conv *conv, int size) {
    return (filter_layout){size, (size + 2) * (size + 2), conv->in_channels, conv->out_channels,
                           fr_cpu_integer_panel_width(target)};
}

// Filters that stay in L2 are read by small blocks, whose products stay nearer. Others are read as seldom as can be.
static int64_t block_count(const cpu_lowering *lowering, const filter_layout *layout, int64_t tiles) {
    const cpu_target *target = lowering->target;
    const bool is_resident = packed_bytes(layout) <= target->processor.l2_bytes / 2;
    const int64_t blocks = fr_ceil_div(tiles, is_resident ? target->blocking->integer_winograd.resident_tiles
                                                          : target->blocking->integer_winograd.tiles);
    return blocks > 1 ? fr_min(fr_round_up(blocks, lowering->threads), tiles) : 1;
}

// In multiply instructions.
static double winograd_cost(const cpu_target *target, const cpu_conv *conv, int size) {
    const filter_layout layout = layout_for(target, conv, size);
    const double tiles = (double)fr_cpu_square_tiles(conv, size), lanes = target->isa.lanes;
    const double vectors = (double)padded_columns(&layout) / lanes, pairs = (double)layout.channels / 2;
    const double transforms = target->blocking->integer_winograd.transform_cost * (pairs / lanes + vectors);
    const double loading = target->blocking->integer_winograd.weight_cost * lanes;
    return (double)layout.positions * (hypot(tiles, loading) * pairs * vectors + tiles * transforms);
}

static double direct_cost(const cpu_target *target, const cpu_conv *conv) {
    const double pixels = (double)fr_cpu_square_tiles(conv, 1),
                 vectors = (double)fr_ceil_div(conv->out_channels, target->isa.lanes);
    return pixels * vectors * (double)(TAPS * conv->in_channels) / (fr_cpu_has_byte_dot(target) ? CPU_WORD_BYTES : 2);
}

// The side of the fastest tile that is exact for sums up to `largest`, or 0 if direct convolution is faster or the
// method does not apply.
static int choose_size(const cpu_lowering *lowering, const cpu_conv *conv, int64_t largest) {
    const cpu_target *target = lowering->target;
    if (lowering->quick || !target->may_use_winograd || !(target->processor.features & CPU_HAS_AVX2) ||
        !fr_cpu_suits_square_tiles(conv) || conv->node->inputs[0]->type.dtype != FERRULE_UINT8 ||
        conv->in_channels % 2 || conv->in_channels < 2 * target->isa.lanes)
        return 0;
    const double small = largest < CPU_WINOGRAD_SUM_LIMIT(2) ? winograd_cost(target, conv, 2) : INFINITY;
    const double large = largest < CPU_WINOGRAD_SUM_LIMIT(4) ? winograd_cost(target, conv, 4) : INFINITY;
    if (fmin(small, large) > target->blocking->winograd.margin * direct_cost(target, conv)) return 0;
    return small < large ? 2 : 4;
}

fr_status fr_cpu_try_integer_winograd(cpu_lowering *lowering, const cpu_conv *conv, const cpu_integer_fusion *fused,
                                      bool *lowered) {
    const int32_t *weight_zeros = NULL;
    int64_t largest;
    *lowered = false;
    if (!choose_size(lowering, conv, 0)) return NULL;
    FR_TRY(fr_cpu_weight_zero_points(lowering, conv->node, conv->out_channels, &weight_zeros));
    if (weight_zeros) return NULL;
    FR_TRY(find_largest_sum(lowering, conv, &largest));
    const int size = choose_size(lowering, conv, largest);
    if (!(*lowered = size)) return NULL;
    const filter_layout layout = layout_for(lowering->target, conv, size);
    const int16_t *panels;
    FR_TRY(pack_filters(lowering, conv->node->inputs[1]->weight, layout, &panels));

    const fr_window *window = &conv->window;
    cpu_byte_tiles tiles = {
        .size = size,
        .has_dot = fr_cpu_has_byte_dot(lowering->target),
        .count = fr_cpu_square_tiles(conv, size),
        .down = fr_ceil_div(window->output[0], size),
        .across = fr_ceil_div(window->output[1], size),
        .height = window->input[0],
        .width = window->input[1],
        .pad = {window->pad_begin[0], window->pad_begin[1]},
        .channels = conv->in_channels,
        .output_height = window->output[0],
        .output_width = window->output[1],
        .int_bias = fused->int_bias,
    };
    fr_view input;
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &input, &tiles.pixel_stride));
    cpu_step_info info = fr_cpu_integer_info(conv->node, fused, "int8 winograd", run_winograd, sizeof(winograd_step));
    winograd_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (winograd_step){tiles, layout, panels, block_count(lowering, &layout, tiles.count)};
    step->input = fr_cpu_use(lowering, &input);
    if (fused->zero.buffer) step->zero = fr_cpu_use(lowering, &fused->zero);
    const int64_t rows = fr_ceil_div(tiles.count, step->blocks) * layout.positions;
    step->transformed_bytes = fr_round_up(rows * layout.channels * (int64_t)sizeof(int16_t), FR_ALIGNMENT);
    const int64_t product_bytes = rows * layout.width * (int64_t)sizeof(int32_t);
    fr_cpu_link_integer_prefetch(lowering, panels, packed_bytes(&layout), step->blocks > 1, &step->next_weights);
    FR_TRY(fr_cpu_thread_scratch(lowering, FR_ALIGNMENT + step->transformed_bytes + product_bytes, &step->scratch));
    FR_TRY(fr_cpu_temporary(lowering, layout.channels, &step->zero_pixel));
    return fr_cpu_plan_requantise(lowering, fused, &step->output);
}
