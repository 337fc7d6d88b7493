// One time step of an RNN, GRU or LSTM, for one row of the batch. The gates' pre-activations already hold x * W + bias,
// from one GEMM for all time steps. A GEMV adds h * R to them, and then a cell function updates the states. Each box is
// `hidden` floats, in ONNX's order:
//
//   RNN    [ new ]
//   GRU    [ update | reset | new ]
//   LSTM   [ input | output | forget | candidate ]
#ifndef CPU_KERNELS_RECURRENT_H
#define CPU_KERNELS_RECURRENT_H

#include "ops/activation.h"

typedef struct cpu_cell {
    int64_t hidden;
    // Set if the activations are the operator's defaults, and there are no clip, peepholes or coupled gates.
    bool is_default;
    fr_activation functions[3];
    float clip;
    bool input_forget, linear_before_reset;
    const float *peepholes; // or NULL
} cpu_cell;

typedef struct cpu_cell_row {
    const float *gates; // the pre-activations, laid out as above
    float *h, *c;       // the states, which are updated
    float *extra;       // for a GRU's new gate: h * R if `linear_before_reset`, and otherwise reset * h
    float *y;           // gets the new `h`
} cpu_cell_row;

// y += x * matrix. The operands are floats and the panels of matrix.h, or are scaled as in scaled.h.
typedef struct cpu_gemv {
    const void *x, *panels;
    int64_t K, N, panel_width;
    float *y;
    // Reads the matrix from its end. Callers alternate this, so that each time step starts on the part that the last
    // one left in the cache.
    bool backwards;
} cpu_gemv;

// The last three are only for x86.
typedef enum cpu_gemv_method { CPU_GEMV_INT16, CPU_GEMV_INT16_VNNI, CPU_GEMV_INT8, CPU_GEMV_INT8_VNNI } cpu_gemv_method;

typedef void (*cpu_cell_fn)(const cpu_cell *cell, const cpu_cell_row *row);

typedef struct cpu_recurrent_kernels {
    void (*gemv)(const cpu_gemv *args);
    // It leaves out the remainders of x and the outliers of the matrix. K counts words.
    void (*scaled_gemv)(const cpu_gemv *args, cpu_gemv_method method);
    cpu_cell_fn rnn, gru, lstm;
    // Puts the state, scaled by the reset gate, in `extra`.
    cpu_cell_fn gru_reset;
} cpu_recurrent_kernels;

#endif
