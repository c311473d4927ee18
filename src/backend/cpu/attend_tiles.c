/* Dense causal attention for prompts, with a running softmax. Queries lie across the lanes, so that keys and values
 * are broadcast as they are stored and the softmax never crosses lanes. Each chunk of cells is widened once for all
 * of a tile's queries. */
#include <string.h>

#include "backend/cpu/attention.h"

enum {
    QUERIES = 128, /* of one cache head, numbered row by row */
    CELLS = 96,
    MAX_PANELS = QUERIES / 8,
    CELL_PADDING = 16, /* keeps a column of cells from falling in a few cache sets */
};

typedef struct tile_job {
    const wn_step *step;
    const wn_attend_op *op;
    int group, queries, tiles; /* for each cache head */
    wn_per_thread work;
} tile_job;

typedef struct tile_work {
    wn_softmax_panel softmax[MAX_PANELS];
    float queries[QUERIES * WN_MAX_HEAD_DIM], sums[QUERIES * WN_MAX_HEAD_DIM]; /* panels of `dim` words */
    float keys[CELLS * (WN_MAX_HEAD_DIM + CELL_PADDING)], values[CELLS * (WN_MAX_HEAD_DIM + CELL_PADDING)];
    float scores[CELLS * WN_MAX_PANEL];
    const float *key_rows[CELLS], *value_columns[WN_MAX_HEAD_DIM];
} tile_work;

typedef struct tile {
    const tile_job *job;
    const wn_cpu_kernels *kernels;
    tile_work *work;
    int head, first, count, panels;
    int dim, panel, stride;
} tile;

/* Spare lanes repeat the last query. */
static void start_tile(const tile *t) {
    const tile_job *job = t->job;
    tile_work *work = t->work;
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &job->op->prep, t->dim);
    for (int p = 0; p < t->panels; p++) {
        for (int lane = 0; lane < t->panel; lane++) {
            int query = t->first + WN_MIN(p * t->panel + lane, t->count - 1), row = query / job->group;
            wn_attend_query(&preparer, job->step, job->op, row, t->head * job->group + query % job->group,
                            work->keys + lane * t->dim);
            work->softmax[p].positions[lane] = wn_step_row(job->step, row)->position;
            work->softmax[p].most[lane] = -INFINITY;
            work->softmax[p].total[lane] = 0;
        }
        t->kernels->transpose(work->keys, t->dim * sizeof(float), t->dim, work->queries + p * t->panel * t->dim);
    }
    memset(work->sums, 0, (size_t)t->panels * t->panel * t->dim * sizeof(float));
    for (int cell = 0; cell < CELLS; cell++) work->key_rows[cell] = work->keys + cell * t->stride;
    for (int i = 0; i < t->dim; i++) work->value_columns[i] = work->values + i;
}

static int cells_seen(const tile *t, int p) {
    return t->work->softmax[p].positions[t->panel - 1] + 1;
}

static void attend_chunk(const tile *t, int first, int cells) {
    const wn_kv_layout *kv = &t->job->op->kv;
    const wn_row *row = wn_step_row(t->job->step, 0);
    tile_work *work = t->work;
    for (int c = 0; c < cells; c++)
        wn_load_cell(t->kernels, kv, kv->keys, row, t->head, first + c, work->keys + c * t->stride);
    for (int c = 0; c < cells; c++)
        wn_load_cell(t->kernels, kv, kv->values, row, t->head, first + c, work->values + c * t->stride);
    for (int p = 0; p < t->panels; p++) {
        int seen = WN_MIN(cells, cells_seen(t, p) - first), at = p * t->panel * t->dim;
        if (seen <= 0) continue;
        t->kernels->float_tile(&(wn_float_tile){.rows = work->key_rows,
                                                .count = seen,
                                                .depth = t->dim,
                                                .step = 1,
                                                .panel = work->queries + at,
                                                .out = work->scores,
                                                .out_stride = t->panel});
        t->kernels->soften_panel(&work->softmax[p], work->scores, first, seen, work->sums + at, t->dim);
        t->kernels->float_tile(&(wn_float_tile){.rows = work->value_columns,
                                                .count = t->dim,
                                                .depth = seen,
                                                .step = t->stride,
                                                .panel = work->scores,
                                                .out = work->sums + at,
                                                .out_stride = t->panel,
                                                .accumulate = true});
    }
}

static void finish_tile(const tile *t) {
    const tile_job *job = t->job;
    for (int q = 0; q < t->count; q++) {
        int query = t->first + q, p = q / t->panel, lane = q % t->panel;
        const float *column = t->work->sums + p * t->panel * t->dim + lane;
        float sums[WN_MAX_HEAD_DIM];
        for (int i = 0; i < t->dim; i++) sums[i] = column[i * t->panel];
        wn_attend_finish(job->step, job->op, query / job->group, t->head * job->group + query % job->group, sums,
                         t->work->softmax[p].total[lane]);
    }
}

/* The last tiles see the most cells, so they go first. */
static void attend_tile(void *context, int item, int thread) {
    const tile_job *job = context;
    const wn_kv_layout *kv = &job->op->kv;
    tile t = {.job = job,
              .kernels = wn_kernels_of(job->step),
              .work = wn_per_thread_of(job->work, thread),
              .head = item % kv->heads,
              .first = (job->tiles - 1 - item / kv->heads) * QUERIES,
              .dim = kv->dim,
              .stride = kv->dim + CELL_PADDING};
    t.panel = t.kernels->panel;
    t.count = WN_MIN(QUERIES, job->queries - t.first);
    t.panels = WN_CEIL_DIV(t.count, t.panel);
    start_tile(&t);
    int cells = cells_seen(&t, t.panels - 1);
    for (int first = 0; first < cells; first += CELLS) attend_chunk(&t, first, WN_MIN(CELLS, cells - first));
    finish_tile(&t);
}

void wn_attend_tiles(const wn_step *caller, const wn_attend_op *op, int rows) {
    wn_step step = *caller;
    tile_job job = {.step = &step, .op = op, .group = op->heads / op->kv.heads};
    job.work = wn_per_thread_take(&step, sizeof(tile_work));
    if (!wn_step_proceed(&step)) return;
    job.queries = rows * job.group;
    job.tiles = WN_CEIL_DIV(job.queries, QUERIES);
    wn_pool_run(wn_cpu_of(&step)->pool, job.tiles * op->kv.heads, attend_tile, &job);
}
