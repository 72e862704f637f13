/* Compresses each few tokens into one. The softmax takes them one by one, so its bits do not depend
 * on where a step began. */
#pragma once

enum { POOLED_PER_ITEM = 128 };

struct running_mean {
    float top[POOLED_PER_ITEM], total[POOLED_PER_ITEM], sum[POOLED_PER_ITEM];
};

struct compress_job {
    const struct compress *op;
    const int32_t *starts;
    int64_t items;
};

INLINE void add_to_mean(struct running_mean *mean, const float *x, const float *gates,
                        const float *bias, int64_t count) {
    for (int64_t c = 0; c < count; c += LANES) {
        const vec gate = load_some(gates + c, count - c) + load_some(bias + c, count - c);
        const vec total = load(mean->total + c),
                  old = choose(total == splat(0), gate, load(mean->top + c));
        const vec top = choose(gate > old, gate, old);
        const vec kept = exp_negative(old - top), weight = exp_negative(gate - top);
        store(mean->top + c, top);
        store(mean->total + c, total * kept + weight);
        store(mean->sum + c, load(mean->sum + c) * kept + load_some(x + c, count - c) * weight);
    }
}

/* A work item is some channels of one sequence. */
KERNEL void compress_channels(const void *context, int64_t item, int thread) {
    const struct compress_job *job = context;
    const struct compress *op = job->op;
    const int64_t channel = item % job->items * POOLED_PER_ITEM, halves = op->width / op->channels;
    const int64_t count = smaller_of(POOLED_PER_ITEM, op->channels - channel);
    const int32_t *rows = job->starts + item / job->items;
    union {
        struct running_mean means[2];
        float parts[6][POOLED_PER_ITEM];
    } state = {0};
    struct running_mean *means = state.means, *own = means + halves - 1;
    for (int64_t i = 0; i < 3 * halves; i++)
        load_state(&op->state, &op->batch, rows[0], 0, i * op->channels + channel, state.parts[i],
                   count);
    for (int64_t row = rows[0]; row < rows[1]; row++) {
        const int64_t place = (op->batch.positions[row] + op->lead) % op->rate;
        if (!place) {
            if (halves > 1) *own = means[0];
            memset(means, 0, sizeof *means);
        }
        for (int64_t half = 0, at = channel; half < halves; half++, at += op->channels)
            add_to_mean(means + half, op->x + row * op->width + at,
                        op->gates + row * op->width + at, op->bias + place * op->width + at, count);
        for (int64_t c = 0; c < count; c++)
            op->out[row * op->channels + channel + c] = own->sum[c] / own->total[c];
        for (int64_t i = 0; i < 3 * halves; i++)
            store_state(&op->state, &op->batch, row, 0, i * op->channels + channel, state.parts[i],
                        count);
    }
}

KERNEL bool run_compress(struct runtime *runtime, const void *arguments) {
    const struct compress *op = arguments;
    if (!reserve_scratch(runtime, (op->batch.max_rows + 1) * sizeof(int32_t), 0)) return false;
    int32_t *starts = (int32_t *)runtime->shared.data;
    const struct compress_job job = {op, starts, divide_up(op->channels, POOLED_PER_ITEM)};
    parallel_for(runtime->pool, compress_channels, &job,
                 find_sequences(&op->batch, starts) * job.items);
    return true;
}
