/* A decode step's latent attention, and its second kernel: a block sums one band for 16 heads, and each of its warps
 * takes every eighth tile. */
#include "backend/cuda/latent/decode.cuh"

enum {
    DIM = WN_LATENT_DIM,
    HEADS = WN_TILE,
    BANDS = WN_LATENT_BANDS,
    THREADS = WN_SAVER_THREADS,
    WARPS = THREADS / WN_WARP,
    BATCH = 5,                 /* tiles that a warp has in flight, which covers the usual 640 slots */
    SCRATCH_BYTES = 128 << 20, /* unless one row takes more */
};

/* A warp's, relative to powers of two. Totals are products too, with a column of ones. */
struct running {
    float sums[2][WN_TILE_SUMS], totals[4];
    int2 powers;
};

struct summing_memory {
    float4 sums[WARPS][4][WN_WARP];
    float2 measures[WARPS][HEADS];      /* the power, and the total */
    float results[HEADS][WN_GROUP + 4]; /* padded against bank conflicts */
};

WN_DEVICE float fade(int power, int greater) {
    return wn_exp2((float)(power - greater));
}

WN_DEVICE uint32_t scale_pair(uint32_t pair, __half2 factor) {
    __half2 scaled = __hmul2(*(const __half2 *)&pair, factor);
    return *(const uint32_t *)&scaled;
}

/* Takes in a batch of the warp's tiles, of those before `end`. Scaling shares by a power of two does not round them. */
WN_DEVICE void sum_tiles(running &run, const wn_decode_part &part, int first, int end) {
    enum { ONES = 0x3c003c00 };
    const wn_tile_shares *shares = wn_shares_of(part) + first;
    const uint4 *values = &wn_values_of(part)[first].bands[blockIdx.x][0][wn_lane()];
    uint4 lefts[BATCH] = {}, rights[BATCH][2] = {};
    int2 powers[BATCH], before = run.powers;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        powers[i] = {WN_NO_POWER, WN_NO_POWER};
        if (first + i * WARPS >= end) continue;
        powers[i] = shares[i * WARPS].powers[wn_lane() / 4], lefts[i] = shares[i * WARPS].shares[wn_lane()];
        for (int n = 0; n < 2; n++)
            rights[i][n] = values[i * WARPS * (sizeof(wn_tile_values) / sizeof(uint4)) + n * WN_WARP];
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) run.powers = {max(run.powers.x, powers[i].x), max(run.powers.y, powers[i].y)};
    float fades[2] = {fade(before.x, run.powers.x), fade(before.y, run.powers.y)};
#pragma unroll
    for (int e = 0; e < 2 * WN_TILE_SUMS; e++) run.sums[e / WN_TILE_SUMS][e % WN_TILE_SUMS] *= fades[wn_sum_side(e)];
    run.totals[0] *= fades[0], run.totals[2] *= fades[1];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        __half2 both = __floats2half2_rn(fade(powers[i].x, run.powers.x), fade(powers[i].y, run.powers.y));
        uint32_t left[4] = {scale_pair(lefts[i].x, __low2half2(both)), scale_pair(lefts[i].y, __high2half2(both)),
                            scale_pair(lefts[i].z, __low2half2(both)), scale_pair(lefts[i].w, __high2half2(both))};
        for (int n = 0; n < 2; n++) wn_multiply_tiles(run.sums[n], left, (const uint32_t *)&rights[i][n]);
        wn_mma_f16(run.totals, left, ONES, ONES);
    }
}

/* Four lanes for each head. Those past the last repeat it. */
WN_DEVICE void narrow_results(const summing_memory *shared, const wn_narrowed &copy, int row, int heads) {
    int head = min((int)(blockIdx.y * HEADS + threadIdx.x / 4), heads - 1), eight = threadIdx.x % 4 * 8;
    if (threadIdx.x < 4 * HEADS)
        wn_store_narrowed(copy, row, head * DIM + blockIdx.x * WN_GROUP + eight,
                          wn_load8(&shared->results[head % HEADS][eight]));
}

