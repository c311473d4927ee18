/* The ops on a residual of several streams. */
#include "backend/reference/reference.h"

void wn_reference_hyper_write(const wn_step *step, const wn_hyper_write_op *op) {
    if (!wn_step_proceed(step)) return;
    const float *shares = wn_ref_pointer(op->shares);
    for (int stream = 0; stream < step->rows * op->streams; stream++) {
        const float *y = wn_floats(op->y, stream / op->streams, op->width);
        float *residual = wn_floats(op->residual, stream, op->width);
        for (int i = 0; i < op->width; i++) residual[i] += shares[stream] * y[i];
    }
}

void wn_reference_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
    int streams = op->write.streams, width = op->write.width;
    size_t flat = (size_t)streams * width;
    wn_step step = *caller;
    float *normed = wn_scratch_take(&step, flat * sizeof(float));
    float *low = wn_scratch_take(&step, op->down.rows * sizeof(float));
    float *gates = wn_scratch_take(&step, flat * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    if (op->write.y.buffer) wn_reference_hyper_write(&step, &op->write);

    for (int row = 0; row < step.rows; row++) {
        for (size_t at = 0; at < flat; at += width)
            wn_reference_normalize(wn_floats(op->write.residual, row, flat) + at, wn_floats(op->gain, 0, flat) + at,
                                   width, op->epsilon, normed + at);
        wn_reference_multiply(&op->down, wn_ref_pointer(op->down.data), normed, low);
        for (int i = 0; i < op->down.rows; i++) low[i] = (float)wn_silu((double)low[i] / streams);
        wn_reference_multiply(&op->up, wn_ref_pointer(op->up.data), low, gates);
        for (int i = 0; i < width; i++) {
            double sum = 0;
            for (size_t at = i; at < flat; at += width) sum += wn_sigmoid(gates[at]) * normed[at];
            wn_floats(op->x, row, width)[i] = (float)(sum / streams);
        }
        if (!op->inject.data.buffer) continue;
        float *shares = wn_floats(op->shares, row, streams);
        wn_reference_multiply(&op->inject, wn_ref_pointer(op->inject.data), normed, shares);
        for (int s = 0; s < streams; s++) shares[s] = (float)(2 * wn_sigmoid((double)shares[s] / streams));
    }
}

void wn_reference_manifold_write(const wn_step *step, const wn_manifold_write_op *op) {
    if (!wn_step_proceed(step)) return;
    int streams = op->streams;
    size_t width = op->width;
    for (int row = 0; row < step->rows; row++) {
        const float *post = wn_floats(op->mixing, row, (size_t)streams * (1 + streams)), *c = post + streams;
        float *residual = wn_floats(op->residual, row, streams * width);
        for (size_t at = 0; at < width; at++) {
            double mixed[WN_MAX_STREAMS];
            for (int j = 0; j < streams; j++) {
                mixed[j] = (double)post[j] * wn_floats(op->y, row, width)[at];
                for (int i = 0; i < streams; i++) mixed[j] += (double)c[i * streams + j] * residual[i * width + at];
            }
            for (int j = 0; j < streams; j++) residual[j * width + at] = (float)mixed[j];
        }
    }
}

/* Divides each line by its sum plus `floor`. Lines are `across` apart, and their entries `along`. */
static void balance(double *c, int streams, int across, int along, double floor) {
    for (int line = 0; line < streams; line++) {
        double sum = floor;
        for (int i = 0; i < streams; i++) sum += c[line * across + i * along];
        for (int i = 0; i < streams; i++) c[line * across + i * along] /= sum;
    }
}

