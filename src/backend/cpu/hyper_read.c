/* Reading a residual of several streams, in three jobs: normalize; down and inject; up and mix. */
#include <string.h>

#include "backend/cpu/multiply.h"

typedef struct read_job {
    const wn_step *step;
    const wn_hyper_read_op *op;
    int streams, width;
    wn_input normed, low;
    wn_per_thread work;
    wn_tiling tiling;
    int slabs;
} read_job;

static void normalize_stream(void *context, int stream, int thread) {
    (void)thread;
    const read_job *job = context;
    const wn_hyper_write_op *write = &job->op->write;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    int width = job->width, row = stream / job->streams, s = stream % job->streams;
    float *residual = wn_floats(write->residual, stream, width), *normed = job->normed.floats + (size_t)stream * width;
    if (write->y.buffer)
        kernels->add_scaled(wn_floats(write->y, row, width), *wn_floats(write->shares, stream, 1), width, residual);
    wn_cpu_normalize(kernels, residual, wn_floats(job->op->gain, s, width), width, job->op->epsilon, normed);
    wn_input_set(job->step, &job->normed, row, s * width, width, normed);
}

static void inject(const read_job *job, const wn_batch *batch, wn_workspace *work) {
    wn_slab slab = wn_slab_of(&job->op->inject, 0, job->streams);
    wn_multiply(wn_cpu_of(job->step), &slab, batch, work, work->results);
    for (int i = 0; i < batch->count; i++) {
        float *shares = wn_floats(job->op->shares, batch->first + i, job->streams);
        for (int s = 0; s < job->streams; s++)
            shares[s] = 2 * wn_cpu_sigmoid(work->results[i][s] / (float)job->streams);
    }
}

static void down_slab(void *context, int item, int thread) {
    const read_job *job = context;
    const wn_cpu *cpu = wn_cpu_of(job->step);
    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_batch batch = wn_tiling_batch(job->step, &job->tiling, &job->normed, item / job->slabs);
    int first = item % job->slabs * job->tiling.slab;
    if (first >= job->op->down.rows) {
        inject(job, &batch, work);
        return;
    }
    wn_slab slab = wn_slab_of(&job->op->down, first, job->tiling.slab);
    wn_multiply(cpu, &slab, &batch, work, work->results);
    for (int i = 0; i < batch.count; i++) {
        float *low = work->results[i];
        cpu->kernels.scale(low, NULL, 1 / (float)job->streams, slab.rows, low);
        cpu->kernels.gate(low, low, false, slab.rows, low);
        wn_input_set(job->step, &job->low, batch.first + i, first, slab.rows, low);
    }
}

/* The same columns of every stream, so that gates are never stored. */
static void up_slab(void *context, int item, int thread) {
    const read_job *job = context;
    const wn_cpu *cpu = wn_cpu_of(job->step);
    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_batch batch = wn_tiling_batch(job->step, &job->tiling, &job->low, item / job->slabs);
    int first = item % job->slabs * job->tiling.slab, count = WN_MIN(job->tiling.slab, job->width - first);
    memset(work->more_results, 0, batch.count * sizeof *work->more_results);
    for (int s = 0; s < job->streams; s++) {
        wn_slab slab = wn_slab_of(&job->op->up, s * job->width + first, count);
        wn_multiply(cpu, &slab, &batch, work, work->results);
        for (int i = 0; i < batch.count; i++) {
            const float *normed = job->normed.floats + (size_t)(batch.first + i) * job->normed.cols + slab.first;
            cpu->kernels.gate(normed, work->results[i], false, count, work->results[i]);
            cpu->kernels.add_scaled(work->results[i], 1 / (float)job->streams, count, work->more_results[i]);
        }
    }
    for (int i = 0; i < batch.count; i++)
        memcpy(wn_floats(job->op->x, batch.first + i, job->width) + first, work->more_results[i],
               count * sizeof(float));
}

static void for_slabs(read_job *job, int rows, int extra_slabs, size_t row_cost, wn_task_fn *run) {
    job->tiling = wn_tiling_of(job->step, rows);
    job->slabs = WN_CEIL_DIV(rows, job->tiling.slab) + extra_slabs;
    wn_cpu_for(wn_cpu_of(job->step), job->slabs * job->tiling.batches, row_cost * job->tiling.slab * job->tiling.batch,
               run, job);
}

void wn_cpu_hyper_read(const wn_step *caller, const wn_hyper_read_op *op) {
    wn_step step = *caller;
    read_job job = {.step = &step, .op = op, .streams = op->write.streams, .width = op->write.width};
    int flat = job.streams * job.width;
    bool injects = op->inject.data.buffer != NULL;
    unsigned forms = wn_forms_for(&step, &op->down) | (injects ? wn_forms_for(&step, &op->inject) : 0);
    float *normed = wn_scratch_take(&step, (size_t)step.rows * flat * sizeof(float));
    job.normed = wn_input_take(&step, normed, step.rows, flat, forms);
    job.low = wn_input_take_for(&step, &op->up, step.rows);
    job.work = wn_workspaces_take(&step, WN_MAX(flat, op->up.cols));
    if (!wn_step_proceed(&step)) return;
    wn_cpu_for(wn_cpu_of(&step), step.rows * job.streams, (size_t)8 * job.width, normalize_stream, &job);
    for_slabs(&job, op->down.rows, injects, flat, down_slab);
    for_slabs(&job, job.width, 0, (size_t)job.streams * op->up.cols, up_slab);
}
