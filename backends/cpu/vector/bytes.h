// Integer vectors whose 32-bit lanes each hold four bytes, and dot products of those bytes.
#ifndef CPU_VECTOR_BYTES_H
#define CPU_VECTOR_BYTES_H

#include "cpu/vector/formats.h"

typedef uint32_t uvec __attribute__((vector_size(VEC_LANES * 4)));
typedef int16_t i16_vec __attribute__((vector_size(VEC_LANES * 4)));
typedef uint16_t u16_vec __attribute__((vector_size(VEC_LANES * 4)));

VEC_INLINE uvec uvec_load(const void *source) {
    uvec v;
    memcpy(&v, source, sizeof v);
    return v;
}

// Broadcasts four bytes, which need no alignment.
VEC_INLINE uvec uvec_splat(const void *word) {
    uint32_t bits;
    memcpy(&bits, word, sizeof bits);
    return (uvec){0} + bits;
}

#if defined(CPU_BUILD_AVX512)
#define VEC_HAS_COMPRESS 1
// Stores the lanes of `v` where `condition` is not 0 side by side, and returns their number. It writes a whole vector.
VEC_INLINE int uvec_store_where(uint32_t *target, uvec v, uvec condition) {
    const __mmask16 kept = _mm512_test_epi32_mask((__m512i)condition, (__m512i)condition);
    _mm512_storeu_si512(target, _mm512_mask_compress_epi32((__m512i)v, kept, (__m512i)v));
    return __builtin_popcount(kept);
}
#else
#define VEC_HAS_COMPRESS 0
#endif

// A vector that has `byte` at `index`, and zeros elsewhere.
VEC_INLINE uvec uvec_of_one_byte(size_t index, uint8_t byte) {
    static const uint8_t window[2 * sizeof(uvec)] = {[sizeof(uvec)] = 0xff};
    return uvec_load(window + sizeof(uvec) - index) & (byte * 0x01010101u);
}

// A word's bytes widened to 16 bits: the first and third, and the second and fourth.
typedef struct wide_bytes {
    i16_vec even, odd;
} wide_bytes;

VEC_INLINE wide_bytes widen_unsigned(uvec words) {
    return (wide_bytes){(i16_vec)words & 0xff, (i16_vec)((u16_vec)words >> 8)};
}

VEC_INLINE wide_bytes widen_signed(uvec words) {
    return (wide_bytes){(i16_vec)((u16_vec)words << 8) >> 8, (i16_vec)words >> 8};
}

// The sum of the two products in each lane. Each product fits in 16 bits.
VEC_INLINE uvec dot_i16_pairs(i16_vec a, i16_vec b) {
#if defined(CPU_BUILD_AVX512)
    return (uvec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(CPU_BUILD_AVX2)
    return (uvec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(CPU_BUILD_NEON)
    return (uvec)vpaddlq_s16((int16x8_t)(a * b));
#else
    ivec products = (ivec)(a * b);
    return (uvec)(((ivec)((uvec)products << 16) >> 16) + (products >> 16));
#endif
}

// sum + dot_i16_pairs(a, b). It is assembly on x86, where the compiler would reassociate the sums and run out of
// registers.
VEC_INLINE uvec add_dot_i16(uvec sum, i16_vec a, i16_vec b) {
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    uvec products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#else
    return sum + dot_i16_pairs(a, b);
#endif
}

// Adds the two products of the int16 halves of each lane, which may be of any size. Sums wrap.
VEC_INLINE uvec add_dot_halves(uvec sum, uvec a, uvec b) {
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    return add_dot_i16(sum, (i16_vec)a, (i16_vec)b);
#elif defined(CPU_BUILD_NEON)
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (uvec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    return sum + (uvec)(((ivec)(a << 16) >> 16) * ((ivec)(b << 16) >> 16)) + (uvec)(((ivec)a >> 16) * ((ivec)b >> 16));
#endif
}

// Adds the four products of unsigned and signed bytes in each lane. Written as assembly, it needs no compiler flag
// that would let other VNNI instructions into code that runs without them.
#if defined(CPU_BUILD_AVX512)
VEC_INLINE uvec add_dot_vnni(uvec sum, uvec unsigned_bytes, uvec signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}
#elif defined(CPU_BUILD_AVX2)
VEC_INLINE uvec add_dot_vnni(uvec sum, uvec unsigned_bytes, uvec signed_bytes) { // needs CPU_HAS_AVX_VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sum;
}
#endif

// The same on any instruction set. AVX-512's needs CPU_HAS_AVX512_VNNI.
#if defined(CPU_BUILD_AVX512)
#define VEC_HAS_VNNI 1
#define add_dot_u8s8 add_dot_vnni
#else
#define VEC_HAS_VNNI 0
VEC_INLINE uvec add_dot_u8s8(uvec sum, uvec unsigned_bytes, uvec signed_bytes) {
    wide_bytes a = widen_unsigned(unsigned_bytes), b = widen_signed(signed_bytes);
    return sum + dot_i16_pairs(a.even, b.even) + dot_i16_pairs(a.odd, b.odd);
}
#endif

// The same, provided that the two products of each pair of bytes add up within 16 bits.
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
#define VEC_HAS_PAIR_DOT 1
#define FOUR_ONES 0x0001000100010001
// Read from memory, to spare a register.
static const uint64_t short_ones[8] = {FOUR_ONES, FOUR_ONES, FOUR_ONES, FOUR_ONES,
                                       FOUR_ONES, FOUR_ONES, FOUR_ONES, FOUR_ONES};

VEC_INLINE uvec add_dot_safe_pairs(uvec sum, uvec unsigned_bytes, uvec signed_bytes) {
    uvec products;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(unsigned_bytes), "v"(signed_bytes), "m"(short_ones));
    return sum;
}

// Two of those at once, provided that the four products of matching pairs add up within 16 bits too.
VEC_INLINE uvec add_dot_safe_quads(uvec sum, uvec unsigned_0, uvec signed_0, uvec unsigned_1, uvec signed_1) {
    uvec first, second;
    __asm__ volatile("vpmaddubsw %4, %3, %1; vpmaddubsw %6, %5, %2; vpaddw %2, %1, %1; vpmaddwd %7, %1, %1; "
                     "vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(first), "=&v"(second)
                     : "v"(unsigned_0), "v"(signed_0), "v"(unsigned_1), "v"(signed_1), "m"(short_ones));
    return sum;
}

// The sums of those pairs, in 16 bits each; and the same added to other such sums.
VEC_INLINE uvec byte_pairs(uvec unsigned_bytes, uvec signed_bytes) {
    uvec pairs;
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(unsigned_bytes), "v"(signed_bytes));
    return pairs;
}

VEC_INLINE uvec add_byte_pairs(uvec sums, uvec unsigned_bytes, uvec signed_bytes) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(byte_pairs(unsigned_bytes, signed_bytes)));
    return sums;
}
#else
#define VEC_HAS_PAIR_DOT 0
#define add_dot_safe_pairs add_dot_u8s8
#define add_dot_safe_quads(sum, a, b, c, d) add_dot_u8s8(add_dot_u8s8(sum, a, b), c, d)
#endif

