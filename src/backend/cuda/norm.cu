/* The RMS norm of whole rows. */
#include "backend/cuda/mixers.cuh"

enum { THREADS = 256 };

/* A block for each row. */
static __global__ void __launch_bounds__(THREADS)
    normalize(const float *x, const float *gain, float *out, int width, float epsilon) {
    x += (size_t)blockIdx.x * width, out += (size_t)blockIdx.x * width;
    for (int i = 32 * threadIdx.x; i < width; i += 32 * THREADS) wn_prefetch_line(gain + i);
    wn_kernel_begin();
    float squares = 0;
    for (int i = 4 * threadIdx.x; i < width; i += 4 * THREADS)
        squares = wn_dot4(wn_load4(x + i), wn_load4(x + i), squares);
    float factor = wn_norm_factor(wn_block_sum(squares), width, epsilon);
    for (int i = 4 * threadIdx.x; i < width; i += 4 * THREADS)
        wn_store4(out + i, wn_times4(wn_scale4(wn_load4(x + i), factor), wn_load4(gain + i)));
}

void wn_cuda_norm(const wn_step *step, const wn_norm_op *op) {
    if (!wn_step_proceed(step)) return;
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(step->rows, THREADS), normalize, wn_as<float>(op->x),
              wn_as<float>(op->gain), wn_as<float>(op->out), op->width, op->epsilon);
}
