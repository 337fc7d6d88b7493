#include "cpu/kernels/integer.h"

#include "cpu/kernels/requantise_tile.h"

// A widened A takes two passes over K, one for each plane.
typedef enum method { WIDENING, DOT, LISTED_DOT, SAFE_PAIRS, SAFE_QUADS, EVEN_BYTES, ODD_BYTES } method;

typedef row_sums tile_sums[INTEGER_TILE_ROWS];

// What every row of the panel shares.
typedef struct panel_terms {
    row_sums initial;
    uintptr_t prefetch, prefetch_step;
    const uint32_t *list; // for LISTED_DOT, the next tile's in cpu_word_lists
} panel_terms;

static __attribute__((noinline)) void take_weight_zeros(const cpu_integer_gemm *p, row_sums *sums, int64_t row,
                                                        int rows) {
    for (int64_t n = 0; n < p->N; n += VEC_LANES)
        for (int r = 0; r < rows; r++)
            sums[r][n / VEC_LANES] -= uvec_load(p->b_zeros + n) * (uint32_t)p->row_sums[row + r];
}

VEC_INLINE void add_words(tile_sums sums, const uint8_t *const *a, int64_t k, const int8_t *b, int rows, int vectors,
                          method how) {
    uvec words[INTEGER_PANEL_VECTORS];
    wide_bytes wide[INTEGER_PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) wide[v] = widen_signed(words[v] = uvec_load(b + v * sizeof(uvec)));
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        uvec word = uvec_splat(a[r] + k);
        wide_bytes x = widen_unsigned(word);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) {
            if (how == DOT)
                sums[r][v] = add_dot_bytes(sums[r][v], word ^ DOT_BYTES_OFFSET * 0x01010101u, words[v]);
            else if (how == SAFE_PAIRS)
                sums[r][v] = add_dot_safe_pairs(sums[r][v], word, words[v]);
            else
                sums[r][v] += dot_i16_pairs(x.even, wide[v].even) + dot_i16_pairs(x.odd, wide[v].odd);
        }
    }
}

// The same for two words, whose products are added in 16 bits first.
VEC_INLINE void add_two_words(tile_sums sums, const uint8_t *const *a, int64_t k, const int8_t *b, int rows,
                              int vectors) {
    row_sums first, second;
    VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) {
        first[v] = uvec_load(b + v * sizeof(uvec));
        second[v] = uvec_load(b + (vectors + v) * sizeof(uvec));
    }
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        const uvec x = uvec_splat(a[r] + k), y = uvec_splat(a[r] + k + CPU_WORD_BYTES);
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors)
            sums[r][v] = add_dot_safe_quads(sums[r][v], x, first[v], y, second[v]);
    }
}

// Multiplies the even or the odd bytes of each word of B by the matching plane of A.
VEC_INLINE void add_plane_words(tile_sums sums, const uint8_t *const *a, int64_t k, const int8_t *b, int rows,
                                int vectors, bool odd) {
    i16_vec weights[INTEGER_PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        wide_bytes wide = widen_signed(uvec_load(b + v * sizeof(uvec)));
        weights[v] = odd ? wide.odd : wide.even;
    }
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        i16_vec x = (i16_vec)uvec_splat(a[r] + k);
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = add_dot_i16(sums[r][v], x, weights[v]);
    }
}

VEC_INLINE void accumulate(const cpu_integer_gemm *p, panel_terms *terms, tile_sums sums, const uint8_t *const *a,
                           int rows, int vectors, method how) {
    const int8_t *b = p->b;
    uintptr_t prefetch = terms->prefetch, prefetch_step = how == ODD_BYTES ? 0 : terms->prefetch_step;
    const int words = how == SAFE_QUADS ? 2 : 1;
    int64_t run = 0;
    do {
        int64_t k = p->run_offsets[run] + (how == ODD_BYTES ? p->odd_plane : 0), end = k + p->words * CPU_WORD_BYTES;
        do {
            if (how != ODD_BYTES) prefetch_weights(prefetch);
            if (how == EVEN_BYTES || how == ODD_BYTES)
                add_plane_words(sums, a, k, b, rows, vectors, how == ODD_BYTES);
            else if (how == SAFE_QUADS)
                add_two_words(sums, a, k, b, rows, vectors);
            else
                add_words(sums, a, k, b, rows, vectors, how);
            b += words * vectors * sizeof(uvec);
            prefetch += words * prefetch_step;
        } while ((k += words * CPU_WORD_BYTES) < end);
    } while (++run < p->runs);
    terms->prefetch = prefetch;
}

VEC_INLINE void accumulate_listed(panel_terms *terms, tile_sums sums, const uint8_t *const *a, const int8_t *b,
                                  int rows, int vectors) {
    const uint32_t *entry = terms->list + 1, *end = entry + *terms->list;
    uintptr_t prefetch = terms->prefetch, prefetch_step = terms->prefetch_step;
    for (terms->list = end; entry < end; entry++) {
        prefetch_weights(prefetch += prefetch_step);
        add_words(sums, a, *entry >> 16, b + (size_t)(*entry & UINT16_MAX) * vectors * sizeof(uvec), rows, vectors,
                  DOT);
    }
    terms->prefetch = prefetch;
}

