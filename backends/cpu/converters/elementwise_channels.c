// Emits the element-wise operators whose other inputs have a term for each channel: batch normalisation and quantisers.
#include <math.h>

#include "cpu/converters/elementwise.h"
#include "cpu/layout.h"
#include "graph/half.h"
#include "ops/parameters.h"

// A mean within this many standard deviations of 0 costs at most four bits when it is folded into an offset.
#define NEAR_DEVIATIONS 16

// Reads a vector as the program's `axis`, or a single element as a scalar.
static int along_axis(cpu_program *program, fr_view view, int64_t axis) {
    view.shape.rank = fr_shape_count(&view.shape) == 1 ? 0 : (int)(axis < 0 ? -axis : program->shape.rank - axis);
    for (int i = 1; i < view.shape.rank; i++) view.shape.dims[i] = 1;
    return fr_cpu_program_input(program, &view);
}

// An input that is one number, or one for each place along the axis. It is 0 if it is absent.
static int channel_input(cpu_emitter *e, const fr_node *node, int index, int64_t axis) {
    const fr_edge *edge = fr_node_input(node, index);
    double number = 0;
    fr_view view;
    if (!edge || fr_edge_scalar(edge, &number) || e->status || (e->status = fr_cpu_view(e->lowering, edge, &view)))
        return fr_cpu_program_constant(&e->program, number);
    return along_axis(&e->program, view, axis);
}

// ---- Batch normalisation ----

enum { SCALE = 1, BIAS, MEAN, VARIANCE };

bool fr_cpu_is_inference_batch_norm(const fr_node *node) {
    for (int i = SCALE; i <= VARIANCE; i++)
        if (fr_node_output(node, i)) return false;
    return node->inputs[0]->shape.rank >= 2 && ferrule_node_int(node, "spatial", 1) && !fr_batch_norm_is_training(node);
}

// Gives the factor, the offset and the mean of each channel, from constant inputs. The mean is folded into the offset,
// unless it is so far from 0 that the two would cancel. Then `centres` is set, and the caller subtracts the mean first.
static fr_status channel_terms(cpu_lowering *lowering, const fr_node *node, ferrule_dtype dtype, fr_view views[3],
                               bool *centres) {
    int64_t channels = node->inputs[0]->shape.dims[1];
    fr_tensor in[VARIANCE + 1], terms[3];
    for (int i = SCALE; i <= VARIANCE; i++) {
        cpu_constant stored;
        FR_TRY(fr_cpu_read_constant(lowering, node->inputs[i], &stored));
        in[i] = (fr_tensor){node->inputs[i]->type.dtype, .data = (void *)stored.elements};
    }
    for (int i = 0; i < 3; i++) {
        terms[i] = (fr_tensor){dtype, {1, {channels}}};
        FR_NEED(terms[i].data = fr_arena_alloc(lowering->arena, (size_t)channels, ferrule_dtype_size(dtype)));
        FR_TRY(fr_cpu_constant_view(lowering, &terms[i], &views[i]));
    }
    double epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
    *centres = false;
    for (int64_t i = 0; i < channels; i++) {
        double deviation = sqrt(fr_get_real(&in[VARIANCE], i) + epsilon), mean = fr_get_real(&in[MEAN], i);
        fr_set_real(&terms[0], i, fr_get_real(&in[SCALE], i) / deviation);
        fr_set_real(&terms[2], i, mean);
        *centres |= !(fabs(mean) <= NEAR_DEVIATIONS * deviation);
    }
    for (int64_t i = 0; i < channels; i++) {
        double folded = *centres ? 0 : fr_get_real(&in[MEAN], i) * fr_get_real(&terms[0], i);
        fr_set_real(&terms[1], i, fr_get_real(&in[BIAS], i) - folded);
    }
    return NULL;
}

static int with_changing_terms(cpu_emitter *e, const fr_node *node, int x, ferrule_dtype dtype) {
    cpu_program *program = &e->program;
    int in[VARIANCE + 1];
    for (int i = SCALE; i <= VARIANCE; i++) in[i] = fr_cpu_program_cast(program, channel_input(e, node, i, 1), dtype);
    int epsilon = fr_cpu_program_constant(program, ferrule_node_float(node, "epsilon", 1e-5f));
    int deviation =
        cpu_program_unary(program, CPU_OP_Sqrt, cpu_program_binary(program, CPU_OP_ADD, in[VARIANCE], epsilon));
    int factor = cpu_program_binary(program, CPU_OP_DIVIDE, in[SCALE], deviation);
    int centred = cpu_program_binary(program, CPU_OP_SUBTRACT, x, in[MEAN]);
    return cpu_program_ternary(program, CPU_OP_MULTIPLY_ADD, centred, factor, in[BIAS]);
}

int fr_cpu_emit_batch_norm(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    cpu_program *program = &e->program;
    ferrule_dtype dtype = node->inputs[0]->type.dtype == FERRULE_FLOAT64 ? FERRULE_FLOAT64 : FERRULE_FLOAT32;
    int x = fr_cpu_emit_input(e, node, 0);
    for (int i = SCALE; i <= VARIANCE; i++)
        if (!node->inputs[i]->weight) return with_changing_terms(e, node, x, dtype);
    fr_view terms[3];
    bool centres;
    if (e->status || (e->status = channel_terms(e->lowering, node, dtype, terms, &centres))) return x;
    if (centres) x = cpu_program_binary(program, CPU_OP_SUBTRACT, x, along_axis(program, terms[2], 1));
    int factor = along_axis(program, terms[0], 1);
    return cpu_program_ternary(program, CPU_OP_MULTIPLY_ADD, x, factor, along_axis(program, terms[1], 1));
}

