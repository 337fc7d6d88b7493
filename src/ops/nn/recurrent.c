// RNN, GRU and LSTM.
#include "ops/nn/recurrent.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

enum { IN_X, IN_W, IN_R, IN_BIAS, IN_LENGTHS, IN_H, IN_C, IN_PEEPHOLES };

static const struct {
    const char *name;
    int parameters;
    float alpha, beta;
} functions[] = {
    [FR_GATE_SIGMOID] = {"Sigmoid"},
    [FR_GATE_TANH] = {"Tanh"},
    [FR_GATE_RELU] = {"Relu"},
    [FR_GATE_AFFINE] = {"Affine", 2, 1, 0},
    [FR_GATE_LEAKY_RELU] = {"LeakyRelu", 1, 0.01f},
    [FR_GATE_THRESHOLDED_RELU] = {"ThresholdedRelu", 1, 1},
    [FR_GATE_SCALED_TANH] = {"ScaledTanh", 2, 1, 1},
    [FR_GATE_HARD_SIGMOID] = {"HardSigmoid", 2, 0.2f, 0.5f},
    [FR_GATE_ELU] = {"Elu", 1, 1},
    [FR_GATE_SOFTSIGN] = {"Softsign"},
    [FR_GATE_SOFTPLUS] = {"Softplus"},
};

static fr_status direction_of(const fr_node *node, int *direction) {
    return FR_CHOICE(node, "direction", direction, "forward", "reverse", "bidirectional");
}

static fr_status function_named(const char *name, size_t *f) {
    for (*f = 0; *f < FR_COUNT_OF(functions); ++*f) {
        if (strcasecmp(name, functions[*f].name) == 0) return NULL;
    }
    *f = 0;
    return fr_error(FERRULE_UNSUPPORTED, "attribute 'activations' has '%.60s', which is not supported", name);
}

// Each function that has an alpha or a beta takes the next one listed.
static fr_status read_activations(const fr_node *node, fr_recurrence *r) {
    const fr_attribute *names = ferrule_node_find_attribute(node, "activations", FERRULE_ATTRIBUTE_STRINGS);
    size_t each = (size_t)r->cell + 1, count = each * r->directions, given = names ? names->count : 0;
    FR_CHECK_MODEL(given == 0 || given == count || given == 2 * each, "'activations' has %zu names, not %zu", given,
                   count);
    size_t alpha_count = 0, beta_count = 0, next_alpha = 0, next_beta = 0;
    const float *alphas = ferrule_node_floats(node, "activation_alpha", &alpha_count);
    const float *betas = ferrule_node_floats(node, "activation_beta", &beta_count);
    for (size_t i = 0; i < count; i++) {
        const char *usual = i % each == 0 && r->cell != FR_CELL_RNN ? "Sigmoid" : "Tanh";
        const char *name = given ? names->strings[i].bytes : usual;
        size_t f = 0;
        FR_TRY(function_named(name, &f));
        fr_gate_activation *activation = &r->activations[i / each][i % each];
        *activation = (fr_gate_activation){(fr_gate_function)f, functions[f].alpha, functions[f].beta};
        if (functions[f].parameters >= 1 && next_alpha < alpha_count) activation->alpha = alphas[next_alpha++];
        if (functions[f].parameters == 2 && next_beta < beta_count) activation->beta = betas[next_beta++];
    }
    return NULL;
}

fr_status fr_recurrence_of(const fr_node *node, const fr_shape *x, const fr_shape *r, fr_recurrence *recurrence) {
    FR_CHECK_INPUT(x->rank == 3 && r->rank == 3, "X %s and R %s need 3 axes each", fr_shape_text(x).chars,
                   fr_shape_text(r).chars);
    int direction;
    FR_TRY(direction_of(node, &direction));
    bool batch_first = ferrule_node_int(node, "layout", 0);
    *recurrence = (fr_recurrence){
        .cell = node->op->variant,
        .gates = node->op->variant == FR_CELL_RNN ? 1 : node->op->variant + 2,
        .directions = direction == 2 ? 2 : 1,
        .reverse = direction == 1,
        .batch_first = batch_first,
        .steps = x->dims[batch_first],
        .batch = x->dims[!batch_first],
        .input = x->dims[2],
        .hidden = r->dims[2],
        .clip = ferrule_node_float(node, "clip", INFINITY),
        .input_forget = ferrule_node_int(node, "input_forget", 0),
        .linear_before_reset = ferrule_node_int(node, "linear_before_reset", 0),
    };
    FR_CHECK_MODEL(ferrule_node_int(node, "hidden_size", r->dims[2]) == r->dims[2], "'hidden_size' does not match R %s",
                   fr_shape_text(r).chars);
    FR_CHECK_MODEL(recurrence->clip > 0, "'clip' must be positive");
    return read_activations(node, recurrence);
}

