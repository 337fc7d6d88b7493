#include "cpu/kernels/winograd.h"

#include <math.h>

#include "cpu/vector/functions.h"

#define MAX_SIDE CPU_WINOGRAD_MAX_SIDE
#define MAX_OUTPUTS 16 // in a tile
#define A CPU_WINOGRAD_NEAR
#define B CPU_WINOGRAD_FAR
// A pixel counts as accurate while no channel's products are more than this many times the mean magnitude of the
// pixel's own sums.
#define TRUSTED_RATIO 128.0f
// With fewer channels than this, all of a pixel's sums are often small by chance.
#define FEW_CHANNELS 8
// Smaller inputs leave errors below 1e-3 beside values near 1, and so are not taken for outliers.
#define MIN_OUTLIER 512.0f
// A tile is searched for outliers only if a transformed input reaches this magnitude.
#define SUSPECT_SIZE 256.0f
// Inputs within PEER_RATIO of a tile's largest count as large, and those more than LESSER_RATIO below it as small.
#define PEER_RATIO 16.0f
#define LESSER_RATIO 512.0f

VEC_INLINE vec add_times(vec x, float factor, vec y) {
    return vec_fma(vec_splat(factor), y, x);
}

// Computes B^T * d. The row for point p holds the coefficients of the product of (x - q) over the other finite points
// q.
VEC_INLINE void input_transform(int size, const vec d[MAX_SIDE], vec t[MAX_SIDE]) {
    if (size == 2) {
        t[0] = d[2] - d[0];
        t[1] = d[2] + d[1];
        t[2] = d[2] - d[1];
        t[3] = d[3] - d[1];
        return;
    }
    vec near_even = add_times(d[4], -B * B, d[2]), near_odd = add_times(d[3], -B * B, d[1]);
    vec far_even = add_times(d[4], -A * A, d[2]), far_odd = add_times(d[3], -A * A, d[1]);
    t[0] = add_times(near_even, -A * A, add_times(d[2], -B * B, d[0]));
    t[1] = add_times(near_even, A, near_odd);
    t[2] = add_times(near_even, -A, near_odd);
    t[3] = add_times(far_even, B, far_odd);
    t[4] = add_times(far_even, -B, far_odd);
    t[5] = add_times(add_times(d[5], -B * B, d[3]), -A * A, near_odd);
}

// Computes A^T * m: output j is the sum of the products, each times its interpolation point to the power j.
VEC_INLINE void output_transform(int size, const vec m[MAX_SIDE], vec y[MAX_SIDE]) {
    vec near_sum = m[1] + m[2], near_difference = m[1] - m[2];
    if (size == 2) {
        y[0] = m[0] + near_sum;
        y[1] = near_difference + m[3];
        return;
    }
    vec far_sum = m[3] + m[4], far_difference = m[3] - m[4];
    y[0] = m[0] + near_sum + far_sum;
    y[1] = add_times(near_difference * A, B, far_difference);
    y[2] = add_times(near_sum * (A * A), B * B, far_sum);
    y[3] = add_times(add_times(m[5], A * A * A, near_difference), B * B * B, far_difference);
}

// The magnitudes by which a tile's accuracy is judged. An output's rounding error is proportional to the tile's largest
// products, even if those come from inputs that the output does not depend on. So each pixel's sums, before the bias,
// are compared with a few sampled products (see is_sampled). Both are divided by their filter's norm, so the test
// depends neither on the scale of the data nor on that of a filter.
typedef struct tile_magnitudes {
    vec pixels[MAX_OUTPUTS]; // summed over the channels
    vec products;            // the largest over the channels
} tile_magnitudes;

VEC_INLINE void clear_magnitudes(tile_magnitudes *sizes, int count) {
    VEC_UNROLL
    for (int i = 0; i < count; i++) sizes->pixels[i] = vec_zero();
    sizes->products = vec_zero();
}

