/* Attention that reads only a row's own cells: a block for each row, cache head and split.
 *
 * The query heads that share a cache head are the rows of every tile. Of a batch of 64 cells, each of four warps scores
 * 16, and then sums a quarter of the columns over all 64. Keys and values have a buffer each, and one fills while the
 * other is used. Memory is the limit, so the block is small enough for three to share a multiprocessor. */
#include "backend/cuda/attend.cuh"

enum { WARPS = WN_BATCH_CELLS / WN_TILE, THREADS = WARPS * WN_WARP, KNOWN_PAGES = 64, PREFETCHED_BYTES = 16 << 20 };

template <int DIM, bool INT8> struct gather_memory {
    wn_stored_cells<WN_BATCH_CELLS, DIM, INT8> keys, values;
    union {
        wn_staged<WN_TILE, DIM> queries; /* until they are in registers */
        uint4 shares[WARPS][WN_WARP];    /* each warp's tile, as a left operand */
    };
    wn_cell cells[2][WN_BATCH_CELLS]; /* of this batch and the next */
    wn_address pages[KNOWN_PAGES];
    float4 by_warp[WN_TILE]; /* for each head, a value from each warp */
};

/* Always commits, so that the count of groups stays the same. */
template <typename S>
WN_DEVICE void fetch_batch(S &to, const wn_kv_layout &kv, size_t plane, const wn_cell *batch, bool wanted) {
    if (wanted) wn_fetch_cells<WN_BATCH_CELLS * 8 / THREADS>(to, {plane, kv.heads, (int)blockIdx.z}, batch);
    wn_copy_commit();
}

/* A thread follows one slot of every batch. A cell takes two loads, of its block's id and then of its page, and each
 * starts a whole batch before it is needed. */
struct finder {
    int slot, id;
    wn_cell cell; /* of the slot one batch earlier */
};

WN_DEVICE void find_next(finder &find, const wn_attention &attention, const wn_row &at, int row,
                         const wn_cell_list &list) {
    find.cell = wn_find_cell(at, wn_slot_position(attention, list, find.slot, find.id));
    find.slot += WN_BATCH_CELLS;
    find.id = wn_slot_block(attention, row, list, find.slot);
}

/* Tile rows past the group repeat its last head. */
template <bool INT8, int DIM>
WN_DEVICE void stage_queries(wn_staged<WN_TILE, DIM> &rows, const wn_attention &attention, const wn_prep &prep,
                             const wn_head &plan, int row) {
    wn_head heads[WN_TILE / WARPS];
#pragma unroll
    for (int i = 0; i < WN_TILE / WARPS; i++) {
        int head = blockIdx.z * attention.group + min(WARPS * i + wn_warp(), attention.group - 1);
        heads[i] = wn_load_head(prep, wn_query(attention.queries, row, head));
    }
#pragma unroll
    for (int i = 0; i < WN_TILE / WARPS; i++) {
        float values[WN_HEAD_SLOTS];
        wn_prepare_head(prep, plan, heads[i], values);
#pragma unroll
        for (int s = 0; s < DIM / WN_WARP; s++)
            wn_store1(wn_staged_value(rows, 0, WARPS * i + wn_warp(), WN_WARP * s + wn_query_column<INT8>(wn_lane())),
                      values[s]);
    }
}

/* The same from prepared ones, as a group of asynchronous copies. */
template <bool INT8, int DIM>
WN_DEVICE void fetch_queries(wn_staged<WN_TILE, DIM> &rows, const wn_attention &attention, int row) {
    enum { TAKERS = THREADS / WN_TILE, VALUES = INT8 ? 2 : 8 };
    int member = threadIdx.x / TAKERS, head = blockIdx.z * attention.group + min(member, attention.group - 1);
    const __half *from = attention.prepared + (row * attention.queries.heads + head) * DIM;
#pragma unroll
    for (int i = 0; i < DIM; i += TAKERS * VALUES) {
        int column = i + threadIdx.x % TAKERS * VALUES;
        __half *to = wn_staged_value(rows, 0, member, wn_query_column<INT8>(column));
        if constexpr (INT8)
            wn_copy_word_async(to, from + column);
        else
            wn_copy_async(to, from + column);
    }
    wn_copy_commit();
}

/* Hands other warps a value for each of a lane's two heads. The four lanes that share those heads agree on it. */
WN_DEVICE void publish(float4 *by_warp, float upper, float lower) {
    int side = wn_lane() % 4;
    if (side < 2) ((float *)&by_warp[wn_sum_row(2 * side)])[wn_warp()] = side ? lower : upper;
}

