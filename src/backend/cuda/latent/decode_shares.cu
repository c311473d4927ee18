/* The first kernel of a decode step's latent attention: each head's shares of the row's slots. */
#include "backend/cuda/latent/decode.cuh"

enum {
    DIM = WN_LATENT_DIM,
    HEADS = WN_TILE,
    THREADS = WN_SAVER_THREADS,
    WARPS = THREADS / WN_WARP,
    LANE_PAIRS = WN_FP8_GROUP / 8, /* of a row or a query */
    KNOWN_PAGES = 128,
    PREFETCHED_BLOCKS = 2560,
};

static_assert(WARPS * WN_FP8_GROUP == DIM, "a warp for each group of columns");

/* ---- Finding rows ---- */

/* What is known of a slot before the kernel's inputs are: its row, or where its id is, or neither if there is none. */
struct lead {
    const uint8_t *stored;
    const int32_t *id;
};

WN_DEVICE lead find_lead(const wn_latent_attention &attention, const wn_row &at, int row, int slot) {
    const wn_ring_rows &window = attention.window;
    wn_latent_slots slots = wn_count_slots(attention, at.position);
    if (slot >= slots.count) return {};
    if (slot >= slots.window && attention.top) return {NULL, wn_list_of(attention, row) + slot - slots.window};
    if (slot >= slots.window) return {wn_paged_latent(attention.latents, at, slot - slots.window, window.row_bytes)};
    return {wn_ring_part(window, at, row, slot, 0)};
}

/* A slot that has no row gets the token's own, which is as finite as the result. */
WN_DEVICE wn_found_latent follow(lead lead, const wn_latent_attention &attention, const wn_row &at, int row) {
    if (lead.id) {
        int id = *lead.id;
        const uint8_t *stored = wn_paged_latent(attention.latents, at, max(id, 0), attention.window.row_bytes);
        lead.stored = id < 0 ? NULL : stored;
    }
    return {lead.stored ? lead.stored : wn_own_latent(attention, row), lead.stored != NULL};
}

WN_DEVICE void prefetch_row(const uint8_t *stored, int bytes) {
    for (int byte = 0; byte < bytes + 112; byte += 128) wn_prefetch_line(stored + min(byte, bytes - 1));
}

/* While a list holds a good part of a row's blocks, all of them are worth having in L2. */
WN_DEVICE void prefetch_blocks(const wn_latent_attention &attention, const wn_row &at, int stride) {
    int visible = attention.top && !at.behind ? (at.position + 1) / attention.latents.block : 0;
    int index = (threadIdx.x * gridDim.y + blockIdx.y) * stride + blockIdx.x, bytes = attention.window.row_bytes;
    if (visible <= PREFETCHED_BLOCKS && index < visible)
        prefetch_row(wn_paged_latent(attention.latents, at, index, bytes), bytes);
}

/* ---- Scoring. A warp has 64 columns, an FP8 group or the rotated values, and a lane 16 adjacent ones of
 * rows or heads g and g + 8. ---- */

template <int TILES> struct scoring_memory {
    float4 dots[TILES][WARPS][2][WN_WARP + 4]; /* each warp's part */
    wn_found_latent rows[TILES][WN_TILE];
    float4 squares[HEADS][WARPS / 4];
    alignas(16) float2 turns[WN_LATENT_ROTATED / 2];
    wn_address pages[KNOWN_PAGES];
};

WN_DEVICE bool has_rotated(void) {
    return wn_warp() == WARPS - 1;
}

/* Of packed values that are not rotated, `high.x` is the scale. */
struct stored_piece {
    uint4 low, high;
};

template <bool PACKED> WN_DEVICE stored_piece load_piece(const uint8_t *stored) {
    stored_piece piece = {};
    bool narrow = PACKED && !has_rotated();
    const uint4 *own =
        (const uint4 *)(stored + wn_warp() * WN_FP8_GROUP * (PACKED ? 1 : 2)) + wn_lane() % 4 * (narrow ? 1 : 2);
    piece.low = own[0];
    if (narrow)
        piece.high.x = stored[DIM + WN_LATENT_ROTATED + wn_warp()];
    else
        piece.high = own[1];
    return piece;
}

/* The low two codes. Moved into the bits of an f16, a code is worth 1/256 of its value. */
WN_DEVICE uint32_t widen_fp8(uint32_t codes, __half2 scale) {
    uint32_t bits;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((uint16_t)codes));
    __half2 values = __hmul2(*(const __half2 *)&bits, scale);
#else
    uint32_t spread = __byte_perm(codes, 0, 0x1404);
    bits = (spread & 0x80008000) | (spread & 0x7f007f00) >> 1;
    __half2 values = __hmul2(__hmul2(*(const __half2 *)&bits, __float2half2_rn(256)), scale);
#endif
    return *(const uint32_t *)&values;
}

