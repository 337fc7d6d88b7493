// Small integer helpers.
#ifndef FR_BASE_NUMBERS_H
#define FR_BASE_NUMBERS_H

#include <stdint.h>

static inline int64_t fr_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t fr_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t fr_clamp(int64_t x, int64_t low, int64_t high) {
    return fr_min(fr_max(x, low), high);
}

// For a >= 0 and b > 0.
static inline int64_t fr_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t fr_round_up(int64_t a, int64_t multiple) {
    return fr_ceil_div(a, multiple) * multiple;
}

#endif
