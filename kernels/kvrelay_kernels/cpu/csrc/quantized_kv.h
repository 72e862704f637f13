/* Quantizes and dequantizes keys and values. */
#pragma once

enum { MAX_CODE_UNITS = MAX_CODE_DIMS / 2 + 2 };
#define TINY 1e-30f

/* to = from @ matrix, which may be in place. With no matrix, a copy. */
KERNEL void rotate_rows(const float *matrix, int64_t dims, const float *from, float *to,
                        int64_t count) {
    _Alignas(64) float sums[TILE_ROWS][MAX_CODE_DIMS];
    for (int64_t row = 0, height; row < count; row += height) {
        height = next_height(count - row);
        for (int64_t column = 0; matrix && column < dims; column += PANEL) {
            struct slab slab = {.steps = dims};
            for (int g = 0; g < PANEL_GROUPS; g++)
                slab.group[g] = (char *)(matrix + smaller_of(column + g * GROUP, dims - GROUP));
            struct rows rows = {(char *)(from + row * dims), sums[0] + column, 4 * dims,
                                MAX_CODE_DIMS};
            multiply(F32, rows, height,
                     (struct panel){&slab, 1, 4 * dims, smaller_of(PANEL, dims - column)});
        }
        for (int64_t i = row; i < row + height; i++)
            memmove(to + i * dims, matrix ? sums[i - row] : from + i * dims, 4 * dims);
    }
}

/* Returns the section's scale in BF16, which is not finite if any of its numbers is not. */
INLINE uint16_t quantize(const struct section *s, int scaling, const float *x, int32_t *codes) {
    float sizes[MAX_CODE_DIMS], chosen[MAX_CODE_DIMS], scale;
    uint32_t top = 0; /* As integers, magnitudes order as floats do, NaN last. */
    for (int64_t i = 0; i < s->dims; i++) {
        sizes[i] = fabsf(x[i]);
        top = bits_of(sizes[i]) > top ? bits_of(sizes[i]) : top;
    }
    const float squares = sum_of_products(x, x, s->dims);
    scale = scaling == LARGEST ? float_of(top) / 448 + TINY : sqrtf(squares / s->dims + TINY);
    scale = float_of(ROUND_TO_BF16(bits_of(scale)));

    const int64_t count = 1 << (s->bits - 1);
    for (int64_t i = 0; i < s->dims; i += LANES) {
        const vec size = load_some(sizes + i, s->dims - i) / scale;
        ivec index = {0};
        if (scaling == LARGEST) { /* An E4M3 code is the float's own top bits. */
            const vec normal = larger(size, splat(0x1p-6f));
            index = (ivec)(((uvec)normal + (1 << 19)) >> 20) - 960;
        } else {
            vec magnitude = splat(s->magnitudes[0]);
            for (int k = 1; k < count; k++) {
                const ivec reached = size >= splat(s->bounds[k - 1]);
                index -= reached;
                magnitude = choose(reached, splat(s->magnitudes[k]), magnitude);
            }
            store(chosen + i, magnitude);
        }
        const ivec negative = load_some(x + i, s->dims - i) < splat(0);
        store(codes + i, (vec)((index & (int32_t)(count - 1)) | (negative & (int32_t)count)));
    }
    if (scaling == UNBIASED) scale = squares / (sum_of_products(sizes, chosen, s->dims) + TINY);
    return top < 0x7f800000 ? ROUND_TO_BF16(bits_of(scale)) >> 16 : 0x7fc0;
}

