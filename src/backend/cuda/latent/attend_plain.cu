/* Latent attention in float32, for any shape: a block for each row and head, whose warps take one slot at a time. */
#include "backend/cuda/latent/attend.cuh"

enum { WARPS = 8, SLOTS = WN_LATENT_SLOTS };

static __global__ void make_window_rows(wn_latent_attention attention) {
    const wn_rows &rows = attention.window.rows;
    int row = wn_grid_warp();
    wn_kernel_begin();
    if (row >= rows.count) return;
    wn_make_latent(attention, attention.latents.format, row, rows.table[row].position, wn_own_latent(attention, row));
}

struct softmax {
    float most, total;
    wn_latent<> sums;
};

WN_DEVICE void absorb(softmax &into, float most, float total, const wn_latent<> &sums) {
    float both = fmaxf(into.most, most), fade = wn_exp2(into.most - both), share = wn_exp2(most - both);
    into.most = both;
    into.total = fmaf(into.total, fade, total * share);
#pragma unroll
    for (int s = 0; s < SLOTS; s++) {
        float2 &pair = into.sums.pairs[s];
        pair = {fmaf(sums.pairs[s].x, share, pair.x * fade), fmaf(sums.pairs[s].y, share, pair.y * fade)};
    }
}

static __global__ void __launch_bounds__(WARPS *WN_WARP) attend_latents_plain(wn_latent_attention attention) {
    __shared__ softmax parts[WARPS][WN_WARP];
    const wn_latent_format &format = attention.latents.format;
    int row = blockIdx.x, head = blockIdx.y;
    size_t offset = ((size_t)row * attention.heads + head) * format.dim;
    wn_row at = attention.window.rows.table[row];
    wn_latent_slots slots = wn_count_slots(attention, at.position);
    wn_latent<> turns = wn_latent_turns(format, attention.frequencies, at.position);
    wn_kernel_begin();

    wn_latent<> query = wn_read_latent(attention.q + offset, format.dim);
    wn_scale_latent(query, wn_query_factor(wn_dot_latents(query, query), format.dim, attention.epsilon));
    wn_rotate_latent(format, turns, query);
    softmax run = {WN_LEAST_SCORE};
    for (int slot = wn_warp(); slot < slots.count; slot += WARPS) {
        wn_found_latent found = wn_find_latent(attention, at, row, slots, slot);
        wn_latent<> latent = wn_load_latent(format, found.stored);
        float score = wn_dot_latents(query, latent);
        if (found.valid) absorb(run, score, 1, latent);
    }
    parts[wn_warp()][wn_lane()] = run;
    __syncthreads();
    if (wn_warp() > 0) return;

    for (int warp = 1; warp < WARPS; warp++) {
        const softmax &part = parts[warp][wn_lane()];
        absorb(run, part.most, part.total, part.sums);
    }
    wn_scale_latent(run.sums, wn_result_factor(run.most, run.total, attention.sinks[head]));
    WN_EACH_SLOT(s, format.dim) turns.pairs[s].y = -turns.pairs[s].y;
    wn_rotate_latent(format, turns, run.sums);
    wn_write_latent(run.sums, format.dim, attention.out + offset);
}

void wn_attend_latents_plainly(wn_step step, const wn_latent_attention *attention) {
    if (!wn_step_proceed(&step)) return;
    wn_cuda *cuda = wn_cuda_of(step.backend);
    WN_LAUNCH(cuda, wn_grid(WN_CEIL_DIV(step.rows, WARPS), WARPS * WN_WARP), make_window_rows, *attention);
    WN_LAUNCH(cuda, wn_grid(dim3(step.rows, attention->heads), WARPS * WN_WARP), attend_latents_plain, *attention);
    wn_cuda_save_ring(&step, &attention->window);
}
