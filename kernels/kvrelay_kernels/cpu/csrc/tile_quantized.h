/* The inner loops of matmul for quantized weights, which they unpack in registers.
 * Order of summation: a span's products are summed exactly, as integers. That sum times the
 * weights' scale, plus the inputs' total times their offset, is multiplied by the inputs' unit and
 * added to the output, span after span along k. In FP8 a run is a sequential sum by fused
 * multiply-adds, which is multiplied by its scale and added in the same way. */
#pragma once

INLINE ivec splat_word(const char *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return (ivec){0} + word;
}

/* For AS_SHORTS a quad is two parts, its even bytes and its odd ones. Otherwise it is one. */
INLINE ivec load_part(int dtype, const char *block, int quad, int part, bool scarce) {
    const uvec codes = load_quad(dtype, block, quad, scarce);
#ifdef DOT_BYTES_IS_SIGNED
    if (dtype == INT8) return (ivec)(codes ^ 0x80808080);
#endif
    if (dot_for(dtype) != AS_SHORTS) return (ivec)codes;
    return (ivec)(part ? (shorts)codes >> 8 : (shorts)codes << 8 >> 8);
}

INLINE ivec add_products(int dtype, ivec codes, ivec terms, ivec sum) {
#if defined(HAS_DOT_BYTES)
    return dot_bytes(codes, terms, sum);
#else
#if defined(HAS_DOT_BYTE_PAIRS)
    if (dot_for(dtype) == TO_SHORTS) return dot_byte_pairs(codes, terms, sum);
#endif
    return dot_shorts(codes, terms, sum);
#endif
}

INLINE vec finish_sum(int dtype, ivec sum) {
#ifdef HAS_DOT_BYTE_PAIRS
    if (dot_for(dtype) == TO_SHORTS) sum = add_short_pairs(sum);
#endif
    return floats_of(sum);
}

INLINE void clear_tile(int rows, int vecs, float *out, int64_t out_stride) {
    UNROLLED (row, rows)
        UNROLLED (v, vecs) store(out + row * out_stride + v * LANES, splat(0));
}

/* With AVX-512, outputs stay in registers if they fit beside the integer sums, which is much
 * quicker than adding each span to memory. So that they do, the tallest tiles take half of a panel
 * at a time. One of four rows does not: it waits for memory, which is faster with all groups at
 * once. */
INLINE int groups_for(int64_t dtype, int rows) {
    const bool is_halved = WIDE && is_quantized(dtype) && dtype != FP8 && rows >= TILE_ROWS - 1;
    return is_halved ? PANEL_GROUPS / 2 : groups_at_once(rows);
}

/* Without a dot product of bytes, unrolled blocks take long to compile and gain little. */
#if defined(HAS_DOT_BYTES) || defined(HAS_DOT_BYTE_PAIRS)
#define EACH_QUAD UNROLLED
#else
#define EACH_QUAD(i, count) _Pragma("GCC unroll 1") for (int i = 0; i < count; i++)
#endif

/* `terms` has each row's inputs. */
INLINE void add_block(int dtype, int rows, ivec sums[][PANEL / LANES], const char *const *terms,
                      struct cursor *at, int64_t offset) {
    const int groups = groups_for(dtype, rows), vecs = groups * GROUP_VECS;
    const int quads = inputs_in_block(dtype) / 4, parts = quad_bytes(dtype) / 4;
    prefetch_steps(at, rows, groups, offset, steps_in_block(dtype), QUANTIZED_STEP_BYTES);
    const char *block[PANEL_GROUPS];
    UNROLLED (g, groups) block[g] = at->group[g] + offset;
#define BLOCK(v) block[v / GROUP_VECS] + v % GROUP_VECS * sizeof(vec)
#define TERM(row) splat_word(terms[row] + 4 * (parts * quad + part))
    if (rows == 1) { /* The inputs stay in registers, and each word of codes is loaded once. */
        UNROLLED (v, vecs)
            EACH_QUAD (quad, quads)
                UNROLLED (part, parts) {
                    const ivec right = load_part(dtype, BLOCK(v), quad, part, false);
                    sums[0][v] = add_products(dtype, right, TERM(0), sums[0][v]);
                }
        return;
    }
    const bool scarce = (rows + 1) * vecs + 4 > REGISTERS;
    EACH_QUAD (quad, quads)
        UNROLLED (part, parts) {
            ivec right[PANEL / LANES];
            UNROLLED (g, groups) __asm__ volatile("" : "+r"(block[g])); /* As in multiply_tile. */
            UNROLLED (v, vecs) right[v] = load_part(dtype, BLOCK(v), quad, part, scarce);
            UNROLLED (row, rows) {
                const ivec term = TERM(row);
                UNROLLED (v, vecs) sums[row][v] = add_products(dtype, right[v], term, sums[row][v]);
            }
        }
#undef BLOCK
#undef TERM
}

/* The shape of a matrix's spans, as a compile-time constant. */
struct span_form {
    int blocks;
    bool has_offsets;
};

