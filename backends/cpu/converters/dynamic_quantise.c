// DynamicQuantizeLinear: one step finds the scale and zero point, and an element-wise one applies them.
#include "cpu/converters/converters.h"
#include "cpu/kernels/reduce.h"
#include "cpu/layout.h"
#include "cpu/program.h"
#include "ops/nn/quantise.h"

typedef struct min_max_step {
    cpu_ref source, scale, zero_point;
    cpu_ref extremes; // a pair for each part
    int64_t count, part_elements, parts;
} min_max_step;

static void measure_parts(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const min_max_step *step = params;
    for (int64_t part = begin; part < end; part++)
        context->target->isa.reduce->min_max((const float *)cpu_at(context, step->source) + part * step->part_elements,
                                             fr_min(step->part_elements, step->count - part * step->part_elements),
                                             (float *)cpu_at(context, step->extremes) + 2 * part);
}

static fr_status run(const void *params, const cpu_context *context) {
    const min_max_step *step = params;
    float extremes[2];
    fr_cpu_parallel(context, step->parts, step->part_elements, measure_parts, step);
    context->target->isa.reduce->min_max(cpu_at(context, step->extremes), 2 * step->parts, extremes);
    float scale = extremes[0] == extremes[1] ? 1 : (extremes[1] - extremes[0]) / UINT8_MAX;
    *(float *)cpu_at(context, step->scale) = scale;
    *(uint8_t *)cpu_at(context, step->zero_point) = (uint8_t)fr_quantise_value(-extremes[0] / scale, 0, FERRULE_UINT8);
    return NULL;
}

static fr_status scalar_output(cpu_lowering *lowering, const fr_edge *edge, ferrule_dtype dtype, fr_view *view) {
    FR_TRY(fr_cpu_new_view(lowering, dtype, &(fr_shape){0}, NULL, view));
    if (edge) fr_cpu_bind(lowering, edge, view);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view x, scale, zero_point, quantised;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &x));
    fr_order order = fr_view_order(&x);
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], &order, &x));
    FR_TRY(scalar_output(lowering, fr_node_output(node, 1), FERRULE_FLOAT32, &scale));
    FR_TRY(scalar_output(lowering, fr_node_output(node, 2), FERRULE_UINT8, &zero_point));
    min_max_step *step = fr_cpu_add_node_step(lowering, node, "extent", run, sizeof *step);
    FR_NEED(step);
    *step = (min_max_step){fr_cpu_use(lowering, &x), fr_cpu_use(lowering, &scale), fr_cpu_use(lowering, &zero_point),
                           .count = fr_shape_count(&x.shape),
                           .part_elements = lowering->target->blocking->reduce.tile_elements};
    step->parts = fr_ceil_div(step->count, step->part_elements);
    FR_TRY(fr_cpu_temporary(lowering, 2 * step->parts * (int64_t)sizeof(float), &step->extremes));
    if (!node->outputs[0]) return NULL;

    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &x, &quantised));
    cpu_program program;
    fr_cpu_program_start(&program, &x.shape);
    cpu_instruction quantise = {CPU_OP_QUANTISE, .beta = UINT8_MAX};
    const fr_view *operands[] = {&x, &scale, &zero_point};
    for (int i = 0; i < 3; i++) quantise.operands[i] = fr_cpu_program_input(&program, operands[i]);
    fr_cpu_program_output(&program, fr_cpu_program_emit(&program, quantise), &quantised);
    return fr_cpu_program_add_step(lowering, node, "elementwise", &program);
}

CPU_CONVERTER(dynamic_quantise, FR_OPS(DynamicQuantizeLinear), FERRULE_BIT(FERRULE_FLOAT32), convert);
