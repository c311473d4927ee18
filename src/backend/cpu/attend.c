/* Attention: which rows go the way of tiles, and what both ways do before and after. */
#include "backend/cpu/attention.h"

enum { TILED_FROM = 16 }; /* queries of one cache head */

static const float *query_of(const wn_attend_op *op, int row, int head) {
    return wn_floats(op->q, (size_t)row * op->heads + head, (size_t)(op->gated ? 2 : 1) * op->kv.dim);
}

void wn_attend_query(wn_head_preparer *preparer, const wn_step *step, const wn_attend_op *op, int row, int head,
                     float *out) {
    wn_prepare_head(preparer, query_of(op, row, head), wn_step_row(step, row)->position, out);
    wn_kernels_of(step)->scale(out, NULL, 1 / sqrtf((float)op->kv.dim), op->kv.dim, out);
}

void wn_attend_finish(const wn_step *step, const wn_attend_op *op, int row, int head, const float *sums, float total) {
    int dim = op->kv.dim;
    float *out = wn_floats(op->out, (size_t)row * op->heads + head, dim);
    wn_kernels_of(step)->scale(sums, NULL, 1 / total, dim, out);
    if (op->gated) wn_kernels_of(step)->gate(out, query_of(op, row, head) + dim, false, dim, out);
}

static bool sees_everything(const wn_step *step, const wn_attend_op *op, int row) {
    if (!op->blocks.buffer) return true;
    int visible = (wn_step_row(step, row)->position + 1) / op->block;
    const int32_t *blocks = (const int32_t *)wn_ref_pointer(op->blocks) + (size_t)row * op->top;
    return visible == 0 || (visible <= op->top && blocks[visible - 1] == visible - 1);
}

void wn_cpu_attend(const wn_step *caller, const wn_attend_op *op) {
    int dense = 0, group = op->heads / op->kv.heads;
    if (group > WN_MAX_GROUP) {
        wn_backend_fail(caller->backend, WINNOW_ERROR_UNSUPPORTED,
                        "the CPU takes up to %d query heads for each cache head, not %d", WN_MAX_GROUP, group);
        return;
    }
    if (caller->kind == WN_STEP_PROMPT) {
        while (wn_step_proceed(caller) && dense < caller->rows && sees_everything(caller, op, dense)) dense++;
        if (dense * group < TILED_FROM) dense = 0;
        wn_attend_tiles(caller, op, dense);
    }
    wn_attend_rows(caller, op, dense);
}
