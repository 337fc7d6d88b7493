#include "cpu/kernels/gemm.h"

#include "cpu/kernels/gemm_tile.h"

#define GEMV_SUMS 4 // rows of accumulators that a GEMV, with one or two rows, uses

// A narrower panel leaves registers for a taller tile.
VEC_INLINE int rows_for(int vectors) {
    int rows = TILE_ROWS * PANEL_VECTORS / vectors;
    return rows < MAX_TILE_ROWS ? rows : MAX_TILE_ROWS;
}

// Consecutive tiles of one height, and the state of the prefetching that is spread over them.
typedef struct tile_run {
    int64_t row, count;
    uintptr_t prefetch, prefetch_step; // the address advances this far for each step of K
} tile_run;

VEC_INLINE void start_tile(const cpu_gemm *p, const float *c, tile_sums sums, tile_form form) {
    static const float zeros[PANEL_VECTORS * VEC_LANES];
    const float *bias = p->bias ? p->bias : zeros;
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) {
        VEC_UNROLL
        for (int v = 0; v < form.vectors; v++) sums[r][v] = vec_load(bias + v * VEC_LANES);
    }
    if (!p->accumulate) return;
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++, c += p->c_stride) {
        VEC_UNROLL
        for (int v = 0; v < form.vectors; v++) sums[r][v] = load_column(c, v, form, p->N);
    }
}

VEC_INLINE void add_step(const float *const *a, int64_t k, const char *b, tile_sums sums, tile_form form) {
    vec weights[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < form.vectors; v++) {
        weights[v] = form.half == FERRULE_FLOAT16    ? vec_load_f16((const uint16_t *)b + v * VEC_LANES)
                     : form.half == FERRULE_BFLOAT16 ? vec_load_bf16((const uint16_t *)b + v * VEC_LANES)
                                                     : vec_load((const float *)b + v * VEC_LANES);
    }
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) {
        vec x = vec_splat(a[r][k]);
        VEC_UNROLL
        for (int v = 0; v < form.vectors; v++)
            sums[r][v] = form.regular && form.vectors > 1 ? vec_fma_in_place(sums[r][v], x, weights[v])
                                                          : vec_fma(x, weights[v], sums[r][v]);
    }
}

VEC_INLINE void sum_regular_tile(const cpu_gemm *p, tile_run *run, tile_sums sums, tile_form form) {
    const float *a[MAX_TILE_ROWS], *b = p->b;
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) a[r] = p->a + (run->row + r) * p->a_stride;
    const uintptr_t prefetch_step = fr_min(run->prefetch_step * PREFETCH_PERIOD, LINE_BYTES);
    for (int64_t k = 0; k < p->K; k += K_UNROLL, run->prefetch += K_UNROLL / PREFETCH_PERIOD * prefetch_step) {
        VEC_UNROLL
        for (int u = 0; u < K_UNROLL; u++, b += form.vectors * VEC_LANES) {
            if (u % PREFETCH_PERIOD == 0) prefetch_weights(run->prefetch + u / PREFETCH_PERIOD * prefetch_step);
            add_step(a, k + u, (const char *)b, sums, form);
        }
    }
}

VEC_INLINE void sum_tile(const cpu_gemm *p, tile_run *run, tile_sums sums, tile_form form) {
    const float *a[MAX_TILE_ROWS];
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++)
        a[r] = p->a + (p->row_offsets ? p->row_offsets[run->row + r] : (run->row + r) * p->a_stride);
    const char *b = p->b;
    const int64_t b_step = p->b_stride * (form.half ? 2 : 4), runs = p->run_offsets ? p->runs : 1;
    uintptr_t prefetch = run->prefetch, prefetch_step = run->prefetch_step;
    for (int64_t i = 0; i < runs; i++) {
        int64_t k = p->run_offsets ? p->run_offsets[i] : 0, end = k + p->K;
#pragma GCC unroll 2
        for (; k < end; k++, b += b_step, prefetch += prefetch_step) {
            prefetch_weights(prefetch);
            add_step(a, k, b, sums, form);
        }
    }
    run->prefetch = prefetch;
}

// With one or two rows the GEMM is a GEMV, which is memory-bound. K is cut into parts that have accumulators of their
// own, in the registers that more rows would have used, so that several rows of the panel are being loaded at once.
VEC_INLINE void sum_gemv_tile(const cpu_gemm *p, tile_sums sums, tile_form form, bool splits_k) {
    const int parts = GEMV_SUMS / form.rows;
    const int64_t length = p->K / parts, b_step = p->b_stride * (form.half ? 2 : 4);
    const float *a[GEMV_SUMS];
    VEC_UNROLL
    for (int r = 0; r < form.rows; r++) a[r] = p->a + (p->row_offsets ? p->row_offsets[r] : r * p->a_stride);
    VEC_UNROLL
    for (int i = form.rows * form.vectors; i < GEMV_SUMS * form.vectors; i++)
        sums[i / form.vectors][i % form.vectors] = vec_zero();
    for (int64_t k = 0; k < length; k++) {
        VEC_UNROLL
        for (int part = 0; part < parts; part++) {
            int64_t at = splits_k ? part * length + k : k * parts + part;
            add_step(a, at, (const char *)p->b + at * b_step, sums + part * form.rows, form);
        }
    }
    for (int64_t k = parts * length; k < p->K; k++) add_step(a, k, (const char *)p->b + k * b_step, sums, form);
    VEC_UNROLL
    for (int r = form.rows; r < GEMV_SUMS; r++) {
        VEC_UNROLL
        for (int v = 0; v < form.vectors; v++) sums[r % form.rows][v] += sums[r][v];
    }
}

