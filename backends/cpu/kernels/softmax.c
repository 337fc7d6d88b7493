#include "cpu/kernels/softmax.h"

#include <float.h>

#include "cpu/kernels/reduce_parts.h"
#include "cpu/vector/double_functions.h"
#include "cpu/vector/more_functions.h"

// Contiguous slices up to this length are interleaved first.
#define SHORT_LENGTH 12

// ---- Softmax ----

// The maximum may ignore a NaN, which still reaches every result through the sum.
VEC_INLINE vec maximum_of(ferrule_dtype type, const char *x, int64_t whole, vec last) {
    vec most[WAYS] = {last, last, last, last};
    int64_t i = 0;
    for (; i + WAYS * TVEC_BYTES <= whole; i += WAYS * TVEC_BYTES)
        VEC_FOR (k, WAYS, WAYS) most[k] = tvec_max(type, most[k], tvec_load(x + i + k * TVEC_BYTES));
    for (; i < whole; i += TVEC_BYTES) most[0] = tvec_max(type, most[0], tvec_load(x + i));
    vec greatest = tvec_max(type, tvec_max(type, most[0], most[1]), tvec_max(type, most[2], most[3]));
    TVEC_FOLD(type, greatest, other, tvec_max(type, greatest, other))
    return greatest;
}

// A sum of exp(x - maximum). For LogSoftmax, the terms that are exactly 1 are counted in `ones` and left out of `sum`.
// Otherwise they would round the small terms away, and a confident prediction would get a loss of exactly 0.
typedef struct powers {
    vec sum, ones;
} powers;

VEC_INLINE vec add_power(ferrule_dtype type, powers *total, vec difference, bool is_log) {
    const bool is_single = type == FERRULE_FLOAT32;
    const vec power = is_single ? vec_exp2_gradual(difference * VEC_LOG2E) : (vec)dvec_exp((dvec)difference);
    const vec one = is_single ? vec_truth(vec_equal(difference, vec_zero()))
                              : tvec_and(tvec_equal(type, difference, vec_zero()), tvec_of(type, 1));
    total->sum = tvec_add(type, total->sum, is_log ? tvec_subtract(type, power, one) : power);
    if (is_log) total->ones = tvec_add(type, total->ones, one);
    return power;
}

static vec logarithm_of(ferrule_dtype type, vec sum, vec ones) {
    return type == FERRULE_FLOAT32 ? vec_log1p(sum + (ones - 1.0f)) : (vec)dvec_log1p((dvec)sum + ((dvec)ones - 1.0));
}

VEC_INLINE void softmax_run(ferrule_dtype type, bool is_log, const char *x, char *y, int64_t length) {
    const int64_t left = (length - 1) % tvec_lanes(type) + 1, whole = (length - left) * tvec_size(type); // in bytes
    const vec nothing = tvec_of(type, -INFINITY), tail = tvec_load_filled(type, x + whole, left, nothing);
    const vec greatest = maximum_of(type, x, whole, tail), last = tvec_subtract(type, tail, greatest);
    powers total = {vec_zero(), vec_zero()};
    const vec last_power = add_power(type, &total, last, is_log);
    for (int64_t i = 0; i < whole; i += TVEC_BYTES) {
        const vec power = add_power(type, &total, tvec_subtract(type, tvec_load(x + i), greatest), is_log);
        if (!is_log) tvec_store(y + i, power);
    }
    const vec sum = tvec_total(type, total.sum);
    if (is_log) {
        const vec logarithm = logarithm_of(type, sum, tvec_total(type, total.ones));
        for (int64_t i = 0; i < whole; i += TVEC_BYTES)
            tvec_store(y + i, tvec_subtract(type, tvec_subtract(type, tvec_load(x + i), greatest), logarithm));
        tvec_store_upto(type, y + whole, tvec_subtract(type, last, logarithm), left);
    } else {
        const vec factor = tvec_divide(type, tvec_of(type, 1), sum);
        for (int64_t i = 0; i < whole; i += TVEC_BYTES)
            tvec_store(y + i, tvec_multiply(type, tvec_load(y + i), factor));
        tvec_store_upto(type, y + whole, tvec_multiply(type, last_power, factor), left);
    }
}

