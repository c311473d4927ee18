/* The plain C twin of every op, which is its specification: one thread, sums in float64, no care for speed. */
#ifndef WN_BACKEND_REFERENCE_H
#define WN_BACKEND_REFERENCE_H

#include <math.h>

#include "backend/backend.h"

/* Makes `backend` a whole back end over RAM, with these ops; `close` frees it. The CPU back end starts from this. */
void wn_reference_init(wn_backend *backend);

void wn_reference_embed(const wn_step *step, const wn_embed_op *op);
void wn_reference_norm(const wn_step *step, const wn_norm_op *op);
void wn_reference_project(const wn_step *step, const wn_project_op *op);
void wn_reference_feed_forward(const wn_step *caller, const wn_feed_forward_op *op);
void wn_reference_hyper_write(const wn_step *step, const wn_hyper_write_op *op);
void wn_reference_hyper_read(const wn_step *caller, const wn_hyper_read_op *op);
void wn_reference_manifold_write(const wn_step *step, const wn_manifold_write_op *op);
void wn_reference_manifold_read(const wn_step *caller, const wn_manifold_read_op *op);
void wn_reference_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op);
void wn_reference_delta_net(const wn_step *caller, const wn_delta_net_op *op);
void wn_reference_append_kv(const wn_step *step, const wn_append_kv_op *op);
void wn_reference_append_index(const wn_step *step, const wn_append_index_op *op);
void wn_reference_select_blocks(const wn_step *caller, const wn_select_blocks_op *op);
void wn_reference_attend(const wn_step *caller, const wn_attend_op *op);
void wn_reference_compress(const wn_step *caller, const wn_compress_op *op);
void wn_reference_select_latents(const wn_step *caller, const wn_select_latents_op *op);
void wn_reference_top_k(const wn_step *caller, const wn_top_k_op *op);
void wn_reference_attend_latents(const wn_step *caller, const wn_attend_latents_op *op);
void wn_reference_route(const wn_step *caller, const wn_route_op *op);
void wn_reference_experts(const wn_step *caller, const wn_experts_op *op);
void wn_reference_sum_experts(const wn_step *step, const wn_sum_experts_op *op);

/* ---- Their parts ---- */

static inline double wn_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double wn_silu(double x) {
    return x * wn_sigmoid(x);
}

static inline double wn_softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

/* Row `row` of an activation. */
static inline float *wn_floats(wn_ref ref, size_t row, size_t width) {
    return (float *)wn_ref_pointer(ref) + row * width;
}

static inline const wn_row *wn_step_row(const wn_step *step, int row) {
    return (const wn_row *)wn_pointer(step->row_table.buffer->address + step->row_table.offset) + row;
}

double wn_reference_dot(const float *a, const float *b, int count);

/* out = N(x; gain), in place or not. A NULL gain is 1. */
void wn_reference_normalize(const float *x, const float *gain, int width, float epsilon, float *out);

/* out = weight . x for one row, with the weight's rows at `data`. */
void wn_reference_multiply(const wn_weight *weight, const void *data, const float *x, float *out);

/* The rows of an input, continued into the past by a history in the fixed state. */
typedef struct wn_history {
    const float *rows; /* [step rows][width] */
    int width, depth;
    size_t offset;
} wn_history;

/* The input `back` rows before row `row`, for 0 <= back <= depth. */
const float *wn_history_row(const wn_step *step, const wn_history *history, int row, int back);

/* Writes the history wherever a row saves. Call it after the last wn_history_row. */
void wn_history_save(const wn_step *step, const wn_history *history);

/* silu of the causal convolution at one row. `conv` is [width][depth / dilation + 1]. */
void wn_reference_convolve(const wn_step *step, const wn_history *history, int row, const float *conv, int dilation,
                           float *out);

void wn_reference_prepare_head(const wn_head_prep *prep, const float *head, int dim, int position, float *out);

/* One head of one position, in the plane at offset `plane` of the row's pages. */
void wn_reference_store_cell(const wn_kv_layout *kv, size_t plane, const wn_row *row, int head, const float *values);
void wn_reference_load_cell(const wn_kv_layout *kv, size_t plane, const wn_row *row, int head, int position,
                            float *values);

/* The scores of the blocks that a row sees; returns how many there are. */
int wn_reference_block_scores(const wn_step *step, const wn_select_blocks_op *op, int row, double *scores);
int wn_reference_latent_scores(const wn_step *step, const wn_select_latents_op *op, int row, double *scores);

/* The best `top` of `count` scores, as wn_top_k_op has it. `sorted` is scratch for `count` values. */
void wn_reference_choose(const double *scores, int count, int top, double *sorted, int32_t *chosen);

/* Sinkhorn's part of wn_manifold_read_op, and the rest of a row's mixing: `logits` are mixer . N(residual). */
void wn_reference_mixing(const wn_manifold_read_op *op, const float *logits, float *pre, float *mixing);

void wn_reference_store_floats(wn_cache_type type, const float *values, int count, void *to);
void wn_reference_rotate(float *first, float *second, int position, float frequency);

/* Turns a latent row to a position, or with a negative one, back. */
void wn_latent_rotate(const wn_latent_format *format, wn_ref frequencies, int position, float *values);

/* Rounds a latent row and stores it; and gives the values of a stored one. */
void wn_latent_store(const wn_latent_format *format, const float *values, void *stored);
void wn_latent_load(const wn_latent_format *format, const void *stored, float *values);

/* The rows of an input, continued into the past by a ring in the fixed state. */
typedef struct wn_ring_input {
    const uint8_t *rows; /* [step rows][row_bytes] */
    size_t row_bytes;
    wn_ring ring;
} wn_ring_input;

/* The input `back` rows before row `row`, for back <= its position and back < the capacity. */
const void *wn_ring_row(const wn_step *step, const wn_ring_input *input, int row, int back);

/* Writes the ring wherever a row saves. Call it after the last wn_ring_row. */
void wn_ring_save(const wn_step *step, const wn_ring_input *input);

#endif
