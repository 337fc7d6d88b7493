#include "formats/image.h"

#include <math.h>
#include <stdlib.h>

#include "formats/elements.h"

// What the model's input asks for. A size that it leaves open is 0.
typedef struct layout {
    const char *axes; // such as "NCHW"
    int width, height, channels;
} layout;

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
        if (size > PICTURE_MAX_SIDE || size == 0)
            return bad_input("it is an image, but the input's shape does not suit one");
        if (axes[axis] == 'C') result->channels = size < 0 ? 3 : (int)size;
        if (axes[axis] == 'H') result->height = size < 0 ? 0 : (int)size;
        if (axes[axis] == 'W') result->width = size < 0 ? 0 : (int)size;
    }
    return NULL;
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
    FR_TRY(picture_allocate(&result));
    size_t channels = (size_t)image->channels, from = (size_t)image->width * channels, to = (size_t)width * channels;
    if (height != image->height) resample_rows(image->pixels, image->height, result.pixels, height, to);
    for (size_t y = 0; width != image->width && y < (size_t)height; y++)
        resample_rows(image->pixels + y * from, image->width, result.pixels + y * to, width, channels);
    free(image->pixels);
    *image = result;
    return NULL;
}

// Colours are resampled premultiplied, so that those of transparent pixels do not bleed into their neighbours.
static void weigh_by_alpha(picture *image, bool undo) {
    size_t count = image->channels > PICTURE_ALPHA ? (size_t)image->width * (size_t)image->height : 0;
    for (float *pixel = image->pixels; count--; pixel += image->channels) {
        float alpha = pixel[PICTURE_ALPHA];
        for (int c = 0; c < PICTURE_ALPHA; c++)
            pixel[c] = undo && alpha > 0 ? fminf(pixel[c] / alpha, 1) : pixel[c] * alpha;
    }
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
    FR_TRY(picture_check_size(width, height));
    if (width == image->width && height == image->height) return NULL;
    weigh_by_alpha(image, false);
    // Shrinking before enlarging keeps the intermediate picture no larger than the source or the result.
    if (height < image->height) FR_TRY(resample(image, image->width, (int)height));
    FR_TRY(resample(image, (int)width, image->height));
    FR_TRY(resample(image, image->width, (int)height));
    weigh_by_alpha(image, true);
    return NULL;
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

static double choose_white(const image_recipe *recipe, ferrule_dtype dtype, bool sixteen_bits) {
    if (recipe->white) return recipe->white;
    if (!dtype_is_integer(dtype)) return 1;
    return sixteen_bits && ferrule_dtype_size(dtype) > 1 ? UINT16_MAX : UINT8_MAX;
}

// Crops the centre of `image` to the tensor's size, and writes it there, normalised and in the tensor's layout.
static void fill_tensor(const picture *image, const layout *shape, const image_recipe *recipe, double white,
                        bool integers, ferrule_value *tensor) {
    size_t channels = (size_t)shape->channels, width = (size_t)shape->width, height = (size_t)shape->height;
    size_t left = ((size_t)image->width - width) / 2, top = ((size_t)image->height - height) / 2;
    bool channels_last = shape->axes[ferrule_tensor_rank(tensor) - 1] == 'C';
    for (size_t c = 0; c < channels; c++) {
        size_t source = recipe->bgr && channels > 1 && c != PICTURE_ALPHA ? 2 - c : c;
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

// Sets the sizes that the model leaves open to the image's, and checks that the image is large enough to crop.
static ferrule_status *fit_layout(const picture *image, layout *shape) {
    if (!shape->width) shape->width = image->width;
    if (!shape->height) shape->height = image->height;
    if (shape->width <= image->width && shape->height <= image->height) return NULL;
    return bad_input("--resize makes it %dx%d, which is smaller than the %dx%d that the model takes", image->width,
                     image->height, shape->width, shape->height);
}

ferrule_status *image_decode(const uint8_t *data, size_t size, const ferrule_port *port, const image_recipe *recipe,
                             ferrule_value **tensor, image_findings *findings) {
    layout shape = {0};
    FR_TRY(choose_layout(port, &shape));
    if ((recipe->mean_count > 1 && recipe->mean_count != shape.channels) ||
        (recipe->std_count > 1 && recipe->std_count != shape.channels))
        return bad_input("--mean and --std take one number, or one for each channel, and the input has %d",
                         shape.channels);
    picture image = {.channels = shape.channels};
    ferrule_status *status = picture_decode(data, size, &recipe->behind, &image, &findings->file);
    if (!status) status = resize(&image, &shape, recipe);
    if (!status) status = fit_layout(&image, &shape);
    if (!status) status = create_tensor(&shape, tensor);
    if (!status) findings->white = choose_white(recipe, port->dtype, findings->file.sixteen_bits);
    if (!status) fill_tensor(&image, &shape, recipe, findings->white, dtype_is_integer(port->dtype), *tensor);
    free(image.pixels);
    return status;
}
