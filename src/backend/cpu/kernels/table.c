#include "backend/cpu/kernels/simd.h"

void FOR_ISA(wn_fill_kernels)(wn_cpu_kernels *kernels) {
    FOR_ISA(wn_fill_blocks)(kernels);
    FOR_ISA(wn_fill_q2_0)(kernels);
    FOR_ISA(wn_fill_tiles)(kernels);
    FOR_ISA(wn_fill_bf16)(kernels);
    FOR_ISA(wn_fill_floats)(kernels);
    FOR_ISA(wn_fill_vectors)(kernels);
    FOR_ISA(wn_fill_rounding)(kernels);
    FOR_ISA(wn_fill_scores)(kernels);
    FOR_ISA(wn_fill_mixers)(kernels);
}
