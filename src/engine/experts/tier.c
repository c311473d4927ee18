#include "engine/experts/tier.h"

#include <stdlib.h>

/* ---- Queues ---- */

static void put(wn_slot_queue *queue, wn_slot *slot, int place) {
    queue->slots[place] = slot;
    slot->place = place;
}

/* Moves the slot from `place`, which is vacant, to where it belongs. */
static void sift(wn_slot_queue *queue, wn_slot *slot, int place) {
    for (; place > 0 && slot->key < queue->slots[(place - 1) / 2]->key; place = (place - 1) / 2)
        put(queue, queue->slots[(place - 1) / 2], place);
    for (int child; (child = 2 * place + 1) < queue->count; place = child) {
        if (child + 1 < queue->count && queue->slots[child + 1]->key < queue->slots[child]->key) child++;
        if (slot->key <= queue->slots[child]->key) break;
        put(queue, queue->slots[child], place);
    }
    put(queue, slot, place);
}

static void enter(wn_slot_queue *queue, wn_slot *slot, double worth) {
    slot->key = slot->worth = worth;
    sift(queue, slot, slot->place < 0 ? queue->count++ : slot->place);
}

static void leave(wn_slot_queue *queue, wn_slot *slot) {
    if (slot->place < 0) return;
    wn_slot *last = queue->slots[--queue->count];
    if (last != slot) sift(queue, last, slot->place);
    slot->place = -1;
}

/* ---- States ---- */

static void become(wn_tier *tier, wn_slot *slot, wn_slot_state state) {
    tier->in_state[slot->state]--;
    tier->in_state[slot->state = state]++;
    if (state == WN_SLOT_FREE) enter(&tier->free[slot->size], slot, (double)tier->emptied++);
    if (tier->watch) tier->watch(tier);
}

void wn_tier_assign(wn_tier *tier, wn_slot *slot, int expert) {
    tier->slot_of[expert] = slot;
    leave(&tier->free[slot->size], slot);
    slot->expert = expert;
    slot->held = true;
    become(tier, slot, WN_SLOT_FILLING);
}

void wn_tier_filled(wn_tier *tier, wn_slot *slot) {
    become(tier, slot, WN_SLOT_RESIDENT);
}

void wn_tier_empty(wn_tier *tier, wn_slot *slot) {
    leave(&tier->occupied[slot->size], slot);
    tier->slot_of[slot->expert] = NULL;
    slot->expert = WN_NO_EXPERT;
    slot->held = false;
    become(tier, slot, WN_SLOT_FREE);
}

void wn_tier_offer(wn_tier *tier, wn_slot *slot, double worth) {
    slot->worth = worth;
    slot->held = false;
    if (slot->place < 0 || worth < slot->key) enter(&tier->occupied[slot->size], slot, worth);
}

wn_slot *wn_tier_cheapest(wn_tier *tier, wn_slot_size size) {
    wn_slot_queue *queue = &tier->occupied[size];
    while (queue->count) {
        wn_slot *head = queue->slots[0];
        if (head->held)
            leave(queue, head);
        else if (head->key < head->worth)
            enter(queue, head, head->worth);
        else
            return head;
    }
    return NULL;
}

void wn_tier_lend(wn_tier *tier, wn_slot *slot) {
    if (slot->loans++ > 0) return;
    leave(&tier->free[slot->size], slot);
    become(tier, slot, WN_SLOT_BORROWED);
}

void wn_tier_take_back(wn_tier *tier, wn_slot *slot) {
    if (--slot->loans == 0) become(tier, slot, WN_SLOT_FREE);
}

/* ---- Opening ---- */

size_t wn_tier_bytes(int slots, int experts) {
    return slots * sizeof(wn_slot) + (2 * (size_t)slots + experts) * sizeof(wn_slot *);
}

bool wn_tier_open(wn_tier *tier, int slots, int small, int experts, winnow_error *error) {
    *tier = (wn_tier){.slots = wn_calloc(1, wn_tier_bytes(slots, experts), error), .experts = experts};
    if (!tier->slots) return false;
    int large = slots - small;
    wn_slot **places = (wn_slot **)(tier->slots + slots);
    tier->free[WN_SLOT_LARGE].slots = places;
    tier->free[WN_SLOT_SMALL].slots = places + large;
    tier->occupied[WN_SLOT_LARGE].slots = places + slots;
    tier->occupied[WN_SLOT_SMALL].slots = places + slots + large;
    tier->slot_of = places + slots + slots;
    tier->count = tier->in_state[WN_SLOT_FREE] = slots;
    for (wn_slot *slot = tier->slots; slot < tier->slots + slots; slot++) {
        slot->expert = WN_NO_EXPERT;
        slot->size = slot - tier->slots < large ? WN_SLOT_LARGE : WN_SLOT_SMALL;
        slot->place = -1;
        become(tier, slot, WN_SLOT_FREE);
    }
    return true;
}

void wn_tier_close(wn_tier *tier) {
    free(tier->slots);
}
