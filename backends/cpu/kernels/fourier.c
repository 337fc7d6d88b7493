#include "cpu/kernels/fourier.h"

#include "base/numbers.h"
#include "cpu/vector/formats.h"

#define real float
#define NAMED(name) name##_f32
#include "cpu/kernels/fourier_body.h"
#undef real
#undef NAMED

#define real double
#define NAMED(name) name##_f64
#include "cpu/kernels/fourier_body.h"

const cpu_fourier_kernels CPU_KERNELS(fourier) = {transform_f32, transform_f64};
