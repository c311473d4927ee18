#ifndef WN_BACKEND_CPU_TOP_K_H
#define WN_BACKEND_CPU_TOP_K_H

#include "backend/cpu/cpu.h"

/* One row of wn_top_k_op. With no more than `top` scores, they are not read. */
void wn_choose_top(const wn_cpu_kernels *kernels, const float *scores, int count, int top, int32_t *chosen);

#endif
