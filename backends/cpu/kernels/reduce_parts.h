// What the reductions and ArgMax share.
#ifndef CPU_KERNELS_REDUCE_PARTS_H
#define CPU_KERNELS_REDUCE_PARTS_H

#include "base/numbers.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/short_slices.h"
#include "cpu/vector/typed.h"

// The number of independent accumulators, which hide the latency of an addition.
#define WAYS 4
// A partial sum takes this many terms before it is added to the total, which bounds the rounding error of a long sum.
#define BATCH 128

// The first two members are constants. CPU_MAX stands for CPU_MIN too: its terms and totals are flipped.
typedef struct reducer {
    ferrule_dtype type; // the lane type of the totals
    cpu_reduction kind;
    vec bits; // for CPU_MAX, see tvec_order_flip; for CPU_WIDE_SUM, those that a sign-extended term keeps
} reducer;

VEC_INLINE reducer extreme_of(ferrule_dtype type, const cpu_reduced_slices *slices) {
    return (reducer){type, CPU_MAX, tvec_order_flip(type, slices->dtype, slices->kind == CPU_MIN)};
}

VEC_INLINE vec flipped(reducer how, vec v) {
    return how.kind == CPU_MAX ? tvec_xor(v, how.bits) : v;
}

VEC_INLINE int64_t term_size(reducer how) {
    return how.kind == CPU_WIDE_SUM ? 4 : tvec_size(how.type);
}

VEC_INLINE vec neutral(reducer how) {
    if (how.kind != CPU_MAX) return tvec_of(how.type, how.kind == CPU_PRODUCT);
    return tvec_is_float(how.type) ? tvec_of(how.type, -INFINITY) : tvec_sign_bits(how.type);
}

// Loads as many of the `left` terms as there are lanes.
VEC_INLINE vec load_terms(reducer how, const char *x, int64_t left) {
    if (how.kind != CPU_WIDE_SUM) return flipped(how, tvec_load_upto(how.type, x, left));
    const vec words = tvec_load_upto(FERRULE_INT32, x, left < VEC_LANES / 2 ? left : VEC_LANES / 2);
#if defined(CPU_BUILD_AVX512)
    const vec wide = (vec)_mm512_cvtepi32_epi64(_mm512_castsi512_si256((__m512i)words));
#elif defined(CPU_BUILD_AVX2)
    const vec wide = (vec)_mm256_cvtepi32_epi64(_mm256_castsi256_si128((__m256i)words));
#else
    const vec wide = (vec)(tvec_i64){((ivec)words)[0], ((ivec)words)[1]};
#endif
    return tvec_and(wide, how.bits);
}

VEC_INLINE vec combine(reducer how, vec a, vec b) {
    if (how.kind == CPU_MAX) return tvec_max_or_nan(how.type, b, a);
    return how.kind == CPU_PRODUCT ? tvec_multiply(how.type, a, b) : tvec_add(how.type, a, b);
}

VEC_INLINE vec add_term(reducer how, vec total, vec term) {
    if (how.kind == CPU_SUM_OF_SQUARES) return tvec_fma(how.type, term, term, total);
    return combine(how, total, how.kind == CPU_SUM_OF_ABS ? tvec_abs(how.type, term) : term);
}

// Accumulates `length` terms, which are `stride` apart, into each of `vectors` totals. Each vector has `left` lanes, or
// all of them.
VEC_INLINE void add_terms(reducer how, const char *x, int64_t length, int64_t stride, int vectors, int64_t left,
                          vec *totals) {
    const int64_t size = term_size(how), lanes = tvec_lanes(how.type);
    const int64_t most = tvec_is_float(how.type) && how.kind != CPU_MAX ? BATCH : length;
    for (int64_t first = 0; first < length; first += most) {
        vec batch[WAYS];
        VEC_FOR (k, WAYS, vectors) batch[k] = neutral(how);
        for (int64_t i = first, end = fr_min(length, first + most); i < end; i++) {
            VEC_FOR (k, WAYS, vectors)
                batch[k] = add_term(how, batch[k], load_terms(how, x + (i * stride + k * lanes) * size, left));
        }
        VEC_FOR (k, WAYS, vectors) totals[k] = combine(how, totals[k], batch[k]);
    }
}

// The total of a contiguous run, in every lane.
VEC_INLINE vec reduce_run(reducer how, const char *x, int64_t length) {
    const int64_t size = term_size(how), lanes = tvec_lanes(how.type), rounds = length / (WAYS * lanes);
    vec total = neutral(how);
    int64_t i = rounds * WAYS * lanes;
    if (rounds > 0) {
        vec totals[WAYS] = {total, total, total, total};
        add_terms(how, x, rounds, WAYS * lanes, WAYS, lanes, totals);
        total = combine(how, combine(how, totals[0], totals[1]), combine(how, totals[2], totals[3]));
    }
    for (; i + lanes <= length; i += lanes) total = add_term(how, total, load_terms(how, x + i * size, lanes));
    if (i < length) {
        const vec last = load_terms(how, x + i * size, length - i);
        total = add_term(how, total, tvec_select(tvec_first_lanes(how.type, length - i), last, neutral(how)));
    }
    TVEC_FOLD(how.type, total, other, combine(how, total, other))
    return total;
}

// Interleaves short contiguous slices from `first` on, and returns them as they lie in the group.
VEC_INLINE cpu_reduced_slices group_of(const cpu_reduced_slices *slices, int64_t size, int64_t first,
                                       cpu_slice_group *group) {
    const int64_t count = fr_min(CPU_GROUP_SLICES, slices->count - first);
    fr_cpu_interleave((cpu_short_slices){size, count, slices->length, slices->stride},
                      (const char *)slices->source + first * slices->stride * size, group);
    return (cpu_reduced_slices){slices->kind,   slices->dtype,    group->bytes, count,
                                slices->length, CPU_GROUP_SLICES, true};
}

#define fr_cpu_arg_extreme CPU_KERNELS(arg_extreme)
void fr_cpu_arg_extreme(const cpu_reduced_slices *slices, bool takes_last, int64_t *indices);

#endif
