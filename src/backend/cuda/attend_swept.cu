/* Attention for a prompt's rows together, which sweep the cache from its start and share every staged cell.
 *
 * Rows that list blocks get a mask first: early in a sequence they list so much of it that sharing beats gathering.
 *
 * Half of the warps run half a turn late, so that one half's softmax falls beside the other's products. */
#include "backend/cuda/sweep.cuh"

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

/* A stretch lies within one page. Cells past position `last` may be unwritten. */
template <int DIM, bool INT8>
WN_DEVICE void stage_stretch(wn_staged<wn_stretch_cells(DIM), DIM> &to, int heads, size_t plane, const wn_row &at,
                             int first, int last) {
    enum { APART = THREADS / 8, COUNT = wn_stretch_cells(DIM) / APART };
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
WN_DEVICE void fill_stage(wn_sweep_stage<DIM> *stages, const wn_kv_layout &kv, const wn_row &at, int turn, int last) {
    int first = turn * wn_stretch_cells(DIM), before = first - wn_stretch_cells(DIM);
    if (before <= last) {
        stage_stretch<DIM, INT8>(stages[turn % WN_SWEEP_STAGES].keys, kv.heads, kv.keys, at, first, last);
        stage_stretch<DIM, INT8>(stages[turn % WN_SWEEP_STAGES].values, kv.heads, kv.values, at, before, last);
    }
    wn_copy_commit();
}

/* A block for each cache head and 128 of its queries. */
template <int DIM, bool INT8, bool WARPGROUPS = false>
static __global__ void __launch_bounds__(THREADS, DIM == 64 ? 2 : 1) attend_swept(wn_attention attention, sweep job) {
    enum { CELLS = wn_stretch_cells(DIM), WORDS = CELLS / 32 };
    constexpr bool together = WARPGROUPS && WN_WARPGROUPS_EXIST;
    wn_sweep_stage<DIM> *stages = wn_shared_as<wn_sweep_stage<DIM>>();
    int first_query = (gridDim.y - 1 - blockIdx.y) * BLOCK_QUERIES; /* the rows with the most cells go first */
    int last = job.first_position + min((first_query + BLOCK_QUERIES - 1) / attention.group, job.rows - 1);
    wn_sweep_queries own = wn_queries_of_lane(attention, blockIdx.x, 0, job.rows, first_query);
    const wn_row at = {.pages = attention.queries.rows.table[0].pages};
    wn_kernel_begin();
    for (int turn = 0; turn < WN_SWEEP_STAGES - 1; turn++) fill_stage<DIM, INT8>(stages, attention.kv, at, turn, last);
    wn_sweep<DIM> run;
    wn_begin_sweep(run, attention, own, job.queries);

    bool late = wn_warp() >= WARPS / 2;
    if (late)
        wn_await_stage<THREADS, together>(), fill_stage<DIM, INT8>(stages, attention.kv, at, WN_SWEEP_STAGES - 1, last);
    for (int turn = 0; (turn - 1) * CELLS <= last; turn++) {
        if (!late) wn_await_stage<THREADS, together>();
        uint32_t masks[WORDS][2];
#pragma unroll
        for (int i = 0; i < 2 * WORDS; i++)
            masks[i / 2][i % 2] = turn * CELLS <= last ? mask_word(job, own.rows[i % 2], turn * CELLS + i / 2 * 32) : 0;
        wn_multiply_stage<together>(run, stages[turn % WN_SWEEP_STAGES]);
        if (late) wn_await_stage<THREADS, together>();
        fill_stage<DIM, INT8>(stages, attention.kv, at, turn + late + WN_SWEEP_STAGES - 1, last);
        wn_end_turn(run, masks, attention.scale);
    }
    if (!late) wn_await_stage<THREADS, together>();
    wn_end_sweep(run, attention, wn_queries_of_lane(attention, blockIdx.x, 0, job.rows, first_query));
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
    size_t stage_bytes = sizeof(__half) * 2 * wn_stretch_cells(dim) * dim;
    dim3 blocks(attention->kv.heads, WN_CEIL_DIV(rows * attention->group, BLOCK_QUERIES));
    auto kernel = WN_FOR_CACHE(attend_swept, attention->kv);
    if (takes_warpgroups(cuda, attention))
        kernel = attention->kv.type == WN_CACHE_INT8 ? attend_swept<256, true, true> : attend_swept<256, false, true>;
    wn_launch(cuda, wn_grid(blocks, THREADS, WN_SWEEP_STAGES * stage_bytes), "attend_swept", kernel, *attention, job);
}
