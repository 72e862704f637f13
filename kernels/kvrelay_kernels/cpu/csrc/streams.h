/* Hyper-connections: a layer reads a mix of several residual streams, and adds to each of them.
 * Every sum is over the streams, in order. */
#pragma once

KERNEL void read_streams_row(const void *context, int64_t row, int thread) {
    const struct read_streams *op = context;
    const float *mixes = op->mixes + row * op->mixes_width;
    float *restrict out = op->out + row * op->width;
    memset(out, 0, op->width * sizeof *out);
    for (int64_t i = 0; i < op->streams_width / op->width; i++) {
        const float *restrict stream = op->streams + row * op->streams_width + i * op->width;
        const float weight = sigmoid(mixes[i] * op->scales[i] + op->bias[i]) + op->epsilon;
        for (int64_t k = 0; k < op->width; k++) out[k] += stream[k] * weight;
    }
}

KERNEL bool run_read_streams(struct runtime *runtime, const void *arguments) {
    const struct read_streams *op = arguments;
    parallel_for(runtime->pool, read_streams_row, op, *op->batch.rows);
    return true;
}

/* Divides each line of a square matrix by its sum plus epsilon. A line's entries are `along` apart,
 * and the lines are `across` apart. */
INLINE void scale_lines(float *matrix, int64_t count, int64_t along, int64_t across,
                        float epsilon) {
    for (float *line = matrix; line < matrix + count * across; line += across) {
        float sum = 0;
        for (int64_t i = 0; i < count; i++) sum += line[i * along];
        for (int64_t i = 0; i < count; i++) line[i * along] /= sum + epsilon;
    }
}

INLINE void sinkhorn(const struct write_streams *op, float *matrix, int64_t count) {
    for (float *row = matrix; row < matrix + count * count; row += count) {
        float top = row[0];
        for (int64_t j = 1; j < count; j++) top = row[j] > top ? row[j] : top;
        for (int64_t j = 0; j < count; j++) row[j] = exp_of(row[j] - top);
    }
    scale_lines(matrix, count, 1, count, 0);
    for (int64_t i = 0; i < count * count; i++) matrix[i] += op->epsilon;
    for (int64_t turn = 0; turn < op->iterations; turn++) {
        if (turn) scale_lines(matrix, count, 1, count, op->epsilon);
        scale_lines(matrix, count, count, 1, op->epsilon);
    }
}

KERNEL void write_streams_row(const void *context, int64_t row, int thread) {
    const struct write_streams *op = context;
    const int64_t width = op->width, count = op->streams_width / width;
    float logits[MOST_STREAMS * (MOST_STREAMS + 2)], *of_x = logits + count, *matrix = of_x + count;
    for (int64_t i = 0; i < op->mixes_width; i++)
        logits[i] = op->mixes[row * op->mixes_width + i] * op->scales[i] + op->bias[i];
    for (int64_t j = 0; j < count; j++) of_x[j] = 2 * sigmoid(of_x[j]);
    sinkhorn(op, matrix, count);
    float *streams = op->out + row * op->streams_width;
    for (int64_t k = 0; k < width; k += LANES) {
        vec old[MOST_STREAMS];
        for (int64_t i = 0; i < count; i++) old[i] = load_some(streams + i * width + k, width - k);
        for (int64_t j = 0; j < count; j++) {
            vec sum = load_some(op->x + row * width + k, width - k) * of_x[j];
            for (int64_t i = 0; i < count; i++) sum += old[i] * matrix[i * count + j];
            store_some(streams + j * width + k, sum, width - k);
        }
    }
}

KERNEL bool run_write_streams(struct runtime *runtime, const void *arguments) {
    const struct write_streams *op = arguments;
    parallel_for(runtime->pool, write_streams_row, op, *op->batch.rows);
    return true;
}
