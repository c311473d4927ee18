/* What the two kernels of a prompt's latent attention share. A block takes 64 heads of a token at a time.
 *
 * Each of eight warps keeps 16 heads and half of the 512 columns in registers, both of the queries and of the sums. So
 * shared memory holds little but latent rows, 32 to a batch. A lane has two heads, the "sides" of a tile, and so has
 * its partner in the other half. A lane of half h takes the softmax of side h: it gets its partner's part of those
 * scores, and hands back the shares.
 *
 * Rows come from a table of f16 values that is "woven": of each 16 columns, 4t to 4t + 3 lie at 2t, 2t + 1, 2t + 8 and
 * 2t + 9. Those are one lane's places in a tile, so lanes read queries and write results 16 bytes at a time. */
#ifndef WN_BACKEND_CUDA_LATENT_PROMPT_CUH
#define WN_BACKEND_CUDA_LATENT_PROMPT_CUH

#include "backend/cuda/latent/attend.cuh"
#include "backend/cuda/tiles.cuh"

enum {
    WN_PROMPT_HEADS = 64,
    WN_PROMPT_THREADS = 256,
    WN_PROMPT_BATCH = 32,
    WN_HALF_THREADS = WN_PROMPT_THREADS / 2,
    WN_HALF_WARPS = WN_HALF_THREADS / WN_WARP,
    WN_HALF_TILES = WN_LATENT_DIM / 2 / WN_TILE,
    WN_BATCH_TILES = WN_PROMPT_BATCH / WN_TILE,
    WN_LINE_VALUES = 64,
    WN_ROW_LINES = WN_LATENT_DIM / WN_LINE_VALUES,
};

struct wn_latent_prompt {
    wn_latent_attention attention;
    int first_position;
    __half *table;   /* the window.capacity - 1 tokens before the step, the step's own, and then the blocks */
    int first_block; /* in the table */
    int blocks;
};

void wn_attend_by_warpgroups(wn_cuda *cuda, const wn_latent_prompt *prompt);

typedef wn_staged<WN_PROMPT_BATCH, WN_LATENT_DIM> wn_latent_batch;

/* Of one head, for a lane's eight slots of a batch. */
struct wn_own_scores {
    float values[4 * WN_BATCH_TILES];
};

struct wn_own_shares {
    uint4 pairs;
    float fade; /* what the sums so far must be multiplied by */
};

typedef float wn_batch_scores[WN_BATCH_TILES][WN_TILE_SUMS];
typedef uint32_t wn_batch_shares[WN_BATCH_TILES][4];

/* What each thread leaves for its partner: for a batch, and for a token. */
struct wn_trade {
    float4 scores[WN_BATCH_TILES][WN_PROMPT_THREADS];
    uint4 shares[WN_PROMPT_THREADS];
    float fades[WN_PROMPT_THREADS];
};

struct wn_token_memory {
    float2 squares[WN_PROMPT_THREADS];
    float sinks[WN_PROMPT_THREADS], factors[WN_PROMPT_THREADS];
    float4 turns[WN_HALF_WARPS][WN_LATENT_ROTATED / 4]; /* of two pairs each */
};

struct wn_head_registers {
    uint32_t queries[WN_HALF_TILES][4];
    float sums[WN_HALF_TILES][WN_TILE_SUMS];
    float most, total; /* of its own side; the total covers the lane's own slots only */
};

WN_DEVICE int wn_column_half(void) {
    return threadIdx.x / WN_HALF_THREADS;
}

WN_DEVICE int wn_partner(void) {
    return threadIdx.x ^ WN_HALF_THREADS;
}

WN_DEVICE int wn_head_warp(void) {
    return wn_warp() % WN_HALF_WARPS;
}

/* A barrier for the two warps that have the same heads. */
WN_DEVICE void wn_meet_partner(void) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + wn_head_warp()), "n"(2 * WN_WARP) : "memory");
}

typedef wn_staged<WN_PROMPT_BATCH, WN_LATENT_DIM / 2> wn_half_batch;

