/* The library's interface. ../library.py gives this file and ops.h to cffi, so both hold only plain
 * declarations. Nothing here validates its input: Python has checked every shape and index. */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* From INT8 on, they are for quantized weights only. */
enum dtype { F32, F16, BF16, INT8, INT5, INT4, FP8, MXFP4, NVFP4, Q4K, Q5K, Q6K };
enum scoring { BY_SOFTMAX, BY_SIGMOID, BY_ROOT_SOFTPLUS };
enum sight { SLIDING, CHUNKED, BLOCK, WHOLE_BLOCK };
enum activation {
    NO_ACTIVATION,
    SILU,
    GELU,
    SIGMOID,
    SQUARED_RELU,
    QUICK_GELU,
    EXACT_GELU,
    ACTIVATIONS /* How many there are. */
};

/* The rows of one step. A sequence's rows are adjacent, in order, and share a slot. */
struct batch {
    const int32_t *rows; /* Read when the op runs, so that one recording serves every step. */
    const int32_t *tokens, *positions, *rotation_rows, *slots, *sources;
    int64_t max_rows, max_context;
    const int32_t *source_cells, *target_cells; /* As in Batch.take_cells. */
    const int32_t *adapters;                    /* Negative for a row that has none. */
};

enum { NO_CELL = -1, SAME_SEQUENCE = -2, STRIP = 32 };

/* Weights as [4 groups][panel][inputs / pair][16 columns][pair]. A panel is 64 output columns, so
 * reading panel after panel makes four sequential streams. pair is 2 for BF16 and 1 otherwise. Each
 * expert's columns are padded to whole panels, and the inputs to a whole pair. codes.h describes
 * how quantized weights differ. */
struct matrix {
    const char *data;
    const float *bias;    /* NULL, or padded like the columns. */
    const int32_t *order; /* NULL, or the input that each k stands for (GPTQ's act-order). */
    int64_t dtype, experts, panels /* Of one expert. */, inputs, outputs, gated;
    int64_t run, runs, header_words, has_zeros, rotated;
    const float *factors; /* NULL, or one more scale for each column, padded like them. */
};

/* As in ../../low_rank.py. */
enum { MOST_ADAPTERS = 256 };

struct factors {
    const char *down, *up;
    int64_t rank;
};

struct low_rank_table {
    const struct factors *entries; /* [adapter][part] */
    const int64_t *starts;
    int64_t dtype, inputs, parts, columns;
};

struct norm {
    const float *weight, *bias; /* Without a weight there is no norm. */
    float epsilon;
};

/* As in ../../ops/. Where order is NULL, there is one expert and one pick. */
struct routes {
    int32_t *chosen, *order, *starts;
    float *weights;
    int64_t experts, top_k;
};

/* The format of a quantized key or value, in 16-bit units. `Code` in Python describes it. */
enum scaling { LARGEST, RMS, UNBIASED };
enum { MAX_CODE_DIMS = 256 };

struct section {
    int64_t bits, first_dim, dims, first_unit;
    const float *magnitudes, *bounds;
    uint16_t
        levels[32]; /* Each code's value in BF16, repeated so that higher bits do not matter. */
};

struct code {
    const float *rotation, *inverse_rotation; /* Each is [dims][dims], or NULL. */
    int64_t dims, units, streams, first_scale, scaling, section_count;
    struct section sections[2];
};

/* One layer of the model in the pool. Its heads are cut into pieces, as CacheLayer in ../../ops/
 * describes. A piece holds its keys as [dim / pair][slot][pair], then its values as
 * [slot / pair][dim][pair]. */
enum { MOST_PIECES = 8, MOST_STREAMS = 8 };

