/* Latent attention for a decode step. A block takes 16 heads of a row and a split of its slots, 64 at a time, and
 * unpacks them into shared memory. A second kernel joins the splits and saves the window. How a row is split depends on
 * its position alone. */
#include "backend/cuda/latent/attend.cuh"
#include "backend/cuda/tiles.cuh"

enum {
    DIM = WN_LATENT_DIM,
    HEADS = WN_TILE,
    WARPS = HEADS,
    BATCH = 64,
    WARP_ROWS = BATCH / WARPS,
    WARP_TILES = DIM / WN_TILE / WARPS,
    DEPTHS = 2, /* warps that share a tile of scores */
    MAX_SPLITS = 20,
    JOIN_THREADS = DIM / 2,
};

struct splits {
    float *sums;      /* [rows][heads][most][DIM] */
    float2 *measures; /* [rows][heads][most]: the largest score, and the total of the shares */
    int most;
};

struct split_memory {
    union {
        uint4 own_rows[BATCH][DIM / 8]; /* as stored, until they are in registers */
        wn_staged<BATCH, DIM> latents;
    };
    wn_staged<HEADS, DIM> queries;
    wn_staged<HEADS, BATCH> shares;
    float scores[DEPTHS][HEADS][BATCH + 8];
    float fades[HEADS];
    bool valid[BATCH];
};

WN_DEVICE int slots_per_split(int count) {
    return WN_CEIL_DIV(count, MAX_SPLITS * BATCH) * BATCH;
}

/* ---- Staging: a lane has 16 adjacent values of a row ---- */

struct stored_piece {
    uint4 low, high;
    uint32_t scale;
};

template <bool PACKED> WN_DEVICE stored_piece load_piece(const uint8_t *stored) {
    const uint4 *pieces = (const uint4 *)stored;
    int lane = wn_lane(), rotated = lane - WN_LATENT_PLAIN / 16;
    if (!PACKED) return {pieces[2 * lane], pieces[2 * lane + 1]};
    return {pieces[lane + max(rotated, 0)], pieces[lane + max(rotated + 1, 0)],
            stored[DIM + WN_LATENT_ROTATED + lane * 16 / WN_FP8_GROUP]};
}

/* Four codes. Moved into the bits of an f16, a code is worth 1/256 of its value. */
WN_DEVICE uint2 widen_fp8(uint32_t codes, float scale) {
    uint32_t pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t spread = __byte_perm(codes, 0, i ? 0x3424 : 0x1404);
        float2 pair = wn_unpack_f16((spread & 0x80008000) | (spread & 0x7f007f00) >> 1);
        pairs[i] = wn_pack_f16(pair.x * scale, pair.y * scale);
    }
    return {pairs[0], pairs[1]};
}

WN_DEVICE uint4 widen_fp8(uint32_t first, uint32_t second, float scale) {
    uint2 low = widen_fp8(first, scale), high = widen_fp8(second, scale);
    return {low.x, low.y, high.x, high.y};
}

WN_DEVICE uint32_t narrow_bf16(uint32_t pair) {
    float2 values = wn_unpack_bf16_pair(pair);
    return wn_pack_f16(values.x, values.y);
}

WN_DEVICE uint4 narrow_bf16(uint4 pairs) {
    return {narrow_bf16(pairs.x), narrow_bf16(pairs.y), narrow_bf16(pairs.z), narrow_bf16(pairs.w)};
}

WN_DEVICE stored_piece unpack_piece(stored_piece piece) {
    if (wn_lane() >= WN_LATENT_PLAIN / 16) return {narrow_bf16(piece.low), narrow_bf16(piece.high)};
    float scale = 256 * wn_scale_value(piece.scale);
    return {widen_fp8(piece.low.x, piece.low.y, scale), widen_fp8(piece.low.z, piece.low.w, scale)};
}

/* No kernel has stored the step's own rows yet, so each block that needs one makes it. */
WN_DEVICE void make_own_row(const wn_latent_attention &attention, const wn_latent_format &format, const wn_row &at,
                            int row, int back, uint4 *place) {
    wn_make_latent(attention, format, row - back, at.position - back, place);
    __syncwarp();
    if (back > 0 || blockIdx.y > 0) return;
    for (unsigned i = wn_lane(); i < wn_latent_bytes(&format) / sizeof *place; i += WN_WARP)
        ((uint4 *)wn_own_latent(attention, row))[i] = place[i];
}

