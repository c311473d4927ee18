/* While decoding, the CPU can compute a missed expert where it lies in RAM, and spare the link. Its arithmetic differs
 * from the device's in the last bits. */
#ifndef WN_ENGINE_EXPERTS_CPU_SHARE_H
#define WN_ENGINE_EXPERTS_CPU_SHARE_H

#include "model/network.h"

typedef struct wn_cpu_share wn_cpu_share;

/* The RAM that it takes. */
size_t wn_cpu_share_bytes(const wn_network *network, const wn_backend_options *options);
wn_cpu_share *wn_cpu_share_new(const wn_network *network, const wn_backend_options *options, winnow_error *error);
void wn_cpu_share_free(wn_cpu_share *share);

/* How many of a layer's misses, and at most `most`, it should take for both to be done soonest. */
int wn_cpu_share_choose(wn_cpu_share *share, int misses, int most, size_t expert_bytes, double link_rate);

/* The seconds that the best share of these misses would save. Call it for every layer, whether it has a share or not.
 */
double wn_cpu_share_saving(wn_cpu_share *share, int misses, size_t expert_bytes, double link_rate);

/* Runs `op`, all of whose handles are to staging memory, for the `count` experts in `table`. Their outputs then go to
 * the same places in `out`, on the device of `step`. */
void wn_cpu_share_run(wn_cpu_share *share, const wn_step *step, const wn_experts_op *op, const wn_expert_slot *table,
                      int count, size_t expert_bytes, wn_ref out);

/* For a layer in which it has no share: keeps its threads awake, since waking them takes as long as an expert. */
void wn_cpu_share_idle(wn_cpu_share *share);

#endif
