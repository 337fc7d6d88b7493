// Turns each operator of elementwise_table.h into instructions of a program.
#include <math.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/converters/elementwise.h"
#include "cpu/layout.h"
#include "ops/parameters.h"
#include "ops/schema.h"

// Whole exponents up to these are multiplied out. Each product of floats is rounded, which is why their limit is low.
#define MAX_FLOAT_EXPONENT 4
#define MAX_INTEGER_EXPONENT 31

typedef int (*emit_fn)(cpu_emitter *e, const fr_node *node, cpu_operation operation);

typedef struct operator_rule {
    emit_fn emit;
    cpu_operation operation;
} operator_rule;

// ---- Inputs ----

static bool is_scalar(const fr_edge *edge) {
    const fr_tensor *tensor = fr_edge_tensor(edge);
    return tensor && fr_shape_count(&tensor->shape) == 1;
}

static int remember(cpu_emitter *e, const fr_edge *edge, int value) {
    e->edges[e->edge_count] = edge;
    return e->values[e->edge_count++] = value;
}

static int constant(cpu_emitter *e, double value) {
    return fr_cpu_program_constant(&e->program, value);
}

int fr_cpu_emit_input(cpu_emitter *e, const fr_node *node, int index) {
    const fr_edge *edge = node->inputs[index];
    for (int i = 0; i < e->edge_count; i++)
        if (e->edges[i] == edge) return e->values[i];
    if (is_scalar(edge)) return remember(e, edge, fr_cpu_program_scalar(&e->program, fr_edge_tensor(edge)));
    fr_view view;
    if (e->status || (e->status = fr_cpu_view(e->lowering, edge, &view))) return remember(e, edge, constant(e, 0));
    int64_t elements = edge->weight ? 0 : fr_cpu_view_distinct(&view);
    int value = fr_cpu_program_input(&e->program, &view);
    if (elements > e->main_elements) {
        e->main = e->program.views[e->program.view_count - 1];
        e->main_elements = elements;
    }
    return remember(e, edge, value);
}

static int first_input(cpu_emitter *e, const fr_node *node) {
    return fr_cpu_emit_input(e, node, 0);
}

static bool has_integers(const fr_node *node, int index) {
    return fr_dtype_is_integer(node->inputs[index]->type.dtype);
}

// The first input, for an operation that exists only on floats.
static int real_input(cpu_emitter *e, const fr_node *node) {
    int x = first_input(e, node);
    return has_integers(node, 0) ? fr_cpu_program_cast(&e->program, x, FERRULE_FLOAT64) : x;
}

// ---- Emitters. The caller casts each one's result to the type of the node's output. ----

static int cast(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    return first_input(e, node);
}

static int unary(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    return cpu_program_unary(&e->program, operation, first_input(e, node));
}

static int formula(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    return cpu_program_unary(&e->program, operation, real_input(e, node));
}

// Combines all the inputs from left to right.
static int fold(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    int value = first_input(e, node);
    for (int i = 1; i < node->input_count; i++)
        value = cpu_program_binary(&e->program, operation, value, fr_cpu_emit_input(e, node, i));
    return value;
}

static int swapped(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    int a = first_input(e, node);
    return cpu_program_binary(&e->program, operation, fr_cpu_emit_input(e, node, 1), a);
}

static int against_zero(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    int x = first_input(e, node);
    return cpu_program_binary(&e->program, operation, x, constant(e, 0));
}

static int bitwise_not(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    int x = first_input(e, node);
    return cpu_program_binary(&e->program, CPU_OP_XOR, x, constant(e, -1));
}

static int shift(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    return fold(e, node,
                strcmp(ferrule_node_string(node, "direction", ""), "LEFT") ? CPU_OP_SHIFT_RIGHT : CPU_OP_SHIFT_LEFT);
}

static int mean(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    int sum = fold(e, node, operation);
    return cpu_program_binary(&e->program, CPU_OP_DIVIDE, sum, constant(e, node->input_count));
}

static int modulo(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    return fold(e, node, ferrule_node_int(node, "fmod", 0) ? CPU_OP_REMAINDER : CPU_OP_MODULO);
}

static int where(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    int condition = first_input(e, node), a = fr_cpu_emit_input(e, node, 1), b = fr_cpu_emit_input(e, node, 2);
    return cpu_program_ternary(&e->program, CPU_OP_SELECT, condition, a, b);
}

