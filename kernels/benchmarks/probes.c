/* Loops that measure one core's limits. benchmarks/limits.py builds this with BACKEND_SOURCE
 * set to one backend's file, whose vector primitives it uses. Each returns the operations or bytes
 * done. */
#define PRIMITIVES_ONLY
#include BACKEND_SOURCE

static volatile float probe_sink; /* Keeps the loops from being optimised away. */

/* Independent chains of the backend's best multiply-add, with no memory traffic. */
enum { CHAINS = REGISTERS * 3 / 4 };

KERNEL double probe_floats(int64_t rounds) {
    const float a = probe_sink;
    vec sums[CHAINS], b = splat(probe_sink);
    UNROLLED (i, CHAINS) sums[i] = splat(probe_sink);
    for (int64_t round = 0; round < rounds; round++)
        UNROLLED (i, CHAINS) sums[i] = multiply_add(BF16, a, b, sums[i]);
    UNROLLED (i, CHAINS) probe_sink = sums[i][0];
    return (double)rounds * CHAINS * LANES * (HAS_DOT_PAIRS ? 4 : 2);
}

/* As for 8-bit weights. Each chain feeds its own product, or the compiler would compute one for all
 * of them. */
KERNEL double probe_integers(int64_t rounds) {
    ivec sums[CHAINS], b = (ivec)splat(probe_sink);
    UNROLLED (i, CHAINS) sums[i] = (ivec)splat(probe_sink);
    for (int64_t round = 0; round < rounds; round++)
        UNROLLED (i, CHAINS) sums[i] = add_products(INT8, sums[i], b, sums[i]);
    UNROLLED (i, CHAINS) probe_sink = sums[i][0];
    return (double)rounds * CHAINS * LANES * (dot_for(INT8) == AS_SHORTS ? 4 : 8);
}

EXPORT TARGET double probe_multiply_add(int64_t rounds, bool integers) {
    return (integers ? probe_integers : probe_floats)(rounds);
}

/* Reads data as several interleaved streams, since cores differ in how many serve them best. */
EXPORT TARGET double probe_read(const char *data, int64_t bytes, int streams) {
    const int64_t length = bytes / streams / 64 * 64, lead = 4 * LEAD_BYTES / streams;
    uvec seen = {0};
    for (int64_t offset = 0; offset < length; offset += 64)
        for (const char *p = data + offset; p < data + streams * length; p += length) {
            __builtin_prefetch(p + lead);
            uvec line = {0};
            UNROLLED (v, GROUP_VECS) line |= (uvec)load(p + v * sizeof(vec));
            seen |= line;
        }
    for (int lane = 0; lane < LANES; lane++) probe_sink = seen[lane] & 1;
    return (double)length * streams;
}
