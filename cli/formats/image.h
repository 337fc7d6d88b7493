// PNG and JPEG images as inputs.
#ifndef FR_CLI_IMAGE_H
#define FR_CLI_IMAGE_H

#include "formats/picture.h"

#define IMAGE_MAX_CHANNELS 4

// Each element is (pixel - mean) / std, where pixels run from 0 to `white`.
typedef struct image_recipe {
    int width, height; // to resize to; 0 for the model's size, or else the image's own
    int shorter_side;  // or resize to this, keeping the proportions, and crop the middle to the model's size
    double white;      // 0 for the default: 1, or for an input of integers the file's own 255 or 65535 if that fits
    double mean[IMAGE_MAX_CHANNELS], std[IMAGE_MAX_CHANNELS];
    int mean_count, std_count; // none, one for all channels, or one for each
    bool bgr;
    background behind;
} image_recipe;

typedef struct image_findings {
    picture_findings file;
    double white; // the value that white pixels were given
} image_findings;

// Gives float32 in the layout that `port` declares; whole numbers if the port holds integers.
ferrule_status *image_decode(const uint8_t *data, size_t size, const ferrule_port *port, const image_recipe *recipe,
                             ferrule_value **tensor, image_findings *findings);

#endif
