// Fusing the nodes after MatMulInteger or ConvInteger into its step: those that dequantise the sums, a residual, an
// activation, and the QuantizeLinear that makes bytes again. kernels/requantise.h has the arithmetic.
#ifndef CPU_CONVERTERS_INTEGER_FUSION_H
#define CPU_CONVERTERS_INTEGER_FUSION_H

#include "cpu/epilogue.h"
#include "cpu/kernels/requantise.h"

typedef struct cpu_integer_fusion {
    cpu_requantise terms; // as far as they are constants
    cpu_fusion fusion;
    const int32_t *int_bias; // or NULL
    const fr_edge *factor;   // a computed scale, for all columns or for each, and perhaps each image; or NULL
    // A view that is not needed has no buffer. `zero` is the zero point of the node's first input.
    fr_view zero, factors, addend, output;
} cpu_integer_fusion;

// Absorbs the nodes up to the one that scales the sums. If that sets `factor`, the caller absorbs the Mul that makes
// the fusion's result, and goes on when lowering reaches it.
fr_status fr_cpu_start_integer_fusion(cpu_lowering *lowering, const fr_node *node, cpu_integer_fusion *fused);
// Absorbs the rest, and gets the views.
fr_status fr_cpu_finish_integer_fusion(cpu_lowering *lowering, const fr_node *node, cpu_integer_fusion *fused);

// ---- For the steps, in integer_output.c ----

// A step's description, with its arithmetic and traffic.
cpu_step_info fr_cpu_integer_info(const fr_node *node, const cpu_integer_fusion *fused, const char *kind,
                                  cpu_step_fn run, size_t params_size);

// The part of a fusion that a step keeps.
typedef struct cpu_planned_requantise {
    cpu_requantise terms;
    cpu_ref residual, addend, output;
    cpu_ref factor, scale; // a computed factor, and scratch memory for its product with the constant scale
    int64_t factor_step, columns;
    int64_t factor_rows; // above 1 if each image has factors of its own, whose scales then follow each other
} cpu_planned_requantise;

// Plans the epilogue of the step that was added last.
fr_status fr_cpu_plan_requantise(cpu_lowering *lowering, const cpu_integer_fusion *fused,
                                 cpu_planned_requantise *planned);
// A step calls the first once in each run, and then the second wherever it needs the kernels' arguments.
void fr_cpu_apply_factor(const cpu_planned_requantise *planned, const cpu_context *context);
cpu_requantise fr_cpu_requantise_at(const cpu_planned_requantise *planned, const cpu_context *context);

#endif
