#include "formats/picture.h"

#include <libexif/exif-data.h>
#include <limits.h>
#include <math.h>
#include <stb_image.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PIXELS (INT64_C(1) << 27)
#define FULL 65535
// A drawing that differs from its backdrop by less than this share of the range is as good as blank.
#define LEAST_CONTRAST 0.125
#define JPEG_MAGIC "\xFF\xD8\xFF"
#define EXIF_HEADER "Exif\0"

bool picture_recognise(const uint8_t *data, size_t size) {
    return bytes_start_with(data, size, "\x89PNG") || bytes_start_with(data, size, JPEG_MAGIC);
}

ferrule_status *picture_check_size(double width, double height) {
    if (width >= 1 && height >= 1 && width <= PICTURE_MAX_SIDE && height <= PICTURE_MAX_SIDE &&
        width * height <= MAX_PIXELS)
        return NULL;
    return error_of(FERRULE_LIMIT_EXCEEDED, "an image of %.0fx%.0f is past the limit of %d a side and %d megapixels",
                    width, height, PICTURE_MAX_SIDE, (int)(MAX_PIXELS >> 20));
}

ferrule_status *picture_allocate(picture *image) {
    image->pixels = calloc((size_t)image->width * (size_t)image->height * (size_t)image->channels, sizeof(float));
    return image->pixels ? NULL : out_of_memory();
}

// ---- What stb_image passes over ----

// stb_image before 2.28 writes past the end of a Huffman table that claims more than 256 codes. It reads a table to its
// end even if the segment is over.
static bool huffman_tables_fit(span file, size_t start, size_t end) {
    enum { CODE_LENGTHS = 16, MAX_CODES = 256 };
    for (size_t table = start; table < end;) {
        size_t codes = 0;
        for (size_t i = 1; i <= CODE_LENGTHS && table + i < file.size; i++) codes += file.data[table + i];
        if (codes > MAX_CODES) return false;
        table += 1 + CODE_LENGTHS + codes;
    }
    return true;
}

static bool has_exif_header(span block) {
    return block.size >= sizeof EXIF_HEADER && !memcmp(block.data, EXIF_HEADER, sizeof EXIF_HEADER);
}

// Refuses what stb_image would get wrong, and finds the EXIF block if there is one.
static ferrule_status *scan_jpeg(span file, span *exif) {
    enum { BASELINE = 0xC0, PROGRESSIVE = 0xC2, HUFFMAN_TABLES = 0xC4, FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9 };
    enum { EXIF = 0xE1, ADOBE = 0xEE, COMPONENTS_AT = 5 };
    const uint8_t *data = file.data;
    bool is_cmyk = false, is_adobe = false;
    for (size_t at = 0, end; at + 4 <= file.size && !(data[at] == 0xFF && data[at + 1] == END_OF_IMAGE); at = end) {
        uint8_t marker = data[at] == 0xFF ? data[at + 1] : 0;
        bool has_length = marker && marker != 0xFF && (marker < FIRST_RESTART || marker > END_OF_IMAGE);
        end = has_length ? at + 2 + ((size_t)data[at + 2] << 8 | data[at + 3]) : at + 1;
        if (marker == HUFFMAN_TABLES && !huffman_tables_fit(file, at + 4, end))
            return bad_input("the image is damaged (in a Huffman table)");
        if (end < at + 4 || end > file.size) continue;
        span body = {data + at + 4, end - at - 4};
        if (marker == EXIF && !exif->size && has_exif_header(body)) *exif = body;
        is_adobe |= marker == ADOBE && bytes_start_with(body.data, body.size, "Adobe");
        is_cmyk |=
            marker >= BASELINE && marker <= PROGRESSIVE && body.size > COMPONENTS_AT && body.data[COMPONENTS_AT] == 4;
    }
    if (is_cmyk && !is_adobe)
        return bad_input("the image has four channels, and does not say what they mean; save it as RGB");
    return NULL;
}

static span find_png_exif(span file) {
    enum { SIGNATURE_BYTES = 8, FRAME_BYTES = 12 }; // a chunk is its length, its type, its body and a checksum
    for (size_t at = SIGNATURE_BYTES; at + FRAME_BYTES <= file.size;) {
        size_t length = __builtin_bswap32((uint32_t)load_little_endian(file.data + at, 4));
        if (length > file.size - at - FRAME_BYTES) break;
        if (!memcmp(file.data + at + 4, "eXIf", 4)) return (span){file.data + at + 8, length};
        at += FRAME_BYTES + length;
    }
    return (span){0};
}

