#include "cpu/kernels/gemm_winograd.h"

#include <math.h>

#include "cpu/kernels/gemm_parts.h"

#ifdef WINOGRAD_TILE_ROWS

enum { CHUNK = CPU_WINOGRAD_CHUNK, ROW_CHUNK = CPU_WINOGRAD_K_MULTIPLE, WIDTH = PANEL_FLOATS };
enum { TILE_CHUNK = WINOGRAD_TILE_ROWS * ROW_CHUNK };

static int64_t third_of(int64_t K) {
    return K / ROW_CHUNK * CHUNK;
}

// ---- Columns ----

static void measure_vector(const float *b, int64_t K, float *corrections, float *sizes) {
    int64_t third = third_of(K);
    vec correction = vec_zero(), magnitude = vec_zero();
    for (int64_t k = 0; k < third;) {
        vec part = vec_zero(); // summing by chunks rounds less
        for (int64_t end = k + CHUNK; k < end; k += 2) {
            vec even = vec_load(b + k * WIDTH) * vec_load(b + (third + k) * WIDTH);
            vec odd = vec_load(b + (k + 1) * WIDTH) * vec_load(b + (third + k + 1) * WIDTH);
            part += even - odd;
            magnitude += vec_abs(even) + vec_abs(odd);
        }
        correction += part;
    }
    vec_store(corrections, correction);
    vec_store(sizes, screen_columns(b, K, vec_sqrt(magnitude / (float)third)));
}

static void measure_columns(const float *panel, int64_t K, float *corrections, float *sizes) {
    for (int n = 0; n < WIDTH; n += VEC_LANES) measure_vector(panel + n, K, corrections + n, sizes + n);
}

static void widen(const uint16_t *panel, ferrule_dtype dtype, int64_t K, float *wide) {
    for (int64_t i = 0; i < K * WIDTH; i += VEC_LANES)
        vec_store(wide + i, dtype == FERRULE_FLOAT16 ? vec_load_f16(panel + i) : vec_load_bf16(panel + i));
}

// ---- Rows ----

static float nearest_power_of_two(float x) {
    return ((vec)((ivec)vec_splat(x * VEC_SQRT2) & 0x7f800000))[0];
}

static bool add_row(cpu_winograd_tile *tile, int row, const float *a, int64_t K, float column_size, int64_t ahead) {
    static const float signs[VEC_LANES] = {1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1};
    const int64_t third = third_of(K);
    vec correction = vec_zero(), magnitude = vec_zero();
    for (int64_t k = 0; k < third; k += VEC_LANES) {
        vec product = vec_load(a + k) * vec_load(a + third + k);
        correction += product;
        magnitude += vec_abs(product);
    }
    const float size = sqrtf(vec_reduce_add(magnitude) * (1 / (float)third));
    if (!is_moderate(size)) return false;

    const float scale = nearest_power_of_two(column_size / size);
    float *values = tile->values + tile->count * ROW_CHUNK;
    vec cap = vec_splat(size), capped = vec_zero(), largest = vec_zero();
    for (int64_t k = 0; k < third; k += CHUNK, values += TILE_CHUNK) {
        vec x[3];
        VEC_UNROLL
        for (int part = 0; part < 3; part++) {
            vec_prefetch_l1((uintptr_t)(a + part * third + k) + ahead * sizeof(float));
            x[part] = vec_load(a + part * third + k);
            vec_store(values + part * CHUNK, x[part] * scale);
            x[part] = vec_abs(x[part]);
        }
        capped += vec_min(cap, x[0]) + vec_min(cap, x[1]) + vec_min(cap, x[2]);
        largest = vec_max(vec_max(x[0], vec_max(x[1], x[2])), largest);
    }
    for (int64_t k = 3 * third; k < K; k += VEC_LANES, values += VEC_LANES) {
        vec x = vec_load_upto(a + k, K - k);
        vec_store(values, x * scale);
        capped += vec_min(cap, vec_abs(x));
        largest = vec_max(vec_abs(x), largest);
    }
    // A scaled value that is not moderate fails the row too.
    capped = vec_select(vec_less(largest * scale, vec_splat(MODERATE)), capped, vec_splat(NAN));
    if (!(vec_reduce_add(capped) * 4 >= (float)K * size)) return false;
    tile->rows[tile->count] = row;
    tile->corrections[tile->count] = vec_reduce_add(correction * vec_load(signs)) * scale * scale;
    tile->inverse_scales[tile->count++] = 1 / scale;
    return true;
}

// ---- The product ----

