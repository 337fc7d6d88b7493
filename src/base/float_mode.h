// The calling thread's floating-point control state.
#ifndef FR_BASE_FLOAT_MODE_H
#define FR_BASE_FLOAT_MODE_H

#include <stdint.h>

typedef uint64_t fr_float_mode;

// FR_FLOAT_STANDARD rounds to nearest and traps nothing. FR_FLOAT_FLUSH also counts subnormal numbers as zero.
#if defined(__x86_64__)
#define FR_FLOAT_STANDARD 0x1f80u
#define FR_FLOAT_FLUSH (FR_FLOAT_STANDARD | 0x8040u)

static inline fr_float_mode fr_float_mode_get(void) {
    return __builtin_ia32_stmxcsr();
}

static inline void fr_float_mode_set(fr_float_mode mode) {
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
#define FR_FLOAT_STANDARD 0u
#define FR_FLOAT_FLUSH (1u << 24)

static inline fr_float_mode fr_float_mode_get(void) {
    fr_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void fr_float_mode_set(fr_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
#define FR_FLOAT_STANDARD 0u
#define FR_FLOAT_FLUSH 0u

static inline fr_float_mode fr_float_mode_get(void) {
    return 0;
}

static inline void fr_float_mode_set(fr_float_mode mode) {
    (void)mode;
}
#endif

// Sets FR_FLOAT_STANDARD, and returns the mode to restore. The application may have turned on flush-to-zero or another
// rounding mode, which new threads inherit. That must change neither results nor weights that are cached for other
// processes.
static inline fr_float_mode fr_float_mode_enter(void) {
    fr_float_mode callers = fr_float_mode_get();
    fr_float_mode_set(FR_FLOAT_STANDARD);
    return callers;
}

#endif
