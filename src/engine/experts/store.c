#include "engine/experts/store.h"

#include <math.h>
#include <stdlib.h>

/* A copy in RAM of what the device has too goes before any other, and the oldest such first; but not from a
 * landing, which is kept for the next read. */
#define DUPLICATE (2 * WN_DUPLICATES)

/* A matrix from a file has a sector to spare, so that it can lie where the disk delivers it without a copy. */
static size_t room_for(const wn_expert_matrix *matrix) {
    size_t bytes = wn_slice_bytes(matrix->slice);
    return matrix->slice.tensor->file ? WN_ROUND_UP(bytes, WN_DISK_SECTOR) + WN_DISK_SECTOR
                                      : WN_ROUND_UP(bytes, WN_ALIGN);
}

/* That place must be the same for all the layer's experts, and suit the kernels. */
static size_t lead_of(const wn_expert_matrix *matrix) {
    enum { KERNELS_ALIGNMENT = 32 };
    const wn_tensor *tensor = matrix->slice.tensor;
    if (!tensor->file || matrix->stride * tensor->row_bytes % WN_DISK_SECTOR) return 0;
    size_t lead = wn_reader_lead(tensor, matrix->slice.first);
    return lead % KERNELS_ALIGNMENT ? 0 : lead;
}

static size_t offset_in_slot(const wn_network *network, int layer, int matrix) {
    const wn_expert_matrix *matrices = network->expert_matrices[layer];
    size_t offset = lead_of(&matrices[matrix]);
    for (int earlier = 0; earlier < matrix; earlier++) offset += room_for(&matrices[earlier]);
    return offset;
}

wn_expert_slot wn_expert_at(const wn_network *network, int layer, wn_address start) {
    return (wn_expert_slot){start + offset_in_slot(network, layer, WN_EXPERT_GATE),
                            start + offset_in_slot(network, layer, WN_EXPERT_UP),
                            start + offset_in_slot(network, layer, WN_EXPERT_DOWN)};
}

size_t wn_expert_bytes(const wn_network *network, int layer) {
    const wn_expert_matrix *matrices = network->expert_matrices[layer];
    return room_for(&matrices[WN_EXPERT_GATE]) + room_for(&matrices[WN_EXPERT_UP]) +
           room_for(&matrices[WN_EXPERT_DOWN]);
}

static size_t bytes_of(const wn_store *store, int expert) {
    return wn_expert_bytes(store->network, expert / store->network->experts);
}

wn_slot_size wn_store_size_of(const wn_store *store, int expert) {
    return bytes_of(store, expert) <= store->ram_shape.slot_bytes[WN_SLOT_SMALL] ? WN_SLOT_SMALL : WN_SLOT_LARGE;
}

/* ---- Worth ---- */

static double worth_of(const wn_store *store, int expert) {
    return store->scores[expert] + (store->expected[expert] ? 2 * WN_EXPECTED : 0);
}

static bool is_landing(const wn_store *store, const wn_slot *slot) {
    bool found = false;
    for (int i = 0; i < WN_LANDINGS; i++) found |= store->landings[slot->size][i] == slot;
    return found;
}

static void offer(wn_store *store, wn_tier *tier, wn_slot *slot) {
    bool duplicate = tier == &store->ram && store->device.slot_of[slot->expert] && !is_landing(store, slot);
    wn_tier_offer(tier, slot, duplicate ? DUPLICATE + (double)slot->used[WN_LANE_IN] : worth_of(store, slot->expert));
}

void wn_store_rank(wn_store *store, int expert) {
    wn_slot *on_device = store->device.slot_of[expert], *in_ram = store->ram.slot_of[expert];
    if (on_device && !on_device->held) offer(store, &store->device, on_device);
    if (in_ram && !in_ram->held) offer(store, &store->ram, in_ram);
}

void wn_store_expect(wn_store *store, int expert, bool expected) {
    if (store->expected[expert] == expected) return;
    store->expected[expert] = expected;
    wn_store_rank(store, expert);
}

/* ---- Leaving ---- */

static void drop(wn_store *store, wn_tier *tier, wn_slot *slot) {
    int expert = slot->expert;
    bool reading = slot->state == WN_SLOT_FILLING && tier == wn_store_lowest(store);
    for (int matrix = WN_EXPERT_MATRICES - 1; reading && matrix >= 0; matrix--)
        wn_reader_cancel(store->reader, &slot->reads[matrix]);
    wn_tier_empty(tier, slot);
    if (tier == &store->device && store->places) store->places[expert] = 0;
    wn_store_rank(store, expert);
}

