// The parameters of DFT and STFT.
#ifndef FR_OPS_NN_SIGNAL_H
#define FR_OPS_NN_SIGNAL_H

#include "ops/op.h"

typedef struct fr_dft {
    bool inverse, onesided;
    int axis;
    int64_t length;
} fr_dft;

fr_status fr_dft_of(const fr_call *call, fr_dft *d);

#define FR_STFT_WINDOW 2 // its input

typedef struct fr_framing {
    int64_t step, length;
    int64_t parts; // 1 for a real signal, and 2 for a complex one
} fr_framing;

fr_status fr_framing_of(const fr_call *call, fr_framing *frames);

#endif