/* Lane i has found the row of slot first + wn_warp() + WARPS * i. */
template <bool PACKED>
WN_DEVICE void stage_latents(split_memory *shared, const wn_latent_attention &attention, const wn_latent_format &format,
                             const wn_row &at, int row, int first, wn_found_latent found) {
    int own = min(at.behind + 1, attention.window.ring.capacity) - first;
#pragma unroll 1
    for (int r = wn_warp(); r < min(own, BATCH); r += WARPS) {
        make_own_row(attention, format, at, row, first + r, shared->own_rows[r]);
        if (wn_lane() == r / WARPS) found.stored = (const uint8_t *)shared->own_rows[r];
    }
    stored_piece pieces[WARP_ROWS];
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++)
        pieces[i] = load_piece<PACKED>((const uint8_t *)__shfl_sync(WN_ALL_LANES, (uintptr_t)found.stored, i));
    if (own > 0) __syncthreads();
    unsigned valid = __ballot_sync(WN_ALL_LANES, found.valid);
    if (wn_lane() < WARP_ROWS) shared->valid[wn_warp() + WARPS * wn_lane()] = found.valid;
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
        stored_piece piece = PACKED ? unpack_piece(pieces[i]) : pieces[i];
        int r = wn_warp() + WARPS * i, line = wn_lane() / 4, within = wn_lane() % 4 * 2;
        *wn_piece(shared->latents, 0, r, line, within) = valid >> i & 1 ? piece.low : uint4{};
        *wn_piece(shared->latents, 0, r, line, within + 1) = valid >> i & 1 ? piece.high : uint4{};
    }
}

WN_DEVICE void stage_query(split_memory *shared, wn_latent<> query, float2 turn, float epsilon) {
    wn_scale_latent(query, wn_query_factor(wn_dot_latents(query, query), DIM, epsilon));
    query.pairs[WN_LATENT_SLOTS - 1] = wn_turned(query.pairs[WN_LATENT_SLOTS - 1], turn);
#pragma unroll
    for (int s = 0; s < WN_LATENT_SLOTS; s++)
        *(uint32_t *)wn_staged_value(shared->queries, 0, wn_warp(), 2 * wn_slot_pair(s)) =
            wn_pack_f16(query.pairs[s].x, query.pairs[s].y);
}

/* ---- A batch ---- */

WN_DEVICE void score_batch(split_memory *shared) {
    enum { TILES = BATCH / WN_TILE, STEPS = DIM / WN_TILE / DEPTHS };
    int tile = wn_warp() % TILES, depth = wn_warp() / TILES;
    if (depth >= DEPTHS) return;
    float dots[2][WN_TILE_SUMS] = {};
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        uint32_t queries[4], keys[4];
        wn_load_left(queries, shared->queries, 0, depth * STEPS + s);
        wn_load_transposed(keys, shared->latents, tile, depth * STEPS + s);
        wn_multiply_tiles(dots[s % 2], queries, keys);
    }
#pragma unroll
    for (int e = 0; e < WN_TILE_SUMS; e += 2)
        *(float2 *)&shared->scores[depth][wn_sum_row(e)][tile * WN_TILE + wn_sum_column(e)] = {
            dots[0][e] + dots[1][e], dots[0][e + 1] + dots[1][e + 1]};
}

/* A warp for each head. `total` covers the lane's own slots only. */
WN_DEVICE void share_out(split_memory *shared, float *most, float *total) {
    int head = wn_warp(), column = 2 * wn_lane();
    float scores[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float score = shared->scores[0][head][column + i] + shared->scores[1][head][column + i];
        scores[i] = shared->valid[column + i] ? score : -INFINITY;
    }
    float raised = fmaxf(*most, wn_warp_max(fmaxf(scores[0], scores[1]))), fade = wn_exp2(*most - raised);
    float first = wn_exp2(scores[0] - raised), second = wn_exp2(scores[1] - raised);
    *most = raised;
    *total = fmaf(*total, fade, first + second);
    *(uint32_t *)wn_staged_value(shared->shares, 0, head, column) = wn_pack_f16(first, second);
    if (wn_lane() == 0) shared->fades[head] = fade;
}

