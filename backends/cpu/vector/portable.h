// Any processor, through the compiler's generic vectors. See vector.h.
#ifndef CPU_VECTOR_PORTABLE_H
#define CPU_VECTOR_PORTABLE_H

#include <math.h>

#include "graph/element.h"

#define CPU_ISA portable
#define VEC_LANES 4

typedef float vec __attribute__((vector_size(16)));
typedef int32_t vec_mask __attribute__((vector_size(16)));

VEC_INLINE vec vec_splat(float x) {
    return (vec){x, x, x, x};
}

VEC_INLINE vec vec_load(const float *source) {
    vec v;
    memcpy(&v, source, sizeof v);
    return v;
}

VEC_INLINE void vec_store(float *target, vec v) {
    memcpy(target, &v, sizeof v);
}

VEC_INLINE vec vec_load_part(const float *source, int count) {
    return (vec){count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0,
                 count > 3 ? source[3] : 0};
}

VEC_INLINE void vec_store_part(float *target, vec v, int count) {
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++)
        if (i < count) target[i] = v[i];
}

VEC_INLINE vec vec_load_f16(const uint16_t *source) {
    return (vec){fr_float16_to_float(source[0]), fr_float16_to_float(source[1]), fr_float16_to_float(source[2]),
                 fr_float16_to_float(source[3])};
}

VEC_INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

VEC_INLINE vec_mask vec_less(vec a, vec b) {
    return a < b;
}

VEC_INLINE vec_mask vec_equal(vec a, vec b) {
    return a == b;
}

VEC_INLINE vec vec_select(vec_mask mask, vec a, vec b) {
    return (vec)((mask & (vec_mask)a) | (~mask & (vec_mask)b));
}

VEC_INLINE vec vec_max(vec a, vec b) {
    return vec_select(a > b, a, b);
}

VEC_INLINE vec vec_min(vec a, vec b) {
    return vec_select(a < b, a, b);
}

VEC_INLINE vec vec_sqrt(vec v) {
    return (vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
}

// Adding 2^23 leaves no bits for a fraction, and larger numbers have none.
VEC_INLINE vec vec_round(vec v) {
    vec_mask sign = (vec_mask)v & INT32_MIN;
    vec size = (vec)((vec_mask)v ^ sign), whole = vec_splat(0x1p23f);
    return (vec)((vec_mask)vec_select(size < whole, (size + whole) - whole, size) | sign);
}

// Adding 2^23 leaves the biased exponent n + 127 in the lowest bits, from where it is shifted into place.
VEC_INLINE vec vec_scale2(vec v, vec n) {
    typedef uint32_t bits __attribute__((vector_size(16)));
    return v * (vec)((bits)(n + (0x1p23f + 127.0f)) << 23);
}

VEC_INLINE float vec_reduce_add(vec v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

VEC_INLINE float vec_reduce_max(vec v) {
    vec pairs = vec_max(v, (vec){v[2], v[3], v[0], v[1]});
    return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}

VEC_INLINE void vec_transpose(vec rows[VEC_LANES]) {
    vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++) rows[i] = (vec){a[i], b[i], c[i], d[i]};
}

#endif
