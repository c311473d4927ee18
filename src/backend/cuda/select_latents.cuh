/* What the kernels that score latent keys share. On tensor cores keys are left operands, and a row's heads are the
 * product's columns, so a lane sums over them by itself. A lane takes a "quarter" of a key: eight adjacent values of
 * each FP4 group. Queries are laid out to match. */
#ifndef WN_BACKEND_CUDA_SELECT_LATENTS_CUH
#define WN_BACKEND_CUDA_SELECT_LATENTS_CUH

#include "backend/cuda/latent/rows.cuh"
#include "backend/cuda/select.cuh"
#include "backend/cuda/warpgroup.cuh"

/* The shape that tensor cores take; fewer heads are padded. */
enum { WN_INDEX_HEADS = 64, WN_INDEX_DIM = 128, WN_INDEX_ROTATED = 64, WN_QUARTER_PAIRS = 16 };

/* A part of a step. */
struct wn_latent_scoring {
    wn_selection part;
    wn_latent_layout keys;
    const float *q, *weights, *frequencies;
    int heads;
    void *prepared; /* each row's queries, as its kernel wants them */
};

/* Scores a prompt's FP4 keys on Hopper's FP8 units, where wn_has_fp8_scores. A row's queries take less scratch than
 * they would as f16. */
void wn_score_in_fp8(wn_cuda *cuda, const wn_latent_scoring *job, int widest);

void wn_score_in_decode(wn_cuda *cuda, const wn_latent_scoring *job, int widest);

/* ---- Queries. A block of eight warps prepares a row's. Four lanes share a head, each with the same quarter as of a
 * key. ---- */

enum { WN_WARP_QUERIES = 8, WN_QUERY_THREADS = 4 * WN_INDEX_HEADS, WN_QUERY_VALUES = WN_INDEX_DIM / 4 };

typedef wn_staged<WN_INDEX_HEADS, WN_INDEX_DIM> wn_staged_queries;

struct wn_raw_query {
    float values[WN_QUERY_VALUES];
};

struct wn_query_turns {
    float2 pairs[WN_INDEX_ROTATED / 8];
};

/* It reads weights alone, so it may precede wn_await_inputs. */
WN_DEVICE wn_query_turns wn_find_turns(const wn_latent_scoring &job, int position) {
    float2 turn = wn_turn(job.frequencies[wn_lane()], position);
    wn_query_turns turns;
#pragma unroll
    for (int i = 0; i < WN_INDEX_ROTATED / 8; i++) {
        int pair = i / 4 * 16 + wn_lane() % 4 * 4 + i % 4;
        turns.pairs[i] = {__shfl_sync(WN_ALL_LANES, turn.x, pair), __shfl_sync(WN_ALL_LANES, turn.y, pair)};
    }
    return turns;
}

/* Heads past the last repeat it, and must get a weight of 0. */
WN_DEVICE wn_raw_query wn_load_query(const wn_latent_scoring &job, int row) {
    const float *head = job.q + ((size_t)row * job.heads + min(threadIdx.x / 4, job.heads - 1)) * WN_INDEX_DIM;
    wn_raw_query query;
#pragma unroll
    for (int i = 0; i < WN_QUERY_VALUES; i += 4) {
        float4 four = wn_load4(head + i / 8 * WN_FP4_GROUP + wn_lane() % 4 * 8 + i % 8);
        query.values[i] = four.x, query.values[i + 1] = four.y, query.values[i + 2] = four.z,
        query.values[i + 3] = four.w;
    }
    return query;
}

/* The bits of wn_round_latent. Adding a number whose last place is FP4's step there rounds to that step. */
WN_DEVICE void wn_round_query(float (&values)[WN_QUERY_VALUES]) {
#pragma unroll
    for (int level = 0; level < 7; level++) {
        int step = 1 << (level < 3 ? level : level < 5 ? level - 3 : level - 2);
#pragma unroll
        for (int i = 0; i < WN_QUERY_VALUES; i++) {
            float own = values[i], other = values[i ^ step];
            if (level == 3 || level == 4)
                values[i] = fmaf(wn_lane() & step ? -1 : 1, own, __shfl_xor_sync(WN_ALL_LANES, own, step));
            else if (!(i & step))
                values[i] = __fadd_rn(own, other), values[i ^ step] = __fsub_rn(own, other);
        }
    }
#pragma unroll
    for (int first = 0; first < WN_QUERY_VALUES; first += WN_FP4_GROUP / 4) {
        float most = 0;
#pragma unroll
        for (int i = first; i < first + WN_FP4_GROUP / 4; i++)
            most = fmaxf(most, fabsf(values[i] = __fmul_rn(values[i], (float)M_SQRT2 / 16)));
        uint32_t scale = wn_group_scale<wn_e2m1>(__float_as_uint(wn_warp_max<4>(most))) << WN_FLOAT_MANTISSA;
#pragma unroll
        for (int i = first; i < first + WN_FP4_GROUP / 4; i++) {
            float power = __uint_as_float(max(__float_as_uint(values[i]) & 0x7f800000, scale));
            values[i] = fmaf(power, -0x1.8p22f, fmaf(power, 0x1.8p22f, values[i]));
        }
    }
}

