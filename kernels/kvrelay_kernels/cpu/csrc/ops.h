/* Written by kernels/generate.py from ops.py. Do not edit. */
#pragma once
#include "api.h"

enum op_kind {
    EMBED,
    SELECT_ROWS,
    MATMUL,
    ADD_NORMED,
    COPY_COLUMNS,
    ROUTE,
    COMBINE,
    ROPE_STORE,
    ATTEND,
    OP_KINDS
};

#define OP_FUNCTIONS \
    run_embed, \
    run_select_rows, \
    run_matmul, \
    run_add_normed, \
    run_copy_columns, \
    run_route, \
    run_combine, \
    run_rope_store, \
    run_attend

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
};

struct combine {
    struct batch batch;
    float *x;
    struct routes routes;
    float *out;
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
};
