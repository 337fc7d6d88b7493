// DFT, STFT, the cosine windows and MelWeightMatrix.
#include "ops/nn/signal.h"

#include <math.h>
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"

typedef struct phasor {
    double re, im;
} phasor;

// A transform of one length, from `signal` to `spectrum`.
typedef struct fourier {
    int64_t length;
    phasor *roots, *signal, *spectrum, *spare;
} fourier;

static fr_status fourier_create(const fr_call *call, int64_t length, bool inverse, fourier *f) {
    phasor *memory = fr_arena_alloc(call->scratch, 4 * length, sizeof *memory);
    FR_NEED(memory);
    *f = (fourier){length, memory, memory + length, memory + 2 * length, memory + 3 * length};
    for (int64_t i = 0; i < length; i++) {
        double angle = (inverse ? 2 : -2) * M_PI * (double)i / (double)length;
        f->roots[i] = (phasor){cos(angle), sin(angle)};
    }
    return NULL;
}

static int64_t least_factor(int64_t n) {
    for (int64_t factor = 2; factor * factor <= n; factor++)
        if (n % factor == 0) return factor;
    return n;
}

// Cooley and Tukey's recursion by any prime factor, on every `step`th element of `x`.
static void transform_part(const fourier *f, const phasor *x, int64_t step, int64_t count, phasor *y) {
    int64_t radix = least_factor(count), part = count / radix;
    for (int64_t r = 0; r < radix; r++) {
        if (part == 1)
            y[r] = x[r * step];
        else
            transform_part(f, x + r * step, step * radix, part, y + r * part);
    }
    for (int64_t k = 0; k < part; k++) {
        for (int64_t r = 0; r < radix; r++) f->spare[r] = y[r * part + k];
        for (int64_t bin = k; bin < count; bin += part) {
            phasor sum = f->spare[0];
            for (int64_t r = 1, root = 0; r < radix; r++) {
                root += bin * step;
                if (root >= f->length) root -= f->length;
                sum.re += f->spare[r].re * f->roots[root].re - f->spare[r].im * f->roots[root].im;
                sum.im += f->spare[r].re * f->roots[root].im + f->spare[r].im * f->roots[root].re;
            }
            y[bin] = sum;
        }
    }
}

// A series of real or complex numbers that lie `step` numbers apart in a tensor.
typedef struct series {
    const fr_tensor *tensor;
    int64_t first, step, count, parts;
} series;

// Cuts the signal short, or pads it with zeros.
static void load_signal(const fourier *f, series x) {
    memset(f->signal, 0, f->length * sizeof *f->signal);
    for (int64_t i = 0; i < fr_min(x.count, f->length); i++) {
        int64_t at = (x.first + i * x.step) * x.parts;
        f->signal[i] = (phasor){fr_get_real(x.tensor, at), x.parts == 2 ? fr_get_real(x.tensor, at + 1) : 0};
    }
}

static void transform_into(const fourier *f, double factor, series y) {
    transform_part(f, f->signal, 1, f->length, f->spectrum);
    for (int64_t i = 0; i < y.count; i++) {
        int64_t at = (y.first + i * y.step) * y.parts;
        fr_set_real(y.tensor, at, f->spectrum[i].re * factor);
        if (y.parts == 2) fr_set_real(y.tensor, at + 1, f->spectrum[i].im * factor);
    }
}

static fr_status dft_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_expect_dtype(node, 0, FR_FLOATS));
    return fr_types_data_and_indices(node, arena);
}

