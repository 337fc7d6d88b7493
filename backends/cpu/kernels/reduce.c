#include "cpu/kernels/reduce.h"

#include "cpu/kernels/reduce_parts.h"
#include "cpu/kernels/short_slices.h"
#include "cpu/vector/formats.h"

// Slices up to this length are interleaved first.
#define SHORT_LENGTH 4
// Those of up to this many vectors are folded together.
#define BRIEF_VECTORS 8

VEC_INLINE void reduce_strip(reducer how, const cpu_reduced_slices *slices, int64_t first, int vectors, int64_t left,
                             bool accumulate, char *target) {
    vec totals[WAYS];
    target += first * tvec_size(how.type);
    VEC_FOR (k, WAYS, vectors)
        totals[k] = accumulate ? flipped(how, tvec_load_upto(how.type, target + k * TVEC_BYTES, left)) : neutral(how);
    const char *x = (const char *)slices->source + first * term_size(how);
    int64_t done = 0;
    // Few processors load a part of a vector of narrow elements quickly. A whole one is safe where later rows cover its
    // excess, whose totals are dropped.
    if (vectors == 1 && tvec_size(how.type) < 4 && slices->stride > 0) {
        done = fr_max(0, slices->length - fr_ceil_div(tvec_lanes(how.type), slices->stride));
        add_terms(how, x, done, slices->stride, 1, tvec_lanes(how.type), totals);
    }
    add_terms(how, x + done * slices->stride * term_size(how), slices->length - done, slices->stride, vectors, left,
              totals);
    VEC_FOR (k, WAYS, vectors) tvec_store_upto(how.type, target + k * TVEC_BYTES, flipped(how, totals[k]), left);
}

// Lane i of the result is the total of the lanes of parts[i]. This takes one exchange for each part, where folding the
// parts one by one would take one for each halving.
VEC_INLINE vec fold_each(reducer how, vec *parts) {
    VEC_FOR (level, 6, 6) {
        const int distance = TVEC_BYTES / 2 >> level;
        const int64_t apart = distance / tvec_size(how.type);
        for (int64_t i = 0; i < apart; i++) {
            const vec mask = tvec_lower_halves(distance), a = parts[i], b = parts[i + apart];
            parts[i] = combine(how, tvec_select(mask, a, b), tvec_exchange(tvec_select(mask, b, a), distance));
        }
    }
    return parts[0];
}

// The totals of as many contiguous slices from `first` on as there are lanes. Each is a few vectors long.
VEC_INLINE vec reduce_brief_runs(reducer how, const cpu_reduced_slices *slices, int64_t first) {
    const int64_t size = term_size(how), lanes = tvec_lanes(how.type), stride = slices->stride;
    const int64_t whole = (slices->length - 1) & -lanes, left = slices->length - whole,
                  count = fr_min(lanes, slices->count - first);
    const vec tail = tvec_first_lanes(how.type, left);
    // A whole vector is quicker to load than a part, and is safe where later slices cover its excess.
    const int64_t readable = stride > 0 && (slices->count - first - count) * stride >= lanes ? lanes : left;
    const char *x = (const char *)slices->source + first * stride * size;
    vec parts[TVEC_BYTES];
    for (int64_t r = 0; r < count; r++) {
        const char *run = x + r * stride * size;
        vec total =
            add_term(how, neutral(how), tvec_select(tail, load_terms(how, run + whole * size, readable), neutral(how)));
        for (int64_t i = 0; i < whole; i += lanes) total = add_term(how, total, load_terms(how, run + i * size, lanes));
        parts[r] = total;
    }
    for (int64_t r = count; r < lanes; r++) parts[r] = neutral(how);
    return fold_each(how, parts);
}

VEC_INLINE void reduce_by(reducer how, const cpu_reduced_slices *given, bool accumulate, char *totals) {
    const cpu_reduced_slices slices = *given;
    const int64_t lanes = tvec_lanes(how.type), count = slices.count;
    int64_t i = 0;
    if (!slices.interleaved && slices.length <= BRIEF_VECTORS * lanes) {
        for (; i < count; i += lanes, totals += TVEC_BYTES) {
            vec total = reduce_brief_runs(how, &slices, i);
            if (accumulate) total = combine(how, flipped(how, tvec_load_upto(how.type, totals, count - i)), total);
            tvec_store_upto(how.type, totals, flipped(how, total), count - i);
        }
        return;
    }
    if (!slices.interleaved) {
        for (; i < count; i++, totals += tvec_size(how.type)) {
            vec total =
                reduce_run(how, (const char *)slices.source + i * slices.stride * term_size(how), slices.length);
            if (accumulate) total = combine(how, flipped(how, tvec_broadcast(how.type, totals)), total);
            tvec_store_first(how.type, totals, flipped(how, total));
        }
        return;
    }
    for (; i + WAYS * lanes <= count; i += WAYS * lanes) reduce_strip(how, &slices, i, WAYS, lanes, accumulate, totals);
    for (; tvec_is_float(how.type) && i + 2 * lanes <= count; i += 2 * lanes)
        reduce_strip(how, &slices, i, 2, lanes, accumulate, totals);
    for (; i < count; i += lanes) reduce_strip(how, &slices, i, 1, count - i, accumulate, totals);
}

