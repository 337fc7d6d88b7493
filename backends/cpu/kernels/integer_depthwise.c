#include "cpu/kernels/integer_depthwise.h"

#include "cpu/kernels/integer_parts.h"
#include "cpu/vector/narrow.h"

// The results of a few tiles are stored together.
#define STRIP_PIXELS 30

// The words under a patch. Pixels from `first` to `end` - 1 are inside the image, and the others are padding.
typedef struct window {
    uvec *words; // [plane][pixel][vector]
    int64_t pixels, first, end;
    int64_t x; // of pixel 0 in the image
} window;

// Makes room in every plane for a new row, which is the zero point if `row` is NULL.
VEC_INLINE void shift_in(const cpu_byte_depthwise *p, window w, const uint8_t *row, int64_t channels, int vectors,
                         bool as_bytes) {
    const int bits = as_bytes ? 8 : 16;
    const int64_t plane = w.pixels * vectors, count = (w.end - w.first) * vectors, stride = p->pixel_stride;
    uvec *words = w.words + w.first * vectors;
    for (uvec *older = words + (p->planes - 1) * plane; older > words; older -= plane)
        for (int64_t i = 0; i < count; i++) older[i] = older[i] << bits | older[i - plane] >> (32 - bits);
    const uint32_t flip = as_bytes ? DOT_BYTES_OFFSET : p->flip, zero = p->zero ^ (as_bytes ? DOT_BYTES_OFFSET : 0);
    if (!row) {
        for (int64_t i = 0; i < count; i++) words[i] = words[i] << bits | zero;
        return;
    }
    for (int64_t i = 0; i < w.end - w.first; i++, words += vectors) {
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
            const int64_t left = v + 1 < vectors ? VEC_LANES : channels - v * VEC_LANES;
            words[v] = words[v] << bits | ((uvec)ivec_load_bytes(row + i * stride + v * VEC_LANES, false, left) ^ flip);
        }
    }
}

// The spare pixels of a tile repeat the last one.
VEC_INLINE void multiply_tile(const cpu_byte_depthwise *p, window w, const uint32_t *weights, const uvec *initial,
                              int64_t first, int used, row_sums *results, int pixels, int vectors, bool as_bytes) {
    row_sums sums[INTEGER_TILE_ROWS];
    const uvec *words[INTEGER_TILE_ROWS];
    VEC_FOR (r, INTEGER_TILE_ROWS, pixels) {
        words[r] = w.words + (first + fr_min(r, used - 1)) * p->stride[1] * vectors;
        __asm__("" : "+r"(words[r])); // or the compiler keeps an address for each vector, on the stack
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) sums[r][v] = initial[v];
    }
    const int64_t columns = p->kernel[1], step = p->dilation[1] * vectors;
    for (int64_t tap = 0, column = 0, at = 0; tap < p->planes * columns; tap++, weights += PANEL_WIDTH) {
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
            const uvec weight = uvec_load(weights + v * VEC_LANES);
            VEC_FOR (r, INTEGER_TILE_ROWS, pixels) {
                sums[r][v] = as_bytes ? add_dot_bytes(sums[r][v], words[r][at + v], weight)
                                      : add_dot_halves(sums[r][v], words[r][at + v], weight);
            }
        }
        at += step;
        if (++column < columns) continue;
        at += w.pixels * vectors - columns * step;
        column = 0;
    }
    VEC_FOR (r, INTEGER_TILE_ROWS, pixels) {
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) results[r][v] = sums[r][v];
    }
}

