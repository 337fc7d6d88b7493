#include "cpu/kernels/forest.h"

#include <math.h>

#include "base/numbers.h"
#include "cpu/kernels/element_types.h"
#include "cpu/scalars.h"
#include "cpu/vector/vector.h"

typedef uint32_t key_vector __attribute__((vector_size(VEC_LANES * 4)));

// ---- Keys ----

VEC_INLINE uint32_t order_key(uint32_t bits, uint32_t missing_key) {
    return (bits & INT32_MAX) > 0x7F800000 ? missing_key : cpu_float_key(bits);
}

// A binary search whose branches do not depend on `x`.
VEC_INLINE uint32_t searched_key(const cpu_forest *forest, const cpu_forest_column *column, double x) {
    const double *points = forest->points + column->first_point;
    uint32_t at = 0;
    for (uint32_t left = (uint32_t)column->point_count; left > 1; left -= left / 2)
        at += points[at + left / 2] <= x ? left / 2 : 0;
    uint32_t key = column->kind == CPU_SET_COLUMN ? (uint32_t)(points[at] == x) << at : 1 + at + (points[at] < x);
    return isnan(x) ? column->missing_key : key;
}

VEC_INLINE uint32_t key_at(const cpu_forest *forest, const cpu_forest_column *column, const void *samples, int64_t at) {
    if (column->kind != CPU_ORDER_COLUMN) {
        double x = cpu_get_real(samples, at, forest->counts.is_double);
        return searched_key(forest, column, x);
    }
    uint32_t bits;
    memcpy(&bits, (const float *)samples + at, sizeof bits);
    return order_key(bits, column->missing_key);
}

static void key_rows(const cpu_forest *given, const cpu_forest_rows *rows, uint32_t *restrict keys) {
    const cpu_forest forest = *given;
    for (int64_t row = 0; row < rows->count; row++) {
        uint32_t *own = keys + cpu_small_block_offset(&forest, row);
        own[0] = 0;
        for (int64_t i = 1; i < forest.counts.columns; i++) {
            int64_t at = row * rows->row_stride + forest.columns[i].feature * rows->feature_stride;
            own[i * CPU_FOREST_SMALL_BLOCK] = key_at(&forest, &forest.columns[i], rows->samples, at);
        }
    }
}

// Keys past the last sample are zeros, up to a whole sweep.
static void key_columns(const cpu_forest *forest, const cpu_forest_rows *rows, uint32_t *restrict keys) {
    const int64_t count = rows->count, stride = rows->row_stride, padded = fr_round_up(count, CPU_FOREST_SWEEP);
    memset(keys, 0, CPU_FOREST_BLOCK * sizeof *keys);
    for (int64_t i = 1; i < forest->counts.columns; i++) {
        const cpu_forest_column column = forest->columns[i];
        int64_t first = column.feature * rows->feature_stride;
        keys += CPU_FOREST_STRIDE;
        if (padded > count) memset(keys + count, 0, (size_t)(padded - count) * sizeof *keys);
        if (column.kind != CPU_ORDER_COLUMN) {
            for (int64_t r = 0; r < count; r++) keys[r] = key_at(forest, &column, rows->samples, first + r * stride);
            continue;
        }
        const float *x = (const float *)rows->samples + first;
#pragma GCC unroll 4
        for (int64_t r = 0; r < count; r++) memcpy(&keys[r], &x[r * stride], sizeof *keys);
#pragma omp simd
        for (int64_t r = 0; r < padded; r++) keys[r] = order_key(keys[r], column.missing_key);
    }
}

// ---- Finding leaves ----

