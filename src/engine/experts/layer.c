/* One layer's experts, in waves: first those that are on the device, while the first of the others travel; then those,
 * while the next travel. An output's bytes do not depend on its wave, so any number of slots gives the same result. */
#include <string.h>

#include "engine/experts/parts.h"

/* The host takes about this long to launch two waves, so hits get their own only if the misses take longer. */
#define TWO_WAVES_SECONDS 65e-6

static void relay(wn_backend *backend, const wn_span *spans, int count, bool announce) {
    if (backend->link.relay) backend->link.relay(backend, spans, count, announce);
    for (int i = 0; !backend->link.relay && i < count; i++)
        backend->device.copy(backend, spans[i].to, spans[i].from, spans[i].bytes);
}

void wn_experts_routed(wn_engine *engine, const wn_step *step, wn_experts_op *op, wn_ref forecast) {
    if (!wn_step_proceed(step)) return;
    bool shared = wn_on_cpu_possible(engine->cache, step);
    if (shared && step->kind == WN_STEP_PROMPT) op->only_summed = false; /* the CPU's outputs are floats */
    const wn_exchange *exchange = &engine->cache->exchange;
    size_t choice_bytes = sizeof(int32_t) * step->rows * op->used;
    wn_span spans[3] = {{exchange->choices, op->choices, choice_bytes}};
    int count = 1;
    if (forecast.buffer) spans[count++] = (wn_span){exchange->forecast, forecast, choice_bytes};
    if (shared && step->kind == WN_STEP_DECODE)
        spans[count++] = (wn_span){exchange->x, op->x, sizeof(float) * step->rows * op->gate.cols};
    relay(step->backend, spans, count, true);
}

/* The routing comes after every earlier layer's experts, so their slots are then out of use. */
static bool receive_routing(wn_experts *cache) {
    wn_layer_job *job = &cache->job;
    wn_backend *backend = job->step->backend;
    (backend->link.receive ? backend->link.receive : backend->device.wait)(backend);
    if (!wn_step_proceed(job->step)) return false;
    wn_traffic_ops_ended(&cache->store.traffic);

    const int32_t *choices = wn_host_of(cache->exchange.choices);
    int count = job->step->rows * job->op->used;
    for (int i = 0; i < count; i++) {
        if (job->counts[choices[i]]++ == 0) job->wanted[job->count++] = job->layer * job->op->experts + choices[i];
    }
    if (job->step->kind == WN_STEP_DECODE && cache->forecasts.on)
        memcpy(job->forecast, wn_host_of(cache->exchange.forecast), count * sizeof *choices);
    wn_usage_note(cache, choices);
    return true;
}

/* ---- Sorting ---- */

/* In the order in which they can be computed. */
typedef enum whereabouts { ON_DEVICE, ARRIVING, IN_RAM, ON_DISK, WHEREABOUTS } whereabouts;

static bool may_be_moving(wn_store *store, int expert) {
    wn_tier *tier = store->device.slot_of[expert] ? &store->device : &store->ram;
    return tier->slot_of[expert] && !wn_store_ready(store, tier, expert);
}

/* Asking the device takes microseconds, so it is done now only if the answer matters: to a wanted expert, or to the
 * refill, which must learn whether it has held this layer up. */
static void learn_arrivals(wn_experts *cache) {
    wn_store *store = &cache->store;
    bool matters = !wn_traffic_passed(&store->traffic, WN_LANE_IN, cache->refill.last);
    for (int i = 0; !matters && i < cache->job.count; i++) matters = may_be_moving(store, cache->job.wanted[i]);
    if (matters) wn_traffic_poll(&store->traffic);
}

static whereabouts locate(wn_store *store, int expert) {
    if (wn_store_ready(store, &store->device, expert)) return ON_DEVICE;
    if (!wn_store_has_link(store)) return ON_DISK;
    if (store->device.slot_of[expert]) return ARRIVING;
    return wn_store_ready(store, &store->ram, expert) ? IN_RAM : ON_DISK;
}

/* Moves the CPU's share from the start of the experts in RAM to the end of all. */
static void set_share_aside(wn_layer_job *job, int *in_ram) {
    int share[WN_MAX_EXPERTS];
    job->count -= job->cpu_count;
    memcpy(share, in_ram, job->cpu_count * sizeof *share);
    memmove(in_ram, in_ram + job->cpu_count, (job->wanted + job->count - in_ram) * sizeof *share);
    memcpy(job->wanted + job->count, share, job->cpu_count * sizeof *share);
}