static int activation(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    fr_activation function = {0};
    fr_activation_of(node, &function);
    double alpha =
        fr_node_is(node, OP_HardSwish) ? 1.0 / 6 : function.alpha; // float32's sixth is too rough for float64
    return cpu_program_with(&e->program, CPU_OP_ACTIVATE + function.kind, real_input(e, node), alpha, function.beta);
}

static int relu(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    return has_integers(node, 0) ? against_zero(e, node, CPU_OP_MAXIMUM) : activation(e, node, operation);
}

static bool has_bounds_as_attributes(const fr_node *clip_node) {
    return ferrule_node_find_attribute(clip_node, "min", FERRULE_ATTRIBUTE_FLOAT) ||
           ferrule_node_find_attribute(clip_node, "max", FERRULE_ATTRIBUTE_FLOAT);
}

static int clip(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    if (has_bounds_as_attributes(node)) return activation(e, node, operation);
    int x = first_input(e, node);
    bool has_low = fr_node_input(node, 1), has_high = fr_node_input(node, 2);
    if (has_integers(node, 0) && !(has_low && has_high)) {
        if (!has_low && !has_high) return x;
        int bound = fr_cpu_emit_input(e, node, has_low ? 1 : 2);
        return cpu_program_binary(&e->program, has_low ? CPU_OP_MAXIMUM : CPU_OP_MINIMUM, x, bound);
    }
    int low = has_low ? fr_cpu_emit_input(e, node, 1) : constant(e, -INFINITY);
    int high = has_high ? fr_cpu_emit_input(e, node, 2) : constant(e, INFINITY);
    return cpu_program_ternary(&e->program, CPU_OP_CLIP, x, low, high);
}

static int inverse_of(cpu_emitter *e, int value) {
    return cpu_program_binary(&e->program, CPU_OP_DIVIDE, constant(e, 1), value);
}

static int multiplied_out(cpu_program *program, int x, int exponent) {
    if (exponent == 1) return x;
    int root = multiplied_out(program, x, exponent / 2),
        square = cpu_program_binary(program, CPU_OP_MULTIPLY, root, root);
    return exponent % 2 ? cpu_program_binary(program, CPU_OP_MULTIPLY, square, x) : square;
}

// An integer's power is exact, and wraps round, only if the exponent is an integer too.
static int integer_power(cpu_emitter *e, const fr_node *node) {
    cpu_program *program = &e->program;
    int x = first_input(e, node);
    double exponent;
    if (fr_edge_scalar(node->inputs[1], &exponent) && exponent >= 1 && exponent <= MAX_INTEGER_EXPONENT)
        return multiplied_out(program, x, (int)exponent);
    x = fr_cpu_program_cast(program, x, node->inputs[1]->type.dtype == FERRULE_UINT64 ? FERRULE_UINT64 : FERRULE_INT64);
    return cpu_program_binary(program, CPU_OP_POWER, x, fr_cpu_emit_input(e, node, 1));
}

static int power(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    if (has_integers(node, 0) && has_integers(node, 1)) return integer_power(e, node);
    cpu_program *program = &e->program;
    int x = real_input(e, node);
    double exponent = NAN;
    fr_edge_scalar(node->inputs[1], &exponent);
    double size = fabs(exponent);
    if (size == 0.5) {
        int root = cpu_program_unary(program, CPU_OP_POWER_ONE_HALF, x);
        return exponent < 0 ? inverse_of(e, root) : root;
    }
    if (size >= 1 && size <= MAX_FLOAT_EXPONENT && size == floor(size))
        return multiplied_out(program, exponent < 0 ? inverse_of(e, x) : x, (int)size);
    if (node->inputs[1]->type.dtype == FERRULE_FLOAT64 || has_integers(node, 1)) // float32 may not hold the exponent
        x = fr_cpu_program_cast(program, x, FERRULE_FLOAT64);
    return cpu_program_binary(program, CPU_OP_POWER, x, fr_cpu_emit_input(e, node, 1));
}

static int elu(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    double alpha = fr_node_number(node, "alpha");
    return cpu_program_with(&e->program, CPU_OP_ELU, first_input(e, node), alpha,
                            fr_node_is(node, OP_Celu) ? 1 / alpha : 1);
}

