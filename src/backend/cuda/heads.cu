/* Preparing queries ahead of the kernels that read each of them many times. */
#include "backend/cuda/heads.cuh"

enum { WARPS = 4, HEADS_A_WARP = 4 };

/* A warp for each row and a few of its heads. */
template <typename T>
static __global__ void __launch_bounds__(WARPS *WN_WARP) prepare(wn_queries queries, int rows, T *out) {
    int parts = WN_CEIL_DIV(queries.heads, HEADS_A_WARP), dim = queries.prep.dim;
    int row = wn_grid_warp() / parts, first = wn_grid_warp() % parts * HEADS_A_WARP;
    if (row >= rows) return;
    wn_head plan = wn_plan_head(queries.prep, queries.rows.table[row].position), heads[HEADS_A_WARP];
    wn_kernel_begin();
#pragma unroll
    for (int h = 0; h < HEADS_A_WARP; h++)
        heads[h] = wn_load_head(queries.prep, wn_query(queries, row, min(first + h, queries.heads - 1)));
#pragma unroll
    for (int h = 0; h < HEADS_A_WARP; h++) {
        float values[WN_HEAD_SLOTS];
        wn_prepare_head(queries.prep, plan, heads[h], values);
        if (first + h < queries.heads)
            wn_store_head(out + ((size_t)row * queries.heads + first + h) * dim, dim, values);
    }
}

template <typename T> void wn_prepare_queries(wn_cuda *cuda, const wn_queries *queries, int rows, T *out) {
    int warps = rows * WN_CEIL_DIV(queries->heads, HEADS_A_WARP);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(warps, WARPS), WARPS * WN_WARP), prepare<T>, *queries, rows, out);
}

template void wn_prepare_queries(wn_cuda *, const wn_queries *, int, float *);
template void wn_prepare_queries(wn_cuda *, const wn_queries *, int, __half *);