WN_DEVICE void sum_batch(split_memory *shared, float sums[WARP_TILES][WN_TILE_SUMS]) {
#pragma unroll
    for (int e = 0; e < WARP_TILES * WN_TILE_SUMS; e++)
        sums[e / WN_TILE_SUMS][e % WN_TILE_SUMS] *= shared->fades[wn_sum_row(e)];
#pragma unroll
    for (int tile = 0; tile < BATCH / WN_TILE; tile++) {
        uint32_t shares[4], values[4];
        wn_load_left(shares, shared->shares, 0, tile);
#pragma unroll
        for (int n = 0; n < WARP_TILES; n++) {
            wn_load_right(values, shared->latents, tile, wn_warp() * WARP_TILES + n);
            wn_multiply_tiles(sums[n], shares, values);
        }
    }
}

/* ---- The kernels ---- */

WN_DEVICE void write_split(const splits &parts, int heads, const float sums[WARP_TILES][WN_TILE_SUMS], float2 measure) {
    int first_head = blockIdx.y * HEADS;
    size_t first = ((size_t)blockIdx.z * heads + first_head) * parts.most + blockIdx.x;
    if (wn_lane() == 0 && first_head + wn_warp() < heads) parts.measures[first + wn_warp() * parts.most] = measure;
#pragma unroll
    for (int i = 0; i < WARP_TILES * WN_TILE_SUMS; i += 2) {
        int n = i / WN_TILE_SUMS, e = i % WN_TILE_SUMS, column = (wn_warp() * WARP_TILES + n) * WN_TILE;
        float *to = parts.sums + (first + wn_sum_row(e) * parts.most) * DIM + column + wn_sum_column(e);
        if (first_head + wn_sum_row(e) < heads) *(float2 *)to = {sums[n][e], sums[n][e + 1]};
    }
}

/* Brings into L2, while the kernel before this one runs, whatever does not depend on it. */
WN_DEVICE void prefetch_split(const wn_latent_attention &attention, const wn_row &at, int row, wn_latent_slots slots,
                              int first) {
    enum { LINE = 128, ROW_LINES = WARPS * WN_WARP / BATCH, LINE_PAGES = LINE / sizeof(wn_address) };
    int slot = first + threadIdx.x / ROW_LINES,
        byte = min(threadIdx.x % ROW_LINES * LINE, attention.window.row_bytes - 1);
    if (slot < slots.window || !attention.top)
        wn_prefetch_line(wn_find_latent(attention, at, row, slots, slot).stored + byte);
    else if (threadIdx.x * LINE_PAGES <= at.position / WN_PAGE_TOKENS)
        wn_prefetch_line((const wn_address *)wn_pointer(at.pages) + threadIdx.x * LINE_PAGES);
    if (first == 0 && threadIdx.x < DIM * sizeof(float) / LINE)
        wn_prefetch_line((const uint8_t *)attention.kv_gain + threadIdx.x * LINE);
}

template <bool PACKED>
static __global__ void __launch_bounds__(WARPS *WN_WARP)
    attend_latent_split(wn_latent_attention attention, splits parts) {
    split_memory *shared = wn_shared_as<split_memory>();
    const wn_latent_format format = {PACKED ? WN_LATENT_PACKED : WN_LATENT_F16,
                                     PACKED || attention.latents.format.rounding ? WN_ROUND_FP8 : WN_ROUND_NONE, DIM,
                                     WN_LATENT_ROTATED};
    attention.latents.format = format;
    int row = blockIdx.z, head = min(blockIdx.y * HEADS + wn_warp(), attention.heads - 1);
    wn_row at = attention.window.rows.table[row];
    wn_latent_slots slots = wn_count_slots(attention, at.position);
    int start = blockIdx.x * slots_per_split(slots.count), end = min(start + slots_per_split(slots.count), slots.count);
    if (start >= end) return;
    prefetch_split(attention, at, row, slots, start);
    float2 turn = wn_turn(attention.frequencies[wn_lane()], at.position);
    wn_kernel_begin();

    int lane_slot = wn_warp() + WARPS * (wn_lane() % WARP_ROWS);
    wn_latent<> query = wn_read_latent(attention.q + ((size_t)row * attention.heads + head) * DIM, DIM);
    wn_found_latent found = wn_find_latent(attention, at, row, slots, start + lane_slot);
    stage_query(shared, query, turn, attention.epsilon);
    float most = WN_LEAST_SCORE, total = 0, sums[WARP_TILES][WN_TILE_SUMS] = {};
    for (int first = start; first < end; first += BATCH) {
        if (first > start) {
            found = wn_find_latent(attention, at, row, slots, first + lane_slot);
            __syncthreads();
        }
        stage_latents<PACKED>(shared, attention, format, at, row, first, found);
        __syncthreads();
        score_batch(shared);
        __syncthreads();
        share_out(shared, &most, &total);
        __syncthreads();
        sum_batch(shared, sums);
    }
    write_split(parts, attention.heads, sums, {most, wn_warp_sum(total)});
}

