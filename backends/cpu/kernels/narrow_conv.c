#include "cpu/kernels/narrow_conv.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/across.h"
#include "cpu/vector/formats.h"

// A tile is up to MAX_RESULTS results of up to MAX_WIDTH vectors or pixels.
enum { MAX_RESULTS = 3, MAX_WIDTH = 8, MAX_SUMS = TILE_ROWS * PANEL_VECTORS };

VEC_INLINE int width_for(int results) {
    return MAX_SUMS / results < MAX_WIDTH ? MAX_SUMS / results : MAX_WIDTH;
}

// How many of the results that are left go in the next tile. Four are two pairs.
VEC_INLINE int next_results(int64_t left) {
    return left == 4 ? 2 : (int)fr_min(left, MAX_RESULTS);
}

// ---- Along the rows ----

VEC_INLINE void row_tile(const cpu_conv_row *p, int64_t first, int results, int64_t x, int vectors) {
    vec sums[MAX_RESULTS][MAX_WIDTH];
    VEC_FOR (r, MAX_RESULTS, results)
        VEC_FOR (v, MAX_WIDTH, vectors) sums[r][v] = vec_zero();
    for (int64_t k = 0; k < p->K; k++) {
        const float *input = p->input + x + p->offsets[k];
        vec weights[MAX_RESULTS];
        VEC_FOR (r, MAX_RESULTS, results) weights[r] = vec_splat(p->weights[(first + r) * p->K + k]);
        VEC_FOR (v, MAX_WIDTH, vectors) {
            const vec pixels = vec_load_once(input + v * VEC_LANES);
            VEC_FOR (r, MAX_RESULTS, results) sums[r][v] = vec_fma(pixels, weights[r], sums[r][v]);
        }
    }
    VEC_FOR (r, MAX_RESULTS, results) {
        const float bias = p->bias ? p->bias[first + r] : 0;
        float *output = p->output + (first + r) * p->plane_stride + x;
        VEC_FOR (v, MAX_WIDTH, vectors)
            vec_store_upto(output + v * VEC_LANES, sums[r][v] + bias,
                           v + 1 < vectors ? VEC_LANES : p->pixels - x - v * VEC_LANES);
    }
}

VEC_INLINE void row_tiles(const cpu_conv_row *p, int64_t first, int results) {
    for (int64_t x = 0; x < p->pixels;) {
        const int64_t left = fr_ceil_div(p->pixels - x, VEC_LANES);
        int vectors;
        if (left >= width_for(results))
            row_tile(p, first, results, x, vectors = width_for(results));
        else if (results == 1 && left >= 5)
            row_tile(p, first, results, x, vectors = 5);
        else if (left >= 4)
            row_tile(p, first, results, x, vectors = 4);
        else if (left >= 2)
            row_tile(p, first, results, x, vectors = 2);
        else
            row_tile(p, first, results, x, vectors = 1);
        x += vectors * VEC_LANES;
    }
}

static void convolve_rows(const cpu_conv_row *rows) {
    for (int64_t y = 0; y < rows->rows; y++) {
        cpu_conv_row p = *rows;
        p.input += y * p.input_row;
        p.output += y * p.output_row;
        for (int64_t first = 0, results; first < p.results; first += results) {
            results = next_results(p.results - first);
            if (results == 1) row_tiles(&p, first, 1);
            if (results == 2) row_tiles(&p, first, 2);
            if (results == 3) row_tiles(&p, first, 3);
        }
    }
}

VEC_INLINE void copy_rows(const cpu_phase_copy *p, int64_t stride) {
    for (int64_t y = 0; y < p->rows; y++) {
        float *target = p->target + y * p->target_row;
        const float *source = p->source + y * p->source_row;
        for (int64_t i = 0; i < p->before; i += VEC_LANES) vec_store(target + i, vec_zero());
        if (stride == 1) {
            for (int64_t i = 0; i < p->count; i += VEC_LANES)
                vec_store(target + p->before + i, vec_load_upto(source + i, p->count - i));
        } else {
            VEC_LOOP
            for (int64_t i = 0; i < p->count; i++) target[p->before + i] = source[i * stride];
        }
        for (int64_t i = p->before + p->count; i < p->length; i += VEC_LANES) vec_store(target + i, vec_zero());
    }
}

