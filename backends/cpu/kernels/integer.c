#include "cpu/kernels/integer.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/bytes.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/functions.h"

#define PANEL_WIDTH (INTEGER_PANEL_VECTORS * VEC_LANES)

// A widened A takes two passes over K, one for each plane.
typedef enum method { WIDENING, VNNI, SAFE_PAIRS, EVEN_BYTES, ODD_BYTES } method;

typedef uvec tile_sums[INTEGER_TILE_ROWS][INTEGER_PANEL_VECTORS];

// What every row of the panel shares.
typedef struct panel_terms {
    uvec initial[INTEGER_PANEL_VECTORS];
    const cpu_gemm_kernels *floats;
    uintptr_t prefetch, prefetch_step;
} panel_terms;

VEC_INLINE vec quantise_value(cpu_quantiser q, vec value) { // NaN gives the lowest
    vec quotient = q.inverse != 0 ? value * q.inverse : value / q.scale;
    return vec_min(vec_max(vec_round(quotient) + q.zero, vec_splat(q.lowest)), vec_splat(q.highest));
}

// Returns a * b in a form that the compiler cannot contract with a following addition.
VEC_INLINE vec rounded_product(vec a, float b) {
    return vec_fma(a, vec_splat(b), vec_zero());
}

// A tile that is to be stored: its int32 sums, or floats that have been through the epilogue if `values` is not NULL.
typedef struct tile_source {
    uvec (*sums)[INTEGER_PANEL_VECTORS];
    const float *values;
    int64_t row;
    int rows;
} tile_source;

// Stores one vector's width of the tile, from column `n` on.
VEC_INLINE void store_strip(const cpu_integer_gemm *p, tile_source tile, int64_t n, int64_t left,
                            cpu_integer_output result) {
    const cpu_quantised_add *addition = &p->addition;
    vec scale = p->scale ? vec_load(p->scale + n) : vec_splat(1), bias = p->bias ? vec_load(p->bias + n) : vec_zero();
    for (int r = 0; r < tile.rows; r++) {
        int64_t at = (tile.row + r) * p->c_stride + n;
        uvec sum = tile.sums[r][n / VEC_LANES];
        vec x = tile.values ? vec_load(tile.values + r * PANEL_WIDTH + n)
                            : vec_fma(__builtin_convertvector((ivec)sum, vec), scale, bias);
        if (result == CPU_OUT_INT32 || result == CPU_OUT_FLOAT) {
            vec_store_upto((float *)p->c + at, result == CPU_OUT_INT32 ? (vec)sum : x, left);
            continue;
        }
        x = quantise_value(p->quantiser, x);
        if (result == CPU_OUT_QUANTISED_SUM) {
            const uint8_t *addend = addition->addend + (tile.row + r) * addition->stride + n;
            vec other = vec_load_bytes_upto(addend, addition->is_signed, left) - addition->zero;
            x = quantise_value(addition->quantiser,
                               rounded_product(x, addition->own_scale) + rounded_product(other, addition->scale));
        }
        vec_store_bytes_upto((uint8_t *)p->c + at, x, left);
    }
}

VEC_INLINE void store_as(const cpu_integer_gemm *shared, tile_source tile, cpu_integer_output result) {
    const cpu_integer_gemm p = *shared; // a copy that stores of bytes cannot alias
    int64_t n = 0;
    for (; n + VEC_LANES <= p.N; n += VEC_LANES) store_strip(&p, tile, n, VEC_LANES, result);
    if (n < p.N) store_strip(&p, tile, n, p.N - n, result);
}

VEC_INLINE void store_quantised(const cpu_integer_gemm *p, tile_source tile) {
    if (p->result == CPU_OUT_QUANTISED)
        store_as(p, tile, CPU_OUT_QUANTISED);
    else
        store_as(p, tile, CPU_OUT_QUANTISED_SUM);
}

// With an activation or a residual, the tile is written to the stack as floats, goes through the float GEMM's epilogue
// there, and is then quantised.
static void store_quantised_after_epilogue(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats,
                                           const cpu_epilogue *epilogue, tile_source tile) {
    float stage[INTEGER_TILE_ROWS * PANEL_WIDTH];
    cpu_integer_gemm staging = {
        .N = fr_round_up(p->N, VEC_LANES), .scale = p->scale, .bias = p->bias, .c = stage, .c_stride = PANEL_WIDTH};
    store_as(&staging, (tile_source){tile.sums, .rows = tile.rows}, CPU_OUT_FLOAT);
    floats->epilogue(epilogue, stage, PANEL_WIDTH, tile.rows, p->N);
    tile.values = stage;
    store_quantised(p, tile);
}

