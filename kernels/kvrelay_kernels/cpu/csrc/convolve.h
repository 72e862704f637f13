/* A causal convolution of each channel. An output starts from its bias and takes the taps by fused
 * multiply-add, oldest first, so its bits do not depend on where a step began. */
#pragma once

enum { CHANNELS_PER_ITEM = 256 };

struct convolve_job {
    const struct convolve *op;
    const struct scratch *per_thread;
    const int32_t *starts;
    int64_t items_per_share;
};

/* A work item is some channels of one share of one sequence. */
KERNEL void convolve_channels(const void *context, int64_t item, int thread) {
    const struct convolve_job *job = context;
    const struct convolve *op = job->op;
    const struct state_layer *state = &op->state;
    const int64_t sequence = item / job->items_per_share / state->heads;
    const int64_t share = item / job->items_per_share % state->heads;
    const int64_t within = item % job->items_per_share * CHANNELS_PER_ITEM;
    const int64_t channel = share * state->per_share + within, kept = op->taps - 1;
    const int64_t count = smaller_of(smaller_of(CHANNELS_PER_ITEM, state->per_share - within),
                                     op->channels - channel);
    if (count <= 0) return;

    /* inputs[tap] is the row that each tap multiplies. The earliest come from the state. */
    const float **inputs = (const float **)job->per_thread[thread].data;
    float *history = (float *)(inputs + op->taps);
    const int64_t first = job->starts[sequence];
    for (int64_t tap = 0; tap < kept; tap++) {
        float *own = history + tap * CHANNELS_PER_ITEM;
        load_state(state, &op->batch, first, share, tap * state->per_share + within, own, count);
        inputs[tap] = own;
    }
    for (int64_t row = first; row < job->starts[sequence + 1]; row++) {
        inputs[kept] = op->x + row * op->channels + channel;
        for (int64_t c = 0; c < count; c += LANES) {
            vec sum = op->bias ? load_some(op->bias + channel + c, count - c) : splat(0);
            for (int64_t tap = 0; tap <= kept; tap++)
                sum = fused(load_some(op->weights + tap * op->channels + channel + c, count - c),
                            load_some(inputs[tap] + c, count - c), sum);
            store_some(op->out + row * op->channels + channel + c, activate(op->activation, sum),
                       count - c);
        }
        for (int64_t tap = 0; tap < kept; tap++) {
            inputs[tap] = inputs[tap + 1];
            store_state(state, &op->batch, row, share, tap * state->per_share + within, inputs[tap],
                        count);
        }
    }
}

KERNEL bool run_convolve(struct runtime *runtime, const void *arguments) {
    const struct convolve *op = arguments;
    const size_t own = op->taps * (sizeof(float *) + CHANNELS_PER_ITEM * sizeof(float));
    if (!reserve_scratch(runtime, (op->batch.max_rows + 1) * sizeof(int32_t), own)) return false;
    int32_t *starts = (int32_t *)runtime->shared.data;
    const struct convolve_job job = {op, runtime->per_thread, starts,
                                     divide_up(op->state.per_share, CHANNELS_PER_ITEM)};
    parallel_for(runtime->pool, convolve_channels, &job,
                 find_sequences(&op->batch, starts) * op->state.heads * job.items_per_share);
    return true;
}
