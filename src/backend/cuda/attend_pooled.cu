/* Attention for a few neighbouring rows of a prompt, a "team", over the pool of blocks that any of them chose.
 *
 * Neighbours mostly choose alike. Then the pool is not much larger than one row's list, and it is read once for all of
 * them, each with a mask. A team whose pool is too large to pay is left to gather. Hopper only: a block is one
 * warpgroup, and two share a multiprocessor. */
#include "backend/cuda/sweep.cuh"

enum {
    DIM = 256,
    BLOCK = 4, /* cells */
    THREADS = 4 * WN_WARP,
    TEAM_QUERIES = 4 * WN_TILE,
    MOST_TEAM_ROWS = 8,
    CELLS = wn_stretch_cells(DIM),
    STRETCH_BLOCKS = CELLS / BLOCK,
    MOST_TOP = 512,
    MOST_POOL = 13 * MOST_TOP / 4,
    MOST_VISIBLE = 1 << 18,
    PLAN_THREADS = 256,
};

struct team_plan {
    int32_t pool[MOST_POOL];                                    /* ascending */
    uint32_t masks[MOST_TEAM_ROWS][MOST_POOL / STRETCH_BLOCKS]; /* a bit for each cell of the pool */
};

struct pooling {
    int first_position, team_rows;
    int limit;      /* the largest pool that pays for a whole team */
    int32_t *sizes; /* of each team's pool, or 0 if it gathers */
    team_plan *plans;
    __half *queries;
};

/* ---- Planning: a block for each team ---- */

/* A thread's share of the blocks that a team's rows take: some of each row's list, and with the last the row's tail. */
struct entries {
    enum { LISTED = MOST_TOP / PLAN_THREADS, EACH = LISTED + 1, COUNT = MOST_TEAM_ROWS * EACH };
    int ids[COUNT]; /* negative for none */
};

WN_DEVICE entries load_entries(const wn_attention &attention, int first, int rows, int position) {
    entries own;
#pragma unroll
    for (int e = 0; e < own.COUNT; e++) {
        int row = e / own.EACH, i = e % own.EACH * PLAN_THREADS + threadIdx.x;
        if (e % own.EACH < own.LISTED)
            own.ids[e] =
                row < rows && i < attention.top ? attention.blocks[(size_t)(first + row) * attention.top + i] : -1;
    }
#pragma unroll
    for (int e = 0; e < own.COUNT; e++) {
        int row = e / own.EACH, seen = position + row + 1;
        if (e % own.EACH == own.LISTED)
            own.ids[e] = threadIdx.x == 0 && row < rows && seen % BLOCK ? seen / BLOCK : -1;
        else if (own.ids[e] >= seen / BLOCK)
            own.ids[e] = -1;
    }
    return own;
}

/* Sets each word's `y` to the number of bits in the `x` of those before it, and returns the total. */
WN_DEVICE int rank_words(uint2 *words, int count) {
    int own = WN_CEIL_DIV(count, PLAN_THREADS), first = own * threadIdx.x, end = min(first + own, count), sum = 0;
    for (int i = first; i < end; i++) sum += __popc(words[i].x);
    unsigned total, rank = wn_block_scan<PLAN_THREADS>(sum, &total);
    for (int i = first; i < end; i++) words[i].y = rank, rank += __popc(words[i].x);
    __syncthreads();
    return (int)total;
}

