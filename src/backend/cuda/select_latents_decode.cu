/* A decode step's index scores over latent keys, in one kernel: every block prepares its row's queries for itself. Four
 * warps take 64 keys at a time, and a short row's keys go to as many blocks as they can. */
#include "backend/cuda/select_latents.cuh"

enum {
    WARPS = WN_INDEX_HEADS / WN_WARP_QUERIES,
    THREADS = WARPS * WN_WARP,
    TEAM_WARPS = 4,
    TEAM_KEYS = TEAM_WARPS * WN_TILE,
};

struct row_memory {
    wn_staged_queries queries;
    float weights[WN_INDEX_HEADS];
};

template <bool PACKED, bool WARPGROUPS>
static __global__ void __launch_bounds__(THREADS, 2) score_latent_row(wn_latent_scoring job) {
    constexpr bool together = WARPGROUPS && WN_WARPGROUPS_EXIST;
    row_memory *shared = wn_shared_as<row_memory>();
    wn_release_next();
    int row = blockIdx.y, visible = wn_visible_blocks(job.part, row), own = wn_warp() % TEAM_WARPS * WN_TILE;
    if (visible <= job.part.unscored || blockIdx.x * TEAM_KEYS >= visible) {
        if (blockIdx.x == 0) wn_await_inputs();
        return;
    }
    wn_row at = job.part.rows.table[row];
    int start = (blockIdx.x + wn_uniform(wn_warp() / TEAM_WARPS) * gridDim.x) * TEAM_KEYS,
        apart = gridDim.x * WARPS * WN_TILE;
    for (int key = start + own + wn_lane() / 2; key < visible && key < start + 4 * apart; key += apart)
        wn_prefetch_line(wn_index_row<PACKED>(job.keys, at, key) + wn_lane() % 2 * WN_INDEX_DIM / (PACKED ? 2 : 1));
    wn_query_turns turns = wn_find_turns(job, at.position);
    const uint8_t *stored[2];
    for (int k = 0; k < 2; k++) stored[k] = wn_lane_key<PACKED>(job.keys, at, start + own, k, visible);
    wn_await_inputs();

    wn_raw_query raw = wn_load_query(job, row);
    wn_stored_quarter<PACKED> quarters[2] = {wn_load_quarter<PACKED>(stored[0]), wn_load_quarter<PACKED>(stored[1])};
    float weight = threadIdx.x < job.heads ? job.weights[(size_t)row * job.heads + threadIdx.x] : 0;
    uint32_t pairs[WN_QUARTER_PAIRS];
    wn_make_query(job, turns, raw, pairs);
    wn_stage_query(shared->queries, pairs);
    if (threadIdx.x < WN_INDEX_HEADS) shared->weights[threadIdx.x] = weight;
    if constexpr (together) wn_publish_staged();
    __syncthreads();

#pragma unroll 1
    for (int first = start; first < visible; first += apart) {
        uint32_t keys[1][WN_INDEX_DIM / WN_TILE][4];
        for (int k = 0; k < 2; k++) {
            wn_place_key(keys[0], k, quarters[k]);
            if (first + apart < visible)
                quarters[k] =
                    wn_load_quarter<PACKED>(wn_lane_key<PACKED>(job.keys, at, first + apart + own, k, visible));
        }
        float2 share;
        wn_score_tiles<together, 1>(keys, shared->queries, shared->weights, &share);
        float half = wn_trade_scores(share.x, share.y, 1), score = wn_trade_scores(half, half, 2);
        if (wn_scored_key() < WN_TILE)
            job.part.scores[(size_t)row * job.part.stride + first + own + wn_scored_key()] = score;
    }
}

void wn_score_in_decode(wn_cuda *cuda, const wn_latent_scoring *job, int widest) {
    int rows = job->part.rows.count;
    dim3 blocks(wn_striding_blocks(cuda, rows, WN_CEIL_DIV(widest, TEAM_KEYS), rows > 2 ? 2 : 1), rows);
    bool together = cuda->warpgroup_scores;
    auto packed = together ? score_latent_row<true, true> : score_latent_row<true, false>;
    auto plain = together ? score_latent_row<false, true> : score_latent_row<false, false>;
    wn_launch(cuda, wn_grid(blocks, THREADS, sizeof(row_memory)), "score_latent_row",
              job->keys.format.storage == WN_LATENT_PACKED ? packed : plain, *job);
}
