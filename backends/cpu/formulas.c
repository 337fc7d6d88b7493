#include "cpu/formulas.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/layout.h"
#include "ops/op.h"

#define MOST_INPUTS 8
// A mean within this many standard deviations of 0 costs at most four bits when it is folded into an offset.
#define NEAR_DEVIATIONS 16

// The sets of types that an operator's data may have.
#define REALS (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT16))
#define INTEGERS (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))
#define BOOLS FERRULE_BIT(FERRULE_BOOL)
#define NUMBERS (REALS | INTEGERS)
#define BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define ALL (NUMBERS | BOOLS | BYTES)

typedef struct formula formula;
typedef int (*formula_fn)(cpu_formulas *f, const fr_node *node, const formula *rule);

struct formula {
    const char *op;
    uint64_t dtypes;
    formula_fn emit;
    cpu_operation on_reals, on_integers;
};

// ---- Inputs ----

static bool is_number(const fr_edge *edge, double *value) {
    return (FERRULE_BIT(edge->type.dtype) & REALS) && fr_edge_scalar(edge, value);
}

static int remember(cpu_formulas *f, const fr_edge *edge, int value) {
    f->edges[f->edge_count] = edge;
    return f->values[f->edge_count++] = value;
}

static int input(cpu_formulas *f, const fr_node *node, int index) {
    const fr_edge *edge = node->inputs[index];
    for (int i = 0; i < f->edge_count; i++)
        if (f->edges[i] == edge) return f->values[i];
    double number = 0;
    fr_view view;
    if (is_number(edge, &number) || f->status || (f->status = fr_cpu_view(f->lowering, edge, &view)))
        return remember(f, edge, fr_cpu_chain_constant(&f->chain, (float)number));
    int64_t weight = edge->weight ? 0 : fr_cpu_view_distinct(&view);
    int value = fr_cpu_chain_input(&f->chain, &view);
    if (weight > f->main_weight) {
        f->main = f->chain.views[f->chain.view_count - 1];
        f->main_weight = weight;
    }
    return remember(f, edge, value);
}

static int constant(cpu_formulas *f, double value) {
    return fr_cpu_chain_constant(&f->chain, (float)value);
}

static bool is_integer(const fr_edge *edge) {
    return cpu_chain_is_integer(edge->type.dtype);
}

// ---- Formulas ----

static cpu_operation operation_of(const fr_node *node, const formula *rule) {
    return is_integer(node->inputs[0]) ? rule->on_integers : rule->on_reals;
}

static int unary(cpu_formulas *f, const fr_node *node, const formula *rule) {
    return cpu_chain_unary(&f->chain, operation_of(node, rule), input(f, node, 0));
}

// Combines all the inputs from left to right.
static int fold(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int value = input(f, node, 0);
    for (int i = 1; i < node->input_count; i++)
        value = cpu_chain_binary(&f->chain, operation_of(node, rule), value, input(f, node, i));
    return value;
}

static int swapped(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int a = input(f, node, 0);
    return cpu_chain_binary(&f->chain, operation_of(node, rule), input(f, node, 1), a);
}

static int activation(cpu_formulas *f, const fr_node *node, const formula *rule) {
    (void)rule;
    fr_activation function = {0};
    fr_activation_of(node, &function);
    return cpu_chain_activate(&f->chain, input(f, node, 0), function);
}

static int clip(cpu_formulas *f, const fr_node *node, const formula *rule) {
    fr_activation function;
    bool integer = is_integer(node->inputs[0]);
    if (!integer && fr_activation_of(node, &function)) return activation(f, node, rule);
    int value = input(f, node, 0);
    if (fr_node_input(node, 1))
        value = cpu_chain_binary(&f->chain, integer ? CPU_OP_INT_MAXIMUM : CPU_OP_MAXIMUM, value, input(f, node, 1));
    if (fr_node_input(node, 2))
        value = cpu_chain_binary(&f->chain, integer ? CPU_OP_INT_MINIMUM : CPU_OP_MINIMUM, value, input(f, node, 2));
    return value;
}

