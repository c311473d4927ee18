/* Moves experts between the device's slots, slots in RAM, and the file. A device that shares the RAM has one tier.
 *
 * Only the engine's thread calls these. Asking ahead is a hint, which anything may undo; wn_store_demand alone
 * promises. A failure is the back end's, and shows at its next wait. */
#ifndef WN_ENGINE_EXPERTS_STORE_H
#define WN_ENGINE_EXPERTS_STORE_H

#include "engine/experts/tier.h"
#include "model/network.h"

/* Bytes of experts that have crossed the link. The reader counts its own, since many reads are called off. */
typedef struct wn_moved {
    uint64_t uploaded, spilled;
} wn_moved;

/* Landings are the slots of RAM into which a token's experts were last read. A virtual disk fills memory a sixth faster
 * if the host's processor has that in its cache, so the next reads go there too. */
enum { WN_LANDINGS = 4 };

typedef struct wn_store {
    const wn_network *network;
    wn_reader *reader;
    wn_traffic traffic;
    wn_tier device, ram; /* the device's slots are all large */
    wn_ram_shape ram_shape;
    int experts;    /* of all layers */
    double *scores; /* [experts]: the base-2 logarithm of the decayed number of uses, on a scale that rises with time */
    bool *expected; /* [experts]: needed soon, so the last to be evicted */
    wn_moved moved;
    wn_slot *landings[WN_SLOT_SIZES][WN_LANDINGS]; /* in RAM, or NULL */
    wn_address *places; /* optional, [experts]: kept at each one's slot on the device, or 0 */
} wn_store;

/* Limits on what may be evicted: anything that is not expected, or only RAM's copies of what the device has too. */
#define WN_EXPECTED 1e12
#define WN_DUPLICATES (-1e12)

/* The tiers' slots are left without memory. */
bool wn_store_open(wn_store *store, const wn_network *network, wn_backend *backend, int device_slots, int ram_slots,
                   winnow_error *error);

/* Ends all reads and transfers first. */
void wn_store_close(wn_store *store);

static inline bool wn_store_has_link(const wn_store *store) {
    return store->ram.count > 0;
}

/* The tier that the file is read into. */
static inline wn_tier *wn_store_lowest(wn_store *store) {
    return wn_store_has_link(store) ? &store->ram : &store->device;
}

/* What an expert of this layer takes in a slot, and where its matrices lie if that is at `start`. */
size_t wn_expert_bytes(const wn_network *network, int layer);
wn_expert_slot wn_expert_at(const wn_network *network, int layer, wn_address start);

/* Of the slot that it takes in the lowest tier. */
wn_slot_size wn_store_size_of(const wn_store *store, int expert);

/* Call it after changing an expert's score. */
void wn_store_rank(wn_store *store, int expert);
void wn_store_expect(wn_store *store, int expert, bool expected);

/* The expert's slot if its bytes have arrived there, else NULL. Never waits. */
wn_slot *wn_store_ready(wn_store *store, wn_tier *tier, int expert);

/* Evicts experts that are worth less than `limit` until `slots` of the device's are free, or as many as can be. */
void wn_store_make_room(wn_store *store, int slots, double limit);

/* Starts reading an expert that is in no tier into the lowest one. False if that has nothing cheaper than `limit`. */
bool wn_store_read(wn_store *store, int expert, double limit, bool urgent);

/* The same, urgently, for an expert that is about to cross the link. It takes that landing, unless the device has yet
 * to get what is there, or RAM is meant to hold every expert. */
void wn_store_land(wn_store *store, int expert, int landing);

/* Starts the expert's next move toward the device, without waiting for the disk. False as above. */
bool wn_store_prefetch(wn_store *store, int expert, double limit);

/* A slot of the device with the expert, for ops that follow its used[WN_LANE_IN]; NULL after a failure. It is held
 * until wn_store_release, which follows those ops. Some slot must be neither held nor borrowed. */
wn_slot *wn_store_demand(wn_store *store, int expert);
void wn_store_release(wn_store *store, wn_slot *slot);

/* For a free slot that the device has filled by itself. It is then held, as above. */
void wn_store_adopt(wn_store *store, wn_slot *slot, int expert);

/* Ends a hold on a slot in RAM. */
void wn_store_release_ram(wn_store *store, wn_slot *slot);

/* Drops the reads that have not ended. One that is failing now would otherwise fail whoever wants its expert next. */
void wn_store_call_off_reads(wn_store *store);

/* Drops whatever came over the link, for when a transfer may have failed. */
void wn_store_forget(wn_store *store);

/* Lends slots of the device to the ops' lane, and takes them back once all that uses them has been issued there. */
void wn_store_lend(wn_store *store, int first, int end);
void wn_store_take_back(wn_store *store, int first, int end);

#endif
