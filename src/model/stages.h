/* Stages that every family has: the vocabulary's two ends, a mixture of experts, and taps. */
#ifndef WN_MODEL_STAGES_H
#define WN_MODEL_STAGES_H

#include "model/binder.h"

typedef struct wn_ends {
    wn_weight embedding, output;
    bool tied; /* the embedding is the output too */
} wn_ends;

/* Also sets the network's vocabulary. */
void wn_ends_bind(wn_binder *binder, wn_ends *ends, int width);

/* Starts every stream of the residual from the token's embedding, if the pass starts at the first layer. */
void wn_ends_embed(const wn_ends *ends, const wn_step *step, const wn_pass *pass, int streams);
void wn_ends_output(const wn_ends *ends, const wn_step *step, wn_ref x, wn_ref logits, wn_ref echo);

/* As wn_ends_output, for the draft's candidates and one row of `x` for each of its sequences. */
void wn_ends_draft(const wn_ends *ends, wn_step step, wn_ref x, const wn_draft *draft);

/* Routed experts beside a shared one; or, with no router, the shared one alone as a dense feed-forward. */
typedef struct wn_mixture {
    wn_route_op route;
    wn_feed_forward_op shared;
    wn_experts_op experts;
} wn_mixture;

void wn_mixture_bind(wn_binder *binder, wn_mixture *mixture, int width, int shared_hidden, int expert_hidden);

/* `next` is the next layer's, or NULL where the pass ends. */
void wn_mixture_run(const wn_mixture *mixture, const wn_mixture *next, wn_step step, const wn_pass *pass, int layer,
                    wn_ref x, wn_ref y);

/* Adds a product to `op`, and gives its output. */
wn_ref wn_product_add(wn_step *step, wn_project_op *op, const wn_weight *weight);

bool wn_pass_taps(const wn_pass *pass, int layer);

/* Among other things, copies the residual, which must then be up to date, to each tap on this layer. */
void wn_pass_end_layer(const wn_network *network, const wn_pass *pass, int layer);

#endif
