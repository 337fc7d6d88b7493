// The micro-kernels of the block-scaled int8 GEMM. They all get the same sums; scaled_int8.h says why.
//
//   s8_dot     One instruction multiplies four bytes and adds them to a sum: vpdpbusd or sdot.
//   s8_sets    Sums a set in 16 bits, and then widens that. On x86 it takes 5 multiplications for four words.
//   s8_words   Widens the products of each word, which takes 8 there.
#include "cpu/kernels/scaled_int8.h"

#define SCALED_DEPTH 4
#define SCALED_BLOCK INT8_BLOCK
#define SCALED_PADDING INT8_HALF
#define SCALED_GROUP SET_WORDS
#define SCALED_IS_ROTATED 1
#include "cpu/kernels/scaled_tiles.h"

enum { DOT, SETS, WORDS };

VEC_INLINE uvec start_sums(const uint32_t *row_correction, const uint32_t *column_corrections, int method) {
    (void)row_correction;
    return VEC_IS_X86 && method != SETS ? uvec_load(column_corrections) : (uvec){0};
}

static void add_remainder(cpu_block_header header, int64_t length, const uint32_t *b, const uint8_t *faintest,
                          int64_t width, float *sums) {
    (void)faintest;
    add_int8_remainder(header, length, b, width, sums);
}

VEC_INLINE uvec add_products(uvec sum, uvec x, uvec weights, int method) {
#if VEC_IS_X86
    return method == WORDS ? add_dot_safe_pairs(sum, x, weights) : add_dot_vnni_in_order(sum, x, weights);
#else
    (void)method;
    const wide_bytes a = widen_signed(x), b = widen_signed(weights);
    return sum + dot_i16_pairs(a.even, b.even) + dot_i16_pairs(a.odd, b.odd);
#endif
}

VEC_INLINE void add_word(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, scaled_form form) {
    uvec weights[SCALED_PANEL_VECTORS];
    VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) weights[v] = uvec_load_in_order(b + v * VEC_LANES);
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        const uvec x = uvec_splat_in_order(a[r] + at);
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
            sums[r][v] = add_products(sums[r][v], x, weights[v], form.method);
    }
}

#if VEC_IS_X86
// Adds the two 16-bit halves of each lane to its sum.
VEC_INLINE uvec add_halves(uvec sum, uvec halves, uvec ones) {
    __asm__ volatile("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sum), "+v"(halves) : "v"(ones));
    return sum;
}

// A set's sum wraps while it includes A's offset, and is exact once its correction has been added.
VEC_INLINE void add_sets(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, scaled_form form) {
    static const uint32_t two_ones = 0x00010001;
    const uint32_t *corrections = (const uint32_t *)(form.context + (uintptr_t)b / SET_WORDS);
    integer_sums sets;
    VEC_FOR (i, SET_WORDS, SET_WORDS) {
        uvec weights[SCALED_PANEL_VECTORS];
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
            weights[v] = uvec_load_in_order(b + (i * form.vectors + v) * VEC_LANES);
        VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
            const uvec x = uvec_splat_in_order(a[r] + at + i);
            VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
                sets[r][v] = i ? add_byte_pairs(sets[r][v], x, weights[v]) : byte_pairs(x, weights[v]);
        }
    }
    const uvec ones = uvec_splat_in_order(&two_ones);
    VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) {
        const uvec correction = uvec_load_in_order(corrections + v * VEC_LANES);
        VEC_FOR (r, SCALED_TILE_ROWS, form.rows)
            sums[r][v] = add_halves(sums[r][v], add_i16_in_order(sets[r][v], correction), ones);
    }
}
#elif defined(CPU_BUILD_NEON)
VEC_INLINE void add_sets(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, scaled_form form) {
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        int8x16_t x[SET_WORDS];
        VEC_FOR (i, SET_WORDS, SET_WORDS) x[i] = (int8x16_t)uvec_splat(a[r] + at + i);
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) {
            int16x8_t low = {0}, high = {0};
            VEC_FOR (i, SET_WORDS, SET_WORDS) {
                const int8x16_t weights = (int8x16_t)uvec_load(b + (i * form.vectors + v) * VEC_LANES);
                low = i ? vmlal_s8(low, vget_low_s8(x[i]), vget_low_s8(weights))
                        : vmull_s8(vget_low_s8(x[i]), vget_low_s8(weights));
                high = i ? vmlal_high_s8(high, x[i], weights) : vmull_high_s8(x[i], weights);
            }
            sums[r][v] = (uvec)vpadalq_s16((int32x4_t)sums[r][v], vpaddq_s16(low, high));
        }
    }
}