typedef vec tile_sums[WINOGRAD_TILE_ROWS][PANEL_VECTORS];

// What the tiles of one call share.
typedef struct sweep {
    const cpu_gemm *gemm;
    const float *corrections; // of the columns
    int64_t third;
    int64_t begin, end; // the current slice, as chunks of a third
    // What the caller reads next is prefetched in `prefetches` steps for every two pairs.
    uintptr_t prefetch, prefetch_step;
    int64_t prefetches;
} sweep;

// Adds (a0 + b1)(a1 + b0), or subtracts (a0 - b1)(a1 - b0). The loop needs every register, so the instructions
// are spelled out to keep the compiler from reordering them and spilling.
VEC_INLINE vec add_pair(vec sum, vec a0, vec a1, vec b0, vec b1, bool odd) {
    vec left, right;
    if (odd)
        __asm__ volatile("vsubps %6, %3, %1\n\tvsubps %5, %4, %2\n\tvfnmadd231ps %2, %1, %0"
                         : "+v"(sum), "=&v"(left), "=&v"(right)
                         : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    else
        __asm__ volatile("vaddps %6, %3, %1\n\tvaddps %5, %4, %2\n\tvfmadd231ps %2, %1, %0"
                         : "+v"(sum), "=&v"(left), "=&v"(right)
                         : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

VEC_INLINE void add_pairs(const float *a, const float *b0, const float *b1, tile_sums sums, int rows, bool odd) {
    vec first[PANEL_VECTORS], second[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
        first[v] = vec_load(b0 + v * VEC_LANES);
        second[v] = vec_load(b1 + v * VEC_LANES);
    }
    VEC_FOR (r, WINOGRAD_TILE_ROWS, rows) {
        vec a0 = vec_splat(a[r * ROW_CHUNK]), a1 = vec_splat(a[r * ROW_CHUNK + CHUNK]);
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = add_pair(sums[r][v], a0, a1, first[v], second[v], odd);
    }
}

VEC_INLINE void add_terms(const float *a, const float *b, tile_sums sums, int rows) {
    vec weights[PANEL_VECTORS];
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) weights[v] = vec_load(b + v * VEC_LANES);
    VEC_FOR (r, WINOGRAD_TILE_ROWS, rows) {
        vec x = vec_splat(a[r * ROW_CHUNK]);
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = vec_fma_in_place(sums[r][v], x, weights[v]);
    }
}

VEC_INLINE void add_thirds(const float *a, const float *b, int64_t third, tile_sums sums, int rows, bool odd) {
    add_pairs(a, b, b + third * WIDTH, sums, rows, odd);
    add_terms(a + 2 * CHUNK, b + 2 * third * WIDTH, sums, rows);
}

VEC_INLINE void sum_slice(sweep *s, const cpu_winograd_tile *tile, tile_sums sums, int rows) {
    const cpu_gemm *p = s->gemm;
    const int64_t third = s->third, prefetches = s->prefetches;
    const float *a = tile->values + s->begin * TILE_CHUNK, *b = (const float *)p->b + s->begin * CHUNK * WIDTH;
    uintptr_t prefetch = s->prefetch, step = s->prefetch_step;
    for (int64_t chunk = s->begin, last = s->end; chunk < last; chunk++, a += TILE_CHUNK - CHUNK) {
        for (int64_t r = chunk; r < rows; r += third / CHUNK) { // the rows of C take turns
            prefetch_row(p->c + tile->rows[r] * p->c_stride);
            if (p->epilogue.residual) prefetch_row(p->epilogue.residual + tile->rows[r] * p->epilogue.residual_stride);
        }
#pragma GCC unroll 1
        for (const float *end = a + CHUNK; a < end; a += 2, b += 2 * WIDTH) {
            vec_prefetch_l1(prefetch);
            prefetch += step;
            if (__builtin_expect(prefetches > 1, 0))
                for (int64_t i = 1; i < prefetches; i++, prefetch += step) vec_prefetch_l1(prefetch);
            add_thirds(a, b, third, sums, rows, false);
            add_thirds(a + 1, b + WIDTH, third, sums, rows, true);
        }
    }
    s->prefetch = prefetch;
}

VEC_INLINE void store_tile(const cpu_gemm *p, const cpu_winograd_tile *tile, tile_sums sums, int rows) {
    static const float zeros[WIDTH];
    const cpu_epilogue epilogue = p->epilogue;
    const bool accumulate = p->accumulate, clamps = epilogue.activation.kind == FR_ACT_CLAMP && !epilogue.residual_last;
    const float *bias = p->bias ? p->bias : zeros;
    float *const first = p->c;
    const int64_t c_stride = p->c_stride;
    VEC_FOR (r, WINOGRAD_TILE_ROWS, rows) {
        float *c = first + tile->rows[r] * c_stride;
        const float *initial = accumulate ? c : bias;
        vec inverse = vec_splat(tile->inverse_scales[r]), *row = sums[r];
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) row[v] = vec_fma(row[v], inverse, vec_load(initial + v * VEC_LANES));
        if (epilogue.residual && !epilogue.residual_last) {
            const float *residual = epilogue.residual + tile->rows[r] * epilogue.residual_stride;
            VEC_UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) row[v] += vec_load(residual + v * VEC_LANES);
        }
        if (clamps) {
            VEC_UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                row[v] = vec_clamp(row[v], vec_splat(epilogue.activation.alpha), vec_splat(epilogue.activation.beta));
        }
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) vec_store(c + v * VEC_LANES, row[v]);
    }
    if (!clamps && epilogue.activation.kind != FR_ACT_IDENTITY) finish_rows(p, tile->rows, rows, 1);
}

