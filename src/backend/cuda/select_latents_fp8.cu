/* A prompt's index scores over FP4 keys, on Hopper's FP8 units.
 *
 * Each key and query is scaled by the power of two that brings its largest value to 256 or 384. E4M3 then holds it
 * exactly, but for groups whose scale is under 2^-14 of the largest. A query's factor goes into its head's weight, and
 * a key's onto its score. A block keeps 384 keys in registers while the queries of row after row pass by, and weighs
 * one tile's products while the next tile's are made.
 *
 * The units' sums keep about 14 bits, and cut off the products of a group far smaller than another. After the
 * Walsh-Hadamard transform groups are seldom that unlike. Where they are, a second kernel sums each by itself, which is
 * exact. */
#include "backend/cuda/select_latents.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WN_WARP,
    HEADS = WN_INDEX_HEADS,
    HEAD_TILES = HEADS / WN_TILE,
    STEPS = WN_INDEX_DIM / 32,
    KEY_TILES = 6,
    WARP_KEYS = KEY_TILES * WN_TILE,
    BLOCK_KEYS = WARPS * WARP_KEYS,
    BLOCK_ROWS = WN_SCORE_TILE,
    STAGES = 4,
    SAFE_SPREAD = 6, /* of keys and queries together; about there, errors reach 2e-4 of the best score */
};

/* A row's. Two codes take the place of an f16 value. */
struct narrow_queries {
    wn_staged<HEADS, WN_INDEX_DIM / 2> codes;
    float weights[HEADS];
    float spread; /* the heads' mean, by their weights */
};

struct alignas(1024) stage : narrow_queries {};

#if WN_WARPGROUPS_EXIST
struct narrowing {
    float factor; /* what to multiply the codes by */
    float spread; /* from the least of the groups' largest values to the greatest, in powers of two */
};

/* Turns the f16 values that four lanes have of a key or query into codes. */
WN_DEVICE narrowing narrow_values(const uint32_t pairs[WN_QUARTER_PAIRS], uint32_t words[WN_QUARTER_PAIRS / 2]) {
    float most = 0x1p-24f, least = INFINITY;
#pragma unroll
    for (int group = 0; group < STEPS; group++) {
        const __half2 *own = (const __half2 *)pairs + 4 * group;
        __half2 both = __hmax2(__hmax2(__habs2(own[0]), __habs2(own[1])), __hmax2(__habs2(own[2]), __habs2(own[3])));
        float largest = wn_warp_max<4>(__half2float(__hmax(both.x, both.y)));
        most = fmaxf(most, largest), least = fminf(least, largest);
    }
    float power = __uint_as_float(__float_as_uint(most) & 0x7f800000);
    float factor = fmaxf(power * 0x1p-8f, 0x1p-15f); /* so that f16 holds its inverse */
    __half2 inverse = __float2half2_rn(__uint_as_float(2 * __float_as_uint(1) - __float_as_uint(factor)));
#pragma unroll
    for (int p = 0; p < WN_QUARTER_PAIRS; p++) {
        __half2 scaled = __hmul2(*(const __half2 *)&pairs[p], inverse);
        uint16_t codes;
        asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(codes) : "r"(*(const uint32_t *)&scaled));
        words[p / 2] = p % 2 ? words[p / 2] | (uint32_t)codes << 16 : codes;
    }
    return {factor, __log2f(most) - __log2f(fmaxf(least, 0x1p-24f))};
}

/* A lane's keys as left operands, and the factors of those whose scores it ends up with. */
struct narrow_keys {
    uint32_t codes[KEY_TILES][STEPS][4];
    float factors[KEY_TILES / 2];
    float spread; /* the greatest */
};

