/* The library's interface, mirrored field for field by ../abi.py.
 * Nothing here validates its input: the Python side has checked every shape and index. */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum dtype { F32, F16, BF16, /* The rest are codings, for weights only. */ INT8, INT4, FP8 };
enum activation { NO_ACTIVATION, SILU, GELU };
enum op_kind {
    EMBED,
    SELECT_ROWS,
    MATMUL,
    ADD_NORMED,
    ROUTE,
    COMBINE,
    ROPE_STORE,
    ATTEND,
    OP_KINDS
};

/* The rows of one step. A sequence's rows are adjacent, in order, and share a table start. */
struct batch {
    const int32_t *rows; /* Read when the op runs, so that one recording serves every step. */
    const int32_t *tokens, *positions, *table_starts, *blocks, *sources;
    int64_t max_rows, max_context;
};

/* Weights as [4 groups][panel][depth / pair][16 columns][pair], so that panel after panel reads as
 * four long streams. pair is 2 for BF16 and 1 otherwise. Each expert's columns are padded to whole
 * panels of 64, and the depth to a whole pair. For a coding's depth, see tile_coded.h. */
struct matrix {
    const char *data;
    const float *bias;    /* NULL, or padded like the columns. */
    const int32_t *order; /* NULL, or which input each k stands for. */
    int64_t dtype, experts, panels /* Of one expert. */, depth, outputs, gated;
    int64_t run, runs, has_zeros;
};

struct norm {
    const float *weight, *bias; /* Without a weight there is no norm. */
    float epsilon;
};

/* As in ../../ops.py. Where order is NULL, there is one expert and one pick. */
struct routes {
    int32_t *chosen, *order, *starts;
    float *weights;
    int64_t experts, picks;
};

/* A compact form of a key or a value, as 16-bit units. ../../compact/code.py describes it. */
enum scaling { LARGEST, RMS, UNBIASED };
enum { MAX_CODE_DIMS = 256 };

struct section {
    int64_t bits, first_dim, dims, first_unit;
    const float *magnitudes, *bounds;
    uint16_t levels[32]; /* In BF16, by code, and then again: higher bits do not matter. */
};

struct code {
    const float *turn, *turn_back; /* Each is [dims][dims], or NULL. */
    int64_t dims, units, streams, first_scale, scaling, section_count;
    struct section sections[2];
};

/* One layer of the pool. Within a block, each head holds its keys as [dim / pair][slot][pair],
 * then its values as [slot / pair][dim][pair]. */
struct kv_layer {
    char *data;
    int64_t dtype, block_bytes, block_size, slots, heads, head_dim;
    const struct code *codes[2]; /* If not NULL, dtype is BF16 and their units stand for dims. */
};

struct embed {
    struct batch batch;
    struct matrix table;
    float *out;
    const float *positions; /* May be NULL. */
    int64_t first_token;
    float scale;
};

struct select_rows {
    struct batch batch;
    const float *x;
    float *out;
    int64_t width;
};

struct matmul {
    struct batch batch;
    struct matrix weights;
    struct norm norm;
    struct routes routes;
    const float *x;
    float *out;
    int64_t trips_per_input, accumulate, activation;
    float cap;
};

struct add_normed {
    struct batch batch;
    struct norm norm;
    const float *x;
    float *out;
    int64_t width;
};

struct route {
    struct batch batch;
    struct routes routes;
    const float *scores;
    int64_t among_picks;
};

struct combine {
    struct batch batch;
    struct routes routes;
    const float *x;
    float *out;
    int64_t width;
};

struct rope_store {
    struct batch batch;
    struct kv_layer kv;
    float *qkv;
    const float *rotations;
    int64_t query_heads;
    struct norm norms[2];
    const int32_t *rotation_rows; /* For each row of the batch. */
};

struct attend {
    struct batch batch;
    struct kv_layer kv;
    const float *qkv;
    float *out;
    int64_t query_heads, window;
    float scale, cap;
};

struct op {
    int64_t kind;
    const void *arguments;
};

/* One token to pick. The last five fields are results; token is -1 if the logits are not finite. */
struct draw {
    const float *logits;
    const int32_t *penalized, *shifted;
    const float *shifts;
    const uint8_t *allowed; /* A bit for each token, or null for all. */
    const int32_t *given;   /* The token to report on, or null to pick one. */
    int64_t penalized_count, shifted_count, top_k, top_count; /* top_count -1: no logprobs. */
    double uniform;
    float temperature, top_p, min_p, repetition_penalty;
    int32_t *top_tokens;
    float *top_logprobs;
    int32_t token, rank;
    float logprob;
};

enum { BOARD_SEATS = 255 };

/* A runtime always has its own threads. With a board (cores.h) it also borrows the cores of the
 * workers that are idle, up to most_threads in all. */
struct sharing {
    void *board;
    int64_t seat, own_threads, most_threads;
};

struct runtime;

/* The name of the index-th best tier that this CPU can run; NULL past the last. */
EXPORT const char *kvk_tier(int index);
/* NULL if the tier is not one of kvk_tier's, or memory or threads ran out. */
EXPORT struct runtime *kvk_open(const char *tier, const struct sharing *);
EXPORT void kvk_close(struct runtime *);

/* One call at a time per runtime. Each returns 0, or -1 if scratch memory ran out. */
EXPORT int kvk_run(struct runtime *, const struct op *ops, int64_t count);
EXPORT int kvk_sample(struct runtime *, struct draw *draws, int64_t count, int64_t vocabulary);
/* Lends the cores to other workers, until the next of those calls. */
EXPORT void kvk_rest(struct runtime *);

/* Replaces each block's address with its checksum. Any thread may call it. */
EXPORT void kvk_checksums(uint64_t *blocks, int64_t count, int64_t bytes);

/* Convert rows of floats to rows of units, and back. Any thread may call them. */
EXPORT void kvk_encode(const struct code *, const float *vectors, uint16_t *units, int64_t count);
EXPORT void kvk_decode(const struct code *, const uint16_t *units, float *vectors, int64_t count);

/* Rises all through a step, even within one long op. Any thread may ask. */
EXPORT uint64_t kvk_progress(const struct runtime *);
/* How many threads the latest op was open to. Any thread may ask. */
EXPORT int kvk_threads(const struct runtime *);

/* Loops for measuring one core's limits. They return the operations and the bytes done. */
EXPORT double kvk_probe_multiply_add(struct runtime *, int64_t rounds, int integers);
EXPORT double kvk_probe_read(struct runtime *, const char *data, int64_t bytes, int streams);
