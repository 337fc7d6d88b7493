// Balancing B, and rounding its columns to int16.
#include <math.h>

#include "cpu/kernels/scaled_blocks.h"
#include "cpu/kernels/scaled_faintest.h"
#include "cpu/kernels/scaled_int8.h"
#include "cpu/vector/functions.h"

// A block's largest weight is an outlier above this many times the mean magnitude of the others that are not 0, if
// there are enough of those to judge by. Trained layers have up to one such weight in 2000.
#define OUTLIER_RATIO 20
#define MIN_OTHERS 6
// A larger weight could make a scaled sum overflow where the true one does not.
#define MAX_WEIGHT 1e25f
// The largest weight in a block counts as at least this, which keeps its scale a normal number.
#define MIN_LARGEST 1e-33f
// A weight that rounds to less than this is faint: its error is over 40 times float16's. Where three quarters of a
// block are faint, the rest are outliers.
#define FAINT 32
// Weights that round to less than this, and have no entry among the faintest, are completed by outliers.
#define FEW_DIGITS 4
// By chance, a column's third smallest weight is over NEARLY_ZERO. If it is under 1, few others have few digits.
#define NEARLY_ZERO 0.125f
#define MOST_BY_CHANCE 4
// This share of the errors so far moves the threshold between two integers, by less than would change a whole number.
#define FEEDBACK 0.25f
#define MAX_SHIFT 0.45f

VEC_INLINE vec one_if(vec_mask mask) {
    return vec_select(mask, vec_splat(1), vec_zero());
}

typedef struct column_sizes {
    vec largest, total, nonzero;
} column_sizes;

static column_sizes measure_columns(const cpu_column_block *block) {
    column_sizes sizes = {0};
    for (int64_t k = 0; k < block->length; k++) {
        vec x = vec_abs(vec_load(block->values + k * VEC_LANES));
        sizes.largest = vec_max(sizes.largest, x);
        sizes.total += x;
        sizes.nonzero += one_if(vec_less(vec_zero(), x));
    }
    return sizes;
}

// An outlier leaves behind the smallest weight of its sign rather than 0, so that an infinity in A does not become NaN.
static void take_outliers(const cpu_column_block *block, int lane, float limit) {
    float *column = block->values + lane, smallest = limit;
    for (int64_t k = 0; k < block->length; k++)
        if (column[k * VEC_LANES] != 0) smallest = fminf(smallest, fabsf(column[k * VEC_LANES]));
    for (int32_t k = 0; k < block->length; k++, column += VEC_LANES) {
        if (fabsf(*column) <= limit) continue;
        float left = copysignf(smallest, *column);
        block->add_outlier(block->context, (cpu_scaled_outlier){lane, k, *column - left});
        *column = left;
    }
}

// Takes out the weights above `limits` in the columns where `is_wanted` is 1. Returns whether there were any.
static bool take_all_outliers(const cpu_column_block *block, const column_sizes *sizes, vec is_wanted, vec limits) {
    is_wanted *= one_if(vec_less(vec_splat(MIN_OTHERS), sizes->nonzero)) *
                 one_if(vec_less(vec_max(limits, vec_splat(MIN_LARGEST)), sizes->largest));
    if (!vec_any_nonzero(is_wanted)) return false;
    for (int lane = 0; lane < VEC_LANES; lane++)
        if (is_wanted[lane] != 0) take_outliers(block, lane, limits[lane]);
    return true;
}

// For the same reason, only 0 is rounded to 0. Inputs often have a large mean, as after a ReLU, which multiplies the
// sum of a block's errors. So near-ties are rounded against `excess`, that sum so far.
VEC_INLINE ivec round_weights(vec x, vec multiplier, vec *faint, vec *excess) {
    const vec is_other = one_if(vec_less(vec_zero(), vec_abs(x))), exact = x * multiplier;
    const vec shift = vec_clamp(*excess * FEEDBACK, vec_splat(-MAX_SHIFT), vec_splat(MAX_SHIFT));
    const vec rounded = vec_with_sign(vec_max(vec_abs(vec_round(exact - shift)), is_other), x);
    *faint += vec_select(vec_less(vec_abs(exact), vec_splat(FAINT)), is_other, vec_zero());
    *excess += rounded - exact;
    return vec_to_int(rounded);
}

