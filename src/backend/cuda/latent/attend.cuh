/* What the kernels of attend_latents share. */
#ifndef WN_BACKEND_CUDA_LATENT_ATTEND_CUH
#define WN_BACKEND_CUDA_LATENT_ATTEND_CUH

#include "backend/cuda/latent/ring.cuh"
#include "backend/cuda/latent/rows.cuh"
#include "backend/cuda/matrix/thin_inputs.cuh"

/* wn_attend_latents_op as kernels see it. */
struct wn_latent_attention {
    wn_ring_rows window; /* the step's own rows are in scratch, in their stored form */
    const float *q, *kv, *kv_gain, *sinks, *frequencies;
    float *out;
    int heads;
    float epsilon;
    wn_latent_layout latents;
    const int32_t *blocks;
    int top;     /* 0 without a list */
    bool narrow; /* `out` gets bf16, from the kernels of prompt.cuh */
};

/* The shape that the tensor-core kernels are written for. */
enum { WN_LATENT_DIM = 512, WN_LATENT_ROTATED = 64, WN_LATENT_PLAIN = WN_LATENT_DIM - WN_LATENT_ROTATED };

/* Below every score, yet finite, so that subtracting it from itself gives 0. */
#define WN_LEAST_SCORE (-1e30f)

/* Each takes its own scratch, and saves the window. */
void wn_attend_latents_plainly(wn_step step, const wn_latent_attention *attention);
void wn_attend_latents_in_prompt(wn_step step, const wn_latent_attention *attention);

/* This one follows wn_make_latents. It also saves two `others`, each all zeros or a ring that nobody reads any more,
 * and fills a `copy` of the result. */
void wn_attend_latents_in_decode(wn_step step, const wn_latent_attention *attention, const wn_ring_rows others[2],
                                 wn_narrowed copy);

/* Whether this build has the wgmma kernel for this GPU. */
bool wn_has_latent_warpgroups(wn_cuda *cuda);

/* A row attends to a list of "slots": its window, the newest token first, and then its blocks. */
struct wn_latent_slots {
    int window, count;
};

WN_INLINE wn_latent_slots wn_count_slots(const wn_latent_attention &attention, int position) {
    int window = WN_MIN(attention.window.ring.capacity, position + 1);
    int seen = attention.latents.block ? (position + 1) / attention.latents.block : 0;
    return {window, window + (attention.top ? WN_MIN(seen, attention.top) : seen)};
}

WN_DEVICE const int32_t *wn_list_of(const wn_latent_attention &attention, int row) {
    return attention.blocks + (size_t)row * attention.top;
}

/* A stored row. A slot that is padding, or past the end, names one that exists and is not `valid`. */
struct wn_found_latent {
    const uint8_t *stored;
    bool valid;
};

WN_DEVICE wn_found_latent wn_find_latent(const wn_latent_attention &attention, const wn_row &at, int row,
                                         wn_latent_slots slots, int slot) {
    int clamped = min(slot, slots.count - 1), index = clamped - slots.window;
    if (index < 0) return {wn_ring_part(attention.window, at, row, clamped, 0), slot == clamped};
    if (attention.top) index = wn_list_of(attention, row)[index];
    return {wn_latent_row(&attention.latents, &at, max(index, 0)), slot == clamped && index >= 0};
}

WN_DEVICE uint8_t *wn_own_latent(const wn_latent_attention &attention, int row) {
    return (uint8_t *)attention.window.parts[0] + (size_t)row * attention.window.row_bytes;
}

/* With one warp: makes the latent row of one of the step's tokens. */
WN_DEVICE void wn_store_window_row(const wn_latent_attention &attention, const wn_latent_format &format, int row,
                                   const wn_latent<> &gain, const wn_latent<> &turns, void *stored) {
    wn_latent<> latent = wn_read_latent(attention.kv + (size_t)row * format.dim, format.dim);
    wn_normalize_latent(latent, gain, format.dim, attention.epsilon);
    wn_rotate_latent(format, turns, latent);
    wn_store_latent(format, latent, stored);
}

WN_DEVICE void wn_make_latent(const wn_latent_attention &attention, const wn_latent_format &format, int row,
                              int position, void *stored) {
    wn_store_window_row(attention, format, row, wn_read_latent(attention.kv_gain, format.dim),
                        wn_latent_turns(format, attention.frequencies, position), stored);
}

/* What turns a query with this sum of squares into one whose products are scores in powers of two. */
WN_DEVICE float wn_query_factor(float squares, int dim, float epsilon) {
    return wn_norm_factor(squares, dim, epsilon) * (WN_LOG2_E * rsqrtf((float)dim));
}

/* What turns sums under shares of 2^(score - most) into the result. */
WN_DEVICE float wn_result_factor(float most, float total, float sink) {
    return 1 / (total + wn_exp2(fmaf(sink, WN_LOG2_E, -most)));
}

#endif