fr_status fr_dft_of(const fr_call *call, fr_dft *d) {
    const fr_node *node = call->node;
    const fr_shape *x = &call->in[0]->shape;
    *d = (fr_dft){ferrule_node_int(node, "inverse", 0), ferrule_node_int(node, "onesided", 0)};
    FR_TRY(fr_input_has_rank(call, 0, 2, FR_MAX_RANK));
    int64_t parts = x->dims[x->rank - 1], axis = node->opset < 20 ? ferrule_node_int(node, "axis", 1) : -2;
    FR_CHECK_INPUT(parts == 1 || parts == 2, "the last axis of %s must have size 1 or 2", fr_shape_text(x).chars);
    FR_TRY(fr_call_int(call, 2, &axis));
    FR_TRY(fr_axis_resolve(axis, x->rank, &d->axis));
    FR_CHECK_INPUT(d->axis < x->rank - 1,
                   "the last axis holds the parts of complex numbers, and cannot be transformed");
    d->length = d->inverse && d->onesided ? 2 * (x->dims[d->axis] - 1) : x->dims[d->axis];
    FR_TRY(fr_call_int(call, 1, &d->length));
    FR_CHECK_INPUT(d->length >= 1 && d->length <= FR_MAX_ELEMENTS, "a length of %" PRId64 " is out of range",
                   d->length);
    return NULL;
}

static fr_status dft_shapes(fr_call *call) {
    fr_dft d;
    FR_TRY(fr_dft_of(call, &d));
    fr_shape *y = &call->out[0].shape;
    *y = call->in[0]->shape;
    y->dims[d.axis] = d.onesided && !d.inverse ? d.length / 2 + 1 : d.length;
    y->dims[y->rank - 1] = d.onesided && d.inverse ? 1 : 2;
    return NULL;
}

static series series_of(const fr_tensor *tensor, int axis, int64_t index) {
    const fr_shape *shape = &tensor->shape;
    int64_t inner = fr_shape_span(shape, axis + 1, shape->rank - 1), count = shape->dims[axis];
    return (series){tensor, index / inner * count * inner + index % inner, inner, count, shape->dims[shape->rank - 1]};
}

static fr_status dft_evaluate(fr_call *call) {
    fr_dft d;
    fourier f;
    FR_TRY(fr_dft_of(call, &d));
    FR_TRY(fourier_create(call, d.length, d.inverse, &f));
    const fr_shape *y = &call->out[0].shape;
    for (int64_t i = 0; i < fr_shape_span(y, 0, y->rank - 1) / y->dims[d.axis]; i++) {
        load_signal(&f, series_of(call->in[0], d.axis, i));
        for (int64_t k = d.length / 2 + 1; d.inverse && d.onesided && k < d.length; k++)
            f.signal[k] = (phasor){f.signal[d.length - k].re, -f.signal[d.length - k].im};
        transform_into(&f, d.inverse ? 1 / (double)d.length : 1, series_of(&call->out[0], d.axis, i));
    }
    return NULL;
}

static double fourier_flops(const fr_call *call) {
    double count = (double)fr_shape_count(&call->out[0].shape);
    return 5 * count * log2(count + 1);
}

enum { SIGNAL, FRAME_STEP, WINDOW = FR_STFT_WINDOW, FRAME_LENGTH };

static fr_status stft_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_alike(node, FR_INPUT(SIGNAL) | FR_INPUT(WINDOW), FR_FLOATS));
    return fr_inputs_among(node, FR_INPUT(FRAME_STEP) | FR_INPUT(FRAME_LENGTH), FR_INDICES);
}

fr_status fr_framing_of(const fr_call *call, fr_framing *frames) {
    const fr_shape *x = &call->in[SIGNAL]->shape;
    const fr_tensor *window = fr_call_input(call, WINDOW);
    FR_TRY(fr_input_has_rank(call, SIGNAL, 2, 3));
    *frames = (fr_framing){0, window ? fr_shape_count(&window->shape) : x->dims[1], x->rank == 3 ? x->dims[2] : 1};
    FR_TRY(fr_call_int(call, FRAME_STEP, &frames->step));
    FR_TRY(fr_call_int(call, FRAME_LENGTH, &frames->length));
    FR_CHECK_INPUT(frames->parts == 1 || frames->parts == 2, "the last axis of %s must have size 1 or 2",
                   fr_shape_text(x).chars);
    FR_CHECK_INPUT(frames->step >= 1 && frames->length >= 1 && frames->length <= x->dims[1],
                   "frames of %" PRId64 " with a step of %" PRId64 " do not fit the signal %s", frames->length,
                   frames->step, fr_shape_text(x).chars);
    return fr_input_has_shape(call, WINDOW, FR_SHAPE(frames->length));
}

