// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), on channels-last images.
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

// A transformed tile holds each position's channels `position_stride` apart, padded to whole vectors.
typedef struct cpu_winograd_kernels {
    // (y, x) is the corner of the input patch, which is taken as zero outside the image.
    void (*transform_input)(int size, const cpu_image *image, int64_t y, int64_t x, float *tile,
                            int64_t position_stride);
    // Stores the part of the tile at (y, x) that is inside the image. `finish` is for the image's first pixel, and
    // its activation is a clamp or none.
    void (*transform_output)(int size, const float *tile, int64_t position_stride, const float *bias,
                             const cpu_finish *finish, const cpu_image *image, int64_t y, int64_t x);
} cpu_winograd_kernels;

CPU_DECLARE_KERNELS(winograd);

#endif
