// The arithmetic of attend_panel in int16: the two products and the softmax, for one band of rows and one chunk of
// keys.
//
// A band's rows are padded to a multiple of ROW_GROUP. What is computed for the extra rows is never read.
#include "cpu/kernels/attention_int16.h"

#define ROW_GROUP CPU_INT16_ROW_GROUP
#define MAX_TILE_ROWS 8

// ---- Products ----

// c [rows, vectors] = a [rows, depth] x b [depth, vectors], times a step for each row and one for each column. The
// depth counts words.
typedef struct tile {
    const uint32_t *a, *b;
    float *c;
    int64_t a_stride, b_stride, c_stride, depth;
    prefetch_list *prefetch;
    const float *row_steps, *column_steps;
    const float *factors; // if not NULL, what `c` held is added, times one of these for each row
} tile;

typedef uvec tile_sums[MAX_TILE_ROWS][ATTENTION_PANEL_VECTORS];

// One step along the depth.
VEC_INLINE void add_products(const uint32_t *const *a, int64_t at, const uint32_t *b, int rows, int vectors, bool vnni,
                             tile_sums sums) {
    uvec y[ATTENTION_PANEL_VECTORS];
    VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) y[v] = uvec_load(b + v * VEC_LANES);
    VEC_FOR (r, MAX_TILE_ROWS, rows) {
        const uvec x = uvec_splat(a[r] + at);
        VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors)
            sums[r][v] = vnni ? add_dot_words_vnni(sums[r][v], x, y[v]) : add_dot_words(sums[r][v], x, y[v]);
    }
}

VEC_INLINE void multiply(const tile *t, int rows, int vectors, bool vnni, tile_sums sums) {
    const uint32_t *a[MAX_TILE_ROWS], *b = t->b;
    VEC_FOR (r, MAX_TILE_ROWS, rows) {
        a[r] = t->a + r * t->a_stride;
        __asm__("" : "+r"(a[r]));
        VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) sums[r][v] = (uvec){0};
    }
    const uintptr_t *lines = t->prefetch->lines + t->prefetch->done;
    const int64_t step = t->b_stride, depth = t->depth;
    const int64_t prefetches = fr_min(depth, t->prefetch->count - t->prefetch->done);
    t->prefetch->done += prefetches;
    int64_t at = 0;
    for (; at < prefetches; at++, b += step) {
        __asm__("" : "+r"(at)); // or the compiler advances an address for each row
        vec_prefetch(lines[at]);
        add_products(a, at, b, rows, vectors, vnni, sums);
    }
    for (; at < depth; at++, b += step) {
        __asm__("" : "+r"(at));
        add_products(a, at, b, rows, vectors, vnni, sums);
    }
}

VEC_INLINE void store_sums(const tile *t, int rows, int vectors, bool accumulates, tile_sums sums) {
    const float *row_steps = t->row_steps, *factors = t->factors;
    const int64_t stride = t->c_stride;
    float *c = t->c;
    vec column_steps[ATTENTION_PANEL_VECTORS];
    VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) column_steps[v] = vec_load(t->column_steps + v * VEC_LANES);
    VEC_FOR (r, MAX_TILE_ROWS, rows) {
        const vec step = vec_splat(row_steps[r]), factor = vec_splat(accumulates ? factors[r] : 0);
        VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) {
            const vec x = vec_from_int((ivec)sums[r][v]) * column_steps[v] * step;
            vec_store(c + v * VEC_LANES, accumulates ? vec_fma(vec_load(c + v * VEC_LANES), factor, x) : x);
        }
        c += stride;
    }
}

// Each size of tile is a function of its own, whose loop then has all the registers.
typedef void tile_fn(const tile *t);
#define DEFINE_TILE(rows, vectors, vnni)                          \
    static void tile_##rows##x##vectors##_##vnni(const tile *t) { \
        tile_sums sums;                                           \
        multiply(t, rows, vectors, vnni, sums);                   \
        if (t->factors)                                           \
            store_sums(t, rows, vectors, true, sums);             \
        else                                                      \
            store_sums(t, rows, vectors, false, sums);            \
    }