static fr_status recurrent_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const fr_attribute *names = ferrule_node_find_attribute(node, "activations", FERRULE_ATTRIBUTE_STRINGS);
    for (size_t i = 0; names && i < names->count; i++) FR_TRY(function_named(names->strings[i].bytes, &(size_t){0}));
    FR_TRY(direction_of(node, &(int){0}));
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_among(node, FR_INPUT(IN_LENGTHS), FERRULE_BIT(FERRULE_INT32)));
    return fr_inputs_alike(node, ~FR_INPUT(IN_LENGTHS), FR_FLOATS);
}

static fr_status recurrence_of_call(const fr_call *call, fr_recurrence *r) {
    return fr_recurrence_of(call->node, &call->in[IN_X]->shape, &call->in[IN_R]->shape, r);
}

static fr_status recurrent_shapes(fr_call *call) {
    fr_recurrence r;
    FR_TRY(recurrence_of_call(call, &r));
    int64_t d = r.directions, width = r.gates * r.hidden;
    fr_shape state = r.batch_first ? FR_SHAPE(r.batch, d, r.hidden) : FR_SHAPE(d, r.batch, r.hidden);
    FR_TRY(fr_input_has_shape(call, IN_W, FR_SHAPE(d, width, r.input)));
    FR_TRY(fr_input_has_shape(call, IN_R, FR_SHAPE(d, width, r.hidden)));
    FR_TRY(fr_input_has_shape(call, IN_BIAS, FR_SHAPE(d, 2 * width)));
    FR_TRY(fr_input_has_shape(call, IN_LENGTHS, FR_SHAPE(r.batch)));
    FR_TRY(fr_input_has_shape(call, IN_H, state));
    FR_TRY(fr_input_has_shape(call, IN_C, state));
    FR_TRY(fr_input_has_shape(call, IN_PEEPHOLES, FR_SHAPE(d, 3 * r.hidden)));
    fr_shape_output(call, 0,
                    r.batch_first ? FR_SHAPE(r.batch, r.steps, d, r.hidden) : FR_SHAPE(r.steps, d, r.batch, r.hidden));
    fr_shape_output(call, 1, state);
    fr_shape_output(call, 2, state);
    return NULL;
}

static double activate(const fr_gate_activation *a, double x) {
    switch (a->function) {
    case FR_GATE_SIGMOID: return 1 / (1 + exp(-x));
    case FR_GATE_TANH: return tanh(x);
    case FR_GATE_RELU: return x < 0 ? 0 : x;
    case FR_GATE_AFFINE: return a->alpha * x + a->beta;
    case FR_GATE_LEAKY_RELU: return x < 0 ? a->alpha * x : x;
    case FR_GATE_THRESHOLDED_RELU: return x > a->alpha ? x : 0;
    case FR_GATE_SCALED_TANH: return a->alpha * tanh(a->beta * x);
    case FR_GATE_HARD_SIGMOID: return fmin(fmax(a->alpha * x + a->beta, 0), 1);
    case FR_GATE_ELU: return x < 0 ? a->alpha * expm1(x) : x;
    case FR_GATE_SOFTSIGN: return x / (1 + fabs(x));
    default: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
    }
}

// One row of the batch going through one direction.
typedef struct walk {
    const fr_recurrence *r;
    const fr_tensor *weights; // R
    int direction;
    const double *bias;      // W's, then R's
    const double *peepholes; // i, o, f
    double *h, *c;
    double *carried; // what the last state adds to each gate
    double *reset;   // GRU's state after the reset gate
} walk;

static double gate(const walk *w, int activation, double x) {
    double clip = w->r->clip, below_top = x > clip ? clip : x;
    return activate(&w->r->activations[w->direction][activation], below_top < -clip ? -clip : below_top);
}

