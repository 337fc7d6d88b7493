// Decoding a PNG or JPEG file into the picture that a viewer shows.
#ifndef FR_CLI_PICTURE_H
#define FR_CLI_PICTURE_H

#include "formats/file.h"

#define PICTURE_MAX_SIDE (1 << 16)
#define PICTURE_ALPHA 3

// Channels last, from 0 to 1: grey, RGB, or RGBA that is not premultiplied.
typedef struct picture {
    float *pixels; // from malloc
    int width, height, channels;
} picture;

// What lies behind the transparent parts of a picture that has no alpha channel.
typedef struct background {
    enum {
        BACKGROUND_CONTRASTING, // white, or black if all that is drawn is nearly white
        BACKGROUND_COLOUR,
        BACKGROUND_NONE, // alpha is ignored
    } kind;
    double colour[3]; // from 0 to 1
} background;

// What the file held that the picture does not show.
typedef struct picture_findings {
    bool sixteen_bits;
    bool colour_dropped;
    const char *laid_on; // "white" or "black" if a background was chosen and shows through; else NULL
} picture_findings;

bool picture_recognise(const uint8_t *data, size_t size);
ferrule_status *picture_check_size(double width, double height);
// Allocates zeroed pixels for a picture whose width, height and channels are set.
ferrule_status *picture_allocate(picture *image);
// Set `image->channels` first. The picture is turned upright by its EXIF orientation. Grey is ITU-R BT.601 luma.
ferrule_status *picture_decode(const uint8_t *data, size_t size, const background *behind, picture *image,
                               picture_findings *findings);

#endif