// EXIF's number, from 1 to 8. As in a viewer, a tag that is missing or damaged means 1: upright.
static ferrule_status *read_orientation(span exif, int *orientation) {
    *orientation = 1;
    if (!exif.size) return NULL;
    size_t added = has_exif_header(exif) ? 0 : sizeof EXIF_HEADER; // libexif needs the header, which PNG leaves out
    uint8_t *block = malloc(added + exif.size);
    if (!block) return out_of_memory();
    memcpy(block, EXIF_HEADER, added);
    memcpy(block + added, exif.data, exif.size);
    ExifData *tags = exif_data_new_from_data(block, (unsigned)(added + exif.size));
    free(block);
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

// RGBA of 16 bits, as the file stores it.
typedef struct stored_image {
    uint16_t *pixels;
    int width, height;
} stored_image;

static ferrule_status *undecodable(void) {
    const char *reason = stbi_failure_reason();
    return bad_input("the image is cut short, damaged or of a rare kind (%s)", reason ? reason : "unknown");
}

static ferrule_status *load(span file, stored_image *stored) {
    int size = (int)file.size, channels;
    if (!stbi_info_from_memory(file.data, size, &stored->width, &stored->height, &channels)) return undecodable();
    TRY(picture_check_size(stored->width, stored->height));
    stbi_convert_iphone_png_to_rgb(true); // Apple's variant of PNG is premultiplied BGRA
    stbi_set_unpremultiply_on_load(true);
    stored->pixels = stbi_load_16_from_memory(file.data, size, &stored->width, &stored->height, &channels, 4);
    return stored->pixels ? NULL : undecodable();
}

// Gives the backdrop a colour if it has none, and notes what a picture of this many channels loses.
static void survey(const stored_image *stored, int channels, backdrop *behind, picture_findings *findings) {
    bool shows_through = false, coloured = false;
    double on_white = 0, on_black = 0; // the greatest contrast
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
    if (!shows_through || channels > PICTURE_ALPHA) behind->kind = BACKDROP_NONE;
    if (behind->kind != BACKDROP_CONTRASTING) return;
    bool is_pale = on_white < LEAST_CONTRAST && on_black >= on_white;
    *behind = (backdrop){BACKDROP_COLOUR, {!is_pale, !is_pale, !is_pale}};
    findings->laid_on = is_pale ? "black" : "white";
}

static void convert_pixel(const uint16_t *pixel, const backdrop *behind, int channels, float *result) {
    double values[4], opacity = (double)pixel[PICTURE_ALPHA] / FULL;
    for (int c = 0; c < 4; c++) values[c] = (double)pixel[c] / FULL;
    for (int c = 0; behind->kind == BACKDROP_COLOUR && c < 3; c++)
        values[c] = opacity * values[c] + (1 - opacity) * behind->colour[c];
    if (channels == 1) values[0] = 0.299 * values[0] + 0.587 * values[1] + 0.114 * values[2];
    for (int c = 0; c < channels; c++) result[c] = (float)values[c];
}

static ferrule_status *turn_upright(const stored_image *stored, int orientation, const backdrop *behind,
                                    picture *image) {
    // Whether the stored rows are read from the right, and from the bottom.
    static const bool from_right[9] = {[2] = true, [3] = true, [7] = true, [8] = true};
    static const bool from_bottom[9] = {[3] = true, [4] = true, [6] = true, [7] = true};
    bool transposed = orientation > 4;
    image->width = transposed ? stored->height : stored->width;
    image->height = transposed ? stored->width : stored->height;
    TRY(picture_allocate(image));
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

ferrule_status *picture_decode(const uint8_t *data, size_t size, const backdrop *behind, picture *image,
                               picture_findings *findings) {
    if (size > INT_MAX) return error_of(FERRULE_LIMIT_EXCEEDED, "an image file is at most 2 GiB");
    span file = {data, size}, exif = {0};
    if (bytes_start_with(data, size, JPEG_MAGIC))
        TRY(scan_jpeg(file, &exif));
    else
        exif = find_png_exif(file);
    int orientation;
    TRY(read_orientation(exif, &orientation));
    stored_image stored = {0};
    TRY(load(file, &stored));
    *findings = (picture_findings){.sixteen_bits = stbi_is_16_bit_from_memory(data, (int)size)};
    backdrop settled = *behind;
    survey(&stored, image->channels, &settled, findings);
    ferrule_status *status = turn_upright(&stored, orientation, &settled, image);
    stbi_image_free(stored.pixels);
    return status;
}