// Finds those of the `stored` pixels that are not finite, or whose magnitude is below `least`. If there is one, all the
// stored pixels are returned: in the others, a channel whose weight for the large input is zero is just as inaccurate.
// With few channels that would happen too often by chance, so then only the pixels that fail are returned.
static unsigned find_failing_pixels(const vec *pixels, unsigned stored, float least, int64_t channels) {
    unsigned inaccurate = 0;
    for (int i = 0; stored >> i; i++) {
        float size = stored >> i & 1 ? vec_reduce_add(pixels[i]) : least;
        if (!(size >= least && size < INFINITY)) inaccurate |= 1u << i;
    }
    return inaccurate && channels >= FEW_CHANNELS ? stored : inaccurate & stored;
}

// Returns a bit for each pixel that must be computed directly. Nearly every tile passes a quick test, which uses the
// smallest magnitude over all pixels in each lane.
VEC_INLINE unsigned find_inaccurate(const tile_magnitudes *sizes, int count, unsigned stored, int64_t channels) {
    vec smallest = sizes->pixels[0], total = smallest;
    VEC_UNROLL
    for (int i = 1; i < count; i++) {
        if (!(stored >> i & 1)) continue;
        smallest = vec_min(smallest, sizes->pixels[i]);
        total += sizes->pixels[i];
    }
    float least = vec_reduce_max(sizes->products) * ((float)channels * (1 / TRUSTED_RATIO));
    // Zero times a total that is not finite is NaN, which fails the comparison.
    if (vec_reduce_add(vec_fma(total, vec_zero(), smallest)) >= least) return 0;
    vec pixels[MAX_OUTPUTS]; // a copy, so that the sizes can stay in registers
    VEC_UNROLL
    for (int i = 0; i < count; i++) pixels[i] = sizes->pixels[i];
    return find_failing_pixels(pixels, stored, least, channels);
}

// Whether a position is one of the few that are sampled. Together they depend on every input that could leak into a
// pixel that does not read it. Along one axis, positions 1 and 2 depend on all inputs but the two at the ends, and each
// of those affects only the output beside it.
VEC_INLINE bool is_sampled(int side, int y, int x) {
    bool y_ends = y == 0 || y == side - 1, x_ends = x == 0 || x == side - 1;
    return (y == x && (y == 1 || y == 2)) || (y == 1 && x_ends) || (x == 1 && y_ends);
}

// Whether a patch's values fall into a large and a small cluster with little between, which ordinary data of any scale
// does not. The test on the products misses an outlier whose terms cancel, or that zero weights keep out of only some
// channels, so the inputs are tested too. A NULL pixel is padding.
static bool has_outliers(const float *const *pixels, int count, int64_t channels) {
    vec greatest = vec_zero(), one = vec_splat(1);
    for (int i = 0; i < count; i++)
        for (int64_t channel = 0; pixels[i] && channel < channels; channel += VEC_LANES)
            greatest = vec_max(vec_abs(vec_load_upto(pixels[i] + channel, channels - channel)), greatest);
    float largest = vec_reduce_max(greatest);
    if (largest < MIN_OUTLIER) return false;
    vec peer_size = vec_splat(largest / PEER_RATIO), middling_size = vec_splat(largest / LESSER_RATIO);
    vec peers = vec_zero(), not_lesser = vec_zero(), not_zero = vec_zero();
    for (int i = 0; i < count; i++) {
        for (int64_t channel = 0; pixels[i] && channel < channels; channel += VEC_LANES) {
            vec size = vec_abs(vec_load_upto(pixels[i] + channel, channels - channel));
            peers += vec_select(vec_less(size, peer_size), vec_zero(), one);
            not_lesser += vec_select(vec_less(size, middling_size), vec_zero(), one);
            not_zero += vec_select(vec_equal(size, vec_zero()), vec_zero(), one);
        }
    }
    // Zeros are common at any scale, so they count as small values only if nothing at all lies between the clusters.
    float middling = vec_reduce_add(not_lesser - peers);
    return middling > 0 ? vec_reduce_add(not_zero - not_lesser) > middling
                        : vec_reduce_add(peers) < (float)(count * channels);
}

