/* Attention for a prompt's rows together, which sweep the cache from its start and share every staged cell.
 *
 * Each query head of each row is a "query". A warp keeps 16 of one cache head in registers with their sums. Rows that
 * list blocks get a mask first: early in a sequence they list so much of it that sharing beats gathering.
 *
 * A turn of the loop scores one stretch of cells and sums the values of the stretch before, and then takes the softmax.
 * Half of the warps run half a turn late, so that one half's softmax falls beside the other's products. */
#include "backend/cuda/attend.cuh"
#include "backend/cuda/warpgroup.cuh"

enum { WARPS = 8, THREADS = WARPS * WN_WARP, BLOCK_QUERIES = WARPS * WN_TILE, STAGES = 3, MASK_THREADS = 128 };

struct sweep {
    int rows, first_position;
    const __half *queries;
    uint32_t *masks; /* [rows][words], or none for all cells up to a row's own */
    int words;
};

/* A block for each row. */
static __global__ void __launch_bounds__(MASK_THREADS) make_masks(wn_attention attention, sweep job) {
    uint32_t *mask = wn_shared_as<uint32_t>();
    int row = blockIdx.x, position = job.first_position + row;
    wn_cell_list list = wn_list_cells(attention, position);
    for (int i = threadIdx.x; i < job.words; i += MASK_THREADS) mask[i] = 0;
    __syncthreads();
    wn_kernel_begin();
#pragma unroll 4
    for (int slot = threadIdx.x; slot < list.count; slot += MASK_THREADS) {
        int cell = wn_slot_position(attention, list, slot, wn_slot_block(attention, row, list, slot));
        if (cell >= 0 && cell <= position) atomicOr(&mask[cell / 32], 1u << cell % 32);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < job.words; i += MASK_THREADS) job.masks[(size_t)row * job.words + i] = mask[i];
}

/* Which of the 32 cells from `first` on a row attends to. */
WN_DEVICE uint32_t mask_word(const sweep &job, int row, int first) {
    if (job.masks) return job.masks[(size_t)row * job.words + first / 32];
    return __funnelshift_lc(~0u, 0, max(job.first_position + row + 1 - first, 0));
}

/* The widest heads leave few registers for scores. */
WN_INLINE constexpr int stage_cells(int dim) {
    return dim == 256 ? 32 : 64;
}

/* What one turn needs. */
template <int DIM> struct stage { wn_staged<stage_cells(DIM), DIM> keys, values; };

/* A stretch lies within one page. Cells past position `last` may be unwritten. */
template <int DIM, bool INT8>
WN_DEVICE void stage_stretch(wn_staged<stage_cells(DIM), DIM> &to, int heads, size_t plane, const wn_row &at, int first,
                             int last) {
    enum { APART = THREADS / 8, COUNT = stage_cells(DIM) / APART };
    const uint8_t *page = wn_row_page(&at, max(min(first, last), 0));
    wn_cell cells[COUNT];
#pragma unroll
    for (int c = 0; c < COUNT; c++) {
        int position = first + c * APART + threadIdx.x / 8;
        cells[c] = {page, position, position >= 0 && position <= last};
    }
    if constexpr (INT8)
        wn_widen_cells(to, {plane, heads, (int)blockIdx.x}, cells);
    else
        wn_copy_cells<DIM, false>(to, {plane, heads, (int)blockIdx.x}, cells);
}

template <int DIM, bool INT8>
WN_DEVICE void fill_stage(stage<DIM> *stages, const wn_kv_layout &kv, const wn_row &at, int turn, int last) {
    int first = turn * stage_cells(DIM), before = first - stage_cells(DIM);
    if (before <= last) {
        stage_stretch<DIM, INT8>(stages[turn % STAGES].keys, kv.heads, kv.keys, at, first, last);
        stage_stretch<DIM, INT8>(stages[turn % STAGES].values, kv.heads, kv.values, at, before, last);
    }
    wn_copy_commit();
}

/* The running softmax of a lane's two queries. `total` covers the lane's own cells only. */
template <int DIM> struct running {
    enum { TILES = stage_cells(DIM) / WN_TILE, DIM_TILES = DIM / WN_TILE };
    uint32_t queries[DIM_TILES][4];
    uint32_t shares[TILES][4]; /* of the cells whose values are not in the sums yet */
    float dots[TILES][WN_TILE_SUMS];
    float most[2], total[2], sums[DIM_TILES][WN_TILE_SUMS];
};

