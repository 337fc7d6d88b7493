#include "cpu/converters/winograd_repair.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "base/float_mode.h"
#include "base/numbers.h"
#include "cpu/weight_pieces.h"

// A smaller norm is raised to this, so that its inverse is finite.
#define MIN_NORM 1e-30
#define FILTERS_PER_PIECE 16
// A weight is an outlier if it is larger than LARGE_WEIGHT, and nearly all the others in its filter are more than
// OUTLIER_RATIO times smaller.
#define LARGE_WEIGHT 16
#define OUTLIER_RATIO 512
#define LESSER_PER_PEER 8 // what "nearly all" means

// ---- Running ----

void fr_cpu_clear_marks(const cpu_repair *repair, const cpu_context *context) {
    memset(cpu_at(context, repair->marks), 0, repair->pixels);
}

// Threads that take different channels of a tile may mark the same pixel.
void fr_cpu_mark_pixels(const cpu_repair *repair, const cpu_context *context, int64_t first, int64_t step,
                        unsigned bits) {
    atomic_uchar *marks = cpu_at(context, repair->marks);
    for (int64_t pixel = first; bits; bits >>= 1, pixel += step)
        if (bits & 1) atomic_store_explicit(&marks[pixel], 1, memory_order_relaxed);
}

typedef struct repair_job {
    const cpu_repair *repair;
    cpu_matrix filters;
    const int64_t *pixels;
    int64_t count, block_pixels;
} repair_job;

static int64_t block_floats(const cpu_repair *repair) {
    return repair->max_block_pixels * (repair->channels + repair->filters.N);
}

// Copies what one tap of each pixel reads into a row of its own.
static void gather_tap(const cpu_repair *repair, const cpu_context *context, const int64_t *pixels, int64_t count,
                       int64_t tap, float *rows) {
    const float *input = cpu_at(context, repair->input);
    size_t bytes = repair->channels * sizeof(float);
    for (int64_t i = 0; i < count; i++, rows += repair->channels) {
        int64_t image = pixels[i] / repair->image_outputs;
        int64_t source = fr_window_source(&repair->window, pixels[i] % repair->image_outputs, tap);
        if (source < 0)
            memset(rows, 0, bytes);
        else
            memcpy(rows, input + (image * repair->image_inputs + source) * repair->input_stride, bytes);
    }
}

static void repair_block(const repair_job *job, const cpu_context *context, const int64_t *pixels, int64_t count,
                         float *rows) {
    const cpu_repair *repair = job->repair;
    const cpu_matrix *filters = &job->filters;
    float *sums = rows + repair->max_block_pixels * repair->channels;
    cpu_gemm whole = {
        .M = count, .a = rows, .a_stride = repair->channels, .c = sums, .c_stride = filters->N, .bias = repair->bias};
    for (int64_t tap = 0; tap < repair->taps; tap++) {
        gather_tap(repair, context, pixels, count, tap, rows);
        for (int64_t i = 0; i < fr_cpu_panel_count(filters); i++) {
            cpu_gemm gemm = fr_cpu_panel_gemm(&whole, filters, i);
            gemm.K = repair->channels;
            gemm.b = (const float *)gemm.b + tap * repair->channels * gemm.b_stride;
            gemm.accumulate = tap > 0;
            cpu_run_microkernel(filters, &gemm);
        }
    }
    for (int64_t i = 0; i < count; i++) {
        float *output = (float *)cpu_at(context, repair->output) + pixels[i] * repair->output_stride;
        cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &repair->epilogue), pixels[i], 0);
        memcpy(output, sums + i * filters->N, filters->N * sizeof(float));
        context->target->isa.gemm->epilogue(&epilogue, output, repair->output_stride, 1, filters->N);
    }
}

static void repair_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const repair_job *job = params;
    float *rows = (float *)cpu_at(context, job->repair->workspace) + thread * block_floats(job->repair);
    for (int64_t first = begin * job->block_pixels; begin < end; begin++, first += job->block_pixels)
        repair_block(job, context, job->pixels + first, fr_min(job->block_pixels, job->count - first), rows);
}

// These are the direct method's panels, so the store has them already if a stand-in has run. The transformed filters
// cannot serve, since the taps that they give back are rounded, and a zero among them would no longer be zero.
static fr_status fetch_filters(const cpu_repair *repair, cpu_matrix *filters) {
    *filters = repair->filters;
    if (filters->panels) return NULL;
    fr_float_mode steps = fr_float_mode_get();
    fr_float_mode_set(FR_FLOAT_STANDARD);
    fr_status status = fr_cpu_pack_weight(&(cpu_lowering){.device = repair->device, .target = repair->filters.target},
                                          &repair->source, filters);
    fr_float_mode_set(steps);
    return status;
}