static int selu(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    int value = elu(e, node, operation);
    return cpu_program_binary(&e->program, CPU_OP_MULTIPLY, value, constant(e, fr_node_number(node, "gamma")));
}

static int thresholded_relu(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    return cpu_program_with(&e->program, CPU_OP_THRESHOLD, first_input(e, node), fr_node_number(node, "alpha"), 0);
}

static int shrink(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    (void)operation;
    return cpu_program_with(&e->program, CPU_OP_SHRINK, real_input(e, node), fr_node_number(node, "lambd"),
                            fr_node_number(node, "bias"));
}

static int is_infinite(cpu_emitter *e, const fr_node *node, cpu_operation operation) {
    bool negative = ferrule_node_int(node, "detect_negative", 1),
         positive = ferrule_node_int(node, "detect_positive", 1);
    int x = first_input(e, node);
    if (!negative && !positive) return constant(e, false);
    int low = constant(e, negative ? -INFINITY : INFINITY);
    return cpu_program_ternary(&e->program, operation, x, low, constant(e, positive ? INFINITY : -INFINITY));
}

#define FORMULA_RULE(op, result) [OP_##op] = {formula, CPU_OP_##op},
#define RULE(op, ...) [OP_##op] = {__VA_ARGS__},
static const operator_rule rules[OP_COUNT] = {CPU_FORMULA_OPS(FORMULA_RULE) CPU_EMITTED_OPS(RULE)};

#define NAME(op, ...) FR_OPS(op)
CPU_CONVERTER(elementwise, CPU_FORMULA_OPS(NAME) CPU_EMITTED_OPS(NAME), CPU_PROGRAM_TYPES, fr_cpu_convert_elementwise);

// ---- The cases that a program covers ----

// Old versions align their second operand by an axis. That agrees with NumPy's rule if it fills every axis, or none.
static bool broadcasts_as_numpy(const fr_node *node) {
    const fr_edge *second = fr_node_input(node, 1);
    if (!second || !fr_broadcasts_by_axis(node)) return true;
    return second->shape.rank == node->inputs[0]->shape.rank || fr_shape_count(&second->shape) == 1;
}

bool fr_cpu_can_emit(const fr_node *node) {
    emit_fn emit = rules[node->opcode].emit;
    const fr_edge *output = fr_node_output(node, 0);
    if (!output || node->input_count >= CPU_MAX_OPERANDS || !fr_dtype_in(output->type.dtype, CPU_PROGRAM_TYPES))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && !fr_dtype_in(node->inputs[i]->type.dtype, CPU_PROGRAM_TYPES)) return false;
    if (emit == fr_cpu_emit_batch_norm) return fr_cpu_is_inference_batch_norm(node);
    if (emit == fr_cpu_emit_quantiser) return fr_cpu_is_simple_quantiser(node);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && node->inputs[i]->shape.rank > output->shape.rank) return false;
    if (emit == clip && has_bounds_as_attributes(node)) return fr_activation_of(node, &(fr_activation){0});
    return broadcasts_as_numpy(node);
}

cpu_reading fr_cpu_input_reading(const fr_node *node, int index) {
    const fr_edge *edge = node->inputs[index];
    emit_fn emit = index > 0 && edge ? rules[node->opcode].emit : NULL;
    if (emit == fr_cpu_emit_batch_norm) return CPU_READS_OWN_VIEW;
    if (!edge || is_scalar(edge)) return CPU_READS_NO_VIEW;
    return emit == fr_cpu_emit_quantiser ? CPU_READS_OWN_VIEW : CPU_READS_SHARED_VIEW;
}

int fr_cpu_emitted_values(const fr_node *node) {
    // An input is read, widened and combined. Besides those there are constants, the result's cast, and its move. Some
    // operators are spelled out in several instructions.
    enum { PER_INPUT = 3, BESIDES = 4 + CPU_CAST_VALUES, SPELLED_OUT = 12 };
    emit_fn emit = rules[node->opcode].emit;
    bool is_long = emit == power || emit == fr_cpu_emit_batch_norm || emit == fr_cpu_emit_quantiser;
    return PER_INPUT * node->input_count + BESIDES + (is_long ? SPELLED_OUT : 0);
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
    return remember(e, output,
                    fr_cpu_program_cast(&e->program, rule->emit(e, node, rule->operation), output->type.dtype));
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