/* Turns dot products into shares, and says by how much earlier ones shrink. `masks` has a word for each two tiles. */
template <int DIM>
WN_DEVICE void share_out(running<DIM> &run, const uint32_t masks[][2], float scale, float shrink[2]) {
    float most[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) {
        int tile = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS, side = wn_sum_side(e);
        uint32_t bit = 1u << (tile % 2 * WN_TILE + e % 2 + e / 4 * 8);
        if (!(masks[tile / 2][side] >> wn_sum_column(0) & bit)) run.dots[tile][e] = -INFINITY;
        most[side] = fmaxf(most[side], run.dots[tile][e]);
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
        /* Shares of up to 2^slack are as good as any, so the sums seldom need scaling. */
        const float slack = 6;
        float found = wn_warp_max<4>(most[side]) * scale;
        most[side] = found > run.most[side] + slack ? found : run.most[side];
        shrink[side] = wn_exp2(run.most[side] - most[side]);
        run.most[side] = most[side];
        run.total[side] *= shrink[side];
    }
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) {
        float *dot = &run.dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS];
        run.total[wn_sum_side(i)] += *dot = wn_exp2(fmaf(*dot, scale, -most[wn_sum_side(i)]));
    }
}

template <int DIM> WN_DEVICE void end_turn(running<DIM> &run, const float shrink[2]) {
#pragma unroll
    for (int tile = 0; tile < run.TILES; tile++) wn_round_tile(run.shares[tile], run.dots[tile]);
    if (__all_sync(WN_ALL_LANES, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < run.DIM_TILES * WN_TILE_SUMS; i++)
        run.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] *= shrink[wn_sum_side(i)];
}

/* A turn's products, by each warp alone. */
template <int DIM> WN_DEVICE void multiply(running<DIM> &run, stage<DIM> &cells) {
    uint32_t operand[4];
#pragma unroll
    for (int i = 0; i < run.TILES * run.DIM_TILES; i++) {
        wn_load_right(operand, cells.values, i / run.DIM_TILES, i % run.DIM_TILES);
        wn_multiply_tiles(run.sums[i % run.DIM_TILES], run.shares[i / run.DIM_TILES], operand);
    }
#pragma unroll
    for (int i = 0; i < run.TILES * WN_TILE_SUMS; i++) run.dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS] = 0;
#pragma unroll
    for (int i = 0; i < run.DIM_TILES * run.TILES; i++) {
        wn_load_transposed(operand, cells.keys, i % run.TILES, i / run.TILES);
        wn_multiply_tiles(run.dots[i % run.TILES], run.queries[i / run.TILES], operand);
    }
}

/* The same by each four warps together. */
template <int DIM> WN_DEVICE void multiply_together(running<DIM> &run, stage<DIM> &cells) {
    static_assert(DIM == 256, "two tiles of cells, and four lines");
    uint64_t keys = wn_describe_staged(cells.keys), values = wn_describe_staged(cells.values);
    wn_pin_sums(run.sums);
    wn_begin_products();
#pragma unroll
    for (int s = 0; s < run.DIM_TILES; s++) {
        wn_start_two_transposed(run.dots, run.queries[s], keys + wn_tile_distance(cells.keys, 0, s), s > 0);
        int tile = s / 8, n = s / 2 % 4 * 4; /* these go between those, which wait for one another */
        if (s % 2) wn_start_four(run.sums + n, run.shares[tile], values + wn_tile_distance(cells.values, tile, n));
    }
    wn_end_products();
    wn_pin_sums(run.dots);
    wn_pin_sums(run.sums);
}

/* Every warp calls this once for each turn. After it that turn's stage is full, and the one before is free. */
template <bool TOGETHER> WN_DEVICE void await_stage(void) {
    wn_copy_wait<STAGES - 2>();
    if constexpr (TOGETHER) wn_publish_staged();
    wn_meet<THREADS>();
}

/* The last rows have the most cells, so their blocks go first. */
WN_DEVICE int first_query_of_block(void) {
    return (gridDim.y - 1 - blockIdx.y) * BLOCK_QUERIES;
}

WN_DEVICE int query_of_lane(int side) {
    return first_query_of_block() + wn_warp() * WN_TILE + wn_sum_row(2 * side);
}

WN_DEVICE int head_of_lane(const wn_attention &attention, int side) {
    return blockIdx.x * attention.group + query_of_lane(side) % attention.group;
}