static void sort_wanted(wn_experts *cache) {
    static const wn_place places[] = {WN_PLACE_DEVICE, WN_PLACE_RAM, WN_PLACE_RAM, WN_PLACE_DISK};
    wn_layer_job *job = &cache->job;
    int found[WHEREABOUTS] = {0}, next[WHEREABOUTS] = {0}, chosen[WN_MAX_EXPERTS];
    uint8_t where[WN_MAX_EXPERTS];
    learn_arrivals(cache);
    for (int i = 0; i < job->count; i++) {
        found[where[i] = locate(&cache->store, chosen[i] = job->wanted[i])]++;
        if (job->step->kind == WN_STEP_DECODE)
            cache->counts.found[job->layer][places[where[i]]] += job->counts[chosen[i] % job->op->experts];
    }
    for (int at = 1; at < WHEREABOUTS; at++) next[at] = next[at - 1] + found[at - 1];
    for (int i = 0; i < job->count; i++) job->wanted[next[where[i]]++] = chosen[i];
    job->asked = job->hits = found[ON_DEVICE];
    job->arriving = found[ARRIVING];
    job->from_disk = found[ON_DISK] > 0;
    int *in_ram = job->wanted + job->hits + job->arriving;
    job->cpu_count = wn_on_cpu_choose(cache, in_ram, found[IN_RAM]);
    set_share_aside(job, in_ram);
}

/* ---- Waves ---- */

/* Starts the wanted experts below `end` on their way, as one batch, as far as there are slots. The disk goes first: it
 * takes longest, and would otherwise be given the RAM of an expert that is still travelling, and wait for that. */
static void ask_until(wn_experts *cache, int end) {
    wn_layer_job *job = &cache->job;
    wn_store *store = &cache->store;
    int lacking = 0, landed = job->step->kind == WN_STEP_DECODE ? 0 : WN_LANDINGS;
    end = WN_MIN(end, job->count);
    for (const int *expert = job->wanted + job->asked; expert < job->wanted + end; expert++) {
        if (store->device.slot_of[*expert]) continue;
        if (store->ram.slot_of[*expert])
            lacking++;
        else if (wn_store_has_link(store) && landed < WN_LANDINGS)
            wn_store_land(store, *expert, landed++);
        else if (wn_store_has_link(store))
            wn_store_read(store, *expert, WN_EXPECTED, true);
    }
    wn_store_make_room(store, lacking, WN_EXPECTED);
    while (job->asked < end && wn_store_prefetch(store, job->wanted[job->asked], WN_EXPECTED)) job->asked++;
    wn_traffic_close(&store->traffic, WN_LANE_IN);
}

static void send_table(const wn_step *step, const wn_experts_op *op, wn_ref table) {
    wn_backend *backend = step->backend;
    int choices = step->rows * op->used;
    if (backend->link.relay_chosen && choices < op->experts)
        backend->link.relay_chosen(backend, op->slots, table, op->choices, choices);
    else
        relay(backend, &(wn_span){op->slots, table, op->experts * sizeof(wn_expert_slot)}, 1, false);
}

/* Once `table` has been sent, the op computes the wanted experts from `first` to before `end`. It looks at the entries
 * of chosen experts alone, so the others stay as they are. */
static void hold_wave(wn_experts *cache, int first, int end, wn_ref table) {
    wn_layer_job *job = &cache->job;
    wn_expert_slot *entries = wn_host_of(table);
    wn_ticket arrival = 0;
    for (int i = 0; i < job->count + job->cpu_count; i++)
        entries[job->wanted[i] % job->op->experts] = (wn_expert_slot){0};
    for (; first < end && wn_step_proceed(job->step); first++) {
        wn_slot *slot = wn_store_demand(&cache->store, job->wanted[first]);
        if (!slot) continue;
        job->wave[job->held++] = slot, arrival = WN_MAX(arrival, slot->used[WN_LANE_IN]);
        entries[slot->expert % job->op->experts] =
            wn_expert_at(cache->store.network, job->layer, wn_ref_address(slot->memory));
    }
    job->asked = WN_MAX(job->asked, end);
    wn_traffic_follow(&cache->store.traffic, WN_LANE_OPS, WN_LANE_IN, arrival);
}

