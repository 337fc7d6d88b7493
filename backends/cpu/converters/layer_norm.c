// LayerNormalization and RMSNormalization.
#include "cpu/converters/converters.h"
#include "cpu/converters/lowbit.h"
#include "cpu/kernels/normalise.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/program.h"
#include "cpu/slices.h"
#include "ops/parameters.h"
#include "ops/rules.h"

typedef struct layer_norm_step {
    cpu_ref source, target, scale, bias;
    cpu_slices slices;
    float epsilon;
    bool centred, is_double;
} layer_norm_step;

static void run_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const layer_norm_step *step = params;
    const cpu_tiling *tiling = &step->slices.tiling;
    cpu_norm_rows rows = {.length = step->slices.along.size,
                          .scale = cpu_at(context, step->scale),
                          .bias = cpu_at(context, step->bias),
                          .source_stride = tiling->columns.strides[0],
                          .target_stride = tiling->columns.strides[1],
                          .epsilon = step->epsilon,
                          .centred = step->centred,
                          .is_double = step->is_double};
    const int64_t size = step->is_double ? sizeof(double) : sizeof(float);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        rows.rows = tile.columns;
        rows.source = (const char *)cpu_at(context, step->source) + cpu_tile_offset(&tile, tiling, 0) * size;
        rows.target = (char *)cpu_at(context, step->target) + cpu_tile_offset(&tile, tiling, 1) * size;
        context->target->isa.normalise->rows(&rows);
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    enum { ELEMENT_COST = 4 }; // see fr_cpu_parallel
    fr_cpu_slices_run(&((const layer_norm_step *)params)->slices, context, ELEMENT_COST, run_tiles, params);
    return NULL;
}

// `scale` and `bias` may be NULL.
static fr_status add_step(cpu_lowering *lowering, const fr_node *node, const fr_view views[2], const cpu_slices *slices,
                          const fr_view *scale, const fr_view *bias) {
    bool centred = fr_node_is(node, OP_LayerNormalization);
    layer_norm_step *step =
        fr_cpu_add_node_step(lowering, node, centred ? "layer_norm" : "rms_norm", run, sizeof *step);
    FR_NEED(step);
    step->source = fr_cpu_use(lowering, &views[0]);
    step->target = fr_cpu_use(lowering, &views[1]);
    if (scale) step->scale = fr_cpu_use(lowering, scale);
    if (bias) step->bias = fr_cpu_use(lowering, bias);
    step->slices = *slices;
    fr_cpu_follow_tiles(lowering, &step->slices.tiling, (const fr_view *[]){NULL, &views[1]});
    step->epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
    step->centred = centred;
    step->is_double = views[0].dtype == FERRULE_FLOAT64;
    return NULL;
}

// Whether the input has one element for each place in a row, and so is the same for all rows.
static bool fills_one_row(const fr_edge *edge, const fr_shape *shape, int axis) {
    if (!edge) return true;
    for (int i = 1; i <= edge->shape.rank; i++)
        if (edge->shape.dims[edge->shape.rank - i] != (shape->rank - i < axis ? 1 : shape->dims[shape->rank - i]))
            return false;
    return fr_shape_count(&edge->shape) == fr_shape_span(shape, axis, shape->rank);
}

// A scale or bias of any other shape is applied in a pass of its own.
static fr_status convert_in_two(cpu_lowering *lowering, const fr_node *node, int axis) {
    const fr_shape *shape = &node->inputs[0]->shape;
    fr_view views[2], terms[2], result;
    cpu_slices slices;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &views[0]));
    FR_TRY(fr_cpu_new_view(lowering, views[0].dtype, shape, NULL, &views[1]));
    fr_cpu_pack_like(lowering, &views[0], &views[1]);
    fr_cpu_slices_plan(lowering, &slices, views, 2, axis, shape->rank);
    FR_TRY(add_step(lowering, node, views, &slices, NULL, NULL));

    cpu_program program;
    fr_cpu_program_start(&program, shape);
    int value = fr_cpu_program_input(&program, &views[1]);
    for (int i = 0; i < 2 && fr_node_input(node, i + 1); i++) {
        FR_TRY(fr_cpu_view(lowering, node->inputs[i + 1], &terms[i]));
        value = cpu_program_binary(&program, i ? CPU_OP_ADD : CPU_OP_MULTIPLY, value,
                                   fr_cpu_program_input(&program, &terms[i]));
    }
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    fr_cpu_program_output(&program, value, &result);
    return fr_cpu_program_add_step(lowering, node, "elementwise", &program);
}

// If `result` is read only by a node of type `op`, whose other operand is ready and is the same for all rows, absorbs
// that node and returns the operand.
static const fr_edge *absorb_term(cpu_lowering *lowering, fr_opcode op, int axis, const fr_edge **result) {
    const fr_node *reader = fr_cpu_sole_reader(lowering, *result);
    if (!fr_node_is(reader, op) || fr_broadcasts_by_axis(reader)) return NULL;
    const fr_edge *term = reader->inputs[reader->inputs[0] == *result];
    if (!fr_cpu_is_ready(lowering, term) || term->shape.rank > (*result)->shape.rank ||
        !fills_one_row(term, &(*result)->shape, axis))
        return NULL;
    fr_cpu_absorb(lowering, reader);
    *result = reader->outputs[0];
    return term;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *scale = node->inputs[1], *bias = fr_node_input(node, 2), *result = node->outputs[0];
    const ferrule_dtype dtype = node->inputs[0]->type.dtype;
    bool is_one_type = scale->type.dtype == dtype && (!bias || bias->type.dtype == dtype);
    if (!is_one_type || !fr_cpu_needs_first_output_only(node)) return fr_cpu_generic_step(lowering, node);
    const fr_shape *shape = &node->inputs[0]->shape;
    int axis = 0;
    double number;
    FR_TRY(fr_node_axis(node, -1, shape->rank, &axis));
    if (fr_edge_scalar(scale, &number) && number == 1) scale = NULL;
    if (!fills_one_row(scale, shape, axis) || !fills_one_row(bias, shape, axis))
        return convert_in_two(lowering, node, axis);
    if (!scale && !bias) scale = absorb_term(lowering, OP_Mul, axis, &result);
    if (!bias) bias = absorb_term(lowering, OP_Add, axis, &result);

    fr_view views[2], scale_view, bias_view;
    cpu_slices slices;
    if (scale) FR_TRY(fr_cpu_dense_view(lowering, scale, NULL, &scale_view));
    if (bias) FR_TRY(fr_cpu_dense_view(lowering, bias, NULL, &bias_view));
    if (dtype == FERRULE_FLOAT32 && axis == shape->rank - 1 && fr_cpu_is_only_rounded(lowering, result))
        return fr_cpu_lower_norm_into_lowbit(lowering, node, scale ? &scale_view : NULL, bias ? &bias_view : NULL,
                                             result);
    FR_TRY(fr_cpu_slices_views(lowering, node->inputs[0], result, axis, shape->rank, false, views, &slices));
    return add_step(lowering, node, views, &slices, scale ? &scale_view : NULL, bias ? &bias_view : NULL);
}

CPU_CONVERTER(layer_norm, FR_OPS(LayerNormalization, RMSNormalization), FR_FLOATS, convert);