static int mean(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int sum = fold(f, node, rule);
    return cpu_chain_binary(&f->chain, CPU_OP_DIVIDE, sum, constant(f, node->input_count));
}

static int modulo(cpu_formulas *f, const fr_node *node, const formula *rule) {
    (void)rule;
    cpu_operation operation = ferrule_node_int(node, "fmod", 0) ? CPU_OP_INT_REMAINDER : CPU_OP_INT_MODULO;
    return fold(f, node, &(formula){.on_integers = operation});
}

static int inverse_of(cpu_formulas *f, int value) {
    return cpu_chain_binary(&f->chain, CPU_OP_DIVIDE, constant(f, 1), value);
}

static int reciprocal(cpu_formulas *f, const fr_node *node, const formula *rule) {
    (void)rule;
    return inverse_of(f, input(f, node, 0));
}

// Unlike the square root, the power of a half takes minus infinity to infinity, and -0 to 0.
static int half_power(cpu_formulas *f, int x) {
    cpu_chain *chain = &f->chain;
    int root = cpu_chain_unary(chain, CPU_OP_ABS, cpu_chain_unary(chain, CPU_OP_SQRT, x));
    int is_lowest = cpu_chain_binary(chain, CPU_OP_EQUAL, x, constant(f, -INFINITY));
    return cpu_chain_ternary(chain, CPU_OP_SELECT, is_lowest, constant(f, INFINITY), root);
}

static int power(cpu_formulas *f, const fr_node *node, const formula *rule) {
    (void)rule;
    cpu_chain *chain = &f->chain;
    int x = input(f, node, 0);
    double exponent;
    if (!fr_edge_scalar(node->inputs[1], &exponent)) return cpu_chain_binary(chain, CPU_OP_POWER, x, input(f, node, 1));
    double size = fabs(exponent);
    if (size == 0.5) return exponent < 0 ? inverse_of(f, half_power(f, x)) : half_power(f, x);
    if (size != 1 && size != 2 && size != 3 && size != 4)
        return cpu_chain_binary(chain, CPU_OP_POWER, x, constant(f, exponent));
    if (exponent < 0) x = inverse_of(f, x);
    int product = x;
    for (int i = 1; i < (int)size; i++) product = cpu_chain_binary(chain, CPU_OP_MULTIPLY, product, x);
    return product;
}

static int cosine(cpu_formulas *f, const fr_node *node, const formula *rule) {
    return cpu_chain_with(&f->chain, rule->on_reals, input(f, node, 0), 1, 0);
}

static int elu(cpu_formulas *f, const fr_node *node, const formula *rule) {
    float alpha = ferrule_node_float(node, "alpha", 1);
    return cpu_chain_with(&f->chain, rule->on_reals, input(f, node, 0), alpha,
                          fr_node_is(node, OP_Celu) ? 1 / alpha : 1);
}

static int selu(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int value =
        cpu_chain_with(&f->chain, rule->on_reals, input(f, node, 0), ferrule_node_float(node, "alpha", 1.67326319f), 1);
    return cpu_chain_binary(&f->chain, CPU_OP_MULTIPLY, value,
                            constant(f, ferrule_node_float(node, "gamma", 1.05070102f)));
}

static int softsign(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int size = unary(f, node, rule), divisor = cpu_chain_binary(&f->chain, CPU_OP_ADD, size, constant(f, 1));
    return cpu_chain_binary(&f->chain, CPU_OP_DIVIDE, input(f, node, 0), divisor);
}

static int thresholded_relu(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int x = input(f, node, 0);
    int passes = cpu_chain_binary(&f->chain, rule->on_reals, constant(f, ferrule_node_float(node, "alpha", 1)), x);
    return cpu_chain_ternary(&f->chain, CPU_OP_SELECT, passes, x, constant(f, 0));
}

static int is_nan(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int x = input(f, node, 0);
    return cpu_chain_binary(&f->chain, rule->on_reals, x, x);
}

