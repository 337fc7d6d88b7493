// Turns each operator of elementwise_table.h into instructions of a program.
#include <math.h>

#include "cpu/converters/converters.h"
#include "cpu/converters/elementwise.h"
#include "cpu/layout.h"
#include "ops/parameters.h"
#include "ops/rules.h"
#include "ops/schema.h"

#define MAX_INPUTS 8
// A mean within this many standard deviations of 0 costs at most four bits when it is folded into an offset.
#define NEAR_DEVIATIONS 16

#define QUANTISED_TYPES (CPU_BYTES | FERRULE_BIT(FERRULE_INT32))

typedef struct operator_rule operator_rule;
typedef int (*emit_fn)(cpu_emitter *e, const fr_node *node, const operator_rule *rule);

struct operator_rule {
    emit_fn emit;
    cpu_operation on_floats, on_integers;
};

// ---- Inputs ----

static bool is_number(const fr_edge *edge, double *value) {
    return (FERRULE_BIT(edge->type.dtype) & CPU_FLOATS) && fr_edge_scalar(edge, value);
}

static int remember(cpu_emitter *e, const fr_edge *edge, int value) {
    e->edges[e->edge_count] = edge;
    return e->values[e->edge_count++] = value;
}

static int input(cpu_emitter *e, const fr_node *node, int index) {
    const fr_edge *edge = node->inputs[index];
    for (int i = 0; i < e->edge_count; i++)
        if (e->edges[i] == edge) return e->values[i];
    double number = 0;
    fr_view view;
    if (is_number(edge, &number) || e->status || (e->status = fr_cpu_view(e->lowering, edge, &view)))
        return remember(e, edge, fr_cpu_program_constant(&e->program, (float)number));
    int64_t elements = edge->weight ? 0 : fr_cpu_view_distinct(&view);
    int value = fr_cpu_program_input(&e->program, &view);
    if (elements > e->main_elements) {
        e->main = e->program.views[e->program.view_count - 1];
        e->main_elements = elements;
    }
    return remember(e, edge, value);
}

static int constant(cpu_emitter *e, double value) {
    return fr_cpu_program_constant(&e->program, (float)value);
}

static bool is_integer(const fr_edge *edge) {
    return cpu_program_is_integer(edge->type.dtype);
}

// ---- Emitters ----

static cpu_operation operation_of(const fr_node *node, const operator_rule *rule) {
    return is_integer(node->inputs[0]) ? rule->on_integers : rule->on_floats;
}

static int unary(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    return cpu_program_unary(&e->program, operation_of(node, rule), input(e, node, 0));
}

static int formula(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int a = input(e, node, 0), b = fr_node_input(node, 1) ? input(e, node, 1) : a;
    if (is_integer(node->inputs[0])) { // only Sign takes integers, and rounding to a float keeps their signs
        int sign =
            cpu_program_unary(&e->program, rule->on_floats, cpu_program_unary(&e->program, CPU_OP_INT_TO_FLOAT, a));
        return cpu_program_unary(&e->program, CPU_OP_FLOAT_TO_INT, sign);
    }
    return cpu_program_ternary(&e->program, rule->on_floats, a, b, fr_node_input(node, 2) ? input(e, node, 2) : a);
}

// Combines all the inputs from left to right.
static int fold(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int value = input(e, node, 0);
    for (int i = 1; i < node->input_count; i++)
        value = cpu_program_binary(&e->program, operation_of(node, rule), value, input(e, node, i));
    return value;
}

static int swapped(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int a = input(e, node, 0);
    return cpu_program_binary(&e->program, operation_of(node, rule), input(e, node, 1), a);
}

static int activation(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    (void)rule;
    fr_activation function = {0};
    fr_activation_of(node, &function);
    return cpu_program_activate(&e->program, input(e, node, 0), function);
}

static int clip(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    fr_activation function;
    bool integer = is_integer(node->inputs[0]);
    if (!integer && fr_activation_of(node, &function)) return activation(e, node, rule);
    int value = input(e, node, 0);
    if (fr_node_input(node, 1))
        value =
            cpu_program_binary(&e->program, integer ? CPU_OP_INT_MAXIMUM : CPU_OP_MAXIMUM, value, input(e, node, 1));
    if (fr_node_input(node, 2))
        value =
            cpu_program_binary(&e->program, integer ? CPU_OP_INT_MINIMUM : CPU_OP_MINIMUM, value, input(e, node, 2));
    return value;
}

