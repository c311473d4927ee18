/* The arithmetic of the thin kernel: how inputs are stored in shared memory, and a warp's product with a tile. Lane
 * 4r + t reads row r of the tile. Every member of a team goes through the same operations, spelt out so that the
 * compiler cannot contract them differently for teams of different sizes. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_MULTIPLY_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_MULTIPLY_CUH

#include "backend/cuda/matrix/thin_copy.cuh"
#include "backend/cuda/matrix/thin_plan.cuh"

/* ---- Inputs ---- */

struct wn_eight {
    float4 low, high;
};

WN_DEVICE float larger_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
    return a;
}

WN_DEVICE float largest_of(float4 a) {
    return larger_or_nan(larger_or_nan(a.x, a.y), larger_or_nan(a.z, a.w));
}

/* Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits. */
WN_DEVICE uint32_t round_to_bytes(float4 a, float factor) {
    const float magic = 12582912;
    uint32_t low = permute(__float_as_uint(fmaf(a.x, factor, magic)), __float_as_uint(fmaf(a.y, factor, magic)), 0x40);
    uint32_t high = permute(__float_as_uint(fmaf(a.z, factor, magic)), __float_as_uint(fmaf(a.w, factor, magic)), 0x40);
    return permute(low, high, 0x5410);
}

WN_DEVICE bool wn_is_int8(wn_input_format format) {
    return format >= WN_INPUT_INT8;
}

/* The bytes from one group of the first member's inputs to the next. */
template <int TEAM> WN_DEVICE unsigned wn_input_step(wn_input_format format) {
    return wn_is_int8(format) ? wn_group_bytes(TEAM) : format == WN_INPUT_BF16 ? 2 * WN_GROUP : 4 * WN_GROUP;
}

/* Where, within its group, a lane's eight values go. Four adjacent lanes hold a group. */
WN_DEVICE unsigned wn_lane_offset(wn_input_format format) {
    unsigned t = threadIdx.x % 4;
    return format == WN_INPUT_WOVEN ? t / 2 * 16 + t % 2 * 2
                                    : t * (wn_is_int8(format)        ? 8
                                           : format == WN_INPUT_BF16 ? 16
                                                                     : 32);
}

/* Returns the group's scale, sum and first half's sum, for the first of its lanes. */
WN_DEVICE float3 store_int8(wn_input_format format, unsigned place, wn_eight values) {
    float largest = larger_or_nan(largest_of(values.low), largest_of(values.high)), inverse;
    WN_EACH(i, 2) largest = larger_or_nan(largest, __shfl_xor_sync(WN_ALL_LANES, largest, 1 << i));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaxf(largest, 1e-30f)));
    float factor = 127 * inverse, scale = largest * (1.0f / 127);
    uint2 codes = make_uint2(round_to_bytes(values.low, factor), round_to_bytes(values.high, factor));
    int half = __dp4a((int)codes.x, 0x01010101, __dp4a((int)codes.y, 0x01010101, 0));
    half += __shfl_xor_sync(WN_ALL_LANES, half, 1);
    int other = __shfl_xor_sync(WN_ALL_LANES, half, 2);
    bool plain = format == WN_INPUT_INT8;
    codes = make_uint2(permute(codes.x, codes.y, plain ? 0x3210 : 0x5140),
                       permute(codes.x, codes.y, plain ? 0x7654 : 0x7362));
    if (format != WN_INPUT_WOVEN) *wn_shared_at<uint2>(place) = codes;
    WN_EACH(i, 4) {
        if (format == WN_INPUT_WOVEN)
            wn_shared_at<uint16_t>(place)[2 * i] = (uint16_t)((i < 2 ? codes.x : codes.y) >> 16 * (i % 2));
    }
    return {scale, scale * (half + other), scale * half};
}

