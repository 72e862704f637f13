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

/* Returns what the weights are to be divided by. */
INLINE float route_by_softmax(const struct route *op, const float *scores, int32_t *chosen,
                              float *weights) {
    float total = 0;
    pick_largest(scores, op->routes.experts, chosen, op->routes.top_k);
    for (int64_t pick = 0; pick < op->routes.top_k; pick++) {
        weights[pick] = exp_negative(splat(scores[chosen[pick]] - scores[chosen[0]]))[0];
        if (op->renormalize) total += weights[pick];
    }
    for (int64_t e = 0; !op->renormalize && e < op->routes.experts; e++)
        total += exp_negative(splat(scores[e] - scores[chosen[0]]))[0];
    return total;
}

/* The same. `merits` has room for a float for each expert, and two for each group. */
INLINE float route_by_sigmoid(const struct route *op, const float *scores, int32_t *chosen,
                              float *weights, float *merits) {
    const int64_t experts = op->routes.experts, size = experts / op->groups;
    for (int64_t e = 0; e < experts; e++)
        merits[e] = sigmoid(scores[e]) + (op->bias ? op->bias[e] : 0);
    if (op->top_groups < op->groups) {
        float *of_groups = merits + experts;
        int32_t *kept = (int32_t *)(of_groups + op->groups), two[2];
        for (int64_t g = 0; g < op->groups; g++) {
            pick_largest(merits + g * size, size, two, 2);
            of_groups[g] = merits[g * size + two[0]] + merits[g * size + two[1]];
        }
        pick_largest(of_groups, op->groups, kept, op->top_groups);
        for (int64_t e = 0; e < experts; e++)
            if (!is_among(kept, op->top_groups, e / size)) merits[e] = -INFINITY;
    }
    pick_largest(merits, experts, chosen, op->routes.top_k);
    float total = 0;
    for (int64_t pick = 0; pick < op->routes.top_k; pick++)
        total += weights[pick] = sigmoid(scores[chosen[pick]]);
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
    const float total = op->sigmoid ? route_by_sigmoid(op, scores, chosen, weights, room)
                                    : route_by_softmax(op, scores, chosen, weights);
    for (int64_t pick = 0; pick < top_k; pick++) weights[pick] = weights[pick] / total * op->scale;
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

KERNEL void combine_row(const void *context, int64_t row, int thread) {
    const struct combine *op = context;
    const int64_t width = op->width, top_k = op->routes.top_k;
    if (!op->accumulate) memset(op->out + row * width, 0, width * sizeof *op->out);
    for (int64_t assignment = row * top_k; assignment < (row + 1) * top_k; assignment++) {
        const float *restrict x = op->x + assignment * width,
                              weight = op->routes.weights[assignment];
        float *restrict out = op->out + row * width;
        for (int64_t k = 0; k < width; k++) out[k] += x[k] * weight;
    }
}

KERNEL bool run_combine(struct runtime *runtime, const void *arguments) {
    const struct combine *op = arguments;
    parallel_for(runtime->pool, combine_row, op, *op->batch.rows);
    return true;
}