VEC_INLINE key_vector pass_node(const cpu_swept_node *node, key_vector keys, key_vector places) {
    key_vector right_place = (key_vector){0} + node->right_place;
#if defined(CPU_BUILD_AVX512)
    __mmask16 right = _mm512_cmpgt_epu32_mask((__m512i)keys, _mm512_set1_epi32((int)node->threshold));
    __mmask16 moves = _mm512_mask_cmpeq_epi32_mask(right, (__m512i)places, _mm512_set1_epi32((int)node->place));
    return (key_vector)_mm512_mask_mov_epi32((__m512i)places, moves, (__m512i)right_place);
#else
    // AVX2 compares only signed words.
    ivec moves = ((ivec)keys ^ INT32_MIN) > (((ivec){0} + (int32_t)node->threshold) ^ INT32_MIN);
    moves &= places == node->place;
#if defined(CPU_BUILD_AVX2)
    return (key_vector)_mm256_blendv_ps((vec)places, (vec)right_place, (vec)moves);
#else
    return places ^ ((places ^ right_place) & (key_vector)moves);
#endif
#endif
}

VEC_INLINE void sweep(const cpu_forest *forest, const cpu_tree *tree, const uint32_t *keys, int64_t count, uint32_t *at,
                      bool has_sets) {
    enum { VECTORS = VEC_LANES >= 8 ? CPU_FOREST_SWEEP / VEC_LANES : 8 };
    const cpu_swept_node *swept = forest->swept + tree->first_swept, *end = swept + tree->swept_count;
    for (int64_t first = 0; first < count; first += (int64_t)VECTORS * VEC_LANES) {
        key_vector places[VECTORS];
        VEC_FOR (v, VECTORS, VECTORS) places[v] = (key_vector){0} + tree->first_place;
        for (const cpu_swept_node *node = swept; node < end; node++) {
            VEC_FOR (v, VECTORS, VECTORS) {
                key_vector key;
                memcpy(&key, keys + first + node->column + (int64_t)v * VEC_LANES, sizeof key);
                places[v] = pass_node(node, has_sets ? key & node->mask : key, places[v]);
            }
        }
        VEC_FOR (v, VECTORS, VECTORS) memcpy(at + first + (int64_t)v * VEC_LANES, &places[v], sizeof places[v]);
    }
}

// One step of walker `i`. Walkers are the samples of a block, or else trees that share one sample's keys.
VEC_INLINE uint32_t step(const uint32_t *nodes, uint64_t at, const uint32_t *keys, int64_t i, bool are_samples,
                         bool has_sets) {
    uint64_t column = nodes[at + CPU_NODE_COLUMN];
    uint32_t key = keys[are_samples ? column + i : column / (CPU_FOREST_STRIDE / CPU_FOREST_SMALL_BLOCK)];
    if (has_sets) key &= nodes[at + CPU_NODE_MASK];
    return nodes[at + CPU_NODE_CHILD] + (key > nodes[at + CPU_NODE_THRESHOLD]);
}

// All walkers take one step before any takes the next, so the processor overlaps their loads.
VEC_INLINE void walk(const uint32_t *nodes, cpu_walk plan, const uint32_t *keys, int64_t count, uint32_t *restrict at,
                     bool are_samples, bool has_sets) {
    for (int32_t level = 0; level < plan.steps; level++) {
        int64_t i = 0;
        for (; i + 8 <= count; i += 8) {
            const uint32_t *group = keys + (are_samples ? i : 0);
            __asm__("" : "+r"(group)); // or the compiler adds `i` to each column, rather than use this as a base
            VEC_FOR (j, 8, 8) at[i + j] = step(nodes, at[i + j], group, j, are_samples, has_sets);
        }
        for (; i < count; i++) at[i] = step(nodes, at[i], keys, i, are_samples, has_sets);
    }
    if (!plan.is_ragged) return;
    uint32_t moving[CPU_FOREST_BLOCK];
    for (int64_t i = 0; i < count; i++) moving[i] = (uint32_t)i;
    while (count) {
        int64_t kept = 0;
#pragma GCC unroll 4
        for (int64_t j = 0; j < count; j++) {
            uint32_t i = moving[j], from = at[i];
            at[i] = step(nodes, from, keys, i, are_samples, has_sets);
            moving[kept] = i;
            kept += at[i] != from;
        }
        count = kept;
    }
}