static __global__ void __launch_bounds__(THREADS, 3)
    sum_latents(const __grid_constant__ wn_latent_attention attention, wn_decode_part part, wn_narrowed copy) {
    __shared__ summing_memory shared;
    if (blockIdx.x >= BANDS) {
        wn_release_next();
        if (wn_further_block(BANDS) < wn_ring_savers(attention.window))
            wn_save_slice(attention.window, wn_further_block(BANDS));
        return;
    }
    int row = part.first_row + blockIdx.z, position = attention.window.rows.table[row].position;
    int tiles = WN_CEIL_DIV(wn_count_slots(attention, position).count, WN_TILE);

    /* In the end a thread has one head's pair of values. */
    int holder = threadIdx.x / 2 % WN_WARP, own = holder / 4 + threadIdx.x % 2 * 8, head = blockIdx.y * HEADS + own;
    int column = blockIdx.x * WN_GROUP + holder % 2 * 16 + holder % 4 / 2 * 8 + threadIdx.x / (2 * WN_WARP) * 2;
    float sink = attention.sinks[min(head, attention.heads - 1)];
    float2 turn = column < WN_LATENT_PLAIN ? float2{1, 0}
                                           : wn_turn(attention.frequencies[(column - WN_LATENT_PLAIN) / 2], -position);

    wn_kernel_begin_releasing();

    running run = {.powers = {WN_NO_POWER, WN_NO_POWER}};
    sum_tiles(run, part, wn_warp(), tiles);
#pragma unroll 1
    for (int first = wn_warp() + BATCH * WARPS; first < tiles; first += BATCH * WARPS)
        sum_tiles(run, part, first, tiles);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float *four = &run.sums[i / 2][i % 2 * 4];
        shared.sums[wn_warp()][i][wn_lane()] = {four[0], four[1], four[2], four[3]};
    }
    shared.measures[wn_warp()][wn_sum_row(0)] = {(float)run.powers.x, run.totals[0]};
    shared.measures[wn_warp()][wn_sum_row(2)] = {(float)run.powers.y, run.totals[2]};
    __syncthreads();

    float2 result = {};
    float most = WN_LEAST_SCORE, total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) most = fmaxf(most, shared.measures[warp][own].x);
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        float2 sums = ((const float2 *)shared.sums[warp])[threadIdx.x], measure = shared.measures[warp][own];
        float share = wn_exp2(measure.x - most);
        total = fmaf(measure.y, share, total);
        result = {fmaf(sums.x, share, result.x), fmaf(sums.y, share, result.y)};
    }
    float factor = wn_result_factor(most, total, sink);
    result = wn_turned({result.x * factor, result.y * factor}, turn);
    if (head < attention.heads)
        *(float2 *)(attention.out + ((size_t)row * attention.heads + head) * DIM + column) = result;
    if (!copy.codes) return;
    *(float2 *)&shared.results[own][column % WN_GROUP] = result;
    __syncthreads();
    narrow_results(&shared, copy, row, attention.heads);
}

void wn_attend_latents_in_decode(wn_step step, const wn_latent_attention *attention, const wn_ring_rows others[2],
                                 wn_narrowed copy) {
    wn_cuda *cuda = wn_cuda_of(step.backend);
    int tiles = WN_CEIL_DIV(wn_count_slots(*attention, step.context - 1).count, WN_TILE);
    size_t row_bytes = tiles * (sizeof(wn_tile_values) + WN_CEIL_DIV(attention->heads, HEADS) * sizeof(wn_tile_shares));
    size_t bytes = WN_MIN(step.rows * row_bytes, WN_MAX((size_t)SCRATCH_BYTES, row_bytes));
    wn_tile_values *values = (wn_tile_values *)wn_scratch_take(&step, bytes);
    if (!wn_step_proceed(&step)) return;
    int part_rows = (int)(bytes / row_bytes);
    for (int first = 0; first < step.rows; first += part_rows) {
        wn_decode_part part = {first, WN_MIN(part_rows, step.rows - first), tiles, values,
                               (wn_tile_shares *)(values + part_rows * tiles)};
        wn_share_latents(cuda, attention, part, others);
        dim3 blocks = wn_decode_blocks(attention, part, BANDS, wn_ring_savers(attention->window));
        WN_LAUNCH(cuda, wn_grid(blocks, THREADS), sum_latents, *attention, part, copy);
    }
}