#define NAME_TILE(rows, vectors, vnni) [vnni][(vectors)-1][(rows) > ROW_GROUP] = tile_##rows##x##vectors##_##vnni,
// Panels of up to two vectors also have a tall tile.
#if ATTENTION_PANEL_VECTORS == 4
#define TALL_ROWS 8
#define EACH_SIZE(X, vnni) X(4, 1, vnni) X(8, 1, vnni) X(4, 2, vnni) X(8, 2, vnni) X(4, 3, vnni) X(4, 4, vnni)
#else
#define TALL_ROWS 6
#define EACH_SIZE(X, vnni) X(4, 1, vnni) X(6, 1, vnni) X(4, 2, vnni) X(6, 2, vnni)
#endif
#define EACH_TILE(X) EACH_SIZE(X, 0) EACH_SIZE(X, 1)
EACH_TILE(DEFINE_TILE)
static tile_fn *const tiles[2][ATTENTION_PANEL_VECTORS][2] = {EACH_TILE(NAME_TILE)};

VEC_INLINE void multiply_panel(tile t, int64_t rows, int64_t vectors, bool vnni) {
    rows = fr_round_up(rows, ROW_GROUP);
    for (int64_t count; rows; rows -= count) {
        const bool is_tall = vectors <= 2 && rows >= TALL_ROWS && rows != TALL_ROWS + 2;
        count = is_tall ? TALL_ROWS : ROW_GROUP;
        tiles[vnni][vectors - 1][is_tall](&t);
        t.a += count * t.a_stride;
        t.c += count * t.c_stride;
        t.row_steps += count;
        if (t.factors) t.factors += count;
    }
}

void score_int16_band(const band *b, const int16_chunk *keys, const int16_queries *queries) {
    const int64_t size = b->rows.head->keys.size, first = b->keys.first - b->chunk->range.first;
    for (int64_t column = 0, left = fr_ceil_div(b->keys.end - b->keys.first, VEC_LANES), vectors; left;
         left -= vectors, column += vectors * VEC_LANES) {
        vectors = left == ATTENTION_PANEL_VECTORS + 1 ? (left + 1) / 2 : fr_min(left, ATTENTION_PANEL_VECTORS);
        multiply_panel((tile){queries->words, keys->keys + first + column, b->scores + column,
                              cpu_padded_size(size) / 2, INT16_KEY_STRIDE, CHUNK_STRIDE, fr_ceil_div(size, 2),
                              b->prefetch, queries->steps, keys->key_steps + first + column},
                       b->rows.count, vectors, keys->has_vnni);
    }
}

// ---- Weights ----

// Replaces the scores of some rows by their weights, each times its value's norm. It sums the plain weights in
// `totals`, and the squares of what it stores in `squares`.
VEC_INLINE void exponentiate(const band *b, const int16_chunk *values, int64_t first_row, vec *totals, vec *squares) {
    const int64_t first = b->keys.first - b->chunk->range.first;
    const float *powers = values->value_powers + first, *scales = values->value_scales + first;
    float *scores[ROW_GROUP];
    vec greatest[ROW_GROUP], sums[ROW_GROUP], norms[ROW_GROUP], x[ROW_GROUP];
    VEC_UNROLL
    for (int r = 0; r < ROW_GROUP; r++) {
        const int64_t row = fr_min(first_row + r, b->rows.count - 1);
        scores[r] = b->scores + row * CHUNK_STRIDE;
        greatest[r] = vec_splat(b->greatest[row]);
        sums[r] = vec_zero();
        norms[r] = vec_splat(FLT_MIN); // so that the sum is never 0 or subnormal
    }
    for (int64_t k = 0, count = b->keys.end - b->keys.first; k < count; k += VEC_LANES) {
        const vec power = vec_load(powers + k), scale = vec_load(scales + k);
        VEC_UNROLL
        for (int r = 0; r < ROW_GROUP; r++)
            x[r] = vec_fma(vec_load(scores[r] + k) - greatest[r], vec_splat(CODE_STEP * VEC_LOG2E), power);
        VEC_UNROLL
        for (int r = 0; r < ROW_GROUP; r++) {
            const vec weight = vec_exp2_coded(x[r]);
            vec_store(scores[r] + k, weight);
            sums[r] = vec_fma(weight, scale, sums[r]);
            norms[r] = vec_fma(weight, weight, norms[r]);
        }
    }
    VEC_UNROLL
    for (int r = 0; r < ROW_GROUP; r++) {
        totals[r] = sums[r];
        squares[r] = norms[r];
    }
}

