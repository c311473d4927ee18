/* What the two kernels of a prompt's latent attention share. A block takes 64 heads of a token at a time.
 *
 * Each of eight warps keeps 16 heads and half of the 512 columns in registers, both of the queries and of the sums. So
 * shared memory holds little but latent rows, 32 to a batch. A warp's scores cover only its half of the columns: it
 * trades them with its partner, after which both have the same scores and take the same softmax.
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

struct wn_traded_scores {
    float4 quads[2 * WN_BATCH_TILES][WN_PROMPT_THREADS];
};

struct wn_token_memory {
    float2 squares[WN_PROMPT_THREADS];
    float4 turns[WN_HALF_WARPS][WN_LATENT_ROTATED / 4]; /* of two pairs each */
};

/* A lane's part of the work. Its two heads are the "sides" of a tile; `total` covers its own slots only. */
struct wn_head_registers {
    uint32_t queries[WN_HALF_TILES][4];
    float sums[WN_HALF_TILES][WN_TILE_SUMS];
    float most[2], total[2];
};

/* Tells the compiler that all lanes have the same value, which it can then keep out of their registers. */
WN_DEVICE int wn_uniform(int value) {
    return __reduce_max_sync(WN_ALL_LANES, value);
}

WN_DEVICE int wn_column_half(void) {
    return threadIdx.x / WN_HALF_THREADS;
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

WN_DEVICE int wn_side_head(int side) {
    return blockIdx.y * WN_PROMPT_HEADS + wn_head_warp() * WN_TILE + wn_sum_row(2 * side);
}

/* Of a lane's first four values, in the queries or the results. Heads past the last repeat it. */
WN_DEVICE size_t wn_side_offset(const wn_latent_attention &attention, int row, int side) {
    size_t head = (size_t)row * attention.heads + min(wn_side_head(side), attention.heads - 1);
    return head * WN_LATENT_DIM + wn_column_half() * (WN_LATENT_DIM / 2) + wn_lane() % 4 * 4;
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
    const int32_t *list = attention.blocks + (size_t)row * attention.top;
    while (attention.top && slots.count > slots.window && list[slots.count - slots.window - 1] < 0) slots.count--;
    return {slots.window, wn_uniform(slots.count)};
}

/* Where a slot's row is in the table. Slots past the end give the last one's. */
WN_DEVICE int wn_table_row(const wn_latent_prompt &prompt, int row, wn_latent_slots slots, int slot) {
    const wn_latent_attention &attention = prompt.attention;
    int clamped = min(slot, slots.count - 1), block = clamped - slots.window;
    if (block < 0) return row + attention.window.ring.capacity - 1 - clamped;
    if (attention.top) block = min(max(attention.blocks[(size_t)row * attention.top + block], 0), prompt.blocks - 1);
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

WN_DEVICE void wn_load_queries(const wn_latent_attention &attention, int row, wn_raw_queries &raw) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const float4 *from = (const float4 *)(attention.q + wn_side_offset(attention, row, side));
#pragma unroll
        for (int tile = 0; tile < WN_HALF_TILES; tile++) raw.quads[side][tile] = __ldcs(from + 4 * tile);
    }
}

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
    float2 other = token->squares[threadIdx.x ^ WN_HALF_THREADS];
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
        heads.most[side] = WN_LEAST_SCORE;
        heads.total[side] = 0;
    }
#pragma unroll
    for (int i = 0; i < WN_HALF_TILES * WN_TILE_SUMS; i++) heads.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] = 0;
}

WN_DEVICE void wn_write_heads(const wn_latent_attention &attention, int row, const wn_token_memory *token,
                              const wn_head_registers &heads) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float sink = attention.sinks[min(wn_side_head(side), attention.heads - 1)];
        float factor = wn_result_factor(heads.most[side], wn_warp_sum<4>(heads.total[side]), sink);
        float4 *to = (float4 *)(attention.out + wn_side_offset(attention, row, side));
#pragma unroll
        for (int tile = 0; tile < WN_HALF_TILES; tile++) {
            const float *sums = heads.sums[tile] + 2 * side;
            float4 quad = wn_rotate_quad(token, tile, wn_scale4({sums[0], sums[1], sums[4], sums[5]}, factor), -1);
            if (wn_side_head(side) < attention.heads) __stcs(to + 4 * tile, quad);
        }
    }
}

/* ---- The softmax ---- */

typedef float wn_batch_scores[WN_BATCH_TILES][WN_TILE_SUMS];

WN_DEVICE void wn_trade_scores(wn_traded_scores *traded, wn_batch_scores scores) {
#pragma unroll
    for (int i = 0; i < 2 * WN_BATCH_TILES; i++) {
        const float *quad = scores[i / 2] + i % 2 * 4;
        traded->quads[i][threadIdx.x] = {quad[0], quad[1], quad[2], quad[3]};
    }
    wn_meet_partner();
#pragma unroll
    for (int i = 0; i < 2 * WN_BATCH_TILES; i++) {
        float *quad = scores[i / 2] + i % 2 * 4;
        float4 other = traded->quads[i][threadIdx.x ^ WN_HALF_THREADS];
        quad[0] += other.x, quad[1] += other.y, quad[2] += other.z, quad[3] += other.w;
    }
}

/* Turns scores into shares; only the first `left` slots count. `most` moves only once a score is far above it, since
 * f16 holds a large share as well as a small one, and so the sums seldom need their `fades`. */
WN_DEVICE void wn_share_out(wn_head_registers &heads, wn_batch_scores scores, int left, float fades[2]) {
    enum { SCORES = WN_BATCH_TILES * WN_TILE_SUMS, HEADROOM = 8 };
    if (left < WN_PROMPT_BATCH) {
#pragma unroll
        for (int i = 0; i < SCORES; i++) {
            int tile = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS;
            if (tile * WN_TILE + wn_sum_column(e) >= left) scores[tile][e] = -INFINITY;
        }
    }
    float most[2] = {WN_LEAST_SCORE, WN_LEAST_SCORE};
#pragma unroll
    for (int i = 0; i < SCORES; i++)
        most[wn_sum_side(i)] = fmaxf(most[wn_sum_side(i)], scores[i / WN_TILE_SUMS][i % WN_TILE_SUMS]);
    fades[0] = fades[1] = 1;
    if (__any_sync(WN_ALL_LANES, fmaxf(most[0] - heads.most[0], most[1] - heads.most[1]) > HEADROOM)) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float raised = fmaxf(heads.most[side], wn_warp_max<4>(most[side]));
            fades[side] = wn_exp2(heads.most[side] - raised);
            heads.most[side] = raised;
            heads.total[side] *= fades[side];
        }
    }
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
        float &score = scores[i / WN_TILE_SUMS][i % WN_TILE_SUMS];
        heads.total[wn_sum_side(i)] += score = wn_exp2(score - heads.most[wn_sum_side(i)]);
    }
}

WN_DEVICE void wn_fade_sums(wn_head_registers &heads, const float fades[2]) {
    if (!__any_sync(WN_ALL_LANES, fminf(fades[0], fades[1]) < 1)) return;
#pragma unroll
    for (int i = 0; i < WN_HALF_TILES * WN_TILE_SUMS; i++)
        heads.sums[i / WN_TILE_SUMS][i % WN_TILE_SUMS] *= fades[wn_sum_side(i)];
}

#endif
