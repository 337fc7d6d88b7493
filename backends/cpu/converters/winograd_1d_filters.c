// Cutting a filter into parts, and transforming them.
#include "cpu/converters/winograd_1d_filters.h"

#include "base/numbers.h"
#include "cpu/weight_pieces.h"

// Counts the taps that are a stride apart, from tap `phase` on.
static int64_t taps_in_phase(const fr_window *window, int axis, int64_t phase) {
    return fr_ceil_div(window->kernel[axis] - phase, window->stride[axis]);
}

static int64_t parts_of_at_least(const cpu_conv *conv, int axis, int taps) {
    const fr_window *window = &conv->window;
    int64_t groups = 0;
    for (int64_t phase = 0; phase < fr_min(window->stride[axis], window->kernel[axis]); phase++)
        groups += (taps_in_phase(window, axis, phase) + 3 - taps) / 3;
    return groups * (conv->taps / window->kernel[axis]);
}

// Counts the parts that are not 0 at a position. The first position depends only on a group's first tap, and the last
// only on its third. A group of one puts its tap in the middle, so it is 0 at both.
static int64_t parts_at(const cpu_conv *conv, int axis, int position) {
    return parts_of_at_least(conv, axis, position == 0 ? 2 : position == CPU_WINOGRAD_1D_POSITIONS - 1 ? 3 : 1);
}

int64_t fr_cpu_filter_part_count(const cpu_conv *conv, int axis) {
    return parts_of_at_least(conv, axis, 1);
}

int64_t fr_cpu_winograd_1d_multiplies(const cpu_conv *conv, int axis) {
    int64_t products = 0;
    for (int position = 0; position < CPU_WINOGRAD_1D_POSITIONS; position++) products += parts_at(conv, axis, position);
    return products;
}

// Adds a group's parts, and returns their end.
static cpu_filter_part *add_group(const cpu_conv *conv, int axis, int64_t first_tap, int count, cpu_filter_part *part) {
    const fr_window *window = &conv->window;
    int before = count == 1;
    for (int64_t other = 0; other < conv->taps / window->kernel[axis]; other++, part++) {
        int64_t rest = other, flat = 0, span = 1, spacing = 0;
        for (int i = window->rank - 1; i >= 0; span *= window->kernel[i--]) {
            int64_t tap = i == axis ? first_tap - before * window->stride[i] : rest % window->kernel[i];
            if (i == axis) spacing = span * window->stride[i];
            if (i != axis) rest /= window->kernel[i];
            part->offset[i] = tap * window->dilation[i] - window->pad_begin[i];
            flat += tap * span;
        }
        for (int i = 0; i < 3; i++) part->taps[i] = i >= before && i < before + count ? flat + i * spacing : -1;
    }
    return part;
}

static void list_parts(const cpu_conv *conv, int axis, cpu_filter_part *parts) {
    int64_t stride = conv->window.stride[axis];
    for (int count = 3; count > 0; count--) {
        for (int64_t phase = 0; phase < fr_min(stride, conv->window.kernel[axis]); phase++) {
            int64_t taps = taps_in_phase(&conv->window, axis, phase);
            for (int64_t first = 0; first < taps; first += 3)
                if (fr_min(3, taps - first) == count)
                    parts = add_group(conv, axis, phase + first * stride, count, parts);
        }
    }
}

typedef struct filter_transform {
    const ferrule_device *device;
    const cpu_conv *conv;
    const cpu_winograd_1d_filters *filters;
    double rows[CPU_WINOGRAD_1D_POSITIONS][3];
    float *panels;
} filter_transform;

// Transforms one panel's `filters` for one position, whose row of the transform is `row`, into `target`.
static void transform_matrix(const filter_transform *job, const cpu_filter_part *parts, const double row[3], int64_t K,
                             const float *filters, const cpu_panel *panel, float *target) {
    const cpu_conv *conv = job->conv;
    const float *scale = conv->fusion.scale;
    for (int64_t k = 0; k < K; k++) {
        const int64_t *taps = parts[k / conv->in_channels].taps;
        const float *filter = filters + k % conv->in_channels * conv->taps;
        for (int64_t n = 0; n < panel->N; n++, filter += conv->in_channels * conv->taps) {
            double sum = 0;
            for (int i = 0; i < 3; i++) sum += taps[i] < 0 ? 0 : row[i] * filter[taps[i]];
            target[k * panel->width + n] = (float)(sum * (scale ? scale[panel->first + n] : 1));
        }
    }
}

