/* Runs every op on seeded data of awkward shapes, and prints a digest of the results for each
 * backend. It needs no Python, so it also runs under an emulator for another architecture. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../kvrelay_kernels/cpu/csrc/ops.h"

enum { ROWS = 23, CONTEXT = 300, HEADS = 2, QUERY_HEADS = 6, VOCABULARY = 333, HIDDEN = 70 };
enum { EXPERTS = 5, TOP_K = 2, ASSIGNMENTS = ROWS * TOP_K };

static uint64_t state, digest;

static uint32_t next(void) { return (state = state * 6364136223846793005u + 1) >> 32; }

/* Values in (-2, 2), made from bits so that no floating-point code is involved. */
static void *values(int64_t dtype, int64_t count) {
    void *data = malloc(count * (dtype == F32 ? 4 : 2));
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (next() & 0x81ffffff) | 0x3e000000;
        if (dtype == F32) ((uint32_t *)data)[i] = bits;
        else ((uint16_t *)data)[i] = dtype == BF16 ? bits >> 16 : next() & 0xbfff;
    }
    return data;
}

static void absorb(const void *data, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i++) digest = (digest ^ ((uint8_t *)data)[i]) * 1099511628211u;
}

/* Random floats' bits also serve as quantized codes and their scales. */
static struct matrix matrix(int64_t dtype, int64_t outputs, int64_t depth, int gated, int experts) {
    const int64_t panels = (outputs * (1 + gated) + 63) / 64, columns = experts * panels * 64;
    const int fp4 = dtype == MXFP4 || dtype == NVFP4, k_quant = dtype >= Q4K;
    const int64_t run = dtype < INT8    ? 0
                        : fp4           ? 128 >> (dtype - MXFP4)
                        : k_quant       ? 128 << next() % 2
                        : dtype == INT5 ? 32
                                        : 32 << next() % 3;
    const int zeros = dtype == Q4K || dtype == Q5K || (!fp4 && next() % 2);
    const int64_t words = 1 + (k_quant ? run / (dtype == Q6K ? 64 : 128) * (1 + zeros) : 0);
    const int64_t bits = k_quant ? 4 + dtype - Q4K : 4, bytes = columns * (depth + 256);
    char *data = values(run ? F32 : dtype, bytes);
    for (int64_t at = 0; (fp4 || k_quant) && at < 2 * bytes; at += 64 * words + 2 * bits * run)
        for (int i = 0; i < 64; i++) /* Scales of a likely size. */
            data[at + i] = (dtype == MXFP4 ? 118 : 4) + next() % 8;
    return (struct matrix){data,
                           values(F32, columns),
                           NULL,
                           dtype,
                           experts,
                           panels,
                           depth,
                           outputs,
                           gated,
                           run,
                           run ? (depth + run - 1) / run : 0,
                           words,
                           zeros,
                           run >= 64 && (dtype == INT8 || k_quant) && next() % 2,
                           dtype == NVFP4 ? values(F32, columns) : NULL};
}

/* A KV format with the shape of a real one, but with evenly spaced levels and a random rotation. */
static struct code *code(int64_t bits, int64_t dims, int keys) {
    static float magnitudes[16], bounds[16];
    struct code *made = calloc(1, sizeof *made);
    const float *rotation = bits == 8 ? NULL : values(F32, dims * dims);
    *made = (struct code){rotation,
                          rotation,
                          dims,
                          .streams = keys ? 2 : dims * (bits % 2 ? 1 : bits) / 16,
                          .scaling = bits == 8 ? LARGEST
                                     : keys    ? UNBIASED
                                               : RMS,
                          1 + keys};
    for (int index = 0; index <= keys; index++) {
        struct section *s = made->sections + index;
        *s = (struct section){keys && bits < 8 ? bits - 1 + 2 * index : bits,
                              index * dims / 2,
                              dims >> keys,
                              made->first_scale,
                              magnitudes,
                              bounds};
        made->first_scale += (s->dims / made->streams * s->bits + 15) / 16 * made->streams;
        for (int i = 0, half = 1 << (s->bits - 1); i < 32; i++)
            s->levels[i] = (0x3e00 + 16 * (i % half)) | (i & half ? 0x8000 : 0);
    }
    for (int i = 0; i < 16; i++) magnitudes[i] = i / 4.f + 0.125f, bounds[i] = (i + 1) / 4.f;
    made->units = made->first_scale + made->section_count;
    return made;
}

