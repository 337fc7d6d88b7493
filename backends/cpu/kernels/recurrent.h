// One step of a recurrent layer, for one row of the batch.
#ifndef CPU_KERNELS_RECURRENT_H
#define CPU_KERNELS_RECURRENT_H

#include "ops/activation.h"

typedef struct cpu_cell {
    int64_t hidden;
    // The functions are the operator's defaults, with no clip, peepholes or coupled gates.
    bool is_default;
    fr_activation functions[3];
    float clip;
    bool input_forget, linear_before_reset;
    const float *peepholes; // or NULL
} cpu_cell;

typedef struct cpu_cell_row {
    const float *gates; // the sum for each gate, one gate after another
    float *h, *c;       // the states, which are updated
    float *extra;       // GRU's: the state's product for the new gate
    float *y;           // gets the new `h`
} cpu_cell_row;

// y += x * matrix, where the matrix is float32 panels as in matrix.h.
typedef struct cpu_gemv {
    const float *x, *panels;
    int64_t K, N, panel_width;
    float *y;
    // Reading the matrix from its end on every other step begins with the part that is still in the cache.
    bool backwards;
} cpu_gemv;

typedef void (*cpu_cell_fn)(const cpu_cell *cell, const cpu_cell_row *row);

typedef struct cpu_recurrent_kernels {
    void (*gemv)(const cpu_gemv *args);
    cpu_cell_fn rnn, gru, lstm;
    // Puts the state, scaled by the reset gate, in `extra`.
    cpu_cell_fn gru_reset;
} cpu_recurrent_kernels;

#endif
