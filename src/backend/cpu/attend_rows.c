/* Attention one row at a time, for decoding and for rows with their own choice of blocks. The heads that share a cache
 * head read its cells together. */
#include <string.h>

#include "backend/cpu/attention.h"
#include "backend/cpu/softmax.h"

enum { MAX_PARTS = 16, PART_UNIT = 2 * WN_SLAB };

/* The cells of listed blocks, then those from `tail` to the row's own. */
typedef struct cell_list {
    const int32_t *blocks;
    int block, listed, tail, count;
} cell_list;

typedef struct rows_job {
    const wn_step *step;
    const wn_attend_op *op;
    int first, group, parts;
    wn_per_thread work;
    float *partials; /* decoding only: [rows][kv.heads][parts] */
} rows_job;

typedef struct rows_work {
    float *queries, *scores; /* [group][dim], [group][WN_SLAB] */
    float *widened;          /* [WN_SLAB][dim], for an int8 cache */
    float *partial;
} rows_work;

static size_t partial_floats(const rows_job *job) {
    return wn_partial_floats(job->group, job->op->kv.dim);
}

static size_t work_floats(const rows_job *job) {
    return (size_t)job->group * (job->op->kv.dim + WN_SLAB) + WN_SLAB * job->op->kv.dim + partial_floats(job);
}

static rows_work work_of(const rows_job *job, int thread) {
    float *queries = wn_per_thread_of(job->work, thread), *scores = queries + job->group * job->op->kv.dim;
    float *widened = scores + job->group * WN_SLAB;
    return (rows_work){queries, scores, widened, widened + WN_SLAB * job->op->kv.dim};
}

static cell_list list_cells(const rows_job *job, int row) {
    const wn_attend_op *op = job->op;
    int seen = wn_step_row(job->step, row)->position + 1;
    if (!op->blocks.buffer) return (cell_list){.block = 1, .count = seen};
    const int32_t *blocks = (const int32_t *)wn_ref_pointer(op->blocks) + (size_t)row * op->top;
    int listed = WN_MIN(op->top, seen / op->block);
    while (listed > 0 && blocks[listed - 1] < 0) listed--;
    return (cell_list){blocks, op->block, listed * op->block, seen - seen % op->block,
                       listed * op->block + seen % op->block};
}

static int part_size(const rows_job *job, const cell_list *list) {
    return job->partials ? wn_part_size(list->count, MAX_PARTS, PART_UNIT) : list->count;
}

/* Up to WN_SLAB of a list's cells. */
typedef struct chunk {
    int count;
    int positions[WN_SLAB];
    const void *keys[WN_SLAB], *values[WN_SLAB];
} chunk;

typedef struct reader {
    const rows_job *job;
    wn_row row;
    int head;
    cell_list list;
    rows_work work;
} reader;

/* Neighbours in a page are found together. The last cell fills the rest, to stand in for rows that are not there. */
static void find_chunk(const reader *r, int first, int end, chunk *found) {
    const wn_kv_layout *kv = &r->job->op->kv;
    const cell_list *list = &r->list;
    size_t cell_bytes = wn_kv_cell(kv, 0, 1);
    int i = 0, count = found->count = WN_MIN(WN_SLAB, end - first);
    while (i < count) {
        int at = first + i, position = list->tail + at - list->listed, run = count - i;
        if (at < list->listed) {
            position = list->blocks[at / list->block] * list->block + at % list->block;
            run = WN_MIN(run, list->block - at % list->block);
        }
        run = WN_MIN(run, WN_PAGE_TOKENS - position % WN_PAGE_TOKENS);
        const uint8_t *cell = wn_row_page(&r->row, position) + wn_kv_cell(kv, r->head, position);
        for (; run > 0; run--, i++, cell += cell_bytes)
            found->positions[i] = position++, found->keys[i] = cell + kv->keys, found->values[i] = cell + kv->values;
    }
    for (; i > 0 && i < WN_SLAB; i++) found->keys[i] = found->keys[i - 1], found->values[i] = found->values[i - 1];
}

/* A chunk's keys or values, as the kernels take them: codes are widened first. */
static wn_float_rows rows_of(const reader *r, const chunk *cells, size_t plane, const void *const *ahead,
                             const void **widened) {
    const wn_kv_layout *kv = &r->job->op->kv;
    if (kv->type != WN_CACHE_INT8)
        return (wn_float_rows){wn_stored_type(kv->type), cells->count, kv->dim,
                               plane == kv->keys ? cells->keys : cells->values, ahead};
    for (int i = 0; i < WN_SLAB; i++) widened[i] = r->work.widened + WN_MIN(i, cells->count - 1) * kv->dim;
    for (int i = 0; i < cells->count; i++) {
        for (int at = 0; at < kv->dim; at += 64) __builtin_prefetch((const uint8_t *)ahead[i] + at);
        wn_load_cell(wn_kernels_of(r->job->step), kv, plane, &r->row, r->head, cells->positions[i],
                     r->work.widened + i * kv->dim);
    }
    return (wn_float_rows){WN_F32, cells->count, kv->dim, widened, widened};
}