/* A whole warp stores adjacent eights of each member. `place` is the first member's. */
template <bool PRECISE, int TEAM>
WN_DEVICE void wn_store_inputs(wn_input_format format, unsigned place, unsigned pitch, const wn_eight values[TEAM]) {
    if (PRECISE) {
        WN_EACH(i, TEAM) * wn_shared_at<wn_eight>(place + i * pitch) = values[i];
    } else if (format == WN_INPUT_BF16) {
        WN_EACH(i, TEAM) { /* in the order that multiply_floats needs */
            uint2 low = wn_pack_bf16(values[i].low), high = wn_pack_bf16(values[i].high);
            *wn_shared_at<uint4>(place + i * pitch) = make_uint4(low.x, high.x, low.y, high.y);
        }
    } else {
        float3 s[TEAM];
        WN_EACH(i, TEAM) s[i] = store_int8(format, place + i * WN_GROUP, values[i]);
        float4 *summary = wn_shared_at<float4>(place + TEAM * WN_GROUP);
        if (threadIdx.x % 4) return;
        if constexpr (TEAM == 1) {
            *summary = {s[0].x, s[0].y, s[0].z};
        } else {
            summary[0] = {s[0].x, s[1].x, s[2].x, s[3].x}, summary[1] = {s[0].y, s[1].y, s[2].y, s[3].y};
            summary[2] = {s[0].z, s[1].z, s[2].z, s[3].z};
        }
    }
}

/* ---- Products ---- */

/* A lane's places for one stride. */
struct wn_thin_cursor {
    unsigned weights, last_weights; /* past the end of the row, it reads the last again, whose inputs are zeros */
    unsigned x, summaries;
};

/* A warp's share of a block: of one tile in each round, every splits-th stride. Chunk after chunk arrives in the slots
 * of the ring. */
struct wn_thin_work {
    /* The lane's own. */
    wn_thin_cursor first; /* whose weights count from the start of a slot, less the skew */
    unsigned x_step;      /* 0 if it reads zeros */
    unsigned skew;        /* the low bits of its row's address in memory */
    unsigned sums;

    /* The warp's. */
    int rounds, strides, chunks, chunk_strides;
    unsigned weight_step, summary_step, chunk_bytes, round_skew, round_sums;
    unsigned signals, ring, slot_bytes, slots;
    unsigned codebook, members, input_pitch, sum_pitch;
};

WN_DEVICE unsigned wn_arrived_signal(unsigned signals, unsigned slot) {
    return signals + 16 * slot;
}

WN_DEVICE unsigned wn_used_signal(unsigned signals, unsigned slot) {
    return signals + 16 * slot + 8;
}

/* `stride` adds to the sums, and `store` writes them to an address. Without CHUNKS, the skew never changes. */
template <bool CHUNKS, typename STRIDE, typename STORE>
WN_DEVICE void each_tile(const wn_thin_work *work, STRIDE stride, STORE store) {
    unsigned slot = 0, parity = 0, skew = work->skew, out = work->sums;
    int rounds = work->rounds;
#pragma unroll 1
    do {
        float sums[WN_TEAM] = {};
        wn_thin_cursor at = work->first;
        int left = work->strides, chunk = 0;
#pragma unroll 1
        do {
            unsigned before = chunk * work->chunk_bytes;
            unsigned row = work->ring + slot * work->slot_bytes + (skew + before) % 16;
            at.weights = row + work->first.weights, at.last_weights = row + work->first.last_weights - before;
            int end = CHUNKS ? max(left - work->chunk_strides, 0) : 0;
            wn_signal_await(wn_arrived_signal(work->signals, slot), parity);
#pragma unroll 1
            for (; left > end; left--) {
                stride(at, sums);
                at.weights += work->weight_step, at.x += work->x_step, at.summaries += work->summary_step;
            }
            wn_signal_arrive(wn_used_signal(work->signals, slot));
            if (++slot == work->slots) slot = 0, parity ^= 1;
        } while (CHUNKS && ++chunk < work->chunks);
        store(sums, out);
        out += work->round_sums;
        if (CHUNKS) skew += work->round_skew;
    } while (--rounds);
}

