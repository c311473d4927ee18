/* Plain products, and the router. */
#include <string.h>

#include "backend/cpu/multiply.h"

typedef struct project_job {
    const wn_step *step;
    const wn_project_op *op;
    wn_input input;
    wn_per_thread work;
    wn_tiling tiling;
    int groups, slabs; /* the slabs of all the weights and groups */
} project_job;

static void project_slab(void *context, int item, int thread) {
    const project_job *job = context;
    const wn_product *product = job->op->products;
    int size = job->tiling.slab, first = item % job->slabs * size, group = 0;
    int rows = product->weight.rows / job->groups;
    for (; first >= rows; rows = product->weight.rows / job->groups) {
        first -= WN_ROUND_UP(rows, size);
        if (job->groups > 1)
            group++;
        else
            product++;
    }

    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_slab slab = wn_slab_of(&product->weight, group * rows + first, WN_MIN(size, rows - first));
    wn_batch batch = wn_tiling_batch(job->step, &job->tiling, &job->input, item / job->slabs);
    batch.group = group, batch.groups = job->groups;
    wn_multiply(wn_cpu_of(job->step), &slab, &batch, work, work->results);
    for (int i = 0; i < batch.count; i++) {
        float *out = wn_floats(product->out, batch.first + i, product->weight.rows) + slab.first;
        if (job->op->accumulate)
            wn_kernels_of(job->step)->add_scaled(work->results[i], 1, slab.rows, out);
        else
            memcpy(out, work->results[i], slab.rows * sizeof *out);
    }
}

static void project(const wn_step *caller, const wn_project_op *op, unsigned forms) {
    wn_step step = *caller;
    int cols = op->products[0].weight.cols, rows = 0;
    project_job job = {.step = &step, .op = op, .groups = WN_MAX(op->groups, 1)};
    job.input = wn_input_take(&step, wn_ref_pointer(op->x), step.rows * job.groups, cols, forms);
    job.work = wn_workspaces_take(&step, cols);
    if (!wn_step_proceed(&step)) return;
    for (int p = 0; p < op->count; p++) rows += op->products[p].weight.rows;
    job.tiling = wn_tiling_of(&step, rows);
    int threads = wn_pool_threads(wn_cpu_of(&step)->pool);
    while (job.tiling.method == WN_BY_ROWS && job.tiling.slab > WN_QUAD && rows / job.tiling.slab < 4 * (threads - 1))
        job.tiling.slab /= 2;
    for (int p = 0; p < op->count; p++)
        job.slabs += job.groups * WN_CEIL_DIV(op->products[p].weight.rows / job.groups, job.tiling.slab);
    wn_input_quantize(&step, &job.input);
    wn_cpu_for(wn_cpu_of(&step), job.slabs * job.tiling.batches, (size_t)job.tiling.slab * job.tiling.batch * cols,
               project_slab, &job);
}

void wn_cpu_project(const wn_step *caller, const wn_project_op *op) {
    unsigned forms = 0;
    for (int p = 0; p < op->count; p++) forms |= wn_forms_for(caller, &op->products[p].weight);
    if (op->count > 0) project(caller, op, forms);
}

typedef struct route_job {
    const wn_route_op *op;
    wn_ref logits;
} route_job;

/* An insertion sort that keeps only the best. A NaN never moves up, so it cannot spoil the set. */
static void choose_best(const float *ranks, int experts, int used, int32_t *choices) {
    for (int expert = 0; expert < experts; expert++) {
        int place = WN_MIN(expert, used);
        for (; place > 0 && ranks[expert] > ranks[choices[place - 1]]; place--) {
            if (place < used) choices[place] = choices[place - 1];
        }
        if (place < used) choices[place] = expert;
    }
}

static void choose_experts(const wn_route_op *op, int row, const float *logits, int32_t *choices) {
    const int32_t *table = wn_ref_pointer(op->table), *tokens = wn_ref_pointer(op->tokens);
    const float *bias = wn_ref_pointer(op->bias);
    if (table) {
        memcpy(choices, table + (size_t)tokens[row] * op->used, op->used * sizeof *choices);
    } else if (op->scale > 0 && bias) {
        float ranks[WN_MAX_EXPERTS];
        for (int e = 0; e < op->router.rows; e++) ranks[e] = sqrtf(wn_cpu_softplus(logits[e])) + bias[e];
        choose_best(ranks, op->router.rows, op->used, choices);
    } else {
        choose_best(logits, op->router.rows, op->used, choices);
    }
}

static void route_row(void *context, int row, int thread) {
    (void)thread;
    const route_job *job = context;
    const wn_route_op *op = job->op;
    const float *logits = wn_floats(job->logits, row, op->router.rows);
    int32_t *choices = (int32_t *)wn_ref_pointer(op->choices) + (size_t)row * op->used;
    choose_experts(op, row, logits, choices);
    bool softmax = !(op->scale > 0);
    float *shares = wn_floats(op->shares, row, op->used), total = softmax ? 0 : 1e-20f;
    for (int i = 0; i < op->used; i++) {
        float logit = logits[choices[i]];
        total += shares[i] = softmax ? expf(logit - logits[choices[0]]) : sqrtf(wn_cpu_softplus(logit));
    }
    for (int i = 0; i < op->used; i++) shares[i] = shares[i] / total * (softmax ? 1 : op->scale);
}

/* Inputs stay in float32 whatever the router's type: rounding them would flip near ties. */
void wn_cpu_route(const wn_step *caller, const wn_route_op *op) {
    wn_run_shared_expert(caller, op);
    wn_step step = *caller;
    route_job job = {op, wn_scratch_take_ref(&step, (size_t)step.rows * op->router.rows * sizeof(float))};
    project(&step, &(wn_project_op){.x = op->x, .products = {{op->router, job.logits}}, .count = 1}, 0);
    if (wn_step_proceed(&step)) wn_cpu_for(wn_cpu_of(&step), step.rows, (size_t)16 * op->router.rows, route_row, &job);
}
