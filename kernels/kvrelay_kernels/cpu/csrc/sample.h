/* Picks tokens from logits without sorting the vocabulary.
 * Filters apply in this order: penalties, shifts, mask, temperature, min-p and top-k, top-p. A
 * token that ties with the last one kept is kept too. The pick walks the survivors in token order.
 */
#pragma once

struct sample_job {
    struct draw *draws;
    const struct scratch *own;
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

/* weights = e^((scores - top) / temperature), or zero under either floor. Returns their sum. */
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
    return fold(sums);
}

INLINE float mass_from(const float *weights, int64_t padded, float floor) {
    struct lanes sums = {0};
    for (int64_t i = 0; i < padded; i += GROUP)
        UNROLLED (v, GROUP_VECS) {
            vec weight = load(weights + i + v * LANES);
            sums.part[v] += choose(weight >= splat(floor), weight, splat(0));
        }
    return fold(sums);
}

/* The highest floor that keeps the wanted mass, by bisection: positive floats order as their bits.
 */
INLINE float nucleus_floor(const float *weights, int64_t padded, float wanted) {
    uint32_t low = 0, high = bits_of(1);
    while (low < high) {
        uint32_t middle = high - (high - low) / 2;
        if (mass_from(weights, padded, float_of(middle)) >= wanted) low = middle;
        else high = middle - 1;
    }
    return float_of(low);
}

INLINE int32_t pick_random(const struct sample_job *job, const struct draw *draw,
                           const float *scores, float top, float *weights, int32_t *tokens) {
    float score_floor = -INFINITY;
    if (draw->top_k > 0 && draw->top_k < job->vocabulary) {
        keep_best(scores, job->vocabulary, tokens, draw->top_k);
        score_floor = scores[tokens[0]];
    }
    float mass =
        weigh(scores, weights, job->padded, top, draw->temperature, score_floor, draw->min_p);

    /* Tokens this light cannot reach the nucleus even all together, so the search skips them. */
    const float negligible = mass * (1 - draw->top_p) / (float)(2 * job->vocabulary);
    int64_t count = 0;
    for (int64_t token = 0; token < job->vocabulary; token++) {
        float weight = weights[token];
        weights[count] = weight;
        tokens[count] = token;
        count += weight > negligible;
    }
    const int64_t padded = round_up(count, GROUP);
    memset(weights + count, 0, (padded - count) * sizeof *weights);
    const float floor = draw->top_p < 1 ? nucleus_floor(weights, padded, draw->top_p * mass) : 0;

    double remaining = draw->uniform * mass_from(weights, padded, floor);
    int32_t picked = -1;
    for (int64_t i = 0; i < count && remaining >= 0; i++) {
        if (weights[i] < floor) continue;
        remaining -= weights[i];
        picked = tokens[i];
    }
    return picked;
}

INLINE void list_best(struct draw *draw, int64_t vocabulary, float top, double log_mass,
                      int32_t *heap) {
    keep_best(draw->logits, vocabulary, heap, draw->top_count);
    for (int64_t size = draw->top_count - 1; size >= 0; size--) {
        draw->top_tokens[size] = heap[0];
        draw->top_logprobs[size] = (double)draw->logits[heap[0]] - top - log_mass;
        sift_down(draw->logits, heap, size, 0, heap[size]);
    }
}

INLINE int32_t rank_of(const float *scores, int32_t vocabulary, int32_t token) {
    int32_t rank = 1;
    for (int32_t other = 0; other < token; other++) rank += scores[other] >= scores[token];
    for (int32_t other = token; other < vocabulary; other++) rank += scores[other] > scores[token];
    return rank;
}

/* Returns -1 if no token is left. */
INLINE int32_t pick(const struct sample_job *job, const struct draw *draw, float *scores,
                    float *weights, int32_t *tokens) {
    for (int64_t i = 0; i < draw->penalized_count; i++) {
        float logit = draw->logits[draw->penalized[i]];
        scores[draw->penalized[i]] =
            logit > 0 ? logit / draw->repetition_penalty : logit * draw->repetition_penalty;
    }
    for (int64_t i = 0; i < draw->shifted_count; i++) scores[draw->shifted[i]] += draw->shifts[i];
    for (int64_t i = 0; draw->allowed && i < job->vocabulary; i++)
        if (!(draw->allowed[i / 8] >> i % 8 & 1)) scores[i] = -INFINITY;

    const float top = largest(scores, job->padded);
    if (!isfinite(top)) return -1;
    if (draw->temperature > 0) return pick_random(job, draw, scores, top, weights, tokens);
    int32_t token = 0;
    while (scores[token] != top) token++;
    return token;
}

KERNEL void sample_one(const void *context, int64_t item, int thread) {
    const struct sample_job *job = context;
    struct draw *draw = &job->draws[item];
    const int64_t vocabulary = job->vocabulary, padded = job->padded;
    float *scores = (float *)job->own[thread].data, *weights = scores + padded;
    int32_t *tokens = (int32_t *)(weights + padded);

    draw->token = -1;
    uint32_t broken = 0;
    for (int64_t i = 0; i < vocabulary; i++)
        broken |= (~bits_of(scores[i] = draw->logits[i]) & 0x7f800000) == 0;
    if (broken) return;
    for (int64_t i = vocabulary; i < padded; i++) scores[i] = -INFINITY;

    /* Logprobs describe the model, so they come before penalties, temperature and filters. */
    float raw_top = 0;
    double log_mass = 0;
    if (draw->top_count >= 0) {
        raw_top = largest(scores, padded);
        log_mass = natural_log(weigh(scores, weights, padded, raw_top, 1, -INFINITY, 0));
        if (draw->top_count) list_best(draw, vocabulary, raw_top, log_mass, tokens);
    }

    const int32_t token = draw->given ? *draw->given : pick(job, draw, scores, weights, tokens);
    draw->token = token;
    draw->rank = draw->given ? rank_of(scores, vocabulary, token) : 0;
    if (token >= 0) draw->logprob = (double)draw->logits[token] - raw_top - log_mass;
}

KERNEL bool run_sample(struct runtime *runtime, struct draw *draws, int64_t count,
                       int64_t vocabulary) {
    struct sample_job job = {draws, runtime->own, vocabulary, round_up(vocabulary, GROUP)};
    if (!reserve_scratch(runtime, 0, 3 * job.padded * sizeof(float))) return false;
    team_run(runtime->team, sample_one, &job, count);
    return true;
}