/* Rotates and rounds, into the pairs of wn_widen_quarter. */
WN_DEVICE void wn_make_query(const wn_latent_scoring &job, const wn_query_turns &turns, wn_raw_query query,
                             uint32_t pairs[WN_QUARTER_PAIRS]) {
    float *rotated = query.values + (WN_INDEX_DIM - WN_INDEX_ROTATED) / 4;
#pragma unroll
    for (int i = 0; i < WN_INDEX_ROTATED / 8; i++) {
        float2 pair = wn_turned({rotated[2 * i], rotated[2 * i + 1]}, turns.pairs[i]);
        rotated[2 * i] = pair.x, rotated[2 * i + 1] = pair.y;
    }
    if (job.keys.format.rounding) wn_round_query(query.values);
#pragma unroll
    for (int i = 0; i < WN_QUARTER_PAIRS; i++)
        pairs[i] = wn_pack_f16(query.values[i / 4 * 8 + i % 4], query.values[i / 4 * 8 + i % 4 + 4]);
}

/* Word i of each quarter goes to piece i of the head's row, where products look for what meets that word of a key. */
template <int WORDS, typename S> WN_DEVICE void wn_stage_query(S &queries, const uint32_t (&words)[WORDS]) {
#pragma unroll
    for (int i = 0; i < WORDS; i++)
        ((uint32_t *)wn_piece(queries, 0, threadIdx.x / 4, i / 8, i % 8))[wn_lane() % 4] = words[i];
}

/* ---- Keys, from FP4 or f16 ---- */

template <bool PACKED> struct wn_stored_quarter {
    uint32_t words[PACKED ? WN_QUARTER_PAIRS / 4 : WN_QUARTER_PAIRS], scales;
};

template <bool PACKED> WN_DEVICE wn_stored_quarter<PACKED> wn_load_quarter(const uint8_t *key) {
    wn_stored_quarter<PACKED> quarter;
#pragma unroll
    for (int group = 0; group < WN_INDEX_DIM / WN_FP4_GROUP; group++) {
        if constexpr (PACKED) {
            quarter.words[group] = ((const uint32_t *)key)[4 * group + wn_lane() % 4];
        } else {
            uint4 piece = ((const uint4 *)key)[4 * group + wn_lane() % 4];
            memcpy(quarter.words + 4 * group, &piece, sizeof piece);
        }
    }
    quarter.scales = PACKED ? *(const uint32_t *)(key + WN_INDEX_DIM / 2) : 0;
    return quarter;
}

/* As f16, which holds FP4 values exactly. A word's pair p is its values p and p + 4. Moved into place in an f16, a code
 * is 2^-14 of its value. */
template <bool PACKED>
WN_DEVICE void wn_widen_quarter(const wn_stored_quarter<PACKED> &quarter, uint32_t pairs[WN_QUARTER_PAIRS]) {
#pragma unroll
    for (int p = 0; p < WN_QUARTER_PAIRS; p++) {
        int group = p / 4, i = p % 4;
        if constexpr (PACKED) {
            __half2 scale =
                __float2half2_rn(__uint_as_float((quarter.scales >> 8 * group & 0xff) << WN_FLOAT_MANTISSA));
            uint32_t codes = quarter.words[group] >> 4 * i,
                     bits = (codes << 9 & 0x0e000e00) | (codes << 12 & 0x80008000);
            __half2 values = __hmul2(__hmul2(*(const __half2 *)&bits, __float2half2_rn(0x1p14f)), scale);
            pairs[p] = *(const uint32_t *)&values;
        } else {
            pairs[p] = __byte_perm(quarter.words[4 * group + i / 2], quarter.words[4 * group + i / 2 + 2],
                                   i % 2 ? 0x7632 : 0x5410);
        }
    }
}