static int is_infinite(cpu_formulas *f, const fr_node *node, const formula *rule) {
    bool negative = ferrule_node_int(node, "detect_negative", 1),
         positive = ferrule_node_int(node, "detect_positive", 1);
    int x = negative && positive ? unary(f, node, rule) : input(f, node, 0);
    return cpu_chain_binary(&f->chain, CPU_OP_EQUAL, x, constant(f, positive ? INFINITY : negative ? -INFINITY : NAN));
}

static int against_zero(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int x = input(f, node, 0);
    return cpu_chain_binary(&f->chain, rule->on_reals, x, constant(f, 0));
}

static int where(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int condition = input(f, node, 0), a = input(f, node, 1), b = input(f, node, 2);
    return cpu_chain_ternary(&f->chain, is_integer(node->inputs[1]) ? rule->on_integers : rule->on_reals, condition, a,
                             b);
}

// Rounding to float16 and wrapping to int32 are left to the caller, as for any operator.
static int cast(cpu_formulas *f, const fr_node *node, const formula *rule) {
    (void)rule;
    cpu_chain *chain = &f->chain;
    ferrule_dtype to = node->outputs[0]->type.dtype;
    bool to_byte = to == FERRULE_INT8 || to == FERRULE_UINT8, integer = is_integer(node->inputs[0]);
    int x = input(f, node, 0);
    if (to_byte || cpu_chain_is_integer(to)) {
        if (!integer) x = cpu_chain_unary(chain, CPU_OP_REAL_TO_INT, x);
        if (!to_byte) return x;
        x = cpu_chain_with(chain, CPU_OP_INT_WRAP, x, to == FERRULE_INT8 ? INT8_MIN : 0, 256);
    }
    if (to_byte || integer) x = cpu_chain_unary(chain, CPU_OP_INT_TO_REAL, x);
    return to == FERRULE_BOOL ? cpu_chain_binary(chain, CPU_OP_UNEQUAL, x, constant(f, 0)) : x;
}

// Gives batch normalisation's factor, offset and mean for each channel, as views that broadcast over the chain. The
// mean is taken into the offset, unless it is so far from 0 that the two would cancel: then `centres` is set.
static fr_status channel_terms(cpu_formulas *f, const fr_node *node, fr_view terms[3], bool *centres) {
    const float *scale, *bias, *mean_of, *variance;
    FR_TRY(fr_cpu_read_floats(f->lowering, node->inputs[1], &scale));
    FR_TRY(fr_cpu_read_floats(f->lowering, node->inputs[2], &bias));
    FR_TRY(fr_cpu_read_floats(f->lowering, node->inputs[3], &mean_of));
    FR_TRY(fr_cpu_read_floats(f->lowering, node->inputs[4], &variance));
    int64_t channels = f->chain.shape.dims[1];
    float *factors = fr_arena_alloc(f->lowering->arena, 2 * (size_t)channels, sizeof *factors);
    FR_NEED(factors);
    double epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
    *centres = false;
    for (int64_t i = 0; i < channels; i++) {
        double deviation = sqrt(variance[i] + epsilon);
        factors[i] = (float)(scale[i] / deviation);
        factors[channels + i] = (float)(bias[i] - (double)mean_of[i] * factors[i]);
        *centres |= !(fabsf(mean_of[i]) <= NEAR_DEVIATIONS * deviation);
    }
    fr_tensor tensor = {FERRULE_FLOAT32, {f->chain.shape.rank - 1, {channels}}, factors};
    for (int axis = 1; axis < tensor.shape.rank; axis++) tensor.shape.dims[axis] = 1;
    FR_TRY(fr_cpu_constant_view(f->lowering, &tensor, &terms[0]));
    tensor.data = *centres ? (void *)bias : factors + channels;
    FR_TRY(fr_cpu_constant_view(f->lowering, &tensor, &terms[1]));
    tensor.data = (void *)mean_of;
    return fr_cpu_constant_view(f->lowering, &tensor, &terms[2]);
}