template <bool PACKED> WN_DEVICE void unpack_piece(const stored_piece &piece, uint32_t pairs[LANE_PAIRS]) {
    const uint32_t *words = (const uint32_t *)&piece;
    if (PACKED && !has_rotated()) {
        __half2 scale = __float2half2_rn(__uint_as_float(piece.high.x << WN_FLOAT_MANTISSA));
#pragma unroll
        for (int p = 0; p < LANE_PAIRS; p++) pairs[p] = widen_fp8(words[p / 2] >> p % 2 * 16, scale);
        return;
    }
#pragma unroll
    for (int p = 0; p < LANE_PAIRS; p++) {
        float2 rotated = wn_widen_bf16(words[p]);
        pairs[p] = PACKED ? wn_pack_f16(rotated.x, rotated.y) : words[p];
    }
}

struct raw_queries {
    float4 fours[2][LANE_PAIRS / 2];
};

WN_DEVICE raw_queries load_queries(const wn_latent_attention &attention, int row) {
    raw_queries raw;
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int head = min(blockIdx.y * HEADS + wn_sum_row(2 * side), attention.heads - 1);
        const float *own = attention.q + ((size_t)row * attention.heads + head) * DIM +
                           threadIdx.x / WN_WARP * WN_FP8_GROUP + threadIdx.x % 4 * 16;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS / 2; i++) raw.fours[side][i] = wn_load4(own + 4 * i);
    }
    return raw;
}

/* Normalises and rotates them, into left operands. It is a barrier. */
template <int TILES>
WN_DEVICE void prepare_queries(scoring_memory<TILES> *shared, raw_queries raw, float epsilon,
                               uint32_t queries[LANE_PAIRS / 2][4]) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_PAIRS / 2; i++) squares = wn_dot4(raw.fours[side][i], raw.fours[side][i], squares);
        ((float *)shared->squares[wn_sum_row(2 * side)])[wn_warp()] = wn_warp_sum<4>(squares);
    }
    if (has_rotated()) {
        float2 *pairs = (float2 *)raw.fours;
#pragma unroll
        for (int p = 0; p < 2 * LANE_PAIRS; p++)
            pairs[p] = wn_turned(pairs[p], shared->turns[wn_lane() % 4 * LANE_PAIRS + p % LANE_PAIRS]);
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; side++) {
        float4 low = shared->squares[wn_sum_row(2 * side)][0], high = shared->squares[wn_sum_row(2 * side)][1];
        float factor = wn_query_factor(((low.x + low.y) + (low.z + low.w)) + ((high.x + high.y) + (high.z + high.w)),
                                       DIM, epsilon);
#pragma unroll
        for (int i = 0; i < LANE_PAIRS / 2; i++) {
            float4 four = wn_scale4(raw.fours[side][i], factor);
            queries[i][side] = wn_pack_f16(four.x, four.y), queries[i][2 + side] = wn_pack_f16(four.z, four.w);
        }
    }
}

WN_DEVICE uint32_t transposed(uint32_t pair) {
    uint32_t other;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(other) : "r"(pair));
    return other;
}

/* The warp's part of a tile's dot products. Given `values`, it also leaves its columns there. */
template <bool PACKED>
WN_DEVICE void multiply_tile(const stored_piece pieces[2], const uint32_t queries[LANE_PAIRS / 2][4],
                             float4 dots[2][WN_WARP + 4], wn_tile_values *values) {
    uint32_t upper[LANE_PAIRS], lower[LANE_PAIRS];
    unpack_piece<PACKED>(pieces[0], upper), unpack_piece<PACKED>(pieces[1], lower);
    float sums[WN_TILE_SUMS] = {};
#pragma unroll
    for (int p = 0; p < LANE_PAIRS; p += 2) {
        uint32_t keys[4] = {upper[p], upper[p + 1], lower[p], lower[p + 1]};
        wn_multiply_tiles(sums, queries[p / 2], keys);
    }
    dots[0][wn_lane()] = {sums[0], sums[1], sums[2], sums[3]},
    dots[1][wn_lane()] = {sums[4], sums[5], sums[6], sums[7]};
    if (!values) return;
#pragma unroll
    for (int p = 0; p < LANE_PAIRS; p += 2) {
        uint4 operand = {transposed(upper[p]), transposed(lower[p]), transposed(upper[p + 1]),
                         transposed(lower[p + 1])};
        values->bands[2 * wn_warp() + wn_lane() / 16][p / 2 % 2][wn_lane() % 16 + p / 4 * 16] = operand;
    }
}

/* A thread for each head and slot; a warp has heads g and g + 8. */
WN_DEVICE void share_tile(const float4 dots[WARPS][2][WN_WARP + 4], const wn_found_latent rows[WN_TILE],
                          wn_tile_shares *out) {
    int half = wn_lane() / 16, holder = 4 * wn_warp() + wn_lane() / 4 % 4, e = wn_lane() % 4, side = wn_sum_side(e);
    float score = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) score += ((const float *)&dots[warp][half][holder])[e];
    bool valid = rows[8 * half + 2 * (holder % 4) + e % 2].valid;
    int power = valid ? __float2int_ru(score) : WN_NO_POWER;
    int2 powers = {__reduce_max_sync(WN_ALL_LANES, side ? WN_NO_POWER : power),
                   __reduce_max_sync(WN_ALL_LANES, side ? power : WN_NO_POWER)};
    float share = valid ? wn_exp2(score - (float)(side ? powers.y : powers.x)) : 0;
    wn_store1((__half *)&out->shares[holder] + 4 * half + e, share);
    out->powers[wn_warp()] = powers;
}

