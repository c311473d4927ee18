/* Index scores of many weighted heads over latent keys.
 *
 * In a prompt on tensor cores, a block keeps 256 keys in registers as f16, while the queries of row after row pass
 * through shared memory. */
#include "backend/cuda/select_latents.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WN_WARP,
    HEADS = WN_INDEX_HEADS,
    DIM = WN_INDEX_DIM,
    DIM_TILES = DIM / WN_TILE,
    KEY_TILES = 4,
    WARP_KEYS = KEY_TILES * WN_TILE,
    BLOCK_KEYS = WARPS * WARP_KEYS,
    STAGES = 3,
};

/* ---- Any shape, in float32 ---- */

/* A warp for each row and head. */
static __global__ void __launch_bounds__(THREADS) prepare_plainly(wn_latent_scoring job) {
    const wn_latent_format &format = job.keys.format;
    int row = wn_grid_warp() / job.heads;
    wn_kernel_begin();
    if (row >= job.part.rows.count) return;
    size_t at = (size_t)wn_grid_warp() * format.dim;
    wn_latent<> query = wn_read_latent(job.q + at, format.dim);
    wn_rotate_latent(format, wn_latent_turns(format, job.frequencies, job.part.rows.table[row].position), query);
    wn_round_latent(format, query);
    for (int s = 0; format.storage == WN_LATENT_F16 && s < WN_LATENT_SLOTS; s++)
        query.pairs[s] = wn_unpack_f16(wn_pack_f16(query.pairs[s].x, query.pairs[s].y));
    wn_write_latent(query, format.dim, (float *)job.prepared + at);
}

/* A warp for each key. */
static __global__ void __launch_bounds__(THREADS) score_plainly(wn_latent_scoring job) {
    int row = blockIdx.y, visible = wn_visible_blocks(job.part, row), dim = job.keys.format.dim;
    wn_row at = job.part.rows.table[row];
    wn_kernel_begin();
    if (visible <= job.part.unscored) return;
    for (int block = wn_grid_warp(); block < visible; block += gridDim.x * WARPS) {
        wn_latent<> key = wn_load_latent(job.keys.format, wn_latent_row(&job.keys, &at, block));
        float score = 0;
        for (size_t head = (size_t)row * job.heads; head < (size_t)(row + 1) * job.heads; head++) {
            float dot = wn_dot_latents(wn_read_latent((const float *)job.prepared + head * dim, dim), key);
            score = fmaf(job.weights[head], fmaxf(dot, 0), score);
        }
        if (wn_lane() == 0) job.part.scores[(size_t)row * job.part.stride + block] = score;
    }
}

/* ---- Tensor cores ---- */

/* A block for each row. */
static __global__ void __launch_bounds__(WN_QUERY_THREADS) prepare_tiles(wn_latent_scoring job) {
    wn_query_turns turns = wn_find_turns(job, job.part.rows.table[blockIdx.x].position);
    uint32_t pairs[WN_QUARTER_PAIRS];
    wn_kernel_begin();
    wn_make_query(job, turns, wn_load_query(job, blockIdx.x), pairs);
    wn_stage_query(((wn_staged_queries *)job.prepared)[blockIdx.x], pairs);
}

template <bool PACKED>
WN_DEVICE void load_keys(uint32_t keys[KEY_TILES][DIM_TILES][4], const wn_latent_layout &layout, const wn_row &at,
                         int first, int visible) {
    wn_stored_quarter<PACKED> quarters[2 * KEY_TILES];
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++)
        quarters[k] = wn_load_quarter<PACKED>(wn_lane_key<PACKED>(layout, at, first, k, visible));
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++) wn_place_key(keys[k / 2], k % 2, quarters[k]);
}

struct scoring_memory {
    wn_staged_queries queries[STAGES];
    float weights[STAGES][HEADS];
};

WN_DEVICE void fetch_row(scoring_memory *shared, const wn_latent_scoring &job, int row, int end) {
    const uint4 *from = (const uint4 *)((const wn_staged_queries *)job.prepared + row) + threadIdx.x;
    if (row < end) {
#pragma unroll
        for (unsigned i = 0; i < sizeof(wn_staged_queries) / sizeof(uint4); i += THREADS)
            wn_copy_async((uint4 *)&shared->queries[row % STAGES] + threadIdx.x + i, from + i);
        if (threadIdx.x < job.heads)
            wn_copy_word_async(&shared->weights[row % STAGES][threadIdx.x],
                               job.weights + (size_t)row * job.heads + threadIdx.x);
    }
    wn_copy_commit();
}

