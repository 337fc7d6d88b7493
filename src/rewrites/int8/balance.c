// With s for a channel's scale, v for its variance, and t for the step of a filter's rounded weights, a convolution's
// squared error is in proportion to
//
//     sum(sensitivity * s^2) + sum(importance * t^2) * sum(v / s^2)
//
// where the middle sum is over the filters, and the others are over the channels. The first term comes from rounding
// the image, and the second from rounding the weights. t follows the largest of a filter's |weight * s|. That maximum
// is smoothed into an 8-norm, and each round solves for each s with the others held.
#include "rewrites/int8/balance.h"

#include "base/numbers.h"

// The weights' error counts for this much, since filters.c cancels part of it.
#define WEIGHTS_SHARE 0.6
// A channel that was quiet in the samples may be as loud as the others in another input. Its range is made wide enough
// to affect the readers this many times as much as the average channel's does, at a headroom of 1.
#define QUIET_REACH 1.25
#define MOST_REACH 4 // times the widest range, for a channel that next to nothing depends on
#define ROUNDS 4
// A round multiplies a scale by at most 2 to this power.
#define MOST_DOUBLINGS 6
#define BISECTIONS 12

// A convolution among the readers.
typedef struct filters {
    const fr_slot_reader *reader;
    int64_t count, groups, inputs, taps; // `inputs` are those of one group
    float *largest;                      // [count, inputs]: the greatest magnitude among the taps
    double *importance;                  // of each filter: the inverse of its result's variance, over `count`
} filters;

// The terms of the error that a slot's scale changes, at its present value.
typedef struct slot_terms {
    double effect;      // the readers' squared relative error, if each of its values is off by 1
    double sensitivity; // the same for the values that rounding changes
    double widening;    // the part of the weights' error that this slot causes by making filters' steps larger
    double rounding;    // the error from rounding its own weights
} slot_terms;

static bool is_dead(fr_slot slot) {
    return slot.highest - slot.lowest < FR_LEAST_SCALE * UINT8_MAX;
}

// The share of a channel's values that rounding changes. The zeros that a ReLU gives are exact.
static double share_rounded(const fr_calibration *seen, int64_t c) {
    if (seen->lowest[c] != 0 || !(seen->rms[c] > 0)) return 1;
    double ratio = seen->mean[c] / seen->rms[c];
    return fmin(1, 0.05 + 2 * ratio * ratio);
}

static const int32_t *slots_of(const filters *conv, int64_t filter) {
    return conv->reader->slots + filter / (conv->count / conv->groups) * conv->inputs;
}

// ---- What each reader asks of the slots ----

static void survey_filter(filters *conv, int64_t n, const float *weights, double *squares, slot_terms *terms) {
    const fr_calibration *seen = conv->reader->seen;
    const int32_t *slots = slots_of(conv, n);
    int64_t first = slots - conv->reader->slots;
    double variance = 0;
    for (int64_t c = 0; c < conv->inputs; c++) {
        float largest = 0;
        squares[c] = 0;
        for (int64_t tap = 0; tap < conv->taps; tap++, weights++) {
            float size = isfinite(*weights) ? fabsf(*weights) : 0;
            largest = size > largest ? size : largest;
            squares[c] += (double)size * size;
        }
        conv->largest[n * conv->inputs + c] = largest;
        variance += squares[c] * fr_channel_variance(seen, first + c);
    }
    conv->importance[n] = variance > 0 ? 1 / (variance * (double)conv->count) : 0;
    for (int64_t c = 0; c < conv->inputs; c++) terms[slots[c]].effect += conv->importance[n] * squares[c];
}

