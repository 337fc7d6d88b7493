#include "formats/picture.h"

#include <libexif/exif-data.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/decoder.h"

#define MAX_PIXELS (INT64_C(1) << 27)
#define FULL 65535
// A drawing that differs from its background by less than this share of the range is as good as blank.
#define LEAST_CONTRAST 0.125
#define JPEG_MAGIC "\xFF\xD8\xFF"

bool picture_recognise(const uint8_t *data, size_t size) {
    return bytes_start_with(data, size, "\x89PNG") || bytes_start_with(data, size, JPEG_MAGIC);
}

ferrule_status *picture_check_size(double width, double height) {
    if (width >= 1 && height >= 1 && width <= PICTURE_MAX_SIDE && height <= PICTURE_MAX_SIDE &&
        width * height <= MAX_PIXELS)
        return NULL;
    return fr_error(FERRULE_LIMIT_EXCEEDED, "an image of %.0fx%.0f is past the limit of %d a side and %d megapixels",
                    width, height, PICTURE_MAX_SIDE, (int)(MAX_PIXELS >> 20));
}

ferrule_status *picture_allocate(picture *image) {
    image->pixels = calloc((size_t)image->width * (size_t)image->height * (size_t)image->channels, sizeof(float));
    return image->pixels ? NULL : out_of_memory();
}

ferrule_status *stored_image_allocate(stored_image *image, uint32_t width, uint32_t height) {
    FR_TRY(picture_check_size(width, height));
    image->width = (int)width;
    image->height = (int)height;
    image->pixels = calloc((size_t)width * height, 4 * sizeof *image->pixels);
    return image->pixels ? NULL : out_of_memory();
}

// ---- EXIF ----

bool has_exif_header(span block) {
    return block.size >= sizeof EXIF_HEADER && !memcmp(block.data, EXIF_HEADER, sizeof EXIF_HEADER);
}

ferrule_status *stored_image_keep_exif(stored_image *image, span block) {
    size_t added = has_exif_header(block) ? 0 : sizeof EXIF_HEADER; // libexif needs the header, which PNG leaves out
    image->exif = (bytes){malloc(added + block.size), added + block.size};
    if (!image->exif.data) return out_of_memory();
    memcpy(image->exif.data, EXIF_HEADER, added);
    memcpy(image->exif.data + added, block.data, block.size);
    return NULL;
}

// Reads EXIF's orientation, from 1 to 8. As in a viewer, a tag that is missing or damaged means 1, which is upright.
static ferrule_status *read_orientation(bytes exif, int *orientation) {
    *orientation = 1;
    if (!exif.data) return NULL;
    ExifData *tags = exif_data_new_from_data(exif.data, (unsigned)exif.size);
    if (!tags) return out_of_memory();
    const ExifEntry *tag = exif_content_get_entry(tags->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    ExifByteOrder order = exif_data_get_byte_order(tags);
    ExifLong value = 0;
    if (tag && tag->format == EXIF_FORMAT_SHORT && tag->size >= 2) value = exif_get_short(tag->data, order);
    if (tag && tag->format == EXIF_FORMAT_LONG && tag->size >= 4) value = exif_get_long(tag->data, order);
    if (value >= 1 && value <= 8) *orientation = (int)value;
    exif_data_unref(tags);
    return NULL;
}

// ---- Pixels ----

// Scans the pixels to choose white or black as the background, unless the user chose one, and to find what is lost by
// keeping only this many channels.
static void scan_pixels(const stored_image *stored, int channels, background *behind, picture_findings *findings) {
    bool shows_through = false, coloured = false;
    double on_white = 0, on_black = 0; // the greatest contrast of any pixel with each background
    for (size_t i = 0; i < (size_t)stored->width * (size_t)stored->height; i++) {
        const uint16_t *pixel = stored->pixels + 4 * i;
        shows_through |= pixel[PICTURE_ALPHA] != FULL;
        if (!pixel[PICTURE_ALPHA]) continue;
        for (int c = 0; c < PICTURE_ALPHA && on_white < LEAST_CONTRAST; c++) {
            double opacity = (double)pixel[PICTURE_ALPHA] / FULL, value = (double)pixel[c] / FULL;
            on_white = fmax(on_white, opacity * (1 - value));
            on_black = fmax(on_black, opacity * value);
        }
        coloured |= pixel[0] != pixel[1] || pixel[1] != pixel[2];
    }
    findings->colour_dropped = coloured && channels == 1;
    if (!shows_through || channels > PICTURE_ALPHA) behind->kind = BACKGROUND_NONE;
    if (behind->kind != BACKGROUND_CONTRASTING) return;
    bool is_pale = on_white < LEAST_CONTRAST && on_black >= on_white;
    *behind = (background){BACKGROUND_COLOUR, {!is_pale, !is_pale, !is_pale}};
    findings->laid_on = is_pale ? "black" : "white";
}

static void convert_pixel(const uint16_t *pixel, const background *behind, int channels, float *result) {
    double values[4], opacity = (double)pixel[PICTURE_ALPHA] / FULL;
    for (int c = 0; c < 4; c++) values[c] = (double)pixel[c] / FULL;
    for (int c = 0; behind->kind == BACKGROUND_COLOUR && c < 3; c++)
        values[c] = opacity * values[c] + (1 - opacity) * behind->colour[c];
    if (channels == 1) values[0] = 0.299 * values[0] + 0.587 * values[1] + 0.114 * values[2];
    for (int c = 0; c < channels; c++) result[c] = (float)values[c];
}

static ferrule_status *turn_upright(const stored_image *stored, int orientation, const background *behind,
                                    picture *image) {
    // Whether the stored rows are read from the right, and from the bottom.
    static const bool from_right[9] = {[2] = true, [3] = true, [7] = true, [8] = true};
    static const bool from_bottom[9] = {[3] = true, [4] = true, [6] = true, [7] = true};
    bool transposed = orientation > 4;
    image->width = transposed ? stored->height : stored->width;
    image->height = transposed ? stored->width : stored->height;
    FR_TRY(picture_allocate(image));
    float *next = image->pixels;
    for (int y = 0; y < image->height; y++) {
        for (int x = 0; x < image->width; x++, next += image->channels) {
            int column = transposed ? y : x, row = transposed ? x : y;
            if (from_right[orientation]) column = stored->width - 1 - column;
            if (from_bottom[orientation]) row = stored->height - 1 - row;
            convert_pixel(stored->pixels + 4 * ((size_t)row * (size_t)stored->width + (size_t)column), behind,
                          image->channels, next);
        }
    }
    return NULL;
}

ferrule_status *picture_decode(const uint8_t *data, size_t size, const background *behind, picture *image,
                               picture_findings *findings) {
    stored_image stored = {0};
    span file = {data, size};
    ferrule_status *status =
        bytes_start_with(data, size, JPEG_MAGIC) ? decode_jpeg(file, &stored) : decode_png(file, &stored);
    int orientation = 1;
    if (!status) status = read_orientation(stored.exif, &orientation);
    *findings = (picture_findings){.sixteen_bits = stored.sixteen_bits};
    background chosen = *behind;
    if (!status) scan_pixels(&stored, image->channels, &chosen, findings);
    if (!status) status = turn_upright(&stored, orientation, &chosen, image);
    free(stored.pixels);
    free(stored.exif.data);
    return status;
}
