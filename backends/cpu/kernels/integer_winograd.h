// Exact 3x3 convolution of bytes by Winograd's F(2x2, 3x3) or F(4x4, 3x3), in integers.
//
// A transformed tile of bytes fits in int16, and so does a transformed filter once G has been scaled to whole numbers.
// Their products are summed modulo 2^32, and the output transform then gives a multiple of the true sum, also modulo
// 2^32. The multiple is 4 for F(2x2), and 576 = 9 * 64 for F(4x4). Since 9 has an inverse modulo 2^32, only the power
// of two costs any range: the result is exact if the true sum is below CPU_WINOGRAD_SUM_LIMIT in magnitude.
//
//   bytes --transform--> int16 [tile][position][channel] --a GEMM for each position--> int32 [tile][position][column]
//         --output transform--> the sums of size x size pixels --> requantise.h
//
// Filters are packed as [panel][position][pair of channels][column][2].
#ifndef CPU_KERNELS_INTEGER_WINOGRAD_H
#define CPU_KERNELS_INTEGER_WINOGRAD_H

#include "cpu/kernels/requantise.h"

#define CPU_WINOGRAD_SUM_LIMIT(size) ((size) == 4 ? 1 << 25 : 1 << 29)

// A block of consecutive tiles, which are counted through the whole batch.
typedef struct cpu_byte_tiles {
    int size;     // the side of a tile of results: 2 or 4
    bool has_dot; // the processor has vpdpwssd
    int64_t first, count, down, across;

    const uint8_t *input; // channels-last
    int64_t height, width, pixel_stride, pad[2];
    int64_t channels;          // even, and at least two vectors' lanes
    const uint8_t *zero_pixel; // the zero point in every channel

    int64_t output_height, output_width;
    const int32_t *int_bias; // or NULL
    const cpu_requantise *output;

    int16_t *transformed;
    int32_t *products; // room for a whole panel's columns
} cpu_byte_tiles;

typedef struct cpu_byte_filters {
    const int16_t *panel;
    int64_t column, columns;
    bool is_half;     // the panel has half of the usual width
    const void *next; // to be prefetched
} cpu_byte_filters;

typedef struct cpu_integer_winograd_kernels {
    void (*transform)(const cpu_byte_tiles *tiles);
    // Multiplies the transformed tiles by one panel, and stores their results.
    void (*multiply)(const cpu_byte_tiles *tiles, const cpu_byte_filters *filters);
} cpu_integer_winograd_kernels;

#endif