// Interleaved slices, one in each of `count` lanes. The steps are in bytes.
typedef struct strip {
    const char *x;
    char *y;
    int64_t count, length, x_step, y_step;
} strip;

VEC_INLINE void softmax_strip(ferrule_dtype type, bool is_log, strip s) {
    vec greatest = tvec_of(type, -INFINITY);
    powers total = {vec_zero(), vec_zero()};
    for (int64_t i = 0; i < s.length; i++)
        greatest = tvec_max(type, greatest, tvec_load_upto(type, s.x + i * s.x_step, s.count));
    for (int64_t i = 0; i < s.length; i++) {
        const vec difference = tvec_subtract(type, tvec_load_upto(type, s.x + i * s.x_step, s.count), greatest);
        const vec power = add_power(type, &total, difference, is_log);
        tvec_store_upto(type, s.y + i * s.y_step, is_log ? difference : power, s.count);
    }
    const vec term =
        is_log ? logarithm_of(type, total.sum, total.ones) : tvec_divide(type, tvec_of(type, 1), total.sum);
    for (int64_t i = 0; i < s.length; i++) {
        const vec value = tvec_load_upto(type, s.y + i * s.y_step, s.count);
        tvec_store_upto(type, s.y + i * s.y_step,
                        is_log ? tvec_subtract(type, value, term) : tvec_multiply(type, value, term), s.count);
    }
}

// ---- LpNormalization ----

// A mask of the sums that are 0 or NaN, or that float32 cannot hold with all their digits.
VEC_INLINE vec is_unusual(ferrule_dtype type, vec sum) {
    const vec above = tvec_greater(type, sum, tvec_of(type, type == FERRULE_FLOAT32 ? 1e-25 : 0));
    return tvec_not(
        tvec_and(above, tvec_at_most(type, sum, tvec_of(type, type == FERRULE_FLOAT32 ? FLT_MAX : DBL_MAX))));
}

// Takes the strip's first slice in float64.
static void normalise_unusual(ferrule_dtype type, bool squares, strip s) {
    double sum = 0;
    for (int64_t i = 0; i < s.length; i++) {
        const double x =
            type == FERRULE_FLOAT32 ? *(const float *)(s.x + i * s.x_step) : *(const double *)(s.x + i * s.x_step);
        sum += squares ? x * x : fabs(x);
    }
    const double norm = squares ? sqrt(sum) : sum;
    for (int64_t i = 0; i < s.length; i++, s.x += s.x_step, s.y += s.y_step) {
        if (type == FERRULE_FLOAT32)
            *(float *)s.y = norm == 0 ? 0 : (float)(*(const float *)s.x / norm);
        else
            *(double *)s.y = norm == 0 ? 0 : *(const double *)s.x / norm;
    }
}

VEC_INLINE void normalise_run(ferrule_dtype type, bool squares, const char *x, char *y, int64_t length) {
    const int64_t size = tvec_size(type), lanes = tvec_lanes(type);
    const vec sum = reduce_run((reducer){type, squares ? CPU_SUM_OF_SQUARES : CPU_SUM_OF_ABS}, x, length);
    if (vec_any((ivec)is_unusual(type, sum))) {
        normalise_unusual(type, squares, (strip){x, y, 1, length, size, size});
        return;
    }
    const vec norm = squares ? tvec_sqrt(type, sum) : sum;
    for (; length >= lanes; length -= lanes, x += TVEC_BYTES, y += TVEC_BYTES)
        tvec_store(y, tvec_divide(type, tvec_load(x), norm));
    if (length) tvec_store_upto(type, y, tvec_divide(type, tvec_load_upto(type, x, length), norm), length);
}

