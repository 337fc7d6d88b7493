#include <setjmp.h>

#include "formats/decoder.h"

// jpeglib.h needs stdio.h before it, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#define EXIF_MARKER (JPEG_APP0 + 1)

typedef struct jpeg_reader {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf failure;
    char message[JMSG_LENGTH_MAX];
} jpeg_reader;

static void on_error(j_common_ptr jpeg) {
    jpeg_reader *reader = (jpeg_reader *)jpeg;
    jpeg->err->format_message(jpeg, reader->message);
    longjmp(reader->failure, 1);
}

// When data is missing or corrupt, libjpeg only warns and makes pixels up, so its warnings are errors here. The
// exceptions are quirks of some cameras and editors that lose no pixels.
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                    code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless) on_error(jpeg);
}

// Adobe stores CMYK inverted, so that 255 is no ink. Red is then C times K, and likewise green and blue.
static void widen_row(const JSAMPLE *row, bool cmyk, size_t width, uint16_t *pixel) {
    for (; width--; row += cmyk ? 4 : 3, pixel += 4) {
        int brightness = cmyk ? row[3] : UINT8_MAX;
        for (int c = 0; c < 3; c++) pixel[c] = (row[c] * brightness + UINT8_MAX / 2) / UINT8_MAX * 0x101;
        pixel[PICTURE_ALPHA] = UINT16_MAX;
    }
}

static ferrule_status *read_image(jpeg_reader *reader, span file, stored_image *image) {
    if (setjmp(reader->failure)) return undecodable(reader->message);
    j_decompress_ptr jpeg = &reader->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file.data, file.size);
    jpeg_save_markers(jpeg, EXIF_MARKER, UINT16_MAX);
    jpeg_read_header(jpeg, TRUE);
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker && !image->exif.data; marker = marker->next) {
        span block = {marker->data, marker->data_length};
        if (has_exif_header(block)) FR_TRY(stored_image_keep_exif(image, block));
    }
    bool cmyk = jpeg->num_components == 4;
    if (cmyk && !jpeg->saw_Adobe_marker)
        return bad_input("the image has four channels, and does not say what they mean; save it as RGB");
    FR_TRY(stored_image_allocate(image, jpeg->image_width, jpeg->image_height));

    jpeg->out_color_space = cmyk ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    size_t width = jpeg->output_width;
    JSAMPARRAY row = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * width, 1);
    for (size_t y = 0; y < jpeg->output_height; y++) {
        jpeg_read_scanlines(jpeg, row, 1);
        widen_row(*row, cmyk, width, image->pixels + 4 * y * width);
    }
    return NULL;
}

ferrule_status *decode_jpeg(span file, stored_image *image) {
    jpeg_reader reader = {0};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    ferrule_status *status = read_image(&reader, file, image);
    jpeg_destroy_decompress(&reader.jpeg);
    return status;
}
