/* The inner loop of matmul and of both products in attention:
 *     out[row][column] = sum over k of left[row][k] * right[k][column], in float32.
 * Order of summation: each output is one sequential sum along k, by fused multiply-adds. When right
 * is BF16, left is rounded to BF16 too, and each pair of terms is taken odd term first, as the BF16
 * dot-product instruction does. Tiles split rows and columns, never k, so an output's bits do not
 * depend on the other rows, the tile's shape or the instruction set. */
#pragma once

#ifndef HAS_DOT_PAIRS
#define HAS_DOT_PAIRS 0
#endif
#ifndef WIDENS_PANELS /* See matmul.h. */
#define WIDENS_PANELS 0
#endif
#if defined(fused_exact)
#elif defined(__x86_64__) && !defined(EMULATED_VECTORS)
/* In assembly, because GCC otherwise moves sums between registers and spills them, at half speed.
 */
INLINE vec fused_exact(vec a, vec b, vec sum) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
#define fused_exact fused
#endif

enum { PANEL_GROUPS = 4, PANEL = PANEL_GROUPS * GROUP };

/* A contiguous range of k in the right operand. A step is one k, or a pair of them for BF16. */
struct slab {
    const char *group[PANEL_GROUPS]; /* Where each 16 columns start. All must be readable. */
    int64_t steps;
};

/* The memory to prefetch. The loop takes the streams in turn, one for each 16 columns of a step
 * that prefetches, because memory serves several streams at once twice as fast as it serves one. */
enum { STREAMS = 8, LEAD_BYTES = 64 * LANES };
struct lookahead {
    const char *stream[STREAMS];
    uint64_t turn;
    uint64_t stride; /* With AVX-512: the bytes between two prefetches from one stream. */
};

/* With AVX-512 a tile computes faster than memory can feed it. So it prefetches into L2, which can
 * have more misses outstanding, and spreads a panel's prefetches over all of its tiles. Both would
 * slow a backend with narrower vectors. */
enum { WIDE = LANES == GROUP };
INLINE void prefetch(const char *p) { __builtin_prefetch(p, 0, WIDE ? 2 : 3); }

/* Up to 64 columns of the right operand, which paging may have cut into several slabs. */
struct panel {
    const struct slab *slabs;
    int64_t slab_count, step_bytes, columns;
    const struct lookahead *ahead; /* May be NULL. */
    const struct matrix *weights;  /* NULL in attention. */
    int64_t skips; /* With AVX-512: so many steps prefetch nothing for each one that does. */
};

/* The groups of 16 columns that a tile works on, and how far it has prefetched. */
struct cursor {
    const char *group[PANEL_GROUPS];
    const struct lookahead *ahead;
    uint64_t turn;
    int64_t skips, skips_left; /* As in the panel, and the steps until the next prefetch. */
};

INLINE struct cursor cursor_in(const struct panel *panel) {
    const struct lookahead *ahead = panel->ahead;
    return (struct cursor){.ahead = ahead, .turn = ahead ? ahead->turn : 0, .skips = panel->skips};
}

/* Prefetches for so many steps from an offset on. Without a lookahead, a tile that reads all four
 * column groups prefetches just ahead in each. One of under half height is alone in its panel, so
 * it has no steps to skip. */
INLINE void prefetch_steps(struct cursor *at, int rows, int groups, int64_t offset, int steps,
                           int bytes) {
    if (WIDE && rows >= TILE_ROWS / 2) {
        if (__builtin_expect((at->skips_left -= steps) >= 0, true)) return;
        at->skips_left += steps * (at->skips + 1);
    }
    UNROLLED (step, steps) {
        if (at->ahead) {
            const uint64_t done = at->turn / STREAMS * (WIDE ? at->ahead->stride : bytes);
            UNROLLED (g, groups) prefetch(at->ahead->stream[at->turn % STREAMS + g] + done);
            at->turn += groups;
        } else if (groups == PANEL_GROUPS) {
            UNROLLED (g, groups) /* Into L1, since it is about to be read. */
                __builtin_prefetch(at->group[g] + offset + step * bytes + LEAD_BYTES);
        }
    }
}

/* The rows of a product. Each row of out has room for a whole panel. */
struct rows {
    const char *left;
    float *out;
    int64_t left_stride, out_stride; /* In bytes, and in floats. */
};

/* The left operand is stored as BF16 if there is a BF16 dot-product instruction, else as floats. */
INLINE int64_t left_bytes(int64_t dtype) { return HAS_DOT_PAIRS && dtype == BF16 ? 2 : 4; }

