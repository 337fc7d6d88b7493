#include "cpu/kernels/levels.h"

#include "cpu/vector/narrow.h"

#define ROW_BYTES ((int64_t)sizeof(byte_row))

// Adding this to a smaller number rounds it to a whole one, which is then the difference between their bits.
#define ROUNDER 0x1.8p23f

VEC_INLINE ivec unsigned_levels(const uint8_t *bytes, uint8_t flip) {
    return ivec_load_bytes(bytes, false, VEC_LANES) ^ flip;
}

VEC_INLINE vec dequantised(const uint8_t *bytes, cpu_levels levels) {
    return __builtin_convertvector(unsigned_levels(bytes, levels.flip) - levels.zero, vec) * levels.scale;
}

// Returns false if any sum is too near a tie for the fixed-point one to be sure of its rounding.
VEC_INLINE bool add_in_fixed_point(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, ivec *rounded) {
    const cpu_fixed_sum *fixed = &how->fixed;
    const int32_t one = INT32_C(1) << fixed->fraction_bits;
    ivec highest = {0};
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++) {
        const uvec x = (uvec)unsigned_levels(a + v * VEC_LANES, how->a.flip);
        const uvec y = (uvec)unsigned_levels(b + v * VEC_LANES, how->b.flip);
        const ivec sum = (ivec)(x * fixed->factors[0] + y * fixed->factors[1] + fixed->offset);
        highest = v ? vec_int_max(highest, sum & (one - 1)) : sum & (one - 1);
        rounded[v] = sum >> ((ivec){0} + fixed->fraction_bits);
    }
    return !vec_any(highest > one - 2 * CPU_FIXED_SUM_ERROR);
}

VEC_INLINE byte_row combine_row(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, bool multiplies) {
    ivec rounded[VEC_NARROWED];
    if (multiplies || __builtin_expect(!add_in_fixed_point(how, a, b, rounded), false)) {
        VEC_UNROLL
        for (int v = 0; v < VEC_NARROWED; v++) {
            const vec x = dequantised(a + v * VEC_LANES, how->a), y = dequantised(b + v * VEC_LANES, how->b);
            rounded[v] = (ivec)((multiplies ? x * y : x + y) / how->result.scale + ROUNDER) - (ivec)vec_splat(ROUNDER);
        }
    }
    return saturate_to_bytes(rounded, VEC_NARROWED, how->result.zero) ^ how->result.flip;
}

VEC_INLINE void combine_rows(cpu_level_arithmetic how, const uint8_t *a, const uint8_t *b, uint8_t *result,
                             int64_t count, bool multiplies) {
    int64_t i = 0;
    for (; i + ROW_BYTES <= count; i += ROW_BYTES)
        store_byte_row(result + i, combine_row(&how, a + i, b + i, multiplies), ROW_BYTES);
    if (i == count) return;
    uint8_t last[2][sizeof(byte_row)] = {0};
    memcpy(last[0], a + i, (size_t)(count - i));
    memcpy(last[1], b + i, (size_t)(count - i));
    store_byte_row(result + i, combine_row(&how, last[0], last[1], multiplies), count - i);
}

static void combine(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, uint8_t *result,
                    int64_t count) {
    cpu_level_arithmetic own = *how;
    if (how->multiplies) {
        combine_rows(own, a, b, result, count, true);
    } else if (how->a.flip | how->b.flip | how->result.flip) {
        combine_rows(own, a, b, result, count, false);
    } else {
        own.a.flip = own.b.flip = own.result.flip = 0; // as constants, which the compiler drops
        combine_rows(own, a, b, result, count, false);
    }
}

// x86's shuffle of bytes reads a table of 16, and gives 0 for an index of 128 or more. So each sixteenth of the table
// takes a turn, in which a saturating addition pushes every index outside it that high.
static void look_up(const uint8_t table[256], const uint8_t *bytes, uint8_t *result, int64_t count) {
    int64_t i = 0;
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    for (; i + (int64_t)sizeof(ivec) <= count; i += sizeof(ivec)) {
        const ivec indices = (ivec)uvec_load(bytes + i), lift = (ivec){0} + 0x70707070;
        ivec found = {0};
        VEC_UNROLL
        for (uint32_t part = 0; part < 16; part++) {
            const __m128i entries = _mm_loadu_si128((const __m128i *)table + part);
            const ivec own = indices ^ (int32_t)(part * 0x10101010);
#if defined(CPU_BUILD_AVX512)
            found |= (ivec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries),
                                               _mm512_adds_epu8((__m512i)own, (__m512i)lift));
#else
            found |= (ivec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries),
                                               _mm256_adds_epu8((__m256i)own, (__m256i)lift));
#endif
        }
        memcpy(result + i, &found, sizeof found);
    }
#endif
    for (; i < count; i++) result[i] = table[bytes[i]];
}

const cpu_levels_kernels CPU_KERNELS(levels) = {combine, look_up};
