/* Writing the paged caches: keys and values, and the index's block keys. */
#include "backend/cuda/heads.cuh"
#include "backend/cuda/history.cuh"

enum { WARPS = 4 };

WN_DEVICE void store_floats(wn_cache_type type, uint8_t *to, int dim, const float values[WN_HEAD_SLOTS]) {
    if (type == WN_CACHE_F32)
        wn_store_head((float *)to, dim, values);
    else
        wn_store_head((__half *)to, dim, values);
}

static_assert(WN_INT8_GROUP == WN_WARP, "each slot of a head has one scale");

WN_DEVICE void store_codes(int8_t *codes, __half *scales, int dim, const float values[WN_HEAD_SLOTS]) {
#pragma unroll
    for (int s = 0; s < WN_HEAD_SLOTS; s++) {
        float scale = wn_unpack_f16(wn_pack_f16(wn_warp_max(fabsf(values[s])) / 127, 0)).x;
        if (WN_WARP * s >= dim) continue;
        codes[WN_WARP * s + wn_lane()] = (int8_t)(scale > 0 ? fminf(fmaxf(rintf(values[s] / scale), -127), 127) : 0);
        if (wn_lane() == 0) wn_store1(scales + s, scale);
    }
}

/* A warp for each row and head; the grid's second axis tells keys from values. */
static __global__ void __launch_bounds__(WARPS *WN_WARP)
    write_cells(wn_rows rows, const float *k, const float *v, wn_prep prep, wn_kv_layout kv) {
    int row = wn_grid_warp() / kv.heads, head = wn_grid_warp() % kv.heads;
    wn_release_next(); /* what follows is as short, and gains from an early start */
    if (row >= rows.count) return;
    bool is_key = blockIdx.y == 0;
    if (!is_key) prep.gain = NULL, prep.pairs = 0;
    wn_row at = rows.table[row];
    uint8_t *plane = wn_row_page(&at, at.position) + (is_key ? kv.keys : kv.values);
    wn_head plan = wn_plan_head(prep, at.position);
    wn_await_inputs();

    float values[WN_HEAD_SLOTS];
    wn_prepare_head(prep, plan, wn_load_head(prep, (is_key ? k : v) + (size_t)wn_grid_warp() * kv.dim), values);
    uint8_t *cell = plane + wn_kv_cell(&kv, head, at.position);
    if (kv.type == WN_CACHE_INT8)
        store_codes((int8_t *)cell, (__half *)(plane + wn_kv_scales(&kv, head, at.position)), kv.dim, values);
    else
        store_floats(kv.type, cell, kv.dim, values);
}

void wn_cuda_append_kv(const wn_step *step, const wn_append_kv_op *op) {
    if (!wn_step_proceed(step)) return;
    dim3 blocks(WN_CEIL_DIV(step->rows * op->kv.heads, WARPS), 2);
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(blocks, WARPS * WN_WARP), write_cells, wn_rows_of(step),
              wn_as<float>(op->k), wn_as<float>(op->v), wn_prep_of(&op->prep, op->kv.dim), op->kv);
}

/* Writes the key of the block that `row` ends. It waits for the kernel's inputs itself. */
WN_DEVICE void write_block_key(wn_rows rows, int row, const wn_history &history, const wn_prep &prep,
                               const wn_index_layout &index) {
    __shared__ float4 means[WARPS][WN_MAX_HEAD_DIM / 4];
    wn_row at = rows.table[row];
    uint8_t *key = wn_row_page(&at, at.position) + wn_index_key(&index, at.position / index.block);
    wn_head plan = wn_plan_head(prep, at.position + 1 - index.block);
    wn_await_inputs();

    for (int i = wn_lane(); i < index.dim / 4; i += WN_WARP) {
        float4 mean = {};
#pragma unroll 4
        for (int back = index.block - 1; back >= 0; back--)
            mean = wn_fma4(wn_load4(wn_history_row(history, at, row, back) + 4 * i), 1 / (float)index.block, mean);
        means[wn_warp()][i] = mean;
    }
    __syncwarp();
    float values[WN_HEAD_SLOTS];
    wn_prepare_head(prep, plan, wn_load_head(prep, (const float *)means[wn_warp()]), values);
    store_floats(index.type, key, index.dim, values);
}

/* A warp for each row. Only a run's first block reads the history, so the warp of the run's first row takes that block
 * over, and can then overwrite the history. */
static __global__ void __launch_bounds__(WARPS *WN_WARP)
    write_block_keys(wn_rows rows, wn_history history, wn_prep prep, wn_index_layout index) {
    int row = wn_grid_warp();
    wn_release_next();
    if (row >= rows.count) return;
    wn_row at = rows.table[row];
    bool starts_run = at.behind == 0;
    for (int i = 16 * wn_lane(); starts_run && i < history.depth * history.width; i += 16 * WN_WARP)
        wn_prefetch_line((const float *)wn_pointer(at.state + history.offset) + i);
    int last = row + index.block - 1 - at.position % index.block;
    if (starts_run ? last < wn_run_end(rows, row) : last == row && at.behind >= index.block)
        write_block_key(rows, last, history, prep, index);
    for (int strip = 0; starts_run && strip < wn_history_strips(history); strip++)
        wn_save_strip(history, rows, row, strip);
    wn_await_inputs();
}

void wn_cuda_append_index(const wn_step *step, const wn_append_index_op *op) {
    if (!wn_step_proceed(step)) return;
    wn_history history = {wn_as<float>(op->k), op->index.dim, op->index.block - 1, op->history};
    WN_LAUNCH(wn_cuda_of(step->backend), wn_grid(WN_CEIL_DIV(step->rows, WARPS), WARPS * WN_WARP), write_block_keys,
              wn_rows_of(step), history, wn_prep_of(&op->prep, op->index.dim), op->index);
}