/* A block for each row and head, and a thread for each pair of values. Further blocks save the window. */
static __global__ void __launch_bounds__(JOIN_THREADS) join_latent_splits(wn_latent_attention attention, splits parts) {
    int joining = attention.window.rows.count * attention.heads;
    if ((int)blockIdx.x >= joining)
        return wn_save_ring(attention.window, wn_grid_warp() - joining * (JOIN_THREADS / WN_WARP));
    int position = attention.window.rows.table[blockIdx.x / attention.heads].position;
    int slots = wn_count_slots(attention, position).count, count = WN_CEIL_DIV(slots, slots_per_split(slots));
    bool rotates = threadIdx.x >= WN_LATENT_PLAIN / 2;
    float2 turn = wn_turn(attention.frequencies[wn_lane()], -position);
    float sink = attention.sinks[blockIdx.x % attention.heads];
    size_t first = (size_t)blockIdx.x * parts.most;
    wn_kernel_begin();

    float2 measure = wn_lane() < count ? parts.measures[first + wn_lane()] : float2{WN_LEAST_SCORE, 0};
    float2 sums[MAX_SPLITS], result = {};
#pragma unroll
    for (int i = 0; i < MAX_SPLITS; i++)
        sums[i] = i < count ? ((const float2 *)(parts.sums + (first + i) * DIM))[threadIdx.x] : float2{};
    float most = wn_warp_max(measure.x), share = wn_exp2(measure.x - most);
    share *= wn_result_factor(most, wn_warp_sum(share * measure.y), sink);
#pragma unroll
    for (int i = 0; i < MAX_SPLITS; i++) {
        float factor = __shfl_sync(WN_ALL_LANES, share, i);
        result = {fmaf(sums[i].x, factor, result.x), fmaf(sums[i].y, factor, result.y)};
    }
    ((float2 *)attention.out)[(size_t)blockIdx.x * JOIN_THREADS + threadIdx.x] =
        rotates ? wn_turned(result, turn) : result;
}

void wn_attend_latents_in_decode(wn_step step, const wn_latent_attention *attention) {
    splits parts;
    int joining = step.rows * attention->heads;
    parts.most = WN_MIN(WN_CEIL_DIV(wn_count_slots(*attention, step.context - 1).count, BATCH), MAX_SPLITS);
    parts.sums = (float *)wn_scratch_take(&step, (size_t)joining * parts.most * DIM * sizeof(float));
    parts.measures = (float2 *)wn_scratch_take(&step, (size_t)joining * parts.most * sizeof(float2));
    if (!wn_step_proceed(&step)) return;

    wn_cuda *cuda = wn_cuda_of(step.backend);
    bool packed = attention->latents.format.storage == WN_LATENT_PACKED;
    dim3 blocks(parts.most, WN_CEIL_DIV(attention->heads, HEADS), step.rows);
    wn_launch(cuda, wn_grid(blocks, WARPS * WN_WARP, sizeof(split_memory)), "attend_latent_split",
              packed ? attend_latent_split<true> : attend_latent_split<false>, *attention, parts);
    int saving = WN_CEIL_DIV(wn_ring_warps(attention->window), JOIN_THREADS / WN_WARP);
    WN_LAUNCH(cuda, wn_grid(joining + saving, JOIN_THREADS), join_latent_splits, *attention, parts);
}
