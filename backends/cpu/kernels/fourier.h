// Discrete Fourier transforms of many series at once.
//
// The series of a batch lie side by side, so that a vector holds the same element of each, and the real and the
// imaginary parts lie apart:
//
//   re   [ element 0 of each series | element 1 of each series | ... ]
//   im   [ the same ]
//
// Stockham's FFT then needs no shuffles, for any radix. No arithmetic mixes two series. A real series of even length is
// transformed as a complex one of half that length. A length with a prime factor over CPU_LARGEST_RADIX becomes a
// convolution of a greater length, by Bluestein's method.
//
// The arithmetic is float64 for float32 series too. In float32 the faint bins of a steady signal cancel to exactly 0,
// and a model that divides the two parts to find a phase then gets NaN.
#ifndef CPU_KERNELS_FOURIER_H
#define CPU_KERNELS_FOURIER_H

#include <stdbool.h>
#include <stdint.h>

#define CPU_LARGEST_RADIX 7

typedef struct cpu_phasor {
    double re, im;
} cpu_phasor;

// The tables for one length.
typedef struct cpu_fourier {
    int64_t length;
    int64_t points;           // of the complex transform: `length`, or half of it
    int64_t size;             // of the FFT: `points`, or that of the convolution
    const cpu_phasor *roots;  // exp(-2 pi i k / size), for k below `size`
    const cpu_phasor *turns;  // exp(-2 pi i k / length), for k below `points`; NULL unless the length is halved
    const cpu_phasor *chirp;  // exp(-pi i k^2 / points), for k below `points`; NULL unless there is a convolution
    const cpu_phasor *filter; // the FFT of the chirp's conjugate, wrapped round both ways, over `size`
} cpu_fourier;

// Where series lie, in reals. Series i starts at i / inner * outer_stride + i % inner * inner_stride.
typedef struct cpu_series {
    void *data;
    int64_t inner, outer_stride, inner_stride;
    int64_t count, step; // of its elements
    int parts;           // 1 for real elements, and 2 for complex ones
} cpu_series;

typedef struct cpu_transform {
    cpu_fourier tables;
    cpu_series signal, spectrum; // a signal is cut short, or padded with zeros, to the tables' length
    const void *window;          // or NULL
    int64_t batch_size;          // the series that the workspace has room for
    bool is_inverse;
    bool is_mirrored; // the signal's upper half is the conjugate of its lower half, and is not read
} cpu_transform;

// The most series in a batch.
#define CPU_FOURIER_BATCH 8

// The doubles of workspace that a batch needs for each of its series.
static inline int64_t cpu_fourier_workspace(const cpu_fourier *tables) {
    return 4 * (tables->size + 1);
}

typedef void cpu_fourier_fn(const cpu_transform *transform, int64_t first, int64_t count, void *workspace);

typedef struct cpu_fourier_kernels {
    cpu_fourier_fn *floats, *doubles;
} cpu_fourier_kernels;

#endif
