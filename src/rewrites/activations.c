// Activations that are spelled out, such as Gelu(x) = 0.5 * x + 0.5 * x * Erf(x / sqrt(2)).
//
// Each is a polynomial in x and in one "gate" (here Erf), whose argument is another polynomial in x. Multiplying the
// arithmetic out finds it however the exporter ordered and bracketed it. Arithmetic that cancels on paper, as in
// (x + 1e8) - 1e8, can round, overflow or make a NaN in float32, so terms may not cancel, and coefficients must be
// moderate.
#include <math.h>

#include "ops/activation.h"
#include "rewrites/patterns.h"

#define X_POWERS 4
// How many arithmetic nodes are followed: to multiply a polynomial out, and from the result back to the gate.
#define DEEPEST 6
#define DEEPEST_GATE 3
// Constants are written to about six digits.
#define TOLERANCE 5e-6
#define LARGEST_COEFFICIENT 256.0

// terms[g][p] multiplies gate^g * x^p.
typedef struct polynomial {
    double terms[2][X_POWERS];
} polynomial;

typedef struct unknowns {
    fr_edge *x;
    const fr_edge *gate;
    int rank; // the highest among the constants
} unknowns;

typedef enum arithmetic { NOT_ARITHMETIC, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER } arithmetic;

static arithmetic arithmetic_of(const fr_edge *edge) {
    static const fr_opcode names[] = {
        [ADD] = OP_Add, [SUBTRACT] = OP_Sub, [MULTIPLY] = OP_Mul, [DIVIDE] = OP_Div, [POWER] = OP_Pow};
    for (arithmetic kind = ADD; kind <= POWER; kind++)
        if (fr_made_by(edge, names[kind])) return kind;
    return NOT_ARITHMETIC;
}

static bool accumulate(double *sum, double term) {
    if (term == 0) return true;
    bool cancels = *sum * term < 0;
    *sum += term;
    return !cancels && fabs(*sum) <= LARGEST_COEFFICIENT && fabs(*sum) >= 1 / LARGEST_COEFFICIENT;
}

static bool multiply(polynomial a, polynomial b, polynomial *product) {
    *product = (polynomial){0};
    for (int i = 0; i < 2 * X_POWERS; i++) {
        for (int j = 0; j < 2 * X_POWERS; j++) {
            double term = a.terms[i / X_POWERS][i % X_POWERS] * b.terms[j / X_POWERS][j % X_POWERS];
            int gates = i / X_POWERS + j / X_POWERS, power = i % X_POWERS + j % X_POWERS;
            if (term == 0) continue;
            if (gates > 1 || power >= X_POWERS || !accumulate(&product->terms[gates][power], term)) return false;
        }
    }
    return true;
}

static bool expand(const fr_edge *edge, unknowns *in, int depth, polynomial *result) {
    *result = (polynomial){.terms = {{0, edge == in->x}, {edge == in->gate}}};
    if (edge == in->x || edge == in->gate) return true;
    if (fr_match_scalar(edge, &result->terms[0][0], &in->rank)) return result->terms[0][0] != 0;
    arithmetic kind = arithmetic_of(edge);
    polynomial a, b = {0};
    if (!kind || depth == 0 || !expand(edge->producer->inputs[0], in, depth - 1, &a)) return false;
    const fr_edge *second = edge->producer->inputs[1];
    if (kind == DIVIDE || kind == POWER) {
        double number;
        if (!fr_match_scalar(second, &number, &in->rank) || isinf(number)) return false;
        b.terms[0][0] = 1 / number;
        if (kind == DIVIDE) return multiply(a, b, result);
        return (number == 2 || number == 3) && multiply(a, a, result) && (number == 2 || multiply(a, *result, result));
    }
    if (!expand(second, in, depth - 1, &b)) return false;
    if (kind == MULTIPLY) return multiply(a, b, result);
    *result = a;
    for (int g = 0; g < 2; g++)
        for (int p = 0; p < X_POWERS; p++)
            if (!accumulate(&result->terms[g][p], (kind == ADD ? 1 : -1) * b.terms[g][p])) return false;
    return true;
}

static bool is_near(const polynomial *found, polynomial wanted) {
    for (int g = 0; g < 2; g++)
        for (int p = 0; p < X_POWERS; p++)
            if (!(fabs(found->terms[g][p] - wanted.terms[g][p]) <= TOLERANCE * fabs(wanted.terms[g][p]))) return false;
    return true;
}

