/* The kits of the wide form. Any two of the six types with long blocks are in one of them. */
#include "backend/cuda/matrix/thin_kits.cuh"
#include "backend/cuda/matrix/thin_rows.cuh"

template <int LOOP> constexpr uint64_t three_bits_and = wn_mixed_loops<WN_Q3_K, WN_IQ3_S, LOOP>;

template <int MEMBERS> static wn_rows_kernel *wide_kit(const wn_thin_plan *plan) {
    return wn_first_kit<rows_job, WN_THIN_WIDE, MEMBERS, WN_Q8_LOOPS,
                        wn_mixed_loops<WN_IQ4_XS, WN_Q4_K, WN_Q5_K, WN_Q6_K>, three_bits_and<WN_Q6_K>,
                        three_bits_and<WN_Q4_K>, three_bits_and<WN_Q5_K>, three_bits_and<WN_IQ4_XS>>(plan);
}

wn_rows_kernel *wn_wide_kit(const wn_thin_plan *plan) {
    return plan->rows == 2                    ? wide_kit<2>(plan)
           : 1 << plan->team_shift == WN_TEAM ? wide_kit<WN_TEAM>(plan)
                                              : wide_kit<WN_WIDE_TEAM>(plan);
}
