// A stand-in for NVIDIA's driver, NVRTC, cuBLASLt and cuDNN. It computes real answers on the host, and notes each
// breach of their documented rules as a violation. It is as strict as those rules allow:
// - a device address is not a host address, is never reused, and is good only in its own device's context;
// - new memory is full of NaNs, and has guards after it;
// - nothing on a stream runs until that stream, or a later event on it, is waited for;
// - a handle is good only for its own kind of object, until that is destroyed.
#ifndef CUDA_DOUBLE_H
#define CUDA_DOUBLE_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DEVICE_COUNT 3
#define DEVICE_BYTES ((size_t)4 << 30)
#define ANY_DEVICE (-1)

// ---- What the tests call ----

// Forgets counts, violations, planned failures and limits.
void double_reset(void);
// One line for each since the last reset.
const char *double_violations(void);
// Calls that were made with the device's context current, or with any or none for ANY_DEVICE. "" is every function.
long double_calls(const char *function, int device);
// How many objects of a kind there are; "" is every kind.
long double_live(const char *kind);
// Has the next `count` calls of the function return `code`.
void double_fail(const char *function, int code, int count);
// 0 is all of DEVICE_BYTES.
void double_limit_memory(int device, size_t bytes);
// During the next capture, another thread synchronises the device, which voids it.
void double_void_next_capture(void);
// Where the host can see `bytes` of a device's memory; NULL, and a violation, if they are not in one allocation.
void *double_resolve(CUdeviceptr address, size_t bytes, int device);

// ---- Calls and objects ----

int architecture_of(int device); // 80, 90, and one that is newer than any NVRTC
int current_device(void);        // ANY_DEVICE if the thread has no context
// Gives false, so that it can end a chain of checks.
bool violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

int begin_call(const char *function);
void end_call(const int *failure);
// Starts each function: holds the one lock until it returns, counts the call, and fails it if that was planned.
#define ENTER()                                                                  \
    __attribute__((cleanup(end_call))) const int planned = begin_call(__func__); \
    if (planned) return planned

// Returns `code` from the function, with a violation, unless the condition holds.
#define REQUIRE(condition, code)                             \
    do {                                                     \
        if (!(condition)) {                                  \
            violation("this does not hold: %s", #condition); \
            return (code);                                   \
        }                                                    \
    } while (0)

typedef struct object {
    struct object *next;
    const char *kind;
    int device;
    bool alive;
} object;

// Zeroed, and never freed, so that a stale handle can be told.
void *create_object(const char *kind, size_t size, int device);
// Whether it is alive, of the kind, and of the device unless either is ANY_DEVICE. A violation if not.
bool is_usable(const void *handle, const char *kind, int device);
bool destroy_object(void *handle, const char *kind);
#define CREATE(type, device) ((type *)create_object(#type, sizeof(type), device))
#define USABLE(type, handle) is_usable(handle, #type, current_device())
#define DESTROY(type, handle) destroy_object(handle, #type)

// ---- Streams ----

// `run` gets a copy of the `size` bytes at `arguments`, each time that the work is done.
typedef void (*work_fn)(const void *arguments, int device);
CUresult enqueue(CUstream handle, work_fn run, const void *arguments, size_t size);
bool is_capturing(CUstream handle);
// A call that is unsafe during a capture, such as allocating, asks this. Where the thread's capture mode forbids the
// call, it voids the captures concerned and gives false.
bool spares_captures(void);

// Fills a workspace with NaNs, as a library may.
void scribble(CUdeviceptr workspace, size_t bytes, int device);

// Rounds to the nearest number with this many bits after the point: 10 for tf32 and float16, and 23 for float32.
static inline float round_to_bits(float number, int bits) {
    union {
        float number;
        uint32_t word;
    } form = {number};
    uint32_t step = 1U << (23 - bits);
    if (number == number) form.word = (form.word + step / 2) & ~(step - 1);
    return form.number;
}

#endif