template <bool PACKED>
WN_DEVICE void load_keys(narrow_keys &keys, const wn_latent_layout &layout, const wn_row &at, int first, int visible) {
#pragma unroll
    for (int k = 0; k < 2 * KEY_TILES; k++) {
        wn_stored_quarter<PACKED> quarter = wn_load_quarter<PACKED>(wn_lane_key<PACKED>(layout, at, first, k, visible));
        uint32_t pairs[WN_QUARTER_PAIRS], words[WN_QUARTER_PAIRS / 2];
        wn_widen_quarter(quarter, pairs);
        narrowing key = narrow_values(pairs, words);
        if (k % 4 == wn_lane() % 4) keys.factors[k / 4] = key.factor;
        keys.spread = k ? fmaxf(keys.spread, key.spread) : key.spread;
#pragma unroll
        for (int w = 0; w < 2 * STEPS; w++) keys.codes[k / 2][w / 2][w % 2 * 2 + k % 2] = words[w];
    }
}

WN_DEVICE void fetch_row(stage *stages, const wn_latent_scoring &job, int row, int end) {
    enum { PIECES = sizeof stages->codes / sizeof(uint4), WEIGHT_PIECES = sizeof stages->weights / sizeof(uint4) };
    const uint4 *from = (const uint4 *)((const narrow_queries *)job.prepared + row) + threadIdx.x;
    uint4 *to = (uint4 *)&stages[row % STAGES] + threadIdx.x;
    if (row < end) {
#pragma unroll
        for (int i = 0; i < PIECES; i += THREADS) wn_copy_async(to + i, from + i);
        if (threadIdx.x < WEIGHT_PIECES) wn_copy_async(to + PIECES, from + PIECES);
    }
    wn_copy_commit();
}

WN_DEVICE void start_tile(float (&dots)[HEAD_TILES][WN_TILE_SUMS], const uint32_t keys[STEPS][4],
                          const narrow_queries &queries) {
    uint64_t right = wn_describe_staged(queries.codes);
    wn_begin_products();
#pragma unroll
    for (int s = 0; s < STEPS; s++)
        wn_start_four_fp8(dots, keys[s], right + wn_tile_distance(queries.codes, 0, s), s > 0);
    wn_commit_products();
}

WN_DEVICE void multiply_by_groups(float (&dots)[HEAD_TILES][WN_TILE_SUMS], const uint32_t keys[STEPS][4],
                                  const narrow_queries &queries) {
    memset(dots, 0, sizeof dots);
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        float part[HEAD_TILES][WN_TILE_SUMS] = {};
        wn_pin_sums(part);
        wn_begin_products();
        wn_start_four_fp8(part, keys[s], wn_describe_staged(queries.codes) + wn_tile_distance(queries.codes, 0, s),
                          true);
        wn_end_products();
        wn_pin_sums(part);
#pragma unroll
        for (int i = 0; i < HEAD_TILES * WN_TILE_SUMS; i++)
            dots[i / WN_TILE_SUMS][i % WN_TILE_SUMS] += part[i / WN_TILE_SUMS][i % WN_TILE_SUMS];
    }
}

/* Writes the scores of those of a warp's keys that are among the first `wanted`, 32 at a time. Each tile has sums of
 * its own: where a product reuses some, ptxas 13.0 can move reads of the old ones past it. */
template <bool BY_GROUPS>
WN_DEVICE void score_row(const narrow_keys &keys, const narrow_queries &queries, float *scores, int wanted) {
    float dots[KEY_TILES][HEAD_TILES][WN_TILE_SUMS], halves[2];
    float2 weights[2 * HEAD_TILES], share;
    if (!BY_GROUPS) start_tile(dots[0], keys.codes[0], queries);
#pragma unroll
    for (int i = 0; i < 2 * HEAD_TILES; i++) weights[i] = *(const float2 *)&queries.weights[8 * i + wn_sum_column(0)];
#pragma unroll
    for (int n = 0; n < KEY_TILES; n++) {
        if (BY_GROUPS) {
            multiply_by_groups(dots[n], keys.codes[n], queries);
        } else if (n + 1 < KEY_TILES) {
            start_tile(dots[n + 1], keys.codes[n + 1], queries);
            wn_await_products<1>();
        } else {
            wn_await_products<0>();
        }
        wn_pin_sums(dots[n]);
        wn_weigh_heads<1, 1>(dots + n, weights, &share);
        halves[n % 2] = wn_trade_scores(share.x, share.y, 1);
        if (n % 2 == 0) continue;
        float score = wn_trade_scores(halves[0], halves[1], 2) * keys.factors[n / 2];
        if (n / 2 * 2 * WN_TILE < wanted) scores[n / 2 * 2 * WN_TILE + wn_scored_key()] = score;
    }
}
#endif

