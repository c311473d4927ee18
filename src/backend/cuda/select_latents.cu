/* Index scores of many weighted heads over latent keys.
 *
 * On tensor cores a block keeps 256 keys in registers, as left operands, while the queries of row after row pass
 * through shared memory. A row's heads are the product's columns, so a lane sums over them by itself. f16 holds FP4
 * values exactly. A lane takes 32 adjacent values of a key, which share a scale, and queries are laid out to match. */
#include "backend/cuda/latent/rows.cuh"
#include "backend/cuda/select.cuh"
#include "backend/cuda/warpgroup.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WN_WARP,
    HEADS = 64, /* the shape that tensor cores take; fewer heads are padded */
    DIM = 128,
    SLOTS = DIM / WN_SLOT_VALUES,
    HEAD_TILES = HEADS / WN_TILE,
    DIM_TILES = DIM / WN_TILE,
    KEY_TILES = 4,
    WARP_KEYS = KEY_TILES * WN_TILE,
    BLOCK_KEYS = WARPS * WARP_KEYS,
    STAGES = 3,
    HEADS_A_WARP = 4,
};

typedef wn_staged<HEADS, DIM> staged_queries;

/* A part of a step. */
struct latent_job {
    wn_selection part;
    wn_latent_layout keys;
    const float *q, *weights, *frequencies;
    int heads;
    void *prepared; /* for each row, staged_queries or float [heads][dim] */
};

/* ---- Any shape, in float32 ---- */

/* A warp for each row and head. */
static __global__ void __launch_bounds__(THREADS) prepare_plainly(latent_job job) {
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
static __global__ void __launch_bounds__(THREADS) score_plainly(latent_job job) {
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

/* A warp for each row and a few heads. Pair p of a query goes where the lane that has it of a key will want it. */
static __global__ void __launch_bounds__(THREADS) prepare_tiles(latent_job job) {
    wn_latent_format format = job.keys.format;
    format.dim = DIM;
    int row = wn_grid_warp() / (HEADS / HEADS_A_WARP), first = wn_grid_warp() % (HEADS / HEADS_A_WARP) * HEADS_A_WARP;
    wn_latent<SLOTS> turns = wn_latent_turns<SLOTS>(format, job.frequencies, job.part.rows.table[row].position);
    wn_latent<SLOTS> queries[HEADS_A_WARP] = {};
    wn_kernel_begin();
#pragma unroll
    for (int h = 0; h < HEADS_A_WARP; h++) {
        if (first + h < job.heads)
            queries[h] = wn_read_latent<SLOTS>(job.q + ((size_t)row * job.heads + first + h) * DIM, DIM);
    }
#pragma unroll
    for (int h = 0; h < HEADS_A_WARP; h++) {
        wn_rotate_latent(format, turns, queries[h]);
        wn_round_latent(format, queries[h]);
#pragma unroll
        for (int s = 0; s < SLOTS; s++) {
            int column = wn_slot_pair(s) % 16 * 8 + wn_slot_pair(s) / 16 * 2;
            *(uint32_t *)wn_staged_value(((staged_queries *)job.prepared)[row], 0, first + h, column) =
                wn_pack_f16(queries[h].pairs[s].x, queries[h].pairs[s].y);
        }
    }
}

/* A byte's two E2M1 codes times a scale. Moved into place in an f16, a code is 2^-14 of its value. */
WN_DEVICE uint32_t widen_fp4(uint32_t byte, __half2 scale) {
    uint32_t spread = byte * 0x1001, bits = (spread & 0x70007) << 9 | (spread & 0x80008) << 12;
    __half2 values = __hmul2(__hmul2(*(const __half2 *)&bits, __float2half2_rn(0x1p14f)), scale);
    return *(const uint32_t *)&values;
}

/* Row g + 8 * side of tile n is key 16 n + 2 g + side of the warp's. */
WN_DEVICE void load_keys(uint32_t keys[KEY_TILES][DIM_TILES][4], const wn_latent_layout &layout, const wn_row &at,
                         int first, int visible) {
    const uint8_t *stored[2 * KEY_TILES];
    int quarter = wn_lane() % 4;
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++)
        stored[k] = wn_latent_row(&layout, &at, min(first + k / 2 * WN_TILE + wn_lane() / 4 * 2 + k % 2, visible - 1));
    if (layout.format.storage == WN_LATENT_F16) {
#pragma unroll
        for (int i = 0; i < 2 * KEY_TILES * 16; i++)
            keys[i / 32][i % 16 / 2][i % 2 * 2 + i / 16 % 2] =
                ((const uint32_t *)stored[i / 16])[16 * quarter + i % 16];
        return;
    }
    uint4 codes[2 * KEY_TILES];
    uint32_t scales[2 * KEY_TILES];
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++)
        codes[k] = ((const uint4 *)stored[k])[quarter], scales[k] = stored[k][DIM / 2 + quarter];
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++) {
        uint32_t words[4] = {codes[k].x, codes[k].y, codes[k].z, codes[k].w};
        __half2 scale = __float2half2_rn(wn_scale_value(scales[k]));
#pragma unroll
        for (int p = 0; p < 16; p++)
            keys[k / 2][p / 2][p % 2 * 2 + k % 2] = widen_fp4(__byte_perm(words[p / 4], 0, 0x4440 + p % 4), scale);
    }
}

