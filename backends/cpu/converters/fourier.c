// DFT and STFT.
#include "cpu/kernels/fourier.h"

#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "ops/nn/signal.h"
#include "ops/parameters.h"

typedef struct fourier_step {
    cpu_transform transform;
    cpu_fourier_fn *kernel;
    int64_t series_count;
    cpu_ref signal, window, spectrum;
    const cpu_thread_scratch *workspace;
} fourier_step;

static void transform_batches(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const fourier_step *step = params;
    cpu_transform transform = step->transform;
    transform.signal.data = cpu_at(context, step->signal);
    transform.window = cpu_at(context, step->window);
    transform.spectrum.data = cpu_at(context, step->spectrum);
    for (int64_t first = begin * transform.batch_size; first < end * transform.batch_size;
         first += transform.batch_size)
        step->kernel(&transform, first, fr_min(transform.batch_size, step->series_count - first),
                     cpu_scratch_at(context, step->workspace, thread));
}

static fr_status run_fourier(const void *params, const cpu_context *context) {
    enum { POINT_COST = 32 }; // see fr_cpu_parallel
    const fourier_step *step = params;
    const int64_t batch = step->transform.batch_size;
    fr_cpu_parallel(context, fr_ceil_div(step->series_count, batch), batch * step->transform.tables.size * POINT_COST,
                    transform_batches, step);
    return NULL;
}

// ---- Tables ----
// They live with the plan and not among the prepared weights, since a DFT's length may follow each input's shape.

static bool has_small_factors(int64_t n) {
    for (int64_t factor = 2; factor <= CPU_LARGEST_RADIX; factor++)
        while (n % factor == 0) n /= factor;
    return n == 1;
}

// exp(-2 pi i k / n), for k below n. It is exact on the axes.
static cpu_phasor root_of_unity(int64_t k, int64_t n) {
    const double angle = M_PI / 2 * (double)(4 * k % n) / (double)n, cosine = cos(angle), sine = sin(angle);
    return (cpu_phasor[]){{cosine, -sine}, {-sine, -cosine}, {-cosine, sine}, {sine, cosine}}[4 * k / n];
}

static const cpu_phasor *roots_of_unity(fr_arena *arena, int64_t count, int64_t n) {
    cpu_phasor *roots = fr_arena_alloc(arena, (size_t)count, sizeof *roots);
    for (int64_t k = 0; roots && k < count; k++) roots[k] = root_of_unity(k, n);
    return roots;
}

static fr_status make_chirp(cpu_lowering *lowering, cpu_fourier *tables) {
    const int64_t points = tables->points, size = tables->size;
    cpu_phasor *chirp = fr_arena_alloc(lowering->arena, (size_t)points, sizeof *chirp);
    cpu_phasor *filter = fr_arena_alloc(lowering->arena, (size_t)size, sizeof *filter);
    void *workspace = fr_arena_alloc(&lowering->work, (size_t)cpu_fourier_workspace(tables), sizeof(double));
    FR_NEED(chirp && filter && workspace);
    for (int64_t k = 0, square = 0; k < points; square = (square + 2 * k + 1) % (2 * points), k++) {
        chirp[k] = root_of_unity(square, 2 * points);
        filter[k] = filter[(size - k) % size] = (cpu_phasor){chirp[k].re / (double)size, -chirp[k].im / (double)size};
    }
    const cpu_series series = {filter, .inner = 1, .count = size, .step = 2, .parts = 2};
    const cpu_transform in_place = {{size, size, size, tables->roots}, series, series, .batch_size = 1};
    lowering->target->isa.fourier->doubles(&in_place, 0, 1, workspace);
    tables->chirp = chirp;
    tables->filter = filter;
    return NULL;
}

static fr_status make_tables(cpu_lowering *lowering, int64_t length, bool may_halve, cpu_fourier *tables) {
    const int64_t points = may_halve && length % 2 == 0 ? length / 2 : length;
    int64_t size = points;
    if (!has_small_factors(points)) { // the least of 2^k and 3 * 2^k that holds the convolution
        for (size = 4; size < 2 * points - 1;) size *= 2;
        if (size / 4 * 3 >= 2 * points - 1) size = size / 4 * 3;
    }
    *tables = (cpu_fourier){length, points, size, roots_of_unity(lowering->arena, size, size)};
    FR_NEED(tables->roots);
    if (points < length) FR_NEED(tables->turns = roots_of_unity(lowering->arena, points, length));
    return size > points ? make_chirp(lowering, tables) : NULL;
}