/* Passes NULL on. */
static wn_slot *assign(wn_store *store, wn_tier *tier, wn_slot *slot, int expert) {
    if (!slot) return NULL;
    wn_tier_assign(tier, slot, expert);
    if (tier == &store->device && store->places) store->places[expert] = wn_ref_address(slot->memory);
    return slot;
}

/* The slot to evict if fewer than `slots` are free, or NULL. */
static wn_slot *victim_in(wn_tier *tier, wn_slot_size size, int slots, double limit) {
    wn_slot *cheapest = tier->free[size].count < slots ? wn_tier_cheapest(tier, size) : NULL;
    return cheapest && cheapest->worth < limit ? cheapest : NULL;
}

static wn_slot *claim_ram(wn_store *store, int expert, double limit) {
    wn_slot_size size = wn_store_size_of(store, expert);
    wn_slot *victim = victim_in(&store->ram, size, 1, limit);
    if (victim) drop(store, &store->ram, victim);
    return assign(store, &store->ram, wn_tier_vacancy(&store->ram, size), expert);
}

/* Between the two tiers, either way. Ops and the opposite lane may still be using either slot. */
static void transfer(wn_store *store, wn_lane_id lane, wn_slot *to, wn_slot *from, size_t start, size_t bytes) {
    wn_traffic *traffic = &store->traffic;
    for (wn_lane_id other = 0; other < WN_LANES; other++) {
        wn_traffic_follow(traffic, lane, other, to->used[other]);
        if (other != WN_LANE_OPS) wn_traffic_follow(traffic, lane, other, from->used[other]);
    }
    traffic->backend->link.transfer(traffic->backend, lane, wn_ref_at(to->memory, start),
                                    wn_ref_at(from->memory, start), bytes);
    to->used[lane] = from->used[lane] = wn_traffic_draw(traffic, lane);
    *(lane == WN_LANE_IN ? &store->moved.uploaded : &store->moved.spilled) += bytes;
}

/* RAM takes the expert if it lacks it, and has a colder one to give up. */
static void evict(wn_store *store, wn_slot *slot) {
    int expert = slot->expert;
    bool wanted = wn_store_has_link(store) && !store->ram.slot_of[expert];
    wn_slot *refuge = wanted ? claim_ram(store, expert, worth_of(store, expert)) : NULL;
    if (refuge) {
        transfer(store, WN_LANE_OUT, refuge, slot, 0, bytes_of(store, expert));
        offer(store, &store->ram, refuge);
    }
    drop(store, &store->device, slot);
}

void wn_store_make_room(wn_store *store, int slots, double limit) {
    for (wn_slot *victim; (victim = victim_in(&store->device, WN_SLOT_LARGE, slots, limit));) evict(store, victim);
    wn_traffic_close(&store->traffic, WN_LANE_OUT);
}

static wn_slot *claim_device(wn_store *store, int expert, double limit) {
    wn_store_make_room(store, 1, limit);
    return assign(store, &store->device, wn_tier_vacancy(&store->device, WN_SLOT_LARGE), expert);
}

/* ---- Arriving ---- */

static void start_reading(wn_store *store, wn_slot *slot, bool urgent) {
    const wn_network *network = store->network;
    int expert = slot->expert;
    for (wn_lane_id lane = 0; lane < WN_LANES; lane++) wn_traffic_await(&store->traffic, lane, slot->used[lane]);
    int layer = expert / network->experts;
    uint8_t *to = slot->memory.buffer->host + slot->memory.offset;
    for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) {
        wn_slice slice = wn_expert_slice(network, layer, expert % network->experts, matrix);
        wn_reader_add(store->reader, &slot->reads[matrix], slice.tensor, slice.first, slice.rows,
                      to + offset_in_slot(network, layer, matrix), urgent);
    }
    offer(store, wn_store_lowest(store), slot);
}

bool wn_store_read(wn_store *store, int expert, double limit, bool urgent) {
    wn_slot *slot = wn_store_has_link(store) ? claim_ram(store, expert, limit) : claim_device(store, expert, limit);
    if (slot) start_reading(store, slot, urgent);
    return slot != NULL;
}

/* Whether the device has taken its copy, so that emptying the slot loses nothing and waits for nothing. */
static bool has_delivered(const wn_store *store, const wn_slot *slot) {
    return slot->state == WN_SLOT_RESIDENT && !slot->held && store->device.slot_of[slot->expert] &&
           wn_traffic_passed(&store->traffic, WN_LANE_IN, slot->used[WN_LANE_IN]);
}

