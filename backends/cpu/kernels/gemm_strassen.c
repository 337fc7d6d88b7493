#include "cpu/kernels/gemm_strassen.h"

#include <math.h>

#include "cpu/kernels/gemm_parts.h"

#if HAS_STRASSEN

enum { CHUNK = CPU_STRASSEN_CHUNK, WIDTH = PANEL_FLOATS };

// The limits of the checks, as multiples of the smaller size of a pair.
#define MAX_ROOT_MEAN_SQUARE 4
#define MAX_WEIGHT 32

// ---- Checks, and the operands of A ----

typedef struct measures {
    float size, root_mean_square;
} measures;

static bool may_pair(measures a, measures b) {
    float size = a.size < b.size ? a.size : b.size;
    return is_moderate(size) && a.root_mean_square <= MAX_ROOT_MEAN_SQUARE * size &&
           b.root_mean_square <= MAX_ROOT_MEAN_SQUARE * size;
}

// Of a vector of columns. The size of one that fails on its own is 0.
typedef struct column_measures {
    vec size, root_mean_square, largest;
} column_measures;

static column_measures measure_columns(const float *b, int64_t K) {
    vec sum = vec_zero(), squares = vec_zero(), largest = vec_zero();
    for (int64_t k = 0; k < K; k++) {
        vec weight = vec_abs(vec_load(b + k * WIDTH));
        sum += weight;
        squares += weight * weight;
        largest = vec_max(weight, largest);
    }
    return (column_measures){screen_columns(b, K, sum / (float)K), vec_sqrt(squares / (float)K), largest};
}

static bool check_panels(const float *left, const float *right, int64_t K) {
    for (int first = 0; first < WIDTH; first += VEC_LANES) {
        const column_measures a = measure_columns(left + first, K), b = measure_columns(right + first, K);
        for (int n = 0; n < VEC_LANES; n++)
            if (!may_pair((measures){a.size[n], a.root_mean_square[n]}, (measures){b.size[n], b.root_mean_square[n]}) ||
                fmaxf(a.largest[n], b.largest[n]) > MAX_WEIGHT * fminf(a.size[n], b.size[n]))
                return false;
    }
    return true;
}

VEC_INLINE measures measure_row(const float *a, int64_t K) {
    vec sum = vec_zero(), squares = vec_zero();
    for (int64_t k = 0; k < K; k += 2 * VEC_LANES) {
        vec x = vec_load(a + k), y = vec_load(a + k + VEC_LANES);
        sum += vec_abs(x) + vec_abs(y);
        squares += vec_fma(x, x, y * y);
    }
    return (measures){vec_reduce_add(sum) / (float)K, sqrtf(vec_reduce_add(squares) / (float)K)};
}

static bool add_pair(cpu_strassen_rows *pairs, int row, const float *even, int64_t a_stride, int64_t K) {
    const int64_t half = K / 2, apart = pairs->operand_floats;
    const float *odd = even + a_stride;
    const measures evens = measure_row(even, K), odds = measure_row(odd, K);
    if (!may_pair(evens, odds)) return false;

    const vec even_cap = vec_splat(evens.size), odd_cap = vec_splat(odds.size);
    float *chunk = pairs->operands + pairs->count / TILE_ROWS * TILE_ROWS * half + pairs->count % TILE_ROWS * CHUNK;
    vec even_sum = vec_zero(), odd_sum = vec_zero();
    for (int64_t first = 0; first < half; first += CHUNK, chunk += TILE_ROWS * CHUNK) {
        VEC_UNROLL
        for (int i = 0; i < 4; i++) // the next pair
            vec_prefetch_l1((uintptr_t)(even + first) + ((2 + i / 2) * a_stride + i % 2 * half) * sizeof(float));
        VEC_UNROLL
        for (int n = 0; n < CHUNK; n += VEC_LANES) {
            const vec a11 = vec_load(even + first + n), a12 = vec_load(even + half + first + n);
            const vec a21 = vec_load(odd + first + n), a22 = vec_load(odd + half + first + n);
            const vec operands[] = {a21 + a22, a22, a11 + a12, a11, a11 + a22, a21 - a11, a12 - a22};
            VEC_UNROLL
            for (int i = 0; i < CPU_STRASSEN_PRODUCTS; i++) vec_store(chunk + i * apart + n, operands[i]);
            even_sum += vec_min(even_cap, vec_abs(a11)) + vec_min(even_cap, vec_abs(a12));
            odd_sum += vec_min(odd_cap, vec_abs(a21)) + vec_min(odd_cap, vec_abs(a22));
        }
    }
    if (vec_reduce_add(even_sum) * 4 < (float)K * evens.size || vec_reduce_add(odd_sum) * 4 < (float)K * odds.size)
        return false;
    pairs->rows[pairs->count++] = row;
    return true;
}

// ---- One product ----

typedef vec tile_sums[TILE_ROWS][PANEL_VECTORS];

