// The transforms of Winograd's F(2x2, 3x3), F(4x4, 3x3), F(4, 3) and F(2, 3), on channels-last images.
//
// A tile of `size` by `size` outputs takes (size + 2)^2 multiplications for each pair of channels, one at each position
// of the transformed tile. Over a block of tiles, each position is one GEMM:
//
//   input patch         transformed inputs         products                    output tile
//   (size + 2)^2   ->   [tile][position][C_in]  -> [tile][position][C_out]  -> size^2 pixels
//   pixels      transform                     GEMM                      transform, bias, epilogue
//                                       by [position][C_in][C_out]
//
// The interpolation points are 0, +-1 and infinity for size 2. For size 4 they are 0, +-5/8, +-3/2 and infinity, which
// give less than half the rounding error of the usual 0, +-1, +-2.
//
// Both transforms also detect the tiles on which the method is inaccurate; see converters/winograd_repair.h.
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

// The pixels of a 1-D tile, `step` floats apart. Only those from `begin` to `end - 1` are inside the image, and `data`
// points to pixel `begin`.
typedef struct cpu_pixel_run {
    float *data;
    int64_t step, channels;
    int begin, end;
} cpu_pixel_run;

// Whether an output transform can apply this epilogue itself.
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
    // (y, x) is the corner of the input patch, which is taken as zero outside the image. Returns whether the patch has
    // outliers, in which case the whole tile must be computed directly.
    bool (*transform_input)(int size, const cpu_image *image, int64_t y, int64_t x, float *tile,
                            int64_t position_stride);
    // Stores the part of the tile at (y, x) that is inside the image. `epilogue` is for the image's first pixel.
    // Returns a mask with bit `row * size + column` set for each pixel that may be inaccurate, and must be computed
    // directly.
    unsigned (*transform_output)(int size, const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                 const cpu_epilogue *epilogue, const cpu_image *image, int64_t y, int64_t x);
    // The same for 1-D tiles. An output tile's `begin` is 0, and row i of the epilogue's residual belongs to its pixel
    // i.
    bool (*transform_input_1d)(const cpu_pixel_run *line, float *tile, int64_t position_stride);
    unsigned (*transform_output_1d)(const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                    const cpu_epilogue *epilogue, const cpu_pixel_run *line);
    // For F(2, 3), in which an output sums only its own inputs. The input tile's positions have no gaps or padding. The
    // output transform adds `bias` unless that is NULL, and returns whether the sums are all finite.
    void (*transform_input_pair)(const cpu_pixel_run *line, float *tile);
    bool (*transform_output_pair)(const float *tile, int64_t position_stride, const float *bias,
                                  const cpu_pixel_run *line);
} cpu_winograd_kernels;

#endif
