/* Mixing the n-gram embedding into the residual: a job over streams, then a convolution over channels. */
#include "backend/cpu/cpu.h"

enum { CHANNELS = WN_MAX_DELTA_DIM };

typedef struct mix_job {
    const wn_step *step;
    const wn_ngram_mix_op *op;
    float *normed;
    wn_history history;
    wn_per_thread keys;
} mix_job;

static void gate_stream(void *context, int stream, int thread) {
    const mix_job *job = context;
    const wn_ngram_mix_op *op = job->op;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    int width = op->width, s = stream % op->streams;
    float *key = wn_per_thread_of(job->keys, thread), *residual = wn_floats(op->residual, stream, width);
    float *v = job->normed + (size_t)stream * width; /* holds the query first */
    wn_cpu_normalize(kernels, wn_floats(op->key, stream, width), wn_floats(op->key_gain, s, width), width, op->epsilon,
                     key);
    wn_cpu_normalize(kernels, residual, wn_floats(op->query_gain, s, width), width, op->epsilon, v);
    float score = kernels->dot(key, v, width) / sqrtf((float)width);
    float gate = wn_cpu_sigmoid((float)((score > 0) - (score < 0)) * sqrtf(fmaxf(fabsf(score), 1e-6f)));
    kernels->scale(wn_floats(op->value, stream / op->streams, width), NULL, gate, width, v);
    kernels->add_scaled(v, 1, width, residual);
    wn_cpu_normalize(kernels, v, wn_floats(op->conv_gain, s, width), width, op->epsilon, v);
}

static void convolve_channels(void *context, int item, int thread) {
    (void)thread;
    const mix_job *job = context;
    int flat = job->history.width, first = item * CHANNELS, count = WN_MIN(CHANNELS, flat - first);
    wn_convolution conv;
    wn_convolution_start(&conv, &job->history, wn_ref_pointer(job->op->conv), job->op->dilation, first, count);
    for (int row = 0; row < job->step->rows; row++) {
        float convolved[CHANNELS];
        wn_convolution_row(job->step, &conv, row, convolved);
        wn_kernels_of(job->step)->add_scaled(convolved, 1, count, wn_floats(job->op->residual, row, flat) + first);
    }
}

void wn_cpu_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op) {
    wn_step step = *caller;
    int flat = op->streams * op->width;
    mix_job job = {.step = &step, .op = op};
    job.normed = wn_scratch_take(&step, (size_t)step.rows * flat * sizeof(float));
    job.keys = wn_per_thread_take(&step, op->width * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    job.history = (wn_history){job.normed, flat, (op->taps - 1) * op->dilation, op->history};
    wn_cpu_for(wn_cpu_of(&step), step.rows * op->streams, (size_t)16 * op->width, gate_stream, &job);
    wn_cpu_for(wn_cpu_of(&step), WN_CEIL_DIV(flat, CHANNELS), (size_t)32 * CHANNELS * step.rows, convolve_channels,
               &job);
    wn_history_save(&step, &job.history);
}
