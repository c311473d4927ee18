/* The RMS norm of one row. */
#ifndef WN_BACKEND_CUDA_NORM_CUH
#define WN_BACKEND_CUDA_NORM_CUH

#include "backend/cuda/mixers.cuh"

enum { WN_NORM_THREADS = 256 };

/* wn_norm_op as kernels see it. */
struct wn_norm_job {
    const float *x, *gain;
    float *out;
    int width;
    float epsilon;
};

static inline wn_norm_job wn_norm_job_of(const wn_norm_op *op) {
    return {wn_as<float>(op->x), wn_as<float>(op->gain), wn_as<float>(op->out), op->width, op->epsilon};
}

/* For a whole block, which it makes wait for the kernel's inputs. Threads past WN_NORM_THREADS change no bit. A thread
 * keeps its first values, which are all that it has of a short row. `written` gets each four results, after their
 * column. */
template <typename WRITTEN> WN_DEVICE void wn_normalize_row(const wn_norm_job &job, int row, WRITTEN written) {
    enum { APART = 4 * WN_NORM_THREADS };
    const float *x = job.x + (size_t)row * job.width;
    float *out = job.out + (size_t)row * job.width;
    int first = threadIdx.x < WN_NORM_THREADS ? 4 * threadIdx.x : job.width;
    for (int i = first + APART; i < job.width; i += APART) wn_prefetch_line(job.gain + i);
    float4 gain = first < job.width ? wn_load4(job.gain + first) : float4{};
    wn_await_inputs();

    float4 values = first < job.width ? wn_load4(x + first) : float4{};
    float squares = wn_dot4(values, values);
    for (int i = first + APART; i < job.width; i += APART) squares = wn_dot4(wn_load4(x + i), wn_load4(x + i), squares);
    float factor = wn_norm_factor(wn_block_sum(squares), job.width, job.epsilon);
    auto write = [&](int column, float4 four, float4 gains) {
        four = wn_times4(wn_scale4(four, factor), gains);
        wn_store4(out + column, four), written(column, four);
    };
    if (first < job.width) write(first, values, gain);
    for (int i = first + APART; i < job.width; i += APART) write(i, wn_load4(x + i), wn_load4(job.gain + i));
}

#endif