/* If bits is not 0, the KV is quantized to so many bits. */
static void run_layer(struct runtime *runtime, int64_t weights, int64_t dims, int64_t block_size,
                      int64_t bits) {
    const int64_t dtype = weights >= INT8 || bits ? BF16 : weights;
    int32_t rows = 1 + next() % ROWS, tokens[ROWS], positions[ROWS], starts[ROWS] = {0};
    int32_t blocks[CONTEXT], block_count = (CONTEXT + block_size - 1) / block_size;
    for (int i = 0; i < rows; i++) tokens[i] = next() % VOCABULARY, positions[i] = 245 + i;
    for (int i = 0; i < block_count; i++) blocks[i] = block_count - 1 - i;
    struct batch batch = {&rows, tokens, positions, positions, starts, starts, ROWS, CONTEXT};

    int64_t slots = block_size + (dtype == BF16 && block_size % 2),
            elements = HEADS * 2 * slots * dims;
    struct kv_layer kv = {values(dtype, block_count * elements),
                          dtype,
                          elements * (dtype == F32 ? 4 : 2),
                          block_size,
                          slots,
                          HEADS,
                          dims,
                          dims,
                          .pieces = 1,
                          .span = 1,
                          .rate = 1,
                          .tables = blocks};
    for (int half = 0; bits && half < 2; half++) kv.codes[half] = code(bits, dims, !half);
    int64_t width = (QUERY_HEADS + 2 * HEADS) * dims, mixed = QUERY_HEADS * dims;
    float *hidden = values(F32, ROWS * HIDDEN), *qkv = values(F32, ROWS * width);
    float *attended = values(F32, ROWS * mixed), *logits = values(F32, ROWS * VOCABULARY);
    float *rotations = values(F32, CONTEXT * dims), *scores = values(F32, ROWS * EXPERTS);
    float *assignments = values(F32, ASSIGNMENTS * HIDDEN);
    const int extras = next() % 2; /* Adds the features that a Llama lacks. */
    struct norm norm = {values(F32, HIDDEN), extras ? values(F32, HIDDEN) : NULL, 1e-5f};
    struct norm of_heads = {extras ? values(F32, dims) : NULL, NULL, 1e-5f};
    int32_t chosen[ASSIGNMENTS], order[ASSIGNMENTS], expert_starts[EXPERTS + 1];
    struct routes routes = {chosen, order, expert_starts, values(F32, ASSIGNMENTS), EXPERTS, TOP_K};
    const struct routes dense = {.experts = 1, .top_k = 1};

    const struct matrix table =
        matrix(weights == MXFP4 || weights == NVFP4 ? F32 : weights, VOCABULARY, HIDDEN, 0, 1);
    struct embed embed = {batch, table, hidden, 0, 0.3f, values(F32, CONTEXT * HIDDEN)};
    const struct matmul plain = {batch,      hidden,         .norm = norm,    .routes = dense,
                                 .scale = 1, .x_rows = ROWS, .out_rows = ROWS};
    struct matmul project = plain, add = plain, experts = plain, gate = plain;
    project.weights = matrix(weights, width, HIDDEN, 0, 1), project.out = qkv;
    struct rope_store rope = {batch, kv, QUERY_HEADS, qkv, rotations, {of_heads, of_heads}};
    struct attend attend = {batch,
                            kv,
                            QUERY_HEADS,
                            qkv,
                            0.02f,
                            attended,
                            7 * extras,
                            9 * extras,
                            .sight = next() % 2,
                            .sinks = extras ? rotations : NULL,
                            .stride = width};
    add.weights = matrix(weights, HIDDEN, mixed, 0, 1), add.x = attended, add.out = hidden;
    add.norm = (struct norm){0}, add.accumulate = 1;
    struct route route = {batch, scores, routes, extras, 1, next() % 3, scores, 1, 1, 1e-6f, 2};
    experts.weights = matrix(weights, HIDDEN, HIDDEN, 0, EXPERTS), experts.routes = routes;
    experts.out = assignments, experts.out_rows = ASSIGNMENTS;
    struct combine combine = {batch, assignments, routes, hidden, 1, 1, HIDDEN};
    struct add_normed normed = {batch, assignments, norm, hidden, 0.9f, HIDDEN};
    gate.weights = matrix(weights, VOCABULARY, HIDDEN, 1, 1), gate.out = logits;
    gate.activation = 1 + next() % 5, gate.cap = 999 * extras, gate.limit = 9 * extras;
    struct op ops[] = {{EMBED, &embed},    {MATMUL, &project},  {ROPE_STORE, &rope},
                       {ATTEND, &attend},  {MATMUL, &add},      {ROUTE, &route},
                       {MATMUL, &experts}, {COMBINE, &combine}, {ADD_NORMED, &normed},
                       {MATMUL, &gate}};
    if (kvk_run(runtime, ops, sizeof ops / sizeof *ops)) exit(1);
    uint64_t pool = (uintptr_t)kv.data;
    kvk_checksums(&pool, 1, block_count * kv.block_bytes);
    absorb(&pool, sizeof pool);
    absorb(logits, sizeof(float) * ROWS * VOCABULARY);

    int32_t counts[VOCABULARY] = {0}, results[3 + 2 * 5];
    for (int i = 0; i < rows; i++) counts[tokens[i]] = IN_PROMPT;
    struct {
        int32_t bias_count, has_mask;
        _Alignas(8) uint8_t allowed[(VOCABULARY + 7) / 8];
    } constraints = {0, 1};
    for (size_t i = 0; i < sizeof constraints.allowed; i++) constraints.allowed[i] = next() >> 16;
    struct sampling_params params = {.given = -1,
                                     .top_logprobs = 5,
                                     .top_k = 90,
                                     .uniform = next() / 0x1p32,
                                     .temperature = 9,
                                     .top_p = 0.9f,
                                     .repetition_penalty = 1.5f};
    struct sampling sampling = {logits,  counts, &params,    (char *)&constraints,
                                results, 1,      VOCABULARY, 3 + 2 * 5};
    if (kvk_sample(runtime, &sampling) || results[0] < 0) exit(1);
    absorb(results, sizeof *results);
    for (int i = 0; i < 5; i++) absorb(results + 4 + 2 * i, sizeof(float));
}

