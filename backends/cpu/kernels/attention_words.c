// The tiles of attention's 16-bit products.
//
// Winograd's inner product cuts the depth into thirds. It pairs each word of the first third with one of the second,
// and multiplies the rest plainly, which keeps the processor's adders exactly as busy as its multipliers.
#include "cpu/kernels/attention_words.h"

#define SHORT_ROWS CPU_WORD_ROW_GROUP
#if defined(CPU_BUILD_AVX512)
#define TALL_ROWS 8
#else
#define TALL_ROWS 6
#endif
#define VECTORS (WORD_PANEL_WIDTH / VEC_LANES)

// ---- Corrections ----

void correct_rows(const uint32_t *a, int64_t rows, int64_t depth, uint32_t *corrections) {
    const int64_t third = depth / 3;
    for (int64_t first = 0; first < rows; first += VEC_LANES, a += VEC_LANES * CHUNK_STRIDE) {
        vec sums[VEC_LANES] = {0};
        for (int64_t at = 0; at < third; at += VEC_LANES) {
            const vec_mask is_paired = vec_first_lanes(third - at);
            VEC_UNROLL
            for (int r = 0; r < VEC_LANES; r++) {
                const uint32_t *words = a + r * CHUNK_STRIDE + at;
                const uvec own = (uvec)vec_select(is_paired, (vec)uvec_load(words), vec_zero());
                sums[r] = (vec)add_dot_words_vnni((uvec)sums[r], own, uvec_load(words + third));
            }
        }
        uvec_store(corrections + first, -(uvec)vec_fold_each(sums, VEC_ADD_INTEGERS));
    }
}

void correct_columns(const uint32_t *b, int64_t stride, int64_t columns, int64_t depth, uint16_t shift,
                     uint32_t *corrections) {
    const int64_t third = depth / 3;
    const uvec shifts = (uvec){0} + shift * 0x10001U;
    for (int64_t column = 0; column < columns; column += VEC_LANES, b += VEC_LANES) {
        uvec sum = {0};
        for (int64_t at = 0; at < third; at++)
            sum -= dot_i16_pairs((i16_vec)uvec_load(b + at * stride), (i16_vec)uvec_load(b + (at + third) * stride));
        for (int64_t at = 0; shift && at < depth; at++) sum = add_dot_words(sum, shifts, uvec_load(b + at * stride));
        uvec_store(corrections + column, sum);
    }
}

// ---- Tiles ----

// The compile-time parameters of a tile.
typedef struct tile_form {
    int rows, vectors;
    cpu_attention_method method;
} tile_form;

typedef uvec tile_sums[TALL_ROWS][VECTORS];

VEC_INLINE uvec add_dot(uvec sum, uvec a, uvec b, cpu_attention_method method) {
#if VEC_HAS_BF16
    if (method == CPU_ATTEND_BF16) return add_dot_bf16(sum, a, b);
#endif
    return method == CPU_ATTEND_INT16 ? add_dot_words(sum, a, b) : add_dot_words_vnni(sum, a, b);
}

VEC_INLINE void add_word(tile_sums sums, const uint32_t *a, const uint32_t *b, tile_form form) {
    uvec y[VECTORS];
    VEC_FOR (v, VECTORS, form.vectors) y[v] = uvec_load_in_order(b + v * VEC_LANES);
    VEC_FOR (r, TALL_ROWS, form.rows) {
        const uvec x = uvec_splat_in_order(a + r * CHUNK_STRIDE);
        VEC_FOR (v, VECTORS, form.vectors) sums[r][v] = add_dot(sums[r][v], x, y[v], form.method);
    }
}

// A place in both operands.
typedef struct cursor {
    const uint32_t *a, *b;
} cursor;

// Hiding the addresses keeps the compiler from giving each row a register of its own.
VEC_INLINE cursor advance(cursor at, int64_t words, int64_t b_stride) {
    at.a += words;
    at.b += words * b_stride;
    __asm__("" : "+r"(at.a), "+r"(at.b));
    return at;
}