static fr_status stft_shapes(fr_call *call) {
    fr_framing frames;
    FR_TRY(fr_framing_of(call, &frames));
    const int64_t *dims = call->in[SIGNAL]->shape.dims;
    int64_t bins = ferrule_node_int(call->node, "onesided", 1) ? frames.length / 2 + 1 : frames.length;
    call->out[0].shape = FR_SHAPE(dims[0], (dims[1] - frames.length) / frames.step + 1, bins, 2);
    return NULL;
}

static fr_status stft_evaluate(fr_call *call) {
    fr_framing frames;
    fourier f;
    FR_TRY(fr_framing_of(call, &frames));
    FR_TRY(fourier_create(call, frames.length, false, &f));
    double *window = fr_broadcast_reals(call, fr_call_input(call, WINDOW), &FR_SHAPE(frames.length), 1);
    FR_NEED(window);
    const int64_t *dims = call->out[0].shape.dims;
    for (int64_t i = 0; i < dims[0] * dims[1]; i++) {
        int64_t first = i / dims[1] * call->in[SIGNAL]->shape.dims[1] + i % dims[1] * frames.step;
        load_signal(&f, (series){call->in[SIGNAL], first, 1, frames.length, frames.parts});
        for (int64_t k = 0; k < frames.length; k++)
            f.signal[k] = (phasor){f.signal[k].re * window[k], f.signal[k].im * window[k]};
        transform_into(&f, 1, series_of(&call->out[0], 2, i));
    }
    return NULL;
}

enum { MEL_BINS, DFT_LENGTH, SAMPLE_RATE, LOWER_EDGE, UPPER_EDGE };
enum { HANN, HAMMING, BLACKMAN };

// The type rule of MelWeightMatrix, and of the window functions, which have only the first input.
static fr_status generator_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype dtype;
    FR_TRY(fr_dtype_attribute(node, "output_datatype", FERRULE_FLOAT32, FR_NUMBERS, &dtype));
    fr_set_output_dtype(node, 0, dtype);
    FR_TRY(fr_inputs_among(node, FR_INPUT(MEL_BINS) | FR_INPUT(DFT_LENGTH) | FR_INPUT(SAMPLE_RATE), FR_INDICES));
    return fr_inputs_among(node, FR_INPUT(LOWER_EDGE) | FR_INPUT(UPPER_EDGE), FR_FLOATS);
}

static fr_status window_shapes(fr_call *call) {
    call->out[0].shape = FR_SHAPE(0);
    return fr_call_int(call, 0, &call->out[0].shape.dims[0]);
}

static fr_status window_evaluate(fr_call *call) {
    static const double terms[][3] = {
        [HANN] = {0.5, 0.5}, [HAMMING] = {25 / 46.0, 21 / 46.0}, [BLACKMAN] = {0.42, 0.5, 0.08}};
    const double *a = terms[call->node->op->variant];
    double given[3] = {ferrule_node_float(call->node, "alpha", 0.54f), ferrule_node_float(call->node, "beta", 0.46f)};
    if (call->node->op->variant == HAMMING && call->node->opset >= 29) a = given;
    int64_t size = call->out[0].shape.dims[0], period = ferrule_node_int(call->node, "periodic", 1) ? size : size - 1;
    for (int64_t i = 0; i < size; i++) {
        double angle = 2 * M_PI * (double)i / (double)period;
        fr_set_real(&call->out[0], i, a[0] - a[1] * cos(angle) + (a[2] ? a[2] * cos(2 * angle) : 0));
    }
    return NULL;
}

static fr_status mel_shapes(fr_call *call) {
    for (int i = MEL_BINS; i <= UPPER_EDGE; i++) FR_TRY(fr_input_is_single(call, i));
    int64_t length = fr_get_int(call->in[DFT_LENGTH], 0);
    FR_CHECK_INPUT(length >= 0, "'dft_length' is negative");
    call->out[0].shape = FR_SHAPE(length / 2 + 1, fr_get_int(call->in[MEL_BINS], 0));
    return NULL;
}

