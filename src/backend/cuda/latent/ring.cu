/* The kernels that do nothing but save a ring. */
#include "backend/cuda/latent/ring.cuh"

enum { WARPS = 8, THREADS = WARPS * WN_WARP, CHECKPOINT_SLICES = 32 };

/* A warp looks at 32 of a prompt's rows, and copies a slice of the ring for each that saves, but for the last row. */
static __global__ void save_checkpoints(wn_ring_rows input) {
    int first = wn_grid_warp() * WN_WARP;
    unsigned saving = wn_saving_rows(input.rows, first, input.rows.count - 1);
    wn_kernel_begin();
    for (; saving; saving &= saving - 1) {
        for (int span = blockIdx.y; span < wn_ring_spans(input); span += CHECKPOINT_SLICES)
            wn_save_span(input, first + __ffs(saving) - 1, span);
    }
}

static __global__ void save_ring(wn_ring_rows input) {
    wn_save_ring(input, wn_grid_warp());
}

void wn_cuda_save_ring(wn_cuda *cuda, const wn_ring_rows *input) {
    dim3 checkpoint_blocks(WN_CEIL_DIV(input->rows.count - 1, THREADS), CHECKPOINT_SLICES);
    if (input->one_run) WN_LAUNCH(cuda, wn_grid(checkpoint_blocks, THREADS), save_checkpoints, *input);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(wn_ring_warps(*input), WARPS), THREADS), save_ring, *input);
}
