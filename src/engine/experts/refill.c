/* Filling free slots with the best experts that are not there: at the start, and after slots have been lent. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "engine/experts/parts.h"

static int best_first(const void *left, const void *right) {
    const wn_ranked *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->expert - b->expert;
}

void wn_rank(wn_ranked *ranking, int count) {
    qsort(ranking, count, sizeof *ranking, best_first);
}

static void rank_if_stale(wn_experts *cache) {
    wn_refill *refill = &cache->refill;
    if (!refill->stale) return;
    for (int expert = 0; expert < cache->store.experts; expert++)
        refill->ranking[expert] = (wn_ranked){cache->store.scores[expert], expert};
    wn_rank(refill->ranking, cache->store.experts);
    refill->next_upload = refill->next_read[WN_SLOT_LARGE] = refill->next_read[WN_SLOT_SMALL] = 0;
    refill->stale = false;
}

static bool has_free_slots(const wn_experts *cache) {
    return cache->store.device.in_state[WN_SLOT_FREE] > cache->spare_slots;
}

/* It stops at an expert that is still being read, and passes over those that are on the disk alone. */
int wn_refill_upload(wn_experts *cache, int most) {
    wn_store *store = &cache->store;
    wn_refill *refill = &cache->refill;
    if (most < 1 || !has_free_slots(cache) || !wn_pinned_settled(cache->pinned)) return 0;
    rank_if_stale(cache);
    int begun = 0;
    for (; begun < most && has_free_slots(cache) && refill->next_upload < store->experts; refill->next_upload++) {
        int expert = refill->ranking[refill->next_upload].expert;
        const wn_slot *in_ram = store->ram.slot_of[expert];
        if (store->device.slot_of[expert] || !in_ram) continue;
        if (!wn_slot_is_read(in_ram)) break;
        if (wn_store_ready(store, &store->ram, expert)) begun += wn_store_prefetch(store, expert, -INFINITY);
    }
    return begun;
}

/* Each size of slot stops at its first expert that finds no room, and goes on from there next time. */
static void start_reads(wn_store *store, wn_refill *refill) {
    int *next = refill->next_read;
    bool full[WN_SLOT_SIZES] = {[WN_SLOT_SMALL] = !store->ram_shape.slots[WN_SLOT_SMALL]};
    int rank = full[WN_SLOT_SMALL] ? next[WN_SLOT_LARGE] : WN_MIN(next[WN_SLOT_LARGE], next[WN_SLOT_SMALL]);
    for (; rank < store->experts && !(full[WN_SLOT_LARGE] && full[WN_SLOT_SMALL]); rank++) {
        int expert = refill->ranking[rank].expert;
        wn_slot_size size = wn_store_size_of(store, expert);
        if (full[size] || rank < next[size]) continue;
        bool absent = !store->device.slot_of[expert] && !store->ram.slot_of[expert];
        full[size] = absent && !wn_store_read(store, expert, WN_DUPLICATES, false);
        if (full[size]) continue;
        if (absent) refill->next_upload = WN_MIN(refill->next_upload, rank);
        next[size] = rank + 1;
    }
}

bool wn_refill_read(wn_experts *cache) {
    wn_store *store = &cache->store;
    rank_if_stale(cache);
    start_reads(store, &cache->refill);
    const wn_tier *tier = wn_store_lowest(store);
    for (const wn_slot *slot = tier->slots; slot < tier->slots + tier->count; slot++) {
        if (!wn_slot_is_read(slot)) return true;
    }
    return false;
}

/* A few at a time, so that a request that comes meanwhile does not queue behind them. */
bool wn_experts_tend(wn_engine *engine) {
    enum { BYTES_AT_A_TIME = 64 << 20 };
    wn_experts *cache = engine->cache;
    if (!cache || !engine->loaded) return false;
    wn_traffic *traffic = &cache->store.traffic;
    bool waiting = wn_refill_read(cache);
    int begun = 0;
    if (wn_store_has_link(&cache->store)) {
        waiting |= !wn_pinned_settled(cache->pinned);
        wn_traffic_await(traffic, WN_LANE_OUT, traffic->lanes[WN_LANE_OUT].drawn);
        begun = wn_refill_upload(cache, (int)WN_CEIL_DIV(BYTES_AT_A_TIME, engine->plan.slot_bytes));
        wn_traffic_await(traffic, WN_LANE_IN, traffic->lanes[WN_LANE_IN].drawn);
    }
    wn_experts_publish(cache);
    if (waiting && !begun) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return waiting || begun;
}
