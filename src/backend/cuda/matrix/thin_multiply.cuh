/* The arithmetic of the thin kernel: a warp's product with a tile. Lane 4r + t reads row r of the tile. Every member of
 * a team goes through the same operations, spelt out so that the compiler cannot contract them differently for teams of
 * different sizes. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_MULTIPLY_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_MULTIPLY_CUH

#include "backend/cuda/matrix/thin_copy.cuh"
#include "backend/cuda/matrix/thin_inputs.cuh"

/* A lane's places for one stride. */
struct wn_thin_cursor {
    unsigned weights, last_weights; /* past the end of the row, it reads the last again, whose inputs are zeros */
    unsigned x, summaries;

    /* In the wide kernel: to the second tile's weights, and to the next member's inputs. */
    unsigned twin, member_pitch;
};

/* A warp's share of a block: of one tile in each round, every splits-th stride. Chunk after chunk arrives in the slots
 * of the ring. */
struct __align__(16) wn_warp_work {
    struct {
        unsigned signals, ring, slot_bytes, chunk_bytes;
    } slot;
    struct {
        int strides, chunk_strides;
        unsigned weight_step, summary_step;
    } chunk;
    struct {
        unsigned slots, chunks, round_skew, round_sums;
    } next;
    struct {
        unsigned rounds, members, codebook, pitch; /* of the inputs if they are float32, and otherwise of the sums */
    } all;
};

/* A lane's. Only the lean kernel has registers for the warp's too. In the others they would spill, so they are parked
 * in shared memory. */
struct wn_thin_work {
    wn_thin_cursor first; /* whose weights count from the start of a slot, less the skew */
    unsigned skew;        /* the low bits of its row's address in memory */
    unsigned sums;
    unsigned parked;
    unsigned twin_skew; /* in the wide kernel; it counts from the first tile's */
    wn_warp_work warp;
};

/* Loads that the compiler may neither move nor keep. */
template <wn_thin_form FORM, typename T> WN_DEVICE T recall(const wn_thin_work *work, const T &four, unsigned offset) {
    if constexpr (FORM == WN_THIN_LEAN) return four;
    uint32_t words[4];
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(work->parked + offset));
    T found;
    memcpy(&found, words, sizeof found);
    return found;
}

#define WN_RECALL(work, part) recall<FORM>(work, (work)->warp.part, offsetof(wn_warp_work, part))

WN_DEVICE unsigned wn_arrived_signal(unsigned signals, unsigned slot) {
    return signals + 16 * slot;
}

WN_DEVICE unsigned wn_used_signal(unsigned signals, unsigned slot) {
    return signals + 16 * slot + 8;
}