INLINE void multiply_spans(int dtype, int rows, struct span_form form, const struct rows *tile,
                           const struct panel *panel) {
    const int groups = groups_for(dtype, rows), vecs = groups * GROUP_VECS;
    const bool in_registers = WIDE && 2 * rows * vecs < REGISTERS;
    const int64_t out_stride = tile->out_stride, end = panel->slabs->steps * QUANTIZED_STEP_BYTES;
    const struct matrix m = *panel->weights;
    const int spans = m.run / inputs_in_block(dtype) / form.blocks;
    const int block_bytes = inputs_in_block(dtype) / 4 * quad_bytes(dtype);
    const int span_bytes = sizeof(struct input_span) + form.blocks * block_bytes;
    struct cursor at = cursor_in(panel);

    for (int first = 0; first * GROUP < panel->columns; first += groups) {
        float *out = tile->out + first * GROUP;
        const char *left[TILE_ROWS];
        vec totals[TILE_ROWS][PANEL / LANES];
#define SPAN(row) ((const struct input_span *)left[row])
#define TOTAL(row, v) (in_registers ? (float *)&totals[row][v] : out + row * out_stride + v * LANES)
        UNROLLED (row, rows) {
            left[row] = tile->left + row * tile->left_stride;
            UNROLLED (v, vecs) store(TOTAL(row, v), splat(0));
        }
        UNROLLED (g, groups) at.group[g] = panel->slabs->group[first + g];

        for (int64_t offset = 0; offset < end;) {
            const int64_t run = offset;
            for (int word = 0; word < m.header_words; word++, offset += QUANTIZED_STEP_BYTES)
                prefetch_steps(&at, rows, groups, offset, 1, QUANTIZED_STEP_BYTES);
            _Pragma("GCC unroll 1") for (int span = 0; span < spans; span++) {
                ivec sums[TILE_ROWS][PANEL / LANES];
                UNROLLED (row, rows)
                    UNROLLED (v, vecs) sums[row][v] = (ivec){0} + SPAN(row)->start;
                EACH_QUAD (block, form.blocks) {
                    const char *terms[TILE_ROWS];
                    UNROLLED (row, rows)
                        terms[row] = left[row] + sizeof(struct input_span) + block * block_bytes;
                    add_block(dtype, rows, sums, terms, &at, offset);
                    offset += steps_in_block(dtype) * QUANTIZED_STEP_BYTES;
                }
                UNROLLED (v, vecs) {
                    const struct line line =
                        line_of(dtype, &m, at.group[v / GROUP_VECS] + run, v % GROUP_VECS, span);
                    UNROLLED (row, rows) {
                        /* So that its fields are loaded again, and take no registers. */
                        __asm__ volatile("" : "+r"(left[row]));
                        vec sum = finish_sum(dtype, sums[row][v]) * line.scale;
                        if (form.has_offsets)
                            sum = fused(splat(SPAN(row)->total), line.offset, sum);
                        store(TOTAL(row, v),
                              fused(sum, splat(SPAN(row)->unit), load(TOTAL(row, v))));
                    }
                }
                UNROLLED (row, rows) left[row] += span_bytes;
            }
        }
        UNROLLED (row, in_registers * rows)
            UNROLLED (v, vecs) store(out + row * out_stride + v * LANES, totals[row][v]);
#undef SPAN
#undef TOTAL
    }
}

INLINE void multiply_integer_tile(int dtype, int rows, const struct rows *tile,
                                  const struct panel *panel) {
    const struct matrix *m = panel->weights;
    const bool has_offsets = dtype == Q4K || dtype == Q5K || (!is_fp4(dtype) && m->has_zeros);
    if (blocks_in_span(dtype, m) == 2) /* Rotated at load, which gives no zeros. */
        multiply_spans(dtype, rows, (struct span_form){2, false}, tile, panel);
    else if (has_offsets) multiply_spans(dtype, rows, (struct span_form){1, true}, tile, panel);
    else multiply_spans(dtype, rows, (struct span_form){1, false}, tile, panel);
}

INLINE void multiply_fp8_tile(int rows, const struct rows *tile, const struct panel *panel) {
    const int groups = groups_at_once(rows), vecs = groups * GROUP_VECS;
    const int64_t left_stride = tile->left_stride, out_stride = tile->out_stride;
    const struct matrix *m = panel->weights;
    const int64_t run_bytes = steps_in_run(m) * QUANTIZED_STEP_BYTES;
    struct cursor at = cursor_in(panel);

    for (int first = 0; first * GROUP < panel->columns; first += groups) {
        float *out = tile->out + first * GROUP;
        const char *left = tile->left;
        clear_tile(rows, vecs, out, out_stride);
        UNROLLED (g, groups) at.group[g] = panel->slabs->group[first + g];
#define TERM(v) load_fp8(at.group[v / GROUP_VECS] + offset, v % GROUP_VECS, term)
        for (int64_t run = 0; run < m->runs * run_bytes; run += run_bytes) {
            prefetch_steps(&at, rows, groups, run, 1, QUANTIZED_STEP_BYTES);
            vec sums[TILE_ROWS][PANEL / LANES], right[PANEL / LANES];
            UNROLLED (row, rows)
                UNROLLED (v, vecs) sums[row][v] = splat(0);
            int64_t offset = run + QUANTIZED_STEP_BYTES;
            _Pragma("GCC unroll 1") for (; offset != run + run_bytes;
                                         offset += QUANTIZED_STEP_BYTES) {
                prefetch_steps(&at, rows, groups, offset, 1, QUANTIZED_STEP_BYTES);
                UNROLLED (term, 4) {
                    if (rows > 1) {
                        __asm__ volatile("" : "+r"(offset)); /* As in multiply_tile. */
                        UNROLLED (v, vecs) right[v] = TERM(v);
                    }
                    UNROLLED (row, rows) {
                        const vec x = (vec)splat_word(left + row * left_stride + 4 * term);
                        UNROLLED (v, vecs) {
                            if (rows == 1) right[v] = TERM(v);
                            sums[row][v] = fused(x, right[v], sums[row][v]);
                        }
                    }
                }
                left += 4 * sizeof(float);
            }
            UNROLLED (v, vecs) {
                const vec scale =
                    line_of(FP8, m, at.group[v / GROUP_VECS] + run, v % GROUP_VECS, 0).scale;
                UNROLLED (row, rows) {
                    float *total = out + row * out_stride + v * LANES;
                    store(total, fused(sums[row][v], scale, load(total)));
                }
            }
        }
#undef TERM
    }
}
