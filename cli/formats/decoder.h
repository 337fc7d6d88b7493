// The PNG and JPEG decoders, which give a file's pixels as it stores them.
#ifndef FR_CLI_DECODER_H
#define FR_CLI_DECODER_H

#include "formats/picture.h"

// It starts zeroed. The caller frees `pixels` and `exif.data`, whether or not the decoder succeeds.
typedef struct stored_image {
    uint16_t *pixels; // RGBA from 0 to 65535, not premultiplied
    int width, height;
    bool sixteen_bits; // in the file
    bytes exif;        // starts with EXIF_HEADER; empty if the file has none
} stored_image;

#define EXIF_HEADER "Exif\0"

ferrule_status *decode_png(span file, stored_image *image);
ferrule_status *decode_jpeg(span file, stored_image *image);

// ---- For the decoders ----

// Refuses a size that is past the limits, and otherwise allocates the pixels.
ferrule_status *stored_image_allocate(stored_image *image, uint32_t width, uint32_t height);
bool has_exif_header(span block);
// Keeps a copy of the block, which may lack its header.
ferrule_status *stored_image_keep_exif(stored_image *image, span block);
#define undecodable(reason) bad_input("the image is cut short, damaged or of a rare kind (%s)", reason)

#endif
