/* An expert's score is the logarithm of its uses, each of which fades with the tokens since. While decoding, old uses
 * stay as they are and new ones count for more, so a token changes the scores of its own experts alone. */
#include <math.h>

#include "engine/experts/parts.h"

/* In tokens. On generated routing, a cache of a quarter of Qwen's experts hits 84.6% of the time at 1, which is plain
 * LRU, 86.3% at 32, and 81.5% at 256. */
#define HALF_LIFE 32.0

/* In half-lives. Uses fade no further, so that those of a long prompt's start still rank by their number. */
#define MOST_FADING 40.0

static double log_sum(double a, double b) {
    return fmax(a, b) + log2(1 + exp2(-fabs(a - b)));
}

void wn_usage_begin(wn_experts *cache, const wn_step *step) {
    if (step->kind == WN_STEP_DECODE) cache->clock += 1 / HALF_LIFE;
}

void wn_usage_add(wn_experts *cache, int expert, int count, double weight) {
    wn_store *store = &cache->store;
    store->scores[expert] = log_sum(store->scores[expert], cache->clock + log2(weight));
    cache->uses[expert] += (float)count;
    wn_store_rank(store, expert);
}

/* A prompt stops the clock and fades each layer as it gets there. Otherwise every layer's new experts would outrank
 * the later layers' old ones, and evict them just before they are needed. */
static void note_prompt(wn_experts *cache, const int32_t *choices) {
    wn_store *store = &cache->store;
    int experts = store->network->experts, used = store->network->experts_used, rows = cache->job.step->rows;
    double weights[WN_MAX_EXPERTS] = {0}, fading = fmin(rows / HALF_LIFE, MOST_FADING);
    for (int row = 0; row < rows; row++) {
        double weight = exp2(-fmin((rows - 1 - row) / HALF_LIFE, fading));
        for (int i = 0; i < used; i++) weights[choices[row * used + i]] += weight;
    }
    for (int e = 0, expert = cache->job.layer * experts; e < experts; e++, expert++) {
        store->scores[expert] -= fading;
        store->expected[expert] = cache->job.counts[e] > 0;
        if (cache->job.counts[e])
            wn_usage_add(cache, expert, cache->job.counts[e], weights[e]);
        else
            wn_store_rank(store, expert);
    }
}

void wn_usage_note(wn_experts *cache, const int32_t *choices) {
    const wn_layer_job *job = &cache->job;
    if (job->step->kind == WN_STEP_PROMPT) note_prompt(cache, choices);
    for (int i = 0; job->step->kind == WN_STEP_DECODE && i < job->count; i++)
        wn_store_expect(&cache->store, job->wanted[i], true);
}

void wn_usage_score(wn_experts *cache, int expert) {
    int count = cache->job.counts[expert % cache->store.network->experts];
    if (cache->job.step->kind == WN_STEP_DECODE) wn_usage_add(cache, expert, count, count);
}
