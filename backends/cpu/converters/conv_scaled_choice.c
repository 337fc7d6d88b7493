// The costs of the block-scaled convolutions, and the choice among them.
#include <math.h>

#include "cpu/converters/conv_scaled.h"
#include "cpu/scaled_sparse.h"

// With fewer channels than this in a group, a pixel is not worth a scale of its own. The limits decide how a layer
// is rounded, so they are the same on every processor.
#define MIN_PIXEL_CHANNELS 16
#define MIN_WINOGRAD_CHANNELS 64
#define MIN_INT8_CHANNELS 40

cpu_scaled_matrix fr_cpu_layer_layout(const cpu_lowering *lowering, const fr_node *layer, int64_t runs,
                                      int64_t run_length, int64_t N) {
    if (cpu_precision_of(lowering, layer) <= FR_PRECISION_F32 || !layer->inputs[1]->weight)
        return (cpu_scaled_matrix){0};
    return fr_cpu_int16_layout(lowering->target, runs, run_length, N);
}

// Of one multiplication of words, as a share of a float32 one.
static double word_cost(const cpu_scaled_matrix *layout) {
    const cpu_blocking *blocking = layout->words.target->blocking;
    const cpu_microkernel *kernel = layout->words.kernel;
    if (kernel->types == CPU_S16_S16_WINOGRAD && cpu_scaled_has_vnni(layout))
        return blocking->scaled_conv.winograd_word_cost;
    if (kernel->needs & (CPU_HAS_AVX512_VNNI | CPU_HAS_AVX_VNNI | CPU_HAS_NEON_DOT)) return 1;
    if (kernel->types == CPU_S8_S8 && kernel->needs)
        return blocking->scaled_conv.set_word_cost * (kernel->needs & CPU_HAS_NEON ? 2 : 1);
    if (kernel->needs & (CPU_HAS_AVX512 | CPU_HAS_AVX2)) return blocking->scaled_conv.pair_word_cost;
    return (double)layout->format->depth * (kernel->needs & CPU_HAS_NEON ? 1 : 2);
}

double fr_cpu_scaled_gemm_cost(const cpu_scaled_matrix *layout, int64_t rows) {
    const cpu_blocking *blocking = layout->words.target->blocking;
    double words = (double)fr_round_up(layout->run_length, layout->format->padding) / layout->format->depth;
    double row = words * word_cost(layout) + (double)(cpu_scaled_run_blocks(layout) * blocking->scaled_conv.block_cost);
    if (layout->skips_zeros) row *= blocking->sparse_int16.cost;
    return fmax((double)rows * row, words * (double)blocking->conv.weight_cost) * (double)layout->runs *
           (double)fr_round_up(layout->words.N, CPU_MAX_LANES);
}

double fr_cpu_scaling_cost(const cpu_scaled_matrix *layout, int64_t runs) {
    const cpu_blocking *blocking = layout->words.target->blocking;
    const int64_t element_cost = layout->words.kernel->types == CPU_S8_S8 ? blocking->scaled_conv.rotation_cost
                                                                          : blocking->scaled_conv.element_cost;
    return (double)runs * ((double)(fr_round_up(layout->run_length, layout->format->padding) * element_cost) +
                           (double)(cpu_scaled_run_blocks(layout) * blocking->scaled_conv.header_cost));
}

// Of convolving one group directly.
static double group_cost(const cpu_conv *conv, const cpu_scaled_matrix *layout) {
    int64_t pixels = cpu_conv_pixels(conv), inputs = cpu_conv_input_pixels(conv);
    return fr_cpu_scaled_gemm_cost(layout, pixels) + fr_cpu_scaling_cost(layout, conv->taps > 1 ? inputs : pixels);
}

static bool allows_int8(const cpu_lowering *lowering, const cpu_conv *conv) {
    return cpu_precision_of(lowering, conv->node) == FR_PRECISION_INT8 &&
           conv->in_channels / conv->groups >= MIN_INT8_CHANNELS;
}

