/* Decode steps without the host. Where RAM holds every expert, pinned, the device is sent a directory of where each one
 * is and of spare slots, and fills those as its layers route. The host learns afterwards what it did. */
#include <math.h>
#include <string.h>

#include "engine/experts/parts.h"

#define SMOOTHING (1.0 / 256) /* a layer */

/* Spares for each miss that is expected. More would be slots wasted; with fewer, more misses could not stay. */
#define SPARES_A_MISS 1.5

/* Waves save about this share of a miss's time on the link: the copy engine is 7% faster than a kernel, hits compute
 * meanwhile, and no slots lie spare. But each transfer must be started, so only large experts gain. */
#define SHARE_SAVED 0.2
#define TRANSFER_SECONDS 5e-6

/* ---- The directory: alike in staging memory and in the step's scratch ---- */

typedef struct layout {
    size_t places, homes; /* wn_address [layers][experts] */
    size_t spares;        /* wn_address [WN_MOST_SPARES] */
    size_t taken;         /* int32 [layers + 1]: as sent, the most spares that the layers before may keep */
    size_t log;           /* wn_fetched [layers][rows][used], which alone travels back */
    size_t bytes;
} layout;

static layout lay_out(const wn_network *network) {
    size_t table = sizeof(wn_address) * network->layers * network->experts;
    layout at = {.homes = table, .spares = 2 * table, .taken = 2 * table + sizeof(wn_address) * WN_MOST_SPARES};
    at.log = WN_ROUND_UP(at.taken + sizeof(int32_t) * (network->layers + 1), WN_ALIGN);
    at.bytes = at.log + sizeof(wn_fetched) * network->layers * WN_FETCH_CHOICES;
    return at;
}

size_t wn_experts_directory_bytes(const wn_engine *engine) {
    return engine->plan.ram_slots ? lay_out(engine->network).bytes : 0;
}

#define STAGED(cache, part) wn_host_of(wn_ref_at((cache)->exchange.directory, lay_out((cache)->store.network).part))

static int choices_of(const wn_experts *cache, const wn_step *step) {
    return step->rows * cache->store.network->experts_used;
}

/* ---- Whether ---- */

void wn_fetch_open(wn_experts *cache, bool allowed) {
    wn_fetching *fetching = &cache->fetching;
    fetching->allowed = allowed && cache->store.ram.count == cache->store.experts;
    if (!fetching->allowed) return;
    cache->store.places = memset(STAGED(cache, places), 0, sizeof(wn_address) * cache->store.experts);
    /* The CPU's times are learnt in waves, so the first steps run so. */
    fetching->waves_saving = cache->cpu_share ? 1.25 * WN_HOST_TURN_SECONDS : 0;
}

bool wn_fetch_possible(wn_experts *cache) {
    wn_store *store = &cache->store;
    int *next = &cache->fetching.next_checked;
    if (!cache->fetching.allowed || !wn_ram_is_pinned(cache)) return false;
    for (; store->ram.in_state[WN_SLOT_RESIDENT] < store->experts; *next = (*next + 1) % store->experts) {
        if (!wn_store_ready(store, &store->ram, *next)) return false;
    }
    return true;
}

void wn_fetch_note(wn_experts *cache, const wn_step *step, int layer, int misses) {
    wn_fetching *fetching = &cache->fetching;
    if (!wn_store_has_link(&cache->store)) return;
    fetching->miss_rate += SMOOTHING * ((double)misses / choices_of(cache, step) - fetching->miss_rate);
    size_t bytes = wn_expert_bytes(cache->store.network, layer);
    double rate = wn_experts_link_rate(cache),
           saving = misses * (SHARE_SAVED * (double)bytes / rate - TRANSFER_SECONDS);
    if (cache->cpu_share) saving += wn_cpu_share_saving(cache->cpu_share, (wn_misses){misses, misses, bytes, rate});
    fetching->waves_saving += SMOOTHING * (saving - fetching->waves_saving);
}

/* ---- Before the step ---- */

static void list_homes(wn_experts *cache) {
    const wn_tier *ram = &cache->store.ram;
    if (cache->fetching.homes_as_of == ram->emptied) return;
    wn_address *homes = STAGED(cache, homes);
    for (int i = 0; i < ram->count; i++) homes[ram->slots[i].expert] = wn_pinned_address(cache->pinned, i);
    cache->fetching.homes_as_of = ram->emptied;
}

static int expected_misses(const wn_experts *cache, const wn_step *step) {
    return (int)ceil(cache->fetching.miss_rate * choices_of(cache, step) * (cache->end_layer - cache->first_layer));
}

/* Besides the spares that misses may keep, there is one for each choice of a layer, through which others pass. */
static void make_spares(wn_experts *cache, const wn_step *step) {
    int kept = WN_MIN((int)(SPARES_A_MISS * expected_misses(cache, step)), wn_usable_slots(&cache->store) / 8);
    wn_store_make_room(&cache->store, WN_MIN(WN_MAX(kept, 1) + choices_of(cache, step), WN_MOST_SPARES), INFINITY);
}

