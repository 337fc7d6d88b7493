// The arithmetic of attend_panel: the two products and the softmax, for one band of rows and one chunk of keys.
#include "cpu/kernels/attention_panel.h"

#define MAX_TILE_ROWS 6
// Raised weights leave the values this much room, 2^17, before their sums overflow.
#define MAX_RAISED_TOTAL 0x1p110f
// The softmax takes this many rows together, so that their chains of dependent instructions overlap.
#define SOFTMAX_ROWS 4

// ---- Products ----

// c [rows, vectors] = a [rows, depth] x b [depth, vectors], and then an epilogue.
typedef struct tile {
    const float *a, *b;
    float *c;
    int64_t a_stride, b_stride, c_stride, depth;
    prefetch_list *prefetch;
    const float *factors; // if not NULL, what `c` held is added, times one of these for each row
    vec *totals;          // if not NULL, `c` gets raised weights, and each row's are added to one of these
    int64_t last_lanes;   // the keys in the last vector of those weights
} tile;

typedef vec tile_sums[MAX_TILE_ROWS][ATTENTION_PANEL_VECTORS];

// One step along the depth.
VEC_INLINE void add_products(const float *const *a, int64_t at, const float *b, int rows, int vectors, tile_sums sums) {
    vec y[ATTENTION_PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) y[v] = vec_load(b + v * VEC_LANES);
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        vec x = vec_splat(a[r][at]);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_fma_in_place(sums[r][v], x, y[v]);
    }
}

VEC_INLINE void multiply(const tile *t, int rows, int vectors, tile_sums sums) {
    const float *a[MAX_TILE_ROWS], *b = t->b;
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = t->a + r * t->a_stride;
        __asm__("" : "+r"(a[r]));
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = vec_zero();
    }
    const uintptr_t *lines = t->prefetch->lines + t->prefetch->done;
    const int64_t step = t->b_stride, prefetches = fr_min(t->depth, t->prefetch->count - t->prefetch->done);
    t->prefetch->done += prefetches;
    int64_t at = 0;
    for (; at < prefetches; at++, b += step) {
        __asm__("" : "+r"(at)); // or the compiler advances an address for each row
        vec_prefetch(lines[at]);
        add_products(a, at, b, rows, vectors, sums);
    }
    for (; at < t->depth; at++, b += step) {
        __asm__("" : "+r"(at));
        add_products(a, at, b, rows, vectors, sums);
    }
}

VEC_INLINE void store_sums(const tile *t, int rows, int vectors, tile_sums sums) {
    float *c = t->c;
    const int64_t stride = t->c_stride;
    if (t->factors) {
        VEC_UNROLL
        for (int r = 0; r < rows; r++) {
            vec factor = vec_splat(t->factors[r]);
            VEC_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = vec_fma(vec_load(c + r * stride + v * VEC_LANES), factor, sums[r][v]);
        }
    }
    VEC_UNROLL
    for (int r = 0; r < rows; r++, c += stride) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) vec_store(c + v * VEC_LANES, sums[r][v]);
    }
}

VEC_INLINE void store_weights(const tile *t, int rows, int vectors, tile_sums sums) {
    float *c = t->c;
    vec *totals = t->totals;
    const vec_mask is_key = vec_first_lanes(t->last_lanes);
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        vec_exp2_raised_each(sums[r], vectors);
        sums[r][vectors - 1] = vec_select(is_key, sums[r][vectors - 1], vec_zero());
        vec total = totals[r];
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            vec_store(c + r * CHUNK_STRIDE + v * VEC_LANES, sums[r][v]);
            total += sums[r][v];
        }
        totals[r] = total;
    }
}

// Each size of tile is a function of its own, whose loop then has all the registers.
typedef void tile_fn(const tile *t);
#define DEFINE_TILE(rows, vectors)                       \
    static void tile_##rows##x##vectors(const tile *t) { \
        tile_sums sums;                                  \
        multiply(t, rows, vectors, sums);                \
        if (t->totals)                                   \
            store_weights(t, rows, vectors, sums);       \
        else                                             \
            store_sums(t, rows, vectors, sums);          \
    }
#define NAME_TILE(rows, vectors) tile_##rows##x##vectors,
#define EACH_HEIGHT(X, vectors) X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if ATTENTION_PANEL_VECTORS == 4
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2) EACH_HEIGHT(X, 3) EACH_HEIGHT(X, 4)
#else
#define EACH_TILE(X) EACH_HEIGHT(X, 1) EACH_HEIGHT(X, 2)
#endif
EACH_TILE(DEFINE_TILE)
static tile_fn *const tiles[ATTENTION_PANEL_VECTORS * MAX_TILE_ROWS] = {EACH_TILE(NAME_TILE)};

