// The loops of a block-scaled micro-kernel (see scaled.h), for any type of integer. The file that includes this first
// defines:
//
//   SCALED_DEPTH, SCALED_BLOCK   The format's `depth` and `block`,
//   SCALED_PADDING               and its `padding`.
//   SCALED_GROUP                 The words that one round of the inner loop takes.
//   SCALED_IS_ROTATED            1 if a word does not hold elements of K itself. B then has no outliers.
//
// It then defines the functions that are declared below, and each of its kernels with SCALED_KERNEL.
#ifndef CPU_KERNELS_SCALED_TILES_H
#define CPU_KERNELS_SCALED_TILES_H

#include <math.h>

#include "cpu/kernels/gemm_tile.h"
#include "cpu/kernels/scaled.h"
#include "cpu/vector/words.h"

typedef uvec integer_sums[SCALED_TILE_ROWS][SCALED_PANEL_VECTORS];

// The compile-time parameters of a tile. `method` is the including file's own number for the kernel.
typedef struct scaled_form {
    int rows, vectors, method;
    uintptr_t context; // also the including file's, and known only at run time
} scaled_form;

// The value that a block's sums start from, given the corrections of its row and of a vector of columns.
VEC_INLINE uvec start_sums(const uint32_t *row_correction, const uint32_t *column_corrections, int method);
// Adds the products of `count` words, which is SCALED_GROUP or 1. They lie at a[row] + at, and in rows of the panel
// from `b` on. A block's whole groups come first.
VEC_INLINE void add_words(integer_sums sums, const uint32_t *const *a, int64_t at, const uint32_t *b, int count,
                          scaled_form form);
// Adds the products of a block's remainder to the `width` sums of its row. `b` is the block in the panel, and
// `faintest` its entries, if the format has any.
static void add_remainder(cpu_block_header header, int64_t length, const uint32_t *b, const uint8_t *faintest,
                          int64_t width, float *sums);
#if !SCALED_IS_ROTATED
// Element number `index` of a row's words.
VEC_INLINE float row_element(const uint32_t *words, int64_t index);
#endif

enum {
    BLOCK_WORDS = SCALED_BLOCK / SCALED_DEPTH,
    SCALED_WIDTH = SCALED_PANEL_VECTORS * VEC_LANES,
    // The most prefetches for each group of words, with which one tile fetches as much as it reads.
    MAX_GROUP_PREFETCHES = SCALED_GROUP * SCALED_WIDTH / LINE_FLOATS + 1,
    BLOCK_BYTES = (CPU_PANEL_HEADERS + BLOCK_WORDS) * SCALED_WIDTH * 4,
    SLICE_BLOCKS = (SCALED_SLICE_BYTES + BLOCK_BYTES - 1) / BLOCK_BYTES,
};

// Each group of words prefetches `count` times, and the address advances by `step` each time.
typedef struct spread_prefetch {
    uintptr_t address, step, count;
} spread_prefetch;

// Consecutive tiles of one height.
typedef struct scaled_run {
    const cpu_gemm *gemm;
    const cpu_panel_outliers *outliers;
    int64_t row, count;
    spread_prefetch prefetch;
    uintptr_t context;
    // If the GEMM is a slice of K, the sums of all its rows wait here between slices.
    float *carried;
    bool resumes, pauses;
} scaled_run;

VEC_INLINE int64_t words_for(int64_t length) {
    return fr_round_up(length, SCALED_PADDING) / SCALED_DEPTH;
}

VEC_INLINE const uint32_t *scaled_row(const cpu_gemm *p, int64_t row) {
    return (const uint32_t *)p->a + (p->row_offsets ? p->row_offsets[row] : row * p->a_stride);
}

// ---- The terms that are multiplied in float32 ----

static void add_remainders(const cpu_gemm *p, const cpu_panel_outliers *outliers, const uint32_t *row, float *sums) {
    const uint32_t *b = p->b;
    int64_t entries = outliers->first_block * CPU_FAINTEST_ROWS * p->b_stride;
    for (int64_t i = 0; i < (p->run_offsets ? p->runs : 1); i++) {
        const uint32_t *block = row + (p->run_offsets ? p->run_offsets[i] : 0);
        for (int64_t left = p->K; left > 0; left -= SCALED_BLOCK, block += CPU_HEADER_WORDS + BLOCK_WORDS) {
            const int64_t length = fr_min(left, SCALED_BLOCK);
            if (header_at(block).remainder)
                add_remainder(header_at(block), length, b, SCALED_IS_ROTATED ? NULL : outliers->faintest + entries,
                              p->b_stride, sums);
            entries += CPU_FAINTEST_ROWS * p->b_stride;
            b += (CPU_PANEL_HEADERS + words_for(length)) * p->b_stride;
        }
    }
}

