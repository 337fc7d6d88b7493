#include "cpu/kernels/sparse_int16.h"

#include "cpu/kernels/gemm_tile.h"
#include "cpu/vector/words.h"

#if VEC_IS_X86

// With AVX-512 the loads of B are the limit, so two rows share those that they can. With AVX2 one wide row is faster.
#if defined(CPU_BUILD_AVX512)
enum { ROWS = 2, MIN_PANELS = 1, MAX_PANELS = 2 };
#else
enum { ROWS = 1, MIN_PANELS = 4, MAX_PANELS = 6 };
#endif
enum { WIDTH = SCALED_PANEL_VECTORS * VEC_LANES, MAX_VECTORS = MAX_PANELS * SCALED_PANEL_VECTORS, LOOK_AHEAD = 4 };

typedef uvec row_sums[MAX_VECTORS];

// The compile-time parameters of a tile.
typedef struct sparse_form {
    int panels;
    bool has_vnni;
} sparse_form;

VEC_INLINE unsigned nonzero_lanes(uvec words) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_test_epi32_mask((__m512i)words, (__m512i)words);
#else
    return (unsigned)_mm256_movemask_ps((vec)(words == 0)) ^ 0xff;
#endif
}

VEC_INLINE uint64_t nonzero_bits(const uint32_t *words, int64_t count) {
    uint64_t bits = 0;
    if (count == CPU_SPARSE_MAX_WORDS) {
        VEC_UNROLL
        for (int k = 0; k < CPU_SPARSE_MAX_WORDS; k += VEC_LANES)
            bits |= (uint64_t)nonzero_lanes(uvec_load(words + k)) << k;
    } else {
        for (int k = 0; k < count; k += VEC_LANES)
            bits |= (uint64_t)nonzero_lanes((uvec)vec_load_upto((const float *)words + k, count - k)) << k;
    }
    return bits;
}

static int count_nonzero(const uint32_t *words, int64_t count) {
    return __builtin_popcountll(nonzero_bits(words, count));
}

// Adds the word of the lowest of `bits` to `rows` rows. `b` has the first of the words in each panel.
VEC_INLINE void add_word(const uint32_t *const *a, uint64_t bits, const uint32_t *const *b, row_sums *sums, int rows,
                         sparse_form form) {
    uint64_t k = (unsigned)__builtin_ctzll(bits), offset = k * WIDTH;
    __asm__("" : "+r"(offset)); // or the compiler works out several forms of each address
    uvec x[ROWS];
    VEC_FOR (r, ROWS, rows) x[r] = uvec_splat(a[r] + k);
    VEC_FOR (v, MAX_VECTORS, form.panels * SCALED_PANEL_VECTORS) {
        const uint32_t *at = b[v / SCALED_PANEL_VECTORS] + offset + v % SCALED_PANEL_VECTORS * VEC_LANES;
        if (rows == 1) {
            sums[0][v] = add_dot_words_at(sums[0][v], x[0], at, form.has_vnni);
            continue;
        }
        const uvec weights = uvec_load_in_order(at);
        VEC_FOR (r, ROWS, rows)
            sums[r][v] = form.has_vnni ? add_dot_words_vnni(sums[r][v], x[r], weights)
                                       : add_dot_words(sums[r][v], x[r], weights);
    }
}

VEC_INLINE void add_words(const uint32_t *const *a, uint64_t bits, const uint32_t *const *b, row_sums *sums, int rows,
                          sparse_form form) {
    for (; bits; bits &= bits - 1) add_word(a, bits, b, sums, rows, form);
}

// A word that both rows have is limited by the multipliers, and any other by the loads, so the two kinds take turns.
VEC_INLINE void add_pair(const uint32_t *const *a, const uint64_t *bits, const uint32_t *const *b, row_sums *sums,
                         sparse_form form) {
    const int last = ROWS - 1;
    uint64_t both = bits[0] & bits[last], first = bits[0] ^ both, second = bits[last] ^ both;
    for (; both && first && second; both &= both - 1, first &= first - 1, second &= second - 1) {
        add_word(a, first, b, sums, 1, form);
        add_word(a + last, second, b, sums + last, 1, form);
        add_word(a, both, b, sums, ROWS, form);
    }
    add_words(a, first, b, sums, 1, form);
    add_words(a + last, second, b, sums + last, 1, form);
    add_words(a, both, b, sums, ROWS, form);
}

VEC_INLINE void prefetch_lines(const void *first, int64_t offset, int count) {
    uintptr_t address = (uintptr_t)first + offset * sizeof(float);
    __asm__("" : "+r"(address)); // or the compiler keeps an offset for each line, and spills them
    VEC_UNROLL
    for (int i = 0; i < count; i += LINE_FLOATS) vec_prefetch_l1(address + i * sizeof(float));
}

