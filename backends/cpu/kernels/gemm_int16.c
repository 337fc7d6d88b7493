// The micro-kernels of the block-scaled int16 GEMM.
#include "cpu/kernels/scaled_faintest.h"

#define SCALED_DEPTH 2
#define SCALED_BLOCK INT16_BLOCK
#define SCALED_PADDING 2
#define SCALED_GROUP GROUP_WORDS
#define SCALED_IS_ROTATED 0
#include "cpu/kernels/scaled_tiles.h"

enum { PLAIN, VNNI, WINOGRAD };

// Winograd's inner product is for AMD's processors, of which those with AVX-512 have VNNI and the others do not.
VEC_INLINE uvec add_dot(uvec sum, uvec words, uvec pairs, int method) {
    const bool has_vnni = method == VNNI || (method == WINOGRAD && VEC_HAS_VNNI);
    return has_vnni ? add_dot_words_vnni(sum, words, pairs) : add_dot_words(sum, words, pairs);
}

VEC_INLINE uvec start_sums(const uint32_t *row_correction, const uint32_t *column_corrections, int method) {
    return method == WINOGRAD ? uvec_splat(row_correction) + uvec_load(column_corrections) : (uvec){0};
}

VEC_INLINE void add_word(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, scaled_form form) {
    uvec weights[SCALED_PANEL_VECTORS];
    VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) weights[v] = uvec_load_in_order(b + v * VEC_LANES);
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        uvec x = uvec_splat_in_order(a[r] + at);
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) sums[r][v] = add_dot(sums[r][v], x, weights[v], form.method);
    }
}

VEC_INLINE void add_word_pair(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b,
                              scaled_form form) {
    uvec b0[SCALED_PANEL_VECTORS], b1[SCALED_PANEL_VECTORS];
    VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) {
        b0[v] = uvec_load_in_order(b + v * VEC_LANES);
        b1[v] = uvec_load_in_order(b + (form.vectors + v) * VEC_LANES);
    }
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        uvec a0 = uvec_splat_in_order(a[r] + at), a1 = uvec_splat_in_order(a[r] + at + 1);
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
            sums[r][v] = add_dot(sums[r][v], add_i16_in_order(a0, b1[v]), add_i16_in_order(a1, b0[v]), form.method);
    }
}

VEC_INLINE void add_words(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, int count,
                          scaled_form form) {
    const int paired = form.method == WINOGRAD && count == GROUP_WORDS ? PAIRED_WORDS : 0;
    VEC_FOR (i, GROUP_WORDS, count) {
        if (i >= paired)
            add_word(sums, a, at + i, b + i * form.vectors * VEC_LANES, form);
        else if (i % 2 == 0)
            add_word_pair(sums, a, at + i, b + i * form.vectors * VEC_LANES, form);
    }
}

VEC_INLINE float row_element(const uint32_t *words, int64_t index) {
    int16_t element;
    memcpy(&element, (const char *)words + index * (int64_t)sizeof element, sizeof element);
    return element;
}

static void add_remainder(cpu_block_header header, int64_t length, const uint32_t *b, const uint8_t *faintest,
                          int64_t width, float *sums) {
    const float *remainder = header.remainder;
    for (int64_t first = 0; first < length; first += VEC_LANES) {
        for (unsigned bits = vec_nonzero_bits(vec_load_upto(remainder + first, length - first)); bits;
             bits &= bits - 1) {
            const int64_t k = first + __builtin_ctz(bits);
            const uint32_t *words = b + (CPU_PANEL_HEADERS + k / 2) * width;
            for (int64_t n = 0; n < width; n += VEC_LANES) {
                vec weights = vec_from_int(half_of_pairs(uvec_load(words + n), (int)(k % 2)));
                // An infinity needs only the sign, which an entry could lose by underflow.
                for (int i = 0; i < FAINTEST_COUNT && isfinite(remainder[k]); i++)
                    weights = with_entries(weights, k, faintest + width * ENTRY_BYTES * i + n, width);
                weights *= (vec)uvec_load(b + n);
                vec_store(sums + n, vec_fma(weights, vec_splat(remainder[k]), vec_load(sums + n)));
            }
        }
    }
}

SCALED_KERNEL(s16, SCALED_TILE_ROWS, PLAIN)
#if VEC_IS_X86
SCALED_KERNEL(s16_vnni, SCALED_TILE_ROWS, VNNI)
#endif
#if defined(SCALED_WINOGRAD_TILE_ROWS)
SCALED_KERNEL(s16_winograd, SCALED_WINOGRAD_TILE_ROWS, WINOGRAD)
#endif
