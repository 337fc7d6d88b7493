#include "cpu/kernels/depthwise.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/functions.h"

#define TILE DEPTHWISE_TILE_PIXELS
#define MAX_TAPS 7

// The part of the filter and the input that one tile reads.
typedef struct tile_span {
    int64_t first_row, end_row; // of the filter, where it lies on the image
    int64_t y, x;               // of the input under the filter's corner, which may be outside the image
    float *output;
    int64_t pixels;
} tile_span;

VEC_INLINE void start_tile(const cpu_depthwise *conv, int64_t channel, vec sums[TILE]) {
    VEC_UNROLL
    for (int i = 0; i < TILE; i++) sums[i] = conv->bias ? vec_load(conv->bias + channel) : vec_zero();
}

VEC_INLINE void store_tile(const cpu_depthwise *conv, const tile_span *span, int64_t channel, vec sums[TILE],
                           int64_t left) {
    vec alpha = vec_splat(conv->activation.alpha), beta = vec_splat(conv->activation.beta);
    if (conv->activation.kind == FR_ACT_CLAMP) {
        VEC_UNROLL
        for (int i = 0; i < TILE; i++) sums[i] = vec_activate(sums[i], FR_ACT_CLAMP, alpha, beta);
    } else if (conv->activation.kind == FR_ACT_HARD_SWISH) {
        VEC_UNROLL
        for (int i = 0; i < TILE; i++) sums[i] = vec_activate(sums[i], FR_ACT_HARD_SWISH, alpha, beta);
    }
    float *output = span->output + channel;
    const int64_t stride = conv->output.pixel_stride, pixels = span->pixels;
    VEC_UNROLL
    for (int i = 0; i < TILE; i++)
        if (i < pixels) vec_store_upto(output + i * stride, sums[i], left);
}

// The compile-time parameters of a tile. Each combination is inlined as code of its own.
typedef struct tile_form {
    int taps, stride;
    bool grouped, at_edge;
} tile_form;

VEC_INLINE int input_width(tile_form form) {
    return (TILE - 1) * form.stride + form.taps;
}

// Accumulates one row of the filter. `at` is the offset of the input under its first tap, and `inside` has a bit for
// each input pixel that is not padding.
VEC_INLINE void add_taps(const cpu_depthwise *conv, vec sums[TILE], const float *filter, int64_t at, uint32_t inside,
                         int distance, tile_form form) {
    vec weights[MAX_TAPS];
    VEC_UNROLL
    for (int tap = 0; tap < form.taps; tap++) weights[tap] = vec_load(filter + tap * conv->weight_stride);
    VEC_UNROLL
    for (int x = 0; x < input_width(form); x++, at += conv->input.pixel_stride) {
        if (form.at_edge && !(inside >> x & 1)) continue;
        vec value = vec_load(conv->input.data + at);
        if (form.grouped) value = vec_exchange(value, distance);
        VEC_UNROLL
        for (int tap = 0; tap < form.taps; tap++) {
            int i = (x - tap) / form.stride;
            if (x >= tap && (x - tap) % form.stride == 0 && i < TILE) sums[i] = vec_fma(value, weights[tap], sums[i]);
        }
    }
}

// Needs at least a vector of channels, since the last vector overlaps the one before it instead of being masked.
VEC_INLINE void fixed_tiles(const cpu_depthwise *conv, const tile_span *span, tile_form form) {
    const int64_t channels = conv->input.channels, step = conv->input.pixel_stride;
    const int64_t row_step = conv->dilation[0] * conv->input.width * step;
    const int64_t corner = (span->y * conv->input.width + span->x) * step;
    const int inside_from = (int)fr_clamp(-span->x, 0, input_width(form)),
              inside_to = (int)fr_clamp(conv->input.width - span->x, 0, input_width(form));
    const uint32_t inside = ((1u << inside_to) - 1) & ~((1u << inside_from) - 1);
    const int group = form.grouped ? conv->group : 1;
    for (int64_t next = 0; next < channels; next += VEC_LANES) {
        int64_t channel = fr_min(next, channels - VEC_LANES);
        vec sums[TILE];
        start_tile(conv, channel, sums);
        for (int64_t row = span->first_row; row < span->end_row; row++)
            for (int distance = 0; distance < group; distance++) {
                const float *filter = conv->weights + (row * group + distance) * form.taps * conv->weight_stride;
                add_taps(conv, sums, filter + channel, corner + row * row_step + channel, inside, distance, form);
            }
        store_tile(conv, span, channel, sums, VEC_LANES);
    }
}