struct kv_layer {
    char *data;
    int64_t dtype, block_bytes, block_size, slots, heads;
    int64_t head_dim, value_dim; /* Of one piece. */
    int64_t pieces, span, layer_bytes, rate, lane, lead;
    const int32_t *tables; /* The block table of the layer's group, for the sequence in slot 0. */
    int64_t table_stride;
    const struct code *codes[2]; /* For quantized keys and values, or NULL. With them, dtype is BF16
                                    and units take the place of dims. */
};

/* One op's part of the recurrent states in the pool. A block is [layer][head][piece_floats], and a
 * head's share of a state runs through that head's pieces, block after block. */
struct state_layer {
    float *data;
    int64_t layers, heads, piece_floats;
    const int32_t
        *tables; /* The cells of the sequence in slot 0. Each lists state_blocks blocks. */
    int64_t table_stride, state_blocks;
    int64_t offset, per_share;
};

/* A kind from ops.h, and that op's struct. */
struct op {
    int64_t kind;
    const void *arguments;
};

/* One token to sample. ../../sampling.py describes the fields. */
struct sampling_params {
    int32_t row, counts_row, given, top_logprobs;
    int64_t top_k;
    double uniform, frequency_penalty, presence_penalty;
    float temperature, top_p, min_p, repetition_penalty;
    int64_t processed, constraints_at;
};

/* A token that has a bias, or that occurs in the sample's draft. */
struct token_bias {
    int32_t token, drafted;
    double bias;
};

/* If has_mask, the biases are followed by a bit for each token, which is set if it is allowed. */
struct constraints {
    int32_t bias_count, has_mask;
    struct token_bias biases[];
};

struct token_logprob {
    int32_t token;
    float logprob;
};

/* The token is -1 if the logits are not finite, or if no token is left. */
struct sample_result {
    int32_t token, rank;
    float logprob;
    struct token_logprob top[];
};

enum { IN_PROMPT = 1 << 30 }; /* A flag in a token's count. */

struct sampling {
    const float *logits;
    const int32_t *counts;
    const struct sampling_params *params;
    const char *constraints; /* Each sample's are at its constraints_at. */
    int32_t *results;        /* A sample_result every result_words. */
    int64_t count, vocabulary, result_words;
};

enum { CORE_SLOTS = 255 };

/* A runtime always has its own threads. With a table of cores (cores.h) it also borrows the cores
 * of idle workers, up to most_threads in all. */
struct sharing {
    void *table;
    int64_t slot, own_threads, most_threads;
};

struct runtime;

/* The name of the index-th best backend that this CPU can run; NULL past the last. */
EXPORT const char *kvk_backend(int index);
/* NULL if the backend is not one of kvk_backend's, or memory or threads ran out. */
EXPORT struct runtime *kvk_open(const char *backend, const struct sharing *);
EXPORT void kvk_close(struct runtime *);

/* One call at a time per runtime. Each returns 0, or -1 if scratch memory ran out. */
EXPORT int kvk_run(struct runtime *, const struct op *ops, int64_t count);
EXPORT int kvk_sample(struct runtime *, const struct sampling *);
/* Lets other workers borrow the cores, until the next of those calls. */
EXPORT void kvk_release_cores(struct runtime *);

/* Replaces each block's address with its checksum. Any thread may call it. */
EXPORT void kvk_checksums(uint64_t *blocks, int64_t count, int64_t bytes);

/* keys is [3][count]: seeds, choices and positions. Any thread may call it. */
EXPORT void kvk_uniforms(const uint64_t *keys, double *out, int64_t count);

/* Convert rows of floats to rows of units, and back. Any thread may call them. */
EXPORT void kvk_encode(const struct code *, const float *vectors, uint16_t *units, int64_t count);
EXPORT void kvk_decode(const struct code *, const uint16_t *units, float *vectors, int64_t count);

/* Rises all through a step, even within one long op. Any thread may ask. */
EXPORT uint64_t kvk_progress(const struct runtime *);
/* How many threads the latest op could use. Any thread may ask. */
EXPORT int kvk_threads(const struct runtime *);
