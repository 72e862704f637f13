/* Samples tokens from logits without sorting the vocabulary.
 * The steps, in order: penalties, biases, mask, temperature, min-p and top-k, top-p. A token that
 * ties with the last one kept is kept too. The random number selects among the kept tokens by their
 * cumulative weight, in order of token id. */
#pragma once

struct sample_job {
    const struct sampling *batch;
    const struct scratch *per_thread;
    int64_t vocabulary, padded;
};

/* Of two equal scores the lower token id ranks higher. */
INLINE bool outranks(const float *scores, int32_t a, int32_t b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
}

INLINE void sift_down(const float *scores, int32_t *heap, int64_t size, int64_t at, int32_t token) {
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && outranks(scores, heap[child], heap[child + 1]);
        if (outranks(scores, heap[child], token)) break;
        heap[at] = heap[child];
    }
    heap[at] = token;
}

/* Leaves the best k tokens in a heap whose root is the worst of them. */
KERNEL void keep_best(const float *scores, int64_t vocabulary, int32_t *heap, int64_t k) {
    for (int64_t at = k - 1; at >= 0; at--) sift_down(scores, heap, k, at, at);
    float bar = scores[heap[0]];
    for (int64_t token = k; token < vocabulary; token++) {
        if (scores[token] <= bar) continue;
        sift_down(scores, heap, k, 0, token);
        bar = scores[heap[0]];
    }
}

/* weights = e^((scores - top) / temperature), or zero below either threshold. Returns their sum. */
KERNEL float weigh(const float *scores, float *weights, int64_t padded, float top,
                   float temperature, float score_floor, float weight_floor) {
    struct lanes sums = {0};
    for (int64_t i = 0; i < padded; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            vec score = load(scores + i + v * LANES),
                weight = exp_negative((score - top) / temperature);
            weight = choose((score < splat(score_floor)) | (weight < splat(weight_floor)), splat(0),
                            weight);
            store(weights + i + v * LANES, weight);
            sums.part[v] += weight;
        }
    return sum_lanes(sums);
}

INLINE float mass_from(const float *weights, int64_t padded, float floor) {
    struct lanes sums = {0};
    for (int64_t i = 0; i < padded; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            vec weight = load(weights + i + v * LANES);
            sums.part[v] += choose(weight >= splat(floor), weight, splat(0));
        }
    return sum_lanes(sums);
}

/* The highest threshold for which the weights at or above it sum to at least `wanted`. It bisects
 * on the bits, since positive floats order as their bits do. */
INLINE float top_p_threshold(const float *weights, int64_t padded, float wanted) {
    uint32_t low = 0, high = bits_of(1);
    while (low < high) {
        uint32_t middle = high - (high - low) / 2;
        if (mass_from(weights, padded, float_of(middle)) >= wanted) low = middle;
        else high = middle - 1;
    }
    return float_of(low);
}

/* A distribution: the softmax of scores / temperature, over the scores from `least` up. */
struct softmax {
    const float *scores;
    float top, temperature, least;
    double log_mass;
};

INLINE float logprob_of(const struct softmax *of, int32_t token) {
    if (of->scores[token] < of->least) return -INFINITY;
    return ((double)of->scores[token] - of->top) / of->temperature - of->log_mass;
}

/* For processed logprobs, it also describes what it sampled from. */
INLINE int32_t pick_random(const struct sample_job *job, const struct sampling_params *params,
                           const float *scores, float top, float *weights, int32_t *tokens,
                           struct softmax *reported) {
    float score_floor = -INFINITY;
    if (params->top_k > 0 && params->top_k < job->vocabulary) {
        keep_best(scores, job->vocabulary, tokens, params->top_k);
        score_floor = scores[tokens[0]];
    }
    float mass =
        weigh(scores, weights, job->padded, top, params->temperature, score_floor, params->min_p);

    /* Tokens below this weight cannot be within top-p even all together, so they are dropped. */
    const float negligible = mass * (1 - params->top_p) / (float)(2 * job->vocabulary);
    int64_t count = 0;
    for (int64_t token = 0; token < job->vocabulary; token++) {
        float weight = weights[token];
        weights[count] = weight;
        tokens[count] = token;
        count += weight > negligible;
    }
    const int64_t padded = round_up(count, GROUP);
    memset(weights + count, 0, (padded - count) * sizeof *weights);
    const float floor =
        params->top_p < 1 ? top_p_threshold(weights, padded, params->top_p * mass) : 0;

    mass = mass_from(weights, padded, floor);
    if (params->processed) {
        *reported = (struct softmax){scores, top, params->temperature, top, natural_log(mass)};
        for (int64_t i = 0; i < count; i++)
            if (weights[i] >= floor && scores[tokens[i]] < reported->least)
                reported->least = scores[tokens[i]];
    }
    double remaining = params->uniform * mass;
    int32_t picked = -1;
    for (int64_t i = 0; i < count && remaining >= 0; i++) {
        if (weights[i] < floor) continue;
        remaining -= weights[i];
        picked = tokens[i];
    }
    return picked;
}

INLINE void list_best(const struct softmax *of, int64_t vocabulary, int32_t *heap,
                      struct token_logprob *best, int64_t count) {
    keep_best(of->scores, vocabulary, heap, count);
    for (int64_t size = count - 1; size >= 0; size--) {
        best[size] = (struct token_logprob){heap[0], logprob_of(of, heap[0])};
        sift_down(of->scores, heap, size, 0, heap[size]);
    }
}

