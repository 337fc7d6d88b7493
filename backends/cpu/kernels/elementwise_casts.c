// The kernels that convert between element types. A float becomes an integer by truncation to 64 bits, which saturates
// and takes NaN to 0. An integer that is too wide for its new type keeps its low bits.
#include "cpu/kernels/elementwise_loops.h"
#include "cpu/vector/truncate.h"

// ---- 64-bit integers to float64 ----

#if defined(CPU_BUILD_AVX2)
// AVX2 has no such instructions. Each half of the integer is put under the exponent of a large power of two, which is
// then subtracted. Only the sum of the halves is rounded.
VEC_INLINE double long_to_double(uint64_t x, bool is_signed) {
    const uint64_t low_bits = (x & UINT32_MAX) | UINT64_C(0x4330000000000000);
    const uint64_t high_bits = x >> 32 ^ (UINT64_C(0x4530000000000000) | (is_signed ? 1U << 31 : 0));
    double low, high;
    memcpy(&low, &low_bits, sizeof low);
    memcpy(&high, &high_bits, sizeof high);
    return (high - (0x1p84 + 0x1p52 + (is_signed ? 0x1p63 : 0))) + low;
}
#define TO_DOUBLE(T, x) (sizeof(T) == 8 ? long_to_double((uint64_t)(x), CPU_IS_SIGNED(T)) : (double)(x))
#else
#define TO_DOUBLE(T, x) (x)
#endif

// ---- Floats to integers ----

VEC_INLINE uint64_t truncated(double x, bool is_unsigned) {
    if (fabs(x) < 0x1p63) return (uint64_t)(int64_t)x;
    if (!(x > 0)) return x < 0 ? (uint64_t)INT64_MIN : 0;
    return !is_unsigned ? INT64_MAX : x < 0x1p64 ? (uint64_t)x : UINT64_MAX;
}

VEC_INLINE ivec truncate_f32(const float *source) {
    return vec_truncate(vec_load(source));
}

VEC_INLINE ivec truncate_f64(const double *source) {
    return dvec_truncate(dvec_load(source), dvec_load(source + DVEC_LANES));
}

// A block with a value that int32 cannot hold is done again.
#define DEFINE_TRUNCATION(name, T, size, R)                          \
    KERNEL(name##_to_##size) {                                       \
        ivec is_hard = {0};                                          \
        FOR_EACH_RUN(T, T, R, IVEC_GROUP *VEC_LANES, 0, {            \
            ivec whole[IVEC_GROUP];                                  \
            VEC_FOR (v, IVEC_GROUP, IVEC_GROUP) {                    \
                whole[v] = truncate_##name(as + v * VEC_LANES);      \
                is_hard |= whole[v] == INT32_MIN;                    \
            }                                                        \
            ivec_store_low(results, whole, size);                    \
        });                                                          \
        if (vec_any(is_hard)) ONE_BY_ONE(T, R, truncated(a, false)); \
    }

// The widest integer that converts to and from floats in vectors.
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_NEON)
typedef int64_t widest;
#else
typedef int32_t widest;
#endif
#define FITS(T, x) (_Generic((x), float : fabsf, default : fabs)(x) < (T)(UINT64_C(1) << (8 * sizeof(widest) - 1)))
#define DEFINE_LONG_TRUNCATION(name, T, FLAG, is_unsigned)                                           \
    GUARDED_KERNEL(name, T, uint64_t, FLAG, FITS(T, a) ? 0 : (FLAG)-1, (widest)(FITS(T, a) ? a : 0), \
                   truncated(a, is_unsigned))

// ---- The kernels ----