/* Two sequences through a convolution and a scan, from states of random floats. */
static void run_recurrent(struct runtime *runtime, int64_t delta_rule) {
    enum { KEY = 20, VALUE = 40, WIDTH = 2 * KEY + HEADS * VALUE, PIECE = 100, BLOCKS = 16 };
    int32_t rows = ROWS, slots[ROWS], positions[ROWS], sources[ROWS], targets[ROWS],
            blocks[2 * BLOCKS];
    for (int i = 0; i < ROWS; i++) {
        slots[i] = i > 0, positions[i] = i + 3;
        sources[i] = i < 2 ? 0 : SAME_SEQUENCE;
        targets[i] = i == 0 || i == ROWS - 1 ? 0 : NO_CELL;
    }
    for (int i = 0; i < 2 * BLOCKS; i++) blocks[i] = 2 * BLOCKS - 1 - i;
    const struct batch batch = {&rows, NULL, NULL,    NULL,    slots,
                                NULL,  ROWS, CONTEXT, sources, targets};
    const int64_t floats = 2 * BLOCKS * HEADS * PIECE;
    float *pool = values(F32, floats), *convolved = values(F32, ROWS * WIDTH);
    float *scanned = values(F32, ROWS * HEADS * VALUE), *normed = values(F32, ROWS * HEADS * VALUE);
    const struct state_layer tails = {pool,   1,      HEADS, PIECE,        blocks,
                                      BLOCKS, BLOCKS, 0,     WIDTH / HEADS};
    struct state_layer matrices = tails;
    matrices.offset = 3 * WIDTH / HEADS, matrices.per_share = 1;
    struct convolve convolve = {batch, tails, .out = convolved, NULL, SILU, WIDTH, 4};
    convolve.x = values(F32, ROWS * WIDTH), convolve.weights = values(F32, 4 * WIDTH);
    struct scan scan = {batch, matrices, convolved, 0, KEY, 2 * KEY, KEY, VALUE, HEADS, 0};
    scan.gates = values(F32, ROWS * 2 * HEADS), scan.log_rates = values(F32, HEADS);
    scan.step_bias = scan.skip = values(F32, HEADS), scan.out = scanned;
    scan.delta_rule = delta_rule, scan.most_step = 2, scan.width = WIDTH, scan.all_heads = HEADS;
    scan.all_gates = HEADS, scan.gates_width = 2 * HEADS, scan.out_width = HEADS * VALUE;
    struct norm_groups norm = {
        batch, scanned, {values(F32, VALUE), NULL, 1e-5f}, VALUE, normed, HEADS * VALUE, VALUE};
    struct compress compress = {batch,   tails, convolved, convolve.x, convolve.weights,
                                scanned, 0,     2 * KEY,   4,          KEY};
    compress.batch.positions = positions, compress.state.per_share = KEY;
    struct op ops[] = {
        {CONVOLVE, &convolve}, {SCAN, &scan}, {COMPRESS, &compress}, {NORM_GROUPS, &norm}};
    if (kvk_run(runtime, ops, sizeof ops / sizeof *ops)) exit(1);
    absorb(pool, floats * sizeof *pool);
    absorb(normed, ROWS * HEADS * VALUE * sizeof *normed);
}

