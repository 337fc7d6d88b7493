#include <png.h>
#include <string.h>

#include "formats/decoder.h"

typedef struct png_reader {
    span unread;
    ferrule_status *error;
} png_reader;

static void on_error(png_struct *png, const char *message) {
    png_reader *reader = png_get_error_ptr(png);
    reader->error = undecodable(message);
    png_longjmp(png, 1);
}

static void ignore_warning(png_struct *png, const char *message) {
    (void)png, (void)message;
}

static void read_bytes(png_struct *png, png_byte *to, size_t size) {
    png_reader *reader = png_get_io_ptr(png);
    if (size > reader->unread.size) png_error(png, "the file ends early");
    memcpy(to, reader->unread.data, size);
    reader->unread = (span){reader->unread.data + size, reader->unread.size - size};
}

static ferrule_status *read_image(png_struct *png, png_info *info, png_reader *reader, stored_image *image) {
    if (setjmp(png_jmpbuf(png))) return reader->error;
    png_set_read_fn(png, reader, read_bytes);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); // ours are lower, and have a clearer message
    // Text and colour profiles are skipped without being inflated. EXIF is kept as it is.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_ALWAYS, (const png_byte *)"eXIf", 1);
    png_read_info(png, info);
    FR_TRY(stored_image_allocate(image, png_get_image_width(png, info), png_get_image_height(png, info)));
    image->sixteen_bits = png_get_bit_depth(png, info) == 16;

    png_set_expand_16(png); // which also looks colours up in the palette, and turns tRNS into alpha
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, UINT16_MAX, PNG_FILLER_AFTER);
    png_set_swap(png); // PNG is big-endian
    for (int passes = png_set_interlace_handling(png); passes > 0; passes--) {
        for (size_t y = 0; y < (size_t)image->height; y++)
            png_read_row(png, (png_byte *)(image->pixels + 4 * y * (size_t)image->width), NULL);
    }
    png_read_end(png, info); // EXIF may follow the pixels
    png_unknown_chunk *exif;
    if (!png_get_unknown_chunks(png, info, &exif) || !exif->size) return NULL;
    return stored_image_keep_exif(image, (span){exif->data, exif->size});
}

ferrule_status *decode_png(span file, stored_image *image) {
    png_reader reader = {file};
    png_struct *png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &reader, on_error, ignore_warning);
    png_info *info = png_create_info_struct(png);
    ferrule_status *status = info ? read_image(png, info, &reader, image) : out_of_memory();
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
