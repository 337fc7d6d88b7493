// Vectors of any element type. A `vec` holds the bits, and each function takes the *lane type* that says how to read
// them: float32, float64, or a signed integer type, which also stands for the unsigned type of its width. Integers
// wrap.
//
// A kernel is an inline function whose first parameter is the lane type. TVEC_DISPATCH calls it with a constant, so
// that each switch here leaves one instruction.
#ifndef CPU_VECTOR_TYPED_H
#define CPU_VECTOR_TYPED_H

#include <math.h>

#include "cpu/vector/vector.h"
#include "ferrule/ferrule.h"

#define TVEC_BYTES (VEC_LANES * 4)
#define TVEC_OF(T) T __attribute__((vector_size(TVEC_BYTES)))
typedef TVEC_OF(double) tvec_f64;
typedef TVEC_OF(int64_t) tvec_i64;
typedef TVEC_OF(int32_t) tvec_i32;
typedef TVEC_OF(int16_t) tvec_i16;
typedef TVEC_OF(int8_t) tvec_i8;
typedef TVEC_OF(uint64_t) tvec_u64;
typedef TVEC_OF(uint32_t) tvec_u32;
typedef TVEC_OF(uint16_t) tvec_u16;
typedef TVEC_OF(uint8_t) tvec_u8;

// TVEC_X86(max_pd) is that intrinsic at this instruction set's width.
#if defined(CPU_BUILD_AVX512)
#define TVEC_X86(name) _mm512_##name
typedef __m512i tvec_native;
#elif defined(CPU_BUILD_AVX2)
#define TVEC_X86(name) _mm256_##name
typedef __m256i tvec_native;
#endif

// Calls function(lane type, ...) with the lane type of `dtype` as a constant. A bool counts as a byte.
#define TVEC_DISPATCH(dtype, function, ...)                              \
    switch (dtype) {                                                     \
    case FERRULE_FLOAT32: function(FERRULE_FLOAT32, __VA_ARGS__); break; \
    case FERRULE_FLOAT64: function(FERRULE_FLOAT64, __VA_ARGS__); break; \
    case FERRULE_INT64:                                                  \
    case FERRULE_UINT64: function(FERRULE_INT64, __VA_ARGS__); break;    \
    case FERRULE_INT32:                                                  \
    case FERRULE_UINT32: function(FERRULE_INT32, __VA_ARGS__); break;    \
    case FERRULE_INT16:                                                  \
    case FERRULE_UINT16: function(FERRULE_INT16, __VA_ARGS__); break;    \
    default: function(FERRULE_INT8, __VA_ARGS__); break;                 \
    }

VEC_INLINE bool tvec_is_float(ferrule_dtype type) {
    return type == FERRULE_FLOAT32 || type == FERRULE_FLOAT64;
}

// The bytes in a lane.
VEC_INLINE int64_t tvec_size(ferrule_dtype type) {
    return type == FERRULE_FLOAT64 || type == FERRULE_INT64 ? 8
           : type == FERRULE_INT16                          ? 2
           : type == FERRULE_INT8                           ? 1
                                                            : 4;
}

VEC_INLINE int64_t tvec_lanes(ferrule_dtype type) {
    return TVEC_BYTES / tvec_size(type);
}

// The integer lane type of the same size.
VEC_INLINE ferrule_dtype tvec_integer_type(ferrule_dtype type) {
    return type == FERRULE_FLOAT32 ? FERRULE_INT32 : type == FERRULE_FLOAT64 ? FERRULE_INT64 : type;
}

// ---- Making, loading and storing ----

// The low bits of `bits` in every lane.
VEC_INLINE vec tvec_of_bits(ferrule_dtype type, uint64_t bits) {
    switch (tvec_size(type)) {
    case 8: return (vec)((tvec_u64){0} + bits);
    case 4: return (vec)((tvec_u32){0} + (uint32_t)bits);
    case 2: return (vec)((tvec_u16){0} + (uint16_t)bits);
    default: return (vec)((tvec_u8){0} + (uint8_t)bits);
    }
}

// For an integer type, `value` is a small whole number.
VEC_INLINE vec tvec_of(ferrule_dtype type, double value) {
    if (type == FERRULE_FLOAT32) return vec_splat((float)value);
    return type == FERRULE_FLOAT64 ? (vec)(value - (tvec_f64){0}) : tvec_of_bits(type, (uint64_t)(int64_t)value);
}