// Work that is spread over a product, `share` floats of it for each chunk of each tile.
typedef struct side_job {
    int64_t done, floats, share;
} side_job;

typedef struct product {
    const float *a, *b;
    int64_t K;
    const int *rows;
    float *kept; // where the product is kept for later ones, or NULL
    // If `result.c` is not NULL, the product and these others make up a quarter of C.
    const float *addends[3], *subtrahend;
    cpu_gemm result;

    // The next product's B is the difference of two quarters.
    const float *next_from[2];
    float *next_b;
    side_job subtraction;
    uintptr_t prefetch;
    side_job prefetching;
} product;

VEC_INLINE void do_side_jobs(product *p) {
    int64_t i = p->prefetching.done, end = fr_min(i + p->prefetching.share, p->prefetching.floats);
    for (p->prefetching.done = end; i < end; i += LINE_FLOATS) vec_prefetch(p->prefetch + i * sizeof(float));
    const float *x = p->next_from[0], *y = p->next_from[1];
    float *difference = p->next_b;
    const int64_t share = p->subtraction.share;
    i = p->subtraction.done;
    end = fr_min(i + share, p->subtraction.floats);
    for (p->subtraction.done = end; i < end; i += LINE_FLOATS) {
        vec_prefetch_l1((uintptr_t)(x + i) + 2 * share * sizeof(float));
        vec_prefetch_l1((uintptr_t)(y + i) + 2 * share * sizeof(float));
        VEC_UNROLL
        for (int n = 0; n < LINE_FLOATS; n += VEC_LANES)
            vec_store(difference + i + n, vec_load(x + i + n) - vec_load(y + i + n));
    }
}

// Prefetches, from L2, the other products that one pair's sums will meet.
VEC_INLINE void prefetch_pair(const product *p, int64_t pair) {
    if (p->kept) prefetch_row(p->kept + pair * WIDTH);
    if (!p->result.c) return;
    for (const float *const *addend = p->addends; addend < p->addends + 3 && *addend; addend++)
        prefetch_row(*addend + pair * WIDTH);
    if (p->subtrahend) prefetch_row(p->subtrahend + pair * WIDTH);
}

// C and the residual may have to come from memory, so they are prefetched as the tile starts.
VEC_INLINE void prefetch_result(const product *p, int64_t pair) {
    prefetch_row(p->result.c + p->rows[pair] * p->result.c_stride);
    if (p->result.epilogue.residual)
        prefetch_row(p->result.epilogue.residual + p->rows[pair] * p->result.epilogue.residual_stride);
}

VEC_INLINE void sum_tile(product *p, int64_t first, tile_sums sums, int rows) {
    const float *a = p->a + first * p->K, *b = p->b;
    for (int r = 0; r < rows && p->result.c; r++) prefetch_result(p, first + r);
    for (int64_t left = p->K / CHUNK; left--; a += (TILE_ROWS - 1) * CHUNK) {
        do_side_jobs(p);
        if (left < rows) prefetch_pair(p, first + left);
#pragma GCC unroll 4
        for (int k = 0; k < CHUNK; k++, a++, b += WIDTH) {
            vec weights[PANEL_VECTORS];
            VEC_UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) weights[v] = vec_load(b + v * VEC_LANES);
            VEC_FOR (r, TILE_ROWS, rows) {
                vec x = vec_splat(a[r * CHUNK]);
                VEC_UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = vec_fma_in_place(sums[r][v], x, weights[v]);
            }
        }
    }
}

VEC_INLINE void add_row(vec *sums, const float *row, float sign) {
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) sums[v] += sign * vec_load(row + v * VEC_LANES);
}

VEC_INLINE void store_row(float *row, const vec *sums) {
    VEC_UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) vec_store(row + v * VEC_LANES, sums[v]);
}

VEC_INLINE void multiply_tile(product *p, int64_t first, int rows) {
    tile_sums sums;
    VEC_FOR (r, TILE_ROWS, rows) {
        VEC_UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = vec_zero();
    }
    sum_tile(p, first, sums, rows);
    if (p->kept) {
        float *kept = p->kept + first * WIDTH;
        VEC_FOR (r, TILE_ROWS, rows) store_row(kept + r * WIDTH, sums[r]);
    }
    const cpu_gemm *result = &p->result;
    if (!result->c) return;
    for (const float *const *addend = p->addends; addend < p->addends + 3 && *addend; addend++) {
        VEC_FOR (r, TILE_ROWS, rows) add_row(sums[r], *addend + (first + r) * WIDTH, 1);
    }
    const cpu_epilogue *epilogue = &result->epilogue;
    VEC_FOR (r, TILE_ROWS, rows) {
        int64_t row = p->rows[first + r];
        float *c = result->c + row * result->c_stride;
        const float *initial = result->accumulate ? c : result->bias;
        if (p->subtrahend) add_row(sums[r], p->subtrahend + (first + r) * WIDTH, -1);
        if (initial) add_row(sums[r], initial, 1);
        if (epilogue->residual && !epilogue->residual_last)
            add_row(sums[r], epilogue->residual + row * epilogue->residual_stride, 1);
        store_row(c, sums[r]);
    }
    if (epilogue->activation.kind != FR_ACT_IDENTITY) finish_rows(result, p->rows + first, rows, 2);
}