/* The values are prefetched while the keys are read, and the next keys while the values are. */
static void attend_chunk(const reader *r, const chunk *cells, const chunk *next, const float *const *queries,
                         wn_partial sofar) {
    const wn_cpu_kernels *kernels = wn_kernels_of(r->job->step);
    const wn_kv_layout *kv = &r->job->op->kv;
    int group = r->job->group, dim = kv->dim;
    const void *widened[WN_SLAB];
    wn_float_rows rows = rows_of(r, cells, kv->keys, cells->values, widened);
    kernels->dot_floats(&rows, queries, group, r->work.scores);
    for (int h = 0; h < group; h++) {
        float before = sofar.most[h],
              total = kernels->soften(r->work.scores + h * WN_SLAB, cells->count, &sofar.most[h]);
        if (sofar.most[h] > before && before > -INFINITY) {
            float fade = expf(before - sofar.most[h]);
            kernels->scale(sofar.sums + h * dim, NULL, fade, dim, sofar.sums + h * dim);
            sofar.total[h] *= fade;
        }
        sofar.total[h] += total;
    }
    rows = rows_of(r, cells, kv->values, next->keys, widened);
    kernels->mix_floats(&rows, r->work.scores, group, sofar.sums);
}

static void attend_part(void *context, int item, int thread) {
    const rows_job *job = context;
    const wn_attend_op *op = job->op;
    int head = item / job->parts % op->kv.heads, row = job->first + item / job->parts / op->kv.heads, dim = op->kv.dim;
    cell_list list = list_cells(job, row);
    int size = part_size(job, &list), first = item % job->parts * size, end = WN_MIN(first + size, list.count);
    if (first >= end) return;

    reader r = {job, *wn_step_row(job->step, row), head, list, work_of(job, thread)};
    wn_partial sofar =
        wn_partial_at(job->partials ? job->partials + item * partial_floats(job) : r.work.partial, job->group, dim);
    memset(sofar.sums, 0, partial_floats(job) * sizeof(float));
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &op->prep, dim);
    const float *queries[WN_MAX_GROUP];
    for (int h = 0; h < job->group; h++) {
        wn_attend_query(&preparer, job->step, op, row, head * job->group + h, r.work.queries + h * dim);
        queries[h] = r.work.queries + h * dim;
        sofar.most[h] = -INFINITY;
    }
    chunk chunks[2];
    find_chunk(&r, first, end, &chunks[0]);
    for (int now = 0; first < end; first += WN_SLAB, now ^= 1) {
        bool more = first + WN_SLAB < end;
        if (more) find_chunk(&r, first + WN_SLAB, end, &chunks[!now]);
        attend_chunk(&r, &chunks[now], &chunks[now ^ more], queries, sofar);
    }
    for (int h = 0; !job->partials && h < job->group; h++)
        wn_attend_finish(job->step, op, row, head * job->group + h, sofar.sums + h * dim, sofar.total[h]);
}

static void merge_parts(void *context, int item, int thread) {
    (void)thread;
    const rows_job *job = context;
    int row = item / job->op->kv.heads, dim = job->op->kv.dim;
    cell_list list = list_cells(job, row);
    int parts = WN_CEIL_DIV(list.count, part_size(job, &list));
    float sums[WN_MAX_HEAD_DIM], *partials = job->partials + item * job->parts * partial_floats(job);
    for (int h = 0; h < job->group; h++) {
        float total = wn_merge_partials(wn_kernels_of(job->step), partials, parts, job->group, dim, h, sums).total;
        wn_attend_finish(job->step, job->op, row, item % job->op->kv.heads * job->group + h, sums, total);
    }
}

void wn_attend_rows(const wn_step *caller, const wn_attend_op *op, int first) {
    wn_step step = *caller;
    rows_job job = {.step = &step, .op = op, .first = first, .group = op->heads / op->kv.heads, .parts = 1};
    int heads = (step.rows - first) * op->kv.heads, cells = 1;
    job.work = wn_per_thread_take(&step, work_floats(&job) * sizeof(float));
    if (step.kind == WN_STEP_DECODE)
        job.partials = wn_scratch_take(&step, partial_floats(&job) * heads * MAX_PARTS * sizeof(float));
    if (!wn_step_proceed(&step)) return;
    for (int row = first; row < step.rows; row++) {
        cell_list list = list_cells(&job, row);
        cells = WN_MAX(cells, list.count);
        job.parts = WN_MAX(job.parts, WN_CEIL_DIV(list.count, part_size(&job, &list)));
    }
    size_t cell_cost = (size_t)4 * job.group * op->kv.dim;
    wn_cpu_for(wn_cpu_of(&step), heads * job.parts, cell_cost * cells / job.parts, attend_part, &job);
    if (job.partials) wn_cpu_for(wn_cpu_of(&step), heads, cell_cost * job.parts, merge_parts, &job);
}
