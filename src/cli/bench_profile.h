/* What `bench --profile` prints. */
#ifndef WN_CLI_BENCH_PROFILE_H
#define WN_CLI_BENCH_PROFILE_H

#include "cli/report.h"
#include "engine/profile.h"

/* `profiles` are the prompt's, shown in all, and the decoding's, shown for one of its `generated` tokens. */
void cli_print_profiles(const wn_profile profiles[2], int layers, int generated);
void cli_add_profiles(json_object *line, const wn_profile profiles[2], int layers, int generated);

#endif