/* As row g + 8 * side of the left operands for a tile of keys. */
template <bool PACKED>
WN_DEVICE void wn_place_key(uint32_t tile[WN_INDEX_DIM / WN_TILE][4], int side,
                            const wn_stored_quarter<PACKED> &quarter) {
    uint32_t pairs[WN_QUARTER_PAIRS];
    wn_widen_quarter(quarter, pairs);
#pragma unroll
    for (int p = 0; p < WN_QUARTER_PAIRS; p++) {
        asm volatile("" : "+r"(pairs[p])); /* made here, not among the products */
        tile[p / 2][p % 2 * 2 + side] = pairs[p];
    }
}

template <bool PACKED>
WN_DEVICE const uint8_t *wn_index_row(const wn_latent_layout &keys, const wn_row &at, int index) {
    const wn_latent_format format = {PACKED ? WN_LATENT_PACKED : WN_LATENT_F16, WN_ROUND_FP4, WN_INDEX_DIM};
    return wn_paged_latent(keys, at, index, wn_latent_bytes(&format));
}

/* Row g + 8 * side of a warp's tile n is its key 16 n + 2 g + side. Here k is 2 n + side. */
template <bool PACKED>
WN_DEVICE const uint8_t *wn_lane_key(const wn_latent_layout &keys, const wn_row &at, int first, int k, int visible) {
    return wn_index_row<PACKED>(keys, at, min(first + k / 2 * WN_TILE + wn_lane() / 4 * 2 + k % 2, visible - 1));
}

/* ---- Scores ---- */

/* A lane's shares of the scores of its two keys in each of COUNT tiles. The weights of its columns are pairs, APART
 * apart. */
template <int APART, int COUNT, int TILES>
WN_DEVICE void wn_weigh_heads(const float (*dots)[TILES][WN_TILE_SUMS], const float2 *weights, float2 *shares) {
#pragma unroll
    for (int i = 0; i < TILES * WN_TILE_SUMS; i++) {
        int e = i % WN_TILE_SUMS;
        float2 pair = weights[i / 4 * APART];
#pragma unroll
        for (int n = 0; n < COUNT; n++) {
            float &sum = wn_sum_side(e) ? shares[n].y : shares[n].x;
            sum = fmaf(e % 2 ? pair.y : pair.x, fmaxf(dots[n][i / WN_TILE_SUMS][e], 0), i < 4 && e % 2 == 0 ? 0 : sum);
        }
    }
}

/* The same from f16 keys and queries. If TOGETHER, four warps make the products as one. */
template <bool TOGETHER, int COUNT>
WN_DEVICE void wn_score_tiles(const uint32_t (*keys)[WN_INDEX_DIM / WN_TILE][4], wn_staged_queries &queries,
                              const float *weights, float2 *shares) {
    enum { HEAD_TILES = WN_INDEX_HEADS / WN_TILE, DIM_TILES = WN_INDEX_DIM / WN_TILE };
    float dots[COUNT][HEAD_TILES][WN_TILE_SUMS];
    if constexpr (TOGETHER) {
        uint64_t right = wn_describe_staged(queries);
        wn_begin_products();
#pragma unroll
        for (int i = 0; i < COUNT * DIM_TILES; i++)
            wn_start_four<true>(dots[i % COUNT], keys[i % COUNT][i / COUNT],
                                right + wn_tile_distance(queries, 0, i / COUNT), i >= COUNT);
        wn_end_products();
#pragma unroll
        for (int n = 0; n < COUNT; n++) wn_pin_sums(dots[n]);
    } else {
        memset(dots, 0, sizeof dots);
#pragma unroll
        for (int i = 0; i < DIM_TILES * HEAD_TILES; i++) {
            uint32_t right[4];
            wn_load_transposed(right, queries, i % HEAD_TILES, i / HEAD_TILES);
#pragma unroll
            for (int n = 0; n < COUNT; n++) wn_multiply_tiles(dots[n][i % HEAD_TILES], keys[n][i / HEAD_TILES], right);
        }
    }
    wn_weigh_heads<4, COUNT>(dots, (const float2 *)(weights + wn_sum_column(0)), shares);
}

/* Of two lanes `step` apart, the lower gets the total of their `low`, and the other that of their `high`. */
WN_DEVICE float wn_trade_scores(float low, float high, int step) {
    return (wn_lane() & step ? high : low) + __shfl_xor_sync(WN_ALL_LANES, wn_lane() & step ? low : high, step);
}

/* Trading a tile's two shares a step of 1 apart, and two tiles' results a step of 2, leaves a lane this key's score. */
WN_DEVICE int wn_scored_key(void) {
    return wn_lane() / 2 % 2 * WN_TILE + wn_lane() / 4 * 2 + wn_lane() % 2;
}

#endif
