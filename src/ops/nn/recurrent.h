// The parameters of RNN, GRU and LSTM, resolved.
#ifndef FR_OPS_NN_RECURRENT_H
#define FR_OPS_NN_RECURRENT_H

#include "ops/op.h"

#define FR_RECURRENT_ATTRIBUTES                                                                         \
    {"activation_alpha", ATTR_FLOATS}, {"activation_beta", ATTR_FLOATS}, {"activations", ATTR_STRINGS}, \
        {"clip", ATTR_FLOAT}, {"direction", ATTR_STRING}, {                                             \
        "hidden_size", ATTR_INT                                                                         \
    }

typedef enum fr_cell { FR_CELL_RNN, FR_CELL_GRU, FR_CELL_LSTM } fr_cell;

typedef enum fr_gate_function {
    FR_GATE_SIGMOID,
    FR_GATE_TANH,
    FR_GATE_RELU,
    FR_GATE_AFFINE,
    FR_GATE_LEAKY_RELU,
    FR_GATE_THRESHOLDED_RELU,
    FR_GATE_SCALED_TANH,
    FR_GATE_HARD_SIGMOID,
    FR_GATE_ELU,
    FR_GATE_SOFTSIGN,
    FR_GATE_SOFTPLUS,
} fr_gate_function;

typedef struct fr_gate_activation {
    fr_gate_function function;
    float alpha, beta;
} fr_gate_activation;

// Past a row's `sequence_lens`, Y is 0 and the state stays. A row of length 0 has final states of 0.
typedef struct fr_recurrence {
    fr_cell cell;
    int gates;        // 1; 3 (z, r, h); or 4 (i, o, f, c)
    int directions;   // the second of two runs backwards
    bool reverse;     // the only direction runs backwards
    bool batch_first; // layout 1: X is [batch, steps, input], Y [batch, steps, directions, hidden]
    int64_t steps, batch, input, hidden;
    float clip; // bounds each gate before its activation; INFINITY if there is no bound
    bool input_forget, linear_before_reset;
    fr_gate_activation activations[2][3]; // for each direction: f, g and h
} fr_recurrence;

// `x` and `r` are the shapes of inputs 0 and 2.
fr_status fr_recurrence_of(const fr_node *node, const fr_shape *x, const fr_shape *r, fr_recurrence *recurrence);

#endif