// Sets `carried`, for `count` gates from `first`, to state R' + R's bias.
static void carry(const walk *w, const double *state, int first, int count) {
    int64_t n = w->r->hidden, width = w->r->gates * n;
    memcpy(w->carried + first * n, w->bias + width + first * n, count * n * sizeof(double));
    fr_matrix transposed = {w->weights, (w->direction * width + first * n) * n, n, count * n, 1, n};
    fr_multiply_add(state, 1, &transposed, w->carried + first * n);
}

// In the functions for one time step, `fed` is the input's contribution to each gate.
static void rnn_step(const walk *w, const double *fed) {
    carry(w, w->h, 0, 1);
    for (int64_t j = 0; j < w->r->hidden; j++) w->h[j] = gate(w, 0, fed[j] + w->carried[j]);
}

static void gru_step(const walk *w, const double *fed) {
    int64_t n = w->r->hidden;
    carry(w, w->h, 0, w->r->linear_before_reset ? 3 : 2);
    for (int64_t j = 0; j < n; j++) {
        double reset = gate(w, 0, fed[n + j] + w->carried[n + j]);
        w->reset[j] = reset * w->h[j];
        if (w->r->linear_before_reset) w->carried[2 * n + j] *= reset;
    }
    if (!w->r->linear_before_reset) carry(w, w->reset, 2, 1);
    for (int64_t j = 0; j < n; j++) {
        double update = gate(w, 0, fed[j] + w->carried[j]);
        w->h[j] = (1 - update) * gate(w, 1, fed[2 * n + j] + w->carried[2 * n + j]) + update * w->h[j];
    }
}

static void lstm_step(const walk *w, const double *fed) {
    int64_t n = w->r->hidden;
    const double *p = w->peepholes;
    double *sums = w->carried;
    carry(w, w->h, 0, 4);
    for (int64_t j = 0; j < 4 * n; j++) sums[j] += fed[j];
    for (int64_t j = 0; j < n; j++) {
        double in = gate(w, 0, sums[j] + p[j] * w->c[j]);
        double forget = w->r->input_forget ? 1 - in : gate(w, 0, sums[2 * n + j] + p[2 * n + j] * w->c[j]);
        w->c[j] = forget * w->c[j] + in * gate(w, 1, sums[3 * n + j]);
        w->h[j] = gate(w, 0, sums[n + j] + p[n + j] * w->c[j]) * activate(&w->r->activations[w->direction][2], w->c[j]);
    }
}

// Runs one sequence in one direction. `fed` has a row of gate inputs for each row of X.
static fr_status walk_row(const fr_call *call, const walk *w, int64_t row, const double *fed, double *y) {
    static void (*const steps[])(const walk *, const double *) = {rnn_step, gru_step, lstm_step};
    const fr_recurrence *r = w->r;
    const fr_tensor *lengths = fr_call_input(call, IN_LENGTHS);
    int64_t length = lengths ? fr_get_int(lengths, row) : r->steps;
    FR_CHECK_INPUT(length >= 0 && length <= r->steps, "a sequence length of %" PRId64 " is outside 0 to %" PRId64,
                   length, r->steps);
    for (int64_t j = 0; length == 0 && j < r->hidden; j++) w->h[j] = w->c[j] = 0;
    for (int64_t i = 0; i < length; i++) {
        int64_t t = r->reverse || w->direction == 1 ? length - 1 - i : i;
        int64_t source = r->batch_first ? row * r->steps + t : t * r->batch + row;
        int64_t target = r->batch_first ? source * r->directions + w->direction
                                        : (t * r->directions + w->direction) * r->batch + row;
        steps[r->cell](w, fed + source * r->gates * r->hidden);
        memcpy(y + target * r->hidden, w->h, r->hidden * sizeof *y);
    }
    return NULL;
}