static __attribute__((noinline)) void store_tile(const cpu_integer_gemm *p, const panel_terms *terms, int64_t row,
                                                 tile_sums sums, int rows) {
    for (int64_t n = 0; p->b_zeros && n < p->N; n += VEC_LANES)
        for (int r = 0; r < rows; r++)
            sums[r][n / VEC_LANES] -= uvec_load(p->b_zeros + n) * (uint32_t)p->row_sums[row + r];
    const tile_source tile = {sums, NULL, row, rows};
    cpu_epilogue epilogue = p->epilogue;
    bool has_epilogue = epilogue.residual || epilogue.activation.kind != FR_ACT_IDENTITY;
    if (epilogue.residual) epilogue.residual += row * epilogue.residual_stride;
    if (p->result == CPU_OUT_INT32) {
        store_as(p, tile, CPU_OUT_INT32);
    } else if (p->result == CPU_OUT_FLOAT) {
        store_as(p, tile, CPU_OUT_FLOAT);
        if (has_epilogue)
            terms->floats->epilogue(&epilogue, (float *)p->c + row * p->c_stride, p->c_stride, rows, p->N);
    } else if (has_epilogue) {
        store_quantised_after_epilogue(p, terms->floats, &epilogue, tile);
    } else {
        store_quantised(p, tile);
    }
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
            if (how == VNNI)
                sums[r][v] = add_dot_u8s8(sums[r][v], word, words[v]);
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
    store_tile(p, terms, row, stored, used);
}

VEC_INLINE void multiply_width(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats, int vectors, method how) {
    if (vectors > INTEGER_PANEL_VECTORS) return;
    const int rows = how == WIDENING ? WIDENING_TILE_ROWS : INTEGER_TILE_ROWS;
    panel_terms terms = {.floats = floats, .prefetch = (uintptr_t)p->prefetch};
    terms.prefetch_step = fr_min(LINE_BYTES, fr_ceil_div(vectors * (int64_t)sizeof(uvec), fr_ceil_div(p->M, rows)));
    for (int v = 0; v < vectors; v++) {
        terms.initial[v] = uvec_load(p->column_sums + v * VEC_LANES) * -(uint32_t)p->a_zero;
        if (p->int_bias) terms.initial[v] += uvec_load(p->int_bias + v * VEC_LANES);
    }
    for (int64_t row = 0; row < p->M; row += rows) {
        int used = (int)fr_min(rows, p->M - row);
        if (used == 1)
            multiply_tile(p, &terms, row, 1, 1, vectors, how);
        else if (used <= rows - 2)
            multiply_tile(p, &terms, row, used, rows - 2, vectors, how);
        else
            multiply_tile(p, &terms, row, used, rows, vectors, how);
    }
}

VEC_INLINE void multiply_panel(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats, method how) {
    switch (fr_ceil_div(p->N, VEC_LANES)) {
    case 1: multiply_width(p, floats, 1, how); break;
    case 2: multiply_width(p, floats, 2, how); break;
    case 3: multiply_width(p, floats, 3, how); break;
    default: multiply_width(p, floats, 4, how); break;
    }
}

CPU_MICROKERNEL(integer_gemm, gemm_u8_widen, WIDENING_TILE_ROWS, INTEGER_PANEL_VECTORS)
(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats) {
    multiply_panel(p, floats, WIDENING);
}

#if VEC_HAS_VNNI
CPU_MICROKERNEL(integer_gemm, gemm_u8_vnni, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)
(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats) {
    multiply_panel(p, floats, VNNI);
}
#endif

#if VEC_HAS_PAIR_DOT
CPU_MICROKERNEL(integer_gemm, gemm_u8_pairs, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)
(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats) {
    multiply_panel(p, floats, SAFE_PAIRS);
}
#endif

CPU_MICROKERNEL(integer_gemm, gemm_u16, INTEGER_TILE_ROWS, INTEGER_PANEL_VECTORS)
(const cpu_integer_gemm *p, const cpu_gemm_kernels *floats) {
    multiply_panel(p, floats, EVEN_BYTES);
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
