/* A few rows at a time are scored, a page of keys to an item, and then ranked. */
#include "backend/cpu/select.h"

#include <string.h>

#include "backend/cpu/top_k.h"

enum { ROWS_AT_ONCE = 32, TILED_FROM = 16 };

typedef struct select_job {
    const wn_step *step;
    const wn_selection *what;
    wn_input queries; /* [rows][heads] */
    float *scores;    /* [rows][stride] */
    size_t stride;
    wn_per_thread work, spare;
    int first, rows;
    int together, batches; /* rows that are scored in one product: a prompt's share their keys */
    int slab;
    int unscored; /* a row that sees no more blocks than this needs no scores */
} select_job;

static int visible_blocks(const select_job *job, int i) {
    return (wn_step_row(job->step, job->first + i)->position + 1) / job->what->block;
}

static void prepare_queries(void *context, int i, int thread) {
    (void)thread;
    const select_job *job = context;
    job->what->prepare(job->step, job->what, job->first + i, &job->queries, (size_t)i * job->what->heads);
}

static void score_keys(void *context, int item, int thread) {
    const select_job *job = context;
    const wn_selection *what = job->what;
    int heads = what->heads, first = item % job->batches * job->together, block = item / job->batches * job->slab;
    int rows = WN_MIN(job->together, job->rows - first), visible = visible_blocks(job, first + rows - 1);
    if (block >= visible || visible <= job->unscored) return;

    wn_slab keys = what->keys(job->step, what, wn_step_row(job->step, job->first + first), block,
                              WN_MIN(job->slab, visible - block), wn_per_thread_of(job->spare, thread));

    wn_workspace *work = wn_per_thread_of(job->work, thread);
    wn_batch batch = {.input = &job->queries,
                      .first = first * heads,
                      .count = rows * heads,
                      .method = rows * heads >= TILED_FROM ? WN_BY_TILES : WN_BY_ROWS};
    wn_multiply(wn_cpu_of(job->step), &keys, &batch, work, work->results);
    for (int i = 0; i < rows; i++) {
        const float *weights = what->weights.buffer ? wn_floats(what->weights, job->first + first + i, heads) : NULL;
        float scores[WN_SLAB];
        wn_kernels_of(job->step)->sum_positive(work->results[i * heads], weights, heads, scores);
        memcpy(job->scores + (first + i) * job->stride + block, scores, keys.rows * sizeof *scores);
    }
}

static void rank_row(void *context, int i, int thread) {
    (void)thread;
    const select_job *job = context;
    const wn_selection *what = job->what;
    size_t row = job->first + i;
    int visible = visible_blocks(job, i);
    const float *scores = job->scores + i * job->stride;
    if (what->shown.buffer) memcpy(wn_floats(what->shown, row, job->stride), scores, visible * sizeof *scores);
    wn_choose_top(wn_kernels_of(job->step), scores, visible, what->top,
                  (int32_t *)wn_ref_pointer(what->blocks) + row * what->top);
}

static void select_rows(select_job *job) {
    const wn_cpu *cpu = wn_cpu_of(job->step);
    size_t query_values = (size_t)job->what->heads * job->what->dim;
    int most = 0;
    for (int i = 0; i < job->rows; i++) most = WN_MAX(most, visible_blocks(job, i));
    if (most > job->unscored) {
        job->together = job->step->kind == WN_STEP_PROMPT ? WN_MIN(job->rows, WN_MAX_BATCH / job->what->heads) : 1;
        job->batches = WN_CEIL_DIV(job->rows, job->together);
        wn_cpu_for(cpu, job->rows, 16 * query_values, prepare_queries, job);
        wn_cpu_for(cpu, job->batches * WN_CEIL_DIV(most, job->slab), query_values * job->together * job->slab,
                   score_keys, job);
    }
    wn_cpu_for(cpu, job->rows, (size_t)16 * WN_MAX(most, job->what->top), rank_row, job);
}

void wn_select(const wn_step *caller, const wn_selection *selection) {
    wn_step step = *caller;
    if (selection->heads > WN_MAX_BATCH) {
        wn_backend_fail(step.backend, WINNOW_ERROR_UNSUPPORTED, "the CPU takes up to %d index heads, not %d",
                        WN_MAX_BATCH, selection->heads);
        return;
    }
    int dim = selection->dim, at_once = WN_MIN(step.rows, ROWS_AT_ONCE), queries = at_once * selection->heads;
    select_job job = {.step = &step,
                      .what = selection,
                      .unscored = selection->shown.buffer ? 0 : selection->top,
                      .stride = step.context / selection->block,
                      .slab = WN_MIN(WN_SLAB, WN_PAGE_TOKENS / selection->block)};
    float *floats = selection->coded ? NULL : wn_scratch_take(&step, (size_t)queries * dim * sizeof(float));
    job.queries = wn_input_take(&step, floats, queries, dim, selection->coded ? WN_AS_CODES : 0);
    job.scores = wn_scratch_take(&step, at_once * job.stride * sizeof(float));
    job.work = wn_workspaces_take(&step, dim);
    job.spare = wn_per_thread_take(&step, (size_t)WN_SLAB * dim * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    for (; job.first < step.rows; job.first += at_once) {
        job.rows = WN_MIN(at_once, step.rows - job.first);
        select_rows(&job);
    }
}
