#include "formats/image.h"

#include <limits.h>
#include <math.h>
#include <stb_image.h>
#include <stdlib.h>

#include "formats/elements.h"

#define MAX_PIXELS (INT64_C(1) << 27)
#define MAX_SIDE (1 << 16)
#define ALPHA 3
#define JPEG_MAGIC "\xFF\xD8\xFF"

// Channels last, from 0 to 1.
typedef struct picture {
    float *pixels;
    int width, height, channels;
} picture;

// What the model's input asks for. A size that it leaves open is 0.
typedef struct layout {
    const char *axes; // such as "NCHW"
    int width, height, channels;
} layout;

bool image_recognise(const uint8_t *data, size_t size) {
    return bytes_start_with(data, size, "\x89PNG") || bytes_start_with(data, size, JPEG_MAGIC);
}

static bool is_channel_count(int64_t size) {
    return size == 1 || size == 3 || size == 4;
}

static const char *choose_axes(const ferrule_port *port) {
    if (port->rank < 0) return "NCHW";
    if (port->rank == 2) return "HW";
    if (port->rank != 3 && port->rank != 4) return NULL;
    bool batched = port->rank == 4;
    int64_t first = port->dims[batched], last = port->dims[port->rank - 1];
    if (is_channel_count(last) && !is_channel_count(first)) return batched ? "NHWC" : "HWC";
    if (first < 0 && !batched) return "NHW";
    if (first < 0 || is_channel_count(first)) return batched ? "NCHW" : "CHW";
    return last < 0 ? (batched ? "NHWC" : "HWC") : NULL;
}

static ferrule_status *choose_layout(const ferrule_port *port, layout *result) {
    const char *axes = port->dtype == FERRULE_STRING ? NULL : choose_axes(port);
    if (!axes) return bad_input("it is an image, but the input has no axes for 1, 3 or 4 channels, height and width");
    *result = (layout){axes, .channels = port->rank < 0 ? 3 : 1};
    for (int axis = 0; axis < port->rank; axis++) {
        int64_t size = port->dims[axis];
        if (size > MAX_SIDE || size == 0) return bad_input("it is an image, but the input's shape does not suit one");
        if (axes[axis] == 'C') result->channels = size < 0 ? 3 : (int)size;
        if (axes[axis] == 'H') result->height = size < 0 ? 0 : (int)size;
        if (axes[axis] == 'W') result->width = size < 0 ? 0 : (int)size;
    }
    return NULL;
}

static ferrule_status *check_size(double width, double height) {
    if (width >= 1 && height >= 1 && width <= MAX_SIDE && height <= MAX_SIDE && width * height <= MAX_PIXELS)
        return NULL;
    return error_of(FERRULE_LIMIT_EXCEEDED, "an image of %.0fx%.0f is past the limit of %d a side and %d megapixels",
                    width, height, MAX_SIDE, (int)(MAX_PIXELS >> 20));
}

static ferrule_status *allocate(picture *image) {
    image->pixels = calloc((size_t)image->width * (size_t)image->height * (size_t)image->channels, sizeof(float));
    return image->pixels ? NULL : out_of_memory();
}

static ferrule_status *undecodable(void) {
    const char *reason = stbi_failure_reason();
    return bad_input("the image is cut short, damaged or of a rare kind (%s)", reason ? reason : "unknown");
}

