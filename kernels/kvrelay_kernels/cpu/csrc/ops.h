/* Written by kernels/generate.py from ops/. Do not edit. */
#pragma once
#include "api.h"

enum op_kind {
    EMBED,
    SELECT_ROWS,
    MATMUL,
    LOW_RANK,
    ADD_NORMED,
    NORM_GROUPS,
    COPY_COLUMNS,
    MAP_COLUMNS,
    ROUTE,
    ROUTE_TO_ALL,
    COMBINE,
    READ_STREAMS,
    WRITE_STREAMS,
    GATHER_COLUMNS,
    ROTATE,
    ROPE_STORE,
    ATTEND,
    MERGE_ATTENDED,
    SELECT_KEYS,
    CONVOLVE,
    COMPRESS,
    SCAN,
    OP_KINDS
};

#define OP_FUNCTIONS \
    run_embed, \
    run_select_rows, \
    run_matmul, \
    run_low_rank, \
    run_add_normed, \
    run_norm_groups, \
    run_copy_columns, \
    run_map_columns, \
    run_route, \
    run_route_to_all, \
    run_combine, \
    run_read_streams, \
    run_write_streams, \
    run_gather_columns, \
    run_rotate, \
    run_rope_store, \
    run_attend, \
    run_merge_attended, \
    run_select_keys, \
    run_convolve, \
    run_compress, \
    run_scan

struct embed {
    struct batch batch;
    struct matrix table;
    float *out;
    int64_t first_token;
    float scale;
    float *positions;
};

struct select_rows {
    struct batch batch;
    float *x;
    float *out;
    int64_t width;
};

struct matmul {
    struct batch batch;
    float *x;
    struct matrix weights;
    float *out;
    struct norm norm;
    int64_t accumulate;
    int64_t activation;
    float cap;
    struct routes routes;
    float scale;
    int64_t multiply;
    float limit;
    float up_offset;
    int64_t weighs_inputs;
    float *added;
    int64_t x_rows;
    int64_t out_rows;
    int64_t added_width;
};

struct low_rank {
    struct batch batch;
    float *x;
    struct low_rank_table table;
    float *out;
};

struct add_normed {
    struct batch batch;
    float *x;
    struct norm norm;
    float *out;
    float scale;
    int64_t width;
};

struct norm_groups {
    struct batch batch;
    float *x;
    struct norm norm;
    int64_t size;
    float *out;
    int64_t width;
    int64_t period;
};

struct copy_columns {
    struct batch batch;
    float *x;
    float *out;
    int64_t first;
    int64_t count;
    int64_t at;
    struct norm norm;
    int64_t width;
    int64_t out_width;
};

struct map_columns {
    struct batch batch;
    float *x;
    float *out;
    int64_t first;
    int64_t count;
    int64_t at;
    float scale;
    float low;
    float high;
    int64_t activation;
    int64_t accumulate;
    int64_t multiply;
    float *only;
    int64_t width;
    int64_t out_width;
};

struct route {
    struct batch batch;
    float *scores;
    struct routes routes;
    int64_t renormalize;
    float scale;
    int64_t scoring;
    float *bias;
    int64_t groups;
    int64_t top_groups;
    float epsilon;
    int64_t best_of_group;
    float *expert_scales;
    float *table;
};

struct route_to_all {
    struct batch batch;
    struct routes routes;
};

struct combine {
    struct batch batch;
    float *x;
    struct routes routes;
    float *out;
    int64_t accumulate;
    int64_t weighs;
    int64_t width;
};

struct read_streams {
    struct batch batch;
    float *streams;
    float *mixes;
    float *scales;
    float *bias;
    float epsilon;
    float *out;
    int64_t streams_width;
    int64_t mixes_width;
    int64_t width;
};

struct write_streams {
    struct batch batch;
    float *x;
    float *mixes;
    float *scales;
    float *bias;
    float epsilon;
    int64_t iterations;
    float *out;
    int64_t width;
    int64_t mixes_width;
    int64_t streams_width;
};

struct gather_columns {
    struct batch batch;
    float *x;
    float *sources;
    float *out;
    float missing;
    int64_t width;
    int64_t out_width;
};

struct rotate {
    struct batch batch;
    float *x;
    int64_t head_dim;
    float *rotations;
    struct norm norm;
    int64_t first_dim;
    int64_t interleaved;
    int64_t inverse;
    int64_t earlier;
    int64_t width;
    int64_t rotated;
};

struct rope_store {
    struct batch batch;
    struct kv_layer layer;
    int64_t query_heads;
    float *qkv;
    float *rotations;
    struct norm norms[2];
    struct norm value_norm;
};

struct attend {
    struct batch batch;
    struct kv_layer layer;
    int64_t query_heads;
    float *queries;
    float scale;
    float *out;
    int64_t window;
    float cap;
    int64_t skips_first;
    int64_t sight;
    float *sinks;
    float *query_scales;
    float *latent_queries;
    float *selected;
    float *log_totals;
    float *ahead;
    int64_t stride;
    int64_t list_width;
};

struct merge_attended {
    struct batch batch;
    float *x;
    float *x_log_totals;
    float *out;
    float *out_log_totals;
    int64_t width;
    int64_t heads;
};

struct select_keys {
    struct batch batch;
    struct kv_layer layer;
    int64_t query_heads;
    float *queries;
    float *weights;
    int64_t top_k;
    float *out;
    int64_t keeps_first;
    int64_t whole_groups;
    int64_t list_width;
};

struct convolve {
    struct batch batch;
    struct state_layer state;
    float *x;
    float *weights;
    float *out;
    float *bias;
    int64_t activation;
    int64_t channels;
    int64_t taps;
};

struct compress {
    struct batch batch;
    struct state_layer state;
    float *x;
    float *gates;
    float *bias;
    float *out;
    int64_t lead;
    int64_t width;
    int64_t rate;
    int64_t channels;
};

struct scan {
    struct batch batch;
    struct state_layer state;
    float *x;
    int64_t queries_at;
    int64_t keys_at;
    int64_t values_at;
    int64_t key_dim;
    int64_t value_dim;
    int64_t heads_per_key;
    int64_t first_head;
    float *gates;
    float *log_rates;
    float *step_bias;
    float *out;
    int64_t delta_rule;
    float *skip;
    float least_step;
    float most_step;
    float least_log_decay;
    int64_t width;
    int64_t gates_width;
    int64_t all_heads;
    int64_t all_gates;
    int64_t out_width;
};
