// The float32 filters of Winograd's square tiles: transformed, and packed as one matrix for each position.
#include <string.h>

#include "cpu/converters/conv.h"
#include "cpu/kernels/winograd.h"
#include "cpu/weight_pieces.h"

#define TAPS (3 * 3)

typedef struct filter_transform {
    const ferrule_device *device;
    const cpu_conv *conv;
    cpu_matrix layout;
    int side;
    double rows[CPU_WINOGRAD_MAX_SIDE][3];
    float *panels;
} filter_transform;

// Row i evaluates the filter as a polynomial at point i, and divides by the product of that point's distances to the
// others.
void fr_cpu_winograd_rows(int positions, double rows[][3]) {
    const double near = positions == 4 ? 1 : CPU_WINOGRAD_NEAR,
                 points[] = {0, near, -near, CPU_WINOGRAD_FAR, -CPU_WINOGRAD_FAR};
    for (int i = 0; i < positions - 1; i++) {
        double distances = 1;
        for (int j = 0; j < positions - 1; j++) distances *= j == i ? 1 : points[i] - points[j];
        rows[i][0] = 1 / distances;
        rows[i][1] = points[i] / distances;
        rows[i][2] = points[i] * points[i] / distances;
    }
    memcpy(rows[positions - 1], (double[]){0, 0, 1}, sizeof *rows); // at infinity
}

static void transform_filter(const filter_transform *job, const float filter[TAPS], double scale, float *target,
                             int64_t position_stride) {
    for (int y = 0; y < job->side; y++) {
        const double *down = job->rows[y];
        double line[3];
        for (int i = 0; i < 3; i++)
            line[i] = scale * (down[0] * filter[i] + down[1] * filter[3 + i] + down[2] * filter[6 + i]);
        for (int x = 0; x < job->side; x++, target += position_stride)
            *target = (float)(job->rows[x][0] * line[0] + job->rows[x][1] * line[1] + job->rows[x][2] * line[2]);
    }
}

// Transforms the filters of one panel. The positions are often a power of two apart, and scattered stores to them would
// fall in the same cache sets. So whole rows are built on the stack and then copied.
static void transform_panel(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)count;
    const filter_transform *job = context;
    const float *scale = job->conv->fusion.scale;
    cpu_panel panel = fr_cpu_panel(&job->layout, piece);
    int64_t K = job->layout.K, position_stride = fr_cpu_matrix_bytes(&job->layout) / (int64_t)sizeof(float);
    float staged[CPU_WINOGRAD_MAX_SIDE * CPU_WINOGRAD_MAX_SIDE][CPU_MAX_PANEL_WIDTH];
    for (int64_t k = 0; k < K; k++) {
        for (int64_t n = 0; n < panel.N; n++)
            transform_filter(job, (const float *)elements + (n * K + k) * TAPS, scale ? scale[panel.first + n] : 1,
                             &staged[0][n], CPU_MAX_PANEL_WIDTH);
        for (int position = 0; position < job->side * job->side; position++)
            memcpy(job->panels + position * position_stride + panel.offset + k * panel.width, staged[position],
                   panel.N * sizeof(float));
    }
}

static fr_status fill_filters(const void *context, void *bytes) {
    filter_transform job = *(const filter_transform *)context;
    job.panels = bytes;
    fr_cpu_winograd_rows(job.side, job.rows);
    int64_t filter = job.layout.K * TAPS;
    cpu_weight_pieces pieces = {.weight = job.conv->node->inputs[1]->weight,
                                .count = job.layout.N * filter,
                                .piece = job.layout.panel_width * filter,
                                .widen = true,
                                .visit = transform_panel,
                                .context = &job};
    return fr_cpu_visit_weight(job.device, &pieces);
}

// Layers with many channels have small images, so their few tiles wait for the filters to come from memory. Panels of
// half the width stay in L1, and two tall GEMM tiles prefetch the whole of the next one.
static cpu_matrix lay_out_filters(const cpu_target *target, const cpu_conv *conv) {
    cpu_matrix filters = fr_cpu_matrix_layout(target, conv->in_channels, conv->out_channels);
    if (filters.panel_width == CPU_MAX_PANEL_WIDTH &&
        filters.K * filters.N >= target->blocking->winograd.streamed_weights)
        filters.panel_width /= 2;
    return filters;
}

static fr_key recipe_of(const cpu_conv *conv, int size) {
    return fr_key_int(fr_cpu_recipe("winograd", size, conv->fusion.scale, conv->out_channels), conv->in_channels);
}

bool fr_cpu_may_prepare_winograd(const cpu_lowering *lowering, const cpu_conv *conv, int size) {
    return fr_cpu_may_prepare(lowering, conv->node->inputs[1]->weight, recipe_of(conv, size));
}

fr_status fr_cpu_prepare_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size, cpu_matrix *filters) {
    *filters = lay_out_filters(lowering->target, conv);
    filter_transform job = {lowering->device, conv, *filters, size + 2};
    return fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe_of(conv, size),
                          job.side * job.side * fr_cpu_matrix_bytes(filters), fill_filters, &job, &filters->panels);
}
