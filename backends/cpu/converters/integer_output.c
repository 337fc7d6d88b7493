// What every integer step does about its result.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/integer_fusion.h"

cpu_step_info fr_cpu_integer_info(const fr_node *node, const cpu_integer_fusion *fused, const char *kind,
                                  cpu_step_fn run, size_t params_size) {
    const double results = (double)fr_shape_count(&fused->output.shape);
    const double weights = (double)fr_shape_count(&node->inputs[1]->shape);
    const double bytes = weights + (double)fr_shape_count(&node->inputs[0]->shape) +
                         results * (double)(ferrule_dtype_size(fused->output.dtype) + (fused->addend.buffer != 0));
    const double flops = 2 * results * weights / (double)fused->fusion.channels;
    const bool was_chosen = node->choice.precision == FR_PRECISION_INT8;
    return (cpu_step_info){
        node, kind, run, params_size, flops, bytes, .precision = was_chosen ? FR_PRECISION_INT8 : FR_PRECISION_UNSET};
}

static cpu_ref use_if_present(cpu_lowering *lowering, const fr_view *view) {
    return view->buffer ? fr_cpu_use(lowering, view) : (cpu_ref){0};
}

fr_status fr_cpu_plan_requantise(cpu_lowering *lowering, const cpu_integer_fusion *fused,
                                 cpu_planned_requantise *planned) {
    const cpu_planned_epilogue epilogue = fr_cpu_plan_epilogue(lowering, &fused->fusion);
    *planned = (cpu_planned_requantise){
        .terms = fused->terms,
        .residual = epilogue.residual,
        .addend = use_if_present(lowering, &fused->addend),
        .output = fr_cpu_use(lowering, &fused->output),
        .factor = use_if_present(lowering, &fused->factors),
        .factor_step = fused->factor && fr_shape_count(&fused->factor->shape) > 1,
        .columns = fused->fusion.channels,
    };
    planned->terms.epilogue = epilogue.epilogue;
    if (!fused->factor) return NULL;
    planned->factor_rows = fr_ceil_div(fr_shape_count(&fused->factor->shape), planned->columns);
    const int64_t floats = planned->factor_rows * planned->columns + CPU_MAX_LANES;
    return fr_cpu_temporary(lowering, floats * (int64_t)sizeof(float), &planned->scale);
}

void fr_cpu_apply_factor(const cpu_planned_requantise *planned, const cpu_context *context) {
    const float *factor = cpu_at(context, planned->factor);
    float *scale = cpu_at(context, planned->scale);
    if (!factor) return;
    for (int64_t row = 0; row < planned->factor_rows; row++)
        for (int64_t n = 0; n < planned->columns; n++, factor += planned->factor_step)
            *scale++ = *factor * planned->terms.scale[n];
    memset(scale, 0, CPU_MAX_LANES * sizeof *scale);
}

cpu_requantise fr_cpu_requantise_at(const cpu_planned_requantise *planned, const cpu_context *context) {
    cpu_requantise terms = planned->terms;
    if (planned->scale.buffer) terms.scale = cpu_at(context, planned->scale);
    terms.epilogue.residual = cpu_at(context, planned->residual);
    terms.addend.bytes = cpu_at(context, planned->addend);
    terms.c = cpu_at(context, planned->output);
    return terms;
}
