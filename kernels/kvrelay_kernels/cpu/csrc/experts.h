/* Routes rows to their experts, and sums the experts' outputs. The experts themselves are matmuls.
 */
#pragma once

INLINE bool is_among(const int32_t *chosen, int64_t count, int32_t expert) {
    while (count--)
        if (chosen[count] == expert) return true;
    return false;
}

/* Writes the indices of the largest values, best first. They are distinct even among NaNs. */
INLINE void pick_largest(const float *values, int64_t count, int32_t *chosen, int64_t picks) {
    for (int64_t pick = 0; pick < picks; pick++) {
        int32_t best = -1;
        for (int32_t i = 0; i < count; i++)
            if ((best < 0 || values[i] > values[best]) && !is_among(chosen, pick, i)) best = i;
        chosen[pick] = best;
    }
}

/* Leaves only the best groups' experts to be chosen. After `merits` is room for two floats for
 * each group. */
INLINE void drop_groups(const struct route *op, float *merits) {
    const int64_t experts = op->routes.experts, size = experts / op->groups;
    float *of_groups = merits + experts;
    int32_t *kept = (int32_t *)(of_groups + op->groups), best[2];
    for (int64_t g = 0; g < op->groups; g++) {
        pick_largest(merits + g * size, size, best, op->best_of_group);
        of_groups[g] = merits[g * size + best[0]];
        if (op->best_of_group > 1) of_groups[g] += merits[g * size + best[1]];
    }
    pick_largest(of_groups, op->groups, kept, op->top_groups);
    for (int64_t e = 0; e < experts; e++)
        if (!is_among(kept, op->top_groups, e / size)) merits[e] = -INFINITY;
}

/* Returns what the weights are to be divided by. */
INLINE float route_by_softmax(const struct route *op, const float *scores, int32_t *chosen,
                              float *weights, float *merits) {
    const int64_t experts = op->routes.experts;
    pick_largest(scores, experts, chosen, op->routes.top_k);
    const float top = scores[chosen[0]];
    if (op->top_groups < op->groups) {
        for (int64_t e = 0; e < experts; e++) merits[e] = exp_negative(splat(scores[e] - top))[0];
        drop_groups(op, merits);
        pick_largest(merits, experts, chosen, op->routes.top_k);
    }
    float total = 0;
    for (int64_t pick = 0; pick < op->routes.top_k; pick++) {
        weights[pick] = exp_negative(splat(scores[chosen[pick]] - top))[0];
        if (op->renormalize) total += weights[pick];
    }
    for (int64_t e = 0; !op->renormalize && e < experts; e++)
        total += exp_negative(splat(scores[e] - top))[0];
    return total;
}

INLINE float weight_of(const struct route *op, float score) {
    return op->scoring == BY_SIGMOID ? sigmoid(score) : sqrtf(softplus(score));
}

/* The same, where each expert's weight depends only on its own score. */
INLINE float route_by_weight(const struct route *op, int64_t row, const float *scores,
                             int32_t *chosen, float *weights, float *merits) {
    const int64_t experts = op->routes.experts, top_k = op->routes.top_k;
    if (op->table) {
        for (int64_t pick = 0; pick < top_k; pick++)
            chosen[pick] = op->table[op->batch.tokens[row] * top_k + pick];
    } else {
        for (int64_t e = 0; e < experts; e++)
            merits[e] = weight_of(op, scores[e]) + (op->bias ? op->bias[e] : 0);
        if (op->top_groups < op->groups) drop_groups(op, merits);
        pick_largest(merits, experts, chosen, top_k);
    }
    float total = 0;
    for (int64_t pick = 0; pick < top_k; pick++)
        total += weights[pick] = weight_of(op, scores[chosen[pick]]);
    return op->renormalize ? total + op->epsilon : 1;
}

struct route_job {
    const struct route *op;
    const struct scratch *per_thread;
};

KERNEL void route_row(const void *context, int64_t row, int thread) {
    const struct route_job *job = context;
    const struct route *op = job->op;
    const int64_t top_k = op->routes.top_k;
    const float *scores = op->scores + row * op->routes.experts;
    int32_t *chosen = op->routes.chosen + row * top_k;
    float *weights = op->routes.weights + row * top_k,
          *room = (float *)job->per_thread[thread].data;
    const float total = op->scoring != BY_SOFTMAX
                            ? route_by_weight(op, row, scores, chosen, weights, room)
                            : route_by_softmax(op, scores, chosen, weights, room);
    for (int64_t pick = 0; pick < top_k; pick++) {
        weights[pick] = weights[pick] / total * op->scale;
        if (op->expert_scales) weights[pick] *= op->expert_scales[chosen[pick]];
    }
}

KERNEL bool run_route(struct runtime *runtime, const void *arguments) {
    const struct route *op = arguments;
    const struct route_job job = {op, runtime->per_thread};
    const struct routes *routes = &op->routes;
    const int64_t assignments = *op->batch.rows * routes->top_k;
    if (!reserve_scratch(runtime, 0, (routes->experts + 2 * op->groups) * sizeof(float)))
        return false;
    parallel_for(runtime->pool, route_row, &job, *op->batch.rows);
    /* A counting sort by expert. The counts give each expert's end, and placing its assignments
     * moves that back to its start. */
    memset(routes->starts, 0, (routes->experts + 1) * sizeof *routes->starts);
    for (int64_t assignment = 0; assignment < assignments; assignment++)
        routes->starts[routes->chosen[assignment]]++;
    for (int64_t e = 0; e < routes->experts; e++) routes->starts[e + 1] += routes->starts[e];
    for (int64_t assignment = assignments; assignment--;)
        routes->order[--routes->starts[routes->chosen[assignment]]] = assignment;
    return true;
}

KERNEL bool run_route_to_all(struct runtime *runtime, const void *arguments) {
    const struct route_to_all *op = arguments;
    const int64_t rows = *op->batch.rows, experts = op->routes.experts;
    for (int64_t e = 0; e <= experts; e++) op->routes.starts[e] = e * rows;
    for (int64_t e = 0; e < experts; e++)
        for (int64_t row = 0; row < rows; row++)
            op->routes.order[e * rows + row] = row * experts + e;
    return true;
}

KERNEL void combine_row(const void *context, int64_t row, int thread) {
    const struct combine *op = context;
    const int64_t width = op->width, top_k = op->routes.top_k;
    if (!op->accumulate) memset(op->out + row * width, 0, width * sizeof *op->out);
    for (int64_t assignment = row * top_k; assignment < (row + 1) * top_k; assignment++) {
        const float *restrict x = op->x + assignment * width,
                              weight = op->weighs ? op->routes.weights[assignment] : 1;
        float *restrict out = op->out + row * width;
        for (int64_t k = 0; k < width; k++) out[k] += x[k] * weight;
    }
}

KERNEL bool run_combine(struct runtime *runtime, const void *arguments) {
    const struct combine *op = arguments;
    parallel_for(runtime->pool, combine_row, op, *op->batch.rows);
    return true;
}
