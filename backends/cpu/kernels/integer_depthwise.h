// Exact depthwise convolution of bytes.
//
// A dot-product instruction sums within a lane, and a lane is one channel here. So each lane's word holds the last few
// input rows at one pixel: four as bytes, or two as int16 where the processor has no dot product of bytes. Going down
// the image, each new row is shifted into those words, and a taller filter has further planes for the older rows:
//
//   plane 0   [ y   y-1 y-2 y-3 ]      at each pixel of the row and each channel
//   plane 1   [ y-4 y-5 y-6 y-7 ]
//
// A result is then one dot product for each plane and each column of the filter. Filters are packed in the same way, as
// [panel][plane][column of the filter][channel], with zeros for the rows that are too old.
#ifndef CPU_KERNELS_INTEGER_DEPTHWISE_H
#define CPU_KERNELS_INTEGER_DEPTHWISE_H

#include "cpu/kernels/requantise.h"

typedef struct cpu_byte_depthwise {
    int rows_in_word;     // 4 needs uint8 input, and the features of gemm_u8_dot; otherwise 2
    const uint8_t *input; // one channels-last image
    int64_t height, width, pixel_stride;
    uint8_t flip, zero;                                        // makes the input uint8; and its zero point then
    int64_t kernel[2], stride[2], dilation[2], pad[2], planes; // for y, then x

    const uint32_t *weights;
    const int32_t *weight_sums, *int_bias; // `int_bias` may be NULL
    const cpu_requantise *output;
    int64_t first_result, output_width; // the image's first row in `output`, and its width
    void *words;                        // room for the planes under a patch, a whole panel wide
} cpu_byte_depthwise;

// Some results in the channels of one panel.
typedef struct cpu_byte_patch {
    int64_t y, rows, x, pixels, channel, channels;
} cpu_byte_patch;

typedef struct cpu_integer_depthwise_kernels {
    void (*convolve)(const cpu_byte_depthwise *conv, const cpu_byte_patch *patch);
} cpu_integer_depthwise_kernels;

#endif