template <int DIM, bool INT8>
WN_DEVICE void score_cells(gather_memory<DIM, INT8> *shared, const uint32_t queries[][4], const wn_cell *cells,
                           float scale, float scores[WN_TILE_SUMS]) {
    float dots[2][WN_TILE_SUMS] = {}; /* two chains, so that products need not wait for one another */
#pragma unroll
    for (int pair = 0; pair < DIM / WN_TILE / 2; pair++) {
        uint32_t keys[2][4];
        wn_load_keys(keys, shared->keys, wn_warp(), pair);
        wn_multiply_tiles(dots[0], queries[2 * pair], keys[0]);
        wn_multiply_tiles(dots[1], queries[2 * pair + 1], keys[1]);
    }
    float most[2] = {WN_NO_SCORE, WN_NO_SCORE};
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e++) {
        scores[e] = cells[wn_warp() * WN_TILE + wn_sum_column(e)].valid ? (dots[0][e] + dots[1][e]) * scale : -INFINITY;
        most[wn_sum_side(e)] = fmaxf(most[wn_sum_side(e)], scores[e]);
    }
    publish(shared->by_warp, wn_warp_max<4>(most[0]), wn_warp_max<4>(most[1]));
}

/* The running softmax of a lane's two heads. `total` covers the lane's own cells only. */
template <int DIM> struct running {
    enum { TILES = DIM / WN_TILE / WARPS };
    float most[2], total[2], sums[TILES][WN_TILE_SUMS];
};

template <int DIM, bool INT8>
WN_DEVICE void share_out(gather_memory<DIM, INT8> *shared, running<DIM> &run, float scores[WN_TILE_SUMS]) {
    float shrink[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float4 each = shared->by_warp[wn_sum_row(2 * side)];
        float most = fmaxf(run.most[side], fmaxf(fmaxf(each.x, each.y), fmaxf(each.z, each.w)));
        shrink[side] = wn_exp2(run.most[side] - most);
        run.most[side] = most;
        run.total[side] *= shrink[side];
    }
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e++) {
        int side = wn_sum_side(e);
        run.total[side] += scores[e] = wn_exp2(scores[e] - run.most[side]);
#pragma unroll
        for (int n = 0; n < run.TILES; n++) run.sums[n][e] *= shrink[side];
    }
    uint32_t words[4];
    wn_round_tile(words, scores);
    shared->shares[wn_warp()][wn_lane()] = {words[0], words[1], words[2], words[3]};
}

template <int DIM, bool INT8> WN_DEVICE void sum_values(gather_memory<DIM, INT8> *shared, running<DIM> &run) {
#pragma unroll
    for (int tile = 0; tile < WARPS; tile++) {
        uint4 words = shared->shares[tile][wn_lane()];
        uint32_t shares[4] = {words.x, words.y, words.z, words.w}, values[running<DIM>::TILES][4];
        wn_load_values(values, shared->values, tile, wn_warp() * run.TILES);
#pragma unroll
        for (int n = 0; n < run.TILES; n++) wn_multiply_tiles(run.sums[n], shares, values[n]);
    }
}

template <int DIM, bool INT8>
WN_DEVICE void write_result(gather_memory<DIM, INT8> *shared, const running<DIM> &run, const wn_attention &attention,
                            int row) {
    publish(shared->by_warp, wn_warp_sum<4>(run.total[0]), wn_warp_sum<4>(run.total[1]));
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int member = wn_sum_row(2 * side), head = blockIdx.z * attention.group + member,
            column = wn_warp() * DIM / WARPS;
        if (member >= attention.group) continue;
        float4 each = shared->by_warp[member];
        float total = (each.x + each.y) + (each.z + each.w);
        if (!attention.splits) {
            wn_write_tiles<running<DIM>::TILES>(attention, row, head, column, run.sums, side, total);
            continue;
        }
        size_t split = wn_split_index(attention, row, head, blockIdx.y);
        if (column + wn_sum_column(0) == 0) attention.measures[split] = {run.most[side], total};
        float2 *out = (float2 *)(attention.sums + split * DIM + column + wn_sum_column(0));
#pragma unroll
        for (int i = 0; i < 2 * run.TILES; i++) {
            const float *pair = &run.sums[i / 2][i % 2 * 4 + 2 * side];
            out[4 * i] = {pair[0], pair[1]};
        }
    }
}

/* While the step's sequences are short, the blocks of a run's first row bring all their cells into L2. */
template <int DIM, bool INT8>
WN_DEVICE void prefetch_cells(const wn_attention &attention, const wn_row &at, int splits) {
    enum { LINE = 128, BYTES = DIM * (INT8 ? 1 : 2), LINES = WN_CEIL_DIV(BYTES, LINE) };
    const wn_rows &rows = attention.queries.rows;
    const wn_kv_layout &kv = attention.kv;
    int runs = rows.count - rows.table[rows.count - 1].behind; /* at most */
    if (at.behind || at.position > PREFETCHED_BYTES / (2 * BYTES) / (kv.heads * runs)) return;
    for (int i = blockIdx.y * THREADS + threadIdx.x; i < at.position * LINES; i += splits * THREADS) {
        wn_cell cell = {wn_row_page(&at, i / LINES), i / LINES};
        wn_prefetch_line(wn_cell_data<DIM, INT8>({kv.keys, kv.heads, (int)blockIdx.z}, cell) + i % LINES * LINE);
        wn_prefetch_line(wn_cell_data<DIM, INT8>({kv.values, kv.heads, (int)blockIdx.z}, cell) + i % LINES * LINE);
    }
}

