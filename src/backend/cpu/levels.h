/* The instruction sets that the kernels are built for. */
#ifndef WN_BACKEND_CPU_LEVELS_H
#define WN_BACKEND_CPU_LEVELS_H

#include "backend/backend.h"
#include "backend/cpu/kernels/kernels.h"

typedef struct wn_cpu_level {
    const char *name;
    unsigned needs; /* features */
    wn_fill_kernels_fn *fill;
} wn_cpu_level;

extern const wn_switch wn_cpu_switches[];

/* The best that this processor has and the options leave on. */
const wn_cpu_level *wn_cpu_best_level(const wn_backend_options *options);

#endif
