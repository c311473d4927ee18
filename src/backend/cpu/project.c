/* Plain products, and the router. */
#include <string.h>

#include "backend/cpu/multiply.h"

typedef struct project_job {
    const wn_step *step;
    const wn_project_op *op;
    wn_input input;
    wn_per_thread work;
    wn_tiling tiling;
    int slabs; /* of all the weights */
} project_job;

static void project_slab(void *context, int item, int thread) {
    const project_job *job = context;
    const wn_product *product = job->op->products;
    int size = job->tiling.slab, first = item % job->slabs * size;
    for (; first >= product->weight.rows; product++) first -= WN_ROUND_UP(product->weight.rows, size);

    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_slab slab = wn_slab_of(&product->weight, first, size);
    wn_batch batch = wn_tiling_batch(job->step, &job->tiling, &job->input, item / job->slabs);
    wn_multiply(wn_cpu_of(job->step), &slab, &batch, work, work->results);
    for (int i = 0; i < batch.count; i++) {
        float *out = wn_floats(product->out, batch.first + i, product->weight.rows) + first;
        if (job->op->accumulate)
            wn_kernels_of(job->step)->add_scaled(work->results[i], 1, slab.rows, out);
        else
            memcpy(out, work->results[i], slab.rows * sizeof *out);
    }
}

static void project(const wn_step *caller, const wn_project_op *op, bool codes) {
    wn_step step = *caller;
    int cols = op->products[0].weight.cols, rows = 0;
    project_job job = {.step = &step, .op = op};
    job.input = wn_input_take(&step, wn_ref_pointer(op->x), step.rows, cols, codes);
    job.work = wn_workspaces_take(&step, cols);
    if (!wn_step_proceed(&step)) return;
    for (int p = 0; p < op->count; p++) rows += op->products[p].weight.rows;
    job.tiling = wn_tiling_of(&step, rows);
    for (int p = 0; p < op->count; p++) job.slabs += WN_CEIL_DIV(op->products[p].weight.rows, job.tiling.slab);
    wn_input_quantize(&step, &job.input);
    wn_cpu_for(wn_cpu_of(&step), job.slabs * job.tiling.batches, (size_t)job.tiling.slab * job.tiling.batch * cols,
               project_slab, &job);
}

void wn_cpu_project(const wn_step *caller, const wn_project_op *op) {
    bool codes = false;
    for (int p = 0; p < op->count; p++) codes |= wn_wants_codes(caller, &op->products[p].weight);
    if (op->count > 0) project(caller, op, codes);
}

typedef struct route_job {
    const wn_route_op *op;
    wn_ref logits;
} route_job;

/* An insertion sort that keeps only the best. A NaN never moves up, so it cannot spoil the set. */
static void route_row(void *context, int row, int thread) {
    (void)thread;
    const route_job *job = context;
    const wn_route_op *op = job->op;
    const float *logits = wn_floats(job->logits, row, op->router.rows);
    int32_t *choices = (int32_t *)wn_ref_pointer(op->choices) + (size_t)row * op->used;
    for (int expert = 0; expert < op->router.rows; expert++) {
        int place = WN_MIN(expert, op->used);
        for (; place > 0 && logits[expert] > logits[choices[place - 1]]; place--) {
            if (place < op->used) choices[place] = choices[place - 1];
        }
        if (place < op->used) choices[place] = expert;
    }
    float *shares = wn_floats(op->shares, row, op->used), total = 0;
    for (int i = 0; i < op->used; i++) total += shares[i] = expf(logits[choices[i]] - logits[choices[0]]);
    for (int i = 0; i < op->used; i++) shares[i] /= total;
}

/* Inputs stay in float32 whatever the router's type: rounding them would flip near ties. */
void wn_cpu_route(const wn_step *caller, const wn_route_op *op) {
    wn_step step = *caller;
    route_job job = {op, wn_scratch_take_ref(&step, (size_t)step.rows * op->router.rows * sizeof(float))};
    project(&step, &(wn_project_op){.x = op->x, .products = {{op->router, job.logits}}, .count = 1}, false);
    if (wn_step_proceed(&step)) wn_cpu_for(wn_cpu_of(&step), step.rows, (size_t)16 * op->router.rows, route_row, &job);
}