KERNEL void encode_vectors(const struct code *code, const float *vectors, uint16_t *units,
                           int64_t count) {
    const int64_t dims = code->dims, streams = code->streams;
    float rotated[TILE_ROWS * MAX_CODE_DIMS];
    memset(units, 0, 2 * count * code->units);
    for (int64_t row = 0; row < count; row++, units += code->units) {
        if (row % TILE_ROWS == 0)
            rotate_rows(code->rotation, dims, vectors + row * dims, rotated,
                        smaller_of(TILE_ROWS, count - row));
        for (int index = 0; index < code->section_count; index++) {
            const struct section *s = code->sections + index;
            int32_t codes[MAX_CODE_DIMS];
            units[code->first_scale + index] =
                quantize(s, code->scaling, rotated + row % TILE_ROWS * dims + s->first_dim, codes);
            for (int64_t stream = 0, bits = s->bits; stream < streams; stream++) {
                uint16_t *unit = units + s->first_unit + stream;
                uint32_t pending = 0, filled = 0;
                for (int64_t i = stream; i < s->dims; i += streams) {
                    pending |= (uint32_t)codes[i] << filled;
                    if ((filled += bits) < 16) continue;
                    *unit = pending, unit += streams, pending >>= 16, filled -= 16;
                }
                if (filled) *unit = pending;
            }
        }
    }
}

KERNEL void decode_vectors(const struct code *code, const uint16_t *units, float *vectors,
                           int64_t count) {
    const int64_t dims = code->dims, streams = code->streams;
    for (int64_t row = 0; row < count; row++, units += code->units) {
        for (int index = 0; index < code->section_count; index++) {
            const struct section *s = code->sections + index;
            const float scale = load_element(BF16, (char *)units, code->first_scale + index);
            const uint32_t bits = s->bits, sign = 1 << (bits - 1);
            for (int64_t stream = 0; stream < streams; stream++) {
                const uint16_t *unit = units + s->first_unit + stream;
                uint32_t pending = 0, filled = 0;
                for (int64_t i = stream; i < s->dims; i += streams, pending >>= bits) {
                    if (filled < bits) pending |= *unit << filled, unit += streams, filled += 16;
                    filled -= bits;
                    const float size = s->magnitudes[pending & (sign - 1)] * scale;
                    vectors[row * dims + s->first_dim + i] =
                        float_of(bits_of(size) ^ (pending & sign) << (32 - bits));
                }
            }
        }
    }
    rotate_rows(code->inverse_rotation, dims, vectors, vectors, count);
}

/* The codes of many tokens: `count` sets of rows, where a row has one 16-bit unit of each stream.
 */
struct packed {
    const char *from;
    char *to;
    int64_t row_bytes, from_row_stride, rows; /* Each set unpacks to `rows` rows. */
    int64_t count, from_stride, to_stride;
};

/* Unpacks the codes at one bit offset of every stream into a row of BF16 values. It reads and
 * writes whole vectors, so it may write past a row's end. It goes backwards, so that those bytes
 * are then overwritten with the right values. */
INLINE void unpack_as(int bits, const struct section *s, struct packed p) {
    const int period = bits % 2 ? 16 : 16 / bits; /* So many codes fill whole units. */
    const int64_t rows = p.rows, last = (p.row_bytes - 1) / sizeof(vec) * sizeof(vec);
    uint16_t levels[32];
    memcpy(levels, s->levels, sizeof levels);
    for (; p.count--; p.from += p.from_stride, p.to += p.to_stride)
        for (int64_t offset = last; offset >= 0; offset -= sizeof(vec)) {
            const char *from = p.from + offset;
            char *to = p.to + offset;
            for (int64_t row = 0; row < rows; row += period) {
                shorts unit = {0};
                UNROLLED (k, period) {
                    if (k && k % 4 == 0 && row + k == rows) break; /* Rows come in fours. */
                    const int shift = k * bits % 16;
                    shorts codes = unit >> shift;
                    if (!shift || shift + bits > 16) {
                        unit = (shorts)load(from), from += p.from_row_stride;
                        codes = shift ? codes | unit << (16 - shift) : unit;
                    }
                    if (bits < 8) codes = look_up(levels, codes, bits);
                    else
                        codes =
                            ((shorts)((signed_shorts)(shift ? unit : unit << 8) >> 4) & 0x87f0) +
                            0x3c00;
                    store(to, (vec)codes), to += p.row_bytes;
                }
            }
        }
}

INLINE void unpack(const struct section *s, struct packed p) {
    switch (s->bits) {
        case 2:
            return unpack_as(2, s, p);
        case 3:
            return unpack_as(3, s, p);
        case 4:
            return unpack_as(4, s, p);
        case 5:
            return unpack_as(5, s, p);
        default:
            return unpack_as(8, s, p);
    }
}