static fr_status survey_conv(const fr_slot_reader *reader, fr_arena *scratch, filters *conv, slot_terms *terms) {
    const fr_edge *weights = reader->conv->inputs[1];
    const fr_shape *shape = &weights->shape;
    *conv = (filters){reader, shape->dims[0], ferrule_node_int(reader->conv, "group", 1), shape->dims[1],
                      fr_shape_span(shape, 2, shape->rank)};
    if (conv->groups * conv->inputs != reader->seen->channels) { // the model is wrong, and a run will say so
        conv->count = conv->groups = 0;
        return NULL;
    }
    conv->largest = fr_arena_alloc(scratch, conv->count * conv->inputs, sizeof(float));
    conv->importance = fr_arena_alloc(scratch, conv->count, sizeof(double));
    double *squares = fr_arena_alloc(scratch, conv->inputs, sizeof *squares);
    FR_NEED(conv->largest && conv->importance && squares);
    ferrule_value *loaded;
    FR_TRY(ferrule_weight_load(weights->weight, &loaded));
    for (int64_t n = 0; n < conv->count; n++)
        survey_filter(conv, n, (const float *)loaded->tensor.data + n * conv->inputs * conv->taps, squares, terms);
    ferrule_value_release(loaded);
    return NULL;
}

// What later layers make of these channels is not known, so the error counts beside the whole image. It counts twice,
// since a residual sum hands it on to many layers.
static void survey_floats(const fr_slot_reader *reader, slot_terms *terms) {
    double total = 0;
    for (int64_t c = 0; c < reader->seen->channels; c++) total += fr_channel_variance(reader->seen, c);
    for (int64_t c = 0; c < reader->seen->channels && total > 0; c++) terms[reader->slots[c]].effect += 2 / total;
}

static fr_status survey(const fr_balance *problem, fr_arena *scratch, filters *convs, slot_terms *terms) {
    const fr_slot_reader *readers = problem->readers;
    for (size_t i = 0; i < problem->reader_count; i++) {
        if (readers[i].conv)
            FR_TRY(survey_conv(&readers[i], scratch, &convs[i], terms));
        else
            survey_floats(&readers[i], terms);
    }
    for (size_t i = 0; i < problem->reader_count; i++) {
        for (int64_t c = 0; c < readers[i].seen->channels; c++) {
            slot_terms *slot = &terms[readers[i].slots[c]];
            slot->sensitivity = fmax(slot->sensitivity, slot->effect * share_rounded(readers[i].seen, c));
        }
    }
    return NULL;
}

// ---- The zero point ----

static double least_scale(fr_slot slot, int zero) {
    if (is_dead(slot)) return 0;
    return fmax(slot.highest > 0 ? slot.highest / (double)(UINT8_MAX - zero) : 0,
                slot.lowest < 0 ? -slot.lowest / (double)zero : 0);
}

static int choose_zero(const fr_balance *problem, const slot_terms *terms) {
    bool is_signed = false;
    for (int32_t i = 0; i < problem->slot_count; i++)
        is_signed |= problem->slots[i].lowest < 0 && !is_dead(problem->slots[i]);
    int best = is_signed ? UINT8_MAX / 2 + 1 : 0;
    double least = INFINITY;
    for (int zero = 1; is_signed && zero < UINT8_MAX; zero++) {
        double error = 0;
        for (int32_t i = 0; i < problem->slot_count; i++) {
            double scale = least_scale(problem->slots[i], zero);
            error += terms[i].sensitivity * scale * scale;
        }
        if (error > 0 && error < least) {
            least = error;
            best = zero;
        }
    }
    return best;
}

// ---- The scales ----

static double eighth_power(double x) {
    x *= x;
    x *= x;
    return x * x;
}

// `sizes` is room for one filter's inputs.
static void weigh_group(const filters *conv, int64_t group, const double *scales, double *sizes, slot_terms *terms) {
    const fr_calibration *seen = conv->reader->seen;
    const int64_t first = group * conv->inputs, per_group = conv->count / conv->groups;
    const int32_t *slots = conv->reader->slots + first;
    double spread = 0, steps = 0, taps = (double)conv->taps * WEIGHTS_SHARE;
    for (int64_t c = 0; c < conv->inputs; c++)
        if (scales[slots[c]] > 0) spread += taps * fr_channel_variance(seen, first + c) / pow(scales[slots[c]], 2);
    for (int64_t n = group * per_group; n < (group + 1) * per_group; n++) {
        const float *largest = conv->largest + n * conv->inputs;
        double most = 0, sum = 0;
        for (int64_t c = 0; c < conv->inputs; c++) {
            sizes[c] = largest[c] * scales[slots[c]];
            most = sizes[c] > most ? sizes[c] : most;
        }
        if (!(most > 0)) continue;
        double inverse = 1 / most;
        for (int64_t c = 0; c < conv->inputs; c++) sum += sizes[c] = eighth_power(sizes[c] * inverse);
        double step = conv->importance[n] * most * most * sqrt(sqrt(sum)) / (INT8_MAX * INT8_MAX);
        steps += step;
        step *= spread / sum;
        for (int64_t c = 0; c < conv->inputs; c++) terms[slots[c]].widening += step * sizes[c];
    }
    for (int64_t c = 0; c < conv->inputs; c++)
        if (scales[slots[c]] > 0)
            terms[slots[c]].rounding += steps * taps * fr_channel_variance(seen, first + c) / pow(scales[slots[c]], 2);
}

