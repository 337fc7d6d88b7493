#include "cpu/kernels/integer.h"

#include "cpu/kernels/integer_parts.h"

// A widened A takes two passes over K, one for each plane.
typedef enum method { WIDENING, DOT, SAFE_PAIRS, EVEN_BYTES, ODD_BYTES } method;

typedef row_sums tile_sums[INTEGER_TILE_ROWS];

// What every row of the panel shares.
typedef struct panel_terms {
    row_sums initial;
    uintptr_t prefetch, prefetch_step;
} panel_terms;

static __attribute__((noinline)) void take_weight_zeros(const cpu_integer_gemm *p, tile_sums sums, int64_t row,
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
                sums[r][v] = add_dot_bytes(sums[r][v], word, words[v]);
            else if (how == SAFE_PAIRS)
                sums[r][v] = add_dot_safe_pairs(sums[r][v], word, words[v]);
            else
                sums[r][v] += dot_i16_pairs(x.even, wide[v].even) + dot_i16_pairs(x.odd, wide[v].odd);
        }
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
    for (int64_t run = 0; run < p->runs; run++) {
        int64_t k = p->run_offsets[run] + (how == ODD_BYTES ? p->odd_plane : 0), end = k + p->words * CPU_WORD_BYTES;
        for (; k < end; k += CPU_WORD_BYTES, b += vectors * sizeof(uvec), prefetch += prefetch_step) {
            if (how != ODD_BYTES) vec_prefetch(prefetch);
            if (how == EVEN_BYTES || how == ODD_BYTES)
                add_plane_words(sums, a, k, b, rows, vectors, how == ODD_BYTES);
            else
                add_words(sums, a, k, b, rows, vectors, how);
        }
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
VEC_INLINE void multiply_tile(const cpu_integer_gemm *p, panel_terms *terms, int64_t row, int used, int rows,
                              int vectors, method how) {
    tile_sums sums, stored;
    const uint8_t *a[INTEGER_TILE_ROWS];
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = p->a + p->row_offsets[row + fr_min(r, used - 1)];
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = terms->initial[v];
    }
    accumulate(p, terms, sums, a, rows, vectors, how);
    if (how == EVEN_BYTES) accumulate(p, terms, sums, a, rows, vectors, ODD_BYTES);
    if (how == SAFE_PAIRS) add_outliers(p, sums, a, rows, vectors);
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) stored[r][v] = sums[r][v];
    }
    if (p->b_zeros) take_weight_zeros(p, stored, row, used);
    store_sums(p->output, stored, p->row + row, used, p->column, p->N);
}

VEC_INLINE void multiply_width(const cpu_integer_gemm *p, int vectors, method how) {
    if (vectors > INTEGER_PANEL_VECTORS) return;
    const int rows = how == WIDENING ? WIDENING_TILE_ROWS : INTEGER_TILE_ROWS;
    panel_terms terms = {.prefetch = (uintptr_t)p->prefetch};
    terms.prefetch_step = fr_min(LINE_BYTES, fr_ceil_div(vectors * (int64_t)sizeof(uvec), fr_ceil_div(p->M, rows)));
    const uint32_t a_zero = (uint32_t)p->a_zero - (how == DOT ? DOT_BYTES_OFFSET : 0);
    for (int v = 0; v < vectors; v++) {
        terms.initial[v] = uvec_load(p->column_sums + v * VEC_LANES) * -a_zero;
        if (p->int_bias) terms.initial[v] += uvec_load(p->int_bias + v * VEC_LANES);
    }
    for (int64_t row = 0, used; row < p->M; row += used) {
        used = next_tile_rows(p->M - row, rows);
        if (used == rows)
            multiply_tile(p, &terms, row, rows, rows, vectors, how);
        else if (used == rows - 1)
            multiply_tile(p, &terms, row, rows - 1, rows - 1, vectors, how);
        else if (used > 1)
            multiply_tile(p, &terms, row, (int)used, rows - 2, vectors, how);
        else
            multiply_tile(p, &terms, row, 1, 1, vectors, how);
    }
}

VEC_INLINE void multiply_panel(const cpu_integer_gemm *p, method how) {
    switch (fr_ceil_div(p->N, VEC_LANES)) {
    case 1: multiply_width(p, 1, how); break;
    case 2: multiply_width(p, 2, how); break;
    case 3: multiply_width(p, 3, how); break;
    default: multiply_width(p, 4, how); break;
    }
}

CPU_MICROKERNEL(integer_gemm, gemm_u8_widen, WIDENING_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, WIDENING);
}

#if VEC_HAS_BYTE_DOT
CPU_MICROKERNEL(integer_gemm, gemm_u8_dot, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, DOT);
}
#endif

#if VEC_HAS_PAIR_DOT
CPU_MICROKERNEL(integer_gemm, gemm_u8_pairs, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, SAFE_PAIRS);
}
#endif

CPU_MICROKERNEL(integer_gemm, gemm_u16, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)(const cpu_integer_gemm *p) {
    multiply_panel(p, EVEN_BYTES);
}

static void widen_bytes(const uint8_t *restrict source, uint16_t *restrict even, uint16_t *restrict odd,
                        int64_t pairs) {
    VEC_LOOP
    for (int64_t i = 0; i < pairs; i++) {
        even[i] = source[2 * i];
        odd[i] = source[2 * i + 1];
    }
}

static int32_t sum_bytes(const uint8_t *bytes, int64_t count) {
    const uvec ones = (uvec){0} + 0x01010101u;
    uvec sums = {0};
    int64_t i = 0;
    for (; i + (int64_t)sizeof(uvec) <= count; i += sizeof(uvec)) {
        wide_bytes wide = widen_unsigned(uvec_load(bytes + i));
        sums += dot_i16_pairs(wide.even + wide.odd, widen_unsigned(ones).even);
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < VEC_LANES; lane++) sum += sums[lane];
    for (; i < count; i++) sum += bytes[i];
    return (int32_t)sum;
}

static void xor_bytes(const uint8_t *source, uint8_t *target, int64_t count, uint8_t mask) {
    VEC_LOOP
    for (int64_t i = 0; i < count; i++) target[i] = source[i] ^ mask;
}

const cpu_integer_kernels CPU_KERNELS(integer) = {widen_bytes, sum_bytes, xor_bytes};
