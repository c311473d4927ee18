/* Where the memory goes, in bytes. It is settled before loading, and nothing is allocated while tokens flow. */
#ifndef WN_ENGINE_PLAN_H
#define WN_ENGINE_PLAN_H

#include "engine/model.h"
#include "model/network.h"

/* For plans and forecasts, which read nothing: an NVMe disk on PCIe 3, in bytes a second. */
#define WN_USUAL_DISK_RATE 2.4e9

enum { WN_USEFUL_CONTEXT = 32768 }; /* below this, a default context shrinks only as a last resort */

typedef struct wn_plan {
    int context;      /* the most that one sequence may hold */
    int chunk;        /* the most rows of a prompt step */
    int least_chunk;  /* so many fit even when every page is in use */
    bool fixed_chunk; /* it was asked for, so prompts are always cut there */
    int sequences;
    int drafts;            /* the most that a sequence tries in one pass, each with a spare state */
    bool fixed_drafts;     /* it tries them all, whether they pay or not */
    int states;            /* one for each sequence, and the spare ones */
    int checkpoint_states; /* of the spare ones, which drafts use too */
    int pages;
    int idle_pages; /* that no sequence uses, which may stay on the device besides the last conversation's */

    /* The expert cache. It has no slots if every expert is resident. */
    int slots, ram_slots;
    int arena_slots; /* lie in the arena, from `first_slot` on; others are in annexes, past the limit on a buffer */
    uint64_t slot_bytes, first_slot;
    bool cpu_experts;

    uint64_t dense, experts, state, cache, tables, scratch; /* on the device; mapped weights count too */
    uint64_t decode_scratch;                                /* the part of `scratch` that is never a slot */
    uint64_t lent;                                          /* counted twice above, since experts lend it */
    uint64_t host;                                          /* in RAM, whatever the device */
    uint64_t cache_ram;                                     /* the part of `host` for the prefix cache */
    uint64_t ram_experts;                                   /* the part of `host` for ram_slots */
    uint64_t all_experts, disk_experts;                     /* the second: those that no slot can hold, about */
    uint64_t on_disk;                                       /* the lookup table, read as it is needed */
    uint64_t device_budget, ram_budget;
    uint64_t device_free;   /* when the plan was made */
    winnow_error shortfall; /* WINNOW_OK if all this fits */
} wn_plan;

/* Also places the weights and sizes the engine's buffers. `spare_states` are provided for, like the sequences' own. */
bool wn_plan_make(wn_engine *engine, const winnow_options *options, int spare_states, winnow_error *error);

/* The same, with any draft head that `gguf` has or has beside it, unless drafts are off. One in the model's own file is
 * left out if it cannot be run or memory is short. */
bool wn_plan_make_with_head(wn_engine *engine, const wn_gguf *gguf, wn_cache_type cache, const winnow_options *options,
                            int spare_states, winnow_error *error);

static inline uint64_t wn_plan_device_bytes(const wn_plan *plan) {
    return plan->dense + plan->experts + plan->state + plan->cache + plan->tables + plan->scratch - plan->lent;
}

/* With a device that shares the RAM, its memory too. */
uint64_t wn_plan_ram_bytes(const wn_engine *engine);

/* Eight sizes to a doubling, since a prompt that waits for its experts is read at a rate in proportion to the chunk. */
int wn_smaller_chunk(int chunk);

/* A prompt step leaves at least so many slots, unless it is of the least chunk. */
int wn_plan_ring(const wn_engine *engine);

#endif
