/* RMS and layer norms, and the ops that add, copy or group a normalized row. */
#pragma once

/* out may be x. */
INLINE void normalize(const struct norm *norm, const float *x, float *out, int64_t count) {
    if (norm->bias) {
        struct lanes sums = {0};
        for (int64_t i = 0; i < count; i += GROUP)
            UNROLLED (v, GROUP_VECS)
                sums.part[v] += load_some(x + i + v * LANES, count - i - v * LANES);
        const float mean = sum_lanes(sums) / (float)count;
        for (int64_t k = 0; k < count; k++) out[k] = x[k] - mean;
        x = out;
    }
    const float scale = 1 / sqrtf(sum_of_products(x, x, count) / (float)count + norm->epsilon);
    for (int64_t k = 0; k < count; k++) out[k] = x[k] * scale * norm->weight[k];
    for (int64_t k = 0; norm->bias && k < count; k++) out[k] += norm->bias[k];
}

struct add_normed_job {
    const struct add_normed *op;
    const struct scratch *per_thread;
};

KERNEL void add_normed_row(const void *context, int64_t row, int thread) {
    const struct add_normed_job *job = context;
    const int64_t width = job->op->width;
    float *normed = (float *)job->per_thread[thread].data, *out = job->op->out + row * width;
    normalize(&job->op->norm, job->op->x + row * width, normed, width);
    for (int64_t k = 0; k < width; k++) out[k] = (out[k] + normed[k]) * job->op->scale;
}

KERNEL bool run_add_normed(struct runtime *runtime, const void *arguments) {
    const struct add_normed_job job = {arguments, runtime->per_thread};
    if (!reserve_scratch(runtime, 0, job.op->width * sizeof(float))) return false;
    parallel_for(runtime->pool, add_normed_row, &job, *job.op->batch.rows);
    return true;
}

KERNEL void norm_groups_row(const void *context, int64_t row, int thread) {
    const struct norm_groups *op = context;
    for (int64_t at = 0; at < op->width; at += op->size) {
        const struct norm own = {op->norm.weight + at % op->period, NULL, op->norm.epsilon};
        normalize(&own, op->x + row * op->width + at, op->out + row * op->width + at, op->size);
    }
}

KERNEL bool run_norm_groups(struct runtime *runtime, const void *arguments) {
    const struct norm_groups *op = arguments;
    parallel_for(runtime->pool, norm_groups_row, op, *op->batch.rows);
    return true;
}

struct copy_columns_job {
    const struct copy_columns *op;
    const struct scratch *per_thread;
};

KERNEL void copy_columns_row(const void *context, int64_t row, int thread) {
    const struct copy_columns_job *job = context;
    const struct copy_columns *op = job->op;
    const float *x = op->x + row * op->width;
    if (op->norm.weight) {
        float *normed = (float *)job->per_thread[thread].data;
        normalize(&op->norm, x, normed, op->width);
        x = normed;
    }
    memcpy(op->out + row * op->out_width + op->at, x + op->first, op->count * sizeof *x);
}

KERNEL bool run_copy_columns(struct runtime *runtime, const void *arguments) {
    const struct copy_columns_job job = {arguments, runtime->per_thread};
    if (!reserve_scratch(runtime, 0, job.op->width * sizeof(float))) return false;
    parallel_for(runtime->pool, copy_columns_row, &job, *job.op->batch.rows);
    return true;
}