WN_DEVICE wn_half_batch &wn_own_half(wn_latent_batch *batch, int half) {
    return ((wn_half_batch *)batch)[half];
}

/* Among the block's. */
WN_DEVICE int wn_side_head(int side) {
    return wn_head_warp() * WN_TILE + wn_sum_row(2 * side);
}

/* Of a head's queries or results. Heads past the last repeat it. */
WN_DEVICE size_t wn_head_offset(const wn_latent_attention &attention, int row, int head) {
    return ((size_t)row * attention.heads + min(blockIdx.y * WN_PROMPT_HEADS + head, attention.heads - 1)) *
           WN_LATENT_DIM;
}

/* Of a lane's first four values. */
WN_DEVICE int wn_lane_column(void) {
    return wn_column_half() * (WN_LATENT_DIM / 2) + wn_lane() % 4 * 4;
}

/* Rotates a lane's four values of a tile, if they are among those that rotate; backwards with a `direction` of -1. */
WN_DEVICE float4 wn_rotate_quad(const wn_token_memory *token, int tile, float4 quad, float direction) {
    int rotated = tile - (WN_HALF_TILES - WN_LATENT_ROTATED / WN_TILE);
    if (rotated < 0 || wn_column_half() == 0) return quad;
    float4 turns = token->turns[wn_head_warp()][4 * rotated + wn_lane() % 4];
    float2 low = wn_turned({quad.x, quad.y}, {turns.x, direction * turns.y});
    float2 high = wn_turned({quad.z, quad.w}, {turns.z, direction * turns.w});
    return {low.x, low.y, high.x, high.y};
}

/* ---- Rows ---- */

/* Leaves a list's padding out of the count. */
WN_DEVICE wn_latent_slots wn_read_slots(const wn_latent_prompt &prompt, int row) {
    const wn_latent_attention &attention = prompt.attention;
    wn_latent_slots slots = wn_count_slots(attention, prompt.first_position + row);
    const int32_t *list = wn_list_of(attention, row);
    while (attention.top && slots.count > slots.window && list[slots.count - slots.window - 1] < 0) slots.count--;
    return {slots.window, wn_uniform(slots.count)};
}

/* Where a slot's row is in the table. Slots past the end give the last one's. */
WN_DEVICE int wn_table_row(const wn_latent_prompt &prompt, int row, wn_latent_slots slots, int slot) {
    const wn_latent_attention &attention = prompt.attention;
    int clamped = min(slot, slots.count - 1), block = clamped - slots.window;
    if (block < 0) return row + attention.window.ring.capacity - 1 - clamped;
    if (attention.top) block = min(max(wn_list_of(attention, row)[block], 0), prompt.blocks - 1);
    return prompt.first_block + block;
}

/* With eight adjacent threads: starts copying a row of the table, or zeros, to row `place` of a batch. */
WN_DEVICE void wn_stage_row(const wn_latent_prompt &prompt, int index, bool wanted, wn_latent_batch &to, int place) {
    const __half *from = prompt.table + (size_t)index * WN_LATENT_DIM + threadIdx.x % 8 * 8;
#pragma unroll
    for (int line = 0; line < WN_ROW_LINES; line++)
        wn_copy_async(wn_piece(to, 0, place, line, threadIdx.x % 8), from + line * WN_LINE_VALUES, wanted);
}

/* ---- Queries and results ---- */

struct wn_raw_queries {
    float4 quads[2][WN_HALF_TILES];
};

/* Normalises and rotates the queries, and starts the softmax. */
WN_DEVICE void wn_prepare_heads(const wn_latent_prompt &prompt, int row, wn_token_memory *token,
                                const wn_raw_queries &raw, wn_head_registers &heads) {
    __syncwarp();
    if (wn_column_half() == 1)
        ((float2 *)token->turns[wn_head_warp()])[wn_lane()] =
            wn_turn(prompt.attention.frequencies[wn_lane()], prompt.first_position + row);
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * WN_HALF_TILES; i++)
        squares[i % 2] += wn_dot4(raw.quads[i % 2][i / 2], raw.quads[i % 2][i / 2]);
    float2 own = token->squares[threadIdx.x] = {wn_warp_sum<4>(squares[0]), wn_warp_sum<4>(squares[1])};
    wn_meet_partner();
    float2 other = token->squares[wn_partner()];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float factor =
            wn_query_factor(side ? own.y + other.y : own.x + other.x, WN_LATENT_DIM, prompt.attention.epsilon);