// `sums` has `rows` rows of SCALED_WIDTH.
static __attribute__((noinline)) void add_float_terms(const scaled_run *run, int rows, bool has_remainders,
                                                      float *sums) {
    const cpu_gemm *p = run->gemm;
    const uint32_t *a[SCALED_TILE_ROWS];
    for (int r = 0; r < rows; r++) a[r] = scaled_row(p, run->row + r);
    for (int r = 0; has_remainders && r < rows; r++) add_remainders(p, run->outliers, a[r], sums + r * SCALED_WIDTH);
#if !SCALED_IS_ROTATED
    const cpu_panel_outliers *outliers = run->outliers;
    for (int64_t i = 0; i < outliers->count; i++) {
        const cpu_scaled_outlier *outlier = &outliers->items[i];
        int64_t k = outlier->k - outliers->first_k, at = 0;
        if (k < 0 || k >= (p->run_offsets ? p->runs : 1) * p->K) continue;
        if (p->run_offsets) {
            at = p->run_offsets[k / p->K];
            k %= p->K;
        }
        at += k / SCALED_BLOCK * (CPU_HEADER_WORDS + BLOCK_WORDS);
        k %= SCALED_BLOCK;
        for (int r = 0; r < rows; r++) {
            const cpu_block_header header = header_at(a[r] + at);
            float x = header.scale * row_element(a[r] + at + CPU_HEADER_WORDS, k);
            // The rounded weight has the true one's sign, so an infinity has had its effect.
            if (header.remainder && isfinite(header.remainder[k])) x += header.remainder[k];
            sums[r * SCALED_WIDTH + outlier->n - outliers->first_n] += x * outlier->value;
        }
    }
#endif
}

// ---- Tiles ----

// Adds one block, which lies at a[row] + at, to the float sums at `from`. The results are left in `totals`.
VEC_INLINE void add_block(const uint32_t *const *a, int64_t at, const uint32_t *b, int64_t words,
                          spread_prefetch *prefetch, const float *from, int64_t from_stride, tile_sums totals,
                          scaled_form form) {
    const int64_t width = form.vectors * VEC_LANES;
    integer_sums sums;
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
            sums[r][v] = start_sums(a[r] + at + 1, b + width + v * VEC_LANES, form.method);
    }
    const uint32_t *rows = b + CPU_PANEL_HEADERS * width;
    int64_t word = at + CPU_HEADER_WORDS;
    const int64_t end = word + words;
#pragma GCC unroll 1
    for (; word + SCALED_GROUP <= end; word += SCALED_GROUP, rows += SCALED_GROUP * width) {
        uintptr_t left = prefetch->count;
        do {
            vec_prefetch_l1(prefetch->address);
            prefetch->address += prefetch->step;
        } while (--left);
        add_words(sums, a, word, rows, SCALED_GROUP, form);
    }
#pragma GCC unroll 1
    for (; SCALED_PADDING % (SCALED_GROUP * SCALED_DEPTH) && word < end; word++, rows += width)
        add_words(sums, a, word, rows, 1, form);
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        const vec scale = (vec)uvec_splat(a[r] + at);
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors) {
            vec sum = vec_from_int((ivec)sums[r][v]) * (vec)uvec_load(b + v * VEC_LANES);
            totals[r][v] = vec_fma(sum, scale, vec_load(from + r * from_stride + v * VEC_LANES));
        }
    }
}

VEC_INLINE void keep_totals(float *kept, tile_sums totals, scaled_form form) {
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
        VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
            vec_store(kept + r * SCALED_WIDTH + v * VEC_LANES, totals[r][v]);
    }
}

