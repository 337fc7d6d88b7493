#include "cpu/kernels/depthwise.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/functions.h"

#define TILE DEPTHWISE_TILE_PIXELS
#define MAX_TAPS 7

// The rows of the filter that lie on the image, for one row of the output.
typedef struct tap_rows {
    int64_t count;
    const float *input, *weights; // for the first of them
} tap_rows;

// The tiles that lie below each other in a patch.
typedef struct tile_column {
    int64_t rows, pixels;
    tap_rows taps[CPU_DEPTHWISE_MAX_ROWS];
    int64_t x; // of the input under the filter's first tap, which may be outside the image
    float *output;
    bool is_first; // of its rows, so the weights may not be in the cache yet
} tile_column;

// The compile-time parameters of a tile. Each combination is inlined as code of its own.
typedef struct tile_form {
    int taps, stride;
    bool grouped;
    bool whole; // all its pixels are stored, and only half a filter's width at each end of its input can be padding
} tile_form;

VEC_INLINE int input_width(tile_form form) {
    return (TILE - 1) * form.stride + form.taps;
}

VEC_INLINE void start_tile(const cpu_depthwise *conv, int64_t channel, vec sums[TILE]) {
    vec bias = conv->bias ? vec_load(conv->bias + channel) : vec_zero();
    VEC_UNROLL
    for (int i = 0; i < TILE; i++) sums[i] = bias;
}

// Returns the sum of the stored vectors.
VEC_INLINE vec store_vectors(float *output, int64_t stride, const vec values[TILE], int64_t pixels, int64_t lanes) {
    vec total = vec_zero();
    VEC_UNROLL
    for (int i = 0; i < TILE; i++, output += stride) {
        if (i >= pixels) break;
        vec_store_upto(output, values[i], lanes);
        total = i ? total + values[i] : values[i];
    }
    return total;
}

// Inlined, this would keep its constants in registers that the other activations' loops need.
static __attribute__((noinline)) vec store_swish(float *output, int64_t stride, const vec sums[TILE], int64_t pixels,
                                                 int64_t lanes, float alpha) {
    vec values[TILE];
    VEC_UNROLL
    for (int i = 0; i < TILE; i++) values[i] = sums[i];
    vec_activate_each(values, TILE, FR_ACT_SWISH, vec_splat(alpha), vec_zero());
    return store_vectors(output, stride, values, pixels, lanes);
}

VEC_INLINE vec store_tile(const cpu_depthwise *conv, float *output, vec sums[TILE], int64_t pixels, int64_t lanes) {
    if (conv->activation.kind == FR_ACT_SWISH) {
        vec copy[TILE];
        VEC_UNROLL
        for (int i = 0; i < TILE; i++) copy[i] = sums[i];
        return store_swish(output, conv->output.pixel_stride, copy, pixels, lanes, conv->activation.alpha);
    }
    vec alpha = vec_splat(conv->activation.alpha), beta = vec_splat(conv->activation.beta);
    if (conv->activation.kind == FR_ACT_CLAMP)
        vec_activate_each(sums, TILE, FR_ACT_CLAMP, alpha, beta);
    else if (conv->activation.kind == FR_ACT_HARD_SWISH)
        vec_activate_each(sums, TILE, FR_ACT_HARD_SWISH, alpha, beta);
    return store_vectors(output, conv->output.pixel_stride, sums, pixels, lanes);
}

// Accumulates one row of the filter. `at` is the offset in `row` of the input under its first tap, and `inside` has a
// bit for each input pixel that is not padding.
VEC_INLINE void add_taps(const cpu_depthwise *conv, vec sums[TILE], const float *filter, const float *row, int64_t at,
                         uint32_t inside, int distance, tile_form form) {
    vec weights[MAX_TAPS];
    VEC_UNROLL
    for (int tap = 0; tap < form.taps; tap++) weights[tap] = vec_load_once(filter + tap * VEC_LANES);
    VEC_UNROLL
    for (int x = 0; x < input_width(form); x++, at += conv->input.pixel_stride) {
        bool may_be_padding = !form.whole || x < form.taps / 2 || x >= input_width(form) - form.taps / 2;
        if (may_be_padding && !(inside >> x & 1)) continue;
        vec value = vec_load_once(row + at);
        if (form.grouped) value = vec_exchange(value, distance);
        VEC_UNROLL
        for (int tap = 0; tap < form.taps; tap++) {
            int i = (x - tap) / form.stride;
            if (x >= tap && (x - tap) % form.stride == 0 && i < TILE) sums[i] = vec_fma(value, weights[tap], sums[i]);
        }
    }
}

