/* The CPU back end: ops that share work among threads and cut it into tiles, above a table of kernels. How work is
 * shared never changes an order of summation. */
#ifndef WN_BACKEND_CPU_H
#define WN_BACKEND_CPU_H

#include "backend/cpu/kernels/kernels.h"
#include "backend/reference/reference.h"

typedef struct wn_cpu {
    wn_backend backend;
    wn_pool *pool;
    wn_cpu_kernels kernels;
} wn_cpu;

static inline const wn_cpu *wn_cpu_of(const wn_step *step) {
    return (const wn_cpu *)step->backend;
}

static inline const wn_cpu_kernels *wn_kernels_of(const wn_step *step) {
    return &wn_cpu_of(step)->kernels;
}

void wn_cpu_embed(const wn_step *step, const wn_embed_op *op);
void wn_cpu_norm(const wn_step *step, const wn_norm_op *op);
void wn_cpu_project(const wn_step *caller, const wn_project_op *op);
void wn_cpu_feed_forward(const wn_step *caller, const wn_feed_forward_op *op);
void wn_cpu_hyper_write(const wn_step *step, const wn_hyper_write_op *op);
void wn_cpu_hyper_read(const wn_step *caller, const wn_hyper_read_op *op);
void wn_cpu_ngram_mix(const wn_step *caller, const wn_ngram_mix_op *op);
void wn_cpu_delta_net(const wn_step *caller, const wn_delta_net_op *op);
void wn_cpu_append_kv(const wn_step *step, const wn_append_kv_op *op);
void wn_cpu_append_index(const wn_step *step, const wn_append_index_op *op);
void wn_cpu_select_blocks(const wn_step *step, const wn_select_blocks_op *op);
void wn_cpu_attend(const wn_step *caller, const wn_attend_op *op);
void wn_cpu_route(const wn_step *caller, const wn_route_op *op);
void wn_cpu_experts(const wn_step *caller, const wn_experts_op *op);
void wn_cpu_sum_experts(const wn_step *step, const wn_sum_experts_op *op);
void wn_cpu_manifold_write(const wn_step *step, const wn_manifold_write_op *op);
void wn_cpu_manifold_read(const wn_step *caller, const wn_manifold_read_op *op);
void wn_cpu_compress(const wn_step *caller, const wn_compress_op *op);
void wn_cpu_select_latents(const wn_step *step, const wn_select_latents_op *op);
void wn_cpu_top_k(const wn_step *step, const wn_top_k_op *op);
void wn_cpu_attend_latents(const wn_step *caller, const wn_attend_latents_op *op);
bool wn_cpu_measure(wn_backend *backend, wn_ceilings *ceilings, winnow_error *error);

/* ---- Threads ---- */

/* Runs items 0 to count - 1. `cost` is roughly the values that one reads or multiplies: small jobs stay on the caller.
 */
void wn_cpu_for(const wn_cpu *cpu, int count, size_t cost, wn_task_fn *run, void *context);

/* For an op that needs no scratch: runs each row of the step, with this as the context. */
typedef struct wn_op_job {
    const wn_step *step;
    const void *op;
} wn_op_job;

void wn_cpu_for_rows(const wn_step *step, const void *op, size_t cost, wn_task_fn *run);

/* Scratch that each thread has to itself. */
typedef struct wn_per_thread {
    uint8_t *start;
    size_t bytes;
} wn_per_thread;

wn_per_thread wn_per_thread_take(wn_step *step, size_t bytes);

static inline void *wn_per_thread_of(wn_per_thread all, int thread) {
    return all.start + thread * all.bytes;
}

/* ---- Parts that ops share ---- */

static inline float wn_cpu_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static inline float wn_cpu_softplus(float x) {
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

static inline float wn_cpu_norm_factor(const wn_cpu_kernels *kernels, const float *x, int width, float epsilon) {
    return 1 / sqrtf(kernels->dot(x, x, width) / (float)width + epsilon);
}

/* out = N(x; gain), in place or not. */
static inline void wn_cpu_normalize(const wn_cpu_kernels *kernels, const float *x, const float *gain, int width,
                                    float epsilon, float *out) {
    kernels->scale(x, gain, wn_cpu_norm_factor(kernels, x, width, epsilon), width, out);
}

/* silu of the causal convolution of up to WN_MAX_DELTA_DIM channels from `first`, for one row after another. */
typedef struct wn_convolution {
    const wn_history *history;
    int first, count, taps, dilation;
    float weights[WN_MAX_CONV_TAPS * WN_MAX_DELTA_DIM]; /* [taps][count] */
} wn_convolution;

void wn_convolution_start(wn_convolution *conv, const wn_history *history, const float *weights, int dilation,
                          int first, int count);
void wn_convolution_row(const wn_step *step, const wn_convolution *conv, int row, float *out);

#endif