VEC_INLINE void reduce_as(ferrule_dtype type, const cpu_reduced_slices *slices, bool accumulate, void *totals) {
    const bool is_unsigned = slices->dtype != type;
    switch (slices->kind == CPU_SUM_OF_ABS && is_unsigned ? CPU_SUM : slices->kind) {
    case CPU_SUM: reduce_by((reducer){type, CPU_SUM}, slices, accumulate, totals); break;
    case CPU_SUM_OF_SQUARES: reduce_by((reducer){type, CPU_SUM_OF_SQUARES}, slices, accumulate, totals); break;
    case CPU_SUM_OF_ABS: reduce_by((reducer){type, CPU_SUM_OF_ABS}, slices, accumulate, totals); break;
    case CPU_PRODUCT: reduce_by((reducer){type, CPU_PRODUCT}, slices, accumulate, totals); break;
    case CPU_MAX:
    case CPU_MIN: reduce_by(extreme_of(type, slices), slices, accumulate, totals); break;
    case CPU_WIDE_SUM:
        if (type != FERRULE_INT32) break;
        const vec kept = tvec_of_bits(FERRULE_INT64, is_unsigned ? UINT32_MAX : UINT64_MAX);
        reduce_by((reducer){FERRULE_INT64, CPU_WIDE_SUM, kept}, slices, accumulate, totals);
    }
}

static void reduce_in_place(const cpu_reduced_slices *slices, bool accumulate, void *totals) {
    TVEC_DISPATCH(slices->dtype, reduce_as, slices, accumulate, totals)
}

static void reduce_in_groups(const cpu_reduced_slices *slices, bool accumulate, char *totals) {
    const int64_t size = (int64_t)ferrule_dtype_size(slices->dtype);
    cpu_slice_group group;
    for (int64_t first = 0; first < slices->count; first += CPU_GROUP_SLICES) {
        const cpu_reduced_slices some = group_of(slices, size, first, &group);
        reduce_in_place(&some, accumulate, totals + first * (slices->kind == CPU_WIDE_SUM ? 8 : size));
    }
}

static void reduce(const cpu_reduced_slices *slices, bool accumulate, void *totals) {
    if (!slices->interleaved && slices->length <= SHORT_LENGTH && slices->count >= VEC_LANES)
        reduce_in_groups(slices, accumulate, totals);
    else
        reduce_in_place(slices, accumulate, totals);
    uint8_t *truths = totals;
    for (int64_t i = 0; slices->dtype == FERRULE_BOOL && i < slices->count; i++) truths[i] = truths[i] != 0;
}

VEC_INLINE void divide_floats(ferrule_dtype type, char *totals, int64_t count, int64_t terms) {
    for (int64_t left = count; left > 0; left -= tvec_lanes(type), totals += TVEC_BYTES)
        tvec_store_upto(type, totals,
                        tvec_divide(type, tvec_load_upto(type, totals, left), tvec_of(type, (double)terms)), left);
}

static void divide(ferrule_dtype dtype, void *totals, int64_t count, int64_t terms) {
    if (dtype == FERRULE_FLOAT32) divide_floats(FERRULE_FLOAT32, totals, count, terms);
    if (dtype == FERRULE_FLOAT64) divide_floats(FERRULE_FLOAT64, totals, count, terms);
    for (int64_t i = 0; dtype == FERRULE_INT64 && i < count; i++) ((int64_t *)totals)[i] /= terms;
    for (int64_t i = 0; dtype == FERRULE_UINT64 && i < count; i++) ((uint64_t *)totals)[i] /= (uint64_t)terms;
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

const cpu_reduce_kernels CPU_KERNELS(reduce) = {reduce, fr_cpu_arg_extreme, divide, min_max, magnitudes, widen,
                                                largest};