// One panel of columns. Its tiles have nearly equal heights, since a low one has too few sums to hide their latency.
VEC_INLINE void multiply_panel(tile t, int64_t rows, int64_t vectors) {
    static const uint8_t first_height[CPU_MAX_ATTENTION_ROWS + 1] = {0, 1, 2, 3, 4, 5, 6, 4, 4, 5, 5, 6, 6,
                                                                     5, 5, 5, 6, 6, 6, 5, 5, 6, 6, 6, 6};
    for (int64_t count; rows; rows -= count) {
        count = first_height[rows];
        tiles[(vectors - 1) * MAX_TILE_ROWS + count - 1](&t);
        t.a += count * t.a_stride;
        t.c += count * t.c_stride;
        if (t.factors) t.factors += count;
        if (t.totals) t.totals += count;
    }
}

// With `totals`, the scores become raised weights at once.
VEC_INLINE void multiply_keys(const band *b, vec *totals) {
    const int64_t size = b->rows.head->keys.size, count = b->keys.end - b->keys.first;
    const float *keys = b->chunk->keys + (b->keys.first - b->chunk->range.first);
    for (int64_t column = 0, left = fr_ceil_div(count, VEC_LANES), vectors; left;
         left -= vectors, column += vectors * VEC_LANES) {
        vectors = left == ATTENTION_PANEL_VECTORS + 1 ? (left + 1) / 2 : fr_min(left, ATTENTION_PANEL_VECTORS);
        multiply_panel((tile){b->queries, keys + column, b->scores + column, cpu_padded_size(size), CHUNK_STRIDE,
                              CHUNK_STRIDE, size, b->prefetch, NULL, totals,
                              count - column - (vectors - 1) * VEC_LANES},
                       b->rows.count, vectors);
    }
}

void score_band(const band *b) {
    multiply_keys(b, NULL);
}

void sum_band(const band *b, bool is_first) {
    const int64_t size = b->rows.head->values.size, first = b->keys.first - b->chunk->range.first;
    for (int64_t column = 0; column < size; column += PANEL_WIDTH) {
        const int64_t width = panel_width_at(column, size);
        multiply_panel((tile){b->scores, b->chunk->values + column * ATTENTION_CHUNK_KEYS + first * width,
                              b->sums + column, CHUNK_STRIDE, width, cpu_padded_size(size), b->keys.end - b->keys.first,
                              b->prefetch, is_first ? NULL : b->factors},
                       b->rows.count, width / VEC_LANES);
    }
}

// ---- The running softmax ----

// The band's last row stands in for any after it.
VEC_INLINE float *scores_of(const band *b, int64_t row) {
    return b->scores + fr_min(row, b->rows.count - 1) * CHUNK_STRIDE;
}

// The greatest score in each lane of some rows. It ignores a NaN, which reaches the total anyway. The lanes after the
// last key become -infinity.
VEC_INLINE void find_greatest(const band *b, int64_t first_row, vec *greatest) {
    const int64_t count = b->keys.end - b->keys.first, last = (count - 1) / VEC_LANES * VEC_LANES;
    const vec_mask is_key = vec_first_lanes(count - last);
    float *scores[SOFTMAX_ROWS];
    vec most[SOFTMAX_ROWS];
    VEC_UNROLL
    for (int r = 0; r < SOFTMAX_ROWS; r++) {
        scores[r] = scores_of(b, first_row + r);
        vec x = vec_select(is_key, vec_load(scores[r] + last), vec_splat(-INFINITY));
        vec_store(scores[r] + last, x);
        most[r] = vec_max(x, vec_splat(-INFINITY));
    }
    for (int64_t k = 0; k < last; k += VEC_LANES) {
        VEC_UNROLL
        for (int r = 0; r < SOFTMAX_ROWS; r++) most[r] = vec_max(vec_load(scores[r] + k), most[r]);
    }
    VEC_UNROLL
    for (int r = 0; r < SOFTMAX_ROWS; r++) greatest[r] = most[r];
}