static int mean(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int sum = fold(e, node, rule);
    return cpu_program_binary(&e->program, CPU_OP_DIVIDE, sum, constant(e, node->input_count));
}

static int modulo(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    (void)rule;
    cpu_operation operation = ferrule_node_int(node, "fmod", 0) ? CPU_OP_INT_REMAINDER : CPU_OP_INT_MODULO;
    return fold(e, node, &(operator_rule){.on_integers = operation});
}

static int inverse_of(cpu_emitter *e, int value) {
    return cpu_program_binary(&e->program, CPU_OP_DIVIDE, constant(e, 1), value);
}

// Pow(x, 0.5) differs from Sqrt in two cases: it takes -infinity to infinity, and -0 to 0.
static int pow_one_half(cpu_emitter *e, int x) {
    cpu_program *program = &e->program;
    int root = cpu_program_unary(program, CPU_OP_ABS, cpu_program_unary(program, CPU_OP_Sqrt, x));
    int is_lowest = cpu_program_binary(program, CPU_OP_EQUAL, x, constant(e, -INFINITY));
    return cpu_program_ternary(program, CPU_OP_SELECT, is_lowest, constant(e, INFINITY), root);
}

static int power(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    (void)rule;
    cpu_program *program = &e->program;
    int x = input(e, node, 0);
    double exponent;
    if (!fr_edge_scalar(node->inputs[1], &exponent))
        return cpu_program_binary(program, CPU_OP_POWER, x, input(e, node, 1));
    double size = fabs(exponent);
    if (size == 0.5) return exponent < 0 ? inverse_of(e, pow_one_half(e, x)) : pow_one_half(e, x);
    if (size != 1 && size != 2 && size != 3 && size != 4)
        return cpu_program_binary(program, CPU_OP_POWER, x, constant(e, exponent));
    if (exponent < 0) x = inverse_of(e, x);
    int product = x;
    for (int i = 1; i < (int)size; i++) product = cpu_program_binary(program, CPU_OP_MULTIPLY, product, x);
    return product;
}

static int elu(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    float alpha = fr_node_number(node, "alpha");
    return cpu_program_with(&e->program, rule->on_floats, input(e, node, 0), alpha,
                            fr_node_is(node, OP_Celu) ? 1 / alpha : 1);
}

static int selu(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int value = cpu_program_with(&e->program, rule->on_floats, input(e, node, 0), fr_node_number(node, "alpha"), 1);
    return cpu_program_binary(&e->program, CPU_OP_MULTIPLY, value, constant(e, fr_node_number(node, "gamma")));
}

static int thresholded_relu(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int x = input(e, node, 0);
    int passes = cpu_program_binary(&e->program, rule->on_floats, constant(e, fr_node_number(node, "alpha")), x);
    return cpu_program_ternary(&e->program, CPU_OP_SELECT, passes, x, constant(e, 0));
}

static int is_infinite(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    bool negative = ferrule_node_int(node, "detect_negative", 1),
         positive = ferrule_node_int(node, "detect_positive", 1);
    int x = negative && positive ? unary(e, node, rule) : input(e, node, 0);
    return cpu_program_binary(&e->program, CPU_OP_EQUAL, x,
                              constant(e, positive   ? INFINITY
                                          : negative ? -INFINITY
                                                     : NAN));
}

static int against_zero(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int x = input(e, node, 0);
    return cpu_program_binary(&e->program, rule->on_floats, x, constant(e, 0));
}

static int where(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int condition = input(e, node, 0), a = input(e, node, 1), b = input(e, node, 2);
    return cpu_program_ternary(&e->program, is_integer(node->inputs[1]) ? rule->on_integers : rule->on_floats,
                               condition, a, b);
}

