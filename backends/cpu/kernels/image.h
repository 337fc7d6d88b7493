// One channels-last image, as the convolution kernels see it.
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