VEC_INLINE void fixed_filter(const cpu_depthwise *conv, const tile_span *span, tile_form form) {
    if (span->x >= 0 && span->x + input_width(form) <= conv->input.width)
        fixed_tiles(conv, span, form);
    else
        fixed_tiles(conv, span, (tile_form){form.taps, form.stride, form.grouped, .at_edge = true});
}

static __attribute__((noinline)) void grouped_filter(const cpu_depthwise conv, const tile_span *span) {
    if (conv.stride[1] == 1)
        fixed_filter(&conv, span, (tile_form){.taps = 3, .stride = 1, .grouped = true});
    else
        fixed_filter(&conv, span, (tile_form){.taps = 3, .stride = 2, .grouped = true});
}

static void any_filter(const cpu_depthwise *conv, const tile_span *span) {
    const int64_t taps = conv->kernel[1], stride = conv->stride[1], width = conv->input.width;
    for (int64_t channel = 0; channel < conv->input.channels; channel += VEC_LANES) {
        int64_t left = conv->input.channels - channel;
        vec sums[TILE];
        start_tile(conv, channel, sums);
        for (int64_t row = span->first_row; row < span->end_row; row++) {
            const float *input = cpu_pixel(&conv->input, span->y + row * conv->dilation[0], 0) + channel;
            for (int64_t tap = 0; tap < taps; tap++) {
                vec weight = vec_load(conv->weights + (row * taps + tap) * conv->weight_stride + channel);
                int64_t x = span->x + tap * conv->dilation[1];
                VEC_UNROLL
                for (int i = 0; i < TILE; i++, x += stride)
                    if ((uint64_t)x < (uint64_t)width)
                        sums[i] = vec_fma(vec_load_upto(input + x * conv->input.pixel_stride, left), weight, sums[i]);
            }
        }
        store_tile(conv, span, channel, sums, left);
    }
}

static void depthwise_row(const cpu_depthwise *shared, int64_t y, int64_t begin, int64_t end) {
    const cpu_depthwise conv = *shared; // a copy that the stores cannot alias
    tile_span span = {.y = y * conv.stride[0] - conv.pad[0]};
    span.first_row = fr_ceil_div(fr_max(0, -span.y), conv.dilation[0]);
    span.end_row = fr_min(conv.kernel[0], fr_ceil_div(fr_max(0, conv.input.height - span.y), conv.dilation[0]));
    int64_t taps = conv.input.channels >= VEC_LANES && conv.dilation[1] == 1 ? conv.kernel[1] : 0,
            stride = conv.stride[1];
    for (int64_t x = begin; x < end; x += TILE) {
        span.x = x * stride - conv.pad[1];
        span.output = cpu_pixel(&conv.output, y, x);
        span.pixels = end - x;
        if (conv.group > 1)
            grouped_filter(conv, &span);
        else if (taps == 3 && stride == 1)
            fixed_filter(&conv, &span, (tile_form){.taps = 3, .stride = 1});
        else if (taps == 3 && stride == 2)
            fixed_filter(&conv, &span, (tile_form){.taps = 3, .stride = 2});
        else if (taps == 5 && stride == 1)
            fixed_filter(&conv, &span, (tile_form){.taps = 5, .stride = 1});
        else if (taps == 5 && stride == 2)
            fixed_filter(&conv, &span, (tile_form){.taps = 5, .stride = 2});
        else if (taps == 7 && stride == 1)
            fixed_filter(&conv, &span, (tile_form){.taps = 7, .stride = 1});
        else
            any_filter(&conv, &span);
    }
}

const cpu_depthwise_kernels CPU_KERNELS(depthwise) = {VEC_EXCHANGE_LANES, depthwise_row};