// Transforms one vector of channels. Returns the largest magnitude at the sampled positions.
VEC_INLINE vec input_vector(int size, const float *const *pixels, int64_t channel, int64_t left, bool at_edge,
                            float *tile, int64_t position_stride) {
    const int side = size + 2;
    vec columns[MAX_SIDE][MAX_SIDE], line[MAX_SIDE], result[MAX_SIDE], sampled = vec_zero();
    VEC_UNROLL
    for (int x = 0; x < side; x++) {
        VEC_UNROLL
        for (int y = 0; y < side; y++) {
            const float *pixel = pixels[y * side + x];
            line[y] = at_edge && !pixel ? vec_zero() : vec_load_upto(pixel + channel, left);
        }
        input_transform(size, line, columns[x]);
    }
    tile += channel;
    VEC_UNROLL
    for (int y = 0; y < side; y++) {
        VEC_UNROLL
        for (int x = 0; x < side; x++) line[x] = columns[x][y];
        input_transform(size, line, result);
        VEC_UNROLL
        for (int x = 0; x < side; x++, tile += position_stride) {
            vec_store(tile, result[x]);
            if (is_sampled(side, y, x)) sampled = vec_max(vec_abs(result[x]), sampled);
        }
    }
    return sampled;
}

VEC_INLINE bool input_tile(int size, const cpu_image *image, int64_t top, int64_t left, float *tile,
                           int64_t position_stride) {
    const int side = size + 2;
    const float *pixels[MAX_SIDE * MAX_SIDE]; // NULL outside the image
    bool at_edge = false;
    for (int64_t y = top, i = 0; y < top + side; y++)
        for (int64_t x = left; x < left + side; x++, i++) {
            bool inside = y >= 0 && y < image->height && x >= 0 && x < image->width;
            pixels[i] = inside ? cpu_pixel(image, y, x) : NULL;
            at_edge |= !inside;
        }
    int64_t channel = 0, channels = image->channels;
    vec sampled = vec_zero();
    for (; !at_edge && channel + VEC_LANES <= channels; channel += VEC_LANES)
        sampled = vec_max(input_vector(size, pixels, channel, VEC_LANES, false, tile, position_stride), sampled);
    for (; channel < channels; channel += VEC_LANES)
        sampled =
            vec_max(input_vector(size, pixels, channel, channels - channel, true, tile, position_stride), sampled);
    return vec_reduce_max(sampled) >= SUSPECT_SIZE && has_outliers(pixels, side * side, channels);
}

static bool transform_input(int size, const cpu_image *image, int64_t y, int64_t x, float *tile,
                            int64_t position_stride) {
    if (size == 2) return input_tile(2, image, y, x, tile, position_stride);
    return input_tile(4, image, y, x, tile, position_stride);
}