/* A copy that the compiler cannot see through. Otherwise, what it spills for one type's loop, all loops reload. */
template <wn_thin_form FORM> WN_DEVICE wn_thin_work renewed(wn_thin_work work) {
    uint32_t words[offsetof(wn_thin_work, warp) / 4];
    memcpy(words, &work, sizeof words);
    WN_EACH(i, FORM == WN_THIN_LEAN ? 0 : (int)WN_COUNT(words))
    asm("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(words[i]));
    memcpy(&work, words, sizeof words);
    return work;
}

/* `stride` adds to the sums, and `store` writes them to an address. Without CHUNKS, the skew never changes. */
template <wn_thin_form FORM, bool CHUNKS, typename STRIDE, typename STORE>
WN_DEVICE void each_tile(const wn_thin_work *given, int rounds, STRIDE stride, STORE store) {
    wn_thin_work own = renewed<FORM>(*given), *work = &own;
    if (!CHUNKS) own.warp = {WN_RECALL(work, slot), WN_RECALL(work, chunk), WN_RECALL(work, next)}; /* there is room */
    unsigned slot = 0, parity = 0, skew = work->skew, out = work->sums;
#pragma unroll 1
    do {
        float sums[2 * WN_WIDE_TEAM] = {};
        wn_thin_cursor at = work->first;
        unsigned chunk = 0;
        decltype(work->warp.next) next;
#pragma unroll 1
        do {
            auto ring = CHUNKS ? WN_RECALL(work, slot) : own.warp.slot;
            auto steps = CHUNKS ? WN_RECALL(work, chunk) : own.warp.chunk;
            unsigned before = chunk * ring.chunk_bytes, row = ring.ring + slot * ring.slot_bytes + (skew + before) % 16;
            at.weights = row + work->first.weights, at.last_weights = row + work->first.last_weights - before;
            at.twin = work->first.twin + (skew + before + work->twin_skew) % 16 - (skew + before) % 16;
            int left =
                CHUNKS ? min(steps.strides - (int)chunk * steps.chunk_strides, steps.chunk_strides) : steps.strides;
            wn_signal_await(wn_arrived_signal(ring.signals, slot), parity);
#pragma unroll 1
            for (; left > 0; left--) {
                stride(at, sums);
                at.weights += steps.weight_step, at.x += steps.summary_step, at.summaries += steps.summary_step;
            }
            next = CHUNKS ? WN_RECALL(work, next) : own.warp.next;
            wn_signal_arrive(wn_used_signal(ring.signals, slot));
            if (++slot == next.slots) slot = 0, parity ^= 1;
        } while (CHUNKS && ++chunk < next.chunks);
        store(sums, out);
        out += next.round_sums;
        if (CHUNKS) skew += next.round_skew;
    } while (--rounds);
}

/* The four lanes of a row add up their sums. Lane t gets the t-th, by the same additions as if there were only one. */
template <int MEMBERS> WN_DEVICE float join_lanes(const float own[4]) {
    bool odd = threadIdx.x & 1, high = threadIdx.x & 2;
    float sum = own[0];
    if constexpr (MEMBERS == 1) {
        WN_EACH(i, 2) sum += __shfl_xor_sync(WN_ALL_LANES, sum, 1 << i);
    } else {
        float low_pair = (odd ? own[1] : own[0]) + __shfl_xor_sync(WN_ALL_LANES, odd ? own[0] : own[1], 1);
        float high_pair = (odd ? own[3] : own[2]) + __shfl_xor_sync(WN_ALL_LANES, odd ? own[2] : own[3], 1);
        sum = (high ? high_pair : low_pair) + __shfl_xor_sync(WN_ALL_LANES, high ? low_pair : high_pair, 2);
    }
    return sum;
}

template <int MEMBERS> WN_DEVICE void store_row_sums(const float own[WN_TEAM], unsigned out, unsigned members) {
    float sum = join_lanes<MEMBERS>(own);
    if (threadIdx.x % 4 < (MEMBERS == 1 ? 1 : members)) *wn_shared_at<float>(out) = sum;
}

/* Group `first + i`, as the type's format of inputs orders it. `first` is a multiple of the lane's groups. */
template <wn_type TYPE, typename BLOCK>
WN_DEVICE void describe_for_inputs(wn_group *out, const BLOCK *block, unsigned first, unsigned i, unsigned codebook) {
    if constexpr (wn_codebook_bytes(TYPE) > 0)
        wn_describe(out, block, first | i, codebook);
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

/* Two blocks of Q8_0 as one. Those are 17 whole words, so a row's four lanes read from different banks. */
struct wn_q8_0_pair {
    uint32_t words[2 * sizeof(wn_block_q8_0) / 4];
};

template <wn_type>
WN_DEVICE void describe_for_inputs(wn_group *out, const wn_q8_0_pair *pair, unsigned, unsigned g, unsigned) {
    const uint32_t *words = pair->words;
    WN_EACH(i, 8) out->codes[i] = g ? words[9 + i] : funnel(words[i], words[i + 1], 16);
    signed_codes(out, g ? wn_unpack_f16(words[8]).y : wn_unpack_f16(words[0]).x);
}

template <wn_type>
WN_DEVICE void describe_for_inputs(wn_group *out, const wn_block_iq2_xxs *block, unsigned first, unsigned g,
                                   unsigned codebook) {
    uint32_t words[4], magnitudes = 0x002b1908 | threadIdx.x << 24; /* the unused byte keeps it in a register */
    read_words<4, 2>(words, &block->groups[first]);
    WN_EACH(k, 4) {
        uint32_t picks = iq2_xxs_picks(words + 2 * g, k, codebook);
        WN_EACH(i, 2) out->codes[2 * k + i] = permute(magnitudes, 0x00d5e7f8, picks >> 16 * i);
    }
    signed_codes(out, iq2_xxs_scale(block, words + 2 * g));
}

/* Dot products start from the bits of this float, whose last place is 1, so they need no conversion. */
enum { WN_DOT_ZERO = 0x4b400000 };

/* Adds a group's product with one member, given the dot products of its halves; where those have one scale, `first` is
 * the whole group's. `of` is the inputs' scale, sum, and first half's sum. A scale has at most 22 bits, so its product
 * with WN_DOT_ZERO is exact. Two scales round once at that size: by under one unit of a dot product, which rounding the
 * inputs has already moved by several. */
WN_DEVICE float add_dots(float sum, const wn_group *group, int first, int second, float3 of) {
    float offsets[2], zero = __int_as_float(WN_DOT_ZERO);
    WN_EACH(half, 2) {
        offsets[half] =
            group->coding == WN_AFFINE ? group->offset[half] : __fmul_rn(-group->centre, group->scale[half]);
    }
    if (group->coding != WN_SIGNED) sum = fmaf(offsets[1], of.y, sum);
    if (group->coding != WN_SIGNED && group->halves) sum = fmaf(__fsub_rn(offsets[0], offsets[1]), of.z, sum);
    float scales = group->halves ? __fadd_rn(group->scale[0], group->scale[1]) : group->scale[0];
    float dot = fmaf(group->scale[0], __int_as_float(first), __fmul_rn(scales, -zero));
    if (group->halves) dot = fmaf(group->scale[1], __int_as_float(second), dot);
    return fmaf(dot, of.x, sum);
}

/* A lane's part of a block-diagonal B. Only eight lanes load; the others keep their zeros, which halves the load's time
 * in shared memory. Loads take the registers in turn, so that one need not wait for the product before it. */
template <int FOURS> struct wn_diagonal {
    uint4 words[FOURS] = {};

    /* The same twice, in ways that the assembler cannot match: it would put two like loads behind a branch. */
    bool loads[2] = {wn_lane() / 8 == wn_lane() % 4, (0x88442211u >> wn_lane() & 1) != 0};

    /* Of two loads that follow one another, one should be `second`. */
    __device__ __forceinline__ uint4 load(unsigned turn, unsigned address, bool second = false) {
        uint4 &b = words[turn % FOURS];
        asm volatile(
            "{\n.reg .pred loads;\nsetp.ne.u32 loads, %5, 0;\n@loads ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
            : "+r"(b.x), "+r"(b.y), "+r"(b.z), "+r"(b.w)
            : "r"(address), "r"((unsigned)loads[second]));
        return b;
    }
};

/* Each lane wants a dot product of its own. The group's halves are rows r and r + 8 of A, and B is zero but where
 * columns 2t and 2t + 1 meet lane t's depths, so the lane's own c[0] and c[3] are the two halves' dot products. */
WN_DEVICE float add_member(float sum, const wn_group *group, uint4 b, float3 of) {
    const uint32_t *codes = group->codes;
    const uint32_t a[2][4] = {{codes[0], codes[4], codes[1], codes[5]}, {codes[2], codes[6], codes[3], codes[7]}};
    int zero = group->halves ? WN_DOT_ZERO : 0, c[4] = {zero, zero, zero, zero};
    wn_mma_int8(c, a[0], b.x, b.y);
    wn_mma_int8(c, a[1], b.z, b.w);
    return add_dots(sum, group, group->halves ? c[0] : c[0] + c[3] + WN_DOT_ZERO, c[3], of);
}

template <int TEAM, int MEMBERS, typename DIAGONAL>
WN_DEVICE void add_group(float sums[MEMBERS], const wn_group *group, DIAGONAL *diagonal, unsigned turn, unsigned x,
                         unsigned summary) {
    struct __align__(16) {
        float scales[TEAM], sums[TEAM], first_halves[TEAM];
    }
    of = *wn_shared_at<decltype(of)>(summary);
    WN_EACH(i, MEMBERS) {
        uint4 b = diagonal->load(turn * MEMBERS + i, x + i * WN_GROUP);
        sums[i] = add_member(sums[i], group, b, {of.scales[i], of.sums[i], of.first_halves[i]});
    }
}

/* The first MEMBERS of the form's team are multiplied. */
template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, wn_thin_form FORM, int MEMBERS, bool CHUNKS>
WN_DEVICE void multiply_blocks(const wn_thin_work *work) {
    constexpr int TEAM = wn_team_of(FORM);
    constexpr unsigned GROUPS = wn_lane_groups(TYPE, BLOCK_GROUPS), LANES_A_BLOCK = BLOCK_GROUPS / GROUPS;
    auto all = WN_RECALL(work, all);
    wn_diagonal<GROUPS * MEMBERS == 1 ? 1 : 2> diagonal;
    auto stride = [&](wn_thin_cursor at, float sums[WN_TEAM]) {
        const BLOCK *block = wn_shared_at<BLOCK>(min(at.weights, at.last_weights));
#pragma unroll(TYPE == WN_Q6_K && MEMBERS > 1 ? 1 : GROUPS) /* that would not fit in the registers */
        for (unsigned i = 0; i < GROUPS; i++) {
            wn_group group;
            describe_for_inputs<TYPE>(&group, block, threadIdx.x % LANES_A_BLOCK * GROUPS, i, all.codebook);
            add_group<TEAM, MEMBERS>(sums, &group, &diagonal, MEMBERS > 1 ? 0 : i, at.x + i * wn_group_bytes(TEAM),
                                     at.summaries + i * wn_group_bytes(TEAM));
        }
    };
    each_tile<FORM, CHUNKS>(work, all.rounds, stride,
                            [&](const float *sums, unsigned out) { store_row_sums<MEMBERS>(sums, out, all.members); });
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
template <wn_type TYPE, wn_thin_form FORM> WN_DEVICE void multiply_floats(const wn_thin_work *work) {
    constexpr unsigned GROUP_BYTES = (TYPE == WN_F32 ? 4 : 2) * WN_GROUP;
    auto all = WN_RECALL(work, all);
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
    each_tile<FORM, true>(work, all.rounds, stride, [&](const float *sums, unsigned out) {
        if (threadIdx.x % WN_WARP / 4 >= all.members) return;
        WN_EACH(i, 2) * wn_shared_at<float>(out + i * all.pitch) = sums[i];
    });
}

WN_DEVICE void multiply_f32(const wn_thin_weights *weights, const wn_thin_work *work) {
    constexpr wn_thin_form FORM = WN_THIN_PRECISE;
    auto all = WN_RECALL(work, all);
    auto stride = [&](wn_thin_cursor at, float sums[WN_TEAM]) {
        unsigned first = threadIdx.x % (1 << weights->lane_shift) * weights->lane_groups;
        for (unsigned group = 0; group < weights->lane_groups; group++) {
            float values[WN_GROUP];
            wn_unpack_f32(weights->matrix.type, wn_shared_at<uint8_t>(min(at.weights, at.last_weights)), first + group,
                          values);
            WN_EACH(member, WN_TEAM) {
                if (member >= all.members) break;
                const float *x = wn_shared_at<float>(at.x + member * all.pitch) + group * WN_GROUP;
                float sum = 0;
                WN_EACH(i, WN_GROUP / 4) {
                    const float *w = values + 4 * i;
                    sum = wn_dot4(make_float4(w[0], w[1], w[2], w[3]), wn_load4(x + 4 * i), sum);
                }
                sums[member] += sum;
            }
        }
    };
    each_tile<FORM, true>(work, all.rounds, stride,
                          [&](const float *sums, unsigned out) { store_row_sums<WN_TEAM>(sums, out, all.members); });
}

#endif
