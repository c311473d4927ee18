/* Spending the memory that a plan leaves over: on spare states, the prefix cache, larger chunks and experts. */

#include "engine/launch.h"
#include "engine/planner.h"
#include "engine/prefix/prefix.h"

enum { MOST_DRAFT_STATES = 8, MOST_STATES_BESIDE_A_CACHE = 4 };

#define MOST_FOR_THE_DESKTOP ((uint64_t)8 << 30)

/* Unless told how much RAM to take, leave some: this part is taken only because it is there, and is pinned. */
static uint64_t spare_ram(const wn_planner *planner) {
    uint64_t budget = planner->plan->ram_budget, taken = wn_plan_ram_bytes(planner->engine);
    if (!planner->options->ram) budget -= WN_MIN(budget / 8, MOST_FOR_THE_DESKTOP);
    return budget - WN_MIN(taken, budget);
}

static uint64_t spare_device_bytes(const wn_planner *planner) {
    uint64_t spare =
        planner->plan->device_budget - WN_MIN(wn_planner_device_load(planner), planner->plan->device_budget);
    return planner->engine->backend->shares_ram ? WN_MIN(spare, spare_ram(planner)) : spare;
}

/* What slots, states, pages and scratch could have together. */
static uint64_t room_for_cache(const wn_planner *planner) {
    const wn_plan *plan = planner->plan;
    return plan->experts + plan->state + plan->cache + plan->scratch - plan->lent + spare_device_bytes(planner);
}

int wn_smaller_chunk(int chunk) {
    int step = WN_PAGE_TOKENS;
    while (16 * step < chunk) step *= 2;
    return (chunk - 1) / step * step;
}

/* A step moves nearly every expert that the device lacks, however many rows it has. So a chunk pays until computing it
 * takes as long as that: twice the usual one over a link, and any that fits from a disk. */
static void widen_chunk(wn_planner *planner) {
    wn_engine *engine = planner->engine;
    wn_plan *plan = planner->plan;
    uint64_t room = room_for_cache(planner);
    bool from_disk =
        engine->backend->shares_ram ? room < plan->all_experts : room + spare_ram(planner) < plan->all_experts;
    int chunk = WN_MIN(engine->backend->preferred_chunk * (from_disk ? 8 : 2), WN_MIN(plan->context, WN_MAX_CHUNK));
    for (; chunk > plan->least_chunk; chunk = wn_smaller_chunk(chunk)) {
        plan->chunk = chunk;
        wn_planner_size(planner);
        bool fits = wn_planner_fits(planner);
        if (fits &&
            wn_launch_rehearse(engine, WN_STEP_PROMPT, chunk, chunk) <= (room_for_cache(planner) - plan->state) / 8 * 7)
            return;
    }
    plan->chunk = plan->least_chunk;
    wn_planner_size(planner);
}

/* Checkpoints hold theirs only around a prompt step, so drafts use the same ones. */
static void add_states(wn_planner *planner, int for_checkpoints) {
    wn_plan *plan = planner->plan;
    int wanted = WN_MAX(for_checkpoints, WN_MIN(plan->drafts * plan->sequences, MOST_DRAFT_STATES));
    uint64_t spare = spare_device_bytes(planner), each = WN_MAX(planner->engine->network->state_bytes, 1);
    if (plan->slots) {
        wanted = WN_MIN(wanted, MOST_STATES_BESIDE_A_CACHE);
        spare = WN_MIN(spare, room_for_cache(planner) / 12);
    }
    int added = (int)WN_MIN((uint64_t)wanted, spare / each);
    plan->states += added;
    for (wn_planner_size(planner); added && !wn_planner_fits(planner); wn_planner_size(planner))
        added--, plan->states--;
    plan->checkpoint_states = WN_MIN(added, for_checkpoints);
}

static uint64_t spare_for_prefixes(const wn_planner *planner) {
    return planner->engine->backend->shares_ram ? spare_device_bytes(planner) : spare_ram(planner);
}

static void add_cache_ram(wn_planner *planner, uint64_t bytes) {
    planner->plan->cache_ram += bytes;
    planner->plan->host += bytes;
}

static void add_ram_slots(wn_planner *planner) {
    wn_plan *plan = planner->plan;
    int fit = plan->ram_slots, most = wn_expert_count(planner->engine->network);
    uint64_t limit = plan->host + spare_ram(planner);
    while (fit < most) {
        plan->ram_slots = (fit + most + 1) / 2;
        wn_planner_size(planner);
        if (plan->host <= limit)
            fit = plan->ram_slots;
        else
            most = plan->ram_slots - 1;
    }
    plan->ram_slots = fit;
    wn_planner_size(planner);
}

/* The slots' own bookkeeping takes RAM too, so the room shrinks until all fits. */
static void add_slots(wn_planner *planner) {
    wn_plan *plan = planner->plan;
    uint64_t scratch = wn_launch_rehearse(planner->engine, WN_STEP_PROMPT, plan->chunk, plan->context);
    planner->room = room_for_cache(planner);
    planner->most_scratch = WN_MAX(scratch, planner->least_scratch);
    for (wn_planner_size(planner); planner->room && !wn_planner_fits(planner); wn_planner_size(planner))
        planner->room -= WN_MIN(planner->room, WN_MAX(plan->slot_bytes, planner->room / 1024));
}

bool wn_planner_spend(wn_planner *planner, winnow_error *error) {
    wn_engine *engine = planner->engine;
    wn_plan *plan = planner->plan;
    if (plan->slots && !plan->fixed_chunk) widen_chunk(planner);

    wn_prefix_needs needs = wn_prefixes_needs(engine->network, plan->chunk);
    bool sized = planner->options->cache_ram > 0 || planner->options->no_prefix_cache;
    uint64_t budget = engine->backend->shares_ram ? plan->device_budget : plan->ram_budget;
    uint64_t first_claim = WN_MIN(needs.useful_ram, WN_MIN(budget / 8, spare_for_prefixes(planner)));
    if (!sized && first_claim >= needs.least_ram) add_cache_ram(planner, first_claim);
    add_states(planner, plan->cache_ram ? needs.states : 0);

    if (plan->slots) add_slots(planner);
    if (plan->ram_slots) add_ram_slots(planner);
    if (!sized && plan->cache_ram) add_cache_ram(planner, spare_for_prefixes(planner) / 4);

    /* Pages that wait for a conversation to return may cost the experts an eighth of their slots. */
    uint64_t idle = plan->first_slot + plan->experts / 8, page_bytes = WN_MAX(engine->network->page_bytes, 1);
    plan->idle_pages = plan->slots ? (int)WN_MIN(idle / page_bytes, (uint64_t)plan->pages) : plan->pages;
    return wn_backend_wait(engine->backend, error);
}
