/* What the two forms of the gated delta rule share. */
#ifndef WN_BACKEND_CUDA_DELTA_NET_CUH
#define WN_BACKEND_CUDA_DELTA_NET_CUH

#include "backend/cuda/history.cuh"

/* wn_delta_net_op as kernels see it. */
struct wn_delta {
    wn_rows rows;
    wn_history qkv;
    const float *gate, *alpha, *beta, *conv, *rate, *rate_bias, *gain;
    float *out;
    bool narrow; /* `out` gets bf16, from the chunked form */
    int key_heads, value_heads, dim;
    bool sigmoid_gate;
    float epsilon;
    size_t matrix;
};

/* S^T q for queries of unit length, as either form leaves it. */
template <typename T> struct wn_readout {
    T *values;
    size_t row_stride, head_stride;
};

WN_DEVICE float wn_log_decay(float alpha, float rate, float rate_bias) {
    float x = alpha + rate_bias;
    return rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
}

WN_DEVICE float wn_unit_factor(float squares) {
    return rsqrtf(squares + 1e-6f);
}

/* One head's matrix within a fixed state. */
WN_DEVICE float *wn_delta_matrix(const wn_delta &delta, wn_address state, int head) {
    return (float *)wn_pointer(state + delta.matrix) + (size_t)head * delta.dim * delta.dim;
}

/* The chunked form, for prompts. It takes scratch from `step`, and launches nothing in a rehearsal. */
bool wn_delta_chunks_fit(const wn_delta *delta);
wn_readout<__half> wn_delta_chunks(wn_step *step, const wn_delta *delta);

#endif
