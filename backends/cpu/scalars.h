// Single elements of an array that holds either float32 or float64.
#ifndef CPU_SCALARS_H
#define CPU_SCALARS_H

#include <stdbool.h>
#include <stdint.h>

static inline double cpu_get_real(const void *elements, int64_t index, bool is_double) {
    return is_double ? ((const double *)elements)[index] : ((const float *)elements)[index];
}

static inline void cpu_set_real(void *elements, int64_t index, double value, bool is_double) {
    if (is_double)
        ((double *)elements)[index] = value;
    else
        ((float *)elements)[index] = (float)value;
}

#endif