// ---- Quantisers ----

// float32 does not hold the levels of int32.
static bool has_usual_types(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !fr_dtype_in(node->inputs[i]->type.dtype, CPU_PROGRAM_TYPES)) return false;
    ferrule_dtype result = node->outputs[0]->type.dtype;
    return fr_dtype_in(result, CPU_PROGRAM_TYPES) && result != FERRULE_INT32;
}

static bool has_blocks(const fr_node *node) {
    const fr_shape *scale = &node->inputs[1]->shape;
    return ferrule_node_int(node, "block_size", 0) && (scale->rank > 1 || fr_shape_count(scale) != 1);
}

bool fr_cpu_is_simple_quantiser(const fr_node *node) {
    return has_usual_types(node) && !has_blocks(node);
}

static int quantised(cpu_program *program, const fr_node *node, int x, int scale, int zero_point) {
    ferrule_dtype precision = (ferrule_dtype)ferrule_node_int(node, "precision", 0);
    if (fr_dtype_is_half(precision)) { // the operands and the quotient are rounded to it
        x = fr_cpu_program_cast(program, fr_cpu_program_cast(program, x, FERRULE_FLOAT32), precision);
        scale = fr_cpu_program_cast(program, fr_cpu_program_cast(program, scale, FERRULE_FLOAT32), precision);
        x = fr_cpu_program_cast(program, cpu_program_binary(program, CPU_OP_DIVIDE, x, scale), precision);
        scale = fr_cpu_program_constant(program, 1);
    }
    ferrule_dtype levels = node->outputs[0]->type.dtype;
    double range = ldexp(1, fr_dtype_bits(levels)), lowest = fr_dtype_is_signed(levels) ? -range / 2 : 0;
    return fr_cpu_program_emit(program, (cpu_instruction){CPU_OP_QUANTISE, .operands = {x, scale, zero_point},
                                                          .alpha = lowest, .beta = lowest + range - 1});
}

static int dequantised(cpu_program *program, const fr_node *node, int x, int scale, int zero_point) {
    const fr_edge *given = fr_node_input(node, 2);
    double number;
    if (given && given->type.dtype == FERRULE_INT32 && !(fr_edge_scalar(given, &number) && number == 0)) {
        // In float32 the operands would be rounded before they cancel.
        x = cpu_program_binary(program, CPU_OP_SUBTRACT, fr_cpu_program_cast(program, x, FERRULE_FLOAT64), zero_point);
        zero_point = fr_cpu_program_constant(program, 0);
    }
    return cpu_program_ternary(program, CPU_OP_DEQUANTISE, x, scale, zero_point);
}

static int converted(cpu_program *program, const fr_node *node, const int in[3]) {
    return (fr_node_is(node, OP_QuantizeLinear) ? quantised : dequantised)(program, node, in[0], in[1], in[2]);
}

int fr_cpu_emit_quantiser(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    int in[3] = {fr_cpu_emit_input(e, node, 0)};
    for (int i = 1; i < 3; i++) in[i] = channel_input(e, node, i, ferrule_node_int(node, "axis", 1));
    return converted(&e->program, node, in);
}

bool fr_cpu_is_blocked_quantiser(const fr_node *node) {
    return (fr_node_is(node, OP_QuantizeLinear) || fr_node_is(node, OP_DequantizeLinear)) && has_usual_types(node) &&
           has_blocks(node) && node->inputs[0]->shape.rank < FR_MAX_RANK;
}

// The part of a view from `start` along the axis, with that axis split into `blocks` of `size`.
static fr_view in_blocks(const fr_view *view, int axis, int64_t start, int64_t blocks, int64_t size) {
    fr_view split = fr_view_narrow(view, axis, start, blocks * size);
    for (int i = split.shape.rank++; i > axis; i--) {
        split.shape.dims[i] = split.shape.dims[i - 1];
        split.strides[i] = split.strides[i - 1];
    }
    split.shape.dims[axis] = blocks;
    split.shape.dims[axis + 1] = size;
    split.strides[axis] *= size;
    return split;
}

// One step takes the whole blocks, and another the shorter block that may follow them.
fr_status fr_cpu_lower_blocked_quantiser(cpu_lowering *lowering, const fr_node *node) {
    fr_view views[3], result;
    int count = fr_node_input(node, 2) ? 3 : 2;
    for (int i = 0; i < count; i++) FR_TRY(fr_cpu_view(lowering, node->inputs[i], &views[i]));
    FR_TRY(fr_cpu_output_like(lowering, node->outputs[0], &views[0], &result));
    int axis = (int)ferrule_node_int(node, "axis", 1);
    if (axis < 0) axis += result.shape.rank;
    int64_t block = ferrule_node_int(node, "block_size", 0), length = result.shape.dims[axis];
    for (int64_t start = 0; start < length;) {
        int64_t size = fr_min(block, length - start), blocks = (length - start) / size;
        fr_view target = in_blocks(&result, axis, start, blocks, size);
        cpu_program program;
        fr_cpu_program_start(&program, &target.shape);
        int in[3] = {[2] = fr_cpu_program_constant(&program, 0)};
        for (int i = 0; i < count; i++) {
            fr_view part = in_blocks(&views[i], axis, i ? start / block : start, blocks, i ? 1 : size);
            in[i] = fr_cpu_program_input(&program, &part);
        }
        fr_cpu_program_output(&program, converted(&program, node, in), &target);
        FR_TRY(fr_cpu_program_add_step(lowering, node, "elementwise", &program));
        start += blocks * size;
    }
    return NULL;
}