// Rounding to float16 and wrapping to int32 are left to the caller, as for any operator.
static int cast(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    (void)rule;
    cpu_program *program = &e->program;
    ferrule_dtype to = node->outputs[0]->type.dtype;
    bool to_byte = to == FERRULE_INT8 || to == FERRULE_UINT8, integer = is_integer(node->inputs[0]);
    int x = input(e, node, 0);
    if (to_byte || cpu_program_is_integer(to)) {
        if (!integer) x = cpu_program_unary(program, CPU_OP_FLOAT_TO_INT, x);
        if (!to_byte) return x;
        x = cpu_program_with(program, CPU_OP_INT_WRAP, x, to == FERRULE_INT8 ? INT8_MIN : 0, 256);
    }
    if (to_byte || integer) x = cpu_program_unary(program, CPU_OP_INT_TO_FLOAT, x);
    return to == FERRULE_BOOL ? cpu_program_binary(program, CPU_OP_UNEQUAL, x, constant(e, 0)) : x;
}

// Gives batch normalisation's factor, offset and mean for each channel, as views that broadcast to the program's shape.
// The mean is folded into the offset, unless it is so far from 0 that the two would cancel. Then `centres` is set, and
// the caller subtracts the mean first.
static fr_status channel_terms(cpu_emitter *e, const fr_node *node, fr_view terms[3], bool *centres) {
    const float *scale, *bias, *mean_of, *variance;
    FR_TRY(fr_cpu_read_floats(e->lowering, node->inputs[1], &scale));
    FR_TRY(fr_cpu_read_floats(e->lowering, node->inputs[2], &bias));
    FR_TRY(fr_cpu_read_floats(e->lowering, node->inputs[3], &mean_of));
    FR_TRY(fr_cpu_read_floats(e->lowering, node->inputs[4], &variance));
    int64_t channels = e->program.shape.dims[1];
    float *factors = fr_arena_alloc(e->lowering->arena, 2 * (size_t)channels, sizeof *factors);
    FR_NEED(factors);
    double epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
    *centres = false;
    for (int64_t i = 0; i < channels; i++) {
        double deviation = sqrt(variance[i] + epsilon);
        factors[i] = (float)(scale[i] / deviation);
        factors[channels + i] = (float)(bias[i] - (double)mean_of[i] * factors[i]);
        *centres |= !(fabsf(mean_of[i]) <= NEAR_DEVIATIONS * deviation);
    }
    fr_tensor tensor = {FERRULE_FLOAT32, {e->program.shape.rank - 1, {channels}}, factors};
    for (int axis = 1; axis < tensor.shape.rank; axis++) tensor.shape.dims[axis] = 1;
    FR_TRY(fr_cpu_constant_view(e->lowering, &tensor, &terms[0]));
    tensor.data = *centres ? (void *)bias : factors + channels;
    FR_TRY(fr_cpu_constant_view(e->lowering, &tensor, &terms[1]));
    tensor.data = (void *)mean_of;
    return fr_cpu_constant_view(e->lowering, &tensor, &terms[2]);
}

static int batch_norm(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int x = input(e, node, 0);
    fr_view terms[3];
    bool centres;
    if (e->status || (e->status = channel_terms(e, node, terms, &centres))) return x;
    if (centres) x = cpu_program_binary(&e->program, CPU_OP_SUBTRACT, x, fr_cpu_program_input(&e->program, &terms[2]));
    int factor = fr_cpu_program_input(&e->program, &terms[0]);
    return cpu_program_ternary(&e->program, rule->on_floats, x, factor, fr_cpu_program_input(&e->program, &terms[1]));
}

// A quantiser's scale or zero point, which is one number or one for each place along its axis.
static int quantiser_term(cpu_emitter *e, const fr_node *node, int index) {
    const fr_edge *edge = fr_node_input(node, index);
    double number = 0;
    fr_view view;
    if (!edge || fr_edge_scalar(edge, &number) || e->status || (e->status = fr_cpu_view(e->lowering, edge, &view)))
        return constant(e, number);
    int64_t axis = ferrule_node_int(node, "axis", 1), rank = e->program.shape.rank;
    view.shape.rank = fr_shape_count(&view.shape) == 1 ? 0 : (int)(axis < 0 ? -axis : rank - axis);
    for (int i = 1; i < view.shape.rank; i++) view.shape.dims[i] = 1;
    return fr_cpu_program_input(&e->program, &view);
}

