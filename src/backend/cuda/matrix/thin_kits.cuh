/* Thin kernels with few loops. As a kernel starts, Hopper brings its first 64 KB of code near the multiprocessors. The
 * rest comes from L2 when it is reached, behind the weights, at about 9 ns an instruction. A kernel with every loop has
 * up to 500 KB; each of these has the loops of a few types for one size of team, and fits or nearly does. The bytes
 * are the same. */
#ifndef WN_BACKEND_CUDA_MATRIX_THIN_KITS_CUH
#define WN_BACKEND_CUDA_MATRIX_THIN_KITS_CUH

#include "backend/cuda/matrix/thin.cuh"

template <int... LOOPS> constexpr uint64_t wn_loops = ((1ull << LOOPS) | ...);

/* Most published files have their dense weights in Q8_0 and floats. The others mix six types with long blocks, and have
 * a stand-in for each where rows are too short for those. */
constexpr uint64_t WN_Q8_LOOPS = wn_loops<WN_PAIRED_Q8_0, WN_F32, WN_F16, WN_BF16>;
template <int... LOOPS> constexpr uint64_t wn_mixed_loops = wn_loops<WN_F32, WN_BF16, LOOPS...>;

/* The first of the SETS that has all of the plan's loops, or NULL. */
template <typename JOB, wn_thin_form FORM, int MEMBERS, uint64_t... SETS>
static wn_thin_kernel<JOB> *wn_first_kit(const wn_thin_plan *plan) {
    uint64_t wanted = 0;
    for (const wn_thin_part &part : plan->parts)
        wanted |= (uint64_t)(part.weights.matrix.rows > 0) << part.weights.loop;
    int members = plan->rows == 2 ? WN_MIN(2, 1 << plan->team_shift) : 1 << plan->team_shift;
    if (plan->form != FORM || members != MEMBERS) return NULL;
    wn_thin_kernel<JOB> *found = NULL;
    ((found = found || wanted & ~SETS ? found : wn_kernel_of<wn_kit<FORM, SETS, MEMBERS>, JOB>()), ...);
    return found;
}

#endif
