/* What the thin and the wide hyper-connection reads share. */
#ifndef WN_BACKEND_CUDA_MATRIX_HYPER_CUH
#define WN_BACKEND_CUDA_MATRIX_HYPER_CUH

#include "backend/cuda/matrix/products.cuh"

/* A wn_hyper_read_op as kernels see it. */
struct wn_hyper {
    float *residual;
    const float *y, *y_shares; /* optional */
    const float *gain;
    float *x, *shares; /* `shares` is optional */
    int streams, width, low;
    float epsilon;
};

static inline wn_hyper wn_hyper_of(const wn_hyper_read_op *op) {
    return {wn_as<float>(op->write.residual),
            wn_as<float>(op->write.y),
            wn_as<float>(op->write.shares),
            wn_as<float>(op->gain),
            wn_as<float>(op->x),
            op->inject.data.buffer ? wn_as<float>(op->shares) : NULL,
            op->write.streams,
            op->write.width,
            op->down.rows,
            op->epsilon};
}

/* hyper_gates.cu: makes x from the activated products with `down` and the normed residual. */
bool wn_hyper_gates_fit(const wn_cuda *cuda, const wn_hyper *hyper);
void wn_hyper_gate(wn_step step, const wn_hyper *hyper, const wn_matrix *up, const uint16_t *low,
                   const uint16_t *normed);

/* The products with `down`, then those with `inject`, make a row of this many values. */
WN_INLINE int wn_hyper_low_stride(const wn_hyper *hyper) {
    return hyper->low + WN_MAX_STREAMS;
}

WN_DEVICE size_t wn_hyper_stream(const wn_hyper *hyper, int row, int stream) {
    return ((size_t)row * hyper->streams + stream) * hyper->width;
}

/* Four values of the residual as the write leaves them. */
WN_DEVICE float4 wn_hyper_written(const wn_hyper *hyper, int row, int stream, int column) {
    float4 four = wn_load4(hyper->residual + wn_hyper_stream(hyper, row, stream) + column);
    if (!hyper->y) return four;
    return wn_add_share(four, hyper->y_shares[row * hyper->streams + stream],
                        wn_load4(hyper->y + (size_t)row * hyper->width + column));
}

/* A whole block writes one stream of one row to `written`, if there is a write, and its norm to `normed`; both are laid
 * out as the residual is. `held` is shared memory for a stream. Returns one over the root mean square. */
template <typename T>
WN_DEVICE float wn_hyper_normalize(const wn_hyper *hyper, int row, int stream, float *written, T *normed, float *held) {
    enum { IN_FLIGHT = 3 };
    size_t at = wn_hyper_stream(hyper, row, stream);
    int stride = 4 * blockDim.x;
    float squares = 0;
    for (int first = 4 * threadIdx.x; first < hyper->width; first += IN_FLIGHT * stride) {
        float4 values[IN_FLIGHT], gains[IN_FLIGHT];
        WN_EACH(i, IN_FLIGHT) {
            int column = first + i * stride;
            if (column >= hyper->width) continue;
            values[i] = wn_hyper_written(hyper, row, stream, column);
            gains[i] = wn_load4(hyper->gain + stream * hyper->width + column);
        }
        WN_EACH(i, IN_FLIGHT) {
            int column = first + i * stride;
            if (column >= hyper->width) continue;
            float4 square = wn_times4(values[i], values[i]);
            squares += square.x + square.y + square.z + square.w;
            if (hyper->y) wn_store4(written + at + column, values[i]);
            wn_store4(held + column, wn_times4(values[i], gains[i]));
        }
    }
    float scale = rsqrtf(wn_block_sum(squares) / hyper->width + hyper->epsilon);
    for (int column = 4 * threadIdx.x; column < hyper->width; column += stride)
        wn_store4(normed + at + column, wn_scale4(wn_load4(held + column), scale));
    return scale;
}

#endif
