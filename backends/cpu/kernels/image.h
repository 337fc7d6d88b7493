// One channels-last (NHWC) image, as the convolution kernels see it. Channels are not blocked: a kernel takes a pixel's
// channels a vector at a time, and masks or overlaps the last vector.
//
//   pixel (0, 0)                   pixel (0, 1)                   . . .   pixel (1, 0)
//   [ c0 c1 c2 ... channels ] gap  [ c0 c1 c2 ... channels ] gap
//   <------- pixel_stride ------->
//
// There is a gap when the image is some of the channels of a Concat's result.
#ifndef CPU_KERNELS_IMAGE_H
#define CPU_KERNELS_IMAGE_H

#include <stdint.h>

// Channel c of pixel (y, x) is data[(y * width + x) * pixel_stride + c].
typedef struct cpu_image {
    float *data;
    int64_t height, width, channels, pixel_stride;
} cpu_image;

static inline float *cpu_pixel(const cpu_image *image, int64_t y, int64_t x) {
    return image->data + (y * image->width + x) * image->pixel_stride;
}

// The image that is number `index` in a batch that starts with `first`.
static inline cpu_image cpu_image_at(cpu_image first, int64_t index) {
    first.data += index * first.height * first.width * first.pixel_stride;
    return first;
}

#endif