VEC_INLINE vec tvec_sign_bits(ferrule_dtype type) {
    return tvec_of_bits(type, UINT64_C(1) << (8 * tvec_size(type) - 1));
}

// One element in every lane.
VEC_INLINE vec tvec_broadcast(ferrule_dtype type, const void *element) {
    switch (type) {
    case FERRULE_FLOAT32: return vec_splat(*(const float *)element);
    case FERRULE_FLOAT64: return tvec_of(type, *(const double *)element);
    case FERRULE_INT64: return tvec_of_bits(type, *(const uint64_t *)element);
    case FERRULE_INT32: return tvec_of_bits(type, *(const uint32_t *)element);
    case FERRULE_INT16: return tvec_of_bits(type, *(const uint16_t *)element);
    default: return tvec_of_bits(type, *(const uint8_t *)element);
    }
}

VEC_INLINE vec tvec_load(const void *source) {
    vec v;
    memcpy(&v, source, sizeof v);
    return v;
}

VEC_INLINE void tvec_store(void *target, vec v) {
    memcpy(target, &v, sizeof v);
}

VEC_INLINE void tvec_store_first(ferrule_dtype type, void *target, vec v) {
    memcpy(target, &v, (size_t)tvec_size(type));
}

// Loads as many of the `left` elements as fit. The other lanes are 0.
VEC_INLINE vec tvec_load_upto(ferrule_dtype type, const void *source, int64_t left) {
    if (left >= tvec_lanes(type)) return tvec_load(source);
    const int64_t bytes = left * tvec_size(type);
    if (tvec_size(type) >= 4) return vec_load_part(source, (int)(bytes >> 2));
#if defined(CPU_BUILD_AVX512)
    return (vec)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, source);
#else
    char lanes[TVEC_BYTES] = {0};
    memcpy(lanes, source, (size_t)bytes);
    return tvec_load(lanes);
#endif
}

VEC_INLINE void tvec_store_upto(ferrule_dtype type, void *target, vec v, int64_t left) {
    if (left >= tvec_lanes(type)) {
        tvec_store(target, v);
        return;
    }
    const int64_t bytes = left * tvec_size(type);
#if defined(CPU_BUILD_AVX512)
    _mm512_mask_storeu_epi8(target, (UINT64_C(1) << bytes) - 1, (__m512i)v);
#else // AVX2's masked store takes over ten cycles on AMD
    char lanes[TVEC_BYTES];
    tvec_store(lanes, v);
    VEC_FOR (i, 5, 5) {
        const int64_t piece = 16 >> i, at = bytes & -2 * piece;
        if (piece >= tvec_size(type) && piece < TVEC_BYTES && bytes & piece)
            memcpy((char *)target + at, lanes + at, (size_t)piece);
    }
#endif
}

// ---- Bits and masks. A mask has all the bits of a lane set, or none. ----

VEC_INLINE vec tvec_and(vec a, vec b) {
    return (vec)((ivec)a & (ivec)b);
}

VEC_INLINE vec tvec_xor(vec a, vec b) {
    return (vec)((ivec)a ^ (ivec)b);
}

VEC_INLINE vec tvec_not(vec a) {
    return (vec) ~(ivec)a;
}

VEC_INLINE vec tvec_select(vec mask, vec a, vec b) {
#if defined(CPU_BUILD_AVX2)
    return (vec)_mm256_blendv_epi8((__m256i)b, (__m256i)a, (__m256i)mask);
#else
    return (vec)(((ivec)mask & (ivec)a) | (~(ivec)mask & (ivec)b));
#endif
}

