// LRN: an element-wise step over shifted views of the input, padded along its channels.
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/program.h"

// A view of the input with `before` and `after` channels of zeros.
static fr_status pad_channels(cpu_lowering *lowering, const fr_node *node, const fr_view *x, int64_t before,
                              int64_t after, fr_view *padded) {
    fr_order order = fr_view_order(x);
    fr_shape shape = x->shape;
    shape.dims[1] += before + after;
    fr_view zero;
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_FLOAT32, &shape, &order, padded));
    FR_TRY(fr_cpu_scalar_view(lowering, FERRULE_FLOAT32, 0, &zero));
    zero = fr_view_broadcast(&zero, &shape);
    FR_TRY(fr_cpu_copy(lowering, node, &zero, padded));
    fr_view inside = fr_view_narrow(padded, 1, before, x->shape.dims[1]);
    return fr_cpu_copy(lowering, node, x, &inside);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    int64_t size = ferrule_node_int(node, "size", 1), centre = (size - 1) / 2;
    float alpha = ferrule_node_float(node, "alpha", 1e-4f), beta = ferrule_node_float(node, "beta", 0.75f);
    float bias = ferrule_node_float(node, "bias", 1);
    // The power is taken through a logarithm, which needs a positive base.
    if (size >= CPU_MAX_OPERANDS || !(alpha >= 0 && bias > 0 && beta != 0)) return fr_cpu_generic_step(lowering, node);
    fr_view x, padded, result;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &x));
    FR_TRY(pad_channels(lowering, node, &x, centre, size / 2, &padded));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &x, &result));

    cpu_program program;
    fr_cpu_program_start(&program, &x.shape);
    int sum = fr_cpu_program_constant(&program, 0), own = sum;
    for (int64_t i = 0; i < size; i++) {
        fr_view shifted = fr_view_narrow(&padded, 1, i, x.shape.dims[1]);
        int value = fr_cpu_program_input(&program, &shifted);
        sum = cpu_program_ternary(&program, CPU_OP_MULTIPLY_ADD, value, value, sum);
        if (i == centre) own = value;
    }
    int factor = fr_cpu_program_constant(&program, alpha / (float)size);
    int base = cpu_program_ternary(&program, CPU_OP_MULTIPLY_ADD, sum, factor, fr_cpu_program_constant(&program, bias));
    int logarithm = cpu_program_unary(&program, CPU_OP_Log, base);
    int exponent = cpu_program_binary(&program, CPU_OP_MULTIPLY, logarithm, fr_cpu_program_constant(&program, -beta));
    int power = cpu_program_unary(&program, CPU_OP_Exp, exponent);
    fr_cpu_program_output(&program, cpu_program_binary(&program, CPU_OP_MULTIPLY, own, power), &result);
    return fr_cpu_program_add_step(lowering, node, "lrn", &program);
}

CPU_CONVERTER(lrn, FR_OPS(LRN), CPU_FLOATS, convert);