struct other_rings {
    wn_ring_rows rings[2];
};

/* The first `stride` blocks go over the tiles of a row, TILES at a time, for 16 of its heads. */
template <bool PACKED, int TILES>
static __global__ void __launch_bounds__(THREADS, TILES > 2 ? 2 : 3)
    share_latents(const __grid_constant__ wn_latent_attention attention, wn_decode_part part, int stride,
                  const __grid_constant__ other_rings others) {
    scoring_memory<TILES> *shared = wn_shared_as<scoring_memory<TILES>>();
    wn_release_next();
    if (blockIdx.x >= stride) {
        int saver = wn_further_block(stride), earlier = wn_ring_savers(others.rings[0]), which = saver >= earlier;
        if (saver < earlier + wn_ring_savers(others.rings[1]))
            wn_save_slice(others.rings[which], saver - which * earlier);
        return;
    }
    int row = part.first_row + blockIdx.z, own = threadIdx.x / WN_TILE * stride * WN_TILE + threadIdx.x % WN_TILE;
    wn_row at = attention.window.rows.table[row];
    int tiles = wn_uniform(WN_CEIL_DIV(wn_count_slots(attention, at.position).count, WN_TILE));
    if (blockIdx.x >= tiles) return;
    bool finds = threadIdx.x < TILES * WN_TILE, keeps = wn_warp() % gridDim.y == blockIdx.y;
    lead next = finds ? find_lead(attention, at, row, blockIdx.x * WN_TILE + own) : lead{};
    if (next.stored && blockIdx.y == 0) prefetch_row(next.stored, attention.window.row_bytes);
    prefetch_blocks(attention, at, stride);
    if (attention.top) wn_keep_pages(at, shared->pages);
    if (has_rotated()) shared->turns[wn_lane()] = wn_turn(attention.frequencies[wn_lane()], at.position);

    __syncthreads();
    wn_await_inputs();

    raw_queries raw = load_queries(attention, row);
    uint32_t queries[LANE_PAIRS / 2][4];
    auto take_tiles = [&](int first, lead lead, bool with_queries) {
        if (finds) shared->rows[threadIdx.x / WN_TILE][threadIdx.x % WN_TILE] = follow(lead, attention, at, row);
        __syncthreads();
        stored_piece pieces[TILES][2];
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
            pieces[i / 2][i % 2] = load_piece<PACKED>(shared->rows[i / 2][wn_sum_row(2 * i)].stored);
        if (with_queries) prepare_queries(shared, raw, attention.epsilon, queries);
#pragma unroll
        for (int i = 0, tile = first; i < TILES && tile < tiles; i++, tile += stride)
            multiply_tile<PACKED>(pieces[i], queries, shared->dots[i][wn_warp()],
                                  keeps ? wn_values_of(part) + tile : NULL);
        __syncthreads();
#pragma unroll
        for (int i = 0, tile = first; i < TILES && tile < tiles; i++, tile += stride)
            share_tile(shared->dots[i], shared->rows[i], wn_shares_of(part) + tile);
    };
    take_tiles(blockIdx.x, next, true);
#pragma unroll 1
    for (int first = blockIdx.x + TILES * stride; first < tiles; first += TILES * stride) {
        __syncthreads();
        take_tiles(first, finds ? find_lead(attention, at, row, first * WN_TILE + own) : lead{}, false);
    }
}

/* Which block takes a tile changes no bit. A lone row takes few registers, and leaves room for the next product. */
void wn_share_latents(wn_cuda *cuda, const wn_latent_attention *attention, wn_decode_part part,
                      const wn_ring_rows others[2]) {
    enum { FEW = 2, MANY = 5, LEAST_STRIDE = 8, FEW_BLOCKS = 3 /* of a multiprocessor */ };
    int copies = WN_CEIL_DIV(attention->heads, HEADS) * part.rows, stride = WN_CEIL_DIV(part.most_tiles, FEW);
    if (part.rows == 1 || stride * copies > FEW_BLOCKS * cuda->multiprocessors)
        stride = WN_MIN(stride, WN_MAX(cuda->multiprocessors / copies, LEAST_STRIDE));
    bool packed = attention->latents.format.storage == WN_LATENT_PACKED;
    bool few = !packed || part.rows == 1 || part.most_tiles <= FEW * stride;
    wn_grid grid(wn_decode_blocks(attention, part, stride, wn_ring_savers(others[0]) + wn_ring_savers(others[1])),
                 THREADS, few ? sizeof(scoring_memory<FEW>) : sizeof(scoring_memory<MANY>));
    auto kernel = !packed ? share_latents<false, FEW> : few ? share_latents<true, FEW> : share_latents<true, MANY>;
    wn_launch(cuda, grid, "share_latents", kernel, *attention, part, stride, {{others[0], others[1]}});
}
