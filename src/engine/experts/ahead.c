/* Fetching what is not needed yet, while the link and the disk would be idle. */
#include "engine/experts/parts.h"

/* ---- Prompts ---- */

/* A step with this many choices for each expert uses nearly all, so they can travel before it has routed. A wrong
 * guess costs twenty times as much on the disk. */
enum { CHOICES_TO_STREAM = 64, CHOICES_TO_READ = 256, LAYERS_AHEAD = 2 };

/* With fewer for each, most guesses would be wrong. */
enum { CHOICES_TO_GUESS = 2 };

static int choices_of_each(const wn_network *network, const wn_step *step) {
    return step->rows * network->experts_used / network->experts;
}

bool wn_ahead_streams(const wn_experts *cache, const wn_step *step) {
    return choices_of_each(cache->store.network, step) >= CHOICES_TO_STREAM;
}

static bool worth_fetching(const wn_store *store, int expert, int choices_each) {
    return !store->device.slot_of[expert] && (store->ram.slot_of[expert] || choices_each >= CHOICES_TO_READ);
}

/* Two layers ahead, since a layer's slots come free only once it has been computed. Streamed experts keep their own
 * scores, so the cold ones take each other's places: the ring is whichever slots are worth least. */
static void stream(wn_experts *cache, const wn_step *step, int next_layer) {
    wn_store *store = &cache->store;
    int experts = store->network->experts, choices_each = choices_of_each(store->network, step);
    int end = WN_MIN(WN_MIN(next_layer + LAYERS_AHEAD, cache->end_layer) * experts,
                     next_layer * experts + wn_usable_slots(store) * 3 / 4);
    int first = WN_MAX(cache->asked_ahead, next_layer * experts);
    for (int expert = first; expert < end; expert++) wn_store_expect(store, expert, true);
    while (first < end) {
        int layer_end = WN_MIN((first / experts + 1) * experts, end), lacking = 0;
        for (int expert = first; expert < layer_end; expert++) lacking += worth_fetching(store, expert, 0);
        wn_store_make_room(store, lacking, WN_EXPECTED);
        for (; first < layer_end; first++) {
            if (worth_fetching(store, first, choices_each)) wn_store_prefetch(store, first, WN_EXPECTED);
        }
        wn_traffic_close(&store->traffic, WN_LANE_IN);
    }
    cache->asked_ahead = first;
}

/* A shorter prompt would leave the link idle until its next routing, so that layer's best scored experts travel
 * meanwhile. Their number rises while they arrive in time, and they go in batches, to learn how many did not. */
static void guess(wn_experts *cache, int layer) {
    enum { BATCH = 16, GROWTH = 4 };
    wn_store *store = &cache->store;
    wn_ranked lacking[WN_MAX_EXPERTS];
    int experts = store->network->experts, count = 0, late = cache->job.arriving;
    for (int expert = layer * experts; expert < (layer + 1) * experts; expert++) {
        if (store->device.slot_of[expert])
            wn_store_expect(store, expert, true);
        else if (wn_store_ready(store, &store->ram, expert))
            lacking[count++] = (wn_ranked){store->scores[expert], expert};
    }
    wn_rank(lacking, count);
    if (layer > cache->first_layer) cache->guesses = WN_MAX(cache->guesses + (late ? -late / 2 : GROWTH), 0);
    cache->guesses = WN_MIN(cache->guesses, WN_MIN(experts / 2, wn_usable_slots(store) / 4));
    count = WN_MIN(count, cache->guesses);
    for (int i = 0; i < count; i++) wn_store_expect(store, lacking[i].expert, true);
    wn_store_make_room(store, count, WN_EXPECTED);
    for (int i = 0; i < count; i++) {
        wn_store_prefetch(store, lacking[i].expert, WN_EXPECTED);
        if ((count - 1 - i) % BATCH == 0) wn_traffic_close(&store->traffic, WN_LANE_IN);
    }
}

void wn_ahead_of_prompt(wn_experts *cache, const wn_step *step, int next_layer) {
    if (next_layer == cache->end_layer || !wn_step_proceed(step)) return;
    if (wn_ahead_streams(cache, step))
        stream(cache, step, next_layer);
    else if (cache->guesses_prompts && choices_of_each(cache->store.network, step) >= CHOICES_TO_GUESS)
        guess(cache, next_layer);
}

/* ---- Forecasts ---- */

enum { TRIAL_STEPS = 32, RESTING_STEPS = 1024 };
#define ROUTER_SECONDS 8e-6 /* about, on a GPU; a slower device has a slower link too */