void wn_store_land(wn_store *store, int expert, int landing) {
    wn_slot **own = &store->landings[wn_store_size_of(store, expert)][landing], *before = *own;
    if (before && has_delivered(store, before) && store->ram.count < store->experts) {
        drop(store, &store->ram, before);
        assign(store, &store->ram, before, expert);
    } else {
        *own = claim_ram(store, expert, WN_EXPECTED);
    }
    if (*own) start_reading(store, *own, true);
    if (before && before->expert != WN_NO_EXPERT) wn_store_rank(store, before->expert);
}

static void hurry(wn_store *store, wn_slot *slot) {
    for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) wn_reader_hurry(store->reader, &slot->reads[matrix]);
}

/* A slot whose read failed is emptied, so that the next try starts afresh. */
static bool await_matrix(wn_store *store, wn_slot *slot, int matrix, winnow_error *error) {
    if (wn_reader_wait(store->reader, &slot->reads[matrix], error)) return true;
    drop(store, wn_store_lowest(store), slot);
    return false;
}

/* Waits for the disk, but not for the link. */
static bool settle(wn_store *store, wn_tier *tier, wn_slot *slot, winnow_error *error) {
    if (slot->state == WN_SLOT_RESIDENT) return true;
    for (int matrix = 0; tier == wn_store_lowest(store) && matrix < WN_EXPERT_MATRICES; matrix++) {
        if (!await_matrix(store, slot, matrix, error)) return false;
    }
    wn_lane_id inflow = tier == &store->ram ? WN_LANE_OUT : WN_LANE_IN;
    if (wn_traffic_passed(&store->traffic, inflow, slot->used[inflow])) wn_tier_filled(tier, slot);
    return true;
}

wn_slot *wn_store_ready(wn_store *store, wn_tier *tier, int expert) {
    wn_slot *slot = tier->slot_of[expert];
    bool sound = slot && wn_slot_is_read(slot) && settle(store, tier, slot, NULL);
    return sound && slot->state == WN_SLOT_RESIDENT ? slot : NULL;
}

/* The device's slot for an expert in RAM, or NULL. */
static wn_slot *claim_for(wn_store *store, wn_slot *source, double limit) {
    bool held = source->held;
    source->held = true; /* or the evicted expert might take its place */
    wn_slot *slot = claim_device(store, source->expert, limit);
    if (!held) offer(store, &store->ram, source);
    return slot;
}

static bool upload(wn_store *store, wn_slot *source, double limit) {
    wn_slot *slot = claim_for(store, source, limit);
    if (!slot) return false;
    transfer(store, WN_LANE_IN, slot, source, 0, bytes_of(store, slot->expert));
    slot->held = false;
    wn_store_rank(store, slot->expert);
    return true;
}

/* Each matrix crosses the link while the disk reads the next; those that arrive together, as one. */
static bool upload_as_read(wn_store *store, wn_slot *source, winnow_error *error) {
    const wn_expert_matrix *matrices = store->network->expert_matrices[source->expert / store->network->experts];
    wn_slot *slot = claim_for(store, source, INFINITY);
    size_t sent = 0, arrived = 0;
    for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) {
        if (!await_matrix(store, source, matrix, error)) {
            drop(store, &store->device, slot);
            return false;
        }
        arrived += room_for(&matrices[matrix]);
        if (matrix + 1 < WN_EXPERT_MATRICES && wn_reads_done(&source->reads[matrix + 1])) continue;
        transfer(store, WN_LANE_IN, slot, source, sent, arrived - sent);
        sent = arrived;
    }
    slot->held = false;
    wn_store_rank(store, slot->expert);
    return settle(store, &store->ram, source, error);
}

/* From the lowest tier's slot to the device, waiting for the disk if need be. */
static bool bring(wn_store *store, wn_slot *slot, winnow_error *error) {
    hurry(store, slot);
    if (!wn_store_has_link(store)) return settle(store, &store->device, slot, error);
    if (!wn_slot_is_read(slot)) return upload_as_read(store, slot, error);
    if (!settle(store, &store->ram, slot, error)) return false;
    upload(store, slot, INFINITY);
    return true;
}

