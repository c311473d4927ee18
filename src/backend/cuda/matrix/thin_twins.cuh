/* The wide kernel's arithmetic. A warp takes two tiles at once, its "twins", so that all four results of a tensor-core
 * product are wanted: half the products, and a third of the loads, for each member. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_TWINS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_TWINS_CUH

#include "backend/cuda/matrix/thin_multiply.cuh"

/* The twins' groups are rows r and r + 8 of A. B is zero but where columns 2t and 2t + 1, which are two members, meet
 * lane t's depths. `sums` are the first member's for each twin, then the second's. */
WN_DEVICE void add_twins(float sums[4], const wn_group twins[2], uint4 low, uint4 high, unsigned summary,
                         unsigned pitch) {
    const uint32_t x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    int dots[2][4];
    WN_EACH(i, 8) dots[i / 4][i % 4] = WN_DOT_ZERO;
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
    /* The registers, or the instruction cache, have no room for more. The last four types need constant indices. */
    constexpr bool ROLLED = TYPE == WN_Q6_K || (MEMBERS > WN_TEAM && TYPE != WN_Q2_0 && TYPE != WN_IQ2_XXS &&
                                                TYPE != WN_Q8_0 && TYPE != WN_Q3_K);
    auto all = WN_RECALL(work, all);
    wn_diagonal<TYPE == WN_Q3_K && MEMBERS == WN_WIDE_TEAM ? 2 : 4> diagonal;
    auto stride = [&](wn_thin_cursor at, float *sums) {
        unsigned weights = min(at.weights, at.last_weights);
#pragma unroll(ROLLED ? 1 : GROUPS)
        for (unsigned i = 0; i < GROUPS; i++) {
            wn_group twins[2];
            WN_EACH(twin, 2)
            describe_for_inputs<TYPE>(&twins[twin], wn_shared_at<BLOCK>(weights + twin * at.twin),
                                      threadIdx.x % LANES_A_BLOCK * GROUPS, i, all.codebook);
            WN_EACH(pair, MEMBERS / 2) {
                unsigned x = at.x + i * wn_group_bytes(1) + 2 * pair * at.member_pitch;
                uint4 low = diagonal.load(2 * pair, x), high = diagonal.load(2 * pair + 1, x + 16, true);
                add_twins(sums + 4 * pair, twins, low, high,
                          at.summaries + i * wn_group_bytes(1) + 2 * pair * at.member_pitch, at.member_pitch);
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

#endif