INLINE int32_t rank_of(const float *scores, int32_t vocabulary, int32_t token) {
    int32_t rank = 1;
    for (int32_t other = 0; other < token; other++) rank += scores[other] >= scores[token];
    for (int32_t other = token; other < vocabulary; other++) rank += scores[other] > scores[token];
    return rank;
}

/* A logit after the penalties and its bias. Their sum is taken in float64, and rounded once. */
INLINE float penalized(const struct sampling_params *params, float logit, int32_t count,
                       double bias) {
    const int32_t generated = count & (IN_PROMPT - 1);
    if (count)
        logit = logit > 0 ? logit / params->repetition_penalty : logit * params->repetition_penalty;
    if (generated) bias -= params->frequency_penalty * generated + params->presence_penalty;
    return logit + (float)bias;
}

/* Applies the penalties, the biases and the mask to scores, which start as a copy of logits. */
INLINE void adjust(const struct sampling *batch, const struct sampling_params *params,
                   const float *logits, float *scores) {
    const int64_t vocabulary = batch->vocabulary;
    const int32_t *counts =
        params->counts_row < 0 ? NULL : batch->counts + params->counts_row * vocabulary;
    for (int64_t first = 0; counts && first < vocabulary; first += GROUP) {
        const int64_t end = smaller_of(first + GROUP, vocabulary);
        uint64_t pairs[GROUP / 2], any = end - first < GROUP;
        if (!any) { /* Most counts are zero, so whole groups are skipped. */
            memcpy(pairs, counts + first, sizeof pairs);
            UNROLLED (i, GROUP / 2) any |= pairs[i];
        }
        for (int64_t i = first; any && i < end; i++)
            if (counts[i]) scores[i] = penalized(params, logits[i], counts[i], 0);
    }
    const struct constraints *own = (const void *)(batch->constraints + params->constraints_at);
    for (int64_t i = 0; i < own->bias_count; i++) {
        const struct token_bias each = own->biases[i];
        const int32_t count = (counts ? counts[each.token] : 0) + each.drafted;
        scores[each.token] = penalized(params, logits[each.token], count, each.bias);
    }
    const uint8_t *allowed = own->has_mask ? (const void *)(own->biases + own->bias_count) : NULL;
    for (int64_t i = 0; allowed && i < vocabulary; i++)
        if (!(allowed[i / 8] >> i % 8 & 1)) scores[i] = -INFINITY;
}

/* Returns -1 if no token is left. */
INLINE int32_t pick(const struct sample_job *job, const struct sampling_params *params,
                    const float *logits, float *scores, float *weights, int32_t *tokens,
                    struct softmax *reported) {
    adjust(job->batch, params, logits, scores);
    const float top = largest(scores, job->padded);
    if (!isfinite(top)) return -1;
    if (params->temperature > 0)
        return pick_random(job, params, scores, top, weights, tokens, reported);
    int32_t token = 0;
    while (scores[token] != top) token++;
    return token;
}

KERNEL void sample_one(const void *context, int64_t item, int thread) {
    const struct sample_job *job = context;
    const struct sampling *batch = job->batch;
    const struct sampling_params *params = batch->params + item;
    struct sample_result *result = (void *)(batch->results + item * batch->result_words);
    const float *logits = batch->logits + params->row * batch->vocabulary;
    const int64_t vocabulary = job->vocabulary, padded = job->padded;
    float *scores = (float *)job->per_thread[thread].data, *weights = scores + padded;
    int32_t *tokens = (int32_t *)(weights + padded);

    result->token = -1;
    uint32_t broken = 0;
    for (int64_t i = 0; i < vocabulary; i++)
        broken |= (~bits_of(scores[i] = logits[i]) & 0x7f800000) == 0;
    if (broken) return;
    for (int64_t i = vocabulary; i < padded; i++) scores[i] = -INFINITY;

    /* By default logprobs describe the model, before penalties, temperature and filters. */
    struct softmax reported = {logits, 0, 1, -INFINITY, 0};
    if (params->top_logprobs >= 0) {
        reported.top = largest(scores, padded);
        reported.log_mass =
            natural_log(weigh(scores, weights, padded, reported.top, 1, -INFINITY, 0));
    }

    const bool given = params->given >= 0;
    const int32_t token =
        given ? params->given : pick(job, params, logits, scores, weights, tokens, &reported);
    result->token = token;
    result->rank = given ? rank_of(scores, vocabulary, token) : 0;
    if (token >= 0) result->logprob = logprob_of(&reported, token);
    if (params->top_logprobs > 0)
        list_best(&reported, vocabulary, tokens, result->top, params->top_logprobs);
}

KERNEL bool run_sample(struct runtime *runtime, const struct sampling *batch) {
    const int64_t vocabulary = batch->vocabulary;
    struct sample_job job = {batch, runtime->per_thread, vocabulary, round_up(vocabulary, GROUP)};
    if (!reserve_scratch(runtime, 0, 3 * job.padded * sizeof(float))) return false;
    parallel_for(runtime->pool, sample_one, &job, batch->count);
    return true;
}
