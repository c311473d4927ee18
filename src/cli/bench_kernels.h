#ifndef WN_CLI_BENCH_KERNELS_H
#define WN_CLI_BENCH_KERNELS_H

#include "winnow.h"

/* `winnow bench --kernels`: times the cases whose names hold every word of `filter`, which may be NULL, and returns the
 * exit status. */
int cli_bench_kernels(const char *filter, const winnow_options *options, bool json);

#endif