// Stores the block's words, and counts its faint weights. Returns what it multiplied each column by.
static vec store_words(const cpu_column_block *block, vec largest, vec *faint) {
    const int64_t length = block->length;
    const float *values = block->values;
    const vec inverse = 1 / vec_max(largest, vec_splat(MIN_LARGEST));
    vec squares[2] = {0}, counts[2] = {0}, excesses[2] = {0};
    for (int64_t k = 0; k < length; k += 2) {
        vec first = vec_load(values + k * VEC_LANES) * inverse;
        vec second = k + 1 < length ? vec_load(values + (k + 1) * VEC_LANES) * inverse : vec_zero();
        squares[0] = vec_fma(first, first, squares[0]);
        squares[1] = vec_fma(second, second, squares[1]);
    }
    const vec multiplier = block_multiplier(vec_splat(1), squares[0] + squares[1], MAX_B) * inverse;
    const int64_t width = block->width;
    uint32_t *row = block->target + CPU_PANEL_HEADERS * width;
    for (int64_t k = 0; k < length; k += 2, row += width) {
        vec second = k + 1 < length ? vec_load(values + (k + 1) * VEC_LANES) : vec_zero();
        uvec_store(row,
                   join_pairs(round_weights(vec_load(values + k * VEC_LANES), multiplier, &counts[0], &excesses[0]),
                              round_weights(second, multiplier, &counts[1], &excesses[1])));
    }
    *faint = counts[0] + counts[1];
    return multiplier;
}

// Adds an outlier for each weight of a column that has few digits, and whose key is `unlisted` or more.
static void complete_faint_weights(const cpu_column_block *block, int lane, vec multiplier, float unlisted) {
    for (int32_t k = 0; k < block->length; k++) {
        const vec exact = vec_load(block->values + k * VEC_LANES) * multiplier;
        const float key = faintest_keys(exact, k)[lane];
        if (key >= FEW_DIGITS) continue;
        if (key < unlisted) continue;
        const uvec words = uvec_load(block->target + (CPU_PANEL_HEADERS + k / 2) * block->width);
        const float rest = exact[lane] - (float)half_of_pairs(words, k % 2)[lane];
        block->add_outlier(block->context, (cpu_scaled_outlier){lane, k, rest / multiplier[lane]});
    }
}

// If a column has more weights with few digits than come by chance, their rows count as having zeros.
static bool mark_near_zeros(const cpu_column_block *block, int lane, float multiplier, float unlisted) {
    const float *column = block->values + lane, limit = FEW_DIGITS / multiplier;
    int count = 0;
    for (int64_t k = 0; k < block->length; k++)
        count += column[k * VEC_LANES] != 0 && fabsf(column[k * VEC_LANES]) < limit;
    if (unlisted >= NEARLY_ZERO && (unlisted >= 1 || count <= MOST_BY_CHANCE)) return false;
    for (int64_t k = 0; k < block->length; k++)
        if (fabsf(column[k * VEC_LANES]) < limit) __atomic_store_n(&block->row_has_zeros[k], 1, __ATOMIC_RELAXED);
    return true;
}

// Stores the entries of scaled_faintest.h. Returns whether it marked any rows as having zeros.
static bool store_faintest(const cpu_column_block *block, vec multiplier, vec largest) {
    vec least[FAINTEST_COUNT + 1];
    for (int i = 0; i <= FAINTEST_COUNT; i++) least[i] = vec_splat(INFINITY);
    for (int64_t k = 0; k < block->length; k++) {
        vec keys = faintest_keys(vec_load(block->values + k * VEC_LANES) * multiplier, k);
        VEC_UNROLL
        for (int i = 0; i <= FAINTEST_COUNT; i++) {
            const vec greater = vec_max(least[i], keys);
            least[i] = vec_min(least[i], keys);
            keys = greater;
        }
    }
    for (int i = 0; i < FAINTEST_COUNT; i++)
        store_entries(block->faintest + block->width * ENTRY_BYTES * i, block->width, least[i]);
    const vec unlisted =
        vec_select(vec_less(vec_splat(MIN_LARGEST), largest), least[FAINTEST_COUNT], vec_splat(INFINITY));
    bool has_near_zeros = false;
    for (unsigned bits = vec_nonzero_bits(one_if(vec_less(unlisted, vec_splat(FEW_DIGITS)))); bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        complete_faint_weights(block, lane, multiplier, unlisted[lane]);
        has_near_zeros |= mark_near_zeros(block, lane, multiplier[lane], unlisted[lane]);
    }
    return has_near_zeros;
}

