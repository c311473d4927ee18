/* The ops that make one pass over each row. */
#include "backend/cpu/cpu.h"

/* The time goes in fetching rows at random, often from the disk, so the plain decoder serves. */
static void embed_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    wn_step step = *job->step;
    wn_embed_op op = *(const wn_embed_op *)job->op;
    size_t first = (size_t)row * op.count;
    step.rows = 1;
    if (op.ids.buffer)
        op.ids = wn_ref_at(op.ids, first * sizeof(int32_t));
    else
        op.table.data = wn_ref_at(op.table.data, first * op.table.row_bytes);
    op.out = wn_ref_at(op.out, first * op.copies * op.table.cols * sizeof(float));
    wn_reference_embed(&step, &op);
}

void wn_cpu_embed(const wn_step *step, const wn_embed_op *op) {
    wn_cpu_for_rows(step, op, (size_t)16 * op->copies * op->count * op->table.cols, embed_row);
}

static void norm_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_norm_op *op = job->op;
    wn_cpu_normalize(wn_kernels_of(job->step), wn_floats(op->x, row, op->width), wn_ref_pointer(op->gain), op->width,
                     op->epsilon, wn_floats(op->out, row, op->width));
}

void wn_cpu_norm(const wn_step *step, const wn_norm_op *op) {
    wn_cpu_for_rows(step, op, (size_t)4 * op->width, norm_row);
}

static void write_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_hyper_write_op *op = job->op;
    for (size_t stream = (size_t)row * op->streams, end = stream + op->streams; stream < end; stream++)
        wn_kernels_of(job->step)->add_scaled(wn_floats(op->y, row, op->width), *wn_floats(op->shares, stream, 1),
                                             op->width, wn_floats(op->residual, stream, op->width));
}

void wn_cpu_hyper_write(const wn_step *step, const wn_hyper_write_op *op) {
    wn_cpu_for_rows(step, op, (size_t)2 * op->streams * op->width, write_row);
}

static void sum_row(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_sum_experts_op *op = job->op;
    for (size_t choice = (size_t)row * op->used, end = choice + op->used; choice < end; choice++)
        wn_kernels_of(job->step)->add_scaled(wn_floats(op->outputs, choice, op->width),
                                             *wn_floats(op->shares, choice, 1), op->width,
                                             wn_floats(op->y, row, op->width));
}

void wn_cpu_sum_experts(const wn_step *step, const wn_sum_experts_op *op) {
    wn_cpu_for_rows(step, op, (size_t)2 * op->used * op->width, sum_row);
}