VEC_INLINE void store_row(const cpu_sparse_words *p, int64_t row, const uint32_t *const *b, row_sums sums,
                          sparse_form form) {
    static const float zeros[MAX_VECTORS * VEC_LANES];
    const int vectors = form.panels * SCALED_PANEL_VECTORS;
    const int64_t scales = -(CPU_PANEL_HEADERS + p->first_word) * WIDTH;
    float *c = p->c + row * p->c_stride;
    const float *initial = p->accumulate ? c : p->bias ? p->bias : zeros;
    const vec scale = (vec)uvec_splat(p->a + p->row_offsets[row]);
    vec totals[MAX_VECTORS];
    VEC_FOR (v, MAX_VECTORS, vectors) {
        const uint32_t *at = b[v / SCALED_PANEL_VECTORS] + scales + v % SCALED_PANEL_VECTORS * VEC_LANES;
        totals[v] = vec_fma(vec_from_int((ivec)sums[v]) * (vec)uvec_load(at), scale, vec_load(initial + v * VEC_LANES));
    }
    if (p->epilogue.residual) {
        const float *residual = p->epilogue.residual + row * p->epilogue.residual_stride;
        prefetch_lines(residual, LOOK_AHEAD * p->epilogue.residual_stride, vectors * VEC_LANES);
        VEC_FOR (v, MAX_VECTORS, vectors) totals[v] += vec_load(residual + v * VEC_LANES);
    }
    if (p->epilogue.activation.kind == FR_ACT_CLAMP) {
        const vec low = vec_splat(p->epilogue.activation.alpha), high = vec_splat(p->epilogue.activation.beta);
        VEC_FOR (v, MAX_VECTORS, vectors) totals[v] = vec_clamp(totals[v], low, high);
    }
    VEC_FOR (v, MAX_VECTORS, vectors) vec_store(c + v * VEC_LANES, totals[v]);
}

VEC_INLINE const uint32_t *words_of(const cpu_sparse_words *p, int64_t row) {
    return p->a + p->row_offsets[fr_min(row, p->M - 1)] + CPU_HEADER_WORDS + p->first_word;
}

// `bits` has those of the tile's rows, and is left with the next tile's. Finding them early hides their latency.
VEC_INLINE void multiply_tile(const cpu_sparse_words *p, int64_t row, const uint32_t *const *b, uint64_t *bits,
                              int rows, sparse_form form) {
    row_sums sums[ROWS];
    const uint32_t *a[ROWS];
    uint64_t own[ROWS];
    VEC_FOR (r, ROWS, rows) {
        a[r] = words_of(p, row + r);
        __asm__("" : "+r"(a[r]));
        own[r] = bits[r];
        bits[r] = nonzero_bits(words_of(p, row + rows + r), p->words);
        prefetch_lines(words_of(p, row + r + LOOK_AHEAD), -CPU_HEADER_WORDS, CPU_SPARSE_MAX_WORDS + LINE_FLOATS);
        prefetch_lines(p->c, (row + rows + r) * p->c_stride, form.panels * WIDTH);
        VEC_FOR (v, MAX_VECTORS, form.panels * SCALED_PANEL_VECTORS) sums[r][v] = (uvec){0};
    }
    if (rows == 1)
        add_words(a, own[0], b, sums, 1, form);
    else
        add_pair(a, own, b, sums, form);
    VEC_FOR (r, ROWS, rows) store_row(p, row + r, b, sums[r], form);
}

// Works on a copy of the arguments, which the stores cannot alias.
VEC_INLINE void multiply_rows(const cpu_sparse_words p, sparse_form form) {
    if (form.panels < MIN_PANELS || form.panels > MAX_PANELS) return;
    const uint32_t *b[MAX_PANELS];
    VEC_FOR (i, MAX_PANELS, form.panels) {
        b[i] = p.b + i * p.panel_stride + (CPU_PANEL_HEADERS + p.first_word) * WIDTH;
        __asm__("" : "+r"(b[i]));
    }
    const uintptr_t ahead = (uintptr_t)p.prefetch - (uintptr_t)b[0];
    const int64_t prefetch_words_per_row = fr_ceil_div((CPU_PANEL_HEADERS + p.words) * WIDTH, p.M);
    uint64_t bits[ROWS];
    VEC_FOR (r, ROWS, ROWS) bits[r] = nonzero_bits(words_of(&p, r), p.words);
    int64_t row = 0;
    for (int64_t prefetched = 0; row + ROWS <= p.M; row += ROWS) {
        for (; prefetched < (row + ROWS) * prefetch_words_per_row; prefetched += LINE_FLOATS) {
            VEC_FOR (i, MAX_PANELS, form.panels)
                prefetch_weights((uintptr_t)b[i] + ahead + prefetched * sizeof(uint32_t));
        }
        multiply_tile(&p, row, b, bits, ROWS, form);
    }
    if (ROWS > 1 && row < p.M) multiply_tile(&p, row, b, bits, 1, form);
}

// One function for each width and kind, which keeps each small enough for good register allocation.
#define EACH_WIDTH(X) X(1) X(2) X(4) X(5) X(6)
#define DEFINE_WIDTH(panels)                                    \
    static void plain_##panels(const cpu_sparse_words *block) { \
        multiply_rows(*block, (sparse_form){panels, false});    \
    }                                                           \
    static void vnni_##panels(const cpu_sparse_words *block) {  \
        multiply_rows(*block, (sparse_form){panels, true});     \
    }
#define LIST_WIDTH(panels) [panels] = {plain_##panels, vnni_##panels},
EACH_WIDTH(DEFINE_WIDTH)
static cpu_sparse_words_fn *const widths[][2] = {EACH_WIDTH(LIST_WIDTH)};

static void multiply(const cpu_sparse_words *block) {
    widths[block->panels][false](block);
}

static void multiply_vnni(const cpu_sparse_words *block) {
    widths[block->panels][true](block);
}

const cpu_sparse_int16_kernels CPU_KERNELS(sparse_int16) = {SCALED_PANEL_VECTORS, MIN_PANELS, MAX_PANELS,
                                                            count_nonzero,        multiply,   multiply_vnni};
#else
const cpu_sparse_int16_kernels CPU_KERNELS(sparse_int16) = {0};
#endif