VEC_INLINE void add_paired_words(tile_sums sums, cursor first, cursor second, tile_form form) {
    uvec b0[VECTORS], b1[VECTORS];
    VEC_FOR (v, VECTORS, form.vectors) {
        b0[v] = uvec_load_in_order(first.b + v * VEC_LANES);
        b1[v] = uvec_load_in_order(second.b + v * VEC_LANES);
    }
    VEC_FOR (r, TALL_ROWS, form.rows) {
        const uvec a0 = uvec_splat_in_order(first.a + r * CHUNK_STRIDE);
        const uvec a1 = uvec_splat_in_order(second.a + r * CHUNK_STRIDE);
        VEC_FOR (v, VECTORS, form.vectors)
            sums[r][v] = add_dot_words_vnni(sums[r][v], add_i16_in_order(a0, b1[v]), add_i16_in_order(a1, b0[v]));
    }
}

// Each round takes three words or two, and the first rounds also prefetch two lines each.
VEC_INLINE void multiply(const word_product *p, cursor at, tile_form form, tile_sums sums) {
    const bool in_thirds = form.method == CPU_ATTEND_INT16_WINOGRAD;
    const int64_t step = p->b_stride, rounds = (uint32_t)p->depth / (in_thirds ? 3 : 2);
    const int64_t fetching = fr_min(rounds, (p->prefetch->count - p->prefetch->done) >> 1);
    const uintptr_t *lines = p->prefetch->lines + p->prefetch->done;
    const uint32_t *const end = at.a + p->depth;
    cursor first = at, second = at;
    if (in_thirds) second = advance(at, rounds, step), at = advance(second, rounds, step);
    p->prefetch->done += 2 * fetching;
    VEC_UNROLL
    for (int part = 0; part < 2; part++) {
#pragma GCC unroll 1
        for (int64_t left = part ? rounds - fetching : fetching; left > 0; left--) {
            VEC_FOR (i, 2, part ? 0 : 2) vec_prefetch(*lines++);
            if (in_thirds) {
                add_paired_words(sums, first, second, form);
                first = advance(first, 1, step);
                second = advance(second, 1, step);
            }
            VEC_FOR (i, 2, in_thirds ? 1 : 2) add_word(sums, at.a + i, at.b + i * step, form);
            at = advance(at, in_thirds ? 1 : 2, step);
        }
    }
#pragma GCC unroll 1
    for (; at.a < end; at = advance(at, 1, step)) add_word(sums, at.a, at.b, form);
}

typedef enum epilogue { BY_COLUMN, BY_ROW_TOO, ACCUMULATE } epilogue;

VEC_INLINE void store_sums(const word_product *p, int64_t row, int64_t column, tile_form form, epilogue kind,
                           tile_sums sums) {
    const bool is_int16 = form.method != CPU_ATTEND_BF16;
    const float *row_steps = p->row_steps, *factors = p->factors;
    const int64_t stride = p->c_stride;
    float *c = p->c + row * stride + column;
    vec column_steps[VECTORS] = {0};
    VEC_FOR (v, VECTORS, is_int16 ? form.vectors : 0)
        column_steps[v] = vec_load(p->column_steps + column + v * VEC_LANES);
    VEC_FOR (r, TALL_ROWS, form.rows) {
        const float step = is_int16 && kind != BY_COLUMN ? row_steps[row + r] : 1;
        const vec factor = vec_splat(kind == ACCUMULATE ? factors[row + r] : 0);
        VEC_FOR (v, VECTORS, form.vectors) {
            const vec x = is_int16 ? vec_from_int((ivec)sums[r][v]) * column_steps[v] * step : (vec)sums[r][v];
            vec_store(c + v * VEC_LANES, kind == ACCUMULATE ? vec_fma(vec_load(c + v * VEC_LANES), factor, x) : x);
        }
        c += stride;
    }
}

#if VEC_HAS_BF16
// The sums are the codes of raised weights.
VEC_INLINE void store_weights(const word_product *p, int64_t row, int64_t column, tile_form form, tile_sums sums) {
    const vec least = vec_splat(LEAST_CODE), most = vec_splat(CODE_OF_0 + 127 * CODE_STEP);
    float *c = p->c + row * CHUNK_STRIDE + column / 2;
    vec *totals = p->totals + row;
    VEC_FOR (group, TALL_ROWS / SHORT_ROWS, form.rows / SHORT_ROWS) {
        vec x[VECTORS * SHORT_ROWS] = {0};
        VEC_FOR (i, VECTORS * SHORT_ROWS, form.vectors * SHORT_ROWS)
            x[i] = vec_clamp((vec)sums[group * SHORT_ROWS + i % SHORT_ROWS][i / SHORT_ROWS], least, most);
        exp2_of_codes(x, form.vectors * SHORT_ROWS);
        VEC_UNROLL
        for (int r = 0; r < SHORT_ROWS; r++, c += CHUNK_STRIDE) {
            *totals++ += x[r] + x[SHORT_ROWS + r];
            uvec_store(c, narrow_to_bf16(x[r], x[SHORT_ROWS + r]));
        }
    }
}
#endif