static void find_leaves(const cpu_forest *forest, int64_t tree, const uint32_t *keys, int64_t count, uint32_t *at) {
    if (forest->counts.has_sets) {
        sweep(forest, &forest->trees[tree], keys, count, at, true);
        walk(forest->nodes, forest->trees[tree].walk, keys, count, at, true, true);
    } else {
        sweep(forest, &forest->trees[tree], keys, count, at, false);
        walk(forest->nodes, forest->trees[tree].walk, keys, count, at, true, false);
    }
}

static void walk_trees(const cpu_forest *forest, int64_t block, const uint32_t *keys, uint32_t *leaves) {
    int64_t first = block * CPU_FOREST_BLOCK, count = fr_min(CPU_FOREST_BLOCK, forest->counts.trees - first);
    uint32_t *at = memcpy(leaves + first, forest->roots + first, (size_t)count * sizeof *at);
    if (forest->counts.has_sets)
        walk(forest->nodes, forest->block_walks[block], keys, count, at, false, true);
    else
        walk(forest->nodes, forest->block_walks[block], keys, count, at, false, false);
}

// ---- Scores. Each sample's votes are added in the order of the trees, however the work is divided. ----

// clang-format off
#define DEFINE_SCORING(name, T, ...)                                                                                   \
    VEC_INLINE T weight_##name(const cpu_forest *forest, uint32_t leaf) {                                              \
        if (sizeof(T) > sizeof leaf) return ((const T *)forest->leaves)[forest->nodes[leaf]];                          \
        float weight;                                                                                                  \
        memcpy(&weight, &forest->nodes[leaf], sizeof weight);                                                          \
        return weight;                                                                                                 \
    }                                                                                                                  \
                                                                                                                       \
    /* Adds the votes of `count` leaves, from tree `tree` on. Each moves on by `tree_step` and by `sums_step`. */      \
    VEC_INLINE void add_##name(const cpu_forest *forest, const uint32_t *leaves, int64_t count, int64_t tree,          \
                               int64_t tree_step, T *restrict sums, int64_t sums_step) {                               \
        typedef T four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));                     \
        const int64_t width = forest->counts.width;                                                                    \
        if (forest->counts.leaf_kind == CPU_LEAF_ONE && width == 1) {                                                  \
            for (int64_t i = 0; i < count; i++) sums[sums_step ? i : 0] += weight_##name(forest, leaves[i]);           \
        } else if (forest->counts.leaf_kind == CPU_LEAF_ONE) {                                                         \
            for (int64_t i = 0; i < count; i++)                                                                        \
                sums[i * sums_step + forest->trees[tree + i * tree_step].target] += weight_##name(forest, leaves[i]);  \
        } else if (forest->counts.leaf_kind == CPU_LEAF_ROW) {                                                         \
            const T *weights = forest->leaves;                                                                         \
            const uint32_t *nodes = forest->nodes;                                                                     \
            for (int64_t k = 0; k < width; k += 4) {                                                                   \
                for (int64_t i = 0; i < count; i++)                                                                    \
                    *(four *)(sums + i * sums_step + k) += *(const four *)(weights + nodes[leaves[i]] + k);            \
            }                                                                                                          \
        } else {                                                                                                       \
            for (int64_t i = 0; i < count; i++, sums += sums_step) {                                                   \
                const cpu_leaf_vote *vote = (const cpu_leaf_vote *)forest->leaves + forest->nodes[leaves[i]];          \
                do {                                                                                                   \
                    T *sum = &sums[vote->target], weight = (T)vote->weight;                                            \
                    if (!forest->counts.extreme) *sum += weight;                                                       \
                    else if (isnan(*sum) || (forest->counts.extreme < 0 ? weight < *sum : weight > *sum))              \
                        *sum = weight;                                                                                 \
                } while (!vote++->is_last);                                                                            \
            }                                                                                                          \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    static void clear_##name(const cpu_forest *forest, T *sums, int64_t rows) {                                        \
        T no_vote = forest->counts.extreme ? NAN : -0.0f;                                                              \
        for (int64_t i = 0, count = rows * forest->counts.width; i < count; i++) sums[i] = no_vote;                    \
    }                                                                                                                  \
                                                                                                                       \
    static void finish_##name(const cpu_forest *given, const cpu_forest_rows *rows, int64_t first, int64_t count,      \
                              const T *sums) {                                                                         \
        const cpu_forest forest = *given;                                                                              \
        T *scores = rows->scores;                                                                                      \
        for (int64_t row = first; row < first + count; row++, sums += forest.counts.width) {                           \
            int64_t best = -1;                                                                                         \
            T highest = 0;                                                                                             \
            for (int64_t k = 0; k < forest.counts.targets; k++) {                                                      \
                T score = sums[k];                                                                                     \
                bool is_empty = forest.counts.extreme ? isnan(score) : (score == 0) & !!signbit(score);                \
                score = forest.counts.extreme && is_empty ? 0 : score + 0;                                             \
                if (forest.divisor > 1) score /= (T)forest.divisor;                                                    \
                if (k < forest.base_count) score += (T)forest.bases[k];                                                \
                if (scores) scores[row * forest.counts.targets + k] = score;                                           \
                bool leads = (!is_empty | (k < forest.base_count)) & ((best < 0) | (score > highest));                 \
                best = leads ? k : best;                                                                               \
                highest = leads ? score : highest;                                                                     \
            }                                                                                                          \
            if (rows->best) rows->best[row] = fr_max(best, 0);                                                         \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    static void score_block_##name(const cpu_forest *forest, const cpu_forest_rows *rows, uint32_t *keys, T *sums) {   \
        _Alignas(64) uint32_t leaves[CPU_FOREST_BLOCK];                                                                \
        clear_##name(forest, sums, rows->count);                                                                       \
        for (int64_t tree = 0; tree < forest->counts.trees; tree++) {                                                  \
            find_leaves(forest, tree, keys, rows->count, leaves);                                                      \
            add_##name(forest, leaves, rows->count, tree, 0, sums, forest->counts.width);                              \
        }                                                                                                              \
        finish_##name(forest, rows, 0, rows->count, sums);                                                             \
    }                                                                                                                  \
                                                                                                                       \
    static void score_leaves_##name(const cpu_forest *forest, const cpu_forest_rows *rows, const uint32_t *leaves,     \
                                    T *sums) {                                                                         \
        for (int64_t row = 0; row < rows->count; row++) {                                                              \
            clear_##name(forest, sums, 1);                                                                             \
            add_##name(forest, leaves + row * forest->counts.trees, forest->counts.trees, 0, 1, sums, 0);              \
            finish_##name(forest, rows, row, 1, sums);                                                                 \
        }                                                                                                              \
    }
// clang-format on
CPU_FLOAT_TYPES(DEFINE_SCORING) // NOLINT(bugprone-macro-parentheses): T is a type

static void score_block(const cpu_forest *forest, const cpu_forest_rows *rows, uint32_t *keys, void *sums) {
    key_columns(forest, rows, keys);
    if (forest->counts.is_double)
        score_block_f64(forest, rows, keys, sums);
    else
        score_block_f32(forest, rows, keys, sums);
}

static void score_leaves(const cpu_forest *forest, const cpu_forest_rows *rows, const uint32_t *leaves, void *sums) {
    if (forest->counts.is_double)
        score_leaves_f64(forest, rows, leaves, sums);
    else
        score_leaves_f32(forest, rows, leaves, sums);
}

const cpu_forest_kernels CPU_KERNELS(forest) = {score_block, key_rows, walk_trees, score_leaves};
