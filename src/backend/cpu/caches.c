/* Preparing heads, and writing and reading the paged caches. */
#include <string.h>

#include "backend/cpu/attention.h"

void wn_head_preparer_start(wn_head_preparer *preparer, const wn_step *step, const wn_head_prep *prep, int dim) {
    preparer->kernels = wn_kernels_of(step);
    preparer->prep = prep;
    preparer->dim = dim;
    preparer->position = -1;
}

void wn_prepare_head(wn_head_preparer *preparer, const float *head, int position, float *out) {
    const wn_cpu_kernels *kernels = preparer->kernels;
    const wn_head_prep *prep = preparer->prep;
    if (prep->gain.buffer)
        wn_cpu_normalize(kernels, head, wn_ref_pointer(prep->gain), preparer->dim, prep->epsilon, out);
    else
        memmove(out, head, preparer->dim * sizeof *out);
    if (position != preparer->position)
        kernels->angles(position, wn_ref_pointer(prep->frequencies), prep->pairs, preparer->cosines, preparer->sines);
    preparer->position = position;
    kernels->rotate(preparer->cosines, preparer->sines, prep->pairs, prep->adjacent, out);
}

void wn_load_cell(const wn_cpu_kernels *kernels, const wn_kv_layout *kv, size_t plane, const wn_row *row, int head,
                  int position, float *values) {
    const uint8_t *start = wn_row_page(row, position) + plane, *cell = start + wn_kv_cell(kv, head, position);
    if (kv->type == WN_CACHE_INT8)
        kernels->widen_codes((const int8_t *)cell, (const uint16_t *)(start + wn_kv_scales(kv, head, position)),
                             kv->dim, values);
    else
        kernels->widen(wn_stored_type(kv->type), cell, kv->dim, values);
}

static void store_floats(const wn_cpu_kernels *kernels, wn_cache_type type, const float *values, int count, void *to) {
    if (type == WN_CACHE_F32)
        memcpy(to, values, count * sizeof *values);
    else
        kernels->narrow(values, count, to);
}

static void store_cell(const wn_cpu_kernels *kernels, const wn_kv_layout *kv, size_t plane, const wn_row *row, int head,
                       const float *values) {
    uint8_t *start = wn_row_page(row, row->position) + plane, *cell = start + wn_kv_cell(kv, head, row->position);
    if (kv->type == WN_CACHE_INT8)
        kernels->narrow_codes(values, kv->dim, (int8_t *)cell,
                              (uint16_t *)(start + wn_kv_scales(kv, head, row->position)));
    else
        store_floats(kernels, kv->type, values, kv->dim, cell);
}

typedef struct append_kv_job {
    const wn_step *step;
    const wn_append_kv_op *op;
} append_kv_job;

static void append_cells(void *context, int row, int thread) {
    (void)thread;
    const append_kv_job *job = context;
    const wn_kv_layout *kv = &job->op->kv;
    const wn_row *at = wn_step_row(job->step, row);
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &job->op->prep, kv->dim);
    for (int head = 0; head < kv->heads; head++) {
        size_t index = (size_t)row * kv->heads + head;
        float key[WN_MAX_HEAD_DIM];
        wn_prepare_head(&preparer, wn_floats(job->op->k, index, kv->dim), at->position, key);
        store_cell(preparer.kernels, kv, kv->keys, at, head, key);
        store_cell(preparer.kernels, kv, kv->values, at, head, wn_floats(job->op->v, index, kv->dim));
    }
}

void wn_cpu_append_kv(const wn_step *step, const wn_append_kv_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_cpu_for(wn_cpu_of(step), step->rows, (size_t)16 * op->kv.heads * op->kv.dim, append_cells,
               &(append_kv_job){step, op});
}

typedef struct append_index_job {
    const wn_step *step;
    const wn_append_index_op *op;
    wn_history history;
} append_index_job;

static void append_block_key(void *context, int row, int thread) {
    (void)thread;
    const append_index_job *job = context;
    const wn_index_layout *index = &job->op->index;
    const wn_row *at = wn_step_row(job->step, row);
    if ((at->position + 1) % index->block != 0) return;
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &job->op->prep, index->dim);
    float key[WN_MAX_HEAD_DIM] = {0};
    for (int back = index->block - 1; back >= 0; back--)
        preparer.kernels->add_scaled(wn_history_row(job->step, &job->history, row, back), 1 / (float)index->block,
                                     index->dim, key);
    wn_prepare_head(&preparer, key, at->position + 1 - index->block, key);
    store_floats(preparer.kernels, index->type, key, index->dim,
                 wn_row_page(at, at->position) + wn_index_key(index, at->position / index->block));
}

void wn_cpu_append_index(const wn_step *step, const wn_append_index_op *op) {
    if (!wn_step_proceed(step)) return;
    append_index_job job = {step, op, {wn_ref_pointer(op->k), op->index.dim, op->index.block - 1, op->history}};
    wn_cpu_for(wn_cpu_of(step), step->rows, (size_t)8 * op->index.dim, append_block_key, &job);
    wn_history_save(step, &job.history);
}