// stb_image before 2.28 writes past the end of a JPEG Huffman table that claims more than 256 codes.
static bool huffman_tables_fit(const uint8_t *data, size_t size) {
    enum { HUFFMAN_TABLES = 0xC4, FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9, CODE_LENGTHS = 16, MAX_CODES = 256 };
    for (size_t at = 0; at + 4 <= size && !(data[at] == 0xFF && data[at + 1] == END_OF_IMAGE);) {
        uint8_t marker = data[at] == 0xFF ? data[at + 1] : 0;
        bool has_length = marker && marker != 0xFF && (marker < FIRST_RESTART || marker > END_OF_IMAGE);
        size_t end = has_length ? at + 2 + ((size_t)data[at + 2] << 8 | data[at + 3]) : at + 1;
        for (size_t table = at + 4; marker == HUFFMAN_TABLES && table < end;) {
            size_t codes = 0;
            for (size_t i = 1; i <= CODE_LENGTHS && table + i < size; i++) codes += data[table + i];
            if (codes > MAX_CODES) return false;
            table += 1 + CODE_LENGTHS + codes;
        }
        at = end;
    }
    return true;
}

// Grey is ITU-R BT.601 luma. Alpha is dropped unless four channels are asked for.
static ferrule_status *decode(const uint8_t *data, size_t size, picture *image) {
    int stored_channels;
    if (size > INT_MAX) return error_of(FERRULE_LIMIT_EXCEEDED, "an image file is at most 2 GiB");
    if (bytes_start_with(data, size, JPEG_MAGIC) && !huffman_tables_fit(data, size))
        return bad_input("the image is damaged (in a Huffman table)");
    if (!stbi_info_from_memory(data, (int)size, &image->width, &image->height, &stored_channels)) return undecodable();
    TRY(check_size(image->width, image->height));
    uint16_t *rgba = stbi_load_16_from_memory(data, (int)size, &image->width, &image->height, &stored_channels, 4);
    if (!rgba) return undecodable();
    ferrule_status *status = allocate(image);
    float *next = image->pixels;
    for (size_t i = 0; !status && i < (size_t)image->width * (size_t)image->height; i++) {
        const uint16_t *pixel = rgba + 4 * i;
        if (image->channels == 1) *next++ = (float)((0.299 * pixel[0] + 0.587 * pixel[1] + 0.114 * pixel[2]) / 65535);
        for (int c = 0; image->channels > 1 && c < image->channels; c++) *next++ = (float)pixel[c] / 65535;
    }
    stbi_image_free(rgba);
    return status;
}

// Turns `from` rows of `length` numbers into `to` rows, with a triangle filter that widens when shrinking. This is the
// "bilinear" of Pillow and torchvision, which models are trained with.
static void resample_rows(const float *source, int from, float *target, int to, size_t length) {
    double scale = (double)from / to, radius = fmax(scale, 1);
    for (int row = 0; row < to; row++, target += length) {
        double centre = (row + 0.5) * scale - 0.5, total = 0;
        int first = (int)fmax(ceil(centre - radius), 0), last = (int)fmin(floor(centre + radius), from - 1);
        for (int near = first; near <= last; near++) total += radius - fabs(near - centre);
        for (int near = first; near <= last; near++) {
            float weight = (float)((radius - fabs(near - centre)) / total);
            for (size_t i = 0; i < length; i++) target[i] += weight * source[(size_t)near * length + i];
        }
    }
}

// Changes the width or the height, but not both.
static ferrule_status *resample(picture *image, int width, int height) {
    if (width == image->width && height == image->height) return NULL;
    picture result = {NULL, width, height, image->channels};
    TRY(allocate(&result));
    size_t channels = (size_t)image->channels, from = (size_t)image->width * channels, to = (size_t)width * channels;
    if (height != image->height) resample_rows(image->pixels, image->height, result.pixels, height, to);
    for (size_t y = 0; width != image->width && y < (size_t)height; y++)
        resample_rows(image->pixels + y * from, image->width, result.pixels + y * to, width, channels);
    free(image->pixels);
    *image = result;
    return NULL;
}