static void transform_panel(const void *context, int64_t piece, const void *elements, int64_t count) {
    (void)count;
    const filter_transform *job = context;
    const cpu_winograd_1d_filters *filters = job->filters;
    float *target = job->panels;
    for (int64_t i = 0; i < filters->chunks * CPU_WINOGRAD_1D_POSITIONS; i++) {
        const cpu_matrix *matrix = &filters->matrices[i];
        cpu_panel panel = fr_cpu_panel(matrix, piece);
        transform_matrix(job, filters->parts + i / CPU_WINOGRAD_1D_POSITIONS * filters->chunk_parts,
                         job->rows[i % CPU_WINOGRAD_1D_POSITIONS], matrix->K, elements, &panel, target + panel.offset);
        target += fr_cpu_matrix_bytes(matrix) / (int64_t)sizeof(float);
    }
}

static fr_status fill_filters(const void *context, void *bytes) {
    filter_transform job = *(const filter_transform *)context;
    job.panels = bytes;
    fr_cpu_winograd_rows(CPU_WINOGRAD_1D_POSITIONS, job.rows);
    int64_t filter = job.conv->in_channels * job.conv->taps;
    cpu_weight_pieces pieces = {.weight = job.conv->node->inputs[1]->weight,
                                .count = job.conv->out_channels * filter,
                                .piece = job.filters->matrices[0].panel_width * filter,
                                .widen = true,
                                .visit = transform_panel,
                                .context = &job};
    return fr_cpu_visit_weight(job.device, &pieces);
}

static fr_key recipe_of(const cpu_conv *conv, int axis) {
    fr_key recipe = fr_cpu_recipe("winograd 1d", axis, conv->fusion.scale, conv->out_channels);
    recipe = fr_key_int(fr_key_int(recipe, conv->in_channels), conv->window.stride[axis]);
    return fr_key_bytes(recipe, conv->window.kernel, conv->window.rank * sizeof *conv->window.kernel);
}

bool fr_cpu_may_prepare_winograd_1d(const cpu_lowering *lowering, const cpu_conv *conv, int axis) {
    return fr_cpu_may_prepare(lowering, conv->node->inputs[1]->weight, recipe_of(conv, axis));
}

fr_status fr_cpu_prepare_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis,
                                     cpu_winograd_1d_filters *filters) {
    *filters = (cpu_winograd_1d_filters){.part_count = fr_cpu_filter_part_count(conv, axis)};
    filters->chunks = fr_ceil_div(filters->part_count,
                                  fr_max(1, lowering->target->blocking->winograd_1d.chunk_k / conv->in_channels));
    filters->chunk_parts = fr_ceil_div(filters->part_count, filters->chunks);
    int64_t count = filters->chunks * CPU_WINOGRAD_1D_POSITIONS;
    cpu_filter_part *parts = fr_arena_alloc(lowering->arena, filters->part_count, sizeof *parts);
    cpu_matrix *matrices = fr_arena_alloc(lowering->arena, count, sizeof *matrices);
    FR_NEED(filters->parts = parts);
    FR_NEED(filters->matrices = matrices);
    list_parts(conv, axis, parts);
    for (int64_t i = 0; i < count; i++) {
        int64_t left = parts_at(conv, axis, (int)(i % CPU_WINOGRAD_1D_POSITIONS)) -
                       i / CPU_WINOGRAD_1D_POSITIONS * filters->chunk_parts;
        matrices[i] = fr_cpu_matrix_layout(
            lowering->target, fr_clamp(left, 0, filters->chunk_parts) * conv->in_channels, conv->out_channels);
        filters->bytes += fr_cpu_matrix_bytes(&matrices[i]);
    }
    const void *panels;
    FR_TRY(fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe_of(conv, axis), filters->bytes, fill_filters,
                          &(filter_transform){lowering->device, conv, filters}, &panels));
    for (int64_t i = 0; i < count; i++) {
        matrices[i].panels = panels;
        panels = (const char *)panels + fr_cpu_matrix_bytes(&matrices[i]);
    }
    return NULL;
}