/* A block for each span of keys and tile of rows. */
template <bool WARPGROUPS> static __global__ void __launch_bounds__(THREADS, 2) score_tiles(wn_latent_scoring job) {
    constexpr bool together = WARPGROUPS && WN_WARPGROUPS_EXIST;
    scoring_memory *shared = wn_shared_as<scoring_memory>();
    int first_row = blockIdx.y * WN_SCORE_TILE, end = min(first_row + WN_SCORE_TILE, job.part.rows.count);
    int visible = wn_visible_blocks(job.part, end - 1), first = wn_grid_warp() * WARP_KEYS;
    wn_row at = job.part.rows.table[end - 1];
    wn_kernel_begin();
    if (visible <= job.part.unscored || blockIdx.x * BLOCK_KEYS >= visible) return;

    for (int i = 0; threadIdx.x >= job.heads && threadIdx.x < HEADS && i < STAGES; i++)
        shared->weights[i][threadIdx.x] = 0;
    for (int i = 0; i < STAGES - 1; i++) fetch_row(shared, job, first_row + i, end);
    uint32_t keys[KEY_TILES][DIM_TILES][4];
    if (job.keys.format.storage == WN_LATENT_PACKED)
        load_keys<true>(keys, job.keys, at, first, visible);
    else
        load_keys<false>(keys, job.keys, at, first, visible);
    for (int row = first_row; row < end; row++) {
        wn_copy_wait<STAGES - 2>();
        if constexpr (together) wn_publish_staged();
        __syncthreads();
        fetch_row(shared, job, row + STAGES - 1, end);
        float *out = job.part.scores + (size_t)row * job.part.stride + first + wn_scored_key();
#pragma unroll
        for (int n = 0; n < KEY_TILES; n += 2) {
            float2 shares[2];
            wn_score_tiles<together, 2>(keys + n, shared->queries[row % STAGES], shared->weights[row % STAGES], shares);
            float score = wn_trade_scores(wn_trade_scores(shares[0].x, shares[0].y, 1),
                                          wn_trade_scores(shares[1].x, shares[1].y, 1), 2);
            if (first < visible) out[n * WN_TILE] = score;
        }
    }
}

/* ---- The op ---- */

struct scoring {
    const wn_step *step;
    const wn_select_latents_op *op;
    bool tiled;
    void *prepared;
};

static void score(const void *context, const wn_selection *part, int first, int widest) {
    const scoring *whole = (const scoring *)context;
    const wn_select_latents_op *op = whole->op;
    wn_cuda *cuda = wn_cuda_of(whole->step->backend);
    size_t first_head = (size_t)first * op->heads;
    int rows = part->rows.count;
    wn_latent_scoring job = {.part = *part,
                             .keys = op->keys,
                             .q = wn_as<float>(op->q) + first_head * op->keys.format.dim,
                             .weights = wn_as<float>(op->weights) + first_head,
                             .frequencies = wn_as<float>(op->frequencies),
                             .heads = op->heads,
                             .prepared = whole->prepared};
    if (!whole->tiled) {
        WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(rows * op->heads, WARPS), THREADS), prepare_plainly, job);
        WN_LAUNCH(cuda, wn_grid(dim3(wn_striding_blocks(cuda, rows, widest, 8), rows), THREADS), score_plainly, job);
        return;
    }
    if (whole->step->kind == WN_STEP_DECODE) return wn_score_in_decode(cuda, &job, widest);
    if (cuda->fp8_scores && op->keys.format.rounding == WN_ROUND_FP4) return wn_score_in_fp8(cuda, &job, widest);
    dim3 blocks(WN_CEIL_DIV(widest, BLOCK_KEYS), WN_CEIL_DIV(rows, WN_SCORE_TILE));
    WN_LAUNCH(cuda, wn_grid(rows, WN_QUERY_THREADS), prepare_tiles, job);
    wn_launch(cuda, wn_grid(blocks, THREADS, sizeof(scoring_memory)), "score_tiles",
              cuda->warpgroup_scores ? score_tiles<true> : score_tiles<false>, job);
}

void wn_cuda_select_latents(const wn_step *caller, const wn_select_latents_op *op) {
    const wn_latent_format *format = &op->keys.format;
    wn_step step = *caller;
    bool fits = format->storage != WN_LATENT_F32 && format->rounding != WN_ROUND_FP8 && format->dim == DIM &&
                format->rotated == WN_INDEX_ROTATED && op->heads <= HEADS;
    scoring job = {&step, op, wn_cuda_of(step.backend)->tiled_scores && fits};
    job.prepared = wn_scratch_take(
        &step, step.rows * (job.tiled ? sizeof(wn_staged_queries) : sizeof(float) * op->heads * format->dim));
    wn_select(&step, op->keys.block, op->top, op->blocks, op->scores, score, &job);
}