/* Writes the pool, and each row's mask over it. `position` is the first row's. */
WN_DEVICE void write_plan(team_plan *plan, const entries &own, const uint2 *words, int rows, int position) {
    enum { WORDS = MOST_POOL / STRETCH_BLOCKS };
    __shared__ uint32_t masks[MOST_TEAM_ROWS * WORDS];
    for (int i = threadIdx.x; i < rows * WORDS; i += PLAN_THREADS) masks[i] = 0;
    __syncthreads();
#pragma unroll
    for (int e = 0; e < own.COUNT; e++) {
        int row = e / own.EACH, id = own.ids[e];
        if (id < 0) continue;
        int rank = (int)words[id / 32].y + __popc(words[id / 32].x & ((1u << id % 32) - 1));
        uint32_t cells = (1u << min(position + row + 1 - id * BLOCK, (int)BLOCK)) - 1;
        plan->pool[rank] = id;
        atomicOr(&masks[row * WORDS + rank / STRETCH_BLOCKS], cells << rank % STRETCH_BLOCKS * BLOCK);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < rows * WORDS; i += PLAN_THREADS) plan->masks[i / WORDS][i % WORDS] = masks[i];
}

/* A team that pools also gets its queries prepared. */
static __global__ void __launch_bounds__(PLAN_THREADS, 2) plan_teams(wn_attention attention, pooling job) {
    enum { HEADS_A_WARP = 3 };
    uint2 *words = wn_shared_as<uint2>(); /* a bit for each block, and ranks */
    int first = attention.first_row + blockIdx.x * job.team_rows,
        rows = min(job.team_rows, attention.queries.rows.count - first);
    int position = job.first_position + first, count = (position + rows) / BLOCK / 32 + 1;
    wn_kernel_begin();
    entries own = load_entries(attention, first, rows, position);
    for (int i = threadIdx.x; i < count; i += PLAN_THREADS) words[i].x = 0;
    __syncthreads();
#pragma unroll
    for (int e = 0; e < own.COUNT; e++) {
        if (own.ids[e] >= 0) atomicOr(&words[own.ids[e] / 32].x, 1u << own.ids[e] % 32);
    }
    __syncthreads();
    int size = rank_words(words, count);
    bool pays = size * job.team_rows <= job.limit * rows;
    if (threadIdx.x == 0) job.sizes[blockIdx.x] = pays ? size : 0;
    if (!pays) return;

    write_plan(job.plans + blockIdx.x, own, words, rows, position);
    for (int row = 0; row < rows; row++) {
        wn_head turn = wn_plan_head(attention.queries.prep, position + row);
        for (int head = wn_warp() * HEADS_A_WARP; head < attention.queries.heads;
             head += PLAN_THREADS / WN_WARP * HEADS_A_WARP)
            wn_write_queries<HEADS_A_WARP>(attention.queries, turn, first + row, head, job.queries);
    }
}

/* ---- Attending: a block for each team and cache head ---- */

struct pool_memory {
    wn_sweep_stage<DIM> stages[WN_SWEEP_STAGES];
    int32_t pool[MOST_POOL];
};

/* `last` is the team's last row. */
WN_DEVICE void stage_stretch(wn_staged<CELLS, DIM> &to, wn_plane plane, const wn_row &last, const int32_t *pool,
                             int size, int stretch) {
    enum { APART = THREADS / 8, COUNT = CELLS / APART };
    wn_cell cells[COUNT];
#pragma unroll
    for (int c = 0; c < COUNT; c++) {
        int slot = c * APART + threadIdx.x / 8, rank = stretch * STRETCH_BLOCKS + slot / BLOCK,
            clamped = min(max(rank, 0), size - 1);
        cells[c] = wn_find_cell(last, pool[clamped] * BLOCK + slot % BLOCK);
        cells[c].valid &= rank == clamped;
    }
    wn_copy_cells<DIM, false>(to, plane, cells);
}

WN_DEVICE void fill_stage(pool_memory *shared, const wn_kv_layout &kv, const wn_row &last, int size, int turn) {
    wn_sweep_stage<DIM> &stage = shared->stages[turn % WN_SWEEP_STAGES];
    if ((turn - 1) * STRETCH_BLOCKS < size) {
        stage_stretch(stage.keys, {kv.keys, kv.heads, (int)blockIdx.y}, last, shared->pool, size, turn);
        stage_stretch(stage.values, {kv.values, kv.heads, (int)blockIdx.y}, last, shared->pool, size, turn - 1);
    }
    wn_copy_commit();
}

