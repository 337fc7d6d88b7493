#include "cpu/kernels/determinant.h"

#include "base/numbers.h"
#include "cpu/kernels/typed_gemm.h"
#include "cpu/vector/typed.h"

#define LANES (VEC_LANES / 2)

extern const cpu_typed_gemm_kernels CPU_KERNELS(typed_gemm);

VEC_INLINE double element_at(ferrule_dtype dtype, const void *elements, int64_t i) {
    return dtype == FERRULE_FLOAT32 ? ((const float *)elements)[i] : ((const double *)elements)[i];
}

VEC_INLINE void set_element(ferrule_dtype dtype, void *elements, int64_t i, double value) {
    if (dtype == FERRULE_FLOAT32)
        ((float *)elements)[i] = (float)value;
    else
        ((double *)elements)[i] = value;
}

VEC_INLINE tvec_f64 either(vec mask, tvec_f64 a, tvec_f64 b) {
    return (tvec_f64)tvec_select(mask, (vec)a, (vec)b);
}

// Each lane exchanges row k with every later row that has a larger pivot, so no lane needs a branch.
static tvec_f64 eliminate_in_lanes(tvec_f64 *a, int64_t n) {
    const ferrule_dtype type = FERRULE_FLOAT64;
    tvec_f64 product = (tvec_f64)tvec_of(type, 1);
    vec regular = tvec_not(vec_zero());
    for (int64_t k = 0; k < n; k++) {
        tvec_f64 *top = a + k * n;
        for (tvec_f64 *row = top + n; row < a + n * n; row += n) {
            const vec larger = tvec_greater(type, tvec_abs(type, (vec)row[k]), tvec_abs(type, (vec)top[k]));
            product = either(larger, -product, product);
            for (int64_t j = k; j < n; j++) {
                const tvec_f64 above = top[j];
                top[j] = either(larger, row[j], above);
                row[j] = either(larger, above, row[j]);
            }
        }
        regular = tvec_and(regular, (vec)(top[k] != 0));
        product *= top[k];
        for (tvec_f64 *row = top + n; row < a + n * n; row += n) {
            const tvec_f64 factor = row[k] / top[k];
            for (int64_t j = k + 1; j < n; j++) row[j] -= factor * top[j];
        }
    }
    return (tvec_f64)tvec_and(regular, (vec)product);
}

// Adds the product of `left`, which is `rows` x K, and the K rows at `right` to the rows at `target`.
static void add_product(double *left, double *right, double *target, int64_t rows, int64_t K, int64_t N,
                        int64_t stride) {
    const int64_t width = CPU_KERNELS(typed_gemm).panel_width(FERRULE_FLOAT64), size = sizeof(double);
    cpu_typed_gemm gemm = {FERRULE_FLOAT64, .M = rows, .K = K, .a = {(char *)left, stride * size, size},
                           .alpha = 1,      .beta = 1};
    for (int64_t n = 0; n < N; n += width) {
        gemm.N = fr_min(width, N - n);
        gemm.b = (cpu_typed_matrix){(char *)(right + n), stride * size};
        gemm.c = gemm.addend = (cpu_typed_matrix){(char *)(target + n), stride * size, size};
        CPU_KERNELS(typed_gemm).panel(&gemm);
    }
}

// Eliminates column k within the block of columns from `start` on, and leaves the negated factors in its place. Returns
// the pivot, negated if rows were exchanged.
static double eliminate_column(double *a, int64_t n, int64_t stride, int64_t start, int64_t k) {
    double *top = a + k * stride, *best = top, *end = a + n * stride, largest = fabs(top[k]);
    for (double *row = top + stride; row < end; row += stride) {
        if (!(fabs(row[k]) > largest)) continue;
        best = row;
        largest = fabs(row[k]);
    }
    for (int64_t j = start; j < n && best != top; j += LANES) {
        const vec above = tvec_load(top + j);
        tvec_store(top + j, tvec_load(best + j));
        tvec_store(best + j, above);
    }
    const double pivot = top[k];
    vec done[CPU_ELIMINATED_COLUMNS / LANES];
    VEC_FOR (v, CPU_ELIMINATED_COLUMNS / LANES, CPU_ELIMINATED_COLUMNS / LANES)
        done[v] = tvec_first_lanes(FERRULE_FLOAT64, fr_max(0, fr_min(LANES, k + 1 - start - v * LANES)));
    for (double *row = top + stride; row < end; row += stride) {
        const double factor = -row[k] / pivot;
        VEC_FOR (v, CPU_ELIMINATED_COLUMNS / LANES, CPU_ELIMINATED_COLUMNS / LANES) {
            const int64_t j = start + v * LANES;
            const vec own = tvec_load(row + j),
                      sum = tvec_fma(FERRULE_FLOAT64, tvec_of(FERRULE_FLOAT64, factor), tvec_load(top + j), own);
            tvec_store(row + j, tvec_select(done[v], own, sum));
        }
        row[k] = factor;
    }
    return best == top ? pivot : -pivot;
}

// After each block of columns, a GEMM does the same to the columns on its right.
static double eliminate(double *a, int64_t n, int64_t stride) {
    double product = 1;
    for (int64_t start = 0; start < n; start += CPU_ELIMINATED_COLUMNS) {
        const int64_t end = fr_min(n, start + CPU_ELIMINATED_COLUMNS);
        for (int64_t k = start; k < end; k++) {
            const double pivot = eliminate_column(a, n, stride, start, k);
            if (pivot == 0) return 0;
            product *= pivot;
        }
        for (int64_t row = start + 1; row <= end && end < n; row++)
            add_product(a + row * stride + start, a + start * stride + end, a + row * stride + end,
                        row < end ? 1 : n - end, row - start, n - end, stride);
    }
    return product;
}

static void determinants(ferrule_dtype dtype, const void *matrices, int64_t count, int64_t n, void *results,
                         double *scratch) {
    const int64_t area = n * n;
    for (int64_t first = 0; n <= CPU_SMALL_MATRIX && first < count; first += LANES) {
        tvec_f64 a[CPU_SMALL_MATRIX * CPU_SMALL_MATRIX];
        for (int lane = 0; lane < LANES; lane++)
            for (int64_t i = 0; i < area; i++)
                a[i][lane] = element_at(dtype, matrices, fr_min(first + lane, count - 1) * area + i);
        const tvec_f64 found = eliminate_in_lanes(a, n);
        for (int lane = 0; lane < LANES && first + lane < count; lane++)
            set_element(dtype, results, first + lane, found[lane]);
    }
    for (int64_t matrix = 0; n > CPU_SMALL_MATRIX && matrix < count; matrix++) {
        const int64_t stride = fr_round_up(n, CPU_ELIMINATED_COLUMNS);
        for (int64_t i = 0; i < n; i++)
            for (int64_t j = 0; j < stride; j++)
                scratch[i * stride + j] = j < n ? element_at(dtype, matrices, matrix * area + i * n + j) : 0;
        set_element(dtype, results, matrix, eliminate(scratch, n, stride));
    }
}

const cpu_determinant_kernels CPU_KERNELS(determinant) = {determinants};
