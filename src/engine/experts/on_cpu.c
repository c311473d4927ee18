/* Which of a layer's experts the CPU computes, and how their inputs and outputs cross the link.
 *
 * A decode step's rows come whole, with its routing. Of a prompt's only a few are needed, so those follow once the
 * share is known, and the CPU sees one row for each of its choices. */
#include <string.h>

#include "engine/experts/parts.h"

bool wn_on_cpu_possible(const wn_experts *cache, const wn_step *step) {
    if (!cache->cpu_share) return false;
    return step->kind == WN_STEP_DECODE || (cache->shares_prompts && !wn_ahead_streams(cache, step));
}

/* ---- Choosing ---- */

/* The link takes as long for any expert, and the CPU least for those that few rows chose. */
static int share_of_prompt(wn_experts *cache, int *in_ram, int count, wn_misses misses) {
    const wn_layer_job *job = &cache->job;
    wn_ranked fewest[WN_MAX_EXPERTS];
    for (int i = 0; i < count; i++) fewest[i] = (wn_ranked){-job->counts[in_ram[i] % job->op->experts], in_ram[i]};
    wn_rank(fewest, count);
    int rows[WN_MAX_EXPERTS], room = wn_cpu_share_choices(cache->store.network), fitting = 0;
    for (int i = 0; i < count; i++) {
        in_ram[i] = fewest[i].expert, rows[i] = (int)-fewest[i].score;
        room -= rows[i];
        fitting += room >= 0;
    }
    misses.offered = WN_MIN(misses.offered, fitting);
    return wn_cpu_share_of_prompt(cache->cpu_share, misses, rows);
}

int wn_on_cpu_choose(wn_experts *cache, int *in_ram, int count) {
    const wn_layer_job *job = &cache->job;
    wn_store *store = &cache->store;
    if (!count || !wn_on_cpu_possible(cache, job->step)) return 0;
    if (job->step->kind == WN_STEP_PROMPT && job->from_disk) return 0; /* it could start only after the reads */
    wn_misses misses = {count + job->arriving, WN_MIN(count, store->ram.count / 2),
                        wn_expert_bytes(store->network, job->layer), wn_experts_link_rate(cache)};
    int taken = job->step->kind == WN_STEP_DECODE ? wn_cpu_share_of_tokens(cache->cpu_share, misses)
                                                  : share_of_prompt(cache, in_ram, count, misses);
    for (int i = 0; i < taken; i++) store->ram.slot_of[in_ram[i]]->held = true;
    return taken;
}

/* ---- Computing ---- */

typedef struct spans {
    wn_backend *backend;
    wn_span list[64];
    int count;
} spans;

static void flush(spans *batch) {
    batch->backend->link.relay(batch->backend, batch->list, batch->count, false);
    batch->count = 0;
}

static void relay_row(spans *batch, wn_ref to, int to_row, wn_ref from, int from_row, int floats) {
    size_t bytes = floats * sizeof(float);
    batch->list[batch->count++] = (wn_span){wn_ref_at(to, to_row * bytes), wn_ref_at(from, from_row * bytes), bytes};
    if (batch->count == WN_COUNT(batch->list)) flush(batch);
}

void wn_on_cpu_begin(wn_experts *cache) {
    wn_layer_job *job = &cache->job;
    wn_cpu_job *on_cpu = &job->on_cpu;
    const wn_store *store = &cache->store;
    const wn_experts_op *op = job->op;
    memset(on_cpu->table, 0, op->experts * sizeof *on_cpu->table);
    for (const int *expert = job->wanted + job->count; expert < job->wanted + job->count + job->cpu_count; expert++)
        on_cpu->table[*expert % op->experts] =
            wn_expert_at(store->network, job->layer, wn_ref_address(store->ram.slot_of[*expert]->memory));

    const int32_t *choices = wn_host_of(cache->exchange.choices);
    on_cpu->count = 0;
    for (int place = 0; place < job->step->rows * op->used; place++) {
        if (!on_cpu->table[choices[place]].gate) continue;
        on_cpu->places[on_cpu->count] = place;
        on_cpu->choices[on_cpu->count++] = choices[place];
    }
    if (job->step->kind == WN_STEP_DECODE) return;
    spans inputs = {.backend = job->step->backend};
    for (int i = 0; i < on_cpu->count; i++)
        relay_row(&inputs, cache->exchange.x, i, op->x, on_cpu->places[i] / op->used, op->gate.cols);
    flush(&inputs);
    on_cpu->inputs = wn_traffic_draw(&cache->store.traffic, WN_LANE_OPS);
    wn_traffic_close(&cache->store.traffic, WN_LANE_OPS);
}

void wn_on_cpu_compute(wn_experts *cache) {
    const wn_layer_job *job = &cache->job;
    const wn_cpu_job *on_cpu = &job->on_cpu;
    bool whole = job->step->kind == WN_STEP_DECODE;
    if (!job->cpu_count || !wn_step_proceed(job->step)) return;
    if (!whole) wn_traffic_await(&cache->store.traffic, WN_LANE_OPS, on_cpu->inputs);
    if (!wn_step_proceed(job->step)) return;

    wn_buffer table = {.address = (uintptr_t)on_cpu->table}, choices = {.address = (uintptr_t)on_cpu->choices};
    wn_experts_op op = *job->op;
    op.x = cache->exchange.x, op.slots = (wn_ref){&table, 0}, op.out = cache->exchange.outputs;
    op.choices = whole ? cache->exchange.choices : (wn_ref){&choices, 0};
    if (!whole) op.used = 1;
    if (!wn_cpu_share_run(cache->cpu_share, job->step, whole ? job->step->rows : on_cpu->count, &op)) return;

    spans outputs = {.backend = job->step->backend};
    for (int i = 0; i < on_cpu->count; i++)
        relay_row(&outputs, job->op->out, on_cpu->places[i], op.out, whole ? on_cpu->places[i] : i, op.down.rows);
    flush(&outputs);
    cache->counts.on_cpu += job->cpu_count * wn_expert_bytes(cache->store.network, job->layer);
}
