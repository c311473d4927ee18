/* Picks a token from a row of logits: penalties, then temperature, top-k, top-p and min-p, then one draw. */
#ifndef WN_ENGINE_SAMPLER_H
#define WN_ENGINE_SAMPLER_H

#include "engine/peaks.h"

typedef struct wn_sampler wn_sampler;

/* Names a setting that is out of range. */
bool wn_sampling_check(const winnow_sampling *sampling, winnow_error *error);

/* Takes all the memory that it will need. Rows have `vocabulary` logits. */
wn_sampler *wn_sampler_new(const winnow_sampling *sampling, int vocabulary, winnow_error *error);
void wn_sampler_free(wn_sampler *sampler);

/* The token is never picked, unless all are banned. Padding costs nothing if it is banned from the last id down. */
void wn_sampler_ban(wn_sampler *sampler, winnow_token token);

/* The repeat penalty counts every token noted; presence and frequency count only the generated ones. */
void wn_sampler_note(wn_sampler *sampler, winnow_token token, bool generated);

/* The draw depends on the seed and on `position` alone. Wherever scores tie, the lower id wins. */
winnow_token wn_sampler_pick(wn_sampler *sampler, const float *logits, size_t position);

/* The same among the tokens that are `allowed`: bit t % 64 of word t / 64 stands for token t, and NULL for all. The
 * filters see only those tokens. */
winnow_token wn_sampler_pick_among(wn_sampler *sampler, wn_logit_row row, const uint64_t *allowed, size_t position);

#define WN_MOST_ALTERNATIVES 20

typedef struct wn_logprob {
    winnow_token token;
    float value;
} wn_logprob;

typedef struct wn_logprobs {
    wn_logprob picked;
    wn_logprob likeliest[WN_MOST_ALTERNATIVES]; /* the best first */
    int count;
} wn_logprobs;

/* The model's own log-probabilities, before any penalty, temperature, filter or mask. */
void wn_sampler_logprobs(wn_sampler *sampler, const float *logits, winnow_token picked, int alternatives,
                         wn_logprobs *logprobs);

/* The index of the largest logit, and of equal ones the lowest. */
winnow_token wn_likeliest(wn_logit_row row, int count);

/* Also gives its probability among the likeliest few, which is NaN if the logits are not finite. */
winnow_token wn_likeliest_and_share(const float *logits, int count, float *share);

#endif
