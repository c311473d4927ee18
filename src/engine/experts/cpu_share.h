/* The CPU can compute a missed expert where it lies in RAM, and spare the link. Its arithmetic differs from the
 * device's in the last bits. */
#ifndef WN_ENGINE_EXPERTS_CPU_SHARE_H
#define WN_ENGINE_EXPERTS_CPU_SHARE_H

#include "model/network.h"

typedef struct wn_cpu_share wn_cpu_share;

/* The most choices that it computes in a layer. */
static inline int wn_cpu_share_choices(const wn_network *network) {
    return WN_DECODE_ROWS * network->experts_used;
}

/* The RAM that it takes. */
size_t wn_cpu_share_bytes(const wn_network *network, const wn_backend_options *options);
wn_cpu_share *wn_cpu_share_new(const wn_network *network, const wn_backend_options *options, winnow_error *error);
void wn_cpu_share_free(wn_cpu_share *share);

typedef struct wn_misses {
    int count;
    int offered; /* to the CPU */
    size_t expert_bytes;
    double link_rate;
} wn_misses;

/* How many of a layer's misses it should take for both sides to be done soonest. In a prompt those are the first of the
 * offered ones, for which `rows` has the rows that chose each. */
int wn_cpu_share_of_tokens(wn_cpu_share *share, wn_misses misses);
int wn_cpu_share_of_prompt(wn_cpu_share *share, wn_misses misses, const int *rows);

/* The seconds that the best share of a decode step's misses would save. Call it for every layer, whether it has a share
 * or not. */
double wn_cpu_share_saving(wn_cpu_share *share, wn_misses misses);

/* Runs `op`, all of whose handles are to the host's memory, as the share that was chosen last. A failure becomes that
 * of the device of `step`. */
bool wn_cpu_share_run(wn_cpu_share *share, const wn_step *step, int rows, const wn_experts_op *op);

/* For a layer in which it has no share: keeps its threads awake, since waking them takes as long as an expert. */
void wn_cpu_share_idle(wn_cpu_share *share);

#endif
