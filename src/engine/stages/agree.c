/* After the plan. Rank 0 decides what fits without asking, so every rank must have room for whatever it has room for.
 */
#include <stdlib.h>

#include "engine/stages/party.h"

enum { LARGEST_CHUNK = 8192 }; /* that is chosen unasked: a pipeline needs several in a prompt */

typedef struct offer {
    int context, pages, chunk, states, checkpoint_states, slots;
    uint64_t weights;
    winnow_error shortfall;
} offer;

/* Beside an expert cache, a single process takes larger chunks for as long as few pages are in use. A stage instead
 * provides for the largest that always fits, and that leaves the experts half of their memory. */
static bool provide_for_chunk(wn_engine *engine, const winnow_options *options, int spare_states, winnow_error *error) {
    wn_plan *plan = &engine->plan;
    if (plan->chunk == plan->least_chunk || plan->shortfall.status != WINNOW_OK) return true;
    winnow_options fixed = *options;
    int least = plan->least_chunk;
    if (!fixed.context) fixed.context = plan->context;
    for (fixed.chunk = WN_MIN(plan->chunk, LARGEST_CHUNK); fixed.chunk > least;
         fixed.chunk = wn_smaller_chunk(fixed.chunk)) {
        if (!wn_plan_make(engine, &fixed, spare_states, error)) return false;
        plan->fixed_chunk = false;
        if (plan->shortfall.status == WINNOW_OK && plan->scratch <= plan->experts / 2) return true;
    }
    return wn_plan_make(engine, options, spare_states, error);
}

static uint64_t layer_weights(const wn_engine *engine) {
    const wn_network *network = engine->network;
    uint64_t bytes = 0;
    for (const wn_dense *dense = network->dense; dense < network->dense + network->dense_count; dense++)
        bytes += dense->layer >= 0 ? dense->bytes : 0;
    return bytes + engine->plan.all_experts;
}

static void log_stages(const wn_stages *stages, const offer *all) {
    const wn_party *party = stages->party;
    for (int stage = 0, first = 0; stage < party->ranks; first += stages->cut.layers[stage++]) {
        int rank = wn_rank_of_stage(stage, party->ranks);
        wn_log(WINNOW_LOG_INFO, "layers %d to %d (%s%s) are rank %d's, on %s at %s", first,
               first + stages->cut.layers[stage] - 1, wn_size(all[rank].weights).text,
               all[rank].slots ? ", with an expert cache" : "", rank, stages->devices[rank],
               party->greetings[rank].host);
    }
}

static void lower(wn_plan *plan, int rank, const offer *o) {
    plan->context = WN_MIN(plan->context, o->context);
    plan->pages = WN_MIN(plan->pages, o->pages);
    plan->idle_pages = WN_MIN(plan->idle_pages, o->pages);
    plan->chunk = plan->least_chunk = WN_MIN(plan->least_chunk, o->chunk);
    plan->states = WN_MIN(plan->states, o->states);
    plan->checkpoint_states = WN_MIN(plan->checkpoint_states, o->checkpoint_states);
    if (plan->shortfall.status == WINNOW_OK && o->shortfall.status != WINNOW_OK)
        wn_error_set(&plan->shortfall, o->shortfall.status, "rank %d %s", rank, o->shortfall.message);
}

bool wn_stages_agree(wn_engine *engine, const winnow_options *options, int spare_states, winnow_error *error) {
    if (!engine->stages) return true;
    const wn_party *party = engine->stages->party;
    wn_plan *plan = &engine->plan;
    offer *all =
        provide_for_chunk(engine, options, spare_states, error) ? wn_calloc(party->ranks, sizeof *all, error) : NULL;
    if (!all) return false;
    all[party->rank] = (offer){plan->context,           plan->pages, plan->least_chunk,     plan->states,
                               plan->checkpoint_states, plan->slots, layer_weights(engine), plan->shortfall};
    bool ok = wn_wire_gather(party->wire, all, sizeof *all, error);
    plan->shortfall.status = WINNOW_OK;
    for (int rank = 0; ok && rank < party->ranks; rank++) lower(plan, rank, &all[rank]);
    if (ok && party->rank == 0) log_stages(engine->stages, all);
    free(all);
    return ok;
}