#pragma unroll
        for (int tile = 0; tile < WN_HALF_TILES; tile++) {
            float4 quad = wn_rotate_quad(token, tile, wn_scale4(raw.quads[side][tile], factor), 1);
            heads.queries[tile][side] = wn_pack_f16(quad.x, quad.y);
            heads.queries[tile][side + 2] = wn_pack_f16(quad.z, quad.w);
        }
    }
    heads.most = WN_LEAST_SCORE;
    heads.total = 0;
#pragma unroll
    for (int i = 0; i < WN_HALF_TILES * WN_TILE_SUMS; i++) heads.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] = 0;
}

WN_DEVICE float4 wn_result_quad(const wn_token_memory *token, const wn_head_registers &heads, int side, int tile,
                                float factor) {
    const float *sums = heads.sums[tile] + 2 * side;
    return wn_rotate_quad(token, tile, wn_scale4({sums[0], sums[1], sums[4], sums[5]}, factor), -1);
}

WN_DEVICE float4 wn_swap_quads(float4 quad, int lanes) {
    return {__shfl_xor_sync(WN_ALL_LANES, quad.x, lanes), __shfl_xor_sync(WN_ALL_LANES, quad.y, lanes),
            __shfl_xor_sync(WN_ALL_LANES, quad.z, lanes), __shfl_xor_sync(WN_ALL_LANES, quad.w, lanes)};
}

WN_DEVICE uint2 wn_swap_quads(uint2 quad, int lanes) {
    return {__shfl_xor_sync(WN_ALL_LANES, quad.x, lanes), __shfl_xor_sync(WN_ALL_LANES, quad.y, lanes)};
}

/* Lanes of adjacent heads swap every other tile, so that eight lanes write adjacent quads. `store` makes a QUAD. */
template <typename QUAD, typename STORE>
WN_DEVICE void wn_write_quads(const wn_latent_attention &attention, int row, const wn_token_memory *token,
                              const wn_head_registers &heads, STORE store) {
    int odd = wn_side_head(0) % 2, count = attention.heads - blockIdx.y * WN_PROMPT_HEADS;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float factor = token->factors[side * WN_HALF_THREADS + threadIdx.x % WN_HALF_THREADS];
        int head = wn_side_head(side) - odd;
        QUAD *to = (QUAD *)attention.out + (wn_head_offset(attention, row, head) + wn_lane_column()) / 4 + 4 * odd;
#pragma unroll
        for (int tile = 0; tile < WN_HALF_TILES; tile += 2) {
            QUAD left = store(wn_result_quad(token, heads, side, tile, factor));
            QUAD right = store(wn_result_quad(token, heads, side, tile + 1, factor));
            QUAD other = wn_swap_quads(odd ? left : right, 4);
            if (head < count) __stcs(to + 4 * tile, odd ? other : left);
            if (head + 1 < count) __stcs(to + WN_LATENT_DIM / 4 + 4 * tile, odd ? right : other);
        }
    }
}

template <bool NARROW>
WN_DEVICE void wn_write_heads(const wn_latent_attention &attention, int row, wn_token_memory *token,
                              const wn_head_registers &heads) {
    token->factors[threadIdx.x] = wn_result_factor(heads.most, wn_warp_sum<4>(heads.total), token->sinks[threadIdx.x]);
    wn_meet_partner();
    if constexpr (NARROW)
        wn_write_quads<uint2>(attention, row, token, heads, [](float4 quad) { return wn_pack_bf16(quad); });
    else
        wn_write_quads<float4>(attention, row, token, heads, [](float4 quad) { return quad; });
}