/* Those for the expected misses are let out layer by layer, or the last layers would go short every time. */
static void list_spares(wn_experts *cache, const wn_step *step) {
    const wn_slot_queue *vacant = &cache->store.device.free[WN_SLOT_LARGE];
    wn_address *spares = STAGED(cache, spares);
    int count = WN_MIN(vacant->count, WN_MOST_SPARES);
    for (int i = 0; i < count; i++) spares[i] = wn_ref_address((cache->fetching.spares[i] = vacant->slots[i])->memory);

    int32_t *taken = (int32_t *)STAGED(cache, taken) + cache->first_layer;
    int kept = count - choices_of(cache, step), rationed = WN_MIN(expected_misses(cache, step), kept);
    int layers = cache->end_layer - cache->first_layer;
    taken[0] = 0;
    for (int done = 1; done <= layers; done++) taken[done] = kept - rationed * (layers - done) / layers;
}

bool wn_fetch_begin(wn_experts *cache, const wn_step *step) {
    wn_store *store = &cache->store;
    int choices = choices_of(cache, step);
    if (choices > WN_FETCH_CHOICES || choices > wn_usable_slots(store) ||
        cache->fetching.waves_saving > WN_HOST_TURN_SECONDS || !wn_fetch_possible(cache))
        return false;
    list_homes(cache);
    make_spares(cache, step);
    list_spares(cache, step);
    for (wn_lane_id lane = WN_LANE_IN; lane < WN_LANES; lane++)
        wn_traffic_follow(&store->traffic, WN_LANE_OPS, lane, store->traffic.lanes[lane].drawn);
    return true;
}

/* ---- On the device ---- */

void wn_experts_send_directory(wn_engine *engine, const wn_step *step, wn_ref directory) {
    if (wn_step_proceed(step))
        step->backend->device.copy(step->backend, directory, engine->cache->exchange.directory,
                                   lay_out(engine->network).log);
}

void wn_experts_fetch(wn_engine *engine, const wn_step *step, int layer, const wn_experts_op *op, wn_ref directory) {
    if (!wn_step_proceed(step)) return;
    const wn_experts *cache = engine->cache;
    wn_backend *backend = step->backend;
    layout at = lay_out(engine->network);
    int count = choices_of(cache, step);
    size_t earlier = sizeof(wn_address) * layer * op->experts, log_bytes = sizeof(wn_fetched) * count;
    backend->link.fetch(backend, &(wn_fetch){.choices = op->choices,
                                             .count = count,
                                             .places = wn_ref_at(directory, at.places + earlier),
                                             .homes = wn_ref_at(directory, at.homes + earlier),
                                             .spares = wn_ref_at(directory, at.spares),
                                             .bytes = wn_expert_bytes(engine->network, layer),
                                             .taken = wn_ref_at(directory, at.taken + sizeof(int32_t) * layer),
                                             .offsets = wn_expert_at(engine->network, layer, 0),
                                             .slots = op->slots,
                                             .log = wn_ref_at(directory, at.log + log_bytes * layer)});
    if (layer < cache->end_layer - 1) return;
    wn_span log = {wn_ref_at(cache->exchange.directory, at.log), wn_ref_at(directory, at.log),
                   log_bytes * cache->end_layer};
    backend->link.relay(backend, &log, 1, true);
}

/* ---- Afterwards ---- */

static void account_for_layer(wn_experts *cache, const wn_step *step, int layer) {
    wn_store *store = &cache->store;
    int count = choices_of(cache, step), kept = ((const int32_t *)STAGED(cache, taken))[layer + 1];
    const wn_fetched *log = (const wn_fetched *)STAGED(cache, log) + (size_t)layer * count;
    int misses = 0, latest = WN_NO_SPARE;
    for (const wn_fetched *choice = log; choice < log + count; choice++) {
        int expert = layer * store->network->experts + choice->expert;
        if (choice->spare > latest) {
            latest = choice->spare, misses++;
            if (latest < kept) wn_store_adopt(store, cache->fetching.spares[latest], expert);
        }
        cache->counts.found[layer][choice->spare == WN_NO_SPARE ? WN_PLACE_DEVICE : WN_PLACE_RAM]++;
        wn_usage_add(cache, expert, 1, 1);
        if (store->device.slot_of[expert]) wn_store_release(store, store->device.slot_of[expert]);
    }
    store->moved.uploaded += misses * wn_expert_bytes(store->network, layer);
    wn_fetch_note(cache, step, layer, misses);
}

/* Slots that were only passed through get no ticket: the step is waited for before anything else is sent. */
void wn_experts_account(wn_engine *engine, const wn_step *step) {
    wn_experts *cache = engine->cache;
    if (wn_step_proceed(step)) step->backend->link.receive(step->backend);
    if (!wn_step_proceed(step)) return;
    for (int layer = cache->first_layer; layer < cache->end_layer; layer++) account_for_layer(cache, step, layer);
    make_spares(cache, step);
}
