/* The paged caches of keys and values, and attention over them. */
#include <string.h>

#include "backend/reference/reference.h"
#include "base/half.h"

void wn_reference_rotate(float *first, float *second, int position, float frequency) {
    double angle = (float)position * frequency, a = *first, b = *second;
    *first = (float)(a * cos(angle) - b * sin(angle));
    *second = (float)(a * sin(angle) + b * cos(angle));
}

void wn_reference_prepare_head(const wn_head_prep *prep, const float *head, int dim, int position, float *out) {
    if (prep->gain.buffer)
        wn_reference_normalize(head, wn_ref_pointer(prep->gain), dim, prep->epsilon, out);
    else
        memmove(out, head, dim * sizeof *out);
    const float *frequencies = wn_ref_pointer(prep->frequencies);
    for (int i = 0; i < prep->pairs; i++) {
        int first = prep->adjacent ? 2 * i : i, second = first + (prep->adjacent ? 1 : prep->pairs);
        wn_reference_rotate(&out[first], &out[second], position, frequencies[i]);
    }
}

static uint16_t saturate_to_f16(float value) {
    return wn_to_f16(fabsf(value) > WN_F16_MAX ? copysignf(WN_F16_MAX, value) : value);
}

void wn_reference_store_floats(wn_cache_type type, const float *values, int count, void *to) {
    if (type == WN_CACHE_F32)
        memcpy(to, values, count * sizeof *values);
    else
        for (int i = 0; i < count; i++) ((uint16_t *)to)[i] = saturate_to_f16(values[i]);
}

static void load_floats(wn_cache_type type, const void *from, int count, float *values) {
    wn_unpack(type == WN_CACHE_F32 ? WN_F32 : WN_F16, from, count, values);
}

void wn_reference_store_cell(const wn_kv_layout *kv, size_t plane, const wn_row *row, int head, const float *values) {
    uint8_t *start = wn_row_page(row, row->position) + plane, *cell = start + wn_kv_cell(kv, head, row->position);
    if (kv->type != WN_CACHE_INT8) {
        wn_reference_store_floats(kv->type, values, kv->dim, cell);
        return;
    }
    uint16_t *scales = (uint16_t *)(start + wn_kv_scales(kv, head, row->position));
    for (int first = 0; first < kv->dim; first += WN_INT8_GROUP) {
        float most = 0;
        for (int i = first; i < first + WN_INT8_GROUP; i++) most = fmaxf(most, fabsf(values[i]));
        float scale = wn_from_f16(*scales++ = saturate_to_f16(most / 127));
        for (int i = first; i < first + WN_INT8_GROUP; i++)
            ((int8_t *)cell)[i] = (int8_t)(scale > 0 ? fminf(fmaxf(rintf(values[i] / scale), -127), 127) : 0);
    }
}

void wn_reference_load_cell(const wn_kv_layout *kv, size_t plane, const wn_row *row, int head, int position,
                            float *values) {
    const uint8_t *start = wn_row_page(row, position) + plane, *cell = start + wn_kv_cell(kv, head, position);
    if (kv->type != WN_CACHE_INT8) {
        load_floats(kv->type, cell, kv->dim, values);
        return;
    }
    const uint16_t *scales = (const uint16_t *)(start + wn_kv_scales(kv, head, position));
    for (int i = 0; i < kv->dim; i++) values[i] = wn_from_f16(scales[i / WN_INT8_GROUP]) * (float)(int8_t)cell[i];
}

void wn_reference_append_kv(const wn_step *step, const wn_append_kv_op *op) {
    if (!wn_step_proceed(step)) return;
    const wn_kv_layout *kv = &op->kv;
    for (int head = 0; head < step->rows * kv->heads; head++) {
        const wn_row *row = wn_step_row(step, head / kv->heads);
        float key[WN_MAX_HEAD_DIM];
        wn_reference_prepare_head(&op->prep, wn_floats(op->k, head, kv->dim), kv->dim, row->position, key);
        wn_reference_store_cell(kv, kv->keys, row, head % kv->heads, key);
        wn_reference_store_cell(kv, kv->values, row, head % kv->heads, wn_floats(op->v, head, kv->dim));
    }
}

void wn_reference_append_index(const wn_step *step, const wn_append_index_op *op) {
    if (!wn_step_proceed(step)) return;
    int block = op->index.block, dim = op->index.dim;
    wn_history history = {wn_ref_pointer(op->k), dim, block - 1, op->history};
    for (int row = 0; row < step->rows; row++) {
        const wn_row *at = wn_step_row(step, row);
        if ((at->position + 1) % block != 0) continue;
        float key[WN_MAX_HEAD_DIM] = {0};
        for (int back = block - 1; back >= 0; back--) {
            for (int i = 0; i < dim; i++) key[i] += wn_history_row(step, &history, row, back)[i] / (float)block;
        }
        wn_reference_prepare_head(&op->prep, key, dim, at->position + 1 - block, key);
        wn_reference_store_floats(op->index.type, key, dim,
                                  wn_row_page(at, at->position) + wn_index_key(&op->index, at->position / block));
    }
    wn_history_save(step, &history);
}

/* The positions that a row attends to; returns how many. */
static int list_cells(const wn_attend_op *op, int row, int position, int *cells) {
    int count = 0, tail = 0;
    if (op->blocks.buffer) {
        const int32_t *blocks = (const int32_t *)wn_ref_pointer(op->blocks) + (size_t)row * op->top;
        for (int i = 0; i < op->top && blocks[i] >= 0; i++) {
            for (int j = 0; j < op->block; j++) cells[count++] = blocks[i] * op->block + j;
        }
        tail = (position + 1) / op->block * op->block;
    }
    while (tail <= position) cells[count++] = tail++;
    return count;
}

void wn_reference_attend(const wn_step *caller, const wn_attend_op *op) {
    wn_step step = *caller;
    int *cells = wn_scratch_take(&step, step.context * sizeof(int));
    double *scores = wn_scratch_take(&step, step.context * sizeof(double));
    if (!wn_step_proceed(&step)) return;
    const wn_kv_layout *kv = &op->kv;
    int dim = kv->dim;
    for (int head = 0; head < step.rows * op->heads; head++) {
        const wn_row *row = wn_step_row(&step, head / op->heads);
        int count = list_cells(op, head / op->heads, row->position, cells);
        int kv_head = head % op->heads / (op->heads / kv->heads);
        const float *q = wn_floats(op->q, head, op->gated ? 2 * dim : dim);
        float query[WN_MAX_HEAD_DIM], cell[WN_MAX_HEAD_DIM];
        wn_reference_prepare_head(&op->prep, q, dim, row->position, query);

        double most = -INFINITY, total = 0, sums[WN_MAX_HEAD_DIM] = {0};
        for (int c = 0; c < count; c++) {
            wn_reference_load_cell(kv, kv->keys, row, kv_head, cells[c], cell);
            scores[c] = wn_reference_dot(query, cell, dim) / sqrt(dim);
            most = fmax(most, scores[c]);
        }
        for (int c = 0; c < count; c++) {
            wn_reference_load_cell(kv, kv->values, row, kv_head, cells[c], cell);
            double share = exp(scores[c] - most);
            total += share;
            for (int i = 0; i < dim; i++) sums[i] += share * cell[i];
        }
        for (int i = 0; i < dim; i++)
            wn_floats(op->out, head, dim)[i] = (float)(sums[i] / total * (op->gated ? wn_sigmoid(q[dim + i]) : 1));
    }
}