// The outliers' positions are clamped, because packed weights may have been read from a damaged file.
VEC_INLINE void add_outliers(const cpu_integer_gemm *p, tile_sums sums, const uint8_t *const *a, int rows,
                             int vectors) {
    const cpu_outlier *outlier = p->outliers;
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        for (const cpu_outlier *end = outlier + p->outlier_counts[v]; outlier < end; outlier++) {
            int64_t k = p->run_offsets[fr_min(outlier->run, p->runs - 1)] +
                        fr_min(outlier->word, p->words - 1) * CPU_WORD_BYTES;
            uvec words = uvec_of_one_byte(outlier->byte % sizeof(uvec), (uint8_t)outlier->weight);
            VEC_UNROLL
            for (int r = 0; r < rows; r++) sums[r][v] = add_dot_safe_pairs(sums[r][v], uvec_splat(a[r] + k), words);
        }
    }
}

// Computes `used` rows in a tile of `rows`. The spare rows repeat the last one, so that few heights need to be
// compiled.
VEC_INLINE void multiply_tile(const cpu_integer_gemm *p, panel_terms *terms, int64_t row, int used, row_sums *stored,
                              int rows, int vectors, method how) {
    if (vectors > INTEGER_PANEL_VECTORS) return;
    tile_sums sums;
    const uint8_t *a[INTEGER_TILE_ROWS];
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        a[r] = p->a + p->row_offsets[row + (rows > 4 ? r : fr_min(r, used - 1))];
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) sums[r][v] = terms->initial[v];
    }
    if (how == LISTED_DOT)
        accumulate_listed(terms, sums, a, p->b, rows, vectors);
    else
        accumulate(p, terms, sums, a, rows, vectors, how);
    if (how == EVEN_BYTES) accumulate(p, terms, sums, a, rows, vectors, ODD_BYTES);
    if (how == SAFE_PAIRS || how == SAFE_QUADS) add_outliers(p, sums, a, rows, vectors);
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        VEC_FOR (v, INTEGER_PANEL_VECTORS, vectors) stored[r][v] = sums[r][v];
    }
}

// A whole tile of a whole panel whose K is one run, which stores its own results.
VEC_INLINE void finish_tile(const cpu_integer_gemm *p, panel_terms *terms, const tile_terms *output, int64_t row,
                            int rows) {
    tile_sums sums;
    const uint8_t *a[INTEGER_TILE_ROWS];
    VEC_FOR (r, INTEGER_TILE_ROWS, rows) {
        a[r] = p->a + p->run_offsets[0] + p->row_offsets[row + r];
        VEC_FOR (v, INTEGER_PANEL_VECTORS, INTEGER_PANEL_VECTORS) sums[r][v] = terms->initial[v];
    }
    uintptr_t prefetch = terms->prefetch, prefetch_step = terms->prefetch_step;
    const int8_t *b = p->b;
    for (int64_t k = 0, end = p->words * CPU_WORD_BYTES; k < end; k += CPU_WORD_BYTES, b += sizeof(row_sums)) {
        prefetch_weights(prefetch += prefetch_step);
        add_words(sums, a, k, b, rows, INTEGER_PANEL_VECTORS, DOT);
    }
    terms->prefetch = prefetch;
    store_tile(output, sums, row, rows);
}

#define FINISHED_TILE(index, rows)                                                                           \
    static __attribute__((noinline)) void finish_tile_##index(const cpu_integer_gemm *p, panel_terms *terms, \
                                                              const tile_terms *output, int64_t row) {       \
        finish_tile(p, terms, output, row, rows);                                                            \
    }
FINISHED_TILE(0, INTEGER_TILE_ROWS)
FINISHED_TILE(1, INTEGER_TILE_ROWS - 1)
FINISHED_TILE(2, INTEGER_TILE_ROWS - 2)

// Returns false, having done nothing, unless every tile of the panel can store its own results.
static bool finish_tiles(const cpu_integer_gemm *p, panel_terms *terms) {
    tile_terms output;
    if (p->N < PANEL_WIDTH || p->M < 2 * (INTEGER_TILE_ROWS - 2) || p->runs > 1 || p->b_zeros ||
        !find_tile_terms(p->output, p->row, p->column, &output))
        return false;
    for (int64_t row = 0, used; row < p->M; row += used) {
        used = next_tile_rows(p->M - row, INTEGER_TILE_ROWS);
        if (used == INTEGER_TILE_ROWS)
            finish_tile_0(p, terms, &output, row);
        else
            (used == INTEGER_TILE_ROWS - 1 ? finish_tile_1 : finish_tile_2)(p, terms, &output, row);
    }
    return true;
}

// Each shape of tile is a function of its own. In one large function, the compiler spills sums in the inner loops.
typedef void tile_fn(const cpu_integer_gemm *p, panel_terms *terms, int64_t row, int used, row_sums *stored);
// By the number of vectors, and then by height: 1, and the three greatest.
typedef tile_fn *const tile_table[CPU_MAX_PANEL_VECTORS][4];