VEC_INLINE void multiply_tiles(const cpu_gemm *p, tile_run *run, tile_form form) {
    if (form.vectors > PANEL_VECTORS || form.rows > rows_for(form.vectors)) return;
    for (int64_t end = run->row + run->count * form.rows; run->row < end; run->row += form.rows) {
        tile_sums sums;
        float *c = p->c + run->row * p->c_stride;
        const float *residual =
            p->epilogue.residual ? p->epilogue.residual + run->row * p->epilogue.residual_stride : NULL;
        prefetch_tile(c, p->c_stride, form);
        if (residual) prefetch_tile(residual, p->epilogue.residual_stride, form);
        start_tile(p, c, sums, form);
        if (form.regular)
            sum_regular_tile(p, run, sums, form);
        else if (form.rows > GEMV_SUMS / 2 || p->M != form.rows || p->run_offsets)
            sum_tile(p, run, sums, form);
        else if (p->gemv_splits_k)
            sum_gemv_tile(p, sums, form, true);
        else
            sum_gemv_tile(p, sums, form, false);
        store_tile(p, c, residual, sums, form);
    }
}

// Works on local copies of the arguments. The stores to C cannot alias those, so the compiler hoists what all tiles
// share out of the loop.
VEC_INLINE void multiply_regular(const cpu_gemm *gemm, tile_run *shared, int vectors) {
    const cpu_gemm p = *gemm;
    tile_run run = *shared;
    multiply_tiles(&p, &run, (tile_form){rows_for(vectors), vectors, .regular = true});
    *shared = run;
}

VEC_INLINE void multiply_width(const cpu_gemm *p, tile_run *run, int rows, int vectors, ferrule_dtype half) {
    switch (rows) {
    case 1: multiply_tiles(p, run, (tile_form){1, vectors, half}); break;
    case 2: multiply_tiles(p, run, (tile_form){2, vectors, half}); break;
    case 3: multiply_tiles(p, run, (tile_form){3, vectors, half}); break;
    case 4: multiply_tiles(p, run, (tile_form){4, vectors, half}); break;
    case 5: multiply_tiles(p, run, (tile_form){5, vectors, half}); break;
    case 6: multiply_tiles(p, run, (tile_form){6, vectors, half}); break;
    case 7: multiply_tiles(p, run, (tile_form){7, vectors, half}); break;
    default: multiply_tiles(p, run, (tile_form){8, vectors, half}); break;
    }
}

// One function for each width and kind, which keeps each small enough for good register allocation.
#define DEFINE_WIDTH(vectors)                                                   \
    static void f32_##vectors(const cpu_gemm *p, tile_run *run, int rows) {     \
        multiply_width(p, run, rows, vectors, FERRULE_UNDEFINED);               \
    }                                                                           \
    static void f16_##vectors(const cpu_gemm *p, tile_run *run, int rows) {     \
        multiply_width(p, run, rows, vectors, FERRULE_FLOAT16);                 \
    }                                                                           \
    static void bf16_##vectors(const cpu_gemm *p, tile_run *run, int rows) {    \
        multiply_width(p, run, rows, vectors, FERRULE_BFLOAT16);                \
    }                                                                           \
    static void regular_##vectors(const cpu_gemm *p, tile_run *run, int rows) { \
        (void)rows;                                                             \
        multiply_regular(p, run, vectors);                                      \
    }
DEFINE_WIDTH(1)
DEFINE_WIDTH(2)
DEFINE_WIDTH(3)
DEFINE_WIDTH(4)

static void multiply_run(const cpu_gemm *p, tile_run *run, int rows, int vectors, ferrule_dtype half) {
    enum { F32, F16, BF16, REGULAR };
    static void (*const kinds[][CPU_MAX_PANEL_VECTORS])(const cpu_gemm *, tile_run *, int) = {
        [F32] = {f32_1, f32_2, f32_3, f32_4},
        [F16] = {f16_1, f16_2, f16_3, f16_4},
        [BF16] = {bf16_1, bf16_2, bf16_3, bf16_4},
        [REGULAR] = {regular_1, regular_2, regular_3, regular_4},
    };
    bool regular = rows == rows_for(vectors) && p->b_stride == vectors * VEC_LANES && p->K % K_UNROLL == 0 &&
                   !p->row_offsets && !p->run_offsets;
    if (run->count)
        kinds[half == FERRULE_FLOAT16 ? F16 : half ? BF16 : regular ? REGULAR : F32][vectors - 1](p, run, rows);
}