static int batch_norm(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int x = input(f, node, 0);
    fr_view terms[3];
    bool centres;
    if (f->status || (f->status = channel_terms(f, node, terms, &centres))) return x;
    if (centres) x = cpu_chain_binary(&f->chain, CPU_OP_SUBTRACT, x, fr_cpu_chain_input(&f->chain, &terms[2]));
    int factor = fr_cpu_chain_input(&f->chain, &terms[0]);
    return cpu_chain_ternary(&f->chain, rule->on_reals, x, factor, fr_cpu_chain_input(&f->chain, &terms[1]));
}

// A quantiser's scale or zero point, which is one number or one for each place along its axis.
static int quantiser_term(cpu_formulas *f, const fr_node *node, int index) {
    const fr_edge *edge = fr_node_input(node, index);
    double number = 0;
    fr_view view;
    if (!edge || fr_edge_scalar(edge, &number) || f->status || (f->status = fr_cpu_view(f->lowering, edge, &view)))
        return constant(f, number);
    int64_t axis = ferrule_node_int(node, "axis", 1), rank = f->chain.shape.rank;
    view.shape.rank = fr_shape_count(&view.shape) == 1 ? 0 : (int)(axis < 0 ? -axis : rank - axis);
    for (int i = 1; i < view.shape.rank; i++) view.shape.dims[i] = 1;
    return fr_cpu_chain_input(&f->chain, &view);
}

static int quantiser(cpu_formulas *f, const fr_node *node, const formula *rule) {
    int x = input(f, node, 0), scale = quantiser_term(f, node, 1), zero_point = quantiser_term(f, node, 2);
    if (is_integer(node->inputs[0])) x = cpu_chain_unary(&f->chain, CPU_OP_INT_TO_REAL, x);
    float lowest = node->outputs[0]->type.dtype == FERRULE_INT8 ? INT8_MIN : 0;
    return fr_cpu_chain_emit(&f->chain, (cpu_instruction){rule->on_reals, .operands = {x, scale, zero_point},
                                                          .alpha = lowest, .beta = lowest + UINT8_MAX});
}

