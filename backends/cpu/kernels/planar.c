#include "cpu/kernels/planar.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/functions.h"

VEC_INLINE int pixels_for(int vectors) {
    int pixels = TILE_ROWS * PANEL_VECTORS / vectors;
    return pixels < CPU_PLANAR_MIN_PIXELS ? pixels : CPU_PLANAR_MIN_PIXELS;
}

typedef vec tile_sums[CPU_PLANAR_MIN_PIXELS][PANEL_VECTORS];

VEC_INLINE void store_tile(const cpu_planar_row *p, float *output, tile_sums sums, int pixels, int vectors,
                           fr_activation_kind kind) {
    vec alpha = vec_splat(p->activation.alpha), beta = vec_splat(p->activation.beta);
    VEC_UNROLL
    for (int i = 0; i < pixels; i++, output += p->pixel_stride) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++)
            vec_store_upto(output + v * VEC_LANES, vec_activate(sums[i][v], kind, alpha, beta),
                           v + 1 < vectors ? VEC_LANES : p->channels - v * VEC_LANES);
    }
}

VEC_INLINE void convolve_tile(const cpu_planar_row *p, int64_t x, int pixels, int vectors, int stride) {
    tile_sums sums;
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        vec bias = p->bias ? vec_load(p->bias + v * VEC_LANES) : vec_zero();
        VEC_UNROLL
        for (int i = 0; i < pixels; i++) sums[i][v] = bias;
    }
    const float *panel = p->panel, *input = p->input + x * stride;
    float *output = p->output + x * p->pixel_stride;
    VEC_UNROLL
    for (int i = 0; i < pixels; i++) {
        VEC_UNROLL
        for (int n = 0; n < vectors * VEC_LANES; n += LINE_FLOATS) __builtin_prefetch(output + i * p->pixel_stride + n);
    }
    for (int64_t k = 0; k < p->K; k++, panel += vectors * VEC_LANES) {
        const float *a = input + p->offsets[k];
        vec weights[PANEL_VECTORS];
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) weights[v] = vec_load_once(panel + v * VEC_LANES);
        VEC_UNROLL
        for (int i = 0; i < pixels; i++) {
            vec value = vec_splat(a[i * stride]);
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[i][v] = vec_fma(value, weights[v], sums[i][v]);
        }
    }
    if (p->activation.kind == FR_ACT_CLAMP)
        store_tile(p, output, sums, pixels, vectors, FR_ACT_CLAMP);
    else if (p->activation.kind == FR_ACT_HARD_SWISH)
        store_tile(p, output, sums, pixels, vectors, FR_ACT_HARD_SWISH);
    else
        store_tile(p, output, sums, pixels, vectors, FR_ACT_IDENTITY);
}

// The last tile overlaps the one before it. Works on a copy of the arguments, which the stores cannot alias.
VEC_INLINE void convolve_tiles(const cpu_planar_row p, int vectors, int stride) {
    if (vectors > PANEL_VECTORS) return;
    const int pixels = pixels_for(vectors);
    const int64_t tile_bytes = fr_ceil_div(p.prefetch_bytes, fr_ceil_div(p.pixels, pixels));
    for (int64_t x = 0, done = 0, due = tile_bytes; x < p.pixels; x += pixels, due += tile_bytes) {
        for (; done < due; done += LINE_BYTES) vec_prefetch(p.prefetch + done);
        convolve_tile(&p, fr_min(x, p.pixels - pixels), pixels, vectors, stride);
    }
}

// One function for each width and stride, which keeps each small enough for good register allocation.
#define DEFINE_WIDTH(vectors)                                       \
    static void width_##vectors(const cpu_planar_row *row) {        \
        convolve_tiles(*row, vectors, 1);                           \
    }                                                               \
    static void width_##vectors##_by_2(const cpu_planar_row *row) { \
        convolve_tiles(*row, vectors, 2);                           \
    }
DEFINE_WIDTH(1)
DEFINE_WIDTH(2)
DEFINE_WIDTH(3)
DEFINE_WIDTH(4)

static void convolve(const cpu_planar_row *row) {
    static void (*const forms[CPU_PLANAR_MAX_STRIDE][CPU_MAX_PANEL_VECTORS])(const cpu_planar_row *) = {
        {width_1, width_2, width_3, width_4},
        {width_1_by_2, width_2_by_2, width_3_by_2, width_4_by_2},
    };
    forms[row->stride - 1][fr_ceil_div(row->channels, VEC_LANES) - 1](row);
}

const cpu_planar_kernels CPU_KERNELS(planar) = {convolve};