#define DEFINE_FROM_FLOAT(name, T, FLAG)                \
    DEFINE_TRUNCATION(name, T, 1, uint8_t)              \
    DEFINE_TRUNCATION(name, T, 2, uint16_t)             \
    DEFINE_TRUNCATION(name, T, 4, uint32_t)             \
    DEFINE_LONG_TRUNCATION(name##_to_8, T, FLAG, false) \
    DEFINE_LONG_TRUNCATION(name##_to_u64, T, FLAG, true)
DEFINE_FROM_FLOAT(f32, float, uint32_t)
DEFINE_FROM_FLOAT(f64, double, uint64_t)
SCALAR_KERNEL(f32_to_f64, float, float, double, a)
SCALAR_KERNEL(f64_to_f32, double, double, float, a)

#define DEFINE_FROM_WHOLE(name, T, value)                                                       \
    SCALAR_KERNEL(name##_to_1, T, T, uint8_t, value)                                            \
    SCALAR_KERNEL(name##_to_2, T, T, uint16_t, value)                                           \
    SCALAR_KERNEL(name##_to_4, T, T, uint32_t, value)                                           \
    SCALAR_KERNEL(name##_to_8, T, T, uint64_t, value)                                           \
    GUARDED_KERNEL(name##_to_f32, T, float, T, sizeof(T) > sizeof(widest) ? IS_LARGE(T, a) : 0, \
                   sizeof(T) > sizeof(widest) ? (float)(int32_t)a : (float)(value), value)      \
    SCALAR_KERNEL(name##_to_f64, T, T, double, TO_DOUBLE(T, value))
#define DEFINE_FROM_INTEGER(name, T, ...) DEFINE_FROM_WHOLE(name, T, a)
CPU_INTEGER_TYPES(DEFINE_FROM_INTEGER)
DEFINE_FROM_WHOLE(boolean, uint8_t, (uint8_t)(a < 1 ? a : 1))

// The lanes are those of float32 both ways.
#define DEFINE_HALF(name)                                                                                \
    KERNEL(name##_to_f32) {                                                                              \
        FOR_EACH_RUN(uint16_t, uint16_t, float, VEC_LANES, 4, vec_store(results, vec_load_##name(as));); \
    }                                                                                                    \
    KERNEL(f32_to_##name) {                                                                              \
        FOR_EACH_RUN(float, float, uint16_t, VEC_LANES, 4,                                               \
                     vec_store_##name##_upto(results, vec_load(as), VEC_LANES););                        \
    }
DEFINE_HALF(f16)
DEFINE_HALF(bf16)

// clang-format off
#define TO_INTEGERS(name, to_uint64)                                                                        \
    [FERRULE_INT8] = name##_to_1, [FERRULE_UINT8] = name##_to_1, [FERRULE_INT16] = name##_to_2,             \
    [FERRULE_UINT16] = name##_to_2, [FERRULE_INT32] = name##_to_4, [FERRULE_UINT32] = name##_to_4,          \
    [FERRULE_INT64] = name##_to_8, [FERRULE_UINT64] = (to_uint64)
#define FROM_WHOLE(name, T, dtype, ...)                                                                     \
    [dtype] = {TO_INTEGERS(name, name##_to_8), [FERRULE_FLOAT32] = name##_to_f32, [FERRULE_FLOAT64] = name##_to_f64},

cpu_instruction_fn CPU_KERNELS(cast_instruction)(ferrule_dtype from, ferrule_dtype to) {
    static const cpu_instruction_fn casts[FERRULE_BFLOAT16 + 1][FERRULE_BFLOAT16 + 1] = {
        CPU_INTEGER_TYPES(FROM_WHOLE)
        FROM_WHOLE(boolean, uint8_t, FERRULE_BOOL, )
        [FERRULE_FLOAT32] = {TO_INTEGERS(f32, f32_to_u64), [FERRULE_FLOAT64] = f32_to_f64,
                             [FERRULE_FLOAT16] = f32_to_f16, [FERRULE_BFLOAT16] = f32_to_bf16},
        [FERRULE_FLOAT64] = {TO_INTEGERS(f64, f64_to_u64), [FERRULE_FLOAT32] = f64_to_f32},
        [FERRULE_FLOAT16] = {[FERRULE_FLOAT32] = f16_to_f32},
        [FERRULE_BFLOAT16] = {[FERRULE_FLOAT32] = bf16_to_f32},
    };
    return from <= FERRULE_BFLOAT16 && to <= FERRULE_BFLOAT16 ? casts[from][to] : NULL;
}
// clang-format on
