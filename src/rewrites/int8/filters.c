// A weight's rounding error is the same at every pixel, so unlike that of an activation it does not average out in
// later pooling. Each error is therefore passed on to weights that are not rounded yet and that meet similar inputs:
//
// - to the next taps of the same channel, since neighbouring pixels are alike;
// - to later channels, so that the errors cancel where all channels rise and fall in proportion to their means.
//
// What is left moves the result's mean, and the bias takes that back.
#include "rewrites/int8/filters.h"

#include <string.h>

#include "base/float_mode.h"
#include "base/numbers.h"
#include "rewrites/int8/balance.h"

// The longest dot product of bytes and weights that cannot overflow int32.
#define LONGEST_FILTER 65536
// x86 without VNNI is fastest if it can add four products in 16 bits. Along a row of the filter, with the channels
// innermost, positions 0, 1, 4, 5 and 2, 3, 6, 7 of every eight form such a quad. Its sum cannot overflow if the
// positive weights add up to no more than this, and the negative ones likewise. That makes the steps about half as
// large again. Every processor gets the same weights, so that its error is the same.
#define LARGEST_QUAD 128
// A plain 3 x 3 filter with this many channels is left to Winograd's method, in 16 bits, and needs no such limit.
#define WINOGRAD_CHANNELS 32
// The correlation that is assumed between neighbouring pixels.
#define LIKENESS 0.85f
// How much the channels are assumed to vary together: this share of their means, against their own deviations.
#define COMMON_SHARE 0.5
// The scale of a filter that is rounded to zeros, since its own would not be a normal number.
#define LEAST_STEP 1e-30f

typedef struct recipe {
    const fr_weight *source;
    int64_t count, groups, inputs, taps, row; // `inputs` are those of one group, and `row` is the taps of the last axis
    const float *scales;                      // of the input
    const fr_calibration *seen;
    bool limits_quads;
} recipe;

// What is remembered of a layer: this, then a scale for each filter, then a correction for each.
typedef struct summary {
    int32_t is_finite;
    float terms[];
} summary;

typedef struct quad {
    float positive, negative; // the sums so far
} quad;

typedef struct workspace {
    quad *quads; // for each row of the filter, `row_quads` of them
    int64_t row_quads;
    float *wanted, *errors; // a filter in steps, and the rounding errors of one channel's taps
    float *means, *gains;   // for each of a group's channels; the means are in bytes
} workspace;

// ---- Passing errors on between channels ----

// With the inputs' second moments taken as diagonal + COMMON_SHARE^2 * means * means', the best correction of channel c
// is -gains[c] times the sum of error * mean over the channels before it. A gain depends on the channels after it.
static void find_gains(const recipe *how, int64_t first, workspace *work) {
    double later = 1 / (COMMON_SHARE * COMMON_SHARE);
    for (int64_t c = how->inputs; c-- > 0;) {
        double scale = how->scales[first + c], mean = how->seen->mean[first + c] / scale;
        double own = fr_channel_variance(how->seen, first + c) / (scale * scale) + 1;
        later += mean * mean / own;
        work->means[c] = (float)mean;
        work->gains[c] = (float)(mean / own / later);
    }
}

// ---- One filter ----

static quad *quad_at(const recipe *how, const workspace *work, int64_t c, int64_t y, int64_t x) {
    int64_t position = x * how->inputs + c;
    return &work->quads[y * work->row_quads + (position >> 3 << 1) + (position >> 1 & 1)];
}

static void clear_quads(const recipe *how, workspace *work) {
    memset(work->quads, 0, (size_t)(how->taps / how->row * work->row_quads) * sizeof(quad));
}

static void add_to_quad(quad *sums, float weight) {
    float size = fabsf(weight);
    sums->positive += 0.5f * (weight + size);
    sums->negative += 0.5f * (weight - size);
}

static inline float larger(float a, float b) {
    return a > b ? a : b;
}

static inline float smaller(float a, float b) {
    return a < b ? a : b;
}

