/* The BF16 dot-product instruction always flushes denormals to zero, so every backend must. */
#pragma once
#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define KERNEL_FLOAT_MODE 0x9fc0 /* Round to nearest, no traps, FTZ and DAZ. */
static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return old;
}
#elif defined(__aarch64__)
#define KERNEL_FLOAT_MODE (1 << 24) /* Round to nearest, no traps, FZ. */
static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}
#else
#define KERNEL_FLOAT_MODE 0
static inline uint64_t swap_float_mode(uint64_t mode) { return mode; }
#endif
