#include "cpu/converters/transposed_filters.h"

#include "base/map.h"
#include "cpu/converters/conv_scaled.h"
#include "cpu/weight_pieces.h"

typedef struct packing {
    const fr_weight *weight;
    const float *scale;
    int64_t groups, inputs, outputs, taps; // the middle two are in each group
    cpu_matrix matrix;
    const cpu_scaled_matrix *scaled; // the layout, if that is the form to make
} packing;

static bool is_depthwise(const packing *job) {
    return job->inputs == 1 && job->outputs == 1;
}

// Turns `rows` rows of [channels, taps] into [taps, channels].
static void taps_first(const float *source, int64_t rows, int64_t channels, int64_t taps, const float *scale,
                       float *target) {
    for (int64_t row = 0; row < rows; row++, source += channels * taps, target += channels * taps)
        for (int64_t tap = 0; tap < taps; tap++)
            for (int64_t c = 0; c < channels; c++)
                target[tap * channels + c] = source[c * taps + tap] * (scale ? scale[c] : 1);
}

static fr_status pack_groups(const packing *job, const float *weights, char *bytes) {
    const cpu_matrix *matrix = &job->matrix;
    float *turned = fr_alloc((size_t)(matrix->K * matrix->N), sizeof *turned);
    FR_NEED(turned);
    fr_status status = NULL;
    for (int64_t group = 0; !status && group < job->groups; group++) {
        taps_first(weights + group * matrix->K * matrix->N, matrix->K, job->outputs, job->taps,
                   job->scale ? job->scale + group * job->outputs : NULL, turned);
        if (job->scaled)
            status = fr_cpu_fill_scaled_form(job->scaled, &(cpu_float_matrix){turned, 0, matrix->N, 1},
                                             bytes + cpu_scaled_forms_bytes(job->scaled, group));
        for (int64_t panel = 0; !job->scaled && panel < fr_cpu_panel_count(matrix); panel++)
            fr_cpu_pack_panel(matrix, panel, turned, matrix->N, 1, NULL, bytes + group * fr_cpu_matrix_bytes(matrix));
    }
    fr_free(turned);
    return status;
}

static fr_status fill_filters(const void *context, void *bytes) {
    const packing *job = context;
    ferrule_value *loaded;
    FR_TRY(ferrule_weight_load(job->weight, &loaded));
    fr_status status = is_depthwise(job) ? NULL : pack_groups(job, loaded->tensor.data, bytes);
    if (is_depthwise(job)) taps_first(loaded->tensor.data, 1, job->groups, job->taps, job->scale, bytes);
    ferrule_value_release(loaded);
    return status;
}

static fr_status prepare(cpu_lowering *lowering, const packing *job, int64_t size, const void **bytes) {
    int64_t recipe[] = {job->groups, job->inputs, job->outputs, job->taps};
    fr_key key = fr_key_bytes(fr_name_key("transposed filter"), recipe, sizeof recipe);
    if (job->scale) key = fr_key_bytes(key, job->scale, (size_t)(job->groups * job->outputs) * sizeof *job->scale);
    if (job->scaled) key = fr_key_int(fr_key_int(key, job->scaled->format->depth), job->scaled->format->block);
    return fr_cpu_prepare(lowering, job->weight, key, size, fill_filters, job, bytes);
}

static fr_status try_scaled(cpu_lowering *lowering, const fr_node *node, packing job, cpu_transposed_filters *filters) {
    const cpu_scaled_matrix layout = fr_cpu_layer_layout(lowering, node, 1, job.matrix.K, job.matrix.N);
    const int64_t pixels = fr_shape_count(&node->inputs[0]->shape) / (job.groups * job.inputs);
    if (!fr_cpu_prefers_scaled_gemm(node, &layout, pixels)) return NULL;
    job.scaled = &layout;
    const void *forms;
    FR_TRY(prepare(lowering, &job, cpu_scaled_forms_bytes(&layout, job.groups), &forms));
    return fr_cpu_open_scaled_forms(lowering, &layout, forms, job.groups, &filters->scaled);
}

fr_status fr_cpu_prepare_transposed_filters(cpu_lowering *lowering, const fr_node *node, const float *scale,
                                            cpu_transposed_filters *filters) {
    const fr_shape *shape = &node->inputs[1]->shape;
    const int64_t groups = ferrule_node_int(node, "group", 1);
    packing job = {node->inputs[1]->weight, scale,          groups,
                   shape->dims[0] / groups, shape->dims[1], fr_shape_span(shape, 2, shape->rank)};
    job.matrix = fr_cpu_matrix_layout(lowering->target, job.inputs, job.taps * job.outputs);
    *filters = (cpu_transposed_filters){job.matrix};
    FR_TRY(try_scaled(lowering, node, job, filters));
    if (filters->scaled) return NULL;
    int64_t group_bytes = is_depthwise(&job) ? job.taps * (int64_t)sizeof(float) : fr_cpu_matrix_bytes(&job.matrix);
    FR_TRY(prepare(lowering, &job, groups * group_bytes, &filters->matrix.panels));
    if (is_depthwise(&job)) filters->depthwise = filters->matrix.panels;
    return NULL;
}
