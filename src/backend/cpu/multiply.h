/* The one matrix product under every op: a slab of a weight's rows times a batch of inputs, on one thread. */
#ifndef WN_BACKEND_CPU_MULTIPLY_H
#define WN_BACKEND_CPU_MULTIPLY_H

#include "backend/cpu/input.h"

enum { WN_MAX_BATCH = 256 };

typedef struct wn_batch {
    const wn_input *input;
    int first, count;
    const int32_t *picks; /* optional: entry i is row picks[i] of the input, not row i */
    wn_method method;
    int group, groups; /* if `groups` is not 0, row r stands for row r * groups + group */
} wn_batch;

/* How the products of a step are cut up. */
typedef struct wn_tiling {
    int slab;           /* weight rows at a time */
    int batch, batches; /* rows of the step at a time */
    wn_method method;
} wn_tiling;

/* `weight_rows` counts all that one job multiplies. */
wn_tiling wn_tiling_of(const wn_step *step, int weight_rows);
wn_batch wn_tiling_batch(const wn_step *step, const wn_tiling *tiling, const wn_input *input, int index);

typedef struct wn_slab {
    const uint8_t *data;
    wn_type type;
    int first, rows; /* within the weight; at most WN_SLAB */
    size_t row_bytes;
    bool narrow; /* the whole weight would leave most of a panel's lanes idle, so it is never tiled */
} wn_slab;

/* Up to `rows` rows from `first`, of a weight whose data is at `address`. */
static inline wn_slab wn_slab_at(const wn_weight *weight, wn_address address, int first, int rows) {
    return (wn_slab){wn_pointer(address + first * weight->row_bytes),
                     weight->type,
                     first,
                     WN_MIN(rows, weight->rows - first),
                     weight->row_bytes,
                     weight->rows <= 2 * WN_QUAD};
}

static inline wn_slab wn_slab_of(const wn_weight *weight, int first, int rows) {
    return wn_slab_at(weight, wn_ref_address(weight->data), first, rows);
}

typedef float wn_results[WN_MAX_BATCH][WN_SLAB];

/* A thread's memory for products. */
typedef struct wn_workspace {
    wn_results results, more_results; /* the caller's */
    _Alignas(64) float panel[WN_SPAN * WN_MAX_PANEL];
    _Alignas(64) float rows[]; /* unpacked weights */
} wn_workspace;

/* For weights of up to `cols` columns. */
wn_per_thread wn_workspaces_take(wn_step *step, int cols);

/* out[i][j] = input i . row j. Columns past the slab's rows get arbitrary values. */
void wn_multiply(const wn_cpu *cpu, const wn_slab *slab, const wn_batch *batch, wn_workspace *work, wn_results out);

#endif
