/* `bench --passes`: the time of a decode pass by its shape. */
#ifndef WN_CLI_BENCH_PASSES_H
#define WN_CLI_BENCH_PASSES_H

#include "cli/bench_model.h"

/* `shapes` is the flag's text, such as "1x1,1x4,8x1". Returns the exit status. */
int cli_bench_passes(const cli_model_flags *flags, const cli_workload *workload, const char *shapes, bool json);

#endif