static void release_wave(wn_experts *cache) {
    wn_layer_job *job = &cache->job;
    wn_backend *backend = job->step->backend;
    if (backend->device.submit) backend->device.submit(backend);
    while (job->held) {
        wn_slot *slot = job->wave[--job->held];
        wn_usage_score(cache, slot->expert);
        wn_store_release(&cache->store, slot);
    }
}

static void run_wave(wn_experts *cache, int first, int end) {
    const wn_layer_job *job = &cache->job;
    wn_exchange *exchange = &cache->exchange;
    size_t turn = exchange->waves++ % WN_WAVE_TABLES;
    wn_traffic_await(&cache->store.traffic, WN_LANE_OPS, exchange->table_users[turn]);
    hold_wave(cache, first, end, exchange->tables[turn]);
    send_table(job->step, job->op, exchange->tables[turn]);
    exchange->table_users[turn] = wn_traffic_draw(&cache->store.traffic, WN_LANE_OPS);
    job->step->backend->ops.experts(job->step, job->op);
    release_wave(cache);
}

static bool hits_go_first(const wn_experts *cache, int size) {
    const wn_layer_job *job = &cache->job;
    int misses = job->count - job->hits;
    if (!job->hits || !(misses + job->cpu_count)) return false;
    return job->cpu_count || job->from_disk || job->count > size ||
           misses * (double)wn_expert_bytes(cache->store.network, job->layer) >
               TWO_WAVES_SECONDS * wn_experts_link_rate(cache);
}

/* Returns where the last wave starts. */
static int run_early_waves(wn_experts *cache) {
    const wn_layer_job *job = &cache->job;
    int size = WN_MAX(wn_usable_slots(&cache->store) / 2, 1); /* half compute while half fill */
    ask_until(cache, job->hits + size);
    if (job->cpu_count && wn_step_proceed(job->step)) wn_on_cpu_begin(cache);
    if (job->hits && !hits_go_first(cache, size)) return 0;
    if (job->hits) run_wave(cache, 0, job->hits);
    for (int done = job->hits;; done += size) {
        ask_until(cache, done + size);
        if (done + size >= job->count || !wn_step_proceed(job->step)) return done;
        ask_until(cache, done + 2 * size);
        run_wave(cache, done, done + size);
    }
}

/* ---- A layer: the device waits for the first half, and works through the second ---- */

void wn_experts_gather(wn_engine *engine, const wn_step *step, int layer, const wn_experts_op *op) {
    wn_experts *cache = engine->cache;
    wn_layer_job *job = &cache->job;
    job->step = step, job->op = op, job->layer = layer;
    job->hits = job->count = job->cpu_count = 0;
    if (!wn_step_proceed(step) || !receive_routing(cache)) return;
    sort_wanted(cache);
    int last_wave = run_early_waves(cache);
    if (step->kind == WN_STEP_DECODE) wn_on_cpu_compute(cache); /* the last wave is recorded with the sum after it */
    hold_wave(cache, last_wave, job->count, cache->exchange.last_table);
}

void wn_experts_send_wave(wn_engine *engine, const wn_step *step, const wn_experts_op *op) {
    if (wn_step_proceed(step)) send_table(step, op, engine->cache->exchange.last_table);
}

void wn_experts_release(wn_engine *engine) {
    wn_experts *cache = engine->cache;
    wn_layer_job *job = &cache->job;
    release_wave(cache);
    for (int i = 0; i < job->cpu_count; i++) wn_usage_score(cache, job->wanted[job->count + i]);
    if (job->step->kind == WN_STEP_PROMPT) {
        wn_ahead_of_prompt(cache, job->step, job->layer + 1);
        wn_on_cpu_compute(cache);
    } else {
        wn_ahead_of_token(cache);
        wn_fetch_note(cache, job->step, job->layer, job->count + job->cpu_count - job->hits);
    }
    for (int i = 0; i < job->count + job->cpu_count; i++) {
        job->counts[job->wanted[i] % job->op->experts] = 0;
        if (i < job->count) continue;
        wn_store_expect(&cache->store, job->wanted[i], false);
        wn_store_release_ram(&cache->store, cache->store.ram.slot_of[job->wanted[i]]);
    }
    wn_traffic_poll(&cache->store.traffic);
    if (!job->cpu_count && cache->cpu_share && job->step->kind == WN_STEP_DECODE) wn_cpu_share_idle(cache->cpu_share);
}