// The rows are divided evenly among the fewest tiles that hold them, so that the last tile is not a short, slow one.
VEC_INLINE void multiply_panel(const cpu_gemm *p, ferrule_dtype half) {
    int vectors = (int)fr_ceil_div(p->N, VEC_LANES);
    int64_t tiles = fr_ceil_div(p->M, rows_for(vectors)), tall_tiles = p->M % tiles;
    int rows = (int)(p->M / tiles);
    int64_t steps = tiles * (p->run_offsets ? p->runs : 1) * p->K;
    tile_run run = {.count = tall_tiles, .prefetch = (uintptr_t)p->b};
    if (p->prefetch_bytes && steps) {
        run.prefetch = (uintptr_t)p->prefetch;
        run.prefetch_step = fr_min(fr_ceil_div(p->prefetch_bytes, steps), LINE_BYTES);
    }
    multiply_run(p, &run, rows + 1, vectors, half);
    run.count = tiles - tall_tiles;
    multiply_run(p, &run, rows, vectors, half);
}

CPU_MICROKERNEL(gemm, gemm_f32, TILE_ROWS, PANEL_VECTORS)(const cpu_gemm *p) {
    multiply_panel(p, FERRULE_UNDEFINED);
}

CPU_MICROKERNEL(gemm, gemm_f16, TILE_ROWS, PANEL_VECTORS)(const cpu_gemm *p) {
    multiply_panel(p, FERRULE_FLOAT16);
}

CPU_MICROKERNEL(gemm, gemm_bf16, TILE_ROWS, PANEL_VECTORS)(const cpu_gemm *p) {
    multiply_panel(p, FERRULE_BFLOAT16);
}

// Packs one vector's width of columns from a transposed source, in which K is the contiguous axis.
static void pack_transposed(const float *source, int64_t n_stride, int64_t K, int64_t columns, vec scale, float *panel,
                            int64_t width) {
    for (int64_t k = 0; k < K; k += VEC_LANES) {
        vec block[VEC_LANES];
        VEC_UNROLL
        for (int n = 0; n < VEC_LANES; n++) {
            vec_prefetch((uintptr_t)(source + k) + (n + PACK_PREFETCH_ROWS) * n_stride * sizeof(float));
            block[n] = n < columns ? vec_load_upto(source + n * n_stride + k, K - k) : vec_zero();
        }
        vec_transpose(block);
        VEC_UNROLL
        for (int i = 0; i < VEC_LANES; i++)
            if (k + i < K) vec_store(panel + (k + i) * width, block[i] * scale);
    }
}

static void pack(const float *source, int64_t k_stride, int64_t n_stride, int64_t K, int64_t columns,
                 const float *scale, float *panel, int64_t width) {
    vec scales[PANEL_VECTORS];
    for (int64_t n = 0; n < width; n += VEC_LANES)
        scales[n / VEC_LANES] = scale ? vec_load_upto(scale + n, columns - n) : vec_splat(1);
    if (n_stride == 1) {
        for (int64_t k = 0; k < K; k++)
            for (int64_t n = 0; n < width; n += VEC_LANES) {
                vec_prefetch((uintptr_t)(source + n) + (k + PACK_PREFETCH_ROWS) * k_stride * sizeof(float));
                vec_store(panel + k * width + n,
                          vec_load_upto(source + k * k_stride + n, columns - n) * scales[n / VEC_LANES]);
            }
    } else if (k_stride == 1) {
        for (int64_t n = 0; n < width; n += VEC_LANES)
            pack_transposed(source + n * n_stride, n_stride, K, columns - n, scales[n / VEC_LANES], panel + n, width);
    } else {
        for (int64_t k = 0; k < K; k++)
            for (int64_t n = 0; n < width; n++)
                panel[k * width + n] = n < columns ? source[k * k_stride + n * n_stride] * (scale ? scale[n] : 1) : 0;
    }
}

static void scale_rows(const float *scale, const float *bias, float *c, int64_t stride, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++, c += stride) {
        for (int64_t n = 0; n < columns; n += VEC_LANES) {
            vec x = vec_load_upto(c + n, columns - n) * vec_load(scale + n);
            vec_store_upto(c + n, bias ? x + vec_load(bias + n) : x, columns - n);
        }
    }
}

static double peak(int64_t count, float *sink) {
    enum { ACCUMULATORS = TILE_ROWS * PANEL_VECTORS };
    vec sums[ACCUMULATORS], factor = vec_splat(*sink), total = vec_zero();
    VEC_UNROLL
    for (int i = 0; i < ACCUMULATORS; i++) sums[i] = vec_splat((float)i);
    for (int64_t round = 0; round < count; round++) {
        VEC_UNROLL
        for (int i = 0; i < ACCUMULATORS; i++) sums[i] = vec_fma(sums[i], factor, factor);
    }
    VEC_UNROLL
    for (int i = 0; i < ACCUMULATORS; i++) total += sums[i];
    *sink = vec_reduce_add(total);
    return 2.0 * (double)count * ACCUMULATORS * VEC_LANES;
}

const cpu_gemm_kernels CPU_KERNELS(gemm) = {pack, scale_rows, apply_epilogue, peak};