/* Latent attention over what an indexer selects, and then hyper-connections. */
static void run_sparse(struct runtime *runtime, int64_t dtype) {
    enum {
        KEY = 16,
        VALUE = 48,
        BLOCK = 16,
        BLOCKS = 19,
        CHOSEN = 40,
        WIDTH = QUERY_HEADS * VALUE,
        MIXES = 15
    };
    int32_t rows = ROWS, positions[ROWS], slots[ROWS] = {0}, blocks[BLOCKS];
    for (int i = 0; i < ROWS; i++) positions[i] = 245 + i;
    for (int i = 0; i < BLOCKS; i++) blocks[i] = BLOCKS - 1 - i;
    const struct batch batch = {&rows, NULL, positions, positions, slots, NULL, ROWS, CONTEXT};
    const int64_t elements = BLOCK * (KEY + VALUE);
    const struct kv_layer kv = {values(dtype, BLOCKS * elements),
                                dtype,
                                elements * (dtype == F32 ? 4 : 2),
                                BLOCK,
                                BLOCK,
                                1,
                                KEY,
                                VALUE,
                                .pieces = 1,
                                .span = 1,
                                .rate = 1,
                                .tables = blocks};
    float *queries = values(F32, ROWS * WIDTH), *out = values(F32, ROWS * WIDTH);
    float *lists = values(F32, ROWS * (CHOSEN + 1)), *totals = values(F32, ROWS * QUERY_HEADS);
    float *mixes = values(F32, ROWS * MIXES), *streams = values(F32, ROWS * 3 * WIDTH);
    struct rotate rotate = {batch,          queries,
                            VALUE,          values(F32, CONTEXT * KEY),
                            .first_dim = 6, .interleaved = dtype % 2,
                            .width = WIDTH, .rotated = KEY};
    struct select_keys select = {batch, kv,     QUERY_HEADS, queries,
                                 mixes, CHOSEN, lists,       .list_width = CHOSEN + 1};
    struct attend attend = {batch,
                            kv,
                            QUERY_HEADS,
                            queries,
                            0.05f,
                            out,
                            .latent_queries = queries,
                            .selected = lists,
                            .log_totals = totals,
                            .stride = WIDTH,
                            .list_width = CHOSEN + 1};
    struct merge_attended merge = {batch, queries, mixes, out, totals, WIDTH, QUERY_HEADS};
    struct write_streams write = {batch, out,     mixes, mixes, mixes,    1e-6f,
                                  3,     streams, WIDTH, MIXES, 3 * WIDTH};
    struct read_streams read = {batch, streams, mixes,     mixes, mixes,
                                1e-6f, out,     3 * WIDTH, MIXES, WIDTH};
    struct map_columns map = {batch,
                              queries,
                              out,
                              1,
                              WIDTH - 3,
                              2,
                              3,
                              -2,
                              2,
                              EXACT_GELU,
                              .accumulate = 1,
                              .width = WIDTH,
                              .out_width = WIDTH};
    struct op ops[] = {{ROTATE, &rotate},        {SELECT_KEYS, &select},  {ATTEND, &attend},
                       {MERGE_ATTENDED, &merge}, {WRITE_STREAMS, &write}, {READ_STREAMS, &read},
                       {MAP_COLUMNS, &map}};
    if (kvk_run(runtime, ops, sizeof ops / sizeof *ops)) exit(1);
    absorb(out, ROWS * WIDTH * sizeof *out);
}

int main(void) {
    static const int64_t shapes[][2] = {{64, 16}, {80, 32}, {10, 7}, {32, 1}, {128, 48}};
    for (int backend = 0; kvk_backend(backend); backend++) {
        struct sharing sharing = {.own_threads = 1 + backend, .most_threads = 1 + backend};
        struct runtime *runtime = kvk_open(kvk_backend(backend), &sharing);
        state = digest = 1;
        for (int round = 0; round < 60; round++)
            run_layer(runtime, round % 12, shapes[round % 5][0], shapes[round % 5][1], 0);
        for (int round = 0; round < 9; round++)
            run_layer(runtime, BF16, (int[]){64, 80, 32}[round % 3], round % 2 ? 7 : 16,
                      (int[]){3, 4, 8}[round / 3]);
        for (int round = 0; round < 4; round++) run_recurrent(runtime, round % 2);
        for (int dtype = F32; dtype <= BF16; dtype++) run_sparse(runtime, dtype);
        printf("%s %016llx\n", kvk_backend(backend), (unsigned long long)digest);
        kvk_close(runtime);
    }
}
