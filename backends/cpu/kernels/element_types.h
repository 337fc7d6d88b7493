// Lists of element types, over which a kernel is written once and instantiated. For example:
//
//   #define DEFINE_SUM(name, T, dtype, W, lowest, highest) static T sum_##name(const T *x, int64_t n) { ... }
//   CPU_NUMBER_TYPES(DEFINE_SUM)
//   #define SUM_ENTRY(name, T, dtype, ...) [dtype] = (any_sum_fn)sum_##name,
//   static const any_sum_fn sums[FR_DTYPE_COUNT] = {CPU_NUMBER_TYPES(SUM_ENTRY)};
//
// float16 and bfloat16 are in no list, since they are computed as float32; vector/formats.h loads and stores them. A
// boolean is a byte. Any byte but 0 is read as true, and true is written as 1.
#ifndef CPU_KERNELS_ELEMENT_TYPES_H
#define CPU_KERNELS_ELEMENT_TYPES_H

#include <math.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// Each line has a short name, the C type, the ferrule_dtype, the type to add and multiply in, and the least and the
// greatest value. For integers the type to add and multiply in is unsigned and no narrower than int, so that
// (T)((W)a * (W)b) wraps round and is never undefined.
// clang-format off
#define CPU_FLOAT_TYPES(X)                                                          \
    X(f32, float, FERRULE_FLOAT32, float, -INFINITY, INFINITY)                      \
    X(f64, double, FERRULE_FLOAT64, double, -INFINITY, INFINITY)

#define CPU_SIGNED_TYPES(X)                                                         \
    X(i8, int8_t, FERRULE_INT8, uint32_t, INT8_MIN, INT8_MAX)                       \
    X(i16, int16_t, FERRULE_INT16, uint32_t, INT16_MIN, INT16_MAX)                  \
    X(i32, int32_t, FERRULE_INT32, uint32_t, INT32_MIN, INT32_MAX)                  \
    X(i64, int64_t, FERRULE_INT64, uint64_t, INT64_MIN, INT64_MAX)

// Sums, products and bit operations give the same bits for the signed type of each width, which can share their code.
#define CPU_UNSIGNED_TYPES(X)                                                       \
    X(u8, uint8_t, FERRULE_UINT8, uint32_t, 0, UINT8_MAX)                           \
    X(u16, uint16_t, FERRULE_UINT16, uint32_t, 0, UINT16_MAX)                       \
    X(u32, uint32_t, FERRULE_UINT32, uint32_t, 0, UINT32_MAX)                       \
    X(u64, uint64_t, FERRULE_UINT64, uint64_t, 0, UINT64_MAX)

#define CPU_INTEGER_TYPES(X) CPU_SIGNED_TYPES(X) CPU_UNSIGNED_TYPES(X)
#define CPU_NUMBER_TYPES(X) CPU_FLOAT_TYPES(X) CPU_INTEGER_TYPES(X)

// For kernels that only move data: the size of an element in bytes, and a C type of that size.
#define CPU_ELEMENT_SIZES(X) X(1, uint8_t) X(2, uint16_t) X(4, uint32_t) X(8, uint64_t)
// clang-format on

// The types of a list as a set of FERRULE_BITs, such as a converter declares: CPU_DTYPES_OF(CPU_NUMBER_TYPES).
#define CPU_DTYPES_OF(list) (0 list(CPU_OR_DTYPE))
#define CPU_OR_DTYPE(name, T, dtype, ...) | FERRULE_BIT(dtype)

// Constant expressions, so that a body that is shared between types keeps only its own type's branch.
#define CPU_IS_FLOAT(T) ((T)0.5 != 0)
#define CPU_IS_SIGNED(T) ((T)(-1) < (T)1)

#endif
