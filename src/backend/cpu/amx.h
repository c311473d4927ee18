/* Intel's matrix units, on x86-64 Linux. */
#ifndef WN_BACKEND_CPU_AMX_H
#define WN_BACKEND_CPU_AMX_H

#include "backend/cpu/kernels/kernels.h"

/* Whether the processor has them, and the system lets this process use them from now on. */
bool wn_amx_claim(void);

/* AVX-512 VNNI's, and `bf16_tile`. */
wn_fill_kernels_fn wn_fill_kernels_amx;

#endif