static int quantiser(cpu_emitter *e, const fr_node *node, const operator_rule *rule) {
    int x = input(e, node, 0), scale = quantiser_term(e, node, 1), zero_point = quantiser_term(e, node, 2);
    if (is_integer(node->inputs[0])) x = cpu_program_unary(&e->program, CPU_OP_INT_TO_FLOAT, x);
    float lowest = node->outputs[0]->type.dtype == FERRULE_INT8 ? INT8_MIN : 0;
    return fr_cpu_program_emit(&e->program, (cpu_instruction){rule->on_floats, .operands = {x, scale, zero_point},
                                                              .alpha = lowest, .beta = lowest + UINT8_MAX});
}

// clang-format off
#define FORMULA_RULE(op, result) [OP_##op] = {formula, CPU_OP_##op},
#define RULE(op, ...) [OP_##op] = {__VA_ARGS__},
static const operator_rule rules[OP_COUNT] = {
    CPU_FORMULA_OPS(FORMULA_RULE) CPU_FLOAT_OPS(RULE) CPU_INTEGER_OPS(RULE) CPU_NUMBER_OPS(RULE) CPU_LOGICAL_OPS(RULE)
    CPU_ANY_TYPE_OPS(RULE) CPU_QUANTISER_OPS(RULE)};
// clang-format on

#define NAME(op, ...) FR_OPS(op)
CPU_CONVERTER(float_ops, CPU_FORMULA_OPS(NAME) CPU_FLOAT_OPS(NAME), CPU_FLOATS, fr_cpu_convert_elementwise);
CPU_CONVERTER(integer_ops, CPU_INTEGER_OPS(NAME), FR_INDICES, fr_cpu_convert_elementwise);
CPU_CONVERTER(integer_sign, FR_OPS(Sign), FR_INDICES, fr_cpu_convert_elementwise);
CPU_CONVERTER(number_ops, CPU_NUMBER_OPS(NAME), CPU_FLOATS | FR_INDICES, fr_cpu_convert_elementwise);
CPU_CONVERTER(logical_ops, CPU_LOGICAL_OPS(NAME), FR_BOOLS, fr_cpu_convert_elementwise);
CPU_CONVERTER(any_type_ops, CPU_ANY_TYPE_OPS(NAME), CPU_FLOATS | FR_INDICES | FR_BOOLS | CPU_BYTES,
              fr_cpu_convert_elementwise);
CPU_CONVERTER(quantiser_ops, CPU_QUANTISER_OPS(NAME), CPU_FLOATS | QUANTISED_TYPES, fr_cpu_convert_elementwise);

// ---- The cases that a program covers ----

static bool is_inference_batch_norm(const fr_node *node) {
    for (int i = 1; i < 5; i++)
        if (!node->inputs[i]->weight || fr_node_output(node, i)) return false;
    return node->inputs[0]->shape.rank >= 2 && ferrule_node_int(node, "spatial", 1) && !fr_batch_norm_is_training(node);
}

static bool is_simple_quantiser(const fr_node *node) {
    const fr_edge *zero_point = fr_node_input(node, 2);
    double number;
    if (zero_point && is_integer(zero_point) && !(fr_edge_scalar(zero_point, &number) && number == 0)) return false;
    int64_t precision = ferrule_node_int(node, "precision", 0);
    uint64_t from = FERRULE_BIT(node->inputs[0]->type.dtype), to = FERRULE_BIT(node->outputs[0]->type.dtype);
    bool types_fit = fr_node_is(node, OP_QuantizeLinear) ? from == FERRULE_BIT(FERRULE_FLOAT32) && to & CPU_BYTES
                                                         : from & QUANTISED_TYPES;
    if (!types_fit) return false;
    return FERRULE_BIT(node->inputs[1]->type.dtype) & CPU_FLOATS && !ferrule_node_int(node, "block_size", 0) &&
           (precision == 0 || precision == FERRULE_FLOAT32);
}

static bool has_bounds_as_attributes(const fr_node *clip_node) {
    return ferrule_node_find_attribute(clip_node, "min", FERRULE_ATTRIBUTE_FLOAT) ||
           ferrule_node_find_attribute(clip_node, "max", FERRULE_ATTRIBUTE_FLOAT);
}