static cpu_scaled_matrix direct_layout(const cpu_lowering *lowering, const cpu_conv *conv) {
    const int64_t channels = conv->in_channels / conv->groups, N = conv->out_channels / conv->groups;
    cpu_scaled_matrix wide = fr_cpu_layer_layout(lowering, conv->node, conv->taps, channels, N);
    wide.skips_zeros =
        conv->groups == 1 && fr_cpu_scaled_expects_zeros(conv->node->inputs[0], cpu_conv_pixels(conv), &wide);
    if (!wide.format || !allows_int8(lowering, conv)) return wide;
    const cpu_scaled_matrix bytes = fr_cpu_int8_layout(lowering->target, conv->taps, channels, N);
    return conv->node->choice.is_forced || group_cost(conv, &bytes) < group_cost(conv, &wide) ? bytes : wide;
}

fr_status fr_cpu_pack_scaled_filters(cpu_lowering *lowering, const cpu_conv *conv, int64_t group,
                                     cpu_scaled_matrix *filters) {
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, group);
    *filters = direct_layout(lowering, conv);
    return fr_cpu_pack_scaled_weight(lowering, &source, filters);
}

fr_status fr_cpu_open_scaled_forms(cpu_lowering *lowering, const cpu_scaled_matrix *layout, const void *forms,
                                   int64_t count, const cpu_scaled_matrix **matrices) {
    *matrices = NULL;
    cpu_scaled_matrix *opened = fr_arena_alloc(lowering->arena, (size_t)count, sizeof *opened);
    FR_NEED(opened);
    for (int64_t i = 0; i < count; i++) {
        opened[i] = *layout;
        if (!fr_cpu_open_scaled_form(&opened[i], (const char *)forms + cpu_scaled_forms_bytes(layout, i))) return NULL;
    }
    *matrices = opened;
    return NULL;
}

void fr_cpu_describe_scaled_step(cpu_step_info *info, const cpu_conv *conv, const cpu_scaled_matrix *filters,
                                 int64_t count) {
    info->precision = cpu_scaled_precision(filters);
    info->bytes += (double)(count * fr_cpu_matrix_bytes(&filters->words)) -
                   4.0 * (double)fr_shape_count(&conv->node->inputs[1]->shape);
}

// ---- The methods' costs, which are infinite where they do not apply ----

static double direct_cost(const cpu_lowering *lowering, const cpu_conv *conv) {
    const cpu_scaled_matrix layout = direct_layout(lowering, conv);
    if (!layout.format || layout.run_length < MIN_PIXEL_CHANNELS) return INFINITY;
    return (double)conv->groups * group_cost(conv, &layout);
}

static double windows_cost(const cpu_lowering *lowering, const cpu_conv *conv) {
    const int64_t K = conv->in_channels * conv->taps, last = conv->window.rank - 1;
    const cpu_scaled_matrix layout = fr_cpu_layer_layout(lowering, conv->node, 1, K, conv->out_channels);
    if (!layout.format || conv->groups > 1 || conv->in_channels >= MIN_PIXEL_CHANNELS || K < MIN_PIXEL_CHANNELS)
        return INFINITY;
    int64_t pixels = cpu_conv_pixels(conv), runs = conv->window.dilation[last] > 1 ? K : K / conv->window.kernel[last];
    return fr_cpu_scaled_gemm_cost(&layout, pixels) + fr_cpu_scaling_cost(&layout, pixels) +
           (double)pixels * (double)(runs * lowering->target->blocking->scaled_conv.gather_cost);
}

static bool allows_winograd(const cpu_lowering *lowering, const cpu_conv *conv) {
    if (conv->node->choice.is_forced ? allows_int8(lowering, conv) : lowering->quick) return false;
    return lowering->target->may_use_winograd && conv->in_channels >= MIN_WINOGRAD_CHANNELS;
}