// clang-format off
#define TILE(how, index, rows, vectors)                                                                              \
    static void tile_##how##_##vectors##_##index(const cpu_integer_gemm *p, panel_terms *terms, int64_t row, int used, \
                                                 row_sums *stored) {                                                 \
        multiply_tile(p, terms, row, used, stored, rows, vectors, how);                                              \
    }
#define TILES(how, most, vectors) \
    TILE(how, 0, 1, vectors) TILE(how, 1, (most) - 2, vectors) TILE(how, 2, (most) - 1, vectors) TILE(how, 3, most, vectors)
#define TILE_ROW(how, vectors) \
    {tile_##how##_##vectors##_0, tile_##how##_##vectors##_1, tile_##how##_##vectors##_2, tile_##how##_##vectors##_3}
#define TILE_TABLE(how, most)                                                       \
    TILES(how, most, 1) TILES(how, most, 2) TILES(how, most, 3) TILES(how, most, 4) \
    static tile_table tiles_##how = {TILE_ROW(how, 1), TILE_ROW(how, 2), TILE_ROW(how, 3), TILE_ROW(how, 4)}
// clang-format on

// After a ReLU, the last layers of a trained network have many words that are 0 in every row of a tile.
#if VEC_HAS_COMPRESS
TILES(LISTED_DOT, INTEGER_TILE_ROWS, 4)
static tile_fn *const listed_tiles[] = TILE_ROW(LISTED_DOT, 4);

#else
#define listed_tiles tiles[0] // never used
#define list_words(p) false
#endif

VEC_INLINE void multiply_panel(const cpu_integer_gemm *p, tile_table tiles, int most, bool has_dot) {
    const uint32_t a_offset = has_dot ? DOT_BYTES_OFFSET : 0;
    const int vectors = (int)fr_ceil_div(p->N, VEC_LANES);
    prefetch_terms(p->output, p->column);
    prefetch_columns(p->column_sums, p->N); // the next panel's
    prefetch_columns(p->int_bias, p->N);
    panel_terms terms;
    terms.prefetch = (uintptr_t)p->prefetch;
    const bool lists = has_dot && p->lists && vectors == INTEGER_PANEL_VECTORS && list_words(p);
    const int64_t words = lists ? p->lists->count : fr_ceil_div(p->M, most) * p->runs * p->words;
    terms.prefetch_step = fr_min(LINE_BYTES, fr_ceil_div(p->prefetch_bytes, fr_max(words, 1)));
    terms.list = lists ? p->lists->values : NULL;
    for (int v = 0; v < vectors; v++) {
        terms.initial[v] = uvec_load(p->column_sums + v * VEC_LANES) * (a_offset - (uint32_t)p->a_zero);
        if (p->int_bias) terms.initial[v] += uvec_load(p->int_bias + v * VEC_LANES);
    }
    if (has_dot && !lists && finish_tiles(p, &terms)) return;
    row_sums strip[STRIP_VECTORS + INTEGER_TILE_ROWS];
    for (int64_t first = 0, row = 0; first < p->M; first = row) {
        while (row < p->M && (row - first) * vectors < STRIP_VECTORS) {
            const int used = next_tile_rows(p->M - row, most), height = used == 1 ? 0 : (int)fr_max(used - most + 3, 1);
            (lists ? listed_tiles : tiles[vectors - 1])[height](p, &terms, row, used, strip + (row - first));
            row += used;
        }
        if (p->b_zeros) take_weight_zeros(p, strip, first, (int)(row - first));
        store_sums(p->output, strip, p->row + first, row - first, p->column, p->N);
    }
}

TILE_TABLE(WIDENING, WIDENING_TILE_ROWS);
CPU_MICROKERNEL(integer_gemm, gemm_u8_widen, WIDENING_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, tiles_WIDENING, WIDENING_TILE_ROWS, false);
}

TILE_TABLE(EVEN_BYTES, INTEGER_TILE_ROWS);
CPU_MICROKERNEL(integer_gemm, gemm_u16, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, tiles_EVEN_BYTES, INTEGER_TILE_ROWS, false);
}

#if VEC_HAS_BYTE_DOT
TILE_TABLE(DOT, INTEGER_TILE_ROWS);
CPU_MICROKERNEL(integer_gemm, gemm_u8_dot, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, tiles_DOT, INTEGER_TILE_ROWS, true);
}
#endif

#if VEC_HAS_PAIR_DOT
TILE_TABLE(SAFE_PAIRS, INTEGER_TILE_ROWS);
TILE_TABLE(SAFE_QUADS, WIDENING_TILE_ROWS);
CPU_MICROKERNEL(integer_gemm, gemm_u8_pairs, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    if (p->has_safe_quads)
        multiply_panel(p, tiles_SAFE_QUADS, WIDENING_TILE_ROWS, false);
    else
        multiply_panel(p, tiles_SAFE_PAIRS, INTEGER_TILE_ROWS, false);
}
#endif