// A mask of the first `count` lanes, up to all of them.
VEC_INLINE vec tvec_first_lanes(ferrule_dtype type, int64_t count) {
    static const int64_t edge[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return tvec_load((const char *)edge + sizeof edge / 2 - count * tvec_size(type));
}

// As tvec_load_upto, with the other lanes from `filler`.
VEC_INLINE vec tvec_load_filled(ferrule_dtype type, const void *source, int64_t left, vec filler) {
    if (left >= tvec_lanes(type)) return tvec_load(source);
    return tvec_select(tvec_first_lanes(type, left), tvec_load_upto(type, source, left), filler);
}

// Bit i * tvec_size(type) of the result is set if lane i of the mask is. The other bits are clear.
VEC_INLINE uint64_t tvec_mask_bits(ferrule_dtype type, vec mask) {
    uint64_t bits = 0;
#if defined(CPU_BUILD_AVX512)
    bits = _mm512_movepi8_mask((__m512i)mask);
#elif defined(CPU_BUILD_AVX2)
    bits = (uint32_t)_mm256_movemask_epi8((__m256i)mask);
#else
    if (!vec_any((ivec)mask)) return 0;
    for (int64_t i = 0; i < TVEC_BYTES; i += tvec_size(type)) bits |= (uint64_t)(((tvec_u8)mask)[i] & 1) << i;
#endif
    return bits & UINT64_MAX / ((UINT64_C(1) << tvec_size(type)) - 1);
}

// Byte i of the result is byte i ^ distance of `v`, for a constant power of two.
VEC_INLINE vec tvec_exchange(vec v, int distance) {
    if (distance == 1) return (vec)((tvec_u16)v << 8 | (tvec_u16)v >> 8);
    if (distance == 2) return (vec)((tvec_u32)v << 16 | (tvec_u32)v >> 16);
#if defined(CPU_BUILD_AVX512)
    if (distance >= 16) return distance == 16 ? _mm512_shuffle_f32x4(v, v, 0xb1) : _mm512_shuffle_f32x4(v, v, 0x4e);
#elif defined(CPU_BUILD_AVX2)
    if (distance == 16) return _mm256_permute2f128_ps(v, v, 1);
#endif
#if defined(TVEC_X86)
    return distance == 4 ? TVEC_X86(permute_ps)(v, 0xb1) : TVEC_X86(permute_ps)(v, 0x4e);
#else
    return distance == 4 ? (vec){v[1], v[0], v[3], v[2]} : (vec){v[2], v[3], v[0], v[1]};
#endif
}

// A mask of the bytes whose index lacks the bit `distance`.
VEC_INLINE vec tvec_lower_halves(int distance) {
    static const int32_t offsets[16] = {0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60};
    if (distance < 4) return tvec_of_bits(FERRULE_INT32, distance == 1 ? 0x00ff00ff : 0x0000ffff);
    return (vec)(((ivec)tvec_load(offsets) & distance) == 0);
}

// Transposes VEC_LANES / 2 vectors of 8-byte lanes, in place.
VEC_INLINE void tvec_transpose_wide(vec rows[VEC_LANES / 2]) {
    VEC_FOR (level, 3, 3) {
        const int apart = 1 << level, distance = 8 * apart;
        VEC_FOR (i, VEC_LANES / 2, distance < TVEC_BYTES ? VEC_LANES / 2 : 0) {
            if (i & apart) continue;
            const vec upper = rows[i], lower = rows[i + apart], mask = tvec_lower_halves(distance);
            rows[i] = tvec_select(mask, upper, tvec_exchange(lower, distance));
            rows[i + apart] = tvec_select(mask, tvec_exchange(upper, distance), lower);
        }
    }
}

// Combines all the lanes of `v` into each one of them. `combined` is an expression in `v` and `other`.
#define TVEC_FOLD(type, v, other, combined)           \
    VEC_FOR (level, 6, 6) {                           \
        const int distance = TVEC_BYTES / 2 >> level; \
        if (distance < tvec_size(type)) continue;     \
        const vec other = tvec_exchange(v, distance); \
        (v) = (combined);                             \
    }

// ---- Arithmetic ----

// NOLINTBEGIN(bugprone-macro-parentheses): `op` is an operator
#define TVEC_OPERATOR(name, op, sign)                                               \
    VEC_INLINE vec tvec_##name(ferrule_dtype type, vec a, vec b) {                  \
        switch (type) {                                                             \
        case FERRULE_FLOAT32: return (vec)(a op b);                                 \
        case FERRULE_FLOAT64: return (vec)((tvec_f64)a op(tvec_f64) b);             \
        case FERRULE_INT64: return (vec)((tvec_##sign##64)a op(tvec_##sign##64) b); \
        case FERRULE_INT32: return (vec)((tvec_##sign##32)a op(tvec_##sign##32) b); \
        case FERRULE_INT16: return (vec)((tvec_##sign##16)a op(tvec_##sign##16) b); \
        default: return (vec)((tvec_##sign##8)a op(tvec_##sign##8) b);              \
        }                                                                           \
    }
// NOLINTEND(bugprone-macro-parentheses)
TVEC_OPERATOR(add, +, u)
TVEC_OPERATOR(subtract, -, u)
TVEC_OPERATOR(multiply, *, u)
// These give masks, which are clear for a NaN. Integers are signed.
TVEC_OPERATOR(equal, ==, i)
TVEC_OPERATOR(greater, >, i)
TVEC_OPERATOR(at_most, <=, i)

// For floats only.
VEC_INLINE vec tvec_divide(ferrule_dtype type, vec a, vec b) {
    return type == FERRULE_FLOAT32 ? a / b : (vec)((tvec_f64)a / (tvec_f64)b);
}

// For floats only.
VEC_INLINE vec tvec_sqrt(ferrule_dtype type, vec v) {
    if (type == FERRULE_FLOAT32) return vec_sqrt(v);
#if defined(TVEC_X86)
    return (vec)TVEC_X86(sqrt_pd)((tvec_f64)v);
#else
    return (vec)(tvec_f64){sqrt(((tvec_f64)v)[0]), sqrt(((tvec_f64)v)[1])};
#endif
}

// a * b + c, rounded once where the hardware can.
VEC_INLINE vec tvec_fma(ferrule_dtype type, vec a, vec b, vec c) {
    if (type == FERRULE_FLOAT32) return vec_fma(a, b, c);
#if defined(TVEC_X86)
    if (type == FERRULE_FLOAT64) return (vec)TVEC_X86(fmadd_pd)((tvec_f64)a, (tvec_f64)b, (tvec_f64)c);
#elif defined(CPU_BUILD_NEON)
    if (type == FERRULE_FLOAT64) return (vec)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#endif
    return tvec_add(type, tvec_multiply(type, a, b), c);
}

VEC_INLINE vec tvec_abs(ferrule_dtype type, vec v) {
    if (tvec_is_float(type)) return tvec_and(v, tvec_not(tvec_sign_bits(type)));
    const vec negative = tvec_greater(type, vec_zero(), v);
    return tvec_subtract(type, tvec_xor(v, negative), negative);
}

// `b` if either is NaN.
VEC_INLINE vec tvec_max(ferrule_dtype type, vec a, vec b) {
    switch (type) {
    case FERRULE_FLOAT32: return vec_max(a, b);
#if defined(TVEC_X86)
    case FERRULE_FLOAT64: return (vec)TVEC_X86(max_pd)((tvec_f64)a, (tvec_f64)b);
    case FERRULE_INT32: return (vec)TVEC_X86(max_epi32)((tvec_native)a, (tvec_native)b);
    case FERRULE_INT16: return (vec)TVEC_X86(max_epi16)((tvec_native)a, (tvec_native)b);
    case FERRULE_INT8: return (vec)TVEC_X86(max_epi8)((tvec_native)a, (tvec_native)b);
#endif
#if defined(CPU_BUILD_AVX512)
    case FERRULE_INT64: return (vec)_mm512_max_epi64((__m512i)a, (__m512i)b);
#endif
    default: return tvec_select(tvec_greater(type, a, b), a, b);
    }
}

// NaN if either is.
VEC_INLINE vec tvec_max_or_nan(ferrule_dtype type, vec a, vec b) {
    const vec greater = tvec_max(type, a, b);
    if (type == FERRULE_FLOAT32) return vec_select(vec_equal(a, a), greater, a);
    return type == FERRULE_FLOAT64 ? tvec_select(tvec_equal(type, a, a), greater, a) : greater;
}

// The sum of the lanes, in each of them.
VEC_INLINE vec tvec_total(ferrule_dtype type, vec v) {
    TVEC_FOLD(type, v, other, tvec_add(type, v, other))
    return v;
}

// Bits whose exclusive or with elements of `dtype` makes the greatest lane the one that was least, if `reverses`, and
// otherwise the one that was greatest. So one kernel serves signed and unsigned integers, and both directions.
VEC_INLINE vec tvec_order_flip(ferrule_dtype type, ferrule_dtype dtype, bool reverses) {
    if (tvec_is_float(type)) return reverses ? tvec_sign_bits(type) : vec_zero();
    const vec flip = dtype == type ? vec_zero() : tvec_sign_bits(type);
    return reverses ? tvec_not(flip) : flip;
}

#endif