VEC_INLINE unsigned output_tile(int size, const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                const cpu_epilogue epilogue, const cpu_image image, int64_t top, int64_t left) {
    const int side = size + 2;
    const int64_t height = image.height - top, width = image.width - left;
    bool clamps = epilogue.activation.kind == FR_ACT_CLAMP;
    vec low = vec_splat(clamps ? epilogue.activation.alpha : -INFINITY),
        high = vec_splat(clamps ? epilogue.activation.beta : INFINITY);
    tile_magnitudes sizes;
    clear_magnitudes(&sizes, size * size);
    for (int64_t channel = 0; channel < image.channels; channel += VEC_LANES) {
        vec rows[MAX_SIDE][MAX_SIDE], line[MAX_SIDE], result[MAX_SIDE], sampled = vec_zero();
        const float *product = tile + channel;
        VEC_UNROLL
        for (int y = 0; y < side; y++) {
            VEC_UNROLL
            for (int x = 0; x < side; x++, product += position_stride) {
                line[x] = vec_load(product);
                if (is_sampled(side, y, x)) sampled = vec_max(sampled, vec_abs(line[x]));
            }
            output_transform(size, line, rows[y]);
        }
        vec offset = channels.bias ? vec_load(channels.bias + channel) : vec_zero();
        vec inverse_norm = vec_load(channels.inverse_norms + channel);
        sizes.products = vec_max(sizes.products, sampled * inverse_norm);
        int64_t lanes = image.channels - channel;
        VEC_UNROLL
        for (int x = 0; x < size; x++) {
            VEC_UNROLL
            for (int y = 0; y < side; y++) line[y] = rows[y][x];
            output_transform(size, line, result);
            VEC_UNROLL
            for (int y = 0; y < size; y++) {
                if (y >= height || x >= width) continue;
                int64_t pixel = (top + y) * image.width + left + x;
                sizes.pixels[y * size + x] = vec_fma(vec_abs(result[y]), inverse_norm, sizes.pixels[y * size + x]);
                vec value = result[y] + offset;
                if (epilogue.residual)
                    value += vec_load_upto(epilogue.residual + pixel * epilogue.residual_stride + channel, lanes);
                vec_store_upto(image.data + pixel * image.pixel_stride + channel, vec_clamp(value, low, high), lanes);
            }
        }
    }
    if (height >= size && width >= size)
        return find_inaccurate(&sizes, size * size, (1u << size * size) - 1, image.channels);
    unsigned stored = 0;
    for (int y = 0; y < size && y < height; y++) stored |= ((1u << (width < size ? width : size)) - 1) << y * size;
    return find_inaccurate(&sizes, size * size, stored, image.channels);
}

static unsigned transform_output(int size, const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                 const cpu_epilogue *epilogue, const cpu_image *image, int64_t y, int64_t x) {
    if (size == 2) return output_tile(2, tile, position_stride, channels, *epilogue, *image, y, x);
    return output_tile(4, tile, position_stride, channels, *epilogue, *image, y, x);
}

VEC_INLINE vec input_vector_1d(cpu_pixel_run line, int64_t channel, int64_t lanes, bool at_edge, float *tile,
                               int64_t position_stride) {
    vec pixels[MAX_SIDE], result[MAX_SIDE];
    VEC_UNROLL
    for (int i = 0; i < CPU_WINOGRAD_1D_POSITIONS; i++) {
        if (at_edge && (i < line.begin || i >= line.end))
            pixels[i] = vec_zero();
        else
            pixels[i] = vec_load_upto(line.data + (at_edge ? i - line.begin : i) * line.step + channel, lanes);
    }
    input_transform(CPU_WINOGRAD_1D_OUTPUTS, pixels, result);
    VEC_UNROLL
    for (int i = 0; i < CPU_WINOGRAD_1D_POSITIONS; i++) vec_store(tile + i * position_stride + channel, result[i]);
    return vec_max(vec_abs(result[1]), vec_abs(result[2]));
}

static bool transform_input_1d(const cpu_pixel_run *shared, float *tile, int64_t position_stride) {
    const cpu_pixel_run line = *shared; // a copy that the stores cannot alias
    int64_t channel = 0;
    vec sampled = vec_zero();
    for (; line.end - line.begin == CPU_WINOGRAD_1D_POSITIONS && channel + VEC_LANES <= line.channels;
         channel += VEC_LANES)
        sampled = vec_max(input_vector_1d(line, channel, VEC_LANES, false, tile, position_stride), sampled);
    for (; channel < line.channels; channel += VEC_LANES)
        sampled =
            vec_max(input_vector_1d(line, channel, line.channels - channel, true, tile, position_stride), sampled);
    if (vec_reduce_max(sampled) < SUSPECT_SIZE) return false;
    const float *pixels[CPU_WINOGRAD_1D_POSITIONS] = {NULL};
    for (int i = line.begin; i < line.end; i++) pixels[i] = line.data + (i - line.begin) * line.step;
    return has_outliers(pixels, CPU_WINOGRAD_1D_POSITIONS, line.channels);
}

