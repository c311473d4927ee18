/* The RMS norm of whole rows. */
#include "backend/cuda/norm.cuh"

/* A block for each row. */
static __global__ void __launch_bounds__(WN_NORM_THREADS) normalize(wn_norm_job job) {
    wn_release_next();
    wn_normalize_row(job, blockIdx.x, [](int, float4) {});
}

void wn_cuda_norm(const wn_step *step, const wn_norm_op *op) {
    if (!wn_step_proceed(step)) return;
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(step->rows, WN_NORM_THREADS), normalize, wn_norm_job_of(op));
}