void wn_reference_mixing(const wn_manifold_read_op *op, const float *logits, float *pre, float *mixing) {
    const float *base = wn_ref_pointer(op->base), *scales = wn_ref_pointer(op->scales);
    int streams = op->write.streams, cells = streams * streams;
    double m[WN_MAX_STREAMS * (2 + WN_MAX_STREAMS)] = {0}, *c = m + 2 * streams;
    for (int i = 0; i < op->mixer.rows; i++) m[i] = (double)scales[WN_MIN(i / streams, 2)] * logits[i] + base[i];
    for (int i = 0; i < streams; i++) pre[i] = (float)(wn_sigmoid(m[i]) + op->floor);
    if (op->mixer.rows == streams || !mixing) return;

    for (double *line = c; line < c + cells; line += streams) {
        double most = line[0];
        for (int j = 0; j < streams; j++) most = fmax(most, line[j]);
        for (int j = 0; j < streams; j++) line[j] = exp(line[j] - most);
    }
    balance(c, streams, streams, 1, 0);
    for (int i = 0; i < cells; i++) c[i] += op->floor;
    for (int i = 0; i < op->iterations; i++) {
        if (i > 0) balance(c, streams, streams, 1, op->floor);
        balance(c, streams, 1, streams, op->floor);
    }
    for (int i = 0; i < streams; i++) mixing[i] = (float)(2 * wn_sigmoid(m[streams + i]));
    for (int i = 0; i < cells; i++) mixing[streams + i] = (float)c[i];
}

void wn_reference_manifold_read(const wn_step *caller, const wn_manifold_read_op *op) {
    int streams = op->write.streams, width = op->write.width, flat = streams * width;
    wn_step step = *caller;
    float *normed = wn_scratch_take(&step, flat * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    if (op->write.y.buffer) wn_reference_manifold_write(&step, &op->write);

    for (int row = 0; row < step.rows; row++) {
        const float *residual = wn_floats(op->write.residual, row, flat);
        float logits[WN_MAX_STREAMS * (2 + WN_MAX_STREAMS)], pre[WN_MAX_STREAMS], *x = wn_floats(op->x, row, width);
        wn_reference_normalize(residual, NULL, flat, op->epsilon, normed);
        wn_reference_multiply(&op->mixer, wn_ref_pointer(op->mixer.data), normed, logits);
        wn_reference_mixing(op, logits, pre,
                            op->mixing.buffer ? wn_floats(op->mixing, row, (size_t)streams * (1 + streams)) : NULL);
        for (int at = 0; at < width; at++) {
            double sum = 0;
            for (int i = 0; i < streams; i++) sum += (double)pre[i] * residual[i * width + at];
            x[at] = (float)sum;
        }
        wn_reference_normalize(x, wn_ref_pointer(op->gain), width, op->epsilon, x);
    }
}

void wn_reference_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op) {
    int width = op->width, flat = op->streams * width;
    wn_step step = *caller;
    float *normed = wn_scratch_take(&step, (size_t)step.rows * flat * sizeof(float));
    float *key = wn_scratch_take(&step, width * sizeof(float));
    float *query = wn_scratch_take(&step, width * sizeof(float));
    float *convolved = wn_scratch_take(&step, flat * sizeof(float));
    if (!wn_step_proceed(&step)) return;

    wn_history history = {normed, flat, (op->taps - 1) * op->dilation, op->history};
    for (int row = 0; row < step.rows; row++) {
        for (int s = 0; s < op->streams; s++) {
            size_t stream = (size_t)row * op->streams + s;
            float *residual = wn_floats(op->residual, stream, width), *v = normed + stream * width;
            wn_reference_normalize(wn_floats(op->key, stream, width), wn_floats(op->key_gain, s, width), width,
                                   op->epsilon, key);
            wn_reference_normalize(residual, wn_floats(op->query_gain, s, width), width, op->epsilon, query);
            double score = wn_reference_dot(key, query, width) / sqrt(width);
            double gate = wn_sigmoid(((score > 0) - (score < 0)) * sqrt(fmax(fabs(score), 1e-6)));
            for (int i = 0; i < width; i++) {
                v[i] = (float)(gate * wn_floats(op->value, row, width)[i]);
                residual[i] += v[i];
            }
            wn_reference_normalize(v, wn_floats(op->conv_gain, s, width), width, op->epsilon, v);
        }
        wn_reference_convolve(&step, &history, row, wn_ref_pointer(op->conv), op->dilation, convolved);
        for (int i = 0; i < flat; i++) wn_floats(op->residual, row, flat)[i] += convolved[i];
    }
    wn_history_save(&step, &history);
}
