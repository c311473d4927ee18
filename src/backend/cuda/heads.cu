/* Preparing queries ahead of the kernels that read each of them many times. */
#include "backend/cuda/heads.cuh"

enum { WARPS = 4, HEADS_A_WARP = 4 };

/* A warp for each row and a few of its heads. */
template <typename T>
static __global__ void __launch_bounds__(WARPS *WN_WARP) prepare(wn_queries queries, int rows, T *out) {
    int parts = WN_CEIL_DIV(queries.heads, HEADS_A_WARP);
    int row = wn_grid_warp() / parts, first = wn_grid_warp() % parts * HEADS_A_WARP;
    if (row >= rows) return;
    wn_head plan = wn_plan_head(queries.prep, queries.rows.table[row].position);
    wn_kernel_begin();
    wn_write_queries<HEADS_A_WARP>(queries, plan, row, first, out);
}

template <typename T> void wn_prepare_queries(wn_cuda *cuda, const wn_queries *queries, int rows, T *out) {
    int warps = rows * WN_CEIL_DIV(queries->heads, HEADS_A_WARP);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(warps, WARPS), WARPS * WN_WARP), prepare<T>, *queries, rows, out);
}

template void wn_prepare_queries(wn_cuda *, const wn_queries *, int, float *);
template void wn_prepare_queries(wn_cuda *, const wn_queries *, int, __half *);