// The integer sums fill the registers, so between blocks the float ones wait in `kept`.
VEC_INLINE void multiply_scaled_tile(const cpu_gemm *p, scaled_run *run, scaled_form form) {
    static const float zeros[SCALED_WIDTH];
    const tile_form tile = {form.rows, form.vectors, .regular = form.rows >= SCALED_TILE_ROWS - 2,
                            .is_rough = SCALED_DEPTH == 4};
    _Alignas(LINE_BYTES) float own[SCALED_TILE_ROWS * SCALED_WIDTH];
    float *kept = run->carried ? run->carried + run->row * SCALED_WIDTH : own;
    float *c = p->c + run->row * p->c_stride;
    const float *residual = p->epilogue.residual ? p->epilogue.residual + run->row * p->epilogue.residual_stride : NULL;
    if (!run->pauses) prefetch_tile(c, p->c_stride, tile);
    if (!run->pauses && residual) prefetch_tile(residual, p->epilogue.residual_stride, tile);

    const float *from = p->bias ? p->bias : zeros;
    int64_t from_stride = 0;
    if (p->accumulate || run->resumes) {
        for (int r = 0; r < form.rows && !run->resumes; r++) {
            VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
                vec_store(kept + r * SCALED_WIDTH + v * VEC_LANES, load_column(c + r * p->c_stride, v, tile, p->N));
        }
        from = kept;
        from_stride = SCALED_WIDTH;
    }
    const uint32_t *a[SCALED_TILE_ROWS], *b = p->b;
    VEC_FOR (r, SCALED_TILE_ROWS, form.rows) a[r] = scaled_row(p, run->row + r);
    const int64_t run_words = words_for(p->K), runs = p->run_offsets ? p->runs : 1;
    uintptr_t remainders = 0;
    spread_prefetch prefetch = run->prefetch;
    tile_sums totals;
    for (int64_t i = 0, left = run_words, at = p->run_offsets ? p->run_offsets[0] : 0;;) {
        const int64_t words = fr_min(left, BLOCK_WORDS);
        VEC_FOR (r, SCALED_TILE_ROWS, form.rows) remainders |= (uintptr_t)header_at(a[r] + at).remainder;
        add_block(a, at, b, words, &prefetch, from, from_stride, totals, form);
        at += CPU_HEADER_WORDS + words;
        if (!(left -= words)) {
            if (++i == runs) break;
            left = run_words;
            at = p->run_offsets[i];
        }
        b += (CPU_PANEL_HEADERS + words) * form.vectors * VEC_LANES;
        keep_totals(kept, totals, form);
        from = kept;
        from_stride = SCALED_WIDTH;
    }
    run->prefetch.address = prefetch.address;
    if (remainders || run->outliers->count || run->pauses) {
        keep_totals(kept, totals, form);
        if (remainders || run->outliers->count) add_float_terms(run, form.rows, remainders, kept);
        if (run->pauses) return;
        VEC_FOR (r, SCALED_TILE_ROWS, form.rows) {
            VEC_FOR (v, SCALED_PANEL_VECTORS, form.vectors)
                totals[r][v] = vec_load(kept + r * SCALED_WIDTH + v * VEC_LANES);
        }
    }
    store_tile(p, c, residual, totals, tile);
}

VEC_INLINE void multiply_scaled_tiles(scaled_run *run, int most_rows, scaled_form form) {
    if (form.rows > most_rows || form.vectors > SCALED_PANEL_VECTORS) return;
    for (int64_t end = run->row + run->count * form.rows; run->row < end; run->row += form.rows)
        multiply_scaled_tile(run->gemm, run, form);
}

VEC_INLINE void multiply_scaled_width(scaled_run *run, int rows, int most_rows, int vectors, int method) {
    switch (rows) {
    case 1: multiply_scaled_tiles(run, most_rows, (scaled_form){1, vectors, method, run->context}); break;
    case 2: multiply_scaled_tiles(run, most_rows, (scaled_form){2, vectors, method, run->context}); break;
    case 3: multiply_scaled_tiles(run, most_rows, (scaled_form){3, vectors, method, run->context}); break;
    case 4: multiply_scaled_tiles(run, most_rows, (scaled_form){4, vectors, method, run->context}); break;
    case 5: multiply_scaled_tiles(run, most_rows, (scaled_form){5, vectors, method, run->context}); break;
    default: multiply_scaled_tiles(run, most_rows, (scaled_form){6, vectors, method, run->context}); break;
    }
}

typedef void scaled_width_fn(scaled_run *run, int rows);

