#include "runtime.h"
#ifdef __aarch64__
#define BACKEND backend_neon_dot
#define BACKEND_NAME "neon-dot"
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "neon.h"

/* In assembly, since older compilers declare the intrinsic only if the whole file may use it. */
#define HAS_DOT_BYTES
#define DOT_BYTES_IS_SIGNED
INLINE ivec dot_bytes(ivec codes, ivec terms, ivec sum) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(terms));
    return sum;
}

#include "body.h"
#endif
