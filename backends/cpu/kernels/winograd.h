// The transforms of Winograd's F(2x2, 3x3), F(4x4, 3x3) and F(4, 3), on channels-last images.
//
// A tile of `size` by `size` outputs comes from (size + 2)^2 products, at as many positions. Its interpolation
// points are 0, +-1 and infinity for size 2, and 0, +-5/8, +-3/2 and infinity for size 4, where they give less
// than half the rounding error of the usual 0, +-1, +-2.
#ifndef CPU_KERNELS_WINOGRAD_H
#define CPU_KERNELS_WINOGRAD_H

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/image.h"

#define CPU_WINOGRAD_NEAR 0.625f
#define CPU_WINOGRAD_FAR 1.5f
#define CPU_WINOGRAD_MAX_SIDE 6 // of an input tile
// A tile of F(4, 3), which works along one axis.
#define CPU_WINOGRAD_1D_OUTPUTS 4
#define CPU_WINOGRAD_1D_POSITIONS 6

// Pixels that are `step` floats apart. Only numbers `begin` to `end - 1` are in the image, and `data` is the first.
typedef struct cpu_pixel_run {
    float *data;
    int64_t step, channels;
    int begin, end;
} cpu_pixel_run;

// Whether an output transform can apply it.
static inline bool cpu_winograd_applies(const cpu_epilogue *epilogue) {
    return epilogue->activation.kind == FR_ACT_IDENTITY ||
           (epilogue->activation.kind == FR_ACT_CLAMP && !epilogue->residual_last);
}

// What an output transform needs for each channel. Whole vectors can be read from both.
typedef struct cpu_winograd_channels {
    const float *bias;          // or NULL
    const float *inverse_norms; // 1 over the filter's norm, which makes the sums of all channels comparable
} cpu_winograd_channels;

// A transformed tile holds each position's channels `position_stride` apart, padded to whole vectors.
typedef struct cpu_winograd_kernels {
    // (y, x) is the corner of the input patch, which is taken as zero outside the image. Returns whether it
    // holds values so far above its others that the whole tile must be computed directly.
    bool (*transform_input)(int size, const cpu_image *image, int64_t y, int64_t x, float *tile,
                            int64_t position_stride);
    // Stores the part of the tile at (y, x) that is inside the image. `epilogue` is for the image's first pixel.
    // Returns bit `row * size + column` for each pixel that is not to be trusted, and must be computed directly.
    unsigned (*transform_output)(int size, const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                 const cpu_epilogue *epilogue, const cpu_image *image, int64_t y, int64_t x);
    // The same for a line. One of outputs begins at 0, and the rows of `epilogue` are its pixels.
    bool (*transform_input_1d)(const cpu_pixel_run *line, float *tile, int64_t position_stride);
    unsigned (*transform_output_1d)(const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                    const cpu_epilogue *epilogue, const cpu_pixel_run *line);
} cpu_winograd_kernels;

#endif
