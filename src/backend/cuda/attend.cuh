/* What the attention kernels share. Scores are in powers of two throughout. */
#ifndef WN_BACKEND_CUDA_ATTEND_CUH
#define WN_BACKEND_CUDA_ATTEND_CUH

#include "backend/cuda/cells.cuh"
#include "backend/cuda/heads.cuh"

/* A row's cells are taken in batches of this many. When a step has few rows, each row's batches are dealt in order to
 * at most WN_MOST_SPLITS "splits", whose partial results a second kernel merges. */
enum { WN_BATCH_CELLS = 64, WN_MOST_SPLITS = 64 };

/* Where a running maximum starts. It is finite, so that a batch with no valid cell gives zeros and no NaN. */
#define WN_NO_SCORE (-1e30f)

/* wn_attend_op as kernels see it. */
struct wn_attention {
    wn_queries queries;
    wn_kv_layout kv;
    int group; /* query heads to a cache head */
    bool gated;
    float scale;
    const int32_t *blocks;
    int top, block;
    int most_splits; /* of any row, whatever the context */
    float *out;
    bool narrow;           /* `out` gets bf16, from wn_write_tiles */
    int first_row;         /* earlier rows are another kernel's */
    const int32_t *pooled; /* optional; so is each team of rows from there on whose entry is not 0 */
    int team_rows;

    const __half *prepared; /* [rows][heads][dim], for split rows on tensor cores */
    int splits;             /* the most that any row has, or 0 if rows are not split */
    float *sums;            /* [rows][heads][splits][dim] */
    float2 *measures;       /* [rows][heads][splits]: the greatest score, and the total of shares relative to it */
};

/* A row's cells as slots: those of its listed blocks, then its tail. It depends on the position alone. */
struct wn_cell_list {
    int listed, tail, count; /* slots from blocks, the tail's first position, all slots */
    int split_slots, splits;
};

WN_DEVICE wn_cell_list wn_list_cells(const wn_attention &attention, int position) {
    wn_cell_list list = {};
    if (attention.top) {
        int visible = (position + 1) / attention.block;
        list.listed = WN_MIN(visible, attention.top) * attention.block;
        list.tail = visible * attention.block;
    }
    list.count = list.listed + position + 1 - list.tail;
    int batches = WN_CEIL_DIV(list.count, WN_BATCH_CELLS);
    list.split_slots = WN_BATCH_CELLS * (attention.splits ? WN_CEIL_DIV(batches, attention.most_splits) : batches);
    list.splits = WN_CEIL_DIV(list.count, list.split_slots);
    return list;
}

/* The id of the block that a slot falls in, if it falls in one. */
WN_DEVICE int wn_slot_block(const wn_attention &attention, int row, const wn_cell_list &list, int slot) {
    return list.listed ? attention.blocks[(size_t)row * attention.top + min(slot, list.listed - 1) / attention.block]
                       : 0;
}

/* Negative for padding, and past the row's own for a slot past the list's end. */
WN_DEVICE int wn_slot_position(const wn_attention &attention, const wn_cell_list &list, int slot, int id) {
    return slot < list.listed ? max(id, -1) * attention.block + slot % attention.block : list.tail + slot - list.listed;
}

WN_DEVICE wn_cell wn_find_cell(const wn_row &at, int position) {
    int clamped = min(max(position, 0), at.position);
    return {wn_row_page(&at, clamped), clamped, clamped == position};
}

/* Where a split's partial result is, in units of one. */
WN_DEVICE size_t wn_split_index(const wn_attention &attention, int row, int head, int split) {
    return ((size_t)row * attention.queries.heads + head) * attention.splits + split;
}

/* A head's gates, before their sigmoid, if it has any. */
WN_DEVICE const float *wn_gates(const wn_attention &attention, int row, int head) {
    return wn_query(attention.queries, row, head) + attention.kv.dim;
}

WN_DEVICE float *wn_result(const wn_attention &attention, int row, int head) {
    return attention.out + ((size_t)row * attention.queries.heads + head) * attention.kv.dim;
}

/* Writes TILES tiles of a result, from `column` on, for one of a lane's two rows. Gates and results pass through L2
 * once, and are marked so as not to push cells out of it. */
template <int TILES>
WN_DEVICE void wn_write_tiles(const wn_attention &attention, int row, int head, int column,
                              const float sums[TILES][WN_TILE_SUMS], int side, float total) {
    const float2 *gates = (const float2 *)(wn_gates(attention, row, head) + column + wn_sum_column(0));
    float2 *out = (float2 *)(wn_result(attention, row, head) + column + wn_sum_column(0)), opened[2 * TILES];
    float factor = 1 / total;
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) opened[i] = {INFINITY, INFINITY};
    if (attention.gated) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) opened[i] = __ldcs(gates + 4 * i);
    }
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        const float *pair = &sums[i / 2][i % 2 * 4 + 2 * side];
        opened[i] = {pair[0] * factor * wn_sigmoid(opened[i].x), pair[1] * factor * wn_sigmoid(opened[i].y)};
    }
    if (attention.narrow) {
        uint32_t *pairs = (uint32_t *)attention.out + (out - (float2 *)attention.out);
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) __stcs(pairs + 4 * i, wn_pack_bf16(opened[i].x, opened[i].y));
    } else {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) __stcs(out + 4 * i, opened[i]);
    }
}

/* ---- The kernels on tensor cores, for f16 and int8 caches ---- */

/* The instance of a template on <DIM, INT8> for a cache whose heads wn_tiles_fit. */
#define WN_FOR_DIM(kernel, dim, int8) \
    ((dim) == 64 ? kernel<64, int8> : (dim) == 128 ? kernel<128, int8> : kernel<256, int8>)
#define WN_FOR_CACHE(kernel, kv) \
    ((kv).type == WN_CACHE_INT8 ? WN_FOR_DIM(kernel, (kv).dim, true) : WN_FOR_DIM(kernel, (kv).dim, false))

static inline bool wn_tiles_fit(const wn_attention *attention) {
    int dim = attention->kv.dim;
    return attention->kv.type != WN_CACHE_F32 && (dim == 64 || dim == 128 || dim == 256) && attention->group <= WN_TILE;
}

/* Each row from `first_row` on gathers its own cells. */
void wn_attend_gathered(wn_cuda *cuda, const wn_attention *attention);

/* The first `rows` rows of a prompt sweep the whole cache together. The caller provides scratch for their queries,
 * [rows][heads][dim], and if they list blocks for wn_mask_words of each. */
void wn_attend_swept(wn_cuda *cuda, const wn_attention *attention, int rows, int first_position, __half *queries,
                     uint32_t *masks);

/* Of a prompt's rows from `first_row` on, those that choose like their neighbours, which it marks in `pooled`. The
 * caller provides scratch for all rows' queries, and wn_pooling_bytes more. */
bool wn_pools_fit(const wn_cuda *cuda, const wn_attention *attention);
size_t wn_pooling_bytes(const wn_attention *attention, int rows);
void wn_attend_pooled(wn_cuda *cuda, wn_attention *attention, int first_position, __half *queries, void *scratch);

/* How many cells a row sweeps in the time that it gathers one. */
int wn_sweep_advantage(const wn_cuda *cuda, const wn_attention *attention);

/* A bit for each cell, in whole batches. */
WN_INLINE int wn_mask_words(int cells) {
    return WN_ROUND_UP(cells, WN_BATCH_CELLS) / 32;
}

#endif