VEC_INLINE void add_dots(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, scaled_form form) {
    uvec x[SCALED_TILE_ROWS];
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) x[r] = uvec_load(a[r] + at);
    VEC_FOR (i, SET_WORDS, SET_WORDS) {
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) {
            const uvec weights = uvec_load(b + (i * form.vectors + v) * VEC_LANES);
            VEC_FOR (r, SCALED_TILE_ROWS, form.rows) sums[r][v] = add_dot_lane(sums[r][v], weights, x[r], i);
        }
    }
}
#endif

// A block has only whole groups.
VEC_INLINE void add_words(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, int count,
                          scaled_form form) {
#if VEC_IS_X86 || defined(CPU_BUILD_NEON)
    if (form.method == SETS) {
        add_sets(sums, a, at, b, form);
        return;
    }
#endif
#if defined(CPU_BUILD_NEON)
    (void)count;
    add_dots(sums, a, at, b, form);
#else
    VEC_FOR (i, SET_WORDS, count) add_word(sums, a, at + i, b + i * form.vectors * VEC_LANES, form);
#endif
}

#if VEC_IS_X86
SCALED_KERNEL(s8_dot, SCALED_TILE_ROWS, DOT)
SCALED_WIDTHS(s8_words, SCALED_TILE_ROWS, WORDS)
SCALED_WIDTHS(s8_sets, INT8_TILE_ROWS, SETS)

// Working out the sets' corrections takes as long as a row does, so it pays from this many on.
#define MIN_SETS_ROWS 4
#define MAX_CORRECTION_BYTES (32 << 10)

// Each set's corrections go to a quarter of its offset in the panel.
static void correct_sets(const cpu_gemm *p, uint32_t *corrections) {
    const int64_t width = p->b_stride, run_words = words_for(p->K);
    const uvec offsets = (uvec){0} + A_OFFSET * 0x01010101u;
    const uint32_t *b = p->b;
    int64_t at = 0;
    for (int64_t run = 0; run < (p->run_offsets ? p->runs : 1); run++) {
        for (int64_t word = 0; word < run_words; word += SET_WORDS, at += SET_WORDS * width) {
            if (word % BLOCK_WORDS == 0) at += CPU_PANEL_HEADERS * width;
            for (int64_t n = 0; n < width; n += VEC_LANES) {
                u16_vec sum = {0};
                VEC_FOR (i, SET_WORDS, SET_WORDS)
                    sum -= (u16_vec)byte_pairs(offsets, uvec_load(b + at + i * width + n));
                uvec_store(corrections + at / SET_WORDS + n, (uvec)sum);
            }
        }
    }
}

CPU_MICROKERNEL(scaled_gemm, s8_sets, INT8_TILE_ROWS, SCALED_PANEL_VECTORS)
(const cpu_gemm *p, const cpu_panel_outliers *outliers) {
    _Alignas(LINE_BYTES) uint32_t corrections[MAX_CORRECTION_BYTES / sizeof(uint32_t)];
    const int64_t run_rows = words_for(p->K) + CPU_PANEL_HEADERS * fr_ceil_div(p->K, INT8_BLOCK);
    const int64_t words = (p->run_offsets ? p->runs : 1) * run_rows * p->b_stride;
    if (p->M < MIN_SETS_ROWS || words / SET_WORDS > (int64_t)FR_COUNT_OF(corrections)) {
        multiply_scaled_panel(p, outliers, SCALED_TILE_ROWS, s8_words_widths, 0);
        return;
    }
    correct_sets(p, corrections);
    multiply_scaled_panel(p, outliers, INT8_TILE_ROWS, s8_sets_widths,
                          (uintptr_t)corrections - (uintptr_t)p->b / SET_WORDS);
}
#elif defined(CPU_BUILD_NEON)
SCALED_KERNEL(s8_dot, INT8_TILE_ROWS, DOT)
SCALED_KERNEL(s8_sets, INT8_TILE_ROWS, SETS)
#else
SCALED_KERNEL(s8_words, INT8_TILE_ROWS, WORDS)
#endif
