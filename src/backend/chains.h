/* Chains: a mixer's ops, handed over together. In a decode step each is short, and a GPU spends more time between them
 * than in them, so a back end may run several in one kernel. In a prompt, it may pass the mixer's result onward in a
 * narrower form, so that result is left arbitrary. Otherwise the bytes are those of the ops one after another. */
#ifndef WN_BACKEND_CHAINS_H
#define WN_BACKEND_CHAINS_H

#include "backend/ops.h"

WN_BEGIN_C

/* In this order. `out` has the net's result for its x. */
typedef struct wn_delta_chain {
    const wn_project_op *in;
    const wn_delta_net_op *net;
    const wn_project_op *out;
} wn_delta_chain;

/* In this order. All but the first two may be NULL. Neither append reads what the other writes. `out` comes with
 * `attend`, and has its result for its x. */
typedef struct wn_cell_chain {
    const wn_project_op *in;
    const wn_append_kv_op *append_kv;
    const wn_append_index_op *append_index;
    const wn_select_blocks_op *select;
    const wn_attend_op *attend;
    const wn_project_op *out;
} wn_cell_chain;

/* In this order. All but `norm` and `project` may be NULL. No op of the chain writes the inputs of the compressions,
 * those of the norm, or the attention's `kv`, and the rings may be saved at any time before its end. The last two come
 * with `attend`. Each projection has the result before it for its x, and `by_group` has one product. */
typedef struct wn_latent_chain {
    const wn_compress_op *compress[2];
    const wn_norm_op *norm;
    const wn_project_op *project;
    const wn_select_latents_op *select;
    const wn_attend_latents_op *attend;
    const wn_project_op *by_group, *out;
} wn_latent_chain;

/* Each is optional, and returns false to leave a chain to the ops. */
typedef struct wn_chain_calls {
    bool (*delta)(const wn_step *step, const wn_delta_chain *chain);
    bool (*cells)(const wn_step *step, const wn_cell_chain *chain);
    bool (*latents)(const wn_step *step, const wn_latent_chain *chain);
} wn_chain_calls;

void wn_run_delta_chain(const wn_step *step, const wn_delta_chain *chain);
void wn_run_cell_chain(const wn_step *step, const wn_cell_chain *chain);
void wn_run_latent_chain(const wn_step *step, const wn_latent_chain *chain);

WN_END_C

#endif
