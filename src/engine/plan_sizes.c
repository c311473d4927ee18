/* From a plan's counts to its bytes. */
#include "engine/experts/experts.h"
#include "engine/experts/ram_shape.h"
#include "engine/launch.h"
#include "engine/lookup.h"
#include "engine/peaks.h"
#include "engine/planner.h"
#include "engine/stages/stages.h"

uint64_t wn_plan_ram_bytes(const wn_engine *engine) {
    return engine->plan.host + (engine->backend->shares_ram ? wn_plan_device_bytes(&engine->plan) : 0);
}

int wn_plan_ring(const wn_engine *engine) {
    return WN_MAX(WN_MIN(engine->plan.slots / 8, engine->network->experts), 1);
}

size_t wn_planner_largest_buffer(const wn_planner *planner) {
    const wn_engine *engine = planner->engine;
    return WN_MAX(engine->arena.bytes, WN_MAX(engine->experts.bytes, engine->dense.bytes));
}

uint64_t wn_planner_device_load(const wn_planner *planner) {
    return wn_plan_device_bytes(planner->plan) + (planner->engine->backend->shares_ram ? planner->plan->cache_ram : 0);
}

bool wn_planner_device_fits(const wn_planner *planner) {
    size_t limit = planner->engine->backend->buffer_limit;
    return wn_planner_device_load(planner) <= planner->plan->device_budget &&
           (!limit || wn_planner_largest_buffer(planner) <= limit);
}

bool wn_planner_fits(const wn_planner *planner) {
    return wn_planner_device_fits(planner) && wn_plan_ram_bytes(planner->engine) <= planner->plan->ram_budget;
}

static uint64_t host_bytes(const wn_engine *engine) {
    const wn_network *network = engine->network;
    const wn_plan *plan = &engine->plan;
    uint64_t sequence = (uint64_t)plan->context * sizeof(winnow_token) + network->vocabulary * sizeof(float);
    uint64_t routing = engine->synthetic_routing ? wn_routing_bytes(network) : 0;
    return engine->embedding.bytes + engine->inputs.bytes + engine->logits.bytes + engine->peaks.bytes +
           engine->staged_page_tables.bytes + plan->sequences * sequence + routing +
           wn_lookup_ram(engine, plan->chunk) + plan->cache_ram + wn_stages_ram(engine) +
           (plan->slots ? wn_experts_host_bytes(engine) : 0) + (engine->backend->shares_ram ? 0 : WN_LOAD_STAGING);
}

/* Slots that the arena cannot hold, for the device's limit on a buffer. Returns how many found room. */
static int fill_annexes(wn_engine *engine, int slots) {
    size_t slot_bytes = engine->plan.slot_bytes, each = engine->backend->buffer_limit / slot_bytes, placed = 0;
    for (int i = 0; i < WN_MAX_ANNEXES; i++) {
        size_t here = WN_MIN(slots - placed, each);
        engine->annexes[i] = (wn_buffer){.bytes = here * slot_bytes};
        placed += here;
    }
    return (int)placed;
}

/* Slots keep clear of states, pages and scratch as far as there is room. Where they cannot, one token's worth still
 * lies between the last page and the least chunk's scratch, with one to spare at each end for the slots that those cut.
 */
