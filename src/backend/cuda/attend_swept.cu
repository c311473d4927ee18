/* Attention for a prompt's rows together, which sweep the cache from its start and share every staged cell.
 *
 * Each query head of each row is a "query". A warp keeps 16 of one cache head in registers with their sums. Rows that
 * list blocks get a mask first: early in a sequence they list so much of it that sharing beats gathering. */
#include "backend/cuda/attend.cuh"

enum { WARPS = 8, THREADS = WARPS * WN_WARP, BLOCK_QUERIES = WARPS * WN_TILE, MASK_THREADS = 128 };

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
        int cell = wn_slot_position(attention, row, list, slot);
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

template <int DIM> struct stage { wn_staged_row<DIM> keys[stage_cells(DIM)], values[stage_cells(DIM)]; };

/* A stage lies within one page. Cells past position `last` may be unwritten. */
template <int DIM, bool INT8>
WN_DEVICE void fill_stage(stage<DIM> *to, const wn_kv_layout &kv, const uint8_t *page, int first, int last) {
    enum { APART = THREADS / 8, COUNT = stage_cells(DIM) / APART };
    wn_cell cells[COUNT];
#pragma unroll
    for (int c = 0; c < COUNT; c++) {
        int position = first + c * APART + threadIdx.x / 8;
        cells[c] = {page, position, position <= last};
    }
    wn_stage_cells<DIM, INT8, COUNT>(to->keys, APART, cells, kv.heads, kv.keys, blockIdx.x);
    wn_stage_cells<DIM, INT8, COUNT>(to->values, APART, cells, kv.heads, kv.values, blockIdx.x);
    wn_copy_commit();
}

/* The running softmax of a lane's two queries. `total` covers the lane's own cells only. */
template <int DIM> struct running { float most[2], total[2], sums[DIM / WN_TILE][WN_TILE_SUMS]; };

/* Turns dot products into shares. `masks` has a word for each two tiles and side. */
template <int DIM, int TILES>
WN_DEVICE void share_out(running<DIM> &run, float dots[TILES][WN_TILE_SUMS], const uint32_t masks[][2], float scale) {
    float most[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < TILES * WN_TILE_SUMS; i++) {
        int tile = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS, side = wn_sum_side(e);
        uint32_t bit = 1u << (tile % 2 * WN_TILE + e % 2 + e / 4 * 8);
        if (!(masks[tile / 2][side] >> wn_sum_column(0) & bit)) dots[tile][e] = -INFINITY;
        most[side] = fmaxf(most[side], dots[tile][e]);
    }
    float shrink[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        most[side] = fmaxf(run.most[side], wn_warp_max<4>(most[side]) * scale);
        shrink[side] = wn_exp2(run.most[side] - most[side]);
        run.most[side] = most[side];
        run.total[side] *= shrink[side];
    }
    if (__any_sync(WN_ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
        for (int i = 0; i < DIM / WN_TILE * WN_TILE_SUMS; i++)
            run.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] *= shrink[wn_sum_side(i)];
    }
#pragma unroll
    for (int i = 0; i < TILES * WN_TILE_SUMS; i++) {
        float *dot = &dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS];
        run.total[wn_sum_side(i)] += *dot = wn_exp2(fmaf(*dot, scale, -most[wn_sum_side(i)]));
    }
}

template <int DIM>
WN_DEVICE void attend_to_stage(running<DIM> &run, stage<DIM> *cells, const uint32_t queries[][4],
                               const uint32_t masks[][2], float scale) {
    enum { TILES = stage_cells(DIM) / WN_TILE };
    float dots[TILES][WN_TILE_SUMS] = {};
    uint32_t shares[4], operand[4];
#pragma unroll
    for (int i = 0; i < DIM / WN_TILE * TILES; i++) {
        wn_load_transposed(operand, cells->keys, i % TILES, i / TILES);
        wn_multiply_tiles(dots[i % TILES], queries[i / TILES], operand);
    }
    share_out<DIM, TILES>(run, dots, masks, scale);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        wn_round_tile(shares, dots[tile]);
#pragma unroll
        for (int n = 0; n < DIM / WN_TILE; n++) {
            wn_load_right(operand, cells->values, tile, n);
            wn_multiply_tiles(run.sums[n], shares, operand);
        }
    }
}

/* The last rows have the most cells, so their blocks go first. */
WN_DEVICE int first_query_of_block(void) {
    return (gridDim.y - 1 - blockIdx.y) * BLOCK_QUERIES;
}

WN_DEVICE int query_of_lane(int side) {
    return first_query_of_block() + wn_warp() * WN_TILE + wn_sum_row(2 * side);
}

/* A block for each cache head and 128 of its queries. */
template <int DIM, bool INT8>
static __global__ void __launch_bounds__(THREADS, DIM == 64 ? 2 : 1) attend_swept(wn_attention attention, sweep job) {
    enum { CELLS = stage_cells(DIM), WORDS = CELLS / 32 };
    stage<DIM> *stages = wn_shared_as<stage<DIM>>();
    int group = attention.group, rows[2];
    int last = job.first_position + min((first_query_of_block() + BLOCK_QUERIES - 1) / group, job.rows - 1);
    const wn_row at = {.pages = attention.queries.rows.table[0].pages};
    wn_kernel_begin();
    fill_stage<DIM, INT8>(stages, attention.kv, wn_row_page(&at, 0), 0, last);

    uint32_t queries[DIM / WN_TILE][4];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        rows[side] = min(query_of_lane(side) / group, job.rows - 1);
        size_t head = (size_t)rows[side] * attention.queries.heads + blockIdx.x * group + query_of_lane(side) % group;
        const uint32_t *pairs = (const uint32_t *)(job.queries + head * DIM + wn_sum_column(0));
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) queries[i / 2][i % 2 * 2 + side] = pairs[4 * i];
    }

    running<DIM> run = {{WN_NO_SCORE, WN_NO_SCORE}};
    for (int first = 0; first <= last; first += CELLS) {
        const uint8_t *next_page = wn_row_page(&at, min(first + CELLS, last));
        uint32_t masks[WORDS][2];
#pragma unroll
        for (int i = 0; i < 2 * WORDS; i++) masks[i / 2][i % 2] = mask_word(job, rows[i % 2], first + i / 2 * 32);
        wn_copy_wait<0>();
        __syncthreads();
        int turn = first / CELLS & 1;
        if (first + CELLS <= last)
            fill_stage<DIM, INT8>(stages + (turn ^ 1), attention.kv, next_page, first + CELLS, last);
        attend_to_stage<DIM>(run, stages + turn, queries, masks, attention.scale);
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float total = wn_warp_sum<4>(run.total[side]);
        if (query_of_lane(side) / group < job.rows)
            wn_write_tiles<DIM / WN_TILE>(attention, rows[side], blockIdx.x * group + query_of_lane(side) % group, 0,
                                          run.sums, side, total);
    }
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
    wn_launch(cuda, wn_grid(blocks, THREADS, 2 * stage_bytes), "attend_swept",
              WN_FOR_CACHE(attend_swept, attention->kv), *attention, job);
}
