// CDist, and the one-against-one operators that a support vector classifier expands to.
#include "cpu/kernels/pairwise.h"

#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/weight_pieces.h"
#include "ops/loops.h"
#include "ops/op.h"

// The rows of a task, which stay in the cache while panels pass.
#define TASK_ROWS 32

// ---- CDist ----

typedef struct distance_step {
    int64_t rows, columns, features, element_bytes, panel_width;
    bool takes_root;
    cpu_ref a, b, result, panels;
    const void *prepared; // the panels, if b is a constant
} distance_step;

static int64_t panel_count(const distance_step *step) {
    return fr_ceil_div(step->columns, step->panel_width);
}

static int64_t panel_bytes(const distance_step *step) {
    return step->features * step->panel_width * step->element_bytes;
}

// Each row of b becomes a column of a panel.
static void pack(const distance_step *step, const char *b, char *panels) {
    int64_t size = step->element_bytes, width = step->panel_width;
    memset(panels + (panel_count(step) - 1) * panel_bytes(step), 0, (size_t)panel_bytes(step));
    for (int64_t j = 0; j < step->columns; j++)
        fr_copy_run(panels + j / width * panel_bytes(step) + j % width * size, width, b + j * step->features * size, 1,
                    step->features, (size_t)size);
}

typedef struct packing {
    const distance_step *step;
    const fr_weight *weight;
} packing;

static fr_status fill_panels(const void *context, void *bytes) {
    const packing *work = context;
    ferrule_value *b;
    FR_TRY(ferrule_weight_load(work->weight, &b));
    pack(work->step, b->tensor.data, bytes);
    ferrule_value_release(b);
    return NULL;
}

// An item is one panel for TASK_ROWS rows.
static void measure(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const distance_step *step = params;
    const cpu_pairwise_kernels *kernels = context->target->isa.pairwise;
    const char *a = cpu_at(context, step->a), *panels = step->prepared ? step->prepared : cpu_at(context, step->panels);
    char *result = cpu_at(context, step->result);
    int64_t size = step->element_bytes, count = panel_count(step);
    for (int64_t item = begin; item < end; item++) {
        int64_t row = item / count * TASK_ROWS, column = item % count * step->panel_width;
        cpu_distances task = {.rows = fr_min(TASK_ROWS, step->rows - row),
                              .columns = fr_min(step->panel_width, step->columns - column),
                              .features = step->features,
                              .a = a + row * step->features * size,
                              .panel = panels + item % count * panel_bytes(step),
                              .a_stride = step->features,
                              .result = result + (row * step->columns + column) * size,
                              .result_stride = step->columns,
                              .takes_root = step->takes_root};
        (size == sizeof(float) ? kernels->distances_f32 : kernels->distances_f64)(&task);
    }
}

static fr_status run_distances(const void *params, const cpu_context *context) {
    const distance_step *step = params;
    if (!step->prepared) pack(step, cpu_at(context, step->b), cpu_at(context, step->panels));
    int64_t cost = fr_min(TASK_ROWS, step->rows) * step->panel_width * (1 + step->features / CPU_MULTIPLIES_PER_COST);
    fr_cpu_parallel(context, fr_ceil_div(step->rows, TASK_ROWS) * panel_count(step), cost, measure, step);
    return NULL;
}

static fr_status convert_distances(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *points = node->inputs[1];
    fr_view a, b, result;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &a));
    int64_t size = (int64_t)ferrule_dtype_size(a.dtype);
    distance_step settings = {a.shape.dims[0], points->shape.dims[0], a.shape.dims[1], size,
                              CPU_DISTANCE_VECTORS * (int64_t)lowering->target->isa.lanes * 4 / size};
    settings.takes_root = !strcmp(ferrule_node_string(node, "metric", ""), "euclidean");
    int64_t packed_bytes = panel_count(&settings) * panel_bytes(&settings);
    if (points->weight)
        FR_TRY(fr_cpu_prepare(lowering, points->weight, fr_cpu_recipe("distance panels", settings.panel_width, NULL, 0),
                              packed_bytes, fill_panels, &(packing){&settings, points->weight}, &settings.prepared));
    else
        FR_TRY(fr_cpu_dense_view(lowering, points, NULL, &b));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    double bytes = (double)(packed_bytes + size * (fr_shape_count(&a.shape) + fr_shape_count(&result.shape)));
    distance_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "distances", run_distances, sizeof *step, node->flops, bytes});
    FR_NEED(step);
    *step = settings;
    step->a = fr_cpu_use(lowering, &a);
    step->result = fr_cpu_use(lowering, &result);
    if (points->weight) return NULL;
    step->b = fr_cpu_use(lowering, &b);
    return fr_cpu_temporary(lowering, packed_bytes, &step->panels);
}

// ---- One against one ----

typedef struct pairs_step {
    int64_t rows, classes, pairs, result_row_bytes;
    bool votes;
    cpu_ref input, result;
    const cpu_thread_scratch *scratch;
} pairs_step;

static void combine(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const pairs_step *step = params;
    int64_t first = begin * TASK_ROWS;
    cpu_pairs task = {fr_min(end * TASK_ROWS, step->rows) - first, step->classes,
                      (const float *)cpu_at(context, step->input) + first * step->pairs,
                      (char *)cpu_at(context, step->result) + first * step->result_row_bytes,
                      cpu_scratch_at(context, step->scratch, thread)};
    (step->votes ? context->target->isa.pairwise->vote : context->target->isa.pairwise->couple)(&task);
}

static fr_status run_pairs(const void *params, const cpu_context *context) {
    const pairs_step *step = params;
    int64_t cost = TASK_ROWS * step->pairs * (step->votes ? 4 : 16);
    fr_cpu_parallel(context, fr_ceil_div(step->rows, TASK_ROWS), cost, combine, step);
    return NULL;
}

static fr_status convert_pairs(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view input, result;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &input));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    bool votes = fr_node_is(node, OP_INNER_PairwiseVote);
    int64_t classes = ferrule_node_int(node, "classes", 0), vector_bytes = (int64_t)lowering->target->isa.lanes * 4;
    pairs_step *step = fr_cpu_add_step(
        lowering, &(cpu_step_info){node, votes ? "vote" : "coupling", run_pairs, sizeof *step, node->flops});
    FR_NEED(step);
    *step = (pairs_step){input.shape.dims[0], classes, input.shape.dims[1],
                         votes ? (int64_t)sizeof(int64_t) : classes * (int64_t)sizeof(float), votes};
    step->input = fr_cpu_use(lowering, &input);
    step->result = fr_cpu_use(lowering, &result);
    return fr_cpu_thread_scratch(lowering, classes * (votes ? 1 : classes + 2) * vector_bytes, &step->scratch);
}

CPU_CONVERTER(distances, FR_OPS(MS_CDist), FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64),
              convert_distances, .domain = FR_MICROSOFT);
CPU_CONVERTER(one_against_one, FR_OPS(INNER_PairwiseVote, INNER_PairwiseCoupling), FERRULE_BIT(FERRULE_FLOAT32),
              convert_pairs, .domain = FR_INNER);
