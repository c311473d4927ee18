/* The cache as a whole: its memory, lending, and a step's two ends. */
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "engine/arena.h"
#include "engine/experts/parts.h"

/* ---- Memory ---- */

static wn_ref take(wn_buffer *buffer, size_t bytes) {
    wn_ref part = {buffer, buffer->bytes};
    buffer->bytes += WN_ROUND_UP(bytes, WN_ALIGN);
    return part;
}

static void lay_out_exchange(const wn_engine *engine, wn_exchange *exchange) {
    const wn_network *network = engine->network;
    size_t row_choices = network->experts_used * sizeof(int32_t),
           table_bytes = network->experts * sizeof(wn_expert_slot);
    size_t width = network->expert_matrices[0][WN_EXPERT_DOWN].slice.rows;
    size_t shared = engine->plan.cpu_experts ? wn_cpu_share_choices(network) * width * sizeof(float) : 0;
    wn_buffer *buffer = &exchange->buffer;
    *buffer = (wn_buffer){.kind = WN_MEMORY_STAGING};
    exchange->choices = take(buffer, WN_MAX(engine->plan.chunk, WN_DECODE_ROWS) * row_choices);
    exchange->forecast = take(buffer, WN_DECODE_ROWS * row_choices);
    exchange->x = take(buffer, shared);
    exchange->outputs = take(buffer, shared);
    for (int i = 0; i < WN_WAVE_TABLES; i++) exchange->tables[i] = take(buffer, table_bytes);
    exchange->last_table = take(buffer, table_bytes);
    exchange->directory = take(buffer, wn_experts_directory_bytes(engine));
}

static wn_backend_options cpu_options(const wn_engine *engine, const char *disable) {
    return (wn_backend_options){engine->pool, .precise = engine->backend->precise, .disable = disable};
}

uint64_t wn_experts_host_bytes(const wn_engine *engine) {
    const wn_plan *plan = &engine->plan;
    int experts = engine->network->layers * engine->network->experts;
    wn_exchange exchange;
    lay_out_exchange(engine, &exchange);
    wn_backend_options options = cpu_options(engine, NULL);
    return sizeof(wn_experts) + exchange.buffer.bytes + wn_reader_bytes(0) + wn_tier_bytes(plan->slots, experts) +
           wn_tier_bytes(plan->ram_slots, experts) +
           experts * (sizeof(double) + sizeof(bool) + sizeof(float) + sizeof(wn_ranked)) +
           wn_pinned_bytes(wn_ram_shape_of(engine->network, plan->ram_slots)) +
           (plan->cpu_experts ? wn_cpu_share_bytes(engine->network, &options) : 0);
}

/* The best experts come first, so the slots that are the least likely to be lent must too: those outside the arena,
 * then those below the scratch, from the top down. */
static void place_slots(wn_experts *cache) {
    wn_engine *engine = cache->engine;
    const wn_plan *plan = &engine->plan;
    wn_tier *tier = &cache->store.device;
    for (int i = 0; i < plan->slots; i++) {
        tier->slots[i].memory = wn_slot_place(engine, i);
        wn_tier_lend(tier, &tier->slots[i]);
    }
    int under_scratch, end;
    wn_slots_over(plan, engine->arena.bytes - plan->scratch, engine->arena.bytes, &under_scratch, &end);
    for (int i = end; i < plan->slots; i++) wn_tier_take_back(tier, &tier->slots[i]);
    for (int i = under_scratch - 1; i >= 0; i--) wn_tier_take_back(tier, &tier->slots[i]);
    for (int i = under_scratch; i < end; i++) wn_tier_take_back(tier, &tier->slots[i]);
    for (int i = 0; i < plan->ram_slots; i++) cache->store.ram.slots[i].memory = wn_pinned_slot(cache->pinned, i);
}

/* Into the scratch, which nothing uses yet, and from the RAM that the plan has for loading. */
static bool measure_link(wn_experts *cache, winnow_error *error) {
    enum { SAMPLE_BYTES = 16 << 20 };
    wn_engine *engine = cache->engine;
    wn_backend *backend = engine->backend;
    wn_buffer sample = {.kind = WN_MEMORY_STAGING, .bytes = WN_MIN(engine->plan.decode_scratch, SAMPLE_BYTES)};
    if (!backend->device.allocate(backend, &sample, error)) return false;
    wn_ref to = {&engine->arena, engine->arena.bytes - sample.bytes};
    cache->pinned_rate = wn_link_rate(backend, to, (wn_ref){&sample, 0}, sample.bytes);
    cache->pageable_rate =
        wn_link_rate(backend, to, wn_pinned_slot(cache->pinned, 0), WN_MIN(sample.bytes, engine->plan.slot_bytes));
    backend->device.release(backend, &sample);
    return true;
}