/* The four lanes of a row add up their sums. Lane t gets member t's, by the same additions as a team of one. */
template <int MEMBERS> WN_DEVICE void store_row_sums(const float own[WN_TEAM], unsigned out, unsigned members) {
    bool odd = threadIdx.x & 1, high = threadIdx.x & 2;
    float sum = own[0];
    if constexpr (MEMBERS == 1) {
        WN_EACH(i, 2) sum += __shfl_xor_sync(WN_ALL_LANES, sum, 1 << i);
    } else {
        float low_pair = (odd ? own[1] : own[0]) + __shfl_xor_sync(WN_ALL_LANES, odd ? own[0] : own[1], 1);
        float high_pair = (odd ? own[3] : own[2]) + __shfl_xor_sync(WN_ALL_LANES, odd ? own[2] : own[3], 1);
        sum = (high ? high_pair : low_pair) + __shfl_xor_sync(WN_ALL_LANES, high ? low_pair : high_pair, 2);
    }
    if (threadIdx.x % 4 < (MEMBERS == 1 ? 1 : members)) *wn_shared_at<float>(out) = sum;
}

/* Group `first + i`, as the type's format of inputs orders it. `first` is a multiple of the lane's groups. */
template <wn_type TYPE, typename BLOCK>
WN_DEVICE void describe_for_inputs(wn_group *out, const BLOCK *block, unsigned first, unsigned i, unsigned codebook) {
    if constexpr (wn_codebook_bytes(TYPE) > 0)
        wn_describe(out, block, first | i, wn_shared_at<uint8_t>(codebook));
    else
        wn_describe(out, block, first | i);
}

/* In the top bits of a byte, q xor 1 is the signed 64 (1 - q). */
template <wn_type>
WN_DEVICE void describe_for_inputs(wn_group *out, const wn_block_q2_0 *block, unsigned, unsigned g, unsigned) {
    uint32_t words[4];
    read_words<4, 2>(words, block->qs);
    WN_EACH(i, 8)
    out->codes[i] = logic<AND_XOR>(words[2 * g + i / 4] << (6 - 2 * (i % 4)), each_byte(0xc0), each_byte(0x40));
    signed_codes(out, read_f16(&block->d) * (-1.0f / 64));
}

/* Likewise q xor 4 is 32 (q - 4). Shifts to the left run as multiplications, beside the logic. */
template <wn_type>
WN_DEVICE void describe_for_inputs(wn_group *out, const wn_block_q3_k *block, unsigned first, unsigned g, unsigned) {
    uint32_t low[8], high[8];
    read_words<8, 2>(low, block->qs + 8 * first), read_words<8, 2>(high, block->qh, first);
    WN_EACH(i, 8) {
        uint32_t both = logic<CHOOSE>(g < 3 ? low[i] << (5 - 2 * g) : low[i] >> 1, high[i] << (7 - g), each_byte(0x60));
        out->codes[i] = logic<AND_XOR>(both, each_byte(0xe0), each_byte(0x80));
    }
    q3_k_scales(out, block, first | g, read_f16(&block->d) / 32);
    out->coding = WN_SIGNED;
}

/* A nibble's low bits pick a magnitude and its third the sign, so a byte permute makes four codes. One multiplication
 * spreads the seven stored signs, in zipped order; the eighth makes their number even. */
template <wn_type>
WN_DEVICE void describe_for_inputs(wn_group *out, const wn_block_iq2_xxs *block, unsigned first, unsigned g,
                                   unsigned codebook) {
    uint32_t words[4], magnitudes = 0x002b1908 | threadIdx.x << 24; /* the unused byte keeps it in a register */
    read_words<4, 2>(words, &block->groups[first]);
    WN_EACH(k, 4) {
        uint32_t signs = bits(words[2 * g + 1], 7 * k, 7), spread = signs * 0x00810204 + (__popc(signs) << 30);
        uint32_t picks =
            logic<AND_OR>(spread, 0x44444444, *wn_shared_at<uint32_t>(__dp4a(words[2 * g], 4u << 8 * k, codebook)));
        WN_EACH(i, 2) out->codes[2 * k + i] = permute(magnitudes, 0x00d5e7f8, picks >> 16 * i);
    }
    signed_codes(out, odd_scale(read_f16(&block->d) / 8, words[2 * g + 1] >> 28));
}

