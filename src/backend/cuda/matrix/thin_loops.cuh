/* The choice among the thin kernel's loops, by form, type and members. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_LOOPS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_LOOPS_CUH

#include "backend/cuda/matrix/thin_twins.cuh"

/* What a kernel has loops for: a set of types, and teams of this size or, with 0, of any. */
template <wn_thin_form FORM_, uint64_t TYPES_ = UINT64_MAX, int MEMBERS_ = 0> struct wn_kit {
    static constexpr wn_thin_form FORM = FORM_;
    static constexpr uint64_t TYPES = TYPES_;
    static constexpr int MEMBERS = MEMBERS_;
    static constexpr bool WHOLE = TYPES == UINT64_MAX; /* any other serves dense products alone, with bulk copies */
#if __CUDA_ARCH__ == 900
    static constexpr bool COMPILED = true;
#else
    static constexpr bool COMPILED = WHOLE;
#endif
};

template <typename KIT, wn_type TYPE> WN_DEVICE void multiply_kit_floats(const wn_thin_work *work) {
    if constexpr (KIT::TYPES >> TYPE & 1) multiply_floats<TYPE, KIT::FORM>(work);
}

template <typename KIT, bool SMALL_TEAMS, int LOOP, typename BLOCK, wn_type TYPE, int BLOCK_GROUPS>
WN_DEVICE void multiply_codes(const wn_thin_work *work, unsigned members) {
    constexpr wn_thin_form FORM = KIT::FORM;
    constexpr bool CHUNKS = wn_lean_chunks(TYPE);
    if constexpr (!(KIT::TYPES >> LOOP & 1)) {
        return;
    } else if constexpr (FORM == WN_THIN_WIDE && KIT::MEMBERS) {
        multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, KIT::MEMBERS>(work);
    } else if constexpr (FORM == WN_THIN_WIDE) {
        if (members <= 2) return multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, 2>(work);
        if (members <= 4) return multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, 4>(work);
        multiply_twins<BLOCK, TYPE, BLOCK_GROUPS, WN_WIDE_TEAM>(work);
    } else if constexpr (KIT::MEMBERS) {
        multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, KIT::MEMBERS, CHUNKS || FORM != WN_THIN_LEAN>(work);
    } else {
        if constexpr (FORM == WN_THIN_GENERAL && SMALL_TEAMS) {
            if (!CHUNKS && WN_RECALL(work, next).chunks > 1) members = WN_TEAM;
            if (members == 1) return multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, 1, CHUNKS>(work);
            if (members == 2) return multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, 2, CHUNKS>(work);
        }
        multiply_blocks<BLOCK, TYPE, BLOCK_GROUPS, FORM, wn_team_of(FORM), CHUNKS || FORM != WN_THIN_LEAN>(work);
    }
}

/* Most teams of experts have one or two members whatever the step. If SMALL_TEAMS, there are loops for those too. */
template <typename KIT, bool SMALL_TEAMS>
WN_DEVICE void wn_thin_multiply(const wn_thin_weights *weights, int loop, const wn_thin_work *work) {
    constexpr wn_thin_form FORM = KIT::FORM;
    auto all = WN_RECALL(work, all);
    if (!all.rounds) return;
    if constexpr (FORM == WN_THIN_PRECISE) {
        multiply_f32(weights, work);
    } else {
        switch (loop) {
        case WN_BF16: return multiply_kit_floats<KIT, WN_BF16>(work);
        case WN_F16: return multiply_kit_floats<KIT, WN_F16>(work);
        case WN_F32: return multiply_kit_floats<KIT, WN_F32>(work);
#define MULTIPLY(name, suffix)                                                           \
    case WN_##name:                                                                      \
        return multiply_codes<KIT, SMALL_TEAMS, WN_##name, wn_block_##suffix, WN_##name, \
                              WN_##name##_VALUES / WN_GROUP>(work, all.members);
            WN_BLOCK_TYPES(MULTIPLY)
#undef MULTIPLY
        case WN_PAIRED_Q8_0:
            return multiply_codes<KIT, SMALL_TEAMS, WN_PAIRED_Q8_0, wn_q8_0_pair, WN_Q8_0, 2>(work, all.members);
        }
    }
}

#endif