// The frequency bin of one of the triangles' corners, which are evenly spaced in mels.
static fr_status mel_corner(const fr_call *call, int64_t corner, int64_t *bin) {
    const int64_t *dims = call->out[0].shape.dims;
    double low = log1p(fr_get_real(call->in[LOWER_EDGE], 0) / 700),
           high = log1p(fr_get_real(call->in[UPPER_EDGE], 0) / 700);
    double hertz = 700 * expm1(low + (high - low) * (double)corner / (double)(dims[1] + 2));
    double place = floor((fr_get_real(call->in[DFT_LENGTH], 0) + 1) * hertz / fr_get_real(call->in[SAMPLE_RATE], 0));
    FR_CHECK_INPUT(place >= 0 && place < (double)dims[0], "the edges must lie between 0 and half the sample rate");
    *bin = (int64_t)place;
    return NULL;
}

static fr_status mel_evaluate(fr_call *call) {
    const fr_tensor *y = &call->out[0];
    int64_t filters = y->shape.dims[1];
    memset(y->data, 0, fr_tensor_bytes(y));
    for (int64_t filter = 0; filter < filters; filter++) {
        int64_t corners[3];
        for (int i = 0; i < 3; i++) FR_TRY(mel_corner(call, filter + i, &corners[i]));
        for (int64_t bin = corners[0]; bin < corners[2]; bin++) {
            int64_t foot = bin < corners[1] ? corners[0] : corners[2];
            fr_set_real(y, bin * filters + filter, (double)(bin - foot) / (double)(corners[1] - foot));
        }
        fr_set_real(y, corners[1] * filters + filter, 1);
    }
    return NULL;
}

#define COSINE_WINDOW(kind)                                                                    \
    FR_INPUTS(1, 1), .shape_inputs = FR_INPUT(0), .variant = (kind), .types = generator_types, \
                     .shapes = window_shapes, .evaluate = window_evaluate

FR_OPERATOR(DFT, 17, FR_INPUTS(1, 3), .shape_inputs = FR_INPUT(1) | FR_INPUT(2), .types = dft_types,
            .guess_shape = fr_guess_same_rank, .shapes = dft_shapes, .evaluate = dft_evaluate, .flops = fourier_flops,
            FR_ATTRIBUTES({"axis", ATTR_INT, .until = 20}, {"inverse", ATTR_SWITCH}, {"onesided", ATTR_SWITCH}),
            FR_HISTORY({20, FR_REDEFINED, .old_max_inputs = 2}));
FR_OPERATOR(STFT, 17, FR_INPUTS(2, 4), .shape_inputs = FR_INPUT(FRAME_STEP) | FR_INPUT(FRAME_LENGTH),
            .types = stft_types, .shapes = stft_shapes, .evaluate = stft_evaluate, .flops = fourier_flops,
            FR_ATTRIBUTES({"onesided", ATTR_SWITCH}));
FR_OPERATOR(HannWindow, 17, COSINE_WINDOW(HANN),
            FR_ATTRIBUTES({"output_datatype", ATTR_INT}, {"periodic", ATTR_SWITCH}));
FR_OPERATOR(HammingWindow, 17, COSINE_WINDOW(HAMMING),
            FR_ATTRIBUTES({"output_datatype", ATTR_INT}, {"periodic", ATTR_SWITCH}, {"alpha", ATTR_FLOAT, .since = 29},
                          {"beta", ATTR_FLOAT, .since = 29}),
            FR_HISTORY({29, FR_REDEFINED}));
FR_OPERATOR(BlackmanWindow, 17, COSINE_WINDOW(BLACKMAN),
            FR_ATTRIBUTES({"output_datatype", ATTR_INT}, {"periodic", ATTR_SWITCH}));
FR_OPERATOR(MelWeightMatrix, 17, FR_INPUTS(5, 5), .shape_inputs = FR_INPUT(MEL_BINS) | FR_INPUT(DFT_LENGTH),
            .types = generator_types, .shapes = mel_shapes, .evaluate = mel_evaluate,
            FR_ATTRIBUTES({"output_datatype", ATTR_INT}));