struct scoring_memory {
    staged_queries queries[STAGES];
    float weights[STAGES][HEADS];
};

WN_DEVICE void fetch_row(scoring_memory *shared, const latent_job &job, int row, int end) {
    const uint4 *from = (const uint4 *)((const staged_queries *)job.prepared + row) + threadIdx.x;
    if (row < end) {
#pragma unroll
        for (unsigned i = 0; i < sizeof(staged_queries) / sizeof(uint4); i += THREADS)
            wn_copy_async((uint4 *)&shared->queries[row % STAGES] + threadIdx.x + i, from + i);
        if (threadIdx.x < job.heads)
            wn_copy_word_async(&shared->weights[row % STAGES][threadIdx.x],
                               job.weights + (size_t)row * job.heads + threadIdx.x);
    }
    wn_copy_commit();
}

/* dots[n] = tile n of these two tiles of keys, times all heads. */
template <bool TOGETHER>
WN_DEVICE void multiply(float (&dots)[2][HEAD_TILES][WN_TILE_SUMS], const uint32_t keys[][DIM_TILES][4],
                        staged_queries &queries) {
    if constexpr (TOGETHER) {
        uint64_t right = wn_describe_staged(queries);
        wn_begin_products();
#pragma unroll
        for (int i = 0; i < 2 * DIM_TILES; i++)
            wn_start_four<true>(dots[i % 2], keys[i % 2][i / 2], right + wn_tile_distance(queries, 0, i / 2), i >= 2);
        wn_end_products();
        wn_pin_sums(dots[0]), wn_pin_sums(dots[1]);
    } else {
        memset(dots, 0, sizeof dots);
#pragma unroll
        for (int i = 0; i < DIM_TILES * HEAD_TILES; i++) {
            uint32_t right[4];
            wn_load_transposed(right, queries, i % HEAD_TILES, i / HEAD_TILES);
            wn_multiply_tiles(dots[0][i % HEAD_TILES], keys[0][i / HEAD_TILES], right);
            wn_multiply_tiles(dots[1][i % HEAD_TILES], keys[1][i / HEAD_TILES], right);
        }
    }
}

/* Of two lanes `step` apart, the lower gets the total of their `low`, and the other that of their `high`. */
WN_DEVICE float2 trade(float2 low, float2 high, int step) {
    float2 kept = wn_lane() & step ? high : low, given = wn_lane() & step ? low : high;
    return {kept.x + __shfl_xor_sync(WN_ALL_LANES, given.x, step),
            kept.y + __shfl_xor_sync(WN_ALL_LANES, given.y, step)};
}

/* One row's scores for keys 16 t + 2 g and the next. */
template <bool TOGETHER>
WN_DEVICE float2 score_keys(const uint32_t keys[KEY_TILES][DIM_TILES][4], staged_queries &queries,
                            const float *weights) {
    float2 pairs[KEY_TILES / 2];
#pragma unroll
    for (int half = 0; half < KEY_TILES / 2; half++) {
        float dots[2][HEAD_TILES][WN_TILE_SUMS], sums[2][2] = {};
        multiply<TOGETHER>(dots, keys + 2 * half, queries);
#pragma unroll
        for (int i = 0; i < HEAD_TILES * WN_TILE_SUMS; i++) {
            int tile = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS, side = wn_sum_side(e);
            float2 two = *(const float2 *)(weights + tile * WN_TILE + wn_sum_column(e & ~1));
            for (int n = 0; n < 2; n++)
                sums[n][side] = fmaf(e % 2 ? two.y : two.x, fmaxf(dots[n][tile][e], 0), sums[n][side]);
        }
        pairs[half] = trade({sums[0][0], sums[0][1]}, {sums[1][0], sums[1][1]}, 1);
    }
    return trade(pairs[0], pairs[1], 2);
}

