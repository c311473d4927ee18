/* The kits for dense products that share a multiprocessor. */
#include "backend/cuda/matrix/thin_kits.cuh"
#include "backend/cuda/matrix/thin_rows.cuh"

/* These launches mostly have one quantized type. A layer's are quickest if they share a kit. */
template <int MEMBERS> static wn_rows_kernel *general_kit(const wn_thin_plan *plan) {
    return wn_first_kit<rows_job, WN_THIN_GENERAL, MEMBERS, WN_Q8_LOOPS,
                        wn_mixed_loops<WN_IQ4_XS, WN_Q4_K, WN_IQ4_NL, WN_Q5_0>,
                        wn_mixed_loops<WN_Q5_K, WN_Q6_K, WN_Q5_1>, wn_mixed_loops<WN_Q3_K, WN_IQ3_S, WN_Q4_0>>(plan);
}

wn_rows_kernel *wn_sharing_kit(const wn_thin_plan *plan) {
    if (plan->form == WN_THIN_GENERAL) return plan->rows == 2 ? general_kit<2>(plan) : general_kit<WN_TEAM>(plan);
    if (plan->form == WN_THIN_LONG) return wn_first_kit<rows_job, WN_THIN_LONG, 1, WN_Q8_LOOPS>(plan);
    return wn_first_kit<rows_job, WN_THIN_LEAN, 1, WN_Q8_LOOPS,
                        wn_mixed_loops<WN_Q3_K, WN_IQ3_S, WN_IQ4_XS, WN_Q4_K, WN_Q5_K, WN_Q6_K, WN_IQ4_NL, WN_Q5_0>>(
        plan);
}