/* A block for each row. */
static __global__ void __launch_bounds__(WN_QUERY_THREADS) narrow_rows(wn_latent_scoring job) {
#if WN_WARPGROUPS_EXIST
    int row = blockIdx.x, head = threadIdx.x / 4;
    narrow_queries *out = (narrow_queries *)job.prepared + row;
    wn_query_turns turns = wn_find_turns(job, job.part.rows.table[row].position);
    uint32_t pairs[WN_QUARTER_PAIRS], words[WN_QUARTER_PAIRS / 2];
    wn_kernel_begin();
    wn_make_query(job, turns, wn_load_query(job, row), pairs);
    narrowing query = narrow_values(pairs, words);
    float weight = head < job.heads ? job.weights[(size_t)row * job.heads + head] * query.factor : 0;
    out->weights[head] = weight;
    out->spread = wn_block_sum(fabsf(weight) * query.spread) / wn_block_sum(fabsf(weight));
    wn_stage_query(out->codes, words);
#endif
}

/* A block for each span of keys and tile of rows. Where the first kernel's must be made again BY_GROUPS, it leaves a
 * NaN as its first score. */
template <bool PACKED, bool BY_GROUPS>
static __global__ void __launch_bounds__(THREADS, 2) score_narrowly(wn_latent_scoring job) {
#if WN_WARPGROUPS_EXIST
    stage *stages = wn_shared_as<stage>();
    int first_row = blockIdx.y * BLOCK_ROWS, end = min(first_row + BLOCK_ROWS, job.part.rows.count);
    int visible = wn_visible_blocks(job.part, end - 1), first = wn_grid_warp() * WARP_KEYS;
    wn_row at = job.part.rows.table[end - 1];
    wn_kernel_begin();
    if (visible <= job.part.unscored || blockIdx.x * BLOCK_KEYS >= visible) return;
    float *mark = job.part.scores + (size_t)first_row * job.part.stride + blockIdx.x * BLOCK_KEYS;
    if (BY_GROUPS && !__syncthreads_or(isnan(*mark))) return;

    for (int i = 0; i < STAGES - 1; i++) fetch_row(stages, job, first_row + i, end);
    narrow_keys keys;
    load_keys<PACKED>(keys, job.keys, at, first, visible);
    for (int row = first_row; row < end; row++) {
        wn_copy_wait<STAGES - 2>();
        wn_publish_staged();
        __syncthreads();
        fetch_row(stages, job, row + STAGES - 1, end);
        score_row<BY_GROUPS>(keys, stages[row % STAGES], job.part.scores + (size_t)row * job.part.stride + first,
                             visible - first);
    }
    if (BY_GROUPS) return;
    float spread = wn_block_max(keys.spread);
    if (spread + ((const narrow_queries *)job.prepared)[min(first_row + (int)threadIdx.x, end - 1)].spread >
        SAFE_SPREAD)
        *mark = NAN;
#endif
}

bool wn_has_fp8_scores(wn_cuda *cuda) {
    return wn_registers_of(cuda, score_narrowly<true, false>) > KEY_TILES * STEPS * 4;
}

void wn_score_in_fp8(wn_cuda *cuda, const wn_latent_scoring *job, int widest) {
    int rows = job->part.rows.count;
    dim3 blocks(WN_CEIL_DIV(widest, BLOCK_KEYS), WN_CEIL_DIV(rows, BLOCK_ROWS));
    WN_LAUNCH(cuda, wn_grid(rows, WN_QUERY_THREADS), narrow_rows, *job);
    wn_grid grid(blocks, THREADS, STAGES * sizeof(stage));
    bool packed = job->keys.format.storage == WN_LATENT_PACKED;
    wn_launch(cuda, grid, "score_narrowly", packed ? score_narrowly<true, false> : score_narrowly<false, false>, *job);
    wn_launch(cuda, grid, "score_narrowly", packed ? score_narrowly<true, true> : score_narrowly<false, true>, *job);
}
