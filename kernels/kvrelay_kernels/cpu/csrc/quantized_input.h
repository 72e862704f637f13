/* Rounds a matmul's input to 8-bit integers, for the integer dot products. Each span of 16 to 64
 * inputs has its own scale, so an outlier coarsens only its neighbours. */
#pragma once

/* How a backend multiplies a quad of codes by a quad of inputs. All three ways are exact.
 * - TO_INTS: dot_bytes adds four products to each 32-bit lane (VNNI, or Arm's SDOT).
 * - TO_SHORTS: dot_byte_pairs adds two products to each 16-bit lane. 8-bit codes would overflow it.
 * - AS_SHORTS: both sides are widened to 16 bits, and dot_shorts takes two products at a time. */
enum dot { TO_INTS, TO_SHORTS, AS_SHORTS };

INLINE enum dot dot_for(int64_t dtype) {
#if defined(HAS_DOT_BYTES)
    return TO_INTS;
#elif defined(HAS_DOT_BYTE_PAIRS)
    return dtype == INT8 ? AS_SHORTS : TO_SHORTS;
#else
    return AS_SHORTS;
#endif
}

/* One span of a row. Its terms follow: bytes, or for AS_SHORTS each quad's shorts 0, 2, 1 and 3. */
struct __attribute__((may_alias)) input_span {
    float unit;    /* The value of the integer 1. It is not finite if any input was not. */
    float total;   /* The sum of the terms, which the weights' offset multiplies. */
    int32_t start; /* What a lane of sums starts from, so that middle_code is subtracted. */
};

INLINE int64_t quad_bytes(int64_t dtype) { return dot_for(dtype) == AS_SHORTS ? 8 : 4; }

/* Returns where the next span goes. These are plain loops, which the compiler vectorizes. */
INLINE char *quantize_span(int64_t dtype, const float *x, int count, char *out) {
    int32_t top = bits_of(0x1p-100f); /* As integers, magnitudes order as floats do, NaN last. */
    for (int k = 0; k < count; k++) {
        const int32_t magnitude = bits_of(x[k]) & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    const float per_unit = 127 / float_of(top);
    int32_t terms[64], total = 0, first_pairs = 0;
    for (int k = 0; k < count; k++) {
        terms[k] = (int8_t)bits_of(x[k] * per_unit + 0x1.8p23f); /* The low bits are the nearest. */
        total += terms[k];
        first_pairs += terms[k] & ((k >> 1 & 1) - 1);
    }
    const int32_t middle = middle_code(dtype);
    struct input_span span = {float_of(top) / (is_fp4(dtype) ? 254 : 127), total, -middle * total};
    if (dot_for(dtype) == TO_SHORTS)
        span.start =
            (uint32_t)(-middle * (total - first_pairs)) << 16 | (uint16_t)(-middle * first_pairs);
#ifdef DOT_BYTES_IS_SIGNED /* That instruction reads an 8-bit code with its top bit flipped. */
    if (dtype == INT8) span.start = 0;
#endif
    memcpy(out, &span, sizeof span);
    out += sizeof span;
    if (dot_for(dtype) == AS_SHORTS) {
        int16_t wide[64];
        for (int k = 0; k < count; k += 4) {
            wide[k] = terms[k], wide[k + 1] = terms[k + 2];
            wide[k + 2] = terms[k + 1], wide[k + 3] = terms[k + 3];
        }
        memcpy(out, wide, 2 * count);
    } else {
        for (int k = 0; k < count; k++) out[k] = terms[k];
    }
    return out + count / 4 * quad_bytes(dtype);
}

/* The rotation of ../../hadamard.py, in place: signs, and then six levels of sums and differences.
 */
enum { ROTATED = 64 };
INLINE void rotate_block(float *x, bool back) {
    vec block[ROTATED / LANES], signs[ROTATED / LANES] = {0};
    UNROLLED (v, ROTATED / LANES) {
        UNROLLED (lane, LANES) {
            const int k = v * LANES + lane;
            signs[v][lane] = __builtin_parity(k & k >> 3) ? -0.125f : 0.125f;
        }
        block[v] = back ? load(x + v * LANES) : load(x + v * LANES) * signs[v];
    }
    UNROLLED (level, 6)
        UNROLLED (v, ROTATED / LANES) {
            const int stride = 1 << level, other = v ^ stride / LANES;
            const vec own = block[v];
            if (stride < LANES) {
                vec partners = {0}, sign = {0};
                UNROLLED (lane, LANES)
                    partners[lane] = own[(lane ^ stride) % LANES],
                    sign[lane] = lane & stride ? -1 : 1;
                block[v] = own * sign + partners;
            } else if (v < other) {
                block[v] = own + block[other], block[other] = own - block[other];
            }
        }
    UNROLLED (v, ROTATED / LANES) store(x + v * LANES, back ? block[v] * signs[v] : block[v]);
}

/* x has m's inputs, and room to be padded to whole runs. */
INLINE void quantize_input(const struct matrix *m, float *x, char *left) {
    const int64_t padded = m->runs * m->run, dtype = m->dtype;
    const int count = inputs_in_block(dtype) * blocks_in_span(dtype, m);
    memset(x + m->inputs, 0, (padded - m->inputs) * sizeof *x);
    for (int64_t k = 0; m->rotated && k < padded; k += ROTATED) rotate_block(x + k, false);
    for (int64_t k = 0; dtype == FP8 && k < padded; k += LANES) store(left + 4 * k, load(x + k));
    for (int64_t k = 0; dtype != FP8 && k < padded; k += count)
        left = count == 16   ? quantize_span(dtype, x + k, 16, left)
               : count == 32 ? quantize_span(dtype, x + k, 32, left)
                             : quantize_span(dtype, x + k, 64, left);
}
