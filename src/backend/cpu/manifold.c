/* Manifold-constrained hyper-connections. */
#include "backend/cpu/cpu.h"

static float *mixing_of(wn_ref mixing, int row, int streams) {
    return wn_floats(mixing, row, (size_t)streams * (1 + streams));
}

static void write_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_manifold_write_op *op = job->op;
    wn_kernels_of(job->step)->mix_streams(mixing_of(op->mixing, row, op->streams), wn_floats(op->y, row, op->width),
                                          op->streams, op->width,
                                          wn_floats(op->residual, row, (size_t)op->streams * op->width));
}

void wn_cpu_manifold_write(const wn_step *step, const wn_manifold_write_op *op) {
    wn_cpu_for_rows(step, op, (size_t)8 * op->streams * op->width, write_row);
}

typedef struct read_job {
    const wn_step *step;
    const wn_manifold_read_op *op;
    wn_ref logits;
} read_job;

/* The mixer saw the residual as it is, so its norm is applied to the logits. */
static void read_row(void *context, int row, int thread) {
    (void)thread;
    const read_job *job = context;
    const wn_manifold_read_op *op = job->op;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    int streams = op->write.streams, width = op->write.width;
    const float *residual = wn_floats(op->write.residual, row, op->mixer.cols);
    float factor = wn_cpu_norm_factor(kernels, residual, op->mixer.cols, op->epsilon);
    float *logits = wn_floats(job->logits, row, op->mixer.rows), *x = wn_floats(op->x, row, width), pre[WN_MAX_STREAMS];
    for (int i = 0; i < op->mixer.rows; i++) logits[i] *= factor;
    wn_reference_mixing(op, logits, pre, op->mixing.buffer ? mixing_of(op->mixing, row, streams) : NULL);
    kernels->scale(residual, NULL, pre[0], width, x);
    for (int s = 1; s < streams; s++) kernels->add_scaled(residual + s * width, pre[s], width, x);
    wn_cpu_normalize(kernels, x, wn_ref_pointer(op->gain), width, op->epsilon, x);
}

void wn_cpu_manifold_read(const wn_step *caller, const wn_manifold_read_op *op) {
    wn_step step = *caller;
    read_job job = {&step, op, wn_scratch_take_ref(&step, (size_t)step.rows * op->mixer.rows * sizeof(float))};
    if (op->write.y.buffer) wn_cpu_manifold_write(&step, &op->write);
    wn_cpu_project(&step, &(wn_project_op){.x = op->write.residual, .products = {{op->mixer, job.logits}}, .count = 1});
    if (wn_step_proceed(&step)) wn_cpu_for(wn_cpu_of(&step), step.rows, (size_t)4 * op->mixer.cols, read_row, &job);
}