/* Each lane wants a dot product of its own. The group's halves are rows r and r + 8 of A, and B is zero but where
 * columns 2t and 2t + 1 meet lane t's depths, so the lane's own c[0] and c[3] are the two halves' dot products. */
template <int TEAM, int MEMBERS>
WN_DEVICE void add_group(float sums[MEMBERS], const wn_group *group, unsigned x, unsigned summary) {
    struct __align__(16) {
        float scales[TEAM], sums[TEAM], first_halves[TEAM];
    }
    of = *wn_shared_at<decltype(of)>(summary);
    const uint32_t *codes = group->codes;
    const uint32_t a[2][4] = {{codes[0], codes[4], codes[1], codes[5]}, {codes[2], codes[6], codes[3], codes[7]}};
    float offsets[2];
    WN_EACH(half, 2) {
        offsets[half] =
            group->coding == WN_AFFINE ? group->offset[half] : __fmul_rn(-group->centre, group->scale[half]);
    }
    WN_EACH(i, MEMBERS) {
        uint4 b = *wn_shared_at<uint4>(x + i * WN_GROUP);
        int c[4] = {};
        wn_mma_int8(c, a[0], b.x, b.y);
        wn_mma_int8(c, a[1], b.z, b.w);
        if (group->coding != WN_SIGNED) sums[i] = fmaf(offsets[1], of.sums[i], sums[i]);
        if (group->coding != WN_SIGNED && group->halves)
            sums[i] = fmaf(__fsub_rn(offsets[0], offsets[1]), of.first_halves[i], sums[i]);
        sums[i] = group->halves
                      ? fmaf(fmaf(group->scale[1], c[3], __fmul_rn(group->scale[0], c[0])), of.scales[i], sums[i])
                      : fmaf(__fmul_rn(group->scale[0], of.scales[i]), c[0] + c[3], sums[i]);
    }
}

/* The first MEMBERS of the form's team are multiplied. */
template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, wn_thin_form FORM, int MEMBERS>
WN_DEVICE void multiply_blocks(const wn_thin_work *work) {
    constexpr int TEAM = wn_team_of(FORM);
    constexpr unsigned GROUPS = wn_lane_groups(TYPE, BLOCK_GROUPS), LANES_A_BLOCK = BLOCK_GROUPS / GROUPS;
    auto stride = [&](wn_thin_cursor at, float sums[WN_TEAM]) {
        const BLOCK *block = wn_shared_at<BLOCK>(min(at.weights, at.last_weights));
#pragma unroll(TYPE == WN_Q6_K && MEMBERS > 1 ? 1 : GROUPS) /* that would not fit in the registers */
        for (unsigned i = 0; i < GROUPS; i++) {
            wn_group group;
            describe_for_inputs<TYPE>(&group, block, threadIdx.x % LANES_A_BLOCK * GROUPS, i, work->codebook);
            add_group<TEAM, MEMBERS>(sums, &group, at.x + i * wn_group_bytes(TEAM),
                                     at.summaries + i * wn_group_bytes(TEAM));
        }
    };
    each_tile<(FORM != WN_THIN_LEAN || wn_lean_chunks(TYPE))>(
        work, stride, [&](const float *sums, unsigned out) { store_row_sums<MEMBERS>(sums, out, work->members); });
}

/* Eight adjacent weights as bf16. */
template <wn_type TYPE> WN_DEVICE void read_eight(unsigned address, uint32_t pairs[4]) {
    if constexpr (TYPE == WN_F32) {
        wn_eight values = *wn_shared_at<wn_eight>(address);
        uint2 low = wn_pack_bf16(values.low), high = wn_pack_bf16(values.high);
        pairs[0] = low.x, pairs[1] = low.y, pairs[2] = high.x, pairs[3] = high.y;
    } else {
        read_words<4, 16>(pairs, wn_shared_at<uint8_t>(address));
    }
    if constexpr (TYPE == WN_F16)
        WN_EACH(i, 4) pairs[i] = wn_pack_bf16(wn_unpack_f16(pairs[i]).x, wn_unpack_f16(pairs[i]).y);
}