/* Stores x in the left operand of a product with dtype, and returns it as rounded. */
INLINE vec store_left(int64_t dtype, char *row, int64_t k, vec x) {
#if HAS_DOT_PAIRS
    if (dtype == BF16) return store_bf16(row + 2 * k, x);
#endif
    if (dtype == BF16) x = (vec)ROUND_TO_BF16((uvec)x);
    store(row + 4 * k, x);
    return x;
}

INLINE vec load_right(int dtype, const char *const *group, int64_t offset, int v, int term) {
    /* Loaded at each use: a register kept for it would spill a sum. */
    static const volatile union {
        uint32_t lanes[LANES];
        uvec all;
    } high_halves = {{[0 ... LANES - 1] = 0xffff0000}};
    const char *p =
        group[v / GROUP_VECS] + offset + v % GROUP_VECS * LANES * (dtype == F16 ? 2 : 4);
    if (dtype == F16) return load_f16(p);
    uvec bits = (uvec)load(p);
    return (vec)(dtype == F32 || HAS_DOT_PAIRS ? bits : term ? bits & high_halves.all : bits << 16);
}

INLINE vec multiply_add(int dtype, float left, vec right, vec sum) {
    if (dtype != BF16) return fused(splat(left), right, sum);
#if HAS_DOT_PAIRS
    return dot_pairs((uvec){0} + bits_of(left), (uvec)right, sum);
#else
    return fused_exact(splat(left), right, sum);
#endif
}

/* Adds one term to every sum. For BF16 that is a pair's odd (1) or even (0) term, or both at once
 * with the dot-product instruction. */
INLINE void add_term(int dtype, int rows, int vecs, vec sums[][PANEL / LANES], const char *left,
                     int64_t left_stride, const char *const *group, int64_t offset, int term) {
    vec right[PANEL / LANES];
    if (rows > 1)
        UNROLLED (v, vecs) right[v] = load_right(dtype, group, offset, v, term);
    UNROLLED (row, rows) {
        float scalar;
        memcpy(&scalar, left + row * left_stride + 4 * term, sizeof scalar);
        UNROLLED (v, vecs) {
            if (rows == 1) right[v] = load_right(dtype, group, offset, v, term); /* Used once. */
            sums[row][v] = multiply_add(dtype, scalar, right[v], sums[row][v]);
        }
    }
}

/* How many groups of 16 columns fit in the registers, with two to spare. A tile of several rows
 * also keeps the right operand in registers. */
INLINE int groups_at_once(int rows) {
    const int room = (REGISTERS - 2) / ((rows + (rows > 1)) * GROUP_VECS);
    return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

INLINE void multiply_tile(int dtype, int rows, const struct rows *tile, const struct panel *panel) {
    const int groups = groups_at_once(rows), vecs = groups * GROUP_VECS;
    const int64_t left_stride = tile->left_stride, out_stride = tile->out_stride;
    const int64_t step_bytes = panel->step_bytes;
    struct cursor at = cursor_in(panel);

    for (int first = 0; first * GROUP < panel->columns; first += groups) {
        float *out = tile->out + first * GROUP;
        const char *left = tile->left;
        vec sums[TILE_ROWS][PANEL / LANES];
        UNROLLED (row, rows)
            UNROLLED (v, vecs) sums[row][v] = splat(0);

        for (const struct slab *slab = panel->slabs; slab < panel->slabs + panel->slab_count;
             slab++) {
            UNROLLED (g, groups) at.group[g] = slab->group[first + g];
            for (int64_t offset = 0, end = slab->steps * step_bytes; offset < end;
                 offset += step_bytes) {
                prefetch_steps(&at, rows, groups, offset, 1, dtype == F16 ? 32 : 64);
                if (dtype == BF16 && !HAS_DOT_PAIRS) {
                    add_term(dtype, rows, vecs, sums, left, left_stride, at.group, offset, 1);
                    /* Make the compiler load the pair again: keeping it would spill a sum. */
                    __asm__ volatile("" : "+r"(offset));
                }
                add_term(dtype, rows, vecs, sums, left, left_stride, at.group, offset, 0);
                left += pair_of(dtype) * left_bytes(dtype);
            }
        }

        UNROLLED (row, rows) {
            UNROLLED (v, vecs) store(out + v * LANES, sums[row][v]);
            out += out_stride;
        }
        if (groups == PANEL_GROUPS) break; /* So the compiler need not prepare for more. */
    }
}