/* Once, before any results. */
WN_DEVICE void wn_keep_sink(const wn_latent_attention &attention, wn_token_memory *token) {
    token->sinks[threadIdx.x] =
        attention.sinks[wn_head_offset(attention, 0, wn_side_head(wn_column_half())) / WN_LATENT_DIM];
}

/* ---- The softmax. Partners meet between an offer and its taking. ---- */

WN_DEVICE float4 wn_side_scores(const float tile[WN_TILE_SUMS], bool side) {
    return {side ? tile[2] : tile[0], side ? tile[3] : tile[1], side ? tile[6] : tile[4], side ? tile[7] : tile[5]};
}

WN_DEVICE void wn_offer_scores(wn_trade *trade, int half, const wn_batch_scores scores) {
#pragma unroll
    for (int t = 0; t < WN_BATCH_TILES; t++) trade->scores[t][threadIdx.x] = wn_side_scores(scores[t], !half);
}

WN_DEVICE wn_own_scores wn_take_scores(const wn_trade *trade, int half, const wn_batch_scores scores) {
    wn_own_scores own;
#pragma unroll
    for (int t = 0; t < WN_BATCH_TILES; t++) {
        float4 part = wn_side_scores(scores[t], half), other = trade->scores[t][wn_partner()];
        float *sum = own.values + 4 * t;
        sum[0] = part.x + other.x, sum[1] = part.y + other.y, sum[2] = part.z + other.z, sum[3] = part.w + other.w;
    }
    return own;
}

/* Only the first `left` slots count. `most` moves only once a score is far above it, since f16 holds a large share as
 * well as a small one, and so the sums seldom have to fade. */
WN_DEVICE wn_own_shares wn_offer_shares(wn_trade *trade, wn_head_registers &heads, wn_own_scores own, int left) {
    enum { SCORES = 4 * WN_BATCH_TILES, HEADROOM = 8 };
    float *scores = own.values, most = WN_LEAST_SCORE, fade = 1;
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
        if (left < WN_PROMPT_BATCH && i / 2 * 8 + wn_sum_column(i % 2) >= left) scores[i] = -INFINITY;
        most = fmaxf(most, scores[i]);
    }
    if (__any_sync(WN_ALL_LANES, most > heads.most + HEADROOM)) {
        most = fmaxf(heads.most, wn_warp_max<4>(most));
        fade = wn_exp2(heads.most - most);
        heads.most = most;
        heads.total = __fmul_rn(heads.total, fade);
    }
#pragma unroll
    for (int i = 0; i < SCORES; i++) heads.total += scores[i] = wn_exp2(scores[i] - heads.most);
    uint32_t pairs[4];
    wn_round_tile(pairs, scores);
    return {trade->shares[threadIdx.x] = {pairs[0], pairs[1], pairs[2], pairs[3]}, trade->fades[threadIdx.x] = fade};
}

WN_DEVICE wn_own_shares wn_take_shares(const wn_trade *trade) {
    return {trade->shares[wn_partner()], trade->fades[wn_partner()]};
}

/* Fades the sums, and makes both sides' shares a left operand. */
WN_DEVICE void wn_join_shares(wn_head_registers &heads, int half, wn_own_shares own, wn_own_shares other,
                              wn_batch_shares shares) {
    uint4 upper = half ? other.pairs : own.pairs, lower = half ? own.pairs : other.pairs;
    shares[0][0] = upper.x, shares[0][1] = lower.x, shares[0][2] = upper.y, shares[0][3] = lower.y;
    shares[1][0] = upper.z, shares[1][1] = lower.z, shares[1][2] = upper.w, shares[1][3] = lower.w;
    if (!__any_sync(WN_ALL_LANES, fminf(own.fade, other.fade) < 1)) return;
#pragma unroll
    for (int i = 0; i < WN_HALF_TILES * WN_TILE_SUMS; i++)
        heads.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] *= wn_sum_side(i) == (half != 0) ? own.fade : other.fade;
}

#endif