// Multiplies the filter by its input's scales, and gives its step: NaN if it is not finite.
static float find_step(const recipe *how, const float *weights, const float *scales, workspace *work) {
    const int64_t rows = how->taps / how->row;
    float largest = 0, largest_quad = 0, all = 0, *scaled = work->wanted;
    clear_quads(how, work);
    for (int64_t c = 0; c < how->inputs; c++) {
        for (int64_t y = 0; y < rows; y++) {
            for (int64_t x = 0; x < how->row; x++, scaled++) {
                *scaled = *weights++ * scales[c];
                largest = larger(fabsf(*scaled), largest);
                all += fabsf(*scaled);
                if (how->limits_quads) add_to_quad(quad_at(how, work, c, y, x), *scaled);
            }
        }
    }
    for (int64_t i = 0; i < rows * work->row_quads; i++)
        largest_quad = larger(larger(work->quads[i].positive, -work->quads[i].negative), largest_quad);
    return isfinite(all) ? larger(largest / INT8_MAX, largest_quad / LARGEST_QUAD) : NAN;
}

// Rounds the taps of channel `c`, each with `shift` added. Returns the sum of rounded - wanted.
static float round_taps(const recipe *how, workspace *work, int64_t c, float shift, int8_t *rounded) {
    const float *wanted = work->wanted + c * how->taps;
    float sum = 0, *errors = work->errors;
    for (int64_t y = 0, tap = 0; tap < how->taps; y++) {
        for (int64_t x = 0; x < how->row; x++, tap++) {
            float left = x ? errors[tap - 1] : 0, above = y ? errors[tap - how->row] : 0;
            float corner = x && y ? errors[tap - how->row - 1] : 0;
            float aim = wanted[tap] + shift + LIKENESS * (left + above - LIKENESS * corner);
            quad *sums = quad_at(how, work, c, y, x);
            float low = larger(-LARGEST_QUAD - sums->negative, -INT8_MAX);
            float high = smaller(LARGEST_QUAD - sums->positive, INT8_MAX);
            float value = rintf(smaller(larger(aim, low), high));
            if (how->limits_quads) add_to_quad(sums, value);
            errors[tap] = aim - value;
            rounded[tap] = (int8_t)value;
            sum += value - wanted[tap];
        }
    }
    return sum;
}

// Returns the mean of what the rounded filter's result has in excess, in steps.
static float round_filter(const recipe *how, float step, workspace *work, int8_t *rounded) {
    const float inverse = step >= LEAST_STEP ? 1 / step : 0, per_tap = 1 / (float)how->taps;
    for (int64_t k = 0; k < how->inputs * how->taps; k++) work->wanted[k] *= inverse;
    clear_quads(how, work);
    float excess = 0;
    for (int64_t c = 0; c < how->inputs; c++, rounded += how->taps)
        excess += work->means[c] * round_taps(how, work, c, -work->gains[c] * per_tap * excess, rounded);
    return excess;
}

// ---- A layer ----

// Fills whichever of `rounded` and `found` is not NULL.
static fr_status round_layer(const recipe *how, const float *weights, fr_arena *scratch, int8_t *rounded,
                             summary *found) {
    const int64_t length = how->inputs * how->taps, per_group = how->count / how->groups;
    workspace work = {
        .row_quads = 2 * fr_ceil_div(how->row * how->inputs, 8),
        .wanted = fr_arena_alloc(scratch, length, sizeof(float)),
        .errors = fr_arena_alloc(scratch, how->taps, sizeof(float)),
        .means = fr_arena_alloc(scratch, how->inputs, sizeof(float)),
        .gains = fr_arena_alloc(scratch, how->inputs, sizeof(float)),
    };
    work.quads = fr_arena_alloc(scratch, how->taps / how->row * work.row_quads, sizeof(quad));
    int8_t *spare = fr_arena_alloc(scratch, length, 1);
    FR_NEED(work.quads && work.wanted && work.errors && work.means && work.gains && spare);
    for (int64_t n = 0; n < how->count; n++) {
        int64_t first = n / per_group * how->inputs;
        if (n % per_group == 0) find_gains(how, first, &work);
        float step = find_step(how, weights + n * length, how->scales + first, &work);
        if (isnan(step)) return NULL;
        float excess = round_filter(how, step, &work, rounded ? rounded + n * length : spare);
        if (!found) continue;
        found->terms[n] = fmaxf(step, LEAST_STEP);
        found->terms[how->count + n] = -excess * step;
    }
    if (found) found->is_finite = true;
    return NULL;
}

