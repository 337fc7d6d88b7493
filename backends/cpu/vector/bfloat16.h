// Vectors whose 32-bit lanes each hold two bfloat16, and dot products of those. They exist only with AVX-512, and need
// CPU_HAS_AVX512_BF16. Both instructions treat subnormal numbers as 0. Written as assembly, they need no compiler flag.
#ifndef CPU_VECTOR_BFLOAT16_H
#define CPU_VECTOR_BFLOAT16_H

#include "cpu/vector/words.h"

#if defined(CPU_BUILD_AVX512)
#define VEC_HAS_BF16 1

// The lanes of `first` and then those of `second`, rounded to nearest.
VEC_INLINE uvec narrow_to_bf16(vec first, vec second) {
    uvec words;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
    return words;
}

// The same, but each lane has the pair of its two values.
VEC_INLINE uvec join_as_bf16(vec first, vec second) {
    const uvec order = (uvec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (VEC_LANES << 16);
    return (uvec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)narrow_to_bf16(first, second));
}

// Adds the two products in each lane to a float, which `sum` holds as its bits.
VEC_INLINE uvec add_dot_bf16(uvec sum, uvec a, uvec b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
#define VEC_HAS_BF16 0
#endif

#endif
