/* Routes rows to their experts, and sums the experts' outputs. The experts themselves are matmuls.
 */
#pragma once

INLINE bool is_among(const int32_t *chosen, int64_t count, int32_t expert) {
    while (count--)
        if (chosen[count] == expert) return true;
    return false;
}

/* The chosen experts are distinct even if the scores are NaN. */
KERNEL void route_row(const void *context, int64_t row, int thread) {
    const struct route *op = context;
    const int64_t experts = op->routes.experts, top_k = op->routes.top_k;
    const float *scores = op->scores + row * experts;
    int32_t *chosen = op->routes.chosen + row * top_k;
    float *weights = op->routes.weights + row * top_k, total = 0;
    for (int64_t pick = 0; pick < top_k; pick++) {
        int32_t best = -1;
        for (int32_t e = 0; e < experts; e++)
            if ((best < 0 || scores[e] > scores[best]) && !is_among(chosen, pick, e)) best = e;
        chosen[pick] = best;
        weights[pick] = exp_negative(splat(scores[best] - scores[chosen[0]]))[0];
        if (op->renormalize) total += weights[pick];
    }
    for (int64_t e = 0; !op->renormalize && e < experts; e++)
        total += exp_negative(splat(scores[e] - scores[chosen[0]]))[0];
    for (int64_t pick = 0; pick < top_k; pick++) weights[pick] /= total;
}

KERNEL bool run_route(struct runtime *runtime, const void *arguments) {
    const struct route *op = arguments;
    const struct routes *routes = &op->routes;
    const int64_t assignments = *op->batch.rows * routes->top_k;
    parallel_for(runtime->pool, route_row, op, *op->batch.rows);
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