VEC_INLINE void normalise_strip(ferrule_dtype type, bool squares, strip s) {
    vec sum = vec_zero();
    add_terms((reducer){type, squares ? CPU_SUM_OF_SQUARES : CPU_SUM_OF_ABS}, s.x, s.length, s.x_step / tvec_size(type),
              1, s.count, &sum);
    const vec norm = squares ? tvec_sqrt(type, sum) : sum;
    for (int64_t i = 0; i < s.length; i++)
        tvec_store_upto(type, s.y + i * s.y_step,
                        tvec_divide(type, tvec_load_upto(type, s.x + i * s.x_step, s.count), norm), s.count);
    uint64_t bits = tvec_mask_bits(type, tvec_and(is_unusual(type, sum), tvec_first_lanes(type, s.count)));
    for (; bits; bits &= bits - 1) {
        const int at = __builtin_ctzll(bits);
        normalise_unusual(type, squares, (strip){s.x + at, s.y + at, 1, s.length, s.x_step, s.y_step});
    }
}

// ---- Slices ----

VEC_INLINE void strip_by(ferrule_dtype type, cpu_softmax_kind kind, strip s) {
    if (kind == CPU_SOFTMAX || kind == CPU_LOG_SOFTMAX)
        softmax_strip(type, kind == CPU_LOG_SOFTMAX, s);
    else
        normalise_strip(type, kind == CPU_UNIT_L2, s);
}

VEC_INLINE void slices_by(ferrule_dtype type, cpu_softmax_kind kind, const cpu_softmax_slices *slices) {
    const int64_t size = tvec_size(type), lanes = tvec_lanes(type);
    strip s = {slices->source,
               slices->target,
               lanes,
               slices->length,
               slices->source_stride * size,
               slices->target_stride * size};
    int64_t left = slices->count;
    if (slices->interleaved) {
        for (; left >= lanes; left -= lanes, s.x += TVEC_BYTES, s.y += TVEC_BYTES) strip_by(type, kind, s);
        if ((s.count = left)) strip_by(type, kind, s);
        return;
    }
    for (int64_t i = 0; i < left; i++) {
        if (kind == CPU_SOFTMAX || kind == CPU_LOG_SOFTMAX)
            softmax_run(type, kind == CPU_LOG_SOFTMAX, s.x + i * s.x_step, s.y + i * s.y_step, s.length);
        else
            normalise_run(type, kind == CPU_UNIT_L2, s.x + i * s.x_step, s.y + i * s.y_step, s.length);
    }
}

VEC_INLINE void slices_as(ferrule_dtype type, const cpu_softmax_slices *slices) {
    switch (slices->kind) {
    case CPU_SOFTMAX: slices_by(type, CPU_SOFTMAX, slices); break;
    case CPU_LOG_SOFTMAX: slices_by(type, CPU_LOG_SOFTMAX, slices); break;
    case CPU_UNIT_L1: slices_by(type, CPU_UNIT_L1, slices); break;
    case CPU_UNIT_L2: slices_by(type, CPU_UNIT_L2, slices); break;
    }
}

static void slices_in_place(const cpu_softmax_slices *slices) {
    if (slices->dtype == FERRULE_FLOAT32)
        slices_as(FERRULE_FLOAT32, slices);
    else
        slices_as(FERRULE_FLOAT64, slices);
}

// The layout decides the order of a sum. It does not depend on the count, so a slice's result is the same in any batch.
static void run_slices(const cpu_softmax_slices *slices) {
    if (slices->interleaved || slices->length > SHORT_LENGTH) {
        slices_in_place(slices);
        return;
    }
    const int64_t size = (int64_t)ferrule_dtype_size(slices->dtype);
    cpu_slice_group in, out;
    cpu_softmax_slices some = {slices->kind,   slices->dtype,    in.bytes,         out.bytes, 0,
                               slices->length, CPU_GROUP_SLICES, CPU_GROUP_SLICES, true};
    for (int64_t first = 0; first < slices->count; first += CPU_GROUP_SLICES) {
        some.count = fr_min(CPU_GROUP_SLICES, slices->count - first);
        fr_cpu_interleave((cpu_short_slices){size, some.count, some.length, slices->source_stride},
                          (const char *)slices->source + first * slices->source_stride * size, &in);
        slices_in_place(&some);
        fr_cpu_deinterleave((cpu_short_slices){size, some.count, some.length, slices->target_stride}, &out,
                            (char *)slices->target + first * slices->target_stride * size);
    }
}

const cpu_softmax_kernels CPU_KERNELS(softmax) = {run_slices};
