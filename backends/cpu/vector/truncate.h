// Converting vectors of floats to 32-bit integers, and storing the low bits of those.
#ifndef CPU_VECTOR_TRUNCATE_H
#define CPU_VECTOR_TRUNCATE_H

#include "cpu/vector/doubles.h"

// Rounds towards 0. NaN and anything out of range give INT32_MIN.
VEC_INLINE ivec vec_truncate(vec v) {
#if defined(DVEC_X86)
    return (ivec)DVEC_X86(cvttps_epi32)(v);
#else
    return __builtin_convertvector(vec_select(vec_less(vec_abs(v), vec_splat(0x1p31f)), v, vec_splat(-0x1p31f)), ivec);
#endif
}

// The same for the lanes of `first` and then those of `second`.
VEC_INLINE ivec dvec_truncate(dvec first, dvec second) {
#if defined(CPU_BUILD_AVX512)
    return (ivec)_mm512_inserti32x8(_mm512_castsi256_si512(_mm512_cvttpd_epi32(first)), _mm512_cvttpd_epi32(second), 1);
#elif defined(CPU_BUILD_AVX2)
    return (ivec)_mm256_set_m128i(_mm256_cvttpd_epi32(second), _mm256_cvttpd_epi32(first));
#else
    const dvec limit = dvec_splat(0x1p31);
    first = dvec_select(dvec_less(dvec_abs(first), limit), first, -limit);
    second = dvec_select(dvec_less(dvec_abs(second), limit), second, -limit);
    return (ivec){(int32_t)first[0], (int32_t)first[1], (int32_t)second[0], (int32_t)second[1]};
#endif
}

// The vectors that ivec_store_low takes, which have a vector of bytes between them.
#define IVEC_GROUP 4

// Stores the low `size` bytes of each lane, for a size of 1, 2 or 4.
VEC_INLINE void ivec_store_low(void *target, const ivec x[IVEC_GROUP], size_t size) {
    typedef int8_t bytes __attribute__((vector_size(VEC_LANES)));
    typedef int16_t halves __attribute__((vector_size(2 * VEC_LANES)));
#if defined(DVEC_X86)
    if (size == 1) { // packing works within each 128 bits, so the words are put in order afterwards
        typedef long long packed __attribute__((vector_size(sizeof(vec))));
        packed low = DVEC_X86(packs_epi32)((packed)(x[0] & 255), (packed)(x[1] & 255));
        packed high = DVEC_X86(packs_epi32)((packed)(x[2] & 255), (packed)(x[3] & 255));
#if defined(CPU_BUILD_AVX512)
        const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
        _mm512_storeu_si512(target, _mm512_permutexvar_epi32((packed)order, _mm512_packus_epi16(low, high)));
#else
        const ivec order = {0, 4, 1, 5, 2, 6, 3, 7};
        _mm256_storeu_si256(target, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), (packed)order));
#endif
        return;
    }
#endif
    VEC_UNROLL
    for (size_t v = 0; v < IVEC_GROUP; v++) {
        char *to = (char *)target + v * VEC_LANES * size;
        const halves two = __builtin_convertvector(x[v], halves);
        const bytes one = __builtin_convertvector(two, bytes);
        if (size == 1) memcpy(to, &one, sizeof one);
        if (size == 2) memcpy(to, &two, sizeof two);
        if (size == 4) memcpy(to, &x[v], sizeof x[v]);
    }
}

#endif
