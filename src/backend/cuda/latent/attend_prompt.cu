/* Latent attention for a prompt: weaving the table of rows, and the kernel for GPUs without wgmma. */
#include "backend/cuda/latent/prompt.cuh"

enum { WEAVE_WARPS = 8, STAGES = 2 };

/* A warp for each row of the table. Those before position 0 stay unwritten, and are never read. */
static __global__ void __launch_bounds__(WEAVE_WARPS *WN_WARP) weave_latents(wn_latent_prompt prompt) {
    const wn_latent_attention &attention = prompt.attention;
    wn_latent_format format = attention.latents.format;
    format.dim = WN_LATENT_DIM, format.rotated = WN_LATENT_ROTATED;
    int index = wn_grid_warp(), row = index - (attention.window.ring.capacity - 1), block = index - prompt.first_block;
    wn_row start = attention.window.rows.table[0];
    wn_kernel_begin();
    if (start.position + row < 0 || block >= prompt.blocks) return;

    const uint8_t *stored = block >= 0 ? wn_latent_row(&attention.latents, &start, block)
                                       : wn_ring_part(attention.window, start, 0, -row, 0);
    if (row >= 0 && block < 0) {
        wn_make_latent(attention, format, row, start.position + row, wn_own_latent(attention, row));
        __syncwarp();
    }
    wn_latent<> latent = wn_load_latent(format, stored);
    int lane = wn_lane(), woven = lane / 8 * 8 + lane % 8 / 2 + lane % 2 * 4;
    uint32_t *to = (uint32_t *)(prompt.table + (size_t)index * WN_LATENT_DIM) + woven;
#pragma unroll
    for (int s = 0; s < WN_LATENT_SLOTS; s++) to[WN_WARP * s] = wn_pack_f16(latent.pairs[s].x, latent.pairs[s].y);
}

struct warp_memory {
    wn_latent_batch batches[STAGES];
    wn_trade trade;
    wn_token_memory token;
};

WN_DEVICE void load_queries(const wn_latent_attention &attention, int row, wn_raw_queries &raw) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const float *from = attention.q + wn_head_offset(attention, row, wn_side_head(side)) + wn_lane_column();
#pragma unroll
        for (int tile = 0; tile < WN_HALF_TILES; tile++) raw.quads[side][tile] = wn_load4(from + WN_TILE * tile);
    }
}

WN_DEVICE int find_row(const wn_latent_prompt &prompt, wn_latent_slots slots, int batch) {
    int slot = batch * WN_PROMPT_BATCH + threadIdx.x / 8;
    return wn_table_row(prompt, blockIdx.x, slots, slot);
}

/* Takes this thread's row of the batch, and returns that of the next. */
WN_DEVICE int stage_batch(const wn_latent_prompt &prompt, warp_memory *shared, wn_latent_slots slots, int batch,
                          int found) {
    int place = threadIdx.x / 8, left = slots.count - batch * WN_PROMPT_BATCH;
    if (left > 0) wn_stage_row(prompt, found, place < left, shared->batches[batch % STAGES], place);
    wn_copy_commit();
    return find_row(prompt, slots, batch + 1);
}

WN_DEVICE void score_batch(const wn_head_registers &heads, wn_half_batch &batch, wn_batch_scores scores) {
#pragma unroll
    for (int i = 0; i < WN_HALF_TILES * WN_BATCH_TILES; i++) {
        int across = i / WN_BATCH_TILES, down = i % WN_BATCH_TILES;
        uint32_t keys[4];
        wn_load_transposed(keys, batch, down, across);
        wn_multiply_tiles(scores[down], heads.queries[across], keys);
    }
}

WN_DEVICE void sum_batch(wn_head_registers &heads, wn_half_batch &batch, const wn_batch_shares shares) {
#pragma unroll
    for (int down = 0; down < WN_BATCH_TILES; down++) {
        uint32_t values[4];
#pragma unroll
        for (int across = 0; across < WN_HALF_TILES; across++) {
            wn_load_right(values, batch, down, across);
            wn_multiply_tiles(heads.sums[across], shares[down], values);
        }
    }
}

static __global__ void __launch_bounds__(WN_PROMPT_THREADS, 1) attend_latents_by_warps(wn_latent_prompt prompt) {
    warp_memory *shared = wn_shared_as<warp_memory>();
    wn_raw_queries raw;
    wn_head_registers heads;
    int half = wn_column_half();
    wn_keep_sink(prompt.attention, &shared->token);
    wn_kernel_begin();
    load_queries(prompt.attention, blockIdx.x, raw);
    wn_latent_slots slots = wn_read_slots(prompt, blockIdx.x);
    int found = stage_batch(prompt, shared, slots, 0, find_row(prompt, slots, 0));
    wn_prepare_heads(prompt, blockIdx.x, &shared->token, raw, heads);

    for (int i = 0; i * WN_PROMPT_BATCH < slots.count; i++) {
        wn_half_batch &batch = wn_own_half(shared->batches + i % STAGES, half);
        wn_batch_scores scores = {};
        wn_batch_shares shares;
        wn_copy_wait<0>();
        __syncthreads();
        found = stage_batch(prompt, shared, slots, i + 1, found);
        score_batch(heads, batch, scores);
        wn_offer_scores(&shared->trade, half, scores);
        wn_meet_partner();
        int left = slots.count - i * WN_PROMPT_BATCH;
        wn_own_shares own = wn_offer_shares(&shared->trade, heads, wn_take_scores(&shared->trade, half, scores), left);
        wn_meet_partner();
        wn_join_shares(heads, half, own, wn_take_shares(&shared->trade), shares);
        sum_batch(heads, batch, shares);
    }
    if (prompt.attention.narrow)
        wn_write_heads<true>(prompt.attention, blockIdx.x, &shared->token, heads);
    else
        wn_write_heads<false>(prompt.attention, blockIdx.x, &shared->token, heads);
}

void wn_attend_latents_in_prompt(wn_step step, const wn_latent_attention *attention) {
    wn_latent_prompt prompt = {*attention, step.first_position};
    prompt.first_block = attention->window.ring.capacity - 1 + step.rows;
    prompt.blocks = attention->latents.block ? (step.first_position + step.rows) / attention->latents.block : 0;
    int table_rows = prompt.first_block + prompt.blocks;
    prompt.table = (__half *)wn_scratch_take(&step, (size_t)table_rows * WN_LATENT_DIM * sizeof(__half));
    if (!wn_step_proceed(&step)) return;

    wn_cuda *cuda = wn_cuda_of(step.backend);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(table_rows, WEAVE_WARPS), WEAVE_WARPS * WN_WARP), weave_latents, prompt);
    wn_cuda_save_ring(&step, &attention->window);
    if (cuda->warpgroup_latents) return wn_attend_by_warpgroups(cuda, &prompt);
    dim3 blocks(step.rows, WN_CEIL_DIV(attention->heads, WN_PROMPT_HEADS));
    WN_LAUNCH(cuda, wn_grid(blocks, WN_PROMPT_THREADS, sizeof(warp_memory)), attend_latents_by_warps, prompt);
}