// In the order of strcmp.
static const formula formulas[] = {
    {"Abs", NUMBERS, unary, CPU_OP_ABS, CPU_OP_INT_ABS},
    {"Add", NUMBERS, fold, CPU_OP_ADD, CPU_OP_INT_ADD},
    {"And", BOOLS, fold, CPU_OP_MULTIPLY},
    {"BatchNormalization", REALS, batch_norm, CPU_OP_MULTIPLY_ADD},
    {"BitwiseAnd", INTEGERS, fold, .on_integers = CPU_OP_INT_AND},
    {"BitwiseOr", INTEGERS, fold, .on_integers = CPU_OP_INT_OR},
    {"BitwiseXor", INTEGERS, fold, .on_integers = CPU_OP_INT_XOR},
    {"Cast", ALL, cast},
    {"Ceil", REALS, unary, CPU_OP_CEIL},
    {"Celu", REALS, elu, CPU_OP_ELU},
    {"Clip", ALL, clip},
    {"Cos", REALS, cosine, CPU_OP_SINE},
    {"DequantizeLinear", BYTES | FERRULE_BIT(FERRULE_INT32), quantiser, CPU_OP_DEQUANTISE},
    {"Div", NUMBERS, fold, CPU_OP_DIVIDE, CPU_OP_INT_DIVIDE},
    {"Elu", REALS, elu, CPU_OP_ELU},
    {"Equal", ALL, fold, CPU_OP_EQUAL, CPU_OP_INT_EQUAL},
    {"Erf", REALS, unary, CPU_OP_ERF},
    {"Exp", REALS, unary, CPU_OP_EXP},
    {"Expm1", REALS, unary, CPU_OP_EXPM1},
    {"Floor", REALS, unary, CPU_OP_FLOOR},
    {"Gelu", REALS, activation},
    {"Greater", ALL, swapped, CPU_OP_LESS, CPU_OP_INT_LESS},
    {"GreaterOrEqual", ALL, swapped, CPU_OP_LESS_OR_EQUAL, CPU_OP_INT_LESS_OR_EQUAL},
    {"HardSigmoid", REALS, activation},
    {"HardSwish", REALS, activation},
    {"IsInf", REALS, is_infinite, CPU_OP_ABS},
    {"IsNaN", REALS, is_nan, CPU_OP_UNEQUAL},
    {"LeakyRelu", REALS, activation},
    {"Less", ALL, fold, CPU_OP_LESS, CPU_OP_INT_LESS},
    {"LessOrEqual", ALL, fold, CPU_OP_LESS_OR_EQUAL, CPU_OP_INT_LESS_OR_EQUAL},
    {"Log", REALS, unary, CPU_OP_LOG},
    {"Log1p", REALS, unary, CPU_OP_LOG1P},
    {"Max", ALL, fold, CPU_OP_MAXIMUM, CPU_OP_INT_MAXIMUM},
    {"Mean", REALS, mean, CPU_OP_ADD},
    {"Min", ALL, fold, CPU_OP_MINIMUM, CPU_OP_INT_MINIMUM},
    {"Mish", REALS, unary, CPU_OP_MISH},
    {"Mod", INTEGERS, modulo},
    {"Mul", NUMBERS, fold, CPU_OP_MULTIPLY, CPU_OP_INT_MULTIPLY},
    {"Neg", NUMBERS, unary, CPU_OP_NEGATE, CPU_OP_INT_NEGATE},
    {"Not", BOOLS, against_zero, CPU_OP_EQUAL},
    {"Or", BOOLS, fold, CPU_OP_MAXIMUM},
    {"PRelu", REALS, fold, CPU_OP_PRELU},
    {"Pow", REALS, power},
    {"QuantizeLinear", FERRULE_BIT(FERRULE_FLOAT32), quantiser, CPU_OP_QUANTISE},
    {"Reciprocal", REALS, reciprocal},
    {"Relu", REALS, activation},
    {"Round", REALS, unary, CPU_OP_ROUND},
    {"Selu", REALS, selu, CPU_OP_ELU},
    {"Sigmoid", REALS, activation},
    {"Sign", REALS, unary, CPU_OP_SIGN},
    {"Sin", REALS, unary, CPU_OP_SINE},
    {"Softplus", REALS, unary, CPU_OP_SOFTPLUS},
    {"Softsign", REALS, softsign, CPU_OP_ABS},
    {"Sqrt", REALS, unary, CPU_OP_SQRT},
    {"Sub", NUMBERS, fold, CPU_OP_SUBTRACT, CPU_OP_INT_SUBTRACT},
    {"Sum", REALS, fold, CPU_OP_ADD},
    {"Swish", REALS, activation},
    {"Tanh", REALS, activation},
    {"ThresholdedRelu", REALS, thresholded_relu, CPU_OP_LESS},
    {"Where", ALL, where, CPU_OP_SELECT, CPU_OP_INT_SELECT},
    {"Xor", BOOLS, fold, CPU_OP_UNEQUAL},
};

static int compare_name(const void *name, const void *rule) {
    return strcmp(name, ((const formula *)rule)->op);
}

static const formula *formula_of(const fr_node *node) {
    if (node->domain[0]) return NULL;
    return bsearch(node->op_type, formulas, FR_COUNT_OF(formulas), sizeof *formulas, compare_name);
}

static bool is_plain_batch_norm(const fr_node *node) {
    for (int i = 1; i < 5; i++)
        if (!node->inputs[i]->weight || fr_node_output(node, i)) return false;
    return node->inputs[0]->shape.rank >= 2 && ferrule_node_int(node, "spatial", 1) &&
           !ferrule_node_int(node, "training_mode", 0);
}

static bool is_plain_quantiser(const fr_node *node) {
    const fr_edge *zero_point = fr_node_input(node, 2);
    double number;
    if (zero_point && is_integer(zero_point) && !(fr_edge_scalar(zero_point, &number) && number == 0)) return false;
    int64_t precision = ferrule_node_int(node, "precision", 0);
    if (fr_node_is(node, OP_QuantizeLinear) && !(FERRULE_BIT(node->outputs[0]->type.dtype) & BYTES)) return false;
    return FERRULE_BIT(node->inputs[1]->type.dtype) & REALS && !ferrule_node_int(node, "block_size", 0) &&
           (precision == 0 || precision == FERRULE_FLOAT32);
}

