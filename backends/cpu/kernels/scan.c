#include "cpu/kernels/scan.h"

#include "cpu/kernels/element_types.h"
#include "cpu/vector/vector.h"

// The slices that take turns, to hide the latency of an addition.
#define WAYS 4

// T is the type of the elements, and W that of the totals.
// NOLINTBEGIN(bugprone-macro-parentheses): those are types
#define DEFINE_SCAN(name, T, dtype, W, ...)                                                                     \
    VEC_INLINE void scan_apart_##name(cpu_scan s, const T *x, T *y, int ways, bool multiplies) {                \
        W totals[WAYS];                                                                                         \
        VEC_FOR (k, WAYS, ways) totals[k] = multiplies;                                                         \
        for (int64_t i = 0; i < s.length; i++) {                                                                \
            VEC_FOR (k, WAYS, ways) {                                                                           \
                const W term = x[i * s.along[0] + k * s.across[0]];                                             \
                totals[k] = multiplies ? totals[k] * term : totals[k] + term;                                   \
                y[i * s.along[1] + k * s.across[1]] = (T)totals[k];                                             \
            }                                                                                                   \
        }                                                                                                       \
    }                                                                                                           \
    VEC_INLINE void scan_interleaved_##name(cpu_scan s, const T *x, T *y, bool multiplies) {                    \
        _Alignas(64) W totals[CPU_SCAN_SLICES];                                                                 \
        for (int64_t k = 0; k < s.count; k++) totals[k] = multiplies;                                           \
        for (int64_t i = 0; i < s.length; i++) {                                                                \
            const T *terms = x + i * s.along[0];                                                                \
            T *results = y + i * s.along[1];                                                                    \
            _Pragma("omp simd") for (int64_t k = 0; k < s.count; k++) {                                         \
                totals[k] = multiplies ? totals[k] * terms[k] : totals[k] + terms[k];                           \
                results[k] = (T)totals[k];                                                                      \
            }                                                                                                   \
        }                                                                                                       \
    }                                                                                                           \
    VEC_INLINE void scan_##name(cpu_scan s, bool multiplies) {                                                  \
        const T *x = s.source;                                                                                  \
        T *y = s.target;                                                                                        \
        if (s.exclusive) {                                                                                      \
            for (int64_t k = 0; k < s.count; k++) y[k * s.across[1]] = multiplies;                              \
            if (--s.length == 0) return;                                                                        \
            y += s.along[1];                                                                                    \
        }                                                                                                       \
        if (s.across[0] == 1 && s.across[1] == 1 && s.count > 2 * WAYS) {                                       \
            scan_interleaved_##name(s, x, y, multiplies);                                                       \
            return;                                                                                             \
        }                                                                                                       \
        int64_t k = 0;                                                                                          \
        for (; CPU_IS_FLOAT(T) && k + WAYS <= s.count; k += WAYS)                                               \
            scan_apart_##name(s, x + k * s.across[0], y + k * s.across[1], WAYS, multiplies);                   \
        for (; k < s.count; k++) scan_apart_##name(s, x + k * s.across[0], y + k * s.across[1], 1, multiplies); \
    }
// NOLINTEND(bugprone-macro-parentheses)
#define SCAN_TYPES(X) \
    X(f32, float, FERRULE_FLOAT32, double, 0) X(f64, double, FERRULE_FLOAT64, double, 0) CPU_UNSIGNED_TYPES(X)
SCAN_TYPES(DEFINE_SCAN)

static void scan(const cpu_scan *given) {
    const bool is_float = given->dtype == FERRULE_FLOAT32 || given->dtype == FERRULE_FLOAT64;
    const size_t size = ferrule_dtype_size(given->dtype);
#define SCAN_IF_FITS(name, T, ...)                        \
    if (size == sizeof(T) && is_float == CPU_IS_FLOAT(T)) \
        given->multiplies ? scan_##name(*given, true) : scan_##name(*given, false);
    SCAN_TYPES(SCAN_IF_FITS)
}

const cpu_scan_kernels CPU_KERNELS(scan) = {scan};