VEC_INLINE void copy_sums(tile_sums to, tile_sums from, int rows) {
    VEC_FOR (r, WINOGRAD_TILE_ROWS, rows) {
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) to[r][v] = from[r][v];
    }
}

// The sums wait in `kept` between slices.
VEC_INLINE void multiply_tile(sweep *s, const cpu_winograd_tile *tile, tile_sums kept, int rows) {
    const cpu_gemm *p = s->gemm;
    tile_sums sums;
    if (s->begin) {
        copy_sums(sums, kept, rows);
    } else {
        VEC_FOR (r, WINOGRAD_TILE_ROWS, rows) {
            VEC_UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                sums[r][v] = vec_splat(-tile->corrections[r]) - vec_load(s->corrections + v * VEC_LANES);
        }
    }
    sum_slice(s, tile, sums, rows);
    if (s->end * CHUNK < s->third) {
        copy_sums(kept, sums, rows);
        return;
    }
    const float *rest = tile->values + s->end * TILE_CHUNK;
    for (int64_t k = 3 * s->third; k < p->K; k++) add_terms(rest++, (const float *)p->b + k * WIDTH, sums, rows);
    store_tile(p, tile, sums, rows);
}

#define DEFINE_HEIGHT(rows)                                                                \
    static void multiply_##rows(sweep *s, const cpu_winograd_tile *tile, tile_sums kept) { \
        multiply_tile(s, tile, kept, rows);                                                \
    }
DEFINE_HEIGHT(1)
DEFINE_HEIGHT(2)
DEFINE_HEIGHT(3)
DEFINE_HEIGHT(4)
DEFINE_HEIGHT(5)

// With few tiles, fetching the next panel takes so much of L2's bandwidth that the current one cannot be read from
// there by every tile. Then K is cut into slices that stay in L1 while the tiles take turns.
static void multiply(const cpu_gemm *p, const cpu_winograd_tile *tiles, int64_t count, const float *corrections) {
    static void (*const heights[])(sweep *, const cpu_winograd_tile *,
                                   tile_sums) = {NULL, multiply_1, multiply_2, multiply_3, multiply_4, multiply_5};
    if (!count) return;
    sweep s = {p, corrections, third_of(p->K), .prefetch = (uintptr_t)p->b};
    if (p->prefetch_bytes) {
        int64_t bytes = fr_ceil_div(p->prefetch_bytes, count * s.third / 2);
        s.prefetch = (uintptr_t)p->prefetch;
        s.prefetches = fr_ceil_div(bytes, LINE_BYTES);
        s.prefetch_step = fr_ceil_div(bytes, s.prefetches);
    }
    tile_sums kept[WINOGRAD_SLICED_TILES];
    const int64_t chunks = s.third / CHUNK, slice = count <= WINOGRAD_SLICED_TILES ? WINOGRAD_SLICE_CHUNKS : chunks;
    for (; s.begin < chunks; s.begin = s.end) {
        s.end = fr_min(s.begin + slice, chunks);
        for (int64_t i = 0; i < count; i++) heights[tiles[i].count](&s, &tiles[i], kept[slice < chunks ? i : 0]);
    }
}

const cpu_gemm_winograd_kernels CPU_KERNELS(gemm_winograd) = {WINOGRAD_TILE_ROWS, widen, measure_columns, add_row,
                                                              multiply};

#else
const cpu_gemm_winograd_kernels CPU_KERNELS(gemm_winograd) = {0};
#endif