VEC_INLINE void multiply_tile(const word_product *p, int64_t row, int64_t column, const uint32_t *b, tile_form form) {
    const bool raises = form.method == CPU_ATTEND_BF16 && p->totals;
    const bool in_thirds = form.method == CPU_ATTEND_INT16_WINOGRAD;
    tile_sums sums;
    VEC_FOR (v, VECTORS, form.vectors) {
        const int64_t first = column + v * VEC_LANES;
        uvec start = in_thirds ? uvec_load(p->column_corrections + first) : (uvec){0};
        if (raises)
            start = (uvec)vec_select(vec_first_lanes(p->columns - first),
                                     vec_splat(CODE_OF_0 + VEC_RAISED_BITS * CODE_STEP), vec_splat(-INFINITY));
        VEC_FOR (r, TALL_ROWS, form.rows)
            sums[r][v] = in_thirds ? start + uvec_splat(p->row_corrections + row + r) : start;
    }
    multiply(p, (cursor){p->a + row * CHUNK_STRIDE, b}, form, sums);
#if VEC_HAS_BF16
    if (raises) {
        store_weights(p, row, column, form, sums);
        return;
    }
#endif
    if (p->factors)
        store_sums(p, row, column, form, ACCUMULATE, sums);
    else if (p->row_steps)
        store_sums(p, row, column, form, BY_ROW_TOO, sums);
    else
        store_sums(p, row, column, form, BY_COLUMN, sums);
}

// Each kind of tile is a function of its own, whose loop then has all the registers.
typedef void tile_fn(const word_product *p, int64_t row, int64_t column, const uint32_t *b);
#define DEFINE_TILE(method, height, vectors)                                                             \
    static void tile_##method##_##height##_##vectors(const word_product *p, int64_t row, int64_t column, \
                                                     const uint32_t *b) {                                \
        multiply_tile(p, row, column, b, (tile_form){height##_ROWS, vectors, CPU_ATTEND_##method});      \
    }
#define NAME_TILE(method, height, vectors) \
    [CPU_ATTEND_##method][height##_ROWS == TALL_ROWS][(vectors)-1] = tile_##method##_##height##_##vectors,
#define EACH_SIZE(X, method) X(method, SHORT, 1) X(method, SHORT, 2) X(method, TALL, 1) X(method, TALL, 2)
#if defined(CPU_BUILD_AVX512)
#define EACH_TILE(X) EACH_SIZE(X, INT16) EACH_SIZE(X, INT16_VNNI) EACH_SIZE(X, INT16_WINOGRAD) EACH_SIZE(X, BF16)
#elif defined(CPU_BUILD_AVX2)
#define EACH_TILE(X) EACH_SIZE(X, INT16) EACH_SIZE(X, INT16_VNNI)
#else
#define EACH_TILE(X) EACH_SIZE(X, INT16)
#endif
EACH_TILE(DEFINE_TILE)
static tile_fn *const tiles[][2][VECTORS] = {EACH_TILE(NAME_TILE)};

void multiply_words(const word_product *product) {
    const int64_t rows = fr_round_up(product->rows, SHORT_ROWS);
    const uint32_t *b = product->b;
    for (int64_t column = 0; column < product->columns; column += WORD_PANEL_WIDTH, b += product->panel_stride) {
        const bool is_wide = product->columns - column > VEC_LANES;
        for (int64_t row = 0; row < rows;) {
            const bool is_tall = rows - row >= TALL_ROWS && rows - row != TALL_ROWS + 2;
            tiles[product->method][is_tall][is_wide](product, row, column, b);
            row += is_tall ? TALL_ROWS : SHORT_ROWS;
        }
    }
}
