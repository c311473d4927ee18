/* Scoring the blocks that a row sees, and keeping the best. */
#include <stdlib.h>
#include <string.h>

#include "backend/reference/reference.h"

int wn_reference_block_scores(const wn_step *step, const wn_select_blocks_op *op, int row, double *scores) {
    const wn_row *at = wn_step_row(step, row);
    int dim = op->index.dim, visible = (at->position + 1) / op->index.block;
    memset(scores, 0, visible * sizeof *scores);
    for (int head = 0; head < op->heads; head++) {
        float query[WN_MAX_HEAD_DIM], key[WN_MAX_HEAD_DIM];
        wn_reference_prepare_head(&op->prep, wn_floats(op->q, (size_t)row * op->heads + head, dim), dim, at->position,
                                  query);
        for (int b = 0; b < visible; b++) {
            wn_unpack(op->index.type == WN_CACHE_F32 ? WN_F32 : WN_F16,
                      wn_row_page(at, b * op->index.block) + wn_index_key(&op->index, b), dim, key);
            scores[b] += fmax(wn_reference_dot(query, key, dim), 0);
        }
    }
    return visible;
}

int wn_reference_latent_scores(const wn_step *step, const wn_select_latents_op *op, int row, double *scores) {
    const wn_row *at = wn_step_row(step, row);
    const wn_latent_format *format = &op->keys.format;
    int dim = format->dim, visible = (at->position + 1) / op->keys.block;
    memset(scores, 0, visible * sizeof *scores);
    for (size_t head = (size_t)row * op->heads; head < (size_t)(row + 1) * op->heads; head++) {
        float query[WN_MAX_LATENT_DIM], key[WN_MAX_LATENT_DIM];
        memcpy(query, wn_floats(op->q, head, dim), dim * sizeof *query);
        wn_latent_rotate(format, op->frequencies, at->position, query);
        wn_latent_store(format, query, key);
        wn_latent_load(format, key, query);
        for (int b = 0; b < visible; b++) {
            wn_latent_load(format, wn_latent_row(&op->keys, at, b), key);
            scores[b] += *wn_floats(op->weights, head, 1) * fmax(wn_reference_dot(query, key, dim), 0);
        }
    }
    return visible;
}

static int descending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x < y) - (x > y);
}

void wn_reference_choose(const double *scores, int count, int top, double *sorted, int32_t *chosen) {
    int wanted = WN_MIN(count, top), kept = 0;
    memcpy(sorted, scores, count * sizeof *scores);
    qsort(sorted, count, sizeof *sorted, descending);
    int ties = 0; /* how many with the lowest winning score there is room for */
    for (int i = 0; i < wanted; i++) ties += sorted[i] == sorted[wanted - 1];
    for (int i = 0; i < count && kept < wanted; i++) {
        if (scores[i] > sorted[wanted - 1] || (scores[i] == sorted[wanted - 1] && ties-- > 0)) chosen[kept++] = i;
    }
    while (kept < top) chosen[kept++] = -1;
}

/* What the three ops share: room for a row's scores, and where its results go. */
typedef struct selection {
    int width, top;
    wn_ref chosen, shown;
    double *scores, *sorted;
} selection;

static bool begin(wn_step *step, selection *s) {
    s->scores = wn_scratch_take(step, s->width * sizeof(double));
    s->sorted = wn_scratch_take(step, s->width * sizeof(double));
    return wn_step_proceed(step);
}

static void finish_row(const selection *s, int row, int count) {
    wn_reference_choose(s->scores, count, s->top, s->sorted,
                        (int32_t *)wn_ref_pointer(s->chosen) + (size_t)row * s->top);
    for (int i = 0; s->shown.buffer && i < count; i++) wn_floats(s->shown, row, s->width)[i] = (float)s->scores[i];
}

void wn_reference_select_blocks(const wn_step *caller, const wn_select_blocks_op *op) {
    wn_step step = *caller;
    selection s = {.width = step.context / op->index.block, .top = op->top, .chosen = op->blocks, .shown = op->scores};
    if (!begin(&step, &s)) return;
    for (int row = 0; row < step.rows; row++) finish_row(&s, row, wn_reference_block_scores(&step, op, row, s.scores));
}

void wn_reference_select_latents(const wn_step *caller, const wn_select_latents_op *op) {
    wn_step step = *caller;
    selection s = {.width = step.context / op->keys.block, .top = op->top, .chosen = op->blocks, .shown = op->scores};
    if (!begin(&step, &s)) return;
    for (int row = 0; row < step.rows; row++) finish_row(&s, row, wn_reference_latent_scores(&step, op, row, s.scores));
}

void wn_reference_top_k(const wn_step *caller, const wn_top_k_op *op) {
    wn_step step = *caller;
    selection s = {.width = op->width, .top = op->top, .chosen = op->chosen};
    if (!begin(&step, &s)) return;
    for (int row = 0; row < step.rows; row++) {
        for (int i = 0; i < op->width; i++) s.scores[i] = wn_floats(op->scores, row, op->width)[i];
        finish_row(&s, row, op->width);
    }
}
