/* How quantized weights are stored, and how a vector of them is unpacked in registers.
 * ../../quantized.py says what the codes and headers mean.
 *
 * A step is one 32-bit word for each of 16 columns. A run is the steps of its header, and then
 * those of its codes, which are stored unsigned. A quad is 4 consecutive inputs.
 * - With 8 bits, a word is a quad.
 * - With fewer, a word has one quad in its bytes' low nibbles and the next in their high ones.
 * - With 5 or 6, each 32 or 16 inputs end with a word of their high bits (../../bit_planes.py).
 * In FP8's codes and a K-quant's first header step, all 16 words' low halves come first. */
#pragma once

enum { QUANTIZED_STEP_BYTES = 4 * GROUP };

INLINE bool is_quantized(int64_t dtype) { return dtype >= INT8; }
INLINE bool is_fp4(int64_t dtype) { return dtype == MXFP4 || dtype == NVFP4; }
INLINE bool is_k_quant(int64_t dtype) { return dtype >= Q4K; }

INLINE int bits_in_code(int64_t dtype) {
    if (dtype == INT8 || dtype == FP8) return 8;
    return dtype == Q6K ? 6 : dtype == INT5 || dtype == Q5K ? 5 : 4;
}

INLINE int64_t steps_in_run(const struct matrix *m) {
    return m->header_words + m->run * bits_in_code(m->dtype) / 32;
}

/* A block is the inputs whose words are unpacked together. */
INLINE int inputs_in_block(int64_t dtype) { return dtype == Q6K || dtype == NVFP4 ? 16 : 32; }
INLINE int steps_in_block(int64_t dtype) {
    return inputs_in_block(dtype) * bits_in_code(dtype) / 32;
}

/* A span is the inputs that are summed as integers, and have one scale. It is a block, except that
 * rotated inputs have no outliers to keep apart. */
INLINE int blocks_in_span(int64_t dtype, const struct matrix *m) {
    return dtype == INT8 && m->rotated ? 2 : 1;
}

/* Products are summed as if this were subtracted from each unpacked code. With it, half of a span's
 * products add up to no more than 16 bits hold, which AVX2 relies on. */
INLINE int middle_code(int64_t dtype) {
    return dtype == Q4K ? 0 : is_fp4(dtype) ? 12 : 1 << (bits_in_code(dtype) - 1);
}

/* A mask for each byte. If registers are `scarce` it is loaded at each use, so no sum is spilled.
 */
#define BYTE_MASK(value, scarce)                                  \
    ({                                                            \
        static const volatile union {                             \
            uint8_t bytes[4 * LANES];                             \
            uvec all;                                             \
        } in_memory = {{[0 ... 4 * LANES - 1] = value}};          \
        scarce ? in_memory.all : (uvec){0} + value * 0x01010101u; \
    })

/* The unsigned codes of a block's quad, one in each byte. An FP4 number x becomes 2x + 12. */
INLINE uvec load_quad(int dtype, const char *block, int quad, bool scarce) {
    const int bits = bits_in_code(dtype);
    if (bits == 8) return (uvec)load(block + quad * QUANTIZED_STEP_BYTES);
    const uvec nibbles = (uvec)load(block + quad / 2 * QUANTIZED_STEP_BYTES);
    const uvec low = nibbles >> quad % 2 * 4 & BYTE_MASK(0x0f, scarce);
    if (is_fp4(dtype)) {
        static const uint8_t numbers[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                            12, 11, 10, 9,  8,  6,  4,  0};
        return look_up_bytes(numbers, low);
    }
    if (bits == 4) return low;
    const uvec highs = (uvec)load(block + (steps_in_block(dtype) - 1) * QUANTIZED_STEP_BYTES);
    const int place = quad * (bits - 4);
    const uvec moved = place < 4 ? highs << (4 - place) : highs >> (place - 4);
    return low | (moved & (bits == 5 ? BYTE_MASK(0x10, scarce) : BYTE_MASK(0x30, scarce)));
}

INLINE vec floats_of(ivec integers) { return __builtin_convertvector(integers, vec); }

/* One byte of each column's header, signed. The load starts early, to leave that byte on top. */
INLINE ivec header_byte(const char *header, uint64_t index) {
    return (ivec)load(header + index / 4 * QUANTIZED_STEP_BYTES + index % 4 - 3) >> 24;
}

/* MXFP4's scale is an exponent alone. NVFP4's is E4M3, whose denormals have no leading one. */
INLINE vec fp4_scales(int dtype, uvec byte) {
    if (dtype == MXFP4) return (vec)(byte << 23 & 0x7f800000);
    const vec normal = (vec)(((byte & 0x7f) << 20) + (120 << 23));
    return choose(normal < splat(0x1p-6f), normal + normal - 0x1p-6f, normal);
}

/* Within a span, a weight is (its unpacked code - middle_code) * scale + offset. The offset is 0
 * unless the matrix has zeros. */
struct line {
    vec scale, offset;
};

/* For one of a run's spans, and vector v of a group of 16 columns. FP4's scale is doubled. */
INLINE struct line line_of(int dtype, const struct matrix *m, const char *run, int v,
                           int64_t span) {
    const char *header = run + v * sizeof(vec);
    if (is_fp4(dtype)) return (struct line){fp4_scales(dtype, (uvec)load(header) >> 8 * span)};
    if (!is_k_quant(dtype)) {
        const vec scale = (vec)((uvec)load(header) & ~0xffu);
        return (struct line){scale, -(floats_of((ivec)((uvec)load(header) << 24) >> 24) * scale)};
    }
    const char *halves = run + v * 2 * LANES;
    struct line line = {load_f16(halves) * floats_of(header_byte(header, 4 + span))};
    if (dtype == Q6K && !m->has_zeros) return line;
    const ivec mins = header_byte(header, 4 + (uint64_t)m->run / inputs_in_block(dtype) + span);
    line.offset = -load_f16(halves + 2 * GROUP) * floats_of(mins);
    if (dtype == Q5K) line.offset = fused(line.scale, splat(middle_code(Q5K)), line.offset);
    return line;
}

/* Term 0 to 3 of a step of FP8 codes, as floats that are too small by FP8_UNIT. */
enum { FP8_UNIT = 256 };
INLINE vec load_fp8(const char *step, int v, int term) {
    typedef int16_t signed_halves __attribute__((vector_size(2 * LANES)));
    halves pairs;
    memcpy(&pairs, step + term / 2 * 2 * GROUP + v * sizeof pairs, sizeof pairs);
    pairs = (halves)((signed_halves)(term % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
    return load_f16(&pairs);
}