bool wn_store_prefetch(wn_store *store, int expert, double limit) {
    if (wn_store_has_link(store) && store->device.slot_of[expert]) return true;
    wn_tier *tier = wn_store_lowest(store);
    wn_slot *slot = tier->slot_of[expert];
    if (slot && !wn_slot_is_read(slot)) {
        hurry(store, slot);
        return true;
    }
    if (!slot || !settle(store, tier, slot, NULL)) return wn_store_read(store, expert, limit, true);
    return tier == &store->device || upload(store, slot, limit);
}

wn_slot *wn_store_demand(wn_store *store, int expert) {
    wn_tier *tier = wn_store_lowest(store);
    if (tier == &store->device || !store->device.slot_of[expert]) {
        if (!tier->slot_of[expert]) wn_store_read(store, expert, INFINITY, true);
        winnow_error error;
        if (!bring(store, tier->slot_of[expert], &error)) {
            wn_backend_fail(store->traffic.backend, error.status, "%s", error.message);
            return NULL;
        }
    }
    store->device.slot_of[expert]->held = true;
    return store->device.slot_of[expert];
}

void wn_store_release(wn_store *store, wn_slot *slot) {
    slot->used[WN_LANE_OPS] = wn_traffic_draw(&store->traffic, WN_LANE_OPS);
    store->expected[slot->expert] = false;
    offer(store, &store->device, slot);
}

void wn_store_adopt(wn_store *store, wn_slot *slot, int expert) {
    wn_tier_filled(&store->device, assign(store, &store->device, slot, expert));
}

void wn_store_release_ram(wn_store *store, wn_slot *slot) {
    offer(store, &store->ram, slot);
}

void wn_store_call_off_reads(wn_store *store) {
    wn_tier *tier = wn_store_lowest(store);
    for (wn_slot *slot = tier->slots; slot < tier->slots + tier->count; slot++) {
        if (!wn_slot_is_read(slot)) drop(store, tier, slot);
    }
}

void wn_store_forget(wn_store *store) {
    for (int expert = 0; expert < store->experts; expert++) {
        if (store->device.slot_of[expert]) drop(store, &store->device, store->device.slot_of[expert]);
        if (store->ram.slot_of[expert] && store->moved.spilled) drop(store, &store->ram, store->ram.slot_of[expert]);
    }
}

/* ---- Lending ---- */

void wn_store_lend(wn_store *store, int first, int end) {
    wn_ticket last[WN_LANES] = {0};
    for (wn_slot *slot = store->device.slots + first; slot < store->device.slots + end; slot++) {
        if (slot->expert != WN_NO_EXPERT) evict(store, slot);
        wn_tier_lend(&store->device, slot);
        for (wn_lane_id lane = 0; lane < WN_LANES; lane++) last[lane] = WN_MAX(last[lane], slot->used[lane]);
    }
    for (wn_lane_id lane = 0; lane < WN_LANES; lane++)
        wn_traffic_follow(&store->traffic, WN_LANE_OPS, lane, last[lane]);
}

void wn_store_take_back(wn_store *store, int first, int end) {
    for (wn_slot *slot = store->device.slots + first; slot < store->device.slots + end; slot++) {
        slot->used[WN_LANE_OPS] = wn_traffic_draw(&store->traffic, WN_LANE_OPS);
        wn_tier_take_back(&store->device, slot);
    }
}

/* ---- Opening ---- */

bool wn_store_open(wn_store *store, const wn_network *network, wn_backend *backend, int device_slots, int ram_slots,
                   winnow_error *error) {
    *store =
        (wn_store){.network = network, .traffic = {.backend = backend}, .experts = network->layers * network->experts};
    store->ram_shape = wn_ram_shape_of(network, ram_slots);
    store->scores = wn_calloc(store->experts, sizeof *store->scores, error);
    store->expected = wn_calloc(store->experts, sizeof *store->expected, error);
    store->reader = store->scores && store->expected ? wn_reader_new(0, error) : NULL;
    return store->reader && wn_tier_open(&store->device, device_slots, 0, store->experts, error) &&
           wn_tier_open(&store->ram, ram_slots, store->ram_shape.slots[WN_SLOT_SMALL], store->experts, error);
}

void wn_store_close(wn_store *store) {
    wn_reader_free(store->reader);
    for (wn_lane_id lane = 0; lane < WN_LANES; lane++)
        wn_traffic_await(&store->traffic, lane, store->traffic.lanes[lane].drawn);
    wn_tier_close(&store->device);
    wn_tier_close(&store->ram);
    free(store->scores);
    free(store->expected);
}