static double pairs_cost(const cpu_lowering *lowering, const cpu_conv *conv) {
    const int axis = fr_cpu_pair_axis(conv);
    if (axis < 0 || !allows_winograd(lowering, conv)) return INFINITY;
    const cpu_conv tiled = fr_cpu_conv_of_pairs(conv, axis);
    const cpu_scaled_matrix layout =
        fr_cpu_layer_layout(lowering, conv->node, tiled.taps, conv->in_channels, conv->out_channels);
    if (!layout.format) return INFINITY;
    const int64_t inputs = cpu_conv_input_pixels(&tiled), outputs = cpu_conv_pixels(&tiled);
    double transforms = (double)(inputs * conv->in_channels + outputs * conv->out_channels) *
                        (double)lowering->target->blocking->scaled_conv.transform_cost;
    return CPU_PAIR_POSITIONS *
           (fr_cpu_scaled_gemm_cost(&layout, outputs) + fr_cpu_scaling_cost(&layout, inputs) + transforms);
}

static double winograd_cost(const cpu_lowering *lowering, const cpu_conv *conv) {
    const cpu_scaled_matrix layout =
        fr_cpu_layer_layout(lowering, conv->node, 1, conv->in_channels, conv->out_channels);
    if (!layout.format || !allows_winograd(lowering, conv) || !fr_cpu_suits_square_tiles(conv)) return INFINITY;
    const int64_t tiles = fr_cpu_square_tiles(conv, 2);
    double transforms = (double)tiles * (double)((conv->in_channels + conv->out_channels) *
                                                 lowering->target->blocking->scaled_conv.transform_cost);
    return CPU_SQUARE_POSITIONS *
           (fr_cpu_scaled_gemm_cost(&layout, tiles) + fr_cpu_scaling_cost(&layout, tiles) + transforms);
}

// ---- The choice ----

static bool is_taken(const cpu_conv *conv, double cost, double to_beat) {
    return cost < (conv->node->choice.is_forced ? INFINITY : to_beat);
}

bool fr_cpu_prefers_scaled_gemm(const fr_node *layer, const cpu_scaled_matrix *layout, int64_t rows) {
    if (!layout->format || layout->run_length < MIN_PIXEL_CHANNELS) return false;
    double floats = (double)(layout->run_length * fr_round_up(layout->words.N, CPU_MAX_LANES)) *
                    (double)fr_max(rows, layout->words.target->blocking->conv.weight_cost);
    return layer->choice.is_forced ||
           fr_cpu_scaled_gemm_cost(layout, rows) + fr_cpu_scaling_cost(layout, rows) < floats;
}

bool fr_cpu_prefers_scaled_pointwise(const cpu_lowering *lowering, const cpu_conv *conv) {
    return is_taken(conv, direct_cost(lowering, conv), fr_cpu_direct_cost(lowering, conv, true));
}

fr_status fr_cpu_choose_scaled_pointwise(cpu_lowering *lowering, const cpu_conv *conv,
                                         const cpu_scaled_matrix **filters) {
    *filters = NULL;
    if (!fr_cpu_prefers_scaled_pointwise(lowering, conv)) return NULL;
    cpu_scaled_matrix *packed = fr_arena_alloc(lowering->arena, 1, sizeof *packed);
    FR_NEED(packed);
    FR_TRY(fr_cpu_pack_scaled_filters(lowering, conv, 0, packed));
    if (packed->words.panels) *filters = packed;
    return NULL;
}

// A forced layer takes the roughest method that applies: int8, square tiles, pairs, and then direct int16.
fr_status fr_cpu_try_scaled_conv(cpu_lowering *lowering, const cpu_conv *conv, double to_beat, bool *lowered) {
    *lowered = false;
    const double direct = direct_cost(lowering, conv), pairs = pairs_cost(lowering, conv);
    if (is_taken(conv, winograd_cost(lowering, conv), fmin(fmin(direct, pairs), to_beat)))
        FR_TRY(fr_cpu_lower_scaled_winograd(lowering, conv, lowered));
    else if (is_taken(conv, pairs, fmin(direct, to_beat)))
        FR_TRY(fr_cpu_lower_scaled_pairs(lowering, conv, lowered));
    if (!*lowered && is_taken(conv, direct, to_beat)) return fr_cpu_lower_scaled_direct(lowering, conv, lowered);
    if (!*lowered && is_taken(conv, windows_cost(lowering, conv), to_beat))
        return fr_cpu_lower_scaled_windows(lowering, conv, lowered);
    return NULL;
}
