// The bins of RoiAlign and MaxRoiPool, in float32 or float64. Vectors run along the channels.
//
// A bin's samples form a grid, so its weights are separable. Each axis lists the places that the bin reads, once each
// however many samples share them, and the bin combines every place of one list with every place of the other:
//
//              columns of bin 0   columns of bin 1
//              v  v  v            v  v
//      rows >  *  *  *  .  .  .   *  *
//           >  *  *  *  .  .  .   *  *
//
// Lengths, offsets and strides count 32-bit words.
#ifndef CPU_KERNELS_REGIONS_H
#define CPU_KERNELS_REGIONS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum cpu_bin_method {
    CPU_BIN_SUM,          // of the weighted pixels
    CPU_BIN_WEIGHTED_MAX, // the greatest of them
    CPU_BIN_MAX,          // the greatest pixel. Like the one before, it passes over NaNs
} cpu_bin_method;

typedef union cpu_real {
    float f32;
    double f64;
} cpu_real;

typedef struct cpu_bin_tap {
    int64_t offset;
    cpu_real weight;
    cpu_real least_weight; // for CPU_BIN_WEIGHTED_MAX, where `weight` is the greatest that a sample gives this place
} cpu_bin_tap;

// One axis of a bin.
typedef struct cpu_bin_side {
    cpu_bin_tap *taps;
    int64_t count;
    bool has_zero; // a maximum is at least 0
} cpu_bin_side;

// One row of a region's bins, each of which becomes a pixel of a channels-last result.
typedef struct cpu_bin_row {
    cpu_bin_method method;
    bool is_double;
    const float *image;
    int64_t length;         // of a pixel of the result
    int64_t channel_stride; // 0 if the channels are contiguous
    const cpu_bin_side *rows, *columns;
    int64_t bins; // the number of `columns`
    float *target;
    int64_t target_stride;
} cpu_bin_row;

typedef struct cpu_regions_kernels {
    void (*pool_row)(const cpu_bin_row *row);
} cpu_regions_kernels;

#endif