// Rounding to nearest would lose all of a long tail of small weights, and move equal weights all the same way. So each
// key's weights first get an offset, which leaves them right on average. The offsets lie evenly between -1/2 and 1/2,
// in bit-reversed order, so a weight of 0 stays 0.
#define OFFSETS_2(at) (at), (at) + 0x1p-1f
#define OFFSETS_8(at) \
    OFFSETS_2(at), OFFSETS_2((at) + 0x1p-2f), OFFSETS_2((at) + 0x1p-3f), OFFSETS_2((at) + 0x1p-3f + 0x1p-2f)
#define OFFSETS_32(at) \
    OFFSETS_8(at), OFFSETS_8((at) + 0x1p-4f), OFFSETS_8((at) + 0x1p-5f), OFFSETS_8((at) + 0x1p-5f + 0x1p-4f)
#define OFFSETS_128(at) \
    OFFSETS_32(at), OFFSETS_32((at) + 0x1p-6f), OFFSETS_32((at) + 0x1p-7f), OFFSETS_32((at) + 0x1p-7f + 0x1p-6f)
static _Alignas(FR_ALIGNMENT) const
    float offsets[CPU_INT16_CHUNK_KEYS] = {OFFSETS_128(0x1p-9f - 0.5f), OFFSETS_128(0x3p-9f - 0.5f)};

// Each row's words replace the first half of its floats.
VEC_INLINE void round_weights(const band *b, const float *scales) {
    const int64_t count = fr_round_up(b->keys.end - b->keys.first, VEC_LANES);
    const float *offset = offsets + (b->keys.first - b->chunk->range.first);
    for (int64_t row = 0, rows = b->rows.count; row < rows; row++) {
        float *weights = b->scores + row * CHUNK_STRIDE;
        const vec scale = vec_splat(scales[row]);
        int64_t k = 0;
        for (; k + VEC_LANES < count; k += 2 * VEC_LANES)
            store_int16((int16_t *)weights + k, vec_fma(vec_load(weights + k), scale, vec_load(offset + k)),
                        vec_fma(vec_load(weights + k + VEC_LANES), scale, vec_load(offset + k + VEC_LANES)));
        if (k < count)
            store_int16((int16_t *)weights + k, vec_fma(vec_load(weights + k), scale, vec_load(offset + k)),
                        vec_zero());
    }
}

// Leaves the rounded weights in the band's scores, and what 1 stands for in each row in `steps`.
VEC_INLINE void weigh(band *b, const int16_chunk *values, float *steps) {
    const int64_t rows = b->rows.count;
    vec totals[ATTENTION_BAND_ROWS], squares[ATTENTION_BAND_ROWS];
    float scales[ATTENTION_BAND_ROWS];
    raise_greatest(b);
    int64_t row = 0;
    for (; row < rows; row += ROW_GROUP) exponentiate(b, values, row, totals + row, squares + row);
    for (; row % VEC_LANES; row++) totals[row] = squares[row] = vec_splat(1);
    for (row = 0; row < rows; row += VEC_LANES) {
        vec_store(b->totals + row,
                  vec_fma(vec_load(b->totals + row), vec_load(b->factors + row), vec_sum_each(totals + row)));
        const vec norms = vec_sqrt(vec_sum_each(squares + row));
        vec_store(scales + row, SHORT_NORM / norms);
        vec_store(steps + row, norms * (1 / SHORT_NORM));
    }
    round_weights(b, scales);
}

void sum_int16_band(band *b, const int16_chunk *values, bool is_first) {
    const int64_t size = b->rows.head->values.size, first = b->keys.first - b->chunk->range.first;
    float steps[ATTENTION_BAND_ROWS];
    weigh(b, values, steps);
    for (int64_t column = 0; column < size; column += PANEL_WIDTH) {
        const int64_t width = panel_width_at(column, size);
        multiply_panel((tile){(const uint32_t *)b->scores,
                              values->values + column * (CPU_INT16_CHUNK_KEYS / 2) + first / 2 * width,
                              b->sums + column, CHUNK_STRIDE, width, cpu_padded_size(size),
                              fr_ceil_div(b->keys.end - b->keys.first, 2), b->prefetch, steps,
                              values->column_steps + column, is_first ? NULL : b->factors},
                       b->rows.count, width / VEC_LANES, values->has_vnni);
    }
}