static __attribute__((noinline)) void multiply_tiles(product *p, int64_t count) {
    _Static_assert(TILE_ROWS == 4, "each height of the last tile has a case");
    int64_t first = 0;
    for (; first + TILE_ROWS <= count; first += TILE_ROWS) multiply_tile(p, first, TILE_ROWS);
    if (count - first == 1) multiply_tile(p, first, 1);
    if (count - first == 2) multiply_tile(p, first, 2);
    if (count - first == 3) multiply_tile(p, first, 3);
}

// ---- The seven products ----

enum quarter { Q11, Q21, Q12, Q22, NONE, NEXT_11, NEXT_21 };

// The equations in the header. B's quarters are prefetched in the order in which they are first needed.
static const struct {
    enum quarter b, less, result, prefetched;
    int addends[3], subtrahend; // products, counted from 1
} equations[CPU_STRASSEN_PRODUCTS + 1] = {
    {Q11, NONE, NONE, Q22},           {Q21, Q11, Q21, Q12, {1}},
    {Q22, NONE, NONE, NONE},          {Q12, Q22, Q12, NONE, {3}},
    {Q22, Q11, NONE, NEXT_11},        {Q12, Q11, Q22, NEXT_21, {1, 4, 5}},
    {Q21, Q22, Q11, NONE, {2, 3}, 5}, {NONE, NONE},
};

static side_job spread(int64_t floats, int64_t chunks) {
    return (side_job){0, floats, fr_round_up(fr_ceil_div(floats, chunks), LINE_FLOATS)};
}

static void aim_at_quarter(cpu_gemm *result, enum quarter quarter) {
    int64_t row = quarter == Q21 || quarter == Q22, column = quarter == Q12 || quarter == Q22 ? WIDTH : 0;
    result->c = quarter == NONE ? NULL : result->c + row * result->c_stride + column;
    if (result->bias) result->bias += column;
    if (result->epilogue.residual) result->epilogue.residual += row * result->epilogue.residual_stride + column;
}

static void multiply(const cpu_gemm *gemm, const float *right, const cpu_strassen_rows *pairs, float *scratch) {
    if (!pairs->count) return;
    const int64_t half = gemm->K / 2, floats = half * WIDTH, kept_floats = pairs->count * WIDTH;
    const int64_t chunks = fr_ceil_div(pairs->count, TILE_ROWS) * (half / CHUNK);
    const float *left = gemm->b, *quarters[] = {left, left + floats, right, right + floats, NULL};
    float *kept = scratch + 2 * floats;
    uintptr_t upcoming = (uintptr_t)pairs->upcoming;
    for (int i = 0; i < CPU_STRASSEN_PRODUCTS; i++) {
        product p = {
            .a = pairs->operands + i * pairs->operand_floats,
            .b = equations[i].less == NONE ? quarters[equations[i].b] : scratch + i % 2 * floats,
            .K = half,
            .rows = pairs->rows,
            .kept = i < CPU_STRASSEN_KEPT ? kept + i * kept_floats : NULL,
            .subtrahend = equations[i].subtrahend ? kept + (equations[i].subtrahend - 1) * kept_floats : NULL,
            .result = *gemm,
            .next_from = {quarters[equations[i + 1].b], quarters[equations[i + 1].less]},
            .next_b = scratch + (i + 1) % 2 * floats,
        };
        for (int j = 0; j < 3 && equations[i].addends[j]; j++)
            p.addends[j] = kept + (equations[i].addends[j] - 1) * kept_floats;
        aim_at_quarter(&p.result, equations[i].result);
        if (p.next_from[1]) p.subtraction = spread(floats, chunks);
        enum quarter prefetched = equations[i].prefetched;
        if (prefetched == NONE) { // three products have time for A
            p.prefetch = upcoming;
            p.prefetching = spread(pairs->upcoming_floats / 3, chunks);
            upcoming += p.prefetching.floats * sizeof(float);
        } else if (prefetched < NONE || gemm->prefetch_bytes) {
            p.prefetch = prefetched < NONE
                             ? (uintptr_t)quarters[prefetched]
                             : (uintptr_t)gemm->prefetch + (prefetched - NEXT_11) * floats * sizeof(float);
            p.prefetching = spread(floats, chunks);
        }
        multiply_tiles(&p, pairs->count);
    }
}

const cpu_gemm_strassen_kernels CPU_KERNELS(gemm_strassen) = {check_panels, add_pair, multiply};

#else
const cpu_gemm_strassen_kernels CPU_KERNELS(gemm_strassen) = {0};
#endif
