/* Choosing blocks by their index keys. A few rows at a time are scored, a page of keys to an item, and then ranked. */
#include <string.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/multiply.h"
#include "base/half.h"

typedef struct select_job {
    const wn_step *step;
    const wn_select_blocks_op *op;
    wn_input queries; /* [rows][heads][dim] */
    float *scores;    /* [rows][stride] */
    size_t stride;
    wn_per_thread work;
    int first, rows;
    int together; /* rows that are scored in one product: a prompt's share their keys */
    int slab, slabs;
    int unscored; /* a row that sees no more blocks than this needs no scores */
} select_job;

static int visible_blocks(const select_job *job, int row) {
    return (wn_step_row(job->step, row)->position + 1) / job->op->index.block;
}

static void prepare_queries(void *context, int i, int thread) {
    (void)thread;
    const select_job *job = context;
    size_t heads = job->op->heads, dim = job->op->index.dim;
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &job->op->prep, (int)dim);
    for (size_t head = 0; head < heads; head++)
        wn_prepare_head(&preparer, wn_floats(job->op->q, (job->first + i) * heads + head, dim),
                        wn_step_row(job->step, job->first + i)->position,
                        job->queries.floats + (i * heads + head) * dim);
}

static void score_keys(void *context, int item, int thread) {
    const select_job *job = context;
    const wn_index_layout *index = &job->op->index;
    int heads = job->op->heads, first = item / job->slabs * job->together, block = item % job->slabs * job->slab;
    int last_row = job->first + first + job->together - 1, visible = visible_blocks(job, last_row);
    if (block >= visible || visible <= job->unscored) return;

    const uint8_t *page = wn_row_page(wn_step_row(job->step, last_row), block * index->block);
    wn_slab keys = {page + wn_index_key(index, block), wn_stored_type(index->type), block,
                    WN_MIN(job->slab, visible - block), index->dim * wn_cache_value_bytes(index->type)};
    wn_workspace *work = wn_per_thread_of(job->work, thread);
    int inputs = job->together * heads;
    wn_batch batch = {&job->queries, first * heads, inputs, NULL, wn_worth_tiling(job->step, inputs), 0, 0};
    wn_multiply(wn_cpu_of(job->step), &keys, &batch, work, work->results);
    for (int i = 0; i < job->together; i++) {
        float scores[WN_SLAB] = {0};
        for (int head = 0; head < heads; head++)
            wn_kernels_of(job->step)->add_positive(work->results[i * heads + head], WN_SLAB, scores);
        memcpy(job->scores + (first + i) * job->stride + block, scores, keys.rows * sizeof *scores);
    }
}

/* Scores are never negative, so they rank as their bits do. Finds the bits of the lowest of the best `top`, a digit at
 * a time, and how many scores equal to it belong. */
static uint32_t lowest_winner(const float *scores, int count, int top, int *ties) {
    uint32_t found = 0;
    for (int known = 31, width = 11; known > 0; known -= width, width = 10) {
        uint32_t counts[1 << 11], shift = known - width, digit = 1u << width;
        memset(counts, 0, digit * sizeof *counts);
        for (int i = 0; i < count; i++) {
            uint32_t place = (wn_float_bits(scores[i]) - found) >> shift;
            if (place < digit) counts[place]++;
        }
        while (counts[--digit] < (uint32_t)top) top -= (int)counts[digit];
        found |= digit << shift;
    }
    *ties = top;
    return found;
}

static void rank_row(void *context, int i, int thread) {
    (void)thread;
    const select_job *job = context;
    int top = job->op->top, visible = visible_blocks(job, job->first + i), kept = 0;
    int32_t *blocks = (int32_t *)wn_ref_pointer(job->op->blocks) + (size_t)(job->first + i) * top;
    if (job->op->scores.buffer)
        memcpy(wn_floats(job->op->scores, job->first + i, job->stride), job->scores + i * job->stride,
               visible * sizeof(float));
    if (visible <= top) {
        for (int b = 0; b < top; b++) blocks[b] = b < visible ? b : -1;
        return;
    }
    const float *scores = job->scores + i * job->stride;
    int ties;
    uint32_t lowest = lowest_winner(scores, visible, top, &ties);
    for (int b = 0; kept < top; b++) {
        uint32_t bits = wn_float_bits(scores[b]);
        blocks[kept] = b;
        kept += bits == lowest ? ties-- > 0 : bits > lowest;
    }
}

static void select_rows(select_job *job) {
    const wn_cpu *cpu = wn_cpu_of(job->step);
    size_t query_values = (size_t)job->op->heads * job->op->index.dim;
    int most = 0;
    for (int i = 0; i < job->rows; i++) most = WN_MAX(most, visible_blocks(job, job->first + i));
    if (most > job->unscored) {
        job->together = job->step->kind == WN_STEP_PROMPT ? job->rows : 1;
        job->slabs = WN_CEIL_DIV(most, job->slab);
        wn_cpu_for(cpu, job->rows, 8 * query_values, prepare_queries, job);
        wn_cpu_for(cpu, job->rows / job->together * job->slabs, query_values * job->together * job->slab, score_keys,
                   job);
    }
    wn_cpu_for(cpu, job->rows, (size_t)16 * WN_MAX(most, job->op->top), rank_row, job);
}

void wn_cpu_select_blocks(const wn_step *caller, const wn_select_blocks_op *op) {
    wn_step step = *caller;
    if (op->heads > WN_MAX_BATCH) {
        wn_backend_fail(step.backend, WINNOW_ERROR_UNSUPPORTED, "the CPU takes up to %d index heads, not %d",
                        WN_MAX_BATCH, op->heads);
        return;
    }
    int dim = op->index.dim, at_once = WN_MIN(WN_MIN(step.rows, 32), WN_MAX_BATCH / op->heads);
    select_job job = {.step = &step,
                      .op = op,
                      .unscored = op->scores.buffer ? 0 : op->top,
                      .stride = step.context / op->index.block,
                      .slab = WN_MIN(WN_SLAB, WN_PAGE_TOKENS / op->index.block)};
    job.queries =
        (wn_input){.cols = dim, .floats = wn_scratch_take(&step, (size_t)at_once * op->heads * dim * sizeof(float))};
    job.scores = wn_scratch_take(&step, at_once * job.stride * sizeof(float));
    job.work = wn_workspaces_take(&step, dim);
    if (!wn_step_proceed(&step)) return;
    for (; job.first < step.rows; job.first += at_once) {
        job.rows = WN_MIN(at_once, step.rows - job.first);
        select_rows(&job);
    }
}