static bool set_up(wn_experts *cache, const winnow_options *options, winnow_error *error) {
    wn_engine *engine = cache->engine;
    wn_backend *backend = engine->backend;
    const wn_plan *plan = &engine->plan;
    lay_out_exchange(engine, &cache->exchange);
    if (!wn_store_open(&cache->store, engine->network, backend, plan->slots, plan->ram_slots, error) ||
        !backend->device.allocate(backend, &cache->exchange.buffer, error))
        return false;
    memset(cache->exchange.buffer.host, 0, cache->exchange.buffer.bytes);
    cache->uses = wn_calloc(cache->store.experts, sizeof *cache->uses, error);
    cache->refill.ranking = wn_calloc(cache->store.experts, sizeof *cache->refill.ranking, error);
    if (!cache->uses || !cache->refill.ranking) return false;
    if (plan->ram_slots) {
        cache->pinned = wn_pinned_new(backend, cache->store.ram_shape, error);
        if (!cache->pinned || !measure_link(cache, error)) return false;
    }
    wn_backend_options for_cpu = cpu_options(engine, options->disable);
    cache->cpu_share = plan->cpu_experts ? wn_cpu_share_new(engine->network, &for_cpu, error) : NULL;
    if (plan->cpu_experts && !cache->cpu_share) return false;
    cache->shares_prompts = !wn_switched_off(&for_cpu, "shared-prompts");
    cache->guesses_prompts = plan->ram_slots && !wn_switched_off(&for_cpu, "prompt-guesses");

    /* A router cannot forecast choices that are made up. */
    cache->forecasts.on = cache->forecasts.allowed =
        !engine->synthetic_routing && !wn_switched_off(&for_cpu, "expert-forecast");
    if (plan->ram_slots) cache->spare_slots = WN_MIN(engine->network->experts_used, plan->slots / 8);
    wn_fetch_open(cache, !wn_switched_off(&for_cpu, "device-fetch"));
    place_slots(cache);
    backend->device.zero(backend, (wn_ref){&engine->expert_table, 0}, engine->expert_table.bytes);
    return wn_backend_wait(backend, error);
}

bool wn_experts_open(wn_engine *engine, const wn_gguf *gguf, const winnow_options *options, winnow_error *error) {
    if (!engine->plan.slots) return true;
    wn_experts *cache = engine->cache = wn_calloc(1, sizeof *cache, error);
    if (!cache) return false;
    cache->engine = engine;
    pthread_mutex_init(&cache->publishing, NULL);
    if (!set_up(cache, options, error)) return false;
    if (options->cache_dir) wn_hot_set_load(cache, gguf, options->cache_dir);
    wn_experts_publish(cache);
    return true;
}

void wn_experts_close(wn_engine *engine) {
    wn_experts *cache = engine->cache;
    if (!cache) return;
    wn_hot_set_save(cache);
    wn_store_close(&cache->store);
    wn_pinned_free(cache->pinned);
    wn_cpu_share_free(cache->cpu_share);
    engine->backend->device.release(engine->backend, &cache->exchange.buffer);
    pthread_mutex_destroy(&cache->publishing);
    wn_string_free(&cache->hot_set);
    free(cache->refill.ranking);
    free(cache->uses);
    free(cache);
    engine->cache = NULL;
}

/* The system counts its file cache as free, yet may kill us rather than give it up in time. Where there is room for
 * both, it stays, and fills the slots faster than the disk would. */
static void drop_file_cache(const wn_engine *engine) {
    const wn_network *network = engine->network;
    const wn_plan *plan = &engine->plan;
    uint64_t wanted = plan->ram_slots ? plan->ram_experts : plan->experts;
    if (wanted + plan->all_experts < wn_ram_available()) return;
    for (int i = 0; i < network->layers * WN_EXPERT_MATRICES; i++)
        wn_tensor_drop_cache(network->expert_matrices[i / WN_EXPERT_MATRICES][i % WN_EXPERT_MATRICES].slice.tensor);
}

/* RAM may have gone since the plan was made, and filling a slot that the system cannot back would get us killed. Such
 * slots are lent for good, down to a layer's worth of each size. Returns those that remain. */