fr_status fr_cpu_repair_marked(const cpu_repair *repair, const cpu_context *context) {
    const char *marks = cpu_at(context, repair->marks), *first = memchr(marks, 1, repair->pixels);
    if (!first) return NULL;
    int64_t *pixels = cpu_at(context, repair->marked);
    repair_job job = {repair, .pixels = pixels};
    for (int64_t pixel = first - marks; pixel < repair->pixels; pixel++)
        if (marks[pixel]) pixels[job.count++] = pixel;
    FR_TRY(fetch_filters(repair, &job.filters));
    job.block_pixels = fr_min(repair->max_block_pixels,
                              fr_round_up(fr_ceil_div(job.count, context->threads), job.filters.kernel->tile_rows));
    fr_cpu_parallel(context, fr_ceil_div(job.count, job.block_pixels),
                    cpu_gemm_cost(job.block_pixels, fr_cpu_matrix_bytes(&job.filters)), repair_blocks, &job);
    return NULL;
}

// ---- Lowering ----

typedef struct norm_job {
    const cpu_repair *repair;
    float *inverse_norms;
} norm_job;

// An outlier weight corrupts the sums in which it is multiplied by a zero. That affects one channel of a pixel, which
// the tests on tiles would not notice.
static bool has_outlier_weight(const float *filter, int64_t K, float largest, float scale) {
    if (!(largest * scale > LARGE_WEIGHT)) return false;
    int64_t peers = 0, lesser = 0;
    for (int64_t k = 0; k < K; k++) {
        bool is_peer = fabsf(filter[k]) >= largest / OUTLIER_RATIO;
        peers += is_peer;
        lesser += !is_peer && filter[k] != 0;
    }
    return lesser > LESSER_PER_PEER * peers;
}

// Returns NaN for a filter with an outlier, which makes every tile fail its test and be computed directly.
static float inverse_norm_of(const float *filter, int64_t K, float scale) {
    double squares = 0;
    float largest = 0;
    for (int64_t k = 0; k < K; k++) {
        squares += (double)filter[k] * filter[k];
        if (fabsf(filter[k]) > largest) largest = fabsf(filter[k]);
    }
    if (has_outlier_weight(filter, K, largest, scale)) return NAN;
    return (float)(1 / fmax(sqrt(squares) * scale, MIN_NORM));
}

static void measure_filters(const void *context, int64_t piece, const void *elements, int64_t count) {
    const norm_job *job = context;
    const cpu_matrix_source *source = &job->repair->source;
    for (int64_t i = 0, channel = piece * FILTERS_PER_PIECE; i < count; i += source->K, channel++)
        job->inverse_norms[channel] =
            inverse_norm_of((const float *)elements + i, source->K, source->scale ? fabsf(source->scale[channel]) : 1);
}

static fr_status fill_inverse_norms(const void *context, void *bytes) {
    const cpu_repair *repair = context;
    const cpu_matrix_source *source = &repair->source;
    cpu_weight_pieces pieces = {.weight = source->weight,
                                .count = source->K * source->N,
                                .piece = source->K * FILTERS_PER_PIECE,
                                .widen = true,
                                .visit = measure_filters,
                                .context = &(norm_job){repair, bytes}};
    return fr_cpu_visit_weight(repair->device, &pieces);
}

fr_status fr_cpu_plan_repair(cpu_lowering *lowering, const cpu_conv *conv, const fr_view *input, int64_t input_stride,
                             const fr_view *output, int64_t output_stride, cpu_repair *repair) {
    const fr_shape *in = &conv->node->inputs[0]->shape, *out = &conv->node->outputs[0]->shape;
    const fr_weight *weight = conv->node->inputs[1]->weight;
    int64_t K = conv->in_channels * conv->taps;
    *repair = (cpu_repair){
        .device = lowering->device,
        .source = fr_cpu_filter_matrix(conv, 0),
        .filters = fr_cpu_matrix_layout(lowering->target, K, conv->out_channels),
        .window = conv->window,
        .channels = conv->in_channels,
        .taps = conv->taps,
        .image_inputs = fr_shape_span(in, 2, in->rank),
        .image_outputs = fr_shape_span(out, 2, out->rank),
        .pixels = fr_shape_count(out) / conv->out_channels,
        .max_block_pixels = lowering->target->blocking->winograd.repair_pixels,
        .input_stride = input_stride,
        .output_stride = output_stride,
        .bias = conv->fusion.bias,
        .input = fr_cpu_use(lowering, input),
        .output = fr_cpu_use(lowering, output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    const void *inverse_norms;
    FR_TRY(fr_cpu_prepare(lowering, weight, fr_cpu_matrix_recipe("inverse norms", 0, &repair->source),
                          fr_round_up(conv->out_channels, CPU_MAX_LANES) * (int64_t)sizeof(float), fill_inverse_norms,
                          repair, &inverse_norms));
    repair->inverse_norms = inverse_norms;
    // The forms of a constant that came from the signature belong to the plan, which a run cannot add to.
    if (fr_key_equal(weight->key, (fr_key){0})) FR_TRY(fr_cpu_pack_weight(lowering, &repair->source, &repair->filters));
    FR_TRY(fr_cpu_temporary(lowering, repair->pixels, &repair->marks));
    FR_TRY(fr_cpu_temporary(lowering, repair->pixels * (int64_t)sizeof(int64_t), &repair->marked));
    return fr_cpu_temporary(lowering, lowering->threads * block_floats(repair) * (int64_t)sizeof(float),
                            &repair->workspace);
}
