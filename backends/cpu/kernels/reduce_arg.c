// ArgMax and ArgMin.
#include "cpu/kernels/reduce_parts.h"

// A contiguous slice is reduced in chunks of this many bytes, and only the best chunk is searched for the index.
#define CHUNK_BYTES 4096

// A mask of the lanes where `x` beats `best`. A NaN beats any number.
VEC_INLINE vec beats(ferrule_dtype type, vec x, vec best) {
    if (!tvec_is_float(type)) return tvec_greater(type, x, best);
    return tvec_and(tvec_not(tvec_at_most(type, x, best)), tvec_equal(type, best, best));
}

// The first or last index in a run of an element that its `extreme` does not beat.
VEC_INLINE int64_t find(reducer how, const char *x, int64_t length, vec extreme, bool takes_last) {
    const int64_t size = tvec_size(how.type), lanes = tvec_lanes(how.type);
    for (int64_t i = takes_last ? (length - 1) & -lanes : 0;; i += takes_last ? -lanes : lanes) {
        vec equals = tvec_not(beats(how.type, extreme, load_terms(how, x + i * size, length - i)));
        if (length - i < lanes) equals = tvec_and(equals, tvec_first_lanes(how.type, length - i));
        const uint64_t bits = tvec_mask_bits(how.type, equals);
        if (bits) return i + (takes_last ? 63 - __builtin_clzll(bits) : __builtin_ctzll(bits)) / size;
    }
}

VEC_INLINE int64_t arg_in_run(reducer how, const char *x, int64_t length, bool takes_last) {
    const int64_t size = tvec_size(how.type), chunk = CHUNK_BYTES / size;
    vec best = neutral(how);
    int64_t start = 0;
    for (int64_t i = 0; i < length; i += chunk) {
        const vec extreme = reduce_run(how, x + i * size, fr_min(chunk, length - i));
        if (takes_last ? ((ivec)beats(how.type, best, extreme))[0] : i && !((ivec)beats(how.type, extreme, best))[0])
            continue;
        best = extreme;
        start = i;
    }
    return start + find(how, x + start * size, fr_min(chunk, length - start), best, takes_last);
}

typedef union lane_array {
    int8_t i8[WAYS * TVEC_BYTES];
    int16_t i16[WAYS * TVEC_BYTES / 2];
    int32_t i32[WAYS * TVEC_BYTES / 4];
    int64_t i64[WAYS * TVEC_BYTES / 8];
} lane_array;

VEC_INLINE int64_t lane_at(ferrule_dtype type, const lane_array *lanes, int64_t i) {
    const int64_t size = tvec_size(type);
    return size == 8 ? lanes->i64[i] : size == 4 ? lanes->i32[i] : size == 2 ? lanes->i16[i] : lanes->i8[i];
}

// Each lane counts the place of its best element in a lane of the same size. A byte cannot count far, so a slice is
// taken in blocks. The last occurrence is the first on a walk backwards.
VEC_INLINE void arg_in_strip(reducer how, const cpu_reduced_slices *slices, int64_t first, int vectors, int64_t left,
                             bool takes_last, int64_t *indices) {
    const ferrule_dtype counter = tvec_integer_type(how.type);
    const int64_t size = tvec_size(how.type), lanes = tvec_lanes(how.type), length = slices->length;
    const int64_t block = size == 1 ? INT8_MAX : INT16_MAX, count = fr_min(left, lanes) * vectors;
    const int64_t origin = takes_last ? length - 1 : 0, direction = takes_last ? -1 : 1;
    const int64_t step = direction * slices->stride * size;
    const char *x = (const char *)slices->source + (first + origin * slices->stride) * size;
    vec best[WAYS], places[WAYS];
    VEC_FOR (k, WAYS, vectors) best[k] = neutral(how);
    for (int64_t start = 0; start < length; start += block) {
        vec place = vec_zero();
        VEC_FOR (k, WAYS, vectors) places[k] = tvec_of(counter, start ? -1 : 0);
        for (int64_t i = start, end = fr_min(length, start + block); i < end; i++) {
            VEC_FOR (k, WAYS, vectors) {
                const vec term = load_terms(how, x + i * step + k * TVEC_BYTES, left);
                places[k] = tvec_select(beats(how.type, term, best[k]), place, places[k]);
                best[k] = combine(how, best[k], term);
            }
            place = tvec_add(counter, place, tvec_of(counter, 1));
        }
        lane_array found;
        VEC_FOR (k, WAYS, vectors) tvec_store(found.i8 + k * TVEC_BYTES, places[k]);
        if (start == 0) {
#pragma omp simd
            for (int64_t i = 0; i < count; i++) indices[first + i] = lane_at(counter, &found, i);
        }
        for (int64_t i = 0; start > 0 && i < count; i++)
            if (lane_at(counter, &found, i) >= 0) indices[first + i] = start + lane_at(counter, &found, i);
    }
    for (int64_t i = 0; takes_last && i < count; i++) indices[first + i] = origin - indices[first + i];
}

VEC_INLINE void arg_as(ferrule_dtype type, const cpu_reduced_slices *given, bool takes_last, int64_t *indices) {
    const cpu_reduced_slices slices = *given;
    const reducer how = extreme_of(type, &slices);
    const int64_t lanes = tvec_lanes(type);
    int64_t i = 0;
    for (; !slices.interleaved && i < slices.count; i++)
        indices[i] = arg_in_run(how, (const char *)slices.source + i * slices.stride * tvec_size(type), slices.length,
                                takes_last);
    for (; tvec_size(type) >= 4 && i + WAYS * lanes <= slices.count; i += WAYS * lanes)
        arg_in_strip(how, &slices, i, WAYS, lanes, takes_last, indices);
    for (; i < slices.count; i += lanes) arg_in_strip(how, &slices, i, 1, slices.count - i, takes_last, indices);
}

static void arg_in_place(const cpu_reduced_slices *slices, bool takes_last, int64_t *indices) {
    TVEC_DISPATCH(slices->dtype, arg_as, slices, takes_last, indices)
}

void fr_cpu_arg_extreme(const cpu_reduced_slices *slices, bool takes_last, int64_t *indices) {
    if (slices->interleaved || slices->length > CPU_SHORT_LENGTH || slices->count < VEC_LANES) {
        arg_in_place(slices, takes_last, indices);
        return;
    }
    const int64_t size = (int64_t)ferrule_dtype_size(slices->dtype);
    cpu_slice_group group;
    for (int64_t first = 0; first < slices->count; first += CPU_GROUP_SLICES) {
        const cpu_reduced_slices some = group_of(slices, size, first, &group);
        arg_in_place(&some, takes_last, indices + first);
    }
}