static unsigned transform_output_1d(const float *tile, int64_t position_stride, cpu_winograd_channels channels,
                                    const cpu_epilogue *shared_epilogue, const cpu_pixel_run *shared_line) {
    const cpu_epilogue epilogue = *shared_epilogue;
    const cpu_pixel_run line = *shared_line;
    bool clamps = epilogue.activation.kind == FR_ACT_CLAMP;
    vec low = vec_splat(clamps ? epilogue.activation.alpha : -INFINITY),
        high = vec_splat(clamps ? epilogue.activation.beta : INFINITY);
    tile_magnitudes sizes;
    clear_magnitudes(&sizes, CPU_WINOGRAD_1D_OUTPUTS);
    for (int64_t channel = 0; channel < line.channels; channel += VEC_LANES) {
        vec products[MAX_SIDE], result[MAX_SIDE], inverse_norm = vec_load(channels.inverse_norms + channel);
        vec offset = channels.bias ? vec_load(channels.bias + channel) : vec_zero();
        VEC_UNROLL
        for (int i = 0; i < CPU_WINOGRAD_1D_POSITIONS; i++)
            products[i] = vec_load(tile + i * position_stride + channel);
        output_transform(CPU_WINOGRAD_1D_OUTPUTS, products, result);
        sizes.products = vec_max(sizes.products, vec_max(vec_abs(products[1]), vec_abs(products[2])) * inverse_norm);
        int64_t lanes = line.channels - channel;
        VEC_UNROLL
        for (int i = 0; i < CPU_WINOGRAD_1D_OUTPUTS; i++) {
            if (i >= line.end) continue;
            sizes.pixels[i] = vec_fma(vec_abs(result[i]), inverse_norm, sizes.pixels[i]);
            vec value = result[i] + offset;
            if (epilogue.residual)
                value += vec_load_upto(epilogue.residual + i * epilogue.residual_stride + channel, lanes);
            vec_store_upto(line.data + i * line.step + channel, vec_clamp(value, low, high), lanes);
        }
    }
    return find_inaccurate(&sizes, CPU_WINOGRAD_1D_OUTPUTS, (1u << line.end) - 1, line.channels);
}

static void transform_input_pair(const cpu_pixel_run *shared, float *tile) {
    const cpu_pixel_run line = *shared;
    for (int64_t channel = 0; channel < line.channels; channel += VEC_LANES) {
        const int64_t lanes = line.channels - channel;
        vec pixels[MAX_SIDE], result[MAX_SIDE];
        VEC_UNROLL
        for (int i = 0; i < 4; i++)
            pixels[i] = i < line.begin || i >= line.end
                            ? vec_zero()
                            : vec_load_upto(line.data + (i - line.begin) * line.step + channel, lanes);
        input_transform(2, pixels, result);
        VEC_UNROLL
        for (int i = 0; i < 4; i++) vec_store_upto(tile + i * line.channels + channel, result[i], lanes);
    }
}

static bool transform_output_pair(const float *tile, int64_t position_stride, const float *bias,
                                  const cpu_pixel_run *shared) {
    const cpu_pixel_run line = *shared;
    vec nan_or_zero = vec_zero();
    for (int64_t channel = 0; channel < line.channels; channel += VEC_LANES) {
        const int64_t lanes = line.channels - channel;
        vec products[MAX_SIDE], result[MAX_SIDE], offset = bias ? vec_load(bias + channel) : vec_zero();
        VEC_UNROLL
        for (int i = 0; i < 4; i++) products[i] = vec_load_upto(tile + i * position_stride + channel, lanes);
        output_transform(2, products, result);
        nan_or_zero = vec_fma(result[0] + result[1], vec_zero(), nan_or_zero);
        vec_store_upto(line.data + channel, result[0] + offset, lanes);
        if (line.end > 1) vec_store_upto(line.data + line.step + channel, result[1] + offset, lanes);
    }
    return !vec_any_nonzero(nan_or_zero);
}

const cpu_winograd_kernels CPU_KERNELS(winograd) = {transform_input,     transform_output,     transform_input_1d,
                                                    transform_output_1d, transform_input_pair, transform_output_pair};