// Before opset 7 some operators align their second operand in another way, unless it fills every axis or none.
static bool broadcasts_as_numpy(const fr_node *node) {
    const fr_edge *second = fr_node_input(node, 1);
    if (!second || node->op->flags & FR_OP_ELEMENTWISE) return true;
    return second->shape.rank == node->inputs[0]->shape.rank || fr_shape_count(&second->shape) == 1;
}

bool fr_cpu_has_formula(const fr_node *node) {
    const formula *rule = formula_of(node);
    const fr_edge *output = fr_node_output(node, 0);
    if (!rule || !output || node->input_count > MOST_INPUTS) return false;
    if (!(FERRULE_BIT(node->inputs[0]->type.dtype) & rule->dtypes) || !fr_cpu_chain_takes(output->type.dtype))
        return false;
    if (rule->emit == batch_norm) return is_plain_batch_norm(node);
    if (rule->emit == quantiser) return is_plain_quantiser(node);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->shape.rank > output->shape.rank) return false;
    fr_activation function;
    double exponent;
    if (rule->emit == activation || (rule->emit == clip && node->opset < 11))
        return !is_integer(output) && fr_activation_of(node, &function);
    if (rule->emit == selu) return node->opset >= 6;
    if (rule->emit == power && !(FERRULE_BIT(node->inputs[1]->type.dtype) & REALS) &&
        !fr_edge_scalar(node->inputs[1], &exponent))
        return false;
    return broadcasts_as_numpy(node);
}

cpu_reading fr_cpu_formula_reading(const fr_node *node, int index) {
    double number;
    const fr_edge *edge = node->inputs[index];
    formula_fn emit = index > 0 && edge ? formula_of(node)->emit : NULL;
    if (emit == batch_norm) return index <= 3 ? CPU_READS_OWN_VIEW : CPU_READS_NO_VIEW; // see channel_terms
    if (emit == quantiser) return fr_edge_scalar(edge, &number) ? CPU_READS_NO_VIEW : CPU_READS_OWN_VIEW;
    return !edge || is_number(edge, &number) ? CPU_READS_NO_VIEW : CPU_READS_SHARED_VIEW;
}

int fr_cpu_formula_size(const fr_node *node) {
    return 3 * node->input_count + 6;
}

void fr_cpu_formulas_start(cpu_formulas *f, cpu_lowering *lowering, const fr_shape *shape) {
    f->lowering = lowering;
    f->edge_count = 0;
    f->main = (fr_view){.shape = *shape};
    fr_view_lay_out(&f->main, NULL);
    f->main_weight = 0;
    f->status = NULL;
    fr_cpu_chain_start(&f->chain, shape);
}

int fr_cpu_formulas_add(cpu_formulas *f, const fr_node *node) {
    const formula *rule = formula_of(node);
    const fr_edge *output = node->outputs[0];
    int value = rule->emit(f, node, rule);
    if (output->type.dtype == FERRULE_FLOAT16) value = cpu_chain_unary(&f->chain, CPU_OP_ROUND_TO_HALF, value);
    if (output->type.dtype == FERRULE_INT32)
        value = cpu_chain_with(&f->chain, CPU_OP_INT_WRAP, value, -0x1p31f, 0x1p32f);
    return remember(f, output, value);
}

int fr_cpu_formulas_standardise(cpu_formulas *f, const fr_edge *result, const cpu_standardising *terms) {
    cpu_chain *chain = &f->chain;
    f->main = terms->x;
    f->main_weight = INT64_MAX;
    int x = fr_cpu_chain_input(chain, &terms->x), average = fr_cpu_chain_input(chain, &terms->mean);
    int factor = fr_cpu_chain_input(chain, &terms->factor), offset = fr_cpu_chain_input(chain, &terms->offset);
    int centred = cpu_chain_binary(chain, CPU_OP_SUBTRACT, x, average);
    return remember(f, result, cpu_chain_ternary(chain, CPU_OP_MULTIPLY_ADD, centred, factor, offset));
}