static unsigned round_columns(const cpu_column_block *block) {
    const int64_t length = block->length, width = block->width;
    column_sizes sizes;
    vec multiplier, faint, is_lost;
    for (;;) {
        sizes = measure_columns(block);
        if (vec_any_nonzero(1 - one_if(vec_less(sizes.total, vec_splat(MAX_WEIGHT))))) return CPU_UNSUITED;
        // The floor keeps the rounding error of the total from hiding the others.
        const vec others = vec_max(sizes.total - sizes.largest, sizes.total * 0x1p-12f);
        if (take_all_outliers(block, &sizes, vec_splat(1),
                              others * OUTLIER_RATIO / vec_max(sizes.nonzero - 1, vec_splat(1))))
            continue;
        multiplier = store_words(block, sizes.largest, &faint);
        is_lost = one_if(vec_less(vec_max(sizes.nonzero * 0.75f, vec_splat(MIN_OTHERS)), faint)) *
                  one_if(vec_less(vec_splat(MIN_LARGEST), sizes.largest));
        if (!take_all_outliers(block, &sizes, is_lost, OUTLIER_RATIO * FAINT / multiplier)) break;
    }
    uvec products = {0};
#if defined(SCALED_WINOGRAD_TILE_ROWS)
    const uint32_t *rows = block->target + CPU_PANEL_HEADERS * width;
    for (int64_t group = 0; group + GROUP_WORDS <= (length + 1) / 2; group += GROUP_WORDS)
        for (int64_t word = group; word < group + PAIRED_WORDS; word += 2)
            products = add_dot_words(products, uvec_load(rows + word * width), uvec_load(rows + (word + 1) * width));
#endif
    const vec is_used = one_if(vec_less(vec_zero(), sizes.largest));
    vec_store((float *)block->target, is_used / multiplier);
    uvec_store(block->target + width, -products);

    const bool has_zeros = vec_any_nonzero(is_used * ((float)length - sizes.nonzero));
    if (has_zeros) mark_zero_rows(block, is_used);
    const bool has_near_zeros = store_faintest(block, multiplier, sizes.largest);
    return (has_zeros || has_near_zeros ? CPU_HAS_ZEROS : 0) | (vec_any_nonzero(is_lost) ? CPU_UNSUITED : 0);
}

static void add_roots(const float *values, int64_t count, float *roots, float *counts) {
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec x = vec_abs(vec_load_upto(values + i, count - i));
        vec_store_upto(roots + i, vec_load_upto(roots + i, count - i) + vec_sqrt(x), count - i);
        vec_store_upto(counts + i, vec_load_upto(counts + i, count - i) + one_if(vec_less(vec_zero(), x)), count - i);
    }
}

static float sum_roots(const float *values, int64_t count, float *nonzero) {
    vec roots = vec_zero(), counts = vec_zero();
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec x = vec_abs(vec_load_upto(values + i, count - i));
        roots += vec_sqrt(x);
        counts += one_if(vec_less(vec_zero(), x));
    }
    *nonzero = vec_reduce_add(counts);
    return vec_reduce_add(roots);
}

static void multiply_vectors(float *vectors, const float *factors, int64_t count) {
    for (int64_t i = 0; i < count; i++, vectors += VEC_LANES) vec_store(vectors, vec_load(vectors) * factors[i]);
}

static void read_column(const uint32_t *block, int64_t width, int64_t column, int64_t length, float *values) {
    const int64_t lane = column % VEC_LANES;
    const uint32_t *scales = block + column - lane, *words = scales + CPU_PANEL_HEADERS * width;
    const float scale = ((vec)uvec_load(scales))[lane];
    for (int64_t k = 0; k < length; k++) {
        const ivec weights = half_of_pairs(uvec_load(words + k / 2 * width), (int)(k % 2));
        values[k] = scale * (float)weights[lane];
    }
}

const cpu_scaled_kernels CPU_KERNELS(scaled) = {{2, INT16_BLOCK, 2, scale_int16_rows, round_columns},
                                                {4, INT8_BLOCK, INT8_HALF, scale_int8_rows, round_int8_columns, true},
                                                add_roots,
                                                sum_roots,
                                                multiply_vectors,
                                                read_column};
