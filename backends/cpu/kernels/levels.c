#include "cpu/kernels/levels.h"

#include "cpu/vector/narrow.h"

#define ROW_BYTES ((int64_t)sizeof(byte_row))

// Adding this to a smaller number rounds it to a whole one, which is then the difference between their bits.
#define ROUNDER 0x1.8p23f

// The bytes less their zero point.
VEC_INLINE vec centred(const uint8_t *bytes, cpu_levels levels) {
    const ivec raised = ivec_load_bytes(bytes, false, VEC_LANES) ^ ((ivec)vec_splat(ROUNDER) | levels.flip);
    return (vec)raised - (ROUNDER + (float)levels.zero);
}

// Division is slow, so the scales are first folded into factors. That rounds as the formula does unless a result is
// near a tie, and only then is the formula followed.
VEC_INLINE byte_row combine_row(const cpu_level_arithmetic *how, const uint8_t *a, const uint8_t *b, bool multiplies) {
    ivec rounded[VEC_NARROWED];
    vec furthest = vec_zero();
    VEC_UNROLL
    for (int v = 0; v < VEC_NARROWED; v++) {
        const vec x = centred(a + v * VEC_LANES, how->a), y = centred(b + v * VEC_LANES, how->b);
        const vec near =
            multiplies ? x * y * how->factors[0] : vec_fma(x, vec_splat(how->factors[0]), y * how->factors[1]);
        const vec raised = near + ROUNDER;
        furthest = vec_max(furthest, vec_abs(near - (raised - ROUNDER)));
        rounded[v] = (ivec)raised - (ivec)vec_splat(ROUNDER);
    }
    if (__builtin_expect(vec_any(furthest > how->safe_distance), false)) {
        VEC_UNROLL
        for (int v = 0; v < VEC_NARROWED; v++) {
            const vec x = centred(a + v * VEC_LANES, how->a) * how->a.scale;
            const vec y = centred(b + v * VEC_LANES, how->b) * how->b.scale;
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
    if (how->multiplies)
        combine_rows(*how, a, b, result, count, true);
    else
        combine_rows(*how, a, b, result, count, false);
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