// Reads a Clip to [0, height], or a HardSigmoid, as height * clamp(argument, 0, 1), and rescales `argument` to match.
static bool as_hard_sigmoid(const fr_node *gate, polynomial *argument, double *height) {
    fr_activation function;
    if (!fr_activation_of(gate, &function)) return false;
    bool is_clamp =
        function.kind == FR_ACT_CLAMP && function.alpha == 0 && function.beta > 0 && isfinite(function.beta);
    if (!is_clamp && function.kind != FR_ACT_HARD_SIGMOID) return false;
    *height = is_clamp ? function.beta : 1;
    for (int p = 0; p < X_POWERS; p++) argument->terms[0][p] *= is_clamp ? 1 / *height : function.alpha;
    if (!is_clamp) argument->terms[0][0] += function.beta;
    return true;
}

// Emits the operator that computes `whole` when the gate is applied to `argument`. Returns NULL if there is none.
static fr_edge *emit_known(fr_builder *builder, const fr_node *gate, polynomial argument, const polynomial *whole,
                           fr_edge *x) {
    const polynomial half_of_x_times_one_plus_gate = {{{0, 0.5}, {0, 0.5}}};
    double slope = argument.terms[0][1], root = sqrt(M_2_PI), height;
    if (fr_node_is(gate, OP_Erf) || fr_node_is(gate, OP_Tanh)) {
        bool is_tanh = fr_node_is(gate, OP_Tanh);
        polynomial wanted = is_tanh ? (polynomial){{{0, root, 0, root * 0.044715}}} : (polynomial){{{0, M_SQRT1_2}}};
        if (!is_near(&argument, wanted) || !is_near(whole, half_of_x_times_one_plus_gate)) return NULL;
        fr_with_string(builder, "approximate", is_tanh ? "tanh" : "none");
        return FR_EMIT(builder, OP_Gelu, x);
    }
    if (fr_node_is(gate, OP_Sigmoid)) {
        if (!is_near(&argument, (polynomial){{{0, slope}}}) || !is_near(whole, (polynomial){{{0}, {0, 1}}}))
            return NULL;
        fr_with_float(builder, "alpha", (float)slope);
        return FR_EMIT(builder, OP_Swish, x);
    }
    if (!as_hard_sigmoid(gate, &argument, &height) || !is_near(&argument, (polynomial){{{0.5, 1.0 / 6}}})) return NULL;
    if (is_near(whole, (polynomial){{{0}, {0, 1 / height}}})) return FR_EMIT(builder, OP_HardSwish, x);
    if (!is_near(whole, (polynomial){{{0}, {1 / height}}})) return NULL;
    fr_with_float(builder, "alpha", 1.0f / 6);
    fr_with_float(builder, "beta", 0.5f);
    return FR_EMIT(builder, OP_HardSigmoid, x);
}

// Tries each value on the way into the gate as x.
static bool try_gate(fr_builder *builder, fr_node *node, const fr_node *gate) {
    fr_edge *x = gate->inputs[0];
    for (int depth = 0; depth <= DEEPEST; depth++) {
        unknowns in = {x, gate->outputs[0]};
        polynomial argument, whole;
        if (expand(gate->inputs[0], &in, DEEPEST, &argument) && expand(node->outputs[0], &in, DEEPEST, &whole)) {
            fr_edge *result = emit_known(builder, gate, argument, &whole, x);
            if (result) fr_emit_result_of_rank(builder, node, result, in.rank);
            if (result) return true;
        }
        if (!arithmetic_of(x)) break;
        x = x->producer->inputs[x->producer->inputs[0]->weight != NULL];
    }
    return false;
}

static bool try_gates_under(fr_builder *builder, fr_node *node, const fr_edge *edge, int depth) {
    static const fr_opcode gates[] = {OP_Erf, OP_Tanh, OP_Sigmoid, OP_HardSigmoid, OP_Clip};
    if (depth > 0 && arithmetic_of(edge))
        return try_gates_under(builder, node, edge->producer->inputs[0], depth - 1) ||
               try_gates_under(builder, node, edge->producer->inputs[1], depth - 1);
    for (size_t i = 0; i < FR_COUNT_OF(gates); i++)
        if (fr_made_by(edge, gates[i])) return try_gate(builder, node, edge->producer);
    return false;
}

bool fr_rewrite_activation(fr_builder *builder, fr_node *node) {
    const fr_edge *result = node->outputs[0];
    return result->type.dtype == FERRULE_FLOAT32 && arithmetic_of(result) &&
           try_gates_under(builder, node, result, DEEPEST_GATE);
}