VEC_INLINE void exponentiate(const band *b, int64_t first_row, vec *totals) {
    float *scores[SOFTMAX_ROWS];
    vec greatest[SOFTMAX_ROWS], sums[SOFTMAX_ROWS], x[SOFTMAX_ROWS];
    VEC_UNROLL
    for (int r = 0; r < SOFTMAX_ROWS; r++) {
        scores[r] = scores_of(b, first_row + r);
        greatest[r] = vec_splat(b->greatest[fr_min(first_row + r, b->rows.count - 1)]);
        sums[r] = vec_zero();
    }
    for (int64_t k = 0, count = b->keys.end - b->keys.first; k < count; k += VEC_LANES) {
        VEC_UNROLL
        for (int r = 0; r < SOFTMAX_ROWS; r++) x[r] = (vec_load(scores[r] + k) - greatest[r]) * VEC_LOG2E;
        vec_exp2_lifted_each(x, SOFTMAX_ROWS);
        VEC_UNROLL
        for (int r = 0; r < SOFTMAX_ROWS; r++) {
            vec_store(scores[r] + k, x[r]);
            sums[r] += x[r];
        }
    }
    VEC_UNROLL
    for (int r = 0; r < SOFTMAX_ROWS; r++) totals[r] = sums[r];
}

void raise_greatest(band *b) {
    const int64_t rows = b->rows.count;
    vec lanes[ATTENTION_BAND_ROWS]; // of each row, before they are reduced
    int64_t row = 0;
    for (; row < rows; row += SOFTMAX_ROWS) find_greatest(b, row, lanes + row);
    for (; row % VEC_LANES; row++) lanes[row] = vec_zero();
    for (row = 0; row < rows; row += VEC_LANES) {
        vec before = vec_load(b->greatest + row), after = vec_max(reduce_rows(lanes + row, true), before);
        vec_store(b->greatest + row, after);
        vec_store(b->factors + row, rescaling(before, after));
    }
}

void weigh_band(band *b) {
    const int64_t rows = b->rows.count;
    vec lanes[ATTENTION_BAND_ROWS];
    raise_greatest(b);
    int64_t row = 0;
    for (; row < rows; row += SOFTMAX_ROWS) exponentiate(b, row, lanes + row);
    for (; row % VEC_LANES; row++) lanes[row] = vec_zero();
    for (row = 0; row < rows; row += VEC_LANES)
        vec_store(b->totals + row,
                  vec_fma(vec_load(b->totals + row), vec_load(b->factors + row), reduce_rows(lanes + row, false)));
}

// ---- Raised weights ----

bool keep_raised(band *b, const vec *added) {
    const int64_t rows = b->rows.count;
    vec totals[ATTENTION_BAND_ROWS / VEC_LANES], misfits = vec_zero();
    for (int64_t row = 0; row < rows; row += VEC_LANES) {
        vec total = totals[row / VEC_LANES] = vec_load(b->totals + row) + added[row / VEC_LANES];
        vec fitted = vec_clamp(total, vec_splat(LARGEST_WEIGHT), vec_splat(MAX_RAISED_TOTAL));
        misfits += vec_select(vec_first_lanes(rows - row), vec_abs(total - fitted), vec_zero());
    }
    if (vec_any_nonzero(misfits)) return false;
    for (int64_t row = 0; row < rows; row += VEC_LANES) {
        vec_store(b->totals + row, totals[row / VEC_LANES]);
        vec_store(b->factors + row, vec_splat(1));
        vec_store(b->greatest + row, vec_splat(RAISED_ORIGIN));
    }
    return true;
}

bool raise_band(band *b) {
    vec lanes[ATTENTION_BAND_ROWS], added[ATTENTION_BAND_ROWS / VEC_LANES];
    VEC_UNROLL
    for (int row = 0; row < ATTENTION_BAND_ROWS; row++) lanes[row] = vec_zero();
    multiply_keys(b, lanes);
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES)
        added[row / VEC_LANES] = reduce_rows(lanes + row, false);
    return keep_raised(b, added);
}

void lower_band(const band *b) {
    const int64_t size = b->rows.head->values.size;
    for (int64_t row = 0; row < b->rows.count; row++) {
        int32_t bits;
        memcpy(&bits, &b->totals[row], sizeof bits);
        const int32_t shift = (bits >> 23) - 127 - 24; // the total becomes a little over LARGEST_WEIGHT
        const vec factor = vec_scale2(vec_splat(1), vec_splat((float)-shift));
        float *sums = b->sums + row * cpu_padded_size(size);
        for (int64_t i = 0; i < size; i += VEC_LANES) vec_store(sums + i, vec_load(sums + i) * factor);
        b->totals[row] *= factor[0];
        b->greatest[row] = (float)(shift + 24 - VEC_RAISED_BITS) * VEC_LN2;
    }
}