template <bool TOGETHER> WN_DEVICE void attend_to_pool(const wn_attention &attention, const pooling &job, int size) {
    pool_memory *shared = wn_shared_as<pool_memory>();
    const team_plan *plan = job.plans + blockIdx.x;
    int first = attention.first_row + blockIdx.x * job.team_rows,
        rows = min(job.team_rows, attention.queries.rows.count - first);
    wn_row last = attention.queries.rows.table[first + rows - 1];
    for (int i = threadIdx.x; i < size; i += THREADS) wn_copy_word_async(shared->pool + i, plan->pool + i);
    wn_copy_commit();
    wn_sweep_queries own = wn_queries_of_lane(attention, blockIdx.y, first, rows, 0);
    wn_sweep<DIM> run;
    wn_begin_sweep(run, attention, own, job.queries);
    wn_copy_wait<0>();
    __syncthreads();
    for (int turn = 0; turn < WN_SWEEP_STAGES - 1; turn++) fill_stage(shared, attention.kv, last, size, turn);

    for (int turn = 0; (turn - 1) * STRETCH_BLOCKS < size; turn++) {
        wn_await_stage<THREADS, TOGETHER>();
        uint32_t masks[1][2] = {};
        if (turn * STRETCH_BLOCKS < size)
            masks[0][0] = plan->masks[own.rows[0] - first][turn], masks[0][1] = plan->masks[own.rows[1] - first][turn];
        fill_stage(shared, attention.kv, last, size, turn + WN_SWEEP_STAGES - 1);
        wn_multiply_stage<TOGETHER>(run, shared->stages[turn % WN_SWEEP_STAGES]);
        wn_end_turn(run, masks, attention.scale);
    }
    wn_end_sweep(run, attention, wn_queries_of_lane(attention, blockIdx.y, first, rows, 0));
}

static __global__ void __launch_bounds__(THREADS, 2) attend_pooled(wn_attention attention, pooling job) {
    wn_kernel_begin();
    int size = job.sizes[blockIdx.x];
    if (size) attend_to_pool<WN_WARPGROUPS_EXIST>(attention, job, size);
}

bool wn_pools_fit(const wn_cuda *cuda, const wn_attention *attention) {
    return cuda->pooled_attention && cuda->warpgroup_attention && sizeof(pool_memory) <= cuda->shared_limit &&
           attention->kv.type == WN_CACHE_F16 && attention->kv.dim == DIM && attention->top &&
           attention->top <= MOST_TOP && attention->block == BLOCK && attention->group * MOST_TEAM_ROWS >= TEAM_QUERIES;
}

size_t wn_pooling_bytes(const wn_attention *attention, int rows) {
    return WN_CEIL_DIV(rows, TEAM_QUERIES / attention->group) * (sizeof(team_plan) + sizeof(int32_t));
}

void wn_attend_pooled(wn_cuda *cuda, wn_attention *attention, int first_position, __half *queries, void *scratch) {
    int end_position = first_position + attention->queries.rows.count;
    if (end_position / BLOCK > MOST_VISIBLE) return;
    pooling job = {first_position, TEAM_QUERIES / attention->group, MOST_POOL * attention->top / MOST_TOP};
    int teams = WN_CEIL_DIV(attention->queries.rows.count - attention->first_row, job.team_rows);
    job.plans = (team_plan *)scratch, job.sizes = (int32_t *)(job.plans + teams), job.queries = queries;
    WN_LAUNCH(cuda, wn_grid(teams, PLAN_THREADS, (end_position / BLOCK / 32 + 1) * sizeof(uint2)), plan_teams,
              *attention, job);
    WN_LAUNCH(cuda, wn_grid(dim3(teams, attention->kv.heads), THREADS, sizeof(pool_memory)), attend_pooled, *attention,
              job);
    attention->pooled = job.sizes, attention->team_rows = job.team_rows;
}
