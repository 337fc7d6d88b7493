// As much of CUDA C++ as the generated kernels use, for the host's compiler. It includes no system header, for speed.
#include "image.h"

extern "C" kernel_entry entry;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static // one block runs at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx entry.thread
#define blockIdx entry.block
#define blockDim entry.block_size
#define gridDim entry.grid_size
#define __syncthreads() entry.barrier()
#define __int_as_float(bits) __builtin_bit_cast(float, (int)(bits))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))

struct __align__(16) float4 {
    float x, y, z, w;
};

#define UNARY(name) inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(erfc)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(round)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign)
#undef UNARY
#undef BINARY
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
template <class T> T min(T x, T y) { return y < x ? y : x; }
template <class T> T max(T x, T y) { return y > x ? y : x; }

// The two instructions of PTX that appear in `asm`: the conversions between float32 and float16.
inline float ptx(unsigned short bits) { return (float)__builtin_bit_cast(_Float16, bits); }
inline unsigned short ptx(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

// ---- Calling a kernel, whatever its parameters ----

template <class... Parameters> struct caller;

template <class Last> struct caller<Last> {
    static const unsigned struct_bytes = sizeof(Last);
    template <class Kernel, class... Taken>
    static void call(Kernel kernel, void *const *, const void *last, Taken... taken) {
        kernel(taken..., *(const Last *)last);
    }
};

template <class Pointee, class Next, class... Rest> struct caller<Pointee *, Next, Rest...> {
    static const unsigned struct_bytes = caller<Next, Rest...>::struct_bytes;
    template <class Kernel, class... Taken>
    static void call(Kernel kernel, void *const *pointers, const void *last, Taken... taken) {
        caller<Next, Rest...>::call(kernel, pointers + 1, last, taken..., (Pointee *)*pointers);
    }
};

template <auto kernel, class... Parameters> constexpr kernel_entry entry_of(void (*)(Parameters...)) {
    return {sizeof...(Parameters) - 1, caller<Parameters...>::struct_bytes,
            [](void *const *pointers, const void *last) { caller<Parameters...>::call(kernel, pointers, last); }};
}
