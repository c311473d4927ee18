/* A set of slots, each of which can hold one expert of one layer: which holds what, and which goes next.
 * This is bookkeeping alone; store.h moves the bytes. */
#ifndef WN_ENGINE_EXPERTS_TIER_H
#define WN_ENGINE_EXPERTS_TIER_H

#include "engine/experts/ram_shape.h"
#include "engine/experts/traffic.h"
#include "format/reader.h"
#include "model/network.h"

/* Experts are numbered layer * experts + expert. */
#define WN_NO_EXPERT (-1)

/* BORROWED <-> FREE -> FILLING -> RESIDENT, and from the last two back to FREE. */
typedef enum wn_slot_state {
    WN_SLOT_FREE,
    WN_SLOT_FILLING,
    WN_SLOT_RESIDENT,
    WN_SLOT_BORROWED,
    WN_SLOT_STATES
} wn_slot_state;

typedef struct wn_slot {
    wn_slot_state state;
    wn_slot_size size;
    int expert;
    int loans;    /* borrowers, since two pages may meet inside a slot */
    double worth; /* the least leaves its queue first */
    bool held;

    /* A use raises a slot's worth and holds it for a moment, while the device waits. So the queue learns of either only
     * when the slot comes to its head. */
    int place;  /* or -1 if it is in no queue */
    double key; /* what the queue is ordered by: at most `worth` */

    wn_ref memory;
    wn_ticket used[WN_LANES]; /* each lane's last work on the memory, whatever the state */
    wn_reads reads[WN_EXPERT_MATRICES];
} wn_slot;

static inline bool wn_slot_is_read(const wn_slot *slot) {
    bool done = true;
    for (int matrix = 0; matrix < WN_EXPERT_MATRICES; matrix++) done = done && wn_reads_done(&slot->reads[matrix]);
    return done;
}

/* A binary heap. */
typedef struct wn_slot_queue {
    wn_slot **slots;
    int count;
} wn_slot_queue;

typedef struct wn_tier wn_tier;
struct wn_tier {
    wn_slot *slots;
    int count, experts;
    wn_slot **slot_of;                                          /* [experts]; NULL where the tier lacks it */
    wn_slot_queue free[WN_SLOT_SIZES], occupied[WN_SLOT_SIZES]; /* the first by age, the second by worth */
    int in_state[WN_SLOT_STATES];
    uint64_t emptied;
    void (*watch)(const wn_tier *tier); /* optional: called after every change of a slot's state */
};

/* All slots start free, and are taken in order; the last `small` are small. The caller sets their memory. */
bool wn_tier_open(wn_tier *tier, int slots, int small, int experts, winnow_error *error);
void wn_tier_close(wn_tier *tier);

/* The host's memory that wn_tier_open takes. */
size_t wn_tier_bytes(int slots, int experts);

/* The slot that has been free the longest; or NULL. */
static inline wn_slot *wn_tier_vacancy(const wn_tier *tier, wn_slot_size size) {
    return tier->free[size].count ? tier->free[size].slots[0] : NULL;
}

/* A free slot is now filling with the expert, and held. */
void wn_tier_assign(wn_tier *tier, wn_slot *slot, int expert);
void wn_tier_filled(wn_tier *tier, wn_slot *slot);
void wn_tier_empty(wn_tier *tier, wn_slot *slot);

/* Sets an occupied slot's worth, and ends its hold: a held slot is never the cheapest. */
void wn_tier_offer(wn_tier *tier, wn_slot *slot, double worth);
wn_slot *wn_tier_cheapest(wn_tier *tier, wn_slot_size size); /* of the occupied ones; or NULL */

/* The slot is free or already borrowed. */
void wn_tier_lend(wn_tier *tier, wn_slot *slot);
void wn_tier_take_back(wn_tier *tier, wn_slot *slot);

static inline int wn_tier_occupied(const wn_tier *tier) {
    return tier->in_state[WN_SLOT_FILLING] + tier->in_state[WN_SLOT_RESIDENT];
}

#endif
