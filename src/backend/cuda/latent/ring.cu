#include "backend/cuda/latent/ring.cuh"

enum { WARPS = 4 };

static __global__ void save_ring(wn_ring_rows input) {
    wn_save_ring(input, wn_grid_warp());
}

void wn_cuda_save_ring(wn_cuda *cuda, const wn_ring_rows *input) {
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(wn_ring_warps(*input), WARPS), WARPS * WN_WARP), save_ring, *input);
}