static void lay_out_cache(wn_planner *planner) {
    wn_engine *engine = planner->engine;
    wn_plan *plan = planner->plan;
    uint64_t slot = plan->slot_bytes,
             limit = engine->backend->buffer_limit ? engine->backend->buffer_limit : UINT64_MAX;
    uint64_t all = wn_expert_count(engine->network), asked = WN_MIN((uint64_t)planner->options->expert_slots, all);
    uint64_t most = asked ? asked : all, fewest = WN_MIN((uint64_t)engine->network->experts_used, most);
    uint64_t bottom = plan->state + plan->cache;
    uint64_t least_arena = bottom + planner->least_scratch + (fewest + 2) * slot;
    uint64_t room = WN_MAX(planner->room, WN_MAX(least_arena, plan->state + (asked + 1) * slot + plan->decode_scratch));

    uint64_t slots = WN_MIN(most, (room - plan->decode_scratch) / slot - 1);
    uint64_t arena = WN_MIN(WN_MIN(room, limit), bottom + plan->scratch + (slots + 2) * slot);
    arena = WN_MAX(arena / WN_ALIGN * WN_ALIGN, least_arena);
    plan->scratch = WN_MIN(plan->scratch, arena - (fewest + 2) * slot);
    plan->arena_slots = (int)WN_MIN(slots, (arena - plan->decode_scratch) / slot);
    plan->slots = plan->arena_slots + fill_annexes(engine, (int)slots - plan->arena_slots);
    uint64_t span = plan->arena_slots * slot;
    uint64_t past_states = WN_MIN(plan->state + span, arena - plan->decode_scratch);
    plan->first_slot = WN_MAX(WN_MAX(arena - plan->scratch, bottom + (fewest + 1) * slot), past_states) - span;
    plan->experts = plan->slots * slot;
    plan->scratch = WN_MAX(plan->scratch + bottom + span, arena) - bottom - span; /* with what is spare */
    plan->lent = bottom + plan->scratch + span - arena;
    engine->arena.bytes = arena;
}

void wn_planner_size(wn_planner *planner) {
    wn_engine *engine = planner->engine;
    const wn_network *network = engine->network;
    wn_plan *plan = planner->plan;
    plan->state = (uint64_t)plan->states * network->state_bytes;
    plan->cache = (uint64_t)plan->pages * network->page_bytes;
    plan->scratch = planner->most_scratch;
    engine->arena = (wn_buffer){.bytes = plan->state + plan->cache + plan->scratch};
    if (plan->slots) lay_out_cache(planner);

    size_t page_tables = plan->sequences * wn_page_table_bytes(plan->context);

    engine->page_tables = (wn_buffer){.bytes = page_tables};
    engine->staged_page_tables = (wn_buffer){.kind = WN_MEMORY_STAGING, .bytes = page_tables};
    engine->inputs = (wn_buffer){.kind = WN_MEMORY_STAGING,
                                 .bytes = wn_launch_input_bytes(engine, WN_MAX(plan->chunk, WN_DECODE_ROWS))};
    engine->logits =
        (wn_buffer){.kind = WN_MEMORY_STAGING, .bytes = sizeof(float) * WN_DECODE_ROWS * network->vocabulary};
    engine->peaks = (wn_buffer){.kind = WN_MEMORY_STAGING,
                                .bytes = sizeof(float) * WN_DECODE_ROWS * wn_peak_count(network->vocabulary)};
    plan->tables = page_tables + engine->expert_table.bytes;
    plan->host = host_bytes(engine);
    int experts = wn_expert_count(network),
        unheld = plan->slots ? WN_MAX(experts - plan->slots - plan->ram_slots, 0) : 0;
    plan->ram_experts = plan->ram_slots ? wn_ram_shape_bytes(wn_ram_shape_of(network, plan->ram_slots)) : 0;
    plan->disk_experts = unheld ? plan->all_experts * unheld / experts : 0;
}

bool wn_planner_draft(wn_planner *planner, int tokens, int chunk, winnow_error *error) {
    wn_engine *engine = planner->engine;
    wn_plan *plan = planner->plan;
    plan->context = WN_MIN(tokens, engine->network->context);
    plan->chunk = plan->least_chunk = WN_MIN(chunk, plan->context);
    plan->pages = WN_CEIL_DIV(tokens, WN_PAGE_TOKENS) + plan->sequences - 1; /* each sequence may end inside a page */
    plan->decode_scratch = wn_launch_rehearse(engine, WN_STEP_DECODE, WN_DECODE_ROWS, plan->context);
    uint64_t prompt_scratch = wn_launch_rehearse(engine, WN_STEP_PROMPT, plan->chunk, plan->context);
    planner->most_scratch = planner->least_scratch = WN_MAX(prompt_scratch, plan->decode_scratch);
    wn_planner_size(planner);
    return wn_backend_wait(engine->backend, error);
}