/* The order of columns within a product is free, so a lane's eight weights serve as its part of two B operands. Its
 * eight inputs, of member r, serve as A for both: the upper half of one result is wanted, and the lower of the other.
 * The lane gets member r's sums for rows 2t and 2t + 1. */
template <wn_type TYPE> WN_DEVICE void multiply_floats(const wn_thin_work *work) {
    constexpr unsigned GROUP_BYTES = (TYPE == WN_F32 ? 4 : 2) * WN_GROUP;
    auto stride = [&](wn_thin_cursor at, float sums[WN_TEAM]) {
        float upper[2][4] = {}, lower[2][4] = {};
        WN_EACH(i, 4) {
            uint32_t x[4], pairs[4];
            read_words<4, 16>(x, wn_shared_at<uint8_t>(at.x) + i * WN_GROUP * 2);
            read_eight<TYPE>(min(at.weights + i * GROUP_BYTES, at.last_weights), pairs);
            wn_mma_bf16(upper[i % 2], x, pairs[0], pairs[1]);
            wn_mma_bf16(lower[i % 2], x, pairs[2], pairs[3]);
        }
        WN_EACH(i, 2) sums[i] += (upper[0][i] + lower[0][2 + i]) + (upper[1][i] + lower[1][2 + i]);
    };
    each_tile<true>(work, stride, [&](const float *sums, unsigned out) {
        if (threadIdx.x % WN_WARP / 4 >= work->members) return;
        WN_EACH(i, 2) * wn_shared_at<float>(out + i * work->sum_pitch) = sums[i];
    });
}

WN_DEVICE void multiply_f32(const wn_thin_weights *weights, const wn_thin_work *work) {
    auto stride = [&](wn_thin_cursor at, float sums[WN_TEAM]) {
        unsigned first = threadIdx.x % (1 << weights->lane_shift) * weights->lane_groups;
        for (unsigned group = 0; group < weights->lane_groups; group++) {
            float values[WN_GROUP];
            wn_unpack_f32(weights->matrix.type, wn_shared_at<uint8_t>(min(at.weights, at.last_weights)), first + group,
                          values);
            WN_EACH(member, WN_TEAM) {
                if (member >= work->members) break;
                const float *x = wn_shared_at<float>(at.x + member * work->input_pitch) + group * WN_GROUP;
                float sum = 0;
                WN_EACH(i, WN_GROUP / 4) {
                    const float *w = values + 4 * i;
                    sum = wn_add_products(sum, make_float4(w[0], w[1], w[2], w[3]), wn_load4(x + 4 * i));
                }
                sums[member] += sum;
            }
        }
    };
    each_tile<true>(work, stride,
                    [&](const float *sums, unsigned out) { store_row_sums<WN_TEAM>(sums, out, work->members); });
}

template <wn_thin_form FORM, int MEMBERS> WN_DEVICE void multiply_narrow(int type, const wn_thin_work *work) {
    switch (type) {
    case WN_BF16: return multiply_floats<WN_BF16>(work);
    case WN_F16: return multiply_floats<WN_F16>(work);
    case WN_F32: return multiply_floats<WN_F32>(work);
#define MULTIPLY(name, suffix) \
    case WN_##name:            \
        return multiply_blocks<wn_block_##suffix, WN_##name, WN_##name##_VALUES / WN_GROUP, FORM, MEMBERS>(work);
        WN_BLOCK_TYPES(MULTIPLY)
#undef MULTIPLY
    }
}

/* Most teams of experts have one member whatever the step, so if ROUTED, the general kernel has those loops too. */
template <wn_thin_form FORM, bool ROUTED>
WN_DEVICE void wn_thin_multiply(const wn_thin_weights *weights, int type, const wn_thin_work *work) {
    if constexpr (FORM == WN_THIN_PRECISE)
        multiply_f32(weights, work);
    else if (FORM == WN_THIN_GENERAL && (!ROUTED || work->members > 1))
        multiply_narrow<FORM, WN_TEAM>(type, work);
    else
        multiply_narrow<FORM, 1>(type, work);
}

#endif