static fr_status load_and_round(const recipe *how, int8_t *rounded, summary *found) {
    ferrule_value *weights;
    FR_TRY(ferrule_weight_load(how->source, &weights));
    fr_arena scratch = {0};
    fr_float_mode callers = fr_float_mode_enter(); // any thread may be the first to read the weight
    fr_status status = round_layer(how, weights->tensor.data, &scratch, rounded, found);
    fr_float_mode_set(callers);
    fr_arena_free(&scratch);
    ferrule_value_release(weights);
    return status;
}

static fr_status compute_weights(const fr_weight *weight, void *elements) {
    return load_and_round(weight->origin, memset(elements, 0, fr_tensor_bytes(&weight->tensor)), NULL);
}

static fr_status summarise(const void *how, void *bytes) {
    return load_and_round(how, NULL, bytes);
}

static bool is_all_ones(const fr_node *conv, const char *attribute) {
    size_t count = 0;
    const int64_t *values = ferrule_node_ints(conv, attribute, &count);
    for (size_t i = 0; values && i < count; i++)
        if (values[i] != 1) return false;
    return true;
}

// A depthwise filter has a kernel of its own too.
static bool needs_small_quads(const fr_node *conv, const recipe *how) {
    bool is_winograd = conv->inputs[1]->shape.rank == 4 && how->taps == 9 && how->row == 3 && how->groups == 1 &&
                       how->inputs >= WINOGRAD_CHANNELS && is_all_ones(conv, "strides") &&
                       is_all_ones(conv, "dilations");
    return !is_winograd && (how->inputs > 1 || how->groups == 1);
}

fr_status fr_round_filters(fr_arena *arena, const fr_rewrite_context *context, const fr_node *conv,
                           fr_byte_format input, const fr_calibration *seen, fr_rounded_filters *rounded) {
    const fr_weight *source = conv->inputs[1]->weight;
    const fr_shape *shape = &source->tensor.shape;
    recipe how = {source,
                  shape->dims[0],
                  ferrule_node_int(conv, "group", 1),
                  shape->dims[1],
                  fr_shape_span(shape, 2, shape->rank),
                  shape->dims[shape->rank - 1],
                  input.scales,
                  seen};
    how.limits_quads = needs_small_quads(conv, &how);
    *rounded = (fr_rounded_filters){0};
    if (how.inputs * how.taps > LONGEST_FILTER || how.groups * how.inputs != seen->channels) return NULL;
    fr_key key = fr_key_int(fr_key_join(fr_key_string(source->key, "int8 filters"), seen->key), how.groups);
    key = fr_key_bytes(fr_key_int(key, how.limits_quads), input.scales, seen->channels * sizeof(float));
    const void *bytes;
    FR_TRY(context->remember(context->device, fr_key_string(key, "summary"),
                             sizeof(summary) + 2 * how.count * sizeof(float), summarise, &how, &bytes));
    const summary *found = bytes;
    if (!found->is_finite) return NULL;

    fr_weight *weights = fr_arena_alloc(arena, 1, sizeof *weights);
    FR_NEED(weights && (how.scales = fr_arena_copy(arena, input.scales, seen->channels, sizeof(float))));
    *weights = (fr_weight){{FERRULE_INT8, *shape}, key, .compute = compute_weights};
    FR_NEED(weights->origin = fr_arena_copy(arena, &how, 1, sizeof how));
    *rounded = (fr_rounded_filters){weights, found->terms, found->terms + how.count};
    return NULL;
}
