// PNG and JPEG images as inputs.
#ifndef FR_CLI_IMAGE_H
#define FR_CLI_IMAGE_H

#include "formats/file.h"

#define IMAGE_MAX_CHANNELS 4

// Each element is (pixel - mean) / std, where pixels run from 0 to `white`.
typedef struct image_recipe {
    int width, height; // to resize to; 0 for the model's size, or else the image's own
    int shorter_side;  // or resize to this, keeping the proportions, and crop the middle to the model's size
    double white;      // 0 for the default: 255 for an input of integers, and 1 otherwise
    double mean[IMAGE_MAX_CHANNELS], std[IMAGE_MAX_CHANNELS];
    int mean_count, std_count; // none, one for all channels, or one for each
    bool bgr;
} image_recipe;

bool image_recognise(const uint8_t *data, size_t size);
// Gives float32 in the layout that `port` declares; whole numbers if the port holds integers.
ferrule_status *image_decode(const uint8_t *data, size_t size, const ferrule_port *port, const image_recipe *recipe,
                             ferrule_value **tensor);

#endif
