/* Preparing heads, and writing and reading the paged caches. */
#include <string.h>

#include "backend/cpu/attention.h"

void wn_rotation_start(wn_rotation *rotation, const wn_step *step, wn_ref frequencies, int pairs, bool adjacent) {
    rotation->kernels = wn_kernels_of(step);
    rotation->frequencies = wn_ref_pointer(frequencies);
    rotation->pairs = pairs, rotation->adjacent = adjacent;
    rotation->position = INT32_MIN;
}

void wn_rotate(wn_rotation *rotation, int position, float *values) {
    const wn_cpu_kernels *kernels = rotation->kernels;
    if (position != rotation->position)
        kernels->angles(position, rotation->frequencies, rotation->pairs, rotation->cosines, rotation->sines);
    rotation->position = position;
    kernels->rotate(rotation->cosines, rotation->sines, rotation->pairs, rotation->adjacent, values);
}

void wn_head_preparer_start(wn_head_preparer *preparer, const wn_step *step, const wn_head_prep *prep, int dim) {
    preparer->prep = prep, preparer->dim = dim;
    wn_rotation_start(&preparer->rotation, step, prep->frequencies, prep->pairs, prep->adjacent);
}

void wn_prepare_head(wn_head_preparer *preparer, const float *head, int position, float *out) {
    const wn_head_prep *prep = preparer->prep;
    if (prep->gain.buffer)
        wn_cpu_normalize(preparer->rotation.kernels, head, wn_ref_pointer(prep->gain), preparer->dim, prep->epsilon,
                         out);
    else
        memmove(out, head, preparer->dim * sizeof *out);
    wn_rotate(&preparer->rotation, position, out);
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

void wn_store_floats(const wn_cpu_kernels *kernels, wn_type type, const float *values, int count, void *to) {
    if (type == WN_F32)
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
        wn_store_floats(kernels, wn_stored_type(kv->type), values, kv->dim, cell);
}

static void append_cells(void *context, int row, int thread) {
    (void)thread;
    const wn_op_job *job = context;
    const wn_append_kv_op *op = job->op;
    const wn_kv_layout *kv = &op->kv;
    const wn_row *at = wn_step_row(job->step, row);
    wn_head_preparer preparer;
    wn_head_preparer_start(&preparer, job->step, &op->prep, kv->dim);
    for (int head = 0; head < kv->heads; head++) {
        size_t index = (size_t)row * kv->heads + head;
        float key[WN_MAX_HEAD_DIM];
        wn_prepare_head(&preparer, wn_floats(op->k, index, kv->dim), at->position, key);
        store_cell(wn_kernels_of(job->step), kv, kv->keys, at, head, key);
        store_cell(wn_kernels_of(job->step), kv, kv->values, at, head, wn_floats(op->v, index, kv->dim));
    }
}

void wn_cpu_append_kv(const wn_step *step, const wn_append_kv_op *op) {
    wn_cpu_for_rows(step, op, (size_t)16 * op->kv.heads * op->kv.dim, append_cells);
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
        wn_kernels_of(job->step)->add_scaled(wn_history_row(job->step, &job->history, row, back),
                                             1 / (float)index->block, index->dim, key);
    wn_prepare_head(&preparer, key, at->position + 1 - index->block, key);
    wn_store_floats(wn_kernels_of(job->step), wn_stored_type(index->type), key, index->dim,
                    wn_row_page(at, at->position) + wn_index_key(index, at->position / index->block));
}

void wn_cpu_append_index(const wn_step *step, const wn_append_index_op *op) {
    if (!wn_step_proceed(step)) return;
    append_index_job job = {step, op, {wn_ref_pointer(op->k), op->index.dim, op->index.block - 1, op->history}};
    wn_cpu_for(wn_cpu_of(step), step->rows, (size_t)8 * op->index.dim, append_block_key, &job);
    wn_history_save(step, &job.history);
}
