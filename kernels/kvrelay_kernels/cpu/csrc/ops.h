/* Written by kernels/generate.py from ops.py. Do not edit. */
#pragma once
#include "api.h"

enum op_kind {
    EMBED,
    SELECT_ROWS,
    MATMUL,
    ADD_NORMED,
    NORM_GROUPS,
    COPY_COLUMNS,
    ROUTE,
    COMBINE,
    ROPE_STORE,
    ATTEND,
    CONVOLVE,
    SCAN,
    OP_KINDS
};

#define OP_FUNCTIONS \
    run_embed, \
    run_select_rows, \
    run_matmul, \
    run_add_normed, \
    run_norm_groups, \
    run_copy_columns, \
    run_route, \
    run_combine, \
    run_rope_store, \
    run_attend, \
    run_convolve, \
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
    int64_t x_rows;
    int64_t out_rows;
};

struct add_normed {
    struct batch batch;
    float *x;
    struct norm norm;
    float *out;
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

struct route {
    struct batch batch;
    float *scores;
    struct routes routes;
    int64_t renormalize;
    float scale;
    int64_t sigmoid;
    float *bias;
    int64_t groups;
    int64_t top_groups;
    float epsilon;
};

struct combine {
    struct batch batch;
    float *x;
    struct routes routes;
    float *out;
    int64_t accumulate;
    int64_t width;
};

struct rope_store {
    struct batch batch;
    struct kv_layer layer;
    int64_t query_heads;
    float *qkv;
    float *rotations;
    struct norm norms[2];
};

struct attend {
    struct batch batch;
    struct kv_layer layer;
    int64_t query_heads;
    float *qkv;
    float scale;
    float *out;
    int64_t window;
    float cap;
    int64_t skips_first;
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
    int64_t width;
    int64_t gates_width;
    int64_t all_heads;
    int64_t out_width;
};
