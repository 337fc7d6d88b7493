#include "cpu/kernels/typed_gemm.h"

#include "base/numbers.h"
#include "cpu/kernels/tiles.h"
#include "cpu/kernels/typed_gemm_words.h"
#include "cpu/vector/typed.h"

#define MOST_ROWS 6
// The dot products, or the parts of one, that are summed together to hide the latency of an addition.
#define WAYS 4

// An integer product needs a spare register. Few float32 products come here, and ONNX's MatMul has no integers under
// 32 bits, so those types are not worth more code.
VEC_INLINE int panel_vectors(ferrule_dtype type) {
    if (type == FERRULE_FLOAT32) return 2;
    if (tvec_size(type) < 4) return 1;
    return type == FERRULE_FLOAT64 || PANEL_VECTORS == 4 ? PANEL_VECTORS : 2;
}

VEC_INLINE vec add_pairs(vec sum, vec a, vec b) {
#if defined(TVEC_X86)
    return tvec_add(FERRULE_INT32, sum, (vec)TVEC_X86(madd_epi16)((tvec_native)a, (tvec_native)b));
#else // the elements have 9 bits, so neither product overflows
    const ivec low = ((ivec)((tvec_u32)a << 16) >> 16) * ((ivec)((tvec_u32)b << 16) >> 16);
    return tvec_add(FERRULE_INT32, sum, (vec)(low + ((ivec)a >> 16) * ((ivec)b >> 16)));
#endif
}

#if defined(CPU_BUILD_AVX2)
#define DOT_OF_BYTES "%{vex%} vpdpbusd"
#else
#define DOT_OF_BYTES "vpdpbusd"
#endif

