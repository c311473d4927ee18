/* The gated delta net, one row after another. */
#include <string.h>

#include "backend/reference/reference.h"

static void scale_to_unit(float *head, int dim, double factor) {
    double scale = factor / sqrt(wn_reference_dot(head, head, dim) + 1e-6);
    for (int i = 0; i < dim; i++) head[i] = (float)(head[i] * scale);
}

/* Advances one head's matrix by a row, and gives S^T q. */
static void advance(float *matrix, int dim, const float *q, const float *k, const float *v, double decay, double beta,
                    float *out) {
    for (int j = 0; j < dim; j++) {
        double recalled = 0, sum = 0;
        for (int i = 0; i < dim; i++) recalled += decay * matrix[i * dim + j] * k[i];
        double correction = beta * (v[j] - recalled);
        for (int i = 0; i < dim; i++) {
            matrix[i * dim + j] = (float)(decay * matrix[i * dim + j] + k[i] * correction);
            sum += (double)matrix[i * dim + j] * q[i];
        }
        out[j] = (float)sum;
    }
}

void wn_reference_delta_net(const wn_step *caller, const wn_delta_net_op *op) {
    int dim = op->dim, heads = op->value_heads, channels = (2 * op->key_heads + heads) * dim;
    size_t matrix_bytes = (size_t)heads * dim * dim * sizeof(float);
    wn_step step = *caller;
    float *q = wn_scratch_take(&step, channels * sizeof(float));
    float *matrices = wn_scratch_take(&step, matrix_bytes);
    if (!wn_step_proceed(&step)) return;

    float *k = q + (size_t)op->key_heads * dim, *v = k + (size_t)op->key_heads * dim;
    const float *rate = wn_ref_pointer(op->rate), *rate_bias = wn_ref_pointer(op->rate_bias);
    wn_history history = {wn_ref_pointer(op->qkv), channels, op->taps - 1, op->history};
    for (int row = 0; row < step.rows; row++) {
        const wn_row *at = wn_step_row(&step, row);
        if (at->behind == 0) memcpy(matrices, wn_pointer(at->state + op->matrix), matrix_bytes);
        wn_reference_convolve(&step, &history, row, wn_ref_pointer(op->conv), 1, q);
        for (size_t h = 0; h < (size_t)op->key_heads; h++) {
            scale_to_unit(q + h * dim, dim, 1 / sqrt(dim));
            scale_to_unit(k + h * dim, dim, 1);
        }
        for (size_t h = 0; h < (size_t)heads; h++) {
            size_t head = (size_t)row * heads + h, key_head = h % op->key_heads;
            double decay = exp(rate[h] * wn_softplus((double)*wn_floats(op->alpha, head, 1) + rate_bias[h]));
            const float *gate = wn_floats(op->gate, head, dim);
            float *out = wn_floats(op->out, head, dim);
            advance(matrices + h * dim * dim, dim, q + key_head * dim, k + key_head * dim, v + h * dim, decay,
                    wn_sigmoid(*wn_floats(op->beta, head, 1)), out);
            wn_reference_normalize(out, wn_ref_pointer(op->gain), dim, op->epsilon, out);
            for (int i = 0; i < dim; i++) out[i] *= (float)(op->sigmoid_gate ? wn_sigmoid(gate[i]) : wn_silu(gate[i]));
        }
        if (at->save) memcpy(wn_pointer(at->save + op->matrix), matrices, matrix_bytes);
    }
    wn_history_save(&step, &history);
}