// ---- Lowering ----

// The series along one axis of a row-major tensor whose last axis holds the parts.
static cpu_series series_along(const fr_shape *shape, int axis) {
    const int64_t parts = shape->dims[shape->rank - 1], step = fr_shape_span(shape, axis + 1, shape->rank);
    return (cpu_series){NULL, step / parts, shape->dims[axis] * step, parts, shape->dims[axis], step, (int)parts};
}

static fr_status add_step(cpu_lowering *lowering, const fr_node *node, cpu_transform transform, int64_t length,
                          const fr_edge *window_edge) {
    fr_view signal, window, spectrum;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &signal));
    if (window_edge) FR_TRY(fr_cpu_dense_view(lowering, window_edge, NULL, &window));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &spectrum));
    FR_TRY(make_tables(lowering, length, transform.signal.parts == 1 && !transform.is_inverse, &transform.tables));

    const cpu_target *target = lowering->target;
    const int64_t count = fr_shape_count(&spectrum.shape) / transform.spectrum.count / transform.spectrum.parts;
    const int64_t size = sizeof(double);
    const int64_t bytes = cpu_fourier_workspace(&transform.tables) * size;
    // A vector of series, or fewer if they would overflow the cache.
    transform.batch_size = fr_min(CPU_FOURIER_BATCH, target->isa.lanes * (int64_t)sizeof(float) / size);
    while (transform.batch_size > 1 &&
           (transform.batch_size >= 2 * count || transform.batch_size * bytes > 2 * target->processor.l2_bytes))
        transform.batch_size /= 2;

    fourier_step *step = fr_cpu_add_node_step(lowering, node, "fft", run_fourier, sizeof *step);
    FR_NEED(step);
    *step = (fourier_step){transform,
                           signal.dtype == FERRULE_FLOAT64 ? target->isa.fourier->doubles : target->isa.fourier->floats,
                           count,
                           fr_cpu_use(lowering, &signal),
                           window_edge ? fr_cpu_use(lowering, &window) : (cpu_ref){0},
                           fr_cpu_use(lowering, &spectrum)};
    return fr_cpu_thread_scratch(lowering, transform.batch_size * bytes, &step->workspace);
}

static fr_status convert_dft(void *builder, const fr_node *node) {
    fr_edge_call call;
    fr_dft dft;
    FR_TRY(fr_dft_of(fr_call_from_edges(&call, node), &dft));
    const cpu_transform transform = {.signal = series_along(&node->inputs[0]->shape, dft.axis),
                                     .spectrum = series_along(&node->outputs[0]->shape, dft.axis),
                                     .is_inverse = dft.inverse,
                                     .is_mirrored = dft.inverse && dft.onesided};
    return add_step(builder, node, transform, dft.length, NULL);
}

static fr_status convert_stft(void *builder, const fr_node *node) {
    fr_edge_call call;
    fr_framing frames;
    FR_TRY(fr_framing_of(fr_call_from_edges(&call, node), &frames));
    const fr_shape *result = &node->outputs[0]->shape;
    const int64_t samples = node->inputs[0]->shape.dims[1];
    const cpu_transform transform = {.signal = {.inner = result->dims[1],
                                                .outer_stride = samples * frames.parts,
                                                .inner_stride = fr_min(frames.step, samples) * frames.parts,
                                                .count = frames.length,
                                                .step = frames.parts,
                                                .parts = (int)frames.parts},
                                     .spectrum = series_along(result, 2)};
    return add_step(builder, node, transform, frames.length, fr_node_input(node, FR_STFT_WINDOW));
}

CPU_CONVERTER(dft, FR_OPS(DFT), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_dft);
CPU_CONVERTER(stft, FR_OPS(STFT), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_stft);