/* Blocks stride over the keys, each for `block_rows` rows of one sequence. */
template <bool WARPGROUPS>
static __global__ void __launch_bounds__(THREADS, 2) score_tiles(latent_job job, int block_rows) {
    constexpr bool together = WARPGROUPS && WN_WARPGROUPS_EXIST;
    scoring_memory *shared = wn_shared_as<scoring_memory>();
    int first_row = blockIdx.y * block_rows, end = min(first_row + block_rows, job.part.rows.count);
    int visible = wn_visible_blocks(job.part, end - 1);
    if (visible <= job.part.unscored || blockIdx.x * BLOCK_KEYS >= visible) {
        if (blockIdx.x == 0) wn_kernel_begin();
        return;
    }
    wn_row at = job.part.rows.table[end - 1];
    for (int i = 0; threadIdx.x >= job.heads && threadIdx.x < HEADS && i < STAGES; i++)
        shared->weights[i][threadIdx.x] = 0;
    for (int i = threadIdx.x; i < BLOCK_KEYS; i += THREADS)
        wn_prefetch_line(wn_latent_row(&job.keys, &at, min((int)blockIdx.x * BLOCK_KEYS + i, visible - 1)));
    wn_kernel_begin();

    for (int start = blockIdx.x * BLOCK_KEYS; start < visible; start += gridDim.x * BLOCK_KEYS) {
        int first = start + wn_warp() * WARP_KEYS;
        for (int i = 0; i < STAGES - 1; i++) fetch_row(shared, job, first_row + i, end);
        uint32_t keys[KEY_TILES][DIM_TILES][4];
        load_keys(keys, job.keys, at, first, visible);
        for (int row = first_row; row < end; row++) {
            wn_copy_wait<STAGES - 2>();
            if constexpr (together) wn_publish_staged();
            __syncthreads();
            fetch_row(shared, job, row + STAGES - 1, end);
            float2 scores = score_keys<together>(keys, shared->queries[row % STAGES], shared->weights[row % STAGES]);
            float *out = job.part.scores + (size_t)row * job.part.stride + first;
            if (first < visible) *(float2 *)(out + wn_lane() % 4 * WN_TILE + wn_lane() / 4 * 2) = scores;
        }
        __syncthreads();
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
    int rows = part->rows.count, turns = WN_CEIL_DIV(widest, BLOCK_KEYS);
    latent_job job = {.part = *part,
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
    bool prompt = whole->step->kind == WN_STEP_PROMPT;
    int block_rows = prompt ? WN_SCORE_TILE : 1;
    dim3 blocks(prompt ? turns : wn_striding_blocks(cuda, rows, turns, 2), WN_CEIL_DIV(rows, block_rows));
    WN_LAUNCH(cuda, wn_grid(rows * HEADS / HEADS_A_WARP / WARPS, THREADS), prepare_tiles, job);
    wn_launch(cuda, wn_grid(blocks, THREADS, sizeof(scoring_memory)), "score_tiles",
              cuda->warpgroup_scores ? score_tiles<true> : score_tiles<false>, job, block_rows);
}

void wn_cuda_select_latents(const wn_step *caller, const wn_select_latents_op *op) {
    const wn_latent_format *format = &op->keys.format;
    wn_step step = *caller;
    bool narrow =
        format->storage == WN_LATENT_F16 || (format->storage == WN_LATENT_PACKED && format->rounding == WN_ROUND_FP4);
    scoring job = {&step, op,
                   wn_cuda_of(step.backend)->tiled_scores && narrow && format->dim == DIM && op->heads <= HEADS};
    job.prepared = wn_scratch_take(
        &step, step.rows * (job.tiled ? sizeof(staged_queries) : sizeof(float) * op->heads * format->dim));
    wn_select(&step, op->keys.block, op->top, op->blocks, op->scores, score, &job);
}
