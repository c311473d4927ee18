/* What the attention ops share. */
#ifndef WN_BACKEND_CPU_ATTENTION_H
#define WN_BACKEND_CPU_ATTENTION_H

#include "backend/cpu/cpu.h"

/* Rotates heads, and keeps the angles of the last position for the next head. */
typedef struct wn_rotation {
    const wn_cpu_kernels *kernels;
    const float *frequencies;
    int pairs, position;
    bool adjacent;
    float cosines[WN_MAX_LATENT_DIM / 2], sines[WN_MAX_LATENT_DIM / 2];
} wn_rotation;

void wn_rotation_start(wn_rotation *rotation, const wn_step *step, wn_ref frequencies, int pairs, bool adjacent);
void wn_rotate(wn_rotation *rotation, int position, float *values);

typedef struct wn_head_preparer {
    const wn_head_prep *prep;
    int dim;
    wn_rotation rotation;
} wn_head_preparer;

void wn_head_preparer_start(wn_head_preparer *preparer, const wn_step *step, const wn_head_prep *prep, int dim);
void wn_prepare_head(wn_head_preparer *preparer, const float *head, int position, float *out);

static inline wn_type wn_stored_type(wn_cache_type type) {
    return type == WN_CACHE_F16 ? WN_F16 : WN_F32;
}

/* As WN_F32, or as WN_F16, saturating. */
void wn_store_floats(const wn_cpu_kernels *kernels, wn_type type, const float *values, int count, void *to);

/* One head of one position, in the plane at offset `plane` of the row's pages. */
void wn_load_cell(const wn_cpu_kernels *kernels, const wn_kv_layout *kv, size_t plane, const wn_row *row, int head,
                  int position, float *values);

/* ---- Attending ---- */

enum { WN_MAX_GROUP = 256 }; /* query heads that share a cache head */

/* Query head `head` of a row, prepared and divided by sqrt(dim). */
void wn_attend_query(wn_head_preparer *preparer, const wn_step *step, const wn_attend_op *op, int row, int head,
                     float *out);

/* Writes that head's output from its weighted sum of values and the total of the weights. */
void wn_attend_finish(const wn_step *step, const wn_attend_op *op, int row, int head, const float *sums, float total);

/* The first `rows` rows of a prompt, which attend to every cell up to their own. */
void wn_attend_tiles(const wn_step *caller, const wn_attend_op *op, int rows);

/* The rows from `first` on, each by itself. */
void wn_attend_rows(const wn_step *caller, const wn_attend_op *op, int first);

#endif
