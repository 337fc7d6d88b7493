// The micro-kernels for 8-bit A and low-bit B. A tile has two sets of sums: integers for the current chunk of K, and
// floats to which those are added, times the scales of their row and column. The weights are unpacked in registers,
// once for all the rows of a tile. The integer sums are exact, so every method gives the same answer.
#include "cpu/kernels/lowbit_panel.h"

#define VECTORS LOWBIT_PANEL_VECTORS
#define WORD_ROW_BYTES (VECTORS * (int)sizeof(uvec))
#define HALF_WORDS 4 // words of A in half a chunk
#define LOW_NIBBLES 0x0f0f0f0fu

typedef enum dot_method {
    BY_DOT,   // one instruction adds four products to a 32-bit sum: x86's VNNI, or Arm's dot product
    BY_PAIRS, // x86's vpmaddubsw, whose 16-bit sums cannot overflow within a chunk if the weights have 4 bits
    BY_WIDENING,
} dot_method;

// The compile-time parameters of a tile. Each combination is inlined as code of its own.
typedef struct tile_form {
    int rows, bits;
    dot_method method;
} tile_form;

// BY_PAIRS takes 8-bit weights in two passes, a nibble at a time.
typedef enum weight_part { WHOLE, LOW, HIGH } weight_part;

typedef uvec tile_sums[LOWBIT_TILE_ROWS][VECTORS];

// Arm's instruction takes signed weights. Flipping the top bit centres 8-bit ones, so their sums start from 0.
VEC_INLINE bool centres_weights(tile_form form) {
    return !VEC_HAS_PAIR_DOT && form.method == BY_DOT && form.bits == 8;
}

// The weights that go with word number `word` of a chunk of A, as bytes.
VEC_INLINE uvec load_weights(const char *words, int word, int v, weight_part part, tile_form form) {
    if (form.bits == 4) part = word % 2 ? HIGH : LOW;
    uvec stored = uvec_load(words + word * form.bits / 8 * WORD_ROW_BYTES + v * sizeof(uvec));
    if (centres_weights(form)) return stored ^ 0x80808080u;
    return part == WHOLE ? stored : (part == HIGH ? stored >> 4 : stored) & LOW_NIBBLES;
}

VEC_INLINE uvec add_products(uvec sum, uvec weights, const int8_t *values, int word, dot_method method) {
    (void)method;
#if VEC_HAS_PAIR_DOT
    uvec four = uvec_splat(values + 4 * word);
    if (method == BY_DOT) return add_dot_vnni(sum, weights, four);
    return word ? add_byte_pairs(sum, weights, four) : byte_pairs(weights, four);
#else
#if defined(CPU_BUILD_NEON)
    if (method == BY_DOT) return add_dot_lane(sum, weights, uvec_load(values + word / 4 * sizeof(uvec)), word % 4);
#endif
    return add_dot_u8s8(sum, weights, uvec_splat(values + 4 * word));
#endif
}

VEC_INLINE void add_half(tile_sums sums, const cpu_lowbit_chunk *a, const char *words, int half, weight_part part,
                         tile_form form) {
    VEC_UNROLL
    for (int word = half * HALF_WORDS; word < (half + 1) * HALF_WORDS; word++) {
        uvec weights[VECTORS];
        VEC_UNROLL
        for (int v = 0; v < VECTORS; v++) weights[v] = load_weights(words, word, v, part, form);
        VEC_UNROLL
        for (int r = 0; r < form.rows; r++) {
            VEC_UNROLL
            for (int v = 0; v < VECTORS; v++)
                sums[r][v] = add_products(sums[r][v], weights[v], a[r].values, word, form.method);
        }
    }
}

// The products of one chunk of each row with the centred weights.
VEC_INLINE void sum_chunk(tile_sums sums, const cpu_lowbit_chunk *a, const char *words, bool whole, tile_form form) {
    VEC_UNROLL
    for (int i = 0; i < form.rows * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] =
            centres_weights(form) || form.method == BY_PAIRS ? (uvec){0} : uvec_splat(&a[i / VECTORS].start);
    if (form.method != BY_PAIRS) {
        add_half(sums, a, words, 0, WHOLE, form);
        if (whole) add_half(sums, a, words, 1, WHOLE, form);
        return;
    }
    tile_sums pairs = {0};
    VEC_UNROLL
    for (int pass = 0; pass < form.bits / 4; pass++) {
        // Otherwise the compiler keeps what the first pass loaded for the second, by spilling all of it.
        if (pass) __asm__("" : "+r"(a), "+r"(words));
        add_half(pairs, a, words, 0, pass ? HIGH : LOW, form);
        if (whole) add_half(pairs, a, words, 1, pass ? HIGH : LOW, form);
        VEC_UNROLL
        for (int i = 0; i < form.rows * VECTORS; i++) {
            int r = i / VECTORS, v = i % VECTORS;
            uvec wide = dot_i16_pairs((i16_vec)pairs[r][v], (i16_vec){0} + (int16_t)(pass ? 16 : 1));
            sums[r][v] = wide + (pass ? sums[r][v] : uvec_splat(&a[r].start));
        }
    }
}

