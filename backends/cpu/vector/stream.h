// Stores that bypass the cache, so that the line that they fill is not read from memory first.
#ifndef CPU_VECTOR_STREAM_H
#define CPU_VECTOR_STREAM_H

#include "cpu/vector/vector.h"

// `target` is aligned to a whole vector.
VEC_INLINE void vec_stream(float *target, vec v) {
#if defined(CPU_BUILD_AVX512)
    _mm512_stream_ps(target, v);
#elif defined(CPU_BUILD_AVX2)
    _mm256_stream_ps(target, v);
#else
    vec_store(target, v);
#endif
}

// Orders those stores before later ones, such as the one that tells another thread that the work is done.
VEC_INLINE void vec_stream_fence(void) {
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    _mm_sfence();
#endif
}

#endif