// Old versions align their second operand by an axis. That agrees with NumPy's rule if it fills every axis, or none.
static bool broadcasts_as_numpy(const fr_node *node) {
    const fr_edge *second = fr_node_input(node, 1);
    if (!second || !fr_broadcasts_by_axis(node)) return true;
    return second->shape.rank == node->inputs[0]->shape.rank || fr_shape_count(&second->shape) == 1;
}

bool fr_cpu_can_emit(const fr_node *node) {
    const operator_rule *rule = &rules[node->opcode];
    const fr_edge *output = fr_node_output(node, 0);
    if (!output || node->input_count > MAX_INPUTS || !fr_cpu_program_takes(output->type.dtype)) return false;
    if (rule->emit == batch_norm) return is_inference_batch_norm(node);
    if (rule->emit == quantiser) return is_simple_quantiser(node);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->shape.rank > output->shape.rank) return false;
    fr_activation function;
    double exponent;
    if (rule->emit == activation || (rule->emit == clip && has_bounds_as_attributes(node)))
        return !is_integer(output) && fr_activation_of(node, &function);
    if (rule->emit == power && !(FERRULE_BIT(node->inputs[1]->type.dtype) & CPU_FLOATS) &&
        !fr_edge_scalar(node->inputs[1], &exponent))
        return false;
    return broadcasts_as_numpy(node);
}

cpu_reading fr_cpu_input_reading(const fr_node *node, int index) {
    double number;
    const fr_edge *edge = node->inputs[index];
    emit_fn emit = index > 0 && edge ? rules[node->opcode].emit : NULL;
    if (emit == batch_norm) return index <= 3 ? CPU_READS_OWN_VIEW : CPU_READS_NO_VIEW; // see channel_terms
    if (emit == quantiser) return fr_edge_scalar(edge, &number) ? CPU_READS_NO_VIEW : CPU_READS_OWN_VIEW;
    return !edge || is_number(edge, &number) ? CPU_READS_NO_VIEW : CPU_READS_SHARED_VIEW;
}

int fr_cpu_emitted_values(const fr_node *node) {
    enum { PER_INPUT = 3, BESIDES = 6 }; // an input is read, converted and combined
    return PER_INPUT * node->input_count + BESIDES;
}

void fr_cpu_emitter_start(cpu_emitter *e, cpu_lowering *lowering, const fr_shape *shape) {
    e->lowering = lowering;
    e->edge_count = 0;
    e->main = (fr_view){.shape = *shape};
    fr_view_lay_out(&e->main, NULL);
    e->main_elements = 0;
    e->status = NULL;
    fr_cpu_program_start(&e->program, shape);
}

int fr_cpu_emit_node(cpu_emitter *e, const fr_node *node) {
    const operator_rule *rule = &rules[node->opcode];
    const fr_edge *output = node->outputs[0];
    int value = rule->emit(e, node, rule);
    if (output->type.dtype == FERRULE_FLOAT16) value = cpu_program_unary(&e->program, CPU_OP_ROUND_TO_F16, value);
    if (output->type.dtype == FERRULE_BFLOAT16) value = cpu_program_unary(&e->program, CPU_OP_ROUND_TO_BF16, value);
    if (output->type.dtype == FERRULE_INT32)
        value = cpu_program_with(&e->program, CPU_OP_INT_WRAP, value, -0x1p31f, 0x1p32f);
    return remember(e, output, value);
}

int fr_cpu_emit_standardising(cpu_emitter *e, const fr_edge *result, const cpu_standardising *terms) {
    cpu_program *program = &e->program;
    e->main = terms->x;
    e->main_elements = INT64_MAX;
    int x = fr_cpu_program_input(program, &terms->x), average = fr_cpu_program_input(program, &terms->mean);
    int factor = fr_cpu_program_input(program, &terms->factor), offset = fr_cpu_program_input(program, &terms->offset);
    int centred = cpu_program_binary(program, CPU_OP_SUBTRACT, x, average);
    return remember(e, result, cpu_program_ternary(program, CPU_OP_MULTIPLY_ADD, centred, factor, offset));
}