VEC_INLINE void add_scaled(vec totals[][VECTORS], tile_sums sums, const cpu_lowbit_chunk *a, const vec *scales,
                           const vec *offsets, int rows) {
    VEC_UNROLL
    for (int i = 0; i < rows * VECTORS; i++) {
        int r = i / VECTORS, v = i % VECTORS;
        vec sum = __builtin_convertvector((ivec)sums[r][v], vec);
        if (offsets) sum = vec_fma(vec_splat(a[r].sum), offsets[v], sum);
        totals[r][v] = vec_fma(sum, vec_splat(a[r].scale) * scales[v], totals[r][v]);
    }
}

VEC_INLINE void multiply_tile(const cpu_lowbit_gemm *p, int64_t row, prefetcher *shared, bool has_offsets,
                              tile_form form) {
    if (form.rows > LOWBIT_TILE_ROWS) return;
    const bool whole = p->form.block_k >= CPU_CHUNK_K;
    const int64_t block_chunks = cpu_chunks_in_block(&p->form), chunks = p->blocks * block_chunks;
    const int64_t chunk_bytes = (whole ? 2 : 1) * HALF_WORDS * form.bits / 8 * WORD_ROW_BYTES;
    const cpu_lowbit_chunk *a = p->chunks + row * chunks;
    const char *at = p->b;
    prefetcher ahead = *shared;
    vec totals[LOWBIT_TILE_ROWS][VECTORS], scales[VECTORS] = {0}, offsets[VECTORS] = {0};
    VEC_UNROLL
    for (int i = 0; i < form.rows * VECTORS; i++) totals[i / VECTORS][i % VECTORS] = bias_vector(p, i % VECTORS);
    for (int64_t chunk = 0; chunk < chunks; chunk++, a += form.rows, at += chunk_bytes) {
        if (!(chunk & (block_chunks - 1))) {
            at = load_scales(p->form.scale_type, at, scales, VECTORS);
            if (has_offsets) at = load_scales(p->form.scale_type, at, offsets, VECTORS);
        }
        prefetch_some(&ahead);
        tile_sums sums;
        sum_chunk(sums, a, at, whole, form);
        add_scaled(totals, sums, a, scales, has_offsets ? offsets : NULL, form.rows);
    }
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) store_row(p, row + r, totals[r], VECTORS);
    *shared = ahead;
}

VEC_INLINE void multiply_tiles(const cpu_lowbit_gemm *p, int bits, bool has_offsets, dot_method method) {
    prefetcher ahead = start_prefetching(p, fr_ceil_div(p->M, LOWBIT_TILE_ROWS), cpu_chunks_in_block(&p->form));
    for (int64_t row = 0; row < p->M; row += LOWBIT_TILE_ROWS) {
        switch (fr_min(p->M - row, LOWBIT_TILE_ROWS)) {
        case 1: multiply_tile(p, row, &ahead, has_offsets, (tile_form){1, bits, method}); break;
        case 2: multiply_tile(p, row, &ahead, has_offsets, (tile_form){2, bits, method}); break;
        case 3: multiply_tile(p, row, &ahead, has_offsets, (tile_form){3, bits, method}); break;
        case 4: multiply_tile(p, row, &ahead, has_offsets, (tile_form){4, bits, method}); break;
        case 5: multiply_tile(p, row, &ahead, has_offsets, (tile_form){5, bits, method}); break;
        default: multiply_tile(p, row, &ahead, has_offsets, (tile_form){6, bits, method}); break;
        }
    }
}

#define DEFINE_METHOD(name, method)                                                      \
    VEC_INLINE void name##_tiles(const cpu_lowbit_gemm *p, int bits, bool has_offsets) { \
        multiply_tiles(p, bits, has_offsets, method);                                    \
    }                                                                                    \
    LOWBIT_MICROKERNEL(name, LOWBIT_TILE_ROWS, LOWBIT_PANEL_VECTORS, name##_tiles)

#if VEC_HAS_PAIR_DOT
DEFINE_METHOD(lowbit_pairs, BY_PAIRS)
#else
DEFINE_METHOD(lowbit_widen, BY_WIDENING)
#endif
#if VEC_HAS_PAIR_DOT || defined(CPU_BUILD_NEON)
DEFINE_METHOD(lowbit_dot, BY_DOT)
#endif
