// xxHash picks its instructions as it is compiled. On x86-64 this file alone is compiled for AVX2.
#include "native.h"

#ifdef __x86_64__
#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t native_hash_avx2(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}
#endif