// The scale at which the error stops falling.
static double best_scale(slot_terms terms, double scale, double least) {
    double low = least / scale, high = 1 << MOST_DOUBLINGS;
    for (int i = 0; i < BISECTIONS; i++) {
        double ratio = sqrt(low * high);
        double rising = terms.sensitivity * pow(scale * ratio, 2) + terms.widening * eighth_power(ratio);
        *(rising < terms.rounding / (ratio * ratio) ? &low : &high) = ratio;
    }
    return scale * low;
}

static void find_least_scales(const fr_balance *problem, const slot_terms *terms, int zero, double *least) {
    double average = 0, widest = 0;
    for (int32_t i = 0; i < problem->slot_count; i++) {
        least[i] = least_scale(problem->slots[i], zero);
        widest = fmax(widest, least[i]);
        average += terms[i].effect * least[i] * least[i] / problem->slot_count;
    }
    for (int32_t i = 0; i < problem->slot_count; i++) {
        double quiet = terms[i].effect > 0 ? sqrt(problem->slots[i].headroom * average / terms[i].effect) : 0;
        least[i] = fmax(least[i], fmin(QUIET_REACH * quiet, MOST_REACH * widest));
    }
}

fr_status fr_balance_scales(const fr_balance *problem, fr_arena *scratch, float *result, int32_t *zero) {
    const int32_t count = problem->slot_count;
    slot_terms *terms = fr_arena_alloc(scratch, count, sizeof *terms);
    filters *convs = fr_arena_alloc(scratch, problem->reader_count, sizeof *convs);
    double *scales = fr_arena_alloc(scratch, count, sizeof *scales);
    double *least = fr_arena_alloc(scratch, count, sizeof *least);
    FR_NEED(terms && convs && scales && least);
    FR_TRY(survey(problem, scratch, convs, terms));
    int64_t most_inputs = 0;
    for (size_t i = 0; i < problem->reader_count; i++) most_inputs = fr_max(most_inputs, convs[i].inputs);
    double *sizes = fr_arena_alloc(scratch, most_inputs, sizeof *sizes);
    FR_NEED(sizes);

    *zero = choose_zero(problem, terms);
    find_least_scales(problem, terms, *zero, least);
    for (int32_t i = 0; i < count; i++) scales[i] = least[i];
    for (int round = 0; round < ROUNDS; round++) {
        for (int32_t i = 0; i < count; i++) terms[i].widening = terms[i].rounding = 0;
        for (size_t i = 0; i < problem->reader_count; i++)
            for (int64_t group = 0; group < convs[i].groups; group++)
                weigh_group(&convs[i], group, scales, sizes, terms);
        for (int32_t i = 0; i < count; i++)
            if (scales[i] > 0) scales[i] = best_scale(terms[i], scales[i], least[i]);
    }
    // A slot that was 0 in the samples, and that no reader was seen to depend on, gets the largest of the scales.
    double largest = 0;
    for (int32_t i = 0; i < count; i++) largest = fmax(largest, scales[i]);
    for (int32_t i = 0; i < count && largest > 0; i++) // one that is too great stays so, and is refused
        result[i] = (float)fmin(fmax(scales[i] > 0 ? scales[i] : largest, FR_LEAST_SCALE), 2 * FR_GREATEST_SCALE);
    return NULL;
}
