#include "cpu/kernels/pairwise.h"

#include "base/numbers.h"
#include "cpu/kernels/element_types.h"
#include "cpu/vector/vector.h"
#include "ops/ml/pairwise.h"

// ---- Distances ----

#define TILE_ROWS 4

typedef double vec_f64 __attribute__((vector_size(VEC_LANES * 4)));
typedef vec vec_f32;

VEC_INLINE vec_f32 add_square_f32(vec_f32 sum, vec_f32 x) {
    return vec_fma(x, x, sum);
}

VEC_INLINE vec_f64 add_square_f64(vec_f64 sum, vec_f64 x) {
    return sum + x * x;
}

// clang-format off
#define DEFINE_DISTANCES(name, T, ...)                                                                                 \
    VEC_INLINE void tile_##name(const cpu_distances *p, int64_t first, int rows) {                                     \
        enum { VECTORS = CPU_DISTANCE_VECTORS, WIDTH = VECTORS * sizeof(vec) / sizeof(T) };                            \
        const T *a = (const T *)p->a + first * p->a_stride;                                                            \
        const vec_##name *b = p->panel;                                                                                \
        vec_##name sums[TILE_ROWS][VECTORS] = {0};                                                                     \
        for (int64_t k = 0; k < p->features; k++, b += VECTORS) {                                                      \
            VEC_FOR(r, TILE_ROWS, rows) VEC_FOR(v, VECTORS, VECTORS)                                                   \
                sums[r][v] = add_square_##name(sums[r][v], b[v] - a[r * p->a_stride + k]);                             \
        }                                                                                                              \
        VEC_FOR(r, TILE_ROWS, rows) {                                                                                  \
            T row[WIDTH], *result = (T *)p->result + (first + r) * p->result_stride;                                   \
            VEC_FOR(v, VECTORS, VECTORS) memcpy(row + v * WIDTH / VECTORS, &sums[r][v], sizeof(vec));                  \
            if (p->takes_root) {                                                                                       \
                _Pragma("omp simd") for (int j = 0; j < WIDTH; j++)                                                    \
                    row[j] = _Generic(row[j], float: sqrtf, double: sqrt)(row[j]);                                     \
            }                                                                                                          \
            if (p->columns == WIDTH) memcpy(result, row, sizeof row);                                                  \
            else memcpy(result, row, (size_t)p->columns * sizeof(T));                                                  \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    static void distances_##name(const cpu_distances *given) {                                                         \
        const cpu_distances p = *given;                                                                                \
        int64_t row = 0;                                                                                               \
        for (; row + TILE_ROWS <= p.rows; row += TILE_ROWS) tile_##name(&p, row, TILE_ROWS);                           \
        for (; row < p.rows; row++) tile_##name(&p, row, 1);                                                           \
    }
// clang-format on
CPU_FLOAT_TYPES(DEFINE_DISTANCES) // NOLINT(bugprone-macro-parentheses): T is a type

// ---- One against one. Each lane of a vector is a sample. ----

// One pair's column, for a vector of samples from `first` on. Lanes past the last sample repeat it.
VEC_INLINE vec load_pair(const cpu_pairs *p, int64_t first, int64_t pair) {
    float lanes[VEC_LANES];
    int64_t stride = p->classes * (p->classes - 1) / 2;
    for (int i = 0; i < VEC_LANES; i++) lanes[i] = p->pairs[fr_min(first + i, p->rows - 1) * stride + pair];
    return vec_load(lanes);
}

static void vote(const cpu_pairs *p) {
    const int64_t classes = p->classes;
    vec *wins = p->scratch, one = vec_splat(1);
    for (int64_t first = 0; first < p->rows; first += VEC_LANES) {
        vec best = vec_zero(), most = -one;
        for (int64_t i = 0; i < classes; i++) wins[i] = vec_zero();
        for (int64_t i = 0, pair = 0; i < classes; i++) {
            for (int64_t j = i + 1; j < classes; j++) {
                vec won = vec_select(vec_less(vec_zero(), load_pair(p, first, pair++)), one, vec_zero());
                wins[i] += won;
                wins[j] += one - won;
            }
            best = vec_select(vec_less(most, wins[i]), vec_splat((float)i), best);
            most = vec_max(most, wins[i]);
        }
        for (int i = 0; i < fr_min(VEC_LANES, p->rows - first); i++)
            ((int64_t *)p->result)[first + i] = (int64_t)best[i];
    }
}

static void fill_q(const cpu_pairs *p, int64_t first, vec *q) {
    const int64_t classes = p->classes;
    for (int64_t i = 0; i < classes; i++) q[i * classes + i] = vec_zero();
    for (int64_t i = 0, pair = 0; i < classes; i++) {
        for (int64_t j = i + 1; j < classes; j++) {
            vec wins = load_pair(p, first, pair++), loses = 1.0f - wins;
            q[i * classes + i] += loses * loses;
            q[j * classes + j] += wins * wins;
            q[i * classes + j] = q[j * classes + i] = -wins * loses;
        }
    }
}

// One round of the descent. A sample that is done takes steps of zero. Returns false if all of them are.
static bool descend(const vec *q, int64_t classes, vec *p, vec *qp) {
    vec pqp = vec_zero(), error = vec_zero();
    for (int64_t i = 0; i < classes; i++) {
        vec sum = vec_zero();
        for (int64_t j = 0; j < classes; j++) sum = vec_fma(q[i * classes + j], p[j], sum);
        qp[i] = sum;
        pqp = vec_fma(p[i], sum, pqp);
    }
    for (int64_t i = 0; i < classes; i++) error = vec_max(vec_abs(qp[i] - pqp), error);
    vec_mask is_done = vec_less(error, vec_splat(FR_COUPLING_TOLERANCE / (float)classes));
    if (!vec_any_nonzero(vec_select(is_done, vec_zero(), vec_splat(1)))) return false;
    for (int64_t i = 0; i < classes; i++) {
        const vec *row = q + i * classes;
        vec step = vec_select(is_done, vec_zero(), (pqp - qp[i]) / row[i]), scale = 1.0f / (1.0f + step);
        pqp = (pqp + step * (step * row[i] + 2.0f * qp[i])) * scale * scale;
        p[i] += step;
        for (int64_t j = 0; j < classes; j++) {
            qp[j] = vec_fma(step, row[j], qp[j]) * scale;
            p[j] *= scale;
        }
    }
    return true;
}

static void couple(const cpu_pairs *given) {
    const int64_t classes = given->classes;
    vec *q = given->scratch, *p = q + classes * classes;
    float *result = given->result;
    for (int64_t first = 0; first < given->rows; first += VEC_LANES) {
        fill_q(given, first, q);
        for (int64_t i = 0; i < classes; i++) p[i] = vec_splat(1 / (float)classes);
        for (int round = 0; round < FR_COUPLING_ROUNDS && descend(q, classes, p, p + classes);) round++;
        for (int lane = 0; lane < fr_min(VEC_LANES, given->rows - first); lane++) {
            for (int64_t i = 0; i < classes; i++) *result++ = p[i][lane];
        }
    }
}

const cpu_pairwise_kernels CPU_KERNELS(pairwise) = {distances_f32, distances_f64, vote, couple};