VEC_INLINE void convolve_row(const cpu_byte_depthwise *p, cpu_byte_patch patch, window w, const uvec *initial,
                             int64_t y, int vectors, bool as_bytes) {
    const uint32_t *weights = p->weights + patch.channel * p->planes * p->kernel[1];
    row_sums strip[STRIP_PIXELS + INTEGER_TILE_ROWS];
    for (int64_t first = 0; first < patch.pixels; first += STRIP_PIXELS) {
        const int64_t pixels = fr_min(STRIP_PIXELS, patch.pixels - first);
        for (int64_t i = 0, used; i < pixels; i += used) {
            const int low = INTEGER_TILE_ROWS - 2;
            used = next_tile_rows(pixels - i, INTEGER_TILE_ROWS);
            if (used == INTEGER_TILE_ROWS)
                multiply_tile(p, w, weights, initial, first + i, low + 2, strip + i, low + 2, vectors, as_bytes);
            else if (used > low)
                multiply_tile(p, w, weights, initial, first + i, low + 1, strip + i, low + 1, vectors, as_bytes);
            else
                multiply_tile(p, w, weights, initial, first + i, (int)used, strip + i, low, vectors, as_bytes);
        }
        store_sums(p->output, strip, p->first_result + y * p->output_width + patch.x + first, pixels, patch.channel,
                   patch.channels);
    }
}

VEC_INLINE void convolve_patch(const cpu_byte_depthwise *shared, cpu_byte_patch patch, int vectors, bool as_bytes) {
    if (vectors > INTEGER_PANEL_VECTORS) return;
    const cpu_byte_depthwise p = *shared;
    window w = {p.words, (patch.pixels - 1) * p.stride[1] + (p.kernel[1] - 1) * p.dilation[1] + 1};
    w.x = patch.x * p.stride[1] - p.pad[1];
    w.first = fr_clamp(-w.x, 0, w.pixels);
    w.end = fr_clamp(p.width - w.x, w.first, w.pixels);
    const uint32_t offset = as_bytes ? DOT_BYTES_OFFSET : 0;
    const uint32_t padding = (p.zero ^ offset) * (as_bytes ? 0x01010101u : 0x00010001u);
    for (int64_t i = 0; i < p.planes * w.pixels * vectors; i++) w.words[i] = (uvec){0} + padding;
    row_sums initial;
    VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
        initial[v] = uvec_load(p.weight_sums + patch.channel + v * VEC_LANES) * (offset - p.zero);
        if (p.int_bias) initial[v] += uvec_load(p.int_bias + patch.channel + v * VEC_LANES);
    }
    // The rows that two neighbouring results share are already in the words.
    const int64_t shared_rows = p.dilation[0] == 1 ? fr_max(p.kernel[0] - p.stride[0], 0) : 0;
    for (int64_t y = patch.y; y < patch.y + patch.rows; y++) {
        for (int64_t tap = y > patch.y ? shared_rows : 0; tap < p.kernel[0]; tap++) {
            const int64_t from = y * p.stride[0] - p.pad[0] + tap * p.dilation[0];
            const bool is_inside = from >= 0 && from < p.height && w.first < w.end;
            if (from < 0 && y == patch.y) continue; // the words start as padding
            const int64_t at = (from * p.width + w.x + w.first) * p.pixel_stride + patch.channel;
            if (patch.channels == vectors * VEC_LANES)
                shift_in(&p, w, is_inside ? p.input + at : NULL, vectors * VEC_LANES, vectors, as_bytes);
            else
                shift_in(&p, w, is_inside ? p.input + at : NULL, patch.channels, vectors, as_bytes);
        }
        convolve_row(&p, patch, w, initial, y, vectors, as_bytes);
    }
}

VEC_INLINE void convolve_as(const cpu_byte_depthwise *conv, const cpu_byte_patch *patch, bool as_bytes) {
    switch (fr_ceil_div(patch->channels, VEC_LANES)) {
    case 1: convolve_patch(conv, *patch, 1, as_bytes); break;
    case 2: convolve_patch(conv, *patch, 2, as_bytes); break;
    case 3: convolve_patch(conv, *patch, 3, as_bytes); break;
    default: convolve_patch(conv, *patch, 4, as_bytes); break;
    }
}

static void convolve(const cpu_byte_depthwise *conv, const cpu_byte_patch *patch) {
    if (VEC_HAS_BYTE_DOT && conv->rows_in_word == 4)
        convolve_as(conv, patch, true);
    else
        convolve_as(conv, patch, false);
}

const cpu_integer_depthwise_kernels CPU_KERNELS(integer_depthwise) = {convolve};