VEC_INLINE void prefetch_constants(const cpu_depthwise *conv, int64_t channel, int64_t taps) {
    uintptr_t ahead = (channel + DEPTHWISE_PREFETCH_CHANNELS) * sizeof(float);
    vec_prefetch((uintptr_t)conv->bias + ahead);
    for (int64_t i = 0; i < taps * (int64_t)sizeof(vec); i += LINE_BYTES)
        vec_prefetch((uintptr_t)conv->weights + ahead * taps + i);
}

// Adds a column's total to the sums, but for the first `repeated` lanes, which an earlier vector has added.
VEC_INLINE void add_to_sums(float *sums, vec total, int64_t repeated, int64_t lanes) {
    total = vec_select(vec_first_lanes(repeated), vec_zero(), total);
    vec_store_upto(sums, vec_load_upto(sums, lanes) + total, lanes);
}

// Needs at least a vector of channels, since the last vector overlaps the one before it instead of being masked.
VEC_INLINE void fixed_tiles(const cpu_depthwise *conv, const tile_column *column, uint32_t inside, tile_form form) {
    const int64_t channels = conv->input.channels,
                  input_step = conv->dilation[0] * conv->input.width * conv->input.pixel_stride;
    const int64_t output_row = conv->output.width * conv->output.pixel_stride;
    const int64_t at = column->x * conv->input.pixel_stride;
    const int64_t rows = column->rows, pixels = form.whole ? TILE : column->pixels;
    const int group = form.grouped ? conv->group : 1;
    const int64_t all_taps = conv->kernel[0] * group * form.taps;
    for (int64_t next = 0; next < channels; next += VEC_LANES) {
        int64_t channel = fr_min(next, channels - VEC_LANES);
        if (column->is_first) prefetch_constants(conv, next, all_taps);
        vec total = vec_zero();
        for (int64_t y = 0; y < rows; y++) {
            vec sums[TILE];
            start_tile(conv, channel, sums);
            const tap_rows *taps = &column->taps[y];
            const float *input = taps->input + channel, *filter = taps->weights + next * all_taps;
            for (int64_t left = taps->count; left > 0; left--, input += input_step)
                for (int distance = 0; distance < group; distance++, filter += form.taps * VEC_LANES)
                    add_taps(conv, sums, filter, input, at, inside, distance, form);
            total += store_tile(conv, column->output + y * output_row + channel, sums, pixels, VEC_LANES);
        }
        if (conv->sums) add_to_sums(conv->sums + channel, total, next - channel, VEC_LANES);
    }
}

// Works on a copy of the arguments, which the stores cannot alias.
VEC_INLINE void fixed_filter(const cpu_depthwise conv, const tile_column *column, tile_form form) {
    const int from = (int)fr_clamp(-column->x, 0, input_width(form)),
              to = (int)fr_clamp(conv.input.width - column->x, 0, input_width(form));
    const uint32_t inside = ((1u << to) - 1) & ~((1u << from) - 1);
    if (column->pixels >= TILE && from <= form.taps / 2 && to >= input_width(form) - form.taps / 2)
        fixed_tiles(&conv, column, inside, (tile_form){form.taps, form.stride, form.grouped, .whole = true});
    else
        fixed_tiles(&conv, column, inside, form);
}

typedef void column_fn(const cpu_depthwise *conv, const tile_column *column);

// One function for each form, which keeps each small enough for good register allocation.
#define DEFINE_FORM(name, ...)                                               \
    static void name(const cpu_depthwise *conv, const tile_column *column) { \
        fixed_filter(*conv, column, (tile_form){__VA_ARGS__});               \
    }