#if defined(CPU_BUILD_NEON)
// Adds the four products of the signed bytes in each lane of `a` with those in one lane of `b`. It needs
// CPU_HAS_NEON_DOT.
VEC_INLINE uvec add_dot_lane(uvec sum, uvec a, uvec b, int lane) {
#define SDOT(i) __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[" #i "]" : "+w"(sum) : "w"(a), "w"(b))
    switch (lane) {
    case 0: SDOT(0); break;
    case 1: SDOT(1); break;
    case 2: SDOT(2); break;
    default: SDOT(3); break;
    }
#undef SDOT
    return sum;
}
#endif

// Adds the four products in each lane, by the processor's own dot product if VEC_HAS_BYTE_DOT is set, which needs that
// feature. `shifted_bytes` are unsigned bytes less DOT_BYTES_OFFSET, since NEON multiplies only bytes of one type.
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
#define VEC_HAS_BYTE_DOT 1
#define DOT_BYTES_OFFSET 0u
VEC_INLINE uvec add_dot_bytes(uvec sum, uvec shifted_bytes, uvec signed_bytes) {
    sum = add_dot_vnni(sum, shifted_bytes, signed_bytes);
    __asm__ volatile("" : "+v"(sum)); // keeps the order, or the compiler loads ahead and runs out of registers
    return sum;
}
#elif defined(CPU_BUILD_NEON)
#define VEC_HAS_BYTE_DOT 1
#define DOT_BYTES_OFFSET 128u
VEC_INLINE uvec add_dot_bytes(uvec sum, uvec shifted_bytes, uvec signed_bytes) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"(shifted_bytes), "w"(signed_bytes));
    return sum;
}
#else
#define VEC_HAS_BYTE_DOT 0
#define DOT_BYTES_OFFSET 0u
#define add_dot_bytes add_dot_u8s8
#endif

// Extracts field number `index`, of 4 or 8 bits, from each word. Returns it as a float, less 2^(bits - 1).
VEC_INLINE vec vec_centred_field(uvec words, int bits, int index) {
#if defined(CPU_BUILD_AVX512)
    if (bits == 4) {
        const vec values = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
        return _mm512_permutexvar_ps((__m512i)(words >> (4 * index)), values);
    }
#endif
    // The field stays where it is, in a float's significand. The mask also selects the exponent that makes the field's
    // lowest bit worth 1, so subtracting a constant leaves its value. This takes fewer shifts than a conversion.
    const int place = bits * index % 16;
    uvec filled = (bits * index < 16 ? words : words >> 16) | 0xffff0000u;
#if defined(CPU_BUILD_AVX2)
    __asm__("" : "+x"(filled)); // or the compiler moves the OR after the mask, and does it for each field
#endif
    const uint32_t mask = (uint32_t)(127 + 23 - place) << 23 | ((1u << bits) - 1) << place;
    return (vec)(filled & mask) - (float)((1 << (23 - place)) + (1 << (bits - 1)));
}

#endif
