/* The choice among the thin kernel's loops, by form, type and members. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_LOOPS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_LOOPS_CUH

#include "backend/cuda/matrix/thin_twins.cuh"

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
WN_DEVICE void wn_thin_multiply(const wn_thin_weights *weights, int loop, const wn_thin_work *work) {
    auto all = WN_RECALL(work, all);
    if (!all.rounds) return;
    if constexpr (FORM == WN_THIN_PRECISE) {
        multiply_f32(weights, work);
    } else {
        switch (loop) {
        case WN_BF16: return multiply_floats<WN_BF16, FORM>(work);
        case WN_F16: return multiply_floats<WN_F16, FORM>(work);
        case WN_F32: return multiply_floats<WN_F32, FORM>(work);
#define MULTIPLY(name, suffix)                                                                                 \
    case WN_##name:                                                                                            \
        return multiply_codes<wn_block_##suffix, WN_##name, WN_##name##_VALUES / WN_GROUP, FORM, SMALL_TEAMS>( \
            work, all.members);
            WN_BLOCK_TYPES(MULTIPLY)
#undef MULTIPLY
        case WN_PAIRED_Q8_0: return multiply_codes<wn_q8_0_pair, WN_Q8_0, 2, FORM, SMALL_TEAMS>(work, all.members);
        }
    }
}

#endif
