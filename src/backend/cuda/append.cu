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

/* wn_append_kv_op and wn_append_index_op as kernels see them. */
struct cells_job {
    const float *k, *v;
    wn_prep prep;
    wn_kv_layout kv;
};

struct index_job {
    wn_history history;
    wn_prep prep;
    wn_index_layout index;
};

/* A warp for each row and head. */
WN_DEVICE void write_cell(wn_rows rows, cells_job job, bool is_key) {
    const wn_kv_layout &kv = job.kv;
    int row = wn_grid_warp() / kv.heads, head = wn_grid_warp() % kv.heads;
    if (row >= rows.count) return;
    if (!is_key) job.prep.gain = NULL, job.prep.pairs = 0;
    wn_row at = rows.table[row];
    uint8_t *plane = wn_row_page(&at, at.position) + (is_key ? kv.keys : kv.values);
    wn_head plan = wn_plan_head(job.prep, at.position);
    wn_await_inputs();

    float values[WN_HEAD_SLOTS];
    const float *own = (is_key ? job.k : job.v) + (size_t)wn_grid_warp() * kv.dim;
    wn_prepare_head(job.prep, plan, wn_load_head(job.prep, own), values);
    uint8_t *cell = plane + wn_kv_cell(&kv, head, at.position);
    if (kv.type == WN_CACHE_INT8)
        store_codes((int8_t *)cell, (__half *)(plane + wn_kv_scales(&kv, head, at.position)), kv.dim, values);
    else
        store_floats(kv.type, cell, kv.dim, values);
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
    __syncwarp();
}

/* In a prompt, a warp for each row. Only a run's first block reads the history, so the warp of the run's first row
 * takes that block over, and can then overwrite the history. */
WN_DEVICE void write_block_keys(wn_rows rows, const wn_history &history, const wn_prep &prep,
                                const wn_index_layout &index) {
    int row = wn_grid_warp();
    if (row >= rows.count) return;
    wn_row at = rows.table[row];
    bool starts_run = at.behind == 0;
    for (int i = 16 * wn_lane(); starts_run && i < history.depth * history.width; i += 16 * WN_WARP)
        wn_prefetch_line((const float *)wn_pointer(at.state + history.offset) + i);
    int last = row + index.block - 1 - at.position % index.block;
    if (starts_run ? last < wn_run_end(rows, row) : last == row && at.behind >= index.block)
        write_block_key(rows, last, history, prep, index);
    for (int strip = 0; starts_run && strip < wn_history_strips(history); strip++)
        wn_save_strip(history, rows, row, strip, [] {});
    wn_await_inputs();
}

/* A block for each run of a decode step. One warp writes the keys, and reads the history before any overwrites it. */
WN_DEVICE void extend_index(wn_rows rows, const index_job &job) {
    int first = blockIdx.x, block = job.index.block;
    if (first >= rows.count || rows.table[first].behind) return;
    int last = wn_run_end(rows, first) - 1;
    wn_row at = rows.table[last];
    for (int i = 32 * threadIdx.x; i < job.history.depth * job.history.width; i += 32 * blockDim.x)
        wn_prefetch_line((const float *)wn_pointer(at.state + job.history.offset) + i);
    if (wn_warp() == WARPS - 1) {
        for (int row = last - (at.position + 1) % block; row >= first; row -= block)
            write_block_key(rows, row, job.history, job.prep, job.index);
    }
    bool met = false; /* each warp comes once, before its first store or in the end */
    auto meet = [&] {
        if (!met) wn_meet<WARPS * WN_WARP>();
        met = true;
    };
    for (int strip = wn_warp(); strip < wn_history_strips(job.history); strip += WARPS)
        wn_save_strip(job.history, rows, first, strip, meet);
    meet();
    wn_await_inputs();
}

/* A warp for each row and head. */
WN_DEVICE void prepare_query(const wn_queries &queries, __half *prepared) {
    int row = wn_grid_warp() / queries.heads;
    if (row >= queries.rows.count) return;
    wn_head plan = wn_plan_head(queries.prep, queries.rows.table[row].position);
    wn_await_inputs();
    wn_write_queries<1>(queries, plan, row, wn_grid_warp() % queries.heads, prepared);
}

/* Along the grid's second axis. An absent job is all zeros. */
enum { KEYS, VALUES, BLOCK_KEYS, QUERIES };

template <bool DECODE>
static __global__ void __launch_bounds__(WARPS *WN_WARP)
    append_rows(wn_rows rows, cells_job cells, index_job index, wn_queries queries, __half *prepared, int first_job) {
    wn_release_next(); /* what follows is as short, and gains from an early start */
    int job = first_job + blockIdx.y;
    if (job < BLOCK_KEYS)
        write_cell(rows, cells, job == KEYS);
    else if (DECODE && job == QUERIES)
        prepare_query(queries, prepared);
    else if (DECODE && index.history.rows)
        extend_index(rows, index);
    else if (!DECODE)
        write_block_keys(rows, index.history, index.prep, index.index);
}

void wn_append(const wn_step *step, const wn_append_kv_op *kv, const wn_append_index_op *keys,
               const wn_queries *queries, __half *prepared) {
    if (!wn_step_proceed(step)) return;
    cells_job cells = {};
    index_job index = {};
    if (kv) cells = {wn_as<float>(kv->k), wn_as<float>(kv->v), wn_prep_of(&kv->prep, kv->kv.dim), kv->kv};
    if (keys)
        index = {{wn_as<float>(keys->k), keys->index.dim, keys->index.block - 1, keys->history},
                 wn_prep_of(&keys->prep, keys->index.dim),
                 keys->index};
    bool decode = step->kind == WN_STEP_DECODE;
    int first = kv ? KEYS : BLOCK_KEYS, last = queries ? QUERIES : keys ? BLOCK_KEYS : VALUES;
    int row_warps = WN_MAX(WN_MAX(cells.kv.heads, decode ? WARPS : 1), queries ? queries->heads : 0);
    dim3 blocks(WN_CEIL_DIV(step->rows * row_warps, WARPS), last + 1 - first);
    wn_launch(wn_cuda_of(step->backend), wn_grid(blocks, WARPS * WN_WARP), "append_rows",
              decode ? append_rows<true> : append_rows<false>, wn_rows_of(step), cells, index,
              queries ? *queries : wn_queries{}, prepared, first);
}

void wn_cuda_append_kv(const wn_step *step, const wn_append_kv_op *op) {
    wn_append(step, op, NULL, NULL, NULL);
}

void wn_cuda_append_index(const wn_step *step, const wn_append_index_op *op) {
    wn_append(step, NULL, op, NULL, NULL);
}