DEFINE_FORM(filter_3, 3, 1)
DEFINE_FORM(filter_3_by_2, 3, 2)
DEFINE_FORM(filter_5, 5, 1)
DEFINE_FORM(filter_5_by_2, 5, 2)
DEFINE_FORM(filter_7, 7, 1)
DEFINE_FORM(grouped_filter, 3, 1, .grouped = true)
DEFINE_FORM(grouped_filter_by_2, 3, 2, .grouped = true)

static void any_filter(const cpu_depthwise *shared, const tile_column *column) {
    const cpu_depthwise copy = *shared, *conv = &copy;
    const int64_t taps = conv->kernel[1], stride = conv->stride[1], width = conv->input.width;
    const int64_t left = fr_min(conv->input.channels, VEC_LANES);
    for (int64_t next = 0; next < conv->input.channels; next += VEC_LANES) {
        int64_t channel = fr_min(next, conv->input.channels - left);
        vec total = vec_zero();
        for (int64_t y = 0; y < column->rows; y++) {
            vec sums[TILE];
            start_tile(conv, channel, sums);
            for (int64_t row = 0; row < column->taps[y].count; row++) {
                const float *input =
                    column->taps[y].input + row * conv->dilation[0] * width * conv->input.pixel_stride + channel;
                for (int64_t tap = 0; tap < taps; tap++) {
                    vec weight = vec_load(column->taps[y].weights + next * conv->kernel[0] * taps +
                                          (row * taps + tap) * VEC_LANES);
                    int64_t x = column->x + tap * conv->dilation[1];
                    VEC_UNROLL
                    for (int i = 0; i < TILE; i++, x += stride)
                        if ((uint64_t)x < (uint64_t)width)
                            sums[i] =
                                vec_fma(vec_load_upto(input + x * conv->input.pixel_stride, left), weight, sums[i]);
                }
            }
            float *output = column->output + y * conv->output.width * conv->output.pixel_stride + channel;
            total += store_tile(conv, output, sums, column->pixels, left);
        }
        if (conv->sums) add_to_sums(conv->sums + channel, total, next - channel, left);
    }
}

static column_fn *choose_form(const cpu_depthwise *conv) {
    static column_fn *const forms[MAX_TAPS + 1][2] = {
        [3] = {filter_3, filter_3_by_2}, [5] = {filter_5, filter_5_by_2}, [7] = {filter_7}};
    int64_t taps = conv->kernel[1], stride = conv->stride[1];
    if (conv->group > 1) return stride == 1 ? grouped_filter : grouped_filter_by_2;
    bool is_listed = conv->input.channels >= VEC_LANES && conv->dilation[1] == 1 && taps <= MAX_TAPS && stride <= 2;
    return is_listed && forms[taps][stride - 1] ? forms[taps][stride - 1] : any_filter;
}

// How many rows of the filter lie above input row `limit`, when its first is at row `top`.
VEC_INLINE int64_t tap_rows_above(const cpu_depthwise *conv, int64_t top, int64_t limit) {
    int64_t room = fr_max(0, limit - top);
    return fr_min(conv->kernel[0], conv->dilation[0] == 1 ? room : fr_ceil_div(room, conv->dilation[0]));
}

static void convolve(const cpu_depthwise *conv, cpu_patch patch) {
    column_fn *form = choose_form(conv);
    tile_column column;
    column.rows = patch.rows;
    for (int64_t y = 0; y < patch.rows; y++) {
        int64_t top = (patch.y + y) * conv->stride[0] - conv->pad[0], first = tap_rows_above(conv, top, 0);
        int64_t count = tap_rows_above(conv, top, conv->input.height) - first;
        column.taps[y] = (tap_rows){count, cpu_pixel(&conv->input, count ? top + first * conv->dilation[0] : 0, 0),
                                    conv->weights + first * conv->group * conv->kernel[1] * VEC_LANES};
    }
    for (int64_t x = patch.x; x < patch.x + patch.pixels; x += TILE) {
        column.x = x * conv->stride[1] - conv->pad[1];
        column.output = cpu_pixel(&conv->output, patch.y, x);
        column.pixels = patch.x + patch.pixels - x;
        column.is_first = x == 0;
        form(conv, &column);
    }
}

const cpu_depthwise_kernels CPU_KERNELS(depthwise) = {VEC_EXCHANGE_LANES, convolve};
