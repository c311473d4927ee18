/* The gated delta net: a job for the convolution, then one for the recurrence. A matrix's columns are independent,
 * so it is worked on in strips that stay in the first cache while a block of rows passes. */
#include <string.h>

#include "backend/cpu/cpu.h"

enum { BLOCK_ROWS = 64 };

typedef struct delta_job {
    const wn_step *step;
    const wn_delta_net_op *op;
    wn_history history;
    int channel_heads; /* of q, k and v together */
    float *heads;      /* [channel_heads][rows][dim] */
    wn_per_thread work;
    int run_starts[WN_DECODE_ROWS + 1];
} delta_job;

typedef struct delta_work {
    float strips[WN_MAX_DELTA_DIM * WN_MAX_DELTA_DIM]; /* [dim / WN_GROUP][dim][WN_GROUP] */
    float out[BLOCK_ROWS * WN_MAX_DELTA_DIM];
    float decay[BLOCK_ROWS], beta[BLOCK_ROWS], overlap[BLOCK_ROWS];
} delta_work;

static float *head_row(const delta_job *job, int head, int row) {
    return job->heads + ((size_t)head * job->step->rows + row) * job->op->dim;
}

static void convolve_head(void *context, int item, int thread) {
    (void)thread;
    const delta_job *job = context;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    int dim = job->op->dim, head = item % job->channel_heads, first = item / job->channel_heads * BLOCK_ROWS;
    float length = head < job->op->key_heads ? 1 / sqrtf((float)dim) : 1;
    wn_convolution conv;
    wn_convolution_start(&conv, &job->history, wn_ref_pointer(job->op->conv), 1, head * dim, dim);
    for (int row = first; row < WN_MIN(first + BLOCK_ROWS, job->step->rows); row++) {
        float *out = head_row(job, head, row);
        wn_convolution_row(job->step, &conv, row, out);
        if (head < 2 * job->op->key_heads)
            kernels->scale(out, NULL, length / sqrtf(kernels->dot(out, out, dim) + 1e-6f), dim, out);
    }
}

static void move_matrix(const delta_job *job, wn_address state, int head, float *strips, bool saving) {
    size_t dim = job->op->dim;
    float *matrix = (float *)wn_pointer(state + job->op->matrix) + head * dim * dim;
    for (size_t i = 0; i < dim; i++) {
        for (size_t column = 0; column < dim; column += WN_GROUP) {
            float *kept = matrix + i * dim + column, *working = strips + column * dim + i * WN_GROUP;
            memcpy(saving ? kept : working, saving ? working : kept, WN_GROUP * sizeof(float));
        }
    }
}

static void advance(const delta_job *job, int head, int first, int rows, delta_work *work) {
    const wn_delta_net_op *op = job->op;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    int dim = op->dim, key_head = head % op->key_heads;
    const float *q = head_row(job, key_head, first), *k = head_row(job, op->key_heads + key_head, first);
    const float *v = head_row(job, 2 * op->key_heads + head, first);
    float rate = *wn_floats(op->rate, head, 1), rate_bias = *wn_floats(op->rate_bias, head, 1);
    for (int i = 0; i < rows; i++) {
        work->decay[i] =
            expf(rate * wn_cpu_softplus(wn_floats(op->alpha, first + i, op->value_heads)[head] + rate_bias));
        work->beta[i] = wn_cpu_sigmoid(wn_floats(op->beta, first + i, op->value_heads)[head]);
        work->overlap[i] = kernels->dot(q + i * dim, k + i * dim, dim);
    }
    for (int column = 0; column < dim; column += WN_GROUP)
        kernels->delta_rule(&(wn_delta_strip){work->strips + column * dim, q, k, v + column, work->decay, work->beta,
                                              work->overlap, work->out + column, rows, dim});
    for (int i = 0; i < rows; i++) {
        size_t at = (size_t)(first + i) * op->value_heads + head;
        float *out = work->out + i * dim;
        wn_cpu_normalize(kernels, out, wn_ref_pointer(op->gain), dim, op->epsilon, out);
        kernels->gate(out, wn_floats(op->gate, at, dim), !op->sigmoid_gate, dim, wn_floats(op->out, at, dim));
    }
}

/* One head of one run. The first item also saves the convolution's history, which nothing reads any more. */
static void run_head(void *context, int item, int thread) {
    const delta_job *job = context;
    if (item == 0) wn_history_save(job->step, &job->history);
    delta_work *work = wn_per_thread_of(job->work, thread);
    int head = item % job->op->value_heads, run = item / job->op->value_heads;
    int first = job->run_starts[run], end = job->run_starts[run + 1];
    move_matrix(job, wn_step_row(job->step, first)->state, head, work->strips, false);
    for (int row = first; row < end; row++) {
        wn_address save = wn_step_row(job->step, row)->save;
        if (!save && row + 1 < end && row + 1 - first < BLOCK_ROWS) continue;
        advance(job, head, first, row + 1 - first, work);
        if (save) move_matrix(job, save, head, work->strips, true);
        first = row + 1;
    }
}

void wn_cpu_delta_net(const wn_step *caller, const wn_delta_net_op *op) {
    wn_step step = *caller;
    delta_job job = {.step = &step, .op = op, .channel_heads = 2 * op->key_heads + op->value_heads};
    int channels = job.channel_heads * op->dim, runs = 1;
    job.heads = wn_scratch_take(&step, (size_t)step.rows * channels * sizeof(float));
    job.work = wn_per_thread_take(&step, sizeof(delta_work));
    if (!wn_step_proceed(&step)) return;
    job.history = (wn_history){wn_ref_pointer(op->qkv), channels, op->taps - 1, op->history};
    for (int row = 1; step.kind == WN_STEP_DECODE && row < step.rows; row++) {
        if (wn_step_row(&step, row)->behind == 0) job.run_starts[runs++] = row;
    }
    job.run_starts[runs] = step.rows;

    const wn_cpu *cpu = wn_cpu_of(&step);
    wn_cpu_for(cpu, job.channel_heads * WN_CEIL_DIV(step.rows, BLOCK_ROWS),
               (size_t)32 * op->dim * WN_MIN(step.rows, BLOCK_ROWS), convolve_head, &job);
    wn_cpu_for(cpu, runs * op->value_heads, (size_t)8 * op->dim * op->dim * (step.rows / runs), run_head, &job);
}