static void copy_phase(const cpu_phase_copy *copy) {
    const cpu_phase_copy p = *copy;
    if (p.stride == 1)
        copy_rows(&p, 1);
    else if (p.stride == 2)
        copy_rows(&p, 2);
    else
        copy_rows(&p, p.stride);
}

// ---- Along the channels ----

// The sums are [pixel][result].
VEC_INLINE void add_products(const cpu_conv_dots *p, const float *input, const float *weights, int results, int pixels,
                             int64_t left, vec *sums) {
    vec filters[MAX_RESULTS];
    VEC_FOR (r, MAX_RESULTS, results) filters[r] = vec_load_upto(weights + r * p->result_weights, left);
    VEC_FOR (i, MAX_WIDTH, pixels) {
        const float *at = input + i * p->pixel_stride;
        const vec channels = left >= VEC_LANES ? vec_load_once(at) : vec_load_part(at, (int)left);
        VEC_FOR (r, MAX_RESULTS, results)
            sums[i * results + r] = vec_fma_in_place(sums[i * results + r], channels, filters[r]);
    }
}

VEC_INLINE void dot_tile(const cpu_conv_dots *p, int64_t first, int results, int64_t x, int pixels) {
    enum { ROOM = (MAX_SUMS + VEC_LANES - 1) / VEC_LANES * VEC_LANES };
    vec sums[ROOM];
    VEC_FOR (i, ROOM, ROOM) sums[i] = vec_zero();
    uintptr_t ahead = (uintptr_t)(p->input + x * p->pixel_stride) + (uintptr_t)p->ahead * sizeof(float);
    // Each round of the inner loop prefetches a line, until the tile's pixels have been covered.
    const uintptr_t last = ahead + (p->ahead ? (uintptr_t)(pixels * p->pixel_stride) * sizeof(float) : 0);
    for (int64_t plane = 0, row = 0; plane < p->planes && p->rows;
         row = row + 1 < p->rows ? row + 1 : 0, plane += !row) {
        for (int64_t run = 0; run < p->runs; run++) {
            const float *input =
                p->input + x * p->pixel_stride + plane * p->plane_stride + row * p->row_stride + run * p->run_stride;
            const float *weights = p->weights + first * p->result_weights + plane * p->plane_weights +
                                   row * p->row_weights + run * p->run_weights;
            int64_t c = 0;
            for (; c + VEC_LANES <= p->length; c += VEC_LANES) {
                vec_prefetch(ahead);
                ahead += ahead < last ? LINE_BYTES : 0;
                add_products(p, input + c, weights + c, results, pixels, VEC_LANES, sums);
            }
            if (c < p->length) add_products(p, input + c, weights + c, results, pixels, p->length - c, sums);
        }
    }
    float totals[ROOM];
    VEC_FOR (v, ROOM / VEC_LANES, (pixels * results + VEC_LANES - 1) / VEC_LANES)
        vec_store(totals + v * VEC_LANES, vec_sum_each(sums + v * VEC_LANES));
    VEC_FOR (r, MAX_RESULTS, results) {
        const float scale = p->scale ? p->scale[first + r] : 1, bias = p->bias ? p->bias[first + r] : 0;
        VEC_FOR (i, MAX_WIDTH, pixels)
            p->output[(x + i) * p->output_stride + first + r] = totals[i * results + r] * scale + bias;
    }
}

// The last tile overlaps the one before it.
VEC_INLINE void dot_tiles(const cpu_conv_dots *p, int64_t first, int results) {
    const int pixels = width_for(results);
    if (p->pixels < pixels)
        for (int64_t x = 0; x < p->pixels; x++) dot_tile(p, first, results, x, 1);
    else
        for (int64_t x = 0; x < p->pixels; x += pixels)
            dot_tile(p, first, results, fr_min(x, p->pixels - pixels), pixels);
}

static void convolve_dots(const cpu_conv_dots *dots) {
    const cpu_conv_dots p = *dots;
    for (int64_t first = 0, results; first < p.results; first += results) {
        results = next_results(p.results - first);
        if (results == 1) dot_tiles(&p, first, 1);
        if (results == 2) dot_tiles(&p, first, 2);
        if (results == 3) dot_tiles(&p, first, 3);
    }
}

const cpu_narrow_conv_kernels CPU_KERNELS(narrow_conv) = {convolve_rows, copy_phase, convolve_dots};
