#include "cpu/kernels/reduce.h"

#include "base/numbers.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/more_functions.h"

// The number of independent accumulators, which hide the latency of an addition.
#define WAYS 4
// A partial sum takes this many terms before it is added to the total, which bounds the rounding error of a long sum.
#define BATCH 128

VEC_INLINE vec neutral(cpu_reduction kind) {
    return vec_splat(kind == CPU_PRODUCT ? 1 : kind == CPU_MAX ? -INFINITY : kind == CPU_MIN ? INFINITY : 0);
}

VEC_INLINE vec combine(cpu_reduction kind, vec a, vec b) {
    switch (kind) {
    case CPU_PRODUCT: return a * b;
    case CPU_MAX: return vec_max_or_nan(b, a);
    case CPU_MIN: return vec_min_or_nan(b, a);
    default: return a + b;
    }
}

VEC_INLINE vec add_term(cpu_reduction kind, vec total, vec term) {
    if (kind == CPU_SUM_OF_SQUARES) return vec_fma(term, term, total);
    return combine(kind, total, kind == CPU_SUM_OF_ABS ? vec_abs(term) : term);
}

VEC_INLINE float combine_lanes(cpu_reduction kind, vec v) {
    if (kind == CPU_PRODUCT) {
        float product = 1;
        for (int i = 0; i < VEC_LANES; i++) product *= v[i];
        return product;
    }
    if (kind != CPU_MAX && kind != CPU_MIN) return vec_reduce_add(v);
    float nan_or_zero = vec_reduce_add(vec_select(vec_equal(v, v), vec_zero(), v));
    return (kind == CPU_MAX ? vec_reduce_max(v) : -vec_reduce_max(-v)) - nan_or_zero;
}

// Accumulates `length` terms, which are `stride` apart, into each of `vectors` totals. Each vector has `left` lanes, or
// all of them.
VEC_INLINE void add_terms(cpu_reduction kind, const float *x, int64_t length, int64_t stride, int vectors, int64_t left,
                          vec *totals) {
    for (int64_t first = 0; first < length; first += BATCH) {
        vec batch[WAYS];
        VEC_UNROLL
        for (int k = 0; k < vectors; k++) batch[k] = neutral(kind);
        for (int64_t i = first, end = fr_min(length, first + BATCH); i < end; i++) {
            VEC_UNROLL
            for (int k = 0; k < vectors; k++)
                batch[k] = add_term(kind, batch[k], vec_load_upto(x + i * stride + k * VEC_LANES, left));
        }
        VEC_UNROLL
        for (int k = 0; k < vectors; k++) totals[k] = combine(kind, totals[k], batch[k]);
    }
}

VEC_INLINE float reduce_run(cpu_reduction kind, const float *x, int64_t length) {
    vec total = neutral(kind);
    int64_t rounds = length / (WAYS * VEC_LANES), i = rounds * WAYS * VEC_LANES;
    if (rounds > 0) {
        vec totals[WAYS] = {total, total, total, total};
        add_terms(kind, x, rounds, WAYS * VEC_LANES, WAYS, VEC_LANES, totals);
        total = combine(kind, combine(kind, totals[0], totals[1]), combine(kind, totals[2], totals[3]));
    }
    for (; i + VEC_LANES <= length; i += VEC_LANES) total = add_term(kind, total, vec_load(x + i));
    vec last = vec_select(vec_first_lanes(length - i), vec_load_part(x + i, (int)(length - i)), neutral(kind));
    return combine_lanes(kind, add_term(kind, total, last));
}

VEC_INLINE void reduce_strip(cpu_reduction kind, const cpu_reduced_slices *slices, int64_t first, int vectors,
                             int64_t left, bool accumulate, float *target) {
    vec totals[WAYS];
    VEC_UNROLL
    for (int k = 0; k < vectors; k++)
        totals[k] = accumulate ? vec_load_upto(target + first + k * VEC_LANES, left) : neutral(kind);
    add_terms(kind, slices->source + first, slices->length, slices->stride, vectors, left, totals);
    VEC_UNROLL
    for (int k = 0; k < vectors; k++) vec_store_upto(target + first + k * VEC_LANES, totals[k], left);
}

VEC_INLINE void reduce_as(cpu_reduction kind, const cpu_reduced_slices *slices, bool accumulate, float *totals) {
    int64_t i = 0, count = slices->count;
    if (!slices->interleaved) {
        for (; i < count; i++) {
            float total = reduce_run(kind, slices->source + i * slices->stride, slices->length);
            totals[i] = accumulate ? combine(kind, vec_splat(totals[i]), vec_splat(total))[0] : total;
        }
        return;
    }
    for (; i + WAYS * VEC_LANES <= count; i += WAYS * VEC_LANES)
        reduce_strip(kind, slices, i, WAYS, VEC_LANES, accumulate, totals);
    for (; i + 2 * VEC_LANES <= count; i += 2 * VEC_LANES)
        reduce_strip(kind, slices, i, 2, VEC_LANES, accumulate, totals);
    for (; i < count; i += VEC_LANES) reduce_strip(kind, slices, i, 1, count - i, accumulate, totals);
}

