// The filters of Winograd's F(2x2, 3x3) and F(2, 3), packed for the block-scaled GEMM.
//
// Larger tiles are not scaled. Their errors are up to 1.7 times float16's on trained weights, and an output would share
// a scale with inputs that it does not depend on. In a tile of side 2, each output sums only those positions that come
// from its own window.
#include "cpu/converters/conv_scaled.h"
#include "cpu/weight_pieces.h"

#define MAX_MIXED 9
#define SIDE 4
// A transform mixes the taps, so the GEMM cannot tell where a large input meets a zero. The weights do not suit if more
// than one in this many is a zero beside other taps, as in a pruned layer.
#define WEIGHTS_PER_ZERO 64

typedef struct filter_job {
    const ferrule_device *device;
    const cpu_conv *conv;
    int positions, mixed; // a position is a sum of this many taps,
    int64_t spacing;      // which are this far apart in a filter
    cpu_scaled_matrix layout;
    const float *weights;
    char *forms;
    fr_status *failures; // for each position
} filter_job;

// The prepared bytes start with a line that says whether the weights suit. A packed form for each position follows.
static int64_t form_at(const cpu_scaled_matrix *layout, int64_t position) {
    return FR_ALIGNMENT + cpu_scaled_forms_bytes(layout, position);
}

static bool has_few_zeros(const float *weights, int64_t filters, int64_t taps) {
    int64_t found = 0;
    for (int64_t i = 0; i < filters; i++, weights += taps) {
        int64_t zeros = 0;
        for (int64_t tap = 0; tap < taps; tap++) zeros += weights[tap] == 0;
        if (zeros < taps) found += zeros;
    }
    return found * WEIGHTS_PER_ZERO <= filters * taps;
}

// Adds a share of one tap of each filter.
static void add_tap(float *values, int64_t count, const float *tap, int64_t taps, float share) {
    for (int64_t i = 0; share != 0 && i < count; i++) values[i] += share * tap[i * taps];
}

// The transform's factors are 0, 1/2 and 1 with either sign, so float32 sums add no error that matters beside int16's.
static fr_status pack_position(const filter_job *job, int64_t position) {
    const int64_t K = job->conv->in_channels, count = K * job->conv->out_channels, runs = job->layout.runs;
    const int64_t taps = job->conv->taps;
    double rows[SIDE][3];
    fr_cpu_winograd_rows(SIDE, rows);
    float *values = fr_alloc((size_t)(runs * count), sizeof *values);
    FR_NEED(values);
    for (int64_t filter = 0; filter < count; filter += K) {
        for (int64_t run = 0; run < runs; run++) {
            const int64_t first = filter * taps + run / job->spacing * job->mixed * job->spacing + run % job->spacing;
            for (int i = 0; i < job->mixed; i++) {
                double share =
                    rows[position % SIDE][i % 3] * (job->mixed == MAX_MIXED ? rows[position / SIDE][i / 3] : 1);
                add_tap(values + run * count + filter, K, job->weights + first + i * job->spacing, taps, (float)share);
            }
        }
    }
    const cpu_float_matrix source = {values, count, 1, K, job->conv->fusion.scale};
    fr_status status = fr_cpu_fill_scaled_form(&job->layout, &source, job->forms + form_at(&job->layout, position));
    fr_free(values);
    return status;
}

static void pack_task(const void *context, int64_t position, int thread) {
    (void)thread;
    const filter_job *job = context;
    job->failures[position] = pack_position(job, position);
}

static fr_status fill_positions(const void *context, void *bytes) {
    filter_job job = *(const filter_job *)context;
    fr_status failures[CPU_SQUARE_POSITIONS] = {0}, status = NULL;
    ferrule_value *loaded;
    FR_TRY(ferrule_weight_load(job.conv->node->inputs[1]->weight, &loaded));
    job.weights = loaded->tensor.data;
    job.forms = bytes;
    job.failures = failures;
    job.forms[0] = (char)has_few_zeros(job.weights, job.conv->in_channels * job.conv->out_channels, job.conv->taps);
    if (job.forms[0]) fr_pool_for(job.device->pool, job.device->settings->threads, job.positions, pack_task, &job);
    ferrule_value_release(loaded);
    for (int i = 0; i < job.positions; i++) {
        if (status)
            ferrule_status_free(failures[i]);
        else
            status = failures[i];
    }
    return status;
}

fr_status fr_cpu_prepare_scaled_winograd(cpu_lowering *lowering, const cpu_conv *conv, int axis,
                                         const cpu_scaled_matrix **positions) {
    *positions = NULL;
    filter_job job = {lowering->device, conv, axis < 0 ? CPU_SQUARE_POSITIONS : CPU_PAIR_POSITIONS,
                      axis < 0 ? MAX_MIXED : 3, 1};
    for (int i = axis + 1; axis >= 0 && i < conv->window.rank; i++) job.spacing *= conv->window.kernel[i];
    job.layout =
        fr_cpu_layer_layout(lowering, conv->node, conv->taps / job.mixed, conv->in_channels, conv->out_channels);
    const cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    const int64_t form[] = {job.spacing, job.layout.format->depth, job.layout.format->block};
    const fr_key recipe = fr_key_bytes(fr_cpu_matrix_recipe("scaled winograd", job.mixed, &source), form, sizeof form);
    const void *bytes;
    FR_TRY(fr_cpu_prepare(lowering, source.weight, recipe, form_at(&job.layout, job.positions), fill_positions, &job,
                          &bytes));
    const char *forms = bytes;
    if (!forms[0]) return NULL;
    return fr_cpu_open_scaled_forms(lowering, &job.layout, forms + form_at(&job.layout, 0), job.positions, positions);
}