/* Cache heads are the grid's slowest axis, so that L2 has to hold one of them at a time. A block of a SPLIT row has
 * little to do, and prepares all that it can before its inputs are there. */
template <int DIM, bool INT8, bool SPLIT>
static __global__ void __launch_bounds__(THREADS, 3) attend_gathered(wn_attention attention) {
    gather_memory<DIM, INT8> *shared = wn_shared_as<gather_memory<DIM, INT8>>();
    const wn_kv_layout &kv = attention.kv;
    if (!SPLIT) attention.splits = 0;
    int row = attention.first_row + blockIdx.x;
    wn_row at = attention.queries.rows.table[row];
    if (!SPLIT && attention.pooled) {
        wn_await_inputs();
        if (attention.pooled[blockIdx.x / attention.team_rows]) return;
    }
    wn_cell_list list = wn_list_cells(attention, at.position);
    int start = blockIdx.y * list.split_slots, end = min(start + list.split_slots, list.count);
    if (start >= end) return;
    if constexpr (SPLIT) {
        if (!wn_keep_pages(at, shared->pages) && threadIdx.x * 8 * WN_PAGE_TOKENS <= at.position)
            wn_prefetch_line((const wn_address *)wn_pointer(at.pages) + threadIdx.x * 8);
        __syncthreads();
        prefetch_cells<DIM, INT8>(attention, at, list.splits);
    }
    wn_prep prep = attention.queries.prep;
    prep.dim = DIM;
    wn_head plan = SPLIT ? wn_head{} : wn_plan_head(prep, at.position);
    if (SPLIT) wn_release_next();
    wn_kernel_begin();

    finder find = {start + (int)threadIdx.x % WN_BATCH_CELLS};
    find.id = wn_slot_block(attention, row, list, find.slot);
    if (SPLIT) fetch_queries<INT8>(shared->queries, attention, row);
    find_next(find, attention, at, row, list);
    if (threadIdx.x < WN_BATCH_CELLS) shared->cells[0][threadIdx.x] = find.cell;
    __syncthreads();
    fetch_batch(shared->keys, kv, kv.keys, shared->cells[0], true);
    fetch_batch(shared->values, kv, kv.values, shared->cells[0], true);
    if constexpr (SPLIT)
        wn_copy_wait<2>();
    else
        stage_queries<INT8>(shared->queries, attention, prep, plan, row);
    __syncthreads();
    uint32_t queries[DIM / WN_TILE][4];
#pragma unroll
    for (int s = 0; s < DIM / WN_TILE; s++) wn_load_left(queries[s], shared->queries, 0, s);

    running<DIM> run = {{WN_NO_SCORE, WN_NO_SCORE}};
    if (start + WN_BATCH_CELLS < end) find_next(find, attention, at, row, list);
    for (int next = start + WN_BATCH_CELLS, batch = 0; next - WN_BATCH_CELLS < end;
         next += WN_BATCH_CELLS, batch ^= 1) {
        wn_cell *coming = shared->cells[batch ^ 1];
        if (threadIdx.x < WN_BATCH_CELLS) {
            coming[threadIdx.x] = find.cell;
            if (next + WN_BATCH_CELLS < end) find_next(find, attention, at, row, list);
        }
        float scores[WN_TILE_SUMS];
        wn_copy_wait<1>();
        __syncthreads();
        score_cells(shared, queries, shared->cells[batch], attention.scale, scores);
        __syncthreads();
        fetch_batch(shared->keys, kv, kv.keys, coming, next < end);
        share_out(shared, run, scores);
        wn_copy_wait<1>();
        __syncthreads();
        sum_values(shared, run);
        __syncthreads();
        fetch_batch(shared->values, kv, kv.values, coming, next < end);
    }
#pragma unroll
    for (int n = 0; INT8 && n < run.TILES; n++) wn_order_sums(run.sums[n]);
    write_result(shared, run, attention, row);
}

template <int DIM, bool INT8> static void launch(wn_cuda *cuda, const wn_attention *attention) {
    dim3 blocks(attention->queries.rows.count - attention->first_row, WN_MAX(attention->splits, 1),
                attention->kv.heads);
    wn_launch(cuda, wn_grid(blocks, THREADS, sizeof(gather_memory<DIM, INT8>)), "attend_gathered",
              attention->splits ? attend_gathered<DIM, INT8, true> : attend_gathered<DIM, INT8, false>, *attention);
}

void wn_attend_gathered(wn_cuda *cuda, const wn_attention *attention) {
    WN_FOR_CACHE(launch, attention->kv)(cuda, attention);
}
