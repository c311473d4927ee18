/* Dense causal attention for prompts. A cache head's queries are numbered row by row, and cut into tiles. */
#include "backend/cpu/attention.h"
#include "backend/cpu/softmax.h"

typedef struct tile_job {
    const wn_step *step;
    const wn_attend_op *op;
    int group, queries, tiles; /* for each cache head */
    wn_per_thread work;
} tile_job;

typedef struct tile_queries {
    const tile_job *job;
    int cache_head, first;
    wn_head_preparer preparer;
} tile_queries;

static int row_of(const tile_queries *q, int query) {
    return (q->first + query) / q->job->group;
}

static int head_of(const tile_queries *q, int query) {
    return q->cache_head * q->job->group + (q->first + query) % q->job->group;
}

static int make_query(void *context, int query, float *out) {
    tile_queries *q = context;
    wn_attend_query(&q->preparer, q->job->step, q->job->op, row_of(q, query), head_of(q, query), out);
    return wn_step_row(q->job->step, row_of(q, query))->position;
}

/* The last tiles see the most cells, so they go first. */
static void attend_tile(void *context, int item, int thread) {
    const tile_job *job = context;
    const wn_cpu_kernels *kernels = wn_kernels_of(job->step);
    const wn_kv_layout *kv = &job->op->kv;
    tile_queries q = {
        .job = job, .cache_head = item % kv->heads, .first = (job->tiles - 1 - item / kv->heads) * WN_TILE_QUERIES};
    int count = WN_MIN(WN_TILE_QUERIES, job->queries - q.first);
    wn_tile *tile = wn_per_thread_of(job->work, thread);
    wn_head_preparer_start(&q.preparer, job->step, &job->op->prep, kv->dim);
    wn_tile_start(tile, kernels, count, kv->dim, false, make_query, &q);

    const wn_row *last = wn_step_row(job->step, row_of(&q, count - 1));
    for (int first = 0; first <= last->position; first += WN_TILE_CELLS) {
        int cells = WN_MIN(WN_TILE_CELLS, last->position + 1 - first);
        for (int c = 0; c < cells; c++)
            wn_load_cell(kernels, kv, kv->keys, last, q.cache_head, first + c, tile->keys[c]);
        for (int c = 0; c < cells; c++)
            wn_load_cell(kernels, kv, kv->values, last, q.cache_head, first + c, tile->values[c]);
        wn_tile_add(tile, first, cells);
    }
    for (int query = 0; query < count; query++) {
        float sums[WN_MAX_HEAD_DIM], total = wn_tile_result(tile, query, sums).total;
        wn_attend_finish(job->step, job->op, row_of(&q, query), head_of(&q, query), sums, total);
    }
}

void wn_attend_tiles(const wn_step *caller, const wn_attend_op *op, int rows) {
    wn_step step = *caller;
    tile_job job = {.step = &step, .op = op, .group = op->heads / op->kv.heads};
    job.work = wn_per_thread_take(&step, sizeof(wn_tile));
    if (!wn_step_proceed(&step)) return;
    job.queries = rows * job.group;
    job.tiles = WN_CEIL_DIV(job.queries, WN_TILE_QUERIES);
    wn_pool_run(wn_cpu_of(&step)->pool, job.tiles * op->kv.heads, attend_tile, &job);
}
