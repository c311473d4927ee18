/* The wide kernel's arithmetic, and the choice among all loops. A warp takes two tiles at once, its "twins", so that
 * all four results of a tensor-core product are wanted: half the products, and a third of the loads, for each member.
 */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_TWINS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_TWINS_CUH

#include "backend/cuda/matrix/thin_multiply.cuh"

/* The twins' groups are rows r and r + 8 of A. B is zero but where columns 2t and 2t + 1, which are two members, meet
 * lane t's depths. `sums` are the first member's for each twin, then the second's. */
WN_DEVICE void add_twins(float sums[4], const wn_group twins[2], unsigned inputs, unsigned summary, unsigned pitch) {
    uint32_t x[8];
    read_words<8, 16>(x, wn_shared_at<uint8_t>(inputs));
    int dots[2][4] = {};
    WN_EACH(i, 4) {
        const uint32_t a[4] = {twins[0].codes[2 * i], twins[1].codes[2 * i], twins[0].codes[2 * i + 1],
                               twins[1].codes[2 * i + 1]};
        wn_mma_int8(dots[twins->halves ? i / 2 : 0], a, x[2 * i], x[2 * i + 1]);
    }
    WN_EACH(member, 2) {
        float4 of = *wn_shared_at<float4>(summary + member * pitch);
        WN_EACH(i, 2) {
            float *sum = &sums[2 * member + i];
            *sum = add_dots(*sum, &twins[i], dots[0][2 * i + member], dots[1][2 * i + member], {of.x, of.y, of.z});
        }
    }
}

template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, int MEMBERS>
WN_DEVICE void multiply_twins(const wn_thin_work *work) {
    constexpr wn_thin_form FORM = WN_THIN_WIDE;
    constexpr unsigned GROUPS = wn_lane_groups(TYPE, BLOCK_GROUPS), LANES_A_BLOCK = BLOCK_GROUPS / GROUPS;
    /* The registers, or the instruction cache, have no room for more. The last two types need constant indices. */
    constexpr bool ROLLED = TYPE == WN_Q6_K || (MEMBERS > WN_TEAM && TYPE != WN_Q2_0 && TYPE != WN_IQ2_XXS);
    auto all = WN_RECALL(work, all);
    auto stride = [&](wn_thin_cursor at, float *sums) {
        unsigned weights = min(at.weights, at.last_weights);
#pragma unroll(ROLLED ? 1 : GROUPS)
        for (unsigned i = 0; i < GROUPS; i++) {
            wn_group twins[2];
            WN_EACH(twin, 2)
            describe_for_inputs<TYPE>(&twins[twin], wn_shared_at<BLOCK>(weights + twin * at.twin),
                                      threadIdx.x % LANES_A_BLOCK * GROUPS, i, all.codebook);
            WN_EACH(pair, MEMBERS / 2) {
                add_twins(sums + 4 * pair, twins, at.x + i * wn_group_bytes(1) + pair * at.x_pitch,
                          at.summaries + i * wn_group_bytes(1) + 2 * pair * at.summary_pitch, at.summary_pitch);
            }
        }
    };
    each_tile<FORM, true>(work, all.rounds, stride, [&](const float *sums, unsigned out) {
        WN_EACH(pair, MEMBERS / 2) {
            float sum = join_lanes<4>(sums + 4 * pair);
            if (2 * pair + threadIdx.x % 4 / 2 < all.members)
                *wn_shared_at<float>(out + 2 * pair * WN_TILE_ROWS * all.pitch) = sum;
        }
    });
}

/* ---- Choosing the loop ---- */

template <typename BLOCK, wn_type TYPE, int BLOCK_GROUPS, wn_thin_form FORM, bool SMALL_TEAMS>
WN_DEVICE void multiply_codes(const wn_thin_work *work, unsigned members) {
    if constexpr (FORM == WN_THIN_WIDE) {
        if (members <= 2) return multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, 2>(work);
        if (members <= 4) return multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, 4>(work);
        multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, WN_WIDE_TEAM>(work);
    } else {
        constexpr bool CHUNKS = wn_lean_chunks(TYPE);
        if constexpr (FORM == WN_THIN_GENERAL && SMALL_TEAMS) {
            if (!CHUNKS && WN_RECALL(work, next).chunks > 1) members = WN_TEAM;
            if (members == 1) return multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, 1, CHUNKS>(work);
            if (members == 2) return multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, 2, CHUNKS>(work);
        }
        multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, wn_team_of(FORM), CHUNKS || FORM != WN_THIN_LEAN>(work);
    }
}

/* Most teams of experts have one or two members whatever the step. If SMALL_TEAMS, there are loops for those too. */
template <wn_thin_form FORM, bool SMALL_TEAMS>
WN_DEVICE void wn_thin_multiply(const wn_thin_weights *weights, int type, const wn_thin_work *work) {
    auto all = WN_RECALL(work, all);
    if (!all.rounds) return;
    if constexpr (FORM == WN_THIN_PRECISE) {
        multiply_f32(weights, work);
    } else {
        switch (type) {
        case WN_BF16: return multiply_floats<WN_BF16, FORM>(work);
        case WN_F16: return multiply_floats<WN_F16, FORM>(work);
        case WN_F32: return multiply_floats<WN_F32, FORM>(work);
#define MULTIPLY(name, suffix)                                                                                 \
    case WN_##name:                                                                                            \
        return multiply_codes<wn_block_##suffix, WN_##name, WN_##name##_VALUES / WN_GROUP, FORM, SMALL_TEAMS>( \
            work, all.members);
            WN_BLOCK_TYPES(MULTIPLY)
#undef MULTIPLY
        }
    }
}

#endif