// The sum stays in its register. Otherwise the compiler copies it at each cast, and spills.
VEC_INLINE vec add_product(ferrule_dtype type, cpu_word_form words, vec sum, vec a, vec b) {
#if defined(TVEC_X86)
    if (type == FERRULE_FLOAT64) {
        __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
    if (words == CPU_QUADS) {
        __asm__ volatile(DOT_OF_BYTES " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
    if (type == FERRULE_INT32) {
        const vec product = words == CPU_PAIRS ? add_pairs(vec_zero(), a, b) : tvec_multiply(type, a, b);
        __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(product));
        return sum;
    }
#endif
    return words == CPU_PAIRS ? add_pairs(sum, a, b) : tvec_fma(type, a, b, sum);
}

VEC_INLINE vec scaled(ferrule_dtype type, vec v, double factor) {
    return tvec_is_float(type) ? tvec_multiply(type, v, tvec_of(type, factor)) : v;
}

// Scales a tile's sums, which are in rows of PANEL_VECTORS, adds the addend, and stores them.
VEC_INLINE void finish_as(ferrule_dtype type, const cpu_typed_gemm *gemm, const vec *sums, int64_t first,
                          int64_t rows) {
    const cpu_typed_gemm g = *gemm;
    for (int64_t row = first; row < first + rows; row++, sums += PANEL_VECTORS) {
        for (int64_t v = 0, left = g.N; left > 0; v++, left -= tvec_lanes(type)) {
            vec result = scaled(type, sums[v], g.alpha);
            if (g.addend.first) {
                const char *from = g.addend.first + row * g.addend.row_bytes;
                const vec term = g.addend.column_bytes ? tvec_load_upto(type, from + v * TVEC_BYTES, left)
                                                       : tvec_broadcast(type, from);
                result = tvec_add(type, result, scaled(type, term, g.beta));
            }
            tvec_store_upto(type, g.c.first + row * g.c.row_bytes + v * TVEC_BYTES, result, left);
        }
    }
}

static __attribute__((noinline)) void finish(const cpu_typed_gemm *gemm, const vec *sums, int64_t first, int64_t rows){
    TVEC_DISPATCH(gemm->dtype, finish_as, gemm, sums, first, rows)}

// Computes the rows from `first` to `end` - 1 in tiles. A last tile that is short repeats a row.
VEC_INLINE void tiles(ferrule_dtype type, cpu_word_form words, const cpu_typed_gemm *gemm, int64_t first, int64_t end,
                      int rows, int vectors) {
    const cpu_typed_matrix A = gemm->a, B = gemm->b, C = gemm->c;
    const cpu_typed_matrix addend = gemm->addend;
    const int64_t K = gemm->K, left = gemm->N - (vectors - 1) * tvec_lanes(type), last = (vectors - 1) * TVEC_BYTES;
    const bool is_simple = gemm->alpha == 1 && (!addend.first || (gemm->beta == 1 && addend.column_bytes));
    for (; first < end; first += rows) {
        const char *a[MOST_ROWS], *b = B.first;
        vec sums[MOST_ROWS][PANEL_VECTORS];
        VEC_FOR (r, MOST_ROWS, rows) {
            a[r] = A.first + fr_min(first + r, end - 1) * A.row_bytes;
            VEC_FOR (v, PANEL_VECTORS, vectors) sums[r][v] = vec_zero();
        }
        for (int64_t k = 0, at = 0, down = 0; k < K; k++, at += A.column_bytes, down += B.row_bytes) {
            vec right[PANEL_VECTORS];
            VEC_FOR (v, PANEL_VECTORS, vectors) right[v] = tvec_load(b + down + v * TVEC_BYTES);
            VEC_FOR (r, MOST_ROWS, rows) {
                const vec element = tvec_broadcast(type, a[r] + at);
                VEC_FOR (v, PANEL_VECTORS, vectors)
                    sums[r][v] = add_product(type, words, sums[r][v], element, right[v]);
            }
        }
        vec kept[MOST_ROWS * PANEL_VECTORS];
        const int64_t height = fr_min(rows, end - first);
        if (!is_simple || height < rows) {
            VEC_FOR (r, MOST_ROWS, rows)
                VEC_FOR (v, PANEL_VECTORS, vectors) kept[r * PANEL_VECTORS + v] = sums[r][v];
            finish(gemm, kept, first, height);
            continue;
        }
        char *c = C.first + first * C.row_bytes;
        const char *terms = addend.first ? addend.first + first * addend.row_bytes : NULL;
        if (terms)
            VEC_FOR (r, MOST_ROWS, rows)
                VEC_FOR (v, PANEL_VECTORS, vectors - 1)
                    sums[r][v] = tvec_add(type, sums[r][v], tvec_load(terms + r * addend.row_bytes + v * TVEC_BYTES));
        VEC_FOR (r, MOST_ROWS, rows) {
            VEC_FOR (v, PANEL_VECTORS, vectors - 1) tvec_store(c + r * C.row_bytes + v * TVEC_BYTES, sums[r][v]);
            kept[r] = sums[r][vectors - 1];
        }
        for (int64_t r = 0; r < height; r++) { // the last vector may be a part, which takes too much code to unroll
            const vec sum =
                terms ? tvec_add(type, kept[r], tvec_load_upto(type, terms + r * addend.row_bytes + last, left))
                      : kept[r];
            tvec_store_upto(type, c + r * C.row_bytes + last, sum, left);
        }
    }
}

VEC_INLINE void panel_of_width(ferrule_dtype type, cpu_word_form words, const cpu_typed_gemm *gemm, int vectors) {
    const int rows = vectors <= 2 ? MOST_ROWS : TILE_ROWS;
    const int64_t tiled = gemm->M - (gemm->M % rows == 1);
    tiles(type, words, gemm, 0, tiled, rows, vectors);
    tiles(type, words, gemm, tiled, gemm->M, 1, vectors);
}

VEC_INLINE void panel_as(ferrule_dtype type, cpu_word_form words, const cpu_typed_gemm *gemm) {
    const int64_t vectors = fr_ceil_div(gemm->N, tvec_lanes(type));
    if (panel_vectors(type) >= 4 && vectors == 4)
        panel_of_width(type, words, gemm, PANEL_VECTORS);
    else if (panel_vectors(type) >= 3 && vectors == 3)
        panel_of_width(type, words, gemm, 3);
    else if (panel_vectors(type) >= 2 && vectors == 2)
        panel_of_width(type, words, gemm, 2);
    else
        panel_of_width(type, words, gemm, 1);
}

static __attribute__((noinline)) void panel_of_words(const cpu_typed_gemm *gemm) {
#if defined(TVEC_X86)
    if (gemm->words == CPU_QUADS) {
        panel_as(FERRULE_INT32, CPU_QUADS, gemm);
        return;
    }
#endif
    panel_as(FERRULE_INT32, CPU_PAIRS, gemm);
}

static void panel(const cpu_typed_gemm *gemm) {
    if (gemm->words != CPU_PLAIN_WORDS) {
        panel_of_words(gemm);
        return;
    }
    TVEC_DISPATCH(gemm->dtype, panel_as, CPU_PLAIN_WORDS, gemm)
}

VEC_INLINE void width_as(ferrule_dtype type, int64_t *width) {
    *width = panel_vectors(type) * tvec_lanes(type);
}

static int64_t panel_width(ferrule_dtype dtype) {
    int64_t width;
    TVEC_DISPATCH(dtype, width_as, &width)
    return width;
}

VEC_INLINE void pack_as(ferrule_dtype type, cpu_typed_matrix source, int64_t K, int64_t N, char *target,
                        int64_t row_bytes) {
    const int64_t size = tvec_size(type), lanes = tvec_lanes(type);
    int64_t k = 0;
    for (; size >= 4 && source.row_bytes == size && N > 1 && k + lanes <= K; k += lanes, target += lanes * row_bytes) {
        for (int64_t n = 0; n < N; n += lanes) {
            vec block[VEC_LANES];
            VEC_FOR (i, VEC_LANES, lanes)
                block[i] = n + i < N ? tvec_load(source.first + k * size + (n + i) * source.column_bytes) : vec_zero();
            if (size == 8)
                tvec_transpose_wide(block);
            else
                vec_transpose(block);
            VEC_FOR (i, VEC_LANES, lanes) tvec_store(target + i * row_bytes + n * size, block[i]);
        }
    }
    for (; k < K; k++, target += row_bytes) {
        const char *row = source.first + k * source.row_bytes;
        if (source.column_bytes == size) {
            for (int64_t n = 0; n < N; n += lanes)
                tvec_store(target + n * size, tvec_load_upto(type, row + n * size, N - n));
            continue;
        }
        tvec_store(target + (N - 1) / lanes * TVEC_BYTES, vec_zero());
#pragma GCC unroll 4
        for (int64_t n = 0; n < N; n++) memcpy(target + n * size, row + n * source.column_bytes, (size_t)size);
    }
}

static void pack(int64_t size, cpu_typed_matrix source, int64_t K, int64_t N, char *target, int64_t row_bytes) {
    switch (size) {
    case 8: pack_as(FERRULE_INT64, source, K, N, target, row_bytes); break;
    case 4: pack_as(FERRULE_INT32, source, K, N, target, row_bytes); break;
    case 2: pack_as(FERRULE_INT16, source, K, N, target, row_bytes); break;
    default: pack_as(FERRULE_INT8, source, K, N, target, row_bytes); break;
    }
}

// Computes `count` dot products together, each in WAYS / count parts.
VEC_INLINE void some_dots(ferrule_dtype type, const cpu_typed_gemm *g, int64_t first, int count) {
    const int64_t size = tvec_size(type), lanes = tvec_lanes(type), parts = WAYS / count;
    const char *a = g->a.first + first * g->a.row_bytes, *b = g->b.first + first * g->b.row_bytes;
    vec sums[WAYS] = {0};
    int64_t k = 0;
    for (; k + parts * lanes <= g->K; k += parts * lanes) {
        VEC_FOR (i, WAYS, WAYS) {
            const int64_t dot = i / parts, at = k * size + i % parts * TVEC_BYTES;
            sums[i] = tvec_fma(type, tvec_load(a + dot * g->a.row_bytes + at), tvec_load(b + dot * g->b.row_bytes + at),
                               sums[i]);
        }
    }
    if (count == 1) sums[0] = tvec_add(type, tvec_add(type, sums[0], sums[1]), tvec_add(type, sums[2], sums[3]));
    for (; k < g->K; k += lanes) {
        VEC_FOR (i, WAYS, count)
            sums[i] = tvec_fma(type, tvec_load_upto(type, a + i * g->a.row_bytes + k * size, g->K - k),
                               tvec_load_upto(type, b + i * g->b.row_bytes + k * size, g->K - k), sums[i]);
    }
    VEC_FOR (i, WAYS, count) {
        vec result = scaled(type, tvec_total(type, sums[i]), g->alpha);
        if (g->addend.first) {
            const vec term = tvec_broadcast(type, g->addend.first + (first + i) * g->addend.row_bytes);
            result = tvec_add(type, result, scaled(type, term, g->beta));
        }
        tvec_store_first(type, g->c.first + (first + i) * g->c.row_bytes, result);
    }
}

VEC_INLINE void dots_as(ferrule_dtype type, const cpu_typed_gemm *gemm) {
    const cpu_typed_gemm g = *gemm;
    int64_t i = 0;
    for (; tvec_size(type) >= 4 && i + WAYS <= g.M; i += WAYS) some_dots(type, &g, i, WAYS);
    for (; i < g.M; i++) some_dots(type, &g, i, 1);
}

static void dots(const cpu_typed_gemm *gemm){TVEC_DISPATCH(gemm->dtype, dots_as, gemm)}

// If `depth` is not 0 it is K, and B stays in registers.
VEC_INLINE void small_of_depth(ferrule_dtype type, const cpu_typed_gemm *gemm, int64_t count, int depth) {
    const cpu_typed_gemm g = *gemm;
    const vec bias = g.addend.first ? tvec_load_upto(type, g.addend.first, g.N) : vec_zero();
    // Where C has no gaps, a row is stored as a whole vector while its excess falls on rows that come later.
    const int64_t bytes = g.N * tvec_size(type);
    const bool is_dense = (g.M == 1 || g.c.row_bytes == bytes) && (count == 1 || g.c.matrix_bytes == g.M * bytes);
    int64_t whole_rows = bytes == TVEC_BYTES ? INT64_MAX : is_dense ? count * g.M - (TVEC_BYTES - 1) / bytes : 0;
    for (int64_t matrix = 0; matrix < count; matrix++) {
        const char *a = g.a.first + matrix * g.a.matrix_bytes, *b = g.b.first + matrix * g.b.matrix_bytes;
        char *c = g.c.first + matrix * g.c.matrix_bytes;
        vec right[CPU_SMALL_K];
        VEC_FOR (k, CPU_SMALL_K, depth) right[k] = tvec_load_upto(type, b + k * g.b.row_bytes, g.N);
        for (int64_t row = 0; row < g.M; row++, a += g.a.row_bytes, c += g.c.row_bytes) {
            vec sum = bias;
            VEC_FOR (k, CPU_SMALL_K, depth)
                sum = tvec_fma(type, tvec_broadcast(type, a + k * g.a.column_bytes), right[k], sum);
            for (int64_t k = 0; depth == 0 && k < g.K; k++)
                sum = tvec_fma(type, tvec_broadcast(type, a + k * g.a.column_bytes),
                               tvec_load_upto(type, b + k * g.b.row_bytes, g.N), sum);
            if (__builtin_expect(whole_rows-- > 0, 1))
                tvec_store(c, sum);
            else
                tvec_store_upto(type, c, sum, g.N);
        }
    }
}

VEC_INLINE void small_as(ferrule_dtype type, const cpu_typed_gemm *gemm, int64_t count) {
    switch (gemm->K) {
    case 2: small_of_depth(type, gemm, count, 2); break;
    case 3: small_of_depth(type, gemm, count, 3); break;
    case 4: small_of_depth(type, gemm, count, 4); break;
    default: small_of_depth(type, gemm, count, 0); break;
    }
}

static void small(const cpu_typed_gemm *gemm, int64_t count) {
    if (gemm->dtype == FERRULE_FLOAT32)
        small_as(FERRULE_FLOAT32, gemm, count);
    else
        small_as(FERRULE_FLOAT64, gemm, count);
}

const cpu_typed_gemm_kernels CPU_KERNELS(typed_gemm) = {panel_width, panel, pack, dots, small, fr_cpu_centre};
