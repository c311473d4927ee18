/* Making latent rows, and attention over them. */
#include <string.h>

#include "backend/reference/reference.h"

void wn_latent_rotate(const wn_latent_format *format, wn_ref frequencies, int position, float *values) {
    float *pair = values + format->dim - format->rotated;
    for (int i = 0; i < format->rotated / 2; i++, pair += 2)
        wn_reference_rotate(pair, pair + 1, position, *wn_floats(frequencies, i, 1));
}

/* One channel of the block that ends at `row`. */
static float pool_channel(const wn_step *step, const wn_compress_op *op, const wn_ring_input *input, int row,
                          int channel) {
    int dim = op->latents.format.dim, block = op->latents.block, width = op->overlap ? 2 * dim : dim;
    int position = wn_step_row(step, row)->position, slots = WN_MIN(op->ring.capacity, position + 1);
    double most = -INFINITY, total = 0, sum = 0;
    for (int back = 0; back < slots; back++) {
        const float *token = wn_ring_row(step, input, row, back);
        int at = op->overlap && back < block ? dim + channel : channel;
        double gate = (double)token[width + at] + wn_floats(op->bias, (position - back) % block, width)[at];
        double fade = gate > most ? exp(most - gate) : 1, share = gate > most ? 1 : exp(gate - most);
        most = fmax(most, gate);
        total = total * fade + share;
        sum = sum * fade + share * token[at];
    }
    return (float)(sum / total);
}

void wn_reference_compress(const wn_step *caller, const wn_compress_op *op) {
    const wn_latent_format *format = &op->latents.format;
    int dim = format->dim, block = op->latents.block;
    size_t width = op->overlap ? 2 * dim : dim;
    wn_step step = *caller;
    float *tokens = wn_scratch_take(&step, 2 * width * step.rows * sizeof(float));
    if (!wn_step_proceed(&step)) return;

    wn_ring_input input = {(const uint8_t *)tokens, 2 * width * sizeof(float), op->ring};
    for (int row = 0; row < step.rows; row++) {
        const wn_row *at = wn_step_row(&step, row);
        memcpy(tokens + 2 * width * row, wn_floats(op->values, row, width), width * sizeof(float));
        memcpy(tokens + 2 * width * row + width, wn_floats(op->gates, row, width), width * sizeof(float));
        if ((at->position + 1) % block != 0) continue;
        float latent[WN_MAX_LATENT_DIM];
        for (int channel = 0; channel < dim; channel++) latent[channel] = pool_channel(&step, op, &input, row, channel);
        wn_reference_normalize(latent, wn_ref_pointer(op->gain), dim, op->epsilon, latent);
        wn_latent_rotate(format, op->frequencies, at->position + 1 - block, latent);
        wn_latent_store(format, latent, wn_latent_row(&op->latents, at, at->position / block));
    }
    wn_ring_save(&step, &input);
}

/* The values of the latent rows that a row attends to, [count][dim]; returns the count. */
static int gather(const wn_step *step, const wn_attend_latents_op *op, const wn_ring_input *window, int row,
                  float *latents) {
    const wn_row *at = wn_step_row(step, row);
    const wn_latent_format *format = &op->latents.format;
    const int32_t *listed =
        op->blocks.buffer ? (const int32_t *)wn_ref_pointer(op->blocks) + (size_t)row * op->top : NULL;
    int blocks = listed ? op->top : op->latents.block ? (at->position + 1) / op->latents.block : 0;
    size_t count = 0;
    for (int back = 0; back < op->window.capacity && back <= at->position; back++)
        wn_latent_load(format, wn_ring_row(step, window, row, back), latents + count++ * format->dim);
    for (int i = 0; i < blocks && (!listed || listed[i] >= 0); i++)
        wn_latent_load(format, wn_latent_row(&op->latents, at, listed ? listed[i] : i),
                       latents + count++ * format->dim);
    return (int)count;
}

static void attend_head(const float *query, const float *latents, int count, int dim, double sink, double *scores,
                        float *out) {
    double most = sink, sums[WN_MAX_LATENT_DIM] = {0};
    for (int c = 0; c < count; c++) {
        scores[c] = wn_reference_dot(query, latents + (size_t)c * dim, dim) / sqrt(dim);
        most = fmax(most, scores[c]);
    }
    double total = exp(sink - most);
    for (int c = 0; c < count; c++, latents += dim) {
        double share = exp(scores[c] - most);
        total += share;
        for (int i = 0; i < dim; i++) sums[i] += share * latents[i];
    }
    for (int i = 0; i < dim; i++) out[i] = (float)(sums[i] / total);
}

void wn_reference_attend_latents(const wn_step *caller, const wn_attend_latents_op *op) {
    const wn_latent_format *format = &op->latents.format;
    wn_step step = *caller;
    int dim = format->dim;
    size_t most = op->window.capacity + (op->blocks.buffer   ? op->top
                                         : op->latents.block ? step.context / op->latents.block
                                                             : 0);
    uint8_t *stored = wn_scratch_take(&step, step.rows * wn_latent_bytes(format));
    float *latents = wn_scratch_take(&step, most * dim * sizeof(float));
    double *scores = wn_scratch_take(&step, most * sizeof(double));
    if (!wn_step_proceed(&step)) return;

    wn_ring_input window = {stored, wn_latent_bytes(format), op->window};
    for (int row = 0; row < step.rows; row++) {
        int position = wn_step_row(&step, row)->position;
        float values[WN_MAX_LATENT_DIM];
        wn_reference_normalize(wn_floats(op->kv, row, dim), wn_ref_pointer(op->kv_gain), dim, op->epsilon, values);
        wn_latent_rotate(format, op->frequencies, position, values);
        wn_latent_store(format, values, stored + row * window.row_bytes);

        int count = gather(&step, op, &window, row, latents);
        for (int head = 0; head < op->heads; head++) {
            float *out = wn_floats(op->out, (size_t)row * op->heads + head, dim);
            wn_reference_normalize(wn_floats(op->q, (size_t)row * op->heads + head, dim), NULL, dim, op->epsilon,
                                   values);
            wn_latent_rotate(format, op->frequencies, position, values);
            attend_head(values, latents, count, dim, *wn_floats(op->sinks, head, 1), scores, out);
            wn_latent_rotate(format, op->frequencies, -position, out);
        }
    }
    wn_ring_save(&step, &window);
}