static fr_status recurrent_evaluate(fr_call *call) {
    fr_recurrence r;
    FR_TRY(recurrence_of_call(call, &r));
    int64_t n = r.hidden, width = r.gates * n, rows = r.steps * r.batch, states = r.directions * r.batch * n;
    double *x = fr_reals(call, call->in[IN_X]), *bias = fr_reals_or_zeros(call, IN_BIAS, r.directions * 2 * width);
    double *h = fr_reals_or_zeros(call, IN_H, states), *c = fr_reals_or_zeros(call, IN_C, states);
    double *peepholes = fr_reals_or_zeros(call, IN_PEEPHOLES, r.directions * 3 * n);
    double *fed = fr_zeros(call, rows * width), *y = fr_zeros(call, r.steps * states);
    walk w = {&r, call->in[IN_R], .carried = fr_zeros(call, width), .reset = fr_zeros(call, n)};
    FR_NEED(x && bias && h && c && peepholes && fed && y && w.carried && w.reset);

    for (w.direction = 0; w.direction < r.directions; w.direction++) {
        w.bias = bias + w.direction * 2 * width;
        w.peepholes = peepholes + w.direction * 3 * n;
        for (int64_t i = 0; i < rows; i++) memcpy(fed + i * width, w.bias, width * sizeof *fed);
        fr_matrix transposed = {call->in[IN_W], w.direction * width * r.input, r.input, width, 1, r.input};
        fr_multiply_add(x, rows, &transposed, fed);
        for (int64_t row = 0; row < r.batch; row++) {
            int64_t state = r.batch_first ? row * r.directions + w.direction : w.direction * r.batch + row;
            w.h = h + state * n;
            w.c = c + state * n;
            FR_TRY(walk_row(call, &w, row, fed, y));
        }
    }
    fr_output_reals(call, 0, y);
    fr_output_reals(call, 1, h);
    fr_output_reals(call, 2, c);
    return NULL;
}

static double recurrent_flops(const fr_call *call) {
    double weights = (double)(fr_shape_count(&call->in[IN_W]->shape) + fr_shape_count(&call->in[IN_R]->shape));
    return 2 * weights * (double)fr_shape_span(&call->in[IN_X]->shape, 0, 2);
}

static const char *recurrent_rows(fr_row_case *at) {
    static const fr_batch_roles steps_first = {.inputs = {[IN_X] = FR_BATCH_SECOND,
                                                          [IN_LENGTHS] = FR_BATCH_FIRST,
                                                          [IN_H] = FR_BATCH_SECOND,
                                                          [IN_C] = FR_BATCH_SECOND},
                                               .outputs = {FR_BATCH_THIRD, FR_BATCH_SECOND, FR_BATCH_SECOND}};
    static const fr_batch_roles batch_first = {
        .inputs =
            {[IN_X] = FR_BATCH_FIRST, [IN_LENGTHS] = FR_BATCH_FIRST, [IN_H] = FR_BATCH_FIRST, [IN_C] = FR_BATCH_FIRST},
        .outputs = {FR_BATCH_FIRST, FR_BATCH_FIRST, FR_BATCH_FIRST}};
    return fr_rows_by_roles(at, ferrule_node_int(at->node, "layout", 0) ? &batch_first : &steps_first);
}

#define RECURRENT(cell)                                                                                     \
    .min_inputs = 3, .variant = (cell), .types = recurrent_types, .shapes = recurrent_shapes,               \
    .evaluate = recurrent_evaluate, .flops = recurrent_flops, .flags = FR_OP_HEAVY, .rows = recurrent_rows, \
    .checked_inputs = FR_INPUT(IN_LENGTHS)

FR_OPERATOR(RNN, 1, RECURRENT(FR_CELL_RNN), .max_inputs = 6, .max_outputs = 2,
            FR_ATTRIBUTES(FR_RECURRENT_ATTRIBUTES, {"output_sequence", ATTR_INT, .until = 7},
                          {"layout", ATTR_SWITCH, .since = 14}),
            FR_HISTORY({7, FR_REDEFINED}));
FR_OPERATOR(GRU, 1, RECURRENT(FR_CELL_GRU), .max_inputs = 6, .max_outputs = 2,
            FR_ATTRIBUTES(FR_RECURRENT_ATTRIBUTES, {"output_sequence", ATTR_INT, .until = 7},
                          {"linear_before_reset", ATTR_INT, .since = 3}, {"layout", ATTR_SWITCH, .since = 14}),
            FR_HISTORY({7, FR_REDEFINED}));
FR_OPERATOR(LSTM, 1, RECURRENT(FR_CELL_LSTM), .max_inputs = 8, .max_outputs = 3,
            FR_ATTRIBUTES(FR_RECURRENT_ATTRIBUTES, {"input_forget", ATTR_SWITCH},
                          {"output_sequence", ATTR_INT, .until = 7}, {"layout", ATTR_SWITCH, .since = 14}),
            FR_HISTORY({7, FR_REDEFINED, .only_with = "output_sequence"}));