// The rows are divided evenly among the fewest tiles that hold them, so that the last tile is not a short, slow one.
VEC_INLINE void multiply_all_rows(scaled_run *run, int most_rows, scaled_width_fn *multiply) {
    const cpu_gemm *p = run->gemm;
    const int64_t tiles = fr_ceil_div(p->M, most_rows), tall_tiles = p->M % tiles;
    const int64_t groups = tiles * (p->run_offsets ? p->runs : 1) * (words_for(p->K) / SCALED_GROUP);
    run->prefetch = (spread_prefetch){(uintptr_t)p->b, 0, 1};
    if (p->prefetch_bytes && groups) {
        const int64_t bytes = fr_ceil_div(p->prefetch_bytes, groups);
        const int64_t count = fr_min(fr_ceil_div(bytes, LINE_BYTES), MAX_GROUP_PREFETCHES);
        run->prefetch = (spread_prefetch){(uintptr_t)p->prefetch, fr_min(fr_ceil_div(bytes, count), LINE_BYTES), count};
    }
    run->row = 0;
    run->count = tall_tiles;
    if (tall_tiles) multiply(run, (int)(p->M / tiles) + 1);
    run->count = tiles - tall_tiles;
    multiply(run, (int)(p->M / tiles));
}

// With few rows, the weights arrive from memory about as fast as they are used, and L2 cannot also serve them once for
// each tile. So the tiles take turns on a slice of the panel in L1, while the next slice is prefetched.
static void multiply_scaled_panel(const cpu_gemm *p, const cpu_panel_outliers *outliers, int most_rows,
                                  scaled_width_fn *const *widths, uintptr_t context) {
    scaled_width_fn *const multiply = widths[fr_ceil_div(p->N, VEC_LANES) - 1];
    _Alignas(LINE_BYTES) float carried[SCALED_SLICED_ROWS * SCALED_WIDTH];
    cpu_gemm slice = *p;
    cpu_panel_outliers slice_outliers = *outliers;
    scaled_run run = {&slice, &slice_outliers, .context = context};
    const int64_t slice_k = (int64_t)SLICE_BLOCKS * SCALED_BLOCK;
    const int64_t slice_bytes = SLICE_BLOCKS * p->b_stride * (BLOCK_BYTES / SCALED_WIDTH);
    if (p->M <= most_rows) { // one tile reads the panels as a single stream
        const int64_t rows = words_for(p->K) + CPU_PANEL_HEADERS * fr_ceil_div(p->K, SCALED_BLOCK);
        slice.prefetch = (const void *)((uintptr_t)p->b + SCALED_PREFETCH_BYTES);
        slice.prefetch_bytes = (p->run_offsets ? p->runs : 1) * rows * p->b_stride * 4;
    } else if (p->M <= SCALED_SLICED_ROWS && !p->run_offsets && p->K > slice_k) {
        run.carried = carried;
        run.pauses = true;
        slice.K = slice_k;
        slice.prefetch_bytes = slice_bytes;
        int64_t left = p->K;
        for (; left > slice_k; left -= slice_k) {
            slice.prefetch = (const char *)slice.b + slice_bytes;
            multiply_all_rows(&run, most_rows, multiply);
            slice.a += (int64_t)SLICE_BLOCKS * (CPU_HEADER_WORDS + BLOCK_WORDS);
            slice.b = slice.prefetch;
            slice_outliers.first_k += slice_k;
            slice_outliers.first_block += SLICE_BLOCKS;
            run.resumes = true;
        }
        run.pauses = false;
        slice.K = left;
        slice.prefetch = p->prefetch;
        slice.prefetch_bytes = fr_min(p->prefetch_bytes, slice_bytes);
    }
    multiply_all_rows(&run, most_rows, multiply);
}

// One function for each width, which keeps each small enough for good register allocation.
#define SCALED_WIDTH_FUNCTION(name, most_rows, vectors, method)       \
    static void name##_##vectors(scaled_run *run, int rows) {         \
        multiply_scaled_width(run, rows, most_rows, vectors, method); \
    }

// Defines `name_widths` for multiply_scaled_panel, whose tiles have up to `most_rows` rows.
#define SCALED_WIDTHS(name, most_rows, method)        \
    SCALED_WIDTH_FUNCTION(name, most_rows, 1, method) \
    SCALED_WIDTH_FUNCTION(name, most_rows, 2, method) \
    SCALED_WIDTH_FUNCTION(name, most_rows, 3, method) \
    SCALED_WIDTH_FUNCTION(name, most_rows, 4, method) \
    static scaled_width_fn *const name##_widths[] = {name##_1, name##_2, name##_3, name##_4};

// Defines the micro-kernel `name` of kernel_table.c.
#define SCALED_KERNEL(name, most_rows, method)                           \
    SCALED_WIDTHS(name, most_rows, method)                               \
    CPU_MICROKERNEL(scaled_gemm, name, most_rows, SCALED_PANEL_VECTORS)  \
    (const cpu_gemm *p, const cpu_panel_outliers *outliers) {            \
        multiply_scaled_panel(p, outliers, most_rows, name##_widths, 0); \
    }

#endif