static ferrule_status *resize(picture *image, const layout *wanted, const image_recipe *recipe) {
    double width = image->width, height = image->height;
    if (recipe->shorter_side) {
        double shorter = fmin(width, height);
        width = floor(width * recipe->shorter_side / shorter);
        height = floor(height * recipe->shorter_side / shorter);
    } else if (recipe->width) {
        width = recipe->width;
        height = recipe->height;
    } else if (wanted->width || wanted->height) { // a side that is left open keeps the proportions
        width = wanted->width ? wanted->width : fmax(1, round(width * wanted->height / image->height));
        height = wanted->height ? wanted->height : fmax(1, round(height * wanted->width / image->width));
    }
    TRY(check_size(width, height));
    // Shrinking first keeps the picture in between no larger than the other two.
    if (height < image->height) TRY(resample(image, image->width, (int)height));
    TRY(resample(image, (int)width, image->height));
    return resample(image, image->width, (int)height);
}

static ferrule_status *create_tensor(const layout *shape, ferrule_value **tensor) {
    int64_t dims[4];
    size_t rank = 0;
    for (const char *axis = shape->axes; *axis; axis++)
        dims[rank++] = *axis == 'C' ? shape->channels : *axis == 'H' ? shape->height : *axis == 'W' ? shape->width : 1;
    return ferrule_tensor_create(FERRULE_FLOAT32, dims, rank, tensor);
}

static double for_channel(const double *values, int count, int channel, double otherwise) {
    return count ? values[count == 1 ? 0 : channel] : otherwise;
}

// Takes the middle of `image`.
static void fill_tensor(const picture *image, const layout *shape, const image_recipe *recipe, bool integers,
                        ferrule_value *tensor) {
    size_t channels = (size_t)shape->channels, width = (size_t)shape->width, height = (size_t)shape->height;
    size_t left = ((size_t)image->width - width) / 2, top = ((size_t)image->height - height) / 2;
    bool channels_last = shape->axes[ferrule_tensor_rank(tensor) - 1] == 'C';
    double white = recipe->white ? recipe->white : integers ? 255 : 1;
    for (size_t c = 0; c < channels; c++) {
        size_t source = recipe->bgr && channels > 1 && c != ALPHA ? 2 - c : c;
        double mean = for_channel(recipe->mean, recipe->mean_count, (int)c, 0);
        double std = for_channel(recipe->std, recipe->std_count, (int)c, 1);
        float *plane = (float *)ferrule_tensor_data(tensor) + (channels_last ? c : c * height * width);
        for (size_t y = 0; y < height; y++) {
            const float *row = image->pixels + ((top + y) * (size_t)image->width + left) * channels + source;
            for (size_t x = 0; x < width; x++) {
                double value = (row[x * channels] * white - mean) / std;
                plane[(y * width + x) * (channels_last ? channels : 1)] = (float)(integers ? round(value) : value);
            }
        }
    }
}

// Settles the sizes that the model leaves open.
static ferrule_status *fit_layout(const picture *image, layout *shape) {
    if (!shape->width) shape->width = image->width;
    if (!shape->height) shape->height = image->height;
    if (shape->width <= image->width && shape->height <= image->height) return NULL;
    return bad_input("--resize makes it %dx%d, which is smaller than the %dx%d that the model takes", image->width,
                     image->height, shape->width, shape->height);
}

ferrule_status *image_decode(const uint8_t *data, size_t size, const ferrule_port *port, const image_recipe *recipe,
                             ferrule_value **tensor) {
    layout shape = {0};
    TRY(choose_layout(port, &shape));
    if ((recipe->mean_count > 1 && recipe->mean_count != shape.channels) ||
        (recipe->std_count > 1 && recipe->std_count != shape.channels))
        return bad_input("--mean and --std take one number, or one for each channel, and the input has %d",
                         shape.channels);
    picture image = {.channels = shape.channels};
    ferrule_status *status = decode(data, size, &image);
    if (!status) status = resize(&image, &shape, recipe);
    if (!status) status = fit_layout(&image, &shape);
    if (!status) status = create_tensor(&shape, tensor);
    if (!status) fill_tensor(&image, &shape, recipe, dtype_is_integer(port->dtype), *tensor);
    free(image.pixels);
    return status;
}