template <int DIM>
WN_DEVICE void load_queries(running<DIM> &run, const wn_attention &attention, const sweep &job, const int rows[2]) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        size_t head = (size_t)rows[side] * attention.queries.heads + head_of_lane(attention, side);
        const uint32_t *pairs = (const uint32_t *)(job.queries + head * DIM + wn_sum_column(0));
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) run.queries[i / 2][i % 2 * 2 + side] = pairs[4 * i];
    }
}

/* A block for each cache head and 128 of its queries. */
template <int DIM, bool INT8, bool WARPGROUPS = false>
static __global__ void __launch_bounds__(THREADS, DIM == 64 ? 2 : 1) attend_swept(wn_attention attention, sweep job) {
    enum { CELLS = stage_cells(DIM), WORDS = CELLS / 32 };
    constexpr bool together = WARPGROUPS && WN_WARPGROUPS_EXIST;
    stage<DIM> *stages = wn_shared_as<stage<DIM>>();
    int group = attention.group, last_row = job.rows - 1;
    int rows[2] = {min(query_of_lane(0) / group, last_row), min(query_of_lane(1) / group, last_row)};
    int last = job.first_position + min((first_query_of_block() + BLOCK_QUERIES - 1) / group, last_row);
    const wn_row at = {.pages = attention.queries.rows.table[0].pages};
    wn_kernel_begin();
    for (int turn = 0; turn < STAGES - 1; turn++) fill_stage<DIM, INT8>(stages, attention.kv, at, turn, last);
    running<DIM> run = {};
    run.most[0] = run.most[1] = WN_NO_SCORE;
    load_queries(run, attention, job, rows);

    bool late = wn_warp() >= WARPS / 2;
    if (late) await_stage<together>(), fill_stage<DIM, INT8>(stages, attention.kv, at, STAGES - 1, last);
    for (int turn = 0; (turn - 1) * CELLS <= last; turn++) {
        if (!late) await_stage<together>();
        uint32_t masks[WORDS][2];
#pragma unroll
        for (int i = 0; i < 2 * WORDS; i++)
            masks[i / 2][i % 2] = turn * CELLS <= last ? mask_word(job, rows[i % 2], turn * CELLS + i / 2 * 32) : 0;
        if constexpr (together)
            multiply_together(run, stages[turn % STAGES]);
        else
            multiply(run, stages[turn % STAGES]);
        if (late) await_stage<together>();
        fill_stage<DIM, INT8>(stages, attention.kv, at, turn + late + STAGES - 1, last);
        float shrink[2];
        share_out(run, masks, attention.scale, shrink);
        end_turn(run, shrink);
    }
    if (!late) await_stage<together>();
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float total = wn_warp_sum<4>(run.total[side]);
        if (query_of_lane(side) / group <= last_row)
            wn_write_tiles<DIM / WN_TILE>(attention, rows[side], head_of_lane(attention, side), 0, run.sums, side,
                                          total);
    }
}

static bool takes_warpgroups(const wn_cuda *cuda, const wn_attention *attention) {
    return cuda->warpgroup_attention && attention->kv.dim == 256;
}

int wn_sweep_advantage(const wn_cuda *cuda, const wn_attention *attention) {
    if (attention->kv.type == WN_CACHE_INT8) return 2; /* half the bytes to gather, and no less to do in a sweep */
    return takes_warpgroups(cuda, attention) ? 4 : 3;
}

void wn_attend_swept(wn_cuda *cuda, const wn_attention *attention, int rows, int first_position, __half *queries,
                     uint32_t *masks) {
    sweep job = {rows, first_position, queries, attention->top ? masks : NULL, wn_mask_words(first_position + rows)};
    wn_prepare_queries(cuda, &attention->queries, rows, queries);
    if (job.masks)
        WN_LAUNCH(cuda, wn_grid(rows, MASK_THREADS, job.words * sizeof(uint32_t)), make_masks, *attention, job);
    int dim = attention->kv.dim;
    size_t stage_bytes = sizeof(__half) * 2 * stage_cells(dim) * dim;
    dim3 blocks(attention->kv.heads, WN_CEIL_DIV(rows * attention->group, BLOCK_QUERIES));
    auto kernel = WN_FOR_CACHE(attend_swept, attention->kv);
    if (takes_warpgroups(cuda, attention))
        kernel = attention->kv.type == WN_CACHE_INT8 ? attend_swept<256, true, true> : attend_swept<256, false, true>;
    wn_launch(cuda, wn_grid(blocks, THREADS, STAGES * stage_bytes), "attend_swept", kernel, *attention, job);
}