static wn_ram_shape shed_ram(wn_store *store) {
    enum { MARGIN = 128 << 20 };
    wn_ram_shape kept = store->ram_shape;
    uint64_t planned = wn_ram_shape_bytes(kept), room = wn_ram_available();
    room -= WN_MIN(room, MARGIN);
    if (planned <= room) return kept;
    wn_slot *first = store->ram.slots;
    for (int size = 0; size < WN_SLOT_SIZES; first += store->ram_shape.slots[size++]) {
        int affordable = (int)(kept.slots[size] * room / planned);
        while (kept.slots[size] > WN_MAX(affordable, store->network->experts))
            wn_tier_lend(&store->ram, first + --kept.slots[size]);
    }
    if (wn_ram_shape_bytes(kept) < planned)
        wn_log(WINNOW_LOG_WARNING, "less RAM is free than before, so experts get %s of it and not %s",
               wn_size(wn_ram_shape_bytes(kept)).text, wn_size(planned).text);
    return kept;
}

void wn_experts_start(wn_engine *engine) {
    wn_experts *cache = engine->cache;
    if (!cache) return;
    drop_file_cache(engine);
    wn_ram_shape in_use = shed_ram(&cache->store);
    cache->refill.stale = true;
    wn_refill_read(cache);
    if (cache->pinned) wn_pinned_start(cache->pinned, in_use);
}

/* ---- Lending ---- */

void wn_experts_lend(wn_engine *engine, size_t start, size_t end) {
    if (!engine->cache) return;
    int first, last;
    wn_slots_over(&engine->plan, start, end, &first, &last);
    wn_store_lend(&engine->cache->store, first, last);
}

void wn_experts_take_back(wn_engine *engine, size_t start, size_t end) {
    if (!engine->cache) return;
    int first, last;
    wn_slots_over(&engine->plan, start, end, &first, &last);
    wn_store_take_back(&engine->cache->store, first, last);
    engine->cache->refill.stale |= first < last;
}

/* ---- Steps ---- */

wn_expert_way wn_experts_begin(wn_engine *engine, const wn_step *step, int first_layer, int end_layer) {
    wn_experts *cache = engine->cache;
    cache->first_layer = first_layer, cache->end_layer = end_layer;
    wn_usage_begin(cache, step);
    wn_ahead_begin(cache, step);
    if (step->kind == WN_STEP_PROMPT) return WN_EXPERTS_IN_WAVES;
    if (cache->forecasts.on) return WN_EXPERTS_FORECAST;
    return wn_fetch_begin(cache, step) ? WN_EXPERTS_FETCHED : WN_EXPERTS_IN_WAVES;
}

void wn_experts_end(wn_engine *engine, winnow_status outcome) {
    wn_experts *cache = engine->cache;
    wn_store *store = &cache->store;
    for (int expert = 0; outcome != WINNOW_OK && expert < store->experts; expert++)
        wn_store_expect(store, expert, false);
    if (outcome == WINNOW_ERROR_FILE) wn_store_call_off_reads(store);
    if (outcome == WINNOW_ERROR_DEVICE) wn_store_forget(store);
    cache->refill.stale |= outcome == WINNOW_ERROR_FILE || outcome == WINNOW_ERROR_DEVICE;
    cache->counts.steps++;
}

/* ---- Reports ---- */

static size_t report_bytes(const wn_engine *engine) {
    return offsetof(wn_expert_report, found) + engine->network->layers * sizeof(uint64_t[WN_PLACES]);
}

void wn_experts_publish(wn_experts *cache) {
    const wn_store *store = &cache->store;
    wn_expert_report *counts = &cache->counts;
    if (cache->pinned) wn_pinned_warn(cache->pinned);
    counts->link_rate = wn_experts_link_rate(cache);
    counts->slots_used = wn_tier_occupied(&store->device);
    counts->slots_lent = store->device.in_state[WN_SLOT_BORROWED];
    counts->ram_slots_used = wn_tier_occupied(&store->ram);
    counts->uploaded = store->moved.uploaded, counts->spilled = store->moved.spilled;
    counts->read = wn_reader_served(store->reader);
    pthread_mutex_lock(&cache->publishing);
    memcpy(&cache->published, counts, report_bytes(cache->engine));
    pthread_mutex_unlock(&cache->publishing);
}

void wn_experts_report(const wn_engine *engine, wn_expert_report *report) {
    *report = (wn_expert_report){0};
    if (!engine->cache) return;
    pthread_mutex_lock(&engine->cache->publishing);
    memcpy(report, &engine->cache->published, report_bytes(engine));
    pthread_mutex_unlock(&engine->cache->publishing);
}