static bool forecasts_pay(wn_experts *cache) {
    const wn_plan *plan = &cache->engine->plan;
    const wn_forecasts *forecasts = &cache->forecasts;
    bool from_disk = !plan->ram_slots || plan->slots + plan->ram_slots < cache->store.experts;
    double rate = from_disk ? WN_USUAL_DISK_RATE : wn_experts_link_rate(cache);
    double saved = (forecasts->right - 0.5 * forecasts->wrong) * (double)plan->slot_bytes / rate;
    double cost = ROUTER_SECONDS + (wn_fetch_possible(cache) ? WN_HOST_TURN_SECONDS : 0);
    return saved > cost * TRIAL_STEPS * cache->store.network->layers;
}

void wn_ahead_begin(wn_experts *cache, const wn_step *step) {
    wn_forecasts *forecasts = &cache->forecasts;
    cache->asked_ahead = 0;
    forecasts->count = 0;
    if (step->kind == WN_STEP_PROMPT) wn_ahead_of_prompt(cache, step, cache->first_layer);
    /* With no link to use between layers, the disk refills the slots that a prompt has given back. */
    if (step->kind == WN_STEP_DECODE && cache->refill.stale && !wn_store_has_link(&cache->store)) wn_refill_read(cache);
    if (step->kind == WN_STEP_PROMPT || !forecasts->allowed) return;
    if (forecasts->steps++ < (forecasts->on ? TRIAL_STEPS : RESTING_STEPS)) return;
    *forecasts = (wn_forecasts){.allowed = true, .on = !forecasts->on || forecasts_pay(cache)};
}

static void judge_forecast(wn_experts *cache) {
    wn_forecasts *forecasts = &cache->forecasts;
    for (int i = 0; i < forecasts->count; i++) {
        bool right = cache->job.counts[forecasts->fetched[i] % cache->store.network->experts] > 0;
        forecasts->right += right, forecasts->wrong += !right;
        cache->counts.forecasts++, cache->counts.forecasts_right += right;
        if (!right) wn_store_expect(&cache->store, forecasts->fetched[i], false);
    }
    forecasts->count = 0;
}

/* The likeliest choices first, of all rows. */
static void follow_forecast(wn_experts *cache, const wn_step *step, int layer) {
    wn_store *store = &cache->store;
    wn_forecasts *forecasts = &cache->forecasts;
    const int32_t *choices = cache->job.forecast;
    int used = store->network->experts_used, most = WN_MIN(WN_MOST_FORECASTS, wn_usable_slots(store) / 4);
    for (int i = 0; i < step->rows * used && forecasts->count < most; i++) {
        int expert = layer * store->network->experts + choices[i % step->rows * used + i / step->rows];
        if (store->device.slot_of[expert] || store->expected[expert]) continue;
        wn_store_expect(store, expert, true);
        wn_store_prefetch(store, expert, WN_EXPECTED);
        forecasts->fetched[forecasts->count++] = expert;
    }
}

/* ---- Decoding ---- */

/* What the CPU has just computed comes first, then the refill. A miss would queue behind these, so their number rises
 * only while they are over by the next layer's routing. */
static void use_idle_link(wn_experts *cache) {
    enum { MOST = 8 };
    const int *computed = cache->job.wanted + cache->job.count;
    wn_store *store = &cache->store;
    wn_refill *refill = &cache->refill;
    if (!wn_traffic_passed(&store->traffic, WN_LANE_IN, refill->last)) {
        refill->quota /= 2;
        return;
    }
    int begun = 0, quota = WN_MAX(refill->quota, 1);
    for (int i = 0; i < cache->job.cpu_count && begun < quota; i++)
        begun += wn_store_prefetch(store, computed[i], store->scores[computed[i]]);
    begun += wn_refill_upload(cache, quota - begun);
    if (begun) refill->last = wn_traffic_draw(&store->traffic, WN_LANE_IN);
    if (begun == quota) refill->quota = WN_MIN(quota + 1, MOST);
}

void wn_ahead_of_token(wn_experts *cache) {
    wn_store *store = &cache->store;
    const wn_step *step = cache->job.step;
    int next_layer = cache->job.layer + 1;
    if (!wn_step_proceed(step)) return;
    judge_forecast(cache);
    if (cache->forecasts.on && next_layer < cache->end_layer) follow_forecast(cache, step, next_layer);
    wn_traffic_close(&store->traffic, WN_LANE_IN);
    if (wn_store_has_link(store)) use_idle_link(cache);
    wn_traffic_close(&store->traffic, WN_LANE_IN);
    wn_store_make_room(store, cache->spare_slots, WN_EXPECTED);
}