static void reduce(const cpu_reduced_slices *slices, bool accumulate, float *totals) {
    switch (slices->kind) {
    case CPU_SUM: reduce_as(CPU_SUM, slices, accumulate, totals); break;
    case CPU_SUM_OF_SQUARES: reduce_as(CPU_SUM_OF_SQUARES, slices, accumulate, totals); break;
    case CPU_SUM_OF_ABS: reduce_as(CPU_SUM_OF_ABS, slices, accumulate, totals); break;
    case CPU_PRODUCT: reduce_as(CPU_PRODUCT, slices, accumulate, totals); break;
    case CPU_MAX: reduce_as(CPU_MAX, slices, accumulate, totals); break;
    case CPU_MIN: reduce_as(CPU_MIN, slices, accumulate, totals); break;
    }
}

// Keeps the highest rank among the lanes where `x` is the extreme. A rank is the index when the last occurrence is
// wanted, and minus the index when the first is.
VEC_INLINE vec better_rank(vec best, vec rank, vec x, vec extreme) {
    vec none = vec_splat(-INFINITY); // a NaN in a slice is always its extreme
    return vec_max(best, vec_select(vec_equal(x, x), vec_select(vec_equal(x, extreme), rank, none), rank));
}

static int64_t arg_in_run(const float *x, int64_t length, float extreme, float sign) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec best = vec_splat(-INFINITY), rank = vec_load(lanes) * sign, wanted = vec_splat(extreme);
    int64_t i = 0;
    for (; i + VEC_LANES <= length; i += VEC_LANES, rank += sign * VEC_LANES)
        best = better_rank(best, rank, vec_load(x + i), wanted);
    rank = vec_select(vec_first_lanes(length - i), rank, vec_splat(-INFINITY));
    return (int64_t)(sign * vec_reduce_max(better_rank(best, rank, vec_load_part(x + i, (int)(length - i)), wanted)));
}

static void arg_extreme(const cpu_reduced_slices *slices, bool takes_last, int64_t *indices) {
    float sign = takes_last ? 1 : -1, extremes[VEC_LANES] = {0};
    for (int64_t first = 0; first < slices->count; first += VEC_LANES) {
        cpu_reduced_slices some = *slices;
        some.source += first * (slices->interleaved ? 1 : slices->stride);
        some.count = fr_min(VEC_LANES, slices->count - first);
        reduce(&some, false, extremes);
        vec best = vec_splat(-INFINITY);
        for (int64_t i = 0; some.interleaved && i < some.length; i++)
            best = better_rank(best, vec_splat(sign * (float)i),
                               vec_load_upto(some.source + i * some.stride, some.count), vec_load(extremes));
        for (int k = 0; k < some.count; k++)
            indices[first + k] = some.interleaved
                                     ? (int64_t)(sign * best[k])
                                     : arg_in_run(some.source + k * some.stride, some.length, extremes[k], sign);
    }
}

static void divide(float *totals, int64_t count, float divisor) {
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store_upto(totals + i, vec_load_upto(totals + i, count - i) / divisor, count - i);
}

static void min_max(const float *source, int64_t length, float extremes[2]) {
    vec least[WAYS] = {0}, greatest[WAYS] = {0};
    int64_t i = 0;
    for (; i + WAYS * VEC_LANES <= length; i += WAYS * VEC_LANES) {
        VEC_UNROLL
        for (int k = 0; k < WAYS; k++) {
            vec x = vec_load(source + i + k * VEC_LANES);
            least[k] = vec_min(x, least[k]);
            greatest[k] = vec_max(x, greatest[k]);
        }
    }
    vec low = vec_min(vec_min(least[0], least[1]), vec_min(least[2], least[3]));
    vec high = vec_max(vec_max(greatest[0], greatest[1]), vec_max(greatest[2], greatest[3]));
    for (; i < length; i += VEC_LANES) {
        vec x = vec_load_upto(source + i, length - i);
        low = vec_min(x, low);
        high = vec_max(x, high);
    }
    extremes[0] = -vec_reduce_max(-low);
    extremes[1] = vec_reduce_max(high);
}

static void magnitudes(const float *source, int64_t length, float *smallest, float *largest) {
    vec least = vec_splat(INFINITY), greatest = vec_zero();
    for (int64_t i = 0; i < length; i += VEC_LANES) {
        vec size = vec_abs(vec_load_upto(source + i, length - i));
        least = vec_min(vec_select(vec_equal(size, vec_zero()), vec_splat(INFINITY), size), least);
        greatest = vec_max(size, greatest);
    }
    *smallest = -vec_reduce_max(-least);
    *largest = vec_reduce_max(greatest);
}

static void widen(const void *source, ferrule_dtype dtype, int64_t length, float centre, float *target) {
    for (int64_t i = 0; i < length; i += VEC_LANES) {
        vec x = dtype == FERRULE_FLOAT16 ? vec_load_f16_upto((const uint16_t *)source + i, length - i)
                : dtype == FERRULE_BFLOAT16
                    ? vec_load_bf16_upto((const uint16_t *)source + i, length - i)
                    : vec_load_bytes_upto((const uint8_t *)source + i, dtype == FERRULE_INT8, length - i);
        vec_store_upto(target + i, x - centre, length - i);
    }
}

static float largest(const float *source, int64_t length) {
    vec greatest = vec_zero();
    ivec nans = {0};
    for (int64_t i = 0; i < length; i += VEC_LANES) {
        vec size = vec_abs(vec_load_upto(source + i, length - i));
        greatest = vec_max(size, greatest);
        nans |= (ivec)size > (ivec)vec_splat(INFINITY);
    }
    return vec_reduce_add(__builtin_convertvector(nans, vec)) != 0 ? NAN : vec_reduce_max(greatest);
}

const cpu_reduce_kernels CPU_KERNELS(reduce) = {reduce, arg_extreme, divide, min_max, magnitudes, widen, largest};
